"""The registries of trackers, features, network kinds, recipes and JSON readers, which `beamtwin.builtin` fills.

Code is named by a "module:attribute" target, which `pkgutil.resolve_name` imports on first use. A config, a model
directory or a data file can only select a registered name, so it cannot cause any other import.
"""

from typing import NamedTuple


class Registry[Entry](dict[str, Entry]):
    """Entries by name."""

    def register(self, name: str, entry: Entry) -> None:
        """Add `entry` under `name`. Raise `ValueError` if `name` already has another entry."""
        if self.setdefault(name, entry) != entry:
            raise ValueError(f"'{name}' is already registered as {self[name]}")


class TrackerEntry(NamedTuple):
    """A tracker that a config selects with `tracker: NAME`."""

    target: str
    """A `Tracker` or, if `required_file` is set, a function that creates one from the file's path."""
    required_file: str = ""
    """A Markdown description of the file that the config's `cell_table` must name."""


class FeaturesEntry(NamedTuple):
    """A value of the config's `features`, which changes the model that the default recipes train."""

    description: str
    """Markdown for the config reference."""
    feature_set: str | None = None
    """The name in `FEATURE_SETS` of the features to append to the ensemble's scalar inputs."""
    fit_target: str | None = None
    """A function (job, data) -> `FitResult` that replaces the default fit."""
    auxiliary_columns: tuple[tuple[str, ...], ...] = ()
    """The alternative headers of each optional table column to load into `Dataset.auxiliary`."""


class RecipeEntry(NamedTuple):
    """A training procedure that `--recipe NAME` selects, and its capabilities."""

    target: str
    """A function (job, data) -> `FitResult`. It receives cleaned training rows, and is scored on the other rows."""
    builds_model: bool = False
    """Whether `target` instead receives all rows, cleans, splits and scores them itself, and returns a `Model`."""
    supports_arrays: bool = False
    supports_epochs: bool = False
    required_features: str | None = None
    """The value that the config's `features` must have."""


class ReaderEntry(NamedTuple):
    """A reader of the JSON tables that have a particular top-level key."""

    target: str
    """A function (source, document) -> `TableColumns`."""
    layout: str
    """An outline of the format, for error messages."""


TRACKERS = Registry[TrackerEntry]()
FEATURES = Registry[FeaturesEntry]()
RECIPES = Registry[RecipeEntry]()
JSON_READERS = Registry[ReaderEntry]()
# Stored models contain the versioned names of these two, such as "residual-ensemble/1".
FEATURE_SETS = Registry[str]()  # targets: functions (input names) -> `FeatureFunction`
MODEL_KINDS = Registry[str]()  # targets: subclasses of `Network`


def register_model_kind(kind: str, network_target: str, **recipes: RecipeEntry) -> None:
    """Register the network class `network_target` as `kind`, and the `recipes` that train it, by name."""
    MODEL_KINDS.register(kind, network_target)
    for name, recipe in recipes.items():
        RECIPES.register(name, recipe)
