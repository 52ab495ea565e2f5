"""Learning a tree. The rates over many seeds and families are in benchmarks/tree_recovery.py."""

import jax
import numpy as np
import pandas as pd
import pytest

import numpyro_nac as nac
from numpyro_nac.data import structure
from numpyro_nac.data.structure import suggest_tree

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

THREE_LEVELS = nac.Tree([[0, 1, [2, 3, 4]], [5, 6, [7, 8]], [9, 10], 11])
TWO_GROUPS = nac.Tree([[0, 1, 2], [3, 4, 5]])


def grouped(labels, rows=500, seed=0, shared=0.5, within=1.0):
    """Normal columns with one factor for all, and one for each label."""
    rng = np.random.default_rng(seed)
    factors = within * rng.normal(size=(rows, max(labels) + 1))[:, labels]
    return rng.normal(size=factors.shape) + factors + shared * rng.normal(size=(rows, 1))


def two_groups(**options):
    return grouped([0, 0, 0, 1, 1, 1], **options)


@pytest.mark.slow
def test_three_levels_are_recovered_under_censoring():
    generator = nac.Clayton.from_tau(np.array([0.2, 0.4, 0.6, 0.35, 0.55, 0.45]))
    copula = nac.NestedArchimedean(THREE_LEVELS, generator, survival=True)
    time = -np.log1p(-np.asarray(copula.sample(jax.random.key(0), (20, 2000))))
    end = np.random.default_rng(0).exponential(7 / 3, time.shape)
    assert (time > end).mean() == pytest.approx(0.3, abs=0.01)
    trees = [
        suggest_tree(value, right_censored=censored)
        for value, censored in zip(np.minimum(time, end), time > end, strict=True)
    ]
    assert trees.count(THREE_LEVELS) >= 18


@pytest.mark.parametrize("shared", [0.0, 1.0])
def test_noise_forms_no_groups(shared):
    trees = [suggest_tree(two_groups(rows=100, seed=s, shared=shared, within=0)) for s in range(30)]
    assert sum(tree.num_nodes > 1 for tree in trees) <= 1


def test_rare_independent_events_form_no_groups():
    for seed in range(5):
        time = two_groups(rows=3000, seed=seed, shared=0, within=0)
        assert suggest_tree(np.minimum(time, -1.5), right_censored=time > -1.5).num_nodes == 1


def test_98_columns():
    labels = [column % 11 for column in range(98)]
    found = suggest_tree(grouped(labels, rows=250))
    assert found == nac.Tree([list(range(first, 98, 11)) for first in range(11)])


@pytest.mark.quick
def test_a_frame_gives_its_names_in_any_order():
    frame = pd.DataFrame(two_groups(), columns=list("abcdef"))[list("daebfc")]
    assert suggest_tree(frame) == nac.Tree([list("def"), list("abc")], list("daebfc"))
    with pytest.raises(ValueError, match="Reorder the table"):
        suggest_tree(frame, columns=list("abcdef"))


def test_every_kind_of_cell():
    value = two_groups(rows=1000)
    kind = np.random.default_rng(1).integers(0, 8, value.shape)
    bound = np.random.default_rng(2).normal(size=value.shape)
    right, left = (kind == 0) & (value > bound), (kind == 1) & (value <= bound)
    seen = np.select([right | left, kind == 2, kind == 3], [bound, np.floor(value), np.nan], value)
    masks = {"right_censored": right, "left_censored": left, "missing": kind == 3}
    assert suggest_tree(seen, interval_censored=kind == 2, upper=seen + 1, **masks) == TWO_GROUPS


def test_the_jackknife_matches_the_known_error_in_rows_and_in_batches(monkeypatch):
    rows = 2000
    _, orders = structure.read_orders(grouped([0, 1], rows, shared=0), None)
    exact = np.sqrt(2 * (2 * rows + 5) / (9 * rows * (rows - 1)))
    for stored, batches, tolerance in [(rows, rows, 0.05), (200, 200, 0.15)]:
        monkeypatch.setattr(structure, "_MOST_STORED", stored)
        _, moves = structure._tau(structure._tally_pairs(orders)[0])
        assert len(moves) == batches
        assert np.linalg.norm(moves) == pytest.approx(exact, rel=tolerance)


def test_stricter_settings_give_a_flatter_tree():
    value = two_groups()
    assert suggest_tree(value) == TWO_GROUPS
    assert suggest_tree(value, min_gap=0.5).num_nodes == 1
    assert suggest_tree(value, alpha=1e-200).num_nodes == 1


@pytest.mark.quick
def test_columns_that_say_nothing_hang_from_the_root():
    value = np.column_stack([two_groups(), np.ones(500), two_groups()[:, :3]])
    value[:, 8] = value[3:, 9] = np.nan
    with pytest.warns(UserWarning, match=r"place the columns \[6, 7, 8, 9\]"):
        tree = suggest_tree(value, right_censored=np.arange(10) == 7, missing=np.isnan(value))
    assert tree == nac.Tree([[0, 1, 2], [3, 4, 5], 6, 7, 8, 9])


def test_too_few_rows_or_columns_give_a_flat_tree():
    with pytest.warns(UserWarning, match="too little"):
        assert suggest_tree(two_groups(rows=5)) == nac.Tree(list(range(6)))
    assert suggest_tree(two_groups()[:, :1]) == nac.Tree([0])
    assert suggest_tree(two_groups()[:, :2]) == nac.Tree([0, 1])


def test_columns_never_seen_together_are_joined_through_a_third():
    value = two_groups(rows=1000)
    value[:500, 0] = value[500:, 1] = np.nan
    assert suggest_tree(value, missing=np.isnan(value)) == TWO_GROUPS


def test_groups_never_seen_together_stay_apart():
    values = np.array([two_groups(seed=seed) for seed in range(20)])
    values[:, :250, :3] = values[:, 250:, 3:] = np.nan
    assert sum(suggest_tree(value, missing=np.isnan(value)) == TWO_GROUPS for value in values) >= 18


def test_a_copied_column_is_paired_with_its_copy():
    assert suggest_tree(two_groups()[:, [0, 1, 2, 0]]) == nac.Tree([[0, 3], 1, 2])


def test_negative_dependence_is_reported_and_forms_no_group():
    value = grouped([0, 1, 2], shared=0)
    value = np.column_stack([value, -value.sum(axis=1)])
    with pytest.warns(UserWarning, match=r"and 3 depend negatively \(tau = -0\.\d+\), as do 2"):
        assert suggest_tree(value).num_nodes == 1


def test_uneven_censoring_is_reported():
    value, end = two_groups(), np.array([-1.0, 9, 9, 9, 9, 9])
    with pytest.warns(UserWarning, match=r"uneven: 100% .* but \d\d% in 0"):
        suggest_tree(np.minimum(value, end), right_censored=value > end)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 5}, "alpha is 5"),
        ({"min_gap": -0.1}, "min_gap is -0.1"),
        ({"columns": ["a", "b"]}, "2 names, but value has 6"),
    ],
)
def test_faulty_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        suggest_tree(two_groups(), **options)
