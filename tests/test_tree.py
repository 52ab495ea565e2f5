"""How a spec becomes nodes and columns."""

import copy
import dataclasses
import functools
import pickle

import jax
import numpy as np
import pytest

from numpyro_nac import Tree

pytestmark = pytest.mark.quick

COLUMNS = ["afib", "diabetes", "htn", "mi", "stroke"]
SPEC = {"metabolic": ["diabetes", "htn"], "vascular": ["stroke", {"heart": ["mi", "afib"]}]}


def test_named_tree():
    tree = Tree(SPEC, columns=COLUMNS)
    assert (tree.dim, tree.num_nodes, tree.columns) == (5, 4, tuple(COLUMNS))
    assert tree.node_names == ("root", "metabolic", "vascular", "heart")
    assert tree.parents == (-1, 0, 0, 2)
    assert repr(tree).splitlines() == [
        "root",
        "├── metabolic: diabetes, htn",
        "└── vascular: stroke",
        "    └── heart: afib, mi",
    ]


@pytest.mark.parametrize(
    ("spec", "parents"),
    [
        ([0, 1], (-1,)),
        ([[0, 1, 2], [3, 4], 5], (-1, 0, 0)),
        ([[4, [0, [5, 1]]], 6, [2, 3]], (-1, 0, 1, 2, 0)),
        ([[0], [[1]]], (-1, 0, 0, 2)),
    ],
)
def test_nodes_are_numbered_in_pre_order(spec, parents):
    assert Tree(spec).parents == parents


def test_nodes_keep_the_order_in_which_they_are_written():
    tree = Tree([{"z": [4, [5, 6]], "a": [0, 1]}, [2, 3]])
    assert tree.node_names == ("root", "z", "node2", "a", "node4")
    assert repr(tree).splitlines()[2] == "│   └── node2: 5, 6"


def test_unmentioned_columns_hang_from_the_root():
    assert Tree([["b", "c"]], columns=["a", "b", "c"]) == Tree(["a", ["b", "c"]], ["a", "b", "c"])
    assert Tree([[1, 3]], columns=range(4)) == Tree([0, 2, [1, 3]])


def test_named_columns_can_be_given_by_index():
    assert Tree([0, [1, "c"]], ["a", "b", "c"]) == Tree(["a", ["b", "c"]], ["a", "b", "c"])


def test_tuples_ranges_and_arrays_are_nodes():
    assert Tree((range(2), np.array([2, 3]), np.int64(4))) == Tree([[0, 1], [2, 3], 4])


def test_from_groups():
    tree = Tree.from_groups({"a": "y", "b": "x", "c": "y", "d": None, "e": np.nan})
    assert tree == Tree({"y": ["a", "c"], "x": ["b"]}, columns=list("abcde"))
    assert Tree.from_groups(["y", "x", "y"]) == Tree({"y": [0, 2], "x": [1]})
    assert Tree.from_groups({2: "y", 1: "x", 0: "y"}) == Tree({"y": [0, 2], "x": [1]})


@pytest.mark.parametrize(
    ("labels", "message"),
    [({"x", "y"}, "Pass a mapping"), (3, "Pass a mapping"), ({"a": ["x"]}, "group of column 'a'")],
)
def test_faulty_groups_are_refused(labels, message):
    with pytest.raises(TypeError, match=message):
        Tree.from_groups(labels)


def test_a_spec_that_is_too_deep_or_contains_itself():
    def chain(levels):
        return functools.reduce(lambda spec, leaf: [spec, leaf], range(1, levels + 1), 0)

    assert Tree(chain(1000)).parents == tuple(range(-1, 999))
    loop, named_loop = [0], {}
    loop.append(loop)
    named_loop["a"] = named_loop
    for spec in chain(1001), chain(20_000), loop, named_loop:
        with pytest.raises(ValueError, match="more than 1,000 levels deep, or contains itself"):
            Tree(spec)
    with pytest.raises(TypeError, match="columns holds"):
        Tree([], chain(20_000))


def test_a_tree_is_an_immutable_value():
    spec = copy.deepcopy(SPEC)
    tree = Tree(spec, COLUMNS)
    spec["metabolic"].pop()
    assert len({tree, Tree(SPEC, COLUMNS), pickle.loads(pickle.dumps(tree))}) == 1
    assert tree != Tree(SPEC, COLUMNS[::-1])
    assert Tree([[0, 1], 2]) != Tree([[0, 2], 1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        tree.parents = ()


def test_a_tree_is_static_under_jit():
    seen = []
    function = jax.jit(lambda tree: seen.append(tree))
    for spec in ([[0, 1], 2], [[0, 1], 2], [[0, 2], 1]):
        function(Tree(spec))
    assert seen == [Tree([[0, 1], 2]), Tree([[0, 2], 1])]


@pytest.mark.parametrize(
    ("spec", "columns", "error", "message"),
    [
        (["mi", "strok"], COLUMNS, ValueError, "'strok' of node 'root'.*Did you mean 'stroke'"),
        ([0, 7], COLUMNS, ValueError, "Leaf 7 .* not a column. Use one of 'afib'"),
        ([-1, 0], None, ValueError, "Leaf -1 .* not a column"),
        ({"a": [0, 1], "b": [1, 2]}, None, ValueError, "Leaf 1 is repeated.*'a' and 'b'.*once"),
        (["afib", 0], COLUMNS, ValueError, "'afib' is repeated"),
        (["mi", "afib"], None, ValueError, "'mi' is a name.*Pass columns"),
        ([1, 2], None, ValueError, "leaf 0 is absent. Number the columns from 0"),
        ([-1, 10**12], None, ValueError, "leaf 0 is absent"),
        ([0, 1], 2, TypeError, "columns is 2. Pass a list"),
        ([], None, ValueError, "'root' is empty"),
        ([0, {"heart": []}], None, ValueError, "'heart' is empty. Give it a leaf"),
        ([{"a": [0]}, {"a": [1]}], None, ValueError, "2 nodes are named 'a'"),
        ({"root": [0, 1]}, None, ValueError, "2 nodes are named 'root'"),
        ([0, 1.0], None, TypeError, "holds 1.0. Use a column's index"),
        ([False, True], None, TypeError, "holds False"),
        ([0, {1, 2}], None, TypeError, "holds {1, 2}"),
        (3, None, TypeError, "spec must be a list or a dict.*it is 3"),
        (["a"], ["a", "a"], ValueError, "columns lists 'a' 2 times"),
        (["a"], {"a", "b"}, TypeError, "in the data's order"),
        (["a"], "ab", TypeError, "columns is 'ab'"),
        ([], [], ValueError, "columns is empty"),
    ],
)
def test_faulty_specs_are_refused(spec, columns, error, message):
    with pytest.raises(error, match=message):
        Tree(spec, columns)
