"""Measure the retraining of `rfq` on 300 recorded observations of machines with hidden errors.

python benchmarks/retraining.py [SEED] [MACHINES]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import report_targets
from epics_harness import BEAMTWIN_COMMAND

from beamtwin.config.load import load_config
from beamtwin.physics.configured_tracker import load_configured_tracker
from beamtwin.physics.tracker import track
from beamtwin.physics.virtual_machine import MachineImperfections, VirtualMachine
from beamtwin.storage.observation_store import ObservationStore, StoredObservation, get_variable_definitions
from beamtwin.surrogate.model import Model

OBSERVATION_COUNT = 300
TEST_ROW_COUNT = 200
RELATIVE_NOISE = 0.005
CONFIG = load_config("rfq")
LOW, HIGH = np.array([spec.range for spec in CONFIG.inputs.values()]).T
SPAN = HIGH - LOW
IS_KNOB = np.array([name in CONFIG.knobs for name in CONFIG.inputs])
DEFAULTS = np.array([spec.default for spec in CONFIG.inputs.values()])


def create_box_sampler(fraction):
    """Return a sampler of (observed, test) settings, uniform in `fraction` of each knob's range near the defaults."""

    def sample_settings(rng):
        center = DEFAULTS + IS_KNOB * SPAN * rng.uniform(-0.1, 0.1, len(SPAN))
        offsets = rng.uniform(-0.5, 0.5, (OBSERVATION_COUNT + TEST_ROW_COUNT, len(SPAN)))
        rows = center + IS_KNOB * SPAN * fraction * offsets
        return np.split(rows.clip(LOW, HIGH), [OBSERVATION_COUNT])

    return sample_settings


def sample_random_walk(rng):
    """Return observed settings along a mean-reverting random walk, and test settings one step from it."""
    path = []
    row = DEFAULTS
    for _ in range(OBSERVATION_COUNT):
        row = DEFAULTS + 0.95 * (row - DEFAULTS) + IS_KNOB * SPAN * rng.normal(0, 0.03, len(SPAN))
        path.append(row)
    test_rows = rng.choice(path, TEST_ROW_COUNT) + IS_KNOB * SPAN * rng.normal(0, 0.03, (TEST_ROW_COUNT, len(SPAN)))
    return np.clip(path, LOW, HIGH), test_rows.clip(LOW, HIGH)


REGIONS = {
    "a tenth of each range": create_box_sampler(0.1),
    "a third": create_box_sampler(1 / 3),
    "a random walk": sample_random_walk,
}


def compute_true_outputs(machine, rows, seed, particles=None):
    """Return the tracked outputs [rows, outputs] of the imperfect `machine` at the settings `rows`."""
    supplies = machine.supplies.values()
    effective_inputs = rows * [supply.gain for supply in supplies] + [supply.offset for supply in supplies]
    hidden_errors = {name: np.full(len(rows), value) for name, value in machine.hidden_errors.items()}
    results = track(
        load_configured_tracker(CONFIG),
        dict(zip(CONFIG.inputs, effective_inputs.T, strict=True)) | hidden_errors,
        seed,
        particles=particles,
    )
    return np.column_stack([results[name] for name in CONFIG.outputs])


def record_observations(state_directory, machine, rows, rng):
    """Store a noisy observation of `machine` at each of `rows` in `state_directory`."""
    names = [*CONFIG.inputs, *CONFIG.outputs]
    true_outputs = compute_true_outputs(machine, rows, 1)
    for index, row in enumerate(np.hstack([rows, true_outputs * rng.normal(1, RELATIVE_NOISE, true_outputs.shape)])):
        values = {name: value for name, value in zip(names, row, strict=True) if np.isfinite(value)}
        values = {name: values[name] for name in (*CONFIG.inputs, *CONFIG.observed_outputs) if name in values}
        ObservationStore(state_directory).append_observations(
            StoredObservation(1.8e9 + 10 * index, "", get_variable_definitions(CONFIG), values)
        )


def run_trial(seed, sample_settings):
    """Retrain on one machine. Return the errors, the seconds, the 95 % coverage, and whether input errors were fitted.

    The mean absolute errors have the shape [observed region or elsewhere, before or after, outputs].
    """
    rng = np.random.default_rng(seed)
    machine = VirtualMachine(CONFIG, MachineImperfections(error_seed=seed))
    observed_rows, test_rows = sample_settings(rng)
    uniform_rows = rng.uniform(LOW, HIGH, (TEST_ROW_COUNT, len(SPAN)))
    is_outside = ((uniform_rows < observed_rows.min(0)) | (uniform_rows > observed_rows.max(0)))[:, IS_KNOB].any(1)
    with tempfile.TemporaryDirectory() as state_directory:
        record_observations(Path(state_directory), machine, observed_rows, rng)
        start_time = time.perf_counter()
        command = [*BEAMTWIN_COMMAND, "retrain", "rfq", "--state", state_directory]
        subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - start_time
        models = Model.from_directory(CONFIG.model), Model.from_directory(Path(state_directory, "models", "1"))
    errors = []
    for rows in (test_rows, uniform_rows[is_outside]):
        true_outputs = compute_true_outputs(machine, rows, 2, particles=40_000)
        errors.append([np.nanmean(np.abs(model.predict_rows(rows)[0] - true_outputs), axis=0) for model in models])
    mean, sigma = (array[:, 0] for array in models[1].predict_rows(test_rows))
    readings = compute_true_outputs(machine, test_rows, 3)[:, 0] * rng.normal(1, RELATIVE_NOISE, TEST_ROW_COUNT)
    coverage = np.mean(np.abs(mean - readings) < 1.96 * sigma)
    return np.array(errors), seconds, coverage, models[1].network.has_input_correction


def main(seed=1000, machine_count=10):
    """Run the benchmark and print its results."""
    print("| Visited | Error | Cut by | Least cut | Covered | Input errors kept | Then left elsewhere |")
    print("| --- " * 7 + "|")
    reductions = []
    worst_ratios = []
    times = []
    for name, sample_settings in REGIONS.items():
        trials = [run_trial(trial_seed, sample_settings) for trial_seed in range(seed, seed + machine_count)]
        errors, seconds, coverage, has_input_errors = map(np.array, zip(*trials, strict=True))
        before, after = errors[:, 0, :, 0].T
        outside_ratios = errors[:, 1, 1] / errors[:, 1, 0]
        reductions.extend(before / after)
        worst_ratios.append(outside_ratios.max())
        times.extend(seconds)
        cells = [
            name,
            f"{np.median(before):.2f} to {np.median(after):.2f}",
            f"{np.median(before / after):.1f}",
            f"{min(before / after):.1f}",
            f"{coverage.mean():.0%}",
            str(has_input_errors.sum()),
            f"{np.median(outside_ratios[has_input_errors]):.0%}" if has_input_errors.any() else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    met_count = sum(reduction >= 3 for reduction in reductions)
    summary = f"{met_count} of {len(reductions)}; the median is {np.median(reductions):.1f}"
    report_targets(
        [
            ("The error cut 3 times where visited", summary, min(reductions) >= 3),
            ("At most 10 % worse elsewhere", f"{max(worst_ratios) - 1:+.1%}", max(worst_ratios) <= 1.1),
            ("Under a minute", f"{np.median(times):.0f} s, at most {max(times):.0f}", max(times) < 60),
        ]
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
