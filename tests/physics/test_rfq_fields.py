"""Tests of the RFQ fields and transport against closed forms and Laplace's equation."""

import math

import numpy as np
import pytest
import vane_field
from numba import njit
from scipy import constants
from scipy.integrate import solve_ivp
from scipy.special import i0, i1, k0, k1
from scipy.stats import qmc

from beamtwin.builtin.rfq.physics import injection, space_charge
from beamtwin.builtin.rfq.physics.beam import (
    PX,
    PY,
    SLOWNESS,
    TURNS,
    BeamParameters,
    X,
    Y,
    compute_beam_statistics,
    displace_beam,
    sample_waterbag,
)
from beamtwin.builtin.rfq.physics.cells import CELL_DTYPE, REGULAR, UNMODULATED, compute_gamma_beta
from beamtwin.builtin.rfq.physics.design import H2_PLUS, REFERENCE_DESIGN, build_design_cells
from beamtwin.builtin.rfq.physics.design_tracker import SimulationConditions
from beamtwin.builtin.rfq.physics.fields import STEP_DTYPE, compute_field_steps
from beamtwin.builtin.rfq.physics.transport import track_particles
from beamtwin.builtin.rfq.physics.vanes import MULTIPOLE_FITS

ENERGY = 0.015
BETA = compute_gamma_beta(H2_PLUS, ENERGY)
PERIOD = BETA * H2_PLUS.wavelength
BEAM = BeamParameters(ENERGY, current=5.0, emittance=0.02, alpha=2.1, beta=17.0)


def create_ions(count, **coordinates):
    """Return `count` ions [6, count] at the input energy, with the given `coordinates`."""
    particles = np.zeros((6, count), np.float32)
    particles[SLOWNESS] = 1 / BETA
    for name, values in coordinates.items():
        particles[{"x": X, "px": PX, "y": Y, "py": PY, "turns": TURNS}[name]] = values
    return particles


def create_uniform_cells(count, kind=UNMODULATED, **values):
    """Return `count` identical cells of `kind`, with the fields in `values` overridden."""
    cells = np.zeros(count, CELL_DTYPE)
    values = {"length": PERIOD / 2, "voltage": 0.022, "energy": ENERGY, "quadrupole": 1.0, **values}
    for name, value in {"kind": kind, "radius": 1, "aperture": 1, "modulation": 1, **values}.items():
        cells[name] = value
    return cells


@pytest.mark.parametrize("tip_radius", MULTIPOLE_FITS)
@pytest.mark.parametrize(("m", "k"), [(1.05, 1.7), (1.5, 1.5), (1.33, 1.0), (1.9, 0.8)])
def test_multipole_fit_matches_laplace_solution(tip_radius, m, k):
    terms = [1, k, k * k, (m - 1) ** 2, k * (m - 1) ** 2, (m - 1) ** 3]
    assert MULTIPOLE_FITS[tip_radius] @ terms == pytest.approx(vane_field.solve_multipoles(m, k, tip_radius), abs=0.005)


def test_waterbag_has_requested_emittance_and_twiss_parameters():
    particles = sample_waterbag(BEAM, H2_PLUS, 8192, 3, 5)
    assert compute_beam_statistics(particles, H2_PLUS) == pytest.approx((ENERGY, 0, 0.02, 0.02), rel=2e-3, abs=1e-6)
    for position, slope in (X, PX), (Y, PY):
        (xx, xp), _ = np.cov(particles[position], particles[slope] / BETA) / (0.02e-3 / BETA)
        assert (xx, -xp) == pytest.approx((17, 2.1), rel=5e-3)
    assert np.ptp(np.histogram(particles[TURNS] % 1, 64, (0, 1))[0]) <= 2  # About 50 for random phases.
    assert not np.array_equal(particles, sample_waterbag(BEAM, H2_PLUS, 8192, 3, 6))


POTENTIAL_TERMS = {"a10": 0.1, "quadrupole": 1.05, "octupole": 0.05, "dodecapole": 0.03}


def compute_potential(x, y, z):
    """Return the normalised potential of `POTENTIAL_TERMS` at (`x`, `y`, `z`)."""
    k = 2 * math.pi / PERIOD
    w = complex(x, y)
    r = math.hypot(x, y)
    modulated = 0.1 * i0(k * r) + 0.05 * (w**4).real * (1 + (k * r) ** 2 / 20)
    return 1.05 * (w**2).real + 0.03 * (w**6).real + modulated * math.cos(k * z)


def compute_derivatives(z, state):
    """Return the derivative of `state` (x, px, y, py, turns, beta) with respect to `z` in that potential."""
    x, px, y, py, turns, beta = state
    position = np.array([x, y, z])
    steps = 1e-5 * np.eye(3)
    gradient = (
        np.array([compute_potential(*position + step) - compute_potential(*position - step) for step in steps]) / 2e-5
    )
    fx, fy, fz = -0.011 / H2_PLUS.mass * math.sin(2 * math.pi * turns) * gradient
    return np.array([px, fx, py, fy, 1 / H2_PLUS.wavelength, fz]) / beta


