"""Explicit axes and a user's own shard_map give what one device gives."""

import json
import os
import subprocess
import sys

import numpy as np
import on_meshes
import pytest


@pytest.mark.quick
def test_rows_and_gradients_are_those_of_one_device():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, on_meshes.__file__], env=environment)
    report = json.loads(output.splitlines()[-1])
    expected = report.pop("plain")
    assert np.isfinite(expected["rows"]).all()
    assert np.all(expected["gradient"])
    for layout in "explicit", "shard_map":
        assert not report[layout]["gathers"]
        for name in "rows", "gradient":
            np.testing.assert_allclose(report[layout][name], expected[name], rtol=1e-11)
