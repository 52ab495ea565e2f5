"""``Mixture`` against the oracle, and NumPyro's own mixtures of the distribution."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints
from numpyro.distributions.batch_util import promote_batch_shape
from scipy import stats

import numpyro_nac as nac
from numpyro_nac.distributions import mixture_weights as sums

KEY, INF, PAIR = jax.random.key(0), np.inf, nac.Tree([0, 1])
WEIBULL = np.array([1.0, 1.5, 0.8]), np.array([1.2, 0.9, 1.6])
# A spec, a family and a side for each component. The first and the last share one program.
KINDS = [
    ([0, [1, 2]], "Clayton", True),
    ([0, 1, 2], "Gumbel", (True, False, True)),
    ([0, [1, 2]], "Clayton", True),
]
THETAS = [np.array([0.5, 3.0]), np.array([1.8]), np.array([2.0, 2.5])]
STATUS = ["ooo", "rom", "oir", "lro"]
VALUE = np.array([[0.5, 0.9, 0.7], [0.6, 0.4, np.nan], [1.4, 0.5, 0.3], [0.9, 1.1, 0.6]])
UPPER, ENTRY = VALUE + 0.6, np.array([0.3, 0.2, 0.1])
WEIGHTS = np.array([[0.2, 0.5, 0.3], [0.6, 0.0, 0.4], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4]])


def censored(weights=WEIGHTS, thetas=THETAS):
    options = {"upper": UPPER, "entry": ENTRY, **oracle.masks(STATUS)}
    margins = dist.Weibull(*WEIBULL)
    components = [
        nac.NestedArchimedean(
            nac.Tree(spec), getattr(nac, family)(theta), margins, survival=side, **options
        )
        for (spec, family, side), theta in zip(KINDS, thetas, strict=True)
    ]
    return nac.Mixture(weights, components)


def masses(value, status, upper=None, thetas=THETAS):
    """Each component's likelihood before selection. A missing cell is above its entry."""
    letters = np.array(list(status))
    upper = np.where(letters == "l", value, value if upper is None else upper)
    value = np.where((letters == "l") | (letters == "m"), ENTRY, value)
    status = status.replace("l", "i").replace("m", "r")
    return np.exp(
        [
            oracle.log_prob(
                spec,
                [(family, t) for t in theta],
                value,
                status,
                upper=upper,
                survival=side,
                weibull=WEIBULL,
            )
            for (spec, family, side), theta in zip(KINDS, thetas, strict=True)
        ]
    )


def expected_log_prob(weights=WEIGHTS, thetas=THETAS):
    rows = np.array([masses(*row, thetas) for row in zip(VALUE, STATUS, UPPER, strict=True)])
    return np.log((weights * rows).sum(-1) / (weights @ masses(ENTRY, "mmm", thetas=thetas)))


@pytest.mark.slow
def test_the_likelihood_and_its_gradient_with_entry_and_weights_by_row():
    def total(weights, thetas):
        rows = censored(weights, thetas).log_prob(VALUE)
        return rows.sum(), rows

    (by_weight, by_theta), rows = jax.jit(jax.grad(total, (0, 1), has_aux=True))(WEIGHTS, THETAS)
    assert_allclose(rows, expected_log_prob(), atol=1e-9)
    step = 1e-6 * np.arange(1, 13).reshape(4, 3) / 12  # it moves the weight of 0 too
    change = expected_log_prob(WEIGHTS + step) - expected_log_prob(WEIGHTS - step)
    assert_allclose((by_weight * step).sum(-1), change / 2, rtol=1e-6)
    steps = [1e-6 * np.array(x) for x in ([1.0, -2.0], [0.7], [-0.4, 1.5])]
    ends = [[t + sign * s for t, s in zip(THETAS, steps, strict=True)] for sign in (1, -1)]
    change = (expected_log_prob(thetas=ends[0]) - expected_log_prob(thetas=ends[1])).sum()
    assert_allclose(sum(map(np.dot, by_theta, steps)), change / 2, rtol=1e-6)


def pairs(weights, thetas=(0.3, 6.0), margins=None, **options):
    components = [nac.NestedArchimedean(PAIR, nac.Clayton(t), margins, **options) for t in thetas]
    return nac.Mixture(weights, components)


def pair_mass(value, status, weights=(0.4, 0.6), thetas=(0.3, 6.0), survival=True):
    """The weighted sum over ``pairs``, with uniform margins."""
    logs = [
        oracle.log_prob([0, 1], [("Clayton", t)], value, status, survival=survival) for t in thetas
    ]
    return np.dot(weights, np.exp(logs))


