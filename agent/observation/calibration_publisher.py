"""Publish the calibration's fitted parameters and status message."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator

import numpy as np

from beamtwin.agent.prediction.service import PredictionService
from beamtwin.config import pvs
from beamtwin.config.pvs import Alarm, Publisher
from beamtwin.config.schema import Config

log = logging.getLogger(__name__)


class CalibrationPublisher:
    """The publisher of the CAL PVs."""

    def __init__(self, config: Config, service: PredictionService, publisher: Publisher) -> None:
        self._is_enabled = bool(config.calibrated_outputs)
        self._service = service
        self._publisher = publisher
        self._message = ""

    def publish_fit(self, point_count: int) -> None:
        """Publish the fitted gains and offsets, and `point_count`, the number of operating points."""
        self._publisher.publish(
            self._iter_parameter_values(),
            Alarm.NONE if self._service.predictor.calibration.correction else Alarm.UNDEFINED,
        )
        self._publisher.publish([(pvs.CAL_VISITS, point_count)])

    def _iter_parameter_values(self) -> Iterator[tuple[str, float]]:
        if not self._is_enabled:
            return
        correction = self._service.predictor.calibration.correction
        names = self._service.predictor.input_names
        if correction:
            gains = correction.gains
            offsets = correction.offsets
        else:
            offsets = np.array([[0.0], [math.nan]]).repeat(len(names), axis=1)  # the NaN row makes each sigma NaN
            gains = offsets + 1
        for get_pv_name, samples in ((pvs.get_gain_pv, gains), (pvs.get_offset_pv, offsets)):
            for name, column in zip(names, samples.T, strict=True):
                yield get_pv_name(name), float(column[0])
                yield pvs.get_sigma_pv(get_pv_name(name)), float(column.std())

    def publish_message(self, context: str, no_beam_reason: str | None, fit_error: str, store_error: str) -> None:
        """Publish the status of `context` if it changed, with `no_beam_reason`, `fit_error` and `store_error`."""
        weights = self._service.predictor.calibration.model_weights
        model_free_outputs = ", ".join(name for name, weight in weights.items() if weight == 0)
        partial_weights = ", ".join(f"{name} {weight:.0%}" for name, weight in weights.items() if 0 < weight < 0.95)
        sentences = (
            ("Calibrated" if self._service.predictor.calibration.correction else "Not calibrated")
            + (f" for {context}." if context else "."),
            f"Fitted to observations alone, without the model: {model_free_outputs}." if model_free_outputs else "",
            f"The model's weight against the observations alone: {partial_weights}." if partial_weights else "",
            f"Calibration is suspended while {no_beam_reason}." if no_beam_reason else "",
            f"No new calibration: {fit_error}." if fit_error else "",
            f"Observations are not being stored: {store_error}." if store_error else "",
        )
        if (message := " ".join(filter(None, sentences))) != self._message:
            self._message = message
            self._publisher.publish([(pvs.CAL_MESSAGE, message)])
            if self._is_enabled:
                log.info("%s", message)
