"""Correct the wording of results from release 0.1.0, which called a move's start measured even if it was predicted."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from .journal_entry import EntryKind, JournalEntry

_CHANGE_PATTERN = re.compile(r"(?P<name>\S+) (?P<start>\S+) -> (?P<end>\S+), a gain of ")
_LATER_MOVE_PATTERN = re.compile(r"Move (?!1 )\d+ of run")  # a run measures the objectives before each later move


def label_unverified_starts(entries: Iterable[JournalEntry]) -> Iterator[JournalEntry]:
    """Yield `entries`, with each start value of an old result labelled unless it provably was measured."""
    start_predictions: dict[int | None, Mapping[str, float]] = {}
    for entry in entries:
        if entry.kind == EntryKind.PROPOSAL:
            start_predictions[entry.proposal] = entry.details.get("present", {})
        is_old_result = entry.kind == EntryKind.RESULT and "start" not in entry.details
        if is_old_result and not _LATER_MOVE_PATTERN.match(entry.text):
            entry = _label_result(entry, start_predictions.get(entry.proposal, {}))
        yield entry


def _label_result(entry: JournalEntry, start_prediction: Mapping[str, float]) -> JournalEntry:
    unverified_names = []

    def label_change(match: re.Match[str]) -> str:
        name = match["name"]
        source = _find_start_source(entry, name, match["start"], start_prediction.get(name))
        if source == "measured":
            return match[0]
        unverified_names.append(name)
        return f"{name} {match['end']} (its start, {match['start']}, was {source}), an unverified gain of "

    text = _CHANGE_PATTERN.sub(label_change, entry.text)
    if not unverified_names:
        return entry
    return replace(entry, text=text, details={**entry.details, "unverified": unverified_names})


def _find_start_source(entry: JournalEntry, name: str, start_text: str, prediction: float | None) -> str:
    """Return the origin of the start value of the output `name`, which was either a reading or `prediction`."""
    end = entry.details.get("measured", {}).get(name, math.nan)
    improvement = entry.details.get("gains", {}).get(name, math.nan)
    # The text has 4 digits. The improvement gives the exact start, unless the move crossed the objective's target.
    starts = [start for start in (end + improvement, end - improvement) if f"{start:.4g}" == start_text]
    if prediction is None or not starts:
        return "possibly predicted"
    if any(math.isclose(start, prediction, rel_tol=1e-9) for start in starts):
        return "predicted"
    # A round `prediction` was clipped to a limit, such as 100 %, whereas the start was not.
    return "possibly predicted" if prediction == round(prediction, 3) else "measured"
