"""All that the package knows about the inside of NumPyro's ``scan``.

``scan`` runs its body behind ``handlers.block``, so the handlers outside see a site only after all
the steps have been stacked. NumPyro has no public way to learn which step is running, how many
there are, or in which direction they go. We need those to give each step its own parameter in
``fit_mle``, to check the shape of stored draws, and to use all rows of a subsampling plate.

So this module, and no other, relies on three details that NumPyro does not document:

- A ``control_flow`` message from ``scan`` has the arguments (body, init, xs, length, reverse).
- A sample site in the body has its step's index in ``infer["_scan_current_index"]``.
- A site that has come out of the body has the key ``_control_flow_done``.

``tests/inference/test_scans.py`` fails if one of them changes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from numpyro import handlers
from numpyro.primitives import Messenger

_LENGTH_AND_DIRECTION = "numpyro_nac_scan"  # our own key in a site's ``infer``


class Step(NamedTuple):
    """The step of a ``scan`` at which a site is being sampled.

    Attributes:
        position: Where the site's value will lie among the stacked values. It is None in a
            finished trace, whose sites hold all the steps.
        length: The number of steps.
        is_reversed: Whether the steps run from the last position to the first.
    """

    position: jax.Array | None
    length: int
    is_reversed: bool


class IntoScan(Messenger):
    """A handler that prepares the body of each ``scan`` in a model, so that ``scan_step`` works.

    Args:
        fn: The model.
        plate_indices: Gives the indices for a plate inside the body, from that plate's site.
    """

    def __init__(self, fn: Callable[..., Any], plate_indices: Callable[[Any], jax.Array]) -> None:
        self._plate_indices = plate_indices
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        """Wrap the body of a ``scan`` in handlers that tag its sites and fill in its plates."""
        # A message from ``cond`` has the same type, but its first argument is a predicate.
        if msg["type"] != "control_flow" or not callable(msg["args"][0]):
            return
        body, init, xs, length, reverse = msg["args"]
        count = len(jax.tree.leaves(xs)[0]) if length is None else length
        body = handlers.infer_config(body, lambda site: {_LENGTH_AND_DIRECTION: (count, reverse)})
        body = handlers.substitute(
            body,
            substitute_fn=lambda site: (
                self._plate_indices(site) if site["type"] == "plate" else None
            ),
        )
        msg["args"] = body, init, xs, length, reverse


def scan_step(site: Mapping[str, Any]) -> Step | None:
    """Return the step of a sample site under ``IntoScan``, or None if it is in no scan."""
    infer = site.get("infer", {})
    if _LENGTH_AND_DIRECTION not in infer:
        return None
    (length, reverse), index = infer[_LENGTH_AND_DIRECTION], infer["_scan_current_index"]
    return Step(length - 1 - index if reverse and index is not None else index, length, reverse)


def is_from_control_flow(site: Mapping[str, Any]) -> bool:
    """Say whether a site of any type, in a finished trace, was declared in ``scan`` or ``cond``."""
    return bool(site.get("_control_flow_done"))
