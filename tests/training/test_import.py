"""Tests of `beamtwin import`: alignment of PV samples to rows, the archiver client and Phoebus exports."""

import itertools
import json
import threading
import time
from concurrent.futures import CancelledError
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from archiver_server import ArchiverServer, create_responder, create_sample, encode_reply
from cli_runner import invoke_cli
from hypothesis import given, settings
from hypothesis import strategies as st

from beamtwin import BeamtwinError
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.pv.transport import make_reading
from beamtwin.config.load import load_config, parse_config
from beamtwin.config.steady_state import has_moved
from beamtwin.config.variables import Input
from beamtwin.training.archiver.client import ArchiverClient, FetchLimits
from beamtwin.training.archiver.source import ArchiverSource, parse_time_range
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.importing.alignment import align_streams
from beamtwin.training.importing.output_table import ImportSummary, convert_to_arrow, write_import_table
from beamtwin.training.importing.plan import build_plan_from_config
from beamtwin.training.readers.archiver_replies import decode_reply, parse_reply

T0 = 1767600000
SIMPLE_CONFIG = "inputs: {q: {range: [0, 10], setpoint: Q}}\noutputs: {x: {measured: X}}\n"
FULL_CONFIG = """
inputs:
  q: {range: [0, 10], setpoint: Q, readback: Q:RB}
  phase: {range: [-180, 180], period: 360, readback: SR{RF:1}Phs-I}
  fixed: {range: [0, 9], default: 3}
outputs:
  share: {measured: {pv: OUT, divide_by: IN, scale: 100, window: 2.3}, valid_when: {IN: {min: 1, max_age: 5}}}
  peak: {measured: {pv: WAVE, reduce: p80, last: 4}}
safety: {permits: {OK: 1}, settle: 2}
context: [MODE, ION]
"""
NO_BACKOFF_LIMITS = FetchLimits(backoff_factor=0)


def parse_test_config(text=SIMPLE_CONFIG):
    """Parse `text` as a config."""
    return parse_config(text.encode(), Path("m.yaml"))


def create_samples(*events):
    """Return archiver samples for `events`, each of which is (seconds after `T0`, value, ...)."""
    return [create_sample(T0 + offset, *arguments) for offset, *arguments in events]


def sample_each_second(end, get_value, phase=0.25):
    """Return a sample of `get_value(offset)` at `phase` within each of the first `end` seconds after `T0`."""
    return [create_sample(T0 + second + phase, get_value(second + phase)) for second in range(end)]


def collect_rows(chunks, plan):
    """Return the rows of `chunks` as a data frame with times relative to `T0`, and their summary."""
    summary = ImportSummary()
    tables = []
    for chunk in chunks:
        summary.add_batch(chunk)
        tables.append(convert_to_arrow(chunk, plan.variables).to_pandas())
    rows = pd.concat(tables, ignore_index=True)
    return rows.assign(time=(rows.time - pd.Timestamp(T0, unit="s", tz="UTC")).dt.total_seconds()), summary


def align_samples(pvs, text=SIMPLE_CONFIG, chunk_size=10**6):
    """Align the samples of `pvs` in chunks of `chunk_size` for the config `text`. Return the rows and their summary."""
    plan = build_plan_from_config(parse_test_config(text))
    series = {pv: parse_reply("r", [{"meta": {"name": pv}, "data": data}])[0][1] for pv, data in pvs.items()}
    streams = {
        pv: iter([pv_series[start : start + chunk_size] for start in range(0, len(pv_series), chunk_size)])
        for pv, pv_series in series.items()
    }
    return collect_rows(align_streams(plan, streams), plan)


def fetch_rows(server, end, limits=NO_BACKOFF_LIMITS, text=SIMPLE_CONFIG):
    """Import the first `end` seconds after `T0` from `server`. Return the rows and their summary."""
    plan = build_plan_from_config(parse_test_config(text))
    return collect_rows(ArchiverSource(server.url, plan, (T0, T0 + end), limits), plan)


