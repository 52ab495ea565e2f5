"""A simulated cohort of 85,229 rows and 53 columns in 8 panels, fitted end to end."""

import argparse
import resource
import time as clock
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide, init_to_median
from numpyro.infer.util import potential_energy
from workloads import WORKLOADS

import numpyro_nac as nac

COHORT = WORKLOADS["cohort85229"]
TREE = nac.Tree(COHORT.spec())
NEURAL = nac.NeuralFamily(TREE)
SCALE, SHAPE = np.linspace(0.6, 1.6, TREE.dim), np.linspace(1.5, 0.8, TREE.dim)


def simulate(generator: Any) -> tuple[np.ndarray, np.ndarray]:
    """Weibull times, about 40% of them right-censored at independent exponential times."""
    joint = nac.NestedArchimedean(TREE, generator, dist.Weibull(SCALE, SHAPE), survival=True)
    time = np.asarray(jax.jit(lambda key: joint.sample(key, (COHORT.rows,)))(jax.random.key(0)))
    end = np.random.default_rng(0).exponential(1.7, time.shape)
    return np.minimum(time, end), time > end


def model(family: Any, batch: int | None, time: Any, censored: Any) -> None:
    is_neural = family is NEURAL
    prior = (
        dist.Normal().expand([NEURAL.num_weights]).to_event(1)
        if is_neural
        else nac.nesting_prior(TREE, family)
    )
    generator = family(numpyro.sample("copula", prior))
    with numpyro.plate("outcome", TREE.dim):
        scale = numpyro.sample("scale", dist.LogNormal(0, 1))
        shape = numpyro.sample("shape", dist.LogNormal(0, 0.5))
    with numpyro.plate("row", len(time), subsample_size=batch):
        mask, margins = numpyro.subsample(censored, event_dim=1), dist.Weibull(scale, shape)
        joint = nac.NestedArchimedean(TREE, generator, margins, survival=True, right_censored=mask)
        numpyro.sample("time", joint, obs=numpyro.subsample(time, event_dim=1))


def cost(started: float) -> str:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{clock.perf_counter() - started:.0f} s with compiling, {peak:.1f} GB peak so far"


def fit_svi(name: str, truth: Any, data: tuple[np.ndarray, ...]) -> dict[str, Any]:
    family, batch, steps = (NEURAL, 128, 2000) if name == "neural" else (type(truth), 512, 3000)
    started, bound = clock.perf_counter(), partial(model, family, batch)
    guide = autoguide.AutoNormal(bound, init_loc_fn=init_to_median, init_scale=0.003)
    optimiser = numpyro.optim.Adam(lambda step: 0.04 * 0.005 ** (step / steps))
    result = SVI(bound, guide, optimiser, Trace_ELBO()).run(
        jax.random.key(1), steps, *data, progress_bar=False
    )
    found = jax.device_get(guide.median(result.params))
    spent = cost(started)
    tau_error = np.abs(family(found["copula"]).kendall_tau() - truth.kendall_tau()).max()
    margin_error = np.abs(np.log([found["scale"] / SCALE, found["shape"] / SHAPE])).max()
    print(
        f"SVI, {name} on simulated {type(truth).__name__} ({data[1].mean():.0%} censored), {steps} "
        f"steps of {batch}: {spent}; largest error in tau {tau_error:.4f}, in a margin's "
        f"parameter {margin_error:.1%}",
        flush=True,
    )
    return found


def fit_nuts(truth: Any, data: tuple[np.ndarray, ...], start: np.ndarray, draws: int) -> None:
    """Full batch, on the copula's parameters, with the margins held at their true values."""
    started = clock.perf_counter()
    copula = numpyro.handlers.condition(
        partial(model, nac.Clayton, None), {"scale": SCALE, "shape": SHAPE}
    )
    gradient = jax.jit(jax.grad(lambda x, data: potential_energy(copula, data, {}, {"copula": x})))
    # With this many rows the posterior is nearly normal, so its curvature is the mass matrix.
    x = np.asarray(nac.NestingTransform(TREE, nac.Clayton).inv(start))
    slope = gradient(x, data)
    curvature = np.array(
        [(gradient(x + step, data) - slope) / 1e-5 for step in 1e-5 * np.eye(len(x))]
    )
    covariance = np.linalg.inv((curvature + curvature.T) / 2)
    kernel = NUTS(
        copula,
        step_size=0.7,
        dense_mass=True,
        inverse_mass_matrix=covariance,
        adapt_mass_matrix=False,
        adapt_step_size=False,
    )
    mcmc = MCMC(kernel, num_warmup=10, num_samples=draws, progress_bar=False, jit_model_args=True)
    mcmc.run(jax.random.key(2), *data, init_params={"copula": x - covariance @ slope})
    theta = np.asarray(mcmc.get_samples()["copula"])
    least = effective_sample_size(theta[None]).min()
    print(
        f"NUTS, Clayton, full batch, {draws} draws: {cost(started)}; least ESS {least:.0f}, or "
        f"{least / (clock.perf_counter() - started):.2f} a second; "
        f"{mcmc.get_extra_fields()['diverging'].sum()} divergences; the true thetas are within "
        f"{np.max(np.abs(theta.mean(axis=0) - truth.theta) / theta.std(axis=0)):.1f} posterior sd",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["Clayton", "Gumbel", "Frank", "neural"])
    parser.add_argument("--draws", type=int, default=100, help="for NUTS, after Clayton's SVI")
    options = parser.parse_args()
    numpyro.enable_x64()
    for name in options.only:
        source = "Clayton" if name == "neural" else name
        truth = getattr(nac, source)(COHORT.theta(source))
        data = simulate(truth)
        found = fit_svi(name, truth, data)
        if name == "Clayton" and options.draws:
            fit_nuts(truth, data, found["copula"], options.draws)


if __name__ == "__main__":
    main()
