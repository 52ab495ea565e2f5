"""The likelihood-ratio test: which parameters it finds on a boundary, its weights, its refusals."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_nac as nac
from numpyro_nac.distributions.nested import parts_of
from numpyro_nac.inference.mle.ratio_test.chi_bar import chi_bar_weights

pytestmark = pytest.mark.filterwarnings("ignore:The maximum is on the boundary")
compare = nac.likelihood_ratio_test
PAIR, TREE = nac.Tree([0, 1]), nac.Tree([[0, 1], [2, 3]])
X = np.random.default_rng(1).normal(size=600)


def stored(fit):
    return pickle.loads(pickle.dumps(fit))


class Scored(nac.NestedArchimedean):
    """A copula whose likelihood is a normal stand-in, which is exact and cheap to compile.

    Column j measures the parameter of node j with a unit error, so the estimates' covariance is
    known. Any other column, and any column of an independent copula, has the mean 0.
    """

    def log_prob(self, value):
        generator = parts_of(self).generators.groups[0]
        theta = getattr(generator, "theta", jnp.zeros(1))
        means = jnp.zeros((*theta.shape[:-1], self.tree.dim)).at[..., : theta.shape[-1]].set(theta)
        return dist.Normal(means).log_prob(value).sum(axis=-1)


def scored(y, dependence, tree, family, has_effect):
    def free(name, prior=dist.Normal()):  # noqa: B008
        return numpyro.sample(name, prior)

    generator = {
        "none": lambda: nac.Independence(),
        "one": lambda: family(free("theta", dist.LogNormal())),
        "fixed": lambda: family(0.05),
        "above one": lambda: family(1 + free("theta", dist.LogNormal())),
        "signed": lambda: family(free("theta", dist.Uniform(-1, 1))),
        "tied": lambda: family(free("theta", nac.nesting_prior(tree, family, tied="depth"))),
        "each": lambda: family(free("theta", nac.nesting_prior(tree, family))),
        "by x": lambda: family(jnp.exp(free("a") + free("b") * X[:, None])),
        "by arm": lambda: family(jnp.exp(free("a") + free("b") * (X[:, None] > 0))),
    }[dependence]()
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", Scored(tree, generator, dist.Normal()), obs=y)
    numpyro.sample("z", dist.Normal(free("effect") if has_effect else 0.0), obs=0.7)


@functools.cache
def fit(dependence, tree=TREE, family=nac.Clayton, has_effect=False, means=(0.06, 0.2, 0.15, 0)):
    noise = np.random.default_rng(0).normal(size=(len(X), 4))
    noise = np.linalg.qr(noise - noise.mean(axis=0))[0] * len(X) ** 0.5  # exactly uncorrelated
    y = (noise + means)[:, : tree.dim]
    return nac.fit_mle(scored, y, dependence, tree, family, has_effect)


def two_weights(correlation, extra=0):
    both = 0.25 + np.arcsin(correlation) / (2 * np.pi)
    return {extra: 0.5 - both, extra + 1: 0.5, extra + 2: both}


@pytest.mark.quick
def test_independence_is_on_the_boundary():
    found = stored(compare(stored(fit("none", PAIR)), stored(fit("each", PAIR))))
    assert (found.df, found.mixture) == (1, {0: 0.5, 1: 0.5})
    assert found.statistic == pytest.approx(600 * 0.06**2)
    assert found.p_value == pytest.approx(stats.norm.sf(600**0.5 * 0.06))


@pytest.mark.parametrize(
    ("null", "alternative", "mixture"),
    [
        (("one",), ("tied",), {0: 0.5, 1: 0.5}),
        (("tied",), ("each",), {1: 1}),
        (("fixed",), ("one",), {1: 1}),
        (("one", PAIR), ("by x", PAIR), {1: 1}),
        (("one",), ("each",), two_weights(0.5)),  # both steps subtract the root's estimate
        (("none",), ("tied",), two_weights(-((2 / 3) ** 0.5))),
        (("one",), ("each", TREE, nac.Clayton, True), two_weights(0.5, extra=1)),
        (("none", PAIR), ("by arm", PAIR), two_weights(0)),
        (("none", PAIR), ("signed", PAIR, nac.AMH), {1: 1}),
        (("none", PAIR), ("each", PAIR, nac.AMH), {0: 0.5, 1: 0.5}),
        (("none",), ("signed", TREE, nac.AMH), {0: 0.5, 1: 0.5}),  # only a pair may be negative
    ],
)
def test_the_null_distribution(null, alternative, mixture):
    found = compare(fit(*null), fit(*alternative))
    assert found.mixture == pytest.approx(mixture, abs=1e-6)
    tail = sum(w * stats.chi2.sf(found.statistic, df) for df, w in mixture.items() if df)
    assert (found.df, found.p_value) == (max(mixture), pytest.approx(tail, rel=1e-5))


def test_saved_fits_give_the_same_result(tmp_path):
    fits = fit("one"), fit("each")
    for index, each in enumerate(fits):
        each.save(tmp_path / f"{index}.nc")
    assert compare(nac.load(tmp_path / "0.nc"), nac.load(tmp_path / "1.nc")) == compare(*fits)


@pytest.mark.slow
def test_estimates_on_the_boundary():
    def at(dependence, means):
        return fit(dependence, means=means)

    one_inside, none_inside = (0.2, 0.1, 0.3, 0), (0.2, 0.1, 0.15, 0)
    found = compare(at("one", one_inside), at("each", one_inside))
    assert found.statistic == pytest.approx(600 * (0.02 - 0.005), rel=1e-6)
    assert found.mixture == pytest.approx(two_weights(0.5), abs=0.005)
    found = compare(at("one", none_inside), at("each", none_inside))
    assert (found.statistic, found.p_value) == (0, 1)


@pytest.mark.parametrize("count", [2, 3, 4, 6])
def test_the_weights_of_a_simple_order_are_stirling_numbers(count):
    differences, expected = np.diff(np.eye(count + 1), axis=0), np.ones(1)
    for level in range(1, count + 1):
        expected = np.convolve(expected, [level, 1]) / (level + 1)
    found = chi_bar_weights(differences @ differences.T)
    assert_allclose(found, expected, atol=1e-12 if count <= 3 else 2e-3)


@pytest.mark.parametrize(
    ("null", "alternative", "message"),
    [
        (("each",), ("one",), "wrong order"),
        (("one",), ("one",), "not nested.*both have 1 parameters"),
        (("one", PAIR), ("each", PAIR, nac.AMH, True), "Clayton in place of AMH"),
        (("tied", nac.Tree([0, [1, 2], 3])), ("each",), "lacks its group 'node1'"),
        (("none", PAIR), ("above one", PAIR), "where the alternative cannot"),
        (("none", PAIR), ("by x", PAIR), "no chi-square limit"),
        (("none", PAIR), ("one",), "different rows"),
    ],
)
def test_refusals(null, alternative, message):
    with pytest.raises(ValueError, match=message):
        compare(fit(*null), fit(*alternative))


def plain(y, free=(), weights=1.0, mask=True, shift_prior=dist.HalfNormal):
    def value(name, prior, fixed):
        return numpyro.sample(name, prior) if name in free else fixed

    law = dist.Normal(value("shift", shift_prior(), 0.0), value("scale", dist.HalfNormal(), 1.0))
    if "penalty" in free:
        numpyro.factor("penalty", -(law.loc**2))
    value("unused", dist.Normal(), 0.0)
    with numpyro.plate("row", len(y)), numpyro.handlers.scale(scale=weights):
        numpyro.sample("y", law.mask(mask), obs=y)


Y = np.array([0.2, 1.9, 0.8, 1.1, -0.4])


def test_other_boundaries_are_told_from_the_likelihood():
    null, shifted = nac.fit_mle(plain, Y), stored(nac.fit_mle(plain, Y, ["shift"]))
    assert compare(null, shifted).p_value == pytest.approx(stats.norm.sf(Y.sum() / 5**0.5))
    assert compare(null, nac.fit_mle(plain, Y, ["shift"], shift_prior=dist.Normal)).mixture == {
        1: 1
    }
    both = nac.fit_mle(plain, Y, ["shift", "scale"])
    assert compare(shifted, copy.deepcopy(both)).mixture == {
        1: 1
    }  # the scale is positive, but not 0
    with pytest.raises(ValueError, match="cannot tell whether the null model holds 'shift'"):
        compare(null, both)


def test_whole_weights_count_rows():
    counts = np.array([1, 2, 3, 1, 2])
    found = compare(*(nac.fit_mle(plain, Y, free, counts) for free in ([], ["shift"])))
    assert found.statistic == pytest.approx((counts @ Y) ** 2 / counts.sum())


@pytest.mark.filterwarnings("ignore:The Hessian is singular")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y + 1e-9 * (Y > 1.5)}, "different rows"),
        ({"y": Y[::-1]}, "different rows"),
        ({"mask": Y > 0}, "different rows"),
        ({"weights": 1 + (Y > 0)}, "different rows"),
        ({"weights": 1.5}, "alternative fit cannot be tested: it has sampling weights"),
        ({"free": ["shift", "unused"]}, "alternative fit has not converged.*unused"),
        ({"free": ["shift", "penalty"]}, "factor 'penalty' may be a penalty"),
    ],
)
def test_fits_that_cannot_be_compared(change, message):
    alternative = nac.fit_mle(plain, **{"y": Y, "free": ["shift"]} | change)
    with pytest.raises(ValueError, match=message):
        compare(stored(nac.fit_mle(plain, Y)), stored(alternative))


def clustered(data, family, margin=dist.Exponential()):  # noqa: B008
    generator = (
        family()
        if family is nac.Independence
        else family(numpyro.sample("theta", nac.nesting_prior(data.tree, family, tied="depth")))
    )
    joint = nac.NestedArchimedean(data.tree, generator, margin, survival=True, **data.masks)
    with numpyro.plate("cluster", len(data.id)):
        numpyro.sample("time", joint, obs=data.value)


@pytest.mark.slow
def test_each_level_of_clusters_can_be_tested_though_the_padding_differs():
    rng = np.random.default_rng(0)
    joint = nac.NestedArchimedean(TREE, nac.Clayton([0.3, 1, 1]), dist.Exponential(), survival=True)
    time = np.asarray(jax.jit(joint.sample, static_argnums=1)(jax.random.key(0), (80,))).ravel()
    rows = np.arange(len(time))
    table = pd.DataFrame({"centre": rows // 4, "patient": rows // 2, "time": np.minimum(time, 2)})
    table = table.assign(event=time < 2).iloc[rng.permutation(rows)[:280]]

    def by(cluster, frame=table):
        data = nac.from_frame(frame, cluster=cluster, time="time", event="event")
        return nac.fit_mle(clustered, data, nac.Clayton)

    both = stored(by(["centre", "patient"]))
    for level in "centre", "patient":
        found = compare(by(level), both)
        assert (found.mixture, found.statistic > 0) == ({0: 0.5, 1: 0.5}, True)
    with pytest.raises(ValueError, match="different rows"):
        compare(by("patient", table.assign(patient=rng.permutation(table["patient"]))), both)
