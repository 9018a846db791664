"""The `lebt-phase-space` tracker: the `lebt` line with random beams of three distributions, and their images."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.arrays import Array
from beamtwin.physics.particles import Particles
from beamtwin.physics.tracker import BatchResult, InputViolation

from . import line_tracker
from .distributions import DISTRIBUTIONS, WATERBAG, sample_unit_beam
from .kernels import XP, YP, X, Y, create_entrance_beam
from .screens import TRANSMISSION_NAMES, build_screens, count_pixels, split_pixels, track_and_record

_EXTRA_INPUTS = {"distribution": float(WATERBAG), "sextupole": 0.0}  # the sextupole strength is in 1/m²


def apply_thin_sextupole(particles: Particles, strength: float) -> None:
    """Apply a thin sextupole kick of `strength` (1/m²) to `particles` in place."""
    x = particles[X]
    y = particles[Y]
    particles[XP] -= strength * (x * x - y * y)
    particles[YP] += 2 * strength * x * y


def _run_with_arrays(
    table: FloatArray, seed: int, first_row: int, particle_count: int, images: Mapping[str, Array]
) -> BatchResult:
    extra_table, line_table = np.hsplit(table, [len(_EXTRA_INPUTS)])
    beams = line_tracker.build_beam_parameters(line_table)
    lattices = line_tracker.build_lattices(line_table)
    screens = build_screens(images)
    pixels = np.zeros((len(table), count_pixels(screens)), np.float32)
    surviving = []
    weights = np.ones(particle_count, np.float32)
    for row, (distribution, sextupole) in enumerate(extra_table.tolist()):
        rng = np.random.default_rng([seed, first_row + row])
        unit_beam = sample_unit_beam(min(int(distribution), DISTRIBUTIONS[-1]), particle_count, rng)
        particles = create_entrance_beam(unit_beam, beams[row], np.uint64(seed), first_row + row)
        if sextupole:
            apply_thin_sextupole(particles, sextupole)
        surviving.append(track_and_record(particles, weights, lattices[row : row + 1], screens, pixels[row : row + 1]))
    # Pixels are counts per 10,000 particles, which are small integers at exactly that particle count.
    counts = (
        pixels.astype(np.uint16)
        if particle_count == line_tracker.PARTICLE_COUNT
        else pixels * (line_tracker.PARTICLE_COUNT / particle_count)
    )
    return np.concatenate(surviving) / (particle_count / 100), split_pixels(screens, counts)


def _find_violations(inputs: Mapping[str, FloatArray]) -> Iterable[InputViolation]:
    is_invalid = (inputs["distribution"] < 0) | (inputs["distribution"] > len(DISTRIBUTIONS))
    yield "distribution", is_invalid, "0 for a waterbag, 1 for a Gaussian or 2 for a KV beam"


def _run_batch(table: FloatArray, seed: int, first_row: int, particle_count: int) -> FloatArray:
    return _run_with_arrays(table, seed, first_row, particle_count, {})[0]


TRACKER = replace(
    line_tracker.TRACKER,
    inputs={**_EXTRA_INPUTS, **line_tracker.TRACKER.inputs},
    outputs=TRANSMISSION_NAMES,
    run_batch=_run_batch,
    run_with_arrays=_run_with_arrays,
    check_arrays=build_screens,
    find_violations=_find_violations,
    batch_size=16,
)
