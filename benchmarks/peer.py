"""Time acopula on one workload. ``speed.py`` runs this under an interpreter that has acopula.

The defaults are its fastest known settings: rows under ``lax.map``, closed-form inverses and
edges, and for Clayton the root's Taylor coefficients in closed form. The flags try the others.
Of those only ``--batch`` helps, at a size of 2 to 8 that depends on the workload.
"""

import argparse
import json
from typing import Any

import acopula
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from tensorflow_probability.substrates.jax import distributions
from workloads import WORKLOADS, measure


@acopula.copula
class Clayton:
    theta: float

    def generator(self, t: Array) -> Array:
        return (1 + t) ** (-1 / self.theta)

    def generator_inv(self, u: Array) -> Array:
        return u**-self.theta - 1

    def log_generator_taylor_coefficients(self, t: Array, k_max: int) -> tuple[Array, Array]:
        k, shape = jnp.arange(k_max + 1.0), 1 / self.theta
        log_size = gammaln(shape + k) - gammaln(shape) - gammaln(k + 1) - (shape + k) * jnp.log1p(t)
        return (-1.0) ** k, log_size


@acopula.copula
class Gumbel:
    theta: float

    def generator(self, t: Array) -> Array:
        return jnp.exp(-(t ** (1 / self.theta)))

    def generator_inv(self, u: Array) -> Array:
        return (-jnp.log(u)) ** self.theta


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("family", choices=["Clayton", "Gumbel"])
    parser.add_argument("--batch", type=int, help="vmap this many rows at a time")
    parser.add_argument("--edges", choices=["closed", "implicit", "direct_jet"], default="closed")
    parser.add_argument("--jet-root", action="store_true", help="no closed form at Clayton's root")
    parser.add_argument("--log-jet", action="store_true", help="Taylor series in logs")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    workload, family = (
        WORKLOADS[options.workload],
        {"Clayton": Clayton, "Gumbel": Gumbel}[options.family],
    )
    if options.edges == "closed":
        acopula.register_composition(
            Clayton, Clayton, lambda t, p, c: (1 + t) ** (p.theta / c.theta) - 1
        )
        acopula.register_composition(Gumbel, Gumbel, lambda t, p, c: t ** (p.theta / c.theta))
    else:
        acopula.compose.set_composition_fallback(options.edges)
    if options.jet_root:
        del Clayton.log_generator_taylor_coefficients
    uniform = distributions.Uniform(jnp.float64(0), jnp.float64(1))

    def model(theta: Array, row: Any) -> Any:
        return family(theta[0])(
            family(theta[node])(acopula.marginal(uniform, obs=row[column]) for column in group)
            for node, group in enumerate(workload.spec(), start=1)
        )

    theta, is_censored = jnp.asarray(workload.theta(options.family)), workload.censored > 0
    compiled = acopula.compile_model(
        model, template=theta, with_censored_mask=is_censored, log_jet=options.log_jet
    )

    def total(flat: Array, u: Array, mask: Array) -> Array:
        def of_row(row: tuple[Array, Array]) -> Array:
            return compiled.ll_fn(row[0], flat, *([row[1]] if is_censored else []))

        return jax.lax.map(of_row, (u, mask), batch_size=options.batch).sum()

    timing = measure(jax.value_and_grad(total), compiled.flatten(theta), *workload.cells())
    print(json.dumps(timing._replace(result=float(timing.result[0]))._asdict()))


if __name__ == "__main__":
    main()
