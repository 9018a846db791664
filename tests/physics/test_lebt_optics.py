"""Tests of each LEBT element against closed forms and direct integration of its field."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from track_reference import sample_entrance_beam

from beamtwin.builtin.lebt.physics.kernels import FOCUS, PHASE, XP, YP, X, Y, track_lattice
from beamtwin.builtin.lebt.physics.lattice import (
    DEFAULT_FIT,
    QuadrupoleFit,
    build_lattice,
    create_buncher,
    create_drift,
    create_quadrupole,
)
from beamtwin.builtin.lebt.physics.line_tracker import TRACKER
from beamtwin.physics.tracker import track

IDEAL_FIT = QuadrupoleFit(shortening_m=0.0, doublet_shift_m=0.0, dodecapole=0.0)
BEAM_KV = 213.5
K_PER_KV = 1 / (2 * BEAM_KV * 0.03**2)
BETA = 0.00809242  # TRACK's βγ
HARMONICS = np.arange(1, 5)[:, np.newaxis]
AMPLITUDES = np.array([[5274.67], [-1510.54], [917.54], [-630.22]])


def create_particles(x=0.0, xp=0.0, y=0.0, yp=0.0, energy=1.0, phase=0.0):
    """Return particles [6, count] with the given coordinates, which are broadcast. `energy` is relative."""
    return np.array(np.broadcast_arrays(*np.atleast_1d(x, xp, y, yp, 1 / energy, phase)), dtype=np.float32)


def track_particles(lattice, *coordinates, **keywords):
    """Return the particles at the end of `lattice`. The other arguments are those of `create_particles`."""
    beam = create_particles(*coordinates, **keywords)
    track_lattice(beam, lattice)
    return beam


def compute_transfer_matrix(k, length):
    """Return the 2 x 2 transfer matrix of focusing strength `k` over `length`."""
    return expm(length * np.array([[0, 1], [-k, 0]]))


def compute_lattice_matrix(lattice, sign, energy=1.0):
    """Return the transfer matrix of `lattice` in x (`sign` 1) or y (`sign` -1), with the buncher off."""
    total = np.eye(2)
    for element in lattice:
        start = element["field_start"]
        length = element["field_length"]
        body = compute_transfer_matrix(sign * element["strength"] / energy, length)
        total = (
            compute_transfer_matrix(0, element["length"] - start - length)
            @ body
            @ compute_transfer_matrix(0, start)
            @ total
        )
    return total


@pytest.mark.parametrize("voltage", [-30, -8, -1e-9, 0, 0.5, 8, 30])
def test_quadrupole_matches_linear_matrix_at_small_amplitude(voltage):
    tracked = track_particles(create_quadrupole(voltage, 0.175, IDEAL_FIT), *1e-5 * np.eye(4))[:4] / 1e-5
    expected = np.zeros((4, 4))
    expected[:2, :2], expected[2:, 2:] = (compute_transfer_matrix(sign * K_PER_KV * voltage, 0.175) for sign in (1, -1))
    np.testing.assert_allclose(tracked, expected, rtol=1e-5, atol=1e-6)


def test_drift_propagates_in_straight_line():
    np.testing.assert_allclose(
        track_particles(create_drift(2), 0.001, 0.002, 0.003, -0.004)[:4, 0], [5e-3, 2e-3, -5e-3, -4e-3], 1e-6
    )


@pytest.mark.parametrize("energy", [0.97, 1.03])
def test_quadrupole_focusing_decreases_with_energy(energy):
    lens = create_quadrupole(8, 0.175)
    tracked = track_particles(lens, *1e-5 * np.eye(2), energy=energy)[:2] / 1e-5
    np.testing.assert_allclose(tracked, compute_lattice_matrix(lens, 1, energy), rtol=3e-4)


@pytest.mark.parametrize("seed", range(5))
def test_twiss_parameters_propagate_through_lattice(seed):
    rng = np.random.default_rng(seed)
    voltages = rng.uniform(0, 8, 6) * ([1, -1] * 3)
    (alpha, beta) = rng.uniform(0.5, 2, (2, 2))
    row = {f"q{number}": voltage for number, voltage in enumerate(voltages, 1)} | {"buncher": 0}
    for index, plane in enumerate("xy"):
        row |= {f"alpha_{plane}": alpha[index], f"beta_{plane}": beta[index], f"emit_{plane}": 1e-6}
    result = track(TRACKER, {name: np.array([value]) for name, value in row.items()}, seed)
    assert result["transmission"] == 100
    for index, plane in enumerate("xy"):
        (m11, m12), _ = compute_lattice_matrix(build_lattice(voltages, 0), 1 - 2 * index)
        a = alpha[index]
        b = beta[index]
        final_beta = m11**2 * b - 2 * m11 * m12 * a + m12**2 * (1 + a**2) / b
        assert result[f"size_{plane}"] == pytest.approx(1e3 * np.sqrt(final_beta * 1e-12 / BETA), rel=3e-3)


def integrate_quadrupole(start, k, length, dodecapole, fringe=2e-3, margin=0.03):
    """Return the exit coordinates from `start`, integrated through a Laplace potential with narrow tanh fringes."""

    def compute_potential(x, y, z):  # in units of the kinetic energy
        edges = np.tanh((z - np.array([0, length])) / fringe)
        profile = (edges[0] - edges[1]) / 2
        curvature = np.diff(edges * (1 - edges**2))[0] / fringe**2
        sixth = x**6 - 15 * x**4 * y**2 + 15 * x**2 * y**4 - y**6
        return k * (profile * (x**2 - y**2 + dodecapole * sixth / (3 * 0.03**4)) - curvature * (x**4 - y**4) / 12)

    def compute_derivatives(z, state):
        (x, vx, y, vy) = state
        complex_step = 1e-30
        vz = np.sqrt(1 - compute_potential(x, y, z) - vx**2 - vy**2)
        fx = compute_potential(x + 1j * complex_step, y, z).imag
        fy = compute_potential(x, y + 1j * complex_step, z).imag
        return np.array([vx, -fx / (2 * complex_step), vy, -fy / (2 * complex_step)]) / vz

    state = np.array(start) - margin * np.array([start[1], 0, start[3], 0])
    state[1::2] /= np.sqrt(1 + start[1] ** 2 + start[3] ** 2)
    end = solve_ivp(
        compute_derivatives, (-margin, length + margin), state, rtol=1e-8, atol=1e-14, max_step=2 * fringe
    ).y[:, -1]
    end[1::2] /= np.sqrt(1 - end[1] ** 2 - end[3] ** 2)
    return end - margin * np.array([end[1], 0, end[3], 0])


@pytest.mark.parametrize(
    ("start", "voltage", "dodecapole"),
    [
        ((0.005, 0.0, 0.0, 0.0), 8, 0),
        ((0.003, 0.008, -0.003, 0.004), -8, 0),
        ((0.02, 0.0, 0.012, 0.0), 0.2, 0.1),
    ],
)
def test_aberrations_match_direct_integration(start, voltage, dodecapole):
    lens = create_quadrupole(voltage, 0.175, IDEAL_FIT._replace(dodecapole=dodecapole))
    linear = np.concatenate([compute_lattice_matrix(lens, 1) @ start[:2], compute_lattice_matrix(lens, -1) @ start[2:]])
    field = K_PER_KV * voltage, 0.175, dodecapole
    expected = integrate_quadrupole(start, *field) - 100 * integrate_quadrupole(np.divide(start, 100), *field)
    aberration = track_particles(lens, *start)[:4, 0] - linear
    for components in slice(0, 4, 2), slice(1, 4, 2):  # positions, slopes
        np.testing.assert_allclose(
            aberration[components], expected[components], atol=0.05 * abs(expected[components]).max()
        )


def test_misaligned_quadrupole_steers_beam():
    lens = create_quadrupole(5, 0.175)
    lens["offset"] = 2e-4, -1e-4
    expected = [
        (np.eye(2) - compute_lattice_matrix(lens, sign))[:, 0] * offset for sign, offset in [(1, 2e-4), (-1, -1e-4)]
    ]
    np.testing.assert_allclose(track_particles(lens)[:4, 0], np.concatenate(expected), rtol=1e-4)


def test_apertures_are_square():
    beam = track_particles(create_drift(0.1), x=[0.029, 0.031, 0, 0.031], xp=[0, 0, 0, -0.1], y=[0.029, 0, -0.031, 0])
    assert list(beam[FOCUS] > 0) == [True, False, False, False]


def test_particle_is_lost_inside_quadrupole():
    lens = create_quadrupole(8, 0.175, IDEAL_FIT)
    grazing = {"x": 0.029, "xp": 0.054}  # 31 mm in the middle, and 29 mm again at the exit
    assert abs(compute_lattice_matrix(lens, 1) @ list(grazing.values()))[0] < 0.0295
    assert track_particles(lens, **grazing)[FOCUS] == 0
    assert track_particles(lens, x=0.027, xp=0.054)[FOCUS] == 1


@pytest.mark.parametrize("cut", [0.2, 0.5, 0.8])
def test_slit_transmission_matches_waterbag_profile(cut):
    beam = sample_entrance_beam(0)
    slit = create_drift(0)
    beam[Y] = 0
    slit["aperture"] = cut * np.sqrt(6 * 0.2e-6 / BETA)
    # The integral of the profile (1 - u²)^(3/2).
    expected_fraction = 2 / np.pi * (np.arcsin(cut) + cut * (5 - 2 * cut**2) * np.sqrt(1 - cut**2) / 3)
    assert track_lattice(beam, slit)[0] / beam.shape[1] == pytest.approx(expected_fraction, abs=0.003)


@pytest.mark.parametrize("voltage", [5.27467, -2.0])
def test_buncher_energy_gain_and_defocusing_match_waveform(voltage):
    phase = np.linspace(-7, 7, 201)
    scale = 0.016 / np.sqrt((AMPLITUDES**2).sum() / 2) * voltage / 5.27467
    gain = scale * (AMPLITUDES * np.sin(HARMONICS * phase)).sum(axis=0)
    slope = scale * (HARMONICS * AMPLITUDES * np.cos(HARMONICS * phase)).sum(axis=0)
    wavelength = 299_792_458 / 12.125e6
    beam = track_particles(create_buncher(voltage, 0), x=0.005, yp=0.01, phase=phase)
    np.testing.assert_allclose(1 / beam[FOCUS] - 1, gain, atol=2e-6)
    # The thin-gap kick, with adiabatic damping of the slope.
    kick = np.pi * slope * 0.005 / (2 * BETA * wavelength)
    np.testing.assert_allclose(beam[XP], kick / np.sqrt(1 + gain), atol=2e-7)
    np.testing.assert_allclose(beam[YP], 0.01 / np.sqrt(1 + gain), rtol=1e-5)


@pytest.mark.parametrize("count", [1, 31, 1088, 1089, 5000])
def test_elementwise_tracking_equals_whole_lattice_tracking(count):
    lattice = build_lattice([4, -4, 3, -3, 3, -3], 5, DEFAULT_FIT)
    full_beam = sample_entrance_beam(1)
    single_pass = full_beam[:, -count:].copy()
    stepwise = full_beam[:, -count:].copy()
    survivors = track_lattice(single_pass, lattice)
    assert [track_lattice(stepwise, lattice[i : i + 1])[0] for i in range(len(lattice))] == list(survivors)
    assert survivors[-1] == (single_pass[FOCUS] > 0).sum()
    np.testing.assert_array_equal(stepwise, single_pass)
    track_lattice(full_beam, lattice)
    is_alive = single_pass[FOCUS] > 0  # Rounding may depend on the index in a block, and grows once a particle is lost.
    np.testing.assert_allclose(full_beam[:, -count:][:, is_alive], single_pass[:, is_alive], atol=1e-6)


def test_entrance_beam_is_unbunched_waterbag():
    beam = sample_entrance_beam(3).astype(float)
    plane = 0.2e-6 / BETA * np.array([[1, -1], [-1, 2]])
    np.testing.assert_allclose(np.cov(beam[:4]), np.kron(np.eye(2), plane), atol=2e-3 * plane.max())
    radius_squared = sum(beam[u] ** 2 + (beam[u] + beam[v]) ** 2 for u, v in [(X, XP), (Y, YP)]) / plane[0, 0]
    assert radius_squared.max() == pytest.approx(6, rel=1e-3)
    assert abs(np.exp(1j * HARMONICS * beam[PHASE]).mean(axis=1)).max() < 2e-3


def test_transport_requires_six_coordinates():
    with pytest.raises(ValueError, match="six coordinates"):
        track_lattice(np.zeros((4, 10), np.float32), create_drift(1))
