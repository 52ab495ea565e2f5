"""Survival, incidence and restricted means for new rows, with intervals, from any kind of fit.

Each quantity is computed under up to 1,000 draws of the parameters, for a few hundred cells at a
time, and only its summaries are kept. So the memory does not grow with the number of rows.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array
from tqdm import tqdm

from numpyro_nac.distributions.nested import NestedArchimedean
from numpyro_nac.generators.families import Independence
from numpyro_nac.inference.mle import MLEFit, normal_draws
from numpyro_nac.regression.coefficient_table import tails_of
from numpyro_nac.regression.design_matrix import Predictors
from numpyro_nac.regression.forecast_rows import Request, read_request
from numpyro_nac.regression.margin_kinds import DISCRETE, is_time
from numpyro_nac.regression.member_first import member_first
from numpyro_nac.regression.specification import Rows, Specification, Values
from numpyro_nac.regression.table_format import Masks
from numpyro_nac.tree import Tree, depths, suggest_name

_KINDS = ("survival", "incidence", "restricted_mean")
_MOST_DRAWS, _DRAWS_A_CALL = 1000, 50
# A chunk has at most this many pairs of a cell and a time, which is 16 MB under all the draws. It
# has fewer in a wide tree, where each pair takes a row of many columns.
_MOST_PAIRS, _MOST_CELLS = 2000, 20_000
_FAR_BEYOND = 2  # a time past this multiple of the longest follow-up gets a warning


class _Task(NamedTuple):
    """The cells that one compiled program predicts.

    Attributes:
        cells: Their positions in the request.
        outcome: The column of the fitted tree whose margin they have.
        tree: The tree of the rows that the program gets.
        column: The column of that tree which is predicted.
        sources: For each column of the request, the request's columns that make up such a row, with
            -1 for padding.
    """

    cells: np.ndarray
    outcome: int
    tree: Tree
    column: int
    sources: np.ndarray


def forecast(
    spec: Specification,
    fit: Any,
    frame: Any,
    times: Any,
    kind: str,
    outcome: Any,
    terminal: Any,
    level: float,
) -> pd.DataFrame:
    """Return the result of ``fit.predict``, for an ``MLEFit`` or a ``Posterior``."""
    tails, times = tails_of(level), _read_times(times)
    if not (isinstance(kind, str) and kind in _KINDS):
        raise ValueError(f"kind is {kind!r:.80}. {suggest_name(kind, _KINDS)}")
    if terminal is not None and kind != "incidence":
        raise ValueError(f"terminal applies only to kind='incidence', but kind is {kind!r}.")
    request = read_request(spec, frame, outcome, terminal)
    _refuse_unsuitable_margins(spec, request, kind, times)
    if kind == "incidence" and terminal is None:
        _refuse_unstated_terminal(spec, request)
    _warn_of_far_times(spec, request, times)

    summaries = np.empty((3, len(request.ids), len(times)))
    with jax.enable_x64(True):
        draws = _draws(spec, fit)
        count = len(draws[spec.parameters[0].name])
        with tqdm(total=len(request.ids), desc="Predicting", unit="curve", leave=False) as bar:
            for task in _tasks(spec, request):
                run = _program(spec, request, task, kind, times)
                size = min(_MOST_PAIRS, _MOST_CELLS // task.tree.dim) // len(times)
                for cells, padded in _chunks(task.cells, max(size, 1)):
                    rows, results = _select(request, task, padded), []
                    for block, indices in _chunks(np.arange(count), _DRAWS_A_CALL):
                        found = run({name: x[indices] for name, x in draws.items()}, *rows)
                        results.append(np.asarray(found)[: len(block), : len(cells)])
                    curves = np.concatenate(results)
                    _refuse_failures(request, cells, np.isnan(curves).any(axis=(0, 2)))
                    is_mle = isinstance(fit, MLEFit)  # whose first draw is the estimate
                    summaries[0, cells] = curves[0] if is_mle else curves.mean(axis=0)
                    summaries[1:, cells] = np.quantile(curves, tails, axis=0)
                    bar.update(len(cells))
    layout = request.layout
    outcomes = pd.Series(list(layout.outcomes)).to_numpy()
    return pd.DataFrame(
        {
            "id": np.repeat(layout.id[request.ids], len(times)),
            "outcome": np.repeat(outcomes[request.places], len(times)),
            "time": np.tile(times, len(request.ids)),
            **dict(zip(("estimate", "lower", "upper"), summaries.reshape(3, -1), strict=True)),
        }
    )


def _read_times(times: Any) -> np.ndarray:
    """Return one time or several as a vector of floats."""
    array = np.atleast_1d(times)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size:
        raise ValueError(
            f"times is {times!r:.80}. Pass a number or a list of numbers, in the fitted unit."
        )
    if not np.isfinite(array).all():
        raise ValueError("times holds a blank or infinite value. Pass finite numbers.")
    return array.astype(float)


def _refuse_unsuitable_margins(
    spec: Specification, request: Request, kind: str, times: np.ndarray
) -> None:
    """Check ``times`` and ``kind`` against the margin of each predicted or terminal outcome.

    There are two checks. If the margin is for times, none of ``times`` may be negative. If it is
    not, ``kind`` must be ``"survival"``, since incidence and restricted means need a time.
    """
    for column in {*request.columns.tolist(), *request.terminal}:
        margin = spec.baseline(column).margin
        if is_time(margin) and times.min() < 0:
            raise ValueError(f"times holds {times.min():g}, but a time cannot be negative.")
        if not is_time(margin) and kind != "survival":
            raise ValueError(
                f"kind={kind!r} is for times, but the outcome {request.layout.outcomes[column]!r} "
                f"has the margin {margin!r}. Choose others with outcome, or use kind='survival', "
                "which gives the probability of exceeding each value."
            )


def _refuse_unstated_terminal(spec: Specification, request: Request) -> None:
    """Raise if a predicted outcome has a competing event in the fitted table.

    This is for an incidence with no ``terminal``. It would be the risk if the competing event never
    happened, which can be several times the real one.
    """
    if any(set(spec.terminal) - {column} for column in np.unique(request.columns).tolist()):
        names = [spec.tree.columns[k] for k in spec.terminal]
        raise ValueError(
            f"In the fitted table, events in {', '.join(map(repr, names))} end the follow-up of "
            f"other outcomes. Pass terminal={names!r} for the risk that a patient faces, or "
            "terminal=[] for the risk if those events prevented nothing."
        )


def _warn_of_far_times(spec: Specification, request: Request, times: np.ndarray) -> None:
    """Warn of a time far beyond a predicted outcome's follow-up, which suggests a wrong unit."""
    for column, longest in enumerate(spec.longest_times):
        is_far = is_time(spec.baseline(column).margin) and times.max() > _FAR_BEYOND * longest
        if is_far and column in request.columns:
            warnings.warn(
                f"times holds {times.max():g}, but the fitted table's follow-up ends at "
                f"{longest:g}. Check that times is in the fitted unit. If it is, the prediction is "
                "an extrapolation, which rests on the form of the margin.",
                stacklevel=5,
            )
            return


