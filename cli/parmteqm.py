"""The `parmteqm` command."""

from pathlib import Path
from typing import Annotated

import typer

from .arguments import ParticlesOption, SeedOption


def track_parmteqm(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A PARMTEQM output file.")],
    seed: SeedOption = 0,
    particles: ParticlesOption = None,
) -> None:
    """Track the RFQ of a PARMTEQM output file with that run's beam, and print inputs and outputs as CSV."""
    import numpy as np

    from beamtwin.physics.tracker import load_tracker, track
    from beamtwin.training.data.table_writer import print_csv

    tracker = load_tracker("parmteqm", file)
    inputs = {name: np.array([value]) for name, value in tracker.inputs.items()}
    print_csv(inputs | track(tracker, inputs, seed, particles=particles or tracker.precise_particle_count))
