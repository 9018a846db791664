"""Measure the tuning of imperfect machines against Xopt, and the detection of a wrong model.

.venv-peers/bin/python benchmarks/tuning.py --seed N [PART ...]

Seeds 0, 1 and 7 were used in development. The peers' results are cached by seed under build/tuning;
the first run of a seed takes about an hour. Times are always remeasured.
"""

import os
from functools import cache

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
from common import run_seeded_parts
from scipy.optimize import brentq
from tuning_agent import SimulatedOperator, load_sparse_model, load_wrong_model
from tuning_machines import HIGH_NOISE, LOW_NOISE, MAX_MOVE_COUNT, OBJECTIVE, BenchmarkMachine, load_or_compute
from tuning_peers import PEER_SETTINGS, PEERS_WITH_PRIOR, PEERS_WITHOUT_PRIOR, run_peer

from beamtwin import load_model

KINDS = ("rfq", "lebt")
MACHINES_PER_KIND = 10
TIMED_MACHINE_COUNT = 2  # per kind, for the peers
TIMED_MOVE_COUNT = 12  # The peers' later steps are slower.
NEIGHBORHOOD_RADIUS = 0.05  # as a fraction of each knob's range
NEIGHBORHOOD_POINT_COUNT = 100
STEADY_OBSERVATION_COUNT = 1000
RECOVERY_OBSERVATION_COUNT = 30
load_builtin_model = cache(load_model)


def create_machines(seed, conditions=LOW_NOISE, count_per_kind=MACHINES_PER_KIND):
    """Return an iterator over `count_per_kind` machines of each kind."""
    return (BenchmarkMachine(kind, seed, index, conditions) for kind in KINDS for index in range(count_per_kind))


def score_peer(peer, seed, conditions=LOW_NOISE):
    """Return the cached score of `peer` on each machine of `seed`."""
    settings = "-".join(f"{key}{value}" for key, value in PEER_SETTINGS[peer].items())
    return [
        load_or_compute(
            f"{machine.name}-{conditions.name}-{peer.split()[0]}-{settings}",
            lambda machine=machine: run_peer(peer, machine, load_builtin_model(machine.kind)),
        )
        for machine in create_machines(seed, conditions)
    ]


def score_beamtwin(seed, get_model):
    """Return beamtwin's score on each machine of `seed`, with the model `get_model(kind)`."""
    models = {kind: get_model(kind) for kind in KINDS}
    return [SimulatedOperator(machine, models[machine.kind]).tune() for machine in create_machines(seed)]


def compute_median_moves(scores):
    """Return the median move count of `scores`."""
    return float(np.median([score["moves"] for score in scores]))


def count_converged(scores):
    """Return how many of `scores` reached the goal."""
    return sum(score["has_converged"] for score in scores)


def sum_losses(scores):
    """Return the total beam loss of `scores`, in % x moves."""
    return sum(score["loss"] for score in scores)


def print_scores(title, results):
    """Print a table of `results`, which maps each method to its scores."""
    print(f"\n| {title} | Median moves | `rfq` | `lebt` | Mean | Arrived | Loss, % x moves |\n{'| --- ' * 7}|")
    for method, scores in results.items():
        subsets = scores, scores[:MACHINES_PER_KIND], scores[MACHINES_PER_KIND:]
        medians = " | ".join(f"{compute_median_moves(subset):g}" for subset in subsets)
        mean_moves = np.mean([score["moves"] for score in scores])
        mean_loss = sum_losses(scores) / len(scores)
        print(f"| {method} | {medians} | {mean_moves:.1f} | {count_converged(scores)} | {mean_loss:.0f} |", flush=True)


def check_ratio(description, measured, baseline, max_ratio, digits=3):
    """Return the target row for `measured` <= `max_ratio` * `baseline`."""
    return description, f"{measured:.{digits}g} against {baseline:.{digits}g}", measured <= max_ratio * baseline


def compute_baseline_moves(seed, conditions=LOW_NOISE):
    """Return the lowest median move count of the peers without a prior mean."""
    return min(compute_median_moves(score_peer(peer, seed, conditions)) for peer in PEERS_WITHOUT_PRIOR)


def measure_moves(seed):
    """Yield the targets for the move count and the beam loss."""
    beamtwin_scores = score_beamtwin(seed, load_builtin_model)
    peers = {peer: score_peer(peer, seed) for peer in PEER_SETTINGS}
    print_scores("To 98 %", {"beamtwin": beamtwin_scores} | peers)
    median_moves = compute_median_moves(beamtwin_scores)
    yield check_ratio("A fifth of the best plain peer's moves", median_moves, compute_baseline_moves(seed), 1 / 5)
    prior_moves = min(compute_median_moves(peers[peer]) for peer in PEERS_WITH_PRIOR)
    yield check_ratio("Half the moves with a prior", median_moves, prior_moves, 1 / 2)
    converged_count = count_converged(beamtwin_scores)
    yield "19 of 20 arrive", converged_count, converged_count >= 19
    min_peer_loss = min(map(sum_losses, peers.values()))
    yield check_ratio(
        "A third of the best peer's beam loss", sum_losses(beamtwin_scores), min_peer_loss, 1 / 3, digits=5
    )


