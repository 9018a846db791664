"""Load the model that a config specifies, from any source."""

from beamtwin.config.schema import Config

from .model import Model
from .sources.registry import select_source


def load_configured_model(config: Config) -> Model:
    """Return the model that `config` specifies, on its `device`."""
    return Model(*select_source(config).load(config))
