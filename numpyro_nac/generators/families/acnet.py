"""A deep mixture of exponentials, which does not nest."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, nn
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Generator


class ACNet(Generator):
    """The network of Ling, Fang and Kolter (2020): a mixture of exponentials, for a flat tree.

    Each unit multiplies a convex combination of the layer before by exp(-rate * t), and psi is a
    convex combination of the last layer. It has no tail dependence.

    Args:
        weights: Any real vector of length ``ACNet.num_weights(widths)``. For each layer it holds
            the log rates, and then the logits by which each unit of the next layer mixes them.
        widths: The number of units in each layer.

    >>> ACNet.num_weights((3, 2))
    13
    """

    arg_constraints = {"weights": constraints.real_vector}
    can_nest = False
    weights: Array

    def __init__(
        self,
        weights: ArrayLike,
        widths: Sequence[int] = (10, 10),
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.widths = tuple(widths)
        if np.shape(weights)[-1:] != (self.num_weights(widths),):
            raise ValueError(
                f"weights has the shape {np.shape(weights)}, but an ACNet of widths {self.widths} "
                f"has {self.num_weights(widths)} on its last axis. Use ACNet.num_weights(widths)."
            )
        super().__init__(weights, validate_args=validate_args)

    @staticmethod
    def num_weights(widths: Sequence[int] = (10, 10)) -> int:
        """The length of the weight vector."""
        if not widths or min(widths) < 1:
            raise ValueError(
                f"widths is {widths!r}. Give at least one layer, of at least one unit."
            )
        return sum(
            width * (1 + after) for width, after in zip(widths, (*widths[1:], 1), strict=True)
        )

    def psi(self, t: ArrayLike) -> Array:
        """The generator, falling from 1 at t = 0 to 0 at infinity."""
        rest, mixed = jnp.asarray(self.weights), jnp.ones(1)
        for width, after in zip(self.widths, (*self.widths[1:], 1), strict=True):
            log_rates, logits, rest = jnp.split(rest, [width, width * (1 + after)], axis=-1)
            units = jnp.exp(-jnp.exp(log_rates) * jnp.asarray(t)[..., None]) * mixed
            mixing = nn.softmax(logits.reshape(*logits.shape[:-1], after, width))
            mixed = jnp.einsum("...ij,...j->...i", mixing, units, precision="highest")
        return mixed[..., 0]

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.zeros(self.batch_shape), jnp.zeros(self.batch_shape)