def _refuse_failures(request: Request, cells: np.ndarray, has_failed: np.ndarray) -> None:
    """Raise, naming the rows, if the prediction for any of these cells is NaN under some draw."""
    layout = request.layout
    rows = layout.rows[request.ids[cells[has_failed]]]
    layout.table.refuse(
        np.unique(rows[rows >= 0]),
        layout.keys,
        "The prediction cannot be computed, because under some plausible parameters this history "
        "is impossible or too far in the tails",
        "Check that its times and covariates are in the fitted units.",
    )


def _draws(spec: Specification, fit: Any) -> dict[str, np.ndarray]:
    """Return draws of every parameter on a first axis. For an MLE, the first is the estimate."""
    names = [parameter.name for parameter in spec.parameters]
    if isinstance(fit, MLEFit):
        count, estimates = _MOST_DRAWS - 1, fit.params | fit.derived
        without_rows = replace(fit, model=spec.sample_parameters)
        drawn = normal_draws(without_rows, (), {}, count, jax.random.key(0))
        return {
            name: np.concatenate([[estimates[name]], drawn.get(name, [estimates[name]] * count)])
            for name in names
        }
    pooled = {name: np.concatenate(fit.draws[name]) for name in names}
    count = len(pooled[names[0]])
    kept = np.linspace(0, count, min(count, _MOST_DRAWS), endpoint=False).astype(int)
    return {name: np.asarray(values[kept], float) for name, values in pooled.items()}


