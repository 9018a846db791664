"""The toy machine as a C IOC with a hidden truth, and with faults that can be switched on for each signal.

    machine, other = start_machines(harness, "TOY:", "OTHER:")
    toy_machine.start_agent(harness, toy_model, machine.config_changes)
    machine.set_fault("guard", "slow")
    machine.set_loss(slope=2, onset=3)
    ...
    assert machine.read_truth().loss < 1
    machine.reset()

The agent reads A:SP, A:RB, B:SP, B:RB, SOURCE, SPOT, LOSS and PERMIT. The records TRUE:* hold the truth. Without
faults, readbacks, diagnostics and the permit process at 10 Hz with no noise, and so post monitors only on change.
"""

import math
import sys
import time
from typing import NamedTuple

import skewed_clocks
from epics_harness import find_epics_tool, wait_until
from toy_machine import START_SETTINGS

from beamtwin.ioc.loopback import find_free_port

ROLE_SUFFIXES = {
    "setpoint": "{knob}:SP",
    "readback": "{knob}:RB",
    "diagnostic": "SPOT",
    "guard": "LOSS",
    "permit": "PERMIT",
}
KNOB_RANGES = {"a": (-1, 1), "b": (0, 10)}
NOMINAL_SCAN = ".1 second"
NOMINAL_LOSS = 0.2
SMALL_NOISE = {"readback": 0.003, "diagnostic": 0.005, "guard": 0.005, "permit": 0.005}  # sigmas of good sensors
MIN_PERMIT = 0.5  # the permit is analog, so that every fault applies to it: 1 is good and 0 is bad

# The value of each fault by role, in the signal's units. Those of a setpoint and a readback suit knob b.
DEFAULT_FAULT_VALUES = {
    "slow": {"setpoint": 1.0} | dict.fromkeys(["readback", "diagnostic", "guard", "permit"], "2 second"),
    "saturated": {"setpoint": 2.5, "readback": 2.5, "diagnostic": 1.2, "guard": 0.6, "permit": 0.8},
    "noisy": {"setpoint": 0.01, "readback": 0.1, "diagnostic": 0.05, "guard": 0.03, "permit": 0.03},
    "deadbanded": {"setpoint": 0.7, "readback": 0.7, "diagnostic": 0.5, "guard": 2.0, "permit": 2.0},
    "quantised": {"setpoint": 0.2, "readback": 0.2, "diagnostic": 0.1, "guard": 0.25, "permit": 0.25},
    "clock_skewed": dict.fromkeys(ROLE_SUFFIXES, "behind"),
    "slow_put": {"setpoint": 2.5},
    "gain": dict.fromkeys(["readback", "diagnostic", "guard"], 1.15),
}

# The (fault, value) that every role can have, by name. None selects the default value.
SIGNAL_FAULTS = {
    "slow": ("slow", None),
    "stopped": ("stopped", None),
    "frozen": ("frozen", None),
    "saturated": ("saturated", None),
    "noisy": ("noisy", None),
    "deadbanded": ("deadbanded", None),
    "quantised": ("quantised", None),
    "clock_behind": ("clock_skewed", "behind"),
    "clock_ahead": ("clock_skewed", "ahead"),
}
STUCK_FAULTS = ("stopped", "frozen")
# Removes the toy config's shortened times.
DEFAULT_TIMING = {"inputs.a.tune.timeout": None, "inputs.b.tune.timeout": None, "safety.settle": None}

_GAUSSIAN = "SQRT(-2*LN(1-.99998*RNDM))*COS(2*PI*RNDM)"


class Truth(NamedTuple):
    """The machine's real state, which the agent cannot read."""

    a: float
    b: float
    spot: float
    loss: float
    permit: float


def _format_sensor(name, truth):
    """Return the records of the signal `name`, which reads the record `truth`."""
    return f"""
record(calc, "{name}:ANALOG") {{
    field(INPA, "{truth}") field(B, 1) field(C, 0) field(D, 1e30) field(CALC, "MIN(D,A*B+C*{_GAUSSIAN})")
}}
record(calc, "{name}:DIGITAL") {{ field(INPA, "{name}:ANALOG PP") field(CALC, "C?VAL:(B?B*FLOOR(A/B+.5):A)") }}
record(ai, "{name}") {{ field(INP, "{name}:DIGITAL PP") field(SCAN, "{NOMINAL_SCAN}") field(PINI, RUNNING) }}
"""


