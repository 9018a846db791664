"""Create and validate the tracker that a config specifies."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from beamtwin.config.entry_points import list_entry_points
from beamtwin.config.errors import BeamtwinError, format_suggestion
from beamtwin.config.registry import TRACKERS
from beamtwin.config.schema import Config

from .external.function_server import ENTRY_POINT_GROUP
from .external.simulator import create_external_tracker
from .external.simulator_files import SimulatorFiles
from .tracker import Tracker, load_tracker


def load_configured_tracker(config: Config) -> Tracker:
    """Return the tracker that `config` specifies."""
    return TrackerBundle(config).create_tracker(config.cell_table)


class TrackerBundle:
    """A config's tracker with the contents of its files, which can be pickled and sent to another host."""

    def __init__(self, config: Config) -> None:
        if config.tracker is None:
            example = f"`tracker: {next(iter(TRACKERS))}`"
            raise BeamtwinError(f"{config.file}: tracker: missing; this command needs one, such as {example}")
        self.config = config
        self.tracker_config = config.tracker
        self._files: SimulatorFiles | None = None
        with self._prefix_errors():
            if self.tracker_config.name not in TRACKERS:
                self._check_installed()
                self._files = SimulatorFiles.from_config(self.tracker_config, config.file.absolute().parent)
            elif keys := sorted(self.tracker_config.model_fields_set - {"name"}):
                raise BeamtwinError(f"`{keys[0]}` applies only to an external simulator; remove it")
        table = config.cell_table
        self._cell_table = table.read_bytes() if table and table.is_file() else None

    @property
    def is_built_in(self) -> bool:
        return self._files is None

    def compute_fingerprint(self) -> str:
        """Return a string that changes with any code or file that determines the tracker's results."""
        if self._files:
            return self._files.compute_fingerprint(self.tracker_config)
        from .jit import SOURCE_FINGERPRINT  # deferred: numba is slow to import

        return repr((self.tracker_config.name, self._cell_table, SOURCE_FINGERPRINT))

    def unpack_tracker(self) -> Tracker:
        """Create the tracker from the bundled contents, without reading any of the config's files."""
        if self._cell_table is None:
            return self.create_tracker(None)
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "cells").write_bytes(self._cell_table)
            return self.create_tracker(Path(directory, "cells"))

    def create_tracker(self, cell_table: Path | None) -> Tracker:
        """Create the tracker from the `cell_table` file, if any. Raise if it lacks one of the config's variables."""
        config = self.config
        tracker_name = str(self.tracker_config.name)
        if self._files:
            return create_external_tracker(config, self.tracker_config, self._files)
        with self._prefix_errors():
            tracker = load_tracker(tracker_name, cell_table)
            if config.arrays:
                if not tracker.check_arrays:
                    raise BeamtwinError(
                        f"{tracker_name} supports no arrays, but the config has '{next(iter(config.arrays))}'"
                    )
                tracker.check_arrays(config.arrays)
        for section, names, valid_names in (
            ("inputs", config.inputs, tracker.inputs),
            ("unseen", config.unseen, [*tracker.inputs, *tracker.hidden_errors]),
            ("outputs", config.outputs, tracker.outputs),
        ):
            for name in names:
                if name not in valid_names:
                    raise BeamtwinError(
                        f"{config.file}: {section}.{name}: the {tracker_name} tracker has no variable of that name; "
                        + format_suggestion(name, valid_names)
                    )
        return tracker

    def _check_installed(self) -> None:
        if (name := self.tracker_config.name) and name not in (installed := list_entry_points(ENTRY_POINT_GROUP)):
            raise BeamtwinError(
                f"there is no tracker '{name}', built in or installed as an entry point in {ENTRY_POINT_GROUP}; "
                + format_suggestion(name, [*TRACKERS, *installed])
            )

    @contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except BeamtwinError as error:
            raise BeamtwinError(f"{self.config.file}: tracker: {error}") from error
