"""Tests of the readers of Excel workbooks, Xopt dumps, timestamps and YAML, with malformed input."""

import io
import json
import re
import zipfile
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from archiver_server import create_sample, encode_reply
from cli_runner import invoke_cli
from hypothesis import given, settings
from hypothesis import strategies as st

from beamtwin import BeamtwinError, load_model
from beamtwin.config.load import load_config, parse_config
from beamtwin.training.data.config_template import render_config_template
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.data.table_writer import write_table
from beamtwin.training.importing.file_source import read_file_batches
from beamtwin.training.importing.plan import build_plan_from_config
from beamtwin.training.readers import excel, table_reader
from beamtwin.training.readers.origins import read_origins
from beamtwin.training.readers.table_reader import read_table
from beamtwin.training.readers.timestamps import combine_dates_and_times, parse_unix_times

CONFIG = parse_config(b"inputs: {a: {range: [0, 20]}}\noutputs: {b: }", Path("m.yaml"))
XOPT_2_DUMP = """
evaluator: {function: !!python/object/apply:sys.exit [1]}
vocs:
  variables: {a: [0, 1e+1]}
  objectives: {b: MINIMIZE}
  constraints: {c: [LESS_THAN, 1e-6]}
  observables: [file]
data:
  a: {'10': 3, '2': 2, '0': 1}
  b: {'0': 1e-3, '10': .nan, '2': crashed}
  c: {'0': 5, '2': null}
  file: {'0': x.h5}
  xopt_error: {'0': false, '2': true, '10': false}
"""
REFERENCE_ROW_COUNTS = {
    "182023": 42,
    "184636": 44,
    "185157": 11,
    "190924": 84,
    "193908": 13,
    "213731": 133,
    "232929": 1,
    "facet_emittance": 14,
    "facet_schottky": 100,
}


