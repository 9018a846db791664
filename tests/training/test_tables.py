"""Tests of CSV parsing, table writing and column conversion."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beamtwin import BeamtwinError
from beamtwin.config.columns import TableColumns
from beamtwin.config.variables import Input
from beamtwin.training.data.table_writer import write_table
from beamtwin.training.readers.csv_text import decode_utf8, read_csv_text
from beamtwin.training.readers.table_reader import read_table


def read_columns(text):
    """Parse `text` as CSV, and return its columns `a` and `b` as lists."""
    table = read_csv_text("t.csv", decode_utf8("t.csv", text.encode() if isinstance(text, str) else text))
    return [list(table.read_numbers(table.find_header(name))) for name in "ab"]


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,-2\n1e-13,4000\n",
        "\ufeffa,b\r\n1.5,-2\r\n1e-13,4000",
        "a,b\r1.5,-2\r1e-13,4000\r",
        "a;b\n1,5;-2\n1E-13;4000,000\n",
        "sep=;\na;b\n1.5;-2\n1e-13;4000\n",
        "a\tb\n1,5\t-2\n1e-13\t4000\n",
        'a,b\n"1,5",-2\n1e-13,4000\n',
        ' A , "b"\n +1.5 , \N{MINUS SIGN}2\n1e-13,4000\n',
        'Scan of 2 January,,\n,,\nnote,a,b\nfirst,1.5,-2\n,,\n\n"two\nlines, here",1e-13,4000\n',
        "Run 12\n\na,b\n1.5,-2\n1e-13,4000\n\n\n",
        "# made by, hand\na,b\n1.5,-2\n# a remark\n1e-13,4000\n",
        "a,b\nmm,kV\n1.5,-2\n1e-13,4000\n",
        "operator,ann,\nenergy,30.5,\nrun,a,b\n#1,1.5,-2\n#2,1e-13,4000\n",
        "# a,b\n1.5,-2\n1e-13,4000\n",
        "a,b\n1.5,-2,\n1e-13,4000,\n",
        ",a,b\n0,1.5,-2\n1,1e-13,4000\n",
    ],
)
def test_csv_reader_accepts_common_dialects(text):
    assert read_columns(text) == [[1.5, 1e-13], [-2, 4000]]


@pytest.mark.parametrize("missing_value", ["", "NaN", "#N/A", "null"])
def test_missing_value_is_nan_and_keeps_row(missing_value):
    np.testing.assert_equal(
        read_columns(f"a,b\n{missing_value},1\n2,{missing_value}\n3,4\n"), [[np.nan, 2, 3], [1, np.nan, 4]]
    )


def test_leading_rows_with_missing_values_are_kept():
    np.testing.assert_equal(read_columns("a,b,c,d\n1,,,\n,,,NaN\n2,3,4,5\n"), [[1, np.nan, 2], [np.nan, np.nan, 3]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n\n3,four\n", "t.csv:4: column 'b': 'four' is not a number"),
        ("a,b\n1,2\n#DIV/0!,3\n", "t.csv:3: column 'a': '#DIV/0!' is not a number"),
        ('a,b\n"1,234",2\n', "t.csv:2: column 'a': '1,234' is ambiguous"),
        ("a;b\n1,5;1.234\n", "t.csv:2: column 'b': '1.234' is ambiguous"),
        ("a,b\n1,2\n3\n", "t.csv:3: expected 2 cells, got 1"),
        ("a,b,a\n1,2,3\n", "2 columns are called 'a'"),
        ('a,b,c\n1,2,"x\n3,4,y\n5,6,z"\n', "unmatched quote"),
        ("1,2\n3,4\n", "expected a row of column names"),
        ("a,b\n", "expected a row of column names with rows of numbers"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_csv_reader_reports_cause_of_invalid_input(text, message):
    with pytest.raises(BeamtwinError, match=re.escape(message)):
        read_columns(text)


@given(st.text('ab,;\t"\n\r#1.-e \0µ', max_size=40), st.sampled_from(["", "a,b\n1,2\n", "a;b\n"]))
def test_any_text_parses_or_raises_beamtwin_error(text, start):
    try:
        table = read_csv_text("t.csv", start + text)
        assert all(len(table.read_numbers(header)) == table.row_count for header in table.headers)
    except BeamtwinError as error:
        assert str(error).startswith("t.csv")  # noqa: PT017


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".h5"])
def test_written_table_round_trips_exactly(tmp_path, suffix):
    rows = {"b": np.random.default_rng(0).normal(0, 1e-13, 50), "a": np.r_[np.nan, np.arange(49) / 7]}
    write_table(rows, file := tmp_path / f"rows{suffix}")
    table = read_table(file)
    np.testing.assert_equal({name: table.read_numbers(name) for name in table.headers}, rows)
    assert list(tmp_path.iterdir()) == [file]


def test_parquet_reader_rejects_text_column_and_truncated_file(tmp_path):
    pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}).to_parquet(file := tmp_path / "t.parquet")
    with pytest.raises(BeamtwinError, match="'b' does not hold numbers"):
        read_table(file).read_numbers("b")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(BeamtwinError, match="damaged Parquet"):
        read_table(file)


@pytest.mark.parametrize(("header", "expected"), [("field", 7), ("solenoid", 3), ("SOL:RB", 3), ("sol:sp", 3)])
def test_scale_and_offset_apply_only_to_configured_column(header, expected):
    spec = Input(range=(0, 9), setpoint="SOL:SP", readback="SOL:RB", column={"name": "field", "scale": 2, "offset": 1})
    assert TableColumns("t", [header], 1, lambda _: np.array([3.0])).read_values("solenoid", spec) == [expected]


@pytest.mark.parametrize(("header", "value"), [("b", 3), ("B", 5), (" B ", 5)])
def test_variable_name_differing_from_column_only_in_case_is_not_converted(header, value):
    variable = Input(range=(0, 9), column={"name": "B", "scale": 2, "offset": -1})
    assert TableColumns("table", [header], 1, lambda _: np.array([3.0])).read_values("b", variable) == [value]


def test_missing_value_in_single_column_csv_keeps_row(tmp_path):
    (tmp_path / "one.csv").write_text('q1\n5\n""\n\n6\n')
    np.testing.assert_equal(read_table(tmp_path / "one.csv").read_numbers("q1"), [5, np.nan, 6])
