"""Find the deterministic sites that are computed entry by entry from another site.

Kendall's tau is an example. Each node's tau depends on that node's theta alone, so tau runs over
the same nodes as theta, in the same order, and can take its labels.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from numpyro_nac.inference.model.replay import Arrays, Site
from numpyro_nac.jax_utils.eager import jit_for

Place = tuple[str, int]
"""The name of a site, and the position of one of its axes."""

_TOLERANCE = 1e-3  # relative, and wide enough for a derivative in float32


def entrywise_pairs(
    run_model: Callable[[], Mapping[str, Site]],
    sites: Mapping[str, Site],
    candidates: Sequence[tuple[Place, Place]],
) -> list[tuple[Place, Place]]:
    """Return the pairs (result, source) in which entry i of the result depends on entry i alone.

    That holds when the Jacobian is diagonal along the two axes. A diagonal matrix commutes with
    scaling each entry by its own factor, so two directional derivatives are enough to tell.

    Args:
        run_model: Traces the model at fixed values of its parameters.
        sites: The sites of that trace.
        candidates: The pairs to test, whose two axes have the same length.
    """
    candidates = [pair for pair in candidates if all(_is_float(sites[name]) for name, _ in pair)]
    sources = {name: jnp.asarray(sites[name]["value"]) for _, (name, _) in candidates}

    def results(values: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Return the candidate results when the sources take these values."""
        with handlers.substitute(data=dict(values)):
            trace = run_model()
        return {name: jnp.asarray(trace[name]["value"]) for (name, _), _ in candidates}

    derivative = jit_for(0, lambda point, direction: jax.jvp(results, (point,), (direction,))[1])

    def slopes(name: str, value: np.ndarray, direction: np.ndarray) -> Arrays:
        """Return the results' derivatives along a direction of one source, at this value of it."""
        tangents = {other: np.zeros(x.shape, x.dtype) for other, x in sources.items()}
        tangents[name][...] = direction
        return jax.device_get(derivative({**sources, name: jnp.asarray(value)}, tangents))

    rng, found = np.random.default_rng(0), []
    for source in dict.fromkeys(source for _, source in candidates):
        name, axis = source
        direction = rng.uniform(1, 2, sources[name].shape)
        factors = rng.normal(size=direction.shape[axis])
        scaled = np.moveaxis(np.moveaxis(direction, axis, -1) * factors, -1, axis)
        # Sorting has a diagonal Jacobian where the entries happen to be in order, but not also
        # where they are reversed. The model may be undefined there, which counts for nothing.
        values = np.asarray(sources[name]), np.flip(np.asarray(sources[name]), axis)
        try:
            each = [slopes(name, x, step) for x in values for step in (direction, scaled)]
        except (TypeError, ValueError):  # a callback or a custom_vjp has no such derivative
            return []
        for result in (result for result, other in candidates if other == source):
            by_entry = np.moveaxis(np.stack([x[result[0]] for x in each], -1), result[1], -1)
            before, after, *if_reversed = np.moveaxis(by_entry, -2, 0)
            uses_every_entry = before.reshape(-1, direction.shape[axis]).any(axis=0).all()
            is_diagonal = all(
                np.allclose(second, first * factors, _TOLERANCE, atol=0)
                for first, second in (
                    (before, after),
                    np.nan_to_num(if_reversed, posinf=0, neginf=0),
                )
            )
            if uses_every_entry and is_diagonal:
                found.append((result, source))
    return found


def _is_float(site: Site) -> bool:
    """Say whether a site's value is floating-point, and so can have a derivative."""
    return jnp.issubdtype(jnp.asarray(site["value"]).dtype, jnp.floating)
