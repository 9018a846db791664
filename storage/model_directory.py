"""Read and atomically write a model directory: `model.json` and one safetensors file.

The tensor file is named after its hash, so replacing `model.json` switches the whole model atomically.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray
from pydantic import ValidationError

from beamtwin.config.builtin import list_builtin_machines
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.osutil.atomic_write import ensure_writable_directory, write_directory

from .compatibility import check_compatibility
from .format_versions import NewerFormatError, check_format_version
from .manifest import Manifest, StoredSchema

MANIFEST_FILENAME = "model.json"


def _get_tensors_filename(manifest: Manifest) -> str:
    return f"tensors-{manifest.tensors_sha256[:12]}.safetensors"


def read_manifest(directory: Path) -> Manifest:
    """Read and validate the manifest in `directory`."""
    path = directory / MANIFEST_FILENAME
    if not path.is_file():
        raise BeamtwinError(
            f"{directory}: no model here; make one with `beamtwin train`, "
            f"or name a built-in one ({', '.join(list_builtin_machines())})"
        )
    return read_versioned_json(path, "model", Manifest)


def read_versioned_json[Schema: StoredSchema](path: Path, format_name: str, schema: type[Schema]) -> Schema:
    """Read `path` as `schema`. Raise `BeamtwinError` if it is invalid, or a newer version of `format_name`."""
    try:
        raw = json.loads(path.read_bytes())
        _check_file_version(path, format_name, raw)
        return schema.model_validate(raw)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        raise BeamtwinError(f"{path}: damaged ({key}: {first_error['msg']}); restore it, or train another") from error
    except (ValueError, RecursionError) as error:
        raise BeamtwinError(f"{path}: damaged ({error}); restore it, or train another") from error


def _check_file_version(path: Path, format_name: str, raw: object) -> None:
    try:
        check_format_version(format_name, raw.get("format") if isinstance(raw, dict) else None)
    except NewerFormatError as error:
        raise BeamtwinError(f"{path}: {error}") from error


def read_tensors(directory: Path, manifest: Manifest) -> dict[str, NDArray[Any]]:
    """Read the tensors of `manifest` from `directory`, and verify their SHA-256 hash."""
    path = directory / _get_tensors_filename(manifest)
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != manifest.tensors_sha256:
        raise BeamtwinError(f"{path}: missing or damaged; restore it, or train another")
    return safetensors.numpy.load(content)


def check_writable(directory: Path) -> None:
    """Raise unless `directory` is writable, and is absent, empty or a model directory of a supported format."""
    manifest_path = directory / MANIFEST_FILENAME
    content = manifest_path.read_bytes() if manifest_path.is_file() else b""
    if b'"tensors_sha256"' in content:  # other programs also write a model.json
        with suppress(ValueError, RecursionError):  # a damaged manifest may be replaced
            _check_file_version(manifest_path, "model", json.loads(content))
    elif directory.is_file() or (directory.is_dir() and any(directory.iterdir())):
        raise BeamtwinError(f"{directory}: exists and is not a model directory; choose another name")
    ensure_writable_directory(directory if directory.is_dir() else directory.absolute().parent)


def encode_json(document: StoredSchema) -> bytes:
    """Return `document` as indented JSON in UTF-8."""
    return f"{document.model_dump_json(indent=1)}\n".encode()


def write_model(directory: Path, manifest: Manifest, tensors: Mapping[str, NDArray[Any]]) -> Manifest:
    """Write a model to `directory`, and return `manifest` with the hash of `tensors`.

    A crash at any point leaves either the old model or the new one intact.
    """
    check_writable(directory)
    content = safetensors.numpy.save(dict(tensors))
    manifest = manifest.model_copy(update={"tensors_sha256": hashlib.sha256(content).hexdigest()})
    files = {_get_tensors_filename(manifest): content, MANIFEST_FILENAME: encode_json(manifest)}
    write_directory(directory, files)
    for tensors_path in directory.glob("tensors-*.safetensors"):
        if tensors_path.name not in files:
            tensors_path.unlink()
    return manifest


def check_model(config: Config) -> None:
    """Validate the manifest of the model of `config`, without importing torch."""
    if config.untrained_source_key:
        return
    try:
        manifest = read_manifest(config.model)
    except BeamtwinError as error:
        is_missing = config.has_model and not config.model.exists()
        hint = "; or remove `model`, and the agent learns without one" if is_missing else ""
        if config.state in config.model.parents:
            hint = f". It is the promoted one, which `beamtwin models {config.file} rollback` undoes"
        raise BeamtwinError(f"{config.file}: model: {error}{hint}") from error
    check_compatibility(config, manifest)