@pytest.mark.slow
def test_residuals_curves_and_draws_follow_the_rows_own_weights():
    """Selection and an observed cell each move the weights far from their prior values."""
    entry, value, times = np.array([0.5, 0.6]), np.array([0.9, 0.7]), np.array([0.65, 0.8, 0.93])

    @jax.jit
    def run():
        options = {"survival": True, "entry": entry, "right_censored": np.array([False, True])}
        mixture = pairs([0.4, 0.6], **options)
        return (
            mixture.rosenblatt(value),
            mixture.conditional_survival(value, 1, times),
            mixture.sample(KEY, (4000,)),
            mixture.sample_conditional(KEY, value, (4000,)),
        )

    residuals, curve, draws, completed = run()
    seen, given = pair_mass(entry, "rr"), pair_mass([0.9, 0.6], "or")
    expected = [1 - pair_mass([0.9, 0.6], "rr") / seen, 1 - pair_mass(value, "or") / given]
    assert_allclose(residuals, expected, rtol=1e-9)
    later = np.array([pair_mass([0.9, max(t, 0.7)], "or") for t in times]) / pair_mass(value, "or")
    assert_allclose(curve, later, rtol=1e-9)
    assert_array_equal(completed[:, 0], 0.9)
    assert_allclose((completed[:, 1:] > times).mean(0), later, atol=0.025)
    for corner in ([0.5, 0.6], [0.8, 0.8], [0.5, 0.9]):
        share = (draws > np.array(corner)).all(-1).mean()
        assert_allclose(share, pair_mass(corner, "rr") / seen, atol=0.025)


@pytest.mark.quick
def test_orthants_tails_and_masked_values():
    corners = np.array([[0.3, 0.6], [1e-20, 2e-20]])
    masked = np.ma.masked_invalid([0.3, np.nan])

    @jax.jit
    def run():
        mixture = pairs([0.4, 0.6], survival=True)
        one_column = mixture.log_survival(masked), mixture.log_prob(masked)
        return mixture.log_survival(corners), mixture.cdf(corners[0]), one_column

    log_survival, cdf, one_column = run()
    assert_allclose(log_survival, [np.log(pair_mass(corners[0], "rr")), -3e-20], rtol=1e-9)
    assert_allclose(cdf, pair_mass(corners[0], "ll"), rtol=1e-9)
    assert_allclose(one_column, [np.log(0.7), 0.0], atol=1e-12)

    lower, upper = jax.jit(lambda: censored().tail_dependence())()
    assert_allclose(lower[:, 0, 2], WEIGHTS[:, 1] * (2 - 2 ** (1 / 1.8)))
    assert_allclose(upper[:, 1, 2], WEIGHTS @ [2 ** (-1 / 3), 0, 2 ** (-1 / 2.5)])


def test_what_has_no_weight_spoils_nothing_and_what_is_invalid_is_refused():
    value = np.array([[0.1, 0.2], [0.6, 0.7]])

    @jax.jit
    def run(weights, thetas):
        def total(weights, thetas):
            return pairs(weights, thetas).log_prob(value).sum()

        return jax.value_and_grad(total, (0, 1))(weights, thetas)

    def density(theta):
        power = ((value**-theta).sum(-1) - 1) ** (-1 / theta - 2)
        return (1 + theta) * value.prod(-1) ** (-1 - theta) * power

    def expected(weights, thetas):
        return np.log(weights[0] * density(thetas[0]) + weights[1] * density(thetas[1])).sum()

    for weights, thetas in np.array([[[0.4, 0.6], [2.0, 0.9]], [[1.0, 0.0], [2.0, 5.0]]]):
        found, (by_weight, by_theta) = run(weights, thetas)
        assert_allclose(found, expected(weights, thetas), rtol=1e-10)
        for index, step in enumerate(1e-6 * np.eye(2)):
            change = expected(weights + step, thetas) - expected(weights - step, thetas)
            assert_allclose(by_weight[index], change / 2e-6, rtol=1e-6)
            change = expected(weights, thetas + step) - expected(weights, thetas - step)
            assert_allclose(by_theta[index], change / 2e-6, rtol=1e-6)
    for unused in (-5.0, np.nan, 1e300):
        found, slopes = run(np.array([1.0, 0.0]), np.array([2.0, unused]))
        assert_allclose(found, np.log(density(2.0)).sum(), rtol=1e-10)
        assert_allclose(slopes[1], [by_theta[0], 0.0], rtol=1e-10)
    for weights, thetas in np.array(
        [[[0.5, 0.5], [2.0, -5.0]], [[0.5, 0.6], [2.0, 5.0]], [[1.5, -0.5], [2.0, 5.0]]]
    ):
        found, slopes = run(weights, thetas)
        assert found == -INF
        assert np.isfinite(slopes).all()


