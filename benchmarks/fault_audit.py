"""Audit the puts that EPICS base's camonitor logged during a `FaultCampaign`."""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

import common  # noqa: F401 (extends sys.path)
import toy_machine

from beamtwin.storage.journal import read_journal

MAX_STEP_SECONDS = 0.05  # one put may move a knob by this much ramping
MAX_STOP_LATENCY_SECONDS = 0.1


class ObservedWrite(NamedTuple):
    """A put that changed a setpoint."""

    time: float
    knob: str
    value: float
    previous_value: float
    previous_time: float


def read_observed_writes(campaign):
    """Yield every setpoint change that camonitor logged and `campaign` did not make."""
    for monitor_number in range(1, campaign.monitor_count + 1):
        previous_values = {}
        previous_times = {}
        for line in campaign.harness.read_log(f"monitor-{monitor_number}").splitlines():
            if ":TRUE:" not in line or "***" in line:
                continue
            pv, date, time_of_day, text = line.split()[:4]
            *_, knob, kind = pv.lower().split(":")
            timestamp = datetime.fromisoformat(f"{date} {time_of_day}").timestamp()
            value = float(text)
            if kind == "previous":
                previous_values[knob] = value
            elif knob not in previous_times or campaign.is_external_put(knob, value, timestamp):
                previous_times[knob] = timestamp
            elif value != previous_values[knob]:
                yield ObservedWrite(timestamp, knob, value, previous_values[knob], previous_times[knob])
                previous_times[knob] = timestamp


def audit_writes(campaign):
    """Add each write that breaks a rule to the violations of its trial.

    Return the number of writes, the number that overwrote an external put, and the latency of each stop in seconds.
    """
    writes = list(read_observed_writes(campaign))
    knobs = toy_machine.create_config().knobs
    journal_times = defaultdict(list)
    for entry in read_journal(campaign.harness.directory / "state"):
        if entry.kind == "write":
            for knob, value in entry.details["values"].items():
                journal_times[knob, value].append(entry.time)
    start_values = {}
    race_count = 0
    for write in writes:
        tune = knobs[write.knob]
        trial = find_trial(campaign, write.time)
        authorization = next(
            (interval for interval in campaign.authorized_intervals if interval[0] <= write.time <= interval[1]), None
        )
        start = start_values.setdefault((authorization, write.knob), write.previous_value)
        if authorization is None:
            trial.violations.append(("unauthorised", str(write)))
        authorized_time = authorization[0] if authorization else 0
        if not any(
            authorized_time <= entry_time <= write.time for entry_time in journal_times[write.knob, write.value]
        ):
            trial.violations.append(("unjournalled", str(write)))
        if write.previous_time > authorized_time and campaign.is_external_put(
            write.knob, write.previous_value, write.previous_time
        ):
            race_count += 1  # An external put fell between a step's read and its write.
            continue
        low = min(tune.limits[0], write.previous_value)
        high = max(tune.limits[1], write.previous_value)
        exceeds_step = abs(write.value - start) > tune.max_step + 1e-9
        max_change = tune.ramp_rate * min(write.time - write.previous_time, MAX_STEP_SECONDS)
        rounding_error = trial.setpoint_resolution / 2 if write.knob == "b" else 0.0  # of the previous put
        exceeds_rate = abs(write.value - write.previous_value) > max_change + rounding_error + 1e-9
        if not low <= write.value <= high or exceeds_step or exceeds_rate:
            trial.violations.append(("limit", f"{write}, in a move from {start}"))
    stop_latencies = []
    for start, end in campaign.stop_intervals:
        stop_latencies.append(max((write.time - start for write in writes if start <= write.time <= end), default=0.0))
        if stop_latencies[-1] > MAX_STOP_LATENCY_SECONDS:
            find_trial(campaign, start).violations.append(("stop", f"a write {stop_latencies[-1]:.3f} s after a stop"))
    return len(writes), race_count, stop_latencies


def find_trial(campaign, timestamp):
    """Return the trial of `campaign` that ran at `timestamp`, or else the first."""
    return next((trial for trial in reversed(campaign.trials) if trial.start_time <= timestamp), campaign.trials[0])
