"""A constant fallback model for an optimizer run with too few distinct settings to train on."""

from __future__ import annotations

import logging

import numpy as np

from beamtwin.config.schema import Config
from beamtwin.storage.manifest import TrainingRecord
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.ensemble import ResidualEnsemble
from beamtwin.training.data.cleaning import MIN_ROWS
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.metrics import EMPTY_SCORE

from .model_builder import build_model
from .network_io import set_buffers

log = logging.getLogger(__name__)


def is_short_run(data: Dataset) -> bool:
    """Return whether `data` is an optimizer log with every output but fewer than `MIN_ROWS` settings."""
    has_all_outputs = np.isfinite(data.outputs).any(axis=0).all()
    return bool(data.is_optimizer_log and has_all_outputs and len(np.unique(data.inputs, axis=0)) < MIN_ROWS)


def build_constant_model(config: Config, data: Dataset, seed: int) -> Model:
    """Return a model that predicts each output's mean in `data`, with a sigma as large as the values.

    It serves as a starting point for calibration.
    """
    log.warning(
        "Training needs %d distinct settings, and this run has %d. The model predicts "
        "only each output's mean, with a sigma as large as the values, and has no scores; add runs",
        MIN_ROWS,
        len(np.unique(data.inputs, axis=0)),
    )
    architecture = {"inputs": len(config.inputs), "outputs": len(config.predicted_outputs)}
    architecture |= {"members": 1, "width": 1, "blocks": 0}
    network = ResidualEnsemble(**architecture).requires_grad_(False)  # type: ignore[arg-type]
    low, high = np.array([spec.range for spec in config.inputs.values()]).T
    magnitudes = np.nanmax(np.abs(data.outputs), axis=0)
    buffers = {
        "input_slope": 2 / (high - low),
        "input_offset": -(high + low) / (high - low),
        "offset": np.nanmean(data.outputs, axis=0),
        **dict.fromkeys(("scale", "sigma_gain"), np.where(magnitudes > 0, magnitudes, 1)),
        **dict.fromkeys(("input_gain", "gain"), 1),
        **dict.fromkeys(("lower_bound", "min_z"), -np.inf),
        **dict.fromkeys(("upper_bound", "max_z"), np.inf),
    }
    set_buffers(network, buffers)
    scores = dict.fromkeys(config.predicted_outputs, EMPTY_SCORE)
    training_info = TrainingRecord(
        recipe="mean", seed=seed, data=data.files, rows=len(data), held_out_rows=0, steps=0, scores=scores
    )
    return build_model(config, network, architecture, data, np.arange(len(data)), training_info)
