"""Parse timestamps in common formats to Unix seconds. A time without a zone is local."""

from __future__ import annotations

import logging
import re
import time
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import MISSING_VALUE_TOKENS
from beamtwin.config.errors import BeamtwinError

from .series import MAX_UNIX_SECONDS, MIN_UNIX_SECONDS, Seconds

log = logging.getLogger(__name__)

type ArrowColumn = pa.Array | pa.ChunkedArray

SECONDS_PER_DAY = 86400
UNIX_EPOCH_EXCEL_DAYS = 25569
MIN_UNIX_MILLISECONDS = 1e12  # 2001; a smaller number may be a date in digits, such as 202601051000
QUARTER_HOUR_SECONDS = 900  # UTC offsets change only at multiples of this
ZONE_SUFFIX_PATTERN = r":\d\d(\.\d+)?(Z|[-+]\d\d(:?\d\d)?)$"
DATETIME_PATTERN = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>.*?\d)"
    r"(?:[ ,T]+(?P<hour>\d\d?)(?P<minutes>:\d\d(?::\d\d(?:[.,]\d+)?)?)(?: ?(?P<meridiem>[AP]\.?M)\.?)?"
    r"(?: ?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))?(?P<year> \d{4})?)?$"  # the `date` command prints the year last
)
DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%Y %B %d")


def parse_unix_times(cells: ArrowColumn, source: str, allow_excel_dates: bool = False) -> Seconds:
    """Convert `cells` (timestamps, date strings, or Unix s, ms, µs or ns) to Unix s, with NaN for missing values.

    Excel serial dates resemble seconds since midnight, so they are accepted only with `allow_excel_dates`. `source`
    names the cells in messages.
    """
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        seconds = _convert_to_seconds(cells)
        return seconds if getattr(cells.type, "tz", None) else _localize_wall_clock(seconds, source)
    try:
        text = cells if pa.types.is_floating(cells.type) else _cast_to_text(cells)
    except pa.ArrowException as error:
        raise BeamtwinError(f"{source}: the values are not times ({error})") from error
    if (numbers := _try_parse_numbers(text)) is None:
        return _parse_text(text, source)
    if allow_excel_dates and _are_excel_dates(numbers):
        return _localize_wall_clock(_convert_excel_dates(numbers), source)
    for _ in ("ms", "µs", "ns"):
        numbers = np.where(numbers > MIN_UNIX_MILLISECONDS, numbers / 1000, numbers)
    if (is_out_of_range := (numbers <= MIN_UNIX_SECONDS) | (numbers >= MAX_UNIX_SECONDS)).any():
        hint = "; if they are Excel serial dates, name the column `date`" if _are_excel_dates(numbers) else ""
        log.warning(
            "%s: numbers such as %s are not Unix times, and are treated as missing%s",
            source,
            cells[is_out_of_range.argmax()],
            hint,
        )
    return np.where(is_out_of_range, np.nan, numbers)


def combine_dates_and_times(times: ArrowColumn, dates: ArrowColumn) -> ArrowColumn:
    """Combine the times of day in `times` with `dates`. Complete timestamps are returned unchanged."""
    with suppress(pa.ArrowException):
        time_text = _cast_to_text(times)
        date_text = _cast_to_text(dates)
        if (serial_days := _try_parse_numbers(date_text)) is not None and _are_excel_dates(serial_days):
            serial_days = np.floor(serial_days)  # discard any time of day
            if (day_fractions := _try_parse_numbers(time_text)) is not None and not (np.abs(day_fractions) >= 1).any():
                return _convert_to_timestamps(_convert_excel_dates(serial_days + day_fractions))
            date_text = _convert_to_timestamps(_convert_excel_dates(serial_days)).cast(pa.string())
        if pc.any(pc.match_substring_regex(time_text, r"^\d\d?:\d\d")).as_py():
            date_text = pc.replace_substring_regex(date_text.fill_null(""), r"[ T]00:00:00.*", "")
            return pc.binary_join_element_wise(date_text, time_text, " ")
    return times


