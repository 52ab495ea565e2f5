"""Checks that catch mistakes in a user's formula for psi, before they reach a likelihood."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.generators.batching import GeneratorBatch
from numpyro_nac.generators.custom.evaluation import evaluate, hazard_near, psi_terms
from numpyro_nac.generators.custom.inverse import INVERSE_TOLERANCE
from numpyro_nac.kernel import taylor


def refuse_unsupported(generator: GeneratorBatch) -> None:
    """Raise unless psi maps a scalar to a scalar, using only operations that have Taylor rules.

    The formula is only traced, so this check also works when the parameters are traced.
    """
    family, one = type(generator).__name__, jnp.ones(())
    # Keep only the shapes, since a sharded parameter would bring its device mesh into these traces.
    generator = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), generator)
    try:
        shape = jax.eval_shape(lambda g: evaluate(g, "psi", one), generator).shape
        if shape == generator.batch_shape:
            jax.eval_shape(lambda g: psi_terms(g, one, one, 2), generator)
            return
    except taylor.UnsupportedOperationError as error:
        raise NotImplementedError(
            f"{family}.psi applies the operation '{error}' to t, and it has no Taylor rule. "
            "docs/custom-generators.md lists those that have; parameters alone may go through any."
        ) from None
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            f"{family}.psi cannot be traced by JAX. Write it with jax.numpy in place of math or "
            "numpy, and with jnp.where in place of if."
        ) from error
    raise ValueError(f"{family}.psi must return one number for one t. Sum over any vector in it.")


@jax.jit
def has_right_ends(generator: GeneratorBatch) -> tuple[Array, Array]:
    """Return two masks over the batch: whether psi(0) = 1, and whether psi falls to 0."""
    info = jnp.finfo(jnp.result_type(float))
    # A formula may be NaN at exactly 0 or inf, so it is also evaluated near each. Those points lie
    # well inside the floats, so that the formula may scale or square them. They and the tolerances
    # are empirical, and are only meant to catch a wrong formula.
    points = jnp.array([0.0, info.tiny**0.9, 1.0, 30.0, info.max**0.2, info.max**0.4, jnp.inf])
    points = points.reshape(-1, *(1,) * len(generator.batch_shape))
    zero, near_zero, one, *far, end = evaluate(lax.stop_gradient(generator), "psi", points)
    # Run as written, a formula may lose digits at 0 that the likelihood's Taylor mode keeps. So
    # either way of evaluating it may pass the test.
    kept = jnp.exp(-hazard_near(lax.stop_gradient(generator), jnp.array(-jnp.inf), 0)[0])
    starts = jnp.stack([jnp.where(jnp.isnan(zero), near_zero, zero), kept])
    starts_at_one = jnp.any(jnp.abs(starts - 1) < info.eps**0.5, axis=0)
    # If the formula is NaN at infinity, as inf / inf is, it must be nearly 0 at a large finite t.
    lowest = jnp.nanmin(jnp.abs(jnp.stack(far)), axis=0)
    ends_at_zero = jnp.where(jnp.isnan(end), lowest < 1e-3, jnp.abs(end) < info.eps**0.75)
    return starts_at_one, ends_at_zero & (one >= 0) & (one <= 1)


@jax.jit
def has_right_inverse(generator: GeneratorBatch) -> Array:
    """Return, for each member of the batch, whether the user's ``psi_inverse`` inverts ``psi``.

    The result is false only if the inverse is off at all three test levels, which rounding alone
    would not cause.
    """
    u = jnp.array([0.1, 0.5, 0.9]).reshape(-1, *(1,) * len(generator.batch_shape))
    t = evaluate(generator, "psi_inverse", u)
    misses = (
        (jnp.abs(evaluate(generator, "psi", t) - u) > INVERSE_TOLERANCE)
        & (t != 0)
        & jnp.isfinite(t)
    )
    return ~misses.all(axis=0)


@jax.jit
def is_convex(generator: GeneratorBatch) -> Array:
    """Return false for each member of the batch whose psi is plainly not convex.

    Such a psi makes no copula, even for a pair. The range and the tolerance are empirical, and keep
    well clear of rounding error. A distribution also applies the finer test in ``signs``.
    """
    log_t = jnp.linspace(-20.0, 20.0, 81).reshape(-1, *(1,) * len(generator.batch_shape))
    hazard, linear, quadratic = hazard_near(generator, log_t, 2)
    # For the hazard L, psi'' / psi = L'^2 - L''.
    is_concave = linear**2 - 2 * quadratic < -1e-3 * jnp.abs(linear)
    return ~jnp.any(is_concave & (hazard > 1e-4) & (hazard < 10), axis=0)
