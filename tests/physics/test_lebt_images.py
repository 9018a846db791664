"""Tests of the `lebt-phase-space` tracker and of the tomographic reconstruction from its projections."""

import numpy as np
import pytest
from track_reference import compute_entrance_images

from beamtwin.builtin.lebt.physics import line_tracker
from beamtwin.builtin.lebt.physics.background import remove_background
from beamtwin.builtin.lebt.physics.distributions import DISTRIBUTIONS, GAUSSIAN, KV, WATERBAG, sample_unit_beam
from beamtwin.builtin.lebt.physics.ellipsoid import SHELL_COUNT, SHELL_WIDTH
from beamtwin.builtin.lebt.physics.image_tracker import TRACKER, apply_thin_sextupole
from beamtwin.builtin.lebt.physics.kernels import FOCUS, create_entrance_beam, track_lattice
from beamtwin.builtin.lebt.physics.screens import (
    STATION_NAMES,
    TRANSMISSION_NAMES,
    UPSTREAM_ELEMENT_COUNTS,
    build_screens,
)
from beamtwin.builtin.lebt.physics.tomography import NoBeamError, reconstruct_beam
from beamtwin.config.arrays import Array
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import load_config
from beamtwin.physics.tracker import track
from beamtwin.training.generation.generator import sample_inputs

CONFIG = load_config("lebt-phase-space")
ENTRANCE_SCREENS = build_screens(CONFIG.array_inputs)


def create_row(**inputs):
    """Return `inputs` as a table of one row."""
    return {name: np.array([float(value)]) for name, value in inputs.items()}


def create_beam(distribution, count=10_000, **inputs):
    """Return `count` entrance particles of `distribution`, with the beam parameters `inputs`."""
    unit = sample_unit_beam(distribution, count, np.random.default_rng([0, 0]))
    return create_entrance_beam(
        unit,
        line_tracker.build_beam_parameters(line_tracker.TRACKER.build_table(create_row(**inputs)))[0],
        np.uint64(0),
        0,
    )


@pytest.mark.parametrize(("distribution", "kurtosis"), [(WATERBAG, 2.25), (GAUSSIAN, 2.83), (KV, 2.0)])
def test_distribution_has_unit_covariance_and_expected_kurtosis(distribution, kurtosis):
    coordinates = sample_unit_beam(distribution, 400_000, np.random.default_rng(1))[:4].astype(float)
    np.testing.assert_allclose(np.cov(coordinates), np.eye(4), atol=0.01)
    np.testing.assert_allclose((coordinates**4).mean(axis=1), kurtosis, atol=0.05)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_widest_beam_fits_aperture(distribution):
    assert abs(create_beam(distribution, 200_000, beta_x=1.5, emit_x=0.3, centroid_x=2)[0]).max() < 0.03


def test_sextupole_kick_is_potential_gradient():
    particles = np.zeros((6, 1), np.float32)
    particles[[0, 2], 0] = 0.01, 0.005
    apply_thin_sextupole(particles, 100)
    np.testing.assert_allclose(particles[[1, 3], 0], [-0.0075, 0.01], rtol=1e-5)


def test_images_are_histograms_of_survivors_at_each_station():
    inputs = {"q1": 4, "q4": -3, "alpha_x": 2, "beta_x": 0.5, "emit_x": 0.3, "centroid_yp": 2}
    actual = track(TRACKER, create_row(**inputs, distribution=GAUSSIAN), 0, arrays=CONFIG.arrays)
    particles = create_beam(GAUSSIAN, **inputs)
    lattice = line_tracker.build_lattices(line_tracker.TRACKER.build_table(create_row(**inputs)))[0]
    for station_index, station in enumerate(STATION_NAMES):
        if station_index:
            survivor_count = track_lattice(
                particles, lattice[UPSTREAM_ELEMENT_COUNTS[station_index - 1] : UPSTREAM_ELEMENT_COUNTS[station_index]]
            )[-1]
            assert actual[TRANSMISSION_NAMES[station_index - 1]][0] == pytest.approx(survivor_count / 100, abs=0.02)
        station_arrays = {name: spec for name, spec in CONFIG.arrays.items() if name.startswith(station)}
        expected = compute_entrance_images(
            particles[:, particles[FOCUS] > 0], CONFIG.model_copy(update={"array_inputs": station_arrays})
        )
        assert len(expected) == 6
        for name, image in expected.items():
            assert abs(actual[name][0] - image).sum() <= 4, name  # A particle may lie on a pixel edge.
    assert 5 < actual["transmission"][0] < 80
    assert actual["entrance_x_xp"].sum() < 9900  # Some particles fall outside the screen.


