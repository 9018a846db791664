"""Shared code for exporting a model and verifying that the export reproduces its predictions."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.ranges import InputRanges
from beamtwin.storage.manifest import Manifest
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.base import Network

log = logging.getLogger(__name__)

EXPORTER_MODULES = {
    "onnx": "beamtwin.training.export.onnx_exporter",
    "lume-torch": "beamtwin.training.export.lume_exporter",
}
VERIFICATION_ROW_COUNT = 512  # from the training sample, plus as many sampled from the full ranges
TRACE_ROW_COUNT = 7  # a tracer treats a dimension of 0 or 1 as static
EXPORT_TOLERANCE = 1e-3  # relative to an output's robust standard deviation; well above float32 rounding
RELATIVE_TOLERANCE = 1e-12  # relative to an output's value


class ExportedModel(Protocol):
    """A model converted to another format and held in memory."""

    def predict(self, rows: FloatArray) -> FloatArray:
        """Return the means and sigmas [n, 2 * outputs] for `rows` [n, inputs], as `ExportWrapper` does."""

    def write(self, path: Path) -> None:
        """Write the model to `path` atomically."""


class VerificationResult(NamedTuple):
    """The result of comparing an export with its source model."""

    row_count: int
    max_error: float  # as a fraction of an output's robust standard deviation


class ExportWrapper(torch.nn.Module):
    """A module that maps rows [n, inputs] to [n, 2 * outputs]: the means, then the sigmas."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, rows: Tensor) -> Tensor:
        """Return the means and sigmas for `rows`, with NaN for each row that has a non-finite input."""
        nan_or_zero = (rows - rows).sum(1, keepdim=True)  # NaN for a row with a non-finite input, else 0
        return torch.cat(self.network.forward(rows), dim=1) + nan_or_zero


def import_exporter(format_name: str) -> ModuleType:
    """Import the module for `format_name`, which provides `check_replaceable(path)` and `Exporter(model)`."""
    try:
        return import_module(EXPORTER_MODULES[format_name])
    except ModuleNotFoundError as error:
        raise BeamtwinError(
            f"{format_name} needs optional dependencies ({error}); install beamtwin with its extra 'export'"
        ) from error


def get_output_units(manifest: Manifest) -> dict[str, str]:
    """Return the units of each output column of `ExportWrapper`, by column name."""
    return {name + suffix: spec.units for suffix in ("", "_sigma") for name, spec in manifest.outputs.items()}


def check_exportable(model: Model) -> None:
    """Raise `BeamtwinError` if `model` has array variables, computed features or latent parameters."""
    manifest = model.manifest
    if arrays := [*manifest.array_inputs, *manifest.array_outputs]:
        raise BeamtwinError(
            f"{manifest.name} cannot be exported: '{arrays[0]}' is an array, and only models with "
            "scalar variables are supported; use beamtwin.load_model"
        )
    if model.network.feature_count:
        raise BeamtwinError(
            f"{manifest.name} cannot be exported: its network needs `features`, which beamtwin computes; "
            "train it from a config without that key"
        )
    if names := [name for name in manifest.outputs if not model.has_sigma(name)]:
        log.warning("%s has no sigma for %s: ignore the exported ones", manifest.name, ", ".join(names))
    if model.latent_priors:
        raise BeamtwinError(f"{manifest.name} cannot be exported: it has latent parameters; use beamtwin.load_model")


def get_trace_inputs(model: Model) -> Tensor:
    """Return example inputs [TRACE_ROW_COUNT, inputs] for tracing `model`."""
    return torch.from_numpy(_sample_verification_rows(model)[-TRACE_ROW_COUNT:].copy())


@contextmanager
def wrap_export_errors(model: Model, format_name: str) -> Iterator[None]:
    """Convert any exception to `BeamtwinError`: tracers and runtimes raise many types for unsupported operators."""
    try:
        yield
    except Exception as error:
        cause: Any = error
        while cause.__cause__:
            cause = cause.__cause__
        first_line = str(cause).strip().partition("\n")[0]
        raise BeamtwinError(
            f"{model.manifest.name} cannot be exported: {format_name} does not support its "
            f"'{model.manifest.kind}' network ({type(cause).__name__}: {first_line:.300})"
        ) from error


def verify_export(model: Model, exported: ExportedModel) -> VerificationResult:
    """Compare the predictions of `exported` with those of `model`, and raise if they exceed `EXPORT_TOLERANCE`."""
    rows = _sample_verification_rows(model)
    means, sigmas = model.predict_rows(rows)
    expected = np.hstack([means, sigmas])
    if not np.isfinite(expected).all():
        raise BeamtwinError(
            f"{model.manifest.name} cannot be exported: it predicts non-finite values within its input ranges; "
            "train it again"
        )
    actual = np.vstack([exported.predict(rows[:1]), exported.predict(rows[1:])])
    # Rounding error grows with an output's distance from its typical value.
    robust_stds = np.array([spec.spread for spec in model.manifest.outputs.values()])
    scales = (
        robust_stds
        + sigmas
        + np.abs(means - np.median(means, axis=0))
        + RELATIVE_TOLERANCE / EXPORT_TOLERANCE * np.abs(means)
    )
    relative_errors = np.abs(actual - expected) / np.tile(scales, 2).clip(min=np.finfo(float).tiny)
    row, column = np.unravel_index(relative_errors.argmax(), relative_errors.shape)
    if not relative_errors[row, column] <= EXPORT_TOLERANCE:
        raise BeamtwinError(
            f"{model.manifest.name} cannot be exported: '{list(get_output_units(model.manifest))[column]}' would "
            f"be {actual[row, column]:.12g} where beamtwin gives {expected[row, column]:.12g}"
        )
    return VerificationResult(len(rows), float(relative_errors[row, column]))


def _sample_verification_rows(model: Model) -> FloatArray:
    inputs = model.manifest.inputs
    uniform_rows = InputRanges(inputs).map_from_unit_cube(
        np.random.default_rng(0).random((VERIFICATION_ROW_COUNT, len(inputs)))
    )
    return np.vstack([np.column_stack([model.sample[name][:VERIFICATION_ROW_COUNT] for name in inputs]), uniform_rows])
