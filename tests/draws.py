"""Trees, generators and statistics that the tests of simulated rows share."""

from itertools import combinations

import numpy as np
import numpyro.distributions as dist
from scipy import stats

import numpyro_nac as nac

# Depth 3, ragged, with its columns out of order. The nodes are root, middle, deep and side.
TREE = nac.Tree([[4, [0, 3]], [1, 2]])
# The tests make about 2,000 comparisons, so a right sampler fails one for about 1 seed in 500.
LEVEL = 1e-6


class Formula(nac.Generator):
    """Clayton's psi, with nothing else known of it."""

    arg_constraints = {"theta": dist.constraints.positive}

    def psi(self, t):
        return (1 + t) ** (-1 / self.theta)


def neural(tree, strengths):
    """A neural generator with a batch axis over the strengths, and its other weights at random."""
    family = nac.NeuralFamily(tree, width=2)
    weights = 0.5 * np.random.default_rng(0).normal(size=(len(strengths), family.num_weights))
    for name, place in family.layers().items():
        if name.endswith("strength"):
            weights[:, place] += np.array(strengths)[:, None]
    return family(weights)


def uneven_neural(tree):
    """A batch: weak, strong, twice as wide as the prior, and two with units that are far apart."""
    family = nac.NeuralFamily(tree, width=2)
    weights = np.random.default_rng(0).normal(size=(5, family.num_weights))
    weights *= np.array([0.5, 0.5, 2, 0.2, 0.2])[:, None]
    shifts = {
        "tail": [[0], [0], [0], [-3], [-3]],
        "strength": [[0], [2], [0], [0.5], [0.5]],
        "shape": [[0, 0]] * 3 + [[-8, 6], [-2, 6]],
        "scale": [[0, 0]] * 3 + [[0, 0], [-3, 3]],
        "mix": [[0, 0]] * 3 + [[-1, 1], [0, 0]],
    }
    for name, place in family.layers().items():
        weights[:, place] += shifts[name.rpartition(".")[-1]]
    return family(weights)


def uniformity(values):
    """The least Kolmogorov-Smirnov p-value among the samples that run down the first axis."""
    return stats.ks_1samp(
        np.asarray(values), stats.uniform.cdf, axis=0, method="asymp"
    ).pvalue.min()


def agreement(hits, chance):
    """The least binomial p-value for events whose trials run down the first axis."""
    count, size, chance = np.sum(hits, axis=0), len(hits), np.clip(chance, 0, 1)
    tails = stats.binom.cdf(count, size, chance), stats.binom.sf(count - 1, size, chance)
    return 2 * np.minimum(*tails).min()


def independence(values):
    """The least chi-squared p-value for two columns being uniform on a 4 by 4 grid."""
    bins = np.minimum(4 * np.asarray(values), 3).astype(int)
    cells = np.stack([4 * a + b for a, b in combinations(np.moveaxis(bins, -1, 0), 2)], axis=-1)
    counts = np.stack([np.sum(cells == cell, axis=0) for cell in range(16)])
    return stats.chisquare(counts, axis=0).pvalue.min()