def write_file(directory, name, content):
    """Write `content` (text or bytes) to the file `name` in `directory`, and return its path."""
    (path := directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def build_workbook(**sheets):
    """Return the bytes of an .xlsx file with `sheets`, each a list of rows. The sheet named `hidden` is hidden."""
    book = openpyxl.Workbook()
    content = io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def test_excel_reader_handles_titles_units_and_multiple_sheets(tmp_path):
    noon = datetime(2026, 1, 5, 12)
    content = build_workbook(
        notes=[["operator", "shift"], ["ann", 2]],
        monday=[
            ["Scan 12"],
            [],
            [None, "Time", " A ", "b"],
            [None, None, "kV", "mm"],
            [None, noon, 0.1 + 0.2, 2],
            [],
            [None, None, "3", "#N/A"],
        ],
        tuesday=[["b", "a"], [True, 5]],
        hidden=[["a", "b"], [9, 9]],
    )
    table = read_table(write_file(tmp_path, "t.xlsx", content), ["a", "b"])
    np.testing.assert_allclose(
        [table.read_numbers(table.find_header(name)) for name in "ab"], [[0.3, 3, 5], [2, np.nan, 1]], 1e-15
    )
    origins = read_origins(table, {})
    assert list(origins["run"]) == ["t.xlsx/monday", "t.xlsx/monday", "t.xlsx/tuesday"]
    assert origins["time"][0] == noon.timestamp()


def test_excel_reader_names_sheet_and_row_of_invalid_cell(tmp_path):
    file = write_file(
        tmp_path, "t.xlsx", build_workbook(scan=[[], ["a", "b", "two\nlines"], [1, 2], [], [3, "#DIV/0!"]])
    )
    with pytest.raises(BeamtwinError, match=re.escape("t.xlsx[scan]:5: column 'b': '#DIV/0!' is not a number")):
        load_training_data([file], CONFIG)


def test_xopt_2_dump_loads_from_yaml_and_json(tmp_path, caplog):
    as_json = json.dumps(yaml.safe_load(XOPT_2_DUMP.split("\n", 2)[2]))
    for file in write_file(tmp_path, "dump", XOPT_2_DUMP), write_file(tmp_path, "dump.json", as_json):
        table = read_table(file)
        np.testing.assert_equal([table.read_numbers(name) for name in "ab"], [[1, 2, 3], [1e-3, np.nan, np.nan]])
        assert f"{file}: 1 of 3 rows failed" in caplog.text
        config = parse_config(render_config_template("m", [table], [], []).encode(), Path("m.yaml"))
        assert (config.inputs["a"].range, list(config.outputs)) == ((0, 10), ["b", "c"])
        assert (config.objectives["b"].goal, config.constraints["c"].max) == ("minimize", 1e-6)
        (batch,) = read_file_batches([file], build_plan_from_config(config))
        assert (list(batch.run), list(batch.dropped_rows.values())) == ([file.name], [1, 1])


def test_each_workflow_step_is_separate_run(tmp_path):
    steps = {name: [{"xopt": {"data": {name: {"0": 1}, "b": {"0": 2}}}}] * 2 + [{}] for name in "ac"}
    file = write_file(tmp_path, "flow.yaml", yaml.safe_dump({"task_handlers": steps}))
    assert read_table(file).row_count == 4
    assert list(load_training_data([file], CONFIG, with_origins=True).origins["run"]) == [
        "flow.yaml/a/0",
        "flow.yaml/a/1",
    ]


@pytest.mark.parametrize(("name", "row_count"), REFERENCE_ROW_COUNTS.items())
def test_real_badger_and_xopt_runs_load_unmodified(reference_directory, tmp_path, name, row_count):
    (file,) = reference_directory.glob(f"runs/*/*{name}.yaml")
    config_path = tmp_path / "m.yaml"
    model = tmp_path / "model"
    assert read_table(file).row_count == row_count
    invoke_cli("init", "--data", file, "--out", config_path)
    invoke_cli("train", config_path, "--data", file, "--out", model, "--recipe", "quick")
    report = json.loads(invoke_cli("evaluate", model, "--data", file, "--json"))
    config = load_config(config_path)
    assert (report["rows"], list(report["outputs"])) == (row_count, list(config.outputs))
    if name == "193908":
        assert config.inputs["QUAD:LTUH:620:BCTRL"].range == (-34.9, -28.6)
        assert config.objectives["pulse_intensity_p80"].goal == "maximize"
        assert config.constraints["CBLM:UNDH:1375:I1_LOSS"].min == -30


def test_short_run_gives_constant_model_without_scores(tmp_path):
    file = write_file(tmp_path, "dump.yaml", XOPT_2_DUMP)
    config_path = tmp_path / "m.yaml"
    directory = tmp_path / "model"
    invoke_cli("init", "--data", file, "--out", config_path)
    invoke_cli("train", config_path, "--data", file, "--out", directory)
    model = load_model(directory)
    assert model.predict({"a": 7}) == pytest.approx({"b": 1e-3, "b_sigma": 1e-3, "c": 5, "c_sigma": 5})
    assert model.manifest.training.scores["c"].abs95 is None
    assert model.manifest.inputs["a"].covered == (1, 1)
    with pytest.raises(BeamtwinError, match="training needs 10"):
        invoke_cli("train", config_path, "--data", write_file(tmp_path, "t.csv", "a,b,c\n1,2,3\n"), "--out", directory)


@pytest.mark.parametrize(
    "cell",
    [
        "1767607200",
        "1767607200000",
        "2026-01-05T11:00+01:00",
        "05.01.2026 10:00:00,0 UTC",
        "2026/1/5 10:00Z",
        "05-JAN-2026 10:00 GMT",
        "January 5, 2026, 2:00 AM -08:00",
        "Mon Jan  5 10:00:00 UTC 2026",
    ],
)
def test_time_parser_accepts_common_formats(tmp_path, cell):
    file = write_file(tmp_path, "t.csv", f"Timestamp;a;b\n{cell};1;2\n;3;4\n")
    np.testing.assert_equal(load_training_data([file], CONFIG, with_origins=True).origins["time"], [1767607200, np.nan])


@settings(max_examples=15)
@given(st.lists(st.integers(0, 50 * 86400), max_size=4))
def test_time_formats_agree_with_iso(offsets):
    datetimes = [datetime(2025, 11, 13) + timedelta(seconds=offset) for offset in (0, 12 * 3600, *offsets)]
    days = [(value - datetime(1899, 12, 30)) / timedelta(days=1) for value in datetimes]

    def format_times(time_format):
        return pa.array([format(value, time_format) for value in datetimes])

    for cells in (
        *map(format_times, ("%m/%d/%Y %I:%M:%S %p", "%a, %d %B %Y %H:%M:%S")),
        pa.array([f"{day:.5f}".replace(".", ",") for day in days]),
        combine_dates_and_times(format_times("%I:%M:%S %p"), pa.array(map(int, days))),
        combine_dates_and_times(pa.array([day % 1 for day in days]), pa.array(map(int, days))),
        combine_dates_and_times(pa.array([day % 1 for day in days]), pa.array(days)),
    ):
        assert list(parse_unix_times(cells, "t", allow_excel_dates=True)) == [value.timestamp() for value in datetimes]


@pytest.mark.parametrize("cell", ["05-Jan-26 10:00", "Jan 5 10:00", "30 Feb 2026", "today", "2026-01-05 13:00 PM"])
def test_time_parser_rejects_ambiguous_or_invalid_time(cell):
    with pytest.raises(BeamtwinError, match=f"t: '{cell}' is not a time"):
        parse_unix_times(pa.array(["5 Jan 2026 10:00", cell]), "t")


@pytest.mark.parametrize(("other_cell", "month"), [("13/02/2026", 2), ("02/13/2026", 1), ("3.2.2026", 2)])
def test_other_row_resolves_order_of_day_and_month(other_cell, month):
    times = parse_unix_times(pa.array(["01/02/2026", other_cell]), "t")
    assert times[0] == datetime(2026, month, 3 - month).timestamp()


def test_invalid_date_is_reported_before_ambiguous_one():
    with pytest.raises(BeamtwinError, match="t: '02/30/2026 10:00' is not a time"):
        parse_unix_times(pa.array(["01/02/2026 10:00", "02/30/2026 10:00"]), "t")


@pytest.mark.parametrize("other_cell", [None, "", "2026-01-05", "2026-01-05T10:00:00Z", "2026-01-05T10"])
def test_ambiguous_date_is_rejected_beside_any_other_cell(other_cell):
    with pytest.raises(BeamtwinError, match="is ambiguous"):
        parse_unix_times(pa.array(["01/02/2026 10:00", other_cell]), "t")


def test_conflicting_orders_of_day_and_month_are_rejected():
    with pytest.raises(BeamtwinError, match="t: '13/02/2026' is ambiguous"):
        parse_unix_times(pa.array(["13/02/2026", "02/13/2026"]), "t")


def test_seconds_and_julian_dates_are_not_parsed_as_excel_dates(caplog):
    assert np.isnan(parse_unix_times(pa.array(["46027.5"]), "t")).all()
    assert "name the column `date`" in caplog.text
    assert np.isnan(parse_unix_times(pa.array(["61045.5"]), "t", allow_excel_dates=True)).all()
    assert np.isnan(parse_unix_times(pa.array(["202601051000"]), "t")).all()


def test_first_column_with_valid_times_is_used(tmp_path):
    (tmp_path / "uptime.csv").write_text("timestamp,datetime,a\n36600.5,2026-01-05 10:10:00,1\n")
    times = read_origins(table_reader.read_table(tmp_path / "uptime.csv"), {})["time"]
    assert times == [datetime(2026, 1, 5, 10, 10).timestamp()]


def test_ambiguous_date_is_rejected_only_when_times_are_read(tmp_path):
    file = write_file(tmp_path, "t.csv", "time,a,b\n01/02/2026,1,2\n")
    assert len(load_training_data([file], CONFIG)) == 1
    with pytest.raises(BeamtwinError, match=r"t\.csv: column 'time': '01/02/2026' is ambiguous"):
        load_training_data([file], CONFIG, with_origins=True)


BILLION_LAUGHS_YAML = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.yaml", "[" * 70 + "]" * 70, "nested more than 64 deep"),
        ("t.yaml", BILLION_LAUGHS_YAML, "aliases expand to more than 5,000,000"),
        ("t.yaml", "data: &a [*a]", "aliases expand to more than"),
        ("t.yaml", "data: *a", ":1: found undefined alias 'a'"),
        ("t.yaml", "data:\n  a: {'0': 1, '0': 2}", ":2: duplicate key '0'"),
        ("t.yaml", "data: {a: {'7': x}, b: {'7': 1}}", "row 7: column 'a': 'x' is not a number"),
        ("t.json", "[" * 100_000, "recursion limit"),
        ("t.json", '[{"meta": {}}]', "expected an archiver reply of the form"),
        ("t.txt", "# Time\tValue\n1767600000000\t1\n", "expected a preceding `# Channel: NAME`"),
        ("t.txt", "# Time\ta Value\n1767600000000\t1,234\n", ":2: column 'a Value': '1,234' is ambiguous"),
        ("t.xlsx", build_workbook(far=[{"A": 1}, *[[]] * 2000, {"XFD": 1}]), "span over 30,000,000 cells"),
        ("t.txt", "# Time\ta Value\n1767600000000\t1 234\n", "'1 234' is not a number"),
        ("t.xls", excel.XLS_MAGIC + bytes(600), "not readable as an Excel workbook"),
    ],
    ids=range(13),
)
def test_readers_report_cause_of_unreadable_file(tmp_path, name, content, message):
    with pytest.raises(BeamtwinError, match=re.escape(message)):
        load_training_data([write_file(tmp_path, name, content)], CONFIG)


