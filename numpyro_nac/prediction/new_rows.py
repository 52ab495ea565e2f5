"""Build a fit's joint distribution for new rows, with one copy for each draw."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.joint_distribution import JointDistribution
from numpyro_nac.distributions.mixture import Mixture, components_of
from numpyro_nac.distributions.nested import parts_of
from numpyro_nac.generators import nesting
from numpyro_nac.inference.mle import MLEFit, normal_draws
from numpyro_nac.inference.model.replay import Arrays, count_cells, is_latent
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.fit_draws import FitDraws
from numpyro_nac.inference.reading.joints import (
    generators_by_row,
    joint_and_value,
)
from numpyro_nac.inference.reading.latents import resolve_latents
from numpyro_nac.inference.reading.reader import Fit, read_fit
from numpyro_nac.jax_utils.eager import jit_for
from numpyro_nac.margins.classes import is_numpyros, parts


@takes_fit
def posterior_joint(
    fit: Fit,
    /,
    *model_args: Any,
    site: str | None = None,
    num_samples: int | None = None,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> JointDistribution:
    """Build the model's joint distribution for new rows, such as new patients, at each draw.

    The model is run on the arguments given here, so the distribution has their covariates and
    masks. Then ``joint.conditional_survival(time, "death", years).mean(axis=0)`` is each row's
    predicted curve.

    Args:
        fit: A result of ``fit_nuts``, ``fit_svi`` or ``fit_mle``, an ``MCMC`` that has run, or
            ``(svi, result)``. It may also be ``(model, draws)``, with ArviZ data or with the draws
            by site name, on one leading axis.
        *model_args: The model's arguments. The site's ``obs`` may be None. With no arguments, one
            of this package's fits uses those that it was fitted with.
        site: The name of the joint's site, if the model has several.
        num_samples: The most draws to use, evenly spaced over the chains. By default that is all
            of them, or 1,000 from an SVI guide. A result of ``fit_mle`` is one draw by default,
            its estimates. With ``num_samples`` it gives that many draws from the estimates'
            sampling distribution, whose quantiles are confidence limits.
        rng_key: The key for whatever is random; a fixed one by default.
        **model_kwargs: The model's keyword arguments.

    Returns:
        A ``NestedArchimedean`` or a ``Mixture``, whose ``batch_shape`` is ``(draws, *rows)``.

    Raises:
        TypeError: If a margin of your own class does not survive being stacked over the draws.
        ValueError: If the draws do not suit the model at these arguments, or if draws around a
            maximum-likelihood fit are not a copula.

    Example:
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> def model(u):
        ...     theta = numpyro.sample("theta", dist.LogNormal(0.0, 1.0))
        ...     pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(theta))
        ...     numpyro.sample("u", pair, obs=u)
        >>> draws = {"theta": np.array([1.0, 2.0, 3.0])}
        >>> nac.posterior_joint((model, draws), np.full((5, 2), 0.5)).batch_shape
        (3, 5)
    """
    key = jax.random.key(0) if rng_key is None else rng_key
    count = 1000 if num_samples is None else num_samples
    posterior = read_fit(fit, model_args, model_kwargs, count, key, caller="posterior_joint")
    is_resampled = isinstance(fit, MLEFit) and num_samples is not None
    if isinstance(fit, MLEFit) and num_samples is not None:
        posterior = _around_estimates(fit, posterior, num_samples, key)
    elif num_samples is not None:
        posterior = posterior.thinned(num_samples)
    posterior, trace, name = resolve_latents(posterior, site, needs_value=False, can_redraw=True)
    first, value = joint_and_value(trace[name])
    _refuse_margins_that_cannot_be_stacked(first)
    outer = trace[name]["fn"].shape()[:-1]  # a plate may have expanded it
    rows = np.broadcast_shapes(value.shape[:-1], copies.full_shape(first), outer)

    def at(draw: Arrays, position: Array) -> JointDistribution:
        """Run the model at one draw, whose position picks its random key, and return its joint."""
        return joint_and_value(posterior.trace(draw, posterior.key_at(key, position))[name])[0]

    inputs = {n for n, found in trace.items() if is_latent(found) or found["type"] == "param"}
    draws = {n: x for n, x in posterior.draws.items() if n in inputs - posterior.unused}
    run = jit_for(count_cells(trace), lambda *each: jax.lax.map(lambda x: at(*x), each))
    shape = (len(posterior), *rows)
    joint = copies.with_rows(run(draws, np.arange(len(posterior))), shape)
    if isinstance(joint, Mixture):
        joint.components = tuple(copies.with_rows(one, shape) for one in joint.components)
    if is_resampled:
        _refuse_draws_that_do_not_nest(joint)
    return joint


def _around_estimates(fit: MLEFit, point: FitDraws, count: int, key: Array) -> FitDraws:
    """Replace a maximum-likelihood fit's one point by draws from its sampling distribution."""
    model = point.model
    draws = normal_draws(fit, model.args, model.kwargs, count, key)
    # Without its fitted params, the model takes each ``param`` site from the draws as well.
    return replace(point, model=replace(model, params={}), draws=draws, shape=(1, count))


def _refuse_draws_that_do_not_nest(joint: JointDistribution) -> None:
    """Raise if a draw around the estimates has generators that do not make a copula."""
    for one in components_of(joint):
        if not nesting.is_valid(one.tree, generators_by_row(one)).all():
            raise ValueError(
                "At some draws around the estimates, the generators are out of range or do not "
                "nest, so they are not a copula. Give their parameters a nesting_prior."
            )


def _refuse_margins_that_cannot_be_stacked(joint: JointDistribution) -> None:
    """Raise if a margin of the user's own class would lose an attribute by being stacked.

    JAX keeps only those attributes of a distribution that its class declares.
    """
    margins = parts_of(components_of(joint)[0]).margins
    for part in parts(margins.each or margins.joint):
        if is_numpyros(type(part)) or jax.tree_util.all_leaves([part]):
            continue
        rebuilt = jax.tree.map(lambda x: x, part)
        if lost := [n for n in vars(part) if not hasattr(rebuilt, n) and n != "_validate_args"]:
            raise TypeError(
                f"The margin {type(part).__name__} loses its attribute {lost[0]!r} when JAX stacks "
                "it over the draws. Name each array in its class's arg_constraints or "
                "pytree_data_fields, and anything else in pytree_aux_fields."
            )
