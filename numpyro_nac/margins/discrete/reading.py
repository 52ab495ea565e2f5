"""Recognise NumPyro's discrete distributions, check them, and convert each to a ``Law``.

A distribution is read from the parameters that the user gave it, such as its logits, because those
that NumPyro derives from them may have lost digits.
"""

import copy

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions.discrete import HurdleLogits, HurdleProbs, ZeroInflatedLogits
from numpyro.distributions.discrete import ZeroInflatedProbs as ZeroInflated

from numpyro_nac.jax_utils.concrete import is_concrete, keep_concrete
from numpyro_nac.margins import inspection
from numpyro_nac.margins.classes import inherited_tails, is_custom, is_numpyros, own_tails
from numpyro_nac.margins.discrete import laws
from numpyro_nac.margins.discrete.laws import Law, Pair, positive_or_one, safe_log, safe_logsumexp
from numpyro_nac.margins.inspection import End
from numpyro_nac.numerics.logspace import softplus

_BY_PROBS = (dist.BernoulliProbs, dist.BinomialProbs, dist.GeometricProbs, dist.CategoricalProbs)
_BY_LOGITS = (dist.BernoulliLogits, dist.BinomialLogits, dist.GeometricLogits)
_OTHERS = (dist.CategoricalLogits, dist.Poisson, dist.GammaPoisson, dist.DiscreteUniform)
_WRAPPERS = (dist.ExpandedDistribution, ZeroInflated, HurdleProbs)
# These wrappers never count as discrete, so that check_margin refuses them with its own message.
_NEVER = (dist.TransformedDistribution, dist.MaskedDistribution, *inspection.CENSORED)


def is_discrete(margin: object) -> bool:
    """Return whether the object is a univariate distribution on the integers."""
    if not isinstance(margin, dist.Distribution) or isinstance(margin, _NEVER):
        return False
    if isinstance(margin, _WRAPPERS):
        return is_discrete(margin.base_dist)
    if margin.event_shape or isinstance(margin, inspection.MIXTURES):
        return False
    # Ask the class first, since an instance's support may be a property that computes its bounds.
    declared = type(margin).support
    try:
        return bool(declared.is_discrete)
    except (AttributeError, NotImplementedError):
        support = margin.support
    return (
        support is not None and not dist.constraints.is_dependent(support) and support.is_discrete
    )


def check_discrete(margin: dist.Distribution, label: str) -> None:
    """Raise a ``ValueError`` unless this discrete distribution's tails can be computed."""
    if own_tails(margin) and not inherited_tails(margin):
        return
    if is_custom(margin, "log_prob") or not isinstance(
        margin, (*_BY_PROBS, *_BY_LOGITS, *_OTHERS, *_WRAPPERS)
    ):
        raise ValueError(
            f"{type(margin).__name__} cannot be {label}: it is discrete, and its tails are not "
            "known; subclass it with a log_survival, log_cdf or cdf method, or give its "
            "probabilities to Categorical."
        )
    if isinstance(margin, _WRAPPERS):
        check_discrete(margin.base_dist, label)
    if isinstance(margin, ZeroInflated | HurdleProbs):
        least = ends(margin.base_dist)[0]
        if is_concrete(least) and np.any(np.less(least, 0)):
            raise ValueError(
                f"{type(margin).__name__} cannot be {label}: its base has negative values; give "
                "it a count."
            )


def make_flattenable(m: dist.Distribution) -> dist.Distribution:
    """Return the same distribution, in a form that JAX can flatten and rebuild as a pytree.

    The base of NumPyro's ``HurdleNegativeBinomial2`` lists its read-only ``mean`` as a field, so it
    cannot be an argument of a compiled program. It is replaced with the equivalent
    ``GammaPoisson``.
    """
    if isinstance(m, _WRAPPERS) and (base := make_flattenable(m.base_dist)) is not m.base_dist:
        m = copy.copy(m)
        m.base_dist = base
    elif type(m) in dist.NegativeBinomial2.__subclasses__() and is_numpyros(type(m)):
        return dist.GammaPoisson(m.concentration, m.rate, validate_args=False)
    return m


def ends(m: dist.Distribution) -> tuple[End, End]:
    """Return the smallest and largest values, which are concrete unless parameters are traced."""
    if isinstance(m, _WRAPPERS) and not own_tails(m):
        least, most = ends(m.base_dist)
        return least if isinstance(m, dist.ExpandedDistribution) else 0.0, most
    if isinstance(m.support, type(dist.constraints.boolean)):
        return 0.0, 1.0
    least = keep_concrete(getattr(m.support, "lower_bound", -np.inf))
    return least + 0.0, keep_concrete(getattr(m.support, "upper_bound", np.inf)) + 0.0