@pytest.mark.parametrize("index", [1, 6, 10])
def test_kick_equals_potential_gradient(index):
    steps = compute_field_steps(create_uniform_cells(2, REGULAR, **POTENTIAL_TERMS), H2_PLUS, 1.0, math.inf)[
        index : index + 1
    ]
    particles = create_ions(3, x=[0.8, -0.3, 0.6], y=[0.1, 0.7, 0.6], turns=0.2)
    length = PERIOD / 16
    track_particles(particles, steps, 0.0)
    for x, px, y, py, turns, slowness in particles.T.astype(float):
        change = length * compute_derivatives((index + 0.5) * length, [x, 0, y, 0, turns, (BETA + 1 / slowness) / 2])
        assert [px, py, 1 / slowness - BETA] == pytest.approx(change[[1, 3, 5]], rel=2e-3)


def test_transport_matches_direct_integration_over_six_cells():
    starts = create_ions(3, x=[0.3, -0.1, 0.45], y=[0.1, 0.4, 0], px=[0, 1e-4, 0], turns=[-0.25, -0.1, -0.35])
    particles = starts.copy()
    last_kick = 3 * PERIOD - PERIOD / 32
    steps = compute_field_steps(create_uniform_cells(6, REGULAR, **POTENTIAL_TERMS), H2_PLUS, 1.0, math.inf)
    assert track_particles(particles, steps, 0.0) == 3
    for start, end in zip(starts.T, particles.T, strict=True):
        exact = solve_ivp(compute_derivatives, (0, last_kick), [*start[:5], BETA], rtol=1e-8, atol=1e-11).y[:, -1]
        assert end[[X, Y, TURNS]] == pytest.approx(exact[[X, Y, TURNS]], abs=0.03)
        assert 1 / end[SLOWNESS] == pytest.approx(exact[5], rel=5e-3)


def test_synchronous_particle_reaches_design_energy_with_ideal_vanes():
    ideal = MULTIPOLE_FITS[1.0].copy()
    ideal[0] = [1, 0, 0, 0, 0, 0]
    cells = build_design_cells(np.array([*REFERENCE_DESIGN.values()]), math.radians(86), ideal)
    particle = create_ions(50, turns=-0.25)
    assert track_particles(particle, compute_field_steps(cells, H2_PLUS, 1.0, 0.01), 0.0) == 50
    assert compute_beam_statistics(particle, H2_PLUS)[0] == pytest.approx(cells["energy"][-1], rel=2e-3)


def test_vanes_and_energy_limit_remove_ions():
    particles = create_ions(4, x=[0, 1.01, 0.8, 0], y=[0, 0, 0.8, 0])
    particles[SLOWNESS, 3] /= math.sqrt(1.2)  # 3 keV above the design energy.
    survivor_count = track_particles(
        particles, compute_field_steps(create_uniform_cells(1, quadrupole=0), H2_PLUS, 1.0, 0.002), 0.0
    )
    assert sorted(particles[X, :survivor_count]) == pytest.approx([0, 0.8])  # The ion between the vanes survives.


@njit
def kick_in_place(particles, step, charge):
    """Apply one space-charge kick at `step` to `particles`, each of `charge`."""
    nodes, scratch = space_charge.allocate_workspace(particles.shape[1])
    space_charge.apply_kick(particles, particles.shape[1], step, charge, nodes, scratch)


def apply_space_charge(particles, current, radius=1.0):
    """Return a copy of `particles` after one space-charge kick at `current` mA."""
    steps = np.zeros(1, STEP_DTYPE)
    for name, value in {"period": PERIOD, "radius": radius, "mesh_radius": 1.0}.items():
        steps[name] = value
    steps["gamma"] = steps["cell_length"] = steps["tip_x"] = steps["tip_y"] = 1
    count = particles.shape[1]
    after = particles.copy()
    charge = space_charge.compute_macroparticle_charge(H2_PLUS, current, count)
    kick_in_place(after, steps[0], charge)
    return after


def create_cylindrical_beam(radius, count=2**16):
    """Return `count` ions that uniformly fill an unbunched cylinder of `radius`."""
    area, angle, turns = qmc.Sobol(3, rng=1).random(count).T
    position = radius * np.sqrt(area) * np.exp(2j * np.pi * angle)
    return create_ions(count, x=position.real, y=position.imag, turns=turns)


LINE_FIELD = 5e-3 / (BETA * constants.c) / (2 * math.pi * constants.epsilon_0) / (1e6 * H2_PLUS.mass)
"""The field of a 5 mA line charge, times the distance, over mc²."""


