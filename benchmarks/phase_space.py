"""Compare the default `lebt-phase-space` recipe with the recipe `paper`, on held-out samples.

    BEAMTWIN_REFERENCE_DATA=DIRECTORY python benchmarks/phase_space.py DATA.h5 MODELS [--figures DIRECTORY]

Models that are missing from the directory MODELS are trained first, on one thread; `--train NAME` only trains.
"""

import logging
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import phase_space_sets as sets
import torch
from common import create_parser, get_reference_directory, report_targets
from matplotlib.figure import Figure
from phase_space_sets import CONFIG
from track_reference import RUN_NAMES, compute_entrance_images, get_station_transmissions, read_input_beam, read_run

from beamtwin import load_model
from beamtwin.builtin.lebt import optics_fit
from beamtwin.builtin.lebt.physics.background import remove_background
from beamtwin.physics.tracker import track
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.evaluation.metrics import compute_errors_by_loss
from beamtwin.training.fitting.train import train_model
from beamtwin.training.reports.figures import plot_predicted_vs_true
from beamtwin.training.reports.metrics import OutputPredictions

# Name: recipe, projections, epochs.
MODELS = {
    "default": ("default", 6, None),
    "paper, 2 epochs": ("paper", 6, 2),
    "paper": ("paper", 6, None),
    "default, three": ("default", 3, None),
    "paper, three": ("paper", 3, 2),
    "default, two": ("default", 2, None),
    "paper, two": ("paper", 2, 2),
    "default, wrong optics": ("default", 6, None),
}
PAPER_MODELS = ("paper, 2 epochs", "paper")
ROW_COUNT = 5000
IMAGE_ROW_COUNT = 2000
MIN_TRANSMISSION_PERCENT = 10  # Below this, the true rms size is uncertain by 2 % or more.


def describe_perturbed_line(config, describe_line=optics_fit.describe_configured_line):
    """Return the line of `config` with quadrupoles that are 2 % too strong and have no dodecapole."""
    description = describe_line(config)
    line = [
        element | {"dodecapole": 0.0, "strength": 1.02 * element["strength"]} if element["dodecapole"] else element
        for element in description.line
    ]
    return description._replace(line=line)


def load_or_train_model(name, data_path, directory):
    """Return the model `name` and its training time in core-minutes. Train it if it is not cached in `directory`."""
    recipe, projection_count, epochs = MODELS[name]
    directory = directory / name.replace(",", "").replace(" ", "-")
    if not directory.exists():
        config = CONFIG.model_copy(update={"array_inputs": dict(list(CONFIG.array_inputs.items())[:projection_count])})
        rows = load_training_data([data_path], config)
        describe_line = describe_perturbed_line if "wrong" in name else optics_fit.describe_configured_line
        start = time.process_time()
        with patch.object(optics_fit, "describe_configured_line", describe_line):
            train_model(config, rows, recipe, epochs=epochs).save(directory)
        (directory / "minutes").write_text(f"{(time.process_time() - start) / 60:.1f}")
    return load_model(directory, "cpu"), float((directory / "minutes").read_text())


def predict_transmission(model, table):
    """Return the mean and sigma of the transmission for each row of `table`."""
    means = []
    sigmas = []
    for start in range(0, len(table["q1"]), 100):
        batch = {name: column[start : start + 100] for name, column in table.items()}
        mean, sigma = model.bind_arrays(batch).predict_rows(np.column_stack([batch[name] for name in CONFIG.inputs]))
        means.append(mean[:, 0])
        sigmas.append(sigma[:, 0])
    return np.concatenate(means), np.concatenate(sigmas)


def compute_error_bound(predicted, table):
    """Return the 95th percentile of the absolute error of the `predicted` transmissions on `table`, in points."""
    return np.quantile(abs(predicted - table["transmission"]), 0.95)


def subtract_backgrounds(table):
    """Return `table` with the default recipe's background subtraction applied, to benefit the recipe `paper`."""
    cleaned = {name: table[name].astype(float) for name in CONFIG.array_inputs}
    for image in (image for images in cleaned.values() for image in images):
        remove_background(image)
    return table | cleaned