def _tasks(spec: Specification, request: Request) -> Iterator[_Task]:
    """Divide the request among as few compiled programs as its margins and its tree allow."""
    dim, everything = len(request.layout.outcomes), np.arange(len(request.ids))
    if not request.needs_copula and len(spec.baselines) == 1:
        yield _Task(everything, 0, Tree([0]), 0, np.arange(dim)[:, None])
    elif spec.has_exchangeable_members:
        tree, sources = member_first(request.layout.tree or spec.tree, depths(spec.tree).max())
        yield _Task(everything, 0, tree, 0, sources)
    else:
        sources = np.broadcast_to(np.arange(dim), (dim, dim))
        for column in np.unique(request.columns).tolist():
            cells = np.flatnonzero(request.columns == column)
            if request.needs_copula:
                yield _Task(cells, column, spec.tree, column, sources)
            else:
                yield _Task(cells, column, Tree([0]), 0, np.arange(dim)[:, None])


def _chunks(items: np.ndarray, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each chunk of some items, and the chunk repeated up to a common, compiled size."""
    parts = np.array_split(items, -(-len(items) // most))
    for part in parts:
        yield part, np.resize(part, len(parts[0]))


def _select(request: Request, task: _Task, cells: np.ndarray) -> tuple[Any, ...]:
    """Return the arrays for a program: one row for each of these cells, in the task's tree."""
    rows, ids = request.rows, request.ids[cells]
    sources = task.sources[request.columns[cells]]

    def arrange(array: np.ndarray, padding: Any) -> np.ndarray:
        return np.where(sources >= 0, array[..., ids[:, None], sources], padding)

    padding = {"missing": True, "upper": np.inf}
    masks = {name: arrange(x, padding.get(name, False)) for name, x in _used_masks(rows).items()}
    margins = rows.margins.per_id[ids], arrange(rows.margins.per_cell, 0.0)
    return arrange(rows.value, np.nan), masks, margins, rows.dependence.per_id[ids]


def _used_masks(rows: Rows) -> Masks:
    """Return the masks that mark some cell. A traced mask costs time even if it marks none."""
    masks = {name: x for name, x in rows.masks.items() if x.dtype == bool and x.any()}
    if "interval_censored" in masks:
        masks["upper"] = rows.masks["upper"]
    return masks | {"missing": rows.masks["missing"]}


def _most_two_sided(spec: Specification, rows: Rows) -> int:
    """Return the most cells in a row that are two-sided, which traced masks cannot tell."""
    columns, masks = range(rows.value.shape[1]), rows.masks
    is_discrete = np.array([spec.baseline(k).margin in DISCRETE for k in columns])
    survival = spec.survival[0] if len(set(spec.survival)) == 1 else np.array(spec.survival)
    far = np.where(survival, masks.get("left_censored", False), masks.get("right_censored", False))
    is_two_sided = far | masks.get("interval_censored", False) | (is_discrete & ~masks["missing"])
    return int(is_two_sided.sum(axis=1).max())


def _program(
    spec: Specification, request: Request, task: _Task, kind: str, times: np.ndarray
) -> Callable[..., Array]:
    """Return a compiled function from draws and ``_select``'s arrays to (draws, cells, times)."""
    rows, column = request.rows, task.tree.columns[task.column]
    times = spec.baseline(task.outcome).coded(times)
    terminal = [spec.tree.columns[k] for k in request.terminal if k != task.column]
    survival = spec.survival[0] if len(set(spec.survival)) == 1 else spec.survival
    most = _most_two_sided(spec, rows)

    def joint_at(values: Values, masks: Masks, margins: Any, strength: Any) -> NestedArchimedean:
        predictor = spec.predictor(
            values, Predictors(margins[0], margins[1], rows.margins.is_per_id)
        )
        if not request.needs_copula:
            margin = spec.margin(values, predictor, task.outcome)
            return NestedArchimedean(task.tree, Independence(), [margin], survival=True, **masks)
        covariates = rows.dependence._replace(per_id=strength)
        return NestedArchimedean(
            task.tree,
            spec.generator(values, covariates, task.tree),
            spec.margins(values, predictor),
            survival=survival,
            max_two_sided=most,
            **masks,
        )

    def curves(values: Values, value: Array, *arrays: Any) -> Array:
        joint = joint_at(values, *arrays)
        if kind == "restricted_mean":
            return joint.restricted_mean(value, column, times)
        if terminal:
            return joint.cumulative_incidence(value, column, times, terminal)
        survivors = joint.conditional_survival(value, column, times)
        return survivors if kind == "survival" else 1 - survivors

    return jax.jit(lambda draws, *arrays: jax.lax.map(lambda x: curves(x, *arrays), draws))
