"""What can be learned about a continuous margin without any data.

``check_margin`` decides whether a distribution can be a margin, ``support_bounds`` finds the ends
of its support, and ``has_valid_parameters`` tests its parameters. All three look inside NumPyro's
wrappers: transforms, mixtures and truncations. Results stay concrete wherever their inputs are,
even under ``jit``, so that errors can be raised early.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms

from numpyro_nac.jax_utils.concrete import AnyArray, keep_concrete, where
from numpyro_nac.margins.classes import (
    TAIL_METHODS,
    is_custom,
    is_numpyro_transform,
    own_tails,
    owner,
)
from numpyro_nac.margins.hazard_protocol import HazardMargin

MIXTURES = (dist.MixtureSameFamily, dist.MixtureGeneral)
TRUNCATIONS = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
    dist.LeftTruncatedGamma,
    dist.RightTruncatedGamma,
    dist.TwoSidedTruncatedGamma,
)
CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
_WITH_BOUNDS = (dist.DoublyTruncatedPowerLaw, *TRUNCATIONS)
_WITH_ATOMS = (dist.Delta, dist.ZeroInflatedProbs, dist.HurdleProbs)
_STEP_NUMBERS = ("loc", "scale", "exponent")
_Bounds = tuple[Any, Any]

End = AnyArray | float
"""One end of a support, which may be infinite."""


def components(margin: dist.Distribution) -> list[dist.Distribution]:
    """Return the distributions directly inside a wrapper, or an empty list if it is not one."""
    if isinstance(margin, HazardMargin):
        return margin.bases
    if isinstance(margin, dist.MixtureGeneral):
        return margin.component_distributions
    if isinstance(margin, dist.MixtureSameFamily):
        return [margin.component_distribution]
    wrappers = (dist.ExpandedDistribution, dist.TransformedDistribution, *TRUNCATIONS)
    return [margin.base_dist] if isinstance(margin, wrappers) else []


def elementary_steps(chain: list[transforms.Transform]) -> list[transforms.Transform]:
    """Flatten a chain of transforms, by expanding each composition or inverse of a composition."""
    steps = []
    for step in chain:
        if is_numpyro_transform(step, transforms.ComposeTransform):
            steps += elementary_steps(step.parts)
        elif is_numpyro_transform(step.inv, transforms.ComposeTransform):
            steps += elementary_steps([part.inv for part in reversed(step.inv.parts)])
        else:
            steps.append(step)
    return steps


def direction(chain: list[transforms.Transform]) -> Any:
    """Return 1 where a chain of transforms is increasing, and -1 where it is decreasing."""
    with jax.ensure_compile_time_eval():
        return math.prod(keep_concrete(step.sign) for step in chain)


def check_margin(margin: object, label: str) -> None:
    """Raise unless ``margin`` is a continuous, univariate distribution whose tails can be found.

    ``label`` says in the error message where the user gave it.
    """
    if isinstance(margin, type) and issubclass(margin, dist.Distribution):
        name = margin.__name__
        raise TypeError(
            f"The class {name} was given as {label}; give an instance of it, {name}(...)."
        )
    if not isinstance(margin, dist.Distribution):
        kind = f"{type(margin).__module__}.{type(margin).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"An object of type {kind} was given as {label}; give a NumPyro distribution, such as "
            "numpyro.distributions.Weibull(scale, concentration)."
        )
    fault = _fault(margin)
    if fault:
        part, complaint = fault
        inside = "" if part is margin else f" (inside {type(margin).__name__})"
        raise ValueError(f"{type(part).__name__}{inside} cannot be {label}: {complaint}.")


def _fault(margin: dist.Distribution) -> tuple[dist.Distribution, str] | None:
    """Find the first part of a margin that makes it unusable, or return None if there is none.

    The result is that part, and a clause for the error message with the reason and the remedy.
    """
    if isinstance(margin, CENSORED):
        return margin, (
            "it is already censored; give the uncensored distribution, and mark the cells with "
            "right_censored, left_censored or interval_censored"
        )
    if isinstance(margin, dist.MaskedDistribution):
        return margin, "it is masked; drop .mask(...), and mark the cells to skip with missing"
    if margin.event_shape:
        return margin, (
            f"its event shape is {margin.event_shape}, but a margin is univariate; drop any "
            ".to_event(...), and let the last batch axis run over the columns"
        )
    if isinstance(margin, _WITH_ATOMS):
        return margin, "it has a point mass; give a continuous distribution, such as its base"
    has_own_tails = bool(own_tails(margin))
    if is_custom(margin, "log_prob") and not has_own_tails:
        owners = {name: owner(type(margin), name) for name in TAIL_METHODS}
        for name, cls in owners.items():
            if cls not in (None, dist.Distribution):
                return margin, (
                    f"it overrides log_prob but inherits a {name} that need not match; give it a "
                    "log_survival, log_cdf or cdf method of its own, or, if that one still holds, "
                    f"restate it in the class: {name} = {cls.__name__}.{name}"
                )
    elif components(margin) and not has_own_tails:
        fault = next(filter(None, map(_fault, components(margin))), None)
        return fault or _transform_fault(margin)
    support = _declared_support(margin)
    if support is None or constraints.is_dependent(support):
        return margin, "it declares no support; set one, such as support = constraints.positive"
    if support.is_discrete:
        return margin, (
            "it is discrete, and a discrete margin cannot be transformed, mixed or made a time's "
            "base; give it by itself, or give its probabilities to Categorical"
        )
    has_cdf = owner(type(margin), "cdf") not in (None, dist.Distribution)
    is_known = isinstance(margin, dist.Kumaraswamy) and not is_custom(margin, "log_prob")
    if not (has_own_tails or has_cdf or is_known):
        return margin, "it has no CDF; subclass it with a log_survival, log_cdf or cdf method"
    return None


def _transform_fault(margin: dist.Distribution) -> tuple[dist.Distribution, str] | None:
    """Find a transform that is not known to be monotone on its input, or return None.

    The tails of a transformed margin follow from its base's only if every step is monotone. The
    result has the same form as that of ``_fault``.
    """
    if not isinstance(margin, dist.TransformedDistribution):
        return None
    bounds = support_bounds(margin.base_dist)
    for step in elementary_steps(margin.transforms):
        name = type(step).__name__
        name = f"inverse {type(step.inv).__name__}" if name.startswith("_") else name
        if not _has_sign(step):
            return margin, (
                f"its {name} is not known to be monotone; give a monotone transform a sign "
                "property (1 or -1), or give the distribution a log_survival or log_cdf method"
            )
        fits = _fits_domain(step, bounds)
        if not isinstance(fits, Tracer) and not np.all(fits):
            return margin, (
                f"its {name} is monotone only on {step.domain}, but its input runs from "
                f"{bounds[0]} to {bounds[1]}; use a base distribution that stays in that domain"
            )
        bounds = _image(step, bounds)
    return None


def _has_sign(step: transforms.Transform) -> bool:
    """Return whether a transform declares, by its ``sign``, that it increases or decreases."""
    try:
        return direction([step]) is not None
    except NotImplementedError:
        return False


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select as ``where`` does, but return one side untouched if a concrete condition is uniform.

    An end of a support then stays concrete, even when the side that was not chosen is traced.
    """
    if not isinstance(condition, Tracer) and (np.all(condition) or not np.any(condition)):
        return if_true if np.all(condition) else if_false
    return where(condition, if_true, if_false)


