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
import scipy

from numpyro_nac.fit.call import Call
from numpyro_nac.fit.mle._uncertainty import HIGHEST_DRAWN_LEVEL, Uncertainty, wald_limit
from numpyro_nac.fit.replay import Arrays, Program

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped]

_MOST_DERIVED_SHOWN = 30


def shown_sites(params: Arrays, derived: Arrays) -> list[str]:
    """The sites in a summary or a table. A large deterministic one is for rows, as a rule."""
    return [*params, *(name for name, x in derived.items() if x.size <= _MOST_DERIVED_SHOWN)]


@dataclass(frozen=True, repr=False, eq=False)
class MLEFit:
    """What ``fit_mle`` found. Print it for a summary, or ask for its ``table()``.

    Attributes:
        params: The estimates, by site. ``init_to_value(values=fit.params)`` starts NUTS there.
        std_errors: Their standard errors, or NaN where ``problems`` says that there is none.
        derived: The deterministic sites at the estimates.
        derived_std_errors: Their standard errors, by the delta method.
        log_likelihood: Of the observed sites and the factors, without any prior.
        num_params: k, the count of free numbers: a simplex of three has two. Those on a boundary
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

    @property
    def aic(self) -> float:
        """2 k - 2 log_likelihood"""
        return 2 * self.num_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """k log(n) - 2 log_likelihood"""
        log_rows = math.log(self.num_observations) if self.num_observations > 0 else math.nan
        return self.num_params * log_rows - 2 * self.log_likelihood

    def covariance(self, robust: bool = False) -> np.ndarray:
        """The covariance of all entries of ``params``, flattened in order, on their own scales.

        An entry without a standard error has NaN in its row and its column.

        Args:
            robust: Give the sandwich over rows, with no small-sample factor, in place of the
                inverse of the observed information. It holds even if the model is wrong.
        """
        root, is_known = self._root(list(self.params), robust)
        return np.where(np.outer(is_known, is_known), root @ root.T, np.nan)

    def table(self, level: float = 0.95, robust: bool = False) -> pd.DataFrame:
        """The summary's entries, with the columns estimate, std_error, lower and upper.

        The intervals are Wald's: on the log scale for an entry with one bound, and on the logit
        scale with two. A deterministic site gets the quantiles of its values under seeded normal
        draws of the unconstrained parameters. An entry without a standard error has no interval.

        Args:
            level: The intervals' confidence, between 0 and 1.
            robust: Use the sandwich, as in ``covariance``.
        """
        import pandas as pd  # which ArviZ brings, and which is slow to import

        if not (isinstance(level, Real) and 0 < level < 1):
            raise ValueError(f"level is {level!r:.80}. Pass a share between 0 and 1, such as 0.95.")
        names = shown_sites(self.params, self.derived)
        root, is_known = self._root(names, robust)
        estimate = _flat(self.params | self.derived, names)
        error = np.where(is_known, np.linalg.norm(root, axis=1), np.nan)
        labels = [label for name in names for label in self._labels[name]]

        kept, score = self._kept(), -scipy.special.ndtri((1 - float(level)) / 2)
        low, high = np.concatenate([np.zeros((0, 2)), *(kept.ranges[n] for n in self.params)]).T
        count = len(low)
        limits = np.array([estimate, estimate])
        for limit, step in zip(limits, (-score, score), strict=True):
            limit[:count] = wald_limit(estimate[:count], step * error[:count], low, high)
            if kept.drawn:
                is_drawn = level <= HIGHEST_DRAWN_LEVEL
                limit[count:] = kept.drawn.at(step, bool(robust)) if is_drawn else np.nan
        if (lost := np.flatnonzero(is_known & np.isnan(limits).any(axis=0))).size:
            warnings.warn(
                f"There is no interval for {', '.join(labels[index] for index in lost)}: "
                + (
                    "it is NaN at some plausible values of the parameters."
                    if level <= HIGHEST_DRAWN_LEVEL
                    else f"the draws do not reach past a level of {HIGHEST_DRAWN_LEVEL}."
                ),
                stacklevel=2,
            )
        lower, upper = np.where(is_known, limits, np.nan)
        columns = {"estimate": estimate, "std_error": error, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, index=labels)

    def summary(self) -> str:
        """The estimates as a table, with any problems below it."""
        values, errors = self.params | self.derived, self.std_errors | self.derived_std_errors
        rows = [("", "estimate", "std. error")]
        for name in shown_sites(self.params, self.derived):
            entries = zip(
                self._labels[name], *map(np.ravel, (values[name], errors[name])), strict=True
            )
            rows += [(label, f"{x:.6g}", f"{error:.4g}") for label, x, error in entries]
        width = max(len(row[0]) for row in rows)
        lines = [
            f"Maximum likelihood: {'converged' if self.converged else 'NOT converged'}",
            f"log-likelihood {self.log_likelihood:.4f}, AIC {self.aic:.2f}, BIC {self.bic:.2f} "
            f"(k = {self.num_params} parameters, n = {self.num_observations:.10g} rows)",
            "",
            *(f"{label:{width}}  {x:>12}  {error:>10}" for label, x, error in rows),
            *("\n" + textwrap.fill(text, 100) for text in self.problems),
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary()

    def _kept(self) -> Uncertainty:
        if self._uncertainty is None:
            raise ValueError(
                "This fit was saved by an earlier release, which kept standard errors but no "
                "covariance. Its summary() still works. For a table or a covariance, fit again: "
                "fit_mle(fit.model, *args, init_values=fit.params)."
            )
        return self._uncertainty

    def _root(self, names: list[str], robust: bool) -> tuple[np.ndarray, np.ndarray]:
        """A root of these sites' covariance, and a mask of the entries with a standard error."""
        if not isinstance(robust, bool | np.bool_):
            raise TypeError(f"robust is {robust!r:.80}. Pass True for the sandwich, or False.")
        is_known = ~np.isnan(_flat(self.std_errors | self.derived_std_errors, names))
        return np.where(is_known[:, None], self._kept().root(names, robust), 0.0), is_known


def call_of(fit: MLEFit) -> Call | None:
    """Return the arguments that the model was fitted with, or None if an older file lacks them."""
    return fit._call


def normal_draws(
    fit: MLEFit, args: tuple[Any, ...], kwargs: Mapping[str, Any], count: int, key: jax.Array
) -> Arrays:
    """Draws of ``fit.params`` that are normal on the unconstrained scale, on a first axis.

    The model's arguments may be new rows'. An estimate on a boundary is held there.
    """
    kept = fit._kept()
    if not fit.converged:
        raise ValueError(
            "This fit has not converged, so its estimates have no covariance to draw from. "
            "fit.problems says why."
        )
    return kept.draws(Program(fit.model, args, kwargs, {}), count, key)


def _flat(values: Arrays, names: list[str]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.ravel(values[name]) for name in names)])
