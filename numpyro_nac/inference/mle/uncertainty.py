"""A fit's covariances and Wald intervals, from the observed information or from the sandwich.

The rows of U are the maximum's curved *directions*, each one standard error long, so the inverse
Hessian is U'U. If M is the sum of the outer products of the rows' gradients along them, the
sandwich is U'MU (White 1982). So either covariance is given by a matrix root in those directions:
the identity, or the root of M. An argument named ``variance`` is the index of a covariance.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from numpyro_nac.inference.mle.corrections import Departures, Profiles
from numpyro_nac.inference.mle.draws import skewed_draws
from numpyro_nac.inference.mle.free_parameters import trace_free
from numpyro_nac.inference.mle.likelihood import Likelihood
from numpyro_nac.inference.mle.profile import Variance
from numpyro_nac.inference.mle.row_terms import NoRowsError, score_products, weights_in_use
from numpyro_nac.inference.mle.search import Maximum
from numpyro_nac.inference.model.replay import Arrays, Program
from numpyro_nac.inference.model.weights import (
    Weighting,
    WeightKind,
    check_weight_kind,
    weighting_of,
)
from numpyro_nac.jax_utils.eager import jit_for

# A fit has up to three covariances, which are known by these indices. The sandwich reads fractional
# weights as sampling weights and whole ones as counts. The other sandwich reads them the other way.
INFORMATION, SANDWICH, OTHER_SANDWICH = range(3)

_LOG2_DRAWS = 14  # which leaves about one draw in each tail at the table's highest level
# The draws are kept as their quantiles at these normal scores, so that a pickle stays small.
_GRID = np.linspace(-4, 4, 321)


class DrawnQuantiles:
    """The quantiles of some deterministic sites, under normal draws of the unconstrained vector.

    The model has already been traced, since its data and the names that it reads may change later.
    It is compiled only for a table, or for a pickle, which then holds neither a program nor data.

    Args:
        traced: Gives the sites' entries at each of a batch of vectors.
        x: The vector at the maximum.
        roots: For each of the fit's covariances, a matrix R such that R'R is that covariance.
    """

    def __init__(
        self, traced: Callable[[np.ndarray], np.ndarray], x: np.ndarray, roots: list[np.ndarray]
    ) -> None:
        self._traced: Callable[[np.ndarray], np.ndarray] | None = traced
        self._x, self._roots = x, roots
        self._quantiles: list[np.ndarray] = []

    def at(self, score: float, variance: int) -> np.ndarray:
        """Return each entry's quantile at the probability of this standard normal score."""
        return np.array([np.interp(score, _GRID, entry) for entry in self._computed()[variance].T])

    def without(self, entries: np.ndarray) -> DrawnQuantiles:
        """Return a copy in which the quantiles of the masked entries are NaN."""
        blanked = copy.copy(self)
        blanked._quantiles = [np.where(entries, np.nan, each) for each in self._computed()]
        return blanked

    def _computed(self) -> list[np.ndarray]:
        """Return the quantiles on the grid for each covariance, computing them the first time."""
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
    """What a maximum-likelihood fit keeps so as to give tables, covariances and draws later.

    Attributes:
        slopes: By site, each entry's derivative along each direction.
        free: By parameter, its unconstrained estimate.
        directions: By parameter, its part of each direction.
        ranges: By parameter, its entries' lower and upper bounds.
        sandwich: The root of M, or a message that says why there is none.
        drawn: The quantiles of the deterministic sites in ``slopes``, if there are any.
        weighting: Whether the rows' weights are all 1, whole numbers or fractional. A pickle from
            before weights had two readings has None here and in the fields below.
        other_sandwich: The root of M under the other reading of the weights, if there are any.
        has_error: By site, whether each entry has a standard error.
        profiles: The profiles, for intervals and draws where the normal approximation is poor.
    """

    slopes: Arrays
    free: Arrays
    directions: Arrays
    ranges: Arrays
    sandwich: np.ndarray | str
    drawn: DrawnQuantiles | None
    weighting: Weighting | None = None
    other_sandwich: np.ndarray | str | None = None
    has_error: Arrays | None = None
    profiles: Profiles | None = None

    def choose(self, robust: bool | None = None, weights: WeightKind | None = None) -> int:
        """Return the index of the covariance that a user's ``robust`` and ``weights`` ask for."""
        if not isinstance(robust, bool | np.bool_ | None):
            raise TypeError(f"robust is {robust!r:.80}. Pass True for the sandwich, False or None.")
        check_weight_kind(weights)
        if weights and self.weighting is None:
            raise ValueError(
                "This fit was saved by an earlier release, which read its weights in only one way. "
                "To choose, fit again: fit_mle(fit.model, *args, init_values=fit.params)."
            )
        if robust and weights is None and self.weighting == "whole":
            raise ValueError(
                "The model's weights are whole numbers, and the sandwich depends on what they "
                "mean. Pass weights='counts' if they count repeated rows, or weights='sampling' if "
                "they are survey or inverse-probability weights."
            )
        usual = "sampling" if self.weighting == "fractional" else "counts"
        reading = weights or usual
        if not (reading == "sampling" if robust is None else robust):
            return INFORMATION
        return SANDWICH if reading == usual or self.weighting == "none" else OTHER_SANDWICH

    def middle(self, variance: int) -> np.ndarray:
        """Return the root of a covariance along the directions: the identity, or that of M."""
        if variance == INFORMATION:
            return np.eye(max(map(len, self.directions.values()), default=0))
        root = self.sandwich if variance == SANDWICH else self.other_sandwich
        if not isinstance(root, np.ndarray):
            raise ValueError(root)
        return root

    def root(self, names: list[str], variance: int) -> np.ndarray:
        """Return a root R of these sites' covariance R R', with a row for each of their entries."""
        slopes = np.concatenate([self.slopes[name] for name in names]) if names else np.eye(0)
        return slopes @ self.middle(variance) if slopes.size else slopes

    def draws(self, program: Program, count: int, key: jax.Array) -> Arrays:
        """Draw the parameters, on their own scales, under the fit's default covariance.

        ``program`` is the model with its arguments, which maps the draws onto the supports.
        """
        if not self.free:
            return {}
        variance, sizes = self.choose(), [x.size for x in self.free.values()]
        x = np.concatenate([x.ravel() for x in self.free.values()])
        steps = zip(self.directions.values(), sizes, strict=True)
        directions = np.hstack([step.reshape(len(step), size) for step, size in steps])
        root = self.middle(variance).T @ directions
        departures = self.profiles.departures(variance) if self.profiles else Departures({}, False)
        rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,))))

        def constrain(point: jax.Array) -> dict[str, jax.Array]:
            """Return the parameters' values at one unconstrained vector."""
            parts = zip(self.free.items(), jnp.split(point, np.cumsum(sizes)[:-1]), strict=True)
            sites = trace_free(program, {name: y.reshape(x.shape) for (name, x), y in parts})
            return {name: sites[name]["value"] for name in self.free}

        run = jit_for(0, lambda points: jax.lax.map(constrain, points))
        return jax.device_get(run(skewed_draws(x, root, departures, rng, count)))


