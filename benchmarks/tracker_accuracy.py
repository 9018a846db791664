"""Compare the low-energy line's tracker with four TRACK runs, by leave-one-out cross-validation.

BEAMTWIN_REFERENCE_DATA=DIRECTORY python benchmarks/tracker_accuracy.py
"""

import sys

import numpy as np
from common import get_reference_directory
from scipy.optimize import differential_evolution
from track_reference import RUN_NAMES, read_input_beam, read_run, sample_entrance_beam

from beamtwin.builtin.lebt.physics.lattice import DEFAULT_FIT, QuadrupoleFit

BOUNDS = QuadrupoleFit(shortening_m=(0.0, 0.05), doublet_shift_m=(-0.02, 0.02), dodecapole=(-0.3, 0.3))
SEED_COUNT = 100
TARGET_POINTS = 1.0
ELEMENT_COUNT_THROUGH_Q6 = 11


def fit_constants(runs, particles):
    """Fit the transmission after every element of `runs` by least squares, without gradients: counts are discrete."""

    def compute_squared_error(constants):
        return sum((run.compute_transmission_error(particles, QuadrupoleFit(*constants)) ** 2).sum() for run in runs)

    return QuadrupoleFit(
        *differential_evolution(compute_squared_error, BOUNDS, rng=0, tol=1e-3, maxiter=100, polish=False).x
    )


def format_fit(fit):
    """Return the constants of `fit` as text, in mm and %."""
    return f"{1e3 * fit.shortening_m:.1f} mm, {1e3 * fit.doublet_shift_m:.1f} mm, {100 * fit.dodecapole:.1f} %"


def print_run_row(run, fit, track_beam, generated_beams):
    """Print the table row of `run`, and return whether its error with `track_beam` meets the target."""
    track_beam_error = abs(run.compute_transmission_error(track_beam, fit)).max()
    generated_errors = [abs(run.compute_transmission_error(beam, fit)).max() for beam in generated_beams]
    size_errors = abs(run.compute_size_error(track_beam, fit))
    print(
        f"| `{run.name}` | {format_fit(fit)} | {track_beam_error:.2f} "
        f"| {np.median(generated_errors):.2f}, {max(generated_errors):.2f} "
        f"| {size_errors[:ELEMENT_COUNT_THROUGH_Q6].max():.1f}, {size_errors[-1].max():.1f} |"
    )
    return track_beam_error <= TARGET_POINTS


def main():
    """Run the benchmark and print its results."""
    reference_directory = get_reference_directory("TRACK's runs in lebt/")
    runs = [read_run(reference_directory, name) for name in RUN_NAMES]
    track_beam = read_input_beam(reference_directory, runs[0])
    generated_beams = [sample_entrance_beam(seed) for seed in range(SEED_COUNT)]
    header = (
        "| Run | Shortening, shift, dodecapole | TRACK's beam, points "
        f"| Our beam, points: median, worst of {SEED_COUNT} seeds | Size, %: through Q6, at the end |\n"
        "| --- | --- | --- | --- | --- |"
    )

    print(f"Largest error at any element, with a fit to the other three runs:\n\n{header}")
    are_met = []
    for run in runs:
        fit = fit_constants([other for other in runs if other is not run], track_beam)
        are_met.append(print_run_row(run, fit, track_beam, generated_beams))
    print(f"\nFit to all four runs: {format_fit(fit_constants(runs, track_beam))}")
    print(f"\nLargest error with the constants in the source, which have seen these runs:\n\n{header}")
    for run in runs:
        print_run_row(run, DEFAULT_FIT, track_beam, generated_beams)
    noise = max(
        abs(
            np.mean([run.compute_transmission_error(beam) for beam in generated_beams], axis=0)
            - run.compute_transmission_error(track_beam)
        ).max()
        for run in runs
    )
    print(f"\nTRACK's random particles alone move our transmission by up to {noise:.2f} points from our beam's.")
    if not all(are_met):
        sys.exit(f"a held-out run is more than {TARGET_POINTS:g} point from TRACK")


if __name__ == "__main__":
    main()
