"""Mapping of variables to the columns of a table, with conversion to the variables' units."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Protocol

from .errors import BeamtwinError, format_suggestion
from .variables import Column

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from .array_types import FloatArray

log = logging.getLogger(__name__)

BLOCK_ROWS = 4096  # a table is filled in blocks that fit the CPU cache
MISSING_VALUE_TOKENS = ("", "nan", "na", "n/a", "#n/a", "null", "none")


class VariableLike(Protocol):
    """A variable from a config or a model manifest."""

    @property
    def column(self) -> Column | None: ...

    @property
    def pvs(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class ArrayColumn:
    """A column with an array in each row. `rows` is an array, or a dataset that is read lazily when sliced."""

    rows: Any
    shape: tuple[int, ...]  # of one row, which may be stored flattened
    column: Column

    @property
    def row_count(self) -> int:
        return len(self.rows)

    def read_rows(self, row_slice: slice, selection: Any = slice(None)) -> NDArray[Any]:
        """Return the rows at `selection` within `row_slice`, as [rows, *shape], with scale and offset applied."""
        values: NDArray[Any] = self.rows[row_slice][selection].reshape(-1, *self.shape)
        if (self.column.scale, self.column.offset) != (1, 0):
            values = values.astype(float) * self.column.scale + self.column.offset
        return values


def stack_columns(columns: Collection[ArrayLike], row_count: int) -> FloatArray:
    """Return `columns` as one array [row_count, columns]. Scalar columns are broadcast."""
    import numpy as np  # deferred, so that loading a config does not import numpy

    rows = np.empty((row_count, len(columns)))
    for start in range(0, row_count, BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        for index, column in enumerate(map(np.asarray, columns)):
            rows[block, index] = column[block] if column.size == row_count > 1 else column
    return rows


def normalize_header(header: object) -> str:
    """Return `header` case-folded and with whitespace collapsed, for comparison."""
    return " ".join(str(header).split()).casefold()


class TableColumns:
    """The columns of one table, by header. `read_column` returns a column's numbers, with NaN for missing values.

    `arrays` maps each header that has an array per row to its rows. `read_cells` returns a column as an Arrow array,
    for columns that may hold text or timestamps.
    """

    def __init__(
        self,
        source: str,
        headers: Iterable[Any],
        row_count: int,
        read_column: Callable[[Any], FloatArray],
        arrays: Mapping[Any, Any] | None = None,
        read_cells: Callable[[Any], Any] | None = None,
    ) -> None:
        self.source = source
        self.headers = list(headers)
        self.row_count = row_count
        self.arrays = arrays or {}
        self.read_cells = read_cells
        self.in_pv_units = False  # if True, a column with a variable's name needs no conversion
        self._read_column = read_column
        self._headers_by_key: dict[str, list[Any]] = {}
        for header in self.headers:
            self._headers_by_key.setdefault(normalize_header(header), []).append(header)

    def find_header(self, requested: str) -> Any | None:
        """Return the header that equals `requested`, ignoring case and extra whitespace, or None."""
        matches = self._headers_by_key.get(normalize_header(requested), [])
        if len(matches) > 1:
            matches = [header for header in matches if str(header).strip() == requested] or matches
        if len(matches) > 1:
            raise BeamtwinError(f"{self.source}: {len(matches)} columns are called '{requested}'; rename or drop one")
        return matches[0] if matches else None

    def read_numbers(self, header: Any) -> FloatArray:
        """Return the scalar column `header` [rows], unconverted."""
        if header in self.arrays and math.prod(shape := self.arrays[header].shape[1:]) != 1:
            raise BeamtwinError(
                f"{self.source}: '{header}' has an array of {list(shape)} in each row, not a scalar; "
                "give its variable that `shape`"
            )
        values = self._read_column(header).reshape(-1)
        self._check_row_count(header, len(values))
        return values

    def _check_row_count(self, header: Any, row_count: int) -> None:
        if row_count != self.row_count:
            raise BeamtwinError(
                f"{self.source}: '{header}' has {row_count} rows, and others have {self.row_count}; "
                "all columns must have the same length"
            )

    def find_array(self, name: str, variable: VariableLike, shape: tuple[int, ...]) -> ArrayColumn | None:
        """Return the column of array variable `name`, whose rows must have `shape`, or None. See `find_column`."""
        if (match := self.find_column(name, variable)) is None:
            return None
        header, column = match
        row_shape = self.arrays[header].shape[1:] if header in self.arrays else ()
        if row_shape not in (shape, (math.prod(shape),)):
            content = f"an array of {list(row_shape)}" if row_shape else "one value"
            raise BeamtwinError(
                f"{self.source}: '{header}' has {content} in each row, and {name} has the shape {list(shape)}"
                + ("" if row_shape else "; arrays are read from HDF5 and NPZ files")
            )
        self._check_row_count(header, len(self.arrays[header]))
        return ArrayColumn(self.arrays[header], shape, column)

    def require_array(self, name: str, variable: VariableLike, shape: tuple[int, ...]) -> ArrayColumn:
        """Return the result of `find_array`, and raise BeamtwinError if there is no such column."""
        if (array_column := self.find_array(name, variable, shape)) is None:
            raise self.make_missing_error(name, variable)
        return array_column

    def find_column(self, name: str, variable: VariableLike) -> tuple[Any, Column] | None:
        """Return the header and the unit conversion for variable `name`, or None.

        The variable's `column` is tried first, with its conversion; then its name and PV names, unconverted.
        """
        candidates = _list_candidate_columns(name, variable)
        if self.in_pv_units:
            candidates.insert(0, _make_identity_column(name))
        for column in candidates:
            if (header := self.find_header(column.name)) is not None:
                # An exact match takes precedence: header `b` is variable b, unconverted, even if its column is `B`.
                exact_matches = (other for other in candidates if other.name == str(header).strip())
                return header, next(exact_matches, column)
        return None

    def read_values(self, name: str, variable: VariableLike) -> FloatArray | None:
        """Return the values [rows] of variable `name` in its own units, or None if `find_column` finds no column."""
        if (match := self.find_column(name, variable)) is None:
            return None
        header, column = match
        return self.read_numbers(header) * column.scale + column.offset

    def make_missing_error(self, name: str, variable: VariableLike) -> BeamtwinError:
        """Return the error for variable `name` having no column, with the headers that were looked up."""
        candidate_names = list(dict.fromkeys(column.name for column in _list_candidate_columns(name, variable)))
        return BeamtwinError(
            f"{self.source}: no column for '{name}' (looked for {', '.join(candidate_names)}); "
            + format_suggestion(candidate_names[0], map(str, self.headers))
        )

    def read_recorded_inputs(self, variables: Mapping[str, Any]) -> dict[str, FloatArray | float]:
        """Return all inputs of a table of past runs, as `read_inputs` does.

        An input with a PV gets no default: it had an actual value then, which the default would only guess.
        """
        return self.read_inputs(
            variables, {name: None if spec.pvs else spec.default for name, spec in variables.items()}
        )

    def read_inputs(
        self, variables: Mapping[str, VariableLike], defaults: Mapping[str, float | None]
    ) -> dict[str, FloatArray | float]:
        """Return the values [rows] of each of `variables`, or its value in `defaults` if it has no column.

        Raise BeamtwinError if it has no default, or if an unused header looks like a misspelling of its column.
        """
        values_by_name = {name: self.read_values(name, variable) for name, variable in variables.items()}
        missing_names = [name for name, values in values_by_name.items() if values is None]
        if missing_names:
            used_headers = [match[0] for name in variables if (match := self.find_column(name, variables[name]))]
            unused_headers = [normalize_header(header) for header in self.headers if header not in used_headers]
            for name in missing_names:
                expected_header = normalize_header(_list_candidate_columns(name, variables[name])[0].name)
                if (
                    defaults[name] is None
                    or not (used_headers or self.arrays)
                    or _has_similar_header(expected_header, unused_headers)
                ):
                    raise self.make_missing_error(name, variables[name])
            log.info("%s: using the default for %s", self.source, ", ".join(missing_names))
        return {name: (defaults[name] or 0.0) if values is None else values for name, values in values_by_name.items()}


def _has_similar_header(expected_header: str, headers: list[str]) -> bool:
    """Return whether one of `headers` misspells `expected_header` or appends units to it, as "q1 (kV)" does."""
    has_unit_suffix = any(re.match(rf"{re.escape(expected_header)}[\W_]", header) for header in headers)
    return has_unit_suffix or bool(get_close_matches(expected_header, headers, cutoff=0.8))


def _make_identity_column(name: str) -> Column:
    return Column.model_construct(name=name, scale=1.0, offset=0.0)


def list_candidate_headers(variables: Mapping[str, VariableLike]) -> list[str]:
    """Return every header under which one of `variables` may be found."""
    return [column.name for name, spec in variables.items() for column in _list_candidate_columns(name, spec)]


def _list_candidate_columns(name: str, variable: VariableLike) -> list[Column]:
    unconverted = [_make_identity_column(alias) for alias in (name, *variable.pvs)]
    return [variable.column, *unconverted] if variable.column else unconverted
