"""Margins made of the user's own subclasses, mixins and transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from numpyro.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    PowerTransform,
    Transform,
)

import numpyro_nac as nac
from numpyro_nac.margins.quantiles import quantile
from numpyro_nac.margins.tails import tail_level

PAIR, TIME = nac.Tree([0, 1]), np.array([[0.4, 1.3], [2.1, 0.9], [0.7, 0.8]])


def build(margins, **options):
    return nac.NestedArchimedean(
        PAIR, nac.Clayton(2.0), margins, survival=True, right_censored=[False, True], **options
    )


class Tails:
    def log_survival(self, value):
        return -self.rate * value

    def log_cdf(self, value):
        return jnp.log(-jnp.expm1(-self.rate * value))


class Density:
    def log_prob(self, value):
        return jnp.log(3 * self.rate) - 3 * self.rate * value


class Cdf:
    def cdf(self, value):
        return -jnp.expm1(-3 * self.rate * value)


class Survival:
    def log_survival(self, value):
        return -3 * self.rate * value


def derive(*bases, **members):
    return type("Derived", bases, members)


class Bare(dist.Distribution):
    support = constraints.positive

    def __init__(self, rate):
        self.rate = rate
        super().__init__(jnp.shape(rate))


WithTails = derive(Tails, dist.Exponential)
TRIPLED = {
    "cdf": derive(WithTails, log_prob=Density.log_prob, cdf=Cdf.cdf),
    "log_survival": derive(
        WithTails, log_prob=Density.log_prob, log_survival=Survival.log_survival
    ),
    "deep": derive(derive(derive(Density, Cdf, derive(WithTails)))),
    "in two steps": derive(Cdf, derive(Density, WithTails)),
    "cdf alone": derive(Cdf, WithTails),
    "beside a mixin": derive(Tails, dist.Exponential, log_prob=Density.log_prob, cdf=Cdf.cdf),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", TRIPLED)
def test_a_new_distribution_does_not_inherit_its_parents_tails(name):
    margin = TRIPLED[name](1.0)
    build(margin)
    assert_allclose(tail_level(margin, TIME, survival=True).log, -3 * TIME)


def test_nor_its_parents_quantiles():
    found = jax.jit(lambda x: quantile(TRIPLED["deep"](1.0), x, survival=True))(np.log(3 * TIME))
    assert_allclose(found, TIME)


@pytest.mark.quick
@pytest.mark.parametrize(
    "cls", [derive(Density, WithTails), derive(derive(WithTails, log_prob=Density.log_prob))]
)
def test_a_new_density_with_only_old_tails_is_refused(cls):
    with pytest.raises(ValueError, match=r"overrides log_prob.*log_survival = Tails.log_survival"):
        build(cls(1.0))


class Checked(WithTails):
    def log_prob(self, value):
        return jnp.where(value > 0, super().log_prob(value), -jnp.inf)


@pytest.mark.slow
def test_inherited_tails_are_used_only_if_they_fit_the_new_density():
    stale = derive(Density, WithTails)

    @jax.jit
    def rows(rate):
        found = [build(cls(rate)).log_prob(TIME) for cls in (dist.Exponential, Checked, stale)]
        return *found, build(stale(rate)).sample(jax.random.key(0))

    right, checked, *refused = rows(np.array([1e-4, 30.0]))
    assert_allclose(checked, right, equal_nan=False)
    assert all(np.isnan(x).all() for x in refused)


@pytest.mark.quick
@pytest.mark.parametrize("method", ["cdf", "log_cdf"])
def test_inherited_tails_are_checked_where_the_mass_is(method):
    def margin(widening):
        def log_prob(self, value):
            return dist.Normal(self.loc, widening * self.scale).log_prob(value)

        tail = {method: lambda self, value: getattr(dist.Normal, method)(self, value)}
        return derive(derive(dist.Normal, **tail), log_prob=log_prob)(np.array([-1e3, 5]), 0.01)

    build(margin(1.0))
    with pytest.raises(ValueError, match=f"inherits a {method} whose slope is not that density"):
        build(margin(1.0001))


STILL_EXACT = {
    "child": derive(derive(Density, Survival, WithTails)),
    "mixin first": derive(Survival, Density, Bare),
    "mixin behind": derive(Survival, Bare, log_prob=Density.log_prob, cdf=Cdf.cdf),
    "cdf added": derive(Cdf, derive(Density, Survival, dist.Exponential)),
    "restated": derive(Density, WithTails, log_survival=Survival.log_survival),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", STILL_EXACT)
def test_tails_that_still_hold_are_kept(name):
    margin = STILL_EXACT[name](1.0)
    build(margin)
    assert_allclose(tail_level(margin, 100 * TIME, survival=True).log, -300 * TIME)


class Log(Transform):
    """Like most of a user's transforms, it has no tree_flatten."""

    domain, sign = constraints.positive, 1

    def __call__(self, x):
        return jnp.log(x)

    def _inverse(self, y):
        return jnp.exp(y)

    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return -y