def _format_knob(prefix, knob):
    """Return the records of `knob`. FILTER runs through SDIS, so it edits a put before the setpoint posts it.

    For each put, TRUE:<knob>:PREVIOUS posts the setpoint before it, and then TRUE:<knob>:PUT posts its unedited value.
    A put that a frozen setpoint discards moves nothing, so its predecessor is the previous put.
    """
    name = f"{prefix}{knob.upper()}"
    truth = f"{prefix}TRUE:{knob.upper()}"
    low, high = KNOB_RANGES[knob]
    return f"""
record(ao, "{name}:SP") {{
    field(VAL, {START_SETTINGS[knob]}) field(DRVL, {low}) field(DRVH, {high}) field(PINI, YES)
    field(SDIS, "{name}:SP:FILTER PP") field(FLNK, "{name}:SP:DRIVE")
}}
record(calcout, "{name}:SP:FILTER") {{
    field(INPA, "{name}:SP") field(INPE, "{name}:SP.PVAL") field(CALC, "D")
    field(INPB, "{name}:SP:RESOLUTION") field(INPC, "{name}:SP:FROZEN") field(INPD, "{name}:SP:STOPPED")
    field(INPF, "{truth}:PREVIOUS PP")
    field(DOPT, "Use OCAL") field(OCAL, "C?E:(B?B*FLOOR(A/B+.5):A)") field(OUT, "{name}:SP NPP")
    field(FLNK, "{truth}:PUT")
}}
record(ao, "{name}:SP:RESOLUTION") {{ field(VAL, 0) }}
record(ao, "{name}:SP:FROZEN") {{ field(VAL, 0) }}
record(ao, "{name}:SP:STOPPED") {{ field(VAL, 0) }}
record(calc, "{truth}:PREVIOUS") {{
    field(INPA, "{name}:SP:FILTER") field(INPB, "{name}:SP:FILTER.OVAL") field(INPC, "{name}:SP.PVAL")
    field(INPD, "{name}:SP:FROZEN") field(INPE, "{truth}:PUT") field(CALC, "D?E:(A?B:C)") field(MDEL, -1)
}}
record(ai, "{truth}:PUT") {{ field(INP, "{name}:SP:FILTER.A") field(MDEL, -1) }}
record(calcout, "{name}:SP:DRIVE") {{ field(INPA, "{name}:SP") field(CALC, "A") field(OUT, "{truth}.A PP") }}
record(calc, "{truth}") {{
    field(B, 1e30) field(C, 0) field(D, 1e30) field(FLNK, "{name}:FANOUT")
    field(CALC, "E:=MIN(D,A,VAL+B);MAX(E,VAL-B)+C*(RNDM+RNDM+RNDM-1.5)*2")
}}
record(fanout, "{name}:FANOUT") {{
    field(LNK1, "{name}:RB") field(LNK2, "{prefix}TRUE:SPOT") field(LNK3, "{prefix}TRUE:LOSS")
}}
""" + _format_sensor(f"{name}:RB", truth)


def format_machine_database(prefix):
    """Return the records of one machine, except for its permit."""
    return (
        f"""
record(ai, "{prefix}SOURCE") {{ field(VAL, 10) field(PINI, YES) field(FLNK, "{prefix}TRUE:SPOT") }}
record(calc, "{prefix}TRUE:SPOT") {{
    field(INPA, "{prefix}TRUE:A") field(INPB, "{prefix}TRUE:B") field(INPC, "{prefix}SOURCE") field(D, 1)
    field(E, 1) field(CALC, "D*E*(1+(A-0.3)**2+((B-6)/5)**2)*C/10") field(FLNK, "{prefix}SPOT")
}}
record(calc, "{prefix}TRUE:LOSS") {{
    field(A, {NOMINAL_LOSS}) field(INPE, "{prefix}TRUE:B") field(D, 1)
    field(CALC, "D*(A+MAX(0,B*(E-C)))") field(FLNK, "{prefix}LOSS")
}}
"""
        + "".join(_format_knob(prefix, knob) for knob in KNOB_RANGES)
        + "".join(_format_sensor(f"{prefix}{name}", f"{prefix}TRUE:{name}") for name in ("SPOT", "LOSS"))
    )


def format_permit_database(prefix):
    """Return the records of one machine's permit."""
    truth = f'record(ao, "{prefix}TRUE:PERMIT") {{ field(VAL, 1) field(PINI, YES) field(FLNK, "{prefix}PERMIT") }}'
    return truth + _format_sensor(f"{prefix}PERMIT", f"{prefix}TRUE:PERMIT")


