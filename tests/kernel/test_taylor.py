"""The Taylor rules against mpmath, at seeded random points, to order 50."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy import special
from numpy.testing import assert_allclose

from numpyro_nac.kernel import taylor

ORDER = 50
MATRIX = np.array([[0.2, 0.7, 0.1], [0.5, 0.1, 0.4]])


@jax.custom_jvp
def decay(t, rate):
    return jnp.exp(-rate * t)


decay.defjvps(lambda d, y, t, rate: -d * rate * y, lambda d, y, t, rate: -d * t * y)


def alike(formula):
    return (lambda t, p: formula(jnp, t, p)), (lambda t, p: formula(mp, t, p))


def mixture(t, p):
    return sum(mp.exp(-rate * t) for rate in p)


def branches(t, p):
    return 1 / (p[0] + t) if t.real < 1 else mp.exp(-t)


def assembled(t, p):
    parts = jnp.concatenate([jnp.stack([t, 1 / (1 + t)]), p / (2 + t)]).at[2].set(jnp.exp(-t))
    return parts[1] + parts[::-1][:2].sum() + parts[jnp.array([2, 2])].mean() + jnp.cumsum(parts)[1]


# By name: the function in JAX and in mpmath, of a scalar t and three parameters.
CASES = {
    "arithmetic": alike(lambda _, t, p: (p[0] - t) * (2 + t) / (p[1] + t) - (-t)),
    "power": alike(lambda _, t, p: (1 + t) ** (-1 / p[0])),
    "power of a series": alike(lambda _, t, p: (1 + t ** (1 / (1 + p[0]))) ** -p[1]),
    "integer powers": alike(lambda _, t, p: (p[0] + t) ** -3 + t**5 + t**0 + (t - 5) ** -2.0),
    "moving exponent": alike(lambda _, t, p: (1 + t) ** (-1 / (p[0] + t))),
    "constant base": alike(lambda _, t, p: 1 / ((1.2 + p[0]) ** t - 0.9)),
    "sqrt": alike(lambda m, t, p: m.exp(-m.sqrt(p[0] + t))),
    "exp": alike(lambda m, t, p: m.exp(-p[0] * t) * m.exp(-t)),
    "AMH": alike(lambda m, t, p: 0.3 / (m.exp(t) - 0.7)),
    "log": alike(lambda m, t, p: 1 / m.log(np.e + p[0] * t)),
    "Frank": alike(lambda m, t, p: -m.log1p(m.expm1(-p[0]) * m.exp(-t))),
    "Joe": alike(lambda m, t, p: 1 - (-m.expm1(-t)) ** (1 / (1 + p[0]))),
    "1 - exp near 0": alike(lambda m, t, p: m.sqrt(1 - m.exp(-1e-20 * p[0] * t))),
    "log1p near 0": alike(lambda m, t, p: m.log1p(1e-20 * p[0] / t)),
    "expm1 near 0": alike(lambda m, t, p: m.expm1(1e-20 * p[0] / t)),
    "tanh": alike(lambda m, t, p: m.tanh(p[0] * (t - 1))),
    "sinh and cosh": alike(lambda m, t, p: m.sinh(p[0] * t) + 1 / m.cosh(t)),
    "inverse hyperbolic": alike(lambda m, t, p: m.asinh(t) * m.acosh(1 + t) + m.atanh(t / 4)),
    "atan": alike(lambda m, t, p: m.atan(p[0] * t)),
    "roots": (
        lambda t, p: lax.rsqrt(t) + jnp.cbrt(-t) + jnp.square(t),
        lambda t, p: 1 / mp.sqrt(t) - mp.cbrt(t) + t * t,
    ),
    "base 2": (lambda t, p: jnp.exp2(-t) + jnp.log2(t), lambda t, p: 2**-t + mp.log(t, 2)),
    "erf": (
        lambda t, p: special.erfc(jnp.sqrt(t)) - 2 * special.erf(jnp.sqrt(t)),
        lambda t, p: 1 - 3 * mp.erf(mp.sqrt(t)),
    ),
    "logaddexp": (
        lambda t, p: jnp.logaddexp(p[0] * (t - 1), 1 - t),
        lambda t, p: mp.log(mp.exp(p[0] * (t - 1)) + mp.exp(1 - t)),
    ),
    "logsumexp": (lambda t, p: nn.logsumexp(-p * t), lambda t, p: mp.log(mixture(t, p))),
    "exp of logsumexp": (lambda t, p: jnp.exp(nn.logsumexp(-p * t)), mixture),
    "softplus": (
        lambda t, p: nn.softplus(p[0] * (1 - t)),
        lambda t, p: mp.log1p(mp.exp(p[0] * (1 - t))),
    ),
    "sigmoid": (
        lambda t, p: nn.sigmoid(20 * p[0] * (1 - t)),
        lambda t, p: 1 / (1 + mp.exp(20 * p[0] * (t - 1))),
    ),
    "softmax": (
        lambda t, p: nn.softmax(-p * t)[0],
        lambda t, p: mp.exp(-p[0] * t) / mixture(t, p),
    ),
    "where": (lambda t, p: jnp.where(t < 1, 1 / (p[0] + t), jnp.exp(-t)), branches),
    "cond": (lambda t, p: lax.cond(t < 1, lambda: 1 / (p[0] + t), lambda: jnp.exp(-t)), branches),
    "maximum, clip and abs": (
        lambda t, p: jnp.maximum(1 / t, 0.7) + jnp.clip(t, 0.5, 5.0) + 1 / jnp.abs(-t),
        lambda t, p: (1 / t if t.real < 1 / 0.7 else 0.7) + (t if t.real > 0.5 else 0.5) + 1 / t,
    ),
    "sum": (lambda t, p: jnp.sum(jnp.exp(-p * t)), mixture),
    "product": (
        lambda t, p: jnp.prod((1 + p * t) ** -p),
        lambda t, p: mp.fprod((1 + a * t) ** -a for a in p),
    ),
    "matrix products": (
        lambda t, p: (MATRIX @ jnp.exp(-p * t)) @ (1 / (p[:2] + t)),
        lambda t, p: sum(
            float(MATRIX[i, j]) * mp.exp(-p[j] * t) / (p[i] + t) for i, j in np.ndindex(2, 3)
        ),
    ),
    "indexing": (assembled, lambda t, p: 2 / (1 + t) + (p[1] + p[2]) / (2 + t) + mp.exp(-t) + t),
    "nested jit and custom_jvp": (
        lambda t, p: jax.jit(lambda x: jax.jit(decay)(x, decay(p[0], 1.0)))(jnp.log1p(t)),
        lambda t, p: (1 + t) ** -mp.exp(-p[0]),
    ),
    "checkpoint": (lambda t, p: jax.checkpoint(lambda x: p[0] / x)(t), lambda t, p: p[0] / t),
    "any operation on parameters": (
        lambda t, p: t ** -jnp.sin(special.gammaln(3 + jnp.sort(p)[0])),
        lambda t, p: t ** -mp.sin(mp.loggamma(3 + min(p))),
    ),
    "polyval": (
        lambda t, p: jnp.polyval(p, 1 / (1 + t)),
        lambda t, p: p[0] / (1 + t) ** 2 + p[1] / (1 + t) + p[2],
    ),
    "scan": (
        lambda t, p: lax.scan(lambda x, a: (x / (a + t), x), jnp.ones(()), p, reverse=True)[1][0],
        lambda t, p: 1 / ((p[2] + t) * (p[1] + t)),
    ),
}
QUICK = {
    *("power", "logaddexp", "logsumexp", "softplus", "where", "matrix products", "indexing"),
    *("nested jit and custom_jvp", "checkpoint", "polyval", "scan"),
}


def points(name):
    """The last t is 1, where logaddexp, softplus, sigmoid and tanh are at a tie."""
    rng = np.random.default_rng(list(name.encode()))
    last = 1.5 if name in ("where", "cond") else 1.0
    return np.array([rng.uniform(0.05, 0.9), rng.uniform(1.1, 3), last]), rng.uniform(
        0.3, 2, (3, 3)
    )


def expand(function, t, p, order=ORDER):
    return taylor.expand(jax.vmap(function), t, -0.5 * jnp.ones_like(t), order, p)


def exact(function, t, p):
    """The coefficients of function(t - x / 2), by Cauchy's formula on a small circle."""
    size = ORDER + 1
    with mp.workdps(260):
        roots, radius, p = mp.unitroots(size), mp.mpf("0.002"), [mp.mpf(a) for a in p]
        values = [function(float(t) - radius * root / 2, p) for root in roots]
        sums = (mp.fdot(values, [roots[-j * k % size] for j in range(size)]) for k in range(size))
        return np.array([float(total.real / size / radius**k) for k, total in enumerate(sums)])


