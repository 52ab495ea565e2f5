"""The edge h = parent.psi^-1 o child.psi between two generators: its series and its validity.

An edge has a closed form within most families, under an independence parent, and where the child's
family lists the parent's in ``nests_under``. Any other edge is computed from the series of the two
hazards, by ``general_edge``. The functions here choose between those cases.
"""

from jax import Array

from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.family import ExactFamily
from numpyro_nac.generators.general_edge import expand_general_edge
from numpyro_nac.generators.geometric import GeometricFamily
from numpyro_nac.generators.links import ChainFamily, Link, expand_chain
from numpyro_nac.generators.protocol import Expansion, Requirement


def has_closed_form(parent: Generator, child: Generator) -> bool:
    """Return whether the edge is written out, so that it need not be found from the hazards."""
    if not (isinstance(parent, ExactFamily) and isinstance(child, ExactFamily)):
        return False
    if type(parent) is type(child):
        return child.has_edge(parent)
    if parent.is_independence:
        return type(child).expand_hazard is not ExactFamily.expand_hazard
    return isinstance(child, ChainFamily) and any(_has_psi(parent, f) for f in child.nests_under)


def is_built_in(generator: Generator) -> bool:
    """Return whether the generator is of a built-in family, whose valid ranges are known.

    A user's subclass counts as built in only if it overrides none of the family's public
    attributes. Any other generator has the signs of its derivatives tested numerically.
    """
    classes = type(generator).__mro__
    ours = [cls for cls in classes if cls.__module__.partition(".")[0] == "numpyro_nac"]
    names = (name for cls in classes if cls not in ours for name in vars(cls))
    return not any(hasattr(ours[0], name) for name in names if not name.startswith("_"))


def is_proven(parent: Generator, child: Generator) -> bool:
    """Return whether meeting ``requirements`` proves this edge valid, with no numerical test."""
    return has_closed_form(parent, child) and is_built_in(parent) and is_built_in(child)


def has_integer_frailty(root: Generator, child: Generator) -> bool:
    """Return whether an edge below the root may be tested through exp(-h), in place of h.

    Given the root's frailty V, the child's columns have the generator exp(-V h). Under a Frank,
    Joe, AMH or Independence root, V is an integer, so that generator is a product of copies of
    exp(-h). The tree is then valid as soon as the derivatives of exp(-h) alternate in sign, which
    is a weaker condition than the usual one on h itself. An edge with a closed form keeps the
    stricter condition, because its sampler depends on it.
    """
    is_integer = isinstance(root, GeometricFamily) or root.is_independence
    return is_integer and is_built_in(root) and not has_closed_form(root, child)


def why_never_valid(parent: Generator, child: Generator) -> str | None:
    """Return the reason why no parameters can nest these two families, or None if some might."""
    if not (isinstance(parent, ExactFamily) and isinstance(child, ExactFamily)):
        return None
    if parent.has_lower_tail and child.has_lower_tail is False:
        return (
            f"{type(parent).__name__} over {type(child).__name__} is never valid, since the parent "
            "has lower tail dependence and the child has none"
        )
    return None


def requirements(parent: Generator, child: Generator) -> list[Requirement]:
    """Return the known conditions on the parameters at the two ends of an edge.

    They are sufficient only where ``is_proven`` is true. Elsewhere they are merely necessary, and
    the list may be empty.
    """
    if type(parent) is type(child):
        return child.order_requirements(parent)
    if not (isinstance(parent, ExactFamily) and child.is_exact) or parent.is_independence:
        return []
    if isinstance(child, ChainFamily) and has_closed_form(parent, child):
        return [child.mixed_edge(parent).requirement]
    # A child needs its parent's tail dependence, though that alone does not make the edge valid.
    # The 1e-12 allows for rounding where the two coefficients are equal.
    return [
        Requirement(
            above <= below + 1e-12, f"a child needs at least its parent's {tail} tail dependence"
        )
        for tail, above, below in zip(
            ("lower", "upper"), parent.tail_dependence(), child.tail_dependence(), strict=True
        )
    ]


def links(parent: Generator, child: Generator) -> list[Link] | None:
    """Return the edge as a chain of links, the innermost first, or None if it is not one."""
    if not (isinstance(child, ChainFamily) and has_closed_form(parent, child)):
        return None
    if isinstance(parent, ChainFamily) and type(parent) is type(child):
        return child.edge_links(parent)
    return child.hazard_links() if parent.is_independence else child.mixed_edge(parent).links


def expand_edge(parent: Generator, child: Generator, log_t: Array, order: int) -> Expansion:
    """Return log h(t) and the series of h' up to x^order, by a closed form if there is one."""
    if not has_closed_form(parent, child):
        return expand_general_edge(parent, child, log_t, order)
    if isinstance(child, ExactFamily) and type(parent) is type(child):
        return child.expand_edge(parent, log_t, order)
    if parent.is_independence:
        return child.expand_hazard(log_t, order)
    return expand_chain(links(parent, child) or [], log_t)


def _has_psi(generator: Generator, family: type) -> bool:
    """Return whether the generator is of this family, and still has the family's own psi.

    A subclass that overrides ``hazard_links`` has another psi, to which the closed forms that were
    written for the family do not apply.
    """
    hazards = (getattr(owner, "hazard_links", None) for owner in (type(generator), family))
    return isinstance(generator, family) and next(hazards) is next(hazards)
