"""Baseline hazards of any shape: constant on pieces, or a sum of M-splines."""

from numbers import Integral

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.jax_utils.concrete import AnyArray, array_module, keep_concrete
from numpyro_nac.margins.times import arguments
from numpyro_nac.margins.times.pieces import Pieces
from numpyro_nac.margins.times.time_margin import TimeMargin


class _Baseline(TimeMargin):
    support = constraints.positive

    def _pieces(self) -> Pieces:
        raise NotImplementedError

    def log_hazards(self, time: Array) -> tuple[Array, Array]:
        return self._pieces().log_hazards(time)

    def time_at(self, log_cumulative: Array) -> Array:
        return self._pieces().time_at(log_cumulative)


class PiecewiseExponential(_Baseline):
    """A time whose hazard is ``rates[..., j]`` on (``breaks[j - 1]``, ``breaks[j]``].

    The first piece starts at 0 and the last has no end, so there is one more rate than breaks.
    Leading axes of both are batch axes.

    >>> margin = PiecewiseExponential([1.0, 3.0], [0.5, 0.25, 0.1])
    >>> print(f"{margin.log_survival(4.0):.2f}")
    -1.10
    """

    arg_constraints = {"breaks": arguments.BREAKS, "rates": arguments.POSITIVE_VECTOR}
    reparametrized_params = ["breaks", "rates"]
    ranges = {"rates": "positive and finite"}

    def __init__(
        self, breaks: ArrayLike, rates: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        name = type(self).__name__
        self.breaks = arguments.as_vectors(breaks, f"{name}'s breaks")
        self.rates = arguments.as_vectors(rates, f"{name}'s rates")
        arguments.refuse_disorder(self.breaks, f"{name}'s breaks", from_zero=False)
        count = self.breaks.shape[-1]
        if self.rates.shape[-1] != count + 1:
            raise ValueError(
                f"{name} needs one more rate than breaks, so {count + 1} rates for {count} breaks, "
                f"but the last axis of rates has {self.rates.shape[-1]}."
            )
        shapes = {"breaks": self.breaks.shape[:-1], "rates": self.rates.shape[:-1]}
        super().__init__(arguments.joint_batch_shape(name, **shapes), validate_args=validate_args)

    def _pieces(self) -> Pieces:
        xp = array_module(self.breaks)
        starts = xp.concatenate(
            [xp.zeros((*self.breaks.shape[:-1], 1)), keep_concrete(self.breaks)], -1
        )
        return Pieces(starts, jnp.asarray(self.rates, float)[..., None])


class SplineHazard(_Baseline):
    """A time whose hazard is Σ ``weights[..., j]`` M_j(t), for M-splines on ``knots``.

    Each M-spline integrates to 1, so the weights sum to the cumulative hazard at the last knot.
    The knots start at 0 and include both ends, and there are ``len(knots) + degree - 1`` positive
    weights. Past the last knot the hazard keeps its value there. Leading axes of both are batch
    axes.

    >>> margin = SplineHazard([0.0, 2.0, 5.0], [0.1, 0.3, 0.2, 0.2, 0.1])
    >>> print(f"{margin.log_survival(5.0):.2f}")
    -0.90
    """

    arg_constraints = {"knots": arguments.KNOTS, "weights": arguments.POSITIVE_VECTOR}
    reparametrized_params = ["knots", "weights"]
    pytree_aux_fields = ("degree",)
    ranges = {"weights": "positive and finite"}

    def __init__(
        self,
        knots: ArrayLike,
        weights: ArrayLike,
        degree: int = 3,
        *,
        validate_args: bool | None = None,
    ) -> None:
        name = type(self).__name__
        if isinstance(degree, bool) or not isinstance(degree, Integral) or degree < 0:
            raise ValueError(f"{name}'s degree must be a whole number from 0, but is {degree!r}.")
        self.degree: int = int(degree)
        self.knots: AnyArray = arguments.as_vectors(knots, f"{name}'s knots")
        self.weights: AnyArray = arguments.as_vectors(weights, f"{name}'s weights")
        count = self.knots.shape[-1]
        if count < 2:
            raise ValueError(f"{name}'s knots include both ends, so it needs at least 2 of them.")
        arguments.refuse_disorder(self.knots, f"{name}'s knots", from_zero=True)
        if self.weights.shape[-1] != count + degree - 1:
            raise ValueError(
                f"{name} needs len(knots) + degree - 1 = {count + degree - 1} weights for {count} "
                f"knots and degree {degree}, but the last axis of weights has "
                f"{self.weights.shape[-1]}."
            )
        shapes = {"knots": self.knots.shape[:-1], "weights": self.weights.shape[:-1]}
        super().__init__(arguments.joint_batch_shape(name, **shapes), validate_args=validate_args)

    def _pieces(self) -> Pieces:
        return Pieces.from_m_splines(self.knots, jnp.asarray(self.weights, float), self.degree)
