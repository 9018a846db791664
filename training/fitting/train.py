"""The training entry point, which checks a registered recipe's capabilities and runs it."""

from __future__ import annotations

from collections.abc import Callable
from pkgutil import resolve_name

from beamtwin.config.errors import BeamtwinError, format_suggestion
from beamtwin.config.registry import RECIPES
from beamtwin.config.schema import Config
from beamtwin.surrogate.model import Model
from beamtwin.training.data.dataset import Dataset

from .ensemble_fit import TrainingJob
from .holdout import train_with_holdout
from .training_loop import LossCurve


def train_model(
    config: Config,
    data: Dataset,
    recipe_name: str = "default",
    seed: int = 0,
    progress: Callable[[float], None] = lambda fraction: None,
    *,
    test_split: bool = False,
    epochs: int | None = None,
    loss_curves: list[LossCurve] | None = None,
) -> Model:
    """Train a model for `config` on `data` with the recipe `recipe_name`.

    `progress` receives each increment of the completed fraction, and loss curves are appended to `loss_curves`. With
    `test_split`, the scores come from a 20 % test split. `epochs` overrides the epoch count of a recipe that has one.
    """
    check_recipe(recipe_name, config, epochs)
    recipe = RECIPES[recipe_name]
    function = resolve_name(recipe.target)
    job = TrainingJob(
        config, recipe_name, seed, progress, [] if loss_curves is None else loss_curves, test_split, epochs
    )
    return function(job, data) if recipe.builds_model else train_with_holdout(job, data, function)


def check_recipe(name: str, config: Config, epochs: int | None = None) -> None:
    """Raise `BeamtwinError` unless the recipe `name` is registered, and supports `config` and `epochs`."""
    if name not in RECIPES:
        raise BeamtwinError(f"--recipe: unknown recipe '{name}'; {format_suggestion(name, RECIPES)}")
    recipe = RECIPES[name]
    if epochs and not recipe.supports_epochs:
        supported = ", ".join(other for other, entry in RECIPES.items() if entry.supports_epochs)
        raise BeamtwinError(f"--epochs: only for the recipes {supported}; {name} has no epoch count")
    if config.arrays and not recipe.supports_arrays:
        raise BeamtwinError(f"{config.file}: {next(iter(config.arrays))}: the recipe {name} does not support arrays")
    if recipe.required_features and config.features != recipe.required_features:
        raise BeamtwinError(f"--recipe: {name} needs a config with `features: {recipe.required_features}`")
