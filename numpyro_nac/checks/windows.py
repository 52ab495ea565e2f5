"""The ways in which a user can tell a predictive check how the data were censored.

A check compares the data with simulated rows, which must first be censored as the data were. Its
``window`` argument says how. That can be one of the classes here, a pair (start, end) of known
limits, a function (complete, end) like ``Rule.limits``, or the word "independent".
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.tree import Column, suggest_name


class Rule:
    """The base class of censoring rules in which a row's own events decide when it is censored.

    It holds and checks the columns that the rule names, and the rows' ends of follow-up if they are
    known. A subclass states the rule in ``limits``.
    """

    def __init__(self, columns: Sequence[Column], end: ArrayLike | None) -> None:
        self.columns = tuple(columns)
        self.end = None if end is None else np.asarray(as_float_array(end, "end"), float)
        if not all(isinstance(name, str | int | np.integer) for name in columns):
            raise TypeError(f"Name each column by itself, as in {type(self).__name__}('a', 'b').")
        if len(set(columns)) < len(columns):
            raise ValueError(f"The columns {list(columns)} repeat a name. Give each once.")
        if self.end is not None and (np.isnan(self.end).any() or self.end.shape[-1:] > (1,)):
            raise ValueError("end must be one number a row, with no NaN, as in end[:, None].")

    def limits(self, complete: np.ndarray, end: np.ndarray, names: Sequence[Column]) -> np.ndarray:
        """Return the time at which each cell would be censored.

        Args:
            complete: The uncensored times, with the columns on the last axis.
            end: Each row's own end of follow-up, with a last axis of length 1.
            names: The names of all the columns, in order.

        Returns:
            An array that broadcasts against ``complete``.
        """
        raise NotImplementedError


class TerminalEvent(Rule):
    """Tell a check that an event in any of these columns ends the row's follow-up, as death does.

    Pass it as the ``window`` of a plot or of ``to_arviz``, so that simulated rows are censored as
    the data were. Name one column for semi-competing risks, and all of them for competing risks.

    Args:
        *columns: The names of the columns whose events end follow-up.
        end: When each row's follow-up would have ended without such an event, as one number or with
            a last axis of length 1, as in ``end[:, None]``. By default it is read from the data,
            and drawn where an event hides it.

    Raises:
        TypeError: If no column is named, or if the names are passed as one list.
        ValueError: If a name is repeated, or if ``end`` has a NaN or more than one number a row.

    Example:
        Death censors relapse, and the study ends after five years.

        >>> import numpy as np
        >>> import numpyro_nac as nac
        >>> window = nac.TerminalEvent("death", end=5.0)
        >>> complete = np.array([[4.0, 2.0], [1.0, 9.0]])
        >>> window.limits(complete, window.end, ["relapse", "death"]).tolist()
        [[2.0], [5.0]]
    """

    def __init__(self, *columns: Column, end: ArrayLike | None = None) -> None:
        if not columns:
            raise TypeError("Name the column that ends follow-up, as in TerminalEvent('death').")
        super().__init__(columns, end)

    def limits(self, complete: np.ndarray, end: np.ndarray, names: Sequence[Column]) -> np.ndarray:
        """Return the time at which each row is censored: its first terminal event, or its end.

        Args:
            complete: The uncensored times, with the columns on the last axis.
            end: Each row's own end of follow-up, with a last axis of length 1.
            names: The names of all the columns, in order.

        Returns:
            One time for each row, with a last axis of length 1.

        Raises:
            ValueError: If one of the rule's columns is not among ``names``.

        Example:
            >>> import numpy as np
            >>> import numpyro_nac as nac
            >>> rule = nac.TerminalEvent("death")
            >>> rule.limits(np.array([4.0, 2.0]), np.array([5.0]), ["relapse", "death"]).tolist()
            [2.0]
        """
        terminal = complete[..., positions(self.columns, names)]
        return np.minimum(end, terminal.min(axis=-1, keepdims=True))


class GapTimes(Rule):
    """Tell a check that the columns are successive waits, which share one span of follow-up.

    Each column is the time since the event before it, so a long first gap leaves less time in which
    to see the second. Pass this as the ``window`` of a plot or of ``to_arviz``, so that simulated
    rows are censored as the data were. In the data, a gap that never began may be missing, or
    right-censored at 0.

    Args:
        *columns: The names of the gaps, in order. By default they are all the columns. Any other
            column is a time from 0.
        end: When each row's follow-up ended, counted from the start of the first gap, as one number
            or with a last axis of length 1. By default it is read from the data, and drawn where it
            is hidden.

    Raises:
        TypeError: If the names are passed as one list.
        ValueError: If a name is repeated, or if ``end`` has a NaN or more than one number a row.

    Example:
        In five years of follow-up, a first gap of two years leaves three for the second.

        >>> import numpy as np
        >>> import numpyro_nac as nac
        >>> window = nac.GapTimes("first", "second", end=5.0)
        >>> window.limits(np.array([[2.0, 4.0]]), window.end, ["first", "second"]).tolist()
        [[5.0, 3.0]]
    """

    def __init__(self, *columns: Column, end: ArrayLike | None = None) -> None:
        super().__init__(columns, end)

    def limits(self, complete: np.ndarray, end: np.ndarray, names: Sequence[Column]) -> np.ndarray:
        """Return the time at which each gap is censored: the follow-up that is left when it begins.

        Args:
            complete: The uncensored gaps, with the columns on the last axis.
            end: Each row's own end of follow-up, with a last axis of length 1.
            names: The names of all the columns, in order.

        Returns:
            An array in the shape of ``complete``. It is negative for a gap that would begin after
            the end of follow-up.

        Raises:
            ValueError: If one of the rule's columns is not among ``names``.

        Example:
            >>> import numpy as np
            >>> import numpyro_nac as nac
            >>> nac.GapTimes().limits(np.array([2.0, 4.0]), np.array([5.0]), ["a", "b"]).tolist()
            [5.0, 3.0]
        """
        gaps, start = positions(self.columns or names, names), np.zeros(complete.shape)
        start[..., gaps[1:]] = np.cumsum(complete[..., gaps[:-1]], axis=-1)
        return end - start


class Visits:
    """Tell a check that events are found only at visits, so that each lies between two of them.

    Pass it as the ``window`` of a plot or of ``to_arviz``. In every column that has
    interval-censored or left-censored cells, simulated events are then recorded at the next visit,
    as the real ones were. A row whose data end before its last visit has dropped out, and a
    simulated row may drop out too.

    Args:
        times: The times of the visits, on a last axis. Give one schedule for all rows, or one for
            each row, padded with NaN. A row's schedule must go on past its events.

    Raises:
        ValueError: If ``times`` is a single number, or has no finite time.

    Example:
        Two patients have schedules of their own, and the second has one visit fewer.

        >>> import numpy as np
        >>> import numpyro_nac as nac
        >>> window = nac.Visits([[1.0, 2.0, 3.0], [1.5, 3.0, np.nan]])
        >>> window.times.shape
        (2, 3)
    """

    def __init__(self, times: ArrayLike) -> None:
        array = np.asarray(as_float_array(times, "times"), float)
        if not array.ndim or not np.isfinite(array).any():
            raise ValueError("times must list the visits on its last axis, as in [1, 2, 3].")
        self.times = np.sort(np.where(np.isnan(array), np.inf, array), axis=-1)


Limits: TypeAlias = Callable[[np.ndarray, np.ndarray], ArrayLike]
Window: TypeAlias = tuple[ArrayLike, ArrayLike] | Rule | Visits | Limits | Literal["independent"]


def positions(columns: Sequence[Column], names: Sequence[Column]) -> list[int]:
    """Return the position of each of ``columns`` among the tree's column ``names``.

    A name that the tree lacks raises a ValueError, which suggests the nearest one.
    """
    for name in columns:
        if name not in names:
            raise ValueError(f"The tree has no column named {name!r}. {suggest_name(name, names)}")
    return [names.index(name) for name in columns]
