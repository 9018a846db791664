"""Track particles through an RFQ, with branch-free loops that the compiler vectorises."""

import numpy as np
from numpy import float32 as f32

from beamtwin.physics.jit import jit_inline, jit_kernel
from beamtwin.physics.particles import Particles

from . import space_charge
from .beam import COORDINATE_COUNT, PX, PY, SLOWNESS, TURNS, X, Y, approximate_sine, compute_beam_statistics
from .cells import Cells, Ion
from .fields import ONE, OR, QR, R1, R2, R3, STEPS_PER_CELL, D, FieldStep, FieldSteps, O, Q, compute_field_steps

EMITTANCE_NAMES = ("emit_long", "emit_x", "emit_y")
OUTPUT_NAMES = ("transmission", "energy", *EMITTANCE_NAMES)
_BLOCK_SIZE = 1024  # particles that are tracked through a cell together, and fit the L1 cache


@jit_inline
def _track_step(particles: Particles, first: int, end: int, field_step: FieldStep) -> None:
    """Drift to `field_step`, apply its kick, and mark particles that hit a vane or exceed the energy cut as lost."""
    drift = field_step["drift"]
    delay = field_step["delay"]
    u = field_step["potential"]
    e = field_step["field"]
    u1 = u[R1]
    u2 = u[R2]
    u3 = u[R3]
    uq = u[Q]
    uqr = u[QR]
    uo = u[O]
    uor = u[OR]
    ud = u[D]
    e0 = e[ONE]
    e1 = e[R1]
    e2 = e[R2]
    e3 = e[R3]
    eq = e[Q]
    eo = e[O]
    eor = e[OR]
    tip_x = field_step["tip_x"]
    tip_y = field_step["tip_y"]
    tip_curvature = f32(0.5) / field_step["radius"]
    min_slowness = field_step["min_slowness"]
    max_slowness = field_step["max_slowness"]
    max_radius_squared = f32(3) * tip_x * tip_y
    for i in range(np.uint32(first), np.uint32(end)):
        slowness = particles[SLOWNESS, i]
        px = particles[PX, i]
        py = particles[PY, i]
        x = particles[X, i] + drift * slowness * px
        y = particles[Y, i] + drift * slowness * py
        turns = particles[TURNS, i] + delay * slowness
        drive = approximate_sine(turns)
        r = x * x + y * y
        q = x * x - y * y
        o = f32(2) * q * q - r * r
        octupole = uo + uor * r
        # The potential's derivatives with respect to R and Q.
        du_dr = u1 + uqr * q + uor * o + r * (f32(2) * (u2 - octupole) + f32(3) * u3 * r - f32(6) * ud * q)
        du_dq = uq + uqr * r + f32(4) * octupole * q + ud * (f32(12) * q * q - f32(3) * r * r)
        field = e0 + r * (e1 + r * (e2 + r * e3)) + eq * q + (eo + eor * r) * o
        new_slowness = slowness / np.sqrt(f32(1) + drive * field * slowness * slowness)
        is_inside = (
            (abs(x) < tip_x + tip_curvature * y * y)
            & (abs(y) < tip_y + tip_curvature * x * x)
            & (r < max_radius_squared)
        )
        is_alive = is_inside & (new_slowness > min_slowness) & (new_slowness < max_slowness)
        impulse = (slowness + new_slowness) * drive
        particles[X, i], particles[Y, i] = (x, y) if is_alive else (f32(0), f32(0))
        particles[PX, i] = px - impulse * x * (du_dr + du_dq) if is_alive else f32(0)
        particles[PY, i] = py - impulse * y * (du_dr - du_dq) if is_alive else f32(0)
        particles[TURNS, i] = turns
        particles[SLOWNESS, i] = new_slowness if is_alive else f32(0)


@jit_inline
def _compact_survivors(particles: Particles, count: int, max_lost_count: int) -> int:
    """Move the survivors to the front if more than `max_lost_count` particles are lost. Return the new count."""
    lost_count = 0
    for i in range(count):
        lost_count += particles[SLOWNESS, i] == 0
    if lost_count <= max_lost_count:
        return count
    i = 0
    while i < count:
        if particles[SLOWNESS, i] == 0:
            count -= 1
            for row in range(COORDINATE_COUNT):
                particles[row, i] = particles[row, count]
        else:
            i += 1
    return count


@jit_kernel
def track_particles(particles: Particles, steps: FieldSteps, charge: float) -> int:
    """Track `particles` in place, with a space-charge kick at each cell's centre.

    Return the number of survivors, which are moved to the front of the array.
    """
    count: int = particles.shape[1]
    nodes, scratch = space_charge.allocate_workspace(count)
    start = 0
    for stop in range(STEPS_PER_CELL // 2, len(steps) + STEPS_PER_CELL, STEPS_PER_CELL):
        for first in range(0, count, _BLOCK_SIZE):
            for index in range(start, min(stop, len(steps))):
                _track_step(particles, first, min(first + _BLOCK_SIZE, count), steps[index])
        start = stop
        count = _compact_survivors(particles, count, count // 32 if stop < len(steps) else 0)
        if charge and stop < len(steps):
            space_charge.apply_kick(particles, count, steps[stop - 1], charge, nodes, scratch)
    return count


def simulate_rfq(
    particles: Particles, cells: Cells, ion: Ion, current: float, amplitude: float, energy_cut: float
) -> tuple[float, ...]:
    """Return the values of `OUTPUT_NAMES`. `current` (mA) is divided among all `particles`, including lost ones."""
    particle_count = particles.shape[1]
    charge = space_charge.compute_macroparticle_charge(ion, current, particle_count)
    survivor_count = track_particles(particles, compute_field_steps(cells, ion, amplitude, energy_cut), charge)
    return 100 * survivor_count / particle_count, *compute_beam_statistics(particles[:, :survivor_count].copy(), ion)
