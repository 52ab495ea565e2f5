"""Whether the error that ``num_points`` leaves in a fit's likelihood is large enough to matter."""

from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike

from numpyro_nac.arrays.eager import jit_for
from numpyro_nac.fit.replay import Arrays, Site, count_cells, layers
from numpyro_nac.fit.sites import has_data, is_term
from numpyro_nac.fit.weights import weight

# A tenth of a row's likelihood; and, over all rows, one unit of AIC.
_MOST_IN_A_ROW, _MOST_IN_ALL = 0.1, 0.5


def integration_problem(
    sites: Mapping[str, Site],
    trace_at: Callable[[Arrays], Mapping[str, Site]],
    points: Iterable[Arrays],
) -> str | None:
    """The text of a warning, or None. Without ``num_points`` nothing is traced or run.

    Args:
        sites: Any trace of the model from outside ``jit``, for its masks and scales.
        trace_at: The model's trace, given its parameters.
        points: Values of the parameters. The worst of them counts.
    """
    names = integrated_sites(sites)
    if not names:
        return None

    def by_site(point: Arrays) -> list[jax.Array]:
        trace = trace_at(point)
        return [_error(trace[name]["fn"], trace[name]["value"]) for name in names]

    points = list(points)
    run = jit_for(count_cells(sites) * len(points), by_site)
    sizes = [_sizes([sites[name] for name in names], run(point)) for point in points]
    in_a_row, in_all = np.max(sizes, axis=0)
    if in_a_row <= _MOST_IN_A_ROW and in_all <= _MOST_IN_ALL:
        return None
    return (
        f"The integration error at site {', '.join(map(repr, names))} is large enough to matter: "
        f"log_prob_error is up to {in_a_row:.2g} in a row, and about {in_all:.2g} in the whole "
        "log-likelihood. Raise num_points, and fit again."
    )


def integrated_sites(sites: Mapping[str, Site]) -> list[str]:
    """The observed sites that have ``num_points``."""
    return [name for name, site in sites.items() if is_term(site) and _is_integrated(site["fn"])]


def _sizes(sites: list[Site], errors: list[jax.Array]) -> tuple[float, float]:
    """The largest error of a row with data, and that of their sum if they are independent."""
    largest, squares = [], 0.0
    for site, error in zip(sites, errors, strict=True):
        *_, base = layers(site["fn"])
        hidden = site["fn"].event_dim - base.event_dim
        scale = np.reshape(weight(site), np.shape(weight(site)) + (1,) * hidden)
        counted = np.where(has_data(site) & (scale != 0), error, 0.0)
        largest.append(counted.max(initial=0.0))
        squares += np.sum((scale * counted) ** 2)
    return np.max(largest), np.sqrt(squares)


def _is_integrated(fn: dist.Distribution) -> bool:
    *_, base = layers(fn)
    if isinstance(base, dist.MixtureSameFamily):
        return _is_integrated(base.component_distribution)
    if isinstance(base, dist.MixtureGeneral):
        return any(map(_is_integrated, base.component_distributions))
    return getattr(base, "num_points", None) is not None and hasattr(base, "log_prob_error")


def _error(fn: dist.Distribution, value: ArrayLike) -> jax.Array:
    """Each row's error. A mixture's is its components', by their shares of the likelihood."""
    *_, base = layers(fn)
    if not _is_integrated(base):
        return jnp.zeros(())
    if isinstance(base, dist.MixtureSameFamily):
        errors = _error(base.component_distribution, jnp.expand_dims(value, base.mixture_dim))
    elif isinstance(base, dist.MixtureGeneral):
        each = [_error(component, value) for component in base.component_distributions]
        errors = jnp.stack(jnp.broadcast_arrays(*each), axis=-1)
    else:
        return base.log_prob_error(value)
    return jnp.sum(jax.nn.softmax(base.component_log_probs(value)) * errors, axis=-1)
