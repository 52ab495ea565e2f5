"""What all public functions of the form ``function(fit, *model_args, **keywords)`` do first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from numpyro.infer import MCMC, SVI

from numpyro_nac.distributions.joint_distribution import JointDistribution
from numpyro_nac.inference.mle import MLEFit
from numpyro_nac.inference.model.argument_arrays import gather_shards, widen_floats
from numpyro_nac.inference.model.call import check_keywords
from numpyro_nac.inference.posterior import Posterior
from numpyro_nac.inference.reading.float64_joints import keep_in_float64
from numpyro_nac.jax_utils.concrete import is_double

P = ParamSpec("P")
R = TypeVar("R")


def takes_fit(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function that takes a fit, and then the arguments of the fit's model.

    The decorated function refuses a keyword that both it and the model have. Given one of our own
    fits, it computes in float64 as the fit did, and outside any device mesh, because such a fit
    remembers its data as ordinary arrays. A distribution that it then returns stays in float64.
    NumPyro's fits are read in the program's own precision, in which they were made.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        fit = args[0] if args else None
        check_keywords(function, _model_of(fit), args[1:], kwargs)
        if not isinstance(fit, MLEFit | Posterior):
            return function(*args, **kwargs)
        with jax.enable_x64(True), jax.set_mesh(None):
            args, kwargs = widen_floats(gather_shards((args, kwargs)))
            result: Any = function(*args, **kwargs)
        would_be_rounded = isinstance(result, JointDistribution) and not is_double()
        return keep_in_float64(result) if would_be_rounded else result

    return wrapper


def _model_of(fit: Any) -> Any:
    """Return a fit's model, or None for anything that is no fit, which ``read_fit`` explains."""
    match fit:
        case MCMC():
            return getattr(fit.sampler, "model", None)
        case (SVI() as svi, _):
            return functools.partial(svi.model, **svi.static_kwargs)
        case (model, _) | object(model=model):
            return model
    return None
