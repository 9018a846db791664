"""The feature sets that networks compute from an RFQ's design variables."""

from collections.abc import Sequence

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError, format_suggestion

from .physics.design import REFERENCE_DESIGN
from .physics.features import FEATURE_COUNT, compute_cell_features


class CellFeatures:
    """The features of the cell table, for rows whose columns are `inputs`.

    A design variable that is not in `inputs` takes its value in the reference design.
    """

    count = FEATURE_COUNT
    failure_reason = "describe no valid RFQ"

    def __init__(self, inputs: Sequence[str]) -> None:
        variables = list(REFERENCE_DESIGN)
        for name in inputs:
            if name not in variables:
                hint = format_suggestion(name, variables)
                raise BeamtwinError(f"features: '{name}' is not a design variable; {hint}")
        self._reference_design = np.array([*REFERENCE_DESIGN.values()])
        self._input_indices = [variables.index(name) for name in inputs]

    def __call__(self, rows: FloatArray) -> FloatArray:
        designs = np.tile(self._reference_design, (len(rows), 1))
        designs[:, self._input_indices] = rows
        return compute_cell_features(designs)[:, : self.count]


class ParityFeature(CellFeatures):
    """Only the first cell feature: 1 for an even cell count and -1 for an odd one."""

    count = 1
