"""The `generate` command."""

from pathlib import Path
from typing import Annotated

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import ConfigArgument, ParticlesOption, SchedulerOption, SeedOption
from .progress import show_progress

MAX_SAMPLES = 20_000_000  # all rows are held in memory


def generate_dataset(
    config: ConfigArgument,
    samples: Annotated[int, typer.Option(min=1, max=MAX_SAMPLES, metavar="N", help="The row count.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .parquet, .csv, .h5 or .npz file to write or replace.")],
    seed: SeedOption = 0,
    particles: ParticlesOption = None,
    hold: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Fix a tracker input that is not a model input; repeatable."),
    ] = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Generate training data by tracking Sobol samples of the input ranges. Run it again to resume."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config)

    from beamtwin.physics.configured_tracker import load_configured_tracker
    from beamtwin.training.data.table_writer import check_replaceable, write_table
    from beamtwin.training.generation.generator import fix_unseen_inputs, generate_table, list_scalar_outputs

    machine_config = fix_unseen_inputs(machine_config, dict(map(_parse_hold_option, hold or ())))
    columns = [
        *machine_config.inputs,
        *machine_config.unseen,
        *list_scalar_outputs(machine_config, load_configured_tracker(machine_config)),
        *machine_config.arrays,
    ]
    check_replaceable(out, lambda headers: headers == columns, with_arrays=bool(machine_config.arrays))
    shard_directory = out.with_name(f"{out.name}.partial")
    with (
        show_progress("Tracking", samples) as advance,
        generate_table(machine_config, samples, seed, particles, shard_directory, advance, scheduler) as rows,
    ):
        write_table(rows, out)
    print(f"Wrote {samples} rows to {out}.")


def _parse_hold_option(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise BeamtwinError(f"--hold: expected NAME=VALUE, such as sextupole=100, got '{text}'") from None
