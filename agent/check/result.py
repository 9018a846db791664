"""The result of one check."""

from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    """The result of one check. A `problem` requires a change to the config or an IOC; a `warning` may be transient."""

    level: Literal["ok", "warning", "problem"]
    message: str
