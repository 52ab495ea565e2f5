"""Tables as people keep them give the same arrays."""

import copy
import datetime
import io
import pickle
import subprocess
import sys
from decimal import Decimal

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_nac as nac

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAN, INF = np.nan, np.inf
TREE = nac.Tree(["stroke", "mi"], columns=["stroke", "mi"])
KEYS = {"id": "id", "outcome": "outcome"}
LONG = KEYS | {"time": "time", "event": "event"}
TABLE = {
    "id": [10, 2, 2, 10, 7],
    "outcome": ["mi", "stroke", "mi", "stroke", "mi"],
    "time": [4.0, 1.5, 2.0, 3.0, 6.0],
    "event": [1, 1, 0, 0, 1],
}


@pytest.fixture(params=[pd, pl], ids=["pandas", "polars"])
def library(request):
    return request.param


def check(data):
    assert data.columns == ("stroke", "mi")
    assert data.id.tolist() == [2, 7, 10]
    assert_allclose(data.value, [[1.5, 2.0], [NAN, 6.0], [3.0, 4.0]], rtol=1e-15)
    assert set(data.masks) == {"right_censored", "missing"}
    assert data.masks["right_censored"].tolist() == [[False, True], [False, False], [True, False]]
    assert data.masks["missing"].tolist() == [[False, False], [True, False], [False, False]]


@pytest.mark.quick
def test_a_long_table_in_any_order(library):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        rows, names = rng.permutation(5), rng.permutation(list(TABLE)).tolist()
        frame = library.DataFrame({name: [TABLE[name][row] for row in rows] for name in names})
        check(nac.from_frame(frame, TREE, **LONG))
    assert nac.from_frame(frame, **LONG).columns == ("mi", "stroke")


def test_the_pandas_index_plays_no_part():
    check(nac.from_frame(pd.DataFrame(TABLE, index=[3, 3, 0, 9, 1]), TREE, **LONG))


@pytest.mark.quick
@pytest.mark.parametrize(
    "sources",
    [
        {"time": "{}_t", "event": "{}_e"},
        {"time": {"stroke": "stroke_t", "mi": "mi_t"}, "event": "{}_e"},
        {"time": "{}_t", "event": {"mi": "mi_e", "stroke": "stroke_e"}},
    ],
)
def test_a_wide_table(library, sources):
    text = b"mi_e,stroke_t,id,mi_t,stroke_e\n0,1.5,2,2,1\n1,,7,6,\n1,3,10,4,0\n"
    frame = library.read_csv(io.BytesIO(text))
    check(nac.from_frame(frame, TREE, id="id", **sources))
    check(nac.from_frame(frame, id="id", **sources))


def test_times_under_the_outcomes_own_names(library):
    text = b"id,stroke,stroke_e,mi,mi_e,age\n2,1.5,1,2,0,50\n7,,,6,1,60\n10,3,0,4,1,70\n"
    frame = library.read_csv(io.BytesIO(text))
    data = nac.from_frame(frame, id="id", event="{}_e", covariates="age")
    check(data)
    assert data.covariates["age"].tolist() == [50, 60, 70]


def test_measurements_may_be_negative_and_wide_rows_keep_their_order(library):
    wide = library.DataFrame({"day": ["b", "a"], "x": [-0.5, 0.0], "y": [NAN, 2.0]})
    data = nac.from_frame(wide, id="day")
    assert (data.columns, data.id.tolist(), [*data.masks]) == (("x", "y"), ["b", "a"], ["missing"])
    assert_array_equal(data.value, [[-0.5, NAN], [0.0, 2.0]])
    long = library.DataFrame({"id": [1, 1], "outcome": [2, 1], "r": [-1.0, 3.0]})
    assert nac.from_frame(long, [2, 1], **KEYS, value="r").value.tolist() == [[-1.0, 3.0]]


