"""The family whose frailty has an inverse Gaussian distribution."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.family import OneParameterFamily, Range
from numpyro_nac.generators.links import ChainFamily, Link, Shifted
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.kernel.polynomial import pad, times
from numpyro_nac.kernel.series import Series, binomial_coefficients
from numpyro_nac.numerics.logspace import log1p_product, softplus


class InverseGaussian(ChainFamily, OneParameterFamily):
    """The copula of an inverse Gaussian frailty, for weak or moderate dependence.

    Its generator is ``psi(t) = exp((1 - sqrt(1 + 2 theta^2 t)) / theta)``. It has no tail
    dependence, and Kendall's tau stays below 1/2. In a tree, a child's theta must be at least its
    parent's.

    Args:
        theta: The strength of dependence, which must be positive. For a whole tree, its last axis
            runs over the nodes.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.InverseGaussian(1.0).psi(1.5):.4f}")
        0.3679
    """

    arg_constraints = {"theta": constraints.positive}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(0.0)
    tau_range = Range(0.0, 0.5)
    has_lower_tail = has_upper_tail = False
    most_columns_as_root = MOST_DEGREE

    def hazard_links(self) -> list[Link]:
        """Return the one link of the hazard, (sqrt(1 + 2 theta^2 t) - 1) / theta."""
        return [Shifted(-jnp.log(2 * self.theta), 0.5, 0.5, self._log_scale)]

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        """Expand the edge from a parent of this family, which is a sum and not a chain of links."""
        # With R = sqrt(1 + 2 theta^2 t): h = t (1 + 2 gain / (R + 1)), and h' = 1 + gain / R.
        gain, log_base = (
            (self.theta - parent.theta) / parent.theta,
            softplus(log_t - self._log_scale),
        )
        log_h = log_t + log1p_product(2 * gain, -softplus(log_base / 2))[0]
        log_slope, fraction = log1p_product(gain, -log_base / 2)
        binomial = binomial_coefficients(jnp.full((1,) * fraction.ndim, 0.5, fraction.dtype), order)
        terms = pad(times(fraction, binomial)[1:], 1, 0, 1.0)
        return log_h, (Series(log_slope, self._log_scale + log_base, terms),)

    @property
    def _log_scale(self) -> Array:
        """The log of 1 / (2 theta^2), the scale by which the hazard's link divides t."""
        return -jnp.log(2 * self.theta) - jnp.log(self.theta)
