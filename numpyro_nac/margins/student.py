"""The density and the tail of Student's t, from one polynomial that serves every df.

With z = sqrt(df) sinh(w), the density of w is a multiple of cosh(w)^-df, and

    P(T > z) = cosh(w)^-df * knee / (knee + tanh w) * H(y, v).

The first two factors hold the tail's decay. Here v = 2 / (1 + sqrt(1 + df)), knee = 2 v, and y = (1
+ knee) tanh w / (knee + tanh w).

The *remainder* H lies between 0.1 and 0.75, and is smooth on the unit square. The square's sides
are z = 0 and inf (y = 0 and 1), and df = inf and 0 (v = 0 and 1). So one fixed polynomial gives H
and its derivatives everywhere.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike
from numpy.polynomial import chebyshev, polynomial

from numpyro_nac.numerics.logspace import materialize

# H's Chebyshev coefficients are below 1e-16 beyond these degrees: in y, in v, and in both together.
_DEGREES, _TOTAL_DEGREE = (22, 27), 36
# For up to this many values of df, the polynomial in y is computed for each one and stored.
_MOST_STORED = 2**14


@jax.jit
def log_density(df: ArrayLike, z: ArrayLike) -> Array:
    """Return the log density at z of the standard t distribution with ``df`` degrees of freedom."""
    df, z = (jnp.asarray(x, float) for x in (df, z))
    return materialize(jnp.log(_mode(df))) - (df + 1) * _hyperbolic(df, z)[0]


@jax.jit
def log_tail(df: ArrayLike, z: ArrayLike) -> Array:
    """Return log P(T > z) for the standard t distribution, at z >= 0."""
    return _log_tail(*(jnp.asarray(x, float) for x in (df, z)))


@jax.custom_jvp
def _log_tail(df: Array, z: Array) -> Array:
    """Compute ``log_tail`` on float arrays, with the custom derivatives that are defined below."""
    return _log_tail_and_hazard(df, z)[0]


def _slope_in_df(df: Array, z: Array) -> Array:
    """Return the derivative of log P(T > z) in the degrees of freedom."""
    return jax.jvp(lambda x: _log_tail_and_hazard(x, z)[0], (df,), (jnp.ones_like(df),))[1]


# The derivative in z is minus the hazard. Differentiating the polynomial would lose digits at z =
# 0.
_log_tail.defjvps(
    lambda tangent, _, df, z: tangent * materialize(_slope_in_df(df, z)),
    lambda tangent, _, df, z: -tangent * _log_tail_and_hazard(df, z)[1],
)


def _log_tail_and_hazard(df: Array, z: Array) -> tuple[Array, Array]:
    """Return log P(T > z) by the module's formula, and the hazard: the density over that tail."""
    (v, knee), (log_cosh, tanh, sech) = _v_and_knee(df), _hyperbolic(df, z)
    inverse = 1 / (knee + tanh)
    factor = knee * inverse * _remainder((0, 0), tanh * (1 + knee) * inverse, v)
    return jnp.log(factor) - df * log_cosh, _mode(df) * sech / factor


def _mode(df: Array) -> Array:
    """Return the density at z = 0, which is the distribution's normalising constant.

    Far into the tail, the density of w is df times the tail probability. So the constant follows
    from H at y = 1, and needs no gamma function.
    """
    v, knee = _v_and_knee(df)
    return jnp.sqrt(df) * knee / (knee + 1) * _remainder((0, 0), None, v)


def _v_and_knee(df: Array) -> tuple[Array, Array]:
    """Return the polynomial's coordinate v for this df, and the tanh w at which the tail bends.

    v lies in (0, 1), and solves df = 4 (1 - v) / v^2.
    """
    v = 2 / (1 + jnp.sqrt(1 + df))
    return v, 2 * v


def _hyperbolic(df: Array, z: Array) -> tuple[Array, Array, Array]:
    """Return log cosh w, tanh w and 1 / cosh w, for the w that has z = sqrt(df) sinh(w)."""
    return _from_sinh(z * lax.rsqrt(df))


@jax.custom_jvp
def _from_sinh(sinh: Array) -> tuple[Array, Array, Array]:
    """Return log cosh w, tanh w and 1 / cosh w from sinh w, without overflow."""
    size = jnp.abs(sinh)
    is_far = size > 1e8  # the square might overflow
    log = jnp.log1p(jnp.where(is_far, size - 1, size**2))
    sech = 1 / jnp.where(is_far, size, jnp.sqrt(1 + size**2))
    return jnp.where(is_far, log, log / 2), jnp.where(is_far, jnp.sign(sinh), sinh * sech), sech


