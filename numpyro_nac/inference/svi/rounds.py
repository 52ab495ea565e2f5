"""When SVI stops. It runs in rounds that double in length, until one leaves the guide as it was.

A round's result is the mean of the guide's parameters over its second half, which averages out most
of the noise of the steps. Two rounds can agree only if both the drift and that noise are small.
"""

from collections.abc import Iterator

import numpy as np

# Two rounds agree if their means differ by at most this many standard deviations, and the logs of
# their standard deviations by at most this. The later round is the more precise of the two.
_MEAN_TOLERANCE, _SD_TOLERANCE = 0.15, 0.08


def round_lengths(first: int, max_steps: int) -> Iterator[int]:
    """Yield each round's number of steps. The last one takes all that is left of ``max_steps``."""
    length = first
    while max_steps > 0:
        length = max_steps if max_steps < 2 * length else length
        yield length
        max_steps, length = max_steps - length, 2 * length


def change_between(
    old_mean: np.ndarray, old_sd: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> np.ndarray:
    """Return how much each parameter's distribution changed in a round. Below 1, it has settled."""
    shift, stretch = np.abs(mean - old_mean) / sd, np.abs(np.log(sd / old_sd))
    return np.maximum(shift / _MEAN_TOLERANCE, stretch / _SD_TOLERANCE)
