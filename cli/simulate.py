"""The `simulate` command."""

from .arguments import ConfigArgument, InputOption, OutOption, ParticlesOption, SeedOption
from .progress import show_progress


def simulate_table(
    config: ConfigArgument,
    input_file: InputOption,
    seed: SeedOption = 0,
    particles: ParticlesOption = None,
    out: OutOption = None,
) -> None:
    """Run the tracker on each row, and print inputs and outputs as CSV."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config)

    from beamtwin.physics.configured_tracker import load_configured_tracker
    from beamtwin.training.data.table_writer import check_output_target, write_or_print_table
    from beamtwin.training.generation import generator
    from beamtwin.training.readers.table_reader import read_table

    table = read_table(input_file)
    inputs = generator.read_tracker_inputs(machine_config, table)
    headers = [*inputs, *generator.list_scalar_outputs(machine_config, load_configured_tracker(machine_config))]
    with_arrays = check_output_target(out, headers, machine_config.arrays)
    with show_progress("Tracking", table.row_count) as advance:
        rows = generator.simulate_rows(machine_config, inputs, seed, advance, particles, with_arrays)
    write_or_print_table(rows, out)
