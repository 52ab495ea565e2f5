"""Blank times and events are missing only if they do not follow the outcome."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import numpyro_nac as nac

RNG = np.random.default_rng(0)
TIME, EVENT, CHANCE = (
    RNG.exponential(size=(200, 2)),
    RNG.integers(0, 2, (200, 2)),
    RNG.random((200, 2)),
)
FIRST = np.array([True, False])


def read(is_time_blank=False, is_event_blank=False):
    cells = np.where(is_time_blank, np.nan, TIME), np.where(is_event_blank, np.nan, EVENT)
    frame = pd.DataFrame(np.hstack(cells), columns=["a_t", "b_t", "a_e", "b_e"])
    return nac.from_frame(frame, time="{}_t", event="{}_e")


@pytest.mark.parametrize(
    "is_blank", [EVENT == 0, EVENT == 1, (EVENT == 0) & FIRST, (EVENT == 0) & (CHANCE < 0.3)]
)
def test_times_that_are_blank_by_outcome_are_refused(is_blank):
    with pytest.raises(ValueError, match=r"time is blank for \d+ of \d+ censored.*follow-up"):
        read(is_time_blank=is_blank)


@pytest.mark.parametrize("is_blank", [EVENT == 0, EVENT == 1, (EVENT == 0) & FIRST])
def test_a_blank_that_may_be_an_event_code_is_refused(is_blank):
    with pytest.raises(ValueError, match="a blank may stand for the other"):
        read(is_event_blank=is_blank)


@pytest.mark.parametrize("which", ["is_time_blank", "is_event_blank"])
def test_blanks_at_random_are_missing(which):
    with pytest.warns(UserWarning, match="treated as missing"):
        assert_array_equal(read(**{which: CHANCE < 0.3}).masks["missing"], CHANCE < 0.3)