def test_continuous_beam_field_follows_gauss_law():
    before = create_cylindrical_beam(0.6)
    after = apply_space_charge(before, 5.0, radius=math.inf)
    inside = np.hypot(before[X], before[Y]) < 0.45
    for position, slope in (X, PX), (Y, PY):
        gradient = np.polyfit(before[position, inside], after[slope, inside], 1)[0]
        assert gradient == pytest.approx(LINE_FIELD / 0.6**2 / BETA, rel=0.01)
    assert after[SLOWNESS] == pytest.approx(before[SLOWNESS], rel=1e-4)


def test_bunched_beam_field_accelerates_head_and_decelerates_tail():
    before = create_cylindrical_beam(0.5)
    depth = 0.1
    radius = 0.5
    before[TURNS] -= depth * np.sin(2 * np.pi * before[TURNS]) / (2 * np.pi)  # density 1 + depth cos
    after = apply_space_charge(before, 5.0)
    is_near_axis = np.hypot(before[X], before[Y]) < 0.15
    gain = (after[SLOWNESS].astype(float) ** -2 - before[SLOWNESS].astype(float) ** -2)[is_near_axis] / 2
    k = 2 * math.pi / PERIOD
    a = k * radius
    wall = k * space_charge.WALL_RADIUS_RATIO
    on_axis = 2 * LINE_FIELD * depth / a**2 * (1 - a * (k1(a) + i1(a) * k0(wall) / i0(wall)))
    assert -2 * np.mean(gain * np.sin(2 * np.pi * before[TURNS, is_near_axis])) == pytest.approx(k * on_axis, rel=0.05)


def test_off_axis_beam_keeps_self_field_and_feels_image_charge():
    centered = create_cylindrical_beam(0.1)
    shifted = centered.copy()
    shifted[X] += 0.1
    change = apply_space_charge(shifted, 5.0)[PX] - apply_space_charge(centered, 5.0)[PX]
    assert change.mean() == pytest.approx(LINE_FIELD * 0.1 / space_charge.WALL_RADIUS_RATIO**2 / BETA, rel=0.02)
    assert change.std() < 0.05 * change.mean()


def inject_particles(particles, solenoids=(0.0, 0.0), steerers=((0.0, 0.0), (0.0, 0.0))):
    """Track `particles` in place through the injection line with `solenoids` and `steerers`, and return them."""
    magnets = injection.MagnetSettings(np.array(solenoids), np.zeros((2, 2)), np.array(steerers))
    injection.track_injection_line(particles, magnets, BETA, PERIOD, 0.0)
    return particles


def test_solenoid_matches_lorentz_force_integration():
    strength = 0.04
    center = injection.SOLENOID_POSITIONS[1]

    def compute_field(z):
        edges = [
            np.tanh((injection.SOLENOID_LENGTH / 2 + side * (z - center)) / injection.SOLENOID_EDGE) for side in (1, -1)
        ]
        return strength * sum(edges)

    def compute_solenoid_derivatives(z, state):
        x, xp, y, yp = state
        slope = (compute_field(z + 1e-4) - compute_field(z - 1e-4)) / 2e-4
        return [xp, compute_field(z) * yp + slope * y / 2, yp, -compute_field(z) * xp - slope * x / 2]

    exact = solve_ivp(compute_solenoid_derivatives, (0, injection.LINE_LENGTH), [0.2, 0, 0, 1e-3], max_step=0.5).y[
        :, -1
    ]
    end = inject_particles(create_ions(1, x=0.2, py=1e-3 * BETA), (0.0, strength))[:, 0]
    assert end[[X, Y]] == pytest.approx(exact[[0, 2]], abs=1e-3)
    assert end[[PX, PY]] / BETA == pytest.approx(exact[[1, 3]], abs=3e-5)


def test_steerers_deflect_and_entrance_aperture_removes_ions():
    particles = create_ions(2, x=[0, 1.0])
    displace_beam(particles, BETA, 0, 1.0, 0, 0)
    end = inject_particles(particles, steerers=((5e-3, 0.0), (0.0, -2e-3)))
    assert end[[X, Y], 0] == pytest.approx([5e-3 * 68, 0.1 - 2e-3 * 48], abs=1e-5)
    assert list(end[SLOWNESS] > 0) == [True, False]


def test_modulation_extrapolates_linearly_past_180_cm_up_to_bound():
    design = REFERENCE_DESIGN | {"mX1": 140, "mX2": 160, "mY1": 1.005, "mY2": 1.06, "mY3ref": 1.3, "mtau2": 500}
    design |= {"PhiY1": -89.9, "PhiY2": -87, "PhiY3ref": -84, "Phitau2": 500}
    cells = SimulationConditions().build_cells(np.array([*design.values()], float))[4:-2]
    z = cells["length"].cumsum()
    is_rising = (z > 181) & (cells["modulation"] < 2)
    assert np.diff(cells["modulation"][is_rising]) / np.diff(z[is_rising]) == pytest.approx(0.24 / 20, rel=0.03)
    assert cells["modulation"][-1] == 2
