"""Tests of resuming an interrupted `generate`."""

import subprocess

import numpy as np
import pandas as pd
import pytest
from epics_harness import BEAMTWIN_COMMAND, wait_until

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import load_config, parse_config
from beamtwin.training.generation.generator import generate_table, sample_inputs, simulate_rows

CONFIG = load_config("rfq-design")


def test_killed_run_resumes_to_same_table(run_cli, tmp_path):
    arguments = ["generate", "rfq-design", "--samples", "6000", "--particles", "100", "--out", "rows.parquet"]
    shard_directory = tmp_path / "rows.parquet.partial"
    with subprocess.Popen([*BEAMTWIN_COMMAND, *arguments], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: len(list(shard_directory.glob("*"))) >= 3, 120)
        process.kill()
    assert not (tmp_path / "rows.parquet").exists()
    corrupt_shard = next(shard_directory.glob("0-*"))
    corrupt_shard.write_bytes(corrupt_shard.read_bytes()[:1000] + bytes(8) + corrupt_shard.read_bytes()[1008:])
    assert "Resumed: " in run_cli(*arguments).stderr
    expected = simulate_rows(CONFIG, sample_inputs(CONFIG, 6000, 0), 0, particles=100)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "rows.parquet"), pd.DataFrame(expected))
    assert not shard_directory.exists()


@pytest.mark.parametrize(("seed", "particles"), [(1, 100), (0, 200)])
def test_shards_of_different_run_are_not_reused(tmp_path, seed, particles):
    with pytest.raises(OSError, match="full"), generate_table(CONFIG, 8, 0, 100, tmp_path / "shards", print):
        raise OSError("the disk is full")
    assert len(list((tmp_path / "shards").iterdir())) == 1
    with generate_table(CONFIG, 8, seed, particles, tmp_path / "shards", print) as rows:
        np.testing.assert_equal(rows, simulate_rows(CONFIG, sample_inputs(CONFIG, 8, seed), seed, particles=particles))


def test_ranges_outside_tracker_domain_are_rejected_before_generation(tmp_path):
    text = b"tracker: rfq-design\ninputs: {mX1: {range: [5, 92.66]}}\noutputs: {length: }"
    with (
        pytest.raises(BeamtwinError, match="the input ranges exceed the tracker's: input 'mX2'"),
        generate_table(parse_config(text, tmp_path / "own.yaml"), 9000, 0, 100, tmp_path / "shards", print),
    ):
        pass
    assert not (tmp_path / "shards").exists()
