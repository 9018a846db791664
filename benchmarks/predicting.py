"""Time predictions in Python and from files, against lume-torch and plain torch with the same network."""

import logging
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
from lume_torch.models import TorchModel
from lume_torch.variables import TorchScalarVariable
from processes import BEAMTWIN_ARGUMENTS, measure_process
from speed_table import compare_with_baseline, report_rows

from beamtwin import load_model

FILE_ROW_COUNT = 1_000_000
CHUNK_ROW_COUNT = 2048
ROUND_COUNT = 5


class FlatOutputAdapter(torch.nn.Module):
    """Adapts a network to lume-torch's calling convention of one flat output tensor."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, rows):
        pairs = torch.stack(self.network(rows.reshape(-1, rows.shape[-1])), dim=2)
        return pairs.flatten(1).squeeze(0)


def create_lume_torch_model(model):
    """Wrap `model` in lume-torch's fastest configuration: single precision, no validation and a frozen network.

    lume-torch converts a module's weights for every input of every call; a frozen module exposes none.
    """
    inputs = model.manifest.inputs
    adapter = FlatOutputAdapter(load_model(model.manifest.name, "cpu").network).eval()
    return TorchModel(
        model=torch.jit.freeze(torch.jit.trace(adapter, torch.ones(2, len(inputs)))),
        precision="single",
        input_variables=[TorchScalarVariable(name=name, default_value=inputs[name].default) for name in inputs],
        output_variables=[TorchScalarVariable(name=name) for name in model.output_headers],
        input_validation_config=dict.fromkeys(inputs, "none"),
        output_validation_config=dict.fromkeys(model.output_headers, "none"),
    )


def sample_frame(model, count):
    """Return a data frame of `count` uniform input rows of `model`."""
    rng = np.random.default_rng(count)
    return pd.DataFrame({key: rng.uniform(*spec.covered, count) for key, spec in model.manifest.inputs.items()})


def time_interleaved(calls, call_count):
    """Return the median seconds per call of each of `calls`, over interleaved rounds of `call_count` calls."""
    rounds = [[timeit.timeit(call, number=call_count) / call_count for call in calls] for _ in range(ROUND_COUNT)]
    return np.median(rounds, axis=0)


@torch.no_grad()
def compare_with_lume_torch(name):
    """Yield the result rows for one row and for 100,000 rows of the built-in model `name`."""
    model = load_model(name, "cpu")
    peer = create_lume_torch_model(model)
    frame = sample_frame(model, 100_000)
    row = frame.iloc[0].to_dict()
    tensors = {key: torch.tensor(frame[key].to_numpy()).float() for key in frame}
    # Chunks fit in the CPU cache.
    chunks = [
        {key: column[start : start + CHUNK_ROW_COUNT, None] for key, column in tensors.items()}
        for start in range(0, len(frame), CHUNK_ROW_COUNT)
    ]
    for key, value in peer.evaluate(row).items():
        np.testing.assert_allclose(value, model.predict(row)[key], rtol=1e-2, atol=1e-4)
    beamtwin_time, peer_time = 1e6 * time_interleaved([lambda: model.predict(row), lambda: peer.evaluate(row)], 300)
    yield compare_with_baseline(f"Python, one row of `{name}`", beamtwin_time, "µs", "lume-torch", peer_time, 1 / 5)
    beamtwin_time, peer_time = time_interleaved(
        [lambda: model.predict(frame), lambda: list(map(peer.evaluate, chunks))], 1
    )
    yield compare_with_baseline(f"Python, 100,000 rows of `{name}`", beamtwin_time, "s", "lume-torch", peer_time, 1 / 2)


@torch.no_grad()
def time_network(network, rows, chunk_size):
    """Return the seconds that plain torch takes on all cores for the in-memory `rows`, in chunks of `chunk_size`."""
    start_time = time.perf_counter()
    for chunk in rows.split(chunk_size):
        network(chunk)
    return time.perf_counter() - start_time


def measure_file_prediction(directory):
    """Yield the result rows for `beamtwin predict` on a Parquet file, which is created in `directory`."""
    model = load_model("lebt", "cpu")
    frame = sample_frame(model, FILE_ROW_COUNT)
    frame.to_parquet(directory / "rows.parquet")
    rows = torch.tensor(frame.to_numpy()).contiguous()
    chunk_size = min(
        (256, 512, 1024, 2048, 4096), key=lambda chunk_size: time_network(model.network, rows[:100_000], chunk_size)
    )
    command = (*BEAMTWIN_ARGUMENTS, "predict", "lebt", "--input", directory / "rows.parquet")
    rounds = [
        (
            time_network(model.network, rows, chunk_size),
            measure_process(*command, "--out", directory / f"{round_index}.parquet").seconds,
            measure_process(*command).seconds,
        )
        for round_index in range(3)
    ]
    network_seconds, parquet_seconds, csv_seconds = map(median, zip(*rounds, strict=True))
    for name, seconds in (("Parquet", parquet_seconds), ("CSV", csv_seconds)):
        description = f"`predict`, a million rows from Parquet to {name}, start included"
        yield compare_with_baseline(description, seconds, "s", "the bare network", network_seconds, 1.5)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary_directory:
        report_rows(
            [
                *compare_with_lume_torch("lebt"),
                *compare_with_lume_torch("rfq"),
                *measure_file_prediction(Path(temporary_directory)),
            ]
        )
