"""Measure the latency from a put on a C IOC to all six outputs at a client, for a relay IOC, beamtwin and lume-pva.

python benchmarks/latency.py [--rounds 4]
"""

import asyncio
import signal
import time
from collections import defaultdict
from contextlib import ExitStack

import aioca
import follower
import lume_pva_server
import numpy as np
from common import create_parser, open_harness
from p4p.client.thread import Context
from speed_table import PEERS_PYTHON, compare_with_baseline, compare_with_limit, report_rows

from beamtwin import load_model
from beamtwin.storage.journal import read_journal

RATES_HZ = (10, 120)
WARM_UP_SECONDS = 1.0
JITTER_FRACTION = 0.2  # Of the period; prevents the puts from phase-locking to a server's timer.

SOURCE_IOC = "The C IOC alone, one PV"
RELAY_CA = "The floor: a second C IOC that copies the input to six PVs"
RELAY_PVA = "The same floor over PVA"
BEAMTWIN_CA = "beamtwin, CA"
BEAMTWIN_SEARCHING = "beamtwin, CA, searching without a pause"
BEAMTWIN_PVA = "beamtwin, PVA"
RELAY_PVS = [f"RELAY:{index}" for index in range(6)]
# The first record monitors the input, and forward links then process the others in order.
RELAY_DATABASE = "".join(
    f'record(ai, "{pv}") {{ field(INP, "{source}") field(FLNK, "{next_pv}") }}\n'
    for pv, source, next_pv in zip(RELAY_PVS, ["IN:0 CP", *["RELAY:0"] * 5], [*RELAY_PVS[1:], ""], strict=True)
)
# Name: the arguments of lume_pva_server.py.
PEERS = {
    "lume-pva, CA, defaults": ("numpy", "ca"),
    "lume-pva, CA, update_rate=0, numpy model": ("numpy", "ca", 0),
    "lume-pva, PVA, update_rate=0, lume-torch": ("lume-torch", "pva", 0),
    "lume-pva, PVA, update_rate=0, numpy model": ("numpy", "pva", 0),
}


async def time_puts(pvs, protocol, values, rate, is_searching):
    """Put `values` at `rate` Hz. Return the put times, and the (arrival time, value) pairs of each of `pvs`."""
    arrivals = [[] for _ in pvs]
    with ExitStack() as stack:
        context = stack.enter_context(Context("pva", nt=False)) if protocol == "pva" else None
        for pv, updates in zip(pvs, arrivals, strict=True):
            if context:
                subscription = context.monitor(
                    pv, lambda value, updates=updates: updates.append((time.perf_counter(), value.value))
                )
            else:
                subscription = aioca.camonitor(
                    pv,
                    lambda value, updates=updates: updates.append((time.perf_counter(), value)),
                    format=aioca.FORMAT_TIME,
                    all_updates=True,
                )
            stack.callback(subscription.close)
        if is_searching:

            async def repeat_propose(state):
                if state != "SEARCHING":
                    await aioca.caput("TWIN:PROPOSE", 1)

            stack.callback(aioca.camonitor("TWIN:PROPOSAL:STATE", repeat_propose, datatype=str, all_updates=True).close)
        async with asyncio.timeout(30):
            while not all(arrivals):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        put_times = []
        start = time.perf_counter()
        jitter = np.random.default_rng(0).uniform(-JITTER_FRACTION, JITTER_FRACTION, len(values))
        offsets = (np.arange(len(values)) + jitter) / rate
        for value, offset in zip(values.tolist(), offsets, strict=True):
            await asyncio.sleep(start + offset - time.perf_counter())
            put_times.append(time.perf_counter())
            await aioca.caput("IN:0", value, timeout=None)
        await asyncio.sleep(0.5)
    return np.array(put_times), arrivals


def measure_latencies(harness, pvs, protocol, predict, rate, seconds, is_searching=False):
    """Return each put's latency in ms and whether its update was skipped. A skipped put is timed to the next update.

    `predict` maps settings [rows, 6] to the expected values of `pvs`.
    """
    warm_up_count = round(WARM_UP_SECONDS * rate)
    values = np.linspace(0.05, 0.95, warm_up_count + round(seconds * rate))
    expected = predict(np.column_stack([values, np.full((len(values), 5), 0.5)]))
    assert (np.diff(expected, axis=0) > 0).all(), "the outputs must increase strictly with input 0"
    harness.put("IN:0", 0.0)
    time.sleep(0.3)
    put_times, arrivals = harness.network.run_coroutine(time_puts(pvs, protocol, values, rate, is_searching))
    completion_times = np.zeros(len(values))
    skipped = np.zeros(len(values), bool)
    for column, updates in zip(expected.T, arrivals, strict=True):
        times, received = np.array([pair for pair in updates if pair[0] > put_times[0]]).T
        put_indices = np.searchsorted((column[1:] + column[:-1]) / 2, received)
        completion_times = np.maximum(
            completion_times, np.append(times, np.inf)[np.searchsorted(put_indices, np.arange(len(values)))]
        )
        skipped |= ~np.isin(np.arange(len(values)), put_indices)
    delays = 1e3 * (completion_times - put_times)[warm_up_count:]
    assert delays.min() > 0
    return delays, skipped[warm_up_count:]


