"""Keep the package's internal module paths out of pickles, so that moving a module breaks no file.

Pickle records a class by its module and its name. Two rules make those permanent:

- A public class or function reports the path by which users import it, such as
  ``numpyro_nac.Clayton``.
- A private object that a public one holds or returns is called a *part*. Pickle records it as a
  call of the public function ``restore_part``, with the part's key in ``PARTS``.

So a private class that can end up in a pickle needs a line in ``PARTS``. The class may then be
moved or renamed freely, but stored files depend on its key and on the names of its attributes.
"""

import copyreg
from collections.abc import Callable
from types import ModuleType
from typing import Any

from numpyro_nac.censoring.masks import Censoring
from numpyro_nac.data.frames.ordered import OrderedLabels, in_order
from numpyro_nac.data.frames.result_arrays import FrameData, NamedArray, named
from numpyro_nac.distributions.priors import _NestingPrior
from numpyro_nac.distributions.row_support import (
    FeasibleRow,
    _Censored,
    _feasible_like,
    _FreeCensored,
)
from numpyro_nac.distributions.transforms import Coordinate, Nested
from numpyro_nac.generators.family import Range
from numpyro_nac.generators.nesting import NestingReport, NodeCheck
from numpyro_nac.generators.neural.neural_family import NeuralGenerator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.inference.mle.corrections import Departures, Profiles
from numpyro_nac.inference.mle.profile import Path
from numpyro_nac.inference.mle.ratio_test.fit_outline import LazyOutline
from numpyro_nac.inference.mle.ratio_test.hypothesis_test import LikelihoodRatioTest
from numpyro_nac.inference.mle.result import MLEFit
from numpyro_nac.inference.mle.ridge import Bend
from numpyro_nac.inference.mle.uncertainty import DrawnQuantiles, Uncertainty
from numpyro_nac.inference.model.call import Call
from numpyro_nac.inference.reading.float64_joints import Float64Mixture, Float64Nested
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.support import Atoms, _Between, _BetweenTransform, _WithAtoms
from numpyro_nac.margins.times.arguments import _Increasing, _IncreasingFromZero, _Share

# The functions in this table are those that the parts' own __reduce__ methods, or old files, call.
PARTS: dict[str, Callable[..., Any]] = {
    "Atoms": Atoms,
    "Bend": Bend,
    "Between": _Between,
    "BetweenTransform": _BetweenTransform,
    "Call": Call,
    "Censored": _Censored,
    "Censoring": Censoring,
    "Coordinate": Coordinate,
    "Departures": Departures,
    "DrawnQuantiles": DrawnQuantiles,
    "FeasibleRow": FeasibleRow,
    "Float64Mixture": Float64Mixture,
    "Float64Nested": Float64Nested,
    "FrameData": FrameData,
    "FreeCensored": _FreeCensored,
    "Increasing": _Increasing,
    "IncreasingFromZero": _IncreasingFromZero,
    "LazyOutline": LazyOutline,
    "LikelihoodRatioTest": LikelihoodRatioTest,
    "MLEFit": MLEFit,
    "Margins": Margins,
    "NamedArray": NamedArray,
    "Nested": Nested,
    "NestingPrior": _NestingPrior,
    "NestingReport": NestingReport,
    "NeuralGenerator": NeuralGenerator,
    "NodeCheck": NodeCheck,
    "NodeGenerators": NodeGenerators,
    "OrderedLabels": OrderedLabels,
    "Path": Path,
    "Profiles": Profiles,
    "Range": Range,
    "Share": _Share,
    "Uncertainty": Uncertainty,
    "WithAtoms": _WithAtoms,
    "feasible_like": _feasible_like,
    "in_order": in_order,
    "named": named,
}
_KEYS = {part: key for key, part in PARTS.items()}


def restore_part(key: str, /, *args: Any) -> Any:
    """Recreate a private object while a pickle is being loaded. Only ``pickle`` needs to call this.

    Public objects hold private ones, such as a distribution's masks. A pickle refers to those by a
    permanent key instead of a module path, so it still opens after the package is reorganised.

    Args:
        key: The permanent name of the object's class.
        *args: What the class needs to create the object. Pickle sets its attributes afterwards.

    Returns:
        The new object.

    Raises:
        ValueError: If the key is unknown, because a newer release wrote the pickle.

    Example:
        >>> import pickle
        >>> import numpyro_nac as nac
        >>> stored = pickle.dumps(nac.nesting_prior(nac.Tree([0, 1]), nac.Clayton))
        >>> b"restore_part" in stored, pickle.loads(stored).family
        (True, <class 'numpyro_nac.Clayton'>)
    """
    if key not in PARTS:
        raise ValueError(
            f"This pickle holds a {key}, which this release of numpyro_nac does not have. Upgrade "
            "numpyro_nac to open it."
        )
    part: Any = PARTS[key]
    return part.__new__(part, *args) if isinstance(part, type) else part(*args)


def use_public_paths(*packages: ModuleType) -> dict[str, Any]:
    """Apply this module's two rules, once, when the package is imported.

    Args:
        *packages: The packages whose ``__all__`` lists the public names.

    Returns:
        Every class and function that a pickle can refer to, by its public name or its key.
    """
    public = {}
    for package in packages:
        for name in package.__all__:
            if callable(member := getattr(package, name)):
                member._defined_in = member.__module__  # where the test suite finds its doctests
                member.__module__ = package.__name__
                public[name] = member
    for part in PARTS.values():
        if isinstance(part, type) and part not in public.values():
            copyreg.pickle(part, _reduce_part)
    return PARTS | public


def _reduce_part(part: Any) -> Any:
    """Return pickle's usual recipe for an object, with ``restore_part`` in place of its class."""
    create, args, *state = part.__reduce_ex__(2)
    if create not in _KEYS:  # The default recipe passes the class to copyreg.__newobj__.
        create, *args = args
    return restore_part, (_KEYS[create], *args), *state