@_from_sinh.defjvp
def _from_sinh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    """Differentiate ``_from_sinh`` through w, by the rules for hyperbolic functions."""
    _, tanh, sech = values = _from_sinh(*primals)
    d_w = sech * tangents[0]
    return values, (tanh * d_w, sech**2 * d_w, -sech * tanh * d_w)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _remainder(orders: tuple[int, int], y: Array | None, v: Array) -> Array:
    """Evaluate the polynomial H(y, v), or one of its partial derivatives.

    ``orders`` says how many times to differentiate in y and in v. A ``y`` of None stands for 1.
    """
    table = _coefficients()
    for axis, order in enumerate(orders):
        table = polynomial.polyder(table, order, scl=2, axis=axis)
    if y is None:
        return materialize(_horner(jnp.asarray(table.sum(axis=0), v.dtype), v))
    rows = jnp.asarray(table, v.dtype)
    if v.size <= _MOST_STORED:
        return materialize(
            _horner(materialize(_horner(rows.T.reshape(*rows.T.shape, *[1] * v.ndim), v)), y)
        )

    def add_row(total: Array, row: Array) -> tuple[Array, None]:
        """Take one step of Horner's rule in y, whose coefficient is a polynomial in v."""
        return total * (2 * y - 1) + _horner(row, v), None

    return lax.scan(add_row, jnp.zeros_like(y), rows, reverse=True)[0]


@partial(_remainder.defjvp, symbolic_zeros=True)
def _remainder_jvp(orders: tuple[int, int], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Differentiate ``_remainder`` by raising its orders, skipping arguments that are constant."""
    value, (in_y, in_v) = _remainder(orders, *primals), orders
    changes = (
        _remainder(raised, *primals) * tangent
        for raised, tangent in zip([(in_y + 1, in_v), (in_y, in_v + 1)], tangents, strict=True)
        if not (tangent is None or isinstance(tangent, SymbolicZero))
    )
    return value, sum(changes, jnp.zeros_like(value))


@jax.jit
def _horner(coefficients: Array, x: Array) -> Array:
    """Evaluate a polynomial in 2 x - 1. The coefficients are on the first axis, constant first."""
    *rest, total = jnp.unstack(coefficients)
    centred = 2 * x - 1
    for coefficient in reversed(rest):
        total = total * centred + coefficient
    return total


@cache
def _coefficients() -> np.ndarray:
    """Compute the table of H's coefficients, in powers of 2 y - 1 (rows) and 2 v - 1 (columns).

    H is evaluated by quadrature at Chebyshev nodes and interpolated. This runs once, in NumPy.
    """
    size = 32
    odd = 2 * np.arange(size) + 1
    # Multiples of 2 pi are removed from the angles in integer arithmetic, before they can round.
    cosines = np.cos(np.pi / (2 * size) * (np.outer(np.arange(size), odd) % (4 * size)))
    v = (1 + cosines[1]) / 2
    y, df, knee = v[:, None], 4 * (1 - v) / v**2, 2 * v
    tanh = knee * y / (1 + knee - y)
    values = _tail_integral(df, tanh) / (2 * _tail_integral(df, 0 * tanh[:1])) * (1 + tanh / knee)

    transform = cosines * np.where(np.arange(size) == 0, 1, 2)[:, None] / size
    series = transform @ values @ transform.T
    series[np.add.outer(range(size), range(size)) > _TOTAL_DEGREE] = 0
    in_y, in_v = (
        np.array([np.pad(chebyshev.cheb2poly([0] * k + [1]), (0, n - k)) for k in range(n + 1)])
        for n in _DEGREES
    )
    return in_y.T @ series[: len(in_y), : len(in_v)] @ in_v


def _tail_integral(df: np.ndarray, tanh: np.ndarray) -> np.ndarray:
    """Integrate (cosh s + tanh w sinh s)^-df over s > 0, to get reference values of H.

    Up to a constant, that is the tail beyond w divided by cosh(w)^-df. The method is a
    double-exponential rule: the trapezoid rule in t, for s proportional to exp(t - e^-t). Its step
    of 1 / 12 and its ends are empirical.
    """
    t = np.arange(-48, 160) / 12
    df, tanh = df[..., None], tanh[..., None]
    s = np.exp(t - np.exp(-t)) / (1 + df * tanh + np.sqrt(df))
    bent = np.minimum(s, 20)  # beyond this e^-2s is below eps, so the base's log is linear
    grown = np.expm1(bent)
    log_base = np.log1p((grown + tanh * (grown + 2)) * grown / (2 * grown + 2)) + (s - bent)
    return np.sum(s * (1 + np.exp(-t)) * np.exp(-df * log_base), axis=-1) / 12
