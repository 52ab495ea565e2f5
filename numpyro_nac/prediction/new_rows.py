"""A fit's joint distribution for new rows, and one row's survival curves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.joint_distribution import JointDistribution
from numpyro_nac.distributions.mixture import Mixture, components_of
from numpyro_nac.distributions.nested import parts_of
from numpyro_nac.generators import nesting
from numpyro_nac.inference.draw_intervals import Interval, central_interval
from numpyro_nac.inference.mle import MLEFit, normal_draws
from numpyro_nac.inference.model.replay import Arrays, count_cells, is_latent
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.joints import (
    FittedJoint,
    generators_by_row,
    joint_and_value,
    refuse_nan,
)
from numpyro_nac.inference.reading.latents import resolve_latents
from numpyro_nac.inference.reading.reader import Fit, FitDraws, read_fit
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
    """The model's joint distribution at these arguments, such as new patients', at each draw.

    Its ``batch_shape`` is ``(draws, *rows)``, and it has the masks that the model gives it. So
    ``joint.conditional_survival(time, "death", years).mean(axis=0)`` is each row's predicted curve.

    Args:
        fit: An ``MCMC`` that has run, ``(svi, result)``, a result of ``fit_mle``, or ``(model,
            draws)`` with ArviZ data or with the draws by site name, on one leading axis.
        *model_args: The model's arguments. The site's ``obs`` may be None.
        site: The name of the joint's site, if the model has several.
        num_samples: The most draws to use, evenly spaced over the chains. By default that is all
            of them, or 1,000 from an SVI guide. A result of ``fit_mle`` is one draw by default,
            its estimates. With ``num_samples`` it gives that many draws from the estimates'
            sampling distribution, whose quantiles are confidence limits.
        rng_key: The key for whatever is random; a fixed one by default.
        **model_kwargs: The model's keyword arguments.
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
    for one in components_of(joint):
        if not nesting.is_valid(one.tree, generators_by_row(one)).all():
            raise ValueError(
                "At some draws around the estimates, the generators are out of range or do not "
                "nest, so they are not a copula. Give their parameters a nesting_prior."
            )


def patient_bands(
    fitted: FittedJoint, row: int, columns: Sequence[int], times: np.ndarray
) -> tuple[np.ndarray, Interval | None]:
    """The mean curves as (columns, times), and their pointwise band if there are several draws.

    A maximum of the likelihood has its own curves, and the band of normal draws around it.
    """
    around = fitted.around_maximum()
    curves = _curves(around or fitted, row, columns, times)
    centre, draws = (curves[0], curves[1:]) if around else (curves.mean(axis=0), curves)
    return centre, central_interval(draws) if len(draws) > 1 else None


def _curves(fitted: FittedJoint, row: int, columns: Sequence[int], times: np.ndarray) -> np.ndarray:
    """P(X > t) given all that one of ``fitted.rows`` says, as (draws, columns, times)."""
    names, position = fitted.tree.columns, fitted.positions[row]

    def curves(joint: JointDistribution, value: Array, _: Array) -> Array:
        each = (joint.conditional_survival(value, names[column], times) for column in columns)
        full = (jnp.broadcast_to(x, (*fitted.row_shape, len(times))) for x in each)
        return jnp.stack([x.reshape(-1, len(times))[position] for x in full])

    found = np.array(list(fitted.each(curves, passes=len(columns) * len(times))))
    return refuse_nan(found, "This patient's survival")


def patient_times(fitted: FittedJoint, row: int, columns: Sequence[int], count: int) -> np.ndarray:
    """Even steps that cover the row's history, and most of its margins' finite mass."""
    draws = np.array([table[row, columns] for table in fitted.tables(200, margins_only=True)])
    known = fitted.data()[row][~fitted.mask("missing")[row] & on_one_scale(fitted, columns)]
    draws, known = draws[np.isfinite(draws)], known[np.isfinite(known)]
    if not draws.size:
        raise ValueError("Nearly every row is cured, so the curves have no scale. Pass times.")
    low, high = np.quantile(draws, [0.005, 0.8])
    return np.linspace(min(low, 0.0), max(high, 2 * known.max(initial=0.0)), count)


def on_one_scale(fitted: FittedJoint, columns: Sequence[int]) -> np.ndarray:
    """Which columns may share an axis with these: a count or a signed value is no time."""
    margins = parts_of(fitted.components[0]).margins
    low = np.atleast_1d(margins.bounds()[0])
    is_signed = (low < 0).reshape(-1, low.shape[-1]).any(axis=0)
    kinds = np.broadcast_to(np.where(margins.are_discrete, 2, is_signed), fitted.tree.dim)
    return np.isin(kinds, kinds[list(columns)])


def _refuse_margins_that_cannot_be_stacked(joint: JointDistribution) -> None:
    """JAX keeps only those attributes of a user's distribution that the class declares."""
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
