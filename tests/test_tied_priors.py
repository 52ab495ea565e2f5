"""One set of parameters for each depth: the transform, the prior, and fits that use them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import biject_to
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import numpyro_nac as nac

TREE, DEPTHS = nac.Tree([[0, [1, 2]], [3, 4], [[5, 6], 7]]), [0, 1, 2, 1, 1, 2]
CHAIN = nac.Tree([0, [1, [2, 3]]])
PAIRS = nac.Tree([[0, 1], [2, 3], [4, 5]])
FAMILIES = "Clayton Gumbel Frank Joe AMH InverseGaussian Nelsen12 Nelsen13 BB1"


@pytest.mark.parametrize("name", FAMILIES.split())
def test_a_tied_tree_has_the_prior_and_the_transform_of_a_chain(name):
    family = getattr(nac, name)
    tied = pickle.loads(pickle.dumps(nac.nesting_prior(TREE, family, tied="depth")))
    x = np.random.default_rng(0).normal(size=(5, 3 + (name == "BB1")))

    @jax.jit
    def run(prior):
        transform = biject_to(prior.support)
        y, draws = transform(x), prior.sample(jax.random.key(0), (5,))
        return y, draws, transform.inv(y), prior.log_prob(y), transform.log_abs_det_jacobian(x, y)

    found, chain = (jax.device_get(run(p)) for p in (tied, nac.nesting_prior(CHAIN, family)))
    assert np.isfinite(found[3]).all()
    for by_node, by_depth in zip(found[:2], chain[:2], strict=True):
        assert_allclose(by_node, by_depth[:, DEPTHS], rtol=1e-12)
    for ours, expected in zip(found[2:], (x, *chain[3:]), strict=True):
        assert_allclose(ours, expected, rtol=1e-9)


@pytest.mark.quick
def test_values_that_are_not_tied_are_outside_the_support():
    tied, free = (nac.nesting_prior(PAIRS, nac.Clayton, tied) for tied in ("depth", None))
    theta = np.array([[1.0, 2, 2, 2], [1, 2, 2, 3], [3, 2, 2, 2]])
    assert_array_equal(np.isfinite(jax.jit(tied.log_prob)(theta)), [True, False, False])
    assert tied.support != free.support
    with pytest.raises(ValueError, match=r"tied is True. Pass 'depth'"):
        nac.nesting_prior(PAIRS, nac.Clayton, tied=True)
    with pytest.raises(ValueError, match=r"tied by depth, it must end in \(2,\)"):
        nac.NestingTransform(PAIRS, nac.Clayton, tied="depth")(np.zeros(4))


def measured(y):
    """Each node's theta is measured with a known error, so the estimates have closed forms."""
    theta = numpyro.sample("theta", nac.nesting_prior(PAIRS, nac.Clayton, tied="depth"))
    numpyro.sample("y", dist.Normal(theta, 0.1).to_event(1), obs=y)


def test_maximum_likelihood_counts_one_parameter_for_each_depth():
    fit = nac.fit_mle(measured, np.array([1.0, 2.1, 1.9, 2.3]))
    assert (fit.converged, fit.num_params) == (True, 2)
    table, error = pickle.loads(pickle.dumps(fit)).table(), 0.1 / np.sqrt(3)
    assert_allclose(table["estimate"], [1, 2.1, 2.1, 2.1], rtol=1e-6)
    assert_allclose(table["std_error"], [0.1, error, error, error], rtol=1e-6)
    assert_allclose(fit.profile("theta[node3]"), 2.1 + 1.96 * error * np.array([-1, 1]), rtol=1e-4)


def test_tied_nodes_are_on_a_boundary_together():
    with pytest.warns(UserWarning, match=r"for theta\[node1\], theta\[node2\], theta\[node3\],"):
        fit = nac.fit_mle(measured, np.array([2.2, 2.1, 1.9, 1.8]))
    assert_allclose(fit.std_errors["theta"], [0.05, np.nan, np.nan, np.nan], rtol=1e-5)
    limits = fit.table()[["lower", "upper"]].to_numpy()
    assert_array_equal(limits[1:], limits[[1, 1, 1]])
    assert_allclose(limits[[0, 3]], [fit.profile(f"theta[{x}]") for x in ("root", "node3")], 1e-3)


@pytest.mark.parametrize("guide", [None, "AutoNormal", "AutoMultivariateNormal", "AutoDelta"])
def test_numpyro_fits_it(guide):
    y, key = jnp.array([1.0, 2.1, 1.9, 2.3]), jax.random.key(0)
    if guide is None:
        mcmc = MCMC(NUTS(measured), num_warmup=100, num_samples=200, progress_bar=False)
        mcmc.run(key, y)
        draws = mcmc.get_samples()
    else:
        guide = getattr(autoguide, guide)(measured)
        svi = SVI(measured, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
        params = svi.run(key, 1500, y, progress_bar=False).params
        draws = guide.sample_posterior(key, params, sample_shape=(200,))
    theta = np.asarray(draws["theta"])
    assert_array_equal(theta[:, 1:], theta[:, [1, 1, 1]])
    assert_allclose(theta.mean(axis=0), [1, 2.1, 2.1, 2.1], atol=0.08)
