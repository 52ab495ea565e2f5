"""Nelsen's family 13."""

from typing import Self

from numpyro.distributions import constraints

from numpyro_nac.generators.family import OneParameterFamily, Range, ratio
from numpyro_nac.generators.links import ChainFamily, Link, shifted_power
from numpyro_nac.kernel.contraction import MOST_DEGREE


class Nelsen13(ChainFamily, OneParameterFamily):
    """psi(t) = exp(1 - (1 + t)^(1/theta)), for theta >= 1. It has no tail dependence.

    A flat pair takes any theta > 0; below 1 its dependence is negative.
    """

    arg_constraints = {"theta": constraints.positive}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    pair_range = Range(0.0)
    has_lower_tail = has_upper_tail = False
    most_columns_as_root = MOST_DEGREE

    # The lower end is -e^2 E_1(2), the limit as theta falls to 0.
    tau_range = Range(-0.361328, 1.0)

    def hazard_links(self) -> list[Link]:
        return [shifted_power(*ratio(1.0, self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        return [shifted_power(*ratio(parent.theta, self.theta))]
