"""A maximum-likelihood fit, and its summary."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numpyro_nac.fit.replay import Arrays

_MOST_DERIVED_SHOWN = 30


@dataclass(frozen=True, repr=False, eq=False)
class MLEFit:
    """What ``fit_mle`` found. Print it for a summary.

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
    _note: str | None = field(default=None, kw_only=True)

    @property
    def aic(self) -> float:
        """2 k - 2 log_likelihood"""
        return 2 * self.num_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """k log(n) - 2 log_likelihood"""
        log_rows = math.log(self.num_observations) if self.num_observations > 0 else math.nan
        return self.num_params * log_rows - 2 * self.log_likelihood

    def summary(self) -> str:
        """The estimates as a table, with any problems below it."""
        shown = [name for name, x in self.derived.items() if x.size <= _MOST_DERIVED_SHOWN]
        values, errors = self.params | self.derived, self.std_errors | self.derived_std_errors
        rows = [("", "estimate", "std. error")]
        for name in [*self.params, *shown]:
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
            *("\n" + textwrap.fill(text, 100) for text in (*self.problems, self._note) if text),
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary()
