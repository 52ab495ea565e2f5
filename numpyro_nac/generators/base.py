"""A generator's parameters, and the protocol for one that is given as a formula."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import biject_to

from numpyro_nac.arrays.labels import Labels, read_labels
from numpyro_nac.generators import custom as formula
from numpyro_nac.generators import measures
from numpyro_nac.generators.batching import GeneratorBatch
from numpyro_nac.generators.protocol import Expansion, Requirement
from numpyro_nac.jax_utils.concrete import (
    as_float_array,
    evaluate_now,
    first_index,
    is_concrete,
)
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.kernel.shapes import LeafValues, NodeValues, RowValues
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.numerics.solve import solve_increasing

# A group crosses an edge, by a table of its size squared whose entries must stay in range.
MAX_GROUP_COLUMNS = 300

_ORDERS = {
    "increasing": (operator.le, "at least"),
    "decreasing": (operator.ge, "at most"),
    "equal": (operator.eq, "equal to"),
}


class Generator(GeneratorBatch):
    """An Archimedean generator psi, with a batch of parameters.

    In a tree, the last batch axis runs over the nodes. To define a family, subclass this with
    ``arg_constraints``, which gives the constructor, the pytree structure and the validation, and
    with ``psi``, written for a scalar ``t`` and one node's parameters. ``psi_inverse`` is optional.

    Attributes:
        nesting_order: How each parameter must move from a parent to its child: ``"increasing"``,
            ``"decreasing"`` or ``"equal"``. Trees that break a declared order are refused.

    >>> from numpyro.distributions import constraints
    >>> class Power(Generator):
    ...     arg_constraints = {"theta": constraints.positive}
    ...     nesting_order = {"theta": "increasing"}
    ...     def psi(self, t):
    ...         return (1 + t) ** (-1 / self.theta)
    >>> round(float(Power(2.0).kendall_tau()), 6)
    0.5
    """

    nesting_order: ClassVar[Mapping[str, str]] = {}

    is_independence: ClassVar[bool] = False
    """Whether psi is e^-t, so that a node's cells and children are independent."""
    parameter_labels: Mapping[str, Labels] = {}
    """By parameter, its table's labels. They are no part of the pytree."""
    _validates: bool = False
    """Whether its constructor validated it. This is no part of the pytree either."""
    uses_relative_t: ClassVar[bool] = False
    """Whether each t can be held as its share, t over its node's sum, so no huge log t cancels."""
    most_valid_columns: ClassVar[float] = np.inf
    """Past this, psi makes no copula."""
    most_columns_as_root: ClassVar[int] = MAX_GROUP_COLUMNS
    """Up to this, the likelihood is known to keep its range and its digits."""
    can_nest: ClassVar[bool] = True
    prior_scales: ClassVar[Mapping[str, float]] = {}
    """By parameter, the s for which 1 - tau falls as 1 / (1 + distance from the weak end / s)."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node(cls, cls.tree_flatten, cls.tree_unflatten)
        order = cls.nesting_order
        if order and not (
            isinstance(order, Mapping)
            and order.keys() == cls.arg_constraints.keys()
            and set(order.values()) <= _ORDERS.keys()
        ):
            raise TypeError(
                f"{cls.__name__}.nesting_order is {order!r}. Map each of "
                f"{list(cls.arg_constraints)} to one of {list(_ORDERS)}."
            )

    def __init__(self, *args: Any, validate_args: bool | None = None, **kwargs: Any) -> None:
        family, kind = type(self).__name__, inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(n, kind) for n in self.arg_constraints])
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"Call it as {family}{signature}: {error}.") from None
        for name, value in given.items():
            setattr(self, name, as_float_array(value, f"{family}'s {name}"))
        self.parameter_labels = {
            f"{family}'s {name}": read_labels(value) for name, value in given.items()
        }
        self._validates = validate_args is not False
        if self._validates:
            self._validate()

    def psi(self, t: ArrayLike) -> Array:
        """The generator, falling from 1 at t = 0 to 0 at infinity."""
        raise NotImplementedError(f"{type(self).__name__} must define psi(self, t).")

    def psi_inverse(self, u: ArrayLike) -> Array:
        """The t at which psi(t) = u; NaN if it cannot be found."""
        u = jnp.asarray(u, float)
        is_inside = (u > 0) & (u < 1)
        log_t, _ = self.invert_level(Level.from_log(jnp.log(jnp.where(is_inside, u, 0.5))))
        return jnp.select([is_inside, u == 1, u == 0], [jnp.exp(log_t), 0.0, jnp.inf], jnp.nan)

    def kendall_tau(self) -> Array:
        """Kendall's tau of two columns that this generator couples."""
        self._refuse_concave()
        return measures.kendall_tau(self)

    def tail_dependence(self) -> tuple[Array, Array]:
        """The coefficients of lower and of upper tail dependence."""
        self._refuse_concave()
        return measures.tail_dependence(self)

    @classmethod
    def from_tau(cls, tau: ArrayLike) -> Self:
        """The member of a family with one parameter that has this Kendall's tau."""
        if [constraint.event_dim for constraint in cls.arg_constraints.values()] != [0]:
            raise TypeError(
                f"Kendall's tau sets one number, but {cls.__name__} has the parameters "
                f"{list(cls.arg_constraints)}. Pass them to {cls.__name__}(...) instead."
            )
        value = as_float_array(tau, "tau")
        parameter = evaluate_now(lambda tau: _parameter_from_tau(cls, tau), value)
        if is_concrete(parameter) and (index := first_index(np.isnan(parameter))) is not None:
            raise ValueError(
                f"No {cls.__name__} copula has tau = {np.asarray(value)[index]}. Choose a tau "
                f"{getattr(cls, 'tau_range', None) or 'that it reaches'}, or another family."
            )
        generator = cls(parameter)
        generator._refuse_concave()
        return generator

    def __repr__(self) -> str:
        with np.printoptions(threshold=12):
            values = ", ".join(f"{name}={getattr(self, name)}" for name in self.arg_constraints)
        return f"{type(self).__name__}({values})"

    # The protocol, and what the likelihood derives from it.

    @property
    def has_inverse(self) -> bool:
        return type(self).psi_inverse is not Generator.psi_inverse

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        return formula.invert(self, level, formula.least_loglog(self.with_noise(False)))

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        log_psi, slope = formula.expand_root(self, log_t, order)
        return log_psi, (slope,)

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        log_hazard, slope = formula.expand_hazard(self, log_t, order)
        return log_hazard, (slope,)

    def loglog_psi(self, log_t: Array) -> Array:
        """log(-log psi) at t."""
        return self.expand_hazard(log_t, 0)[0]

    def sum_leaves_twice(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> list[tuple[NodeValues, RowValues]]:
        """The log of each node's sum of t over its leaves, and the observed ones' log |dt/du|.

        They come once as they are, and once roughened. The parameters are for each node.
        """
        least = formula.least_loglog(self)
        least = leaves.spread(least) if self.arg_constraints else least
        both = formula.invert_twice(
            jax.tree.map(leaves.spread, self), fill_absent_levels(level), least
        )
        return [sum_inverted(leaves, level, observed, *inverted) for inverted in both]

    @classmethod
    def parameter_from_tau(cls, tau: Array) -> Array:
        return _search_for_tau(cls, jnp.asarray(tau))

    def requirements(self, is_pair: bool) -> list[Requirement]:
        requirements = []
        for name, constraint in self.arg_constraints.items():
            value = getattr(self, name)
            is_finite = jnp.isfinite(value).all(axis=tuple(range(-constraint.event_dim, 0)))
            text = f"{name} must be finite and meet the constraint {constraint}"
            requirements.append(Requirement(constraint(value) & is_finite, text))
        if not self.is_exact:
            starts_at_one, ends_at_zero = formula.has_right_ends(self)
            requirements.append(Requirement(starts_at_one, "psi(0) must be 1"))
            requirements.append(Requirement(ends_at_zero, "psi(t) must fall to 0 as t grows"))
        return requirements

    def order_requirements(self, parent: Self) -> list[Requirement]:
        """The family's declared order, on the edge from ``parent`` down to this generator."""
        requirements = []
        for name, order in self.nesting_order.items():
            compare, words = _ORDERS[order]
            holds = compare(getattr(parent, name), getattr(self, name))
            holds = holds.all(axis=tuple(range(-self.arg_constraints[name].event_dim, 0)))
            requirements.append(
                Requirement(holds, f"a child's {name} must be {words} its parent's")
            )
        return requirements

    def _validate(self) -> None:
        family, shapes = type(self).__name__, self.parameter_batch_shapes()
        try:
            np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise ValueError(
                f"{family}'s parameters have the shapes {shapes}. Make them broadcast together."
            ) from None
        if not self.is_exact:
            formula.refuse_unsupported(self)
        if not is_concrete(self):
            return
        requirements = evaluate_now(self.requirements, True)
        if self.has_inverse:
            text = "psi_inverse must be the inverse of psi. Correct it, or leave it out"
            requirements.append(Requirement(evaluate_now(formula.has_right_inverse, self), text))
        self._refuse_unless(requirements)

    def _refuse_concave(self) -> None:
        """Raise before measuring a formula that is no generator, and so has no tau and no tails."""
        if self._validates and not self.is_exact and is_concrete(self):
            text = "psi must be convex, or it makes no copula"
            self._refuse_unless([Requirement(evaluate_now(formula.is_convex, self), text)])

    def _refuse_unless(self, requirements: list[Requirement]) -> None:
        for holds, text in requirements:
            index = first_index(~np.broadcast_to(holds, self.batch_shape))
            if index is not None:
                where = f" at index {list(index)} (node {index[-1]})" if index else ""
                raise ValueError(f"{self.member(index)}{where} is not valid: {text}.")


@eager_jit(0)
def _parameter_from_tau(family: type[Generator], tau: Array) -> Array:
    return family.parameter_from_tau(tau)


@partial(jax.jit, static_argnums=0)
def _search_for_tau(family: type[Generator], tau: Array) -> Array:
    """The one parameter at which the family has this tau; NaN if there is none."""
    (constraint,) = family.arg_constraints.values()

    def tau_at(x: Array) -> Array:
        return family(biject_to(constraint)(x), validate_args=False).kendall_tau()

    first, second = tau_at(jnp.array([0.5, 1.0]))
    sign = jnp.sign(second - first)
    x = solve_increasing(lambda x: sign * (tau_at(x) - tau), jnp.full_like(tau, 0.5))
    is_found = jnp.abs(tau_at(x) - tau) < jnp.finfo(tau.dtype).eps ** 0.5
    return jnp.where(is_found, biject_to(constraint)(x), jnp.nan)


def fill_absent_levels(level: Level) -> Level:
    """The cells' levels, with a harmless stand-in for those that are left out."""
    is_absent = level.loglog == -jnp.inf
    return Level(jnp.where(is_absent, -1.0, level.log), jnp.where(is_absent, 0.0, level.loglog))


def sum_inverted(
    leaves: Segments,
    level: Level,
    observed: LeafValues,
    log_t: LeafValues,
    log_slope: LeafValues,
) -> tuple[NodeValues, RowValues]:
    """Each node's log sum of t, and each row's sum of log |dt/du| over its observed leaves."""
    return (
        leaves.log_sum(jnp.where(level.loglog == -jnp.inf, -jnp.inf, log_t)),
        jnp.sum(jnp.where(observed, log_slope, 0.0), axis=0),
    )
