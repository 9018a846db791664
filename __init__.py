"""The public Python API. Heavy dependencies are imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

# Fills `config.registry` in every process. It is absolute, since pytest also imports this file under another name.
from beamtwin import builtin  # noqa: F401

from .config.errors import BeamtwinError

if TYPE_CHECKING:
    from os import PathLike

    from .surrogate.model import Model

__all__ = ["BeamtwinError", "load_model"]


def load_model(model: str | PathLike[str], device: str = "auto") -> Model:
    """Load `model` (a model directory, built-in machine or YAML config) onto `device`: "auto", "cpu" or "cuda"."""
    from .config.builtin import resolve_model_directory
    from .storage.model_directory import read_manifest

    if (directory := resolve_model_directory(model)).is_dir() or directory.suffix not in (".yaml", ".yml"):
        read_manifest(directory)  # fail before the slow import of torch
        from .surrogate.model import Model

        return Model.from_directory(directory, device)
    from .config.load import load_config
    from .storage.model_resolution import resolve_current_model

    config = resolve_current_model(load_config(model), required=True)
    from .surrogate.configured_model import load_configured_model

    return load_configured_model(config.model_copy(update={"device": device}))
