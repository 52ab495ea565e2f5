"""The ways to give each column its margin, and the support of the row."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import biject_to, constraints, transforms

import numpyro_nac as nac

SPEC, GENERATORS = [1, [0, 2]], [("Clayton", 0.8), ("Clayton", 2.0)]
TREE = nac.Tree(SPEC, columns=["htn", "mi", "afib"])
VALUE = np.array([[0.4, 0.3, 0.9], [0.8, 0.2, 0.5], [0.7, 0.6, 0.1], [0.5, 0.9, 0.3]])
STATUSES = ["ooo", "oro", "ror", "mro"]


class Rayleigh(dist.Distribution):
    """A user's margin, whose cdf would round to 1 in the tail."""

    arg_constraints: ClassVar = {"scale": constraints.positive}
    support = constraints.positive

    def __init__(self, scale):
        self.scale = scale
        super().__init__(jnp.shape(scale))

    def log_prob(self, value):
        return jnp.log(2 * value / self.scale**2) + self.log_survival(value)

    def log_survival(self, value):
        return -((value / self.scale) ** 2)


def build(margins):
    generator = nac.Clayton([0.8, 2.0])
    return nac.NestedArchimedean(TREE, generator, margins, survival=True, **oracle.masks(STATUSES))


def by_oracle(value, scales, shapes):
    scales = np.broadcast_to(scales, value.shape)
    return [
        oracle.log_prob(SPEC, GENERATORS, x, status, survival=True, weibull=(scale, shapes))
        for x, status, scale in zip(value, STATUSES, scales, strict=True)
    ]


def log_prob(margins, value=VALUE):
    return jax.jit(build(margins).log_prob)(value)


WEIBULLS = [dist.Weibull(1.2, 2.0), dist.Weibull(0.5, 1.0), dist.Weibull(0.9, 2.0)]
FORMS = {
    "one batch": dist.Weibull(np.array([1.2, 0.5, 0.9]), np.array([2.0, 1.0, 2.0])),
    "list": WEIBULLS,
    "mapping": {"afib": WEIBULLS[2], "htn": WEIBULLS[0], "mi": WEIBULLS[1]},
    "two kinds": (WEIBULLS[0], dist.Exponential(2.0), WEIBULLS[2]),
    "a user's class": [Rayleigh(1.2), WEIBULLS[1], Rayleigh(0.9)],
}


@pytest.mark.parametrize(
    "form", [pytest.param(f, marks=[pytest.mark.quick] if f == "two kinds" else []) for f in FORMS]
)
def test_each_margin_lands_on_its_column_and_keeps_its_tail(form):
    value = VALUE * [[1], [30], [1], [100]]
    expected = by_oracle(value, [1.2, 0.5, 0.9], [2, 1, 2])
    assert_allclose(log_prob(FORMS[form], value), expected, rtol=1e-10)


def test_margins_in_a_list_may_differ_by_row():
    scales = np.array([[0.5, 1, 2], [1, 1, 0.7], [2, 1, 1.5], [3, 1, 0.4]])
    margins = [dist.Weibull(scale, 1.5) for scale in (scales[:, 0], 1.0, scales[:, 2])]
    assert_allclose(log_prob(margins), by_oracle(VALUE, scales, [1.5] * 3), rtol=1e-10)


def test_mixed_families_with_different_supports():
    margins = [dist.Normal(1.0, 2.0), dist.Gamma(2.0, 3.0), dist.Uniform(-1.0, 3.0)]
    cdfs = [
        lambda x: mp.ncdf(x, 1, 2),
        lambda x: mp.gammainc(2, 0, 3 * x, regularized=True),
        lambda x: (x + 1) / 4,
    ]
    value, expected = VALUE - [2, 0, 0.5], []
    for row, status in zip(value.tolist(), STATUSES, strict=True):
        u = [cdf(x) for cdf, x in zip(cdfs, row, strict=True)]
        density = mp.fprod(mp.diff(cdfs[c], row[c]) for c in range(3) if status[c] == "o")
        copula = oracle.log_prob(SPEC, GENERATORS, u, status, survival=True)
        expected.append(copula + float(mp.log(density)))
    assert_allclose(log_prob(margins, value), expected, rtol=1e-10)


def test_gradients_reach_each_margin_in_a_list():
    def total(scales):
        margins = [dist.Weibull(scales[0], 2.0), Rayleigh(scales[1]), dist.Weibull(scales[2], 2.0)]
        return build(margins).log_prob(VALUE).sum()

    scales, steps = np.array([1.2, 0.5, 0.9]), 1e-6 * np.eye(3)
    ends = [[sum(by_oracle(VALUE, scales + s * h, [2] * 3)) for h in steps] for s in (1, -1)]
    assert_allclose(jax.jit(jax.grad(total))(scales), np.subtract(*ends) / 2e-6, rtol=1e-6)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("margins", "message"),
    [
        (WEIBULLS[:2], "marginal_dist has 2 entries.*3 columns.*'htn', 'mi', 'afib'"),
        ({"htn": WEIBULLS[0], "mi": WEIBULLS[1]}, "no entry for column 'afib'"),
        (FORMS["mapping"] | {"afb": WEIBULLS[0]}, "'afb'.*Did you mean 'afib'"),
        ([dist.Normal(np.zeros(5)), *WEIBULLS[1:]], r"column 'htn' is for \(5,\)"),
    ],
)
def test_margins_that_do_not_fit_the_columns_are_refused(margins, message):
    with pytest.raises(ValueError, match=message):
        build(margins)


NEGATIVE = dist.TransformedDistribution(dist.Exponential(), transforms.AffineTransform(1.0, -1.0))
INF = np.inf


@pytest.mark.parametrize(
    ("margins", "low", "high"),
    [
        (None, 0, 1),
        (dist.Normal(), -INF, INF),
        (WEIBULLS, 0, INF),
        (dist.Pareto(np.array([1.0, 2.0, 3.0]), 2.0), [1, 2, 3], INF),
        (dist.Uniform(-2.0, np.array([1.0, 2.0, 3.0])), -2, [1, 2, 3]),
        ([dist.Normal(), dist.Uniform(2.0, 3.0), WEIBULLS[0]], [-INF, 2, 0], [INF, 3, INF]),
        ([NEGATIVE, dist.Normal(), NEGATIVE], -INF, [1, INF, 1]),
    ],
)
def test_the_support_and_its_bijection(margins, low, high):
    support = build(margins).support
    points = np.random.default_rng(0).uniform(-1, 1, (2000, 3)) * 4
    assert_array_equal(support(points), ((points > low) & (points < high)).all(axis=1))

    @jax.jit
    def run(x):
        transform = biject_to(support)
        y = transform(x)
        return y, transform.inv(y), transform.log_abs_det_jacobian(x, y), jax.jacfwd(transform)(x)

    x = np.array([-1.5, 0.3, 2.0])
    y, back, log_jacobian, jacobian = run(x)
    for inside in (np.asarray(y), np.asarray(support.feasible_like(x))):
        assert ((inside > low) & (inside < high)).all()
    assert_allclose(back, x, rtol=1e-12)
    assert_allclose(log_jacobian, np.linalg.slogdet(jacobian)[1], atol=1e-12)
