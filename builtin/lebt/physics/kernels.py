"""Track particles through drifts, a buncher and electrostatic quadrupoles (docs/explanations/lebt-physics.md).

Units are metres and radians. Particles are a float32 array [coordinates, particles], and are tracked one block at a
time by branch-free loops that the compiler vectorises.
"""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_inline, jit_kernel
from beamtwin.physics.particles import MIN_SURVIVORS, Particles, Real, evaluate_sine_series

# Row indices of a particle array. FOCUS is the design kinetic energy over the particle's, which scales every
# electrostatic force; it is 0 for a lost particle. PHASE is the RF phase on arrival at the buncher.
X, XP, Y, YP, FOCUS, PHASE = range(6)
COORDINATE_COUNT = 6

DRIFT, BUNCHER, QUADRUPOLE = range(3)
HARMONIC_COUNT = 4

ELEMENT_DTYPE = np.dtype(
    [
        ("kind", np.int64),
        ("length", np.float64),
        ("aperture", np.float64),  # half-width of a square aperture
        # Quadrupole: k in x'' = -k x, 1/m². Buncher: the first harmonic's energy gain over the design energy.
        ("strength", np.float64),
        ("field_start", np.float64),  # quadrupole: distance from the element's entrance to the field
        ("field_length", np.float64),
        ("dodecapole", np.float64),  # quadrupole: dodecapole field over quadrupole field at the aperture radius
        ("offset", np.float64, 2),  # quadrupole: misalignment in x and y
        ("wave_number", np.float64),  # buncher: 2π/βλ of the first harmonic, 1/m
        ("harmonics", np.float64, HARMONIC_COUNT),  # buncher: amplitudes relative to the first harmonic
    ]
)

# Column indices of the beam parameters, which have one row for x and one for y. The emittance is geometric rms.
ALPHA, BETA, EMITTANCE, CENTER, SLOPE = range(5)

BLOCK_SIZE = 1088  # particles; fits a 32 kB cache, and the row stride avoids 4 kB aliasing
# A block has two more rows, used inside a quadrupole: the maximum of |x| and |y| so far, and the design energy over the
# longitudinal kinetic energy.
_EXCURSION, _AXIAL_FOCUS, _BLOCK_ROWS = range(COORDINATE_COUNT, COORDINATE_COUNT + 3)
_SIMD_WIDTH = 32  # a block is padded to a multiple of this with lost particles, so no loop has a scalar remainder
_SLICE_COUNT = 4  # dodecapole kicks and aperture checks per quadrupole
_MAX_PHASE_ADVANCE = 10.0  # rad; this magnifies one plane 10,000 times, so a stronger field changes no result

type Lattice = NDArray[np.void]
type Element = Any  # one record of a lattice
type Pair = tuple[Real, Real]  # (x, y)

_ZERO = f32(0)
_HALF = f32(0.5)
_ONE = f32(1)


@jit_inline
def _update_excursion(previous: Real, x: Real, y: Real) -> Real:
    """Return max(`previous`, |x|, |y|): the half-width of the smallest square that contains the path."""
    largest = abs(x) if abs(x) > previous else previous
    return abs(y) if abs(y) > largest else largest


@jit_inline
def _set_coordinates(block: Particles, i: int, x: Real, xp: Real, y: Real, yp: Real) -> None:
    block[BLOCK_SIZE * X + i] = x
    block[BLOCK_SIZE * XP + i] = xp
    block[BLOCK_SIZE * Y + i] = y
    block[BLOCK_SIZE * YP + i] = yp


@jit_inline
def _store_particle(block: Particles, i: int, x: Real, xp: Real, y: Real, yp: Real, focus: Real, is_inside: Any) -> Any:
    """Store particle `i` at an element's exit. Return 1 if it survives, else 0."""
    is_alive = is_inside & (focus > _ZERO) & (abs(xp) + abs(yp) < _ONE)  # steeper or NaN slopes are outside the model
    _set_coordinates(block, i, x, xp, y, yp)
    block[BLOCK_SIZE * FOCUS + i] = focus if is_alive else _ZERO
    return np.int32(is_alive)


@jit_inline
def _load_particle(block: Particles, i: int) -> tuple[Real, Real, Real, Real, Real]:
    """Return x, x', y, y' and focus of particle `i`. The block is flat so that the compiler can rule out aliasing."""
    return (
        block[BLOCK_SIZE * X + i],
        block[BLOCK_SIZE * XP + i],
        block[BLOCK_SIZE * Y + i],
        block[BLOCK_SIZE * YP + i],
        block[BLOCK_SIZE * FOCUS + i],
    )


