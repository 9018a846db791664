"""Propagate uncertainties of the inputs through a predictor, by central differences."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial

import numpy as np

from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.agent.prediction.service import PredictionService
from beamtwin.config.array_types import FloatArray


async def propagate_input_sigmas(
    predictor: Predictor, row: Sequence[float], input_sigmas: Sequence[float]
) -> dict[str, float]:
    """Return the sigma of each output of `predictor` for independent errors `input_sigmas` about the inputs `row`.

    Other tasks run between two inputs. Raise `ModelError` if a row cannot be predicted.
    """
    service = PredictionService(predictor)
    variances = np.zeros(len(predictor.output_names))
    for index, sigma in enumerate(input_sigmas):
        if sigma:
            variances += await service.run_query(partial(_compute_variances, row, index, sigma))
            await asyncio.sleep(0)
    return dict(zip(predictor.output_names, np.sqrt(variances).tolist(), strict=True))


def _compute_variances(row: Sequence[float], index: int, sigma: float, predictor: Predictor) -> FloatArray:
    """Return the variances [outputs] for a normal error `sigma` of the input `index`, to second order."""
    below, center, above = (
        np.array(predictor.predict_map_estimate([*row[:index], row[index] + shift, *row[index + 1 :]])[0])
        for shift in (-sigma, 0.0, sigma)
    )
    variances: FloatArray = ((above - below) / 2) ** 2 + (above + below - 2 * center) ** 2 / 2
    return variances
