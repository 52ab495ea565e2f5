"""Cells bounded on both sides, delayed entry, and orthant probabilities, against the oracle."""

import functools
import itertools

import jax
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_nac as nac

SPEC = [2, [0, 3, 1]]
TREE = nac.Tree(SPEC)
WEIBULL = np.array([[1.2, 0.9, 1.6, 1.0], [1.4, 0.8, 1.1, 2.0]])
MODERATE = {"Clayton": [0.8, 2.0], "Gumbel": [1.3, 2.1], "Joe": [1.4, 2.5]}
STRONG = {"Clayton": [8.0, 18.0], "Gumbel": [5.0, 10.0], "Joe": [8.0, 18.0]}
# A family and its survival switch. The certified values cover the others.
MODELS = [("Clayton", True), ("Gumbel", True), ("Joe", False)]
ROWS = 16


def build(family="Clayton", survival=True, theta=None, weibull=WEIBULL, **options):
    generator = getattr(nac, family)(MODERATE[family] if theta is None else theta)
    margins = dist.Weibull(*weibull)
    return nac.NestedArchimedean(TREE, generator, margins, survival=survival, **options)


def all_masks(statuses):
    letters = np.array([list(status) for status in statuses])
    return {word: letters == letter for letter, word in oracle.KEYWORDS.items()}


