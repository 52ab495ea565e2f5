"""What the likelihood needs of a generator, from its formula for psi alone.

A formula works on t itself, not on logs, so far into a tail it runs out of digits or of range.
Whatever is found here is checked against a roughened run, and is NaN rather than wrong.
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
