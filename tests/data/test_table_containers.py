"""Masked arrays, labelled frames and durations, where there is no distribution to read them."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_equal

import numpyro_nac as nac

pytestmark = pytest.mark.quick
RNG = np.random.default_rng(0)
VALUE = 10 + RNG.normal(size=(200, 4)) + 2 * RNG.normal(size=(200, 2))[:, [0, 1, 0, 1]]
HIDDEN = np.repeat(RNG.random((200, 2)) < 0.3, 2, axis=1)  # a code here would pair 0 with 1
CENSORED = (RNG.random((200, 4)) < 0.2) & ~HIDDEN
MASKED = np.ma.masked_equal(np.where(HIDDEN, -99, VALUE), -99)
each_function = pytest.mark.parametrize(
    "function", [nac.empirical_tau, nac.suggest_tree, nac.pseudo_observations]
)


def test_masked_cells_play_no_part():
    x = np.ma.masked_equal([[1, 1], [2, 2], [3, 3], [4, -99]], -99)
    assert nac.empirical_tau(x)[0, 1] == 1
    assert_allclose(nac.pseudo_observations(x).T, [[0.2, 0.4, 0.6, 0.8], [0.25, 0.5, 0.75, np.nan]])
    assert nac.suggest_tree(MASKED) == nac.Tree([[0, 2], [1, 3]])


@each_function
def test_masked_cells_are_missing_beside_other_masks(function):
    right = function(VALUE, missing=HIDDEN, right_censored=CENSORED)
    for value in MASKED, list(MASKED):
        assert_equal(function(value, right_censored=CENSORED), right)
    assert_equal(
        function(MASKED, right_censored=np.ma.array(CENSORED | HIDDEN, mask=HIDDEN)), right
    )
    is_early = np.arange(200)[:, None] < 100
    half = np.ma.array(VALUE, mask=HIDDEN & is_early)
    assert_equal(function(half, missing=HIDDEN & ~is_early, right_censored=CENSORED), right)
    with pytest.raises(ValueError, match=r"value is masked.*also right_censored"):
        function(MASKED, right_censored=True)
    with pytest.raises(ValueError, match="right_censored is masked"):
        function(VALUE, right_censored=np.ma.array(CENSORED, mask=HIDDEN))


@each_function
def test_frames_are_paired_by_position_unless_their_labels_disagree(function):
    value, censored = pd.DataFrame(VALUE), pd.DataFrame(CENSORED)
    with pytest.raises(ValueError, match="value and right_censored have the same rows"):
        function(value, right_censored=censored[::-1])
    with pytest.raises(ValueError, match="have the same rows"):
        function(VALUE, right_censored=censored, missing=pd.DataFrame(HIDDEN)[::-1])
    unrelated = censored.set_axis(range(700, 500, -1))
    assert_equal(
        function(value, right_censored=unrelated), function(VALUE, right_censored=CENSORED)
    )


@each_function
@pytest.mark.parametrize(
    "day", [datetime.timedelta(1), pd.Timedelta(days=1), np.timedelta64(9, "ns")]
)
def test_durations_are_not_read_as_counts(function, day):
    column = pd.Series([day, 2 * day, 3 * day], dtype=object)
    frame = pd.DataFrame({"a": column, "b": [1.0, 2.0, 3.0]})
    typed = pl.DataFrame({"a": [datetime.timedelta(1)] * 3, "b": [1.0, 2.0, 3.0]})
    for value in frame, frame.to_numpy(), typed:
        with pytest.raises(TypeError, match="durations"):
            function(value)