def _cast_to_text(cells: ArrowColumn) -> ArrowColumn:
    """Return `cells` as trimmed strings, with null for missing values."""
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING_VALUE_TOKENS)), None, text)


def _try_parse_numbers(cells: ArrowColumn) -> FloatArray | None:
    if pa.types.is_floating(cells.type):
        return np.asarray(cells, float)
    with suppress(pa.ArrowInvalid):
        cells = pc.replace_substring(cells, ",", ".")
        cells[:1].cast(pa.float64())  # fail early: a failing cast still scans every cell, slowly
        return np.asarray(cells.cast(pa.float64()))
    return None


def _are_excel_dates(days: FloatArray) -> bool:
    """Return whether all `days` are past Excel serial dates. This excludes Modified Julian Dates."""
    wall_seconds = (days - UNIX_EPOCH_EXCEL_DAYS) * SECONDS_PER_DAY
    return not ((wall_seconds <= MIN_UNIX_SECONDS) | (wall_seconds > time.time() + SECONDS_PER_DAY)).any()


def _convert_excel_dates(days: FloatArray) -> Seconds:
    """Convert serial `days` to wall-clock s: whole seconds if the saved digits allow it, otherwise rounded to 1 ms."""
    wall_seconds = (days - UNIX_EPOCH_EXCEL_DAYS) * SECONDS_PER_DAY
    rounded_days = wall_seconds.round() / SECONDS_PER_DAY + UNIX_EPOCH_EXCEL_DAYS
    is_whole_seconds = any(
        np.allclose(rounded_days.round(decimals), days, rtol=0, atol=1e-10, equal_nan=True) for decimals in range(5, 10)
    )
    return wall_seconds.round(0 if is_whole_seconds else 3)


def _convert_to_timestamps(wall_seconds: Seconds) -> pa.Array:
    return pa.array((wall_seconds * 1e3).round(), from_pandas=True).cast(pa.int64()).cast(pa.timestamp("ms"))


def _convert_to_seconds(timestamps: ArrowColumn) -> Seconds:
    microsecond_type = pa.timestamp("us", getattr(timestamps.type, "tz", None))
    microseconds = timestamps.cast(microsecond_type, safe=False).cast(pa.int64())
    seconds = np.asarray(microseconds.cast(pa.float64(), safe=False)) / 1e6
    return np.where((seconds > MIN_UNIX_SECONDS) & (seconds < MAX_UNIX_SECONDS), seconds, np.nan)


def _parse_text(text: ArrowColumn, source: str) -> Seconds:
    with suppress(pa.ArrowInvalid):
        return _parse_iso(text, source)
    try:
        return _parse_iso(pc.coalesce(_convert_to_iso(text, source), text), source)
    except pa.ArrowInvalid as error:
        match = re.search(r"'(.{0,40}).*' as ", str(error))
        cell = repr(match[1]) if match else "a cell"
        raise BeamtwinError(f"{source}: {cell} is not a time; expected a format such as 2026-01-05 10:00:00") from error


def _parse_iso(text: ArrowColumn, source: str) -> Seconds:
    has_zone = pc.match_substring_regex(text, ZONE_SUFFIX_PATTERN)
    zoned_times = _convert_to_seconds(pc.if_else(has_zone, text, None).cast(pa.timestamp("ns", "UTC")))
    wall_seconds = _convert_to_seconds(pc.if_else(has_zone, None, text).cast(pa.timestamp("ns")))
    return np.where(np.isnan(zoned_times), _localize_wall_clock(wall_seconds, source), zoned_times)