def measure_uncertainty(
    likelihood: Likelihood, maximum: Maximum, slopes: Arrays, errors: Arrays
) -> Uncertainty:
    """Collect what a fit's table needs from what the search has computed. Nothing is compiled.

    Args:
        likelihood: The model's likelihood.
        maximum: Where the search ended.
        slopes: For each site in the table, its entries' derivatives along the curved directions.
        errors: By site, the standard errors from the observed information, or NaN for none.
    """
    x, directions = maximum.x, maximum.curved if maximum.is_reached else maximum.curved[:0]
    weights = weights_in_use(likelihood.sites)
    weighting = weighting_of(weights)
    # For each sandwich, whether it takes the weights for counts. The default comes first.
    readings = {"none": [False], "whole": [True, False], "fractional": [False, True]}[weighting]
    sandwiches = [_sandwich_root(likelihood, x, directions, are_counts) for are_counts in readings]

    variances = [Variance(np.eye(len(directions)))]
    for root, are_counts in zip(sandwiches, readings, strict=True):
        if isinstance(root, np.ndarray):
            # Sampling weights that are unrelated to the data multiply a variance by this (Kish).
            inflation = 1.0 if are_counts else float(weights @ weights / weights.sum())
            variances.append(Variance(root, inflation))
    derived = [name for name in slopes if name not in likelihood.slices and len(slopes[name])]
    drawn = profiles = None
    if derived and len(directions):
        roots = [variance.root.T @ directions for variance in variances]
        drawn = DrawnQuantiles(likelihood.traced_values(derived, 2**_LOG2_DRAWS), x, roots)
    if maximum.is_reached and len(x):
        profiles = Profiles(
            likelihood.compiled, maximum, list(slopes), variances, drawn.at if drawn else None
        )
    return Uncertainty(
        slopes=slopes,
        free=likelihood.free_by_site(x),
        directions=likelihood.free_by_site(directions),
        ranges=likelihood.ranges(x),
        sandwich=sandwiches[0],
        drawn=drawn,
        weighting=weighting,
        other_sandwich=sandwiches[1] if sandwiches[1:] else None,
        has_error={name: ~np.isnan(errors[name]) for name in slopes},
        profiles=profiles,
    )


def wald_limit(
    estimate: np.ndarray, step: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Return one limit of a Wald interval that stays between the bounds ``low`` and ``high``.

    To first order it is ``estimate + step``. The step is taken on the log scale for an entry with
    one finite bound, and on the logit scale for an entry with two.
    """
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
    likelihood: Likelihood, x: np.ndarray, directions: np.ndarray, are_counts: bool
) -> np.ndarray | str:
    """Return the root of M along these directions, or a message that says why there is none.

    ``are_counts`` says whether the rows' weights count repeated rows or are sampling weights.
    """
    if not len(directions):
        return np.eye(0)
    try:
        products = score_products(likelihood.sites, likelihood.scores(x), directions, are_counts)
    except NoRowsError as error:
        return str(error)
    if not np.isfinite(products).all():
        return "There is no sandwich, since some row's gradient is not finite at the estimates."
    variances, axes = np.linalg.eigh(products)
    # The symmetric root is near the identity for a true model, so both tables have like draws.
    return axes * np.sqrt(np.maximum(variances, 0)) @ axes.T


def _normal_draws(dim: int) -> np.ndarray:
    """Return quasi-random standard normal vectors, the same at every call.

    They are Sobol's points under a seeded shift, whose quantiles are more accurate than those of
    independent draws.
    """
    points = scipy.stats.qmc.Sobol(dim, scramble=False).random_base2(_LOG2_DRAWS)
    return scipy.special.ndtri((points + np.random.default_rng(0).random(dim)) % 1)
