"""Measure tuning on a seeded family of synthetic machines, against Xopt with beamtwin's model as its prior mean.

.venv-peers/bin/python benchmarks/tuning_family.py --seed N [PART ...]

Seeds 0 and 1 were used in development. Xopt's results and the trained models are cached under build/tuning.
"""

import os
from functools import cache

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
from common import open_harness, run_seeded_parts
from family_peer import BEST_CONFIGURATION, run_xopt
from machine_family import SHAPES, create_machine, create_narrow_peak, write_config
from pv_session import run_pv_session, start_machine_and_agent
from simulated_agent import start_agent
from tuning_machines import CACHE_DIRECTORY, load_or_compute
from tuning_session import count_moves_to_goal, run_session

from beamtwin.config.load import load_config
from beamtwin.surrogate.configured_model import load_configured_model

MACHINE_COUNT = 100
NARROW_PEAK_COUNT = 30
PV_MACHINE_COUNT = 4  # one of each shape
MAX_MOVE_COUNT = 40
MAX_COMPARED_MOVE_COUNT = 15  # Xopt stops here; a method that needs more counts as needing one more
MAX_PV_MOVE_COUNT = 8
LARGE_LOSS = 10  # points of the score


def list_machines(seed):
    """Return the `MACHINE_COUNT` machines of `seed`."""
    return [create_machine(seed, index) for index in range(MACHINE_COUNT)]


def load_machine_config(machine, is_objective_only=False):
    """Write the config of `machine` to the cache and load it."""
    return load_config(str(write_config(machine, CACHE_DIRECTORY / "family", is_objective_only)))


def tune_machine(machine, is_objective_only=False):
    """Return beamtwin's moves until NO_GAIN."""
    with start_agent(machine, load_machine_config(machine, is_objective_only)) as agent:
        return run_session(agent, MAX_MOVE_COUNT)[0]


@cache
def tune_family(seed, is_objective_only):
    """Return each machine's moves. A machine without monitors is tuned once for both values of `is_objective_only`."""
    return [
        tune_family(seed, False)[index]
        if is_objective_only and len(machine.outputs) == 1
        else tune_machine(machine, is_objective_only)
        for index, machine in enumerate(list_machines(seed))
    ]


def run_cached_xopt(machine):
    """Return Xopt's cached score after each move on `machine`."""

    def compute_result():
        model = load_configured_model(load_machine_config(machine))
        return run_xopt(machine, model, BEST_CONFIGURATION, MAX_COMPARED_MOVE_COUNT)

    return load_or_compute(f"{machine.name}-{BEST_CONFIGURATION}-{MAX_COMPARED_MOVE_COUNT}", compute_result)["scores"]


def list_scores(moves):
    """Return the score after each of `moves`."""
    return [move["score"] for move in moves]


def compute_coverage(moves, key):
    """Return the percentage of `moves` whose value `key` lies in the predicted interval of the improvement."""
    return 100 * np.mean([move["gain"][1] <= move[key] <= move["gain"][2] for move in moves])


def count_bad_first_moves(machines, all_scores):
    """Return how many first moves lost more than the rms noise of one reading."""
    return sum(
        machine.compute_score(machine.start) - scores[0] > machine.compute_score_noise(machine.start)
        for machine, scores in zip(machines, all_scores, strict=True)
        if scores
    )


def print_method_row(method, machines, all_scores):
    """Print one row of the comparison, and return the median moves to the goal."""
    counts = np.array([count_moves_to_goal(scores) for scores in all_scores])
    capped = np.minimum(counts, MAX_COMPARED_MOVE_COUNT + 1)
    shapes = np.array([machine.response.shape for machine in machines])
    medians = [np.median(capped), *(np.median(capped[shapes == shape]) for shape in SHAPES)]
    changes = np.concatenate(
        [
            np.diff([machine.compute_score(machine.start), *scores])
            for machine, scores in zip(machines, all_scores, strict=True)
        ]
    )
    cells = [
        method,
        *(f"> {MAX_COMPARED_MOVE_COUNT}" if median > MAX_COMPARED_MOVE_COUNT else f"{median:g}" for median in medians),
        np.sum(counts <= MAX_COMPARED_MOVE_COUNT),
        count_bad_first_moves(machines, all_scores),
        f"{np.sum(changes < -LARGE_LOSS)} of {len(changes)}",
    ]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return medians[0]


