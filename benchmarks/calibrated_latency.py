"""Measure the latency that calibration adds between an input put and the arrival of all six outputs at a client.

python benchmarks/calibrated_latency.py [--rounds 4]
"""

import time
from collections import defaultdict

import aioca
import follower
import numpy as np
import yaml
from common import create_parser, open_harness
from latency import RATES_HZ, measure_latencies
from scipy.interpolate import CubicSpline
from speed_table import compare_with_baseline, report_rows

# isort: split
from epics_harness import wait_until

OUTPUT_PVS = follower.list_prediction_pvs(6)
OPERATING_POINT_COUNT = 20
RUN_SECONDS = 2  # Per round and rate.
UNCALIBRATED = "nothing measured"
CALIBRATED = "calibrated"
DIAGNOSTICS_DATABASE = 'record(bo, "PERMIT") { field(VAL, 1) field(PINI, YES) }\n' + "".join(
    f"""record(calc, "MEASURED:{index}") {{
        field(SCAN, ".1 second") field(INPA, "IN:0") field(SDIS, "PERMIT") field(DISV, 0)
        field(CALC, "1.05*A*{index + 1}+5*SIN(1.5)+0.05*RNDM")
    }}\n"""
    for index in range(6)
)


def write_measured_config(config_path):
    """Write a copy of the config at `config_path` in which every output is measured, and return its path."""
    raw_config = yaml.safe_load(config_path.read_text())
    raw_config["outputs"] = {
        name: {"measured": f"MEASURED:{index}"} for index, name in enumerate(raw_config["outputs"])
    }
    raw_config["safety"] |= {"permits": {"PERMIT": 1}, "settle": 0.1}
    measured_path = config_path.with_name("measured.yaml")
    measured_path.write_text(yaml.safe_dump(raw_config, sort_keys=False))
    return measured_path


def calibrate_agent(harness, config):
    """Calibrate the agent, then drop the permit so that the calibration is frozen and each value identifies its put."""
    harness.start_agent(config)
    for count, value in enumerate(np.random.default_rng(0).permutation(np.linspace(0, 1, OPERATING_POINT_COUNT)), 1):
        harness.put("IN:0", value)
        wait_until(lambda count=count: harness.get("TWIN:CAL:VISITS") >= count)
    harness.put("PERMIT", 0)
    harness.stop_process("agent")


def fit_response_spline(harness):
    """Return a function from settings [rows, inputs] to the served predictions, interpolated along input 0."""
    points = np.linspace(0, 1, 41)
    values = []
    for point in points:
        harness.put("IN:0", point)
        time.sleep(0.03)
        values.append([harness.get(pv) for pv in OUTPUT_PVS])
    return lambda settings: CubicSpline(points, values)(settings[:, 0])


def measure_sigma_delays(harness):
    """Return the delays in ms between the arrival of each value at a client and that of its sigma."""
    arrivals = {pv: [] for pv in (OUTPUT_PVS[-1], f"{OUTPUT_PVS[-1]}:SIGMA")}

    async def subscribe():
        for pv, times in arrivals.items():
            aioca.camonitor(pv, lambda _, times=times: times.append(time.perf_counter()), all_updates=True)

    harness.network.run_coroutine(subscribe())
    wait_until(lambda: all(arrivals.values()))
    for value in np.linspace(0.1, 0.9, 200):
        harness.put("IN:0", value)
        time.sleep(1 / RATES_HZ[-1])
    return 1e3 * np.diff([times[-150:] for times in arrivals.values()], axis=0)[0]


def main():
    """Run the benchmark and print its results."""
    parser = create_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    delays = defaultdict(list)
    sigma_delays_ms = []
    with open_harness() as harness:
        uncalibrated_config = follower.write_machine(harness.directory, input_count=6, output_count=6)
        harness.start_soft_ioc(follower.build_database(6) + DIAGNOSTICS_DATABASE)
        measured_config = write_measured_config(uncalibrated_config)
        calibrate_agent(harness, measured_config)
        configs = {UNCALIBRATED: uncalibrated_config, CALIBRATED: measured_config}
        for name, config in [*configs.items()] * options.rounds:
            harness.start_agent(config)
            assert harness.put("TWIN:PROPOSE", 1)  # Wait until the worker process has started.
            harness.wait_for_outcome()
            if name == CALIBRATED:
                wait_until(lambda: harness.get("TWIN:CAL:GAIN:X0") > 1.01)
            response = fit_response_spline(harness)
            for rate in RATES_HZ:
                latencies, _ = measure_latencies(harness, OUTPUT_PVS, "ca", response, rate, RUN_SECONDS)
                delays[name, rate].extend(latencies)
            if name == CALIBRATED:
                sigma_delays_ms.extend(measure_sigma_delays(harness))
            harness.purge_channels("TWIN:")
            harness.stop_process("agent")
    print("| beamtwin, CA | 10 Hz, p50 / p99 in ms | 120 Hz |\n| --- | --- | --- |")
    for name in configs:
        cells = ("{:.2f} / {:.2f}".format(*np.percentile(delays[name, rate], [50, 99])) for rate in RATES_HZ)
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nCalibrated sigmas arrive {np.median(sigma_delays_ms):.2f} ms after their values.")
    p50 = {key: np.median(times) for key, times in delays.items()}
    report_rows(
        compare_with_baseline(
            f"Live at {rate} Hz, calibrated, p50",
            p50[CALIBRATED, rate],
            "ms",
            UNCALIBRATED,
            p50[UNCALIBRATED, rate],
            1.2,
        )
        for rate in RATES_HZ
    )


if __name__ == "__main__":
    main()
