"""One of each object that a user can hold, and the numbers that those objects give.

The earlier releases run this module too, to write the files in releases/. So it uses only what they
had, and the files name its ``model``.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_nac as nac

TIME = np.array([[1.0, 2.5, 0.7], [3.0, 0.4, 0.9], [0.6, 1.1, 2.2], [2.0, 1.7, 1.9]])
IS_CENSORED = TIME > 2.4
FAMILIES = "Clayton Gumbel Frank Joe InverseGaussian Nelsen12 Nelsen13 Nelsen17"


def model(time):
    rate = numpyro.sample("rate", dist.LogNormal())
    numpyro.deterministic("median", jnp.log(2) / rate)
    with numpyro.plate("row", len(time)):
        numpyro.sample("time", dist.Exponential(rate), obs=time)


def make_objects():
    tree = nac.Tree(["a", {"pair": ["b", "c"]}], columns=["a", "b", "c"])
    neural, clayton = nac.NeuralFamily(tree), nac.Clayton([0.5, 2.0])
    margins = [dist.Weibull(2.0, 1.2), dist.Normal(0.0, 1.0), dist.Gamma(2.0, 1.0)]
    joint = nac.NestedArchimedean(
        tree, clayton, margins, survival=True, right_censored=IS_CENSORED, entry=0.1
    )
    plain = nac.NestedArchimedean(tree, [nac.Independence(), nac.Gumbel(2.0)], margins)
    table = {"id": [1, 1, 2, 2], "what": list("abab"), "t": [1.0, 2, 3, 4], "e": [1, 0, 1, 1]}
    frame = nac.from_frame(pd.DataFrame(table), id="id", outcome="what", time="t", event="e")
    prior, transform = nac.nesting_prior(tree, nac.BB1), nac.NestingTransform(tree, nac.Frank)
    objects = {
        "tree": tree,
        "generators": [
            *(getattr(nac, name)(1.5) for name in FAMILIES.split()),
            *(nac.AMH(0.5), nac.Nelsen9(0.5), nac.BB1(1.0, 2.0), nac.Independence()),
            nac.ACNet(np.sin(np.arange(nac.ACNet.num_weights((2,)))), (2,)),
        ],
        "neural family": neural,
        "neural generator": neural(np.sin(np.arange(neural.num_weights))),
        "joint": joint,
        "wrapped joints": [plain.expand((2,)), plain.mask(False)],
        "supports": [joint.support, plain.support],
        "bijection": dist.biject_to(plain.support),
        "prior": prior,
        "prior's support": prior.support,
        "transforms": [transform, transform.inv],
        "report": nac.check_nesting(tree, nac.Clayton([2.0, 0.5], validate_args=False)),
        "frame": frame,
        "data set": type(nac.datasets.retinopathy()),
        "base class": nac.Generator,
        "fit": nac.fit_mle(model, TIME.ravel()),
    }
    if not hasattr(nac, "Mixture"):  # the first release ends here
        return objects
    spline = nac.SplineHazard([0.0, 1.0, 4.0], np.linspace(0.2, 1, 5))
    times = [
        nac.Cure(nac.ProportionalHazards(spline, 0.3), 0.2),
        nac.PiecewiseExponential([1.0], [0.5, 0.3]),
    ]
    cured = nac.NestedArchimedean(tree, clayton, [*times, margins[0]], right_censored=IS_CENSORED)
    counts = nac.NestedArchimedean(tree, clayton, dist.Poisson(2.0))
    by_row = nac.NestedArchimedean(tree, clayton, dist.Uniform(0, TIME + 1), missing=IS_CENSORED)
    mixture = nac.Mixture(
        np.array([0.3, 0.7]), [plain, nac.NestedArchimedean(tree, clayton, margins)]
    )
    objects["supports"] += [x.support for x in (cured, by_row, mixture)]
    return objects | {
        "times": times,
        "constraints": [x.arg_constraints for x in (spline, *times)],
        "other joints": [cured, counts],
        "count support": counts.support,
        "mixture": mixture,
        "windows": [nac.TerminalEvent("a", end=5.0), nac.GapTimes(), nac.Visits([1.0, 2.0])],
    }


def measure(objects):
    def compiled(function, *args):
        return jax.jit(lambda: function(*args))()

    fit, frame, (transform, inverse) = objects["fit"], objects["frame"], objects["transforms"]
    neural = objects["neural family"]
    numbers = {
        "tree": objects["tree"].parents,
        "generators": compiled(lambda: [g.psi(0.3) for g in objects["generators"]]),
        "neural family": compiled(lambda: neural(np.ones(neural.num_weights)).psi(0.7)),
        "neural generator": compiled(objects["neural generator"].psi, 0.7),
        "joint": compiled(objects["joint"].log_prob, TIME),
        "wrapped joints": [sum(x.shape()) for x in objects["wrapped joints"]],
        "supports": compiled(lambda: [x(TIME - 0.5) for x in objects["supports"]]),
        "feasible rows": compiled(lambda: [x.feasible_like(TIME) for x in objects["supports"]]),
        "bijection": compiled(objects["bijection"], TIME),
        "prior": compiled(objects["prior"].log_prob, np.array([[0.5, 1.5], [0.5, 2.5]])),
        "prior's support": objects["prior's support"](np.array([[0.5, 2.5], [0.5, 1.5]])),
        "transforms": compiled(lambda x: [transform(x), inverse(x)], np.array([0.3, 0.4])),
        "report": [bool(objects["report"]), len(str(objects["report"])) > 0],
        "frame": [frame[1:].value, frame[1:].masks["right_censored"]],
        "fit": [fit.params["rate"], fit.std_errors["rate"], fit.derived["median"], fit.bic],
    }
    if "mixture" in objects:
        terminal, gaps, visits = objects["windows"]
        numbers |= {
            "times": compiled(lambda: [x.log_prob(TIME) for x in objects["times"]]),
            "other joints": [x.support(TIME) for x in objects["other joints"]],
            "count support": objects["count support"](TIME.round()),
            "mixture": compiled(objects["mixture"].log_survival, TIME),
            "windows": [terminal.end, len(gaps.columns), *visits.times],
            "table": fit.table(robust=True),
        }
    return {name: np.asarray(x, float) for name, x in numbers.items()}
