"""The agent on `lebt-phase-space`, with images from a C IOC and from the virtual machine."""

import re

import aioca
import numpy as np
import pytest
import spot_camera
from epics_harness import EpicsHarness, wait_until
from p4p.client.thread import Context
from p4p.nt import NTNDArray
from p4p.server import Server
from p4p.server.thread import SharedPV
from phase_space_ioc import DETUNED_SETTINGS, build_database, put_beam_images, write_config

from beamtwin import load_model
from beamtwin.config.load import load_config
from beamtwin.config.measurements import INVALID_SEVERITY
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.fitting.train import train_model


def wait_for_close_value(harness, pv, expected):
    """Wait until `pv` equals the flattened `expected`, within 1e-3."""
    wait_until(
        lambda: np.allclose(harness.get(pv), np.ravel(expected), rtol=1e-3, atol=1e-3), message=lambda: harness.message
    )


@pytest.fixture(scope="class")
def class_harness(loopback_network, epics_base, tmp_path_factory):
    """Yield a harness with a C IOC that has no images yet, and one agent for a whole test class."""
    with EpicsHarness(loopback_network, tmp_path_factory.mktemp("images")) as harness:
        harness.start_soft_ioc(build_database())
        config_path = write_config(harness.directory, "array_rate: 4")
        config_path.write_text(
            re.sub(r'measured: "[^"]*", ', "", config_path.read_text())
        )  # the IOC has no diagnostics
        harness.start_agent(config_path)
        harness.wait_for_message("INVALID: entrance_")
        assert_predictions_invalid(harness)
        yield harness


@pytest.fixture(scope="class")
def model():
    """Return the model that the agent serves."""
    return load_model("lebt-phase-space")


@pytest.fixture
def inputs(class_harness, model):
    """Put `DETUNED_SETTINGS` and valid images, wait for their prediction, and return those inputs by name."""
    assert class_harness.put("LEBT:Q1:SP", DETUNED_SETTINGS["q1"])
    inputs = DETUNED_SETTINGS | put_beam_images(class_harness, alpha_x=1.4)
    wait_for_predictions(class_harness, model.predict(inputs), "transmission", "end_x_y")
    return inputs


def wait_for_predictions(harness, expected, *names):
    """Wait until the prediction PV of each output in `names` equals its value in `expected`."""
    for name in names:
        wait_for_close_value(harness, f"TWIN:PRED:{name.upper()}", expected[name])


def assert_predictions_invalid(harness):
    """Assert that scalar, image and what-if predictions are NaN and INVALID."""
    assert harness.get("TWIN:TRUST") == "NO_DATA"
    for pv in ("PRED:TRANSMISSION", "PRED:END_X_Y", "WHATIF:PRED:TRANSMISSION"):
        value = harness.get(f"TWIN:{pv}")
        assert value.severity == INVALID_SEVERITY, pv
        assert np.isnan(value).all(), pv