@pytest.fixture
def berlin_timezone(monkeypatch):
    """Set the local time zone to Central European Time."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def test_alignment_counts_dropped_rows_by_reason():
    x = sample_each_second(100, lambda offset: offset)
    x[50]["severity"] = 3
    x[51]["val"] = float("nan")
    del x[52]["val"]
    x[53]["val"] = [1, 2]
    q = create_samples((-1e6, 1), (10, 2), (11, 3), (12, 4), (40, 4))
    q[-1]["fields"] = {"cnxlostepsecs": str(T0 + 30), "cnxregainedepsecs": str(T0 + 40)}
    pvs = {"Q": q, "X": x, "OK": create_samples((-9, 1), (70, 0), (80, 1))}
    rows, summary = align_samples(pvs, SIMPLE_CONFIG + "safety: {permits: {OK: 1}}")
    dropped_seconds = {10, 11, 12, *range(30, 41), 50, 51, 52, 53, *range(70, 81)}
    assert list(rows.x) == list(rows.time) == [second + 0.25 for second in range(100) if second not in dropped_seconds]
    assert list(rows.q) == [1] * 10 + [4] * (len(rows) - 10)
    assert summary.dropped_rows == {
        "ramp: moving, or within `safety.settle` of a move": 5,
        "disconnected: Q": 10,
        "invalid: X is INVALID, missing or not finite": 3,
        "invalid: X is an array; give `reduce` under `measured`": 1,
        "beam off: OK fails its condition": 10,
    }
    assert str(summary).startswith("Kept 71 of 100 rows")


def test_input_is_averaged_over_readings_of_all_outputs():
    text = "inputs: {q: {range: [0, 10], readback: Q, tolerance: 1}}\nsafety: {settle: 0}\n"
    text += "outputs: {x: {measured: X}, y: {measured: Y}}"
    q = create_samples((-9, 5), (0.3, 5.001), (0.35, 5.002), (0.6, 5.003), (1.9, 5.004))
    rows, _ = align_samples(
        {"Q": q, "X": create_samples((0.2, 1), (0.6, 1), (1.5, 1)), "Y": create_samples((0.4, 1), (0.7, 1))}, text
    )
    assert list(rows.q) == pytest.approx([(5 + 5.002 + 2 * 5.003) / 4, 5.003], abs=1e-12)


def test_measurement_is_never_paired_with_later_setting():
    rows, _ = align_samples(
        {"Q": create_samples((0, 1), (20, 2), (40, 3), (60, 4)), "X": create_samples((5, 10), (45, 30))}
    )
    assert list(zip(rows.q, rows.x, strict=True)) == [(1, 10), (3, 30)]


def test_output_that_updates_on_each_move_gives_one_row_per_segment():
    moves = [(10 * step, step) for step in range(5)]
    rows, _ = align_samples(
        {"Q": create_samples(*moves), "X": create_samples(*((offset - 0.01, 2 * q) for offset, q in moves))}
    )
    assert list(rows.x) == list(2 * rows.q) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("pvs", ["setpoint: Q, readback: RB", "readback: RB, tolerance: 0.05"])
@pytest.mark.parametrize("rate", [1, 10])
def test_alignment_waits_for_self_ramping_supply(pvs, rate):
    def compute_field(offset):
        return float(np.clip(1 + (offset - 20.1) / 5, 1, 5))

    readback = [create_sample(T0 + step / rate - 0.1, compute_field(step / rate - 0.1)) for step in range(60 * rate)]
    pv_samples = {
        "Q": create_samples((-99, 1), (20.1, 5)),
        "RB": readback,
        "X": sample_each_second(60, compute_field, 0.6),
    }
    rows, _ = align_samples(pv_samples, SIMPLE_CONFIG.replace("setpoint: Q", pvs))
    assert len(rows) > 30
    assert set(rows.x) == {1, 5}
    np.testing.assert_allclose(rows.q, rows.x, atol=0.05)


@pytest.mark.parametrize("ion", ["Ar 9+", [*b"Ar 9+", 0]])
def test_imported_values_and_context_match_agent(ion):
    pv_values = {"Q": 2, "Q:RB": 2.01, "SR{RF:1}Phs-I": 350, "IN": 4, "OUT": 3, "OK": 1, "MODE": 2, "ION": ion}
    pv_values["WAVE"] = [1e6, 1, float("nan"), 5, 2]
    pvs = {pv: sample_each_second(9, lambda _, value=value: value) for pv, value in pv_values.items()}
    row = align_samples(pvs, FULL_CONFIG)[0].iloc[-1]
    machine_state = MachineState(parse_test_config(FULL_CONFIG))
    readings = {
        pv: make_reading(np.array(value) if isinstance(value, list) else value, time.time_ns(), 0)
        for pv, value in pv_values.items()
    }
    machine_state.update_reading("IN", readings["IN"])
    assert row.context == machine_state.get_context(readings) == "MODE = 2, ION = 'Ar 9+'"
    assert [row[name] for name in ("q", "phase", "fixed")] == [
        machine_state.get_input(name, readings) for name in ("q", "phase", "fixed")
    ]
    assert [row.share, row.peak] == [machine_state.measure_output(name, readings) for name in ("share", "peak")]


def test_ratio_divides_window_averages():
    pvs = {"Q": create_samples((-9, 1)), "X": create_samples((0, 1), (1, 9)), "D": create_samples((0, 2), (1, 6))}
    rows, _ = align_samples(pvs, SIMPLE_CONFIG.replace("measured: X", "measured: {pv: X, divide_by: D, window: 2}"))
    assert list(rows.x) == [10 / 8]


@pytest.mark.parametrize("keys", [{}, {"setpoint": "Q"}, {"tolerance": "2%"}, {"period": 40}])
def test_import_tolerances_match_agent(keys):
    spec = Input(range=(-5, 5), **keys)
    rng = np.random.default_rng(0)
    references = rng.normal(0, 30, 500)
    values = references + rng.normal(0, 1, 500) * 10 ** rng.uniform(-2, 1, 500)
    expected = [not spec.is_close(*pair) for pair in zip(values, references, strict=True)]
    assert list(has_moved(spec, values, references)) == expected
    assert [has_moved(spec, *pair) for pair in zip(values, references, strict=True)] == expected


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(3, 60))
def test_alignment_is_independent_of_chunk_size(seed, size):
    rng = np.random.default_rng(seed)

    def create_stream(count, values):
        times = np.unique(rng.uniform(0, 900, count).round(1))
        events = [create_sample(T0 + offset, values(offset), 3 * (rng.random() < 0.01)) for offset in times]
        for event in rng.choice(events, count // 100):
            event["fields"] = {"cnxlostepsecs": str(event["secs"] - rng.integers(200))}
        return events

    def compute_step(offset):
        return offset // 90

    pvs = {
        "Q": create_stream(100, compute_step),
        "Q:RB": create_stream(400, lambda offset: compute_step(offset) + rng.normal(0, 0.01)),
        "SR{RF:1}Phs-I": create_stream(50, lambda _: rng.normal(180, 6)),
        "IN": create_stream(400, lambda _: rng.normal(3)),
        "OUT": create_stream(400, lambda _: rng.normal(2)),
        "WAVE": create_stream(40, lambda _: rng.normal(size=5).tolist()),
        "OK": create_stream(30, lambda _: int(rng.random() < 0.9)),
        "MODE": create_stream(20, lambda offset: offset // 400),
        "ION": create_stream(20, lambda offset: "ab"[int(offset > 500)]),
    }
    unchunked, summary = align_samples(pvs, FULL_CONFIG)
    chunked, chunked_summary = align_samples(pvs, FULL_CONFIG, size)
    assert len(unchunked) > 10
    pd.testing.assert_frame_equal(unchunked, chunked, check_exact=True)
    assert summary == chunked_summary


@pytest.mark.parametrize(
    "limits", [NO_BACKOFF_LIMITS, FetchLimits(target_chunk_bytes=9000), FetchLimits(max_reply_bytes=5000)]
)
@pytest.mark.parametrize("reconnect_offset", [5000, 90_000])
def test_disconnection_reported_in_later_chunk_drops_earlier_rows(limits, reconnect_offset):
    q = [create_sample(T0 - 1e7, 1), create_sample(T0 + reconnect_offset, 1, fields={"cnxlostepsecs": str(T0 + 100)})]
    x = [create_sample(T0 + offset, offset) for offset in range(-50, 7000, 10)]
    with ArchiverServer(create_responder({"Q": q, "X": x})) as server:
        rows, summary = fetch_rows(server, 6000, limits)
    assert list(rows.x) == [*range(0, 100, 10), *range(reconnect_offset + 10, 6000, 10)]
    assert summary.kept_rows + summary.dropped_rows.total() == 600
    assert sum(pv == "X" for pv, *_ in server.requests) > 1


@given(
    st.lists(
        st.tuples(st.floats() | st.sampled_from([1, None, '"val": NaN', [1, float("nan")], True]), st.integers(0, 3)),
        max_size=3,
    ),
    st.sampled_from([{}, {"fields": {"EGU": "A"}}, {"fields": {"DESC": "}{"}}, {"fields": {"cnxlostepsecs": "0"}}]),
)
def test_reply_decoder_matches_standard_library(events, extra_fields):
    samples = [create_sample(T0 + index / 3, *event) for index, event in enumerate([(1.5, 0), *events])]
    samples[-1] |= extra_fields
    body = encode_reply("X", samples)
    ((_, series),) = parse_reply("r", decode_reply(body))
    ((_, expected),) = parse_reply("r", json.loads(body))
    assert len(series) >= len(samples)
    np.testing.assert_equal([series.times, series.kinds], [expected.times, expected.kinds])
    for index in range(len(series)):
        np.testing.assert_equal(series.get_value(index), expected.get_value(index))
    for sample in samples:
        (index,) = np.flatnonzero(series.times == sample["secs"] + sample["nanos"] / 1e9)
        if isinstance(sample["val"], float) and np.isfinite(sample["val"]) and sample["severity"] < 3:
            assert series.values[index] == sample["val"]


@pytest.mark.parametrize("metadata", [b'2" quadrupole', b"a\tb\\", b"\xb5A"], ids=["quote", "backslash", "latin-1"])
@pytest.mark.parametrize("units", [b"A", b"\xb5A"])
def test_reply_decoder_ignores_unescaped_or_non_utf8_metadata(metadata, units):
    body = encode_reply("PV_NAME", [create_sample(T0, 1.5), create_sample(T0 + 1, 2.5, fields={"EGU": "UNITS"})])
    body = body.replace(b'PV_NAME"', b'X", "DESC": "%b"' % metadata).replace(b"UNITS", units)
    ((_, series),) = parse_reply("r", decode_reply(body))
    assert list(series.values) == [1.5, 2.5]


STEADY_PVS = {"Q": create_samples((-1e6, 1)), "X": sample_each_second(400, float)}


@pytest.mark.parametrize("failure", [503, "hang", "cut", "cut, with no length"])
def test_archiver_client_retries_transient_failure(failure):
    with ArchiverServer(create_responder(STEADY_PVS), {"X": [failure]}) as server:
        limits = FetchLimits(0.3 if failure == "hang" else 60, retry_count=30, backoff_factor=0)
        assert list(fetch_rows(server, 20, limits)[0].x) == [second + 0.25 for second in range(20)]


def test_closing_archiver_client_cancels_retries():
    is_requested = threading.Event()
    with ArchiverServer(lambda *_: is_requested.set(), {"X": itertools.repeat(503)}) as server:
        client = ArchiverClient(server.url, FetchLimits(backoff_factor=60))
        with client:
            future = client.submit_fetch("X", T0, T0 + 1)
            assert is_requested.wait(60)
    assert isinstance(future.exception(), CancelledError)


@pytest.mark.parametrize(
    ("pvs", "failures", "message"),
    [
        (STEADY_PVS, [None, *[500] * 4], "Q: the request from .* failed after 3 retries: too many 500 error responses"),
        (STEADY_PVS, ["cut"] * 4, "Q: the request from .* failed after 3 retries: .*IncompleteRead"),
        (STEADY_PVS, [403], "Q: the archiver returned 403"),
        ({"Q": []}, [], r"has no PV X \(404\)"),
        (STEADY_PVS | {"X": []}, [], "no output has a sample"),
        (STEADY_PVS | {"Q": []}, [], "(?s)all rows were dropped.* 20  no data: Q has no sample yet"),
    ],
)
def test_failed_import_preserves_existing_table(tmp_path, pvs, failures, message):
    (output_path := tmp_path / "t.parquet").write_bytes(b"old")
    plan = build_plan_from_config(parse_test_config())
    with (
        ArchiverServer(create_responder(pvs), {"Q": failures}) as server,
        pytest.raises(BeamtwinError, match=message),
    ):
        write_import_table(
            [ArchiverSource(server.url, plan, (T0, T0 + 20), NO_BACKOFF_LIMITS)], plan.variables, output_path
        )
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(output_path, b"old")]


def test_import_needs_only_setpoint_or_readback():
    with ArchiverServer(create_responder(STEADY_PVS)) as server:
        rows, _ = fetch_rows(server, 20, text=SIMPLE_CONFIG.replace("setpoint: Q", "setpoint: Q, readback: GONE"))
    assert list(rows.q) == [1] * 20


def test_times_without_zone_are_local(berlin_timezone):
    assert parse_time_range("2026-01-05 09:00", "2026-01-05T08:00:10Z") == (T0, T0 + 10)
    assert np.diff(parse_time_range("2025-10-26", "2025-10-27")) == 25 * 3600


@pytest.mark.parametrize(
    ("text", "message"), [("2025-10-26 02:30", "twice"), ("2025-03-30 02:30", "skipped"), ("01/02/2026", "ambiguous")]
)
def test_ambiguous_or_nonexistent_local_time_is_rejected(berlin_timezone, text, message):
    with pytest.raises(BeamtwinError, match=f"--from: .*{message}"):
        parse_time_range(text, None)


@pytest.fixture
def config_path(tmp_path):
    """Return the path of a config whose input has a scaled column."""
    path = tmp_path / "m.yaml"
    path.write_text(SIMPLE_CONFIG.replace("setpoint: Q", "setpoint: Q, column: {name: q, scale: 2}"))
    return path


@pytest.fixture
def source_files(tmp_path):
    """Return the paths of a CSV table and of the saved archiver replies for `STEADY_PVS`."""
    (tmp_path / "t.csv").write_text("q,x,run\n1,2,=a\n,3,b\n")
    for pv, samples in STEADY_PVS.items():
        (tmp_path / f"{pv}.json").write_bytes(encode_reply(pv, samples))
    return [tmp_path / name for name in ("t.csv", "Q.json", "X.json")]


def test_imported_table_gives_same_dataset_as_sources(tmp_path, config_path, source_files):
    output_path = tmp_path / "t.parquet"
    output = invoke_cli("import", config_path, *source_files[:2], "--data", source_files[2], "--out", output_path)
    assert "Kept 401 of 402 rows" in output
    pd.read_parquet(output_path).to_parquet(copy := tmp_path / "copy.parquet")
    direct, *read_back = (
        load_training_data(paths, load_config(config_path), with_origins=True)
        for paths in (source_files, [output_path], [copy])
    )
    assert direct.inputs[:2, 0].tolist() == [2, 1]
    for data in read_back:
        np.testing.assert_equal([data.inputs, data.outputs], [direct.inputs, direct.outputs])
        np.testing.assert_equal(data.origins["time"], direct.origins["time"])
        assert list(data.origins["run"][:2]) == ["=a", ""]


def test_import_overwrites_only_its_own_earlier_output(tmp_path, config_path, source_files):
    output_path = tmp_path / "t.parquet"
    copy_path = tmp_path / "copy.parquet"
    assert "Kept 1 of 2 rows" in invoke_cli("import", config_path, source_files[0], "--out", output_path)
    pd.read_parquet(output_path).to_parquet(copy_path)
    with pytest.raises(BeamtwinError, match="is also an input file"):
        invoke_cli("import", config_path, output_path, "--out", output_path)
    with pytest.raises(BeamtwinError, match="was not written by `import`"):
        invoke_cli("import", config_path, output_path, "--out", copy_path)
    invoke_cli("import", config_path, *source_files, "--out", output_path)
    assert len(pd.read_parquet(output_path)) == 401


def test_import_command_fetches_time_range_from_archiver(tmp_path, config_path):
    with ArchiverServer(create_responder(STEADY_PVS)) as server:
        options = ["--archiver", f"{server.url}/retrieval/", "--out", tmp_path / "t.parquet"]
        time_range = ["--from", datetime.fromtimestamp(T0).isoformat(), "--to", T0 + 30]
        assert "Kept 30 of 30" in invoke_cli("import", config_path, *options, *time_range)


def test_missing_context_pv_drops_whole_context_with_warning(source_files, caplog):
    config = parse_test_config(SIMPLE_CONFIG + "context: [Q, MODE]")
    data = load_training_data(source_files[1:], config, with_origins=True)
    assert set(data.origins["context"]) == {""}
    assert "has no MODE, so the whole context (Q, MODE) is dropped" in caplog.text


@pytest.mark.parametrize("layout", ["table", "blocks"])
def test_phoebus_export_is_read_across_dst_transition(tmp_path, berlin_timezone, layout):
    start = datetime.fromisoformat("2025-10-26T00:30Z").timestamp()
    timestamps = [f"{datetime.fromtimestamp(start + 600 * step):%Y-%m-%d %H:%M:%S}.250" for step in range(7)]
    q = ["1", "1", "2", "2", "2", "Disconnected", "3"]
    x = ["10", "11", "11", "20", "21", "22", "30"]
    severity = ["NONE", "MINOR", "MINOR", "NONE", "INVALID", "NONE", "NONE"]
    extra = "Negative Error\tPositive Error\tSeverity\tStatus"
    mode = "Argon (2)"
    text = "# Created by CS-Studio Data Browser\n#\n# Start Time : 2025-10-26 02:30:00.000\n\n"
    if layout == "table":
        text += f"# Channel: Q\n#\n# Channel: X\n\n# Time\tQ Value\tX Value\t{extra}\tM Value\n"
        text += "".join(
            "{}\t{}\t{}\t0\t0\t{}\tok\t{mode}\n".format(*row, mode=mode)
            for row in zip(timestamps, q, x, severity, strict=True)
        )
    else:
        text += "# Channel: Q\n#\n# Time\tValue\n" + "".join(
            f"{(start + 600 * step + 0.25) * 1000:.0f}\t{q[step]}\n" for step in (0, 2, 5, 6)
        )
        text += f"\n# Channel: M\n# Time\tValue\n2025-10-01 00:00:00.000\t{mode}\n\n"
        text += f"# Channel: X\n# Name   : spot\n# Time\tValue\t{extra}\n"
        text += "".join(f"{timestamps[step]}\t{x[step]}\t0\t0\t{severity[step]}\tok\n" for step in (0, 1, 3, 4, 5, 6))
    (file := tmp_path / "export.txt").write_text("\ufeff" + text, newline="\r\n")
    data = load_training_data([file], parse_test_config(SIMPLE_CONFIG + "context: M"), with_origins=True)
    assert np.hstack([data.inputs, data.outputs]).tolist() == [[1, 10], [1, 11], [2, 20]]
    assert list(data.origins["time"] - start) == [0.25, 600.25, 1800.25]
    assert set(data.origins["context"]) == {"M = 2"}


def test_data_commands_accept_phoebus_export(tmp_path):
    lines = ["# Time\tQ:SP Value\tSCR:X Value"]
    for step, q in enumerate(np.random.default_rng(0).uniform(0, 9, 40)):
        lines += [f"{(T0 + 9 * step) * 1000}\t{q}\t-50", f"{(T0 + 9 * step + 3) * 1000}\t{q}\t{2 * q + 1}"]
    (file := tmp_path / "export.txt").write_text("\n".join(lines).replace("-50", "#N/A"))
    config_path = tmp_path / "m.yaml"
    model = tmp_path / "model"
    invoke_cli("init", "--data", file, "--inputs", "Q:SP", "--outputs", "scr:x", "--out", config_path)
    assert '# setpoint: "Q:SP"' in config_path.read_text()
    invoke_cli("train", config_path, "--data", file, "--out", model, "--recipe", "quick")
    assert '"r2": 0.99' in invoke_cli("evaluate", model, "--data", file, "--json")
    invoke_cli("predict", model, "--input", file, "--out", output_path := tmp_path / "p.csv")
    assert list(pd.read_csv(output_path).time[:3] - T0) == [0, 3, 9]


SUPPLY_CONFIG = "inputs: {q: {range: [0, 10], setpoint: Q, readback: Q:RB}}\noutputs: {x: {measured: X}}\n"


def sample_at_5_hz(end, get_value, posts_repeats=True):
    """Return samples of `get_value(offset)` for `end` seconds. Unless `posts_repeats`, only changes are archived."""
    events = [(offset, get_value(offset)) for offset in np.arange(0.1, end, 0.2).tolist()]
    changes = [event for previous, event in itertools.pairwise([(0, None), *events]) if event[1] != previous[1]]
    return create_samples(*(events if posts_repeats else changes))


@pytest.mark.parametrize("chunk_size", [10**6, 70])
@pytest.mark.parametrize("posts_repeats", [False, True])
def test_import_drops_saturated_diagnostic(chunk_size, posts_repeats):
    rng = np.random.default_rng(0)

    def get_setting(offset):
        return 8 if 50 < offset < 450 else 2

    pvs = {
        "Q": create_samples((-9, 2), (50, 8), (450, 2)),
        "X": sample_at_5_hz(500, lambda offset: min(get_setting(offset) + rng.normal(0, 0.01), 6), posts_repeats),
    }
    rows, summary = align_samples(pvs, chunk_size=chunk_size)
    assert len(rows) > 90
    assert rows.x.to_numpy() == pytest.approx(rows.q.to_numpy(), abs=0.05)
    assert any("stuck: X" in reason for reason in summary.dropped_rows) == posts_repeats


@pytest.mark.parametrize("chunk_size", [10**6, 70])
def test_import_learns_readback_noise_of_twice_the_tolerance(chunk_size):
    rng = np.random.default_rng(0)

    def get_setting(offset):
        return 2 + offset // 100

    pvs = {
        "Q": create_samples((-9, 2), (100, 3), (200, 4)),
        "Q:RB": sample_at_5_hz(300, lambda offset: get_setting(offset) + rng.normal(0, 0.1)),
        "X": sample_each_second(300, get_setting),
    }
    rows, _ = align_samples(pvs, SUPPLY_CONFIG, chunk_size)
    assert len(rows) > 250
    assert rows.q.to_numpy() == pytest.approx(rows.x.to_numpy(), abs=0.45)


@pytest.mark.parametrize("chunk_size", [10**6, 70])
@pytest.mark.parametrize("posts_repeats", [False, True])
def test_import_drops_rows_while_readback_is_stuck(chunk_size, posts_repeats):
    pvs = {
        "Q": create_samples((-9, 2), (50, 8)),
        "Q:RB": sample_at_5_hz(500, lambda offset: 2 if offset < 450 else 8, posts_repeats),
        "X": sample_each_second(500, lambda offset: 2 if offset < 50 else 8),
    }
    rows, _ = align_samples(pvs, SUPPLY_CONFIG, chunk_size)
    assert set(zip(rows.q, rows.x, strict=True)) == {(2, 2), (8, 8)}
