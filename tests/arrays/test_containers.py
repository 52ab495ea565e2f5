"""Masked arrays, labelled tables and columns of objects are read rightly, or refused."""

import copy
import datetime
import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer.util import log_density

import numpyro_nac as nac

pytestmark = pytest.mark.quick

PAIR, KEY = nac.Tree([0, 1]), jax.random.key(0)
TIME = np.array([[0.4, 1.3], [2.1, 9.0], [0.7, 0.8]])
GAP = TIME == 9
RIGHT = np.array([[1, 0], [0, 0], [0, 1]], bool)
MASKED = np.ma.array(TIME, mask=GAP)
PLACE = "column 1 of row 1"


def build(margins=None, generator=None, **options):
    margins = dist.Exponential(1.0) if margins is None else margins
    options = {"survival": True, "right_censored": RIGHT} | options
    return nac.NestedArchimedean(PAIR, generator or nac.Clayton(2.0), margins, **options)


@pytest.fixture(scope="module")
def expected():
    rows = build(missing=GAP).log_prob(TIME)
    assert rows[1] == pytest.approx(-2.1)
    return rows


@pytest.mark.parametrize(
    "value",
    [MASKED, list(MASKED), [list(row) for row in MASKED], MASKED.astype(object)],
    ids=["array", "rows", "cells", "objects"],
)
def test_masked_cells_are_missing(value, expected):
    assert_array_equal(build().log_prob(value), expected)
    assert_array_equal(build(missing=GAP).log_prob(value), expected)


def test_masked_cells_in_a_model_and_in_the_other_methods(expected):
    def model():
        with numpyro.plate("row", 3):
            numpyro.sample("time", build(), obs=MASKED)

    assert_allclose(log_density(model, (), {}, {})[0], expected.sum())
    assert_allclose(build().log_survival(MASKED)[1], -2.1)
    assert_allclose(build(survival=False).cdf(MASKED)[1], -np.expm1(-2.1))
    residuals = jax.jit(lambda: build().rosenblatt(MASKED))()
    assert_array_equal(np.isnan(residuals), GAP)
    draws = jax.jit(lambda: build().sample_conditional(KEY, MASKED))()
    assert_array_equal(draws == TIME, ~(GAP | RIGHT))
    assert np.all(draws > 0)


@pytest.mark.slow
def test_a_masked_cell_is_bounded_by_its_entry():
    def rows(scale, value, **masks):
        options = {"survival": False, "right_censored": None, "entry": [0, 0.5]}
        return build(dist.Pareto(scale, 2.0), **options, **masks).log_prob(value)

    found, marked = jax.jit(lambda a: (rows(a, MASKED), rows(a, TIME, missing=GAP)))(0.1)
    assert_allclose(found, marked, equal_nan=False)


def test_blanks_in_the_other_arguments_are_allowed_where_they_play_no_part(expected):
    nullable = pd.DataFrame(RIGHT).astype("boolean").mask(GAP)
    for right in (np.ma.array(RIGHT | GAP, mask=GAP), nullable):
        assert_array_equal(build(right_censored=right, missing=GAP).log_prob(TIME), expected)
    invalid = np.ma.masked_invalid(MASKED.filled(np.nan))
    assert_array_equal(build(missing=np.isnan(invalid)).log_prob(invalid), expected)
    unused = {"interval_censored": False, "upper": MASKED}
    assert_array_equal(build(missing=GAP, **unused).log_prob(TIME), expected)


def test_a_cell_that_is_masked_in_the_value_and_in_its_masks_is_missing(expected):
    right = np.ma.array(RIGHT | GAP, mask=GAP)
    joint = build(right_censored=right, entry=0 * MASKED)
    assert_allclose(joint.log_prob(MASKED), expected)
    with pytest.raises(ValueError, match=f"right_censored is masked in {PLACE}"):
        joint.log_prob(np.ma.array(TIME, mask=GAP[:, ::-1]))


def test_masking_rows_does_not_lose_a_masked_arrays_cells():
    for joint in build(), build(right_censored=None).expand((3,)):
        rows = joint.mask(np.array([False, True, True]))
        rows.log_prob(TIME)  # from now on, JAX takes a masked array of this shape for its data
        with pytest.raises(ValueError, match=r"masked array.*missing=value.mask"):
            rows.log_prob(MASKED)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(TIME).astype("Float64").mask(GAP),
        pl.DataFrame(MASKED.filled(np.nan)).fill_nan(None),
    ],
    ids=["pandas", "polars"],
)
def test_nulls_are_nan(frame, expected):
    assert_array_equal(build(missing=GAP).log_prob(frame), expected)
    with pytest.raises(ValueError, match=f"NaN in {PLACE}"):
        build().log_prob(frame)


def frame(array, index="abc", columns="xy"):
    return pd.DataFrame(array, index=list(index), columns=list(columns))


def labelled(array):
    return xr.DataArray(array, coords={"id": list("abc"), "what": list("xy")})


