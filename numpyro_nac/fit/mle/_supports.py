"""The map from free numbers onto the values that a parameter may take."""

from __future__ import annotations

import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import ComposeTransform, Transform

from numpyro_nac.fit.replay import Site, layers


def onto_support(site: Site) -> Transform:
    """The bijection for a latent or ``param`` site."""
    if site["type"] == "param":
        return biject_to(site["kwargs"].get("constraint", constraints.real))
    support, steps = _support_and_steps(site["fn"])
    return ComposeTransform([biject_to(support), *steps]) if steps else biject_to(support)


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