def interior_point(low: ArrayLike, high: ArrayLike) -> Any:
    """Return a point strictly between two ends, either of which may be infinite.

    Callers evaluate a margin there in place of a value outside its support, to avoid NaN.
    """
    has_low, has_high = low != -math.inf, high != math.inf
    start, stop = _where(has_low, low, 0.0), _where(has_high, high, 0.0)
    # The step is |start| + 1, since 1 alone would be lost in rounding beside a large end.
    above = _where(has_high, (start + stop) / 2, start + abs(start) + 1)
    return _where(has_low, above, stop - abs(stop) - 1)


def _declared_support(margin: dist.Distribution) -> constraints.Constraint | None:
    """Return the margin's ``support``, rebuilt for Levy, which forgets it inside ``jit``."""
    return constraints.greater_than(margin.loc) if isinstance(margin, dist.Levy) else margin.support


def _ends(constraint: constraints.Constraint) -> _Bounds:
    """Return a constraint's lower and upper bounds, which are infinite where it has none."""
    low = getattr(constraint, "lower_bound", -math.inf)
    return keep_concrete(low), keep_concrete(getattr(constraint, "upper_bound", math.inf))


def _natural_ends(step: transforms.Transform) -> tuple[_Bounds, _Bounds]:
    """Return the ends of a transform's domain, and the ends of its codomain.

    For NumPyro's affine and exponential transforms these are the function's own, even if a narrower
    domain was declared.
    """
    line, half_line = (-math.inf, math.inf), (0.0, math.inf)
    if any(is_numpyro_transform(side, transforms.AffineTransform) for side in (step, step.inv)):
        return line, line
    if is_numpyro_transform(step, transforms.ExpTransform):
        return line, half_line
    return _ends(step.domain), _ends(step.codomain)


