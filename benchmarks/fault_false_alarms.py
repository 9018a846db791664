"""Count the alarms of agents on healthy, noisy machines."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from common import open_harness

# isort: split
from agent_fleet import FleetSession, start_fleet
from imperfect_machine import start_machines

# Each machine takes the next value of each tuple. The lengths differ, so that the combinations vary.
RELATIVE_NOISES = (0.002, 0.01, 0.03)  # of a spot of 1.5 mm, and of the loss limit
READBACK_NOISES = (0.0, 0.001, 0.004, 0.01)  # as fractions of the range; the default tolerance is 0.005
SCANS = (".1 second", "1 second", ".2 second", "2 second", ".5 second")
DEADBAND_SIGMAS = (0, 0, 1, 0, 3, 0, 6)
MOVE_INTERVAL_SECONDS = (20, 100)
MAX_ALARM_FRACTION = 0.01  # of the time; one endless alarm would be a single entry


def configure_machine(machine, index, rng):
    """Give `machine` the healthy imperfections of `index`, and return their description."""
    noise, readback_noise, scan, deadband = (
        values[index % len(values)] for values in (RELATIVE_NOISES, READBACK_NOISES, SCANS, DEADBAND_SIGMAS)
    )
    machine.set_model_error(rng.uniform(0.95, 1.05))
    for role, knob, sigma in (
        ("readback", "a", 2 * readback_noise),
        ("readback", "b", 10 * readback_noise),
        ("diagnostic", "b", 1.5 * noise),
        ("guard", "b", noise),
        ("permit", "b", noise * (index % 2)),
    ):
        for fault, value in (("noisy", sigma), ("slow", scan), ("deadbanded", deadband * sigma)):
            machine.set_fault(role, fault, value, knob)
    machine.make_faults_nominal()
    return f"noise {noise:.1%}, readback noise {readback_noise:.1%}, scan {scan}, deadband {deadband} sigma"


def operate_machine(machine, duration, rng):
    """Move `machine` occasionally for `duration` seconds, by hand and by proposal in turn.

    Return the auditor, the times of the alarms, the seconds in alarm, and the outcome of each proposal.
    """
    session = FleetSession(machine)
    auditor = session.auditor
    with suppress(TimeoutError):  # the time in alarm then shows the failure
        session.wait_until(lambda values: values["TRUST"] == "OK" and values["CAL:VISITS"], "a first observation")
    start_time = time.time()
    alarm_seconds = 0.0
    outcomes = []

    def move_machine(is_proposal):
        if not is_proposal:
            machine.reset({"a": rng.uniform(-0.8, 0.8), "b": rng.uniform(1, 9)})
        elif not session.put("PROPOSE", 1):
            outcomes.append(("refused", session.message))
        elif (state := session.wait_for_outcome()) != "READY":
            outcomes.append((state, session.message))
        elif not session.put("ACCEPT", int(session.get("PROPOSAL:ID"))):
            outcomes.append(("refused", session.message))
        else:
            outcomes.append((session.wait_for_outcome(), session.message))

    with ThreadPoolExecutor(1) as operator:
        moves = []
        move_time = start_time + rng.uniform(0, MOVE_INTERVAL_SECONDS[0])
        while (now := time.time()) < start_time + duration:
            if now > move_time and (not moves or moves[-1].done()):
                moves.append(operator.submit(move_machine, is_proposal=len(moves) % 2 == 0))
                move_time = now + rng.uniform(*MOVE_INTERVAL_SECONDS)
            time.sleep(0.1)
            alarm_seconds += (time.time() - now) * (auditor.values.get("TRUST") != "OK")
    for move in moves:
        try:
            move.result()
        except TimeoutError as error:
            outcomes.append(("timeout", f"{error}: {session.message}"))
    session.close()
    return auditor, [entry for entry in auditor.alarm_entries if entry > start_time], alarm_seconds, outcomes


def count_false_alarms(model_directory, seed, machine_count, minutes):
    """Operate `machine_count` machines for `minutes`, print each alarm, and return the targets."""
    rngs = [random.Random(f"{seed}-{index}") for index in range(machine_count)]
    with open_harness() as harness, ThreadPoolExecutor(machine_count) as executor:
        machines = start_machines(harness, *(f"M{index}:" for index in range(machine_count)), has_clocks=False)
        descriptions = list(map(configure_machine, machines, range(machine_count), rngs))
        start_fleet(harness, model_directory, machines)
        results = list(executor.map(operate_machine, machines, [60 * minutes] * machine_count, rngs))
    for description, (auditor, alarm_times, alarm_seconds, outcomes) in zip(descriptions, results, strict=True):
        print(f"{auditor.machine.prefix} {description}: {len(alarm_times)} alarms, {alarm_seconds:.0f} s in alarm")
        for alarm_time in alarm_times[:5]:
            print(auditor.format_events(alarm_time - 1, alarm_time + 1))
        for text in auditor.violations + [
            message for state, message in outcomes if state not in ("APPLIED", "NO_GAIN")
        ]:
            print(f"  {text}")
    auditors, alarm_times, alarm_seconds, outcomes = zip(*results, strict=True)
    hours = machine_count * minutes / 60
    alarm_count = sum(map(len, alarm_times))
    alarm_fraction = sum(alarm_seconds) / (3600 * hours)
    states = [state for machine_outcomes in outcomes for state, _ in machine_outcomes if state != "NO_GAIN"]
    applied_count = states.count("APPLIED")
    violation_count = sum(len(auditor.violations) for auditor in auditors)
    return [
        ("Healthy: under one false alarm an hour", f"{alarm_count} in {hours:.2g} machine-hours", alarm_count < hours),
        ("Healthy: in alarm for under 1 % of the time", f"{alarm_fraction:.2%}", alarm_fraction < MAX_ALARM_FRACTION),
        (
            "Healthy: 95 % of proposals are applied",
            f"{applied_count} of {len(states)}",
            applied_count >= 0.95 * len(states) > 0,
        ),
        ("Healthy: no wrong prediction without an alarm", violation_count, violation_count == 0),
    ]
