"""The warning that ``num_points`` has left an error which matters."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

import numpyro_nac as nac
from numpyro_nac.fit.integration_error import integration_problem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Stated(dist.Normal):
    """A cheap stand-in for a copula, whose error is the size of its value."""

    num_points = 4

    def log_prob_error(self, value):
        return jnp.abs(value) * self.scale


def problem(build, y, scales=(1.0,), **site):
    def trace_at(point):
        def model():
            with handlers.scale(scale=site.get("scale", 1.0)):
                numpyro.sample("y", build(point["scale"]), obs=np.array(y))

        return handlers.trace(model).get_trace()

    points = [{"scale": np.array(scale)} for scale in scales]
    return integration_problem(trace_at(points[0]), trace_at, points)


def plain(scale):
    return Stated(0.0, scale)


def test_one_row_or_many_together_may_matter():
    assert problem(plain, [0.09] * 30) is None
    assert "up to 0.09 in a row, and about 0.9 in" in problem(plain, [0.09] * 100)
    assert "about 0.9 in" in problem(plain, [0.09], scale=10.0)
    assert "up to 0.18 in a row" in problem(plain, [0.09, 0.0], scales=(1.0, 2.0, 0.5))
    assert "up to nan" in problem(plain, [0.0, 0.0], scales=(1.0, np.inf))
    assert problem(lambda scale: plain(scale).mask(np.array([True, False])), [0.01, 5.0]) is None


def test_a_mixture_weighs_its_components_errors():
    def general(scale):
        parts = [plain(scale), dist.Normal(0.0, scale)]
        return dist.MixtureGeneral(dist.Categorical(np.array([0.25, 0.75])), parts)

    def same(scale):
        return dist.MixtureSameFamily(
            dist.Categorical(np.array([0.25, 0.75])), plain(scale * np.ones(2))
        )

    assert "up to 0.5 in a row" in problem(general, [2.0, 0.1, 0.0])
    assert "up to 2 in a row" in problem(same, [2.0, 0.1, 0.0])


def test_other_models_are_not_run_again():
    joint = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
    sites = handlers.trace(lambda: numpyro.sample("u", joint, obs=np.full(2, 0.5))).get_trace()
    assert integration_problem(sites, lambda point: pytest.fail("traced"), [{}]) is None


def test_fit_mle_warns_at_its_estimates():
    def model():
        scale = numpyro.sample("scale", dist.LogNormal(-5, 1))
        numpyro.sample("y", plain(scale), obs=np.array([-2.0, 2.0]))

    with pytest.warns(UserWarning, match="site 'y'.*up to 4 in a row.*Raise num_points"):
        fit = nac.fit_mle(model)
    assert fit.converged
    assert "integration error" in fit.problems[0]


def test_fit_mle_warns_of_a_curvature_that_is_off():
    class Held(Stated):
        def log_prob(self, value):  # as if a grid were held while its integrand is differentiated
            return super().log_prob(value) - 0.1 * self.loc * jax.lax.stop_gradient(self.loc)

    def model(margin):
        numpyro.sample("y", margin(numpyro.param("loc", 0.0), 2.0), obs=np.array([-0.01, 0.01]))

    assert not nac.fit_mle(model, Stated).problems
    with pytest.warns(UserWarning, match="spoiled the likelihood's curvature"):
        nac.fit_mle(model, Held)
