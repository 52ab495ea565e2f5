"""The mass of rows that have two-sided cells."""

import numpy as np
from jax import Array

from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.likelihood import corners
from numpyro_nac.likelihood.boxes import Boxes
from numpyro_nac.tree import Tree


def log_box_mass(
    tree: Tree,
    generators: NodeGenerators,
    boxes: Boxes,
    counts: np.ndarray,
    num_points: int | None = None,
    states_error: bool = False,
) -> tuple[Array, Array]:
    """Each row's log mass, and an estimate of its error."""
    if counts.max() > 14:
        raise ValueError("The limit is 14 two-sided cells in a row.")
    return corners.log_box_mass(tree, generators, boxes, counts)
