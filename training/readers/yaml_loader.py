"""Load large YAML files quickly. Scalars stay strings and tags are ignored, so no code can run."""

from __future__ import annotations

from collections import Counter
from typing import Any

from beamtwin.config.errors import BeamtwinError

MAX_YAML_BYTES = 64 * 2**20
MAX_DEPTH = 64
MAX_ALIASED_VALUES = 5_000_000  # in total, after alias expansion


def load_untyped_yaml(source: str, content: bytes) -> Any:
    """Parse `content` from libyaml's event stream, since its composer overflows the stack on deep nesting."""
    import yaml

    if len(content) > MAX_YAML_BYTES:
        raise BeamtwinError(f"{source}: exceeds the YAML size limit of {MAX_YAML_BYTES // 2**20} MiB")
    try:
        return _compose_document(source, yaml.CBaseLoader(content))
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BeamtwinError(f"{source}{line}: {error.problem}") from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise BeamtwinError(f"{source}: not readable as YAML in UTF-8: {error}") from error


def _compose_document(source: str, parser: Any) -> Any:
    import yaml

    from beamtwin.config.yaml_limits import YamlLimits

    limits = YamlLimits(MAX_DEPTH, MAX_ALIASED_VALUES)
    items: list[Any] = []  # of the innermost open collection; a mapping's keys and values alternate
    stack: list[tuple[list[Any], Any]] = []
    anchors: dict[str | None, Any] = {}
    for event in iter(parser.get_event, None):
        if type(event) is yaml.ScalarEvent and not event.anchor:  # nearly all events; a call would cost 10 % more
            limits.value_count += 1
            items.append(event.value)
            continue
        limits.check_event(event)
        if type(event) is yaml.ScalarEvent:
            items.append(event.value)
            anchors[event.anchor] = event.value
        elif isinstance(event, yaml.CollectionStartEvent):
            stack.append((items, event))
            items = []
        elif isinstance(event, yaml.CollectionEndEvent):
            parent_items, start_event = stack.pop()
            value = _build_mapping(source, items, start_event) if isinstance(event, yaml.MappingEndEvent) else items
            items = parent_items
            items.append(value)
            anchors[start_event.anchor] = value
        elif isinstance(event, yaml.AliasEvent):
            items.append(anchors[event.anchor])
    if len(items) > 1:
        raise BeamtwinError(f"{source}: expected one YAML document per file, got {len(items)}")
    return items[0] if items else None


def _build_mapping(source: str, items: list[Any], start_event: Any) -> dict[str, Any]:
    """Return the mapping of the alternating keys and values in `items`. A repeated key is an error."""
    keys = [key if isinstance(key, str) else str(id(key)) for key in items[::2]]
    mapping = dict(zip(keys, items[1::2], strict=True))
    if len(mapping) < len(keys):
        duplicate = next(key for key, count in Counter(keys).items() if count > 1)
        raise BeamtwinError(
            f"{source}:{start_event.start_mark.line + 1}: "
            f"duplicate key '{duplicate[:40]}' in the mapping that starts here; remove or rename one"
        )
    return mapping
