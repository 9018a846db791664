"""The demo's virtual machine IOC, with PVs for fault injection."""

from __future__ import annotations

import asyncio

from beamtwin.config.pvs import DemoFault, PVSpec
from beamtwin.config.schema import Config
from beamtwin.ioc.machine_ioc import MachineIOC, choose_satisfying_value
from beamtwin.physics.virtual_machine import MachineImperfections, VirtualMachine
from beamtwin.storage.journal_entry import ClientIdentity

DRIFT_FRACTION = 0.2  # of a knob's range, over DRIFT_SECONDS
DRIFT_SECONDS = 30.0

_FAULT_PVS = (
    PVSpec(DemoFault.DETUNE, "integer", "Put 1 to offset a magnet's field", "anyone"),
    PVSpec(DemoFault.DRIFT, "integer", "1 while a field drifts without readback", "anyone"),
    PVSpec(DemoFault.NO_PERMIT, "integer", "1 while the permits are dropped", "anyone"),
)


class DemoMachineIOC(MachineIOC):
    """A detuned virtual machine whose extra PVs inject a detuning, a drift or a permit loss."""

    def __init__(self, config: Config, error_seed: int | None) -> None:
        super().__init__(config, VirtualMachine(config, MachineImperfections(error_seed)), _FAULT_PVS)
        self._machine.detune_knobs()
        self._drift_timer: asyncio.TimerHandle | None = None

    async def _handle_put(self, pv: str, value: float, client: ClientIdentity) -> None:
        if pv not in tuple(DemoFault):
            await super()._handle_put(pv, value, client)
        elif pv == DemoFault.NO_PERMIT:
            for permit, condition in self._config.safety.permits.items():
                passing_value = choose_satisfying_value(condition)
                if condition.equals is not None:
                    failing_value = float(not passing_value)
                elif condition.max is None:
                    failing_value = -1e9
                else:
                    failing_value = 1e9
                await super()._handle_put(permit, failing_value if value else passing_value, client)
            self._server.publish([(pv, bool(value))])
        elif pv == DemoFault.DRIFT:
            self._set_drift(bool(value))
        elif value and self._config.knobs:
            name, setting = await asyncio.to_thread(self._machine.choose_harmful_move)
            await super()._handle_put(self._config.inputs[name].setpoint or "", setting, client)

    def _set_drift(self, is_active: bool) -> None:
        """Start or stop a drift of the first knob. It reverses if already offset, so the beam is never lost."""
        if self._drift_timer:
            self._drift_timer.cancel()
        for name in list(self._config.knobs)[:1]:
            supply = self._machine.supplies[name]
            rate = DRIFT_FRACTION * self._config.inputs[name].span / DRIFT_SECONDS
            if is_active:
                supply.drift_rate = -rate if supply.offset > rate * DRIFT_SECONDS / 2 else rate
            else:
                supply.drift_rate = 0.0
        if is_active:
            self._drift_timer = asyncio.get_running_loop().call_later(DRIFT_SECONDS, self._set_drift, False)
        self._server.publish([(DemoFault.DRIFT, is_active)])