class Growth(PowerTransform):
    """No longer a power, so it must not get that one's shortcuts."""

    domain = constraints.real

    def __call__(self, x):
        return jnp.exp(self.exponent * x)

    def _inverse(self, y):
        return jnp.log(y) / self.exponent

    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.log(self.exponent * y)


LOG_NORMALS = {
    "inverted": lambda s: [AffineTransform(0.0, s), Log().inv],
    "composed": lambda s: ComposeTransform([AffineTransform(0.0, s), Log().inv]),
    "both": lambda s: ComposeTransform([Log(), AffineTransform(0.0, 1 / s)]).inv,
    "subclass": Growth,
}


@pytest.fixture(scope="module")
def log_normal():
    return jax.jvp(lambda s: build(dist.LogNormal(0.0, s)).log_prob(TIME), (0.7,), (1.0,))


@pytest.mark.parametrize("name", LOG_NORMALS)
def test_a_users_transform_may_be_inverted_and_composed(name, log_normal):
    def rows(scale):
        margin = dist.TransformedDistribution(dist.Normal(), LOG_NORMALS[name](scale))
        return build(margin if name == "inverted" else [margin, margin]).log_prob(TIME)

    assert_allclose(jax.jvp(rows, (0.7,), (1.0,)), log_normal, rtol=1e-10)


RATES = np.array([1.0, np.nan])
NAN = {
    r"marginal_dist, Derived's parameter rate is NaN at index \(1,\)": lambda: derive(
        Density, Survival, Bare
    )(RATES),
    "column 1, Weibull's parameter scale is NaN": lambda: [
        dist.Weibull(rate, 1.0, validate_args=False) for rate in RATES
    ],
    "AffineTransform's parameter loc is NaN": lambda: dist.TransformedDistribution(
        dist.Normal(), AffineTransform(RATES, 1.0)
    ),
}


@pytest.mark.parametrize("message", NAN)
def test_a_nan_parameter_is_named(message):
    joint = build(NAN[message]())
    for method in (joint.log_prob, joint.log_survival):
        with pytest.raises(ValueError, match=message):
            method(TIME)


def test_a_nan_parameter_spares_the_other_rows():
    joint = build(dist.Exponential(np.array([[1, 1], RATES, [1, 1]]), validate_args=False))
    is_kept = np.array([True, False, True])
    with pytest.warns(UserWarning, match=r"rate is NaN at index \(1, 1\)"):
        rows = joint.mask(is_kept).log_prob(TIME)
    assert_allclose(rows, is_kept * build(dist.Exponential(1.0)).log_prob(TIME))


def test_a_nan_parameter_is_named_by_sample_and_is_minus_inf_without_validation():
    margin = dist.Exponential(RATES, validate_args=False)
    with pytest.raises(ValueError, match="Exponential's parameter rate is NaN"):
        build(margin).sample(jax.random.key(0))
    assert np.all(build(margin, validate_args=False).log_prob(TIME) == -np.inf)
