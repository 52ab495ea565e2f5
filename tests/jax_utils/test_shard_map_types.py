"""The one primitive that misstates a type to JAX. If an upgrade breaks it, it shows here first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from numpyro_nac.jax_utils.shard_map_types import call_as_invariant, varying_axes

pytestmark = pytest.mark.quick
ROWS = np.array([0.5, 1.0, 2.0])


def cube(x):
    """A loop that starts from a constant, as the package's loops do."""
    return jax.lax.scan(lambda total, _: (total * x, None), jnp.ones(x.shape), length=3)[0]


def mapped(function):
    """One device is enough to check the types. test_meshes.py checks the sums over several."""
    mesh = Mesh(jax.devices()[:1], ("rows",))
    return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))


def test_jax_still_refuses_such_a_loop():
    """Once it does not, the primitive may be needed no more."""
    with pytest.raises(TypeError, match="varying"):
        jax.eval_shape(mapped(lambda scale, x: cube(scale * x)), 2.0, ROWS)


def test_values_and_two_derivatives_pass_through():
    def rows(scale, x):
        result = call_as_invariant(lambda x: cube(scale * x), [x])
        assert varying_axes(result) == {"rows"}
        return result

    def total(scale, x):
        return mapped(rows)(scale, x).sum()

    value, (in_scale, in_rows) = jax.jit(jax.value_and_grad(total, (0, 1)))(2.0, ROWS)
    np.testing.assert_allclose([value, in_scale], np.array([8, 12]) * np.sum(ROWS**3))
    np.testing.assert_allclose(in_rows, 24 * ROWS**2)
    np.testing.assert_allclose(jax.jit(jax.hessian(total))(2.0, ROWS), 12 * np.sum(ROWS**3))


def test_a_varying_value_in_a_closure_is_refused():
    with pytest.raises(NotImplementedError, match="closes over a value that differs"):
        jax.eval_shape(mapped(lambda _, x: call_as_invariant(lambda y: x * y, [x])), 2.0, ROWS)
