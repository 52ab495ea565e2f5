"""Work out how the data were followed up, so that simulated rows can be censored in the same way.

A simulated row is complete, while a real row was watched only until its *end of follow-up*. A
censored cell shows that end. An event hides it, and tells us only that follow-up reached the event.
A hidden end is therefore drawn from the Kaplan-Meier curve of the ends of follow-up, given that it
is at least that late.

The user's ``window`` can replace this default by known limits, by a schedule of visits, or by a
*rule*. A rule is a function from a complete row and the row's own end of follow-up to the time at
which each cell is censored. See ``windows``.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from numpyro_nac.checks.censored_tables import Table, product_limit
from numpyro_nac.checks.dependent_censoring import refuse_unstated_rule
from numpyro_nac.checks.windows import Limits, Rule, Visits, Window
from numpyro_nac.inference.model.notices import warn
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.jax_utils.concrete import as_float_array

_DIGITS = 1e-6  # the data may have been kept in float32, which has seven
# Up to this fraction of the real rows may break the stated rule, through slips in recording, and
# get only a warning.
_TOLERATED_FRACTION = 0.05


class FollowUp:
    """The censoring of a data set, in a form that can be applied to simulated rows.

    Building it checks that the data agree with the ``window``. After that, ``censor`` turns each
    simulated table of complete rows into one that can be compared with ``observed``.

    Args:
        fitted: The fit and its data.
        window: The user's statement of how rows were censored, or None to infer it from the data.

    Attributes:
        observed: The data, with each interval at its upper end.
        to_impute: The cells whose kind of censoring cannot be applied to simulated rows. A check
            draws exact values for these cells of the data instead.
        entry: Each cell's entry, or None.
        missing: The cells that are missing in every simulated table, whatever its times are.
        needs_joint_rows: Whether a cell's censoring or selection depends on other columns, so that
            the columns cannot be simulated from their margins alone.
    """

    def __init__(self, fitted: FittedJoint, window: Window | None) -> None:
        self._rng, self._weights, censoring = fitted.rng, fitted.weights, fitted.censoring
        value, left, missing = fitted.data(), fitted.mask("left_censored"), fitted.mask("missing")
        right, interval = fitted.mask("right_censored"), fitted.mask("interval_censored")
        if censoring.upper is not None:
            upper = fitted.rows(censoring.upper)
            right, interval = right | (interval & (upper == np.inf)), interval & (upper < np.inf)
            value = np.where(interval, upper, value)
        self.entry = None if censoring.entry is None else fitted.rows(censoring.floor())
        self.observed = Table(value, right, np.zeros_like(left), missing)
        self.to_impute = interval | left | fitted.latent_cells
        self.needs_joint_rows = (
            self.entry is not None or isinstance(window, Rule) or callable(window)
        )
        self.missing = missing
        self._visits: Schedule | None = None
        self._window: tuple[np.ndarray, np.ndarray] | None = None
        self._limits: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
        if window is None or isinstance(window, Visits):
            refuse_unstated_rule(fitted)
        if isinstance(window, Rule) or callable(window):
            self._follow_rule(fitted, _read_rule(window, fitted))
        elif isinstance(window, Visits):
            self._follow_visits(fitted, window)
        elif window is None or (isinstance(window, str) and window == "independent"):
            self._find_ends(right)
        else:
            self._window, self.to_impute = _read_window(window, fitted), self.to_impute & ~left
            self.observed = self.observed._replace(left_censored=left)
            self._refuse_other_window(fitted, *self._window)

    def draw_limits(self) -> tuple[np.ndarray | float, np.ndarray]:
        """Return the start and the end of follow-up, with a new draw of each end that is hidden."""
        return self._window or (-np.inf, self._draw_ends())

    def censor(
        self, complete: np.ndarray, limits: tuple[np.ndarray | float, np.ndarray] | None = None
    ) -> Table:
        """Return simulated complete rows as the study would have recorded them.

        ``limits`` is a result of ``draw_limits``. By default, new limits are drawn.
        """
        start, end = limits or self.draw_limits()
        missing = self.missing
        if self._limits is not None:
            end = self._limits(np.where(missing, np.inf, complete), end)
            missing = missing | ((end == 0) & self._omits_unreached)
        if self._visits is not None:
            complete, end = self._visits.after(complete), self._visits.last_by(end)
        right, left = (complete > end) & ~missing, (complete <= start) & ~missing
        return Table(np.clip(complete, start, end), right, left, missing)

    def lower_ends(self, table: Table) -> np.ndarray | None:
        """Return the lower end of each interval of a table that was censored by visits.

        That end is the last visit before the event, and the result is NaN in the other cells. It is
        None if the window is not ``Visits``.
        """
        if self._visits is None:
            return None
        is_found = self._visits.columns & ~table.right_censored
        return np.where(is_found, self._visits.before(table.value), np.nan)

    def _find_ends(self, has_ended: np.ndarray) -> None:
        """Record how far each cell's follow-up is known to reach, and whether it ended there.

        Follow-up lasted at least until the cell's value. ``has_ended`` marks the cells in which it
        stopped at that value. In the others, the end is hidden and must be drawn.
        """
        value, right, _, missing = self.observed
        self._reached, self._has_ended = np.where(missing, -np.inf, value), has_ended
        # If all censoring is at the row's last time, its cells share one end of follow-up.
        if _is_last(self.observed)[right].all():
            self._reached = self._reached.max(axis=1, keepdims=True)
            self._has_ended = has_ended.max(axis=1, keepdims=True)

    def _follow_visits(self, fitted: FittedJoint, visits: Visits) -> None:
        """Set up censoring by a schedule of visits, and check that the data's bounds are visits.

        In the columns that have intervals, each event of the data is moved up to the next visit, as
        a simulated event will be. A row that is censored before its last visit has dropped out.
        """
        value, right, _, missing = self.observed
        schedule = self._visits = Schedule(fitted, visits, self.to_impute.any(axis=0))
        rounded = np.where(right | missing, value, schedule.after(value * (1 - _DIGITS)))
        rounded = np.where(schedule.columns, rounded, value)
        is_bound = (self.to_impute & ~fitted.latent_cells) | (
            right & schedule.columns & (value > 0)
        )
        nearest = schedule.last_by(value * (1 + _DIGITS))
        is_wrong = (is_bound & ~np.isclose(value, nearest, _DIGITS, 0)) | (
            ~missing & (rounded == np.inf)
        )
        if is_wrong.any():
            row, column = np.argwhere(is_wrong)[0]
            raise ValueError(
                f"Column {fitted.tree.columns[column]!r} of row {fitted.positions[row]} ends at "
                f"{value[row, column]}, which is not one of that row's visits."
            )
        self.observed = self.observed._replace(value=np.where(is_bound & right, nearest, rounded))
        self.to_impute = np.zeros_like(missing)
        self._find_ends(
            right & (self.observed.value < schedule.last_by(np.full(value.shape, np.inf)))
        )

    def _follow_rule(
        self, fitted: FittedJoint, limits: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> None:
        """Set up censoring by a rule, and check that the data obey it.

        ``limits`` is the rule, as ``_read_rule`` returns it. Each row's follow-up is known to have
        reached the least end under which the rule would show all of the row's data. A few rows that
        break the rule give a warning, and more give a ValueError.
        """
        value, right, _, missing = self.observed
        value = np.where(missing, 0.0, value)
        # Complete each row in a way that agrees with its data: what was not seen never happens.
        complete, endless = (
            np.where(right | missing, np.inf, value),
            np.full((len(value), 1), np.inf),
        )
        is_time = limits(complete, np.zeros_like(endless)) < np.inf
        if len(negative := np.argwhere(is_time & (value < 0))):
            raise ValueError(
                f"window takes column {fitted.tree.columns[negative[0, 1]]!r} for times from 0, "
                "but it has negative values. If it is never censored, pass a function (complete, "
                "end) that returns inf for it."
            )
        most = limits(complete, endless)
        self._reached = _least(
            lambda end: limits(complete, end) >= np.minimum(value, most), endless
        )
        slack = _DIGITS * np.where(value < np.inf, value, 0.0).max(axis=1, keepdims=True)
        self._has_ended = (right & (most > value + slack)).any(axis=1, keepdims=True)
        end = limits(complete, np.where(self._has_ended, self._reached, np.inf))
        is_wrong = (value > end + slack) | (right & (value < end - slack))
        if count := is_wrong.any(axis=1).sum():
            row, column = np.argwhere(is_wrong)[0]
            message = (
                f"{count} of {len(value)} rows were not censored as window says. In column "
                f"{fitted.tree.columns[column]!r} of row {fitted.positions[row]}, follow-up would "
                f"end at {end[row, column]:.6g}, but the cell is "
                f"{'censored' if right[row, column] else 'an event'} at {value[row, column]:.6g}."
            )
            if count > _TOLERATED_FRACTION * len(value):
                raise ValueError(message)
            warn(message)
        is_unreached = missing & (end == 0)
        self._limits, self.missing = limits, missing & ~is_unreached
        self._omits_unreached = not (right & (value == 0)).any()

    def _draw_ends(self) -> np.ndarray:
        """Return each row's or cell's end of follow-up, drawing those that an event has hidden."""
        reached, has_ended = self._reached, self._has_ended
        if not has_ended.any():
            return np.full(reached.shape, np.inf)
        origin = np.zeros(reached.shape)
        if self.entry is not None:  # follow-up is counted from entry
            origin = np.where(np.isfinite(self.entry), self.entry, 0.0)
            origin = origin.max(axis=1, keepdims=True) if reached.shape[1] == 1 else origin
        spans = zip((reached - origin).T, has_ended.T, strict=True)
        drawn = np.stack([self._draw_span(*column) for column in spans], axis=1)
        return np.where(has_ended, reached, origin + drawn)

    def _draw_span(self, span: np.ndarray, has_ended: np.ndarray) -> np.ndarray:
        """Draw a length of follow-up for each row, given that it is at least the row's ``span``.

        The lengths come from the Kaplan-Meier curve in which an end of follow-up, marked by
        ``has_ended``, is the event. A draw beyond the last such end is inf.
        """
        # An event hides an end of follow-up at the same time, so that row is not at risk of one.
        at_risk = np.where(has_ended, span, np.nextafter(span, -np.inf))
        times, survival = product_limit(at_risk, has_ended, weights=self._weights)
        level = survival[np.searchsorted(times, span)] * self._rng.random(len(span))
        return np.append(times, np.inf)[np.searchsorted(-survival[1:], -level)]

    def _refuse_other_window(self, fitted: FittedJoint, start: np.ndarray, end: np.ndarray) -> None:
        """Raise a ValueError if a cell of the data contradicts the user's window (start, end)."""
        value, right, left, missing = self.observed
        at_start, at_end = (np.isclose(value, x, rtol=_DIGITS, atol=0) for x in (start, end))
        is_inside = ((value > start) | at_start) & ((value < end) | at_end)
        is_wrong = ~missing & ~np.select([right, left], [at_end, at_start], is_inside)
        if is_wrong.any():
            cell = tuple(np.argwhere(is_wrong)[0])
            raise ValueError(
                f"window is ({start[cell]}, {end[cell]}) in column "
                f"{fitted.tree.columns[cell[1]]!r} of row {fitted.positions[cell[0]]}, where the "
                f"value is {value[cell]}. A left-censored cell must lie at its start, a "
                "right-censored one at its end, and any other inside it."
            )


