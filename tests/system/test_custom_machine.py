"""Machines defined only by a YAML file: the manual's tutorial, and the LCLS injector."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from epics_harness import find_epics_tool, wait_until
from lcls_injector import CONFIG, DATABASE, KNOB_COLUMN_SCALES, TRANSVERSE_OUTPUTS, write_train_test_split
from scipy.interpolate import RBFInterpolator

TUTORIAL_PATH = Path(__file__).parents[2] / "docs" / "tutorials" / "own-machine.md"
FILE_NAME_BY_LANGUAGE = {"yaml": "injector.yaml", "db": "injector.db"}


def test_tutorial_runs_as_written(harness, epics_base):
    script = ["set -e"]
    for language, block in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL_PATH.read_text(), re.DOTALL):
        script.append(block if language == "sh" else f"cat > {FILE_NAME_BY_LANGUAGE[language]} <<'END'\n{block}END")
    text = (
        "\n".join(script)
        .replace("5070", str(harness.network.ports["machine"]))
        .replace("5072", str(harness.network.ports["agent"]))
    )
    search_path = os.pathsep.join(
        [str(Path(sys.executable).parent), str(Path(find_epics_tool("softIoc")).parent), os.environ["PATH"]]
    )
    with (harness.directory / "tutorial.log").open("w") as log:
        shell = subprocess.Popen(
            ["bash", "-c", text],
            cwd=harness.directory,
            env={**os.environ, "PATH": search_path},
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            assert shell.wait(240) == 0, harness.read_log("tutorial")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    output = harness.read_log("tutorial")
    before, after = map(float, re.findall(r"^TWIN:PRED:EMITTANCE +(\S+)", output, re.MULTILINE))
    assert before == pytest.approx(0.6e-6 * (2 + (8 / 30) ** 2), rel=0.03)
    assert after == pytest.approx(0.6e-6 * (1.25 + (5 / 30) ** 2), rel=0.03)
    assert re.search(r"^INJ:SOL:BACT +0\.44$", output, re.MULTILINE)
    assert "outcome   Proposal 1 applied" in output


def test_lcls_injector_is_trained_served_and_tuned(reference_directory, harness, epics_base, run_cli):
    write_train_test_split(reference_directory, harness.directory)
    (harness.directory / "injector.yaml").write_text(CONFIG)
    # The default recipe takes minutes here, so benchmarks/training.py checks its limit of 0.7 %.
    run_cli("train", "injector.yaml", "--data", "training.csv", "--out", "model", "--recipe", "quick")
    scores = json.loads(run_cli("evaluate", "model", "--data", "test.csv", "--json").stdout)
    assert scores["rows"] == 2220
    assert all(scores["outputs"][name]["mape"] <= 1.5 for name in TRANSVERSE_OUTPUTS), scores
    assert all(0.92 <= score["coverage95"] <= 0.98 for score in scores["outputs"].values()), scores

    harness.start_soft_ioc(DATABASE)
    run_cli("check", "injector.yaml", "--seconds", 1)
    harness.start_agent("injector.yaml")
    harness.start_process(
        "monitor",
        ["stdbuf", "-oL", find_epics_tool("camonitor"), "TWIN:PROPOSAL:STATE", "TWIN:PRED:EMIT_X"],
        ready_text="EMIT_X",
    )

    def caget(*pvs):
        return [float(line) for line in harness.run_tool("caget", "-t", "-g", 12, *pvs).stdout.split()]

    harness.wait_for_value("TWIN:TRUST", "OK")
    before = caget(*KNOB_COLUMN_SCALES)
    (predicted_before,) = caget("TWIN:PRED:EMIT_X")
    harness.run_tool("caput", "-c", "TWIN:PROPOSE", 1)
    wait_until(lambda: "READY" in harness.read_log("monitor"), 60)
    harness.run_tool("caput", "-c", "TWIN:ACCEPT", int(*caget("TWIN:PROPOSAL:ID")))
    wait_until(lambda: "APPLIED" in harness.read_log("monitor"), message=lambda: harness.message)
    after = caget(*KNOB_COLUMN_SCALES)
    (predicted_after,) = caget("TWIN:PRED:EMIT_X")
    assert harness.read_log("monitor").count("EMIT_X") > 10

    # The oracle shares neither code nor training rows with the model.
    rows = pd.read_csv(harness.directory / "test.csv")
    inputs = rows.iloc[:, :6].to_numpy()
    oracle = RBFInterpolator(inputs / inputs.std(0), np.log(rows["end_norm_emit_x"]), kernel="cubic")
    settings = np.array(
        [[0.3, 6.6, *np.multiply(knobs, list(KNOB_COLUMN_SCALES.values()))] for knobs in (before, after)]
    )
    oracle_before, oracle_after = np.exp(oracle(settings / inputs.std(0)))
    print("predicted", predicted_before, predicted_after, "oracle", oracle_before, oracle_after)
    assert predicted_after < 0.9 * predicted_before
    assert oracle_after < 0.9 * oracle_before