def evaluate_transmission(models, seed):
    """Return a frame of the transmission error metrics of `models`, and the data for their correlation plots."""
    uniform = sets.simulate_rows(ROW_COUNT, seed)
    stratified = sets.simulate_stratified_rows(seed + 1)
    sextupole = sets.simulate_rows(ROW_COUNT, seed + 2, sextupole=100)
    clean = {"uniform": uniform, "by tenths": stratified, "sextupole": sextupole}
    degraded = {
        "noise of 1 %": sets.add_image_noise(uniform, 0.01, seed),
        "noise of 3 %": sets.add_image_noise(uniform, 0.03, seed),
        "8-bit camera": sets.simulate_camera(uniform, seed),
        "separate shots": sets.simulate_separate_shots(uniform, seed + 10),
    }
    errors = {}
    plots = []
    for name, model in models.items():
        means = {}
        sigmas = {}
        for key, table in clean.items():
            means[key], sigmas[key] = predict_transmission(model, table)
        bounds = [bound for _, bound in compute_errors_by_loss(stratified["transmission"], means["by tenths"])]
        row = {
            "overall": compute_error_bound(means["uniform"], uniform),
            "worst tenth": max(bounds),
            "sextupole": compute_error_bound(means["sextupole"], sextupole),
        }
        for key, table in degraded.items():
            variants = [table, subtract_backgrounds(table)] if "paper" in name else [table]
            row[key] = min(compute_error_bound(predict_transmission(model, variant)[0], table) for variant in variants)
        row |= {f"loss {10 * decile}-{10 * decile + 10} %": value for decile, value in enumerate(bounds)}
        for key, table in clean.items():
            true = table["transmission"]
            row[f"within 1.96 sigma, {key}, %"] = 100 * np.mean(abs(means[key] - true) <= 1.96 * sigmas[key])
            if name in ("default", "paper"):
                plots.append(OutputPredictions.from_finite_rows(f"{name}: {key}", "%", true, means[key]))
        for key, table in {"uniform": uniform, "sextupole": sextupole, **degraded}.items():
            subset = {column: values[:300] for column, values in table.items()}
            row[f"unfamiliar, {key}, %"] = 100 * model.bind_arrays(subset).array_ood_mask.mean()
        errors[name] = row
    settings = np.column_stack([uniform[name] for name in CONFIG.inputs])
    for name in ("default", "default, wrong optics"):
        surrogate = models[name]
        optics_transmissions = []
        for start in range(0, ROW_COUNT, 100):
            conditioned = surrogate.bind_arrays({key: column[start : start + 100] for key, column in uniform.items()})
            optics_transmissions.append(
                surrogate.network.compute_features(settings[start : start + 100], conditioned.encoded)[:, 3]
            )
        errors[name]["without the network"] = compute_error_bound(np.concatenate(optics_transmissions), uniform)
    return pd.DataFrame(errors), plots


def compute_rms_sizes(images):
    """Return the rms sizes [2, rows] of `images` [rows, pixels, pixels] along each axis, in pixels."""
    positions = np.arange(images.shape[1])
    sizes = []
    for profile in (images.sum(axis=2, dtype=float), images.sum(axis=1, dtype=float)):
        weights = profile / profile.sum(axis=1, keepdims=True).clip(1e-30)
        sizes.append(np.sqrt((weights @ positions**2 - (weights @ positions) ** 2).clip(0) + 1 / 12))
    return np.array(sizes)


def evaluate_images(models, seed):
    """Return a frame of the image error metrics of `models`, the test table, and each model's predicted images."""
    table = sets.simulate_rows(IMAGE_ROW_COUNT, seed, CONFIG.arrays)
    errors = {}
    images = {name: model.predict(table) for name, model in models.items()}
    inputs = {name: table[name] for name in (*CONFIG.inputs, *CONFIG.unseen)}
    images["the true distribution"] = track(
        sets.TRACKER, inputs, seed + 1, particles=500_000, arrays=CONFIG.array_outputs
    )
    for name, predictions in images.items():
        l1 = sum(abs(predictions[image] - table[image]).sum(dtype=float) for image in CONFIG.array_outputs)
        errors[name] = {"L1, %": 100 * l1 / sum(table[image].sum(dtype=float) for image in CONFIG.array_outputs)}
        spatial_images = [image for image in CONFIG.array_outputs if image.endswith("_x_y")]
        size_errors = 100 * np.hstack(
            [
                abs(compute_rms_sizes(predictions[image]) / compute_rms_sizes(table[image]) - 1)
                for image in spatial_images
            ]
        )
        transmissions = np.concatenate([table[image].sum(axis=(1, 2)) / 100 for image in spatial_images])
        for min_transmission in (MIN_TRANSMISSION_PERCENT, 0.5):
            selected_errors = size_errors[:, transmissions >= min_transmission]
            errors[name][f"rms size, mean %, {min_transmission} % left"] = selected_errors.mean()
            errors[name][f"rms size, 95 % under, {min_transmission} % left"] = np.quantile(selected_errors, 0.95)
    return pd.DataFrame(errors), table, images


