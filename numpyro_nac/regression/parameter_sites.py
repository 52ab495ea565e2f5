"""The parameters of a regression as NumPyro sites, with their default priors or the user's.

Each site holds its parameter in the data's own units, so that tables and priors are in those units
too. Samplers and optimisers work on an unconstrained scale, and that scale is standardised: 0 is a
typical value, and 1 is a moderate step. They therefore take the same path whatever the units are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints, transforms

from numpyro_nac.inference.model.replay import layers

PriorKind = Literal["normal", "lognormal", "gamma", "walk", "cutpoints", "weights", "nesting"]

# The degrees of freedom of the smoothing prior, and its scales at the start and for each step.
_WALK_DF, _WALK_START, _WALK_STEP = 6.0, 1.0, 0.5


@dataclass(frozen=True)
class Parameter:
    """One site of the model, and its default prior.

    Attributes:
        name: The site's name.
        prior: The kind of default prior. A "walk" is the smoothing prior on a hazard's weights.
        centre: A typical value on the unconstrained scale, so a logarithm for a positive
            parameter. It has the site's shape.
        scale: The prior's standard deviation on that scale.
        step: The change on that scale which the sampler sees as 1.
        plate: The name of the plate of its first axis, if it has one.
    """

    name: str
    prior: PriorKind
    centre: np.ndarray
    scale: np.ndarray | float = 1.0
    step: np.ndarray | float = 1.0
    plate: str | None = None

    @property
    def support(self) -> constraints.Constraint:
        """The values that the parameter may take. For a vector, it is each entry's if it can be."""
        if self.prior == "cutpoints":
            return constraints.ordered_vector
        is_positive = self.prior in ("lognormal", "gamma", "walk")
        return constraints.positive if is_positive else constraints.real

    def default_prior(self) -> dist.Distribution:
        """Return the default prior. A "nesting" one needs the tree, so ``Copula`` builds that."""
        if self.prior == "lognormal":
            return dist.LogNormal(self.centre, self.scale)
        if self.prior == "gamma":  # Juárez and Steel's prior for Student's degrees of freedom
            return dist.Gamma(np.full(np.shape(self.centre), 2.0), 0.1)
        if self.prior == "walk":
            # A random walk whose step size has been integrated out, so that there is no funnel,
            # and no parameter that only the prior would use.
            size = self.centre.shape[-1]
            walk = np.tri(size) * np.r_[_WALK_START, np.full(size - 1, _WALK_STEP)]
            logs = dist.MultivariateStudentT(_WALK_DF, self.centre, walk)
            return dist.TransformedDistribution(logs, transforms.ExpTransform())
        normal = dist.Normal(self.centre, self.scale)
        if self.prior == "cutpoints":
            return dist.TransformedDistribution(normal.to_event(1), transforms.OrderedTransform())
        return normal.to_event(1) if self.prior == "weights" else normal

    def describe_prior(self) -> str:
        """Return the default prior in words and numbers, for printing."""
        centre, scale = numbers_text(self.centre), numbers_text(self.scale)
        return {
            "normal": f"Normal({centre}, {scale})",
            "lognormal": f"LogNormal({centre}, {scale})",
            "gamma": "Gamma(2, 0.1)",
            "walk": f"the logs take a Student-t random walk (df {_WALK_DF:g}, first scale "
            f"{_WALK_START:g}, steps {_WALK_STEP:g}) around a constant hazard",
            "cutpoints": f"the first, then the logs of the gaps, are Normal({centre}, {scale})",
            "weights": "Normal(0, 1)",
            "nesting": "nesting_prior",
        }[self.prior]

    def shaped(self, prior: dist.Distribution) -> tuple[dist.Distribution, bool]:
        """Broadcast a prior to the site's shape, and say whether it goes inside the plate.

        A prior that is joint over the plate's axis does not.
        """
        shape = np.shape(self.centre)
        in_plate = self.plate is not None and prior.event_dim < len(shape)
        outer = shape[: max(len(shape) - prior.event_dim, 0)]
        sizes = zip(prior.batch_shape[::-1], outer[::-1], strict=False)
        is_too_large = len(prior.batch_shape) > len(outer) or any(a not in (1, b) for a, b in sizes)
        if is_too_large or outer + prior.event_shape != shape:
            raise ValueError(
                f"priors[{self.name!r}] has the shape {prior.shape()}, which does not broadcast to "
                f"that site's shape, {shape}."
            )
        prior = prior if prior.batch_shape == outer else prior.expand(outer)
        return prior.to_event(len(outer) - in_plate), in_plate

    def is_standardised_under(self, prior: dist.Distribution) -> bool:
        """Return whether a prior allows all the values that the default one does, and no others."""
        *_, base = layers(prior)
        # Such a class states its last transform's codomain, which may be wider than its support.
        if type(base).support is dist.TransformedDistribution.support:
            return False
        return self.prior != "nesting" and elementwise(prior.support) is self.support

    def sample(self, prior: dist.Distribution | None) -> Array:
        """Declare the site, under the user's prior if there is one, and return its value."""
        if isinstance(prior, dist.Delta):
            with self._plate(True):
                fixed = jnp.broadcast_to(jnp.asarray(prior.v, float), np.shape(self.centre))
                return numpyro.deterministic(self.name, fixed)
        is_standardised = prior is None or self.is_standardised_under(prior)
        prior, in_plate = self.shaped(self.default_prior() if prior is None else prior)
        if is_standardised:
            prior = Standardised(prior, StandardisedSupport(prior.support, self.centre, self.step))
        with self._plate(in_plate):
            return numpyro.sample(self.name, prior)

    def _plate(self, is_wanted: bool) -> contextlib.AbstractContextManager[Any]:
        if self.plate is None or not is_wanted:
            return contextlib.nullcontext()
        return numpyro.plate(self.plate, len(self.centre))