def by_oracle(family, survival, theta, value, statuses, **bounds):
    generators, model = [(family, p) for p in theta], {"survival": survival, "weibull": WEIBULL}
    rows = [{name: array[row] for name, array in bounds.items()} for row in range(len(value))]
    return np.array(
        [
            oracle.log_prob(SPEC, generators, x, status, **model, **row)
            for x, status, row in zip(value, statuses, rows, strict=True)
        ]
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def traced(family, survival, theta, value, upper, masks):
    return build(family, survival, theta, upper=upper, **masks).log_prob(value)


def compare(family, survival, theta, value, upper, statuses):
    """log_prob with everything traced, and the oracle's."""
    found = traced(family, survival, np.array(theta), value, upper, all_masks(statuses))
    return np.asarray(found), by_oracle(family, survival, theta, value, statuses, upper=upper)


def ordinary_rows(seed=0):
    rng = np.random.default_rng(seed)
    value = rng.uniform(0.2, 1.5, (ROWS, 4))
    statuses = ["lrio", "iiii", "llll", "rrrr", "oooo", "mmmm"]
    statuses += ["".join(row) for row in rng.choice(list("olriim"), (ROWS - 6, 4))]
    return value, value + rng.uniform(0.1, 1, value.shape), statuses


def narrow_rows():
    value = ordinary_rows()[0]
    rows = itertools.product([1e-3, 1e-6, 1e-9, 1e-12], ["oioo", "iiro", "lmii", "iiii"])
    widths, statuses = zip(*rows, strict=True)
    return value, value + np.array(widths)[:, None] * [1, 2, 1, 3], statuses


def early_rows():
    rows = itertools.product([1e-2, 1e-5, 1e-9, 1e-14], ["looo", "llro", "lill", "llll"])
    times, statuses = zip(*rows, strict=True)
    is_left = all_masks(statuses)["left_censored"]
    value = ordinary_rows()[0] * np.where(is_left, np.array(times)[:, None], 1)
    return value, value + 0.3, statuses


def discordant_rows():
    times = [[0.05, 2, 0.5, 0.1], [2, 0.05, 0.1, 1.5], [0.3, 1, 3, 0.6], [0.02, 0.03, 4, 2]]
    value, statuses = zip(*itertools.product(times, ["iiii", "lrio", "rloi", "oioo"]), strict=True)
    return np.array(value), 1.3 * np.array(value), statuses


def spread_rows():
    """Cells whose widths, on the generator's scale, are many orders of magnitude apart."""
    rng = np.random.default_rng(4)
    value = 10 ** rng.uniform(-3, 0.6, (ROWS, 4))
    upper = value * (1 + 10 ** rng.uniform(-4, 1, value.shape))
    value[:3] = [[0.49, 3.7, 0.25, 1.86], [0.57, 1.6e-5, 0.91, 1.67], [1.44, 0.83, 0.31, 0.97]]
    upper[:3] = [[0.56, 14.9, 0.251, 9], [9, 5.4e-5, 9, 9], [5.3, 9, 9, 1.3]]
    others = ["".join(row) for row in rng.choice(list("olriii"), (ROWS - 3, 4))]
    return value, upper, ["iiil", "liol", "irli", *others]


HARD = {
    "narrow": (MODERATE, narrow_rows),
    "early": (MODERATE, early_rows),
    "discordant": (STRONG, discordant_rows),
    "spread": (STRONG, spread_rows),
}


@pytest.mark.parametrize(("family", "survival"), MODELS)
def test_every_kind_of_cell_in_one_row(family, survival):
    found, expected = compare(family, survival, MODERATE[family], *ordinary_rows())
    assert_allclose(found, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(("family", "survival"), MODELS)
@pytest.mark.parametrize("kind", HARD)
def test_hard_rows_are_right_or_refused(kind, family, survival):
    thetas, rows = HARD[kind]
    found, expected = compare(family, survival, thetas[family], *rows())
    is_kept = ~np.isnan(found)
    assert_allclose(found[is_kept], expected[is_kept], rtol=0, atol=1e-4)
    assert is_kept.sum() >= (ROWS if kind == "narrow" else 0.75 * ROWS)


@pytest.mark.quick
def test_concrete_masks_give_each_row_its_own_corners():
    value, upper, statuses = (part[:5] for part in ordinary_rows())
    found = jax.jit(build(upper=upper, **all_masks(statuses)).log_prob)(value)
    expected = by_oracle("Clayton", True, MODERATE["Clayton"], value, statuses, upper=upper)
    assert_allclose(found, expected, rtol=0, atol=1e-8)


@pytest.mark.slow
def test_twelve_intervals_in_a_row():
    spec, rng = [[0, 1, 2, 3, 4], [5, 6, 7, 8], 9, 10, 11], np.random.default_rng(1)
    generators, weibull = [("Clayton", p) for p in (0.8, 1.5, 2.5)], np.ones((2, 12))
    options = {"survival": True, "weibull": weibull}
    for width in (1.0, 0.1, 1e-6):
        value = rng.uniform(0.3, 1.5, 12)
        joint = nac.NestedArchimedean(
            nac.Tree(spec),
            nac.Clayton([0.8, 1.5, 2.5]),
            dist.Weibull(*weibull),
            survival=True,
            interval_censored=True,
            upper=value + width,
        )
        found = float(log_prob(joint, value))
        truth = oracle.log_prob(spec, generators, value, "i" * 12, upper=value + width, **options)
        assert found == pytest.approx(truth, abs=1e-4)


@jax.jit
def log_prob(joint, value):
    return joint.log_prob(value)


@pytest.mark.slow
def test_a_row_that_is_nan_if_traced_raises_if_concrete():
    # The sixteen corners are within 1e-11 of 1, and their sum is 1e-28.
    value = np.array([7e-15, 5e-15, 3e-15, 9e-15])
    joint = build("Gumbel", left_censored=True)
    found = float(log_prob(joint, value))
    if np.isnan(found):
        with pytest.raises(FloatingPointError, match="row 0 has lost its digits"):
            joint.log_prob(value)
    else:
        expected = by_oracle("Gumbel", True, MODERATE["Gumbel"], [value], ["llll"])
        assert found == pytest.approx(expected[0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "survival"), [("Clayton", True), ("Gumbel", False)])
def test_bounds_of_0_and_inf_are_one_sided_cells_with_finite_gradients(family, survival):
    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def run(inputs, masks):
        theta, weibull, value, upper = inputs
        rows = build(family, survival, theta, weibull, upper=upper, **masks).log_prob(value)
        return rows.sum(), rows

    theta, inf = np.array(MODERATE[family]), np.inf
    lower = np.array([[0, 0.5, 0, 0.7], [0, 0, 0, 0], [0.3, 0.4, 0.5, 0.6], [0, 0, 0, 0]])
    upper = np.array([[0.6, inf, inf, 1], [1, 2, 1, 2], [inf] * 4, [inf] * 4])
    gradients, rows = run((theta, WEIBULL, lower, upper), all_masks(["iiii"] * 4))
    assert all(np.isfinite(gradient).all() for gradient in gradients)

    statuses = ["lrmi", "llll", "rrrr", "mmmm"]
    value = np.where(lower == 0, upper, lower)
    assert_allclose(
        rows, by_oracle(family, survival, theta, value, statuses, upper=upper), atol=1e-9
    )
    one_sided, _ = run((theta, WEIBULL, value, upper), all_masks(statuses))
    assert_allclose(gradients[1], one_sided[1], rtol=1e-9)
    direction, options = [0.4, 1.0], {"survival": survival, "weibull": WEIBULL}
    slope = sum(
        oracle.slope(SPEC, [(family, p) for p in theta], direction, x, status, upper=u, **options)
        for x, status, u in zip(value, statuses, upper, strict=True)
    )
    assert np.asarray(gradients[0]) @ direction == pytest.approx(slope, rel=1e-6)


def flat(dim, **options):
    tree, margins = nac.Tree(list(range(dim))), dist.Weibull(1.0, 1.0)
    return nac.NestedArchimedean(tree, nac.Clayton(1.5), margins, survival=True, **options)


def test_max_two_sided_states_the_corners_of_traced_masks():
    statuses, value = ["ooroo", "olroo", "rrool", "lorlo", "ooool"], np.linspace(0.3, 1.4, 5)
    run = jax.jit(lambda masks: flat(5, max_two_sided=1, **masks).log_prob(value))
    options = {"survival": True, "weibull": np.ones((2, 5))}
    expected = [
        oracle.log_prob([*range(5)], [("Clayton", 1.5)], value, s, **options) for s in statuses
    ]
    expected[3] = np.nan  # It has more than was stated.
    assert_allclose(run(oracle.masks(statuses)), expected, atol=1e-9)


def test_max_two_sided_of_0_is_not_mistaken_for_an_impossible_row():
    run = jax.jit(lambda left: flat(5, max_two_sided=0, left_censored=left).log_prob(np.ones(5)))
    assert np.isnan(run(np.arange(5) == 0))


@pytest.mark.quick
def test_traced_masks_need_max_two_sided_only_in_a_large_tree():
    built = jax.eval_shape(lambda mask: flat(300, left_censored=mask), np.zeros((2, 300), bool))
    assert built.batch_shape == (2,)
    with pytest.raises(ValueError, match="Pass max_two_sided=k"):
        jax.eval_shape(lambda mask: flat(301, left_censored=mask), np.zeros(301, bool))
    for count in (-1, 1.5):
        with pytest.raises(ValueError, match=f"max_two_sided is {count}"):
            flat(5, max_two_sided=count)


@pytest.mark.quick
def test_too_many_corners_in_too_large_a_tree_are_refused_at_once():
    message, column = "cells.*300 columns the limit is 14.*Latent times", np.arange(301)
    assert flat(301, left_censored=column < 14, right_censored=column >= 14).survival
    assert flat(300, left_censored=True).survival
    with pytest.raises(ValueError, match=message):
        flat(301, left_censored=column < 15)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda m: flat(301, left_censored=m, max_two_sided=15), column < 0)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: flat(301).log_cdf(np.where(column < 15, 1.0, np.inf)))


