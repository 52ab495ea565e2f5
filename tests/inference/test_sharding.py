"""Rows spread over two processes give what one process gives."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import jax
import numpy as np
import pandas as pd
import pytest
import two_processes

import numpyro_nac as nac


@contextmanager
def two_workers(task, hash_seed):
    """Start them, and yield a function that waits for their reports."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": hash_seed}
    with ExitStack() as stack:
        workers = []
        for index in range(2):
            command = [sys.executable, two_processes.__file__, str(port), str(index), task]
            workers.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
            stack.callback(workers[-1].kill)

        def reports():
            outputs = [worker.communicate(timeout=400)[0] for worker in workers]
            assert [worker.returncode for worker in workers] == [0, 0]
            return [json.loads(output.splitlines()[-1]) for output in outputs]

        yield reports


@pytest.mark.quick
@pytest.mark.slow
def test_two_processes_match_one():
    with two_workers("fit", hash_seed="0") as wait:
        expected = two_processes.results(two_processes.cohort())
        reports = wait()
    for found in reports:
        assert not found["gathers"]
        assert not found["warnings"]
        for name in ("value", "gradient", "loss"):
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-11)
        np.testing.assert_allclose(found["theta"], expected["theta"], rtol=1e-6)
        for name in ("nuts", "svi"):  # Rounding sends two runs apart, so they agree only roughly.
            (mean, sd), (expected_mean, expected_sd) = np.transpose(
                [found[name], expected[name]], (0, 2, 1)
            )
            assert np.all(np.abs(mean - expected_mean) < 0.5 * expected_sd)
            np.testing.assert_allclose(sd, expected_sd, rtol=0.5)
    assert reports[0]["nuts"] == reports[1]["nuts"]


@pytest.mark.slow
def test_processes_with_random_hashes_are_warned():
    with two_workers("shard", hash_seed="random") as wait:
        for report in wait():
            (warning,) = report["warnings"]
            assert "PYTHONHASHSEED=0" in warning


def test_shard_rows_loses_no_mask():
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    time = np.ma.masked_equal([[1.0, -9.0], [2.0, 3.0]], -9.0)
    age = np.ma.masked_equal([-9.0, 50.0], -9.0)
    for name, arrays in ("time", {}), ("age", {"age": age, "missing": time.mask}):
        with pytest.raises(ValueError, match=f"{name} is a masked array"):
            nac.shard_rows(mesh, time=time, **arrays)
    found = nac.shard_rows(mesh, time=time, missing=time.mask)
    np.testing.assert_array_equal(found["missing"][:2], time.mask)


def test_shard_rows_refuses_the_same_rows_in_another_order():
    mesh, time = jax.sharding.Mesh(jax.devices(), ("rows",)), pd.DataFrame(np.eye(3))
    with pytest.raises(ValueError, match="time and age have the same rows in another order"):
        nac.shard_rows(mesh, time=time, age=time[0][::-1])


def test_shard_rows_names_arrays_of_other_lengths():
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    with pytest.raises(ValueError, match=r"'time': \(4,\), 'age': \(3,\)"):
        nac.shard_rows(mesh, time=np.ones((4, 2)), age=np.ones(3))
    with pytest.raises(ValueError, match="Name one of them 'rows'"):
        nac.shard_rows(jax.sharding.Mesh(jax.devices(), ("x",)), time=np.ones((4, 2)))
