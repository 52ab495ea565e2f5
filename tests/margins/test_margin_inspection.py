"""Which margins are accepted, where their supports end, and when their parameters are valid."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints
from numpyro.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    PowerTransform,
    SigmoidTransform,
)

from numpyro_nac.margins.inspection import check_margin, has_valid_parameters, support_bounds

pytestmark = pytest.mark.quick

INF = math.inf
LABEL = "the margin of column 'mi'"


def through(base, *steps):
    return dist.TransformedDistribution(base, list(steps))


def weibull():
    return dist.Weibull(1.0, 2.0)


def mix(*parts):
    weights = dist.Categorical(logits=np.zeros(len(parts)))
    return dist.MixtureGeneral(weights, list(parts), support=constraints.real)


class Tilted(dist.Weibull):
    def log_prob(self, value):
        return super().log_prob(value / 2) - math.log(2)


class Piecewise(dist.Distribution):
    arg_constraints = {"hazards": constraints.positive}
    support = constraints.positive

    def __init__(self, hazards):
        self.hazards = hazards
        super().__init__(jnp.shape(hazards)[:-1])

    def log_survival(self, value):
        early, late = jnp.minimum(value, 1), jnp.maximum(value - 1, 0)
        return -self.hazards[..., 0] * early - self.hazards[..., 1] * late


REFUSED = {
    "poisson": (lambda: dist.Poisson(2.0), "Poisson cannot.*discrete"),
    "expanded": (lambda: dist.Poisson(2.0).expand([3]), "Poisson .inside Expanded.*discrete"),
    "shifted": (lambda: through(dist.Poisson(2.0), AffineTransform(0.5, 1.0)), "discrete"),
    "mixed_in": (lambda: mix(dist.Normal(), dist.Poisson(2.0)), "Poisson .inside Mix.*discrete"),
    "delta": (lambda: dist.Delta(1.0), "point mass"),
    "zero_inflated": (lambda: dist.ZeroInflatedPoisson(0.3, 2.0), "point mass"),
    "hurdle": (lambda: dist.HurdleGamma(0.3, 2.0, 1.0), "point mass"),
    "censored": (lambda: dist.RightCensoredDistribution(weibull(), True), "right_censored"),
    "masked": (lambda: weibull().mask(False), "masked.*missing"),
    "event": (lambda: weibull().expand([3]).to_event(1), r"\(3,\).*drop any .to_event"),
    "no_cdf": (lambda: dist.VonMises(0.0, 1.0), "no CDF.*log_survival"),
    "folded": (lambda: dist.FoldedDistribution(dist.Normal(1.0)), "AbsTransform.*monotone"),
    "abs": (lambda: through(dist.Normal(), AbsTransform()), "AbsTransform.*monotone"),
    "squared": (lambda: through(dist.Normal(), PowerTransform(2.0)), "PowerTransform.*-inf"),
    "logged": (lambda: through(dist.Normal(), ExpTransform().inv), "inverse ExpTransform"),
    "stale_cdf": (lambda: Tilted(1.0, 2.0), "Tilted cannot.*overrides log_prob"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_unusable_margins_are_refused_by_name(name):
    build, complaint = REFUSED[name]
    with pytest.raises(ValueError, match=complaint) as caught:
        jax.eval_shape(lambda: check_margin(build(), LABEL))
    assert LABEL in str(caught.value)


@pytest.mark.parametrize(
    ("given", "complaint"), [(dist.Weibull, "class Weibull.*instance"), ("weibull", "type str")]
)
def test_other_objects_are_refused(given, complaint):
    with pytest.raises(TypeError, match=complaint) as caught:
        check_margin(given, LABEL)
    assert LABEL in str(caught.value)


# name: (margin from a positive parameter, its ends at 2, whether they depend on the parameter)
SUPPORTS = {
    "weibull": (lambda p: dist.Weibull(p, p).expand([3]), (0, INF), False),
    "log_normal": (lambda p: dist.LogNormal(p, p), (0, INF), False),
    "inverse_gamma": (lambda p: dist.InverseGamma(p, p), (0, INF), False),
    "kumaraswamy": (lambda p: dist.Kumaraswamy(p, p), (0, 1), False),
    "own": (lambda p: Piecewise(jnp.stack([p, p])), (0, INF), False),
    "pareto_shape": (lambda p: dist.Pareto(3.0, p), (3, INF), False),
    "pareto_scale": (lambda p: dist.Pareto(p, 3.0), (2, INF), True),
    "levy": (lambda p: dist.Levy(p, 1.0), (2, INF), True),
    "uniform": (lambda p: dist.Uniform(-p, p), (-2, 2), True),
    "truncated": (lambda p: dist.TruncatedNormal(p, p, low=1.0), (1, INF), False),
    "log_logistic": (
        lambda p: through(dist.Logistic(), AffineTransform(p, p), ExpTransform()),
        (0, INF),
        False,
    ),
    "power": (lambda p: through(dist.Gamma(p), PowerTransform(-p)), (0, INF), False),
    "reflected": (
        lambda p: through(dist.Weibull(p, p), AffineTransform(5, -2.0)),
        (-INF, 5),
        False,
    ),
    "shifted": (lambda p: through(weibull(), AffineTransform(p, -p)), (-INF, 2), True),
    "sigmoid": (lambda p: through(dist.HalfNormal(p), SigmoidTransform()), (0.5, 1), False),
    "inverse_chain": (
        lambda p: through(
            dist.Beta(p, p), ComposeTransform([AffineTransform(1.0, -1.0), ExpTransform()]).inv
        ),
        (1, INF),
        False,
    ),
    "mixture": (lambda p: mix(dist.Uniform(-1.0, 1.0), dist.Gamma(p)), (-1, INF), False),
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_supports_are_exact_and_concrete_where_they_can_be(name):
    build, expected, is_dependent = SUPPORTS[name]

    def inspect(parameter):
        margin = build(parameter)
        check_margin(margin, LABEL)
        bounds = support_bounds(margin)
        assert is_dependent or not any(isinstance(end, jax.Array) for end in bounds)
        return jnp.array(bounds, float), has_valid_parameters(margin)

    for bounds, is_valid in (inspect(2.0), jax.jit(inspect)(2.0)):
        assert_allclose(bounds, expected)
        assert is_valid.all()
    assert_allclose(jax.jit(support_bounds)(build(2.0)), expected)
    if is_dependent:
        assert jnp.isfinite(jax.jacrev(lambda p: inspect(p)[0])(2.0)).all()


def test_each_member_of_a_batch_has_its_own_direction():
    margin = through(weibull(), AffineTransform(1.0, np.array([2.0, -2.0])))
    assert_array_equal(support_bounds(margin), [[1, -INF], [INF, 1]])


POSITIVE = {
    "weibull": lambda p: dist.Weibull(1.0, p),
    "expanded": lambda p: dist.Gamma(p).expand([2, 5]),
    "chi2": dist.Chi2,
    "log_normal": lambda p: dist.LogNormal(0.0, p),
    "base": lambda p: through(dist.Normal(0.0, p), ExpTransform()),
    "affine": lambda p: through(weibull(), AffineTransform(0.0, jnp.maximum(p, 0))),
    "uniform": lambda p: dist.Uniform(0.0, p),
    "truncated": lambda p: dist.TruncatedNormal(0.0, p, low=0.0, high=INF),
    "crossed_ends": lambda p: dist.TruncatedNormal(low=-p, high=0 * p),
    "component": lambda p: mix(dist.Normal(), dist.Normal(0.0, p)),
    "same_family": lambda p: dist.MixtureSameFamily(
        dist.Categorical(np.array([0.5, 0.5])), dist.Exponential(jnp.stack([p, p**0], -1))
    ),
    "weights": lambda p: dist.MixtureSameFamily(
        dist.Categorical(jnp.stack([p, p], -1) / 4), dist.Exponential(np.ones(2))
    ),
    "vector": lambda p: Piecewise(jnp.stack([p**0, p], -1)),
}


@pytest.mark.parametrize("name", POSITIVE)
def test_traced_invalid_parameters_are_found_elementwise(name):
    is_valid = jax.jit(lambda p: has_valid_parameters(POSITIVE[name](p)))
    assert_array_equal(is_valid(np.array([2.0, 0.0, -1.0, INF, np.nan])), [1, 0, 0, 0, 0])


def test_a_traced_base_must_stay_in_the_domain_of_its_transform():
    def is_valid(low):
        return has_valid_parameters(through(dist.Uniform(low, 2.0), PowerTransform(2.0)))

    assert_array_equal(jax.jit(is_valid)(np.array([1.0, 0.0, -1.0])), [1, 1, 0])