REFUSED = {
    f"value is masked in {PLACE}.*also right_censored": lambda: build(right_censored=GAP).log_prob(
        MASKED
    ),
    f"right_censored is masked in {PLACE}": lambda: build(right_censored=MASKED > 1).log_prob(TIME),
    f"missing is masked in {PLACE}": lambda: build(missing=MASKED < 0),
    f"entry is masked in {PLACE}": lambda: build(entry=list(MASKED / 2)).log_prob(TIME),
    f"upper is masked in {PLACE}": lambda: build(interval_censored=GAP, upper=MASKED),
    "masked array.*stacked": lambda: jax.vmap(lambda _: build())(np.ones(2)).log_prob(MASKED),
    "Clayton.*nan": lambda: nac.Clayton(MASKED[:, 1:]),
    r"marginal_dist, Weibull's parameter scale is masked at index \(1, 1\)": lambda: build(
        dist.Weibull(MASKED, 1.0)
    ),
    r"value and right_censored .* rows in another order.*\['a', 'b', 'c'\] and \['c'": lambda: (
        build(right_censored=frame(RIGHT)[::-1]).log_prob(frame(TIME))
    ),
    "value and missing have the same columns": lambda: build(
        missing=frame(GAP, columns="yx")
    ).rosenblatt(frame(TIME)),
    "value and entry have the same rows": lambda: build(
        entry=frame(np.zeros((3, 1)), "acb", "e")
    ).sample_conditional(KEY, frame(TIME)),
    "interval_censored and upper have the same rows": lambda: build(
        interval_censored=frame(GAP), upper=frame(TIME + 1, "bac")
    ),
    "value and right_censored have the same rows": lambda: build(
        right_censored=labelled(RIGHT)[::-1]
    ).log_prob(frame(TIME)),
    "same dimensions": lambda: build(right_censored=labelled(RIGHT)[:2].T).log_prob(
        labelled(TIME)[:2]
    ),
    r"value has the columns \[1, 0\]": lambda: build().log_prob(
        labelled(TIME).assign_coords(what=[1, 0])
    ),
    r"columns \[1, 0\], but the tree": lambda: build().log_prob([pd.Series({1: 0.4, 0: 1.3})]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_ambiguous_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize("index", ["abc", "pqr", "bcd", [1.0, np.nan, 2.0]])
def test_equal_or_unrelated_labels_pair_by_position(index, expected):
    joint = build(right_censored=frame(RIGHT, index), missing=frame(GAP, index))
    assert_array_equal(joint.log_prob(frame(TIME)), expected)


def test_labels_survive_copies_and_stay_out_of_the_pytree(expected):
    joint = build(right_censored=frame(RIGHT), missing=GAP)
    assert jax.tree.structure(joint) == jax.tree.structure(build(missing=GAP))
    for kept in (copy.deepcopy(joint), pickle.loads(pickle.dumps(joint)), joint.expand((2, 3))):
        with pytest.raises(ValueError, match="same rows in another order"):
            kept.log_prob(frame(TIME, "cab"))
    assert_array_equal(jax.tree.map(lambda x: x, joint).log_prob(frame(TIME)), expected)


DAYS = np.ones((3, 2), "timedelta64[D]").astype("timedelta64[ns]")
TIMES = {
    "durations": DAYS,
    "masked": np.ma.array(DAYS, mask=GAP),
    "objects": np.array([list(row) for row in DAYS], object),
    "list": [[DAYS[0, 0], 1.5]] * 3,
    "dates": [[np.datetime64(1, "ns"), 1.5]] * 3,
    "pandas": pd.DataFrame({0: pd.Series(list(DAYS[:, 0]), dtype=object), 1: 1.5}),
    "polars": pl.DataFrame({"x": [datetime.timedelta(1)] * 3, "y": 1.5}),
    "polars dates": pl.DataFrame({"x": [datetime.date(2020, 1, 1)] * 3, "y": 1}),
}


@pytest.mark.parametrize("name", TIMES)
def test_dates_and_durations_are_not_read_in_a_unit_of_their_own(name):
    with pytest.raises(TypeError, match=r"value must be .* dates or durations"):
        build().log_prob(TIMES[name])
    with pytest.raises(TypeError, match=r"entry must be .* dates or durations"):
        build(entry=TIMES[name])


def test_a_margins_parameter_that_is_a_table_is_refused():
    with pytest.raises(TypeError, match=r"Exponential's parameter rate is a DataFrame.*to_numpy"):
        build(dist.Exponential(frame(TIME)))


def test_parameters_in_another_order_are_refused():
    time, theta = pd.DataFrame(TIME), pd.Series([1.0, 2.0, 3.0])

    def score(generator):
        return nac.NestedArchimedean(PAIR, generator, dist.Exponential()).log_prob(time)

    truth = score(nac.Clayton(theta.to_numpy()[:, None]))
    for build in (lambda x: nac.Clayton(x.to_frame()), lambda x: [nac.Clayton(x)]):
        assert_allclose(score(build(theta)), truth, rtol=1e-14)
        with pytest.raises(ValueError, match=r"Clayton's theta.* same rows in another order"):
            score(build(theta[::-1]))
    tree = nac.Tree({"a": [0, 1], "b": [2, 3]})
    with pytest.raises(ValueError, match="same nodes in another order"):
        nac.NestedArchimedean(tree, nac.Clayton(pd.Series({"root": 1.0, "b": 2.0, "a": 3.0})))
