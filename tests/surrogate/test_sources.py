"""Contract tests that a model from every source passes, and tests of latent parameters with a source of their own."""

import copy
import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
import toy_machine

from beamtwin import BeamtwinError, load_model
from beamtwin.config.load import load_config
from beamtwin.surrogate.configured_model import load_configured_model
from beamtwin.surrogate.inference.session import InferenceSession
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.base import NormalPrior
from beamtwin.surrogate.sources import registry, user_module
from beamtwin.surrogate.sources.untrained import UntrainedNetwork, load_untrained
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.fitting.ensemble_fit import TrainingJob
from beamtwin.training.retraining.fine_tuning import fine_tune

INPUT_NAMES = ["a", "b", "source"]
ROWS = np.array([[0.1, 4.0, 9.0], [-0.5, 2.0, 11.0], [0.7, 8.0, 10.0]])
OUTPUTS_WITH_SIGMA = {
    "directory": ["spot", "halo"],
    "adapted": ["spot", "halo"],
    "module": [],
    "placeholder": [],
    "latent": ["spot"],
}


class ToyModule(torch.nn.Module):
    """A user's module that returns no sigma."""

    def forward(self, rows):
        return torch.stack([toy_machine.compute_spot(*rows.T), rows[:, 0] * rows[:, 1]], dim=1)


class LatentNetwork(UntrainedNetwork):
    """spot = gain * source * (a - offset)² with a sigma of 0.1, and halo = b + offset with an unknown sigma."""

    kind = "latent"

    def get_latent_priors(self):
        return {"offset": NormalPrior(0.25, 0.1), "gain": NormalPrior(2.0, 0.5)}

    def compute_outputs(self, rows):
        a, b, source, offset, gain = rows.unbind(1)
        mean = torch.stack([gain * source * (a - offset).square(), b + offset], dim=1)
        return mean, torch.stack([torch.full_like(a, 0.1), torch.zeros_like(a)], dim=1)


def load_latent_network(config):
    """Load `LatentNetwork` for `config`."""
    return load_untrained(config, "latent", "latent", LatentNetwork, {"output_count": 2})


LATENT_SOURCE = registry.ModelSource(lambda config: config.name == "latent", load_latent_network, LatentNetwork)


@pytest.fixture(scope="module")
def configs(toy_model, tmp_path_factory):
    """Yield a config of the toy machine for each source, with `LATENT_SOURCE` and `ToyModule` installed."""
    directory = tmp_path_factory.mktemp("sources")
    trained = load_config(toy_machine.write_config(directory, toy_model, {"device": "cpu"}))
    table = np.column_stack(list(toy_machine.generate_table(14, 1).values()))
    measurements = Dataset(table[:, :3], 1.2 * table[:, 3:], ())
    job = TrainingJob(trained, "quick", 0, float)
    fine_tune(job, load_model(toy_model, "cpu"), measurements).save(directory / "adapted")
    (directory / "placeholder.yaml").write_text(toy_machine.format_config())
    with (
        patch.object(registry, "MODEL_SOURCES", [LATENT_SOURCE, *registry.MODEL_SOURCES]),
        patch.object(user_module, "load_entry_point", return_value=ToyModule),
    ):
        yield {
            "directory": trained,
            "adapted": trained.model_copy(update={"model": directory / "adapted"}),
            "module": toy_machine.create_config({"module": "toy", "device": "cpu"}),
            "placeholder": load_config(directory / "placeholder.yaml"),
            "latent": toy_machine.create_config({"name": "latent", "device": "cpu"}),
        }


@pytest.fixture(params=OUTPUTS_WITH_SIGMA)
def source_name(request):
    """Return each key of `configs` in turn."""
    return request.param


@pytest.fixture
def model(configs, source_name):
    """Return the model of each source in turn."""
    return load_configured_model(configs[source_name])


@pytest.fixture
def latent_model(configs):
    """Return the model of `LATENT_SOURCE`."""
    return load_configured_model(configs["latent"])


def test_contract_tests_cover_every_source(configs):
    assert {registry.select_source(configs[name]) for name in OUTPUTS_WITH_SIGMA} == set(registry.MODEL_SOURCES)


def test_named_batch_and_single_row_predictions_agree(model):
    assert list(model.manifest.inputs) == INPUT_NAMES
    means, sigmas = model.predict_rows(ROWS)
    columns = dict(reversed(list(zip(INPUT_NAMES, ROWS.T, strict=True))))
    sigmas = np.where(list(map(model.has_sigma, model.manifest.outputs)), sigmas, np.nan)
    expected = {"spot": means[:, 0], "spot_sigma": sigmas[:, 0], "halo": means[:, 1], "halo_sigma": sigmas[:, 1]}
    np.testing.assert_equal(model.predict(columns), expected)
    for index in range(len(ROWS)):
        single_row = model.predict({name: column[index] for name, column in columns.items()})
        expected_row = {key: column[index] for key, column in expected.items()}
        assert single_row == pytest.approx(expected_row, 1e-3, 1e-5, nan_ok=True)


