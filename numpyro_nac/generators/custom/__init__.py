"""The numerical methods behind a family that a user defines by a formula for psi alone.

``evaluation`` runs the formula over a batch and in Taylor mode, ``inverse`` solves psi(t) = u,
``slopes`` gives the series that the likelihood needs, and ``checks`` catches faulty formulas.

A formula works on t itself and not on its log, so far into a tail it runs out of digits or of
floating-point range. Results are therefore compared with a second run that adds noise to each
operation, and come out as NaN rather than wrong.
"""

from numpyro_nac.generators.custom.checks import (
    has_right_ends,
    has_right_inverse,
    is_convex,
    refuse_unsupported,
)
from numpyro_nac.generators.custom.evaluation import psi_terms
from numpyro_nac.generators.custom.inverse import (
    invert,
    invert_twice,
    invert_unchecked,
    least_loglog,
)
from numpyro_nac.generators.custom.slopes import expand_hazard, expand_root, expand_small_gap

__all__ = [
    "expand_hazard",
    "expand_root",
    "expand_small_gap",
    "has_right_ends",
    "has_right_inverse",
    "invert",
    "invert_twice",
    "invert_unchecked",
    "is_convex",
    "least_loglog",
    "psi_terms",
    "refuse_unsupported",
]
