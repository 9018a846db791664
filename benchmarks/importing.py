"""Measure the time and peak memory of `beamtwin import` on 20 PVs at 1 Hz, against a pandas script.

Each runs in a separate process, against a loopback archiver that generates its responses on demand.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from processes import measure_process
from speed_table import compare_with_baseline, compare_with_limit, report_rows

START_TIME = 1767225600
DAY_SECONDS = 86400
MOVE_INTERVAL_SECONDS = 300
KNOBS = [f"Q{number}" for number in range(7)]
OUTPUTS = [f"X{number}" for number in range(5)]
PVS = [*(f"{knob}:{end}" for knob in KNOBS for end in ("SP", "RB")), *OUTPUTS, "OK"]
CONFIG = {
    "inputs": {knob: {"range": [0, 10], "setpoint": f"{knob}:SP", "readback": f"{knob}:RB"} for knob in KNOBS},
    "outputs": {name: {"measured": name} for name in OUTPUTS},
    "safety": {"permits": {"OK": 1}, "settle": 2},
}
EVENT_TEMPLATE = b'{ "secs": 0000000000, "val": 0.000000000000, "nanos": %9d, "severity":0, "status":0 },\n'


def build_response(pv, start, end):
    """Return the archiver's JSON for `pv` from `start` to `end` (Unix seconds).

    Each PV has a different phase within the second. The beam is off for one minute of each hour.
    """
    pv_index = PVS.index(pv)
    seconds = np.arange(int(start) - 1, int(end))
    noise = np.sin(seconds * (12.9898 + pv_index)) * 43758.5453 % 1
    values = 5 + 4 * np.sin(seconds // MOVE_INTERVAL_SECONDS * (1 + pv_index // 2))
    if pv == "OK":
        values = (seconds % 3600 < 3540).astype(float)
    elif not pv.endswith("SP"):
        values += 0.01 * noise
    lines = np.tile(np.frombuffer(EVENT_TEMPLATE % ((pv_index + 1) * 4 * 10**7), np.uint8), (len(seconds), 1))
    for numbers, digit_columns in ((seconds, range(10, 20)), ((values * 1e12).astype(int), [29, *range(31, 43)])):
        for column in reversed(digit_columns):
            numbers, digits = np.divmod(numbers, 10)
            lines[:, column] = digits + ord("0")
    return b'[{"meta": {"name": "%s"}, "data": [\n%s]}]' % (pv.encode(), lines.tobytes()[:-2])


def import_with_pandas(url, start, end, output_path):
    """Write the steady-state rows to `output_path`, fetching one day of one PV per request on four threads.

    This baseline parses only the fields that it needs, and ignores disconnections.
    """
    import pandas as pd

    def fetch_day(pv, day_start):
        query = f"pv={pv}&from={format_timestamp(day_start)}&to={format_timestamp(day_start + DAY_SECONDS)}"
        with urlopen(f"{url}/retrieval/data/getData.json?{query}") as response:
            data = json.loads(response.read())[0]["data"]
        times = np.array([event["secs"] + event["nanos"] / 1e9 for event in data])
        values = np.array([event["val"] if event["severity"] < 3 else np.nan for event in data])
        return pd.DataFrame({"time": times, pv: values})

    def fetch_pv(pv):
        return pd.concat(
            [fetch_day(pv, day_start) for day_start in range(int(start), int(end), DAY_SECONDS)]
        ).drop_duplicates("time")

    with ThreadPoolExecutor(4) as executor:
        frames = dict(zip(PVS, executor.map(fetch_pv, PVS), strict=True))
    table = frames.pop(OUTPUTS[-1])
    for frame in frames.values():
        table = pd.merge_asof(table, frame, on="time")
    last_move_time = table.time.where(table.filter(like=":SP").diff().ne(0).any(axis=1)).ffill()
    steady_rows = table[(table.time >= last_move_time + 2) & (table.OK == 1)].dropna()
    steady_rows[["time", *(f"{knob}:RB" for knob in KNOBS), *OUTPUTS]].to_parquet(output_path)


def format_timestamp(seconds):
    """Return Unix time `seconds` in ISO 8601."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}Z"


def main():
    """Run the benchmark and print its results."""
    import common  # noqa: F401 (extends sys.path)
    import pyarrow.parquet
    from archiver_server import ArchiverServer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, nargs=2, default=[3, 30])
    short_days, long_days = parser.parse_args().days
    usages = {}
    lines = []
    with tempfile.TemporaryDirectory() as directory, ArchiverServer(build_response) as server:
        config = Path(directory, "machine.yaml")
        config.write_text(json.dumps(CONFIG))
        for tool, days in (
            ("beamtwin import", short_days),
            ("json and pandas", short_days),
            ("beamtwin import", long_days),
        ):
            end = START_TIME + days * DAY_SECONDS
            output_path = Path(directory, f"{len(usages)}.parquet")
            beamtwin_command = ["-m", "beamtwin", "import", config, "--archiver", server.url]
            beamtwin_command += ["--from", START_TIME, "--to", end, "--out", output_path]
            peer_command = [__file__, "peer", server.url, START_TIME, end, output_path]
            usage = measure_process(*(beamtwin_command if tool == "beamtwin import" else peer_command))
            usages[tool, days] = usage
            row_count = pyarrow.parquet.read_metadata(output_path).num_rows
            lines.append(
                f"| {tool} | {days} | {row_count:,} "
                f"| {usage.seconds:.1f} s | {usage.cpu_seconds:.1f} s | {usage.peak_mb:.0f} MB |"
            )
    print("| | Days | Rows kept | Time | CPU time | Peak memory |", "| --- " * 6 + "|", *lines, sep="\n")
    short_seconds = usages["beamtwin import", short_days].seconds
    long_usage = usages["beamtwin import", long_days]
    baseline = usages["json and pandas", short_days].seconds
    report_rows(
        [
            compare_with_baseline(
                f"`import`, {short_days} days of 20 PVs at 1 Hz", short_seconds, "s", "json and pandas", baseline, 1 / 2
            ),
            compare_with_baseline(
                f"`import`, {long_days} days",
                long_usage.seconds,
                "s",
                f"{short_days} days",
                short_seconds,
                1.1 * long_days / short_days,
            ),
            compare_with_limit(f"`import`, {long_days} days, peak memory", long_usage.peak_mb, "MB", 2000),
        ]
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        import_with_pandas(*sys.argv[2:])
    else:
        main()
