"""The interface of a margin that is defined by its hazard, as those in ``margins.times`` are."""

from collections.abc import Callable

from jax import Array
from numpyro.distributions import Distribution

from numpyro_nac.margins.classes import TAIL_METHODS, owner
from numpyro_nac.numerics.logspace import Level


class HazardMargin(Distribution):
    """A distribution of a time, defined by its hazard h and its cumulative hazard H = -log S.

    log H is the ``loglog`` of the survival function's ``Level``, so it keeps the digits of both
    tails. The methods here are for the likelihood: they take only finite times strictly inside the
    support, and assume valid parameters. Their results broadcast against the batch.
    """

    adds_cure = False
    """Whether this class itself puts probability at inf, apart from any that its bases do."""

    @property
    def bases(self) -> list[Distribution]:
        """The margins that this one is built on."""
        return []

    def log_hazards(self, time: Array) -> tuple[Array, Array]:
        """Return log h and log H at each time. The log density is log h - H."""
        raise NotImplementedError

    def time_at(self, log_cumulative: Array) -> Array:
        """Return the time at which log H reaches this finite value, or inf if it never does."""
        raise NotImplementedError

    def cured_level(self) -> Level:
        """Return the probability of being cured, the limit of S(t), as a ``Level``.

        It is called only if this margin or one of its bases has ``adds_cure``.
        """
        raise NotImplementedError

    def log_mass_between(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """Return log P(start < X <= stop) and its relative error, for a margin that has a cure."""
        raise NotImplementedError

    def with_safe_parameters(
        self, guard_base: Callable[[Distribution], Distribution]
    ) -> "HazardMargin":
        """Return a copy with harmless values in place of its invalid parameters.

        ``guard_base`` does the same for each margin that this one is built on.
        """
        raise NotImplementedError


def _is_from_this_package(cls: type | None) -> bool:
    """Return whether a class is defined in this package, and not by the user or by NumPyro."""
    return cls is not None and cls.__module__.partition(".")[0] == "numpyro_nac"


def has_hazards(margin: Distribution) -> bool:
    """Return whether the margin's ``log_hazards`` can be used in place of its density and tails.

    That holds for a ``HazardMargin``, unless a user's subclass overrides one of those methods.
    """
    return isinstance(margin, HazardMargin) and all(
        _is_from_this_package(owner(type(margin), name)) for name in ("log_prob", *TAIL_METHODS)
    )
