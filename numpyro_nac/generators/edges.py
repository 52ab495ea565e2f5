"""What is known of the edge between two families: when it is valid, and how to expand it.

Within a family, and for the pairs below, h = parent.psi^-1 o child.psi has a closed form. For any
other pair it is found from the series of the two hazards; see ``general_edge``.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from numpyro_nac.generators.amh import AMH
from numpyro_nac.generators.base import Expansion, Generator, Requirement
from numpyro_nac.generators.clayton import BB1, Clayton, Nelsen12
from numpyro_nac.generators.family import ExactFamily, ratio
from numpyro_nac.generators.general_edge import expand_general_edge
from numpyro_nac.generators.gumbel import Independence
from numpyro_nac.generators.links import ChainFamily, Link, Shifted, expand_chain, shifted_power

_LOWER_TAILED = (Clayton, Nelsen12, BB1)


def has_closed_form(parent: Generator, child: Generator) -> bool:
    """Whether the edge is written out, and known to be valid if it meets ``requirements``."""
    if not isinstance(child, ExactFamily):
        return False
    if type(parent) is type(child):
        return child.has_edge(parent)
    if _is_one_of(parent, Independence):
        return type(child).expand_hazard is not ExactFamily.expand_hazard
    return _is_one_of(parent, AMH, Clayton) and _is_one_of(child, *_LOWER_TAILED)


def never_valid(parent: Generator, child: Generator) -> str | None:
    """Why no parameters can make this pair valid, if none can."""
    has_no_tail = isinstance(child, ExactFamily) and not isinstance(child, _LOWER_TAILED)
    if _is_one_of(parent, *_LOWER_TAILED) and has_no_tail:
        return (
            f"{type(parent).__name__} over {type(child).__name__} is never valid, since the parent "
            "has lower tail dependence and the child has none"
        )
    return None


def requirements(parent: Any, child: Any) -> list[Requirement]:
    """Conditions that a valid edge meets."""
    if type(parent) is type(child):
        return child.order_requirements(parent)
    if _is_one_of(parent, Independence) or not (parent.is_exact and child.is_exact):
        return []
    if has_closed_form(parent, child):
        least, most = _clayton_thetas(parent, child)
        if isinstance(child, Nelsen12):
            return [Requirement(least <= most, "a parent of Nelsen12 needs theta <= 1")]
        bound = "1 under AMH" if isinstance(parent, AMH) else "its parent's"
        return [Requirement(least <= most, f"the child's theta must be at least {bound}")]
    return [
        Requirement(
            above <= below + 1e-12, f"a child needs at least its parent's {tail} tail dependence"
        )
        for tail, above, below in zip(
            ("lower", "upper"), parent.tail_dependence(), child.tail_dependence(), strict=True
        )
    ]


def links(parent: Any, child: Any) -> list[Link] | None:
    """The edge as a chain of power laws, if it is one."""
    if not (isinstance(child, ChainFamily) and has_closed_form(parent, child)):
        return None
    if type(parent) is type(child):
        return child.edge_links(parent)
    if _is_one_of(parent, Independence):
        return child.hazard_links()
    chain = [*child.hazard_links()[:-1], shifted_power(*ratio(*_clayton_thetas(parent, child)))]
    if isinstance(parent, AMH):  # psi^-1(1 / (1 + t)) = log(1 + (1 - theta) t)
        chain.append(Shifted(0.0, log_scale=-jnp.log1p(-parent.theta)))
    return chain


def expand_edge(parent: Any, child: Any, log_t: Array, order: int) -> Expansion:
    """h at t, with slopes to the given order."""
    if not has_closed_form(parent, child):
        return expand_general_edge(parent, child, log_t, order)
    if type(parent) is type(child):
        return child.expand_edge(parent, log_t, order)
    if _is_one_of(parent, Independence):
        return child.expand_hazard(log_t, order)
    return expand_chain(links(parent, child) or [], log_t)


def _is_one_of(generator: Generator, *families: type) -> bool:
    """Whether it has the psi of one of these families, which a subclass may have replaced."""
    hazard = getattr(type(generator), "hazard_links", None)
    return any(
        isinstance(generator, family) and hazard is getattr(family, "hazard_links", None)
        for family in families
    )


def _clayton_thetas(parent: Any, child: Any) -> tuple[Any, Any]:
    """The thetas of the Clayton edge inside a mixed one."""
    ones = jnp.ones_like(parent.theta)
    return (
        ones if isinstance(parent, AMH) else parent.theta,
        ones if isinstance(child, Nelsen12) else child.theta,
    )
