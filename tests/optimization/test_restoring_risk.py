"""The risk limit while a predicted constraint is violated."""

from types import SimpleNamespace

import pytest
import torch

from beamtwin.calibration.calibrated_model import PosteriorPrediction
from beamtwin.config.schema import Constraint, Objective
from beamtwin.optimization.candidate_evaluator import CandidateEvaluator, SearchBox
from beamtwin.optimization.exploration import MAX_LOSS_OF_VALUE, RISK_SIGMAS, list_acquisitions
from beamtwin.optimization.move_search import search_move
from beamtwin.optimization.objectives import ObjectiveSet

SCORES = torch.special.ndtri((torch.arange(33.0).double() + 0.625) / 33.25)


def search_restoring_move(slope_means, slope_sigmas):
    """Return the move [x, y] from 0 that restores x + y >= 0.5, for a cost of 1 with uncertain slopes in x and y."""
    slopes = SCORES.new_tensor(slope_means) + SCORES[:, None] * SCORES.new_tensor(slope_sigmas)

    def predict_rows(rows, sample_count=None):
        costs = 1 + rows.abs() @ slopes[:sample_count].T
        samples = torch.stack([costs, rows.sum(1, keepdim=True).expand_as(costs)], 2)
        sigma = torch.full_like(samples[:, 0], 1e-4)
        return PosteriorPrediction(samples.mean(1), sigma, samples, sigma)

    objective_set = ObjectiveSet(
        {"cost": Objective.model_validate("minimize")},
        {"total": Constraint(min=0.5)},
        {"cost": 1, "total": 1},
        torch.device("cpu"),
        {"cost": 0.002},
    )
    ones = torch.ones(2, dtype=torch.float64)
    evaluator = CandidateEvaluator(predict_rows, objective_set, SearchBox(0 * ones, 0 * ones, ones, 0 * ones))
    correction = SimpleNamespace(relative_residual=[0.0, 0.0], setting_count=3)
    acquisitions = list_acquisitions(evaluator, correction, torch.stack([0 * ones, ones]))
    moves = (search_move(evaluator.with_acquisition(acquisition)) for acquisition in acquisitions)
    return next(move for move in moves if move is not None).tolist()


def test_certain_cost_does_not_limit_restoring_move():
    assert sum(search_restoring_move([1.0, 1.0], [0.0, 0.0])) == pytest.approx(0.5, abs=0.03)


def test_restoring_move_avoids_risky_knob():
    x, y = search_restoring_move([0.1, 0.3], [1.0, 0.0])
    assert RISK_SIGMAS * x <= MAX_LOSS_OF_VALUE
    assert x + y >= 0.5


@pytest.mark.parametrize("slope_sigma", [0.3, 3.0])
def test_risky_restoring_move_is_shortened(slope_sigma):
    assert 0 < sum(search_restoring_move([0.1, 0.1], [slope_sigma] * 2)) < 0.12
