"""Evaluate a network on rows in its own column order, in batches or with gradients."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.config.array_types import BoolArray, FloatArray
from beamtwin.config.errors import BeamtwinError, format_suggestion
from beamtwin.config.ranges import InputRanges
from beamtwin.storage.manifest import Manifest
from beamtwin.surrogate.networks.base import EMPTY_ENCODING, ArrayEncoding, Network

from .array_inputs import encode_array_inputs
from .array_inspection import ArrayFinding, ArrayInspector
from .threads import run_chunks

log = logging.getLogger(__name__)

MIN_CHUNK_ROWS = 128  # a smaller chunk does not repay the overhead of a thread
CHUNK_ROWS = {"cpu": 4096, "cuda": 16_384}  # on a CPU, one member's activations fit in the cache
NOISE_SAMPLE_COUNT = 16


class NetworkEvaluator:
    """A network with its manifest. Rows have a column per scalar input or output, in the manifest's order.

    Array inputs and latent parameters are bound beforehand. With array inputs, `bind_arrays` is required. Latent
    parameters have their prior means until `bind_latents`.
    """

    def __init__(self, manifest: Manifest, network: Network) -> None:
        self.manifest = manifest
        self.network = network.eval().requires_grad_(False)
        self.device = next(network.parameters()).device
        self.sample: Mapping[str, NDArray[Any]] = {}  # training rows, by variable
        self.encoded = EMPTY_ENCODING
        self.array_findings: list[ArrayFinding] = []  # for each row of the bound arrays, if they were inspected
        self.latent_priors = network.get_latent_priors()
        self.latent_values = {name: prior.mean for name, prior in self.latent_priors.items()}
        self.trained_bounds = np.reshape([spec.covered for spec in manifest.inputs.values()], (-1, 2)).T
        self._ranges = InputRanges(manifest.inputs)
        self.defaults = {name: spec.default for name, spec in manifest.inputs.items()}
        self.unknown_sigma_indices = [index for index in range(len(manifest.outputs)) if not network.has_sigma(index)]
        self.output_headers = [name + suffix for name in manifest.outputs for suffix in ("", "_sigma")]

    def bind_latents(self, values: Mapping[str, float]) -> Self:
        """Return a shallow copy in which the named latent parameters have `values`. The others keep theirs."""
        for name in values:
            if name not in self.latent_priors:
                hint = format_suggestion(name, self.latent_priors)
                raise BeamtwinError(f"'{name}' is not a latent parameter; {hint}")
        bound = copy(self)
        bound.latent_values = self.latent_values | dict(values)
        return bound

    def bind_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Return a copy that is bound to the array inputs `arrays`: one row for all later rows, or one for each."""
        specs = self.manifest.array_inputs
        return self.bind_encoding(encode_array_inputs(self.network, specs, arrays)) if specs else self

    def bind_inspected_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Return `bind_arrays(arrays)` with `array_findings`, which widen the sigmas of `predict_reported_rows`."""
        bound = self.bind_arrays(arrays)
        if names := self.manifest.array_inputs:
            inspector = ArrayInspector(self.manifest, self.network, {name: self.sample[name][0] for name in names})
            bound.array_findings = [
                ArrayFinding()
                if row in bound.encoded.errors
                else inspector.inspect_frames({name: arrays[name][row] for name in names}, ood_score)
                for row, ood_score in enumerate(self.network.compute_ood_scores(bound.encoded).tolist())
            ]
            if (noise := bound.encoded.code_noise) is not None:
                for row in np.flatnonzero(noise.any(axis=1) & np.isfinite(bound.encoded.codes).all(axis=1)).tolist():
                    noise_sigma = self._propagate_noise(bound.encoded.codes[row], noise[row])
                    bound.array_findings[row] = bound.array_findings[row]._replace(noise_sigma=noise_sigma)
        return bound

    def _propagate_noise(self, codes: FloatArray, noise: FloatArray) -> tuple[float, ...]:
        """Return each output's sigma due to the rms `noise` of `codes`, by Monte Carlo at some training settings."""
        columns = [np.resize(self.sample[name], NOISE_SAMPLE_COUNT) for name in self.manifest.inputs]
        rows = np.reshape(columns, (len(columns), NOISE_SAMPLE_COUNT)).T.astype(np.float64, order="C")
        changes = noise * np.random.default_rng(0).standard_normal((NOISE_SAMPLE_COUNT, len(codes)))
        first, second = (
            self.bind_encoding(ArrayEncoding(codes + sign * changes)).predict_rows(rows)[0] for sign in (1, -1)
        )
        return tuple(np.sqrt(np.square(first - second).mean(0)).tolist())  # twice the rms: noise also biases a sum

    def bind_encoding(self, encoded: ArrayEncoding) -> Self:
        """Return a shallow copy that is bound to the `encoded` array inputs."""
        bound = copy(self)
        bound.encoded = encoded
        bound.array_findings = []
        return bound

    @property
    def array_errors(self) -> dict[int, str]:
        """The error message of each row whose bound arrays are invalid."""
        names = list(self.manifest.array_inputs)
        return {row: f"{names[index]} {reason}" for row, (index, reason) in sorted(self.encoded.errors.items())}

    @property
    def array_ood_mask(self) -> BoolArray:
        """A mask of the rows whose bound arrays are out of the training distribution."""
        if not self.manifest.array_inputs:
            return np.zeros(1, bool)
        return self.network.compute_ood_scores(self.encoded) > 1

    def forward(self, rows: torch.Tensor, latents: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the differentiable mean and sigma [rows, outputs] of `rows` [rows, inputs] on the network's device.

        `latents` [latents] or [rows, latents], in the order of `latent_priors`, replace the bound values.
        """
        if self.latent_priors:
            if latents is None:
                latents = rows.new_tensor(list(self.latent_values.values()))
            rows = torch.cat([rows, latents.expand(len(rows), len(self.latent_priors))], dim=1)
        if self.network.feature_count:
            host_rows = rows.detach().cpu().numpy()
            features = rows.new_tensor(self.network.compute_features(host_rows, self.encoded))
            jacobian = self.network.compute_feature_jacobian(host_rows, self.encoded) if rows.requires_grad else None
            if jacobian is not None:  # add a term whose value is zero and whose gradient is the Jacobian
                features = features + (rows.new_tensor(jacobian) * (rows - rows.detach())[:, None]).sum(2)
            rows = torch.cat([rows, features], dim=1)
        return self.network.forward(rows)

    def predict_rows(self, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the mean and sigma [rows, outputs] of `rows` [rows, inputs]. A non-finite row gives NaN."""
        is_finite = np.isfinite(rows)
        is_invalid = None if is_finite.all() else ~is_finite.all(axis=1)
        if is_invalid is not None:  # a user's module might raise on non-finite inputs
            rows = np.where(np.expand_dims(is_invalid, 1), self.trained_bounds[0], rows)
        result = np.empty((2, len(rows), len(self.manifest.outputs)))
        mean, sigma = torch.from_numpy(result)
        # Foreign code and the encoding of array inputs may not be thread-safe.
        is_thread_safe = self.device.type == "cpu" and self.network.is_recordable and not self.manifest.array_inputs
        chunk_size = CHUNK_ROWS[self.device.type]
        if is_thread_safe and self.network.feature_count:  # the features cost more than the network
            chunk_size = min(chunk_size, max(MIN_CHUNK_ROWS, math.ceil(len(rows) / torch.get_num_threads())))

        @torch.inference_mode()
        def predict_chunk(start: int) -> None:
            chunk = slice(start, start + chunk_size)
            with torch.autocast(self.device.type, enabled=False):  # the caller's autocast would reduce precision
                mean[chunk], sigma[chunk] = self.forward(torch.from_numpy(rows[chunk]).to(self.device))

        run_chunks(predict_chunk, range(0, len(rows), chunk_size), is_thread_safe)
        if is_invalid is not None:
            result[:, is_invalid] = np.nan
        return result[0], result[1]

    def predict_reported_rows(self, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `predict_rows(rows)` with the sigmas that users see: widened for faulty arrays, NaN if unknown."""
        mean, sigma = self.predict_rows(rows)
        if any(finding.reason for finding in self.array_findings):
            sigma = np.maximum(sigma, [finding.compute_sigma(self.manifest) for finding in self.array_findings])
        if any(finding.noise_sigma for finding in self.array_findings):
            sigma = np.hypot(sigma, [finding.noise_sigma or (0.0,) * sigma.shape[1] for finding in self.array_findings])
        sigma[:, self.unknown_sigma_indices] = np.nan
        return mean, sigma

    def predict_arrays(self, rows: FloatArray) -> dict[str, NDArray[Any]]:
        """Return each array output [rows, *shape] for `rows` [rows, inputs]. An invalid row gives NaN."""
        specs = self.manifest.array_outputs
        is_valid = np.isfinite(rows).all(axis=1) & np.isfinite(self.encoded.codes).all(axis=1)
        if not (specs and is_valid.any()):
            return {name: np.full((len(rows), *spec.shape), np.nan, np.float32) for name, spec in specs.items()}
        if self.latent_priors:
            rows = np.hstack([rows, np.tile(list(self.latent_values.values()), (len(rows), 1))])
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            arrays = self.network.predict_arrays(rows, self.encoded)
        if not is_valid.all():
            for values in arrays:
                values[~is_valid] = np.nan
        return dict(zip(specs, arrays, strict=True))

    def warn_of_extrapolation(self, rows: FloatArray) -> None:
        """Log a warning for `rows` [rows, inputs] that lie outside a trained range or violate a dependent range."""
        is_outside = (rows < self.trained_bounds[0]) | (rows > self.trained_bounds[1])
        if is_outside.any():
            for index, (name, spec) in enumerate(self.manifest.inputs.items()):
                if count := is_outside[:, index].sum():
                    log.warning(
                        "%s: %d of %d rows are outside the trained [%g, %g]", name, count, len(rows), *spec.covered
                    )
        if not self._ranges.has_dependent_bounds:
            return
        with np.errstate(invalid="ignore"):  # a non-finite row gets no prediction anyway
            violating_rows = np.flatnonzero(self._ranges.compute_violation(rows) > 0)
        if len(violating_rows):
            example = f"in row {violating_rows[0] + 1}, {self._ranges.describe_violation(rows[violating_rows[0]])}"
            log.warning("%d of %d rows violate a dependent range: %s", len(violating_rows), len(rows), example)
