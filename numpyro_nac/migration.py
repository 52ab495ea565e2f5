"""Let ``pickle.load`` open the files of earlier releases, which name classes by internal paths.

The table is complete for the releases at commits 41ae903 and a2426ee. It never needs to grow, since
later pickles name only public paths (see ``pickling.py``). tests/releases/ has a file from each.
"""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

# By module, the names that an old pickle can look up in it.
_OLD_PATHS = {
    # Both releases
    "datasets._cohorts": "SurvivalData",
    "distribution": "NestedArchimedean",
    "generators.base": "Generator",
    "generators.family": "Range",
    "generators.nesting": "NestingReport NodeCheck",
    "generators.neural": "NeuralFamily NeuralGenerator",
    "generators.nodes": "NodeGenerators",
    "margins.columns": "Margins",
    "margins.support": "Atoms _Between _BetweenTransform _WithAtoms",
    "priors": "_NestingPrior",
    "transforms": "Coordinate Nested NestingTransform",
    "tree": "Tree",
    # 41ae903
    "censoring": "Censoring",
    "generators.amh": "AMH",
    "generators.clayton": "BB1 Clayton Nelsen12",
    "generators.flat": "ACNet Nelsen9 Nelsen17",
    "generators.frank": "Frank",
    "generators.gumbel": "Gumbel Independence InverseGaussian Nelsen13",
    "generators.joe": "Joe",
    "workflow.frames._data": "FrameData NamedArray",
    "workflow.mle._result": "MLEFit",
    # a2426ee
    "data.frames._data": "FrameData NamedArray named",
    "fit.mle._result": "MLEFit",
    "fit.mle._uncertainty": "DrawnQuantiles Uncertainty",
    "fit.windows": "GapTimes TerminalEvent Visits",
    "generators.families.acnet": "ACNet",
    "generators.families.amh": "AMH",
    "generators.families.bb1": "BB1",
    "generators.families.clayton": "Clayton",
    "generators.families.frank": "Frank",
    "generators.families.gumbel": "Gumbel",
    "generators.families.independence": "Independence",
    "generators.families.inverse_gaussian": "InverseGaussian",
    "generators.families.joe": "Joe",
    "generators.families.nelsen9": "Nelsen9",
    "generators.families.nelsen12": "Nelsen12",
    "generators.families.nelsen13": "Nelsen13",
    "generators.families.nelsen17": "Nelsen17",
    "likelihood.censoring": "Censoring",
    "likelihood.support": "_Censored _FreeCensored _feasible_like",
    "margins.times.arguments": "_Increasing _IncreasingFromZero _Share",
    "margins.times.baselines": "PiecewiseExponential SplineHazard",
    "margins.times.cure": "Cure",
    "margins.times.proportional": "ProportionalHazards",
    "mixture": "Mixture",
}


def provide_old_paths(successors: Mapping[str, Any]) -> None:
    """Put each class that an old pickle names where pickle will look for it.

    Pickle imports a module by name and takes an attribute from it. A module that no longer exists
    gets an empty stand-in, as do its parents, which Python imports first.

    Args:
        successors: Today's classes and functions, by their old names without a leading underscore.
    """
    for path, names in _OLD_PATHS.items():
        module_name = "numpyro_nac"
        for step in path.split("."):
            module_name += f".{step}"
            module = sys.modules.setdefault(module_name, ModuleType(module_name))
        for name in names.split():
            vars(module).setdefault(name, successors[name.lstrip("_")])
