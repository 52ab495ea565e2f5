"""ACNet: a generator that is a deep mixture of exponentials, for a tree of one node."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, nn
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Generator


class ACNet(Generator):
    """The neural generator of Ling, Fang and Kolter (2020), for a flat tree.

    Each unit multiplies a convex combination of the previous layer by ``exp(-rate * t)``, and psi
    is a convex combination of the last layer. So psi is a mixture of exponentials, and has no tail
    dependence. It does not nest; for a nested tree, use ``NeuralFamily``.

    Args:
        weights: Any real vector of length ``ACNet.num_weights(widths)``. For each layer it holds
            the log rates, and then the logits by which each unit of the next layer mixes this one.
        widths: The number of units in each layer.
        validate_args: Pass ``False`` to skip the check that the weights are finite and give a
            generator.

    Raises:
        ValueError: If ``weights`` has the wrong length or is not finite, or ``widths`` has no layer
            or an empty one.

    Example:
        >>> import numpy as np
        >>> import numpyro_nac as nac
        >>> network = nac.ACNet(np.zeros(nac.ACNet.num_weights((2,))), widths=(2,))
        >>> print(f"{network.psi(1.0):.4f}")
        0.3679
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
        """Count the weights that a network with these layers takes.

        Args:
            widths: The number of units in each layer.

        Returns:
            The length of the weight vector.

        Raises:
            ValueError: If there is no layer, or a layer has no units.

        Example:
            >>> import numpyro_nac as nac
            >>> nac.ACNet.num_weights((3, 2))
            13
        """
        if not widths or min(widths) < 1:
            raise ValueError(
                f"widths is {widths!r}. Give at least one layer, of at least one unit."
            )
        return sum(
            width * (1 + after) for width, after in zip(widths, (*widths[1:], 1), strict=True)
        )

    def psi(self, t: ArrayLike) -> Array:
        """Evaluate the generator, which falls from 1 at t = 0 to 0 at infinity.

        Args:
            t: Numbers that are at least 0, which broadcast against the batch of weights.

        Returns:
            psi(t), between 0 and 1.

        Example:
            >>> import numpy as np
            >>> import numpyro_nac as nac
            >>> print(f"{nac.ACNet(np.zeros(4), widths=(2,)).psi(2.0):.4f}")
            0.1353
        """
        rest, mixed = jnp.asarray(self.weights), jnp.ones(1)
        for width, after in zip(self.widths, (*self.widths[1:], 1), strict=True):
            log_rates, logits, rest = jnp.split(rest, [width, width * (1 + after)], axis=-1)
            units = jnp.exp(-jnp.exp(log_rates) * jnp.asarray(t)[..., None]) * mixed
            mixing = nn.softmax(logits.reshape(*logits.shape[:-1], after, width))
            mixed = jnp.einsum("...ij,...j->...i", mixing, units, precision="highest")
        return mixed[..., 0]

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the coefficients of lower and upper tail dependence.

        Returns:
            The pair ``(lower, upper)``, which is 0 and 0 for any weights.

        Example:
            >>> import numpyro_nac as nac
            >>> lower, upper = nac.ACNet([0.0, 1.0, 0.0, 0.0], widths=(2,)).tail_dependence()
            >>> print(f"{lower:.4f} {upper:.4f}")
            0.0000 0.0000
        """
        return jnp.zeros(self.batch_shape), jnp.zeros(self.batch_shape)
