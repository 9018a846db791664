"""Read the reference runs of the beam dynamics code TRACK, in the reference data's `lebt` directory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from beamtwin.builtin.lebt.physics.distributions import create_unit_waterbag
from beamtwin.builtin.lebt.physics.kernels import (
    COORDINATE_COUNT,
    FOCUS,
    PHASE,
    XP,
    YP,
    X,
    Y,
    create_entrance_beam,
    track_lattice,
)
from beamtwin.builtin.lebt.physics.lattice import DEFAULT_FIT, build_lattice
from beamtwin.builtin.lebt.physics.line_tracker import PARTICLE_COUNT, STATIONS, TRACKER, build_beam_parameters

RUN_NAMES = ("six_quads_0", "six_quads_1", "six_quads_2", "nine_quads_2kV")


@dataclass(frozen=True)
class TrackRun:
    """TRACK's lattice, and its results after each element."""

    name: str
    elements: list[tuple[str, float, float]]  # TRACK's keyword, length in m, voltage in kV
    transmission: np.ndarray  # %
    sizes: np.ndarray  # rms x and y, m

    @property
    def quadrupoles_kv(self):
        return [voltage for keyword, _, voltage in self.elements if keyword == "eq3d"]

    def build_lattice(self, fit=DEFAULT_FIT):
        """Return the built-in lattice at this run's settings, truncated to the run's elements."""
        buncher_kv = next(voltage for keyword, _, voltage in self.elements if keyword == "mhb4")
        return build_lattice(self.quadrupoles_kv[:6], buncher_kv, fit)[: len(self.elements)]

    def compute_transmission_error(self, particles, fit=DEFAULT_FIT):
        """Return the transmission minus TRACK's [elements], in points, for `particles` [coordinates, count]."""
        return 100 * track_lattice(particles.copy(), self.build_lattice(fit)) / particles.shape[1] - self.transmission

    def compute_size_error(self, particles, fit=DEFAULT_FIT):
        """Return the error of the rms x and y sizes [elements, 2] relative to TRACK's, in %."""
        particles = particles.copy()
        lattice = self.build_lattice(fit)
        sizes = []
        for index in range(len(lattice)):
            track_lattice(particles, lattice[index : index + 1])
            sizes.append(particles[[X, Y]][:, particles[FOCUS] > 0].std(axis=1))
        return 100 * (sizes / self.sizes - 1)


def read_run(reference_directory: Path, name: str) -> TrackRun:
    """Read the run `name` from its sclinac.dat and beam.out files."""
    run_directory = reference_directory / "lebt" / name
    elements = []
    for _, keyword, *values in map(str.split, (run_directory / "sclinac.dat").read_text().strip().splitlines()):
        if keyword == "drift":
            elements.append((keyword, float(values[0]) / 100, 0.0))
        elif keyword == "mhb4":
            elements.append((keyword, float(values[0]) / 100, float(values[4]) / 1000))
        elif keyword == "eq3d":
            elements.append((keyword, float(values[1]) / 100, float(values[0])))
    rows = [line.split() for line in (run_directory / "beam.out").read_text().strip().splitlines()[1:]]
    table = np.array([row[2:] for row in rows if row[1] != "scrch"], dtype=float)  # scrch only saves the beam
    entrance = table[0]
    exits = table[1:]
    return TrackRun(name, elements, 100 * exits[:, -1] / entrance[-1], exits[:, 3:5] / 100)


def read_input_beam(reference_directory: Path, run: TrackRun) -> np.ndarray:
    """Return TRACK's particles [coordinates, count] at the entrance.

    The file holds them after the first drift, which is lossless, so they are drifted back.
    """
    x, xp, y, yp, phase, beta_gamma, _ = np.loadtxt(reference_directory / "lebt" / "input_beam.out", skiprows=3).T
    first_drift = run.elements[0][1]
    particles = np.empty((COORDINATE_COUNT, len(x)), np.float32)
    particles[[X, XP, Y, YP]] = x / 100 - first_drift * xp, xp, y / 100 - first_drift * yp, yp
    particles[FOCUS] = (beta_gamma[0] / beta_gamma) ** 2  # the first particle is the reference particle
    particles[PHASE] = phase
    return particles


def sample_entrance_beam(seed):
    """Return the particles [coordinates, count] that `track` starts from at the reference inputs."""
    return create_entrance_beam(
        create_unit_waterbag(PARTICLE_COUNT), build_beam_parameters(TRACKER.build_table({}))[0], np.uint64(seed), 0
    )


def get_station_transmissions(run):
    """Return TRACK's transmission in % at each station that `run` reaches, by output name."""
    transmissions = {name: run.transmission[index] for name, index in STATIONS.items() if index < len(run.transmission)}
    if len(run.quadrupoles_kv) == 9:  # the run covers the whole line, except for the last drift
        transmissions["transmission"] = run.transmission[-1]
    return transmissions


def compute_entrance_images(particles, config):
    """Return a histogram of `particles` for each array input. It uses numpy, to be independent of the tracker's."""
    coordinates = dict(zip(("x", "xp", "y", "yp"), 1e3 * particles, strict=False))
    return {
        name: np.histogram2d(
            *(coordinates[axis.name] for axis in spec.axes), spec.shape, [axis.range for axis in spec.axes]
        )[0]
        for name, spec in config.array_inputs.items()
    }
