"""The base class of config sections, and validated field types."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from .errors import format_suggestion

MAX_UNITS_BYTES = 8  # the size of Channel Access's units field
NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_:-]*"


class ConfigKeyError(ValueError):
    """A validation error at `key`, a path relative to the section that raised it."""

    def __init__(self, key: tuple[str, ...], message: str) -> None:
        super().__init__(message)
        self.key = key


def _validate_pair(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("write two numbers, as [low, high]")
    return value


def _validate_ascending(interval: tuple[float, float]) -> tuple[float, float]:
    low, high = interval
    if low > high:
        raise ValueError(f"[{low:g}, {high:g}] is reversed; write [{high:g}, {low:g}]")
    if low == high:
        raise ValueError(f"[{low:g}, {high:g}] is empty; make the second number larger")
    return interval


def _validate_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(
            "a name becomes part of PV names: use only letters, digits, '_', ':' and '-', "
            "and put the data file's header under `column`"
        )
    return name


def _validate_pv_name(name: str) -> str:
    if not re.fullmatch(r"[!-~]+", name):
        raise ValueError(f"{name!r} is not a valid PV name; write it in ASCII, without spaces")
    scheme, separator, address = name.partition("://")
    if separator and (scheme not in ("ca", "pva") or not address):
        raise ValueError(f"{name!r} is not a valid PV name; write NAME, ca://NAME or pva://NAME")
    return name.removeprefix("ca://")


def normalize_pv_name(name: str) -> str:
    """Return the record and field that the PV `name` addresses, as RECORD.FIELD, without protocol or channel filter."""
    record, _, suffix = name.removeprefix("pva://").partition(".")
    field = re.split(r"[$\[{]", suffix, maxsplit=1)[0]
    return f"{record}.{field or 'VAL'}"


def _validate_prefix(prefix: str) -> str:
    if not re.fullmatch(r"[!-~]*", prefix) or set(prefix) & set(".$\"'"):
        raise ValueError(f"{prefix!r} is not a valid PV prefix; remove spaces, quotes, '.' and '$'")
    return prefix


def _validate_units(units: str) -> str:
    if len(units.encode()) > MAX_UNITS_BYTES:
        raise ValueError(f"Channel Access carries {MAX_UNITS_BYTES} bytes of units; shorten {units!r}")
    return units


def _replace_none_with_dict(value: Any) -> Any:
    return {} if value is None else value


Interval = Annotated[tuple[float, float], BeforeValidator(_validate_pair), AfterValidator(_validate_ascending)]
Name = Annotated[str, AfterValidator(_validate_name)]
PVName = Annotated[str, AfterValidator(_validate_pv_name)]
Positive = Annotated[float, Field(gt=0)]
Prefix = Annotated[str, AfterValidator(_validate_prefix)]
Units = Annotated[str, AfterValidator(_validate_units)]
NoneAsEmpty = BeforeValidator(_replace_none_with_dict)


class ConfigSection(BaseModel):
    """An immutable config section that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _expand_and_check_keys(cls, raw: Any) -> Any:
        raw = cls._expand_shorthand(raw)
        for key in raw if isinstance(raw, dict) else ():
            if key not in cls.model_fields:
                raise ConfigKeyError((str(key),), f"unknown key; {format_suggestion(str(key), cls.model_fields)}")
        return raw

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        """Return `raw` as a mapping of this section's keys, if it is written in a shorthand form."""
        return raw