def test_non_finite_row_predicts_nan(model):
    predicted = np.hstack(model.predict_rows(np.array([ROWS[0], [np.nan, 4.0, 9.0]])))
    assert np.isfinite(predicted[0]).all()
    assert np.isnan(predicted[1]).all()


def test_gradients_match_finite_differences(model):
    jacobian = torch.autograd.functional.jacobian(lambda row: model.forward(row[None])[0][0], torch.tensor(ROWS[0]))
    above, below = (model.predict_rows(ROWS[0] + step * np.eye(3))[0] for step in (0.002, -0.002))
    np.testing.assert_allclose(jacobian.T, (above - below) / 0.004, rtol=0.02, atol=2e-3)


def test_model_declares_which_sigmas_are_known(model, source_name):
    assert list(filter(model.has_sigma, model.manifest.outputs)) == OUTPUTS_WITH_SIGMA[source_name]
    assert model.is_placeholder == (source_name == "placeholder")
    assert (model.predict_rows(ROWS)[1] > 0).all() != model.is_placeholder


def test_copy_from_tensors_has_same_predictions_and_declarations(model, source_name):
    duplicate = Model.from_tensors(*pickle.loads(pickle.dumps((model.manifest, model.export_tensors()))), "cpu")
    np.testing.assert_array_equal(duplicate.predict_rows(ROWS), model.predict_rows(ROWS))
    assert list(filter(duplicate.has_sigma, model.manifest.outputs)) == OUTPUTS_WITH_SIGMA[source_name]
    assert list(duplicate.latent_priors) == (["offset", "gain"] if source_name == "latent" else [])


def test_only_trained_models_can_be_saved(model, source_name, tmp_path):
    if source_name in ("directory", "adapted"):
        model.save(tmp_path / "model")
        reloaded = load_model(tmp_path / "model", "cpu")
        np.testing.assert_array_equal(reloaded.predict_rows(ROWS), model.predict_rows(ROWS))
    else:
        with pytest.raises(BeamtwinError, match="only a registered model kind"):
            model.save(tmp_path / "model")


def test_latents_have_prior_means_until_bound(latent_model):
    row = {"a": 1.0, "b": 4.0, "source": 8.0}
    bound = latent_model.bind_latents({"offset": -1.0})
    for model, expected in [(latent_model, [9, 4.25]), (bound, [64, 3]), (bound.bind_latents({"gain": 1}), [32, 3])]:
        predicted = model.predict(row)
        assert [predicted["spot"], predicted["halo"]] == pytest.approx(expected)
        assert model.predict_rows(np.array([[*row.values()]]))[0][0] == pytest.approx(expected)


def test_bind_latents_rejects_unknown_name(latent_model):
    with pytest.raises(BeamtwinError, match="'ofset' is not a latent parameter; did you mean 'offset'"):
        latent_model.bind_latents({"ofset": 0})


def test_forward_is_differentiable_in_latents_of_each_row(latent_model):
    latents = torch.tensor([[0.0, 1.0], [0.5, 3.0], [-0.2, 2.0]], dtype=torch.float64, requires_grad=True)
    latent_model.forward(torch.tensor(ROWS), latents)[0][:, 0].sum().backward()
    a, _, source = ROWS.T
    offset, gain = latents.detach().numpy().T
    np.testing.assert_allclose(latents.grad.T, [-2 * gain * source * (a - offset), source * (a - offset) ** 2])


def test_session_replays_with_latents_of_each_row(latent_model):
    session = InferenceSession(latent_model, row_count=2)
    session.rows[:] = 1, 4, 8
    session.latents[1] = -1, 1
    np.testing.assert_allclose(session.replay()[0], [[9, 4.25], [32, 3]])


def test_adapted_network_shifts_inputs_and_preserves_latents_of_its_base(configs, latent_model):
    adapted = load_configured_model(configs["adapted"])
    network = copy.deepcopy(adapted.network)
    network.base = latent_model.network
    network.has_input_correction = True
    network.gains.fill_(1)
    network.offsets.fill_(0.5)
    network.region.group_membership.zero_()  # The patch acts nowhere.
    model = Model(adapted.manifest, network, adapted.sample).bind_latents({"offset": -1.0})
    predicted = model.predict({"a": 0.5, "b": 3.5, "source": 7.5})
    assert [predicted["spot"], predicted["halo"]] == pytest.approx([64, 3])
