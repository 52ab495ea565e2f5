"""What a user waits for, in CPU seconds on one core: whole fits, and compiling a gradient.

A fit runs from a new process to LOO, beside the same model with independent columns in plain
NumPyro. That pays for the imports and for compiling NUTS, but for no copula.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median
from workloads import WORKLOADS, use_one_core

import numpyro_nac as nac

ROUTES = ("fit_nuts", "MCMC")
FITS = {"retinopathy": ["Clayton"], "nafld": ["Clayton", "Frank", "neural"]}
COMPILES = {"cohort": ["Clayton", "Frank", "neural"], "ragged": ["Clayton"], "deep": ["Clayton"]}
GROUPS = [["diabetes", "htn"], ["stroke", ["mi", "afib"]]]


def draw_generator(tree: nac.Tree, kind: str) -> Any:
    if kind == "neural":
        networks = nac.NeuralFamily(tree)
        prior = dist.Normal().expand([networks.num_weights]).to_event(1)
        return networks(numpyro.sample("weights", prior))
    family = getattr(nac, kind)
    return family(numpyro.sample("theta", nac.nesting_prior(tree, family)))


def time_fit(name: str, kind: str, route: str) -> float:
    """Return the CPU time from the start of the process to LOO: 100 people, 2 x 200 steps."""
    import arviz as az

    data = getattr(nac.datasets, name)()
    tree = nac.Tree(GROUPS if name == "nafld" else data.columns, columns=data.columns)

    def model(years: Any, event: Any) -> None:
        with numpyro.plate("outcome", tree.dim):
            scale = numpyro.sample("scale", dist.LogNormal(3, 1))
            shape = numpyro.sample("shape", dist.LogNormal(0, 0.5))
        margins = dist.Weibull(scale, shape)
        if kind == "independent":
            cells = jnp.where(event, margins.log_prob(years), -((years / scale) ** shape))
            with numpyro.plate("patient", len(years)):
                numpyro.factor("time", cells.sum(axis=-1))
            return
        joint = nac.NestedArchimedean(
            tree, draw_generator(tree, kind), margins, survival=True, right_censored=~event
        )
        with numpyro.plate("patient", len(years)):
            numpyro.sample("time", joint, obs=years)

    rows = data.time[:100], data.event[:100]
    options = {"num_warmup": 100, "num_samples": 100, "num_chains": 2, "progress_bar": False}
    if route == "fit_nuts":
        az.loo(nac.to_arviz(nac.fit_nuts(model, *rows, **options)))
        return time.process_time()
    mcmc = MCMC(NUTS(model, init_strategy=init_to_median), chain_method="sequential", **options)
    mcmc.run(jax.random.key(0), *rows)
    if kind == "independent":
        az.loo(az.from_numpyro(mcmc, log_likelihood=True))
    else:
        az.loo(nac.to_arviz(mcmc, *rows))
    return time.process_time()


def spec_of(name: str) -> Any:
    if name == "cohort":
        return WORKLOADS[name].spec()
    # As clustering does, join a few neighbours at a time: the first two, or any up to four.
    rng, parts = np.random.default_rng(0), list[Any](range(21 if name == "deep" else 70))
    while len(parts) > 1:
        start, size = (0, 2) if name == "deep" else rng.integers([0, 2], [len(parts) - 1, 5])
        parts[start : start + size] = [parts[start : start + size]]
    return parts[0]


def time_compile(name: str, kind: str) -> float:
    """Tracing and compiling value and gradient, for 2,048 rows that are 40% censored."""
    tree, rng = nac.Tree(spec_of(name)), np.random.default_rng(0)
    family = nac.NeuralFamily(tree) if kind == "neural" else getattr(nac, kind)
    parameters = np.ones(family.num_weights if kind == "neural" else tree.num_nodes)
    u, draws = rng.uniform(0.02, 0.98, (2, 2048, tree.dim))

    def total(parameters: Any, u: Any, censored: Any) -> jax.Array:
        copula = nac.NestedArchimedean(tree, family(parameters), left_censored=censored)
        return copula.log_prob(u).sum()

    started = time.process_time()
    jax.jit(jax.value_and_grad(total)).lower(parameters, u, draws < 0.4).compile()
    return time.process_time() - started


def in_new_process(
    name: str, kind: str, route: str = "fit_nuts", cache: str | None = None
) -> float:
    settings = {"JAX_ENABLE_COMPILATION_CACHE": str(bool(cache)), "PYTHONWARNINGS": "ignore"}
    if cache:
        settings["JAX_COMPILATION_CACHE_DIR"] = cache
        settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, __file__, "--one", name, kind, route]
    return float(subprocess.check_output(command, env=os.environ | settings))


def print_fits() -> None:
    for name, kinds in FITS.items():
        plain = in_new_process(name, "independent", "MCMC")
        print(f"{name:12}no copula, in plain NumPyro: {plain:.1f} s")
        for kind, route in itertools.product(kinds, ROUTES):
            ours = in_new_process(name, kind, route)
            print(f"{name:12}{kind:8}{route:9}{ours:6.1f} s, or {ours / plain:.2f} times that")


def print_compiles() -> None:
    for name, kinds in COMPILES.items():
        tree = nac.Tree(spec_of(name))
        for kind in kinds:
            size = f"{tree.dim} columns in {tree.num_nodes} nodes"
            print(f"{name:12}{kind:8}{in_new_process(name, kind):6.1f} s to compile {size}")


def print_cached() -> None:
    with tempfile.TemporaryDirectory() as cache:
        first, second = (in_new_process("nafld", "Clayton", cache=cache) for _ in range(2))
    print(f"{'nafld':12}{'Clayton':8}{first:6.1f} s to fill the disk cache, then {second:.1f} s")


def main() -> None:
    sections = {"fits": print_fits, "compiles": print_compiles, "cache": print_cached}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, help="these sections")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        numpyro.enable_x64()
        name, kind, route = options.one
        print(time_fit(name, kind, route) if name in FITS else time_compile(name, kind))
        return
    use_one_core()  # which the new processes inherit
    print(f"JAX {jax.__version__}, NumPyro {numpyro.__version__}")
    for section in options.only or sections:
        sections[section]()


if __name__ == "__main__":
    main()
