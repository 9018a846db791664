"""The observation store: recorded observations, and each context's calibration data, in SQLite."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from beamtwin.config.context_names import migrate_context_name
from beamtwin.config.schema import Config
from beamtwin.config.variables import Measured

from .database import is_missing, open_database, open_read_only, read_database_version, translate_errors

OBSERVATIONS_FILENAME = "observations.sqlite"
GUARDS_FILENAME = "guards.sqlite"  # the same schema, of which only `calibrations` is used
MAX_DATABASE_BYTES = 256 * 2**20  # beyond this, the oldest observations are deleted
DELETE_BATCH_SIZE = 100
READ_BATCH_SIZE = 10_000  # limits how long a reader blocks the agent
MAX_CONTEXT_COUNT = 100  # beyond this, the least recently saved context is deleted
BUSY_TIMEOUT_SECONDS = 5.0

_SCHEMA_SQL = """
CREATE TABLE meanings (number INTEGER PRIMARY KEY, data TEXT NOT NULL UNIQUE);
CREATE TABLE observations (
    number INTEGER PRIMARY KEY, time REAL NOT NULL, context TEXT NOT NULL,
    meanings INTEGER NOT NULL, "values" TEXT NOT NULL
);
CREATE TABLE calibrations (number INTEGER PRIMARY KEY, context TEXT NOT NULL UNIQUE, data TEXT NOT NULL);
"""
_COLUMNS = 'time, context, meanings, "values"'
_USED_BYTES_SQL = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_MEASURED_KEYS = {"pv", "divide_by", "scale", "reduce", "last"}

VariableDefinitions = Mapping[str, Mapping[str, Any]]


def get_variable_definitions(config: Config) -> VariableDefinitions:
    """Return the PV, units, default or scaling of each variable of `config`, under which stored values are valid.

    Definitions are compared for equality. Keys at their defaults are omitted, so a new key invalidates no data.
    """
    definitions: dict[str, Mapping[str, Any]] = {}
    for name, spec in config.inputs.items():
        pv = spec.setpoint or spec.readback
        definitions[name] = {"units": spec.units, **({"pv": pv} if pv else {"default": spec.default})}
    for name, measured in config.observed_outputs.items():
        definitions[name] = get_measured_definition(measured)
    return definitions


def get_measured_definition(measured: Measured) -> dict[str, Any]:
    """Return the PVs and scaling of the diagnostic `measured`, as `get_variable_definitions` does."""
    return measured.model_dump(include=_MEASURED_KEYS, exclude_defaults=True)


class StoredObservation(NamedTuple):
    """One observation, with the definitions of its variables at that time."""

    time: float  # s, Unix
    context: str
    definitions: VariableDefinitions
    values: Mapping[str, float]  # every input, and the outputs that were measured


class Retraction(NamedTuple):
    """The false readings of the output `name`: those from `low` to `high`, taken at `start_time` or later."""

    name: str
    low: float
    high: float
    start_time: float  # s, Unix


class ObservationStoreError(Exception):
    """The observation store cannot be read or written."""


class ObservationStore:
    """The database in `state_directory`. Not thread-safe. Every failure raises `ObservationStoreError`."""

    def __init__(
        self, state_directory: Path, max_bytes: int = MAX_DATABASE_BYTES, filename: str = OBSERVATIONS_FILENAME
    ) -> None:
        self.path = state_directory / filename
        self._max_bytes = max_bytes

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with (
            translate_errors(self.path, ObservationStoreError),
            open_database(self.path, "observations", _SCHEMA_SQL, timeout=BUSY_TIMEOUT_SECONDS) as connection,
            connection,
        ):
            yield connection

    def append_observations(self, *observations: StoredObservation) -> None:
        """Write `observations` to disk, and delete the oldest rows beyond `max_bytes`."""
        with self._open_transaction() as connection:
            for time, context, definitions, values in observations:
                connection.execute("INSERT OR IGNORE INTO meanings (data) VALUES (?)", [json.dumps(definitions)])
                connection.execute(
                    f"INSERT INTO observations ({_COLUMNS}) SELECT ?, ?, number, ? FROM meanings WHERE data = ?",
                    (time, context, json.dumps(values), json.dumps(definitions)),
                )
            delete_oldest_sql = "DELETE FROM observations WHERE number < ? + (SELECT min(number) FROM observations)"
            while connection.execute(_USED_BYTES_SQL).fetchone()[0] > self._max_bytes:
                if not connection.execute(delete_oldest_sql, [DELETE_BATCH_SIZE]).rowcount:
                    break

    def retract_readings(self, retraction: Retraction, input_names: Collection[str]) -> None:
        """Remove the readings of `retraction`, and each observation that then holds only `input_names`."""
        with self._open_transaction() as connection:
            rows = connection.execute(
                'SELECT number, "values" FROM observations '
                'WHERE time >= ? AND json_extract("values", ?) BETWEEN ? AND ?',
                (retraction.start_time, f'$."{retraction.name}"', retraction.low, retraction.high),
            ).fetchall()
            for number, data in rows:
                values = json.loads(data)
                del values[retraction.name]
                if all(name in input_names for name in values):
                    connection.execute("DELETE FROM observations WHERE number = ?", [number])
                else:
                    connection.execute(
                        'UPDATE observations SET "values" = ? WHERE number = ?', (json.dumps(values), number)
                    )

    def read_observations(self) -> Iterator[StoredObservation]:
        """Yield the observations, oldest first. Safe while an agent is running, and needs no write access."""
        if is_missing(self.path):
            return
        with translate_errors(self.path, ObservationStoreError), open_read_only(self.path) as connection:
            if not read_database_version("observations", connection):
                return
            query = f"SELECT number, {_COLUMNS} FROM observations WHERE number > ? ORDER BY number LIMIT ?"
            last_number = 0
            while rows := connection.execute(query, (last_number, READ_BATCH_SIZE)).fetchall():
                definition_rows = connection.execute("SELECT number, data FROM meanings")
                definitions = {key: json.loads(data) for key, data in definition_rows}
                values = json.loads(f"[{','.join(row[-1] for row in rows)}]")
                last_number = rows[-1][0]
                for (_, time, context, key, _), row_values in zip(rows, values, strict=True):
                    yield StoredObservation(time, migrate_context_name(context), definitions[key], row_values)

    def save_calibration(self, context: str, data: Mapping[str, Any]) -> None:
        """Store `data` as the calibration of `context`, replacing any previous one."""
        with self._open_transaction() as connection:
            connection.execute("REPLACE INTO calibrations (context, data) VALUES (?, ?)", (context, json.dumps(data)))
            connection.execute(
                "DELETE FROM calibrations WHERE number NOT IN "
                "(SELECT number FROM calibrations ORDER BY number DESC LIMIT ?)",
                (MAX_CONTEXT_COUNT,),
            )

    def read_calibrations(self) -> dict[str, dict[str, Any]]:
        """Return the stored calibration data by context. Of two spellings of a context, the last saved applies."""
        with self._open_transaction() as connection:
            rows = connection.execute("SELECT context, data FROM calibrations ORDER BY number")
            return {migrate_context_name(context): json.loads(data) for context, data in rows}