def plot_images(table, images):
    """Return a figure of the true and predicted images of the first sample that transmits 40 to 70 %."""
    row = np.flatnonzero((table["transmission"] > 40) & (table["transmission"] < 70))[0]
    names = ["q2_x_xp", "q4_x_xp", "q4_y_yp", "q6_x_xp", "q6_x_y", "end_x_xp", "end_y_yp", "end_x_y"]
    figure = Figure(figsize=(14, 5.6), dpi=80, layout="constrained")
    sources = {"true": table, "default": images["default"], "paper": images["paper"]}
    for panels, (label, source) in zip(figure.subplots(3, len(names)), sources.items(), strict=True):
        for axes, name in zip(panels, names, strict=True):
            extent = [end for axis in CONFIG.array_outputs[name].axes for end in axis.range]
            style = {"origin": "lower", "aspect": "auto", "cmap": "magma", "vmin": 0}
            axes.imshow(source[name][row].T, extent=extent, vmax=table[name][row].max(), **style)
            axes.tick_params(labelsize=7)
            axes.set_title(name if label == "true" else "", fontsize=11)
        panels[0].set_ylabel(f"{label}: {source['transmission'][row]:.1f} %", fontsize=11)
    return figure


def evaluate_against_track(models, reference_directory):
    """Return the largest transmission error in points at any station of each TRACK run, for each of `models`."""
    runs = [read_run(reference_directory, name) for name in RUN_NAMES]
    images = compute_entrance_images(read_input_beam(reference_directory, runs[0]), CONFIG)
    errors = {}
    for name, model in models.items():
        for run in runs:
            predictions = model.predict(images | dict(zip(CONFIG.inputs, run.quadrupoles_kv, strict=False)))
            station_errors = [
                abs(predictions[output] - true) for output, true in get_station_transmissions(run).items()
            ]
            errors.setdefault(name, {})[run.name] = max(station_errors)
    return pd.DataFrame(errors)


def main():
    """Run the benchmark and print its results."""
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--train", choices=MODELS)
    parser.add_argument("--figures", type=Path)
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    models = {}
    minutes = {}
    for name in [options.train] if options.train else MODELS:
        models[name], minutes[name] = load_or_train_model(name, options.data, options.models)
    if options.train:
        return
    reference_directory = get_reference_directory("TRACK's runs in lebt/")
    errors, plots = evaluate_transmission(models, options.seed)
    six_projection_models = {name: models[name] for name in ("default", *PAPER_MODELS)}
    image_metrics, table, images = evaluate_images(six_projection_models, options.seed + 100)
    track_metrics = evaluate_against_track(six_projection_models, reference_directory)
    errors.loc["training, core-minutes"] = minutes
    print(*(frame.round(2).to_string() for frame in (errors, image_metrics, track_metrics)), sep="\n\n")
    if options.figures:
        plot_predicted_vs_true(plots).savefig(options.figures / "phase-space-correlations.png")
        plot_images(table, images).savefig(options.figures / "phase-space-images.png")
    default_metrics = pd.concat([errors, image_metrics, track_metrics])["default"]
    targets = []
    limits = {
        "overall": 1,
        "worst tenth": 1.5,
        "sextupole": 2,
        f"rms size, 95 % under, {MIN_TRANSMISSION_PERCENT} % left": 3,
    }
    for key, limit in (limits | dict.fromkeys(RUN_NAMES, 2)).items():
        targets.append((f"{key}: at most {limit}", f"{default_metrics[key]:.2f}", default_metrics[key] <= limit))
    for paper in PAPER_MODELS:
        ratios = default_metrics / pd.concat([errors, image_metrics])[paper]
        for key in ("overall", "worst tenth", "sextupole", "L1, %"):
            targets.append((f"{key}: half of `{paper}`", f"{ratios[key]:.2f}", ratios[key] <= 0.5))
    report_targets(targets)


if __name__ == "__main__":
    main()
