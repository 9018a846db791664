"""Limits on the nesting depth and the alias expansion of a YAML document."""

from __future__ import annotations

import math
from typing import Any

import yaml


class YamlLimits:
    """Checks the parser events of one document, before its aliases are expanded or its nesting exhausts the stack."""

    def __init__(self, max_depth: int, max_aliased_values: int) -> None:
        self._max_depth = max_depth
        self._max_aliased_values = max_aliased_values
        self.value_count = 0.0  # with aliases expanded
        self._aliased_count = 0.0
        self._sizes_by_anchor: dict[str | None, float] = {}
        self._open_collections: list[tuple[str | None, float]] = []  # anchor, and the value count at the start

    def check_event(self, event: Any) -> None:
        """Count the next parser `event`. Raise `yaml.MarkedYAMLError` if it exceeds a limit."""
        if type(event) is yaml.ScalarEvent:
            self.value_count += 1
            if event.anchor:
                self._sizes_by_anchor[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            self._open_collections.append((event.anchor, self.value_count))
            self.value_count += 1
            self._sizes_by_anchor[event.anchor] = math.inf  # an alias inside its own anchor is recursive
            if len(self._open_collections) > self._max_depth:
                raise _make_error(event, f"nested more than {self._max_depth} deep")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = self._open_collections.pop()
            self._sizes_by_anchor[anchor] = self.value_count - start_count
        elif isinstance(event, yaml.AliasEvent):
            if (size := self._sizes_by_anchor.get(event.anchor)) is None:
                raise _make_error(event, f"found undefined alias {event.anchor!r}")
            self.value_count += size
            self._aliased_count += size
            if self._aliased_count > self._max_aliased_values:
                raise _make_error(event, f"aliases expand to more than {self._max_aliased_values:,} values")


def _make_error(event: Any, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=event.start_mark)
