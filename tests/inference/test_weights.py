"""Reading the weights that ``handlers.scale`` gives to a site's rows."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers

from numpyro_nac.inference.model.weights import weight

WEIGHTS = np.array([0.5, 1.0, 2.5])


def site_with(weights, shape=(3,)):
    def model():
        with handlers.scale(scale=weights):
            numpyro.sample("y", dist.Normal(), obs=np.zeros(shape))

    return handlers.trace(model).get_trace()["y"]


@pytest.mark.parametrize(
    "given", [list(WEIGHTS), WEIGHTS[None], pd.Series(WEIGHTS, index=[2, 1, 0], dtype="Float64")]
)
def test_weights_become_an_array_in_the_order_of_the_rows(given):
    np.testing.assert_array_equal(weight(site_with(given)), WEIGHTS, strict=True)


def test_a_column_of_weights_suits_rows_of_scalar_cells():
    assert weight(site_with(WEIGHTS[:, None], (3, 2))).shape == (3, 1)


@pytest.mark.parametrize(
    ("given", "shape"),
    [(WEIGHTS[:, None], (3,)), (WEIGHTS, (3, 1)), (WEIGHTS, ()), (WEIGHTS, (3, 2))],
)
def test_weights_that_do_not_match_the_rows_are_refused(given, shape):
    with pytest.raises(ValueError, match="would not get one weight each"):
        weight(site_with(given, shape))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_refused(bad):
    with pytest.raises(ValueError, match="blank, infinite or negative"):
        weight(site_with(np.array([1.0, bad, 2.0])))
