"""Network input features that are derived from a design's cell table, without tracking.

Stored models depend on these values. To change them, register a feature set with a new version.
"""

import math

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_inline, jit_kernel

from .cells import Cells
from .design import H2_PLUS, MATCHER_CELL_COUNT, build_design_cells_inline
from .vanes import MULTIPOLE_FITS

_EXIT_PHASE = math.radians(86.2)
_MULTIPOLES = MULTIPOLE_FITS[0.75]

# Curves along the RFQ. _ADVANCE_Z and _ADVANCE_XY are the cumulative zero-current phase advances, in rad.
_CURVE_COUNT = 7
_LOG_INDEX, _PHASE, _SQRT_A10, _LOG_ENERGY, _COUPLING, _ADVANCE_Z, _ADVANCE_XY = range(_CURVE_COUNT)
_LOG_ENERGY_LEVELS = np.log(np.array([15.2, 15.7, 16.7, 18.5, 21.5, 26, 33, 42, 52]) / 1e3)
_ADVANCE_LEVELS = np.array([0.6, 1.3, 2.5, 4.1, 6.2, 8.5, 12, 17])
# The entrance and the bunching excite envelope mismatch oscillations at 1.5 to 1.8 times the phase advance.
_MISMATCH_LEVEL_COUNT = 3
_MISMATCH_RATES = (1.5, 1.8)
_EXIT_FEATURE_COUNT = 12
FEATURE_COUNT = (
    _EXIT_FEATURE_COUNT + 4 * len(_LOG_ENERGY_LEVELS) + 6 * len(_ADVANCE_LEVELS) + 4 * (1 + _MISMATCH_LEVEL_COUNT)
)


@jit_inline
def _compute_curves(cells: Cells) -> FloatArray:
    """Return the curves [curves, cells] from the end of the matcher to the last regular cell."""
    curves = np.zeros((_CURVE_COUNT, len(cells) - MATCHER_CELL_COUNT - 1))
    longitudinal = transverse = 0.0
    for index in range(curves.shape[1]):
        previous = cells[MATCHER_CELL_COUNT - 2 + index]
        cell = cells[MATCHER_CELL_COUNT - 1 + index]
        drive = H2_PLUS.charge * cell["voltage"] * cell["a10"] * abs(math.sin(cell["phase"]))
        sigma_z = math.pi / 2 * math.sqrt(drive / (cell["energy"] + previous["energy"]))
        focusing = H2_PLUS.charge * cell["voltage"] * cell["quadrupole"] * H2_PLUS.wavelength**2 / H2_PLUS.mass
        smooth_focusing = focusing**2 / (32 * math.pi**2)
        # This approximates the solution of Mathieu's equation to 1 %.
        sigma_xy = math.sqrt(max(smooth_focusing * (1 + smooth_focusing / 2.6) - sigma_z**2 / 2, 0.0))
        longitudinal = longitudinal + sigma_z
        transverse = transverse + sigma_xy
        coupling = sigma_z / max(sigma_xy, 0.2)
        curves[:, index] = (
            math.log(index + 2),
            cell["phase"],
            math.sqrt(cell["a10"]),
            math.log(cell["energy"]),
            coupling,
            longitudinal,
            transverse,
        )
    return curves


@jit_inline
def _interpolate_curves(curves: FloatArray, curve: int, level: float, values: FloatArray) -> None:
    """Set `values` to every curve's value where `curve` reaches `level`, or at the end if it never does."""
    upper = min(max(int(np.searchsorted(curves[curve], level)), 1), curves.shape[1] - 1)
    fraction = min((level - curves[curve, upper - 1]) / (curves[curve, upper] - curves[curve, upper - 1]), 1.0)
    for row in range(_CURVE_COUNT):
        values[row] = curves[row, upper - 1] + fraction * (curves[row, upper] - curves[row, upper - 1])


@jit_inline
def _compute_features(cells: Cells) -> list[float]:
    curves = _compute_curves(cells)
    values = np.empty(_CURVE_COUNT)
    preceding = cells[-5]
    last = cells[-3]
    longitudinal = curves[_ADVANCE_Z, -1]
    transverse = curves[_ADVANCE_XY, -1]
    features = [
        1.0 - 2 * (len(cells) % 2),
        math.log(len(cells)),
        math.log(cells["length"][:-1].sum()),
        cells[-1]["energy"],
    ]
    features += [last["energy"], last["phase"], last["a10"], last["modulation"], longitudinal, transverse]
    features += [last["phase"] - preceding["phase"], last["a10"] - preceding["a10"]]
    for level in _LOG_ENERGY_LEVELS:
        _interpolate_curves(curves, _LOG_ENERGY, level, values)
        features += [values[_LOG_INDEX], values[_PHASE], values[_SQRT_A10], values[_ADVANCE_Z]]
    advances = [transverse]
    for level in _ADVANCE_LEVELS:
        _interpolate_curves(curves, _ADVANCE_Z, level, values)
        features += [
            values[_LOG_INDEX],
            values[_PHASE],
            values[_SQRT_A10],
            values[_LOG_ENERGY],
            values[_COUPLING],
            transverse - values[_ADVANCE_XY],
        ]
        advances.append(transverse - values[_ADVANCE_XY])
    for advance in advances[:1] + advances[2 : 2 + _MISMATCH_LEVEL_COUNT]:
        for rate in _MISMATCH_RATES:
            features += [math.sin(rate * advance), math.cos(rate * advance)]
    return features


@jit_kernel
def _compute_feature_matrix(designs: FloatArray, multipoles: FloatArray) -> FloatArray:
    features = np.full((len(designs), FEATURE_COUNT), np.nan)
    for row, design in enumerate(designs):
        cells = build_design_cells_inline(design, _EXIT_PHASE, multipoles)
        if len(cells):
            features[row] = _compute_features(cells)
    return features


def compute_cell_features(designs: FloatArray) -> FloatArray:
    """Return the features [rows, FEATURE_COUNT] of `designs` [rows, 14], with NaN for a design that yields no RFQ.

    The first feature is 1 for an even cell count and -1 for an odd one.
    """
    return _compute_feature_matrix(designs, _MULTIPOLES)
