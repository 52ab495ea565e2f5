"""One way to ask things of a ``NestedArchimedean`` and of a ``Mixture``. See their modules."""

from typing import TypeAlias

from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.distributions import mixture
from numpyro_nac.distributions import nested as distribution
from numpyro_nac.distributions.mixture import Mixture
from numpyro_nac.distributions.nested import NestedArchimedean

AnyJoint: TypeAlias = NestedArchimedean | Mixture


def components_of(joint: AnyJoint) -> tuple[NestedArchimedean, ...]:
    return joint.components if isinstance(joint, Mixture) else (joint,)


def read_value(joint: AnyJoint, value: ArrayLike) -> tuple[AnyJoint, Array]:
    if isinstance(joint, Mixture):
        return mixture.read_value(joint, value)
    return distribution.read_value(joint, value)


def rosenblatt_at(one: AnyJoint, value: Array, at: Array) -> Array:
    if isinstance(one, Mixture):
        return mixture.rosenblatt_at(one, value, at)
    return distribution.rosenblatt_at(one, value, at)


def sample_table(
    joint: AnyJoint, key: Array, row_shape: tuple[int, ...], margins_only: bool
) -> Array:
    if isinstance(joint, Mixture):
        return mixture.sample_table(joint, key, row_shape, margins_only)
    return distribution.sample_table(joint, key, row_shape, margins_only)
