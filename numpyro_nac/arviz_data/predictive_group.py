"""Simulate ArviZ's ``posterior_predictive`` group.

A *replicate* is a table that is simulated from one posterior draw, and then censored and coded as
the data were, so that ArviZ can compare the two directly.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_nac.checks.censored_tables import Table
from numpyro_nac.checks.follow_up import FollowUp
from numpyro_nac.checks.windows import Window
from numpyro_nac.distributions.nested import parts_of
from numpyro_nac.inference.model.notices import warn
from numpyro_nac.inference.model.replay import (
    Arrays,
    Site,
    count_cells,
    is_joint,
    layers,
    map_draws,
)
from numpyro_nac.inference.model.sites import has_data, row_shape
from numpyro_nac.inference.model.weights import weight
from numpyro_nac.inference.reading.fit_draws import FitDraws
from numpyro_nac.inference.reading.joints import FittedJoint

# These draw complete values, and do not know when follow-up would have ended.
_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


class Predictive(NamedTuple):
    """The replicates and the data that they are compared with, as arrays by site.

    Attributes:
        replicates: The simulated values, which start with the axes (chains, draws).
        data: For each copula's site, the observed values. A missing cell is NaN, and one that was
            never at risk is 0.
        replicate_events: For each site with right-censoring, 0 in a simulated cell that is
            right-censored or missing, and 1 in the others.
        data_events: The same indicator for the data.
    """

    replicates: Arrays
    data: Arrays
    replicate_events: Arrays
    data_events: Arrays


def draw_predictive(
    posterior: FitDraws,
    key: jax.Array,
    trace: Mapping[str, Site],
    sites: Sequence[str],
    window: Window | None,
) -> Predictive:
    """Simulate one replicate of each of these observed ``sites`` from each draw.

    ``trace`` is the model's at the first draw, and ``window`` says how a copula's rows were
    censored. A site with one of NumPyro's censored distributions is left out, with a warning.
    """
    key, result = jax.random.fold_in(key, 2**31 - 2), Predictive({}, {}, {}, {})
    sites = [name for name in sites if has_data(trace[name]).any()]
    for name in sites:
        _refuse_unequal_weights(trace[name])
    joints = [name for name in sites if is_joint(trace[name])]
    if window is not None and not joints:
        raise ValueError("window is for a NestedArchimedean or a Mixture, but none is observed.")
    for index, name in enumerate(joints):
        own_key = jax.random.fold_in(key, index)
        _add_joint(
            result, name, FittedJoint(posterior, (), {}, name, len(posterior), own_key), window
        )

    plain = [name for name in sites if name not in joints]
    if censored := [
        n for n in plain if any(isinstance(x, _CENSORED) for x in layers(trace[n]["fn"]))
    ]:
        warn(
            f"posterior_predictive lacks {censored}, whose draws would not be censored as the data."
        )
    if plain := [name for name in plain if name not in censored]:

        def sample(draw: Arrays, position: jax.Array) -> dict[str, jax.Array]:
            """Return a replicate of each site that is no copula, at one draw."""
            at = posterior.trace(draw, posterior.key_at(key, position))
            own_key = jax.random.fold_in(jax.random.fold_in(key, len(joints)), position)
            pairs = zip(plain, jax.random.split(own_key, len(plain)), strict=True)
            return {n: at[n]["fn"].expand(row_shape(at[n])).sample(k) for n, k in pairs}

        result.replicates.update(
            map_draws(sample, posterior.draws, len(posterior), count_cells(trace))
        )
    for group in (result.replicates, result.replicate_events):
        group.update({n: x.reshape(*posterior.shape, *x.shape[1:]) for n, x in group.items()})
    return result


def as_counts(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """Give the values of discrete columns an integer type, by which ArviZ knows them as discrete.

    The arrays stay as they are if any holds a value that is not whole, such as NaN.
    """
    if all(np.isfinite(x).all() and (x == np.round(x)).all() for x in arrays):
        return tuple(x.astype(np.int64) for x in arrays)
    return arrays


def _refuse_unequal_weights(site: Site) -> None:
    """Raise a ValueError if a site's rows differ in weight, which ArviZ's checks would ignore."""
    cells, rows = has_data(site), row_shape(site)
    is_kept = cells.any(axis=tuple(range(len(rows), cells.ndim)))
    if np.ptp(np.broadcast_to(weight(site), rows)[is_kept]):
        raise ValueError(
            f"The rows of site {site['name']!r} have unequal weights, which ArviZ's predictive "
            "checks ignore, so a true model could fail them. Leave out posterior_predictive, and "
            "use nac.plots, whose checks are weighted. If the weights count repeated rows, you can "
            "also pass (model, draws) with the rows repeated and no weights."
        )


def _add_joint(result: Predictive, name: str, fitted: FittedJoint, window: Window | None) -> None:
    """Simulate and censor the replicates of one copula's site, and add them to ``result``."""
    follow_up = FollowUp(fitted, window)
    data = follow_up.observed._replace(value=fitted.data())
    coarsen = _Coarsening(fitted, follow_up, name)
    is_censored = bool(data.right_censored.any())
    longest = data.value[np.isfinite(data.value) & ~data.missing].max(initial=0.0)

    def record(table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Return a censored table's values and its indicators of events, in the data's shape."""
        value, right, _, missing = table
        if is_censored and not np.isinf(data.value[~data.missing]).any():
            # A cured cell whose follow-up was drawn past all that was seen still has an end.
            value, right = np.where(value == np.inf, longest, value), right | (value == np.inf)
        is_event = fitted.as_data(~(right | missing), 0).astype(np.int8)
        # Which gaps never began differs from table to table, so those cells cannot be left out.
        value = np.where(follow_up.missing, np.nan, np.where(missing, 0.0, value))
        return fitted.as_data(value, 0.0), is_event

    result.data[name], events = record(data)
    values = np.empty((fitted.num_draws, *events.shape))
    all_events = np.empty(values.shape, np.int8)
    # ArviZ compares each cell with its own replicates. A hidden end of follow-up is drawn given the
    # data, so averaging over new ends would make the PIT values of gap times too central.
    limits = follow_up.draw_limits()
    for index, complete in enumerate(fitted.tables(fitted.num_draws)):
        values[index], all_events[index] = record(coarsen(follow_up.censor(complete, limits)))
    if np.all(parts_of(fitted.components[0]).margins.are_discrete):
        result.data[name], values = as_counts(result.data[name], values)
    result.replicates[name] = values
    if is_censored:
        result.data_events[name], result.replicate_events[name] = events, all_events


class _Coarsening:
    """Records simulated events as coarsely as the data were recorded.

    An interval-censored cell of the data holds the lower end of its interval, so a replicate's cell
    must too. The intervals come from the visits. If none are given, a column's intervals can still
    be copied if they lie on one grid, as rounded times and detection limits do.
    """

    def __init__(self, fitted: FittedJoint, follow_up: FollowUp, name: str) -> None:
        self._follow_up = follow_up
        self._grids: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        is_left, value = fitted.mask("left_censored"), fitted.data()
        self._has_left = is_left.max(axis=0)
        lower, upper = np.where(is_left, -np.inf, value), follow_up.observed.value
        is_coarse = follow_up.to_impute & ~fitted.latent_cells
        is_exact = ~(is_coarse | follow_up.observed.right_censored | follow_up.observed.missing)
        irregular = []
        for column in np.flatnonzero(is_coarse.any(axis=0)).tolist():
            low, high = (x[is_coarse[:, column], column] for x in (lower, upper))
            cuts = np.unique([-np.inf, *low, *high])
            bins = np.searchsorted(cuts, high)
            exact_bins = np.searchsorted(cuts, value[is_exact[:, column], column])
            if (cuts[bins - 1] != low).any() or np.isin(bins, exact_bins).any():
                irregular.append(fitted.tree.columns[column])
                continue
            codes = np.append(np.nan, cuts)  # for each bin; NaN leaves a value exact
            codes[1] = cuts[1] if self._has_left[column] else np.nan
            codes[exact_bins] = np.nan
            self._grids[column] = cuts, codes
        if irregular:
            raise ValueError(
                f"The intervals of site {name!r} differ from row to row in columns {irregular}, "
                "so there is no telling which interval a simulated event would have had. Pass "
                "window=nac.Visits(times), or window=(start, end) for left-censored cells. "
                "Without those, use nac.plots in place of posterior_predictive."
            )

    def __call__(self, table: Table) -> Table:
        """Return the table with each coarse event moved to the recorded end of its interval."""
        value, lower = table.value.copy(), self._follow_up.lower_ends(table)
        if lower is not None:  # an event before the first visit may be left-censored at it
            value = np.where(np.isnan(lower) | ((lower == 0) & self._has_left), value, lower)
        for column, (cuts, codes) in self._grids.items():
            coded = codes[np.searchsorted(cuts, value[:, column])]
            is_kept = (
                np.isnan(coded) | table.right_censored[:, column] | table.left_censored[:, column]
            )
            value[:, column] = np.where(is_kept, value[:, column], coded)
        return table._replace(value=value)
