"""The `parmteqm` tracker: the RFQ of a PARMTEQM output file, with the entrance beam's parameters as inputs."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.tracker import InputViolation, Tracker

from .beam import displace_beam, sample_waterbag
from .cells import compute_gamma_beta
from .parmteqm import read_run
from .transport import OUTPUT_NAMES, simulate_rfq


def create_tracker(file: Path) -> Tracker:
    """Return a tracker for the PARMTEQM output `file`, whose values are the reference inputs."""
    run = read_run(file)
    ion = run.ion
    beam = run.beam
    inputs = {
        "entrance_energy": beam.energy,  # MeV
        "current": beam.current,  # mA
        "emittance": beam.emittance,  # normalised rms, cm*mrad
        "alpha": beam.alpha,
        "beta": beam.beta,  # cm/rad
        "rf_amplitude": run.amplitude,  # relative to the table's voltage
        **dict.fromkeys(("offset_x", "offset_y"), 0.0),  # mm
        **dict.fromkeys(("angle_x", "angle_y"), 0.0),  # mrad
    }

    def run_batch(table: FloatArray, seed: int, first_row: int, particle_count: int) -> FloatArray:
        results = []
        for row, values in enumerate(table.tolist(), first_row):
            energy, current, emittance, alpha, beta, amplitude, *centroid = values
            entrance_beam = beam._replace(energy=energy, emittance=emittance, alpha=alpha, beta=beta)
            particles = sample_waterbag(entrance_beam, ion, particle_count, seed, row)
            displace_beam(particles, compute_gamma_beta(ion, energy), *centroid)
            outputs = simulate_rfq(particles, run.cells, ion, current, amplitude, run.energy_cut)
            results.append([*outputs, run.cells["length"].sum(), len(run.cells)])
        return np.array(results)

    def find_violations(columns: Mapping[str, FloatArray]) -> Iterator[InputViolation]:
        yield "entrance_energy", columns["entrance_energy"] <= beam.energy_spread, "above the energy spread"

    return Tracker(
        inputs=inputs,
        hidden_errors={},
        outputs=(*OUTPUT_NAMES, "length", "cells"),
        run_batch=run_batch,
        particle_count=8192,
        precise_particle_count=40_000,
        positive_inputs=("beta",),
        non_negative_inputs=("current", "emittance", "rf_amplitude"),
        find_violations=find_violations,
        batch_size=2,
    )
