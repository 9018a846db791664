"""The `rfq` tracker: an H2+ source, the injection line and the RFQ of the paper's Table 6."""

import math

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.tracker import Tracker

from .beam import BeamParameters, displace_beam, sample_waterbag
from .cells import compute_gamma_beta
from .design import H2_PLUS, REFERENCE_DESIGN, VANE_VOLTAGE
from .design_tracker import SimulationConditions
from .injection import MagnetSettings, track_injection_line
from .space_charge import compute_macroparticle_charge
from .transport import OUTPUT_NAMES, simulate_rfq

SOLENOID_FIELD_PER_AMPERE = 1e-3  # T
STEERER_FIELD_PER_AMPERE = 2.5e-3  # T*cm; 1 mrad at 15 keV
RIGIDITY_PER_MOMENTUM = 1 / 2.99792458  # T*cm per MeV/c
UNNEUTRALIZED_FRACTION = 0.1  # of the space charge upstream of the RFQ
SOURCE_EMITTANCE = 0.017  # normalised rms, cm*mrad
SOURCE_ALPHA = -1.3
SOURCE_BETA = 9.0  # cm/rad

_CONDITIONS = SimulationConditions()
_CELLS = _CONDITIONS.build_cells(np.array([*REFERENCE_DESIGN.values()]))
_STEERERS = [f"steerer_{plane}{index}" for index in (1, 2) for plane in "xy"]
_SOLENOID_OFFSETS = [f"solenoid{index}_offset_{plane}" for index in (1, 2) for plane in "xy"]

_INPUTS = {
    "solenoid1": 223.0,  # A
    "solenoid2": 243.0,  # A
    **dict.fromkeys(_STEERERS, 0.0),  # A
    "rf_amplitude": 22.0,  # kV between vanes
    "source_voltage": 15.0,  # kV
    "source_current": 7.0,  # mA
}

_HIDDEN_ERRORS = {
    **dict.fromkeys(_SOLENOID_OFFSETS, 0.3),  # mm
    **dict.fromkeys(("centroid_x", "centroid_y"), 0.3),  # mm
    **dict.fromkeys(("centroid_xp", "centroid_yp"), 1.5),  # mrad
    "alpha_error": 0.08,  # added to the source's alpha
    "beta_error": 0.06,  # log factor on beta
    "emit_error": 0.08,  # log factor on the emittance
    "neutralisation_error": 0.2,  # log factor on the unneutralised fraction
}


def _track_row(values: FloatArray, seed: int, row_index: int, particle_count: int) -> tuple[float, ...]:
    row = dict(zip([*_INPUTS, *_HIDDEN_ERRORS], values.tolist(), strict=True))
    energy = 1e-3 * H2_PLUS.charge * row["source_voltage"]
    current = row["source_current"]
    source = BeamParameters(
        energy,
        current,
        SOURCE_EMITTANCE * math.exp(row["emit_error"]),
        SOURCE_ALPHA + row["alpha_error"],
        SOURCE_BETA * math.exp(row["beta_error"]),
    )
    particles = sample_waterbag(source, H2_PLUS, particle_count, seed, row_index)
    gamma_beta = compute_gamma_beta(H2_PLUS, energy)
    displace_beam(particles, gamma_beta, *(row[f"centroid_{name}"] for name in ("x", "y", "xp", "yp")))
    rigidity = gamma_beta * H2_PLUS.mass * RIGIDITY_PER_MOMENTUM / H2_PLUS.charge
    magnets = MagnetSettings(
        np.array([row["solenoid1"], row["solenoid2"]]) * (SOLENOID_FIELD_PER_AMPERE / 2 / rigidity),
        np.reshape([row[name] for name in _SOLENOID_OFFSETS], (2, 2)) / 10,
        np.reshape([row[name] for name in _STEERERS], (2, 2)) * (STEERER_FIELD_PER_AMPERE / rigidity),
    )
    unneutralized_current = current * UNNEUTRALIZED_FRACTION * math.exp(row["neutralisation_error"])
    track_injection_line(
        particles,
        magnets,
        gamma_beta,
        gamma_beta * H2_PLUS.wavelength,
        compute_macroparticle_charge(H2_PLUS, unneutralized_current, particle_count),
    )
    amplitude = 1e-3 * row["rf_amplitude"] / VANE_VOLTAGE
    return simulate_rfq(particles, _CELLS, H2_PLUS, current, amplitude, _CONDITIONS.energy_cut)


def _run_batch(table: FloatArray, seed: int, first_row: int, particle_count: int) -> FloatArray:
    return np.array(
        [_track_row(row, seed, row_index, particle_count) for row_index, row in enumerate(table, first_row)]
    )


TRACKER = Tracker(
    inputs=_INPUTS,
    hidden_errors=_HIDDEN_ERRORS,
    outputs=OUTPUT_NAMES,
    run_batch=_run_batch,
    particle_count=4096,
    precise_particle_count=40_000,
    positive_inputs=("source_voltage",),
    non_negative_inputs=("source_current",),
    batch_size=4,
)
