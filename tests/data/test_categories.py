"""Categorical, boolean and time-zone columns keep their meaning, in any library and any subset."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_nac as nac

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("error::UserWarning")]
NAN, SCALE = np.nan, ["low", "mid", "high", "top"]
each_library = pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow", "arrow_pandas"])


def convert(frame, library):
    if library == "pandas":
        return frame
    if library == "polars":
        ordered = [name for name in frame if getattr(frame[name].dtype, "ordered", False)]
        enums = {name: pl.Enum(frame[name].cat.categories.tolist()) for name in ordered}
        return pl.from_pandas(frame).cast(enums)
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return table if library == "pyarrow" else table.to_pandas(types_mapper=pd.ArrowDtype)


def ordered(labels, categories=SCALE):
    return pd.Categorical(labels, categories, ordered=True)


@each_library
@pytest.mark.parametrize("dtype", [str, object, "category"])
def test_labels_that_look_like_numbers_stay_labels(library, dtype):
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5], "g": pd.Series(["1", "01", "2a"], dtype=dtype)})
    for rows in 3, 2:
        data = nac.from_frame(convert(frame[:rows], library), covariates=["g"])
        assert data.covariates["g"].tolist() == ["1", "01", "2a"][:rows]


@pytest.mark.parametrize(
    ("column", "message"),
    [(["61", "NA"], "blank among numbers"), (["61", "."], "na_values"), ([1, "2a"], "text beside")],
)
def test_a_covariate_that_may_be_numbers_is_refused(column, message):
    frame = pd.DataFrame({"x": [1.5, 2.5], "g": column})
    with pytest.raises(ValueError, match=message):
        nac.from_frame(frame, covariates=["g"])
    data = nac.from_frame(frame.astype({"g": "category"}), covariates=["g"])
    assert data.covariates["g"].tolist() == column


@each_library
def test_an_ordered_covariate_keeps_its_order(library):
    frame = pd.DataFrame(
        {"w": [1, 1, 2], "x": [1.5, 2.5, 3.5], "g": ordered(["high", "low", "mid"])}
    )
    table = convert(frame, library)
    data = nac.from_frame(table, ["x"], covariates=["g"])
    for grade in data.covariates["g"], pickle.loads(pickle.dumps(data))[:].covariates["g"]:
        assert (grade.tolist(), grade.categories) == (["high", "low", "mid"], tuple(SCALE))
        assert (
            grade.codes.tolist() == np.unique(grade, return_inverse=True)[1].tolist() == [2, 0, 1]
        )
        assert np.unique(grade).tolist() == SCALE[:3]
        assert (grade >= "mid").tolist() == (grade > "low").tolist() == [True, False, True]
        assert (grade < "mid").tolist() == (grade <= "low").tolist() == [False, True, False]
        assert type(grade == "mid") is np.ndarray
    members = nac.from_frame(table, cluster="w", value="x", outcome_covariates=["g"])
    assert members.covariates["g"].codes.tolist() == [[2, 0], [1, 1]]
    assert nac.from_frame(table, id="w", outcome="g", value="x").columns == tuple(SCALE[:3])


@each_library
def test_ordinal_and_boolean_outcomes(library):
    pain, ill = ordered(["high", "low", "top", None] * 9), [True, False, None, True] * 9
    table = convert(pd.DataFrame({"pain": pain, "ill": pd.array(ill, "boolean")}), library)
    right = np.array([[2, 1], [0, 0], [3, NAN], [NAN, 1]] * 9)
    assert_array_equal(nac.from_frame(table).value, right)
    assert_array_equal(nac.from_frame(table[:1]).value, right[:1])
    assert nac.empirical_tau(table, missing=np.isnan(right))[0, 1] == 1
    with pytest.raises(ValueError, match="should hold numbers"):
        nac.from_frame(table, time="{}")


@pytest.mark.parametrize(
    ("categories", "right"),
    [
        ([1, 2, 5], [1, 5]),
        ([5, 2, 1], [0, 2]),
        (["1", "2", "10"], [1, 10]),
        (["1", "02", "2"], [0, 2]),
    ],
)
def test_ordered_numbers_are_kept_only_if_they_increase(categories, right):
    frame = pd.DataFrame({"x": ordered(categories[::2], categories)})
    assert nac.from_frame(frame).value.ravel().tolist() == right


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_blank_among_integer_categories_is_missing(is_ordered):
    grade = pd.Categorical([1, 2, 3, None], ordered=is_ordered)
    frame = pd.DataFrame({"grade": grade, "visits": [1, 2, 3, 4]})
    for table in frame, frame.astype("category"), convert(frame, "pyarrow"):
        with pytest.raises(ValueError, match="NaN in column 'grade' of row 3"):
            nac.empirical_tau(table)
        found = nac.pseudo_observations(table, missing=frame.isna())
        assert_allclose(found[:, 0], [0.25, 0.5, 0.75, NAN])


def test_a_pyarrow_table_goes_straight_to_the_distribution():
    tree, table = nac.Tree(["a", "b"], ["a", "b"]), pa.table({"a": [0.2, 0.5], "b": [0.3, None]})
    missing = pa.table({"a": [False, False], "b": [False, True]})
    joint = nac.NestedArchimedean(tree, nac.Clayton(1.0), missing=missing)
    assert_allclose(joint.log_prob(table), [np.log(2 * 0.06 / 0.44**3), 0.0], atol=1e-12)
    for names in ["b", "a"], ["B", "A"], ["b", "c"]:
        with pytest.raises(ValueError, match="but the tree expects"):
            joint.log_prob(table.rename_columns(names))
    with pytest.raises(TypeError, match="durations"):
        joint.log_prob(pa.table({"a": [datetime.timedelta(1)] * 2, "b": [1, 2]}))


@each_library
def test_instants_that_read_alike_stay_apart(library):
    autumn = pd.to_datetime(["2023-11-05 06:30", "2023-11-05 05:30"] * 2, utc=True)
    ticks = pd.to_datetime([2, 1, 2, 1], unit="ns")
    for instants in autumn.tz_convert("America/New_York"), ticks:
        table = convert(pd.DataFrame({"at": instants, "x": [1.0, 2, 3, 4]}), library)
        data = nac.from_frame(table, cluster="at", value="x")
        assert data.value.tolist() == [[2, 4], [1, 3]]
        assert [pd.Timestamp(at) for at in data.id] == list(instants[1:3])


def test_likert_items_are_pointed_to_a_discrete_margin():
    items = pd.DataFrame(np.random.default_rng(0).integers(1, 6, (50, 3)))
    with pytest.warns(UserWarning, match="Likert items, give them a discrete margin") as caught:
        nac.from_frame(items)
    assert ["continuous" in str(warning.message) for warning in caught] == [False]