def test_numbered_columns():
    frame = pd.DataFrame([[1.0, 2.0]], columns=[1, 0])
    assert nac.from_frame(frame, nac.Tree([0, 1])).value.tolist() == [[2.0, 1.0]]
    assert nac.from_frame(frame).columns == (1, 0)


@pytest.mark.parametrize(
    ("yes", "no", "label"),
    [
        (True, False, None),
        (1.0, 0.0, None),
        ("1", "0", None),
        ("TRUE", "false", None),
        (2, 1, 2),
        (0, 1, 0),
        (False, True, 0),
        ("died", "alive", "died"),
        ("died", "alive", {"died": True, "alive": False, "moved": False}),
    ],
)
def test_event_codes(library, yes, no, label):
    frame = library.DataFrame(TABLE | {"event": [yes if e else no for e in TABLE["event"]]})
    check(nac.from_frame(frame, TREE, **LONG, event_label=label))


def test_a_code_can_mean_missing(library):
    codes = {"id": 7, "outcome": "stroke", "time": 9.0, "event": 9}
    frame = library.DataFrame({name: [*TABLE[name], codes[name]] for name in TABLE})
    with pytest.warns(UserWarning, match="treated as missing: row 5"):
        check(nac.from_frame(frame, TREE, **LONG, event_label={1: True, 0: False, 9: None}))


BLANK_ROW = {name: [*TABLE[name], {"id": 7, "outcome": "stroke"}.get(name)] for name in TABLE}


@pytest.mark.parametrize("dtype", ["Int8", "Int64", "boolean", "Float64", "category", object])
def test_pandas_nullable_types(dtype):
    types = {"event": dtype, "time": "Float64", "id": "Int64", "outcome": "category"}
    check(nac.from_frame(pd.DataFrame(BLANK_ROW).astype(types), TREE, **LONG))


@pytest.mark.parametrize("dtype", [pl.UInt8, pl.Boolean, pl.Float32, pl.String])
def test_polars_nullable_types(dtype):
    types = {"event": dtype, "time": pl.Decimal(5, 1), "outcome": pl.Categorical}
    check(nac.from_frame(pl.DataFrame(BLANK_ROW).cast(types), TREE, **LONG))


def test_numbers_as_objects():
    times = [Decimal(4), "1.5", 2, np.float32(3), " 6 ", pd.NA]
    check(nac.from_frame(pd.DataFrame(BLANK_ROW | {"time": times}), TREE, **LONG))


def test_a_csv_from_r_with_empty_rows(library):
    rows = ["id,outcome,time,event", "10,mi,4,TRUE", ",,,", "2,stroke,1.5,TRUE", "2,mi,2,FALSE"]
    rows += ["10,stroke,3,FALSE", "7,mi,6,TRUE", "7,stroke,NA,NA", ",,,"]
    data = nac.from_frame(library.read_csv(io.BytesIO("\r\n".join(rows).encode())), TREE, **LONG)
    check(data)
    assert data.id.dtype.kind == "i"


def test_letter_case_and_outer_spaces_play_no_part(library):
    long = (
        b"ID, Outcome, TIME, Event \n10, MI,4,1\n2,Stroke ,1.5,1\n2,MI,2,0\n10,Stroke,3,0\n7,MI,6,1"
    )
    check(nac.from_frame(library.read_csv(io.BytesIO(long)), TREE, **LONG))
    wide = b"Id, stroke_T, STROKE_E, mi_t ,mi_E\n2,1.5,1,2,0\n7,,,6,1\n10,3,0,4,1"
    check(nac.from_frame(library.read_csv(io.BytesIO(wide)), id="id", time="{}_t", event="{}_e"))
    assert nac.from_frame(library.read_csv(io.BytesIO(b"a, b\n1,2"))).columns == ("a", "b")


def test_dates_in_one_spelling_are_ids(library):
    days = ["1/11/2024", "11/1/2024", "10/1/2024", "1/1/2024"]
    frame = library.DataFrame({"day": days, "x": [1.5, 2.5, 3.5, 4.5]})
    assert nac.from_frame(frame, id="day").id.tolist() == days


