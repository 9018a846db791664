"""Compare a candidate with the incumbent on the same measurements."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.comparison import ModelComparison, OutputErrors
from beamtwin.surrogate.inference.batches import iterate_bound_chunks
from beamtwin.surrogate.model import Model
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.evaluate import MAX_PREDICTION_MAGNITUDE
from beamtwin.training.evaluation.metrics import compute_score

from .steady_state_segments import describe_measurements


def compare_models(config: Config, candidate: Model, incumbent: Model, data: Dataset) -> ModelComparison:
    """Return the mean absolute errors of `candidate` and `incumbent` on the same values of `data`.

    A prediction that only one model fails to give counts as the maximum error.
    """
    candidate_outputs = predict_by_name(config, candidate, data)
    incumbent_outputs = predict_by_name(config, incumbent, data)
    outputs = {}
    for name, true in zip(config.predicted_outputs, data.outputs.T, strict=True):
        means = np.array([candidate_outputs[name][0], incumbent_outputs[name][0]])
        if (is_comparable := np.isfinite(true) & np.isfinite(means).any(axis=0)).any():
            errors = np.fmin(np.abs(means - true)[:, is_comparable], MAX_PREDICTION_MAGNITUDE).mean(axis=1)
            clipped = candidate_outputs[name].clip(-MAX_PREDICTION_MAGNITUDE, MAX_PREDICTION_MAGNITUDE)
            outputs[name] = OutputErrors(
                rows=is_comparable.sum(),
                candidate=errors[0],
                incumbent=None if incumbent.is_placeholder else errors[1],
                score=compute_score(true, *clipped),
            )
    if not outputs:
        raise BeamtwinError("neither model predicts any of the measurements; check the inputs' units")
    version = None if incumbent.is_placeholder else incumbent.manifest.version
    return ModelComparison(incumbent=version, judged_on=describe_measurements(data), outputs=outputs)


def predict_dataset(model: Model, data: Dataset) -> FloatArray:
    """Return the means and sigmas [2, rows, outputs] of `model` for `data`, whose inputs are in the model's order."""
    if not (names := model.manifest.array_inputs):
        return np.array(model.predict_rows(data.inputs))
    batches = iterate_bound_chunks(model, len(data), lambda rows: data[rows].read_arrays(names))
    return np.concatenate([bound_model.predict_rows(data.inputs[rows]) for rows, bound_model in batches], axis=1)


def predict_by_name(config: Config, model: Model, data: Dataset) -> dict[str, FloatArray]:
    """Return the means and sigmas [2, rows] of each output for `data`, whose inputs are in the order of `config`."""
    indices = [list(config.inputs).index(name) for name in model.manifest.inputs]
    ordered = replace(data, inputs=data.inputs[:, indices])
    return dict(zip(model.manifest.outputs, predict_dataset(model, ordered).transpose(2, 0, 1), strict=True))
