"""A table that could be read in two ways is refused, with the cause and the first rows."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

import numpyro_nac as nac

LONG = {"id": "id", "outcome": "outcome", "time": "time", "event": "event"}
TABLE = {"id": [1, 1, 2, 2], "outcome": [*"abab"], "time": [1.0, 2.0, 3.0, 4.0]}
TABLE["event"] = [1, 0, 0, 1]
BOUNDS = {"event": None, "upper": "to"}
WIDE = {"time": "{}_t", "event": "{}_e"}
DAY = datetime.timedelta(1)
both_libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


@both_libraries
@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (
            {"event": [1, 2, 1, 2]},
            {},
            r"row 1 \(id=1, outcome='b', event=2\), row 3.*event_label=2",
        ),
        ({"event": [0, 1, 2, 1]}, {}, r"codes are 0, 1, 2, .* row 2 .*Say which"),
        ({"event": [0.0, 0.5, 1.0, 1.0]}, {}, r"not booleans or 0 and 1: row 1"),
        ({"event": ["yes", "no"] * 2}, {}, r"codes are 'no', 'yes'.* and 1 more.*event_label"),
        ({"event": ["died", "well", "well", "?"]}, {"event_label": "died"}, r"censored: row 3 "),
        ({"event": ["Died", "well"] * 2}, {"event_label": "died"}, "differ only in case"),
        ({"event": ["Died", "died"] * 2}, {"event_label": "died"}, "case or spaces: row 0"),
        ({"event": ["well"] * 4}, {"event_label": "died"}, "the codes are 'well', so"),
        ({"event": [0, 1, 2, 1]}, {"event_label": {0: False, 1: True}}, "not have all.*: row 2"),
        ({}, {"event_label": {0: "censored", 1: True}}, "maps 0 to 'censored'"),
        ({"CNSR": [1, 0, 0, 1]}, {"event": "CNSR"}, "could mean censored"),
        ({"time": ["1", "2,5", "3", "4"]}, {}, r"with a comma.*row 1 \(time='2,5'\).*decimal=','"),
        ({"time": ["1", "2", "1.250,5", "4"]}, {}, "with a comma.*row 2"),
        ({"time": ["1", "2", "3", "<4"]}, {}, r"should hold numbers.*row 3 \(time='<4'\)"),
        ({"time": [[1.0], [2.0]] * 2}, {}, "lists or other containers: row 0"),
        ({"time": [True, False] * 2}, {}, "should hold numbers"),
        ({"time": [1.0, -99.0, 3.0, 4.0]}, {}, r"negative: row 1 \(id=1, outcome='b', time=-99"),
        ({"time": [DAY, DAY, -DAY, DAY]}, {"unit": "days"}, "negative: row 2"),
        ({"time": [1.0, np.inf, 3.0, 4.0]}, {}, "infinite: row 1"),
        ({"time": [0.0, 0.0, 3.0, 4.0]}, {}, r"at time 0.*: row 0 \([^)]*\)\. "),
        ({"time": [DAY] * 4}, {}, "holds durations.*unit='days'"),
        ({}, {"unit": "days"}, "holds plain numbers"),
        ({"time": [datetime.datetime(2020, 1, 1)] * 4}, {}, "holds dates.*Subtract"),
        ({"outcome": [*"abaa"]}, {}, r"more than one row for an outcome: row 2 .*, row 3 "),
        ({"outcome": [*"abAb"]}, {}, r"'A', 'a' in column 'outcome' differ only.*row 2.*row 0"),
        ({"outcome": ["a x", "b", "ax", "b"]}, {}, "differ only in case, spaces"),
        ({"id": ["2024-01-02", "2/1/2024"] * 2}, {}, "spelled in more than one way"),
        ({"id": ["02/01/2024", "2/1/2024"] * 2}, {}, "spelled in more than one way"),
        ({"time": ["31 Jan 2024"] * 4}, {}, "holds dates.*Subtract"),
        ({"outcome": ["a", "b", "a.", "b"]}, {}, "stray characters"),
        ({"id": ["p1", "P1", "p2", "p2"]}, {}, "'P1', 'p1' in column 'id'"),
        ({"id": [1, 1, None, 2]}, {}, r"has no 'id' or no 'outcome': row 2 \(id=blank"),
        ({"id": ["1", "#REF!", "2", "2"]}, {}, "spreadsheet's error: row 1"),
        ({"bmi": ["21", "21", "#DIV/0!", None]}, {"covariates": ["bmi"]}, "error: row 2"),
        ({"id": [None] * 4}, {}, "No row has an entry"),
        ({"id": [1e18, 1e18, 2.0, 2.0]}, {}, "too large to keep their last digits: row 0"),
        ({}, {"columns": ["a", "c"]}, "holds 'b', but the columns are 'a', 'c': row 1"),
        ({}, {"columns": ["a", "b", "A"]}, "columns has 'a', 'A'"),
        ({"Time ": [1] * 4}, {}, "'time', 'Time ' differ only in case or spaces"),
        ({}, {"time": "tmie"}, "Did you mean 'time'"),
        ({"to": [2.0, 1.0, 5.0, 5.0]}, BOUNDS, r"above its upper bound: row 1 .*to=1.0"),
        ({"time": [0, 1, 1, 1], "to": [0, 2, 2, 2]}, BOUNDS, "no possible value: row 0"),
        ({"to": [2.0, -1.0, 5.0, 5.0]}, BOUNDS, "negative: row 1"),
        ({"in": [0.5, 0.5, 3.5, 3.5]}, {"entry": "in"}, r"not after its entry: row 2 \([^)]*\)\."),
        ({"in": [1.0, 2.0, 0.0, 0.0]}, {"entry": "in"}, r"not after its entry: row 0 \([^)]*\)\."),
        ({"in": [0.0, None, 0.0, 0.0]}, {"entry": "in"}, "has no entry: row 1"),
        ({"age": [5, 5, 6, 7]}, {"covariates": ["age"]}, r"varies.*age=6\), row 3.*outcome_cov"),
        ({"bmi": ["21,5"] * 4}, {"covariates": ["bmi"]}, "with a comma"),
        ({"sex": [*"ffFF"]}, {"covariates": ["sex"]}, "'F', 'f' in column 'sex'"),
        ({}, {"upper": "time"}, "event or upper, but not both"),
        ({}, {"value": "time"}, "but not both"),
        ({}, {"id": None}, "A long table needs"),
        ({}, {"outcome": None}, "For a long table, pass id and outcome"),
        ({}, {"time": "{}_time"}, "as in a wide table"),
        ({}, {"event": None, "event_label": 1}, "without event"),
        ({}, {"unit": "d"}, "The choices are"),
    ],
)
def test_long(library, change, arguments, message):
    with pytest.raises(ValueError, match=message):
        nac.from_frame(library.DataFrame(TABLE | change), **LONG | arguments)


@pytest.mark.quick
@both_libraries
@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("a_t,a_e,b_t,b_e\n1,1,1,1\n2,1,2,2", WIDE, r"row 1 \(b_e=2\).*event_label=2"),
        ("a_t,b_t\n-1,-1\n2,-2", {"time": "{}_t"}, r"row 0 \(a_t=-1\), and 2 in other columns"),
        ("a_t,a_e,b_ t,b_e\n1,1,1,1", WIDE, "'b_ t' would fit the pattern"),
        ("a_t,a_e,b_t\n1,1,1", WIDE, "no column 'b_e'"),
        ("a_t;a_e\n1;1", WIDE, "wrong separator"),
        ("Report,,\na_t,a_e,x\n1,1,1", WIDE, "lines above its header"),
        ("id,a\n1,1\n2,1\n1,3", {"id": "id"}, r"more than one row: row 0 \(id=1\), row 2"),
        ("id,a\np1,1\np2,2\nTotal,3", {"id": "id"}, "sum up the others: row 2"),
        ("patient_id,a\n1,2", {}, "Pass id='patient_id'"),
        (",a,b\n0,1,2", {}, "had no header"),
        ("a,A\n1,2", {}, "differ only in case"),
        ("a,a\n1,2", {}, "repeats a header"),
        ("a,b\n1,2", {"columns": ["a", "b"], "time": {"a": "a"}}, "no column for 'b'"),
        ("a,b", {}, "no rows"),
    ],
)
def test_wide(library, text, arguments, message):
    with pytest.raises(ValueError, match=message):
        nac.from_frame(library.read_csv(io.BytesIO(text.encode())), **arguments)


@pytest.mark.parametrize("names", [["a", "a"], [1, "1"]])
def test_two_columns_of_one_name(names):
    with pytest.raises(ValueError, match="either could be meant"):
        nac.from_frame(pd.DataFrame([[1.0, 2.0]], columns=names))


def test_an_id_in_the_index():
    with pytest.raises(ValueError, match="reset_index"):
        nac.from_frame(pd.DataFrame(TABLE).set_index("id"), **LONG)


@pytest.mark.parametrize("frame", ["table.csv", np.ones((2, 2)), pl.LazyFrame(TABLE)])
def test_what_is_not_a_frame(frame):
    with pytest.raises(TypeError, match="Pass a pandas or Polars DataFrame"):
        nac.from_frame(frame)