def test_a_trailing_separator_adds_no_outcome(library):
    assert nac.from_frame(library.read_csv(io.BytesIO(b"a,b,\n1,2,\n"))).columns == ("a", "b")


def test_both_encodings_of_an_accent_are_one_label(library):
    frame = library.DataFrame({"id": [1, 2], "outcome": ["\xe9", "e\u0301"], "t": [1.0, 2.0]})
    assert nac.from_frame(frame, ["e\u0301"], **KEYS, time="t").value.tolist() == [[1.0], [2.0]]


def test_large_ids_stay_apart(library):
    ids = [2**60, 2**60 + 1]
    frame = library.DataFrame({"id": ids, "x": [1.0, 2.0]})
    assert nac.from_frame(frame, id="id").id.tolist() == ids


@pytest.mark.parametrize(("unit", "days"), [("days", 1), ("hours", 1 / 24), ("years", 365.25)])
def test_durations(library, unit, days):
    times = [t and datetime.timedelta(days=t * days) for t in BLANK_ROW["time"]]
    check(nac.from_frame(library.DataFrame(BLANK_ROW | {"time": times}), TREE, **LONG, unit=unit))
    as_objects = pd.DataFrame(BLANK_ROW | {"time": pd.Series(times, dtype=object)})
    check(nac.from_frame(as_objects, TREE, **LONG, unit=unit))


@pytest.mark.parametrize("unit", ["ns", "us", "s", "h"])
def test_durations_as_objects_of_any_kind(library, unit):
    hours = [np.timedelta64(int(t * 24), "h").astype(f"m8[{unit}]") for t in TABLE["time"]]
    for times in (
        [*hours, np.timedelta64("NaT", unit)],
        [pd.Timedelta(days=4), datetime.timedelta(1.5), *hours[2:], pd.NaT],
    ):
        column = (
            pd.Series(times, dtype=object) if library is pd else pl.Series(times, dtype=pl.Object)
        )
        frame = library.DataFrame(BLANK_ROW | {"time": column})
        check(nac.from_frame(frame, TREE, **LONG, unit="days"))
        with pytest.raises(ValueError, match="holds durations"):
            nac.from_frame(frame, TREE, **LONG)


def test_a_duration_keeps_its_nanoseconds_and_is_no_count():
    def read(*times):
        return nac.from_frame(pd.DataFrame({"t": pd.Series(times, dtype=object)}), unit="seconds")

    assert_allclose(read(np.timedelta64(1500, "ns"), pd.Timedelta(7)).value, [[1.5e-6], [7e-9]])
    with pytest.raises(ValueError, match=r"plain numbers.*row 1"):
        read(np.timedelta64(3, "D"), 3)
    with pytest.raises(ValueError, match=r"no fixed length: row 1"):
        read(np.timedelta64(3, "D"), np.timedelta64(3, "M"))


@pytest.mark.parametrize(
    "ids", [[2**63 + 1, -1], [2**60 + 1, 0.5], [("a", 1), ("a", 2)], [datetime.date.min, 1]]
)
def test_ids_come_back_as_they_were(ids):
    frame = pd.DataFrame({"id": pd.Series(ids, dtype=object), "x": [1.0, 2.0]})
    assert nac.from_frame(frame, id="id").id.tolist() == ids


