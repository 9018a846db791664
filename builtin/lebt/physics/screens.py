"""The line's five stations, and the phase-space histograms that are recorded at them."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.config.arrays import Axis
from beamtwin.config.errors import BeamtwinError
from beamtwin.physics.jit import jit_inline, jit_kernel
from beamtwin.physics.particles import Particles

from .kernels import BLOCK_SIZE, FOCUS, Lattice, allocate_block, load_block, track_block
from .line_tracker import STATIONS

STATION_NAMES = ("entrance", "q2", "q4", "q6", "end")
TRANSMISSION_NAMES = ("transmission_q2", "transmission_q4", "transmission_q6", "transmission")
UPSTREAM_ELEMENT_COUNTS = np.array([0, *(STATIONS[name] + 1 for name in TRANSMISSION_NAMES)])
COORDINATE_UNITS = {"x": "mm", "xp": "mrad", "y": "mm", "yp": "mrad"}  # in the row order of a particle array

SCREEN_DTYPE = np.dtype(
    [
        ("station", np.int64),
        ("start", np.int64),  # offset of its first pixel in the concatenated images
        ("coordinate", np.int64, 2),
        ("pixels", np.int64, 2),
        ("edge", np.float64, 2),  # lower edge, in m or rad
        ("pitch", np.float64, 2),
    ]
)

type Screens = NDArray[np.void]
type Screen = Any  # one record
NO_SCREENS = np.zeros(0, SCREEN_DTYPE)


class ImageSpec(Protocol):
    """The shape and axes of an array in a config or a manifest."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def axes(self) -> tuple[Axis, ...]: ...


def build_screens(images: Mapping[str, ImageSpec]) -> Screens:
    """Return a screen for each of `images`, whose names give the station and two coordinates, as in `q2_x_xp`."""
    screens = np.zeros(len(images), SCREEN_DTYPE)
    start = 0
    for index, (name, image) in enumerate(images.items()):
        station_name, *coordinates = name.split("_")
        if (
            station_name not in STATION_NAMES
            or len(coordinates) != 2
            or len(COORDINATE_UNITS.keys() & coordinates) != 2
        ):
            raise BeamtwinError(
                f"{name}: an image name must have the form STATION_A_B, such as q2_x_xp, with one of "
                f"{', '.join(STATION_NAMES)} and two of {', '.join(COORDINATE_UNITS)}"
            )
        expected_axes = [(coordinate, COORDINATE_UNITS[coordinate]) for coordinate in coordinates]
        if [(axis.name, axis.units) for axis in image.axes] != expected_axes:
            raise BeamtwinError(f"{name}: its `axes` must be {' and then '.join(map(' in '.join, expected_axes))}")
        low, high = 1e-3 * np.transpose([axis.range for axis in image.axes])
        coordinate_rows = list(map(list(COORDINATE_UNITS).index, coordinates))
        screens[index] = (
            STATION_NAMES.index(station_name),
            start,
            coordinate_rows,
            image.shape,
            low,
            (high - low) / image.shape,
        )
        start += math.prod(image.shape)
    return screens


def count_pixels(screens: Screens) -> int:
    """Return the total number of pixels of `screens`."""
    return int(screens["pixels"].prod(axis=1).sum())


def split_pixels(screens: Screens, pixels: NDArray[Any]) -> list[NDArray[Any]]:
    """Return each screen's image, as a view of the last axis of `pixels`."""
    return [
        pixels[..., start : start + rows * columns].reshape(*pixels.shape[:-1], rows, columns)
        for start, (rows, columns) in zip(screens["start"].tolist(), screens["pixels"].tolist(), strict=True)
    ]


@jit_inline
def compute_pixel_indices(
    first: Particles, second: Particles, screen: Screen, pixel_indices: NDArray[np.int32]
) -> None:
    """Set `pixel_indices` from the particles' coordinates `first` and `second`, with -1 for those outside `screen`."""
    rows = f32(screen.pixels[0])
    columns = f32(screen.pixels[1])
    row_edge = f32(screen.edge[0])
    column_edge = f32(screen.edge[1])
    per_row = f32(1 / screen.pitch[0])
    per_column = f32(1 / screen.pitch[1])
    for i in range(len(pixel_indices)):
        row = np.floor((first[i] - row_edge) * per_row)
        column = np.floor((second[i] - column_edge) * per_column)
        is_inside = (row >= f32(0)) & (row < rows) & (column >= f32(0)) & (column < columns)
        pixel_indices[i] = np.int32(row * columns + column if is_inside else f32(-1))


@jit_inline
def _compact_survivors(block: Particles, weights: Particles, count: int) -> int:
    """Move the survivors to the front of `block` and `weights`, and return their number."""
    survivor_count = 0
    for i in range(count):
        is_alive = block[BLOCK_SIZE * FOCUS + i] > 0
        for row in range(FOCUS + 1):  # PHASE is unused after the buncher
            block[BLOCK_SIZE * row + survivor_count] = block[BLOCK_SIZE * row + i]
        weights[survivor_count] = weights[i]
        survivor_count += is_alive
    return survivor_count


@jit_inline
def _sum_surviving_weights(block: Particles, weights: Particles, count: int) -> float:
    focus = block[BLOCK_SIZE * FOCUS :]
    total = f32(0)
    for i in range(count):
        total += weights[i] if focus[i] > f32(0) else f32(0)
    return float(total)


@jit_inline
def _accumulate_histogram(
    block: Particles, weights: Particles, pixel_indices: NDArray[np.int32], screen: Screen, pixels: Particles
) -> None:
    compute_pixel_indices(
        block[BLOCK_SIZE * screen.coordinate[0] :], block[BLOCK_SIZE * screen.coordinate[1] :], screen, pixel_indices
    )
    for i in range(len(pixel_indices)):
        if pixel_indices[i] >= 0:
            pixels[np.uint64(screen.start + pixel_indices[i])] += weights[i]


@jit_kernel
def track_and_record(
    particles: Particles, weights: Particles, lattices: Lattice, screens: Screens, pixels: Particles
) -> FloatArray:
    """Track the first `len(weights)` of `particles` through each of `lattices`, adding the images to `pixels`.

    Return the surviving weight [lattices, 4] at the stations after the entrance. `pixels` is [lattices, pixels].
    """
    surviving = np.zeros((len(lattices), len(UPSTREAM_ELEMENT_COUNTS) - 1))
    block = allocate_block()
    block_weights = np.empty(BLOCK_SIZE, np.float32)
    pixel_indices = np.empty(BLOCK_SIZE, np.int32)
    counts = np.zeros(lattices.shape[1], np.int64)
    for row in range(len(lattices)):
        for start in range(0, len(weights), BLOCK_SIZE):
            count = min(BLOCK_SIZE, len(weights) - start)
            load_block(block, particles, start, count)
            for i in range(count):
                block_weights[i] = weights[start + i]
            for station in range(len(UPSTREAM_ELEMENT_COUNTS)):
                if station:
                    segment = lattices[row, UPSTREAM_ELEMENT_COUNTS[station - 1] : UPSTREAM_ELEMENT_COUNTS[station]]
                    track_block(block, count, segment, counts)
                    surviving[row, station - 1] += _sum_surviving_weights(block, block_weights, count)
                    if len(screens):  # without images, compaction costs more than it saves
                        count = _compact_survivors(block, block_weights, count)
                for index in range(len(screens)):
                    if screens[index].station == station:
                        _accumulate_histogram(block, block_weights, pixel_indices[:count], screens[index], pixels[row])
    return surviving
