"""What the joint distribution asks of a margin that is given by its hazard."""

from collections.abc import Callable

from jax import Array
from numpyro.distributions import Distribution

from numpyro_nac.margins.classes import TAIL_METHODS, owner
from numpyro_nac.numerics.logspace import Level


class HazardMargin(Distribution):
    """A time with the hazard h and the cumulative hazard H = -log S.

    log H is the ``loglog`` of the survival function's ``Level``, so it holds both tails. These
    methods take finite times strictly inside the support, and valid parameters. Their results
    broadcast against the batch.
    """

    adds_cure = False
    """Whether it puts a mass of its own at inf."""

    @property
    def bases(self) -> list[Distribution]:
        """The margins that this one is built on."""
        return []

    def log_hazards(self, time: Array) -> tuple[Array, Array]:
        """log h and log H. The log density is log h - H."""
        raise NotImplementedError

    def time_at(self, log_cumulative: Array) -> Array:
        """The time at which log H reaches this finite value, or inf if it never does."""
        raise NotImplementedError

    def cured_level(self) -> Level:
        """S(t) as t tends to inf. It is asked only if this margin or a base ``adds_cure``."""
        raise NotImplementedError

    def log_mass_between(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """log P(start < X <= stop) and its relative error. It too is asked only with a cure."""
        raise NotImplementedError

    def with_safe_parameters(
        self, guard_base: Callable[[Distribution], Distribution]
    ) -> "HazardMargin":
        """A copy with stand-ins for its own invalid parameters, and its bases guarded so."""
        raise NotImplementedError


def _is_from_this_package(cls: type | None) -> bool:
    """Whether a class is this package's, so that it survives being flattened."""
    return cls is not None and cls.__module__.partition(".")[0] == "numpyro_nac"


def has_hazards(margin: Distribution) -> bool:
    """Whether it is a ``HazardMargin`` of which no subclass has replaced the density or a tail."""
    return isinstance(margin, HazardMargin) and all(
        _is_from_this_package(owner(type(margin), name)) for name in ("log_prob", *TAIL_METHODS)
    )
