"""Loading and validation of YAML config files, with errors reported by line and key."""

from __future__ import annotations

import re
from collections.abc import Sequence
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import Any, ClassVar

import platformdirs
import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from .builtin import MACHINES_DIRECTORY, list_builtin_machines, resolve_model_directory
from .errors import BeamtwinError
from .pvs import check_pv_names
from .schema import Config
from .section import ConfigKeyError
from .yaml_limits import YamlLimits

MAX_CONFIG_BYTES = 1_000_000
MAX_NESTING_DEPTH = 32
MAX_ALIASED_VALUES = 1_000_000  # in total, after alias expansion
MAX_REPORTED_ERRORS = 10
# Matches a PV name such as SR:C01-MG{PS:QH1A}I:Sp1-SP or {SYS}:X, whose brace YAML would parse as a flow mapping.
_NAME_CHARACTER = r"(?:[\w.+/<>;$()-]|:(?![\s,\[\]}\0]))"
_BRACED_GROUP = r"\{[\w:.+-]+\}"
BRACED_PV_PATTERN = re.compile(
    rf"(?!{_BRACED_GROUP}(?!{_NAME_CHARACTER}|\{{)){_NAME_CHARACTER}*+(?:{_BRACED_GROUP}{_NAME_CHARACTER}*+)++"
)


class _ConfigLoader(yaml.SafeLoader):
    """A YAML loader that leaves scalar conversion to the schema: YAML 1.1 misreads `on`, `010`, `1:30` and `1e-6`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._limits = YamlLimits(MAX_NESTING_DEPTH, MAX_ALIASED_VALUES)

    def fetch_flow_mapping_start(self) -> None:
        if not self._fetch_braced_name():
            super().fetch_flow_mapping_start()

    def fetch_plain(self) -> None:
        if not (self.flow_level and self._fetch_braced_name()):
            super().fetch_plain()

    def _fetch_braced_name(self: Any) -> bool:
        if name := BRACED_PV_PATTERN.match(self.buffer, self.pointer):
            self.save_possible_simple_key()
            self.allow_simple_key = False
            start = self.get_mark()
            self.forward(len(name[0]))
            self.tokens.append(yaml.ScalarToken(name[0], False, start, self.get_mark(), '"'))
        return bool(name)

    def get_event(self) -> Any:
        event = super().get_event()  # type: ignore[no-untyped-call]
        self._limits.check_event(event)
        return event

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen_keys:
                message = f"'{key.value}' is given twice; remove or rename one"
                raise yaml.MarkedYAMLError(problem=message, problem_mark=key.start_mark)
            seen_keys.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return node


def load_config(config: str | PathLike[str], state: Path | None = None) -> Config:
    """Load `config`, a YAML path or the name of a built-in machine. `state` overrides its state directory."""
    path = Path(config)
    if str(config) in list_builtin_machines() and not path.is_file():
        path = MACHINES_DIRECTORY / f"{config}.yaml"
        state = state or platformdirs.user_data_path("beamtwin") / config
    elif not path.is_file():
        raise BeamtwinError(f"{path}: no such file; give a YAML file or one of: {', '.join(list_builtin_machines())}")
    return _read_config_file(path).model_copy(update={"state": state} if state else {})


def _read_config_file(path: Path) -> Config:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise BeamtwinError(f"{path}: larger than the config size limit of {MAX_CONFIG_BYTES:,} bytes")
    return parse_config(path.read_bytes(), path)


def parse_config(text: bytes, path: Path) -> Config:
    """Parse and validate the YAML `text` of the file at `path`. Relative paths are resolved against its directory."""
    try:
        raw = yaml.load(text, _ConfigLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f" ({error.context})" if error.context else ""
        hint = '; indent with spaces, and quote text such as "%"' if "cannot start" in str(error.problem) else ""
        raise BeamtwinError(f"{path}{line}: {error.problem}{context}{hint}") from error
    except (yaml.YAMLError, RecursionError, ValueError, KeyError, AttributeError) as error:
        raise BeamtwinError(f"{path}: not readable as YAML in UTF-8: {error}") from error
    if not isinstance(raw, dict):
        raise BeamtwinError(f"{path}: expected `inputs:` and `outputs:`; `beamtwin init` writes a template")
    raw = {key: value for key, value in raw.items() if key != "model" or value is not None}
    try:
        config = Config.model_validate({"name": path.stem, **raw})
    except ValidationError as error:
        root = yaml.compose(text, _ConfigLoader)
        messages = [_format_validation_error(details, path, root) for details in error.errors()[:MAX_REPORTED_ERRORS]]
        raise BeamtwinError("\n".join(messages)) from error
    if (key := config.untrained_source_key) and "model" in raw:
        raise BeamtwinError(f"{path}: {key}: cannot be combined with `model`; remove one of the two")
    config._path = path
    config._has_explicit_model = "model" in raw
    check_pv_names(config)
    directory = path.absolute().parent
    paths = {
        "model": resolve_model_directory(Path(expanduser(config.model)), directory),
        "state": directory / expanduser(config.state),
        "cell_table": config.cell_table and directory / expanduser(config.cell_table),
    }
    return config.model_copy(update=paths)


def _format_validation_error(details: ErrorDetails, path: Path, root: yaml.Node | None) -> str:
    key = [part for part in details["loc"] if part != "[key]"]
    if key and key[0] in ("array_inputs", "array_outputs"):  # the file lists these under `inputs` and `outputs`
        key[0] = str(key[0]).removeprefix("array_")
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, ConfigKeyError):
        key.extend(cause.key)
    if cause is not None:
        message = str(cause)
    elif details["type"] == "missing":
        message = "missing; add this key"
    elif details["type"] in ("model_type", "dict_type"):
        message = "expected `key: value` pairs here"
    elif details["type"] == "tuple_type":
        message = "expected a list, as [first, second]"
    else:
        value = details["input"]
        message = details["msg"].replace("Input should", "should", 1)
        message += f" (it is {value[:60]!r})" if isinstance(value, str) else ""
    return f"{path}:{_find_key_line(key, root)}: {'.'.join(map(str, key))}: {message}"


def _find_key_line(key: Sequence[str | int], node: Any) -> int:
    """Return the 1-based line number of the longest prefix of the path `key` that exists under the YAML `node`."""
    line = node.start_mark.line
    for part in key:
        children = node.value if isinstance(node, yaml.MappingNode) else []
        entry = next(((name, child) for name, child in children if name.value == part), None)
        if entry is None:
            break
        line = entry[0].start_mark.line
        node = entry[1]
    return int(line) + 1
