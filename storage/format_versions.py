"""The version of each stored format. docs/reference/formats.md says when to increment one."""

FORMAT_VERSIONS = {"model": 2, "comparison": 1, "journal": 1, "observations": 1, "imported table": 1}


class NewerFormatError(ValueError):
    """A file has a newer format than this release supports, so it must be neither read nor written."""


def check_format_version(format_name: str, version: object) -> None:
    """Raise `NewerFormatError` if `version` is newer than the supported version of `format_name`."""
    if isinstance(version, int) and version > FORMAT_VERSIONS[format_name]:
        raise NewerFormatError(
            f"format {version}, but this release reads up to format {FORMAT_VERSIONS[format_name]}; upgrade beamtwin"
        )
