"""Forward the names that earlier releases used, in programs and in pickles, to today's."""

import sys

# A pickle names each class by its module. Both sides are relative to the package.
_RELEASE_MODULES = {
    **{
        f"generators.{name}": "generators.families"
        for name in ("amh", "clayton", "flat", "frank", "gumbel", "joe")
    },
    **{name: f"numerics.{name}" for name in ("logspace", "solve")},
    "generators.taylor": "kernel.taylor",
    "workflow": "",
    "workflow.frames": "data.frames",
    "workflow.frames._data": "data.frames.result_arrays",
    "workflow.mle": "inference.mle",
    "workflow.mle._result": "inference.mle.result",
}
# The hooks that a contributed family may define or call.
_RELEASE_HOOKS = {
    "_invert": "invert_level",
    "_expand_root": "expand_root",
    "_expand_edge": "expand_edge",
    "_expand_hazard": "expand_hazard",
    "_loglog_psi": "loglog_psi",
    "_requirements": "requirements",
    "_hazard_links": "hazard_links",
    "_edge_links": "edge_links",
    "_log_odds": "log_odds",
    "_litter": "offspring_law",
    "_range": "theta_range",
    "_pair_range": "pair_range",
    "_tau_range": "tau_range",
    "_theta_from_tau": "theta_from_tau",
    "_tau_from_theta": "tau_from_theta",
    "_nests": "can_nest",
    "_most_columns": "most_valid_columns",
}


def forward_release_modules() -> None:
    """Make each old module another name for its successor, as ``os.path`` is for ``posixpath``."""
    for old, new in _RELEASE_MODULES.items():
        sys.modules[f"{__package__}.{old}"] = sys.modules[f"{__package__}.{new}".rstrip(".")]
    for old in _RELEASE_MODULES:
        parent, _, name = f"{__package__}.{old}".rpartition(".")
        if sys.modules[parent].__name__ == parent:  # and not itself an old name
            setattr(sys.modules[parent], name, sys.modules[f"{parent}.{name}"])


def adopt_release_hooks(family: type) -> None:
    """Give each hook that a class writes under one of its two names the other name as well."""
    for names in _RELEASE_HOOKS.items():
        written = [vars(base) for base in family.__mro__ if vars(base).keys() & set(names)]
        hooks = [written[0][name] for name in names if name in written[0]] if written else []
        for name in names if len(hooks) == 1 else ():
            setattr(family, name, hooks[0])
