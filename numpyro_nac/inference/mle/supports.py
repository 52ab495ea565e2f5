"""The map from free numbers onto the values that a parameter may take, and their bounds."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import ComposeTransform, IndependentTransform, Transform

from numpyro_nac.distributions.transforms import Nested
from numpyro_nac.inference.model.replay import Site, layers

# For supports that do not state their entries' bounds: those, and a matrix's on its diagonal.
_ANY, _POSITIVE, _SIGNED = (-np.inf, np.inf), (0.0, np.inf), (-1.0, 1.0)
_ENTRY_BOUNDS = (
    (constraints.simplex, (0.0, 1.0), None),
    (constraints.positive_ordered_vector, _POSITIVE, None),
    (constraints.l1_ball, _SIGNED, None),
    (constraints.corr_matrix, _SIGNED, None),
    (constraints.corr_cholesky, _SIGNED, (0.0, 1.0)),
    (constraints.lower_cholesky, _ANY, _POSITIVE),
    (constraints.softplus_lower_cholesky, _ANY, _POSITIVE),
    (constraints.positive_definite, _ANY, _POSITIVE),
    (constraints.positive_semidefinite, _ANY, _POSITIVE),
)


def onto_support(site: Site) -> Transform:
    """The bijection for a latent or ``param`` site."""
    support, steps = _declared(site)
    return ComposeTransform([biject_to(support), *steps]) if steps else biject_to(support)


def entry_bounds(site: Site, shape: tuple[int, ...]) -> jax.Array:
    """The least and the greatest value of each entry by itself, stacked on a last axis."""
    support, steps = _declared(site)
    elementwise: list[Transform] = []
    for step in steps:
        while isinstance(step, IndependentTransform):
            step = step.base_transform
        if step.domain.event_dim or step.codomain.event_dim:
            support, elementwise = step.codomain, []
        else:
            elementwise.append(step)
    low, high = (jnp.asarray(end, float) for end in _bounds(support, shape))
    for step in elementwise:  # each is monotone
        ends = step(low), step(high)
        low, high = jnp.minimum(*ends), jnp.maximum(*ends)
    return jnp.stack([jnp.broadcast_to(low, shape), jnp.broadcast_to(high, shape)], axis=-1)


def _bounds(support: constraints.Constraint, shape: tuple[int, ...]) -> tuple[ArrayLike, ArrayLike]:
    if isinstance(support, constraints.independent):
        return _bounds(support.base_constraint, shape)
    if isinstance(support, Nested):  # a child's bound is the family's, since its parent may move
        low, high = np.transpose([coordinate.allowed[:2] for coordinate in support.coordinates])
        return low, high
    for kind, ends, on_diagonal in _ENTRY_BOUNDS:
        if isinstance(support, type(kind)):
            if on_diagonal is None:
                return ends
            is_diagonal = np.eye(shape[-1], dtype=bool)[..., None]
            low, high = np.moveaxis(np.where(is_diagonal, on_diagonal, ends), -1, 0)
            return low, high
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def _declared(site: Site) -> tuple[constraints.Constraint, list[Transform]]:
    if site["type"] == "param":
        return site["kwargs"].get("constraint", constraints.real), []
    return _support_and_steps(site["fn"])


def _support_and_steps(fn: dist.Distribution) -> tuple[constraints.Constraint, list[Transform]]:
    """A distribution lives on the image of this support under these transforms.

    NumPyro declares the last transform's codomain, which for a shifted HalfNormal is the whole
    line. That is the image only if the transform's input ranges over all numbers.
    """
    *_, base = layers(fn)
    if type(base).support is not dist.TransformedDistribution.support:
        return fn.support, []
    support, steps = _support_and_steps(base.base_dist)
    for step in base.transforms:
        if steps or not _is_real(support):
            steps.append(step)
        else:
            support = step.codomain
    return support, steps


def _is_real(support: constraints.Constraint) -> bool:
    if isinstance(support, constraints.independent):
        return _is_real(support.base_constraint)
    return isinstance(support, type(constraints.real))
