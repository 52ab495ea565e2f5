"""The log-likelihoods of CopulaCenR 1.2.3's fits to the retinopathy cohort."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import numpyro_nac as nac


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "scale", "shape", "effect", "theta", "expected"),
    [
        (nac.Clayton, 69.3165, 0.812217, -0.780953, 0.895838, -829.603454),
        (nac.Gumbel, 71.0052, 0.792641, -0.766275, 1.256122, -829.545182),
    ],
)
def test_log_likelihood(family, scale, shape, effect, theta, expected):
    data = nac.datasets.retinopathy()
    # S(t) = exp(-(t / scale)^shape * exp(effect * treated))
    margins = dist.Weibull(scale * np.exp(-effect * data.covariates["trt"] / shape), shape)
    joint = nac.NestedArchimedean(
        nac.Tree([0, 1]), family(theta), margins, survival=True, right_censored=~data.event
    )
    assert np.asarray(jax.jit(joint.log_prob)(data.time)).sum() == pytest.approx(expected, abs=1e-5)
