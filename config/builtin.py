"""Lookup of the built-in machines and their models by name."""

from os import PathLike
from pathlib import Path

MACHINES_DIRECTORY = Path(__file__).parent / "machines"


def list_builtin_machines() -> list[str]:
    """Return the sorted names of the built-in machines."""
    return sorted(path.stem for path in MACHINES_DIRECTORY.glob("*.yaml"))


def resolve_model_directory(model: str | PathLike[str], relative_to: Path = Path()) -> Path:
    """Return the directory of `model`, a path or a built-in name. A model under `relative_to` takes precedence."""
    if str(model) in list_builtin_machines() and not Path(relative_to, model, "model.json").exists():
        return MACHINES_DIRECTORY / model
    return relative_to / model