def evaluate_targets(statistics):
    """Yield the result rows for `statistics`, which holds each server's (p50, p99, skipped count) at each rate."""
    for index, rate in enumerate(RATES_HZ):
        by_server = {name: row[index] for name, row in statistics.items()}
        label = f"Live at {rate} Hz"
        p50, p99, _ = by_server[BEAMTWIN_CA]
        best_peer_p50 = min(by_server[name][0] for name in PEERS)
        best_peer_ca_p99 = min(by_server[name][1] for name in PEERS if ", CA" in name)
        lume_torch_p50 = next(by_server[name][0] for name in PEERS if "lume-torch" in name)
        yield compare_with_baseline(f"{label}, CA, p50", p50, "ms", "lume-pva's best", best_peer_p50, 1 / 2)
        yield compare_with_baseline(
            f"{label}, PVA, p50", by_server[BEAMTWIN_PVA][0], "ms", "lume-pva's best", best_peer_p50, 1 / 2
        )
        print(f"{label}, the floor is {by_server[RELAY_CA][0] / best_peer_p50:.2f} of lume-pva's best.")
        yield compare_with_baseline(f"{label}, CA, p50", p50, "ms", "lume-pva with lume-torch", lume_torch_p50, 1 / 2)
        yield compare_with_baseline(f"{label}, CA, p99", p99, "ms", "lume-pva's best over CA", best_peer_ca_p99, 1 / 20)
        yield compare_with_baseline(
            f"{label} while searching, p99", by_server[BEAMTWIN_SEARCHING][1], "ms", "with no search", p99, 2
        )
        yield compare_with_limit(
            f"{label}, updates skipped", by_server[BEAMTWIN_CA][2] + by_server[BEAMTWIN_SEARCHING][2], "", 0
        )


def run_round(harness, config, model, options):
    """Yield (server name, rate, latencies, skipped) for each server and rate."""

    def measure_server(name, pvs, protocol, predict):
        for rate, seconds in zip(RATES_HZ, (options.seconds, options.seconds / 2), strict=True):
            is_searching = name == BEAMTWIN_SEARCHING
            yield name, rate, *measure_latencies(harness, pvs, protocol, predict, rate, seconds, is_searching)

    yield from measure_server(SOURCE_IOC, ["IN:0"], "ca", lambda settings: settings[:, :1])
    harness.start_soft_ioc(RELAY_DATABASE, "agent", "softIocPVA")
    for name, protocol in ((RELAY_CA, "ca"), (RELAY_PVA, "pva")):
        yield from measure_server(name, RELAY_PVS, protocol, lambda settings: settings[:, [0] * 6])
    harness.purge_channels("RELAY:")
    harness.stop_process("agent")
    harness.start_agent(config)
    harness.propose()  # Wait until the worker process has started.
    beamtwin_pvs = follower.list_prediction_pvs(6)
    for name, protocol in ((BEAMTWIN_CA, "ca"), (BEAMTWIN_SEARCHING, "ca"), (BEAMTWIN_PVA, "pva")):
        yield from measure_server(name, beamtwin_pvs, protocol, lambda settings: model.predict_rows(settings)[0])
    harness.purge_channels("TWIN:")
    harness.stop_process("agent")
    for name, arguments in PEERS.items():
        harness.start_process("peer", [PEERS_PYTHON, lume_pva_server.__file__, *arguments], "agent", "Serving")
        peer_pvs = [f"LUME:{output}" for output in lume_pva_server.OUTPUTS]
        yield from measure_server(name, peer_pvs, arguments[1], lume_pva_server.evaluate_network)
        harness.purge_channels("LUME:")
        harness.stop_process("peer", signal.SIGKILL)


def main():
    """Run the benchmark and print its results."""
    parser = create_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="number of interleaved rounds, which average out drift")
    parser.add_argument("--seconds", type=float, default=5, help="duration per server at 10 Hz; halved at 120 Hz")
    options = parser.parse_args()
    rounds = defaultdict(lambda: defaultdict(list))
    with open_harness() as harness:
        config = follower.write_machine(harness.directory, input_count=6, output_count=6)
        model = load_model(harness.directory / "model", "cpu")
        harness.start_soft_ioc(follower.build_database(6))
        for _ in range(options.rounds):
            for name, rate, *results in run_round(harness, config, model, options):
                rounds[name][rate].append(results)
        search_count = sum(entry.kind == "command" for entry in read_journal(harness.directory / "state"))

    print("| Server | 10 Hz, p50 / p99 in ms | Skipped | 120 Hz | Skipped |\n| --- | --- | --- | --- | --- |")
    statistics = {}
    for name, by_rate in rounds.items():
        pooled = [np.hstack(by_rate[rate]) for rate in RATES_HZ]
        statistics[name] = [(*np.percentile(delays, [50, 99]), int(skipped.sum())) for delays, skipped in pooled]
        cells = (f"{p50:.2f} / {p99:.2f} | {skipped_count}" for p50, p99, skipped_count in statistics[name])
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nOur model: {model.manifest.architecture}. {search_count} searches ran.")
    report_rows(evaluate_targets(statistics))


if __name__ == "__main__":
    main()
