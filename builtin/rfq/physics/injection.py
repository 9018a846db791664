"""The injection line from the source to the RFQ: two solenoids, with two steerers per plane between them.

The dimensions are specific to beamtwin. Momenta are canonical, so a solenoid is a rotation and a round lens.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_inline, jit_kernel
from beamtwin.physics.particles import Particles

from . import space_charge
from .beam import PX, PY, SLOWNESS, X, Y
from .fields import STEP_DTYPE

# Lengths are in cm, and positions are measured from the source.
LINE_LENGTH = 124.0
SOLENOID_POSITIONS = (36.0, 96.0)
STEERER_POSITIONS = (56.0, 76.0)
SOLENOID_LENGTH = 18.0
SOLENOID_EDGE = 4.0  # the field falls as tanh(z / edge) at each end
PIPE_RADIUS = 5.0
RFQ_APERTURE_RADIUS = 1.2

_STEP_LENGTH = 2.0
_STEPS_PER_KICK = 4  # steps between space-charge kicks


class MagnetSettings(NamedTuple):
    """Magnet strengths, normalised by the beam's rigidity. Each array has a row for each of the two positions."""

    solenoids: FloatArray  # B / 2Bρ at the centre, 1/cm
    offsets: FloatArray  # misalignment of the solenoids in x and y, cm
    steerers: FloatArray  # rad, in x and y


@jit_inline
def _evaluate_solenoid_profile(z: float) -> tuple[float, float]:
    """Return the relative on-axis field at `z` from the solenoid's centre, and its second derivative."""
    field = curvature = 0.0
    for side in (1.0, -1.0):
        edge = math.tanh((SOLENOID_LENGTH / 2 + side * z) / SOLENOID_EDGE)
        field = field + edge / 2
        curvature = curvature - edge * (1 - edge * edge) / SOLENOID_EDGE**2
    return field, curvature


@jit_inline
def _track_step(particles: Particles, z: float, magnets: MagnetSettings, momentum: float) -> None:
    """Track `particles` over one step centred at `z`. `momentum` is γβ."""
    solenoid = int(2 * z > SOLENOID_POSITIONS[0] + SOLENOID_POSITIONS[1])
    profile, curvature = _evaluate_solenoid_profile(z - SOLENOID_POSITIONS[solenoid])
    strength = magnets.solenoids[solenoid]
    cos = f32(math.cos(strength * profile * _STEP_LENGTH))
    sin = f32(math.sin(strength * profile * _STEP_LENGTH))
    lens = f32(momentum * _STEP_LENGTH * (strength * profile) ** 2)
    aberration = f32(-momentum * _STEP_LENGTH * strength**2 * profile * curvature / 2)  # spherical
    offset_x = f32(magnets.offsets[solenoid, 0])
    offset_y = f32(magnets.offsets[solenoid, 1])
    kick_x = f32(0)
    kick_y = f32(0)
    for index in range(len(STEERER_POSITIONS)):
        if z - _STEP_LENGTH / 2 < STEERER_POSITIONS[index] <= z + _STEP_LENGTH / 2:
            kick_x = f32(momentum * magnets.steerers[index, 0])
            kick_y = f32(momentum * magnets.steerers[index, 1])
    half_drift = f32(_STEP_LENGTH / 2 / momentum)
    max_radius_squared = f32((RFQ_APERTURE_RADIUS if z > LINE_LENGTH - _STEP_LENGTH else PIPE_RADIUS) ** 2)
    for i in range(particles.shape[1]):
        px = particles[PX, i]
        py = particles[PY, i]
        x = particles[X, i] + half_drift * px - offset_x
        y = particles[Y, i] + half_drift * py - offset_y
        focusing = lens + aberration * (x * x + y * y)
        px = px - focusing * x
        py = py - focusing * y
        px, py = cos * px + sin * py, cos * py - sin * px
        x, y = cos * x + sin * y + half_drift * px + offset_x, cos * y - sin * x + half_drift * py + offset_y
        is_alive = (x * x + y * y < max_radius_squared) & (particles[SLOWNESS, i] > 0)
        particles[X, i], particles[Y, i] = (x, y) if is_alive else (f32(0), f32(0))
        particles[PX, i], particles[PY, i] = (px + kick_x, py + kick_y) if is_alive else (f32(0), f32(0))
        particles[SLOWNESS, i] = particles[SLOWNESS, i] if is_alive else f32(0)


@jit_kernel
def track_injection_line(
    particles: Particles, magnets: MagnetSettings, momentum: float, period: float, charge: float
) -> None:
    """Track `particles` in place from the source to the RFQ. `momentum` is γβ, and `period` is βλ.

    `charge` is as in `space_charge.apply_kick`, reduced by the neutralisation in the residual gas.
    """
    count = particles.shape[1]
    nodes, scratch = space_charge.allocate_workspace(count)
    pipe = np.zeros(1, STEP_DTYPE)[0]
    pipe["mesh_radius"] = PIPE_RADIUS / space_charge.WALL_RADIUS_RATIO
    pipe["period"] = period
    pipe["gamma"] = 1.0
    # The pipe has no vanes, and so no image charges.
    pipe["radius"] = math.inf
    pipe["tip_x"] = 1.0
    pipe["tip_y"] = 1.0
    pipe["cell_length"] = _STEPS_PER_KICK * _STEP_LENGTH
    for index in range(round(LINE_LENGTH / _STEP_LENGTH)):
        _track_step(particles, (index + 0.5) * _STEP_LENGTH, magnets, momentum)
        if charge and index % _STEPS_PER_KICK == 1:
            space_charge.apply_kick(particles, count, pipe, charge, nodes, scratch)