def test_a_component_with_no_mass_has_no_share_and_no_slope():
    weights, logs = np.array([0.2, 0.5, 0.3]), np.array([-900.0, -INF, -900.0 + np.log(2)])

    def mean(weights, logs):
        return sums.average(sums.posterior_weights(weights, logs), np.array([1.0, np.nan, 0.0]))

    both = jax.jit(lambda *x: [jax.value_and_grad(f, (0, 1))(*x) for f in (sums.log_total, mean)])
    (total, slopes), (first, (_, by_log)) = both(weights, logs)
    assert_allclose([total, first], [np.log(0.8) - 900, 0.25])
    assert_allclose(slopes, [[1.25, 0, 2.5], [0.25, 0, 0.75]])
    assert_allclose(by_log, [0.1875, 0, -0.1875])
    (total, slopes), (first, _) = both(weights, np.full(3, -INF))
    assert_array_equal([total, first, *np.ravel(slopes)], [-INF, np.nan, *[0] * 6])


@pytest.mark.slow
def test_discrete_outcomes_match_the_oracle_and_the_draws_and_state_their_error():
    margins, sides = [dist.Bernoulli(0.3), dist.Binomial(2, 0.5)], (False, (True, False))
    outcomes = np.array([[a, b] for a in (0, 1) for b in (0, 1, 2)])

    @jax.jit
    def run():
        mixture = nac.Mixture([0.4, 0.6], [pair(margins, survival=side) for side in sides])
        errors = [one.log_prob_error(outcomes) for one in (mixture, *mixture.components)]
        return mixture.log_prob(outcomes), errors, mixture.sample(KEY, (5000,))

    log_prob, (error, *errors), draws = run()
    cuts = np.array([[0, 0.7, 1, 1], [0, 0.25, 0.75, 1]])
    each = [
        [
            oracle.log_prob([0, 1], [("Clayton", 2.0)], low, "ii", upper=high, survival=side)
            for side in sides
        ]
        for low, high in zip(cuts[[0, 1], outcomes], cuts[[0, 1], outcomes + 1], strict=True)
    ]
    terms = np.exp(each) * [0.4, 0.6]
    assert_allclose(np.exp(log_prob), terms.sum(-1), rtol=1e-9)
    assert_allclose((draws[:, None] == outcomes).all(-1).mean(0), terms.sum(-1), atol=0.02)
    assert error.max() > 0
    assert_allclose(error, (terms * np.transpose(errors)).sum(-1) / terms.sum(-1), rtol=1e-6)


def test_each_row_gets_a_draw_of_its_own_from_the_component_that_it_picked():
    """The first component needs two blocks of draws, and its columns move against each other."""
    sides = [(False, True), (False, False)]
    components = [nac.NestedArchimedean(PAIR, nac.Gumbel(200.0), survival=side) for side in sides]
    mixture = nac.Mixture([[1.0, 0.0], [0.0, 1.0], [0.8, 0.2]], components)
    draws = np.asarray(mixture.sample(KEY, (500,)))
    assert len(np.unique(draws)) == draws.size
    assert_allclose(((draws - 0.5).prod(-1) < 0).mean(0), [1.0, 0.0, 0.8], atol=0.05)


def test_copies_that_vmap_stacks_and_pickles():
    weights, thetas = np.array([[0.4, 0.6], [0.9, 0.1]]), np.array([[0.3, 6.0], [1.0, 2.0]])
    value = np.array([[0.3, 0.6], [0.8, 0.7]])
    stacked = promote_batch_shape(jax.jit(jax.vmap(pairs))(weights, thetas))
    stacked = pickle.loads(pickle.dumps(stacked))
    assert stacked.batch_shape == (2,)

    @jax.jit
    def run(mixture):
        return mixture.log_prob(value[:, None]), mixture.tail_dependence()[0][:, 0, 1]

    log_prob, lower = run(stacked)
    copies = list(zip(weights, thetas, strict=True))
    expected = [[pair_mass(row, "oo", *one, survival=False) for one in copies] for row in value]
    assert_allclose(log_prob, np.log(expected), rtol=1e-9)
    assert_allclose(lower, (weights * 2 ** (-1 / thetas)).sum(-1))


def pair(margins=None, tree=PAIR, **options):
    return nac.NestedArchimedean(tree, nac.Clayton(2.0), margins, **options)


