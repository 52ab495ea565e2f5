"""The values that a row may hold, as a constraint for NumPyro."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms

from numpyro_nac.arrays.concrete import Mask
from numpyro_nac.likelihood.censoring import MASKS, Censoring
from numpyro_nac.margins.inspection import End
from numpyro_nac.margins.support import column_support


def row_support(low: End, high: End, censoring: Censoring) -> constraints.Constraint:
    """The margins' support, which a censored cell's bound and a missing cell need not be in."""
    cells = column_support(low, high, censoring.example(low, high))
    if any(getattr(censoring, name) is not None for name in MASKS):
        # MixtureSameFamily takes only components whose support is of this kind.
        is_free = isinstance(cells, constraints.ParameterFreeConstraint)
        cells = (_FreeCensored if is_free else _Censored)(cells, low, high, censoring)
    return _Rows(cells, 1)


class _Rows(constraints.independent):
    def feasible_like(self, prototype: ArrayLike) -> ArrayLike:
        # ``mask`` calls this with the data, then ``jnp.where``, which drops the data's own mask
        # if it has already been compiled for that shape.
        if np.ma.is_masked(prototype):
            raise ValueError(
                "value is a masked array, which .mask(...), handlers.mask and obs_mask cannot pass "
                "on. Give them value.data, and give NestedArchimedean missing=value.mask."
            )
        return super().feasible_like(prototype)


@transforms.biject_to.register(_Rows)
def _to_rows(rows: _Rows) -> transforms.Transform:
    return transforms.biject_to(constraints.independent(rows.base_constraint, 1))


class _Censored(constraints.Constraint):
    """``complete``, except that a marked cell's range need only meet it.

    NumPyro's mixtures give -inf to whatever their components' support leaves out.
    """

    def __init__(
        self, complete: constraints.Constraint, low: End, high: End, censoring: Censoring
    ) -> None:
        self.complete, self.low, self.high, self.censoring = complete, low, high, censoring

    def __call__(self, x: ArrayLike) -> Mask:
        is_inside = self.complete(x)
        shapes = [(*shape, 1) for shape in self.censoring.batch_shapes().values()]
        try:
            np.broadcast_shapes(np.shape(is_inside), *shapes)
        except ValueError:
            return is_inside  # these are not the rows that the masks are for
        cells = self.censoring.cells(x)
        meets = ~cells.observed & (cells.lower < self.high) & (cells.upper > self.low)
        # A mixture's masks have an axis that its values lack. log_prob still checks each row.
        shape, meets = np.shape(is_inside), is_inside | meets
        sizes = (1,) * (meets.ndim - len(shape)) + shape
        return meets.any(tuple(i for i, size in enumerate(sizes) if size == 1)).reshape(shape)

    def feasible_like(self, prototype: ArrayLike) -> ArrayLike:
        return self.complete.feasible_like(prototype)

    def tree_flatten(self) -> tuple[Any, Any]:
        names = ("complete", "low", "high", "censoring")
        return tuple(getattr(self, name) for name in names), (names, {})

    def eq(self, other: object, static: bool = False) -> ArrayLike:
        return self.complete.eq(getattr(other, "complete", other), static=static)

    @property
    def lower_bound(self) -> End:
        return self.complete.lower_bound

    @property
    def upper_bound(self) -> End:
        return self.complete.upper_bound

    def __repr__(self) -> str:
        return f"Censored({self.complete!r})"


class _FreeCensored(_Censored, constraints.ParameterFreeConstraint):
    pass


@transforms.biject_to.register(_Censored)
@transforms.biject_to.register(_FreeCensored)
def _to_complete(censored: _Censored) -> transforms.Transform:
    return transforms.biject_to(censored.complete)
