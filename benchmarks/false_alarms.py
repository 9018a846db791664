"""Count the TRUST alarms of a healthy, noisy machine. The whole agent runs on a simulated clock.

python benchmarks/false_alarms.py [--hours H] [--seed N] [SCENARIO ...]

The machine is the toy machine, with a supply and a diagnostic that its model gets wrong. With moves, a knob ramps to a
random setting about once a minute. The target is under one alarm an hour.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from collections import Counter
from pathlib import Path

import numpy as np
import toy_machine
from common import create_parser, report_targets
from simulated_toy import SimulatedToy, start_toy_twin

from beamtwin import load_model

MODEL_DIRECTORY = Path(__file__).parents[1] / "build" / "toy-model"
WARMUP_SECONDS = 30.0
MEAN_REST_SECONDS = 60.0
MAX_ALARMS_PER_HOUR = 1.0
KNOB_LIMITS = {"a": (-0.8, 0.8), "b": (1.0, 8.5)}
# By name: the attributes of the `SimulatedToy`, and the diagnostic's scan period in seconds.
NOISE_MODELS = {
    "white": ({"spot_noise": 0.02, "readback_noise": 0.0005}, 0.1),
    "readbacks": ({"spot_noise": 0.02, "readback_noise": 0.01}, 0.1),
    "correlated": ({"spot_noise": 0.02, "correlation_seconds": 1.0}, 0.1),
    "slow": ({"spot_noise": 0.02}, 5.0),
}
SCENARIOS = [f"{name}-{motion}" for name in NOISE_MODELS for motion in ("rest", "moves")]


def ramp_random_knob(toy, twin, rng):
    """Ramp one knob to a random setting, in two seconds."""
    knob = rng.choice(list(KNOB_LIMITS))
    for value in np.linspace(toy.records.values[f"TOY:{knob.upper()}:SP"], rng.uniform(*KNOB_LIMITS[knob]), 21)[1:]:
        toy.write_setpoints(**{knob: value})
        twin.wait(0.1)


def count_alarms(model, scenario, hours, seed):
    """Return how often TRUST left OK in `hours` of `scenario`, by the state that it entered."""
    noise_name, motion = scenario.split("-")
    attributes, scan_period = NOISE_MODELS[noise_name]
    rng = np.random.default_rng([seed, SCENARIOS.index(scenario)])
    supply_gain, diagnostic_gain = rng.normal(1, [0.05, 0.01])
    toy = SimulatedToy(
        rng, compute_spot=lambda a, b: diagnostic_gain * toy_machine.compute_spot(a, supply_gain * b), **attributes
    )
    toy.records.periods["TOY:SPOT"] = scan_period
    with start_toy_twin(model, toy) as twin:
        twin.wait(WARMUP_SECONDS)
        previous_state = "OK"
        twin.trust_changes = [(WARMUP_SECONDS, twin.values["TRUST"])]
        remaining_seconds = hours * 3600
        while remaining_seconds > 0:
            rest_seconds = min(rng.exponential(MEAN_REST_SECONDS), remaining_seconds)
            twin.wait(rest_seconds)
            remaining_seconds -= rest_seconds
            if motion == "moves":
                ramp_random_knob(toy, twin, rng)
    counts = Counter()
    for _, state in twin.trust_changes:
        counts[str(state)] += previous_state == "OK" and state != "OK"
        previous_state = state
    return +counts


def main():
    """Run the chosen scenarios, and report each one's alarm rate."""
    parser = create_parser(__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--hours", type=float, default=3.0, help="simulated, for each scenario")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown_scenarios := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"unknown scenarios: {', '.join(sorted(unknown_scenarios))}")
    if not MODEL_DIRECTORY.exists():
        toy_machine.train_model(MODEL_DIRECTORY)
    model = load_model(MODEL_DIRECTORY, "cpu")
    targets = []
    for scenario in arguments.scenarios or SCENARIOS:
        counts = count_alarms(model, scenario, arguments.hours, arguments.seed)
        result = f"{counts.total()} in {arguments.hours:g} h {dict(counts) or ''}"
        is_met = counts.total() < MAX_ALARMS_PER_HOUR * arguments.hours
        targets.append((f"{scenario}: under one alarm an hour", result, is_met))
    report_targets(targets)


if __name__ == "__main__":
    main()
