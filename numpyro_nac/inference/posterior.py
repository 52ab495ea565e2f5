"""The result of ``fit_nuts`` and ``fit_svi``: posterior draws, and whether to trust them."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from numpyro_nac.inference.diagnostics import diagnose
from numpyro_nac.inference.model.call import Call
from numpyro_nac.inference.model.replay import Arrays
from numpyro_nac.inference.regression_fits import RegressionMethods
from numpyro_nac.inference.saving.storable import StorableFit

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Posterior(StorableFit, RegressionMethods):
    """Draws from a model's posterior, as ``fit_nuts`` and ``fit_svi`` return them.

    Print it for a summary. ``to_arviz``, ``posterior_joint`` and the plots all take it, and need
    none of the model's arguments again.

    Attributes:
        draws: The latent and deterministic sites by name, each shaped (chains, draws, ...). A fit
            by SVI has one chain.
        sample_stats: The sampler's statistics under ArviZ's names, such as ``diverging``, each
            shaped (chains, draws). A fit by SVI has none.
        converged: Whether the fit passed all of its diagnostics.
        problems: For each diagnostic that failed, what it found and how to remedy that.
        model: The function that was fitted.
        method: Either "nuts" or "svi".
        params: The values of the model's own ``numpyro.param`` sites. SVI fits them, and NUTS
            holds them at their initial values.

    Example:
        >>> import numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 10))), obs=y)
        >>> fit = nac.fit_nuts(model, np.linspace(2, 4, 100), progress_bar=False)
        >>> fit.converged, fit.draws["mean"].shape
        (True, (4, 1000))
    """

    draws: Arrays
    sample_stats: Arrays
    converged: bool
    problems: tuple[str, ...]
    model: Callable[..., Any]
    method: Literal["nuts", "svi"]
    params: dict[str, Any]
    # The labels of the table's lines, for each site that the table shows.
    _labels: dict[str, list[str]] = field(kw_only=True)
    _call: Call | None = field(default=None, kw_only=True)

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Return the posterior's summary as a pandas frame, with a line for each parameter.

        The table has every latent site, and each deterministic site of at most 30 entries.

        Args:
            level: The posterior probability of each interval, between 0 and 1.

        Returns:
            A frame with the columns ``estimate`` (the posterior mean), ``std_error`` (its standard
            deviation), ``lower`` and ``upper`` (the central interval), ``ess_bulk`` and ``r_hat``.
            SVI's draws are independent, so their ``r_hat`` would say nothing, and it is NaN.

        Raises:
            ValueError: If ``level`` is not between 0 and 1.

        Example:
            >>> import numpyro, numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> def model():
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=1.0)
            >>> list(nac.fit_nuts(model, progress_bar=False).table(0.9).columns)
            ['estimate', 'std_error', 'lower', 'upper', 'ess_bulk', 'r_hat']
        """
        import pandas as pd  # slow to import

        if not (isinstance(level, Real) and 0 < level < 1):
            raise ValueError(f"level is {level!r:.80}. Pass a number between 0 and 1, as 0.95 is.")
        lines = as_lines(self.draws, self._labels)
        lower, upper = np.quantile(lines, [(1 - level) / 2, (1 + level) / 2], axis=(1, 2))
        columns = {
            "estimate": lines.mean(axis=(1, 2)),
            "std_error": lines.std(axis=(1, 2), ddof=1),
            "lower": lower,
            "upper": upper,
            "ess_bulk": diagnose(lines, "bulk"),
            "r_hat": diagnose(lines, "r_hat") if self.method == "nuts" else np.nan,
        }
        return pd.DataFrame(columns, index=[x for own in self._labels.values() for x in own])

    def summary(self) -> str:
        """Return what ``print(fit)`` shows.

        Returns:
            The verdict on one line, then the table, and then any problems.

        Example:
            >>> import numpyro, numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> def model():
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=1.0)
            >>> nac.fit_nuts(model, progress_bar=False).summary().splitlines()[0]
            'NUTS: converged (4 chains of 1000 draws, 0 divergent)'
        """
        chains, length = next(iter(self.draws.values())).shape[:2]
        table = self.table()
        if self.method == "nuts":
            diverged = int(self.sample_stats["diverging"].sum())
            size = f"{chains} chain{'s' * (chains > 1)} of {length} draws, {diverged} divergent"
        else:
            table, size = table.drop(columns=["ess_bulk", "r_hat"]), f"{length} draws"
        formats = {"ess_bulk": "{:.0f}".format, "r_hat": "{:.3f}".format}
        lines = [
            f"{self.method.upper()}: {'converged' if self.converged else 'NOT converged'} ({size})",
            "",
            table.to_string(formatters=formats, float_format="{:.4g}".format, max_rows=200),
            *("\n" + textwrap.fill(text, 100) for text in self.problems),
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary()


def as_lines(draws: Arrays, names: Collection[str]) -> np.ndarray:
    """Return the draws of every entry of these sites, shaped (entries, chains, draws)."""
    by_site = [draws[name].reshape(*draws[name].shape[:2], -1) for name in names]
    return np.moveaxis(np.concatenate(by_site, axis=-1, dtype=float), -1, 0)


def remembered_call(fit: Posterior) -> Call | None:
    """Return the arguments that the model was fitted with."""
    return fit._call
