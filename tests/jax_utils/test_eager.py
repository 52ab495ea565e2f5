"""Eager calls rely on an option of XLA's, and on which of JAX's transformations accept it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_nac.jax_utils import eager

pytestmark = pytest.mark.quick


def cube(x):
    return jnp.sum(x**3)


@pytest.mark.parametrize("cells", [1, 10**9])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jit,
        jax.vmap,
        jax.grad,
        jax.hessian,
        lambda f: jax.jit(jax.grad(f)),
        lambda f: jax.grad(lambda x: jax.lax.map(f, x).sum()),
    ],
    ids=["plain", "jit", "vmap", "grad", "hessian", "jit of grad", "grad of loop"],
)
def test_small_and_large_jobs_work_under_every_transformation(transform, cells):
    x, compiled = np.array([1.0, 2.0]), eager.EagerJit(cube)
    found = transform(lambda x: compiled(x, cells=cells))(x)
    np.testing.assert_allclose(found, transform(cube)(x))


def test_only_short_work_is_given_the_option(monkeypatch):
    assert eager.jit_for(1, cube)(np.array([1.0, 2.0])) == 9
    monkeypatch.setattr(eager, "_UNOPTIMISED", {"no_such_option": 0})
    assert eager.jit_for(10**9, cube)(np.ones(3)) == 3
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        eager.jit_for(1, cube)(np.ones(3))


@pytest.mark.parametrize(
    ("transform", "expected"), [(jax.jit, True), (jax.grad, False), (jax.vmap, False)]
)
def test_only_compiling_counts_as_staged(transform, expected):
    seen = []
    transform(lambda x: seen.append(eager.is_staged()) or x.sum())(np.ones(2))
    assert seen == [expected]