def _fits_domain(step: transforms.Transform, bounds: _Bounds) -> Any:
    """Return whether the interval ``bounds`` lies within the transform's domain."""
    (start, stop), _ = _natural_ends(step)
    # The test is negated so that a NaN end passes, and is left for the check of the parameters.
    return ((bounds[0] < start) | (bounds[1] > stop)) == np.False_


def _image(step: transforms.Transform, bounds: _Bounds) -> _Bounds:
    """Return the ends of the interval to which a monotone transform maps ``bounds``.

    An end that is also an end of the domain maps to an end of the codomain. It is never put through
    the transform, which may give NaN there.
    """
    domain, (bottom, top) = _natural_ends(step)
    is_open = [end == limit for end, limit in zip(bounds, domain, strict=True)]
    if not any(isinstance(flag, Tracer) or not np.all(flag) for flag in is_open):
        return bottom, top
    is_rising = direction([step]) > 0
    limits = _where(is_rising, bottom, top), _where(is_rising, top, bottom)
    with jax.ensure_compile_time_eval():
        first, last = (
            _where(flag, limit, keep_concrete(step(_where(flag, interior_point(*domain), end))))
            for flag, limit, end in zip(is_open, limits, bounds, strict=True)
        )
    return _where(is_rising, first, last), _where(is_rising, last, first)


def _hull(intervals: list[_Bounds]) -> _Bounds:
    """Return the smallest interval that contains all the given intervals."""
    low, high = intervals[0]
    for start, stop in intervals[1:]:
        low, high = _where(start < low, start, low), _where(stop > high, stop, high)
    return low, high


def _declared_bounds(margin: dist.Distribution) -> _Bounds:
    """Return the ends of ``margin.support``, which after a transform may be too wide."""
    return _ends(_declared_support(margin))


def support_bounds(margin: dist.Distribution) -> tuple[End, End]:
    """Return the lower and upper ends of a continuous margin's support, which may be infinite.

    They are worked out through any transforms, mixtures and truncations, since NumPyro's own
    ``support`` may be too wide. They are concrete unless they depend on traced parameters.
    """
    # Pareto and LogUniform declare their support exactly, and their transforms would make it
    # traced.
    if is_custom(margin, "log_prob") or isinstance(margin, dist.Pareto | dist.LogUniform):
        return _declared_bounds(margin)
    if isinstance(margin, dist.ExpandedDistribution):
        return support_bounds(margin.base_dist)
    if isinstance(margin, dist.MixtureGeneral):
        return _hull([support_bounds(part) for part in components(margin)])
    if isinstance(margin, dist.MixtureSameFamily):
        low, high = support_bounds(margin.component_distribution)
        return low.min(-1) if np.ndim(low) else low, high.max(-1) if np.ndim(high) else high  # type: ignore[union-attr]
    if isinstance(margin, dist.TransformedDistribution) and all(map(_has_sign, margin.transforms)):
        bounds = support_bounds(margin.base_dist)
        for step in elementary_steps(margin.transforms):
            bounds = _image(step, bounds)
        return bounds
    # A truncated Gamma's lower bound may lie below 0, where it cuts nothing off.
    if isinstance(margin, TRUNCATIONS):
        (low, high), floor = _declared_bounds(margin), support_bounds(margin.base_dist)[0]
        return low if floor == -math.inf else _where(low < floor, floor, low), high
    return _declared_bounds(margin)


