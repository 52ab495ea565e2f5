"""A sum over a traced number of steps has the derivatives of the same sum written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from numpyro_nac.kernel.variable_loop import Scaled, sum_of_steps

X, COUNTS = np.array([0.3, 1.2]), np.array([1, 4, 6])


def looped(x, count):
    def term(step):  # Each step has another scale, and all are beyond the range of floats.
        value = jnp.where(step < count, jnp.cos(step * x[0]) ** 2 * x[1] ** 3 + x[0], 0.0)
        return [Scaled(value, 1000.0 + step / 2)]

    (total,) = sum_of_steps(term, count)
    return jnp.log(total.value) + total.log_scale


def written_out(x, count):
    step = np.arange(COUNTS.max())
    terms = (jnp.cos(step * x[0]) ** 2 * x[1] ** 3 + x[0]) * np.exp(step / 2)
    return 1000 + jnp.log(jnp.sum(terms, where=step < count))


@pytest.mark.quick
@pytest.mark.parametrize("modes", ["", "f", "r", "ff", "fr", "rf", "rr", "rfr"])
def test_derivatives_in_either_mode_and_under_vmap(modes):
    def derivatives(function):
        for mode in modes:
            function = {"f": jax.jacfwd, "r": jax.jacrev}[mode](function)
        return jax.jit(jax.vmap(function, (None, 0)))(X, COUNTS), function(X, jnp.array(4))

    for found, expected in zip(derivatives(looped), derivatives(written_out), strict=True):
        assert_allclose(found, expected, rtol=1e-12, atol=1e-12)
