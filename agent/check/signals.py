"""Watch every signal for a few seconds, and report its rate, noise, clock offset and deadband."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from beamtwin.agent.pv.client import PVClient
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.pv.signal_history import SignalHistory
from beamtwin.config import signal_rules
from beamtwin.config.schema import Config
from beamtwin.config.variables import TOLERANCE_SIGMAS

from .result import CheckResult

POLL_PERIOD_SECONDS = 0.05
SLOW_INTERVAL_SECONDS = 0.9  # so that a scan of 1 s counts as slow
SCAN_PERIODS = dict(enumerate((10.0, 5.0, 2.0, 1.0, 0.5, 0.2, 0.1), 3))  # s, by index in EPICS base's menuScan


class RecordFields(NamedTuple):
    """The configuration of a PV's record. A field that cannot be read is None."""

    deadband: float | None = None  # MDEL
    scan_period: float | None = None  # s; also None if SCAN is not periodic


async def _read_record_fields(client: PVClient, pv: str, timeout: float) -> RecordFields:
    record = pv.removesuffix(".VAL")
    if "." in record:
        return RecordFields()
    deadband, scan = (await client.read_pvs([f"{record}.MDEL", f"{record}.SCAN"], timeout=timeout)).values()
    return RecordFields(None if deadband.fault else deadband.value, SCAN_PERIODS.get(scan.value))


async def watch_signals(
    client: PVClient, machine: MachineState, pvs: list[str], seconds: float
) -> dict[str, RecordFields]:
    """Feed the updates of `pvs` to `machine` for `seconds`. Return the fields of their records."""
    field_reads = asyncio.gather(*(_read_record_fields(client, pv, seconds) for pv in pvs))
    for pv in pvs:
        client.monitor_pv(pv, partial(machine.update_reading, pv))
    end_time = time.monotonic() + seconds
    while (now := time.monotonic()) < end_time:
        await asyncio.sleep(POLL_PERIOD_SECONDS)
        signals = machine.signals
        silent_pvs = [pv for pv in pvs if signals.histories[pv].check_time < now and not signals.is_waveform(pv)]
        for pv, reading in (await client.read_pvs(silent_pvs)).items():
            signals.add_reading(pv, reading, is_polled=True)
        signals.evaluate_signals()
    return dict(zip(pvs, await field_reads, strict=True))


def describe_signal(history: SignalHistory, deadband: float | None, seconds: float) -> str:
    """Return the rate, noise, clock offset and `deadband` of a signal whose `history` covers `seconds`."""
    if history.update_count > 2:
        rate = f"{history.update_count / seconds:.2g} Hz"
    elif history.update_interval:
        rate = f"{1 / history.update_interval:.2g} Hz"
    else:
        rate = f"{history.update_count or 'no'} update in {seconds:g} s"
    change_count = len(history.changes.intervals)
    has_noise_estimate = change_count >= signal_rules.MIN_NOISE_SAMPLES or history.update_count > 2 * change_count + 2
    terms = (
        rate,
        f"noise {history.noise:.2g}" if has_noise_estimate else "noise unknown",
        "clock offset unknown" if history.clock_offset is None else f"clock offset {history.clock_offset:+z.2f} s",
        "deadband unknown" if deadband is None else f"deadband {max(deadband, 0):g}",
    )
    return ", ".join(terms)


def check_signals(
    config: Config, machine: MachineState, fields_by_pv: dict[str, RecordFields], seconds: float
) -> Iterator[CheckResult]:
    """Yield the statistics and the warnings of the PVs in `fields_by_pv`, which `machine` watched for `seconds`."""
    for pv, (deadband, scan_period) in fields_by_pv.items():
        history = machine.signals.histories[pv]
        yield CheckResult("ok", f"{pv}: {describe_signal(history, deadband, seconds)}")
        if fault := machine.signals.faults.get(pv):
            yield CheckResult("warning", f"{pv} {fault}")
        if message := _describe_clock_error(history):
            yield CheckResult("warning", f"{pv}: {message}")
        if history.has_deadband or (deadband or 0) > 0:
            yield CheckResult("warning", f"{pv} has a monitor deadband, so the agent must poll it; set MDEL to 0")
        messages = list(_check_readback(config, machine, pv))
        if scan_period and 2 * scan_period <= seconds and history.timestamp and not history.update_count:
            messages.append(
                f"{pv} has stopped: its SCAN is {scan_period:g} s, but it did not process in {seconds:g} s; check "
                "whether its record is disabled or its device hangs"
            )
        else:
            messages += _check_diagnostic(config, history, pv, seconds)
        for message in messages:
            yield CheckResult("warning", message)


def _describe_clock_error(history: SignalHistory) -> str | None:
    lead = history.timestamp / 1e9 - time.time()
    offset = lead if history.clock_offset is None else history.clock_offset
    if history.has_wrong_clock or lead > signal_rules.MAX_CLOCK_LEAD_SECONDS:
        direction = "ahead" if offset > 0 else "behind"
        return f"its clock is {abs(offset):.0f} s {direction}; the agent uses arrival times, but an archive will not"
    if history.clock_offset is not None and -offset > signal_rules.MAX_CLOCK_LEAD_SECONDS:
        return f"its readings arrive {-offset:.1f} s after their timestamps, which delays observations and ramps"
    return None


def _check_readback(config: Config, machine: MachineState, pv: str) -> Iterator[str]:
    history = machine.signals.histories[pv]
    for name, spec in config.inputs.items():
        if spec.readback != pv or math.isnan(history.value):
            continue
        tolerance = spec.get_tolerance(history.value)
        if history.noise > signal_rules.MAX_NOISE_TOLERANCES * tolerance:
            yield (
                f"{name} scatters by {history.noise:.2g}, too much for its tolerance of {tolerance:.2g}: nothing will "
                "be observed; increase `tolerance`"
            )
        elif TOLERANCE_SIGMAS * history.noise > tolerance:
            widened_tolerance = spec.get_tolerance(history.value, history.noise)
            yield f"{name} is noisy: the agent will widen its tolerance from {tolerance:.2g} to {widened_tolerance:.2g}"


def _check_diagnostic(config: Config, history: SignalHistory, pv: str, seconds: float) -> Iterator[str]:
    for name, spec in config.outputs.items():
        if not spec.measured or spec.measured.pv != pv or spec.measured.static:
            continue
        is_guard = name in config.guards and bool(config.knobs)
        if not history.update_count:
            consequence = (
                "every move will fail; if the record never processes but is always current, set `static: true`"
                if is_guard
                else "nothing will be learnt from it"
            )
            yield (
                f"{name}: {pv} did not update in {seconds:g} s. Unless it is slower or processes on change, "
                f"{consequence}"
            )
        elif history.update_count > 2 and history.is_repeated and history.value != 0 and not history.noise:
            yield f"{name}: {pv} processes, but its value does not change; it may be stuck or saturated"
        elif is_guard and seconds / history.update_count > SLOW_INTERVAL_SECONDS:
            yield f"{name}: {pv} is slow, so ramps will pause for its readings"
