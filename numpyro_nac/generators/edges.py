"""The edge h = parent.psi^-1 o child.psi: when it is valid, and how to expand it.

It has a closed form within a family, under independence, and where a child has ``nests_under``.
For any other pair it is found from the series of the two hazards; see ``general_edge``.
"""

from jax import Array

from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.family import ExactFamily
from numpyro_nac.generators.general_edge import expand_general_edge
from numpyro_nac.generators.geometric import GeometricFamily
from numpyro_nac.generators.links import ChainFamily, Link, expand_chain
from numpyro_nac.generators.protocol import Expansion, Requirement


def has_closed_form(parent: Generator, child: Generator) -> bool:
    """Whether the edge is written out, so that it need not be found from the two hazards."""
    if not (isinstance(parent, ExactFamily) and isinstance(child, ExactFamily)):
        return False
    if type(parent) is type(child):
        return child.has_edge(parent)
    if parent.is_independence:
        return type(child).expand_hazard is not ExactFamily.expand_hazard
    return isinstance(child, ChainFamily) and any(_has_psi(parent, f) for f in child.nests_under)


def is_built_in(generator: Generator) -> bool:
    """Whether the generator's family is one of this package's, whose valid ranges are known.

    A user's subclass counts as its family only if it replaces nothing that the family defines.
    """
    classes = type(generator).__mro__
    ours = [cls for cls in classes if cls.__module__.partition(".")[0] == "numpyro_nac"]
    names = (name for cls in classes if cls not in ours for name in vars(cls))
    return not any(hasattr(ours[0], name) for name in names if not name.startswith("_"))


def is_proven(parent: Generator, child: Generator) -> bool:
    """Whether the edge is known to be valid for all parameters that meet ``requirements``."""
    return has_closed_form(parent, child) and is_built_in(parent) and is_built_in(child)


def has_integer_frailty(root: Generator, child: Generator) -> bool:
    """Whether an edge from this root is valid as soon as exp(-h) has alternating derivatives.

    Given the root's frailty V, the child's columns have the generator exp(-V h). Under Frank, Joe,
    AMH and Independence, V is a whole number, so that is a product of copies of exp(-h). This asks
    less than that h's own derivatives alternate. An edge with a closed form keeps the stricter
    rule, on which its sampler depends.
    """
    is_integer = isinstance(root, GeometricFamily) or root.is_independence
    return is_integer and is_built_in(root) and not has_closed_form(root, child)


def why_never_valid(parent: Generator, child: Generator) -> str | None:
    """Why no parameters can make this pair valid, if none can."""
    if not (isinstance(parent, ExactFamily) and isinstance(child, ExactFamily)):
        return None
    if parent.has_lower_tail and child.has_lower_tail is False:
        return (
            f"{type(parent).__name__} over {type(child).__name__} is never valid, since the parent "
            "has lower tail dependence and the child has none"
        )
    return None


def requirements(parent: Generator, child: Generator) -> list[Requirement]:
    """Conditions that a valid edge meets."""
    if type(parent) is type(child):
        return child.order_requirements(parent)
    if not (isinstance(parent, ExactFamily) and child.is_exact) or parent.is_independence:
        return []
    if isinstance(child, ChainFamily) and has_closed_form(parent, child):
        return [child.mixed_edge(parent).requirement]
    # Necessary, but not sufficient. The margin forgives the rounding of two equal coefficients.
    return [
        Requirement(
            above <= below + 1e-12, f"a child needs at least its parent's {tail} tail dependence"
        )
        for tail, above, below in zip(
            ("lower", "upper"), parent.tail_dependence(), child.tail_dependence(), strict=True
        )
    ]


def links(parent: Generator, child: Generator) -> list[Link] | None:
    """The edge as a chain of power laws, if it is one."""
    if not (isinstance(child, ChainFamily) and has_closed_form(parent, child)):
        return None
    if isinstance(parent, ChainFamily) and type(parent) is type(child):
        return child.edge_links(parent)
    return child.hazard_links() if parent.is_independence else child.mixed_edge(parent).links


def expand_edge(parent: Generator, child: Generator, log_t: Array, order: int) -> Expansion:
    """log h(t), and the series of h' up to x^order."""
    if not has_closed_form(parent, child):
        return expand_general_edge(parent, child, log_t, order)
    if isinstance(child, ExactFamily) and type(parent) is type(child):
        return child.expand_edge(parent, log_t, order)
    if parent.is_independence:
        return child.expand_hazard(log_t, order)
    return expand_chain(links(parent, child) or [], log_t)


def _has_psi(generator: Generator, family: type) -> bool:
    """Whether it is of this family, and no subclass has replaced the family's hazard."""
    hazards = (getattr(owner, "hazard_links", None) for owner in (type(generator), family))
    return isinstance(generator, family) and next(hazards) is next(hazards)
