"""Fits that NumPyro stores in a way that is easy to misread. All data here are simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SA, Gibbs, HMCGibbs
from scipy.stats import norm

import numpyro_nac as nac

PAIR, Y = nac.Tree([0, 1]), np.array([0.2, 0.9, 1.4])


def run(kernel, *args, **options):
    mcmc = MCMC(kernel, num_warmup=2, num_samples=12, progress_bar=False)
    mcmc.run(jax.random.key(1), *args, **options)
    return mcmc


@pytest.mark.slow
def test_a_latent_site_in_a_reversed_scan_is_refused():
    def step(_, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Uniform(jnp.zeros(()), 2))), obs=y)
        return None, None

    mcmc = run(SA(lambda: scan(step, None, Y, reverse=True)))
    for fit in mcmc, (mcmc.sampler.model, mcmc.get_samples()):
        with pytest.raises(ValueError, match=r"'z' is sampled inside scan\(..., reverse=True\)"):
            nac.to_arviz(fit)


@pytest.mark.slow
def test_a_param_with_a_random_start_is_refused_if_the_model_uses_it():
    def model(start, share):
        shift = share * numpyro.param("shift", start())
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()) + shift), obs=Y)

    def lazy():
        return jax.random.normal

    def eager():  # as a network's weights are drawn
        return jax.random.normal(numpyro.prng_key())

    mcmc = run(SA(model), lazy, 1.0)
    for start in lazy, eager:
        with pytest.raises(ValueError, match="'shift' starts at a random value"):
            nac.to_arviz(mcmc, start, 1.0)
    for start, share in (eager, 0.0), (lambda: lambda key: 0.0, 1.0):
        found = nac.to_arviz((model, {"mean": np.ones(1)}), start, share).log_likelihood["y"]
        np.testing.assert_allclose(found[0, 0], norm.logpdf(Y, 1.0))


@pytest.mark.slow
def test_draws_that_were_stored_with_their_first_bounds_are_refused():
    def model(has_deterministic):
        top = numpyro.sample("top", dist.LogNormal())
        numpyro.sample("x", nac.NestedArchimedean(PAIR, nac.Independence(), dist.Uniform(0, top)))
        if has_deterministic:
            numpyro.deterministic("twice", 2 * top)

    stale, fresh = (run(NUTS(model, max_tree_depth=2), flag) for flag in (False, True))
    assert not np.allclose(stale.get_samples()["x"], fresh.get_samples()["x"])
    with pytest.raises(ValueError, match="bounds of site 'x' depend on another parameter"):
        nac.to_arviz(stale, False, log_likelihood=False)
    found = nac.to_arviz(fresh, True).posterior
    assert (found["x"] < found["top"]).all()


@pytest.mark.parametrize("kind", ["general", "same family", "transformed"])
def test_censoring_inside_numpyros_own_distributions_is_not_lost(kind):
    time, halves = np.tile(Y[:, None], 2), dist.Categorical(np.full(2, 0.5))

    def model(**masks):
        rate = numpyro.sample("rate", dist.LogNormal())
        if kind == "same family":
            rate, masks = rate * np.ones((2, 1)), {n: x[:, None] for n, x in masks.items()}
        part = nac.NestedArchimedean(PAIR, nac.Independence(), dist.Exponential(rate), **masks)
        if kind == "general":
            joint = dist.MixtureGeneral(halves, [part, part])
        elif kind == "same family":
            joint = dist.MixtureSameFamily(halves, part)
        else:
            joint = dist.TransformedDistribution(part, dist.transforms.AffineTransform(0.0, 1.0))
        numpyro.sample("time", joint, obs=time)

    fit = model, {"rate": np.ones(2)}
    found = nac.to_arviz(fit, right_censored=time > 1).log_likelihood["time"]
    np.testing.assert_allclose(found[0, 0], -2 * Y)
    with pytest.raises(ValueError, match="replicates would not be censored"):
        nac.to_arviz(fit, right_censored=time > 1, posterior_predictive=True)
    with pytest.raises(ValueError, match="every cell is missing"):
        nac.to_arviz(fit, missing=time > 1)


@pytest.mark.slow
def test_divergences_under_gibbs_have_arvizs_name():
    def model(spread=1.0):
        total = numpyro.sample("a", dist.Normal()) + numpyro.sample("b", dist.Normal(0, 1e-3))
        numpyro.sample("y", dist.Normal(total, spread), obs=0.0)

    def draw_a(rng_key, **_):
        return {"a": jax.random.normal(rng_key)}

    wild = NUTS(model, step_size=5.0, adapt_step_size=False)
    fields = ["hmc_state.diverging", "hmc_state.num_steps"]
    mcmc = run(HMCGibbs(wild, draw_a, ["a"]), extra_fields=fields)
    stats = nac.to_arviz(mcmc).sample_stats
    assert stats["diverging"].all()
    assert (stats["n_steps"] == 1).all()
    with pytest.raises(ValueError, match="not the arguments"):
        nac.to_arviz(mcmc, 2.0)
    blocks = Gibbs([(NUTS(model, max_tree_depth=1), ["a"]), (wild, ["b"])])
    mcmc = run(blocks, extra_fields=["block_states.0.diverging", "block_states.1.diverging"])
    assert nac.to_arviz(mcmc, 1.0).sample_stats["diverging"].all()