class TestImagesFromCIOC:
    @pytest.fixture
    def harness(self, class_harness):
        return class_harness

    def test_predictions_match_model_over_ca_and_pva(self, harness, model, inputs):
        expected = model.predict(inputs)
        wait_for_predictions(harness, expected, "transmission_q4", "q2_x_xp", "end_xp_y")
        wait_for_close_value(harness, "TWIN:PRED:TRANSMISSION:SIGMA", expected["transmission_sigma"])
        wait_for_close_value(harness, "TWIN:WHATIF:PRED:TRANSMISSION", expected["transmission"])
        assert harness.get("TWIN:TRUST") == "OK"
        assert list(harness.get("TWIN:PRED:END_XP_Y:EXTENT")) == [-40, 40, 33, -20, 20, 33]
        with Context("pva", nt=False) as client:
            image = client.get("TWIN:PRED:END_XP_Y")
            assert list(client.get("TWIN:PRED:END_XP_Y:EXTENT").value) == [-40, 40, 33, -20, 20, 33]
        assert image.getID() == "epics:nt/NTNDArray:1.0"
        assert [dimension.size for dimension in image.dimension] == [33, 33]
        assert {"Dimension0Name": "y", "Dimension1High": 40}.items() <= {
            attribute.name: attribute.value for attribute in image.attribute
        }.items()
        np.testing.assert_allclose(image.value, expected["end_xp_y"].ravel(), rtol=1e-3, atol=1e-3)

    def test_scalars_follow_every_setting_and_images_are_rate_limited(self, harness, model, inputs):
        scalar_updates = harness.monitor("TWIN:PRED:TRANSMISSION")
        image_updates = harness.monitor("TWIN:PRED:END_X_Y")
        for value in np.linspace(6.5, 6.02, 25):
            assert harness.put("LEBT:Q1:SP", value)
        wait_for_predictions(harness, model.predict(inputs | {"q1": 6.02}), "end_x_y")
        assert len(set(scalar_updates)) == 26
        assert len(image_updates) < 13

    def test_invalid_image_invalidates_predictions_until_replaced(self, harness, model, inputs):
        valid_image = inputs["entrance_x_y"].ravel().astype(float)
        for invalid_image, reason in [
            (valid_image[:1024], "LEBT:IMAGE:X_Y has 1024 elements, not 33 x 33 = 1089"),
            (0 * valid_image, "LEBT:IMAGE:X_Y is all zero"),
            (np.array([]), "LEBT:IMAGE:X_Y is empty"),
            (np.where(valid_image > 50, np.nan, valid_image), "LEBT:IMAGE:X_Y has elements that are not finite"),
            (0 * valid_image + 9, "entrance_x_y shows no beam"),
        ]:
            harness.network.run_coroutine(aioca.caput("LEBT:IMAGE:X_Y", invalid_image, wait=True))
            harness.wait_for_message(reason)
            assert_predictions_invalid(harness)
            assert harness.put("TWIN:PROPOSE", 1)
            assert harness.wait_for_outcome() == "FAILED"
        assert harness.put("LEBT:IMAGE:X_Y", 250 * valid_image)
        wait_for_predictions(harness, model.predict(inputs), "transmission", "end_x_y")

    def test_faulty_image_lowers_trust_with_its_cause_and_widens_sigma(self, harness):
        image = put_beam_images(harness, alpha_x=1.4, beta_x=1.4, centroid_x=1.5)["entrance_x_xp"].astype(float)
        for faulty_image, cause in [
            (image.T, "transposed"),
            (image[::-1], "flipped"),
            (image.clip(max=30), "saturated"),
        ]:
            assert harness.put("LEBT:IMAGE:X_XP", faulty_image.ravel())
            harness.wait_for_message(f"entrance_x_xp seems {cause}")
            assert harness.get("TWIN:TRUST") == "SUSPECT"
            wait_until(lambda: harness.get("TWIN:PRED:TRANSMISSION:SIGMA") > 45)
        assert harness.put("LEBT:IMAGE:X_XP", image.ravel())
        harness.wait_for_value("TWIN:TRUST", "OK")

    def test_frozen_camera_lowers_trust(self, harness, inputs):
        rng = np.random.default_rng(0)
        predictions = harness.monitor("TWIN:PRED:TRANSMISSION")
        for _ in range(8):
            frame = rng.poisson(4 * inputs["entrance_x_xp"]).ravel().astype(float)
            update_count = len(predictions)
            assert harness.put("LEBT:IMAGE:X_XP", frame)
            wait_until(lambda update_count=update_count: len(predictions) > update_count)
        assert harness.get("TWIN:TRUST") == "OK"
        wait_until(lambda: harness.put("LEBT:IMAGE:X_XP", frame) and "entrance_x_xp seems frozen" in harness.message)
        assert harness.get("TWIN:TRUST") == "SUSPECT"

    @pytest.mark.usefixtures("inputs")
    def test_changed_beam_expires_proposal_and_reports_extrapolation(self, harness):
        proposal_id = harness.propose()
        put_beam_images(harness, alpha_x=0, beta_x=1.5, emit_x=0.3, sextupole=150)
        assert not harness.put("TWIN:ACCEPT", proposal_id)
        assert "the beam has changed" in harness.message
        assert harness.wait_for_outcome() == "EXPIRED"
        assert harness.get("TWIN:TRUST") == "EXTRAPOLATING"
        assert harness.get("LEBT:Q1:SP") == DETUNED_SETTINGS["q1"]
        assert harness.get("TWIN:PRED:TRANSMISSION").severity == 1
        harness.propose()
        assert "out of distribution" in harness.message


def test_proposal_raises_virtual_machine_transmission(harness):
    harness.start_machine(write_config(harness.directory), "--detuned")
    harness.start_agent("own.yaml")
    harness.wait_for_value("TWIN:TRUST", "OK")
    initial_transmission = harness.get("LEBT:TRANSMISSION")
    assert harness.get("TWIN:PRED:TRANSMISSION") == pytest.approx(initial_transmission, abs=2.5)
    assert harness.put("TWIN:ACCEPT", harness.propose()), harness.message
    assert harness.wait_for_outcome() == "APPLIED"
    assert initial_transmission < 60 < 95 < harness.get("LEBT:TRANSMISSION")


def test_custom_model_follows_pva_camera_and_rejects_wrong_shape(harness):
    (harness.directory / "own.yaml").write_text(f"{spot_camera.CONFIG}metrics: {{port: 0}}\n")
    config = load_config(harness.directory / "own.yaml")
    table = spot_camera.generate_table(100, 0)
    np.savez(harness.directory / "rows.npz", **table)
    model = train_model(config, load_training_data([harness.directory / "rows.npz"], config), "quick")
    model.save(config.model)
    frame = (600 * table["Camera"][0]).astype(np.uint16)
    camera = SharedPV(nt=NTNDArray(), initial=frame)
    ports = {key: value for key, value in harness.network.get_environment("machine").items() if "_PVA" in key}
    with Server([{"CAM:IMAGE": camera}], conf=ports, useenv=False):
        harness.start_agent("own.yaml")
        wait_for_close_value(harness, "TWIN:PRED:PROFILE", model.predict({"laser": frame})["profile"])
        assert list(harness.get("TWIN:PRED:PROFILE:EXTENT")) == [0, 40, 40]
        camera.post(frame.T.copy())
        harness.wait_for_message("has 20 x 12 elements, not 12 x 20")
        assert harness.get("TWIN:PRED:WIDTH").severity == INVALID_SEVERITY
