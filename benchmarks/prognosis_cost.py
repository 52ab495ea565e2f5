"""Time the predictions for 10,000 simulated patients at 20 times, and report their memory.

The model has three outcomes with spline hazards under a nested Clayton copula. The patients have a
history, and the predictions are for four posterior draws at once. Times are CPU seconds.
"""

import time

import jax
import numpy as np
import numpyro

import numpyro_nac as nac

ROWS, DRAWS = 10_000, 4
TIMES, LEVELS = np.linspace(0.5, 10, 20), np.linspace(0.025, 0.975, 20)
METHODS = {
    "conditional_survival": (TIMES,),
    "cumulative_incidence": (TIMES, [2]),
    "restricted_mean": (TIMES,),
    "conditional_quantile": (LEVELS,),
}


def main() -> None:
    """Print each method's time to compile, and its time and working memory for one draw."""
    numpyro.enable_x64()
    rng, tree = np.random.default_rng(0), nac.Tree([[0, 1], 2])
    baseline = nac.SplineHazard([0.0, 1.0, 3.0, 6.0, 10.0], rng.uniform(0.05, 0.3, (3, 7)))
    margins = nac.ProportionalHazards(baseline, rng.normal(0, 0.5, (ROWS, 3)))
    value = rng.uniform(0.01, 3, (ROWS, 1)) * [1, 0.5, 1]
    censored = rng.random((ROWS, 3)) < [1, 0.5, 1]
    thetas = np.array([1.0, 3.0]) * rng.lognormal(0, 0.1, (DRAWS, 1))

    print(f"{'':22}{'compile, s':>12}{'a draw, s':>12}{'a draw, MB':>12}")
    for name, arguments in METHODS.items():

        def predict(theta: jax.Array, name: str = name, arguments: tuple = arguments) -> jax.Array:
            masks = {"survival": True, "right_censored": censored}
            joint = nac.NestedArchimedean(tree, nac.Clayton(theta), margins, **masks)
            return getattr(joint, name)(value, 0, *arguments)

        start = time.process_time()
        program = jax.jit(jax.vmap(predict)).lower(thetas).compile()
        compiled = time.process_time()
        if not np.isfinite(program(thetas)).all():
            raise RuntimeError(f"{name} gave a result that is not finite.")
        seconds = (time.process_time() - compiled) / DRAWS
        megabytes = program.memory_analysis().temp_size_in_bytes / DRAWS / 1e6
        print(f"{name:22}{compiled - start:12.1f}{seconds:12.2f}{megabytes:12.0f}", flush=True)


if __name__ == "__main__":
    main()
