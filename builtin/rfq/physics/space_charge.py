"""A particle-in-cell solver for space charge and the image charges in the vanes, on an r-z mesh periodic in βλ.

One solver serves both the unbunched and the bunched beam. The beam's ellipse alternates twice per RF period, and ions
pass a given z at all phases. The mesh therefore uses x and y with that flutter removed, in which the beam is round.
"""

import math

import numpy as np
from numpy import float32 as f32
from numpy import uint32 as u32
from numpy.typing import NDArray

from beamtwin.physics.jit import jit_inline
from beamtwin.physics.particles import Particles

from .beam import PX, PY, SLOWNESS, TURNS, X, Y, approximate_sine
from .cells import SPEED_OF_LIGHT, Ion
from .fields import FieldStep

VACUUM_PERMITTIVITY = 8.8541878e-14  # F/cm
RING_COUNT = 16
SLICE_COUNT = 32
WALL_RADIUS_RATIO = math.sqrt(
    4 / math.pi
)  # over r0: the pipe that is equivalent to four hyperbolic vanes for a line charge
_STRIDE = SLICE_COUNT + 1  # the last slice duplicates the first
_NODE_COUNT = (RING_COUNT + 3) * _STRIDE  # includes two spare rings for lost ions
_LOST_NODE = (RING_COUNT + 1) * _STRIDE

# The Hartley transform is its own inverse, and diagonalises the second derivative along z.
_ANGLES = 2 * np.pi * np.outer(np.arange(SLICE_COUNT), np.arange(SLICE_COUNT)) / SLICE_COUNT
_HARTLEY = ((np.cos(_ANGLES) + np.sin(_ANGLES)) / math.sqrt(SLICE_COUNT)).astype(f32)
_HARMONICS = np.minimum(np.arange(SLICE_COUNT), SLICE_COUNT - np.arange(SLICE_COUNT)).astype(f32)

# Row indices of the scratch array: the interpolation weights of the next ring and slice, the projections of a radial
# field onto x and y kicks, and the fields at the ion.
_R_WEIGHT, _Z_WEIGHT, _PROJECTION_X, _PROJECTION_Y, _RADIAL, _AXIAL, _IMAGE = range(7)
_SCRATCH_ROWS = 7

type Mesh = NDArray[np.float32]
type Nodes = NDArray[np.uint32]


def compute_macroparticle_charge(ion: Ion, current: float, particle_count: int) -> float:
    """Return one macroparticle's charge in an RF period of `current` (mA), times q / (2π ε0 mc²), in cm."""
    coulombs = 1e-3 * current * ion.wavelength / SPEED_OF_LIGHT / particle_count
    return coulombs * ion.charge / (2 * math.pi * VACUUM_PERMITTIVITY * 1e6 * ion.mass)


@jit_inline
def allocate_workspace(count: int) -> tuple[Nodes, Mesh]:
    """Return the `nodes` and `scratch` arrays that `apply_kick` needs for `count` particles."""
    return np.empty(count, u32), np.empty((_SCRATCH_ROWS, count), f32)


@jit_inline
def _compute_centroid(particles: Particles, count: int, flutter: np.float32) -> tuple[np.float32, np.float32]:
    sum_x = sum_y = alive_count = f32(0)
    for i in range(count):
        micromotion = flutter * approximate_sine(particles[TURNS, i])
        weight = f32(particles[SLOWNESS, i] > 0)
        scale = weight / (f32(1) - micromotion * micromotion)
        sum_x += scale * (f32(1) - micromotion) * particles[X, i]
        sum_y += scale * (f32(1) + micromotion) * particles[Y, i]
        alive_count += weight
    return sum_x / max(alive_count, f32(1)), sum_y / max(alive_count, f32(1))


