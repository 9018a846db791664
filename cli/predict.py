"""The `predict` command."""

from .arguments import InputOption, ModelArgument, OutOption


def predict_outputs(model: ModelArgument, input_file: InputOption, out: OutOption = None) -> None:
    """Print each output and its sigma for each row, as CSV."""
    from beamtwin import load_model
    from beamtwin.config.columns import list_candidate_headers
    from beamtwin.training.data.table_writer import check_output_target, write_or_print_table
    from beamtwin.training.readers.series import TimeSeriesTable
    from beamtwin.training.readers.table_reader import read_table

    loaded_model = load_model(model)
    table = read_table(input_file, list_candidate_headers(loaded_model.manifest.inputs))
    times = {"time": table.times} if isinstance(table, TimeSeriesTable) else {}  # identifies the rows of a series
    with_arrays = check_output_target(
        out, [*dict.fromkeys([*times, *loaded_model.output_headers])], loaded_model.manifest.array_outputs
    )
    write_or_print_table(times | loaded_model.predict_columns(table, with_arrays), out)
