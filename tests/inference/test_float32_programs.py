"""Our fits, and all that reads them, compute in float64 in a program that has not enabled it."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure

import numpyro_nac as nac

TREE = nac.Tree([0, 1])
# These simulated times are exact in float32, so both precisions see the same data.
RNG = np.random.default_rng(0)
TIME = np.ceil(RNG.gamma(2.0, 0.5, (60, 1)) * RNG.gamma(4.0, 0.25, (60, 2)) * 256) / 256


def model(time, prior, shape):
    theta = numpyro.sample("theta", prior)
    scale = numpyro.sample("scale", dist.LogNormal())
    numpyro.deterministic("tau", theta / (theta + 2))
    joint = nac.NestedArchimedean(TREE, nac.Clayton(theta), dist.Weibull(scale, shape))
    numpyro.sample("time", joint, obs=time)


@pytest.fixture(scope="module")
def fit():
    with jax.enable_x64(False):
        prior, shape = nac.nesting_prior(TREE, nac.Clayton), jnp.array([1.5, 1.25])
        found = nac.fit_mle(model, jnp.asarray(TIME), prior, shape)
        assert jnp.zeros(1).dtype == np.float32
    return found


def exact_joint(fit):
    margins = dist.Weibull(fit.params["scale"], np.array([1.5, 1.25]))
    return nac.NestedArchimedean(TREE, nac.Clayton(fit.params["theta"]), margins)


@pytest.mark.slow
def test_the_maximum_has_all_its_digits(fit):
    assert fit.converged
    assert all(type(x) is np.ndarray and x.dtype == np.float64 for x in fit.params.values())
    assert fit.log_likelihood == pytest.approx(
        float(exact_joint(fit).log_prob(TIME).sum()), rel=1e-13
    )


def test_the_table_the_profile_and_the_plots_do_not_depend_on_the_precision(fit):
    def results():
        ax = nac.plots.generator(fit, ax=Figure().subplots())
        return fit.table().to_numpy(), fit.profile("tau[root]"), ax.lines[0].get_ydata()

    with jax.enable_x64(False):
        found = results()
    for first, second in zip(found, results(), strict=True):
        np.testing.assert_array_equal(first, second)


def test_the_joint_of_a_pickled_fit_stays_in_float64(fit):
    expected = exact_joint(fit).log_prob(TIME[:3])
    with jax.enable_x64(False):
        rows = jnp.asarray(TIME[:3])
        joint = nac.posterior_joint(pickle.loads(pickle.dumps(fit)), rows)
        assert isinstance(joint, nac.NestedArchimedean)
        for each in joint, pickle.loads(pickle.dumps(joint)):
            found = each.log_prob(rows)
            assert type(found) is np.ndarray
            np.testing.assert_allclose(found, expected[None], rtol=1e-13)
        with pytest.warns(UserWarning, match="Under jit, grad or vmap"):
            assert jax.eval_shape(joint.log_prob, rows).dtype == np.float32


def test_a_mixture_stays_in_float64():
    def model(u=None):
        weight = numpyro.param("weight", 0.5, constraint=dist.constraints.unit_interval)
        numpyro.sample("u", dist.Bernoulli(weight), obs=np.array([0, 0, 1]))
        if u is not None:
            parts = [nac.NestedArchimedean(TREE, g) for g in (nac.Independence(), nac.Gumbel(2.0))]
            numpyro.sample("pair", nac.Mixture(jnp.array([weight, 1 - weight]), parts), obs=u)

    with jax.enable_x64(False):
        fit = nac.fit_mle(model)
        joint = nac.posterior_joint(fit, np.full(2, 0.5))
        upper, of_gumbel = joint.tail_dependence()[1], joint.components[1].tail_dependence()[1]
    assert of_gumbel[..., 0, 1] == pytest.approx(2 - 2**0.5, rel=1e-14)
    assert upper[..., 0, 1] == pytest.approx((1 - fit.params["weight"]) * (2 - 2**0.5), rel=1e-14)
