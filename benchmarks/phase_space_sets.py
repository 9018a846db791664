"""In-memory test sets for `lebt-phase-space`. Their seeds were not used in training or tuning."""

import numpy as np

from beamtwin.builtin.lebt.optics_fit import add_camera_noise
from beamtwin.config.load import load_config
from beamtwin.physics.configured_tracker import load_configured_tracker
from beamtwin.physics.tracker import track
from beamtwin.training.generation.generator import fix_unseen_inputs, sample_inputs

CONFIG = load_config("lebt-phase-space")
TRACKER = load_configured_tracker(CONFIG)
ROWS_PER_DECILE = 500
CANDIDATE_COUNT = 2**18


def simulate_rows(count, seed, arrays=CONFIG.array_inputs, **fixed_inputs):
    """Return a table of `count` tracked uniform samples with the images `arrays`, holding `fixed_inputs` constant."""
    inputs = sample_inputs(fix_unseen_inputs(CONFIG, fixed_inputs), count, seed)
    return inputs | track(TRACKER, inputs, seed, arrays=arrays)


def simulate_stratified_rows(seed):
    """Return a table of the first `ROWS_PER_DECILE` uniform samples in each 10-point bin of beam loss."""
    inputs = sample_inputs(CONFIG, CANDIDATE_COUNT, seed)
    deciles = ((100 - track(TRACKER, inputs, seed)["transmission"]) // 10).clip(0, 9)
    selected = np.concatenate([np.flatnonzero(deciles == decile)[:ROWS_PER_DECILE] for decile in range(10)])
    assert len(selected) == 10 * ROWS_PER_DECILE
    rows = [{name: column[[row]] for name, column in inputs.items()} for row in selected]
    rows = [
        row | track(TRACKER, row, seed, first_row=int(row_index), arrays=CONFIG.array_inputs)
        for row, row_index in zip(rows, selected, strict=True)
    ]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def add_image_noise(table, level, seed):
    """Return `table` with noise of relative `level` added to its input images."""
    rng = np.random.default_rng(seed)
    levels = np.full(len(table["q1"]), level)
    return table | {name: add_camera_noise(table[name], levels, rng) for name in CONFIG.array_inputs}


def simulate_camera(table, seed):
    """Return `table` with 8-bit input images: a peak of 100 to 220 counts, a pedestal of 20 and rms noise of 1.5."""
    rng = np.random.default_rng(seed)
    images = {}
    for name in CONFIG.array_inputs:
        shape = table[name].shape
        scale = rng.uniform(100, 220, (shape[0], 1, 1)) / table[name].max(axis=(1, 2), keepdims=True)
        images[name] = np.rint(scale * table[name] + rng.normal(20, 1.5, shape)).astype(np.uint8)
    return table | images


def simulate_separate_shots(table, seed):
    """Return `table` with each input image tracked from a particle sample independent of all other columns."""
    inputs = {name: table[name] for name in (*CONFIG.inputs, *CONFIG.unseen)}
    return table | {
        name: track(TRACKER, inputs, seed + shot, arrays={name: spec})[name]
        for shot, (name, spec) in enumerate(CONFIG.array_inputs.items(), 1)
    }
