"""Registration of the built-in model kinds and machines. Every process runs this, so it must import nothing heavy."""

from beamtwin.config.registry import RecipeEntry, register_model_kind

from . import lebt, rfq

__all__ = ["lebt", "rfq"]

_DEFAULT_RECIPE = RecipeEntry(
    "beamtwin.training.fitting.default_recipe:train_default_model", builds_model=True, supports_arrays=True
)

register_model_kind(
    "residual-ensemble/1",
    "beamtwin.surrogate.networks.ensemble:ResidualEnsemble",
    default=_DEFAULT_RECIPE,
    quick=_DEFAULT_RECIPE,
    thorough=_DEFAULT_RECIPE,
)
register_model_kind("component-ensemble/1", "beamtwin.surrogate.networks.component_ensemble:ComponentEnsemble")
register_model_kind("adapted/1", "beamtwin.surrogate.networks.adapted:AdaptedNetwork")
