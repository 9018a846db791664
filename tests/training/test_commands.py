"""Tests of the commands that create and use models, run as subprocesses."""

import hashlib
import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import toy_machine

from beamtwin import load_model
from beamtwin.config.load import load_config


def test_init_train_evaluate_and_predict_work_end_to_end(run_cli, tmp_path):
    names = {"a": 'Current "A" [kA]', "b": "SOL1:field", "source": "no", "spot": "Δ x", "halo": "halo #2"}
    pd.DataFrame(toy_machine.generate_table(200, 0)).rename(columns=names).to_csv(tmp_path / "one.csv", index=False)
    pd.DataFrame(toy_machine.generate_table(100, 1)).rename(columns=names).drop(columns="halo #2").to_parquet(
        tmp_path / "two.parquet"
    )
    test_rows = pd.DataFrame(toy_machine.generate_table(300, 2)).rename(columns=names)
    test_rows.to_parquet(tmp_path / "fresh.parquet")

    init_arguments = (
        "init",
        "--data",
        "one.csv",
        "--inputs",
        f"{names['a']}, SOL1:field,no",
        "--outputs",
        "Δ x,halo #2",
        "--out",
        "m.yaml",
    )
    run_cli(*init_arguments)
    assert "already exists" in run_cli(*init_arguments, fails=True).stderr
    config = load_config(tmp_path / "m.yaml")
    assert list(config.inputs) == ["Current_A_kA", "SOL1:field", "no"]
    assert config.inputs["no"].range == pytest.approx((8, 12), abs=0.1)
    uncommented = (tmp_path / "m.yaml").read_text()
    for key in (
        "units",
        "setpoint",
        "readback",
        "default",
        "tune",
        "measured",
        "objectives",
        "constraints",
        "safety",
    ):
        uncommented = uncommented.replace(f"# {key}:", f"{key}:")
    (tmp_path / "full.yaml").write_text(
        uncommented.replace("#   operators", "  operators").replace("#   permits", "  permits")
    )
    assert len(load_config(tmp_path / "full.yaml").knobs) == 3

    train_result = run_cli(
        "train", "m.yaml", "--data", "one.csv", "--data", "two.parquet", "--out", "model", "--seed", 7
    )
    assert "two.parquet: no column for halo_2" in train_result.stderr
    record = json.loads((tmp_path / "model" / "model.json").read_text())["training"]
    assert (record["seed"], record["rows"], list(record["scores"])) == (7, 300, ["x", "halo_2"])
    assert record["data"][0]["sha256"] == hashlib.sha256((tmp_path / "one.csv").read_bytes()).hexdigest()

    (tmp_path / "m.yaml").unlink()  # A model directory is self-contained.
    scores = json.loads(run_cli("evaluate", "model", "--data", "fresh.parquet", "--json").stdout)
    predicted = pd.read_csv(io.StringIO(run_cli("predict", "model", "--input", "fresh.parquet").stdout))
    assert list(predicted) == ["x", "x_sigma", "halo_2", "halo_2_sigma"]
    assert (scores["rows"], list(scores["outputs"]["x"])) == (300, ["mape", "r2", "abs95", "coverage95"])
    assert scores["outputs"]["x"]["mape"] == pytest.approx(
        100 * np.mean(abs(predicted.x / test_rows[names["spot"]] - 1))
    )
    assert scores["outputs"]["x"]["mape"] < 1
    pd.testing.assert_frame_equal(load_model(tmp_path / "model").predict(test_rows), predicted)


def test_generate_is_reproducible_and_matches_builtin_model(run_cli, tmp_path):
    for file, seed in (("a.parquet", 1234), ("b.csv", 1234), ("c.csv", 5)):
        assert "100%" in run_cli("generate", "lebt", "--samples", 1500, "--out", file, "--seed", seed).stderr
    first = pd.read_parquet(tmp_path / "a.parquet")
    repeated = pd.read_csv(tmp_path / "b.csv")
    pd.testing.assert_frame_equal(first, repeated, rtol=1e-12, check_dtype=False)
    assert not first.q1.equals(pd.read_csv(tmp_path / "c.csv").q1)
    assert (first.q2.min(), first.q2.max()) == pytest.approx((-8, 0), abs=0.02)
    transmission = json.loads(run_cli("evaluate", "lebt", "--data", "a.parquet", "--json").stdout)["outputs"][
        "transmission"
    ]
    assert transmission["abs95"] < 0.8
    assert 0.92 < transmission["coverage95"] < 0.98


def test_simulate_fills_in_defaults(run_cli, tmp_path):
    (tmp_path / "rows.csv").write_text("q1\n7\n1\n")
    rows = pd.read_csv(io.StringIO(run_cli("simulate", "lebt", "--input", "rows.csv").stdout))
    assert list(rows.buncher) == [5.27467] * 2
    assert rows.transmission[0] > 99 > 60 > rows.transmission[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run nowhere.yaml", "nowhere.yaml: no such file"),
        ("predict nowhere --input rows.csv", "nowhere: no model here"),
        ("predict lebt --input nothing.csv", "nothing.csv: no such file"),
        ("simulate lebt --input rows.csv", "no column for 'buncher' (looked for buncher, LEBT:BUNCHER:RB"),
        ("generate lebt --samples 1 --out rows.xlsx", "expected a file name that ends in .parquet"),
        ("simulate lebt --input units.csv", "no column for 'q2'"),
        ("generate lebt --samples 1 --out rows.csv", "rows.csv: contains a table with different columns"),
        ("generate toy.yaml --samples 1 --out new.csv", "toy.yaml: tracker: missing"),
        ("train toy.yaml --data toy.csv --out .", "exists and is not a model directory"),
        ("train toy.yaml --data rows.csv --out model", "rows.csv: no column for 'a'"),
        ("history toy.yaml", "no journal yet"),
    ],
)
def test_user_error_prints_one_line_to_stderr(run_cli, tmp_path, command, message):
    (tmp_path / "rows.csv").write_text("q1,bunchr\n1,2\n")
    (tmp_path / "units.csv").write_text("q1,q2 (kV)\n1,2\n")
    (tmp_path / "toy.yaml").write_text(toy_machine.format_config())
    pd.DataFrame(toy_machine.generate_table(20, 0)).to_csv(tmp_path / "toy.csv")
    result = run_cli(*command.split(), fails=True)
    assert message in result.stderr
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)


def test_cli_import_loads_no_heavy_modules(tmp_path):
    script = "import sys, beamtwin.cli.main; print(*{'torch', 'numba', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=os.environ).strip() == b""


def test_commands_validate_config_before_heavy_imports(tmp_path):
    (tmp_path / "bad.yaml").write_text("inputs: {a: {rnge: [0, 1]}}")
    script = """
import sys, typer.main, beamtwin, beamtwin.cli.main
app = typer.main.get_command(beamtwin.cli.main.app)
for name, command in app.commands.items():
    if command.params[0].name == "config":
        arguments = [token for option in command.params[1:] if option.required for token in (option.opts[0], "1")]
        try:
            app([name, "bad.yaml", *arguments], standalone_mode=False)
        except beamtwin.BeamtwinError as error:
            print(name, "rnge" in str(error), *{"numpy", "asyncio", "torch"} & set(sys.modules))
"""
    lines = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).splitlines()
    assert len(lines) >= 15
    assert [line for line in lines if not line.endswith(" True")] == []
