"""The optics inside a model: predict transmissions and station images from entrance images and voltages."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.config.arrays import Array
from beamtwin.config.errors import BeamtwinError

from . import line_tracker
from .ellipsoid import SHELL_COUNT, SHELL_WIDTH
from .kernels import ELEMENT_DTYPE, Lattice
from .screens import NO_SCREENS, ImageSpec, build_screens, count_pixels, split_pixels, track_and_record
from .tomography import ReconstructedBeam, reconstruct_beam

PARTICLE_COUNT = 2**16
COARSE_PARTICLE_COUNT = 2**14
JACOBIAN_PARTICLE_COUNT = 2**12
JACOBIAN_STEP_KV = 0.06  # large enough that many particles cross an aperture, which smooths the derivative
DESCRIPTOR_COUNT = 19
QUALITY_DESCRIPTOR_COUNT = 3
FIRST_LOG_SIZE_INDEX = 4
# The index of each pair of coordinates' correlation among the descriptors.
CORRELATION_INDICES = {frozenset(pair): index for index, pair in enumerate(combinations(range(4), 2), start=8)}
_SHELL_RADII = SHELL_WIDTH * (np.arange(SHELL_COUNT) + 0.5)


class LineDescription(NamedTuple):
    """The line as JSON data, stored in a model so that later changes to the tracker do not change the model."""

    line: Sequence[Mapping[str, Any]]  # elements; those that an input drives are at 1 kV
    driven_elements: Sequence[tuple[int, int]]  # (input index, element index)
    entrance: Mapping[str, Mapping[str, Any]]  # image specifications, as are `stations`
    stations: Mapping[str, Mapping[str, Any]]


def describe_line(
    inputs: Sequence[str], entrance: Mapping[str, ImageSpec], stations: Mapping[str, ImageSpec]
) -> LineDescription:
    """Describe the tracker's line for `inputs` and the `entrance` and `stations` images.

    A buncher that is not in `inputs` stays at its reference amplitude.
    """
    if missing := [name for name in line_tracker.DRIVEN_ELEMENTS if name not in inputs and name != "buncher"]:
        raise BeamtwinError(f"needs the inputs q1 to q6, and '{missing[0]}' is missing")
    if missing := [name for name in ("entrance_x_xp", "entrance_y_yp") if name not in entrance]:
        raise BeamtwinError(f"needs the input image '{missing[0]}'")
    for name in (*entrance, *stations):
        if name.startswith("entrance_") != (name in entrance):
            raise BeamtwinError(f"'{name}': the entrance's images are inputs, and the others are outputs")
    build_screens({**entrance, **stations})
    driven_elements = [
        (index, line_tracker.DRIVEN_ELEMENTS[name])
        for index, name in enumerate(inputs)
        if name in line_tracker.DRIVEN_ELEMENTS
    ]
    line = line_tracker.build_lattices(
        line_tracker.TRACKER.build_table({inputs[index]: np.ones(1) for index, _ in driven_elements})
    )[0]
    elements = [{field: element[field].tolist() for field in line.dtype.names or ()} for element in line]
    return LineDescription(elements, driven_elements, _serialize_images(entrance), _serialize_images(stations))


def _serialize_images(images: Mapping[str, ImageSpec]) -> dict[str, dict[str, Any]]:
    return {
        name: {"shape": image.shape, "axes": [axis.model_dump() for axis in image.axes]}
        for name, image in images.items()
    }


class LineOptics:
    """Track reconstructed beams. `settings` are [rows, inputs]; transmissions are [rows, 4 stations], in %."""

    def __init__(self, description: LineDescription) -> None:
        self._lattice = np.zeros(len(description.line), ELEMENT_DTYPE)
        for field in description.line[0]:
            self._lattice[field] = [element[field] for element in description.line]
        self._input_indices, self._element_indices = np.transpose(description.driven_elements)
        self.entrance_screens, self.screens = (
            build_screens({name: Array(**image) for name, image in images.items()})
            for images in (description.entrance, description.stations)
        )

    def reconstruct_beam(self, images: Sequence[NDArray[Any]]) -> ReconstructedBeam:
        """Return the weighted particles that reproduce the entrance `images`."""
        return reconstruct_beam(self.entrance_screens, images, PARTICLE_COUNT)

    def _build_lattices(self, settings: FloatArray) -> Lattice:
        lattices = self._lattice[np.newaxis].repeat(len(settings), axis=0)
        lattices["strength"][:, self._element_indices] *= settings[:, self._input_indices]
        return lattices

    def compute_transmissions(
        self, beam: ReconstructedBeam, settings: FloatArray, particle_count: int = PARTICLE_COUNT
    ) -> FloatArray:
        """Return the transmissions at `settings`, from the first `particle_count` particles of `beam`."""
        weights = beam.weights[:particle_count]
        no_pixels = np.empty((len(settings), 0), np.float32)
        surviving = track_and_record(beam.particles, weights, self._build_lattices(settings), NO_SCREENS, no_pixels)
        return surviving * (100 / float(weights.sum()))

    def compute_jacobian(self, beam: ReconstructedBeam, settings: FloatArray) -> FloatArray:
        """Return the transmissions' Jacobian [rows, stations, inputs], by finite differences with common particles."""
        steps = np.zeros((1 + len(self._input_indices), settings.shape[1]))
        steps[1 + np.arange(len(self._input_indices)), self._input_indices] = JACOBIAN_STEP_KV
        perturbed = (settings[:, None] + steps - steps.mean(axis=0)).reshape(-1, settings.shape[1])
        transmissions = self.compute_transmissions(beam, perturbed, JACOBIAN_PARTICLE_COUNT).reshape(
            len(settings), len(steps), -1
        )
        return np.asarray((transmissions[:, 1:] - transmissions[:, :1]).mT @ steps[1:] / JACOBIAN_STEP_KV**2)

    def compute_images(
        self, beam: ReconstructedBeam, settings: FloatArray
    ) -> tuple[FloatArray, list[NDArray[np.float32]]]:
        """Return the transmissions, and the station images as fractions of the entrance beam."""
        pixels = np.zeros((len(settings), count_pixels(self.screens)), np.float32)
        surviving = track_and_record(beam.particles, beam.weights, self._build_lattices(settings), self.screens, pixels)
        return 100 * surviving, split_pixels(self.screens, pixels)


def compute_descriptors(beam: ReconstructedBeam) -> FloatArray:
    """Return the centre, log sizes, correlations and radial moments of `beam`, its misfit, noise and saturation."""
    center, covariance, profile, misfit = beam.ellipsoid
    sizes = np.sqrt(covariance.diagonal())
    rms_radius = np.sqrt(profile @ _SHELL_RADII**2)
    correlations = (covariance / np.outer(sizes, sizes))[np.triu_indices(4, 1)]
    radial_moments = [profile @ (_SHELL_RADII / rms_radius) ** power for power in (1, 4)]
    return np.concatenate(
        [center, np.log(sizes * rms_radius / 2), correlations, radial_moments, [misfit, beam.noise, beam.saturation]]
    )