def has_valid_parameters(margin: dist.Distribution) -> Array:
    """Return, for each member of the margin's batch, whether all its parameters are valid.

    A parameter must be finite and meet its constraint, and so must those of every distribution and
    transform inside the margin. The parameters may be traced.
    """
    checks = [has_valid_parameters(part) for part in components(margin)]
    if isinstance(margin, dist.MixtureSameFamily):
        checks = [jnp.atleast_1d(checks[0]).all(-1)]
    if isinstance(margin, MIXTURES):
        checks.append(has_valid_parameters(margin.mixing_distribution))
    if isinstance(margin, dist.CategoricalLogits):  # -inf rules a category out
        return jnp.less(margin.logits, jnp.inf).all(-1) & jnp.isfinite(margin.logits).any(-1)
    if isinstance(margin, dist.TransformedDistribution) and all(map(_has_sign, margin.transforms)):
        bounds = support_bounds(margin.base_dist)
        for step in elementary_steps(margin.transforms):
            checks += [abs(direction([step])) > 0, _fits_domain(step, bounds)]
            numbers = (vars(step) | vars(step.inv)).items()
            checks += [jnp.isfinite(v) for k, v in numbers if k in _STEP_NUMBERS and v is not None]
            bounds = _image(step, bounds)
    # A subclass that renames its parameters still has to meet its parents' constraints.
    inherited = [vars(cls).get("arg_constraints") for cls in reversed(type(margin).__mro__)]
    tables = [table for table in (*inherited, margin.arg_constraints) if isinstance(table, dict)]
    for name, constraint in {k: v for table in tables for k, v in table.items()}.items():
        if vars(margin).get(name) is None:
            continue
        value = jnp.asarray(vars(margin)[name])
        if isinstance(margin, _WITH_BOUNDS) and name in ("low", "high"):
            continue  # a bound may be infinite, so the two are checked together below
        if not constraints.is_dependent(constraint):
            event_axes = tuple(range(-constraint.event_dim, 0))
            checks.append(constraint(value) & jnp.isfinite(value).all(event_axes))
        else:
            checks.append(jnp.isfinite(value))
    if isinstance(margin, (dist.Uniform, *_WITH_BOUNDS)):
        checks.append(jnp.less(*support_bounds(margin)))
    if isinstance(margin, dist.DoublyTruncatedPowerLaw):  # x^alpha must have a finite integral
        checks.append(jnp.greater(margin.low, 0) | (margin.low == 0) & (margin.alpha > -1))
        checks.append(jnp.isfinite(margin.high) | (margin.alpha < -1))
    is_valid = jnp.asarray(True)
    for check in checks:
        is_valid &= _per_member(jnp.asarray(check), margin.batch_shape)
    return is_valid


def _per_member(check: Array, batch_shape: tuple[int, ...]) -> Array:
    """Reduce an elementwise check to one verdict for each member of the batch.

    This removes the trailing axes of a vector parameter, such as the rates of a piecewise hazard.
    """
    while check.ndim > len(batch_shape) or any(
        size not in (1, full)
        for size, full in zip(check.shape[::-1], batch_shape[::-1], strict=False)
    ):
        check = check.all(-1)
    return check
