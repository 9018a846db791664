"""What-if predictions for settings that clients put. Nothing here writes to the machine."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

from beamtwin.agent.control.commands import CommandRefusedError
from beamtwin.agent.errors import ModelError
from beamtwin.config import pvs
from beamtwin.config.pvs import Alarm, Publisher
from beamtwin.config.ranges import compute_initial_values
from beamtwin.config.schema import Config

from .predictor import Predictor
from .service import PredictionService
from .sigma_publication import publish_with_unknowns
from .throttled_task import ThrottledTask


class WhatIfPublisher:
    """The handler of the WHATIF PVs."""

    def __init__(self, config: Config, service: PredictionService, publisher: Publisher) -> None:
        self._specs = config.inputs
        self._service = service
        self._publisher = publisher
        self._settings: dict[str, float] = {}
        self._unpublished_settings: dict[str, float] = {}  # published after their prediction
        self._unset_inputs = set(config.inputs)
        self._error_message: str | None = None
        self._pvs = pvs.append_sigma_pvs(map(pvs.get_whatif_prediction_pv, service.predictor.output_names))
        self._task = ThrottledTask(self._publish_prediction)
        self.run = self._task.run
        self.request_prediction = self._task.request_run
        self._update_settings(compute_initial_values(config.inputs))

    def initialize_inputs(self, row: Sequence[float]) -> None:
        """Copy the machine's first valid `row` to the inputs that no client has set. Later calls have no effect."""
        if self._unset_inputs:
            machine_inputs = zip(self._service.predictor.input_names, row, strict=True)
            self._update_settings({name: value for name, value in machine_inputs if name in self._unset_inputs})
            self._unset_inputs = set()

    async def set_input(self, name: str, value: float) -> None:
        """Set the input `name` to `value` and wait for the prediction.

        An out-of-range value is accepted, so that the inputs of a valid row can be put in any order.
        """
        if not math.isfinite(value):
            raise CommandRefusedError("put a finite number")
        self._unset_inputs.discard(name)
        self._update_settings({name: value})
        await self._task.wait_until_done()

    def _update_settings(self, settings: Mapping[str, float]) -> None:
        self._settings |= settings
        self._unpublished_settings |= settings
        self.request_prediction()

    async def _publish_prediction(self) -> None:
        unpublished_settings = self._unpublished_settings
        self._unpublished_settings = {}
        inputs = {name: self._specs[name].wrap_phase(value) for name, value in self._settings.items()}
        try:
            values, alarm = await self._service.run_query(partial(_predict_values, inputs))
            error_message = ""
        except ModelError as error:
            values = [math.nan] * len(self._pvs)
            alarm = Alarm.UNDEFINED
            error_message = str(error)
        publish_with_unknowns(self._publisher, list(zip(self._pvs, values, strict=True)), alarm)
        if error_message != self._error_message:
            self._error_message = error_message
            self._publisher.publish([(pvs.WHATIF_MESSAGE, error_message)])
        self._publisher.publish([(pvs.get_whatif_pv(name), value) for name, value in unpublished_settings.items()])


def _predict_values(inputs: Mapping[str, float], predictor: Predictor) -> tuple[list[float], Alarm]:
    """Return the means followed by the sigmas at `inputs`, and their alarm."""
    row = [inputs[name] for name in predictor.input_names]
    if error_message := predictor.trust.ranges.describe_violation(row):
        raise ModelError(error_message)
    prediction = predictor.predict_posterior(inputs)
    alarm = Alarm.WARNING if predictor.evaluate_trust(row)[1] else Alarm.NONE
    return [*prediction.mean.values(), *prediction.reported_sigma.values()], alarm
