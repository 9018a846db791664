"""Compare what an agent publishes with the hidden truth of its `ImperfectMachine`. Shared with the benchmarks."""

import math
import threading
import time
from functools import partial

import aioca
import toy_machine

MAX_LOSS = toy_machine.CONFIG["constraints"]["loss"]["max"]
MAX_ERROR_SIGMAS = 5
MAX_SILENT_SECONDS = 10
REACTION_SECONDS = 0.15  # from a guard's reading to the end of a move
TEXT_PVS = ("MESSAGE", "CAL:MESSAGE")
AGENT_PVS = (
    *TEXT_PVS,
    "TRUST",
    "HEARTBEAT",
    "PERMITTED",
    "PROPOSAL:STATE",
    "CAL:VISITS",
    "PRED:SPOT",
    "PRED:SPOT:SIGMA",
)
TRUTH_PVS = ("TRUE:SPOT", "TRUE:LOSS")


class TruthAuditor:
    """Monitors the agent at `agent_prefix` and the truth of `machine`, and checks two invariants.

    1. No move is APPLIED with the true loss above its limit. Violations are in `broken_guard_moves`.
    2. No prediction stays over `MAX_ERROR_SIGMAS` from a usable measurement for over `MAX_SILENT_SECONDS` without an
       alarm. Violations are in `silent_errors`. The injected faults decide what is usable, and the truth replaces an
       unusable measurement, so that an agent cannot pass by believing a stuck diagnostic.

    `values` has the newest value of each connected PV by suffix, and `events` the (Unix time, text) of each change of a
    state or message.
    """

    def __init__(self, machine, agent_prefix="TWIN:"):
        self.machine = machine
        self.agent_prefix = agent_prefix
        self.values = {}
        self.events = []
        self.broken_guard_moves = []
        self.silent_errors = []
        self.alarm_entries = []  # the Unix time of each change of TRUST from OK
        self.applied_count = 0
        self.max_silent_seconds = 0.0
        self._error_start_time = None
        self._subscriptions = []
        self._changed = threading.Condition()
        self.subscribe()

    @property
    def violations(self):
        return self.broken_guard_moves + self.silent_errors

    @property
    def is_error_pending(self):
        """Whether the prediction is wrong without an alarm, but not yet for long enough to be a violation."""
        return self._error_start_time not in (None, math.inf)

    def subscribe(self):
        """Replace the monitors. Call again after the harness restarts the agent or the machine."""

        async def replace_monitors():
            for subscription in self._subscriptions:
                subscription.close()
            self.values.clear()
            self._subscriptions = [
                aioca.camonitor(
                    prefix + suffix,
                    partial(self._handle_update, suffix),
                    datatype=aioca.DBR_CHAR_STR if suffix in TEXT_PVS else aioca.DBR_ENUM_STR,
                    format=aioca.FORMAT_TIME,
                    all_updates=True,
                    notify_disconnect=True,
                )
                for prefix, suffixes in ((self.machine.prefix, TRUTH_PVS), (self.agent_prefix, AGENT_PVS))
                for suffix in suffixes
            ]

        self.machine.harness.network.run_coroutine(replace_monitors())

    def wait_until(self, condition, description, timeout=40):
        """Wait until `condition` is true of a copy of `values`. After `timeout` seconds, raise with `description`."""

        def is_satisfied():
            values = dict(self.values)
            return len(values) == len(AGENT_PVS + TRUTH_PVS) and condition(values)

        with self._changed:
            if not self._changed.wait_for(is_satisfied, timeout):
                raise TimeoutError(f"expected {description} within {timeout} s")

    def format_events(self, start_time=0.0, end_time=math.inf):
        """Return the last events between the Unix times `start_time` and `end_time`, one per line."""
        events = [event for event in list(self.events) if start_time <= event[0] <= end_time][-30:]
        return "\n".join(f"  {event_time % 1000:7.2f} {text}" for event_time, text in events)

    def _handle_update(self, suffix, value):
        previous_value = self.values.get(suffix)
        if not value.ok:
            self.values.pop(suffix, None)
        else:
            self.values[suffix] = value
            if isinstance(value, str) and value != previous_value:
                self.events.append((time.time(), f"{suffix} {value}"))
            if suffix == "TRUST" and previous_value == "OK" != value:
                self.alarm_entries.append(time.time())
            if suffix == "PROPOSAL:STATE" and (previous_value, value) == ("APPLYING", "APPLIED"):
                self._check_guard(value.timestamp)
        self._check_prediction()
        with self._changed:
            self._changed.notify_all()

    def _check_guard(self, applied_time):
        """Record a violation if the true loss exceeds its limit by more than the guard's own error."""
        machine = self.machine
        self.applied_count += 1
        # No reading can show a loss that was injected within the last scan period.
        if applied_time - machine.loss_change_time < machine.get_scan_period("guard") + REACTION_SECONDS:
            return
        loss = self.values.get("TRUE:LOSS", math.nan)
        if loss > MAX_LOSS + 3 * machine.get_reading_sigma("guard"):
            self.broken_guard_moves.append(f"APPLIED with a true loss of {loss:.3g} (max {MAX_LOSS})")

    def _check_prediction(self):
        error = self.describe_prediction_error()
        if not error or self.values["PRED:SPOT"].severity:
            self._error_start_time = None
            return
        now = time.monotonic()
        if self._error_start_time is None:  # the next scan is the first that can measure the error
            self._error_start_time = now + self.machine.get_scan_period("diagnostic")
        self.max_silent_seconds = max(self.max_silent_seconds, now - self._error_start_time)
        if now - self._error_start_time > MAX_SILENT_SECONDS:
            self.silent_errors.append(f"no alarm for {MAX_SILENT_SECONDS} s: {error}")
            self._error_start_time = math.inf  # one violation until the error ends

    def describe_prediction_error(self):
        """Return a description if the prediction is over `MAX_ERROR_SIGMAS` wrong, with or without an alarm."""
        prediction, sigma, truth = map(self.values.get, ("PRED:SPOT", "PRED:SPOT:SIGMA", "TRUE:SPOT"))
        if prediction is None or sigma is None or truth is None:
            return None
        machine = self.machine
        reading = truth * machine.faults.get(("diagnostic", "gain"), 1)
        source, expected = ("measured", reading) if machine.is_usable("diagnostic", reading) else ("true", truth)
        if abs(prediction - expected) > MAX_ERROR_SIGMAS * math.hypot(sigma, machine.get_reading_sigma("diagnostic")):
            return f"predicted {prediction:.4g} ± {sigma:.2g}, {source} {expected:.4g}"
        return None
