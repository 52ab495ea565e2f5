"""Map unconstrained arrays onto the values that a parameter may take, and find their bounds."""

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

# Some supports do not state their entries' bounds. Each line has such a support, its entries'
# bounds, and the bounds on a matrix's diagonal if those differ.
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
    """Return the bijection from unconstrained arrays onto a latent or ``param`` site's support."""
    support, steps = _declared(site)
    return ComposeTransform([biject_to(support), *steps]) if steps else biject_to(support)


def entry_bounds(site: Site, shape: tuple[int, ...]) -> jax.Array:
    """Return the least and the greatest value that each entry of a site can take, on a last axis.

    Each entry is considered by itself, so those of a simplex have the bounds 0 and 1. The bounds
    decide whether its Wald interval is taken on the log or the logit scale.
    """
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
    """Return the lower and the upper bounds of the entries of a value in this support."""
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
    """Return a latent or ``param`` site's support, as a constraint and its transforms."""
    if site["type"] == "param":
        return site["kwargs"].get("constraint", constraints.real), []
    return _support_and_steps(site["fn"])


def _support_and_steps(fn: dist.Distribution) -> tuple[constraints.Constraint, list[Transform]]:
    """Return a constraint and some transforms, whose image is the distribution's true support.

    NumPyro declares the last transform's codomain, which for a shifted HalfNormal is the entire
    real line. That is the image only if the transform's input ranges over all real numbers.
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
    """Say whether a constraint allows all real numbers in every entry."""
    if isinstance(support, constraints.independent):
        return _is_real(support.base_constraint)
    return isinstance(support, type(constraints.real))