@jit_inline
def _pad_count(count: int) -> int:
    return min(BLOCK_SIZE, (count + _SIMD_WIDTH - 1) // _SIMD_WIDTH * _SIMD_WIDTH)


@jit_inline
def _track_drift(block: Particles, count: int, element: Element) -> int:
    length = f32(element.length)
    aperture = f32(element.aperture)
    survivors = np.int32(0)
    for i in range(_pad_count(count)):
        x, xp, y, yp, focus = _load_particle(block, i)
        excursion = _update_excursion(_ZERO, x, y)  # a straight path has its maximum excursion at an end
        x = x + length * xp
        y = y + length * yp
        survivors = np.int32(
            survivors + _store_particle(block, i, x, xp, y, yp, focus, _update_excursion(excursion, x, y) <= aperture)
        )
    return int(survivors)


@jit_inline
def _approximate_sin_cos(angle: Real) -> tuple[Real, Real]:
    """Return (sin, cos) to 1e-5, from the Taylor series of half the `angle`."""
    h = _HALF * angle - f32(math.pi) * np.floor(angle * f32(0.5 / math.pi) + _HALF)
    s = h * h
    sin = evaluate_sine_series(h)
    cos = f32(1 / 24) + s * (f32(-1 / 720) + s * (f32(1 / 40320) + s * f32(-1 / 3628800)))
    cos = _ONE + s * (s * cos - _HALF)
    return f32(2) * sin * cos, cos * cos - sin * sin


@jit_inline
def _evaluate_waveform(phase: Real, amplitudes: tuple[Real, Real, Real, Real]) -> tuple[Real, Real]:
    """Return the sum of a_h sin(h phase) over the harmonics h, and its derivative with respect to `phase`."""
    a1, a2, a3, a4 = amplitudes
    s1, c1 = _approximate_sin_cos(phase)
    s2 = f32(2) * s1 * c1
    c2 = c1 * c1 - s1 * s1
    s3 = s2 * c1 + c2 * s1
    c3 = c2 * c1 - s2 * s1
    s4 = f32(2) * s2 * c2
    c4 = c2 * c2 - s2 * s2
    return (
        a1 * s1 + a2 * s2 + a3 * s3 + a4 * s4,
        a1 * c1 + f32(2) * a2 * c2 + f32(3) * a3 * c3 + f32(4) * a4 * c4,
    )


@jit_inline
def _track_buncher(block: Particles, count: int, element: Element) -> int:
    """Track through a thin gap at the centre of a drift. A late particle (positive phase) gains energy."""
    half_length = f32(element.length / 2)
    aperture = f32(element.aperture)
    gain = element.strength
    ratio = element.harmonics
    amplitudes = f32(gain * ratio[0]), f32(gain * ratio[1]), f32(gain * ratio[2]), f32(gain * ratio[3])
    quarter_wave_number = f32(element.wave_number / 4)
    survivors = np.int32(0)
    for i in range(_pad_count(count)):
        x, xp, y, yp, focus = _load_particle(block, i)
        excursion = _update_excursion(_ZERO, x, y)
        x = x + half_length * xp
        y = y + half_length * yp
        excursion = _update_excursion(excursion, x, y)

        energy_gain, gain_slope = _evaluate_waveform(block[BLOCK_SIZE * PHASE + i], amplitudes)
        energy_ratio = _ONE / (_ONE + focus * energy_gain)  # before over after; negative if reflected
        defocusing = focus * quarter_wave_number * gain_slope  # Panofsky-Wenzel theorem, 1/m
        damping = np.sqrt(abs(energy_ratio))
        xp = (xp + defocusing * x) * damping
        yp = (yp + defocusing * y) * damping

        x = x + half_length * xp
        y = y + half_length * yp
        is_inside = _update_excursion(excursion, x, y) <= aperture
        survivors = np.int32(survivors + _store_particle(block, i, x, xp, y, yp, focus * energy_ratio, is_inside))
    return int(survivors)


@jit_inline
def _compute_drift_kick(k: float, length: float) -> tuple[Real, Real]:
    """Return the drift (m) and kick (1/m) for which drift-kick-drift equals the transfer matrix of x'' = -k x."""
    phase_advance = math.sqrt(abs(k)) * length
    if phase_advance < 1e-6:
        return f32(length / 2), f32(k * length)
    if k > 0:
        tan = math.tan(phase_advance / 2)
        sin = math.sin(phase_advance)
    else:
        tan = math.tanh(phase_advance / 2)
        sin = math.sinh(phase_advance)
    return f32(length * tan / phase_advance), f32(k * length * sin / phase_advance)


@jit_inline
def _apply_fringe(x: Real, xp: Real, y: Real, yp: Real, delta_k: Real) -> tuple[Real, Real, Real, Real]:
    """Apply the third-order map of a hard edge at which k increases by `delta_k` (1/m²).

    Laplace's equation adds -k''(x⁴ - y⁴)/12 to the potential energy k(x² - y²), in units of the kinetic energy. That
    shifts x by k x³/6 and scales p_x by 1 - k x²/2. The change of longitudinal velocity scales both slopes by 1 + k(x²
    - y²)/2.
    """
    term_x = _HALF * delta_k * x * x
    term_y = _HALF * delta_k * y * y
    third = f32(1 / 3)
    return x + third * term_x * x, xp - term_y * xp, y - third * term_y * y, yp + term_x * yp


@jit_inline
def _evaluate_dodecapole(x: Real, y: Real) -> tuple[Real, Real]:
    """Return Re((x + iy)⁵) / x and Im((x + iy)⁵) / y."""
    x2 = x * x
    y2 = y * y
    x4 = x2 * x2
    y4 = y2 * y2
    mixed = f32(10) * x2 * y2
    return x4 - mixed + f32(5) * y4, y4 - mixed + f32(5) * x4


@jit_inline
def _enter_field(block: Particles, count: int, element: Element, k: Real) -> None:
    """Transform to the quadrupole's frame, drift through its field-free end and apply the entrance fringe."""
    drift_length = f32(element.field_start)
    offset_x = f32(element.offset[0])
    offset_y = f32(element.offset[1])
    for i in range(_pad_count(count)):
        x, xp, y, yp, focus = _load_particle(block, i)
        x = x - offset_x
        y = y - offset_y
        block[BLOCK_SIZE * _EXCURSION + i] = _update_excursion(_ZERO, x, y)
        x = x + drift_length * xp
        y = y + drift_length * yp
        # The body has no longitudinal field, so the longitudinal velocity keeps its value at the edge.
        block[BLOCK_SIZE * _AXIAL_FOCUS + i] = focus * (_ONE + focus * k * (x * x - y * y) + xp * xp + yp * yp)
        x, xp, y, yp = _apply_fringe(x, xp, y, yp, focus * k)
        _set_coordinates(block, i, x, xp, y, yp)


@jit_inline
def _drift_and_kick(block: Particles, count: int, drifts: Pair, kicks: Pair, dodecapole: Real) -> None:
    """Drift to the centre of the next slice and apply its kick. `dodecapole` is relative to the kick, in 1/m⁴."""
    for i in range(_pad_count(count)):
        x, xp, y, yp, _ = _load_particle(block, i)
        x = x + drifts[0] * xp
        y = y + drifts[1] * yp
        block[BLOCK_SIZE * _EXCURSION + i] = _update_excursion(block[BLOCK_SIZE * _EXCURSION + i], x, y)
        real, imaginary = _evaluate_dodecapole(x, y)
        axial_focus = block[BLOCK_SIZE * _AXIAL_FOCUS + i]
        xp -= axial_focus * x * (kicks[0] + kicks[0] * dodecapole * real)
        yp -= axial_focus * y * (kicks[1] + kicks[1] * dodecapole * imaginary)
        _set_coordinates(block, i, x, xp, y, yp)


@jit_inline
def _leave_field(block: Particles, count: int, element: Element, k: Real, drifts: Pair) -> int:
    """Drift out of the last slice, apply the exit fringe and the field-free end, and return to the line's frame."""
    drift_length = f32(element.length - element.field_start - element.field_length)
    aperture = f32(element.aperture)
    offset_x = f32(element.offset[0])
    offset_y = f32(element.offset[1])
    survivors = np.int32(0)
    for i in range(_pad_count(count)):
        x, xp, y, yp, focus = _load_particle(block, i)
        x = x + drifts[0] * xp
        y = y + drifts[1] * yp
        x, xp, y, yp = _apply_fringe(x, xp, y, yp, -focus * k)
        x = x + drift_length * xp
        y = y + drift_length * yp
        is_inside = _update_excursion(block[BLOCK_SIZE * _EXCURSION + i], x, y) <= aperture
        survivors = np.int32(
            survivors + _store_particle(block, i, x + offset_x, xp, y + offset_y, yp, focus, is_inside)
        )
    return int(survivors)


@jit_inline
def _track_quadrupole(block: Particles, count: int, element: Element) -> int:
    """Track through a quadrupole, where positive k focuses x.

    Several short loops let the processor pipeline successive particles, which one long loop does not.
    """
    max_strength = (_MAX_PHASE_ADVANCE / element.field_length) ** 2
    k = min(max(element.strength, -max_strength), max_strength)
    drift_x, kick_x = _compute_drift_kick(k, element.field_length / _SLICE_COUNT)
    drift_y, kick_y = _compute_drift_kick(-k, element.field_length / _SLICE_COUNT)
    dodecapole = f32(element.dodecapole / element.aperture**4)
    _enter_field(block, count, element, f32(k))
    for index in range(_SLICE_COUNT):
        drift_count = f32(2) if index else _ONE  # the second drift of one slice merges with the first of the next
        _drift_and_kick(block, count, (drift_count * drift_x, drift_count * drift_y), (kick_x, kick_y), dodecapole)
    return _leave_field(block, count, element, f32(k), (drift_x, drift_y))


@jit_inline
def track_block(block: Particles, count: int, lattice: Lattice, survivors: NDArray[np.int64]) -> None:
    """Track the first `count` particles of `block`, and add the number alive after each element to `survivors`."""
    for i in range(count, _pad_count(count)):
        _store_particle(block, i, _ZERO, _ZERO, _ZERO, _ZERO, _ZERO, False)
    for index in range(len(lattice)):
        element = lattice[index]
        if element.kind == QUADRUPOLE:
            survivors[index] += _track_quadrupole(block, count, element)
        elif element.kind == BUNCHER:
            survivors[index] += _track_buncher(block, count, element)
        else:
            survivors[index] += _track_drift(block, count, element)


@jit_inline
def allocate_block() -> Particles:
    """Return a zeroed block that is aligned to 64 bytes, so that no vector spans two cache lines."""
    memory = np.zeros(_BLOCK_ROWS * BLOCK_SIZE + 16, np.float32)
    return memory[(64 - np.int64(memory.ctypes.data) % 64) // 4 :]


@jit_inline
def load_block(block: Particles, particles: Particles, start: int, count: int) -> None:
    """Copy `count` of `particles`, from index `start`, into `block`."""
    for row in range(COORDINATE_COUNT):
        source = particles[row, start : start + count]
        target = block[BLOCK_SIZE * row :]
        for i in range(count):
            target[i] = source[i]


@jit_kernel
def track_lattice(particles: Particles, lattice: Lattice) -> NDArray[np.int64]:
    """Track `particles` in place through `lattice` or a slice of one. Return the survivors after each element."""
    if len(particles) != COORDINATE_COUNT:
        raise ValueError("particles need a row for each of the six coordinates")
    survivors = np.zeros(len(lattice), np.int64)
    block = allocate_block()
    for start in range(0, particles.shape[1], BLOCK_SIZE):
        count = min(BLOCK_SIZE, particles.shape[1] - start)
        load_block(block, particles, start, count)
        track_block(block, count, lattice, survivors)
        for row in range(COORDINATE_COUNT):
            for i in range(count):
                particles[row, start + i] = block[BLOCK_SIZE * row + i]
    return survivors


@jit_inline
def _advance_splitmix64(state: np.uint64) -> np.uint64:
    """Apply one step of Steele, Lea and Flood's SplitMix64 generator."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@jit_inline
def _sample_rotation_angles(seed: np.uint64, row: int) -> tuple[float, float, float]:
    """Return the random angles (rad) of `row` for the x plane, the y plane and the RF phase."""
    first = _advance_splitmix64(_advance_splitmix64(seed) + np.uint64(row))
    second = _advance_splitmix64(first)
    scale = 2 * math.pi / 2.0**64
    return float(first) * scale, float(second) * scale, float(_advance_splitmix64(second)) * scale


@jit_inline
def _transform_plane(u: Particles, v: Particles, plane: FloatArray, angle: float, out: Particles) -> None:
    """Rotate the unit-rms (`u`, `v`) by `angle`, and apply the Twiss parameters and centroid in `plane`.

    Positions are written at the start of `out`, and slopes `BLOCK_SIZE` later.
    """
    size = math.sqrt(plane[EMITTANCE] * plane[BETA])
    divergence = math.sqrt(plane[EMITTANCE] / plane[BETA])
    sin = math.sin(angle)
    cos = math.cos(angle)
    alpha = plane[ALPHA]
    m11 = f32(size * cos)
    m12 = f32(size * sin)
    m21 = f32(-divergence * (sin + alpha * cos))
    m22 = f32(divergence * (cos - alpha * sin))
    center = f32(plane[CENTER])
    slope = f32(plane[SLOPE])
    for i in range(min(len(u), BLOCK_SIZE)):
        out[i] = center + m11 * u[i] + m12 * v[i]
        out[BLOCK_SIZE + i] = slope + m21 * u[i] + m22 * v[i]


@jit_inline
def _fill_block(
    block: Particles,
    unit_beam: Particles,
    start: int,
    beam: FloatArray,
    angles: tuple[float, float, float],
) -> int:
    """Fill `block` with the entrance beam, made from `unit_beam` from index `start`. Return the particle count."""
    _transform_plane(unit_beam[X, start:], unit_beam[XP, start:], beam[0], angles[0], block[BLOCK_SIZE * X :])
    _transform_plane(unit_beam[Y, start:], unit_beam[YP, start:], beam[1], angles[1], block[BLOCK_SIZE * Y :])
    focus = unit_beam[FOCUS, start:]
    phase = unit_beam[PHASE, start:]
    angle = f32(angles[2])
    count = min(len(focus), BLOCK_SIZE)
    for i in range(count):
        block[BLOCK_SIZE * FOCUS + i] = focus[i]
        block[BLOCK_SIZE * PHASE + i] = phase[i] + angle
    return count


@jit_kernel
def create_entrance_beam(unit_beam: Particles, beam: FloatArray, seed: np.uint64, row: int) -> Particles:
    """Return the particles with which `track_rows` starts `row`, from `unit_beam` and the parameters `beam` [2, 5]."""
    particles = np.empty_like(unit_beam)
    block = allocate_block()
    for start in range(0, unit_beam.shape[1], BLOCK_SIZE):
        count = _fill_block(block, unit_beam, start, beam, _sample_rotation_angles(seed, row))
        for coordinate in range(COORDINATE_COUNT):
            for i in range(count):
                particles[coordinate, start + i] = block[BLOCK_SIZE * coordinate + i]
    return particles


@jit_inline
def _add_moments(block: Particles, count: int, moments: FloatArray) -> None:
    """Add the survivors' sums of position and squared position to `moments` [planes, 2]."""
    sum_x = sum_xx = sum_y = sum_yy = _ZERO
    for i in range(_pad_count(count)):
        x, _, y, _, focus = _load_particle(block, i)
        x = x if focus > _ZERO else _ZERO
        y = y if focus > _ZERO else _ZERO
        sum_x = sum_x + x
        sum_xx = sum_xx + x * x
        sum_y = sum_y + y
        sum_yy = sum_yy + y * y
    moments[0, 0] += sum_x
    moments[0, 1] += sum_xx
    moments[1, 0] += sum_y
    moments[1, 1] += sum_yy


@jit_inline
def _compute_rms(total: float, total_of_squares: float, count: int) -> float:
    if count < MIN_SURVIVORS:
        return math.nan
    return math.sqrt(max(0.0, total_of_squares / count - (total / count) ** 2))


@jit_kernel
def track_rows(
    unit_beam: Particles, beams: FloatArray, lattices: Lattice, seed: np.uint64, first_row: int
) -> tuple[NDArray[np.int64], FloatArray]:
    """Track `beams` [rows, 2, 5] through `lattices` [rows, elements].

    Return the survivor counts [rows, elements], and the final rms x and y [rows, 2] in metres.
    """
    survivors = np.zeros(lattices.shape, np.int64)
    sizes = np.zeros((len(lattices), 2), np.float64)
    block = allocate_block()
    for row in range(len(lattices)):
        angles = _sample_rotation_angles(seed, first_row + row)
        moments = np.zeros((2, 2), np.float64)
        for start in range(0, unit_beam.shape[1], BLOCK_SIZE):
            count = _fill_block(block, unit_beam, start, beams[row], angles)
            track_block(block, count, lattices[row], survivors[row])
            _add_moments(block, count, moments)
        for plane in range(2):
            sizes[row, plane] = _compute_rms(moments[plane, 0], moments[plane, 1], survivors[row, -1])
    return survivors, sizes
