"""Time the live step, batch prediction, and the RFQ paper's training and scan on a CUDA device.

The defaults are the paper's sizes. The targets are checked only on CUDA, at those sizes.
Every timed call ends with its result on the host, which synchronises CUDA.
"""

import argparse
import sys
from dataclasses import replace

import numpy as np
import torch
from common import report_targets, time_call

from beamtwin import BeamtwinError, load_model
from beamtwin.builtin.rfq.architecture_scan import run_scan
from beamtwin.builtin.rfq.paper_recipes import DEFAULT_EPOCHS, PAPER_RECIPES
from beamtwin.cli.scan import DEFAULT_DEPTHS, DEFAULT_WIDTHS
from beamtwin.config.load import load_config
from beamtwin.config.ranges import InputRanges
from beamtwin.surrogate.inference.session import InferenceSession
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.fitting.folds import FOLD_COUNT
from beamtwin.training.fitting.train import train_model
from beamtwin.training.generation.generator import sample_inputs, simulate_rows

SAMPLE_COUNT = 217_292
PARTICLE_COUNT = 256  # Training time depends on the row count, not on the noise.


def sample_rows(model, count):
    """Return `count` uniform input rows in the ranges of `model`."""
    inputs = model.manifest.inputs
    return InputRanges(inputs).map_from_unit_cube(np.random.default_rng(0).random((count, len(inputs))))


def time_live_step(model, count):
    """Return the median host-to-host latency in µs of the recorded step and of eager torch, over `count` rows."""
    session = InferenceSession(model)
    rows = sample_rows(model, count)

    def run_recorded(row):
        session.inputs[:] = row
        return session()

    def run_eager(row):
        return torch.cat(model.forward(torch.from_numpy(row[None]).to(model.device))).tolist()

    with torch.inference_mode():
        np.testing.assert_allclose(run_recorded(rows[0]), run_eager(rows[0]), rtol=1e-3)
        return [1e6 * np.median([time_call(run_step, row) for row in rows]) for run_step in (run_recorded, run_eager)]


def measure_throughput(model, count):
    """Return the rows per second of a batch prediction of `count` rows, as the best of three."""
    rows = sample_rows(model, count)
    return count / min(time_call(model.predict_rows, rows) for _ in range(3))


def simulate_designs(config, count):
    """Simulate `count` designs, and return a dataset of those whose outputs are finite."""
    table = simulate_rows(config, sample_inputs(config, count, 1), 1, particles=PARTICLE_COUNT)
    inputs, outputs = (
        np.column_stack([table[name] for name in names]) for names in (config.inputs, config.predicted_outputs)
    )
    return Dataset(inputs, outputs, ())[np.isfinite(outputs).all(axis=1)]


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=10_000, help="number of live steps")
    parser.add_argument("--rows", type=int, default=1_000_000, help="number of rows in a batch")
    parser.add_argument("--samples", type=int, default=SAMPLE_COUNT, help="number of training designs")
    parser.add_argument("--epochs", type=int, default=DEFAULT_EPOCHS)
    options = parser.parse_args()
    try:
        model = load_model("lebt", options.device)
    except BeamtwinError as error:
        sys.exit(f"{error} (--device cpu runs this without a GPU)")
    is_cuda = options.device == "cuda"
    print(f"{torch.cuda.get_device_name() if is_cuda else 'The CPU'}, torch {torch.__version__}", flush=True)

    live_us, eager_us = time_live_step(model, options.steps)
    print(f"Live step of lebt: {live_us:.0f} µs; eager torch: {eager_us:.0f} µs", flush=True)
    print(f"A batch of {options.rows} rows: {measure_throughput(model, options.rows):,.0f} a second", flush=True)

    config = load_config("rfq-design").model_copy(update={"device": options.device})
    data = simulate_designs(config, options.samples)
    uncut_recipe, cut_recipe = (replace(PAPER_RECIPES[name], epochs=options.epochs) for name in ("rfqnet1", "rfqnet2"))
    print(f"Training on {len(data)} designs, for {options.epochs} epochs", flush=True)
    fold_seconds = time_call(run_scan, config, data, cut_recipe, [cut_recipe.depth], [cut_recipe.width], 0) / FOLD_COUNT
    print(f"RFQNet2, five folds side by side: {fold_seconds:.1f} s a fold", flush=True)
    train_seconds = time_call(train_model, config, data, cut_recipe.name, epochs=options.epochs)
    print(f"RFQNet2 alone, on all training rows: {train_seconds:.1f} s", flush=True)
    scan_seconds = sum(
        time_call(run_scan, config, data, recipe, DEFAULT_DEPTHS, DEFAULT_WIDTHS, 0)
        for recipe in (uncut_recipe, cut_recipe)
    )
    model_count = 2 * len(DEFAULT_DEPTHS) * len(DEFAULT_WIDTHS) * FOLD_COUNT
    print(f"The scan of {model_count} models, with and without the cut: {scan_seconds:.0f} s")

    if is_cuda and (options.samples, options.epochs) == (SAMPLE_COUNT, DEFAULT_EPOCHS):
        report_targets(
            [
                ("Live step under 100 µs", f"{live_us:.0f} µs", live_us < 100),
                ("3 times as fast as eager torch", f"{eager_us / live_us:.1f}", eager_us >= 3 * live_us),
                ("RFQNet2 in 60 s a fold", f"{fold_seconds:.0f} s", fold_seconds <= 60),
            ]
        )


if __name__ == "__main__":
    main()
