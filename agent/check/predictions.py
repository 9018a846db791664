"""Compare the machine's present measurements with the uncalibrated model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beamtwin.agent.observation.diagnostic import list_diagnostics
from beamtwin.calibration.no_beam_detector import COLLAPSE_FRACTION
from beamtwin.config.schema import Config
from beamtwin.surrogate.model import Model

from .result import CheckResult

DISAGREEMENT_SIGMAS = 5.0
DISAGREEMENT_SCALE_FRACTION = 0.5  # of an output's scale; a calibration readily explains less


def check_predictions(config: Config, model: Model, values: Mapping[str, Any]) -> Iterator[CheckResult]:
    """Yield a warning for each implausible array input and measurement in `values`, which is by variable name."""
    if not values.keys() >= config.all_inputs.keys():
        return
    if problem := model.find_array_problem(values):
        yield CheckResult("warning", problem)
        return
    evaluator = model.bind_inspected_arrays({name: values[name][None] for name in config.array_inputs})
    means, sigmas = evaluator.predict_reported_rows(np.array([[values[name] for name in model.manifest.inputs]]))
    for diagnostic in list_diagnostics(config, model):
        if (value := values.get(diagnostic.name)) is None:
            continue
        index = list(model.manifest.outputs).index(diagnostic.name)
        mean = means[0, index]
        low, high = diagnostic.physical_limits
        max_residual = DISAGREEMENT_SIGMAS * np.nan_to_num(sigmas[0, index])
        max_residual += DISAGREEMENT_SCALE_FRACTION * diagnostic.get_scale(value)
        if max(low - value, value - high) > diagnostic.gain_tolerance:
            cause = f"outside its physical limits [{low:g}, {high:g}]; check the diagnostic's gain and `scale`"
        elif abs(value - mean) <= max_residual:
            continue
        elif abs(value) < COLLAPSE_FRACTION * abs(mean):
            cause = f"where the model predicts {mean:.4g}; the beam may be off"
        else:
            cause = f"where the model predicts {mean:.4g}; check the units, and whether it is stuck or saturated"
        yield CheckResult("warning", f"{diagnostic.name} measures {value:.4g}, {cause}")
