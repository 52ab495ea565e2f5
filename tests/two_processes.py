"""A process that test_sharding.py starts: python two_processes.py PORT INDEX shard|fit."""

import json
import sys
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import numpyro_nac as nac

TREE = nac.Tree([0, [1, 2]])
THETA = np.array([0.7, 2.0])
ROWS = 101  # no number of devices divides it


def cohort():
    rng = np.random.default_rng(0)
    return {"time": rng.exponential(size=(ROWS, 3)), "censored": rng.random((ROWS, 3)) < 0.4}


def joint(theta, censored, missing):
    return nac.NestedArchimedean(
        TREE,
        nac.Clayton(theta),
        dist.Exponential(),
        survival=True,
        right_censored=censored,
        missing=missing,
    )


def model(time, censored, missing=None):
    theta = numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton))
    numpyro.sample("time", joint(theta, censored, missing), obs=time)


@jax.jit
@jax.value_and_grad
def log_likelihood(theta, time, censored, missing=None):
    return joint(theta, censored, missing).log_prob(time).sum()


def results(data):
    value, gradient = log_likelihood(THETA, **data)
    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO())
    state, step = svi.init(jax.random.key(0), **data), jax.jit(svi.update)
    for _ in range(5):
        state, loss = step(state, **data)
    mcmc = MCMC(NUTS(model), num_warmup=3, num_samples=3, jit_model_args=True, progress_bar=False)
    mcmc.run(jax.random.key(1), **data)
    fit = nac.fit_nuts(model, **data, num_samples=250, num_chains=2, progress_bar=False)
    approximation = nac.fit_svi(model, **data, progress_bar=False)
    tables = {"nuts": fit.table().values[:, :2], "svi": approximation.table().values[:, :2]}
    found = tables | {"value": value, "gradient": gradient, "loss": loss, **mcmc.get_samples()}
    return {name: np.asarray(array).tolist() for name, array in found.items()}


if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[1]}"
    numpyro.enable_x64()
    # On a CPU, many collectives in flight at once can exhaust the threads and deadlock.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    with jax.set_mesh(mesh):
        with warnings.catch_warnings(record=True) as caught:
            data = nac.shard_rows(mesh, **cohort())
        report = {"warnings": [str(warning.message) for warning in caught]}
        if sys.argv[3] == "fit":
            program = log_likelihood.lower(THETA, **data).compile().as_text()
            report |= results(data) | {"gathers": "all-gather" in program}
        print(json.dumps(report))
