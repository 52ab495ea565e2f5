"""A maximum-likelihood fit, its summary and its table."""

from __future__ import annotations

import math
import textwrap
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from numpyro_nac.inference.mle.corrections import HIGHEST_LEVEL, USUAL_SCORE, normal_score
from numpyro_nac.inference.mle.ratio_test.fit_outline import LazyOutline
from numpyro_nac.inference.mle.uncertainty import Uncertainty, wald_limit
from numpyro_nac.inference.model.call import Call
from numpyro_nac.inference.model.line_labels import shown_sites
from numpyro_nac.inference.model.precision import in_float64
from numpyro_nac.inference.model.replay import Arrays, Program
from numpyro_nac.inference.model.weights import WeightKind
from numpyro_nac.inference.regression_fits import RegressionMethods
from numpyro_nac.inference.saving.storable import StorableFit

if TYPE_CHECKING:
    import pandas as pd

# Wald's interval is kept if its 95% limits are within this many standard errors of the profile's.
_CLOSE_TO_PROFILE = 0.1
_WEIGHTS_NOTES = {
    "whole": (
        "The weights are whole numbers, so these errors read them as counts of repeated rows. For "
        "survey or inverse-probability weights, use fit.table(weights='sampling')."
    ),
    "fractional": (
        "The weights are fractional, so they are read as sampling weights. The errors are the "
        "sandwich's, AIC allows for the weights, and there is no BIC."
    ),
}


