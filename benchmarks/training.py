"""Train the default recipe on the LCLS injector table through the command line. Every fifth row is held out.

BEAMTWIN_REFERENCE_DATA=DIRECTORY python benchmarks/training.py [--seed 3]
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from common import create_parser, get_reference_directory
from speed_table import compare_with_limit, report_rows

# isort: split
from epics_harness import BEAMTWIN_COMMAND
from lcls_injector import CONFIG, TRANSVERSE_OUTPUTS, write_train_test_split


def main():
    """Run the benchmark and print its results."""
    parser = create_parser(__doc__)
    parser.add_argument("--seed", default="3")
    seed = parser.parse_args().seed
    reference_directory = get_reference_directory("lcls/injector_impact.csv")
    with tempfile.TemporaryDirectory() as directory:
        write_train_test_split(reference_directory, Path(directory))
        Path(directory, "injector.yaml").write_text(CONFIG)
        start_time = time.monotonic()
        train_arguments = ["train", "injector.yaml", "--data", "training.csv", "--out", "model", "--seed", seed]
        subprocess.run([*BEAMTWIN_COMMAND, *train_arguments], cwd=directory, check=True, capture_output=True)
        seconds = time.monotonic() - start_time
        stdout = subprocess.check_output(
            [*BEAMTWIN_COMMAND, "evaluate", "model", "--data", "test.csv", "--json"], cwd=directory
        )
    scores = json.loads(stdout)["outputs"]
    coverages = [score["coverage95"] for score in scores.values()]
    low = min(coverages)
    high = max(coverages)
    print(f"The 95 % intervals of all nine outputs cover {low:.1%} to {high:.1%}.")
    errors = {name: round(scores[name]["mape"], 3) for name in TRANSVERSE_OUTPUTS}
    print(f"Mean errors, %: {errors}")
    report_rows(
        [
            compare_with_limit("`train`, the LCLS injector's 8,880 rows", seconds, "s", 180),
            compare_with_limit("… its worst mean error in a size or emittance", max(errors.values()), "%", 0.7),
            compare_with_limit("… its worst coverage, from 95 %", 100 * max(0.95 - low, high - 0.95), "points", 3),
        ]
    )


if __name__ == "__main__":
    main()
