"""Tests of the LEBT tracker against TRACK's runs.

The lattice constants were fitted to these runs; benchmarks/tracker_accuracy.py cross-validates the fit.
"""

import numpy as np
import pytest
from track_reference import RUN_NAMES, read_input_beam, read_run

from beamtwin.builtin.lebt.physics.kernels import BUNCHER, DRIFT, QUADRUPOLE
from beamtwin.builtin.lebt.physics.lattice import TRIPLET
from beamtwin.physics.tracker import load_tracker, track


@pytest.fixture(params=RUN_NAMES)
def track_run(request, reference_directory):
    """Return each reference run of TRACK."""
    return read_run(reference_directory, request.param)


def test_lattice_matches_track_elements(track_run):
    keywords, lengths, _ = zip(*track_run.elements, strict=True)
    kinds = {"drift": DRIFT, "mhb4": BUNCHER, "eq3d": QUADRUPOLE}
    assert list(track_run.build_lattice()["kind"]) == [kinds[keyword] for keyword in keywords]
    assert track_run.build_lattice()["length"] == pytest.approx(lengths)
    assert track_run.quadrupoles_kv[6:] in ([], [voltage for voltage, _ in TRIPLET])


def test_transmission_is_within_one_point_at_every_element(track_run, reference_directory):
    assert abs(track_run.compute_transmission_error(read_input_beam(reference_directory, track_run))).max() <= 1


def test_sizes_through_q6_are_within_3_percent(track_run, reference_directory):
    assert abs(track_run.compute_size_error(read_input_beam(reference_directory, track_run))[:11]).max() <= 3


def test_generated_beam_is_within_one_point_plus_counting_noise(track_run):
    rows = {f"q{number}": np.full(20, voltage) for number, voltage in enumerate(track_run.quadrupoles_kv[:6], 1)}
    result = track(load_tracker("lebt"), rows, 0)
    stations = {"transmission_q2": 4, "transmission_q4": 7, "transmission_q6": 10, "transmission": 14}
    for name, element in stations.items():
        if element < len(track_run.transmission):
            expected = track_run.transmission[element]
            noise = np.sqrt(expected * (100 - expected) / 10_000)  # one standard deviation
            assert abs(result[name].mean() - expected) <= 1 + noise