@pytest.mark.parametrize(
    ("lower", "upper", "value", "kind"),
    [
        (1.0, 2.0, 1.0, "interval_censored"),
        (2.0, 2.0, 2.0, None),
        (0.0, 2.0, 2.0, "left_censored"),
        (None, 2.0, 2.0, "left_censored"),
        (-INF, 2.0, 2.0, "left_censored"),
        (1.0, INF, 1.0, "right_censored"),
        (1.0, None, 1.0, "right_censored"),
        (0.0, INF, NAN, "missing"),
        (None, None, NAN, "missing"),
    ],
)
def test_bounds(library, lower, upper, value, kind):
    frame = library.DataFrame({"x_from": [lower, 5.0], "x_to": [upper, 6.0]})
    data = nac.from_frame(frame, time="{}_from", upper="{}_to")
    assert_array_equal(data.value[0], [value])
    assert data.masks.pop("upper").tolist() == [[2.0 if kind == "interval_censored" else INF], [6]]
    assert [name for name, mask in data.masks.items() if mask[0, 0]] == ([kind] if kind else [])


def test_zero_is_a_real_bound_for_a_measurement(library):
    frame = library.DataFrame({"x": [0.0, -1.0], "x_to": [2.0, 0.0]})
    data = nac.from_frame(frame, value="{}", upper="{}_to")
    assert data.masks["interval_censored"].all()
    assert data.value.tolist() == [[0.0], [-1.0]]


def test_a_tree_in_another_column_order_is_refused():
    data = nac.from_frame(pd.DataFrame(TABLE), **LONG)
    assert data.columns == ("mi", "stroke")
    model = TREE, nac.Clayton(1.0), dist.Weibull(5.0, 1.0)
    for part in data, data[1:]:
        with pytest.raises(ValueError, match=r"but the tree expects.*from_frame\(frame, tree\)"):
            nac.NestedArchimedean(*model, **part.masks)
    with pytest.raises(ValueError, match="but the tree expects"):
        nac.NestedArchimedean(*model).log_prob(data.value[:1])

    in_order = nac.from_frame(pd.DataFrame(TABLE), TREE, **LONG)
    swapped = {name: mask[:, ::-1] for name, mask in data.masks.items()}
    found = nac.NestedArchimedean(*model, survival=True, **swapped).log_prob(data.value[:, ::-1])
    joint = nac.NestedArchimedean(*model, survival=True, **in_order.masks)
    assert_allclose(found, jax.jit(joint.log_prob)(in_order.value), rtol=1e-12)
    assert type(data.value + 1) is np.ndarray
    assert type(data.masks["missing"].sum()) is np.int64


@pytest.mark.quick
@pytest.mark.parametrize(
    "keep",
    [
        copy.copy,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x, 2)),
        lambda x: pickle.loads(pickle.dumps(x, 5)),
    ],
)
def test_a_copy_keeps_its_column_order(keep):
    data, model = nac.from_frame(pd.DataFrame(TABLE), **LONG), (TREE, nac.Clayton(1.0))
    value = data.value
    assert_array_equal(keep(value), value)
    assert not np.shares_memory(keep(value), value)
    parts = keep(data).value, keep(data)[1:].value, keep(data[1:]).value, keep(value[[2, 0]])
    for kept in *parts, value.copy(), value[1:, :], value[0], keep(value.astype(np.float32)):
        with pytest.raises(ValueError, match="but the tree expects"):
            nac.NestedArchimedean(*model).log_prob(kept)
    for mask in keep(data).masks["missing"], keep(data.masks["missing"]):
        with pytest.raises(ValueError, match="but the tree expects"):
            nac.NestedArchimedean(*model, missing=mask)
    for moved in value[:, ::-1], value[0][::-1], value.T, value[value > 0], value.take([1, 0], 1):
        assert getattr(keep(moved), "columns", None) is None


