"""Translation between the names in a network's code and their spelling in a model directory, which never changes.

A class whose names differ from their stored spelling declares them, and the declaration applies to no other class:

- `stored_attribute_names`, on any module, maps the name of its own buffer, parameter or submodule.
- `stored_argument_names`, on a network, maps the dotted path of a key in its constructor's arguments.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .base import Network


def get_stored_key(module: nn.Module, key: str) -> str:
    """Return the safetensors key for `key` of the `state_dict` of `module`."""
    name, _, child_key = key.partition(".")
    stored_name: str = getattr(module, "stored_attribute_names", {}).get(name, name)
    return f"{stored_name}.{get_stored_key(getattr(module, name), child_key)}" if child_key else stored_name


def translate_architecture(network_class: type[Network], architecture: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the constructor arguments of `network_class` to a manifest's `architecture`, or the reverse.

    The two spellings of a key are swapped, so the constructor rejects a manifest that was written untranslated.
    """
    translated = dict(architecture)
    for path, stored_name in network_class.stored_argument_names.items():
        *parent_keys, name = path.split(".")
        translated = _rename_keys(translated, parent_keys, {name: stored_name, stored_name: name})
    return translated


def _rename_keys(mapping: Mapping[str, Any], parent_keys: list[str], new_names: Mapping[str, str]) -> dict[str, Any]:
    """Return a copy of `mapping` in the same order, with `new_names` applied to the mapping at `parent_keys`."""
    if not parent_keys:
        return {new_names.get(key, key): value for key, value in mapping.items()}
    child = mapping.get(parent_keys[0])
    if not isinstance(child, Mapping):  # a damaged manifest, which the constructor rejects
        return dict(mapping)
    return {**mapping, parent_keys[0]: _rename_keys(child, parent_keys[1:], new_names)}
