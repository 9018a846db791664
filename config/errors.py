"""The exception for errors that the user can correct."""

from collections.abc import Iterable
from difflib import get_close_matches


class BeamtwinError(Exception):
    """A user error. The message states the cause and the remedy, and is shown without a traceback."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the closest match among `choices`, or else all of them."""
    valid_names = list(choices)
    if matches := get_close_matches(name, valid_names, n=1):
        return f"did you mean '{matches[0]}'?"
    return f"choose from: {', '.join(valid_names) or '(none)'}"
