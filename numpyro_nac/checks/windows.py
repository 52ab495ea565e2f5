"""Ways to state how a complete row would have been censored: the ``window`` of the checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.tree import Column, suggest_name


class Rule:
    """Each cell's end of follow-up, from the complete row and the row's own end."""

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
        raise NotImplementedError


class TerminalEvent(Rule):
    """An event in any of these columns ends the whole row's follow-up, as death does.

    One column gives semi-competing risks, and all of them competing risks.

    Args:
        *columns: Their names.
        end: When each row's follow-up would have ended otherwise, as in ``end[:, None]``. By
            default that is read from the data, and drawn where an event hides it.
    """

    def __init__(self, *columns: Column, end: ArrayLike | None = None) -> None:
        if not columns:
            raise TypeError("Name the column that ends follow-up, as in TerminalEvent('death').")
        super().__init__(columns, end)

    def limits(self, complete: np.ndarray, end: np.ndarray, names: Sequence[Column]) -> np.ndarray:
        terminal = complete[..., positions(self.columns, names)]
        return np.minimum(end, terminal.min(axis=-1, keepdims=True))


class GapTimes(Rule):
    """Each column is the wait since the event before, so they share one span of follow-up.

    A gap that never began may be missing in the data, or right-censored at 0.

    Args:
        *columns: The gaps, in order; by default all columns. Any others count from time 0.
        end: As for ``TerminalEvent``.
    """

    def __init__(self, *columns: Column, end: ArrayLike | None = None) -> None:
        super().__init__(columns, end)

    def limits(self, complete: np.ndarray, end: np.ndarray, names: Sequence[Column]) -> np.ndarray:
        gaps, start = positions(self.columns or names, names), np.zeros(complete.shape)
        start[..., gaps[1:]] = np.cumsum(complete[..., gaps[:-1]], axis=-1)
        return end - start


class Visits:
    """An event is known only to lie between two visits, in each column that has intervals.

    A row whose data end before its last visit has dropped out, and so may a simulated one.

    Args:
        times: The visits on a last axis: one schedule, or one for each row, padded with NaN. A
            row's schedule must go on past its events.
    """

    def __init__(self, times: ArrayLike) -> None:
        array = np.asarray(as_float_array(times, "times"), float)
        if not array.ndim or not np.isfinite(array).any():
            raise ValueError("times must list the visits on its last axis, as in [1, 2, 3].")
        self.times = np.sort(np.where(np.isnan(array), np.inf, array), axis=-1)


Limits: TypeAlias = Callable[[np.ndarray, np.ndarray], ArrayLike]
Window: TypeAlias = tuple[ArrayLike, ArrayLike] | Rule | Visits | Limits | Literal["independent"]
WINDOW_KINDS = (str, tuple, list, np.ndarray, Rule, Visits, Callable)


def positions(columns: Sequence[Column], names: Sequence[Column]) -> list[int]:
    for name in columns:
        if name not in names:
            raise ValueError(f"The tree has no column named {name!r}. {suggest_name(name, names)}")
    return [names.index(name) for name in columns]
