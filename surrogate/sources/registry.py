"""The table of model sources. To add one, write its network and its `load` function in one file, and add a line."""

from collections.abc import Callable
from typing import NamedTuple

from beamtwin.config.schema import Config
from beamtwin.storage.manifest import Manifest
from beamtwin.surrogate.networks.base import Network
from beamtwin.surrogate.networks.registry import build_network

from .directory import load_configured_directory
from .parts import ModelParts
from .placeholder import PlaceholderNetwork, create_placeholder
from .user_module import UserModuleNetwork, load_user_module


class ModelSource(NamedTuple):
    """One way in which a config specifies its model."""

    is_selected: Callable[[Config], bool]
    load: Callable[[Config], ModelParts]
    network_class: type[Network] | None = None  # a kind that only this source builds; no model directory can name it


# The first source that a config selects applies.
MODEL_SOURCES = [
    ModelSource(lambda config: bool(config.module), load_user_module, UserModuleNetwork),
    ModelSource(lambda config: not config.has_model, create_placeholder, PlaceholderNetwork),
    ModelSource(lambda config: config.has_model, load_configured_directory),
]


def select_source(config: Config) -> ModelSource:
    """Return the source of the model of `config`."""
    return next(source for source in MODEL_SOURCES if source.is_selected(config))


def rebuild_network(manifest: Manifest) -> Network:
    """Construct the network of a model from any source, without its weights. Never pass a `manifest` from a file."""
    for source in MODEL_SOURCES:
        if source.network_class and source.network_class.kind == manifest.kind:
            return source.network_class(**manifest.architecture)
    return build_network(manifest.kind, manifest.architecture)
