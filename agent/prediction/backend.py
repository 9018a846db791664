"""Run one model, converting its failures to `ModelError` and failing over from the GPU to the CPU."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from beamtwin.agent.errors import ModelError
from beamtwin.calibration.priors import choose_sample_count
from beamtwin.surrogate.model import Model

from .row_estimator import RowEstimator

log = logging.getLogger(__name__)


class EstimatorRunner:
    """A `RowEstimator` of `model` for one thread, built on first use."""

    def __init__(self, model: Model) -> None:
        self.get_estimator = cache(partial(RowEstimator, model))

    def run[Result](self, compute: Callable[[RowEstimator], Result]) -> Result:
        """Return `compute(estimator)`, or raise `ModelError`."""
        try:
            with np.errstate(all="ignore"):
                return compute(self.get_estimator())
        except Exception as error:
            raise ModelError.from_exception(error) from error


class InferenceBackend:
    """One model version on its `device`. `background_runner` never fails over: see `try_cpu_fallback`."""

    def __init__(self, model: Model) -> None:
        self.manifest = model.manifest
        self.tensors = model.export_tensors()  # a host copy, which survives a GPU fault
        self._set_model(model)
        try:  # warm up
            self._runner.get_estimator()
            model.bind_arrays(model.sample_arrays).predict_arrays(np.zeros((1, len(model.manifest.inputs))))
        except RuntimeError as error:
            if self.device == "cpu":
                raise ModelError.from_exception(error) from error
            self._fall_back_to_cpu(error)

    def _set_model(self, model: Model) -> None:
        self.model = model
        self.device = model.device.type
        self._runner = EstimatorRunner(model)
        self.background_runner = EstimatorRunner(model)

    def validate_model(self) -> None:
        """Raise `ModelError` unless the model works, and warm it up for calibrated predictions."""
        if error_message := self.run(lambda _: self.model.find_validation_error()):
            raise ModelError(error_message)
        self.run(lambda estimator: estimator.warm_up(choose_sample_count(self.model)))

    def run[Result](self, compute: Callable[[RowEstimator], Result]) -> Result:
        """Return `compute(estimator)`, retrying on the CPU after a GPU fault, or raise `ModelError`."""
        try:
            return self._runner.run(compute)
        except ModelError as error:
            if not self.try_cpu_fallback(error):
                raise
        return self._runner.run(compute)

    def try_cpu_fallback(self, error: ModelError) -> bool:
        """Switch to the CPU if `error` may be a GPU fault. Return whether the caller should retry."""
        if self.device == "cpu" or error.__cause__ is None:
            return False
        self._fall_back_to_cpu(error.__cause__)
        return True

    def _fall_back_to_cpu(self, error: BaseException) -> None:
        log.error("The GPU failed (%s). Predictions continue on the CPU.", error)
        self._set_model(Model.from_tensors(self.manifest, self.tensors, "cpu"))
