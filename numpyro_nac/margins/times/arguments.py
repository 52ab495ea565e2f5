"""The ranges of the parameters of margins for times, and the messages for faults in them."""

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
    """0 <= x < 1."""

    def __call__(self, x: AnyArray) -> Mask:
        return (x >= 0) & (x < 1)

    def feasible_like(self, prototype: ArrayLike) -> Array:
        return jnp.full(jnp.shape(prototype), 0.5)


class _Increasing(constraints.ParameterFreeConstraint):
    """A strictly increasing vector whose first entry is positive."""

    event_dim, first = 1, 1.0

    def __call__(self, x: AnyArray) -> Mask:
        starts_well = x[..., :1] > 0 if self.first else x[..., :1] == 0
        return starts_well.all(-1) & (x[..., 1:] > x[..., :-1]).all(-1)

    def feasible_like(self, prototype: ArrayLike) -> Array:
        shape = jnp.shape(prototype)
        return jnp.broadcast_to(self.first + jnp.arange(shape[-1]), shape)


class _IncreasingFromZero(_Increasing):
    """A strictly increasing vector whose first entry is 0."""

    first = 0.0


SHARE, BREAKS, KNOTS = _Share(), _Increasing(), _IncreasingFromZero()
POSITIVE_VECTOR = constraints.independent(constraints.positive, 1)


def as_vectors(value: ArrayLike, name: str) -> AnyArray:
    array = as_float_array(value, name)
    if not array.ndim:
        raise ValueError(f"{name} must be a vector, but it is one number. Put it in a list.")
    return array


def refuse_disorder(times: AnyArray, name: str, *, from_zero: bool) -> None:
    """Raise unless concrete knots or breaks are finite, increase, and start as they should."""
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
    if (at := first_index(is_faulty)) is not None:
        place = f"has {values[at]:g} at index {_index(at)}" if at else f"is {values[at]:g}"
        raise ValueError(f"{name} must be {rule}, but it {place}.")


def _index(at: tuple[int, ...]) -> str:
    return str(at if len(at) > 1 else at[0])


def joint_batch_shape(owner: str, **shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = " and ".join(f"{shape} for {name}" for name, shape in shapes.items())
        raise ValueError(
            f"{owner} got the batch shapes {found}, which do not broadcast. Columns go on the last "
            "batch axis, so give a number for each row a second axis, with [:, None]."
        ) from None


def check_base(base: Distribution, owner: str) -> None:
    """Raise unless ``base`` is a continuous margin on the positive line."""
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