def measure_speed(seed):
    """Yield the target for the CPU time of a step."""
    # Every method gets one warm-up step.
    SimulatedOperator(next(create_machines(seed)), load_builtin_model(KINDS[0])).run_step()
    times = {"beamtwin": [score["seconds"][0] for score in score_beamtwin(seed, load_builtin_model)]}
    for peer in PEER_SETTINGS.keys() - {"nelder-mead"}:
        runs = [
            run_peer(peer, machine, load_builtin_model(machine.kind), max_move_count=TIMED_MOVE_COUNT)
            for machine in create_machines(seed, count_per_kind=TIMED_MACHINE_COUNT)
        ]
        times[peer] = [seconds for run in runs for seconds in run["seconds"]][1:]
    means = {method: 1e3 * np.mean(seconds) for method, seconds in sorted(times.items())}
    print("\nMilliseconds a step:", ", ".join(f"{method} {mean:.0f}" for method, mean in means.items()))
    yield check_ratio(
        "A third of the quickest such peer's ms a step", means.pop("beamtwin"), min(means.values()), 1 / 3
    )


def collect_ten_observations(machine):
    """Return an operator of `machine` after ten observations."""
    operator = SimulatedOperator(machine, load_builtin_model(machine.kind))
    for _ in range(9):
        operator.run_step()
    return operator


def measure_accuracy(seed):
    """Yield the targets for the calibrated error and the interval coverage near the operating point."""
    rng = np.random.default_rng(seed)
    rows = []
    for machine in create_machines(seed):
        tuner = collect_ten_observations(machine).tuner
        offsets = rng.uniform(-NEIGHBORHOOD_RADIUS, NEIGHBORHOOD_RADIUS, (NEIGHBORHOOD_POINT_COUNT, len(machine.point)))
        points = (machine.point + offsets).clip(0, 1)
        index = tuner.predictor.output_names.index(OBJECTIVE)
        for point, true_value in zip(points, machine.compute_true_outputs(points)[OBJECTIVE], strict=True):
            means, _ = tuner.predictor.predict_map_estimate(tuner.build_row(machine.get_inputs(point)))
            sigmas, uncalibrated = tuner.predictor.predict_details()
            rows.append((means[index] - true_value, uncalibrated[index] - true_value, sigmas[index]))
    for kind, subset in zip((*KINDS, "both"), (*np.split(np.array(rows), 2), np.array(rows)), strict=True):
        calibrated, uncalibrated, _ = np.sqrt(np.mean(subset**2, 0))
        coverage = 100 * np.mean(np.abs(subset[:, 0]) < 1.96 * subset[:, 2])
        print(
            f"{kind}: rms error {calibrated:.2f} points, bare {uncalibrated:.2f}; {coverage:.1f} % inside the interval"
        )
    yield check_ratio("A third of the bare error after 10 observations", calibrated, uncalibrated, 1 / 3)
    yield "95 % intervals cover 90-98 %", f"{coverage:.1f} %", 90 <= coverage <= 98


def measure_noisy_tuning(seed):
    """Yield the targets for machines with high noise and drift."""
    models = {kind: load_sparse_model(kind) for kind in KINDS}
    beamtwin_scores = []
    shortfalls = []
    for machine in create_machines(seed, HIGH_NOISE):
        operator = SimulatedOperator(machine, models[machine.kind])
        beamtwin_scores.append(operator.tune())
        while not operator.is_no_gain and len(machine.values) < 2 * MAX_MOVE_COUNT:
            operator.run_step()
        if operator.is_no_gain:
            shortfalls.append((len(machine.values), 100 - 100 * machine.values[-1] / machine.optimum))
    print_scores(
        "Rough, to 95 %",
        {"beamtwin": beamtwin_scores} | {peer: score_peer(peer, seed, HIGH_NOISE) for peer in PEERS_WITHOUT_PRIOR},
    )
    yield check_ratio(
        "Half the plain peer's moves, when rough",
        compute_median_moves(beamtwin_scores),
        compute_baseline_moves(seed, HIGH_NOISE),
        1 / 2,
    )
    move_count, median_shortfall = np.median(shortfalls, axis=0)
    within_noise_count = sum(shortfall <= 100 * HIGH_NOISE.noise for _, shortfall in shortfalls)
    summary = (
        f"on {len(shortfalls)}, after {move_count:g} moves and {median_shortfall:.1f} % short (medians); "
        f"{within_noise_count} within it"
    )
    yield (
        "NO_GAIN once the gain is within the noise",
        summary,
        len(shortfalls) == len(beamtwin_scores) and median_shortfall <= 100 * HIGH_NOISE.noise,
    )


