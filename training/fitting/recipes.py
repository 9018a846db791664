"""Network sizes and training hyperparameters, chosen by recipe name and dataset size."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

MIN_HOLDOUT_SETTINGS = 2000  # below this, cross-validate: a 10 % holdout is costly and calibrates poorly


@dataclass(frozen=True)
class EnsembleHyperparameters:
    """The architecture and optimizer hyperparameters of an ensemble."""

    name: str
    members: int
    width: int
    blocks: int
    batch_size: int  # rows per member and step
    max_steps: int
    learning_rate: float  # at the peak of the schedule
    weight_decay: float = 0.0  # decoupled: multiplied by the learning rate in each step
    precision: str = "highest"  # of float32 matmuls; "medium" is bfloat16 where supported
    threaded: bool = False  # threads barely speed up small matmuls, and are slow on a loaded host


def choose_recipe(name: str, setting_count: int) -> EnsembleHyperparameters:
    """Return the recipe `name`, sized for `setting_count` distinct settings."""
    if setting_count < MIN_HOLDOUT_SETTINGS:
        recipe = EnsembleHyperparameters(
            name,
            4,
            width=32,
            blocks=2,
            batch_size=min(setting_count, 128),
            max_steps=1000 + setting_count,
            learning_rate=0.015,
        )
    elif setting_count < 50_000:
        recipe = EnsembleHyperparameters(
            name,
            4,
            width=64,
            blocks=3,
            batch_size=256,
            max_steps=round(110 * math.sqrt(setting_count)),
            learning_rate=0.01,
        )
    else:
        recipe = EnsembleHyperparameters(
            name, 4, width=96, blocks=3, batch_size=512, max_steps=25_000, learning_rate=0.006, threaded=True
        )
    if name == "thorough":
        width = recipe.width * 4 // 3
        blocks = recipe.blocks + 2
        steps = recipe.max_steps * 8 // 5
        return replace(
            recipe, members=6, width=width, blocks=blocks, max_steps=steps, weight_decay=0.08, precision="medium"
        )
    return replace(recipe, max_steps=recipe.max_steps // 8) if name == "quick" else recipe
