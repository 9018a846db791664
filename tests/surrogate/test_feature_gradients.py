"""The gradients of a model with `features`, against finite differences of its predictions."""

import numpy as np
import torch

from beamtwin import load_model
from beamtwin.surrogate.networks.features import FeatureSet


def test_model_gradients_match_finite_differences():
    model = load_model("rfq-design", "cpu")
    rows = np.array([model.sample[name][:12] for name in model.manifest.inputs], np.float64).T.copy()
    steps = np.diag([2e-4 * (spec.range[1] - spec.range[0]) for spec in model.manifest.inputs.values()])
    differences = [(model.predict_rows(rows + step)[0] - model.predict_rows(rows - step)[0]) / 2 for step in steps]
    expected = np.stack(differences, 2)  # [rows, outputs, inputs]
    jacobian = torch.autograd.functional.jacobian(lambda inputs: model.forward(inputs)[0].sum(0), torch.tensor(rows))
    errors = np.linalg.norm(jacobian.numpy().swapaxes(0, 1) @ steps - expected, axis=2)
    # A difference that spans a change of the cell count is not a derivative, so take the median.
    assert np.median(errors / np.linalg.norm(expected, axis=2), 0).max() < 0.02


def test_jacobian_ignores_discontinuities_and_invalid_neighbors():
    class StepFeatures(FeatureSet):
        count = 1

        def __init__(self):
            pass

        def __call__(self, rows):
            return np.where(rows <= 3, 2 * rows + np.floor(rows), np.nan)

    rows = np.array([[0.0], [1.0], [2 - 1e-9], [2.5], [4.0]])
    np.testing.assert_allclose(StepFeatures().compute_jacobian(rows).ravel(), [2, 2, 2, 2, 0], rtol=1e-5)
