"""The public base class ``Generator``, which turns a formula for psi into a copula family.

The class constructs and validates the parameters, offers the measures of dependence, and implements
``GeneratorProtocol`` numerically through ``custom``. Built-in families inherit from it too, and
replace the numerical methods with closed forms.
"""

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

# The most columns that may lie below a node other than the root. The node's polynomial crosses its
# edge through a square Bell table of that size, whose entries must stay within floating-point
# range.
MAX_GROUP_COLUMNS = 300

# For each value of nesting_order: the test of (parent, child), and its wording in an error message.
_ORDERS = {
    "increasing": (operator.le, "at least"),
    "decreasing": (operator.ge, "at most"),
    "equal": (operator.eq, "equal to"),
}


class Generator(GeneratorBatch):
    """The base class of Archimedean generators. Subclass it to define a family of your own.

    A generator is a function psi that falls from 1 at t = 0 to 0 at infinity. It defines the copula
    ``C(u) = psi(psi_inverse(u[0]) + psi_inverse(u[1]) + ...)``.

    A subclass needs two things. ``arg_constraints`` names the parameters, and gives the class its
    constructor, its validation and its structure as a JAX pytree. ``psi`` is the formula, written
    in ``jax.numpy`` for a scalar ``t`` and one node's parameters. Writing ``psi_inverse`` is
    optional.

    An instance may hold a batch of parameters. When it is used for a whole tree, the last batch
    axis runs over the tree's nodes.

    Args:
        *args: The parameters, in the order of ``arg_constraints``.
        validate_args: Pass ``False`` to skip the checks of the parameters and of the formula.
            Values that JAX is tracing are never checked here.
        **kwargs: The parameters, by name.

    Attributes:
        arg_constraints: A NumPyro constraint for each parameter, by name.
        nesting_order: How each parameter must move from a parent to its child: ``"increasing"``,
            ``"decreasing"`` or ``"equal"``. It is optional. Trees that break a declared order are
            refused.

    Raises:
        ValueError: If a parameter is out of range, the parameters do not broadcast, ``psi`` does
            not fall from 1 to 0, or ``psi_inverse`` does not invert it.
        TypeError: If the arguments do not match ``arg_constraints``, or JAX cannot trace ``psi``.
        NotImplementedError: If ``psi`` applies an operation to ``t`` that has no Taylor rule.

    Example:
        >>> import numpyro_nac as nac
        >>> from numpyro.distributions import constraints
        >>> class Power(nac.Generator):
        ...     arg_constraints = {"theta": constraints.positive}
        ...     nesting_order = {"theta": "increasing"}
        ...     def psi(self, t):
        ...         return (1 + t) ** (-1 / self.theta)
        >>> print(f"{Power(2.0).kendall_tau():.4f}")
        0.5000
    """

    nesting_order: ClassVar[Mapping[str, str]] = {}

    is_independence: ClassVar[bool] = False
    """Whether psi is e^-t, so that a node's cells and children are independent."""
    parameter_labels: Mapping[str, Labels] = {}
    """The row and column labels of the parameters that came as tables. The pytree omits them."""
    _validates: bool = False
    """Whether the constructor validated this object. The pytree omits this too."""
    uses_relative_t: ClassVar[bool] = False
    """Whether the family can measure each t relative to the sum of t at its node.

    At a huge theta, log t is huge too, and would cancel between the leaves and the root. Relative
    values avoid that. See ``ChainFamily.expand_relative``.
    """
    most_valid_columns: ClassVar[float] = np.inf
    """The largest number of columns for which psi makes a copula."""
    most_columns_as_root: ClassVar[int] = MAX_GROUP_COLUMNS
    """The most columns for which the likelihood is known to be accurate under this root."""
    can_nest: ClassVar[bool] = True
    """Whether the family may be used in a tree of more than one node."""
    prior_scales: ClassVar[Mapping[str, float]] = {}
    """For each parameter, the scale s by which ``nesting_prior`` relates it to Kendall's tau.

    1 - tau is proportional to 1 / (1 + distance / s), where the distance is measured from the end
    of the parameter's range at which dependence is weakest.
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Register each new family as a JAX pytree, and check its ``nesting_order``."""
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
        """Evaluate the generator, which falls from 1 at t = 0 to 0 at infinity.

        A family of your own must define this method, for a scalar ``t`` and one node's parameters.
        The built-in families also take arrays.

        Args:
            t: A number that is at least 0.

        Returns:
            psi(t), between 0 and 1.

        Raises:
            NotImplementedError: If the subclass has not defined it.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.Clayton(2.0).psi(3.0):.4f}")
            0.5000
        """
        raise NotImplementedError(f"{type(self).__name__} must define psi(self, t).")

    def psi_inverse(self, u: ArrayLike) -> Array:
        """Find the t at which psi(t) = u.

        For a family of your own this is a numerical search, unless you override it with a formula.

        Args:
            u: Probabilities, which broadcast against the parameters.

        Returns:
            The values of t: 0 at u = 1, and inf at u = 0. The result is NaN if u is outside [0, 1],
            or if the search fails.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.Clayton(2.0).psi_inverse(0.5):.4f}")
            3.0000
        """
        u = jnp.asarray(u, float)
        is_inside = (u > 0) & (u < 1)
        log_t, _ = self.invert_level(Level.from_log(jnp.log(jnp.where(is_inside, u, 0.5))))
        return jnp.select([is_inside, u == 1, u == 0], [jnp.exp(log_t), 0.0, jnp.inf], jnp.nan)

    def kendall_tau(self) -> Array:
        """Compute Kendall's tau between two columns that this generator couples.

        It comes from a closed form if the family has one, and otherwise from quadrature.

        Returns:
            An array of shape ``batch_shape``. It is NaN where a formula cannot be evaluated over
            enough of its range.

        Raises:
            ValueError: If the family is your own, and its psi is not convex.

        Example:
            >>> import numpyro_nac as nac
            >>> print(nac.Clayton([2.0, 6.0]).kendall_tau())
            [0.5  0.75]
        """
        self._refuse_concave()
        return measures.kendall_tau(self)

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the coefficients of lower and upper tail dependence.

        The lower coefficient is the limit of P(V <= u | U <= u) as u falls to 0, for two of the
        copula's columns U and V. The upper one is the limit of P(V > u | U > u) as u rises to 1.
        Without a closed form they are read off far into each tail, and so are approximate if a
        limit is approached slowly.

        Returns:
            The pair ``(lower, upper)``, each of shape ``batch_shape``.

        Raises:
            ValueError: If the family is your own, and its psi is not convex.

        Example:
            >>> import numpyro_nac as nac
            >>> lower, upper = nac.Clayton(1.0).tail_dependence()
            >>> print(f"{lower:.2f} {upper:.2f}")
            0.50 0.00
        """
        self._refuse_concave()
        return measures.tail_dependence(self)

    @classmethod
    def from_tau(cls, tau: ArrayLike) -> Self:
        """Build the member of a one-parameter family that has a given Kendall's tau.

        Args:
            tau: Kendall's tau. An array gives a batch of generators.

        Returns:
            An instance of the family. If ``tau`` is traced and out of reach, its parameter is NaN.

        Raises:
            TypeError: If the family does not have exactly one scalar parameter.
            ValueError: If no member of the family has this tau, or its psi is not convex.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.Gumbel.from_tau(0.5).theta:.4f}")
            2.0000
        """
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

    # The methods below are for the likelihood and the samplers. They implement GeneratorProtocol
    # from the formula for psi.

    @property
    def has_inverse(self) -> bool:
        """Whether the subclass has overridden ``psi_inverse`` with a formula."""
        return type(self).psi_inverse is not Generator.psi_inverse

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        """Return log t and log |dt/du| for t = psi^-1(u), by a search on the formula."""
        return formula.invert(self, level, formula.least_loglog(self.with_noise(False)))

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Return log psi(t) and the series of -psi', by Taylor mode on the formula."""
        log_psi, slope = formula.expand_root(self, log_t, order)
        return log_psi, (slope,)

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        """Return log(-log psi(t)) and the series of the hazard's derivative, by Taylor mode."""
        log_hazard, slope = formula.expand_hazard(self, log_t, order)
        return log_hazard, (slope,)

    def loglog_psi(self, log_t: Array) -> Array:
        """Return log(-log psi(t)), which converts a value of t back to a level."""
        return self.expand_hazard(log_t, 0)[0]

    def sum_leaves_twice(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> list[tuple[NodeValues, RowValues]]:
        """Invert the leaves' levels and sum them by node, both without and with added noise.

        The likelihood calls this when it has to estimate its own rounding error. Each of the two
        results is a pair, as from ``sum_inverted``. This generator holds parameters for each node,
        ``leaves`` says which node owns each leaf, and ``count`` is each node's number of observed
        leaves.
        """
        least = formula.least_loglog(self)
        least = leaves.spread(least) if self.arg_constraints else least
        both = formula.invert_twice(
            jax.tree.map(leaves.spread, self), fill_absent_levels(level), least
        )
        return [sum_inverted(leaves, level, observed, *inverted) for inverted in both]

    @classmethod
    def parameter_from_tau(cls, tau: Array) -> Array:
        """Return the parameter that gives this Kendall's tau, or NaN. ``from_tau`` wraps this."""
        return _search_for_tau(cls, jnp.asarray(tau))

    def requirements(self, is_pair: bool) -> list[Requirement]:
        """Require finite parameters that meet their constraints, and a formula with valid ends."""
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
        """Return the conditions that ``nesting_order`` puts on the edge from ``parent``."""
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
        """Raise if the constructor was given faulty parameters, or the formula is unusable.

        Shapes and the formula's operations are always checked. Values are checked only if they are
        concrete.
        """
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
        """Raise if a user's psi is not convex, since it then has no tau or tail dependence."""
        if self._validates and not self.is_exact and is_concrete(self):
            text = "psi must be convex, or it makes no copula"
            self._refuse_unless([Requirement(evaluate_now(formula.is_convex, self), text)])

    def _refuse_unless(self, requirements: list[Requirement]) -> None:
        """Raise a ``ValueError`` that names the first member to break one of the requirements."""
        for holds, text in requirements:
            index = first_index(~np.broadcast_to(holds, self.batch_shape))
            if index is not None:
                where = f" at index {list(index)} (node {index[-1]})" if index else ""
                raise ValueError(f"{self.member(index)}{where} is not valid: {text}.")


@eager_jit(0)
def _parameter_from_tau(family: type[Generator], tau: Array) -> Array:
    """Run the family's ``parameter_from_tau`` as one compiled program, even outside ``jit``."""
    return family.parameter_from_tau(tau)


@partial(jax.jit, static_argnums=0)
def _search_for_tau(family: type[Generator], tau: Array) -> Array:
    """Search numerically for the value of a family's one parameter that gives this tau.

    The search runs over the unconstrained form of the parameter, and assumes that tau is monotone
    in it, in either direction. The result is NaN if no value reaches the tau.
    """
    (constraint,) = family.arg_constraints.values()

    def tau_at(x: Array) -> Array:
        """Return Kendall's tau at this unconstrained value of the parameter."""
        return family(biject_to(constraint)(x), validate_args=False).kendall_tau()

    first, second = tau_at(jnp.array([0.5, 1.0]))
    sign = jnp.sign(second - first)
    x = solve_increasing(lambda x: sign * (tau_at(x) - tau), jnp.full_like(tau, 0.5))
    is_found = jnp.abs(tau_at(x) - tau) < jnp.finfo(tau.dtype).eps ** 0.5
    return jnp.where(is_found, biject_to(constraint)(x), jnp.nan)


def fill_absent_levels(level: Level) -> Level:
    """Replace each level of exactly 1 with 1/e, so that inverting it gives no NaN or inf.

    A level of 1, whose ``loglog`` is -inf, marks a cell that adds nothing to its node's t, such as
    a missing one. The caller must leave the results for those cells out of its sums.
    """
    is_absent = level.loglog == -jnp.inf
    return Level(jnp.where(is_absent, -1.0, level.log), jnp.where(is_absent, 0.0, level.loglog))


def sum_inverted(
    leaves: Segments,
    level: Level,
    observed: LeafValues,
    log_t: LeafValues,
    log_slope: LeafValues,
) -> tuple[NodeValues, RowValues]:
    """Add up the leaves' values of t by node, and their log Jacobians by row.

    ``log_t`` and ``log_slope`` are log t and log |dt/du| for each leaf. The results are the log of
    each node's sum of t, leaving out the leaves whose level is 1, and each row's sum of log |dt/du|
    over its observed leaves.
    """
    return (
        leaves.log_sum(jnp.where(level.loglog == -jnp.inf, -jnp.inf, log_t)),
        jnp.sum(jnp.where(observed, log_slope, 0.0), axis=0),
    )