def is_valid(m: dist.Distribution) -> Array:
    """Return, for each member of the batch, whether its parameters make a distribution."""
    match m:
        case dist.ExpandedDistribution():
            return is_valid(m.base_dist)
        case ZeroInflatedLogits() | HurdleLogits():  # an infinite logit is a chance of 0 or 1
            return ~jnp.isnan(m.gate_logits) & is_valid(m.base_dist)
        case ZeroInflated() | HurdleProbs():
            return inspection.has_valid_parameters(m) & is_valid(m.base_dist)
        case dist.BernoulliLogits():
            return ~jnp.isnan(m.logits)
        case dist.BinomialLogits():
            return ~jnp.isnan(m.logits) & dist.constraints.nonnegative_integer(m.total_count)
        case dist.NegativeBinomialLogits():  # whose rate may overflow
            return _is_positive(m.total_count) & jnp.isfinite(m.logits)
        case dist.GammaPoisson():  # an infinite rate is a mean of 0
            return _is_positive(m.concentration) & jnp.greater(m.rate, 0)
        case dist.GeometricProbs():
            return jnp.greater(m.probs, 0) & jnp.less_equal(m.probs, 1)
        case dist.OrderedLogistic():
            cutpoints = jnp.asarray(m.cutpoints, float)
            first, second = cutpoints[..., :-1], cutpoints[..., 1:]
            is_padding = (first == second) & jnp.isinf(first)
            is_ordered = ((first < second) | is_padding).all(-1) & ~jnp.isnan(cutpoints).any(-1)
            return is_ordered & jnp.isfinite(m.predictor)
        case dist.DiscreteUniform():
            return jnp.less_equal(m.low, m.high) & (m.low % 1 == 0) & (m.high % 1 == 0)
    return inspection.has_valid_parameters(m)


def law_of(m: dist.Distribution) -> Law:
    """Convert a discrete NumPyro distribution to the ``Law`` that computes its probabilities.

    Invalid parameters are replaced with harmless ones, so that they send no NaN into a gradient.
    ``is_valid`` reports them.
    """
    if own_tails(m):
        return laws.Custom(m, *ends(m))
    match m:
        case dist.ExpandedDistribution():
            return law_of(m.base_dist)
        case ZeroInflated() | HurdleProbs():
            has_logits = isinstance(m, ZeroInflatedLogits | HurdleLogits)
            gate = _from_logits(m.gate_logits) if has_logits else _from_probs(m.gate)
            return laws.WithZeros(gate, law_of(m.base_dist), isinstance(m, HurdleProbs))
        case dist.BernoulliProbs() | dist.BernoulliLogits():
            return laws.Table(jnp.stack(_chance(m)[::-1], -1))
        case dist.BinomialProbs() | dist.BinomialLogits():
            return laws.Binomial(_finite_or_one(m.total_count), _chance(m))
        case dist.GeometricProbs() | dist.GeometricLogits():
            return laws.Geometric(_chance(m))
        case dist.Poisson():
            return laws.Poisson(_finite_or_one(m.rate))
        case dist.NegativeBinomialProbs():
            return laws.NegativeBinomial(
                positive_or_one(_finite_or_one(m.total_count)), _from_probs(m.probs)
            )
        case dist.NegativeBinomialLogits():
            return laws.NegativeBinomial(
                positive_or_one(_finite_or_one(m.total_count)), _from_logits(m.logits)
            )
        case dist.GammaPoisson():
            log_p, log_q = _from_logits(-jnp.log(positive_or_one(_finite_or_one(m.rate))))
            is_zero = jnp.isinf(m.rate)
            chance = jnp.where(is_zero, -jnp.inf, log_p), jnp.where(is_zero, 0.0, log_q)
            return laws.NegativeBinomial(positive_or_one(_finite_or_one(m.concentration)), chance)
        case dist.OrderedLogistic():
            return laws.OrderedLogistic(_finite_or_one(m.predictor), _nan_to_one(m.cutpoints))
        case dist.CategoricalProbs():
            return _table(safe_log(_finite_or_one(m.probs)))
        case dist.CategoricalLogits():
            return _table(jnp.where(jnp.isneginf(m.logits), -jnp.inf, _finite_or_one(m.logits)))
    return laws.Uniform(_finite_or_one(m.low), _finite_or_one(m.high))


def _is_positive(x: ArrayLike) -> Array:
    """Return whether each element is positive and finite."""
    return jnp.greater(x, 0) & jnp.isfinite(x)


def _finite_or_one(x: ArrayLike) -> Array:
    """Convert to floats, with a harmless 1 in place of NaN and infinities."""
    return jnp.where(jnp.isfinite(x), jnp.asarray(x, float), 1.0)


def _nan_to_one(x: ArrayLike) -> Array:
    """Convert to floats, with a harmless 1 in place of NaN. Infinities are kept."""
    return jnp.where(jnp.isnan(x), 1.0, jnp.asarray(x, float))


def _table(log_weights: Array) -> laws.Table:
    """Build the categorical law whose probabilities are proportional to exp(``log_weights``)."""
    return laws.Table(log_weights - _finite_or_one(safe_logsumexp(log_weights))[..., None])


def _chance(m: dist.Distribution) -> Pair:
    """Return log p and log(1 - p) for a distribution's success, from its probs or its logits."""
    return _from_probs(m.probs) if isinstance(m, _BY_PROBS) else _from_logits(m.logits)


def _from_logits(logits: ArrayLike) -> Pair:
    """Return log p and log(1 - p) from logits, which may be infinite."""
    x, is_infinite = _finite_or_one(logits), jnp.isinf(logits)
    log_p = jnp.where(is_infinite, safe_log(jnp.greater(logits, 0)), -softplus(-x))
    return log_p, jnp.where(is_infinite, safe_log(jnp.less(logits, 0)), -softplus(x))


def _from_probs(probs: ArrayLike) -> Pair:
    """Return log p and log(1 - p) from probabilities. One outside [0, 1] is replaced with 1/2."""
    p = jnp.asarray(probs, float)
    p = jnp.where((p >= 0) & (p <= 1), p, 0.5)
    return safe_log(p), jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0.0, p)))
