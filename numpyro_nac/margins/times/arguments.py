"""Constraints on the parameters of the margins for times, and checks of their constructors."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from numpyro_nac.jax_utils.concrete import AnyArray, Mask, as_float_array, first_index, is_concrete
from numpyro_nac.margins.inherited import refuse_stale_tails
from numpyro_nac.margins.inspection import check_margin, support_bounds
from numpyro_nac.margins.times.cured import cured_level, has_cure


class _Share(constraints.ParameterFreeConstraint):
    """The constraint 0 <= x < 1, for the share of a population that is cured."""

    def __call__(self, x: AnyArray) -> Mask:
        return (x >= 0) & (x < 1)

    def feasible_like(self, prototype: ArrayLike) -> Array:
        return jnp.full(jnp.shape(prototype), 0.5)


class _Increasing(constraints.ParameterFreeConstraint):
    """The constraint on breaks: a strictly increasing vector whose first entry is positive."""

    event_dim, first = 1, 1.0

    def __call__(self, x: AnyArray) -> Mask:
        starts_well = x[..., :1] > 0 if self.first else x[..., :1] == 0
        return starts_well.all(-1) & (x[..., 1:] > x[..., :-1]).all(-1)

    def feasible_like(self, prototype: ArrayLike) -> Array:
        shape = jnp.shape(prototype)
        return jnp.broadcast_to(self.first + jnp.arange(shape[-1]), shape)


class _IncreasingFromZero(_Increasing):
    """The constraint on knots: a strictly increasing vector whose first entry is 0."""

    first = 0.0


SHARE, BREAKS, KNOTS = _Share(), _Increasing(), _IncreasingFromZero()
POSITIVE_VECTOR = constraints.independent(constraints.positive, 1)


def as_vectors(value: ArrayLike, name: str) -> AnyArray:
    """Convert an argument to a float array with at least one axis, and refuse a single number."""
    array = as_float_array(value, name)
    if not array.ndim:
        raise ValueError(f"{name} must be a vector, but it is one number. Put it in a list.")
    return array


def refuse_disorder(times: AnyArray, name: str, *, from_zero: bool) -> None:
    """Raise unless concrete knots or breaks are finite and strictly increasing.

    The first must be 0 if ``from_zero``, and positive otherwise. Traced values are not checked.
    """
    if not is_concrete(times):
        return
    times = np.asarray(times)
    refuse_entries(times, ~np.isfinite(times), name, "finite")
    if (at := first_index(times[..., 1:] <= times[..., :-1])) is not None:
        after = (*at[:-1], at[-1] + 1)
        raise ValueError(
            f"{name} must be sorted and strictly increasing, but {times[at]:g} is followed by "
            f"{times[after]:g} at index {_index(after)}. np.unique sorts them and drops ties."
        )
    first = times[..., :1]
    if from_zero:
        refuse_entries(first, first != 0, name, "a vector that starts at 0")
    else:
        refuse_entries(first, first <= 0, name, "positive (the first piece starts at 0 by itself)")


def refuse_entries(values: np.ndarray, is_faulty: Mask, name: str, rule: str) -> None:
    """Raise a ``ValueError`` that shows the first faulty entry, and the ``rule`` that it breaks."""
    if (at := first_index(is_faulty)) is not None:
        place = f"has {values[at]:g} at index {_index(at)}" if at else f"is {values[at]:g}"
        raise ValueError(f"{name} must be {rule}, but it {place}.")


def _index(at: tuple[int, ...]) -> str:
    """Format an array index for a message, without a tuple's brackets if it has one axis."""
    return str(at if len(at) > 1 else at[0])


def joint_batch_shape(owner: str, **shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Broadcast the batch shapes of a margin's arguments, or raise an error that names them.

    ``owner`` is the name of the margin's class, and each keyword is the name of an argument.
    """
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = " and ".join(f"{shape} for {name}" for name, shape in shapes.items())
        raise ValueError(
            f"{owner} got the batch shapes {found}, which do not broadcast. Columns go on the last "
            "batch axis, so give a number for each row a second axis, with [:, None]."
        ) from None


def check_base(base: Distribution, owner: str) -> None:
    """Raise unless ``base`` is a continuous margin on the positive line.

    ``owner`` is the name of the class that is being built on it, for the message.
    """
    label = f"the base of {owner}"
    check_margin(base, label)
    refuse_stale_tails(base, label)
    name = type(base).__name__
    low = support_bounds(base)[0]
    if is_concrete(low) and np.any(low < 0):
        raise ValueError(
            f"{name} cannot be {label}: its support reaches down to {np.min(low):g}; give a "
            "distribution on the positive line, such as Weibull or LogNormal."
        )
    if has_cure(base):
        jax.eval_shape(lambda: cured_level(base))  # raises if its mass at inf is not known