class Schedule:
    """The times of each row's visits, with methods that move any time to a neighbouring visit.

    The methods take and return arrays of shape (rows, columns). They change only the columns that
    are marked in ``columns``, which are those whose events are found at visits.
    """

    def __init__(self, fitted: FittedJoint, visits: Visits, columns: np.ndarray) -> None:
        if not columns.any():
            raise ValueError("window is Visits, but no cell is interval-censored or left-censored.")
        try:
            times = fitted.rows(visits.times, visits.times.shape[-1])
        except ValueError:
            raise ValueError(
                f"The visits have the shape {visits.times.shape}, but the data's rows have "
                f"{fitted.row_shape}. Give one schedule, or one for each row."
            ) from None
        self.columns, self._times = columns, np.pad(times, ((0, 0), (1, 1)))
        self._times[:, -1] = np.inf  # and time 0 stands before the first visit

    def after(self, time: np.ndarray) -> np.ndarray:
        """Return the first visit at or after each time, or inf if there is none."""
        return self._visit(time, self._count(time, np.less) + 1)

    def before(self, time: np.ndarray) -> np.ndarray:
        """Return the last visit strictly before each time, or 0 if there is none."""
        return self._visit(time, self._count(time, np.less))

    def last_by(self, time: np.ndarray) -> np.ndarray:
        """Return the last visit at or before each time, or 0 if there is none."""
        return self._visit(time, self._count(np.minimum(time, np.finfo(float).max), np.less_equal))

    def _count(self, time: np.ndarray, is_earlier: np.ufunc) -> np.ndarray:
        """Count the row's visits v for which ``is_earlier(v, time)`` holds, in each cell."""
        return is_earlier(self._times[:, None, 1:-1], time[..., None]).sum(axis=-1)

    def _visit(self, time: np.ndarray, index: np.ndarray) -> np.ndarray:
        """Return the visit with each ``index``, counted from 1, or ``time`` in other columns."""
        return np.where(self.columns, np.take_along_axis(self._times, index, axis=1), time)


