"""Formulas, and random trees and rows on which to compare them with the built-in families."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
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
# Unlike families with no closed form between them, and parameters at which they nest.
MIXED = {
    ("AMH", "Frank"): ((0.01, 0.15), (1.0, 8.0)),
    ("AMH", "Gumbel"): ((0.1, 0.6), (2.0, 4.0)),
    ("Frank", "Gumbel"): ((0.2, 2.0), (2.5, 5.0)),
    ("Frank", "Joe"): ((0.2, 1.5), (3.0, 6.0)),
    ("Gumbel", "Nelsen12"): ((1.0, 1.5), (1.5, 3.0)),
    ("Nelsen13", "Clayton"): ((1.0, 2.0), (6.0, 9.0)),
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
    return theta, *_with_tails_and_mask(rng, u, kinds), kinds


def _with_tails_and_mask(rng, u, kinds):
    for row in np.flatnonzero(kinds == "tails"):
        cells = rng.random(u.shape[1]) < rng.choice([0.03, 0.3, 1.0])
        far = 10.0 ** -rng.uniform(2, rng.choice([4, 12]), cells.sum())
        u[row, cells] = far if rng.random() < 0.5 else 1 - far
    return u, rng.random(u.shape) < rng.choice([0.0, 0.0, 0.3, 0.8], (len(u), 1))


def compare_formula(rng, name, largest, count, num_groups=2):
    """Each row's error beside the built-in family, on a random tree; and each row's kind."""
    tree, family = nac.Tree(random_spec(rng, largest, num_groups)), name.split(",")[0]
    theta, u, left, kinds = random_rows(rng, tree, family, count)
    found, truth = (
        _log_prob(tree, kind(theta, validate_args=False), u, left)
        for kind in (formula(name), getattr(nac, family))
    )
    return errors(found, truth), kinds


def compare_mixed(rng, pair, size, count, as_formula=(False, False)):
    """The same for one group under an unlike root, beside the oracle."""
    spec = [list(range(size)), *range(size, size + rng.integers(1, 3))]
    tree, kinds = nac.Tree(spec), np.resize(["uniform", "clustered", "tails"], count)
    thetas = [rng.uniform(*ends, count) for ends in MIXED[pair]]
    u = rng.uniform(0.001, 0.999, (count, tree.dim))
    clustered = u**0.1 * rng.uniform(0.02, 1, (count, 1))
    u, left = _with_tails_and_mask(
        rng, np.where(kinds[:, None] == "clustered", clustered, u), kinds
    )
    generators = [
        (formula(name) if is_formula else getattr(nac, name))(theta, validate_args=False)
        for name, is_formula, theta in zip(pair, as_formula, thetas, strict=True)
    ]
    truth = [
        oracle.log_prob_of_groups(
            spec, list(zip(pair, row, strict=True)), cells, "".join(np.where(mask, "l", "o"))
        )
        for *row, cells, mask in zip(*thetas, u, left, strict=True)
    ]
    return errors(_log_prob(tree, generators, u, left), np.array(truth)), kinds


@jax.jit
def _log_prob(tree, generator, u, left):
    return nac.NestedArchimedean(tree, generator, left_censored=left).log_prob(u)


def errors(found, truth):
    """Relative to the truth, or to 1 if that is smaller. A refused row's is NaN."""
    found, truth = np.asarray(found), np.asarray(truth)
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(np.abs(found - truth) / np.maximum(1, np.abs(truth)), nan=np.inf)
    return np.select([np.isnan(found), found == truth], [np.nan, 0.0], error)
