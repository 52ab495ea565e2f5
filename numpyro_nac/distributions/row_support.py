"""The values that a row may hold, as a constraint for NumPyro.

NumPyro uses a distribution's support in three ways. Its mixtures give -inf to a value outside it,
``biject_to`` maps a latent site onto it, and ``mask`` replaces each masked row by the support's
``feasible_like``. That stand-in row is called the *filler* here, and it must have a finite
likelihood. ``low`` and ``high`` are the ends of each margin's own support.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms

from numpyro_nac.censoring.masks import MASKS, Censoring
from numpyro_nac.jax_utils.concrete import AnyArray, Mask, array_module, is_concrete, where
from numpyro_nac.margins.inspection import End
from numpyro_nac.margins.support import Atoms, column_support


def row_support(
    low: End, high: End, censoring: Censoring, atoms: Atoms | None = None
) -> constraints.Constraint:
    """Build the ``support`` of a ``NestedArchimedean``, from its margins' ends and its masks.

    An observed cell must lie in its margin's support, but a censored cell's bound and a missing
    cell need not. NumPyro's mixtures accept or refuse a support by its type, so the plainest type
    that is right is used. ``atoms`` says which columns have point masses.
    """
    cells, filler = column_support(low, high, None, atoms), _filler(low, high, censoring, atoms)
    has_masks = any(not is_concrete(x) or np.any(x) for x in map(censoring.mask, MASKS))
    if cells is constraints.real and not has_masks:
        return _with_filler(_own_real_vector(), filler)
    # MixtureSameFamily takes only a support that is free of parameters, so that it cannot vary
    # along the components' axis. Ends that vary only by column cannot vary along it either.
    is_free = isinstance(cells, constraints.ParameterFreeConstraint)
    by_column = max(np.ndim(low), np.ndim(high)) <= 1
    if has_masks or (by_column and not is_free):
        cells = (_FreeCensored if is_free or by_column else _Censored)(cells, low, high, censoring)
    return _with_filler(constraints.independent(cells, 1), filler)


def _filler(
    low: End, high: End, censoring: Censoring, atoms: Atoms | None
) -> constraints.Constraint:
    """Build a support for the cells whose filler is above the entry and below each ``upper``."""
    example = censoring.example(low, high)
    if example is not None and atoms is not None:
        is_whole = np.array(atoms.are_discrete) & ~censoring.mask("interval_censored")
        example = where(is_whole, array_module(example).ceil(example), example)
    return column_support(low, high, example, atoms)


def _own_real_vector() -> constraints.Constraint:
    """Make a new instance of NumPyro's ``real_vector``, on which a filler can be set.

    It has the type of a multivariate normal's support, so ``MixtureGeneral`` can mix the two.
    NumPyro's own instance is a singleton, which must not be changed.
    """
    rows = object.__new__(type(constraints.real_vector))
    rows.__init__()
    rows.__reduce_ex__ = lambda _: (type(rows), ())  # or a copy's state would go to the singleton
    return rows


def _with_filler(
    rows: constraints.Constraint, cells: constraints.Constraint
) -> constraints.Constraint:
    """Make the constraint ``rows`` take its filler from ``cells``, and return it.

    The method is set on the instance, since ``MixtureGeneral`` would take a subclass for another
    kind of support.
    """
    rows.feasible_like = FeasibleRow(cells)
    return rows


class FeasibleRow:
    """A support's ``feasible_like``. Unlike a ``partial``, it pickles with no module path."""

    def __init__(self, cells: constraints.Constraint) -> None:
        self.cells = cells

    def __call__(self, prototype: ArrayLike) -> ArrayLike:
        return _feasible_like(self.cells, prototype)


def _feasible_like(cells: constraints.Constraint, prototype: ArrayLike) -> ArrayLike:
    """Return the filler that NumPyro puts in place of masked rows shaped like ``prototype``."""
    # ``mask`` calls this with the data, then ``jnp.where``, which drops the data's own mask
    # if it has already been compiled for that shape.
    if np.ma.is_masked(prototype):
        raise ValueError(
            "value is a masked array, which .mask(...), handlers.mask and obs_mask cannot pass "
            "on. Give them value.data, and give NestedArchimedean missing=value.mask."
        )
    shape, example = np.shape(prototype), getattr(cells, "example", None)
    if example is not None and len(shape) > 1 and example.shape[:-1] == (*shape[:-1], 1):
        return example[..., 0, :] + jnp.zeros(shape)  # MixtureSameFamily's axis, which values lack
    return cells.feasible_like(prototype)


class _Censored(constraints.Constraint):
    """The support of cells that may be censored or missing.

    An observed cell must satisfy ``complete``, the margins' own constraint. Any other cell passes
    if its range overlaps the margin's support.
    """

    def __init__(
        self, complete: constraints.Constraint, low: End, high: End, censoring: Censoring
    ) -> None:
        self.complete, self.low, self.high, self.censoring = complete, low, high, censoring

    def __call__(self, x: AnyArray) -> Mask:
        is_inside = self.complete(x)
        rows, masks = np.shape(is_inside)[:-1], self.censoring
        shapes = masks.batch_shapes().values()
        if all(rows[len(rows) - len(shape) :] == shape for shape in shapes):
            cells = masks.cells(x)
            meets = ~cells.observed & (cells.lower < self.high) & (cells.upper > self.low)
            return is_inside | meets
        # A mixture's masks have an axis that its values lack, so their rows cannot be matched.
        # A cell passes if a mask in its column would let it; log_prob still checks each row.
        # Masks that are simply for other rows count only if they hold in all of those.
        are_others = math.prod(rows) > 1 and max(map(len, shapes)) == 1
        right, left, interval, missing = (_by_column(masks.mask(n), are_others) for n in MASKS)
        is_above, is_below = (right | interval) & (x < self.high), left & (x > self.low)
        return is_inside | missing | is_above | is_below

    def feasible_like(self, prototype: ArrayLike) -> ArrayLike:
        atoms = getattr(self.complete, "atoms", None)
        return _feasible_like(_filler(self.low, self.high, self.censoring, atoms), prototype)

    @property
    def is_discrete(self) -> bool:
        return self.complete.is_discrete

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
    """``_Censored``, marked as free of parameters so that ``MixtureSameFamily`` accepts it."""


def _by_column(mask: AnyArray, in_all_rows: bool) -> Mask:
    """Reduce a mask to one flag for each column: whether it is set in all rows, or else in any."""
    axes = tuple(range(mask.ndim - 1))
    return mask.all(axis=axes) if in_all_rows else mask.any(axis=axes)


@transforms.biject_to.register(_Censored)
@transforms.biject_to.register(_FreeCensored)
def _to_complete(censored: _Censored) -> transforms.Transform:
    """Map the real numbers onto the margins' own support, for a latent site that has masks."""
    return transforms.biject_to(censored.complete)
