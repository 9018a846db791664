"""The `lebt` tracker: its inputs, hidden errors and outputs, and the mapping from a row to a beam and a lattice."""

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.tracker import Tracker

from .distributions import create_unit_waterbag
from .kernels import ALPHA, BETA, BUNCHER, CENTER, EMITTANCE, QUADRUPOLE, SLOPE, Lattice, track_rows
from .lattice import BETA_GAMMA, BUNCHER_HARMONICS_KV, build_lattice

PARTICLE_COUNT = 10_000


def _expand_planes(pattern: str, value: float) -> dict[str, float]:
    return {pattern.format(plane): value for plane in "xy"}


_QUADRUPOLES_KV = {"q1": 7.0, "q2": -7.3, "q3": 6.4, "q4": -5.7, "q5": 6.1, "q6": -6.6}
_INPUTS = {
    **_QUADRUPOLES_KV,
    "buncher": BUNCHER_HARMONICS_KV[0],
    **_expand_planes("alpha_{}", 1.0),
    **_expand_planes("beta_{}", 1.0),  # m
    **_expand_planes("emit_{}", 0.2),  # normalised rms, mm*mrad
}

_HIDDEN_ERRORS = {
    **{f"q{number}_offset_{plane}": 0.15 for number in range(1, 10) for plane in "xy"},  # mm
    **_expand_planes("centroid_{}", 0.3),  # mm
    **_expand_planes("centroid_{}p", 0.3),  # mrad
    **_expand_planes("alpha_{}_error", 0.1),  # added to alpha
    **_expand_planes("beta_{}_error", 0.08),  # log factor on beta, which keeps it positive
    **_expand_planes("emit_{}_error", 0.08),  # log factor on the emittance
}


def _get_column_slice(first_name: str, count: int = 2) -> slice:
    start = [*_INPUTS, *_HIDDEN_ERRORS].index(first_name)
    return slice(start, start + count)


_VOLTAGES = _get_column_slice("q1", 7)
_OFFSETS = _get_column_slice("q1_offset_x", 18)
_ALPHA = _get_column_slice("alpha_x")
_BETA = _get_column_slice("beta_x")
_EMITTANCE = _get_column_slice("emit_x")
_ALPHA_ERROR = _get_column_slice("alpha_x_error")
_BETA_ERROR = _get_column_slice("beta_x_error")
_EMITTANCE_ERROR = _get_column_slice("emit_x_error")
_CENTER = _get_column_slice("centroid_x")
_SLOPE = _get_column_slice("centroid_xp")

_LATTICE_AT_1_KV = build_lattice([1.0] * 6, 1.0)
_QUADRUPOLES = np.flatnonzero(_LATTICE_AT_1_KV["kind"] == QUADRUPOLE)
_DRIVEN_INDICES = np.append(_QUADRUPOLES[:6], np.flatnonzero(_LATTICE_AT_1_KV["kind"] == BUNCHER))
_STRENGTH_PER_KV = _LATTICE_AT_1_KV["strength"][_DRIVEN_INDICES]
DRIVEN_ELEMENTS = dict(zip(_INPUTS, _DRIVEN_INDICES.tolist(), strict=False))
"""The index of the element that each voltage drives."""

STATIONS = {
    "transmission": len(_LATTICE_AT_1_KV) - 1,
    **{f"transmission_q{number}": int(_QUADRUPOLES[number - 1]) for number in (2, 4, 6)},
}
"""The index of the element after which each transmission is counted."""
_STATION_ELEMENTS = np.array(list(STATIONS.values()))


def build_lattices(table: FloatArray) -> Lattice:
    """Return the lattices [rows, elements] with the voltages and misalignments in `table`."""
    row_lattices = _LATTICE_AT_1_KV[np.newaxis].repeat(len(table), axis=0)
    row_lattices["strength"][:, _DRIVEN_INDICES] = table[:, _VOLTAGES] * _STRENGTH_PER_KV
    row_lattices["offset"][:, _QUADRUPOLES] = 1e-3 * table[:, _OFFSETS].reshape(len(table), -1, 2)
    return row_lattices


def build_beam_parameters(table: FloatArray) -> FloatArray:
    """Return the entrance beam parameters [rows, 2, 5] with the mismatch and centroid errors in `table`."""
    parameters = np.empty((len(table), 2, 5))
    parameters[..., ALPHA] = table[:, _ALPHA] + table[:, _ALPHA_ERROR]
    parameters[..., BETA] = table[:, _BETA] * np.exp(table[:, _BETA_ERROR])
    parameters[..., EMITTANCE] = table[:, _EMITTANCE] * np.exp(table[:, _EMITTANCE_ERROR]) * (1e-6 / BETA_GAMMA)
    parameters[..., CENTER] = 1e-3 * table[:, _CENTER]
    parameters[..., SLOPE] = 1e-3 * table[:, _SLOPE]
    return parameters


def _run_batch(table: FloatArray, seed: int, first_row: int, particle_count: int) -> FloatArray:
    unit_beam = create_unit_waterbag(particle_count)
    survivors, sizes_m = track_rows(
        unit_beam, build_beam_parameters(table), build_lattices(table), np.uint64(seed), first_row
    )
    return np.concatenate([survivors[:, _STATION_ELEMENTS] / (particle_count / 100), 1e3 * sizes_m], axis=1)


TRACKER = Tracker(
    inputs=_INPUTS,
    hidden_errors=_HIDDEN_ERRORS,
    outputs=(*STATIONS, "size_x", "size_y"),
    run_batch=_run_batch,
    particle_count=PARTICLE_COUNT,
    precise_particle_count=PARTICLE_COUNT,
    positive_inputs=("beta_x", "beta_y"),
    non_negative_inputs=("emit_x", "emit_y"),
)