def worst_error(found, expected):
    """Relative to each coefficient or, since one may pass through 0, to its neighbours' mean."""
    size = np.pad(np.abs(expected), 1, mode="reflect")
    return np.max(np.abs(found - expected) / np.maximum(size[1:-1], np.sqrt(size[2:] * size[:-2])))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.quick] if n in QUICK else []) for n in CASES]
)
def test_coefficients(name):
    function, reference = CASES[name]
    t, p = points(name)
    found = np.asarray(jax.jit(expand, static_argnums=0)(function, t, p))
    errors = [worst_error(found[:, i], exact(reference, t[i], p[i])) for i in range(3)]
    assert np.max(errors) < 1e-10, errors


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("logaddexp", marks=pytest.mark.quick),
        *("1 - exp near 0", "exp of logsumexp", "matrix products", "nested jit and custom_jvp"),
    ],
)
def test_the_last_coefficient_has_the_right_gradient(name):
    function, reference = CASES[name]
    t, p = points(name)
    by_t, by_p = jax.jit(jax.grad(lambda t, p: expand(function, t, p)[-1].sum(), (0, 1)))(t, p)

    def slope(t, p):
        step = mp.mpf(10) ** -30
        return (reference(t + step, [p[0] + 2 * step, *p[1:]]) - reference(t, p)) / step

    expected = [exact(slope, *point)[-1] for point in zip(t, p, strict=True)]
    assert_allclose(by_t + 2 * by_p[:, 0], expected, rtol=1e-9)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_low_orders(order):
    t, p = points("low")
    functions, references = zip(
        *(CASES[name] for name in ("Joe", "atan", "matrix products", "softplus")), strict=True
    )
    found = jax.jit(lambda: expand(lambda *x: sum(f(*x) for f in functions), t, p, order))()
    expected = exact(lambda *x: sum(f(*x) for f in references), t[0], p[0])
    assert_allclose(found[:, 0], expected[: order + 1], rtol=1e-12)


@pytest.mark.slow
@pytest.mark.quick
def test_the_program_does_not_grow_with_the_order():
    def everything(t, p):
        names = ("power of a series", "Joe", "AMH", "atan", "logsumexp", "matrix products")
        return sum(CASES[name][0](t, p) for name in names)

    def lines(order):
        lowered = jax.jit(expand, static_argnums=(0, 3)).lower(everything, *points("all"), order)
        return lowered.as_text().count("\n")

    # Recurrences go eight terms at a time, so the remainder changes a few lines of padding.
    assert lines(200) <= lines(48)
    assert lines(202) <= lines(50)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda t, p: jnp.cos(t), "cos"),
        (lambda t, p: special.gammaln(t), "lgamma"),
        (lambda t, p: lax.while_loop(lambda x: x > 1, lambda x: x / 2, t), "while"),
        (lambda t, p: lax.fori_loop(0, 99, lambda _, x: x / 2, t), "scan of 99 steps"),
    ],
)
def test_an_unsupported_operation_is_named(function, name):
    with pytest.raises(taylor.UnsupportedOperationError) as caught:
        jax.eval_shape(lambda: expand(function, *points(name)))
    assert str(caught.value) == name