def test_a_pickle_whose_arrays_have_no_names_gets_them_back(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(type(nac.from_frame(pd.DataFrame({"x": [1]})).value), "__reduce__")
        stored = pickle.dumps(nac.from_frame(pd.DataFrame(TABLE), TREE, **LONG))
    data = pickle.loads(stored)
    check(data)
    assert data.value.columns == data.masks["missing"].columns == TREE.columns


def test_selecting_rows():
    frame = pd.DataFrame(TABLE | {"age": [70, 50, 50, 70, 60]})
    data = nac.from_frame(frame, TREE, **LONG, covariates=["age"])
    for rows in slice(1, None), [1, 2], data.covariates["age"] > 55:
        assert data[rows].id.tolist() == [7, 10]
        assert data[rows].covariates["age"].tolist() == [60, 70]
        assert_array_equal(data[rows].value, [[NAN, 6.0], [3.0, 4.0]])
        assert data[rows].masks["missing"].tolist() == [[True, False], [False, False]]
    with pytest.raises(TypeError, match="does not select rows"):
        data["value"]


def test_a_blank_covariate_is_reported():
    frame = pd.DataFrame(TABLE | {"age": [70, 50, 50, 70, None]})
    with pytest.warns(UserWarning, match="'age' is blank for 1 of the ids, such as 7"):
        nac.from_frame(frame, **LONG, covariates=["age"])


def test_padding_is_told_from_a_blank_covariate(library):
    def warnings_for(dose):
        frame = library.DataFrame(TABLE | {"dose": dose, "age": [70, 50, 50, 70, 60]})
        with pytest.warns(UserWarning, match="of the ids") as caught:
            nac.from_frame(frame, **LONG, covariates=["age"], outcome_covariates=["dose"])
        return [str(warning.message) for warning in caught]

    (padding,) = warnings_for([4, 1, 2, 3, 6])
    assert "lacks a row for some outcome of 1 of the ids, such as 7." in padding
    assert "blank" not in padding
    blank, _ = warnings_for([None, 1, 2, 3, 6])
    assert "'dose' is blank for 1 of the ids, such as 10." in blank


def test_covariates(library):
    more = {"age": [70, 50, None, 70, None], "sex": [*"FMMFF"], "dose": [4, 1, 2, 3, 6]}
    more |= {"smokes": [True, False, False, True, None], "side": [*"LRLRL"]}
    with pytest.warns(UserWarning, match="is blank|padded"):
        found = nac.from_frame(
            library.DataFrame(TABLE | more),
            TREE,
            **LONG,
            covariates=["age", "sex", "smokes"],
            outcome_covariates=["dose", "side"],
        ).covariates
    assert_array_equal(found["age"], [50, NAN, 70])
    assert_array_equal(found["smokes"], [0, NAN, 1])
    assert found["sex"].tolist() == [*"MFF"]
    assert_array_equal(found["dose"], [[1, 2], [NAN, 6], [3, 4]])
    assert found["side"].tolist() == [["R", "L"], [None, "L"], ["R", "L"]]


def test_a_wide_table_with_shared_columns(library):
    frame = library.DataFrame({"t": [3.0], "a": [0], "b": [1], "risk_b": [8], "risk_a": [9]})
    data = nac.from_frame(frame, time="t", event="{}", outcome_covariates=["risk_{}"])
    assert (data.columns, data.value.tolist()) == (("a", "b"), [[3.0, 3.0]])
    assert data.masks["right_censored"].tolist() == [[True, False]]
    assert data.covariates["risk"].tolist() == [[9, 8]]


@pytest.mark.quick
def test_the_likelihood_is_that_of_the_table(library):
    table = TABLE | {"time": [4.0, 1.5, 2.0, 0.0, 6.0], "to": [5.0, 1.5, INF, 3.0, None]}
    frame = library.DataFrame(table | {"from": [1.0, 0.5, 0.5, 1.0, 2.0]})
    data = nac.from_frame(frame, TREE, **KEYS, time="time", upper="to", entry="from")
    joint = nac.NestedArchimedean(
        TREE, nac.Clayton(1.0), dist.Exponential(1.0), survival=True, **data.masks
    )

    def both(x, y):  # P(stroke > x, mi > y)
        return 1 / (np.exp(x) + np.exp(y) - 1)

    expected = [
        np.exp(1.5) * both(1.5, 2) ** 2 / both(0.5, 0.5),
        both(0, 6) / both(0, 2),
        (both(1, 4) - both(3, 4) - both(1, 5) + both(3, 5)) / both(1, 1),
    ]
    assert_allclose(jax.jit(joint.log_prob)(data.value), np.log(expected), rtol=1e-9)


def test_a_real_cohort_survives_the_round_trip():
    eyes = nac.datasets.retinopathy()
    frame = pd.DataFrame(
        {
            "id": np.repeat(eyes.id, 2),
            "outcome": np.tile(eyes.columns, len(eyes.id)),
            "time": eyes.time.ravel(),
            "event": eyes.event.ravel(),
        }
    )
    data = nac.from_frame(frame.sample(frac=1, random_state=0), **LONG)
    assert_array_equal(data.value, eyes.time)
    assert_array_equal(data.masks["right_censored"], ~eyes.event)
    assert repr(data) == (
        "FrameData(197 rows, 2 columns\n  cells: 39.3% observed, 60.7% right-censored\n"
        "  columns: 'treated', 'untreated')"
    )


def test_heavy_ties_warn_at_the_callers_line(library):
    x = np.random.default_rng(0).uniform(1, 9, (100, 2))
    same_visit = library.DataFrame({"a": x[:, 0], "b": np.r_[x[:25, 0], x[25:, 1]]})
    with pytest.warns(UserWarning, match="25% of the exact values equal another") as caught:
        nac.from_frame(same_visit)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="Ties are heavy in 'b':"):
        nac.from_frame(library.DataFrame({"a": x[:, 0], "b": x[:, 1].round()}), time="{}")
    one_follow_up = library.DataFrame({"a": x[:, 0], "b": x[:, 0], "event": [0] * 100})
    assert nac.from_frame(one_follow_up, event="event").masks["right_censored"].all()


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"time": [4.0, 1.5, None, 3.0, None]}, LONG, r"only one of .* row 2 \(id=2, .*row 4"),
        ({"event": [None, 1, 0, 0, 1]}, LONG, r"row 0 \(.*time=4.0, event=blank\)"),
        ({}, LONG | {"columns": ["mi", "stroke", "afib"]}, "no data for 'afib'"),
        ({"to": [None] * 5}, KEYS | {"time": "time", "upper": "to"}, "Every upper bound"),
    ],
)
def test_suspicious_blanks_warn(library, change, arguments, message):
    with pytest.warns(UserWarning, match=message):
        data = nac.from_frame(library.DataFrame(TABLE | change), **arguments)
    assert np.isnan(data.value[data.masks["missing"]]).all()
    assert not (data.masks["missing"] & data.masks["right_censored"]).any()


