"""The weights that ``handlers.scale`` gives to the rows of a model's data."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import jax
import narwhals as nw
import numpy as np

from numpyro_nac.inference.model.replay import Program, Site, layers
from numpyro_nac.inference.model.sites import has_data, observed_sites, row_shape, stand_in
from numpyro_nac.jax_utils.concrete import AnyArray, as_float_array, is_concrete, keep_concrete

WeightKind: TypeAlias = Literal["counts", "sampling"]
"""What weights mean: counts of repeated rows, or survey or inverse-probability weights."""
Weighting: TypeAlias = Literal["none", "whole", "fractional"]
"""What weights look like: all equal to 1, whole numbers, or numbers with fractions."""


def check_weight_kind(kind: object) -> None:
    """Raise a ValueError unless a user's ``weights=`` keyword is a ``WeightKind`` or None."""
    if not (kind is None or (isinstance(kind, str) and kind in get_args(WeightKind))):
        raise ValueError(
            f"weights is {kind!r:.80}. Pass 'counts' or 'sampling', to say whether the model's "
            "weights count repeated rows, or are survey or inverse-probability weights. The "
            "weights themselves go in the model, through handlers.scale."
        )


def weighting_of(weights: np.ndarray) -> Weighting:
    """Say whether these weights are all 1, are whole numbers, or include fractions."""
    if (weights != np.round(weights)).any():
        return "fractional"
    return "whole" if (weights != 1).any() else "none"


def weight(site: Site) -> AnyArray | float:
    """Return the weights that ``handlers.scale`` gives to a site's rows, or 1 if it has none.

    The result broadcasts to the shape of the site's log density, and never enlarges that shape. It
    is a NumPy array unless JAX is tracing the weights. A pandas or Polars Series is read by
    position, as the data are.

    Raises:
        ValueError: If the weights do not match the rows, or one is blank, infinite or negative.
    """
    if site["scale"] is None:
        return 1.0
    described = f"The weights that handlers.scale gives to site {site['name']!r}"
    weights, rows = keep_concrete(as_float_array(site["scale"], described)), row_shape(site)
    extra_axes = max(weights.ndim - len(rows), 0)
    sizes = zip(reversed(weights.shape), reversed((1,) * extra_axes + rows), strict=False)
    if any(size not in (1, count) for size, count in sizes):
        raise ValueError(
            f"{described} have the shape {weights.shape}, but the site's rows have the shape "
            f"{rows}, so the rows would not get one weight each. Reshape the weights to match the "
            "rows; a column needs np.ravel(weights). Keep priors outside handlers.scale, and put "
            "weighted rows in a plate rather than under to_event."
        )
    if is_concrete(weights) and not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError(
            f"{described} include a blank, infinite or negative value. Give every row a positive "
            "weight, and leave rows out with handlers.mask."
        )
    return weights.reshape(weights.shape[extra_axes:])


def with_readable_weights(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a model's arguments, with arrays for its Polars Series if it cannot run on those.

    ``handlers.scale`` raises a TypeError when it is given a Polars Series. A model that does run
    keeps its Series, since it may call their methods.
    """
    is_series = nw.dependencies.is_polars_series
    if any(map(is_series, [*args, *kwargs.values()])):
        try:
            jax.eval_shape(lambda: len(Program(model, args, kwargs, {}).trace(stand_in)))
        except TypeError:
            args = tuple(x.to_numpy() if is_series(x) else x for x in args)
            kwargs = {name: x.to_numpy() if is_series(x) else x for name, x in kwargs.items()}
    return args, dict(kwargs)


def count_rows(trace: Mapping[str, Site]) -> float:
    """Return a model's number of observations, as BIC needs it, or NaN if it has no rows.

    Masked rows do not count, and the others count by their weights. Sites in the same plates
    describe the same rows, so those rows count once.
    """
    weights: dict[Hashable, np.ndarray] = {}
    for name in observed_sites(trace):
        site = trace[name]
        own = row_weights(site)
        plates = frozenset(frame.name for frame in site["cond_indep_stack"])
        rows = (plates or name, own.shape)
        weights[rows] = np.maximum(weights.get(rows, 0.0), own)
    return float(sum(map(np.sum, weights.values()))) if weights else math.nan


def row_weights(site: Site) -> np.ndarray:
    """Return the weight of each of an observed site's rows, or 0 where the row is masked.

    Multivariate rows, such as a copula's, stay separate even if ``to_event`` sums them. Scalars
    that ``to_event`` groups become one row, except that the first axis always runs over rows.
    """
    *_, base = layers(site["fn"])
    hidden = site["fn"].event_dim - base.event_dim
    scale = np.asarray(weight(site))
    weights = has_data(site) * scale.reshape(scale.shape + (1,) * hidden)
    if base.event_dim:
        return weights
    return weights.max(axis=tuple(range(max(weights.ndim - hidden, 1), weights.ndim)), initial=0)