def measure_family(seed):
    """Yield the targets for the machine family of `seed`."""
    machines = list_machines(seed)
    headers = ["", "Median moves", *SHAPES, "Arrived", "Bad first moves", "Large losses"]
    print(f"\n| {' | '.join(headers)} |\n{'| --- ' * len(headers)}|")
    peer_median = print_method_row("Xopt", machines, list(map(run_cached_xopt, machines)))
    for method, is_objective_only in (("beamtwin", False), ("beamtwin, objective only", True)):
        sessions = tune_family(seed, is_objective_only)
        all_scores = list(map(list_scores, sessions))
        median = print_method_row(method, machines, all_scores)
        moves = [move for session in sessions for move in session]
        bad_count = count_bad_first_moves(machines, all_scores)
        loss_percent = 100 * np.mean([move["score_change"] < -LARGE_LOSS for move in moves])
        yield f"{method}: no bad first move", bad_count, bad_count == 0
        yield f"{method}: under 2 % large losses", f"{loss_percent:.2f} %", loss_percent < 2
        for key in ("true_gain", "measured_gain"):
            coverage = compute_coverage(moves, key)
            yield f"{method}: {key} in its interval, 90-98 %", f"{coverage:.1f} %", 90 <= coverage <= 98
        yield (
            f"{method}: half of Xopt's moves",
            f"{median:g} against {peer_median:g}",
            2 * median <= peer_median,
        )
        print_details(machines, sessions)


def print_details(machines, sessions):
    """Print the convergence, model rejection and idle-knob statistics of `sessions`."""
    final_scores = [session[-1]["score"] if session else np.nan for session in sessions]
    converged_count = sum(np.isfinite(count_moves_to_goal(list_scores(session))) for session in sessions)
    idle_machine_moves = [
        move for machine, session in zip(machines, sessions, strict=True) if machine.idle_knobs for move in session
    ]
    print(
        f"  {converged_count} arrive in {MAX_MOVE_COUNT} moves; "
        f"final scores {np.nanpercentile(final_scores, [0, 5, 50]).round(1)} (min, 5 %, median); "
        f"the model was set aside on {sum(any(move['set_aside'] for move in session) for session in sessions)}; "
        f"{sum(move['moved_idle_count'] > 0 for move in idle_machine_moves)} of {len(idle_machine_moves)} moves "
        "on machines with idle knobs moved one",
        flush=True,
    )


def measure_narrow_peaks(seed):
    """Yield the targets for the narrow-peak machines of `seed`."""
    sessions = [tune_machine(create_narrow_peak(seed, index)) for index in range(NARROW_PEAK_COUNT)]
    counts = [count_moves_to_goal(list_scores(session), 97) for session in sessions]
    worst_loss = -min(move["score_change"] for session in sessions for move in session)
    first_scores = [session[0]["score"] for session in sessions]
    print(f"\nNarrow peaks: first moves to {np.percentile(first_scores, [0, 50]).round(1)} (min, median)")
    yield (
        "Narrow peaks: 97 % in 6 moves",
        f"{np.median(counts):g} median, {max(counts):g} worst",
        max(counts) <= 6,
    )
    yield "Narrow peaks: no move loses 10 points", f"{worst_loss:.1f} at worst", worst_loss < LARGE_LOSS


def measure_through_pvs(seed):
    """Yield the targets for a few machines that are tuned through real PVs."""
    machines = [create_narrow_peak(seed, 0), *list_machines(seed)[:PV_MACHINE_COUNT]]
    sessions = []
    with open_harness() as harness:
        for machine in machines:
            start_machine_and_agent(harness, machine)
            sessions.append(run_pv_session(harness, machine, MAX_PV_MOVE_COUNT, min(machine.rest_seconds, 15)))
            harness.stop_process("agent")
            harness.stop_process("machine")
            harness.purge_channels()
            scores = np.round([machine.compute_score(machine.start), *list_scores(sessions[-1])], 1)
            print(
                f"{machine.name}, {machine.response.shape} of {len(machine.knobs)} knobs: {scores}",
                flush=True,
            )
    moves = [move for session in sessions for move in session]
    print(f"{compute_coverage(moves, 'true_gain'):.0f} % of {len(moves)} true gains are in their intervals")
    bad_count = count_bad_first_moves(machines, list(map(list_scores, sessions)))
    worst_loss = -min(move["score_change"] for move in moves)
    yield "Through PVs: no bad first move", bad_count, bad_count == 0
    yield "Through PVs: no move loses 10 points", f"{worst_loss:.1f} at worst", worst_loss < LARGE_LOSS


PARTS = {"family": measure_family, "narrow-peaks": measure_narrow_peaks, "pvs": measure_through_pvs}


if __name__ == "__main__":
    run_seeded_parts(__doc__, PARTS)