def start_ioc(harness, database, role="machine", has_clocks=True):
    """Start a C IOC named `role` that serves `database`. The fault "clock_skewed" requires `has_clocks`."""
    environment = {}
    if has_clocks:
        if "clocks" not in harness.processes:
            command = [sys.executable, "-P", skewed_clocks.__file__, find_free_port()]
            harness.start_process("clocks", command, ready_text=skewed_clocks.READY_TEXT)
        environment["EPICS_CA_ADDR_LIST"] = f"127.0.0.1:{harness.processes['clocks'].args[-1]}"
        database += "".join(
            f'\nrecord(ai, "CLOCK:{role}:{name}") {{ field(INP, "CLOCK:SOURCE:{name} CP") field(TSE, -2) }}'
            for name in skewed_clocks.CLOCK_OFFSETS
        )
    (harness.directory / f"{role}.db").write_text(database)
    command = [find_epics_tool("softIoc"), "-d", f"{role}.db"]
    harness.start_process(role, command, role, "All initialization complete", environment)
    for name in skewed_clocks.CLOCK_OFFSETS if has_clocks else ():
        harness.purge_channels(f"CLOCK:{role}:")
        wait_until(lambda name=name: harness.get(f"CLOCK:{role}:{name}").severity == 0, message=f"no clock {name}")


def start_machines(harness, *prefixes, has_clocks=True):
    """Start the C IOC "machine" with one machine for each of `prefixes`, and return their `ImperfectMachine`s."""
    database = "".join(format_machine_database(prefix) + format_permit_database(prefix) for prefix in prefixes)
    start_ioc(harness, database, has_clocks=has_clocks)
    return [ImperfectMachine(harness, prefix) for prefix in prefixes]


