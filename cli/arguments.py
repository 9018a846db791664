"""Arguments and options shared by several commands."""

from pathlib import Path
from typing import Annotated

import typer

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a built-in machine.")]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model directory, a built-in machine or a config.")
]
InputOption = Annotated[Path, typer.Option("--input", metavar="FILE", help="A table with a column per input.")]
DataOption = Annotated[list[Path], typer.Option(metavar="FILE", help="A table of inputs and outputs; repeatable.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The random seed.")]
ParticlesOption = Annotated[
    int | None, typer.Option(min=100, metavar="N", help="Particles per row; overrides the tracker's default.")
]
EpochsOption = Annotated[
    int | None,
    typer.Option(min=1, max=10**6, metavar="N", help="Override the epoch count of a recipe that has one."),
]
OutOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write a table instead of printing; .h5 and .npz hold arrays."),
]
ReportOption = Annotated[
    Path | None, typer.Option(metavar="FILE.html", help="Write an HTML report with figures to this file.")
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers: tcp://HOST:PORT.")
]
StateOption = Annotated[Path | None, typer.Option(metavar="DIR", help="The state directory; overrides the config's.")]
MeasurementsOption = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A table of measurements; repeatable.")
]
ContextOption = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The context to use, if the measurements have several.")
]
ErrorsOption = Annotated[
    int | None, typer.Option(min=0, metavar="SEED", help="Add hidden gain, offset, alignment and beam errors.")
]
