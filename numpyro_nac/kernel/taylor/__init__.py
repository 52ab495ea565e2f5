"""Taylor-mode differentiation of a user's JAX function, to any order.

``expansions`` has the entry points. They trace the function, and ``interpreter`` runs the trace on
the series of ``algebra`` and the extended values of ``numbers``.

``jax.experimental.jet`` would not do: it lacks several common operations, loses the digits of
``log1p`` and ``expm1`` near 0, and unrolls its recurrences, so that order 50 does not compile.
"""

from numpyro_nac.kernel.taylor.expansions import differentiate_log, expand, expand_log
from numpyro_nac.kernel.taylor.interpreter import UnsupportedOperationError

__all__ = ["UnsupportedOperationError", "differentiate_log", "expand", "expand_log"]
