"""Clusters within clusters: their padded tree, the way back to the table, and the likelihood."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_nac as nac
from numpyro_nac.likelihood.limits import MOST_COLUMNS
from numpyro_nac.tree import common_nodes, depths

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both_libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
TABLE = {
    "centre": [*"baabbaab"],
    "patient": [1, 2, 1, 2, 2, 1, 3, 2],
    "time": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0],
}
KEYS = {"cluster": ["centre", "patient"], "time": "time"}


def paths(shape):
    """Each member's ids, for nested lists of the innermost clusters' sizes."""
    if isinstance(shape, int):
        return [()] * shape
    return [(index, *path) for index, part in enumerate(shape) for path in paths(part)]


def read(shapes, columns=None):
    rng = np.random.default_rng(0)
    ids = rng.permutation(paths(shapes))
    frame = pd.DataFrame(ids, columns=[*"abcdf"][: ids.shape[1]])
    names = list(frame)
    frame = frame.assign(t=rng.exponential(size=len(ids)), e=rng.random(len(ids)) < 0.7)
    return ids, nac.from_frame(frame, columns, cluster=names, time="t", event="e")


def random_shape(rng, levels):
    count = int(rng.integers(1, 4))
    return [random_shape(rng, levels - 1) for _ in range(count)] if levels > 1 else count


@pytest.mark.quick
@both_libraries
def test_the_largest_sub_clusters_come_first_and_cells_lead_back_to_the_table(library):
    data = nac.from_frame(library.DataFrame(TABLE), **KEYS, outcome_covariates=["time"])
    assert data.tree == nac.Tree([{"patient_0": [0, 1, 2]}, 3, 4])
    assert (data.id.tolist(), data.columns) == (["a", "b"], (0, 1, 2, 3, 4))
    assert_array_equal(data.value, [[3, 6, np.nan, 2, 7], [4, 5, 8, 1, np.nan]])
    assert data.table_rows.tolist() == [[2, 5, -1, 1, 6], [3, 4, 7, 0, -1]]
    assert_array_equal(data.masks["missing"], data.table_rows < 0)
    assert data.covariates["time"].tolist() == [[3, 6, 3, 2, 7], [4, 5, 8, 1, 4]]
    last = pickle.loads(pickle.dumps(data[1:]))
    assert (last.tree, last.table_rows.tolist()) == (data.tree, [[3, 4, 7, 0, -1]])
    assert last.inner_ids["patient"].tolist() == [[2, 2, 2, 1, None]]


def test_other_tables_have_a_flat_tree_or_the_one_that_was_passed():
    frame, tree = pd.DataFrame(TABLE), nac.Tree([0, [1, 2, 3]])
    for cluster in "centre", ["centre"]:
        assert nac.from_frame(frame, cluster=cluster, time="time").tree == nac.Tree(range(4))
    assert nac.from_frame(frame, tree, cluster="centre", time="time").tree == tree
    wide = nac.from_frame(frame[:2], ["time", "patient"])
    assert wide.tree == nac.Tree([], ["time", "patient"])
    assert wide.table_rows.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("levels", [2, 3, 4, 5])
def test_two_cells_meet_at_the_depth_of_their_innermost_common_cluster(levels):
    rng = np.random.default_rng(levels)
    ids, data = read([random_shape(rng, levels) for _ in range(12)])
    assert sorted(data.table_rows[data.table_rows >= 0]) == list(range(len(ids)))
    meeting = depths(data.tree)[common_nodes(data.tree)]
    for rows in data.table_rows:
        cells = np.flatnonzero(rows >= 0)
        common = np.cumprod(ids[rows[cells], None] == ids[rows[cells]], axis=-1).sum(axis=-1)
        is_pair = ~np.eye(len(cells), dtype=bool)
        assert_array_equal(meeting[np.ix_(cells, cells)][is_pair], common[is_pair] - 1)


@pytest.mark.parametrize(
    ("shapes", "columns"),
    [
        ([[1, 1, 5], [4, 2], [1, 3, 3, 1]], 5 + 3 + 1 + 1),
        # By size alone, the group of four would share its place with the four single members.
        ([[[4], [1, 1, 1]], [[1, 1, 1, 1], [3]]], 4 + 4),
    ],
)
def test_the_padding_is_the_least_possible(shapes, columns):
    assert read(shapes)[1].tree.dim == columns


@pytest.mark.slow
def test_the_likelihood_is_that_of_each_cluster_on_its_own_tree():
    ids, data = read([[[2, 1], [1]], [[1], [3]], [[1]]])
    rows = data.table_rows

    def joint(tree, theta, **masks):
        generator = nac.Clayton(theta[depths(tree)])
        return nac.NestedArchimedean(tree, generator, dist.Exponential(), survival=True, **masks)

    def padded(theta):
        return joint(data.tree, theta, **data.masks).log_prob(data.value)

    def unpadded(theta):
        found = []
        for index, cells in enumerate(rows >= 0):
            groups = {}
            for column, (_, b, c) in enumerate(ids[rows[index, cells]]):
                groups.setdefault(b, {}).setdefault(c, []).append(column)
            tree = nac.Tree([list(group.values()) for group in groups.values()])
            alone = joint(tree, theta, right_censored=data.masks["right_censored"][index, cells])
            found.append(alone.log_prob(data.value[index, cells]))
        return jnp.stack(found)

    at, step = np.array([0.4, 1.1, 2.5]), np.array([1.0, -0.5, 0.7])
    found, expected = (
        jax.jit(lambda x, f=f: jax.jvp(f, [x], [step]))(at) for f in (padded, unpadded)
    )
    assert_allclose(found, expected, rtol=1e-10, atol=1e-12)


def test_an_earlier_tree_takes_the_clusters_that_fit_in_it():
    tree = read([[[4], [1, 1, 1]], [[1, 1], [3], [1]]])[1].tree
    _, data = read([[[1, 1, 1], [2]]], tree)
    assert (data.tree, np.sum(data.table_rows >= 0)) == (tree, 5)
    with pytest.raises(ValueError, match="4 members of a 0 do not fit in the groups"):
        read([[[2, 2]]], tree)
    with pytest.raises(ValueError, match="3 levels of nodes, but cluster names 2"):
        read([[2, 2]], tree)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([20_001, 2], "tree of 20,001 columns, and the limit is 20,000. The largest a, 0"),
        ([[100] * 150, [1] * 5200], "tree of 20,050 columns, and the limit is 20,000"),
        ([[2, 2], [301, 5]], "306 columns, with 301 of them in one b, .* is 300. The largest a, 1"),
        ([[151], [1] * 900], "1,050 columns, with 151 of them in one b, .* is 150"),
        ([[[200]], [[1] * 150]], "349 columns, with 349 of them in one b"),
    ],
)
def test_a_tree_past_a_limit_is_refused_with_its_size(shapes, message):
    assert nac.Clayton.most_columns_as_root == MOST_COLUMNS
    with pytest.raises(ValueError, match=message):
        read(shapes)


@both_libraries
@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({}, {"cluster": []}, "cluster is empty"),
        ({}, {"cluster": {"centre", "patient"}}, "no order"),
        ({}, {"cluster": ["centre", "Centre"]}, "repeats a column"),
        ({}, {"cluster": ["centre", "patinet"]}, "Did you mean 'patient'"),
        ({}, {"columns": range(5)}, "pass a Tree"),
        ({"patient": [1, None, 1, 2, 2, 1, 3, 2]}, {}, r"row 1 \(centre='a', patient=blank"),
        ({"time": [1, 2, 3, 4, -1, 6, 7, 8]}, {}, r"row 4 \(centre='b', patient=2, time=-1\)"),
    ],
)
def test_refusals(library, change, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nac.from_frame(library.DataFrame(TABLE | change), **KEYS | arguments)


def test_a_level_that_groups_nothing_gets_a_warning():
    frame = pd.DataFrame(TABLE | {"patient": [1, 2, 3, 4, 4, 3, 5, 4]})
    with pytest.warns(UserWarning, match="Each 'patient' holds only one 'centre'"):
        nac.from_frame(frame, cluster=["patient", "centre"], time="time")
    with pytest.warns(UserWarning, match="No two rows share their 'time'"):
        nac.from_frame(frame, cluster=["centre", "time"], time="time")
