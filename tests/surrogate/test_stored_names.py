"""Tests of the translation between the names in a network's code and their stored spelling."""

import json

import pytest
import torch

from beamtwin.surrogate.networks.adapted import AdaptedNetwork
from beamtwin.surrogate.networks.base import Network
from beamtwin.surrogate.networks.component_ensemble import PCABasis
from beamtwin.surrogate.networks.stored_names import translate_architecture
from beamtwin.surrogate.sources.parts import export_tensors


def test_stored_names_apply_only_to_the_declaring_class():
    network = Network()
    network.basis = PCABasis([2], 1)
    for name in ("mean", "lower_bound"):
        network.register_buffer(name, torch.zeros(1))
    assert set(export_tensors(network, {})) == {
        "mean",
        "lower_bound",
        "basis.middle",
        "basis.directions",
        "basis.least",
    }
    assert translate_architecture(Network, {"has_input_correction": True}) == {"has_input_correction": True}


def test_architecture_translation_preserves_order_and_other_keys():
    arguments = {"region": {"center_count": 2, "groups": 1}, "has_input_correction": True, "patch": {"center_count": 3}}
    expected = {"region": {"centres": 2, "groups": 1}, "shifted": True, "patch": {"center_count": 3}}
    assert json.dumps(translate_architecture(AdaptedNetwork, arguments)) == json.dumps(expected)
    assert json.dumps(translate_architecture(AdaptedNetwork, expected)) == json.dumps(arguments)


@pytest.mark.parametrize("architecture", [{}, {"region": 3}])
def test_architecture_translation_leaves_invalid_values_for_the_constructor(architecture):
    assert translate_architecture(AdaptedNetwork, architecture) == architecture
