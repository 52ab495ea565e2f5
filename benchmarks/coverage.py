"""How often the likelihood-ratio test rejects a true null, and how often profile intervals cover.

Every replicate is a simulated table of exponential times, about 30% of them right-censored, which
is fitted by ``fit_mle``. Compiling would take a hundred times as long as fitting. So the model
reads its table through a callback, and ``fit_mle`` is made to reuse each model's compiled
likelihood. The last replicate of the first study checks that this changes no result.
"""

import argparse
import functools
import time as clock
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_nac as nac
from numpyro_nac.inference.mle.likelihood import Likelihood

PAIR, GROUPS = nac.Tree([0, 1]), nac.Tree([[0, 1], [2, 3]])
TABLE: dict[str, np.ndarray] = {}  # the current replicate


class Model(NamedTuple):
    """Exponential margins with one rate. ``theta`` is "none", "one", "signed" or "by depth"."""

    tree: nac.Tree
    family: Any = nac.Independence
    theta: str = "none"

    def __call__(self) -> None:
        if self.theta == "none":
            generator = self.family()
        else:
            prior = {
                "one": lambda: dist.LogNormal(),
                "signed": lambda: dist.Normal(1, 1),
                "by depth": lambda: nac.nesting_prior(self.tree, self.family, tied="depth"),
            }[self.theta]()
            generator = self.family(numpyro.sample("theta", prior))
        table = jax.pure_callback(current_table, TABLE)
        margin = dist.Exponential(numpyro.sample("rate", dist.LogNormal()))
        joint = nac.NestedArchimedean(
            self.tree, generator, margin, survival=True, right_censored=table["is_censored"]
        )
        with numpyro.plate("row", len(TABLE["time"])):
            numpyro.sample("time", joint, obs=table["time"])


def current_table() -> dict[str, np.ndarray]:
    return TABLE


class Study(NamedTuple):
    """Rows come from ``truth``. There is a test if there is a null, and else an interval."""

    truth: Callable[[], Any]
    alternative: Model
    null: Model | None = None


STUDIES = {
    "clayton": Study(nac.Independence, Model(PAIR, nac.Clayton, "by depth"), Model(PAIR)),
    "gumbel": Study(nac.Independence, Model(PAIR, nac.Gumbel, "by depth"), Model(PAIR)),
    "frank": Study(nac.Independence, Model(PAIR, nac.Frank, "signed"), Model(PAIR)),
    "two-levels": Study(nac.Independence, Model(GROUPS, nac.Clayton, "by depth"), Model(GROUPS)),
    "equal-child": Study(
        lambda: nac.Clayton(1.0),
        Model(GROUPS, nac.Clayton, "by depth"),
        Model(GROUPS, nac.Clayton, "one"),
    ),
    "profile": Study(lambda: nac.Clayton(1.0), Model(PAIR, nac.Clayton, "by depth")),
    "profile-weak": Study(lambda: nac.Clayton(0.15), Model(PAIR, nac.Clayton, "by depth")),
}


class ReusedLikelihood(Likelihood):
    """A likelihood that also compiles the program for its copula's slopes only once."""

    slopes: Any = None

    def lower_slopes(self, read: Callable[..., Any]) -> Any:
        self.slopes = self.slopes or super().lower_slopes(read)
        return self.slopes


@functools.cache
def compiled_likelihood(model: Model) -> Likelihood:
    return ReusedLikelihood(model, (), {}, {})


def refit(model: Model) -> Any:
    """Return ``fit_mle(model)`` for the current table, without compiling again."""
    likelihood = compiled_likelihood(model)
    likelihood.sites = likelihood.trace_with(likelihood.values(likelihood.guess))
    with mock.patch("numpyro_nac.inference.mle.Likelihood", return_value=likelihood):
        return nac.fit_mle(model)


def result_of(study: Study, fit: Callable[[Model], Any]) -> tuple[float, ...]:
    """Return the p-value, or the two limits of theta's 95% interval."""
    if study.null:
        return (nac.likelihood_ratio_test(fit(study.null), fit(study.alternative)).p_value,)
    return fit(study.alternative).profile("theta[root]")


def run(name: str, replicates: int, rows: int, checks_reuse: bool) -> None:
    study, seed, started = STUDIES[name], list(STUDIES).index(name), clock.process_time()
    joint = nac.NestedArchimedean(
        study.alternative.tree, study.truth(), dist.Exponential(), survival=True
    )
    times = jax.jit(joint.sample, static_argnums=1)(jax.random.key(seed), (replicates, rows))
    rng, results, failures = np.random.default_rng(seed), [], 0
    for index, time in enumerate(np.asarray(times)):
        follow_up = rng.uniform(0, 3.2, (rows, 1))
        TABLE.update(time=np.minimum(time, follow_up), is_censored=time > follow_up)
        try:
            results.append(result_of(study, refit))
        except (ValueError, FloatingPointError) as error:
            failures += 1
            print(f"replicate {index}: {error}")
        if index == replicates - 1 and checks_reuse:
            np.testing.assert_allclose(results[-1], result_of(study, nac.fit_mle), rtol=1e-6)
    found = np.array(results)
    if study.null:
        what, is_counted = "rejects at 5%", found[:, 0] < 0.05
    else:
        theta = study.truth().theta
        what, is_counted = "covers at 95%", (found[:, 0] <= theta) & (theta <= found[:, 1])
    rate = is_counted.mean()
    print(
        f"{name:13} {what}: {rate:.1%} ± {np.sqrt(rate * (1 - rate) / len(found)):.1%} of "
        f"{len(found):,} replicates of {rows} rows; {failures} errors; "
        f"{clock.process_time() - started:.0f} CPU s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"by default all of {', '.join(STUDIES)}")
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=200)
    options = parser.parse_args()
    numpyro.enable_x64()
    warnings.filterwarnings("ignore", "The maximum is on the boundary")
    for position, name in enumerate(options.studies or STUDIES):
        run(name, options.replicates, options.rows, checks_reuse=position == 0)


if __name__ == "__main__":
    main()
