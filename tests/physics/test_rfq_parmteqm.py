"""Tests of the RFQ trackers against PARMTEQM, and of the PARMTEQM file reader."""

import io
import math

import numpy as np
import pandas as pd
import pytest
from numba import njit
from parmteqm_reference import RUN_2017, compute_errors_percent, read_predicted_designs, track_designs

from beamtwin.builtin.rfq.physics.design import build_cells
from beamtwin.builtin.rfq.physics.design_tracker import SimulationConditions
from beamtwin.builtin.rfq.physics.parmteqm import COLUMN_HEADERS, read_run
from beamtwin.builtin.rfq.physics.vanes import MULTIPOLE_FITS
from beamtwin.config.errors import BeamtwinError
from beamtwin.physics.tracker import load_tracker, track


@pytest.fixture
def run_2017_path(reference_directory):
    """Return the path of the 2017 PARMTEQM run."""
    return reference_directory / "rfq" / "parmteqm_run.txt"


def test_tracker_matches_2017_run(run_2017_path, run_cli):
    actual = pd.read_csv(io.StringIO(run_cli("parmteqm", run_2017_path).stdout)).iloc[0]
    assert (actual.current, actual.emittance) == pytest.approx((6.5, 0.03), rel=1e-3)
    assert actual.transmission == pytest.approx(RUN_2017["transmission"], abs=1)
    for name, tolerance in {
        "energy": 0.01,
        "emit_long": 0.1,
        "emit_x": 0.1,
        "emit_y": 0.1,
        "length": 1e-5,
    }.items():
        assert actual[name] == pytest.approx(RUN_2017[name], rel=tolerance), name
    assert actual.cells == RUN_2017["cells"]


def test_cell_builder_reproduces_2017_cell_table(run_2017_path):
    lines = run_2017_path.read_text().split("IN4: zdata -5 ")[2].splitlines()[:20]
    z, focusing, phase, modulation = np.array([line.removeprefix("IN4:").split()[:4] for line in lines], float).T
    ideal = MULTIPOLE_FITS[1.0].copy()
    ideal[0] = [1, 0, 0, 0, 0, 0]  # that run's vanes were adjusted to give the two-term A10
    actual = njit(build_cells.py_func)(focusing[0], np.array([z, modulation, phase]), 0.07, math.pi / 2, ideal)[4:-2]
    expected = read_run(run_2017_path).cells[4:-3]
    assert len(actual) == len(expected) == 51
    assert actual["length"] == pytest.approx(expected["length"], abs=1e-3)
    assert actual["energy"] == pytest.approx(expected["energy"], abs=1e-4)
    assert actual["a10"] == pytest.approx(expected["a10"], abs=2e-4)
    assert actual["quadrupole"] == pytest.approx(expected["quadrupole"], rel=5e-3)
    assert actual["octupole"] == pytest.approx(expected["octupole"], rel=0.15)
    assert actual["dodecapole"] == pytest.approx(expected["dodecapole"], abs=1e-3)


def test_tracker_matches_six_parmteqm_rows(reference_directory):
    expected = pd.read_csv(reference_directory / "rfq" / "parmteqm_rows.csv")
    actual = track_designs(SimulationConditions(), expected, 8192)
    errors = (100 * (actual / expected - 1)).abs()
    assert errors.cells.dropna().tolist() == [0]
    assert (errors[["transmission", "energy", "length"]].max() < [6, 2, 1.3]).all()
    assert (errors[["emit_long", "emit_x", "emit_y"]].mean() < [13, 10, 13]).all()
    has_both_emittances = expected.emit_y.notna()
    assert (actual.emit_x > actual.emit_y)[has_both_emittances].equals(
        (expected.emit_x > expected.emit_y)[has_both_emittances]
    )  # Set by cell-count parity.


def test_tracker_matches_held_out_author_predictions(reference_directory):
    errors = (
        compute_errors_percent(SimulationConditions(), read_predicted_designs(reference_directory, "test"), 2048)
        .abs()
        .mean()
    )
    assert (errors < [4, 2.3, 1.3, 13, 10, 10]).all(), errors