def test_oversized_text_file_is_rejected_before_reading(tmp_path):
    with write_file(tmp_path, "t.csv", "a,b\n").open("ab") as sparse:
        sparse.truncate(table_reader.MAX_TEXT_BYTES + 1)
    with pytest.raises(BeamtwinError, match="exceeds the limit of 1 GiB"):
        read_table(tmp_path / "t.csv")


def test_oversized_workbook_is_rejected_before_decompression(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
        archive.infolist()[0].file_size = excel.MAX_UNCOMPRESSED_BYTES + 1
    with pytest.raises(BeamtwinError, match="uncompressed size exceeds 1 GiB"):
        read_table(tmp_path / "t.xlsx")


def test_csv_writer_escapes_formulas(tmp_path):
    write_table({"-a": np.array([-1.0]), "run, 2": np.array(["=1+1"], object)}, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == '\'-a,"run, 2"\n-1,"\'=1+1"\n'


@pytest.mark.parametrize("pv", ["SR:C01-MG{PS:QH1A}I:Sp1-SP", "{SYS}:X", "A{B}", "pva://{A}{B}C.VAL"])
@pytest.mark.parametrize(
    "text",
    [
        "inputs: {a: {setpoint: PV, range: [0, 1e-6]}}\ncontext: [PV]\nsafety: {permits: {PVx: 1}}\n",
        "inputs:\n  a:\n    setpoint: PV  # {x}\n    range: [0, 1e-6]\n"
        "context:\n- PV\nsafety:\n  permits:\n    PVx: 1\n",
    ],
)
def test_config_parser_accepts_unquoted_braces_in_pv_names(pv, text):
    config = parse_config(f"{text.replace('PV', pv)}outputs: {{on}}\ncalibrate: off".encode(), Path("m.yaml"))
    assert (config.inputs["a"].setpoint, *config.context, *config.safety.permits) == (pv, pv, f"{pv}x")
    assert (config.inputs["a"].range, list(config.outputs), config.calibrate) == ((0, 1e-6), ["on"], False)


@pytest.mark.parametrize(
    ("text", "message"), [(BILLION_LAUGHS_YAML, "aliases"), ("a: &a [*a]", "aliases"), ("[" * 999, "nested")]
)
def test_config_parser_limits_aliases_and_nesting(text, message):
    with pytest.raises(BeamtwinError, match=message):
        parse_config(text.encode(), Path("m.yaml"))


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    """Return a temporary directory that all Hypothesis examples share."""
    return tmp_path_factory.mktemp("any")


def check_file_loads_or_is_rejected(path):
    """Read `path` as `init` and `train` do, allowing no exception other than `BeamtwinError`."""
    with suppress(BeamtwinError):
        render_config_template("m", [read_table(path)], [], [])
    with suppress(BeamtwinError):
        data = load_training_data([path], CONFIG, with_origins=True)
        assert len(data) == len(data.origins) > 0
        assert np.isfinite(data.inputs).all()


def _build_archiver_responses():
    samples = [create_sample(1767600000 + 9 * step, step, fields={"cnxlostepsecs": "0"}) for step in range(2)]
    return [*json.loads(encode_reply("a", samples)), *json.loads(encode_reply("b", samples))]


VALID_FILES = {
    "t.csv": b"time,run,a,b\n2026-01-05 10:00:00,x,1,2\n2026-01-05T10:00:01Z,y,3,4\n",
    "t.txt": b"# Time\ta Value\tSeverity\tb Value\n"
    b"2026-01-05 10:00:00.000\t1\tNONE\t2\n2026-01-05 10:00:09.000\t1\tNONE\t3\n",
    "blocks.txt": b"# Channel: a\n# Time\tValue\n1767600000000\t1\n# Channel: b\n# Time\tValue\n1767600009000\t2\n",
    "t.yaml": XOPT_2_DUMP.encode(),
    "t.json": json.dumps(_build_archiver_responses()).encode(),
    "t.xlsx": build_workbook(scan=[["a", "b"], [1, 2]]),
    "t.parquet": pd.DataFrame({"a": [1], "b": [2], "run": "x", "time": pd.Timestamp(2026, 1, 5)}).to_parquet(),
}
BYTE_FRAGMENTS = st.sampled_from([bytes([byte]) for byte in b'\0\t\n\r "#*&,-.09:e[]{}\xff'] + [b"", b"1e999", b"null"])


@pytest.mark.parametrize("name", VALID_FILES)
@settings(max_examples=60)
@given(edits=st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 6), BYTE_FRAGMENTS), min_size=1, max_size=3))
def test_corrupted_file_loads_or_raises_beamtwin_error(shared_directory, name, edits):
    content = bytearray(VALID_FILES[name])
    for offset, length, fragment in edits:
        offset %= len(content)
        content[offset : offset + length] = fragment.ljust(length) if name.endswith(("xlsx", "parquet")) else fragment
    check_file_loads_or_is_rejected(write_file(shared_directory, name, bytes(content)))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["", "a", "1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["0", "a", "type"]), inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.parametrize(
    "valid_json",
    [json.dumps(_build_archiver_responses()), json.dumps(yaml.safe_load(XOPT_2_DUMP.split("\n", 2)[2]))],
    ids=["reply", "dump"],
)
@given(path=st.lists(st.integers(0, 9), min_size=1, max_size=5), value=JSON_VALUES)
def test_mutated_json_loads_or_raises_beamtwin_error(shared_directory, valid_json, path, value):
    document = node = json.loads(valid_json)
    for step in path:
        if node and isinstance(node, dict | list):
            key = list(node)[step % len(node)] if isinstance(node, dict) else step % len(node)
            parent = node
            node = node[key]
    parent[key] = value
    check_file_loads_or_is_rejected(write_file(shared_directory, "t.json", json.dumps(document)))
