"""Measure the PROPOSE-to-READY latency and the improvement of proposals, for `lebt` at random settings.

python benchmarks/proposal.py [--count 20] [--seed 101]
"""

import time

import numpy as np
from common import create_parser, open_harness
from speed_table import compare_with_limit, report_rows

# isort: split
from epics_harness import wait_until

from beamtwin.config.load import load_config
from beamtwin.physics.tracker import load_tracker, track

BASELINE_SAMPLE_COUNT = 5000


def main():
    """Run the benchmark and print its results."""
    parser = create_parser(__doc__)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=101)
    options = parser.parse_args()
    config = load_config("lebt")
    tracker = load_tracker("lebt")
    rng = np.random.default_rng(options.seed)
    knobs = {name: config.inputs[name] for name in config.knobs}
    seconds = []
    results = []

    def track_transmission(settings):
        return track(tracker, {name: np.atleast_1d(value) for name, value in settings.items()}, 0)["transmission"]

    with open_harness() as harness:
        harness.start_machine("lebt")
        harness.start_agent("lebt", "--state", "state")
        states = harness.monitor("TWIN:PROPOSAL:STATE")
        for _ in range(options.count):
            start_settings = {name: rng.uniform(*spec.range) for name, spec in knobs.items()}
            for name, spec in knobs.items():
                harness.put(spec.setpoint, start_settings[name])
            wait_until(
                lambda start_settings=start_settings: all(
                    abs(harness.get(spec.readback) - start_settings[name]) < 0.01 for name, spec in knobs.items()
                )
            )
            time.sleep(2 if seconds else 5)  # Wait for an observation and, initially, for the worker process.
            start_time = time.time()
            harness.put("TWIN:PROPOSE", 1)
            wait_until(lambda start_time=start_time: states[-1].timestamp > start_time and states[-1] != "SEARCHING")
            seconds.append(time.time() - start_time)
            proposed = start_settings
            if states[-1] == "READY":
                proposed = {name: harness.get(f"TWIN:PROPOSAL:SET:{name.upper()}") for name in knobs}
            baseline_samples = {
                name: rng.uniform(
                    *np.clip(start_settings[name] + np.array([-1, 1]) * tune.max_step, *tune.limits),
                    BASELINE_SAMPLE_COUNT,
                )
                for name, tune in config.knobs.items()
            }
            results.append(
                [track_transmission(settings).max() for settings in (start_settings, proposed, baseline_samples)]
            )
    before, after, sampled = np.mean(results, axis=0)
    print(f"Mean transmission by the tracker: {before:.1f} % before and {after:.1f} % as proposed.")
    print(f"The best of {BASELINE_SAMPLE_COUNT} tracker runs within the same step gives {sampled:.1f} %.")
    print(f"Ready in {np.median(seconds):.3f} s at the median.")
    report_rows([compare_with_limit(f"A proposal for `lebt`, the slowest of {options.count}", max(seconds), "s", 0.25)])


if __name__ == "__main__":
    main()
