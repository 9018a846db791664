"""The `train` command."""

from pathlib import Path
from typing import Annotated

import typer

from beamtwin.config.registry import RECIPES

from .arguments import ConfigArgument, DataOption, EpochsOption, SeedOption
from .progress import show_progress
from .tables import format_score_table


def train_model(
    config: ConfigArgument,
    data: DataOption,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model directory to write or replace.")],
    recipe: Annotated[str, typer.Option(metavar="NAME", help=f"One of: {', '.join(sorted(RECIPES))}.")] = "default",
    seed: SeedOption = 0,
    test_split: Annotated[
        bool, typer.Option("--test-split", help="Hold out 20 % of the rows as a test set, and score on it.")
    ] = False,
    epochs: EpochsOption = None,
) -> None:
    """Train a model, and print its scores on held-out rows."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config)

    from beamtwin.storage.model_directory import check_writable
    from beamtwin.storage.model_store import ModelStore
    from beamtwin.training.data.dataset import load_training_data

    dataset = load_training_data(data, machine_config)
    check_writable(out)

    from beamtwin.training.fitting import train as training

    with show_progress("Training", 1) as advance:
        model = training.train_model(
            machine_config, dataset, recipe, seed, advance, test_split=test_split, epochs=epochs
        )
    model.save(out)
    record = model.manifest.training
    print(f"Wrote {model.manifest.version} to {out}. On {record.held_out_rows} held-out rows of {record.rows}:")
    print(format_score_table(record.scores))
    if out.resolve() == machine_config.model.resolve() and ModelStore(machine_config).list_promoted():
        print(f"A promoted model takes precedence. To use this one: beamtwin models {config} promote {out}")