@pytest.mark.quick
def test_bad_input_is_named():
    half, mask, wide = [0.5, 0.5], np.array([True, False]), dist.Normal(np.zeros(2), 2.0)
    for weights, components, message in [
        (half, pair(), "Pass a list"),
        (half, [pair(), wide], "Component 1 is a Normal"),
        ([1.0], [pair(), pair()], "over the 2 components"),
        ([half, [0.5, 0.6]], [pair(), pair()], r"weights\[1\] is .* sum 1.1"),
        ([1.5, -0.5], [pair(), pair()], "0 or more"),
        ([half] * 3, [pair(missing=np.zeros((4, 2)))] * 2, "rows disagree"),
        (half, [pair(), pair(tree=nac.Tree([], ["a", "b"]))], "same columns="),
        (half, [pair(), pair(wide)], "differ in marginal_dist"),
        (half, [pair(dist.Normal()), pair(wide)], "differ in marginal_dist"),
        (half, [pair([dist.Cauchy()] * 2), pair(wide)], "differ in marginal_dist"),
        (half, [pair(missing=mask), pair()], "differ in missing"),
        (half, [pair(left_censored=mask), pair(left_censored=~mask)], "differ in left_censored"),
        (half, [pair(entry=0.1), pair(entry=0.2)], "differ in entry"),
        (half, [pair(interval_censored=mask, upper=u) for u in (0.5, 0.7)], "in upper"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            nac.Mixture(weights, components)
    with pytest.raises(ValueError, match="value and weights have the same rows in another order"):
        pairs(pd.DataFrame([half, [0.1, 0.9]], [1, 0])).log_prob(pd.DataFrame([half, half]))
    alike = [pair(wide, missing=[False, False]), pair(dist.Normal(0.0, 2.0).expand([2]))]
    assert nac.Mixture(half, alike).event_shape == (2,)


def test_numpyros_same_family_takes_entry_and_masks_with_its_own_meaning():
    value, entry = np.array([[0.7, np.nan], [0.9, 0.0], [0.6, 0.8]]), np.zeros((3, 2))
    entry[:, 0], status = [0.5, 0.2, 0.4], ["om", "or", "oo"]
    by_row = {name: x[:, None] for name, x in (oracle.masks(status) | {"entry": entry}).items()}
    generator = nac.Clayton(np.array([[0.3], [6.0]]))
    component = nac.NestedArchimedean(PAIR, generator, survival=True, **by_row)
    mixture = dist.MixtureSameFamily(dist.Categorical(np.array([0.4, 0.6])), component)
    keep, twice = np.array([True, True, False]), np.stack([value] * 2)
    found = jax.jit(lambda: (mixture.log_prob(twice), mixture.mask(keep).log_prob(value)))()
    each = [
        [
            oracle.log_prob([0, 1], [("Clayton", theta)], x, s, entry=e, survival=True)
            for theta in (0.3, 6.0)
        ]
        for x, s, e in zip(value, status, entry, strict=True)
    ]
    expected = np.log(np.exp(each) @ [0.4, 0.6])
    assert_allclose(found[0], [expected] * 2, atol=1e-9)
    assert_allclose(found[1], expected * keep, atol=1e-9)


@pytest.mark.slow
@pytest.mark.quick
def test_numpyros_general_mixture_takes_other_distributions_on_the_same_support():
    weights, value = dist.Categorical(np.array([0.4, 0.6])), np.array([0.3, 1.2])
    ours, normal = pair(dist.Normal()), dist.MultivariateNormal(np.zeros(2), np.eye(2))
    found = jax.jit(
        lambda: [
            dist.MixtureGeneral(weights, parts).log_prob(value)
            for parts in ([ours, normal], [normal, nac.Mixture([1.0], [ours])])
        ]
    )()
    copula = np.exp(oracle.log_prob([0, 1], [("Clayton", 2.0)], stats.norm.cdf(value), "oo"))
    expected = np.log([0.4 * copula + 0.6, 0.4 + 0.6 * copula]) + stats.norm.logpdf(value).sum()
    assert_allclose(found, expected, rtol=1e-9)

    apart = dist.LogNormal(np.zeros(2)).to_event(1)
    assert dist.MixtureGeneral(weights, [pair(dist.Exponential()), apart]).support(value)
    unlike = pair([dist.Normal(), dist.Pareto(1.0, 2.0)]).expand([2])
    assert_array_equal(dist.MixtureSameFamily(weights, unlike).support(value * [[1], [-1]]), [1, 0])
    with pytest.raises(ValueError, match="masked array"):
        ours.mask(jnp.array(False)).log_prob(np.ma.masked_less(value, 1))
    for again in (copy.deepcopy(ours.support), pickle.loads(pickle.dumps(ours.support))):
        assert again is constraints.real_vector
        assert "feasible_like" not in vars(again)
