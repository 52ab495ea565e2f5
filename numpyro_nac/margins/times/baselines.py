"""Baseline hazards that can take any shape: piecewise constant, or a sum of M-splines."""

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
    """A time whose hazard is a piecewise polynomial. A subclass only has to supply the pieces."""

    support = constraints.positive

    def _pieces(self) -> Pieces:
        """Return this margin's hazard, as a polynomial on each piece."""
        raise NotImplementedError

    def log_hazards(self, time: Array) -> tuple[Array, Array]:
        """Return the logs of the hazard and of the cumulative hazard, at positive times."""
        return self._pieces().log_hazards(time)

    def time_at(self, log_cumulative: Array) -> Array:
        """Return the time at which the log of the cumulative hazard reaches this value."""
        return self._pieces().time_at(log_cumulative)


class PiecewiseExponential(_Baseline):
    """The distribution of a time whose hazard is constant between given breaks.

    The hazard is ``rates[..., j]`` for ``breaks[j - 1] < t <= breaks[j]``. The first piece starts
    at 0, and the last has no end. Leading axes of both parameters are batch axes.

    Args:
        breaks: The times at which the hazard changes, which must be positive and strictly
            increasing.
        rates: The positive hazard on each piece. There is one more rate than there are breaks.
        validate_args: Whether to check the rates and the values, as for any NumPyro distribution.

    Raises:
        ValueError: If the breaks are out of order, a rate is not positive and finite, or the shapes
            do not match. Traced values that are invalid give NaN instead.

    Example:
        >>> import numpyro_nac as nac
        >>> margin = nac.PiecewiseExponential(breaks=[1.0, 3.0], rates=[0.5, 0.25, 0.1])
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
        """Return the rates as polynomials of degree 0, on pieces that start at 0 and each break."""
        xp = array_module(self.breaks)
        starts = xp.concatenate(
            [xp.zeros((*self.breaks.shape[:-1], 1)), keep_concrete(self.breaks)], -1
        )
        return Pieces(starts, jnp.asarray(self.rates, float)[..., None])


class SplineHazard(_Baseline):
    """The distribution of a time whose hazard is a smooth curve, a weighted sum of M-splines.

    Each M-spline is nonnegative and integrates to 1, so the weights add up to the cumulative hazard
    at the last knot. Past that knot, the hazard keeps the value that it has there. Leading axes of
    the knots and of the weights are batch axes.

    Args:
        knots: Strictly increasing times that start at 0 and include both ends. Quantiles of the
            event times, ending at the longest follow-up, are a good choice.
        weights: The positive weight of each M-spline. There are ``len(knots) + degree - 1``.
        degree: The degree of the splines, where 3 is cubic and 0 is piecewise constant.
        validate_args: Whether to check the weights and the values, as for any NumPyro distribution.

    Raises:
        ValueError: If the knots are fewer than two, are out of order or do not start at 0, a weight
            is not positive and finite, the shapes do not match, or ``degree`` is not a nonnegative
            integer. Traced values that are invalid give NaN instead.

    Example:
        >>> import numpyro_nac as nac
        >>> margin = nac.SplineHazard(knots=[0.0, 2.0, 5.0], weights=[0.1, 0.3, 0.2, 0.2, 0.1])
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
        """Return the weighted sum of M-splines, as one polynomial between each two knots."""
        return Pieces.from_m_splines(self.knots, jnp.asarray(self.weights, float), self.degree)
