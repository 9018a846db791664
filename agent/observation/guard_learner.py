"""Record the guards with `model: false` in each context, and store their histories off the event loop."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.snapshot import MachineSnapshot
from beamtwin.calibration.guard_history import GuardSample
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.schema import Config
from beamtwin.storage.observation_store import (
    GUARDS_FILENAME,
    ObservationStore,
    ObservationStoreError,
    get_measured_definition,
    get_variable_definitions,
)

from .guard_recorder import GuardRecorder

log = logging.getLogger(__name__)

POLL_PERIOD_SECONDS = 0.1
SAVE_PERIOD_SECONDS = 0.5  # at least, between writes of new samples


class GuardLearner:
    """The owner of one `GuardRecorder` per context. `error_message` is set while the store is failing."""

    def __init__(self, config: Config, machine: MachineState) -> None:
        self._config = config
        self._machine = machine
        self._store = ObservationStore(config.state, filename=GUARDS_FILENAME)
        self._executor = ThreadPoolExecutor(1, "guards")
        definitions = get_variable_definitions(config)
        self._knob_definitions = [[name, definitions[name]] for name in config.knobs]
        self._guard_definitions = {name: get_measured_definition(spec) for name, spec in config.learned_guards.items()}
        self._can_write = True
        self.error_message = ""
        self._recorders = self._load_recorders() if config.learned_guards else {}
        self._context: str | None = None  # None while it is unknown
        self._context_time = -math.inf  # of the last change between contexts
        self._last_save_time = -math.inf
        self._violated_guards: set[str] = set()  # in the last snapshot

    def get_samples(self) -> dict[str, list[GuardSample]]:
        """Return the samples of each learned guard in the current context."""
        recorder = self._select_recorder()
        return recorder.get_samples() if recorder else {}

    def add_snapshot(self, snapshot: MachineSnapshot) -> None:
        """Record the knobs and the learned guards in `snapshot`."""
        if not (recorder := self._select_recorder()):
            return
        self._violated_guards = {
            name
            for name in self._guard_definitions.keys() & snapshot.measured.keys()
            if self._config.constraints[name].compute_violation(snapshot.measured[name].value)
        }
        signals = self._machine.signals
        measured = {
            name: measurement
            for name, measurement in snapshot.measured.items()
            if measurement.acquisition_time >= self._context_time + self._config.safety.settle
            or signals.is_settled(self._machine.source_pvs[name][0])
        }
        recorder.add_snapshot(replace(snapshot, measured=measured), signals.knob_move_time, signals.clock.time())
        if snapshot.time >= self._last_save_time + SAVE_PERIOD_SECONDS:
            self._save_new_samples()

    def handle_pv_changes(self, changed_pvs: Sequence[str]) -> None:
        """Record at once if a violated guard is in `changed_pvs`: the knobs may move before the next poll."""
        for name in self._violated_guards:
            if self._machine.source_pvs[name][0] in changed_pvs:
                self.add_snapshot(self._take_snapshot())
                return

    def reset_context(self) -> None:
        """Discard the samples of the current context."""
        if self._select_recorder() and self._context is not None:
            recorder = self._recorders[self._context] = GuardRecorder(self._config, {})
            recorder.has_new_samples = True

    async def run(self) -> None:
        """Record the monitored readings, until cancelled."""
        while True:
            await asyncio.sleep(POLL_PERIOD_SECONDS)
            self.add_snapshot(self._take_snapshot())

    def close(self) -> None:
        """Store any new samples, and wait for pending writes."""
        self.get_samples()
        self._save_new_samples()
        self._executor.shutdown()

    def _take_snapshot(self) -> MachineSnapshot:
        """Return a snapshot of only the knobs, learned guards and permits, since array inputs are slow to validate."""
        machine = self._machine
        readings = machine.latest_readings
        inputs = {}
        setpoints = {}
        measured = {}
        for name in self._config.knobs:
            with suppress(UnusableValueError):
                inputs[name] = machine.get_input(name, readings)
                setpoints[name] = machine.get_setpoint(name, readings)
        for name in self._config.learned_guards:
            with suppress(UnusableValueError):
                measured[name] = machine.get_measurement(name, readings)
        return MachineSnapshot(
            machine.signals.clock.monotonic(),
            inputs,
            setpoints,
            measured=measured,
            permit_fault=machine.get_permit_fault(readings),
            input_noise={name: machine.get_input_noise(name) for name in inputs},
        )

    def _select_recorder(self) -> GuardRecorder | None:
        """Return the current context's recorder, or None if the context is unknown or no guard is learned."""
        if not self._guard_definitions:
            return None
        try:
            context = self._machine.get_context(self._machine.latest_readings)
        except UnusableValueError:
            return None
        if context != self._context and self._context is not None:
            self._recorders[self._context].suspend()
            self._context_time = self._machine.signals.clock.monotonic()
        self._context = context
        if context not in self._recorders:
            self._recorders[context] = GuardRecorder(self._config, {})
        return self._recorders[context]

    def _load_recorders(self) -> dict[str, GuardRecorder]:
        """Return the stored recorders by context. A failure disables writes, so that the file is never overwritten."""
        try:
            return {
                context: GuardRecorder(self._config, self._select_valid_histories(data))
                for context, data in self._store.read_calibrations().items()
            }
        except ObservationStoreError as error:
            reason = str(error)
        except (LookupError, TypeError, ValueError) as error:
            reason = f"{self._store.path}: damaged ({error!r})"
        self._can_write = False
        self._report_error(f"{reason}; repair or remove the file, and restart")
        return {}

    def _select_valid_histories(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return the histories in `data` whose knobs and guard are defined as in the config."""
        return {
            name: history
            for name, history in data["histories"].items()
            if data["knobs"] == self._knob_definitions and data["guards"][name] == self._guard_definitions.get(name)
        }

    def _save_new_samples(self) -> None:
        for context, recorder in self._recorders.items():
            if recorder.has_new_samples and self._can_write:
                recorder.has_new_samples = False
                self._last_save_time = self._machine.signals.clock.monotonic()
                data = {"knobs": self._knob_definitions, "guards": self._guard_definitions}
                self._executor.submit(self._write_context, context, data | {"histories": recorder.serialize()})

    def _write_context(self, context: str, data: Mapping[str, Any]) -> None:
        try:
            self._store.save_calibration(context, data)
            self.error_message = ""
        except ObservationStoreError as error:
            self._recorders[context].has_new_samples = True  # retry
            self._report_error(str(error))

    def _report_error(self, message: str) -> None:
        if message != self.error_message:
            log.warning("The readings of guards are not stored: %s.", message)
        self.error_message = message
