"""A process with four devices that test_meshes.py starts. It prints each layout's results."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import numpyro_nac as nac

RNG = np.random.default_rng(0)
DATA = RNG.exponential(size=(16, 3)), RNG.random((16, 3)) < 0.3, RNG.normal(size=16)


class Exponential(dist.Distribution):
    """No pytree: one parameter is an undeclared attribute, and the other is in a closure."""

    support = dist.constraints.positive

    def __init__(self, rate, factor):
        self.rate, self.factor = rate, lambda: factor
        super().__init__(jnp.shape(rate))

    def log_prob(self, value):
        return jnp.log(self.rate * self.factor()) + self.log_survival(value)

    def log_survival(self, value):
        return -self.rate * self.factor() * value


def log_prob(shared, time, censored, age):
    joint = nac.NestedArchimedean(
        nac.Tree([0, [1, 2]]),
        nac.Clayton(shared[:2] * jnp.exp(age / 9)[:, None]),
        Exponential(jnp.exp(age * shared[2])[:, None], shared[3]),
        survival=True,
        right_censored=censored,
    )
    return joint.log_prob(time)


def many_intervals(shared, time, censored, age):
    """Up to 12 intervals and 3 counts in a row, which are integrated."""
    margins = [dist.Exponential(jnp.exp(age * shared[2]))] * 12 + [dist.Poisson(shared[3])] * 3
    value, is_time = jnp.floor(4 * jnp.tile(time, 5)), np.arange(15) < 12
    value, censored = jnp.where(is_time, value / 4, value % 4), jnp.tile(censored, 5) & is_time
    joint = nac.NestedArchimedean(
        nac.Tree([*range(7), list(range(7, 15))]),
        nac.Clayton(shared[:2] / 2 * jnp.exp(age / 9)[:, None]),
        margins,
        survival=True,
        right_censored=censored,
        interval_censored=~censored & is_time,
        upper=value + 0.25,
    )
    return joint.log_prob(value)


def results(function, data):
    def total(shared, *data):
        rows = function(shared, *data)
        return jnp.sum(rows * data[2]), rows

    shared = np.array([1.0, 2.0, 0.3, 1.5])
    compiled = jax.jit(jax.grad(total, has_aux=True)).lower(shared, *data).compile()
    gradient, rows = compiled(shared, *data)
    gathers = "all-gather" in compiled.as_text()
    return {"gradient": gradient.tolist(), "rows": rows.tolist(), "gathers": gathers}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    numpyro.enable_x64()
    model = {"right": log_prob, "intervals": many_intervals}[sys.argv[1]]
    report = {"plain": results(model, DATA)}
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("rows",))):
        report["explicit"] = results(model, jax.device_put(DATA, NamedSharding(mesh, P("rows"))))
    mesh, rows = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")), P(("a", "b"))
    mapped = jax.shard_map(model, mesh=mesh, in_specs=(P(), rows, rows, rows), out_specs=rows)
    report["shard_map"] = results(mapped, DATA)

    def in_halves(shared, *data):
        halves = [array.reshape(2, 8, *array.shape[1:]) for array in data]
        return jax.vmap(model)(jnp.stack([shared, shared]), *halves).ravel()

    if model is many_intervals:
        report["vmap"] = results(in_halves, DATA)
    print(json.dumps(report))
