"""Time the tracking of 10,000 particles through the low-energy line on one core, against Cheetah.

Cheetah has no electrostatic quadrupole or multi-harmonic buncher, so its workload is lighter: linear quadrupoles
of the same strength, a drift for the buncher, apertures only between elements, and a pregenerated beam. It is
timed in several configurations, and the ratio is to the fastest.
"""

import time

import cheetah
import numpy as np
import torch
from speed_table import compare_with_baseline, report_rows

from beamtwin.builtin.lebt.physics import kernels
from beamtwin.builtin.lebt.physics.distributions import create_unit_waterbag
from beamtwin.builtin.lebt.physics.lattice import BETA_GAMMA
from beamtwin.builtin.lebt.physics.line_tracker import PARTICLE_COUNT, TRACKER, build_beam_parameters, build_lattices
from beamtwin.physics.tracker import track

LOSSY_TUNE = {"q1": 4.0, "q2": -4.0, "q3": 3.0, "q4": -3.0, "q5": 3.0, "q6": -3.0}  # Loses beam at the apertures.
BATCH_SIZE = 16
ROUND_COUNT = 7
ROUND_SECONDS = 0.2


def create_rows(count):
    """Return `count` identical input rows at `LOSSY_TUNE`."""
    return {name: np.full(count, voltage) for name, voltage in LOSSY_TUNE.items()}


def to_tensor(value):
    """Return `value` as a float32 tensor."""
    return torch.tensor(value, dtype=torch.float32)


def create_cheetah_segment(lattice, count):
    """Return `lattice` as a Cheetah segment, vectorised over `count` rows, with merged transfer maps."""
    elements = []
    for element, following in zip(lattice, [*lattice[1:], lattice[-1]], strict=True):
        if element["kind"] == kernels.QUADRUPOLE:
            start = element["field_start"]
            length = element["field_length"]
            strength = to_tensor([element["strength"]] * count).squeeze()
            elements += [
                cheetah.Drift(to_tensor(start)),
                cheetah.Quadrupole(to_tensor(length), k1=strength),
                cheetah.Drift(to_tensor(element["length"] - start - length)),
            ]
        else:
            elements.append(cheetah.Drift(to_tensor(element["length"])))
        aperture = to_tensor(min(element["aperture"], following["aperture"]))
        elements.append(cheetah.Aperture(aperture, aperture, "rectangular"))
    return cheetah.Segment(elements).transfer_maps_merged(create_cheetah_beam())


def create_cheetah_beam():
    """Return the tracker's entrance beam as a Cheetah beam."""
    coordinates = kernels.create_entrance_beam(
        create_unit_waterbag(PARTICLE_COUNT), build_beam_parameters(TRACKER.build_table({}))[0], np.uint64(0), 0
    )
    particles = torch.zeros(PARTICLE_COUNT, 7)
    particles[:, :4] = torch.from_numpy(coordinates[[kernels.X, kernels.XP, kernels.Y, kernels.YP]].T)
    particles[:, 6] = 1
    proton = cheetah.Species("proton")  # At fixed k1, the transverse optics do not depend on the species.
    return cheetah.ParticleBeam(particles, proton.mass_eV * (1 + BETA_GAMMA**2) ** 0.5, species=proton)


def create_cheetah_runs():
    """Return, by configuration name, a function that gives transmissions in %, and its row count."""
    lattice = build_lattices(TRACKER.build_table(create_rows(1)))[0]
    beam = create_cheetah_beam()
    runs = {}
    for count in 1, BATCH_SIZE:

        def track_beam(line=create_cheetah_segment(lattice, count)):  # noqa: B008
            return 100 * line.track(beam).survival_probabilities.mean(-1)

        runs[f"Cheetah, {count} a call"] = track_beam, count
        try:
            compiled = torch.compile(track_beam)
            compiled()
        except Exception as error:  # torch.compile needs a C++ compiler, and fails in many ways without one
            print(f"torch.compile failed for {count} a call, so it is left out: {str(error).splitlines()[0]}")
        else:
            runs[f"Cheetah, {count} a call, torch.compile"] = compiled, count
    return runs


def create_beamtwin_runs():
    """Return beamtwin's runs in the format of `create_cheetah_runs`."""

    def create_run(inputs):
        return lambda: track(TRACKER, inputs, seed=0, workers=1)["transmission"]

    return {f"beamtwin, {count} a call": (create_run(create_rows(count)), count) for count in (1, BATCH_SIZE)}


def measure_median_seconds(run):
    """Call `run` repeatedly for `ROUND_SECONDS`, and return its median duration."""
    times = []
    deadline = time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < deadline:
        run()
        times.append(time.perf_counter() - start)
    return np.median(times)


def main():
    """Run the benchmark and print its results."""
    torch.set_num_threads(1)
    with torch.no_grad():  # Cheetah's map cache is incompatible with inference_mode.
        beamtwin_cases = create_beamtwin_runs()
        cheetah_cases = create_cheetah_runs()
        runs = beamtwin_cases | cheetah_cases
        transmission = {name: float(run().mean()) for name, (run, _) in runs.items()}  # also warms up
        best_ms = dict.fromkeys(runs, np.inf)
        for _ in range(ROUND_COUNT):  # Interleave, so that background load affects all runs equally.
            for name, (run, count) in runs.items():
                best_ms[name] = min(best_ms[name], 1e3 * measure_median_seconds(run) / count)

    print(f"Cheetah {cheetah.__version__}, torch {torch.__version__}, {PARTICLE_COUNT} particles, one thread")
    for name, milliseconds in best_ms.items():
        print(f"{name:36} {milliseconds:7.3f} ms a row, transmits {transmission[name]:.1f} %")
    report_rows(
        compare_with_baseline(
            f"Tracking {PARTICLE_COUNT:,} particles through `lebt`, {count} a call",
            best_ms[f"beamtwin, {count} a call"],
            "ms a row",
            "Cheetah's fastest",
            min(best_ms[name] for name in cheetah_cases),
            1 / 2,
        )
        for count in (1, BATCH_SIZE)
    )


if __name__ == "__main__":
    main()
