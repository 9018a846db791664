"""Compare `design rfq-design` with the paper's Table 6, and its Pareto front with a Bayesian search of 1,000 calls.

The Bayesian search is Optuna's TPE on the same model, also seeded with Table 6.
Optuna's multi-objective mode had not completed 1,000 calls in six objectives after ten minutes.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import moocore
import numpy as np
import optuna
import pandas as pd
from common import report_targets
from epics_harness import BEAMTWIN_COMMAND

from beamtwin import load_model
from beamtwin.config.load import load_config
from beamtwin.config.ranges import InputRanges
from beamtwin.training.generation.generator import simulate_rows

CONFIG = load_config("rfq-design")
CALL_COUNT = 1000  # Of the model, in the searches that are compared with each other.
REFERENCE_POINT = np.array([40, 0.015, 200, 0.1, 0.06, 0.06])  # Of the hypervolume; the ideal point is zero.


def compute_costs(outputs):
    """Return the costs [rows, 6] of `outputs`: loss, energy error, length and the three emittances."""
    others = [outputs[name] for name in ("length", "emit_long", "emit_x", "emit_y")]
    return np.column_stack([100 - outputs["transmission"], np.abs(outputs["energy"] - 0.07), *others])


def track_costs(designs, seed):
    """Return the costs [rows, 6] of `designs` according to the tracker."""
    return compute_costs(
        simulate_rows(CONFIG, {name: np.asarray(designs[name], float) for name in CONFIG.inputs}, 10_000 + seed)
    )


def run_design_command(seed, *options):
    """Run `beamtwin design` with `seed` and `options`, and return its Pareto front."""
    with tempfile.TemporaryDirectory() as directory:
        command = [*BEAMTWIN_COMMAND, "design", "rfq-design", "--out", "front.csv", "--seed", str(seed), *options]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return pd.read_csv(Path(directory, "front.csv"))


def run_tpe_search(seed):
    """Return the Pareto front of a TPE search. As in ParEGO, all trials are rescalarised every 25 calls."""
    model = load_model("rfq-design")
    ranges = InputRanges(CONFIG.inputs)
    rng = np.random.default_rng(seed)
    space = dict.fromkeys(CONFIG.inputs, optuna.distributions.FloatDistribution(0, 1))

    def evaluate_point(point):
        outputs = model.predict_rows(ranges.map_from_unit_cube(np.array([point])))[0].T
        return point, compute_costs(dict(zip(CONFIG.outputs, outputs, strict=True)))[0] / REFERENCE_POINT

    defaults = np.array([[spec.default for spec in CONFIG.inputs.values()]])
    evaluations = [evaluate_point(ranges.map_to_unit_cube(defaults)[0])]
    while len(evaluations) < CALL_COUNT:
        weights = rng.dirichlet(np.ones(6))

        def scalarize_costs(normalized_costs, weights=weights):
            penalty = max(normalized_costs.max() - 1, 0)
            return max(weights * normalized_costs) + 0.05 * weights @ normalized_costs + penalty

        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed + len(evaluations), multivariate=True))
        for point, normalized_costs in evaluations:
            params = dict(zip(space, point, strict=True))
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=space, value=scalarize_costs(normalized_costs))
            )
        for _ in range(min(25, CALL_COUNT - len(evaluations))):
            trial = study.ask(space)
            evaluations.append(evaluate_point([*trial.params.values()]))
            study.tell(trial, scalarize_costs(evaluations[-1][1]))
    points, normalized_costs = map(np.array, zip(*evaluations, strict=True))
    return pd.DataFrame(
        ranges.map_from_unit_cube(points[moocore.is_nondominated(normalized_costs)]), columns=list(CONFIG.inputs)
    )


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101])
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    searches = {
        "default": run_design_command,
        "model only": lambda seed: run_design_command(seed, "--refine", "0"),
        "1,000 calls": lambda seed: run_design_command(seed, "--calls", str(CALL_COUNT), "--refine", "0"),
        "TPE, 1,000 calls": run_tpe_search,
    }
    results = []
    for seed in parser.parse_args().seeds:
        table_6 = track_costs({name: [spec.default] for name, spec in CONFIG.inputs.items()}, seed)[0]
        for name, search in searches.items():
            start = time.perf_counter()
            designs = search(seed)
            seconds = time.perf_counter() - start
            design_costs = track_costs(designs, seed)
            improvements = 100 * (1 - design_costs / table_6)
            best = improvements[improvements.min(axis=1).argmax() if search is run_tpe_search else 0]
            hypervolume = moocore.hypervolume(design_costs / REFERENCE_POINT, ref=np.ones(6))
            results.append(
                {
                    "search": name,
                    "seconds": seconds,
                    "designs": len(design_costs),
                    "hypervolume": hypervolume,
                    "min improvement": best.min(),
                }
            )
            print(results[-1], "gains in %:", best.round(1), flush=True)
    table = pd.DataFrame(results).groupby("search")
    print(table.mean().round(3))
    default = table.get_group("default")
    min_improvement = default["min improvement"].min()
    report_targets(
        [
            ("20 % better than Table 6 in all six", f"{min_improvement:.1f} % at worst", min_improvement >= 20),
            ("In 2 minutes", f"{default.seconds.max():.0f} s at worst", default.seconds.max() < 120),
        ]
    )


if __name__ == "__main__":
    main()