def over_outcomes(each: Sequence[Parameter]) -> Parameter:
    """Return one site in the plate of outcomes, in place of a like site for each outcome."""
    centre, scale, step = (
        np.stack([np.broadcast_to(getattr(x, field), np.shape(x.centre)) for x in each])
        for field in ("centre", "scale", "step")
    )
    return replace(each[0], centre=centre, scale=scale, step=step, plate="outcome")


def for_outcome(parameter: Parameter, outcome: object) -> Parameter:
    """Return a site for one outcome alone, named as its line in a fit's table would be."""
    return replace(parameter, name=f"{parameter.name}[{outcome}]")


def check_priors(
    priors: Mapping[str, Any] | None, parameters: Sequence[Parameter]
) -> dict[str, dist.Distribution]:
    """Return the user's priors as a dict, or raise if one does not suit its site."""
    if not isinstance(priors, Mapping | None):
        raise TypeError(f"priors is {priors!r:.80}. Pass a dict of distributions by site name.")
    sites = {parameter.name: parameter for parameter in parameters}
    for name, prior in (priors or {}).items():
        if name not in sites:
            raise ValueError(
                f"priors has an entry for {name!r}, which is not a site of the model. Its sites "
                f"are {', '.join(map(repr, sites))}."
            )
        if not isinstance(prior, dist.Distribution) or prior.support.is_discrete:
            raise TypeError(
                f"priors[{name!r}] is {prior!r:.80}. Pass a continuous NumPyro distribution, such "
                "as dist.Normal(0, 1), or dist.Delta(value) to fix the parameter."
            )
        site, support = sites[name], elementwise(prior.support)
        site.shaped(prior)
        if isinstance(prior, dist.Delta):
            is_inside = bool(np.all(site.support(np.broadcast_to(prior.v, np.shape(site.centre)))))
        elif site.support is constraints.positive:
            is_inside = bool(np.min(getattr(support, "lower_bound", -1)) >= 0)
        else:
            is_inside = site.support in (constraints.real, support)
        if not is_inside:
            rule = "positive" if site.support is constraints.positive else "an increasing vector"
            raise ValueError(f"The site {name!r} must be {rule}, but its prior is not.")
    return dict(priors or {})


def elementwise(support: constraints.Constraint) -> constraints.Constraint:
    """Return a support without the wrappers that only group its entries into an event."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def numbers_text(values: Any) -> str:
    """Return a number or an array with three digits. Equal entries are shown as one number."""
    array = np.asarray(values, float)
    if array.size and (array == array.flat[0]).all():
        return f"{float(f'{array.flat[0]:.3g}'):g}"
    return f"[{', '.join(map(numbers_text, array))}]"


class StandardisedSupport(constraints.Constraint):
    """The same set as ``base``, reached from the unconstrained scale by way of centre + step x."""

    def __init__(self, base: constraints.Constraint, centre: Any, step: Any) -> None:
        self.base, self.centre, self.step = base, centre, step

    @property
    def event_dim(self) -> int:
        return self.base.event_dim

    @property
    def lower_bound(self) -> float:
        """Each entry's least value, from which ``fit_mle`` chooses the scale of its interval."""
        return getattr(elementwise(self.base), "lower_bound", -np.inf)

    def __call__(self, value: Any) -> Any:
        return self.base(value)

    def feasible_like(self, prototype: Any) -> Array:
        return biject_to(self)(jnp.zeros_like(prototype))

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.base, self.centre, self.step), (("base", "centre", "step"), {})

    def __repr__(self) -> str:
        return repr(self.base)


@biject_to.register(StandardisedSupport)
def _onto_standardised(support: StandardisedSupport) -> transforms.Transform:
    shift = transforms.AffineTransform(support.centre, support.step)
    return transforms.ComposeTransform([shift, biject_to(support.base)])


class Standardised(dist.Distribution):
    """A prior with the density and the draws of ``base``, and a standardised support."""

    pytree_data_fields = ("base", "standardised")

    def __init__(self, base: dist.Distribution, standardised: StandardisedSupport) -> None:
        self.base, self.standardised = base, standardised
        super().__init__(base.batch_shape, base.event_shape)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> StandardisedSupport:
        return self.standardised

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.base.sample(key, sample_shape)

    def log_prob(self, value: Any) -> Array:
        return self.base.log_prob(value)
