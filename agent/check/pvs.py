"""Read-only check of every PV in a config."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from beamtwin.agent.control.messages import format_readback_mismatch
from beamtwin.agent.pv.client import PVClient
from beamtwin.agent.pv.machine_state import MachineState, Readings
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.schema import Config

from .result import CheckResult
from .signals import check_signals, watch_signals

CONNECT_TIMEOUT_SECONDS = 3.0


async def check_pvs(config: Config, watch_seconds: float) -> tuple[list[CheckResult], dict[str, Any], str | None]:
    """Watch every PV for `watch_seconds`. Return the results, each usable variable's value, and the context or None."""
    machine = MachineState(config)
    with closing(PVClient()) as client:
        readings = await client.read_pvs(machine.latest_readings, timeout=CONNECT_TIMEOUT_SECONDS)
        usable_pvs = [
            pv
            for pv, reading in readings.items()
            if not reading.fault or (pv in config.context and isinstance(reading.value, str))
        ]
        for pv, reading in readings.items():
            machine.update_reading(pv, reading)
        fields_by_pv = await watch_signals(client, machine, usable_pvs, watch_seconds) if usable_pvs else {}
        setpoints = [pv for pv in machine.setpoint_pvs.values() if pv in usable_pvs]
        readings |= await client.read_pvs(usable_pvs, with_limits=setpoints)
        write_faults = {
            pv: fault for pv in setpoints if config.safety.operators and (fault := client.get_write_fault(pv))
        }
    results = [CheckResult("problem", f"{pv} {readings[pv].fault}") for pv in readings if pv not in usable_pvs]
    results += check_signals(config, machine, fields_by_pv, watch_seconds)
    results += [CheckResult("problem", f"{pv} {fault}") for pv, fault in write_faults.items()]
    usable_pvs = [pv for pv in usable_pvs if pv not in machine.signals.faults]
    values: dict[str, Any] = {}
    for name in machine.source_pvs:
        if name in config.array_inputs and not config.array_inputs[name].readback:
            continue
        if set(usable_pvs).issuperset(machine.list_pvs([name])):
            results += _check_variable(config, machine, name, readings, values)
    if set(usable_pvs).issuperset(config.safety.permits) and (fault := machine.get_permit_fault(readings)):
        results.append(CheckResult("warning", f"no permit now: {fault}"))
    try:
        return results, values, machine.get_context(readings)
    except UnusableValueError:
        return results, values, None


def _check_variable(
    config: Config, machine: MachineState, name: str, readings: Readings, values: dict[str, Any]
) -> Iterator[CheckResult]:
    """Yield the results for the variable `name`, and add it to `values` if it is usable."""
    try:
        machine.require_conditions((config.all_inputs.get(name) or config.outputs[name]).valid_when, readings)
    except UnusableValueError as error:
        yield CheckResult("warning", f"{name} is not valid now: {error}")
        return
    try:
        if name in config.outputs:
            values[name] = machine.measure_output(name, readings)
            yield CheckResult("ok", f"{name} measures {values[name]:.6g} {config.outputs[name].units}")
        elif name in config.array_inputs:
            values[name] = machine.get_array_input(name, readings)
            yield CheckResult("ok", f"{name} has {values[name].size} elements")
        else:
            values[name] = machine.get_input(name, readings)
            yield from _check_input(config, machine, name, readings)
    except UnusableValueError as error:
        yield CheckResult("problem", f"{name}: {error}")


def _check_input(config: Config, machine: MachineState, name: str, readings: Readings) -> Iterator[CheckResult]:
    spec = config.inputs[name]
    value = machine.get_input(name, readings)
    low, high = spec.range
    if low - spec.get_tolerance(low) <= value <= high + spec.get_tolerance(high):
        yield CheckResult("ok", f"{name} is {value:.6g} {spec.units}")
    else:
        yield CheckResult("warning", f"{name} is {value:.6g}, outside its range [{low:g}, {high:g}]; check the units")
    if not spec.tune:
        return
    if not spec.is_close(value, setpoint := machine.get_setpoint(name, readings), machine.get_input_noise(name)):
        mismatch = format_readback_mismatch(name, value, setpoint)
        yield CheckResult("warning", f"{mismatch}; if it is not ramping, increase `tolerance`")
    drive_limits = readings[machine.setpoint_pvs[name]].drive_limits
    if drive_limits and (drive_limits[0] > spec.tune.limits[0] or drive_limits[1] < spec.tune.limits[1]):
        interval = f"[{drive_limits[0]:g}, {drive_limits[1]:g}]"
        yield CheckResult("warning", f"{name}: the record's drive limits {interval} exclude part of `tune.limits`")