def _convert_to_iso(text: ArrowColumn, source: str) -> ArrowColumn:
    """Convert `text` to ISO 8601, with null where no format matches.

    pandas is slow for other formats, so it parses only the distinct dates and hours.
    """
    fields = pc.extract_regex(pc.replace_substring_regex(text, r"\p{Zs}+", " "), DATETIME_PATTERN)
    date, hour, minutes, meridiem, zone, year = fields.flatten()
    dates = pc.binary_join_element_wise(date, year, "")
    distinct_dates = dates.unique()
    iso_dates = _parse_dates(distinct_dates.to_pandas(), source).dt.strftime("%Y-%m-%dT")
    hours = pc.binary_join_element_wise(pc.utf8_lpad(hour, 2, "0"), pc.replace_substring(meridiem, ".", ""), "")
    distinct_hours = hours.unique()
    iso_hours = _parse_formats(distinct_hours.to_pandas(), "%H", "%I%p").dt.strftime("%H")
    return pc.binary_join_element_wise(
        pa.array(iso_dates, pa.string()).take(pc.index_in(dates, distinct_dates)),
        pa.array(iso_hours, pa.string()).take(pc.index_in(hours, distinct_hours)),
        pc.replace_substring(minutes, ",", "."),
        pc.if_else(pc.ascii_is_alpha(zone), "Z", zone),
        "",
    )


def _parse_dates(dates: Any, source: str) -> Any:
    """Parse the pandas series `dates`. Dots, or a field over 12 in any row, distinguish the day from the month."""
    normalized = dates.str.replace("[-/., ]+", " ", regex=True)
    day_first = _parse_formats(normalized, "%d %m %Y")
    month_first = _parse_formats(normalized.mask(dates.str.contains(".", regex=False)), "%m %d %Y")
    is_year_last = day_first.notna() | month_first.notna()
    is_day_first = day_first[is_year_last].notna().all()
    has_invalid_date = (normalized.str.fullmatch(r"\d\d? \d\d? \d{4}") & ~is_year_last).any()  # the caller reports it
    if not has_invalid_date and is_year_last.any() and is_day_first == month_first[is_year_last].notna().all():
        raise BeamtwinError(
            f"{source}: {dates[is_year_last].iloc[0]!r} is ambiguous, since day or month may come first; "
            "write the year first"
        )
    return _parse_formats(normalized, *DATE_FORMATS).fillna(day_first if is_day_first else month_first)


def _parse_formats(texts: Any, *formats: str) -> Any:
    """Parse each element of the pandas series `texts` with the first of `formats` that matches, or else as NaT."""
    import pandas as pd

    return reduce(pd.Series.fillna, (pd.to_datetime(texts, format=format_, errors="coerce") for format_ in formats))


def _localize_wall_clock(wall_seconds: Seconds, source: str) -> Seconds:
    """Convert local `wall_seconds` to Unix s. Row order disambiguates the repeated hour at the end of summer time.

    pandas' `tz_localize(tzlocal())` would accept ambiguous and skipped times, and ignore a zone's earlier offsets.
    """
    is_finite = np.isfinite(wall_seconds)
    seconds = wall_seconds[is_finite]
    quarters, indices = np.unique(seconds // QUARTER_HOUR_SECONDS * QUARTER_HOUR_SECONDS, return_inverse=True)
    datetimes = quarters.astype("datetime64[s]").tolist()
    offsets = ([value.timestamp() for value in datetimes] - quarters)[indices]
    second_offsets = ([value.replace(fold=1).timestamp() for value in datetimes] - quarters)[indices]
    transition_rows = np.flatnonzero(offsets != second_offsets)
    for rows in filter(len, np.split(transition_rows, np.flatnonzero(np.diff(transition_rows) > 1) + 1)):
        if len(skipped_rows := rows[offsets[rows] > second_offsets[rows]]):
            raise BeamtwinError(
                f"{source}: {datetimes[indices[skipped_rows[0]]]:%Y-%m-%d %H:%M} is skipped when the clocks go "
                "forward; add a zone, or set TZ to the zone of the data"
            )
        if len(backward_steps := np.flatnonzero(np.diff(seconds[rows]) < 0)) != 1:
            raise BeamtwinError(
                f"{source}: {datetimes[indices[rows[0]]]:%Y-%m-%d %H:%M} is ambiguous, since that hour occurs twice; "
                "add a zone, or use Unix times"
            )
        second_fold_rows = rows[backward_steps[0] + 1 :]
        offsets[second_fold_rows] = second_offsets[second_fold_rows]
    times = wall_seconds.copy()
    times[is_finite] += offsets
    return times
