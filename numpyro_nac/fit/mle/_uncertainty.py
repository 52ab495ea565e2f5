"""Covariances and intervals, from the observed information or the sandwich.

With directions U that are each one standard error long, the inverse Hessian is U'U. If the rows'
scores along them have the products M, the sandwich is U'MU (White 1982). So either is a matrix
root in those directions: the identity, or that of M.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from numpyro_nac.arrays.eager import jit_for
from numpyro_nac.fit.mle._likelihood import Likelihood
from numpyro_nac.fit.mle._parameters import trace_free
from numpyro_nac.fit.mle._rows import NoRowsError, score_products
from numpyro_nac.fit.mle._search import Maximum
from numpyro_nac.fit.replay import Arrays, Program

_LOG2_DRAWS = 14
HIGHEST_DRAWN_LEVEL = 0.9999  # which leaves about one draw in each tail
# The draws are kept as their quantiles at these normal scores, so that a pickle stays small.
_GRID = np.linspace(-4, 4, 321)


class DrawnQuantiles:
    """The quantiles of some deterministic sites, under normal draws of the free numbers.

    The model is traced at once, since its data and the names that it reads may change later. It is
    compiled only for a table, or for a pickle, which then holds neither a program nor any data.
    """

    def __init__(
        self, traced: Callable[[np.ndarray], np.ndarray], x: np.ndarray, roots: list[np.ndarray]
    ) -> None:
        self._traced: Callable[[np.ndarray], np.ndarray] | None = traced
        self._x, self._roots = x, roots
        self._quantiles: list[np.ndarray] = []

    def at(self, score: float, robust: bool) -> np.ndarray:
        """Each entry's quantile at the probability of this normal score."""
        return np.array([np.interp(score, _GRID, entry) for entry in self._computed()[robust].T])

    def _computed(self) -> list[np.ndarray]:
        if values_at := self._traced:
            x, roots = self._x, self._roots
            normal, levels = _normal_draws(len(roots[0])), scipy.special.ndtr(_GRID)
            self._quantiles = [
                np.quantile(values_at(x + normal @ root), levels, axis=0, method="inverted_cdf")
                for root in roots
            ]
            self._traced = None
        return self._quantiles

    def __getstate__(self) -> dict[str, object]:
        self._computed()
        return vars(self)


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """What a fit keeps for its table.

    Attributes:
        slopes: By site, each entry's derivative along each direction.
        free, directions: By parameter, its free numbers, and its part of each direction.
        ranges: By parameter, its entries' lower and upper bounds.
        sandwich: The root of M, or why there is none.
        drawn: For the deterministic sites in ``slopes``, if there are any.
    """

    slopes: Arrays
    free: Arrays
    directions: Arrays
    ranges: Arrays
    sandwich: np.ndarray | str
    drawn: DrawnQuantiles | None

    def root(self, names: list[str], robust: bool) -> np.ndarray:
        """A matrix R, with a row for each entry of these sites, whose R R' is their covariance."""
        slopes = np.concatenate([self.slopes[name] for name in names]) if names else np.eye(0)
        if not robust or not slopes.size:
            return slopes
        if isinstance(self.sandwich, str):
            raise ValueError(self.sandwich)
        return slopes @ self.sandwich

    def draws(self, program: Program, count: int, key: jax.Array) -> Arrays:
        """The parameters on their own scales, under normal draws of the free numbers."""

        def constrain(normal: jax.Array) -> dict[str, jax.Array]:
            steps = {name: jnp.tensordot(normal, x, 1) for name, x in self.directions.items()}
            free = {name: step + self.free[name] for name, step in steps.items()}
            sites = trace_free(program, free)
            return {name: sites[name]["value"] for name in free}

        dim = max(map(len, self.directions.values()), default=0)
        run = jit_for(0, lambda key: jax.lax.map(constrain, jax.random.normal(key, (count, dim))))
        return jax.device_get(run(key))


def measure_uncertainty(likelihood: Likelihood, maximum: Maximum, slopes: Arrays) -> Uncertainty:
    """From what the search has already computed: nothing more is compiled."""
    directions = maximum.curved if maximum.is_reached else maximum.curved[:0]
    sandwich = _sandwich_root(likelihood, maximum.x, directions)
    roots = [directions] if isinstance(sandwich, str) else [directions, sandwich.T @ directions]
    derived = [name for name in slopes if name not in likelihood.slices and len(slopes[name])]
    drawn = None
    if derived and len(directions):
        drawn = DrawnQuantiles(likelihood.traced_values(derived, 2**_LOG2_DRAWS), maximum.x, roots)
    free, steps = map(likelihood.free_by_site, (maximum.x, directions))
    return Uncertainty(slopes, free, steps, likelihood.ranges(maximum.x), sandwich, drawn)


def wald_limit(
    estimate: np.ndarray, step: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """``estimate + step`` to first order, but taken on the log or logit scale of its bounds."""
    below, above = estimate - low, high - estimate
    with np.errstate(all="ignore"):  # in the cases that are not selected
        logit = np.log(below / above) + step * (1 / below + 1 / above)
        return np.select(
            [step == 0, np.isfinite(low) & np.isfinite(high), np.isfinite(low), np.isfinite(high)],
            [
                estimate,
                low + (high - low) * scipy.special.expit(logit),
                low + below * np.exp(step / below),
                high - above * np.exp(-step / above),
            ],
            estimate + step,
        )


def _sandwich_root(
    likelihood: Likelihood, x: np.ndarray, directions: np.ndarray
) -> np.ndarray | str:
    if not len(directions):
        return np.eye(0)
    try:
        products = score_products(likelihood.sites, likelihood.scores(x), directions)
    except NoRowsError as error:
        return str(error)
    if not np.isfinite(products).all():
        return "There is no sandwich, since some row's gradient is not finite at the estimates."
    variances, axes = np.linalg.eigh(products)
    # The symmetric root is near the identity for a true model, so both tables have like draws.
    return axes * np.sqrt(np.maximum(variances, 0)) @ axes.T


def _normal_draws(dim: int) -> np.ndarray:
    """Sobol's points under a seeded shift: their quantiles are closer than independent draws'."""
    points = scipy.stats.qmc.Sobol(dim, scramble=False).random_base2(_LOG2_DRAWS)
    return scipy.special.ndtri((points + np.random.default_rng(0).random(dim)) % 1)
