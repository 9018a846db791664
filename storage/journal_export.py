"""Export journal entries as text, CSV, JSON and Phoebus snapshots."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, Literal, TextIO

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config

from .journal_entry import EntryKind, JournalEntry

FIELDS = ("time", "kind", "proposal", "user", "host", "address", "text", "details")
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
SNAPSHOT_HEADER = "PV,SELECTED,TIMESTAMP,STATUS,SEVERITY,VALUE_TYPE,VALUE,READBACK,READBACK_VALUE,DELTA,READ_ONLY"


def _convert_to_record(entry: JournalEntry) -> dict[str, Any]:
    time = datetime.fromtimestamp(entry.time).astimezone().isoformat(timespec="milliseconds")
    details = json.loads(json.dumps(entry.details), parse_constant=str)  # JSON has no NaN or Infinity
    values = vars(entry) | vars(entry.client) | {"time": time, "details": details}
    return {field: values[field] for field in FIELDS}


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would interpret it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(FORMULA_PREFIXES) else text


def write_lines(entries: Iterable[JournalEntry], stream: TextIO) -> None:
    """Write one line of text for each of `entries` to `stream`."""
    for entry in entries:
        text = entry.text or ", ".join(f"{name} {value:.6g}" for name, value in entry.details["values"].items())
        print(f"{datetime.fromtimestamp(entry.time):%Y-%m-%d %H:%M:%S}  {entry.kind:8}  {text}", file=stream)


def write_json(entries: Iterable[JournalEntry], stream: TextIO) -> None:
    """Write `entries` to `stream` as a JSON array."""
    print(json.dumps(list(map(_convert_to_record, entries)), indent=1), file=stream)


def write_csv(entries: Iterable[JournalEntry], stream: TextIO) -> None:
    """Write `entries` to `stream` as CSV. Clients choose their names, so spreadsheet formulas are escaped."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(FIELDS)
    for entry in entries:
        record = _convert_to_record(entry)
        cells = (record | {"details": json.dumps(record["details"])}).values()
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in cells)


def format_snapshot(
    config: Config, entries: Sequence[JournalEntry], proposal_id: int, stage: Literal["before", "after"]
) -> Iterator[str]:
    """Yield the lines of a Phoebus save-and-restore file of the knobs, before or after proposal `proposal_id`.

    `entries` are that proposal's. If it has no outcome, the `stage` "after" gives the proposed settings.
    """
    proposal = next((entry for entry in entries if entry.kind == EntryKind.PROPOSAL), None)
    if proposal is None:
        raise BeamtwinError(f"the journal has no proposal {proposal_id}")
    intent = next((entry for entry in entries if entry.kind == EntryKind.INTENT), None)
    outcome = next((entry for entry in entries if entry.kind == EntryKind.OUTCOME), None)
    if stage == "before":
        source = intent or proposal
        settings = source.details["start"]
        description = "before"
    elif outcome:
        source = outcome
        description = f"after ({outcome.details['state'].lower()})"
        settings = {name: values[0] for name, values in outcome.details["left"].items()}
    else:
        source = proposal
        settings = proposal.details["settings"]
        description = "as proposed, not applied"
    yield "# Snapshot name:"
    yield f"# proposal-{proposal_id}-{stage}"
    yield "# Description:"
    yield f"# Proposal {proposal_id}, {description}"
    yield SNAPSHOT_HEADER
    for name, value in settings.items():
        spec = config.inputs.get(name)
        if spec is None or spec.setpoint is None:
            raise BeamtwinError(
                f"{config.file}: proposal {proposal_id} has the knob '{name}', which has no setpoint PV"
            )
        timestamp = f"{source.time:.6f}000"
        setpoint = _quote_cell(spec.setpoint)
        readback = _quote_cell(spec.readback or "")
        yield f'{setpoint},1,{timestamp},NONE,NONE,double,"{value!r}",{readback},,,0'


def _quote_cell(pv: str) -> str:
    return f'"{pv}"' if "," in pv else pv
