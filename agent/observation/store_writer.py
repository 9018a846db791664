"""Read the stored operating points at startup, and write to the observation store off the event loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from beamtwin.calibration.operating_points import OperatingPoint
from beamtwin.calibration.serialization import deserialize_points, serialize_points
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import Manifest
from beamtwin.storage.observation_store import (
    ObservationStore,
    ObservationStoreError,
    Retraction,
    StoredObservation,
    get_variable_definitions,
)


class StoreWriter:
    """The asynchronous writer of the observation store. `error_message` is set while the store is failing."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._store = ObservationStore(config.state)
        self._executor = ThreadPoolExecutor(1, "observations")
        self._can_write = True
        self.error_message = ""

    def load_points(self, manifest: Manifest) -> dict[str, list[OperatingPoint]]:
        """Return the stored operating points that are valid for `manifest`, by context. A failure disables writes."""
        points = {}
        try:
            for context, data in self._store.read_calibrations().items():
                points[context] = deserialize_points(self._config, manifest, data)
        except (ObservationStoreError, LookupError, TypeError) as error:  # never overwrite an unreadable file
            self.error_message = f"{error}; repair or remove the file, and restart"
            self._can_write = False
        return points

    def save_points(self, context: str, manifest: Manifest, points: Sequence[OperatingPoint]) -> None:
        """Replace the stored points of `context` by `points`, which the caller must not modify afterwards."""
        self._submit_write(
            lambda: self._store.save_calibration(context, serialize_points(self._config, manifest, points))
        )

    def append_observation(self, unix_time: float, context: str, values: dict[str, float]) -> None:
        """Store the inputs and outputs `values` that were observed in `context` at `unix_time`."""
        observation = StoredObservation(unix_time, context, get_variable_definitions(self._config), values)
        self._submit_write(lambda: self._store.append_observations(observation))

    def retract_readings(self, retraction: Retraction) -> None:
        """Remove the readings of `retraction` from the stored observations."""
        self._submit_write(lambda: self._store.retract_readings(retraction, self._config.inputs.keys()))

    def close(self) -> None:
        """Wait for pending writes."""
        self._executor.shutdown()

    def _submit_write(self, write: Callable[[], None]) -> None:
        def try_write() -> None:
            try:
                write()
                self.error_message = ""
            except ObservationStoreError as error:
                self.error_message = str(error)

        if self._can_write:
            self._executor.submit(try_write)
