"""Measure the console's put-to-page latency, and the effect of ten open pages on the IOC's latency."""

import asyncio
import random
import time
from contextlib import ExitStack

import aiohttp
import numpy as np
from common import open_harness
from follower import build_database, write_machine
from speed_table import compare_with_baseline, compare_with_limit, report_rows

# isort: split
import reload_traffic
from browser import launch_chromium, open_page, start_console

INPUT_COUNT = 14
OUTPUT_COUNT = 6
PAGE_COUNT = 10
PUT_COUNT = 100
ROUND_COUNT = 4
TRAFFIC_SECONDS = 4

# Records the timestamp of the animation frame that renders each change.
RECORD_CHANGES_SCRIPT = """() => {
    window.changes = [];
    const record = () => changes.push(performance.timeOrigin + performance.now());
    const number = document.querySelector('[data-pv="TWIN:PRED:Y0"]');
    new MutationObserver(() => requestAnimationFrame(record)).observe(number, {childList: true});
}"""


def measure_page_latencies(harness, page):
    """Return the latency in ms from each put to the frame of `page` that renders it."""
    page.evaluate(RECORD_CHANGES_SCRIPT)
    put_times = []
    for index in range(PUT_COUNT):
        put_times.append(1e3 * time.time())
        harness.put("IN:0", 0.3 + 0.4 * (index % 2))
        time.sleep(random.uniform(0.15, 0.3))
    change_times = np.array(page.evaluate("changes"))
    return change_times[np.searchsorted(change_times, put_times)] - put_times


def measure_ioc_latencies(harness):
    """Return the input-to-prediction latencies in ms under puts at 120 Hz."""
    harness.purge_channels()
    with reload_traffic.generate_traffic(harness, "IN:0", "IN:0", "TWIN:PRED:Y5", 0.5) as traffic:
        time.sleep(TRAFFIC_SECONDS)
    return list(1e3 * np.array(traffic.latencies[20:]))


async def read_feeds(address):
    """Read `PAGE_COUNT` WebSocket feeds at `address`, to emulate pages that are rendered on other hosts."""

    async def read_feed(session):
        async with session.ws_connect(f"{address}feed") as feed:
            async for _ in feed:
                pass

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(read_feed(session) for _ in range(PAGE_COUNT)))


def main():
    """Run the benchmark and print its results."""
    latencies = {"no console": [], "a console": [], "ten pages, drawn elsewhere": [], "ten pages, drawn here": []}
    with open_harness() as harness, launch_chromium() as browser:
        config = write_machine(harness.directory, INPUT_COUNT, OUTPUT_COUNT)
        harness.start_soft_ioc(build_database(INPUT_COUNT))
        harness.start_agent(config)
        harness.propose()
        for round_index in range(ROUND_COUNT):
            latencies["no console"] += measure_ioc_latencies(harness)
            address = start_console(harness, config)
            latencies["a console"] += measure_ioc_latencies(harness)
            feed_future = asyncio.run_coroutine_threadsafe(read_feeds(address), harness.network.loop)
            latencies["ten pages, drawn elsewhere"] += measure_ioc_latencies(harness)
            feed_future.cancel()
            with ExitStack() as pages:
                for page_index in range(PAGE_COUNT):
                    page = pages.enter_context(open_page(browser, address))
                    page.wait_for_selector("#trends .trace")
                    if round_index == page_index == 0:
                        page_latencies = measure_page_latencies(harness, page)
                time.sleep(3)
                latencies["ten pages, drawn here"] += measure_ioc_latencies(harness)
            harness.stop_process("console")
    print("| Beside the agent | p50, ms | p99, ms |\n| --- | --- | --- |")
    for name, samples in latencies.items():
        print(f"| {name} | {np.median(samples):.2f} | {np.percentile(samples, 99):.2f} |")
    print(f"From a put to the page: {np.median(page_latencies):.0f} ms at p50")
    rows = [
        compare_with_limit("The console, from a put to the page, p99", np.percentile(page_latencies, 99), "ms", 100)
    ]
    baseline = np.median(latencies["no console"])
    for name in list(latencies)[2:]:
        rows.append(
            compare_with_baseline(
                f"Live with {name}, p50", np.median(latencies[name]), "ms", "no console", baseline, 1.2
            )
        )
    report_rows(rows)


if __name__ == "__main__":
    main()
