"""The undocumented details of NumPyro's scan that inference/model/scans.py relies on."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import cond, scan

from numpyro_nac.inference.model.replay import Program
from numpyro_nac.inference.model.scans import Step, is_from_control_flow, scan_step


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("inputs", [{"xs": np.zeros(3)}, {"xs": None, "length": 3}])
def test_each_step_knows_where_its_value_is_stacked(inputs, reverse):
    def step(carry, _):
        numpyro.param("inside", 1.0)
        with numpyro.plate("row", 5, subsample_size=2):
            return carry, numpyro.sample("z", dist.Normal())

    def model():
        numpyro.param("outside", 1.0)
        cond(True, lambda x: x, lambda x: -x, numpyro.sample("plain", dist.Normal()))
        scan(step, None, **inputs, reverse=reverse)

    def position(site):
        step = scan_step(site)
        return step and jnp.full(site["fn"].shape(), step.position, float)

    trace = Program(model, (), {}, {}).trace(position)
    np.testing.assert_array_equal(trace["z"]["value"], np.arange(3)[:, None] * np.ones(5))
    assert scan_step(trace["z"]) == Step(None, 3, reverse)
    assert scan_step(trace["plain"]) is None
    assert is_from_control_flow(trace["inside"])
    assert not is_from_control_flow(trace["outside"])