@jit_inline
def _locate_particles(
    particles: Particles,
    count: int,
    flutter: np.float32,
    center: tuple[np.float32, np.float32],
    ring_width: np.float32,
    nodes: Nodes,
    scratch: Mesh,
) -> None:
    per_ring = f32(1) / ring_width
    for i in range(count):
        turns = particles[TURNS, i]
        micromotion = flutter * approximate_sine(turns)
        scale = f32(1) / (f32(1) - micromotion * micromotion)
        scale_x = scale * (f32(1) - micromotion)
        scale_y = scale * (f32(1) + micromotion)
        x = particles[X, i] * scale_x - center[0]
        y = particles[Y, i] * scale_y - center[1]
        r = np.sqrt(x * x + y * y) + f32(1e-6)
        mesh_r = min(r * per_ring, f32(RING_COUNT - 1e-3))
        mesh_z = (turns - np.floor(turns)) * f32(SLICE_COUNT - 1e-4)
        ring_index = np.floor(mesh_r)
        slice_index = np.floor(mesh_z)
        per_r = f32(1) / r
        is_inside = (particles[SLOWNESS, i] > 0) & (mesh_r >= 0) & (mesh_z >= 0)  # false for NaN
        nodes[i] = np.int32(ring_index * f32(_STRIDE) + slice_index if is_inside else f32(_LOST_NODE))
        scratch[_R_WEIGHT, i] = mesh_r - ring_index
        scratch[_Z_WEIGHT, i] = mesh_z - slice_index
        scratch[_PROJECTION_X, i] = x * scale_x * per_r
        scratch[_PROJECTION_Y, i] = y * scale_y * per_r


@jit_inline
def _deposit_charge(count: int, nodes: Nodes, scratch: Mesh) -> Mesh:
    """Return the number of ions at each node [ring, slice], by cloud-in-cell weighting."""
    flat = np.zeros(_NODE_COUNT, f32)
    for i in range(count):
        node = nodes[i]
        r_weight = scratch[_R_WEIGHT, i]
        z_weight = scratch[_Z_WEIGHT, i]
        corner_weight = r_weight * z_weight
        flat[node] += f32(1) - r_weight - z_weight + corner_weight
        flat[node + u32(1)] += z_weight - corner_weight
        flat[node + u32(_STRIDE)] += r_weight - corner_weight
        flat[node + u32(_STRIDE + 1)] += corner_weight
    charges = flat.reshape(-1, _STRIDE)
    for ring in range(RING_COUNT):
        charges[ring, 0] += charges[ring, SLICE_COUNT]
    return charges


@jit_inline
def _apply_hartley_transform(mesh: Mesh) -> Mesh:
    """Transform the rings of `mesh` inside the wall along z, and append a ring of zeros for the wall."""
    result = np.zeros((RING_COUNT + 1, SLICE_COUNT), f32)
    for ring in range(RING_COUNT):
        for source in range(SLICE_COUNT):
            value = mesh[ring, source]
            for target in range(SLICE_COUNT):
                result[ring, target] += value * _HARTLEY[source, target]
    return result


@jit_inline
def _solve_poisson(charges: Mesh, ring_over_period: float) -> Mesh:
    """Return the potential at each node, in units of one ion's charge / (2π ε0 slice length). It is 0 on the wall."""
    modes = _apply_hartley_transform(charges)
    upper = np.zeros((RING_COUNT, SLICE_COUNT), f32)
    wave_number = f32(2 * math.pi * ring_over_period)
    for ring in range(RING_COUNT):  # Gauss's law for each ring and mode, solved by the Thomas algorithm
        inner = f32(max(ring - 0.5, 0))
        outer = f32(ring + 0.5)
        area = f32(max(ring, 1 / 6))
        previous = max(ring - 1, 0)
        for mode in range(SLICE_COUNT):
            pivot = inner + outer + area * (wave_number * _HARMONICS[mode]) ** 2 - inner * upper[previous, mode]
            upper[ring, mode] = outer / pivot
            modes[ring, mode] = (modes[ring, mode] + inner * modes[previous, mode]) / pivot
    for ring in range(RING_COUNT - 2, -1, -1):
        for mode in range(SLICE_COUNT):
            modes[ring, mode] += upper[ring, mode] * modes[ring + 1, mode]
    return _apply_hartley_transform(modes)


