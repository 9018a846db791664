"""Construction of a network from its registered kind."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.registry import MODEL_KINDS

from .base import Network
from .stored_names import translate_architecture


def build_network(kind: str, architecture: Mapping[str, Any]) -> Network:
    """Construct a network of `kind` from a manifest's `architecture`, without trained weights."""
    if kind not in MODEL_KINDS:
        raise BeamtwinError(f"this release has no '{kind}' network; upgrade beamtwin")
    network_class: type[Network] = resolve_name(MODEL_KINDS[kind])
    return network_class(**translate_architecture(network_class, architecture))