@pytest.mark.parametrize("survival", [True, False])
def test_entry_is_divided_out(survival):
    value, upper, statuses = ordinary_rows(2)
    entry = value * np.random.default_rng(3).choice([0, 0.3, 0.9], value.shape)
    masks = all_masks(statuses)

    @jax.jit
    def run(value, entry, masks):
        return build("Clayton", survival, upper=upper, entry=entry, **masks).log_prob(value)

    theta = MODERATE["Clayton"]
    expected = by_oracle("Clayton", survival, theta, value, statuses, upper=upper, entry=entry)
    holes = np.where(masks["missing"], np.nan, value)
    assert_allclose(run(holes, entry, masks), expected, rtol=0, atol=1e-8)

    # A missing cell need not have an entry.
    none, zero = (np.where(masks["missing"], filler, entry) for filler in (np.nan, 0))
    assert_allclose(run(holes, none, masks), run(holes, zero, masks), atol=1e-12, equal_nan=False)
    # Traced, a value before its entry makes the row impossible.
    assert_array_equal(np.asarray(run(value, value + 0.01, masks))[:5], -np.inf)


@pytest.mark.parametrize("survival", [True, False])
def test_cdf_and_log_survival(survival):
    joint = build("Gumbel", survival, right_censored=[True, False, False, False], entry=0.1)
    value = np.array(
        [[0.4, 1.3, 0.9, 0.6], [0.05, 0.02, 0.1, 0.2], [5, 7, 9, 3], [1, np.inf, 1, 0]]
    )
    run = jax.jit(lambda x: (joint.log_cdf(x), joint.cdf(x), joint.log_survival(x)))
    log_cdf, cdf, log_survival = map(np.asarray, run(value))
    for found, status in [(log_cdf, "llll"), (log_survival, "rrrr")]:
        expected = by_oracle("Gumbel", survival, MODERATE["Gumbel"], value[:3], [status] * 3)
        assert_allclose(found, [*expected, -np.inf], rtol=0, atol=1e-7)
    assert_allclose(cdf, np.exp(log_cdf), rtol=1e-14)

    # The ends of the support leave a cell out.
    ends = np.array([[0.7, np.inf, np.inf, np.inf], [0.7, 0, -1, -np.inf], [np.inf] * 4, [0] * 4])
    _, cdf, log_survival = map(np.asarray, run(ends))
    hazard = (0.7 / WEIBULL[0, 0]) ** WEIBULL[1, 0]
    assert_allclose(cdf, [-np.expm1(-hazard), 0, 1, 0], atol=1e-12)
    assert_allclose(log_survival, [-np.inf, -hazard, -np.inf, 0], atol=1e-12)


