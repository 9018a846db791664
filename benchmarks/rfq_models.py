"""Compare the built-in `rfq-design` model with the paper's recipes, on one test split.

It also trains the default recipe on a quarter of the training rows, on one thread. See docs/explanations/rfq-design.md.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import report_targets

from beamtwin import load_model
from beamtwin.config.load import load_config
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.fitting.folds import split_train_test
from beamtwin.training.fitting.train import train_model


def compute_mape(model, rows):
    """Return each output's mean absolute percentage error on the dataset `rows`."""
    return 100 * np.abs(model.predict_rows(rows.inputs)[0] / rows.outputs - 1).mean(axis=0)


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory of rfq-design.parquet, rfqnet1 and rfqnet2")
    parser.add_argument("--rfqnet2-seconds", type=float, required=True, help="training time of rfqnet2 on one thread")
    options = parser.parse_args()
    config = load_config("rfq-design")
    data = load_training_data([options.directory / "rfq-design.parquet"], config)
    models = {name: load_model(options.directory / name) for name in ("rfqnet1", "rfqnet2")}
    models["built-in"] = load_model("rfq-design")
    for name, model in models.items():
        record = model.manifest.training
        assert (record.data[0].rows, record.seed) == (len(data), 0), f"{name} was trained on another split"
    training_rows, test = split_train_test(config, data, seed=0)
    assert not np.isin(models["built-in"].sample["mtau1"], test.inputs[:, 5]).any()

    torch.set_num_threads(1)
    start = time.perf_counter()
    models["quarter"] = train_model(config, training_rows[: len(training_rows) // 4], "default")
    seconds = time.perf_counter() - start

    high_transmission = test[test.outputs[:, 0] >= 60]
    low_transmission = test[test.outputs[:, 0] < 60]
    errors = pd.DataFrame(
        {name: compute_mape(model, high_transmission) for name, model in models.items()}, config.outputs
    ).T
    print(f"Mean error in % on the {len(high_transmission)} test rows that transmit 60 % or more\n{errors.round(3)}")
    print(f"\nOn the other {len(low_transmission)}: the mean error in points, and the highest transmission predicted")
    for name, model in models.items():
        predicted = model.predict_rows(low_transmission.inputs)[0][:, 0]
        print(f"  {name}: {np.abs(predicted - low_transmission.outputs[:, 0]).mean():.2f}, {predicted.max():.1f}")
    built_in_ratios, quarter_ratios = (errors.loc[name] / errors.loc["rfqnet2"] for name in ("built-in", "quarter"))
    report_targets(
        [
            ("Half of rfqnet2's error", built_in_ratios.round(3).tolist(), built_in_ratios.max() <= 0.5),
            ("Its error from a quarter of the rows", quarter_ratios.round(3).tolist(), quarter_ratios.max() <= 1),
            ("…in a tenth of its time", f"{seconds:.0f} s", seconds <= options.rfqnet2_seconds / 10),
        ]
    )


if __name__ == "__main__":
    main()
