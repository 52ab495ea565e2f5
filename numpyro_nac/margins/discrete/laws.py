"""Distributions on the integers, with accurate logs of both tails and of each value's mass.

A ``Law`` is this package's own form of one of NumPyro's discrete distributions. Integers are held
as floats. A probability of 0 is -inf in logs, and has a derivative of 0. I_x(a, b) stands for the
CDF of Beta(a, b) at x, and a ``chance`` is a probability of success, held as a ``Pair``.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax, nn
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from numpyro_nac.margins import special
from numpyro_nac.margins.tails import tail_level
from numpyro_nac.numerics.logspace import Level, log1mexp, softplus

Pair = tuple[Array, Array]
"""The logs of a probability and of its complement, which together keep the digits of both."""


class Law(ABC):
    """The base class of the discrete distributions.

    A subclass writes ``inner_tails`` and ``log_pmf``, and ``ends`` if its support is not 0, 1, 2,
    ...
    """

    @property
    def ends(self) -> tuple[ArrayLike, ArrayLike]:
        """The smallest and the largest value of the support."""
        return 0.0, math.inf

    @abstractmethod
    def inner_tails(self, k: Array) -> Pair:
        """Return log P(X <= k) and log P(X > k), for a k in the support that is not its largest."""

    def tails(self, k: Array) -> Pair:
        """Return log P(X <= k) and log P(X > k) for any integer k, even outside the support."""
        least, most = self.ends
        inner = self.inner_tails(jnp.where((k < least) | (k >= most), least, k))
        return _where_pair(
            k < least, (-jnp.inf, 0.0), _where_pair(k >= most, (0.0, -jnp.inf), inner)
        )

    @abstractmethod
    def log_pmf(self, k: Array) -> Array:
        """Return log P(X = k), for a k in the support."""

    def log_mass(self, start: Array, stop: Array) -> Pair:
        """Return log P(start < X <= stop), and an estimate of that probability's relative error.

        For the ends a and b it is computed as F(b) S(a) (1 - odds(a) / odds(b)), with odds = F / S,
        which does not cancel in either tail.
        """
        (below_a, above_a), (below_b, above_b) = self.tails(start), self.tails(stop)
        outer = below_b + above_a
        log_ratio = jnp.where(outer > -jnp.inf, below_a + above_b - outer, -1.0)
        is_ordered = log_ratio < 0
        rest = log1mexp(jnp.where(is_ordered, log_ratio, -1.0))
        # 1000 eps is an empirical allowance for the error of a tail.
        error = jnp.where(is_ordered, 1e3 * jnp.finfo(rest.dtype).eps * jnp.exp(-rest), jnp.inf)
        return outer + rest, lax.stop_gradient(error)


@dataclass
class Poisson(Law):
    """The Poisson distribution. P(X > k) is the CDF of Gamma(k + 1) at the rate."""

    rate: Array

    def inner_tails(self, k: Array) -> Pair:
        """Return log P(X <= k) and log P(X > k), from the two tails of a gamma distribution."""
        log_tail, is_upper = special.gamma_log_tail(k + 1, 1.0, positive_or_one(self.rate))
        return _where_pair(self.rate == 0, (0.0, -jnp.inf), _with_complement(log_tail, is_upper))

    def log_pmf(self, k: Array) -> Array:
        """Return log P(X = k), as a gamma density, which keeps its digits for a large k."""
        rate = positive_or_one(self.rate)
        log_pmf = special.gamma_log_kernel(k + 1, 1.0, rate) - jnp.log(rate)
        return jnp.where(self.rate == 0, safe_log(k == 0), log_pmf)


@dataclass
class Binomial(Law):
    """The number of successes in n = ``count`` trials, for which P(X > k) = I_p(k + 1, n - k)."""

    count: Array
    chance: Pair

    @property
    def ends(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, self.count

    def inner_tails(self, k: Array) -> Pair:
        """Return log P(X <= k) and log P(X > k), from the two tails of a beta distribution."""
        return _beta_tails(k + 1, positive_or_one(self.count - k), self.chance)[::-1]

    def log_pmf(self, k: Array) -> Array:
        """Return log P(X = k), as a beta density. The chance may be exactly 0 or 1."""
        rest, (log_p, log_q) = jnp.maximum(self.count - k, 0.0), self.chance
        log_pmf = _beta_log_density(k + 1, rest + 1, self.chance) - jnp.log(k + rest + 1)
        is_certain = jnp.minimum(log_p, log_q) == -jnp.inf
        return jnp.where(is_certain, safe_log(jnp.where(log_p < log_q, k, rest) == 0), log_pmf)


@dataclass
class NegativeBinomial(Law):
    """The number of successes before r = ``failures`` failures: P(X > k) = I_p(k + 1, r)."""

    failures: Array
    chance: Pair

    def inner_tails(self, k: Array) -> Pair:
        """Return log P(X <= k) and log P(X > k), from the two tails of a beta distribution."""
        return _beta_tails(k + 1, self.failures, self.chance)[::-1]

    def log_pmf(self, k: Array) -> Array:
        """Return log P(X = k), as a multiple of a beta density. The chance may be exactly 0."""
        (log_p, log_q), r = self.chance, self.failures
        log_pmf = _beta_log_density(k + 1, r, self.chance) + log_q - jnp.log(k + r)
        return jnp.where(log_p == -jnp.inf, safe_log(k == 0), log_pmf)


@dataclass
class Geometric(Law):
    """The number of failures before the first success, for which P(X > k) = (1 - p)^(k + 1)."""

    chance: Pair

    def inner_tails(self, k: Array) -> Pair:
        """Return log P(X <= k) and log P(X > k), through the log of the cumulative hazard."""
        hazard = loglog_of(self.chance[::-1])
        above = Level.from_loglog(jnp.log(k + 1) + jnp.where(jnp.isinf(hazard), 0.0, hazard))
        return _where_pair(jnp.isinf(hazard), self.chance, (above.log_complement, above.log))

    def log_pmf(self, k: Array) -> Array:
        """Return log P(X = k) = log p + k log(1 - p). The chance may be exactly 1."""
        log_p, log_q = self.chance
        fails = k * jnp.where(log_q == -jnp.inf, 0.0, log_q)
        return log_p + jnp.where(log_q == -jnp.inf, safe_log(k == 0), fails)


@dataclass
class Uniform(Law):
    """The uniform distribution on the integers from ``least`` to ``most``, both included."""

    least: Array
    most: Array

    @property
    def ends(self) -> tuple[ArrayLike, ArrayLike]:
        return self.least, self.most

    def inner_tails(self, k: Array) -> Pair:
        """Return log P(X <= k) and log P(X > k), by counting the values on each side."""
        each = self.log_pmf(k)
        return safe_log(k + 1 - self.least) + each, safe_log(self.most - k) + each

    def log_pmf(self, k: Array) -> Array:
        """Return log P(X = k), which is the same for every k in the support."""
        return jnp.zeros_like(k) - jnp.log(positive_or_one(self.most + 1 - self.least))


class Categories(Law):
    """A distribution on a few categories, where any range's probability needs no subtraction.

    A subclass writes ``log_between``. The tails and masses all follow from it, and lose no digits.
    """

    @abstractmethod
    def log_between(self, start: Array, stop: Array) -> Array:
        """Return log P(start < X <= stop), for start < stop."""

    def inner_tails(self, k: Array) -> Pair:
        """Return log P(X <= k) and log P(X > k), each as the mass of a range of categories."""
        least, most = self.ends
        return self.log_between(jnp.asarray(least) - 1, k), self.log_between(k, jnp.asarray(most))

    def log_pmf(self, k: Array) -> Array:
        """Return log P(X = k), as the mass of the range (k - 1, k]."""
        return self.log_between(k - 1, k)

    def log_mass(self, start: Array, stop: Array) -> Pair:
        """Return log P(start < X <= stop), with an error of 0 since nothing is subtracted."""
        log_mass = self.log_between(start, stop)
        return log_mass, jnp.zeros_like(log_mass)


@dataclass
class Table(Categories):
    """A distribution on 0, 1, 2, ... that is given by a table: a Categorical or a Bernoulli."""

    log_probs: Array
    """Each category's log probability, with the categories on the last axis."""

    @property
    def ends(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, self.log_probs.shape[-1] - 1.0

    def log_between(self, start: Array, stop: Array) -> Array:
        """Return log P(start < X <= stop), by summing the categories in that range."""
        k = jnp.arange(self.log_probs.shape[-1])
        is_in = (k > start[..., None]) & (k <= stop[..., None])
        return safe_logsumexp(jnp.where(is_in, self.log_probs, -jnp.inf))


@dataclass
class OrderedLogistic(Categories):
    """The proportional odds model, in which P(X <= k) = logistic(cutpoints[k] - predictor).

    A cutpoint of inf rules out the categories above it, and one of -inf rules out those below it.
    """

    predictor: Array
    cutpoints: Array

    @property
    def ends(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, float(self.cutpoints.shape[-1])

    def log_between(self, start: Array, stop: Array) -> Array:
        """Return log P(start < X <= stop), as a product that needs no difference of CDFs."""
        k = jnp.arange(self.cutpoints.shape[-1])
        a, b = (jnp.where(k == x[..., None], self.cutpoints, 0.0).sum(-1) for x in (start, stop))
        is_empty = (a == jnp.inf) | (b == -jnp.inf)
        has_a, has_b = (start >= 0) & jnp.isfinite(a), (stop < len(k)) & jnp.isfinite(b)
        a, b = jnp.where(has_a, a, 0.0), jnp.where(has_b, b, 0.0)
        # logistic(b) - logistic(a) = logistic(b) logistic(-a) (1 - e^(a - b))
        gap = jnp.where(has_a & has_b, log1mexp(jnp.where(a < b, a - b, -1.0)), 0.0)
        above = jnp.where(has_a, -softplus(a - self.predictor), 0.0)
        below = jnp.where(has_b, -softplus(self.predictor - b), 0.0)
        return jnp.where(is_empty, -jnp.inf, gap + above + below)


@dataclass
class WithZeros(Law):
    """A zero-inflated or hurdle distribution.

    The value is 0 with the probability ``gate``, and otherwise comes from ``base``. With
    ``is_hurdle``, the base is conditioned on being above 0.
    """

    gate: Pair
    base: Law
    is_hurdle: bool

    @property
    def ends(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, self.base.ends[1]

    def inner_tails(self, k: Array) -> Pair:
        """Return log P(X <= k), which includes the extra zeros, and log P(X > k)."""
        below, above = self.base.tails(k)
        if self.is_hurdle:
            below = self.base.log_mass(jnp.zeros_like(k), jnp.maximum(k, 1.0))[0]
            below = jnp.where(k == 0, -jnp.inf, below)
        return self._mixed(True, below), self._mixed(False, above)

    def log_pmf(self, k: Array) -> Array:
        """Return log P(X = k), from the base's mass and, at k = 0, the gate's."""
        least = self.base.ends[0]
        is_out = (k < least) | (self.is_hurdle & (k == 0))
        log_pmf = self.base.log_pmf(jnp.maximum(k, least))
        return self._mixed(k == 0, jnp.where(is_out, -jnp.inf, log_pmf))

    def log_mass(self, start: Array, stop: Array) -> Pair:
        """Return a range's log probability and its error, which is inf if the range includes 0."""
        log_mass, error = self.base.log_mass(start, stop)
        return self._mixed(False, log_mass), jnp.where(start < 0, jnp.inf, error)

    def _mixed(self, has_zero: ArrayLike, of_base: Array) -> Array:
        """Return an event's log probability, given the log probability ``of_base`` under the base.

        ``has_zero`` says whether the event includes 0, and so gets the gate's probability too. For
        a hurdle, ``of_base`` must leave out the base's own mass at 0.
        """
        of_base += self.gate[1]
        if self.is_hurdle:
            of_base -= self.base.tails(jnp.zeros(()))[1]
        terms = jnp.broadcast_arrays(jnp.where(has_zero, self.gate[0], -jnp.inf), of_base)
        return safe_logsumexp(jnp.stack(terms, -1))


@dataclass
class Custom(Law):
    """A user's discrete distribution, evaluated through its own ``log_prob`` and tail methods."""

    margin: Distribution
    least: ArrayLike
    most: ArrayLike

    @property
    def ends(self) -> tuple[ArrayLike, ArrayLike]:
        return self.least, self.most

    def inner_tails(self, k: Array) -> Pair:
        """Return log P(X <= k) and log P(X > k), from the user's tail methods."""
        above = tail_level(self.margin, k, survival=True)
        return above.log_complement, above.log

    def log_pmf(self, k: Array) -> Array:
        """Return log P(X = k) from the user's ``log_prob``, which is given integers."""
        return self.margin.log_prob(k.astype(int))


def positive_or_one(x: Array) -> Array:
    """Return ``x`` where it is positive and finite, and 1 elsewhere, so that its log is finite."""
    return jnp.where((x > 0) & (x < jnp.inf), x, 1.0)


def safe_log(p: Array) -> Array:
    """Return the log of a probability, which at 0 is -inf with a derivative of 0 and not NaN."""
    return jnp.where(p > 0, jnp.log(positive_or_one(p)), -jnp.inf)


def safe_logsumexp(logs: Array) -> Array:
    """Return logsumexp over the last axis, with a finite derivative even if all terms are -inf."""
    is_zero = (logs == -jnp.inf).all(axis=-1)
    return jnp.where(is_zero, -jnp.inf, nn.logsumexp(jnp.where(is_zero[..., None], 0.0, logs), -1))


def loglog_of(pair: Pair) -> Array:
    """Return log(-log u) from the pair (log u, log(1 - u)). It is inf at u = 0 and -inf at 1."""
    log_u, log_rest = pair
    is_zero, is_one = log_u == -jnp.inf, log_rest == -jnp.inf
    loglog = Level.from_both(*_where_pair(is_zero | is_one, (-1.0, -1.0), pair)).loglog
    return jnp.where(is_zero, jnp.inf, jnp.where(is_one, -jnp.inf, loglog))


def _where_pair(condition: Array, special_case: tuple[ArrayLike, ArrayLike], usual: Pair) -> Pair:
    """Select between two pairs of arrays: ``special_case`` where the condition holds."""
    first, second = (jnp.where(condition, *x) for x in zip(special_case, usual, strict=True))
    return first, second


def _with_complement(log_tail: Array, is_first: Array) -> Pair:
    """Complete a log probability to a ``Pair``, in which it comes first where ``is_first``."""
    other = log1mexp(log_tail)
    return _where_pair(is_first, (log_tail, other), (other, log_tail))


def _from_near_end(a: Array, b: Array, point: Pair) -> tuple[Array, Array, Array, Array]:
    """Restate Beta(a, b) at a point so that x <= 1/2, and raise a tiny x to a floor.

    The results are the two shape parameters, swapped if the point was mirrored; x; and the log of
    the true x over the floor, which is 0 unless x was raised. Below the floor the density is
    exactly a power of x, so the caller can correct for the floor, and handle a logit of any size.
    """
    near, far = _where_pair(point[0] > point[1], (b, a), (a, b))
    log_x = jnp.where(point[0] > point[1], point[1], point[0])
    log_x = jnp.where(log_x == -jnp.inf, -1.0, log_x)
    floor = math.log(jnp.finfo(log_x.dtype).tiny) / 2
    kept = jnp.where(log_x < floor, floor, log_x)
    return near, far, jnp.exp(kept), log_x - kept


def _beta_tails(a: Array, b: Array, point: Pair) -> Pair:
    """Return the logs of I_x(a, b) and of its complement, at an x that is given as a ``Pair``."""
    near, far, x, lost = _from_near_end(a, b, point)
    log_tail, is_upper = special.beta_log_tail(near, far, x)
    tails = _with_complement(log_tail + near * lost, is_upper == (point[0] > point[1]))
    return _where_pair(jnp.minimum(*point) == -jnp.inf, point, tails)


def _beta_log_density(a: Array, b: Array, point: Pair) -> Array:
    """Return the log density of Beta(a, b), at an x that is given as a ``Pair``."""
    near, far, x, lost = _from_near_end(a, b, point)
    return special.beta_log_kernel(near, far, x) - jnp.log(x) - jnp.log1p(-x) + (near - 1) * lost