CELL = np.array([False, True, False, False])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interval_censored": CELL}, "interval_censored and upper go together"),
        ({"upper": 2.0}, "interval_censored and upper go together"),
        ({"interval_censored": CELL, "upper": 0.5}, r"column 1 is \(1.0, 0.5\].*must be above"),
        ({"interval_censored": CELL, "upper": 1.0}, r"column 1 is \(1.0, 1.0\].*exact time"),
        ({"interval_censored": CELL, "upper": np.nan}, r"column 1 is \(1.0, nan\]"),
        ({"interval_censored": CELL, "upper": np.ones(3)}, r"upper has the shape \(3,\)"),
        ({"left_censored": CELL, "right_censored": CELL}, "Both right_censored and left_censored"),
        ({"entry": 2.0 * CELL}, "value is 1.0 in column 1, but its entry is 2.0"),
        ({"entry": 1.0 * CELL, "left_censored": CELL}, "column 1, but its entry is 1.0"),
        ({"entry": np.where(CELL, np.nan, 0)}, "column 1, but its entry is nan"),
        ({"entry": np.zeros(7)}, r"entry has the shape \(7,\).*entry\[:, None\]"),
    ],
)
def test_faulty_bounds_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options).log_prob(np.ones(4))


def test_traced_empty_intervals_give_minus_inf():
    value = ordinary_rows()[0]
    upper = value + np.resize([0, -0.1, np.nan, -np.inf], (ROWS, 1))
    rows = traced("Clayton", True, np.array([0.8, 2.0]), value, upper, all_masks(["oior"] * ROWS))
    assert_array_equal(rows, -np.inf)


def test_masking_a_row_does_not_make_its_bounds_faulty():
    # NumPyro puts its own value in a masked row, which knows nothing of upper or of entry.
    value, keep = np.full((2, 4), 0.2), np.array([True, False])
    joint = build(entry=[0, 0, 0, 1.5])
    value[:, 3] = 2.0
    assert_allclose(joint.mask(keep).log_prob(value), joint.log_prob(value) * keep)


@pytest.mark.slow
def test_max_two_sided_bounds_a_traced_entry():
    tree, entry = nac.Tree(range(16)), np.append([0.3, 0.2], np.zeros(14))
    time = np.linspace(0.5, 2, 16)

    def log_prob(entry, **options):
        joint = nac.NestedArchimedean(
            tree, nac.Clayton(1.0), dist.Exponential(), entry=entry, **options
        )
        return joint.log_prob(time)

    traced = jax.jit(lambda entry: log_prob(entry, max_two_sided=2))
    np.testing.assert_allclose(traced(entry), jax.jit(lambda: log_prob(entry))(), rtol=1e-10)
    assert np.isnan(traced(entry + 0.1))
