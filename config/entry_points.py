"""Loading of plug-ins. User code is loaded only through the entry points of installed packages."""

from typing import Any

from .errors import BeamtwinError, format_suggestion


def list_entry_points(group: str) -> list[str]:
    """Return the sorted names of the installed entry points in `group`."""
    from importlib.metadata import entry_points  # deferred: slow to import, and rarely needed

    return sorted(entry_points(group=group).names)


def load_entry_point(group: str, name: str) -> Any:
    """Return the object that entry point `name` in `group` refers to, or raise BeamtwinError."""
    from importlib.metadata import entry_points

    matches = entry_points(group=group, name=name)
    if not matches:
        installed_names = list_entry_points(group)
        hint = format_suggestion(name, installed_names) if installed_names else "install the package that provides it"
        raise BeamtwinError(f"no installed package has the entry point '{name}' in {group}; {hint}")
    if len(targets := sorted({entry.value for entry in matches})) > 1:
        raise BeamtwinError(f"'{name}' in {group} refers to both {' and '.join(targets)}; uninstall one")
    try:
        return matches[name].load()
    except Exception as error:
        raise BeamtwinError(
            f"the entry point '{name}' ({targets[0]}) failed to load ({type(error).__name__}: {error})"
        ) from error
