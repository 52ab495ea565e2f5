"""``from_frame``, which checks its arguments and then runs each step of reading a table."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from narwhals.typing import IntoDataFrame

from numpyro_nac.data.frames import censoring_columns as _censoring
from numpyro_nac.data.frames.clusters import cluster_layout
from numpyro_nac.data.frames.covariates import read_covariates
from numpyro_nac.data.frames.result_arrays import FrameData, named
from numpyro_nac.data.frames.table import Table, fold, listed
from numpyro_nac.data.frames.table_layout import (
    Outcomes,
    Source,
    long_layout,
    wide_layout,
)
from numpyro_nac.data.frames.ties import warn_of_ties
from numpyro_nac.data.frames.typed_columns import SECONDS
from numpyro_nac.tree import Tree, is_hashable, is_ordered


def from_frame(
    frame: IntoDataFrame,
    columns: Tree | Iterable[Hashable] | None = None,
    *,
    id: str | None = None,
    outcome: str | None = None,
    cluster: str | Sequence[str] | None = None,
    time: Source | None = None,
    value: Source | None = None,
    event: Source | None = None,
    event_label: Hashable | Mapping[Any, bool | None] = None,
    upper: Source | None = None,
    entry: Source | None = None,
    unit: str | None = None,
    covariates: Sequence[str] = (),
    outcome_covariates: Sequence[str] = (),
) -> FrameData:
    """Read a pandas, Polars or pyarrow table as the values and masks for ``NestedArchimedean``.

    A long table has one row for each ``id`` and ``outcome``, and the other arguments name its
    columns. A wide table has a row for each id. There they are patterns such as ``"{}_time"``, or
    mappings from outcome to column, or the name of a column that all outcomes share. A clustered
    table has a row for each member of a ``cluster``, and needs no ``id`` or ``outcome``.

    Absent rows and empty cells are missing.

    Args:
        frame: The table.
        columns: A ``Tree``, or the outcomes in the order wanted. By default they are all of the
            table's: sorted if it is long, and in its order if it is wide. With several levels of
            clusters, it is a tree to pad them to, such as an earlier result's.
        id: Whose row it is. A long table needs it, and comes back sorted by it.
        outcome: Which outcome a row is for. Giving it says that the table is long.
        cluster: The column that says which cluster a row is a member of, or a list of such
            columns with the outermost first, as in ``["centre", "patient"]``. An inner id counts
            only within its outer cluster. The result has one row for each outermost cluster,
            sorted, and padded with missing cells. Its ``tree`` has one depth for each name.
        time: Times, which cannot be negative; with ``upper``, their lower bounds. In a wide
            table it defaults to the outcomes' own columns.
        value: Measurements of either sign, in place of ``time``. It is the default if none of
            ``time``, ``event``, ``upper``, ``entry`` and ``unit`` is given. Booleans become 0 and
            1, and ordered categories their positions from 0, unless they are increasing numbers.
        event: True or 1 for an event, and False or 0 for a right-censored time.
        event_label: The code for an event, if there is one other code, which means censored. Or
            a mapping from every code to True (an event), False (censored) or None (missing).
        upper: Upper bounds, in place of ``event``: a cell lies in (time, upper]. Equal bounds are
            an exact time. A blank or infinite bound is open, as is a lower time of 0.
        entry: When follow-up began, if the row was only seen because no event came before.
        unit: What durations are converted to: ``"seconds"``, ``"minutes"``, ``"hours"``,
            ``"days"``, ``"weeks"``, ``"months"`` or ``"years"`` (of 365.25 days).
        covariates: Columns with one entry for each id, to return as ``(n,)`` arrays.
        outcome_covariates: Columns with an entry for each cell, to return as ``(n, d)`` arrays.
            With ``cluster`` they are the members', and the padding repeats a member's.

    Returns:
        An object with the ``(n, d)`` array ``value``, the dict ``masks`` to pass on as keywords,
        and ``columns``, ``id``, ``covariates`` and ``tree``. Its ``table_rows`` has the position in
        the table of each cell's row, or -1, and its ``inner_ids`` has each cell's ids at the inner
        levels of ``cluster``. Index it to select rows.

    Raises:
        ValueError: If anything could be read in two ways, or is impossible, such as a negative
            time. The message names the first such rows, by position from 0. Also if the clusters'
            padded tree would pass a limit of size.
        TypeError: If ``frame`` is not a table, or another argument has the wrong type.

    Example:
        >>> import pandas as pd
        >>> import numpyro_nac as nac
        >>> table = pd.DataFrame(
        ...     {"id": [7, 7, 9], "eye": ["L", "R", "R"], "months": [4, 6, 2], "blind": [1, 0, 1]}
        ... )
        >>> data = nac.from_frame(table, id="id", outcome="eye", time="months", event="blind")
        >>> data.value.tolist(), data.masks["right_censored"].tolist()
        ([[4.0, 6.0], [nan, 2.0]], [[False, True], [False, False]])
    """
    if time is not None and value is not None:
        raise ValueError("Pass time for times or value for other measurements, but not both.")
    if cluster is not None and (id is not None or outcome is not None):
        raise ValueError(
            "Pass cluster without id or outcome: each row is one member, and members go by their "
            "order. If a column says which member is which, pass it as outcome, and the cluster "
            "as id."
        )
    if isinstance(cluster, set | frozenset):
        raise TypeError("cluster is a set, which has no order. Pass a list, outermost first.")
    if cluster is not None and time is None and value is None:
        raise ValueError("With cluster, pass one of time and value, to name the members' column.")
    if outcome is not None and (id is None or (time is None and value is None)):
        raise ValueError("A long table needs id, outcome, and one of time and value.")
    if event is not None and upper is not None:
        raise ValueError(
            "Pass event or upper, but not both. The bounds already say which cells are censored: "
            "a right-censored one has a blank or infinite upper bound."
        )
    if event_label is not None and event is None:
        raise ValueError("event_label was given without event, the column that holds it.")
    if isinstance(event_label, list | tuple | set):
        raise TypeError(
            f"event_label is {event_label!r:.80}. For several codes, pass a mapping from each to "
            "True (an event), False (censored) or None (missing)."
        )
    if unit is not None and not (isinstance(unit, str) and unit in SECONDS):
        raise ValueError(f"unit is {unit!r}. The choices are {listed([*SECONDS])}.")

    is_time = value is None and any(x is not None for x in (time, event, upper, entry, unit))
    main = next(source for source in (time, value, "{}") if source is not None)
    sources = [main, *(source for source in (event, upper, entry) if source is not None)]
    by_id, by_outcome = _names(covariates), _names(outcome_covariates)
    table, outcomes = Table(frame), _outcomes(columns)
    tree = columns if isinstance(columns, Tree) else None
    id = None if id is None else str(id)
    if cluster is not None:
        layout = cluster_layout(table, _names(cluster), outcomes, tree, sources)
    elif id is not None and outcome is not None:
        layout = long_layout(table, id, str(outcome), outcomes, sources)
    else:
        layout = wide_layout(table, id, outcomes, sources, [*by_id, *by_outcome])

    values = _censoring.read_numbers(layout, main, unit, is_time)
    if upper is None:
        masks = _censoring.masks_from_events(layout, values, main, event, event_label)
    else:
        ends = _censoring.read_numbers(layout, upper, unit, is_time)
        values, masks = _censoring.masks_from_bounds(layout, values, ends, [main, upper], is_time)
    values = np.where(masks["missing"], np.nan, values)
    exact = np.where(_censoring.is_observed(masks), values, np.nan)
    layout.refuse(
        is_time & (exact == 0),
        [main],
        "An event is at time 0, where a continuous time has no density",
        "Give it an interval from 0, with upper, or leave it blank, or drop the row. For counts or "
        "categories, pass value in place of time.",
    )
    if entry is not None:
        starts = _censoring.read_numbers(layout, entry, unit, is_time)
        masks["entry"] = _censoring.checked_entry(layout, starts, values, masks, sources)
    found = read_covariates(layout, by_id, by_outcome)
    _censoring.warn_of_empty_outcomes(layout, masks["missing"])
    warn_of_ties(layout, main, exact, is_time)
    return FrameData(
        value=named(values, layout.outcomes),
        masks={name: named(mask, layout.outcomes) for name, mask in masks.items()},
        columns=layout.outcomes,
        id=layout.id,
        covariates=found,
        table_rows=np.array(layout.rows),
        inner_ids=layout.inner_ids,
        _tree=layout.tree or tree,
    )


def _names(names: Sequence[str] | None) -> list[str]:
    """Return an argument that names no column, one or several as a list of names."""
    if names is None:
        return []
    is_several = np.iterable(names) and not isinstance(names, str)
    return list(map(str, names)) if is_several else [str(names)]


def _outcomes(columns: Tree | Iterable[Hashable] | None) -> Outcomes | None:
    """Return the ``columns`` argument as a tuple of distinct outcomes, or None if it is None."""
    if columns is None:
        return None
    given = columns.columns if isinstance(columns, Tree) else columns
    if isinstance(given, str | bytes) or not is_ordered(given):
        raise TypeError(f"columns is {columns!r:.80}. Pass a Tree, or a list of the outcomes.")
    outcomes = tuple(x.item() if isinstance(x, np.generic) else x for x in given)
    if not is_hashable(outcomes):
        raise TypeError(
            f"columns is {columns!r:.80}. Pass a flat list of the outcomes, or a Tree for groups."
        )
    if not outcomes:
        raise ValueError("columns is empty. Name the outcomes, or leave it out to take them all.")
    counts = Counter(map(fold, outcomes))
    if repeated := [outcome for outcome in outcomes if counts[fold(outcome)] > 1]:
        raise ValueError(
            f"columns has {listed(repeated)}, which are the same or differ only in case or spaces."
        )
    return outcomes
