"""The model source for a directory that `train` or `retrain` wrote. It loads only registered network kinds."""

from pathlib import Path

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.model_directory import check_model, read_manifest, read_tensors
from beamtwin.surrogate.networks.base import Network
from beamtwin.surrogate.networks.registry import build_network

from .parts import ModelParts, restore_parts


def load_directory(directory: Path, device: str) -> ModelParts:
    """Load the model in `directory` onto `device`."""
    manifest = read_manifest(directory)

    def create_network() -> Network:
        try:
            return build_network(manifest.kind, manifest.architecture)
        except BeamtwinError as error:
            raise BeamtwinError(f"{directory}: {error}") from error

    tensors = read_tensors(directory, manifest)
    try:
        return restore_parts(create_network, manifest, tensors, device)
    except (TypeError, ValueError, MemoryError) as error:
        cause = error.__cause__ or error
        first_line = str(cause).strip().partition("\n")[0]
        raise BeamtwinError(
            f"{directory}: the model cannot be loaded ({type(cause).__name__}: {first_line:.300}); "
            "if model.json does not match the tensors, restore it, or train another"
        ) from error


def load_configured_directory(config: Config) -> ModelParts:
    """Load the `model` of `config`, after checking that they are compatible."""
    check_model(config)
    return load_directory(config.model, config.device)
