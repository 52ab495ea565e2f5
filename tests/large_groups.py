"""Formulas, and random trees and rows on which to compare them with the built-in families."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

import numpyro_nac as nac

FORMULAS = {
    "AMH": lambda t, a: (1 - a) / (jnp.exp(t) - a),
    "Clayton": lambda t, a: (1 + t) ** (-1 / a),
    "Frank": lambda t, a: -jnp.log1p(jnp.expm1(-a) * jnp.exp(-t)) / a,
    "Gumbel": lambda t, a: jnp.exp(-(t ** (1 / a))),
    "InverseGaussian": lambda t, a: jnp.exp((1 - jnp.sqrt(1 + 2 * a**2 * t)) / a),
    "Joe": lambda t, a: 1 - (-jnp.expm1(-t)) ** (1 / a),
    "Nelsen12": lambda t, a: 1 / (1 + t ** (1 / a)),
    "Nelsen13": lambda t, a: jnp.exp(1 - (1 + t) ** (1 / a)),
    # As a textbook prints them, without a thought for rounding.
    "Clayton, textbook": lambda t, a: 1 / (1 + t) ** (1 / a),
    "Frank, textbook": lambda t, a: -jnp.log(1 - (1 - jnp.exp(-a)) * jnp.exp(-t)) / a,
    "Joe, textbook": lambda t, a: 1 - (1 - jnp.exp(-t)) ** (1 / a),
}
# Each maps a strength from 0 to 1 onto the family's usual range.
STRENGTHS = {
    "AMH": lambda s: 0.98 * s,
    "Clayton": lambda s: 0.03 * 300**s,
    "Frank": lambda s: 0.1 * 250**s,
    "Gumbel": lambda s: 1 + 6 * s**2,
    "InverseGaussian": lambda s: 0.05 * 200**s,
    "Joe": lambda s: 1 + 7 * s**2,
    "Nelsen12": lambda s: 1 + 4 * s**2,
    "Nelsen13": lambda s: 1 + 12 * s**2,
}
KINDS = ("drawn", "uniform", "near-equal", "tails")


@functools.cache
def formula(name):
    """The family as a user would write it: psi and nothing else."""
    members = {
        "arg_constraints": {"theta": constraints.positive},
        "psi": lambda self, t: FORMULAS[name](t, self.theta),
    }
    return type("Formula", (nac.Generator,), members)


def random_spec(rng, largest, num_groups=2):
    """A few leaves, a group of ``largest``, and smaller groups beside it or inside it."""
    columns = iter(range(10_000))
    take = lambda count: [next(columns) for _ in range(count)]  # noqa: E731
    sizes = rng.integers(max(largest // 4, 2), max(largest // 2, 3), num_groups - 1)
    if rng.random() < 0.5 or sizes.sum() >= largest:
        return [take(largest), *map(take, sizes), *take(rng.integers(1, 3))]
    return [[*take(largest - sizes.sum()), *map(take, sizes)], *take(rng.integers(1, 4))]


def random_rows(rng, tree, family, count):
    """Simulated rows, with parameters of their own: theta, u, the mask, and each row's kind."""
    kinds = np.resize(KINDS, count)
    strength = np.repeat(rng.uniform(0.02, 0.7, (count, 1)), tree.num_nodes, axis=1)
    for node, parent in enumerate(tree.parents[1:], start=1):
        tiny = 10.0 ** rng.uniform(-15, -2, count) * (rng.random(count) < 0.8)
        share = np.where(kinds == "near-equal", tiny, rng.uniform(0.02, 0.7, count))
        strength[:, node] = strength[:, parent] + share * (1 - strength[:, parent])
    theta = STRENGTHS[family](strength)
    draw = jax.jit(lambda x, key: nac.NestedArchimedean(tree, getattr(nac, family)(x)).sample(key))
    u = np.array(draw(theta, jax.random.key(rng.integers(2**31))))
    u[kinds == "uniform"] = rng.uniform(0.001, 0.999, u[kinds == "uniform"].shape)
    for row in np.flatnonzero(kinds == "tails"):
        cells = rng.random(tree.dim) < rng.choice([0.03, 0.3, 1.0])
        far = 10.0 ** -rng.uniform(2, rng.choice([4, 12]), cells.sum())
        u[row, cells] = far if rng.random() < 0.5 else 1 - far
    left = rng.random(u.shape) < rng.choice([0.0, 0.0, 0.3, 0.8], (count, 1))
    return theta, u, left, kinds


def errors(found, truth):
    """Relative to the truth, or to 1 if that is smaller. A refused row's is NaN."""
    return np.abs(np.asarray(found) - truth) / np.maximum(1, np.abs(truth))
