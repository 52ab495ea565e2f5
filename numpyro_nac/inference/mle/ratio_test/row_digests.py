"""Digests of the data that a fit saw, which tell whether two fits saw the same without keeping any.

A cell counts by what is known of it: its bounds, its entry time and its weight. How the model wrote
that down does not matter, so a mask that is all false is the same as none. Covariates do not count,
since the two models may use different ones.
"""

from __future__ import annotations

import hashlib
from typing import TypedDict

import jax
import numpy as np

from numpyro_nac.arrays.containers import masked_cells
from numpyro_nac.censoring.masks import Censoring
from numpyro_nac.distributions.nested import parts_of
from numpyro_nac.distributions.stacked import by_row
from numpyro_nac.inference.model.replay import Site, components_at, layers, wrapped_censoring
from numpyro_nac.inference.model.sites import has_data
from numpyro_nac.inference.model.weights import weight
from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.tree import Tree, depths


class RowDigest(TypedDict):
    """The digests of one observed site.

    Attributes:
        in_order: Of every cell in its place.
        cells: Of the cells that are not missing, in any order.
        groups: For each depth of a copula's tree, of how that depth groups those cells. With
            ``cells``, it recognises a table whose clusters were padded to another tree.
    """

    in_order: str
    cells: str
    groups: list[str]


def digest_rows(site: Site) -> RowDigest:
    """Return the digests of an observed site, from a trace with concrete data."""
    cells = _hash_cells(site)
    groups = [_digest_groups(cells, joint.tree) for joint in components_at(site)[:1]]
    digest = hashlib.sha256(cells.tobytes())
    # The masks of a copula inside one of NumPyro's own distributions may have other axes.
    for mask in jax.tree.leaves(wrapped_censoring(site["fn"])[:1]):
        digest.update(np.asarray(mask).tobytes())
    return RowDigest(
        in_order=digest.hexdigest(),
        cells=str(cells.sum()),
        groups=groups[0] if groups else [],
    )


def _hash_cells(site: Site) -> np.ndarray:
    """Return a 64-bit hash of each cell of an observed site, or 0 where it is masked or missing."""
    *_, base = layers(site["fn"])
    value = np.asarray(as_float_array(site["value"], "value"), float)
    scale, hidden = np.asarray(weight(site), float), site["fn"].event_dim - base.event_dim
    weights = has_data(site) * scale.reshape(scale.shape + (1,) * hidden)
    weights = weights.reshape(weights.shape + (1,) * base.event_dim)
    censoring = Censoring()
    if joints := components_at(site):
        censoring = jax.tree.map(lambda x: by_row(base, x), parts_of(joints[0]).censoring)
    censoring = jax.tree.map(np.asarray, censoring)
    lower, upper, _ = censoring.cells(value)
    entry = -np.inf if censoring.entry is None else censoring.floor()
    if (is_masked := masked_cells(site["value"])).any():
        lower, upper = np.where(is_masked, entry, lower), np.where(is_masked, np.inf, upper)
    # NumPyro's own censored distributions hold their masks under this name.
    flags = getattr(base, "censored", False)
    hashes = np.zeros(1, np.uint64)
    for part in entry, weights, flags, lower, upper:
        hashes = _mix(hashes + (np.atleast_1d(part).astype(float) + 0.0).view(np.uint64))
    return hashes * ((weights > 0) & ((lower != -np.inf) | (upper != np.inf)))


def _digest_groups(cells: np.ndarray, tree: Tree) -> list[str]:
    """Return, for each depth, a digest of the groups that its nodes make of two or more cells."""
    cells, depth_of, digests = cells.reshape(-1, tree.dim), depths(tree), []
    nodes, parents = np.array(tree.column_nodes), np.array(tree.parents)
    for depth in range(depth_of.max(), -1, -1):
        nodes = np.where(depth_of[nodes] > depth, parents[nodes], nodes)
        columns = np.flatnonzero(depth_of[nodes] == depth)
        columns = columns[np.argsort(nodes[columns])]
        starts = np.unique(nodes[columns], return_index=True)[1]
        totals = np.add.reduceat(cells[:, columns], starts, axis=1)
        counts = np.add.reduceat(cells[:, columns] != 0, starts, axis=1, dtype=int)
        digests.append(str(_mix(totals[counts > 1]).sum()))
    return digests[::-1]


def _mix(words: np.ndarray) -> np.ndarray:
    """Scramble 64-bit words as SplitMix64 does, so that sums of unequal sets of them differ."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return words ^ (words >> np.uint64(31))
