"""Publish the details that follow a prediction's values: sigmas, uncalibrated values and array outputs."""

from __future__ import annotations

import math
import os
from collections.abc import Callable

from beamtwin.agent.errors import ModelError
from beamtwin.config import pvs
from beamtwin.config.pvs import Alarm, Publisher

from .arrays import ArrayOutputPublisher, PublishedRow
from .service import PredictionService
from .sigma_publication import publish_with_unknowns
from .throttled_task import ThrottledTask

JITTER_DELAY_SECONDS = 1.0


class DetailPublisher:
    """The publisher of a prediction's details, which are costly and therefore throttled under readback jitter.

    `run` and `run_jitter_loop` must both be running. `on_failure` receives errors from the background thread.
    """

    def __init__(
        self,
        service: PredictionService,
        publisher: Publisher,
        arrays: ArrayOutputPublisher,
        on_failure: Callable[[ModelError], None],
    ) -> None:
        self._service = service
        self._publisher = publisher
        self._arrays = arrays
        self._on_failure = on_failure
        output_names = service.predictor.output_names
        self._pvs = [
            *map(pvs.get_sigma_pv, map(pvs.get_prediction_pv, output_names)),
            *map(pvs.get_raw_prediction_pv, output_names),
        ]
        self.model_sigmas: list[float] = []  # by output, as last published but without the assessment's extra sigmas
        self._latest_row: PublishedRow | None = None
        self._detailed_row: PublishedRow | None = None  # the row whose details are published or scheduled
        self._has_failed = False  # after a background failure, details are computed inline until they succeed
        self._generation = 0  # incremented to discard a background result in progress
        self._background_task = ThrottledTask(self._publish_in_background)
        self._jitter_task = ThrottledTask(self._refresh_after_jitter, delay=JITTER_DELAY_SECONDS)
        self.run = self._background_task.run
        self.run_jitter_loop = self._jitter_task.run

    def update_details(self, row: list[float], alarm: Alarm, timestamp: int | None) -> None:
        """Publish or schedule the details of `row` directly after its MAP estimate, or raise `ModelError`."""
        predictor = self._service.predictor
        self._latest_row = latest_row = PublishedRow(list(row), alarm, timestamp)
        if (
            self._has_failed or not predictor.calibration.correction
        ):  # uncalibrated sigmas were computed with the values
            self._publish_inline(latest_row)
            self._has_failed = False
            if not predictor.manifest.array_outputs:
                return
        if self._is_jitter(latest_row):
            self._jitter_task.request_run()
            return
        self._detailed_row = latest_row
        self._arrays.request_prediction(latest_row)
        if predictor.is_slow:
            self._background_task.request_run()
        elif predictor.calibration.correction:
            os.sched_yield()  # a local client is often woken on this core; let it run before computing the sigmas
            self._publish_inline(latest_row)

    def mark_stale(self) -> None:
        """Force the next prediction to update the details, even if its inputs changed only by jitter."""
        self._detailed_row = None

    def invalidate_details(self) -> None:
        """Publish all details as invalid, and discard any computation in progress."""
        self._latest_row = None
        self._detailed_row = None
        self._generation += 1
        self._publish_invalid()
        self._arrays.invalidate_outputs()

    def _publish_invalid(self) -> None:
        self._publisher.publish([(pv, math.nan) for pv in self._pvs], Alarm.NO_INPUT)

    def _is_jitter(self, latest_row: PublishedRow) -> bool:
        """Return whether `latest_row` differs from the detailed row only in readbacks, within their tolerances."""
        if not self._detailed_row or self._detailed_row.alarm is not latest_row.alarm:
            return False
        pairs = zip(latest_row.row, self._detailed_row.row, self._service.predictor.input_specs, strict=True)
        return all(
            value == previous_value or (spec.readback and spec.is_close(value, previous_value))
            for value, previous_value, spec in pairs
        )

    async def _refresh_after_jitter(self) -> None:
        if self._latest_row and self._latest_row is not self._detailed_row:
            self._detailed_row = self._latest_row
            self._arrays.request_prediction(self._latest_row)
            self._background_task.request_run()

    def _publish_inline(self, latest_row: PublishedRow) -> None:
        self._generation += 1
        self._publish_details(self._service.predictor.predict_details(), latest_row)

    async def _publish_in_background(self) -> None:
        if not (latest_row := self._latest_row):
            return
        generation = self._generation
        try:
            details = await self._service.run_query(lambda predictor: predictor.predict_details(latest_row.row))
        except ModelError as error:
            self._has_failed = True
            if latest_row is self._latest_row:
                self._on_failure(error)
            elif generation == self._generation:
                self._publish_invalid()
                self._background_task.request_run()
        else:
            if generation == self._generation:
                self._publish_details(details, latest_row)

    def _publish_details(self, details: tuple[list[float], list[float]], published_row: PublishedRow) -> None:
        sigmas, uncalibrated = details
        self.model_sigmas = sigmas
        predictor = self._service.predictor
        if extra_sigmas := predictor.trust.assessment.extra_sigmas:
            pairs = zip(predictor.output_names, sigmas, strict=True)
            sigmas = [math.hypot(sigma, extra_sigmas.get(name, 0.0)) for name, sigma in pairs]
        values = list(zip(self._pvs, [*sigmas, *uncalibrated], strict=True))
        publish_with_unknowns(self._publisher, values, published_row.alarm, published_row.timestamp)