@dataclass(frozen=True, repr=False, eq=False)
class MLEFit(StorableFit, RegressionMethods):
    """What ``fit_mle`` found. Print it for a summary, or ask for its ``table()``.

    Attributes:
        params: The estimates, by site. ``init_to_value(values=fit.params)`` starts NUTS there.
        std_errors: Their standard errors, or NaN where ``problems`` says that there is none. They
            are the sandwich's under fractional weights, and else the observed information's.
        derived: The deterministic sites at the estimates.
        derived_std_errors: Their standard errors, by the delta method.
        log_likelihood: Of the observed sites and the factors, without any prior.
        num_params: k, the count of free parameters: a simplex of three has two. Those on a boundary
            or not identified count too.
        num_observations: n, the count of observed rows. A row of a copula is one, however many of
            its cells are censored, unless it is masked or wholly missing. A scaled row counts by
            its weight. It is NaN if the likelihood is only a scalar factor.
        converged: Whether this is a strict local maximum, which may lie on a boundary.
        problems: The warnings that the fit gave about its estimates.
        model: The function that was fitted.
    """

    params: Arrays
    std_errors: Arrays
    derived: Arrays
    derived_std_errors: Arrays
    log_likelihood: float
    num_params: int
    num_observations: float
    converged: bool
    problems: tuple[str, ...]
    model: Callable[..., Any]
    _labels: dict[str, list[str]] = field(kw_only=True)
    _call: Call | None = field(default=None, kw_only=True)
    _uncertainty: Uncertainty | None = field(default=None, kw_only=True)
    _outline: LazyOutline | str | None = field(default=None, kw_only=True)

    @property
    def aic(self) -> float:
        """Akaike's information criterion, 2 k - 2 log_likelihood, where k is ``num_params``.

        Sampling weights multiply the log-likelihood by an arbitrary unit. Under them, k is
        multiplied by the mean ratio of the sandwich to the inverse information, as in Takeuchi's
        criterion, so that the ranking of models does not depend on that unit.
        """
        ratio = 1.0
        if self._weighting == "fractional":
            root = self._kept().sandwich
            has_sandwich = isinstance(root, np.ndarray) and root.size
            ratio = float(np.sum(np.square(root)) / len(root)) if has_sandwich else math.nan
        return 2 * ratio * self.num_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """Schwarz's criterion, k log(n) - 2 log_likelihood. It is NaN under sampling weights."""
        has_rows = self.num_observations > 0 and self._weighting != "fractional"
        log_rows = math.log(self.num_observations) if has_rows else math.nan
        return self.num_params * log_rows - 2 * self.log_likelihood

    def covariance(
        self, robust: bool | None = None, weights: WeightKind | None = None
    ) -> np.ndarray:
        """Return the covariance matrix of the estimates, on the parameters' own scales.

        Args:
            robust: True gives the sandwich over rows, with no small-sample factor, which holds even
                if the model is wrong. False gives the inverse of the observed information. The
                default is the sandwich under sampling weights, and the information otherwise.
            weights: What the model's ``handlers.scale`` means: "counts" of repeated rows, or
                "sampling" for survey and inverse-probability weights. By default, fractional
                weights are sampling weights. Whole numbers could be either, so ``robust=True``
                needs this argument for them.

        Returns:
            A square array over all the entries of ``params``, flattened in order. An entry without
            a standard error has NaN in its row and its column.

        Raises:
            ValueError: If the sandwich is asked for, and the likelihood is not a sum over rows or
                the meaning of the weights is unclear.

        Example:
            >>> import numpy as np, numpyro, numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> def model(time):
            ...     rate = numpyro.sample("rate", dist.LogNormal())
            ...     numpyro.sample("time", dist.Exponential(rate), obs=time)
            >>> fit = nac.fit_mle(model, np.array([1.0, 2.0, 2.0, 3.0]))
            >>> fit.covariance().round(4)
            array([[0.0625]])
        """
        root, is_known = self._root(list(self.params), self._kept().choose(robust, weights))
        return np.where(np.outer(is_known, is_known), root @ root.T, np.nan)

    def table(
        self, level: float = 0.95, robust: bool | None = None, weights: WeightKind | None = None
    ) -> pd.DataFrame:
        """Return the estimates with their standard errors and confidence intervals.

        An interval is Wald's where the likelihood agrees with that: on the log scale for an entry
        with one bound, and on the logit scale with two. A deterministic site gets the quantiles of
        its values under seeded normal draws of the unconstrained parameters. Where the likelihood
        disagrees, as it does on or near a boundary, the interval is the profile likelihood's.

        Args:
            level: The intervals' confidence, between 0 and 1.
            robust: Whether to use the sandwich, as in ``covariance``.
            weights: What the model's weights mean, as in ``covariance``.

        Returns:
            A pandas frame with the columns ``estimate``, ``std_error``, ``lower`` and ``upper``. It
            has a line for each entry of each parameter, and of each deterministic site that has at
            most 30 entries.

        Raises:
            ValueError: If ``level`` is out of range, or for the same reasons as ``covariance``.

        Example:
            >>> import numpy as np, numpyro, numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> def model(time):
            ...     rate = numpyro.sample("rate", dist.LogNormal())
            ...     numpyro.sample("time", dist.Exponential(rate), obs=time)
            >>> fit = nac.fit_mle(model, np.array([1.0, 2.0, 2.0, 3.0]))
            >>> fit.table().loc["rate"].round(2).to_dict()
            {'estimate': 0.5, 'std_error': 0.25, 'lower': 0.19, 'upper': 1.33}
        """
        import pandas as pd  # which ArviZ brings, and which is slow to import

        score, kept = _score_of(level), self._kept()
        variance, names = kept.choose(robust, weights), shown_sites(self.params, self.derived)
        root, is_known = self._root(names, variance)
        estimate = _flat(self.params | self.derived, names)
        error = np.where(is_known, np.linalg.norm(root, axis=1), np.nan)
        limits, is_wanted = self._wald_limits(estimate, error, score, variance), is_known.copy()
        if profiles := kept.profiles:
            usual = self._wald_limits(estimate, error, USUAL_SCORE, variance)
            at_level = profiles.limits(score, variance)
            widest = profiles.limits(normal_score(HIGHEST_LEVEL), variance)
            for line, profiled in profiles.limits(USUAL_SCORE, variance).items():
                is_close = np.abs(usual[line] - profiled) <= _CLOSE_TO_PROFILE * error[line]
                is_close &= profiled != widest[line]  # Wald's interval never includes a boundary
                is_determined = is_known[line] or not profiles.has_flat_directions
                if is_determined and not is_close.all():
                    limits[line], is_wanted[line] = at_level[line], True

        labels = self._line_labels()
        if (lost := np.flatnonzero(is_wanted & np.isnan(limits).any(axis=1))).size:
            warnings.warn(
                f"There is no interval for {', '.join(labels[index] for index in lost)}: "
                + (
                    "it is NaN at some plausible values of the parameters, or its profile "
                    "likelihood could not be followed."
                    if level <= HIGHEST_LEVEL
                    else f"the draws do not reach past a level of {HIGHEST_LEVEL}, and nor do the "
                    "table's profiles. Use fit.profile(label, level)."
                ),
                stacklevel=2,
            )
        lower, upper = limits.T
        columns = {"estimate": estimate, "std_error": error, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, index=labels)

    def profile(self, label: str, level: float = 0.95) -> tuple[float, float]:
        """Return the profile-likelihood interval for one line of the table.

        The interval holds the values that a likelihood-ratio test would not reject. It does not
        depend on the parameterisation, and it may end on a boundary or at infinity. Under sampling
        weights, the ratio is rescaled to agree with the sandwich.

        Args:
            label: The line's label, such as "tau[root]". It may belong to a deterministic site.
            level: The interval's confidence, between 0 and 1.

        Returns:
            The pair (lower, upper).

        Raises:
            ValueError: If the table has no such line, if the data do not determine the maximum, or
                if the fit was saved or pickled, and so no longer has its data.
            FloatingPointError: If the profile could not be followed to both limits.

        Example:
            >>> import numpy as np, numpyro, numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> def model(time):
            ...     rate = numpyro.sample("rate", dist.LogNormal())
            ...     numpyro.sample("time", dist.Exponential(rate), obs=time)
            >>> fit = nac.fit_mle(model, np.array([1.0, 2.0, 2.0, 3.0]))
            >>> np.round(fit.profile("rate"), 2)
            array([0.16, 1.16])
        """
        score, kept, labels = _score_of(level), self._kept(), self._line_labels()
        if label not in labels:
            raise ValueError(f"The table has no line {label!r:.80}. Its lines are {labels}.")
        if not kept.profiles or kept.profiles.has_flat_directions:
            raise ValueError(
                "A profile starts from a maximum that the data determine, and this fit has none: "
                "see fit.problems. If it was saved by an earlier release, fit it again."
            )
        variance = kept.choose()
        kept.middle(variance)  # which explains why, if sampling weights have no sandwich
        lower, upper = kept.profiles.interval(labels.index(label), score, variance)
        if math.isnan(lower) or math.isnan(upper):
            raise FloatingPointError(
                f"The profile likelihood of {label} could not be followed to both limits. The "
                "likelihood may have a kink, or be -inf in part of the priors' supports, as it is "
                "when they do not enforce nesting."
            )
        return float(lower), float(upper)

    def summary(self) -> str:
        """Return the text that ``print(fit)`` shows.

        Returns:
            Whether the fit converged, its log-likelihood, AIC and BIC, the estimates with their
            standard errors, and then any problems.

        Example:
            >>> import numpy as np, numpyro, numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> def model(time):
            ...     rate = numpyro.sample("rate", dist.LogNormal())
            ...     numpyro.sample("time", dist.Exponential(rate), obs=time)
            >>> fit = nac.fit_mle(model, np.array([1.0, 2.0, 2.0, 3.0]))
            >>> fit.summary().splitlines()[0]
            'Maximum likelihood: converged'
        """
        values, errors = self.params | self.derived, self.std_errors | self.derived_std_errors
        rows = [("", "estimate", "std. error")]
        for name in shown_sites(self.params, self.derived):
            entries = zip(
                self._labels[name], *map(np.ravel, (values[name], errors[name])), strict=True
            )
            rows += [(label, f"{x:.6g}", f"{error:.4g}") for label, x, error in entries]
        notes = [_WEIGHTS_NOTES[self._weighting]] if self._weighting in _WEIGHTS_NOTES else []
        width = max(len(row[0]) for row in rows)
        lines = [
            f"Maximum likelihood: {'converged' if self.converged else 'NOT converged'}",
            f"log-likelihood {self.log_likelihood:.4f}, AIC {self.aic:.2f}, BIC {self.bic:.2f} "
            f"(k = {self.num_params} parameters, n = {self.num_observations:.10g} rows)",
            "",
            *(f"{label:{width}}  {x:>12}  {error:>10}" for label, x, error in rows),
            *("\n" + textwrap.fill(text, 100) for text in (*self.problems, *notes)),
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary()

    def _kept(self) -> Uncertainty:
        """Return what the fit keeps for its covariances, or raise if an old pickle lacks that."""
        if self._uncertainty is None:
            raise ValueError(
                "This fit was saved by an earlier release, which kept standard errors but no "
                "covariance. Its summary() still works. For a table or a covariance, fit again: "
                "fit_mle(fit.model, *args, init_values=fit.params)."
            )
        return self._uncertainty

    @property
    def _weighting(self) -> str:
        """Whether the rows' weights are "whole", "fractional" or "none", as they are if unknown."""
        return (self._uncertainty and self._uncertainty.weighting) or "none"

    def _line_labels(self) -> list[str]:
        """Return the label of each line of the table, in order."""
        return [x for name in shown_sites(self.params, self.derived) for x in self._labels[name]]

    def _root(self, names: list[str], variance: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a root R of these sites' covariance R R', and a mask of the entries that have one.

        ``variance`` is the covariance's index. An entry without a standard error has zeros in R.
        """
        kept, errors = self._kept(), self.std_errors | self.derived_std_errors
        is_known = _flat(kept.has_error or {n: ~np.isnan(errors[n]) for n in names}, names) > 0
        return np.where(is_known[:, None], kept.root(names, variance), 0.0), is_known

    def _wald_limits(
        self, estimate: np.ndarray, error: np.ndarray, score: float, variance: int
    ) -> np.ndarray:
        """Return each line's limits under the normal approximation, shaped (lines, 2).

        ``score`` is the standard normal quantile of the level, and ``variance`` is the index of the
        covariance from which ``error`` came.
        """
        kept = self._kept()
        low, high = np.concatenate([np.zeros((0, 2)), *(kept.ranges[n] for n in self.params)]).T
        count, limits = len(low), np.array([estimate, estimate])
        for limit, step in zip(limits, (-score, score), strict=True):
            limit[:count] = wald_limit(estimate[:count], step * error[:count], low, high)
            if kept.drawn:
                is_drawn = score <= normal_score(HIGHEST_LEVEL)
                limit[count:] = kept.drawn.at(step, variance) if is_drawn else np.nan
        return np.where(np.isnan(error), np.nan, limits).T


def outline_of(fit: MLEFit) -> LazyOutline | str:
    """Return what a likelihood-ratio test needs of a converged fit, or why it cannot be tested."""
    if fit._weighting == "fractional":
        return (
            "it has sampling weights, under which the statistic is not chi-square. Use the "
            "sandwich intervals of the alternative's table() or profile() instead."
        )
    return fit._outline or (
        "it was stored by an earlier release, which kept no digest of its rows. Fit it again: "
        "fit_mle(fit.model, *args, init_values=fit.params)."
    )


def call_of(fit: MLEFit) -> Call | None:
    """Return the arguments that the model was fitted with, or None if an older file lacks them."""
    return fit._call


@in_float64
def normal_draws(
    fit: MLEFit, args: tuple[Any, ...], kwargs: Mapping[str, Any], count: int, key: jax.Array
) -> Arrays:
    """Draw ``fit.params`` from the estimates' approximate sampling distribution, on a first axis.

    The draws are normal on the unconstrained scale, with the covariance behind ``fit.std_errors``.
    Where that is a poor approximation, as on or near a boundary, they follow the profile
    likelihood, as the table does. ``args`` and ``kwargs`` are the model's, and may hold new rows.

    Raises:
        ValueError: If the fit has not converged, or its profile could not be followed.
    """
    kept = fit._kept()
    if not fit.converged:
        raise ValueError(
            "This fit has not converged, so its estimates have no covariance to draw from. "
            "fit.problems says why."
        )
    return kept.draws(Program(fit.model, args, kwargs, {}), count, key)


def _score_of(level: float) -> float:
    """Check a user's confidence level, and return its normal quantile, such as 1.96 for 0.95."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ValueError(f"level is {level!r:.80}. Pass a number between 0 and 1, such as 0.95.")
    return normal_score(level)


def _flat(values: Arrays, names: list[str]) -> np.ndarray:
    """Return the entries of the named sites as one vector."""
    return np.concatenate([np.zeros(0), *(np.ravel(values[name]) for name in names)])