@jit_inline
def _gather_fields(potential: Mesh, count: int, nodes: Nodes, scratch: Mesh) -> None:
    """Interpolate the radial and axial central differences of `potential`, and the wall charge, to each ion."""
    radial = np.zeros(_NODE_COUNT, f32)
    axial = np.zeros(_NODE_COUNT, f32)
    image = np.zeros(_NODE_COUNT, f32)
    for ring in range(RING_COUNT + 1):
        inner = abs(ring - 1)
        outer = min(ring + 1, RING_COUNT)
        edge_factor = f32(1 + (ring == RING_COUNT))
        for column in range(_STRIDE):
            slice_index = column % SLICE_COUNT
            node = ring * _STRIDE + column
            radial[node] = (potential[inner, slice_index] - potential[outer, slice_index]) * edge_factor
            axial[node] = potential[ring, (column + 1) % SLICE_COUNT] - potential[ring, (column - 1) % SLICE_COUNT]
            image[node] = potential[RING_COUNT - 1, slice_index] * f32(RING_COUNT - 0.5)
    for i in range(count):
        a = nodes[i]
        r_weight = scratch[_R_WEIGHT, i]
        z_weight = scratch[_Z_WEIGHT, i]
        b = a + u32(1)
        c = a + u32(_STRIDE)
        d = a + u32(_STRIDE + 1)
        wd = r_weight * z_weight
        wb = z_weight - wd
        wc = r_weight - wd
        wa = f32(1) - z_weight - wc
        scratch[_RADIAL, i] = wa * radial[a] + wb * radial[b] + wc * radial[c] + wd * radial[d]
        scratch[_AXIAL, i] = wa * axial[a] + wb * axial[b] + wc * axial[c] + wd * axial[d]
        scratch[_IMAGE, i] = image[a]


@jit_inline
def apply_kick(
    particles: Particles, count: int, field_step: FieldStep, charge: float, nodes: Nodes, scratch: Mesh
) -> None:
    """Apply one cell's space-charge kick to the first `count` particles.

    `charge` is from `compute_macroparticle_charge`, and `nodes` and `scratch` are from `allocate_workspace`.
    """
    wall_radius = WALL_RADIUS_RATIO * field_step["mesh_radius"]
    ring_width = wall_radius / RING_COUNT
    gamma = field_step["gamma"]
    center = _compute_centroid(particles, count, field_step["flutter"])
    _locate_particles(particles, count, field_step["flutter"], center, f32(ring_width), nodes, scratch)
    _gather_fields(
        _solve_poisson(_deposit_charge(count, nodes, scratch), ring_width / (gamma * field_step["period"])),
        count,
        nodes,
        scratch,
    )

    thickness = field_step["period"] / SLICE_COUNT
    strength = charge * field_step["cell_length"] / thickness / gamma**2
    radial = f32(strength / (2 * ring_width))
    axial = f32(strength / thickness / gamma**3)
    # The image charges of a line charge between hyperbolic vanes, which w = (x + iy)² maps onto a strip.
    asymmetry = (field_step["tip_y"] ** 2 - field_step["tip_x"] ** 2) / (
        field_step["tip_y"] ** 2 + field_step["tip_x"] ** 2
    )
    quadrupole = f32(strength * math.pi / 4 * math.tan(math.pi / 2 * asymmetry) / field_step["radius"] ** 2)
    octupole = f32(strength * math.pi**2 / 24 / field_step["radius"] ** 4)
    dipole = (
        strength / (WALL_RADIUS_RATIO * field_step["radius"]) ** 2
    )  # the image of an off-axis beam attracts it outwards
    dipole_x = f32(dipole * center[0])
    dipole_y = f32(dipole * center[1])
    for i in range(count):
        x = particles[X, i]
        y = particles[Y, i]
        slowness = particles[SLOWNESS, i]
        self_field = radial * scratch[_RADIAL, i]
        image = scratch[_IMAGE, i]
        image_x = dipole_x + x * (quadrupole + octupole * (x * x - f32(3) * y * y))
        image_y = dipole_y - y * (quadrupole - octupole * (y * y - f32(3) * x * x))
        particles[PX, i] += slowness * (self_field * scratch[_PROJECTION_X, i] + image * image_x)
        particles[PY, i] += slowness * (self_field * scratch[_PROJECTION_Y, i] + image * image_y)
        beta_squared_ratio = max(f32(1) + axial * scratch[_AXIAL, i] * slowness * slowness, f32(0.01))
        particles[SLOWNESS, i] = slowness / np.sqrt(beta_squared_ratio)
