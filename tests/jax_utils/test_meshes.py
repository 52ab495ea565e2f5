"""Explicit axes and a user's own shard_map give what one device gives."""

import json
import os
import subprocess
import sys

import numpy as np
import on_meshes
import pytest


def compare_layouts(model, rtol):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, on_meshes.__file__, model], env=environment)
    report = json.loads(output.splitlines()[-1])
    expected = report.pop("plain")
    assert np.isfinite(expected["rows"]).all()
    assert np.all(expected["gradient"])
    for found in report.values():
        for name in "rows", "gradient":
            np.testing.assert_allclose(found[name], expected[name], rtol=rtol, equal_nan=False)
    return report


@pytest.mark.slow
@pytest.mark.quick
def test_rows_and_gradients_are_those_of_one_device():
    report = compare_layouts("right", rtol=1e-11)
    assert not report["explicit"]["gathers"]
    assert not report["shard_map"]["gathers"]


@pytest.mark.slow
def test_many_intervals_and_counts_on_meshes_and_under_vmap():
    # Such rows are good to about 1e-8, and each layout rounds in its own order.
    assert not compare_layouts("intervals", rtol=1e-7)["shard_map"]["gathers"]
