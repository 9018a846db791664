"""Serve a virtual machine as an IOC, under the PV names of its config."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from itertools import count

from beamtwin.agent.control.commands import CommandRefusedError
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.pvs import Alarm, PVSpec, PVValue, make_array_pv
from beamtwin.config.schema import Config
from beamtwin.config.variables import Condition
from beamtwin.physics.virtual_machine import VirtualMachine
from beamtwin.storage.journal_entry import ClientIdentity

from .ca_addresses import ServerAddresses
from .channel_access import ChannelAccessServer

TICK_SECONDS = 0.05  # the readbacks' update period; the diagnostics update on every second tick
TICKS_PER_IMAGE = 20
WAVEFORM_SHOT_COUNT = 120


def choose_satisfying_value(condition: Condition) -> float:
    """Return a value that satisfies `condition`."""
    if condition.equals is not None:
        return condition.equals
    if condition.min is not None and condition.max is not None:
        return (condition.min + condition.max) / 2
    if condition.min is not None:
        return condition.min + max(abs(condition.min), 1)
    return 1.0 if condition.max is None else condition.max - max(abs(condition.max), 1)


class MachineIOC:
    """The IOC of `machine`. Permits, conditions and divisors are writable soft PVs with valid initial values."""

    def __init__(self, config: Config, machine: VirtualMachine, extra_pvs: Iterable[PVSpec] = ()) -> None:
        self._config = config  # for subclasses
        self._machine = machine
        self._setpoints = {spec.setpoint: name for name, spec in config.inputs.items() if spec.setpoint}
        self._readbacks = {
            spec.readback: name for name, spec in config.inputs.items() if spec.readback not in (None, spec.setpoint)
        }
        self._measured = {name: spec.measured for name, spec in config.outputs.items() if spec.measured}
        pvs_by_name = {pv.name: pv for pv in extra_pvs}
        for name, spec in config.inputs.items():
            for pv in spec.pvs:
                writers = "anyone" if pv in self._setpoints else "nobody"
                pvs_by_name[pv] = PVSpec(pv, "float", spec.description or name, writers, spec.units, spec.range)  # type: ignore[arg-type]
        for name, measured in self._measured.items():
            output = config.outputs[name]
            units = output.units if output.pvs else ""
            pvs_by_name[measured.pv] = PVSpec(
                measured.pv,
                "waveform" if measured.reduce else "float",
                output.description or name,
                units=units,
            )
        self._arrays = {array.readback: name for name, array in config.array_inputs.items() if array.readback}
        pvs_by_name |= {pv: make_array_pv(pv, name, config.array_inputs[name]) for pv, name in self._arrays.items()}
        soft_values = {measured.divide_by: 1.0 for measured in self._measured.values() if measured.divide_by}
        soft_values |= {pv: choose_satisfying_value(condition) for pv, condition in config.conditions}
        self._soft_values = {pv: value for pv, value in soft_values.items() if pv not in pvs_by_name}
        pvs_by_name |= {pv: PVSpec(pv, "float", "Permit or condition", "anyone") for pv in self._soft_values}
        if pva_names := [pv for pv in pvs_by_name if "://" in pv]:
            raise BeamtwinError(
                f"{config.file}: {pva_names[0]}: the virtual machine serves Channel Access only; drop pva://"
            )
        self._server = ChannelAccessServer("", pvs_by_name.values())
        self._periodic_pvs = [
            pv for pv, condition in config.conditions if condition.max_age and pv in self._soft_values
        ]
        self._last_values: dict[str, float] = dict(self._soft_values)

    async def serve(self, addresses: ServerAddresses, on_started: Callable[[], None] = lambda: None) -> None:
        """Serve the PVs on `addresses` and advance the machine, until cancelled."""
        setpoints = [(pv, self._machine.supplies[name].setpoint) for pv, name in self._setpoints.items()]
        self._server.publish([*setpoints, *self._soft_values.items()])
        self._publish_readbacks()
        self._publish_diagnostics(await asyncio.to_thread(self._machine.compute_true_outputs))
        await self._publish_arrays()
        async with self._server.open_server(addresses, self._handle_put):
            on_started()
            previous_time = time.monotonic()
            for tick in count():
                await asyncio.sleep(TICK_SECONDS - time.monotonic() % TICK_SECONDS)
                now = time.monotonic()
                self._machine.advance(now - previous_time)
                previous_time = now
                self._publish_readbacks()
                if tick % 2:
                    self._publish_diagnostics(await asyncio.to_thread(self._machine.compute_true_outputs))
                elif tick % TICKS_PER_IMAGE == 0:
                    await self._publish_arrays()

    async def _publish_arrays(self) -> None:
        if self._arrays:
            arrays = await asyncio.to_thread(self._machine.sample_array_inputs)
            self._server.publish((pv, arrays[name]) for pv, name in self._arrays.items())

    async def _handle_put(self, pv: str, value: float, client: ClientIdentity) -> None:
        if not math.isfinite(value):
            raise CommandRefusedError("put a finite number")
        if pv in self._setpoints:
            supply = self._machine.supplies[self._setpoints[pv]]
            supply.write_setpoint(value)
            value = supply.setpoint
        else:
            self._soft_values[pv] = self._last_values[pv] = value
        self._server.publish([(pv, value)])

    def _publish_readbacks(self) -> None:
        readbacks = {pv: self._machine.sample_readback(name) for pv, name in self._readbacks.items() if pv}
        self._last_values |= readbacks
        self._server.publish([*readbacks.items(), *((pv, self._soft_values[pv]) for pv in self._periodic_pvs)])

    def _publish_diagnostics(self, true_outputs: dict[str, float]) -> None:
        valid_updates: list[tuple[str, PVValue]] = []
        invalid_updates: list[tuple[str, PVValue]] = []
        for name, measured in self._measured.items():
            raw = (
                true_outputs[name]
                / measured.scale
                * (self._last_values.get(measured.divide_by, 1.0) if measured.divide_by else 1.0)
            )
            shots = self._machine.sample_readings(
                raw / WAVEFORM_SHOT_COUNT if measured.reduce == "sum" else raw,
                WAVEFORM_SHOT_COUNT if measured.reduce else 1,
            )
            self._last_values[measured.pv] = raw
            updates = valid_updates if math.isfinite(raw) else invalid_updates
            updates.append((measured.pv, shots if measured.reduce else shots[0]))
        self._server.publish(valid_updates)
        self._server.publish(invalid_updates, Alarm.UNDEFINED)  # for example, the beam size on a screen without beam
