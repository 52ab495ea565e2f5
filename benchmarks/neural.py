"""Can the neural family learn a classical copula? Fit it by SVI to simulated censored rows."""

import time as clock
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_median
from workloads import Workload

import numpyro_nac as nac

WORKLOAD = Workload((4, 3, 3), rows=5000)
TREE = nac.Tree(WORKLOAD.spec())
FAMILY = nac.NeuralFamily(TREE)
STEPS, BATCH, HELD_OUT = 2500, 128, 20000


def simulate(generator: Any, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows in which an independent detection limit, uniform on (0, 0.8), hides 40% of the cells."""
    u = np.asarray(nac.NestedArchimedean(TREE, generator).sample(jax.random.key(seed), (rows,)))
    limit = np.random.default_rng(seed).uniform(0, 0.8, u.shape)
    return np.maximum(u, limit), u <= limit


def model(value: Any, censored: Any) -> None:
    weights = numpyro.sample("weights", dist.Normal().expand([FAMILY.num_weights]).to_event(1))
    with numpyro.plate("row", len(value), subsample_size=BATCH):
        mask = numpyro.subsample(censored, event_dim=1)
        joint = nac.NestedArchimedean(TREE, FAMILY(weights), left_censored=mask)
        numpyro.sample("value", joint, obs=numpyro.subsample(value, event_dim=1))


@jax.jit
def score(generator: Any, value: Any, censored: Any) -> Any:
    return nac.NestedArchimedean(TREE, generator, left_censored=censored).log_prob(value).mean()


def main() -> None:
    numpyro.enable_x64()
    for name in ("Clayton", "Gumbel"):
        truth = getattr(nac, name)(WORKLOAD.theta(name))
        training, held_out = simulate(truth, WORKLOAD.rows, 0), simulate(truth, HELD_OUT, 1)
        guide = autoguide.AutoNormal(model, init_loc_fn=init_to_median, init_scale=0.05)
        optimiser = numpyro.optim.Adam(lambda step: 0.05 * 0.05 ** (step / STEPS))
        started = clock.perf_counter()
        svi = SVI(model, guide, optimiser, Trace_ELBO())
        result = svi.run(jax.random.key(0), STEPS, *training, progress_bar=False)
        fitted = FAMILY(jax.block_until_ready(guide.median(result.params)["weights"]))
        seconds = clock.perf_counter() - started
        independent = score(nac.Independence(), *held_out)
        true_gain, gain = (float(score(g, *held_out) - independent) for g in (truth, fitted))
        print(
            f"{name}: {training[1].mean():.0%} censored; held-out gain a row {gain:.4f} against "
            f"the true model's {true_gain:.4f}, or {gain / true_gain:.1%}; "
            f"fitted in {seconds:.0f} s\n"
            f"  tau {np.round(fitted.kendall_tau(), 3)}, true {np.round(truth.kendall_tau(), 3)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