def inject_gain_step(machine, rng):
    """Change the gain of a random magnet until the most sensitive reading is offset by three sigmas."""
    before = machine.compute_true_outputs(machine.point)
    measured = list(machine.config.calibrated_outputs)
    for name in rng.permutation([name for name in machine.config.knobs if name != "rf_amplitude"]):
        supply = machine.virtual_machine.supplies[name]
        sign = rng.choice([-1, 1])

        def compute_excess(step, supply=supply, gain=supply.gain):
            supply.gain = gain * (1 + step)
            after = machine.compute_true_outputs(machine.point)
            return max(abs(after[name][0] / before[name][0] - 1) for name in measured) - 3 * LOW_NOISE.noise

        if compute_excess(0.3 * sign) > 0:
            compute_excess(brentq(compute_excess, 0, 0.3 * sign, xtol=1e-5))
            return
        compute_excess(0)
    raise AssertionError(f"no magnet of {machine.name} can shift a reading")


def observe_steady_state(operator, count):
    """Make `count` observations at fixed settings, and yield after each whether TRUST is DRIFTED."""
    machine = operator.machine
    true_outputs = machine.compute_true_outputs(machine.point)
    inputs = machine.get_inputs(machine.point)
    for _ in range(count):
        machine.seconds += 1
        reading = {
            name: machine.virtual_machine.sample_readings(true_outputs[name][0])[0]
            for name in machine.config.calibrated_outputs
        }
        operator.tuner.observe(inputs, reading, machine.seconds)
        yield operator.tuner.classifier.drift_index is not None


def measure_drift_detection(seed):
    """Yield the targets for the detection delay, the recovery and the false alarm rate."""
    rng = np.random.default_rng(seed)
    false_alarm_count = 0
    delays = []
    errors = []
    recovered_count = 0
    for machine in create_machines(seed):
        operator = collect_ten_observations(machine)
        false_alarm_count += np.sum(np.diff([0, *observe_steady_state(operator, STEADY_OBSERVATION_COUNT)]) > 0)
        inject_gain_step(machine, rng)
        flags = list(observe_steady_state(operator, RECOVERY_OBSERVATION_COUNT))
        delays.append(flags.index(True) + 1 if any(flags) else np.inf)
        true_outputs = machine.compute_true_outputs(machine.point)
        predictor = operator.tuner.predictor
        means, _ = predictor.predict_map_estimate(operator.tuner.build_row(machine.get_inputs(machine.point)))
        predicted = dict(zip(predictor.output_names, means, strict=True))
        errors.append(
            max(abs(predicted[name] / true_outputs[name][0] - 1) for name in machine.config.calibrated_outputs)
            / LOW_NOISE.noise
        )
        recovered_count += not flags[-1]
    yield (
        "A 3 sigma step is flagged within 10",
        f"{np.median(delays):g} median, {max(delays):g} worst",
        max(delays) <= 10,
    )
    summary = (
        f"{recovered_count} trusted again, and at worst {max(errors):.2f} sigma off, "
        f"after {RECOVERY_OBSERVATION_COUNT} more"
    )
    yield "and recovered from", summary, recovered_count == len(errors) and max(errors) < 1
    steady_count = STEADY_OBSERVATION_COUNT * len(delays)
    yield (
        "Under one false alarm in 1,000",
        f"{false_alarm_count} in {steady_count:,}",
        false_alarm_count < steady_count / 1000,
    )


def measure_wrong_model(seed):
    """Yield the targets for tuning with a wrong model and with no model."""
    results = {
        "a wrong model": score_beamtwin(seed, load_wrong_model),
        "no model": score_beamtwin(seed, lambda kind: None),
    }
    print_scores("beamtwin with", results)
    for description, scores in results.items():
        yield check_ratio(
            f"1.5 times the plain peer's moves with {description}",
            compute_median_moves(scores),
            compute_baseline_moves(seed),
            1.5,
        )


def measure_lcls_prediction(_):
    """Print the one-step prediction errors on the LCLS runs. This part has no targets."""
    if "BEAMTWIN_REFERENCE_DATA" not in os.environ:
        print("\nThe LCLS runs are skipped: BEAMTWIN_REFERENCE_DATA is not set.")
        return ()
    from tuning_lcls import replay_runs

    errors, coverage, count = replay_runs()
    print(f"\n| The next of {count} LCLS readings, by | rms error, mJ | Median |\n| --- | --- | --- |")
    print("\n".join(f"| {method} | {rms:.3f} | {median_error:.3f} |" for method, (rms, median_error) in errors.items()))
    print(f"\n{coverage:.0%} of them are inside beamtwin's 95 % interval.")
    return ()


PARTS = {
    "moves": measure_moves,
    "speed": measure_speed,
    "accuracy": measure_accuracy,
    "rough": measure_noisy_tuning,
    "drift": measure_drift_detection,
    "wrong": measure_wrong_model,
    "lcls": measure_lcls_prediction,
}


if __name__ == "__main__":
    run_seeded_parts(__doc__, PARTS)
