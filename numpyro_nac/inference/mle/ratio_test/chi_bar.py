"""The chi-bar-square distribution: a mixture of chi-squares, for a null hypothesis on a boundary.

Suppose that a null hypothesis sets to 0 some q parameters that cannot be negative, and also fixes r
ordinary ones. In a large sample, the q estimates are a normal vector projected onto the positive
orthant. If i of them stay positive, the likelihood-ratio statistic is chi-square with r + i degrees
of freedom. So the mixture's weights are the probabilities of i = 0, ..., q.
"""

import numpy as np
import scipy

_LOG2_DRAWS = 15


def chi_bar_weights(covariance: np.ndarray) -> np.ndarray:
    """Return the probabilities that 0, 1, ..., q of the one-sided estimates are positive.

    They are exact for q up to 3. Beyond that they come from seeded quasi-random draws.

    Args:
        covariance: The (q, q) covariance that the estimates would have without their bounds.
    """
    count, correlation = len(covariance), _correlation(covariance)
    if count <= 1:
        return np.full(count + 1, 0.5**count)
    precision = np.linalg.inv(correlation)
    if count <= 3:
        none, every = _orthant(_correlation(precision)), _orthant(correlation)
        # The weights of the even counts sum to 1/2, and so do those of the odd ones.
        return np.array([none, *([0.5] if count == 2 else [0.5 - every, 0.5 - none]), every])
    points = scipy.stats.qmc.Sobol(count, scramble=False).random_base2(_LOG2_DRAWS)
    normal = scipy.special.ndtri((points + np.random.default_rng(0).random(count)) % 1)
    # With R'R the precision, projecting an estimate is a non-negative least-squares fit of R to a
    # standard normal vector.
    root = np.linalg.cholesky(precision).T
    positive = [np.count_nonzero(scipy.optimize.nnls(root, z)[0]) for z in normal]
    weights = np.bincount(positive, minlength=count + 1).astype(float)
    for half in weights[::2], weights[1::2]:  # the same rule removes much of the draws' error
        half /= 2 * half.sum()
    return weights


def chi_bar_tail(statistic: float, weights: dict[int, float]) -> float:
    """Return P(T >= statistic) for a mixture of chi-squares with these weights, by their df."""
    if statistic == 0:
        return 1.0
    return float(sum(w * scipy.special.chdtrc(df, statistic) for df, w in weights.items() if df))


def _correlation(covariance: np.ndarray) -> np.ndarray:
    """Return a covariance matrix with its diagonal scaled to 1."""
    scales = np.sqrt(np.diag(covariance))
    return covariance / np.outer(scales, scales)


def _orthant(correlation: np.ndarray) -> float:
    """Return the probability that all of two or three centred normal variables are positive."""
    angles = np.arcsin(correlation[np.triu_indices(len(correlation), 1)])
    return float(0.5 ** len(correlation) * (1 + 2 * angles.sum() / np.pi))