def test_results_are_independent_of_worker_count_and_imaging():
    inputs = sample_inputs(CONFIG, 40, 3)
    serial, parallel = (track(TRACKER, inputs, 3, workers=count, arrays=CONFIG.arrays) for count in (1, 3))
    np.testing.assert_equal(serial, parallel)
    np.testing.assert_allclose(track(TRACKER, inputs, 3)["transmission"], serial["transmission"], atol=0.02)


@pytest.mark.parametrize(
    ("name", "axes", "message"),
    [
        ("q3_x_xp", ("x", "xp"), "STATION_A_B"),
        ("q2_x_x", ("x", "x"), "STATION_A_B"),
        ("q2_x_y", ("y", "x"), "must be x in mm and then y in mm"),
        ("q2_x_xp", ("x", "xp"), "xp in mrad"),
    ],
)
def test_screens_reject_invalid_image_spec(name, axes, message):
    image = Array(shape=(4, 4), axes=[{"name": axis, "units": "mm", "range": (0, 1)} for axis in axes])
    with pytest.raises(BeamtwinError, match=message):
        build_screens({name: image})


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    "inputs", [{"alpha_x": 2, "beta_x": 0.5, "emit_x": 0.3}, {"alpha_x": 0, "beta_x": 1.5, "emit_x": 0.1}]
)
def test_tomography_recovers_very_wide_and_very_narrow_beams(distribution, inputs):
    particles = create_beam(distribution, **inputs, centroid_x=1.5)
    reconstruction = reconstruct_beam(
        ENTRANCE_SCREENS, list(compute_entrance_images(particles, CONFIG).values()), 2**16
    )
    true_covariance = np.cov(particles[:4])
    weighted_covariance = np.cov(reconstruction.particles[:4], aweights=reconstruction.weights)
    sizes = np.sqrt(true_covariance.diagonal())
    np.testing.assert_allclose(
        weighted_covariance / np.outer(sizes, sizes), true_covariance / np.outer(sizes, sizes), atol=0.04
    )
    assert reconstruction.particles[0] @ reconstruction.weights == pytest.approx(particles[0].mean(), abs=5e-5)
    radii = SHELL_WIDTH * (np.arange(SHELL_COUNT) + 0.5)
    profile = reconstruction.ellipsoid.profile
    radial_kurtosis = (profile @ radii**4) / (profile @ radii**2) ** 2
    assert radial_kurtosis == pytest.approx({WATERBAG: 1.125, GAUSSIAN: 1.41, KV: 1.0}[distribution], abs=0.06)


@pytest.mark.parametrize("pedestal", [0, 30, -5])
def test_background_removal_removes_pedestal_noise_and_hot_pixels_only(pedestal):
    clean = compute_entrance_images(create_beam(WATERBAG), CONFIG)["entrance_x_xp"]
    image = clean.copy()
    assert remove_background(image) == 0
    np.testing.assert_equal(image, clean)
    image = clean + np.random.default_rng(0).normal(pedestal, 1, clean.shape)
    image[2, 3] = image[30, 29] = 50 * clean.max()
    assert remove_background(image) == pytest.approx(1, rel=0.2)
    assert image.sum() == pytest.approx(clean.sum(), rel=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_tomography_rejects_noise_only_image(seed):
    images = list(compute_entrance_images(create_beam(KV), CONFIG).values())
    rng = np.random.default_rng(seed)
    for blank in (
        np.full((33, 33), 7.0),
        rng.normal(20, 2, (33, 33)),
        *(rng.poisson(rate, (33, 33)) for rate in (0.002, 0.01, 0.06, 0.2, 1)),
        rng.normal(0, 2, (33, 33)).clip(0),
    ):
        with pytest.raises(NoBeamError) as raised:
            reconstruct_beam(ENTRANCE_SCREENS, [*images[:2], blank, *images[3:]], 2**16)
        assert raised.value.image_index == 2