def _least(is_enough: Callable[[np.ndarray], np.ndarray], top: np.ndarray) -> np.ndarray:
    """Find by bisection each row's least end of follow-up at which ``is_enough`` holds.

    ``is_enough`` maps ends of shape (rows, 1) to a mask of cells, all of which must be true. It
    must stay true as an end grows. The search runs from 0 to ``top``, which is the result if no end
    is enough.
    """
    # Positive floats are in the order of their bits, so 63 halvings find it exactly.
    low, high = np.zeros(top.shape, np.int64), top.view(np.int64)
    for _ in range(63):
        middle = low + (high - low) // 2
        holds = is_enough(middle.view(float)).all(axis=1, keepdims=True)
        low, high = (
            np.where(holds, low, np.minimum(middle + 1, high)),
            np.where(holds, middle, high),
        )
    return high.view(float)


def _read_rule(
    rule: Rule | Limits, fitted: FittedJoint
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Turn a ``Rule``, or the user's own function, into one function on the rows of a check.

    The result takes complete rows, shaped (rows, columns), and each row's end of follow-up, shaped
    (rows, 1). It returns the time at which each cell is censored, which is 0 for a cell that is
    never at risk.
    """
    known = rule.end if isinstance(rule, Rule) else None
    if known is not None:
        try:
            known = fitted.rows(known, 1)
        except ValueError:
            raise ValueError(
                f"end has the shape {known.shape}, but the data's rows have {fitted.row_shape}."
            ) from None

    def call(function: Limits, complete: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Call the user's function on one table, and check the shape of its result."""
        found = np.asarray(as_float_array(function(complete, end), "window's result"), float)
        if found.shape not in (complete.shape, end.shape):
            raise ValueError(
                f"window returned the shape {found.shape}. It must give each cell's end of "
                f"follow-up, shaped {complete.shape}, or each row's, shaped {end.shape}."
            )
        return found

    def limits(complete: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Return the time at which each cell of these complete rows is censored."""
        with np.errstate(invalid="ignore", over="ignore"):  # inf - inf, after a gap with no end
            if isinstance(rule, Rule):
                found = rule.limits(complete, end if known is None else known, fitted.tree.columns)
            else:  # the user's function may hold arrays of the data's shape, so it gets that shape
                tables = fitted.as_copies(complete, np.inf), fitted.as_copies(end, np.inf)
                found = fitted.from_copies(np.array(list(map(partial(call, rule), *tables))))
        return np.fmax(np.broadcast_to(found, complete.shape), 0.0)

    return limits


def _read_window(window: Window, fitted: FittedJoint) -> tuple[np.ndarray, np.ndarray]:
    """Return the user's (start, end) as two arrays of (rows, columns), or raise a ValueError."""
    try:
        start, end = (
            fitted.rows(np.asarray(as_float_array(x, "window"), float))
            for x in window  # type: ignore[union-attr]
        )
    except (TypeError, ValueError):
        raise ValueError(
            "window must be a rule, such as TerminalEvent('death'), the word 'independent', or a "
            "pair (start, end), each of which broadcasts to the data's shape, "
            f"{(*fitted.row_shape, fitted.tree.dim)}. For one value a row, pass end[:, None]."
        ) from None
    return start, end


def _is_last(table: Table) -> np.ndarray:
    """Mark the cells whose value is the latest in their row, among those that are not missing."""
    last = np.where(table.missing, -np.inf, table.value).max(axis=1, keepdims=True)
    return np.isclose(table.value, last, rtol=1e-9, atol=0)  # the same, but for rounding