class ImperfectMachine:
    """Switches the faults of the machine whose PVs start with `prefix`, and reads its truth.

    `permit_ioc` is the role of the IOC that serves the permit. `faults` has the value of each active (role, fault).
    """

    def __init__(self, harness, prefix="TOY:", permit_ioc="machine"):
        self.harness = harness
        self.prefix = prefix
        self._permit_ioc = permit_ioc
        self.faults = {}
        self.loss_change_time = -math.inf  # Unix time of the last `set_loss`
        self._nominal_faults = {}
        self._nominal_values = {}  # by suffix, for each field that differs from its nominal value

    @property
    def config_changes(self):
        """The changes that point the toy machine's config at this machine."""
        return {
            **{
                f"inputs.{knob}.{role}": self.get_pv(role, knob)
                for knob in KNOB_RANGES
                for role in ("setpoint", "readback")
            },
            "inputs.source.readback": f"{self.prefix}SOURCE",
            "outputs.spot.measured": self.get_pv("diagnostic"),
            "outputs.loss.measured": self.get_pv("guard"),
            "safety.permits": {self.get_pv("permit"): {"min": MIN_PERMIT}},
        }

    def get_pv(self, role, knob="b"):
        """Return the name of the PV that has `role`."""
        return self.prefix + ROLE_SUFFIXES[role].format(knob=knob.upper())

    def read_truth(self):
        """Return the present `Truth`."""
        return Truth(*map(float, self.harness.get([f"{self.prefix}TRUE:{name.upper()}" for name in Truth._fields])))

    def set_fault(self, role, fault, value=None, knob="b"):
        """Give the signal of `role` the `fault`. Faults combine. `value` defaults to `DEFAULT_FAULT_VALUES`.

        | fault        | readback, diagnostic, guard, permit     | setpoint                                         |
        | slow         | SCAN is `value`                         | the magnet follows at `value` units per second   |
        | stopped      | the record no longer processes          | a put changes VAL, but nothing processes         |
        | frozen       | it processes, and keeps its last value  | it processes, and discards every put             |
        | saturated    | it reads at most `value`                | the magnet stops at `value`                      |
        | noisy        | Gaussian noise, with sigma `value`      | the magnet has a ripple, with sigma `value`      |
        | deadbanded   | MDEL and ADEL are `value`               | the same                                         |
        | quantised    | it rounds to multiples of `value`       | the same                                         |
        | clock_skewed | "behind" by 40 s, or "ahead" by a year  | the same                                         |
        | gain         | it reads `value` times the truth        |                                                  |
        | passive      | it processes only if the truth does     |                                                  |
        | slow_put     |                                         | a put takes effect and completes after `value` s |
        """
        if value is None and fault in DEFAULT_FAULT_VALUES:
            value = DEFAULT_FAULT_VALUES[fault][role]
        name = self.get_pv(role, knob).removeprefix(self.prefix)
        ioc = self._permit_ioc if role == "permit" else "machine"
        fields = {
            "deadbanded": {f"{name}.MDEL": value, f"{name}.ADEL": value},
            "clock_skewed": {f"{name}.TSEL": f"CLOCK:{ioc}:{value}.TIME"},
        }
        if role == "setpoint":
            truth = f"TRUE:{knob.upper()}"
            fields |= {
                "slow": {f"{truth}.SCAN": NOMINAL_SCAN, f"{truth}.B": value / 10 if fault == "slow" else None},
                "stopped": {f"{name}:STOPPED": 1},
                "frozen": {f"{name}:FROZEN": 1},
                "saturated": {f"{truth}.D": value},
                "noisy": {f"{truth}.SCAN": NOMINAL_SCAN, f"{truth}.C": value},
                "quantised": {f"{name}:RESOLUTION": value},
                "slow_put": {f"{name}:DRIVE.ODLY": value},
            }
        else:
            fields |= {
                "slow": {f"{name}.SCAN": value},
                "stopped": {f"{name}.SCAN": "Event"},
                "passive": {f"{name}.SCAN": "Passive"},
                "frozen": {f"{name}:DIGITAL.C": 1},
                "saturated": {f"{name}:ANALOG.D": value},
                "noisy": {f"{name}:ANALOG.C": value},
                "quantised": {f"{name}:DIGITAL.B": value},
                "gain": {f"{name}:ANALOG.B": value},
            }
        self.set_fields(fields[fault])
        self.faults[role, fault] = value

    def add_small_noise(self):
        """Give every sensor `SMALL_NOISE`. Only noise distinguishes a constant guard or permit from a frozen one."""
        self.set_fault("readback", "noisy", SMALL_NOISE["readback"] / 5, knob="a")
        for role, sigma in SMALL_NOISE.items():
            self.set_fault(role, "noisy", sigma)

    def set_model_error(self, factor):
        """Make the true spot `factor` times the model's."""
        self.set_fields({"TRUE:SPOT.E": factor})

    def get_scan_period(self, role):
        """Return the scan period of the sensor of `role`, in seconds."""
        return float(self.faults.get((role, "slow"), NOMINAL_SCAN).split()[0])

    def get_reading_sigma(self, role):
        """Return the standard deviation of the noise and rounding error of the sensor of `role`."""
        return math.hypot(self.faults.get((role, "noisy"), 0), self.faults.get((role, "quantised"), 0) / math.sqrt(12))

    def is_usable(self, role, true_value):
        """Return whether the sensor of `role` can measure `true_value`."""
        is_stuck = any((role, fault) in self.faults for fault in STUCK_FAULTS)
        return not is_stuck and true_value < self.faults.get((role, "saturated"), math.inf)

    def set_loss(self, base=NOMINAL_LOSS, slope=0.0, onset=0.0):
        """Make the true loss `base + max(0, slope * (b - onset))`. The config's limit is 1."""
        self.set_fields({"TRUE:LOSS.C": onset, "TRUE:LOSS.B": slope, "TRUE:LOSS.A": base})
        self.loss_change_time = time.time()

    def set_permit(self, is_granted):
        """Set the true permit."""
        self.set_fields({"TRUE:PERMIT": int(is_granted)})

    def set_beam(self, is_on):
        """Switch the beam. Without it, the true spot and loss are 0."""
        self.set_fields({"TRUE:SPOT.D": int(is_on), "TRUE:LOSS.D": int(is_on)})

    def set_fields(self, values):
        """Put `values`, a dictionary by PV suffix, and record the previous values for `clear_faults`."""
        for suffix, value in values.items():
            if suffix not in self._nominal_values:
                self._nominal_values[suffix] = self.harness.get(self.prefix + suffix)
            self._put(suffix, value)

    def make_faults_nominal(self):
        """Make the present faults permanent, as for a machine that is always noisy: `clear_faults` returns to them."""
        self._nominal_values.clear()
        self._nominal_faults = dict(self.faults)

    def clear_faults(self):
        """Revert every `set_` call. A setpoint that ignored puts does not drive its magnet until the next put."""
        while self._nominal_values:
            self._put(*self._nominal_values.popitem())
        self.faults = dict(self._nominal_faults)

    def reset(self, settings=START_SETTINGS):
        """Clear the faults, and put `settings`, a dictionary by knob, to the setpoints."""
        self.clear_faults()
        for knob, value in settings.items():
            self._put(f"{knob.upper()}:SP", value)

    def _put(self, suffix, value):
        assert self.harness.put(self.prefix + suffix, value), f"the put of {value!r} to {self.prefix}{suffix} failed"