@pytest.mark.slow
def test_pyarrow_is_not_needed():
    script = """
import sys
sys.modules["pyarrow"] = None
import datetime, pandas, polars, numpyro_nac
table = {"i": ["a", "b", None], "o": ["x", "y", None], "e": [True, False, None]}
table["t"] = [datetime.timedelta(2), datetime.timedelta(3), None]
for frame in pandas.DataFrame(table), polars.DataFrame(table):
    data = numpyro_nac.from_frame(frame, id="i", outcome="o", time="t", event="e", unit="days")
    print(data.value.tolist())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[[2.0, nan], [nan, 3.0]]\n" * 2, result.stderr


def test_a_single_outcome_is_named_as_the_refusal_says():
    frame = pd.DataFrame({"days": [3.0, 5.0], "status": [1, 0], "start": [0.0, 1.0]})
    with pytest.raises(ValueError, match=r"time=\{'death': 'days'\}"):
        nac.from_frame(frame, time="days", event="status")
    data = nac.from_frame(frame, time={"death": "days"}, event="status", entry="start")
    assert (data.columns, data.value.tolist()) == (("death",), [[3.0], [5.0]])
    assert data.masks["right_censored"].tolist() == [[False], [True]]
    assert data.masks["entry"].tolist() == [[0.0], [1.0]]
