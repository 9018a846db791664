"""Measure the detection of faulty array inputs, on held-out simulated images.

    python benchmarks/image_faults.py [--rows 300] [--frames 2000]

For each fault: how often it is flagged and correctly named, and how often the error exceeds 5 sigma, flagged or not.
For clean frames: how often one is flagged, and how many alarms a stream of steady beams raises at 5 frames a second.
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import create_parser

# isort: split
import spot_camera
from array_faults import FAULTS, add_noise

from beamtwin import load_model
from beamtwin.agent.prediction.array_alarm import ArrayAlarm
from beamtwin.builtin.lebt.optics_fit import add_camera_noise
from beamtwin.config.load import load_config
from beamtwin.physics.configured_tracker import load_configured_tracker
from beamtwin.physics.tracker import track
from beamtwin.training.generation.generator import sample_inputs

FRAME_RATE_HZ = 5
FRAMES_PER_BEAM = 20
CHUNK_ROWS = 50
NOISE_LEVEL = 0.01  # of the peak
SEED = 1903


def simulate_phase_space(row_count, repeat_count, rng):
    """Return noisy rows of `lebt-phase-space`, with `repeat_count` consecutive shots of each beam."""
    config = load_config("lebt-phase-space")
    seed = int(rng.integers(2**31))
    inputs = sample_inputs(config, row_count // repeat_count, seed)
    inputs = {name: column.repeat(repeat_count) for name, column in inputs.items()}
    rows = inputs | track(load_configured_tracker(config), inputs, seed, arrays=config.array_inputs)
    levels = rng.choice([0, NOISE_LEVEL, 2 * NOISE_LEVEL], row_count // repeat_count).repeat(repeat_count)
    return rows | {name: add_camera_noise(rows[name], levels, rng) for name in config.array_inputs}


def simulate_spots(row_count, repeat_count, rng):
    """Return noisy rows of the spot camera, with `repeat_count` consecutive frames of each spot."""
    table = spot_camera.generate_table(row_count // repeat_count, int(rng.integers(2**31)))
    table = {name: column.repeat(repeat_count, axis=0) for name, column in table.items()}
    return table | {"laser": add_noise(table["Camera"], NOISE_LEVEL, rng)}


def inspect_rows(model, rows, output_name):
    """Return the finding of each row, None if its arrays are invalid, and its error and sigma."""
    findings = []
    predictions = []
    for start in range(0, len(rows[output_name]), CHUNK_ROWS):
        chunk = {name: column[start : start + CHUNK_ROWS] for name, column in rows.items()}
        bound = model.bind_inspected_arrays(chunk)
        findings += [None if row in bound.array_errors else finding for row, finding in enumerate(bound.array_findings)]
        inputs = np.column_stack([chunk[name] for name in model.manifest.inputs])
        predictions.append(bound.predict_reported_rows(inputs))
    mean, sigma = np.concatenate(predictions, axis=1)[:, :, list(model.manifest.outputs).index(output_name)]
    return findings, np.abs(mean - rows[output_name]), sigma


def measure_faults(model, rows, output_name, rng):
    """Return a table of the results for each fault, applied to one random array of each row, or to all."""
    names = list(model.manifest.array_inputs)
    results = {}
    for fault, (apply_fault, keyword) in FAULTS.items():
        for scope in ("one", "all")[: len(names)]:
            faulty_indices = rng.integers(len(names), size=len(rows[output_name]))
            faulty = {
                name: np.array([
                    apply_fault(frame) if scope == "all" or faulty_index == index else frame
                    for frame, faulty_index in zip(rows[name].astype(float), faulty_indices, strict=True)
                ])
                for index, name in enumerate(names)
            }  # fmt: skip
            findings, errors, sigmas = inspect_rows(model, rows | faulty, output_name)
            reasons = [(finding.reason or "") if finding else keyword for finding in findings]
            is_flagged = np.array(list(map(bool, reasons)))
            is_miss = errors > 5 * sigmas
            results[f"{fault}, {scope}"] = {
                "flagged, %": 100 * is_flagged.mean(),
                "named, %": 100 * np.mean([keyword in reason for reason in reasons]),
                "unflagged > 5 sigma, %": 100 * (is_miss & ~is_flagged).mean(),
                "flagged > 5 sigma, %": 100 * (is_miss & is_flagged).mean(),
                "worst unflagged error": errors[~is_flagged].max(initial=0),
            }
    return pd.DataFrame(results).T


def count_false_alarms(findings):
    """Return the number of times that the alarm begins, for `findings` at `FRAME_RATE_HZ`."""
    alarm = ArrayAlarm()
    states = [False]
    for index, finding in enumerate(findings):
        alarm.add_finding(finding, index / FRAME_RATE_HZ)
        states.append(alarm.poll_alarm(index / FRAME_RATE_HZ) is not None)
    return int((np.diff(np.array(states, int)) > 0).sum())


def main():
    """Print the results for the built-in model, and for one that is trained here."""
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=300, help="for each fault")
    parser.add_argument("--frames", type=int, default=2000, help="clean ones")
    parser.add_argument("--model", choices=["lebt-phase-space", "spot"], action="append")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.model or ["lebt-phase-space", "spot"]:
        rng = np.random.default_rng(SEED)
        if name == "spot":
            with tempfile.TemporaryDirectory() as directory:
                model = spot_camera.train_spot_model(Path(directory), 1000, NOISE_LEVEL)
            simulate, output_name = simulate_spots, "width"
        else:
            model, simulate, output_name = load_model(name, "cpu"), simulate_phase_space, "transmission"
        if arguments.rows:
            table = measure_faults(model, simulate(arguments.rows, 1, rng), output_name, rng)
            print(f"{name}\n{table.round(1).to_string()}")
        if arguments.frames:
            findings, errors, sigmas = inspect_rows(
                model, simulate(arguments.frames, FRAMES_PER_BEAM, rng), output_name
            )
            reasons = pd.Series([finding.reason for finding in findings]).value_counts()
            print(
                f"{name}: of {len(findings)} clean frames, {reasons.sum()} are flagged, {(errors > 5 * sigmas).sum()} "
                f"err by over 5 sigma, and {count_false_alarms(findings)} alarms begin.\n{reasons.to_dict()}"
            )


if __name__ == "__main__":
    main()