def build_proton_run():
    """Return the PARMTEQM text of a small proton RFQ with relativistic cell lengths, and its final energy in MeV."""
    mass = 1.007276 * 931.494
    wavelength = 29979.2458 / 350
    energy = 2.0
    z = 0
    rows = [f"0 80 {energy} 0 0 0 -30 0.3 1 4"]
    for number in range(1, 201):
        gain = math.pi / 4 * 0.5 * 0.08 * math.cos(math.radians(30))
        length = wavelength / 2 * math.sqrt(1 - (1 + (energy + gain / 2) / mass) ** -2)
        energy = energy + gain
        z = z + length
        rows.append(f"{number} 80 {energy:.4f} 0 0 0.5 -30 0.25 2 4 {length:.4f} {z:.2f} 1 0 0 0")
    header = " ".join(COLUMN_HEADERS)
    lines = ["Parmteqm", "IN4: linac 1 2.0 350 1.007276 1", header, *rows, header, "IN4: elimit 0.2"]
    return "\n".join([*lines, "IN4: input -6 -1000 0 20 0.0005 0 20 0.0005 10 0.005 ! a bunch", "IN4: begin"]), energy


def test_relativistic_rfq_accelerates_bunch_to_table_energy(tmp_path, run_cli):
    text, energy = build_proton_run()
    (tmp_path / "own.out").write_text(text)
    (tmp_path / "own.yaml").write_text(
        "tracker: parmteqm\ncell_table: own.out\ninputs: {rf_amplitude: {range: [0.5, 1.1]}}\n"
        "outputs: {transmission: , energy: }"
    )
    (tmp_path / "rows.csv").write_text("rf_amplitude\n1\n0.8\n")
    stdout = run_cli("simulate", "own.yaml", "--input", "rows.csv", "--particles", 1000).stdout
    nominal, reduced = pd.read_csv(io.StringIO(stdout)).itertuples()
    assert (nominal.transmission, nominal.energy) == pytest.approx((100, energy), rel=2e-3)
    assert reduced.transmission == 0  # below cos 30° there is no bucket


def test_reader_accepts_windows_encoding_and_line_endings(tmp_path):
    text, _ = build_proton_run()
    (tmp_path / "plain").write_text(text)
    (tmp_path / "windows").write_bytes(
        ("D:\\Größe\n" + text).replace("\n", "  \r\n").replace(" 80 ", "\t80\t").encode("cp1252")
    )
    np.testing.assert_equal(
        *(track(load_tracker("parmteqm", tmp_path / name), {}, 0, particles=100) for name in ("plain", "windows"))
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("IN4: linac", "linac", "no line starts with `IN4: linac`"),
        ("\n7 80", "\n8 80", r"run:11: expected cell 7"),
        ("\n7 80", "\n7 ****", r"run:11: could not convert .*\*\*\*\*"),
        ("\n7 80", "\n7", "cell 7 has 14 numbers"),
        ("\n7 80", "\n7 -80", "must be above zero"),
        ("A1\nIN4: elimit", "\nIN4: elimit", "no whole cell table"),
        ("input -6", "input -2", "waterbag"),
        ("IN4: begin", "", "no line starts with `IN4: begin`"),
        ("IN4: elimit 0.2", "IN4: stop 30", "inside the RFQ"),
        ("IN4: elimit 0.2", "IN4: start 20", "inside the RFQ"),
        ("Parmteqm", "Number of cells = 201", "run:1: the table has 200 cells"),
        ("10 0.005", "10 0.005 0.2", "displaces"),
        ("10 0.005", "10 -0.005", "spreads"),
        ("IN4: elimit 0.2", "IN4: tilt 0.1", "tilt"),
        ("IN4: elimit 0.2", "IN4: elimit 0.2\nIN4: elimit 0.3", "a second `elimit`"),
        ("IN4: elimit 0.2", "IN4: elimit -1", "elimit"),
    ],
)
def test_reader_rejects_corrupt_file_with_cause(tmp_path, old, new, message):
    (tmp_path / "run").write_text(build_proton_run()[0].replace(old, new))
    with pytest.raises(BeamtwinError, match=message):
        read_run(tmp_path / "run")
