"""Rows spread over two processes give what one process gives."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import jax
import numpy as np
import pytest
import two_processes

import numpyro_nac as nac


def test_two_processes_match_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        workers = []
        for index in range(2):
            command = [sys.executable, two_processes.__file__, str(port), str(index)]
            environment = os.environ | {"JAX_PLATFORMS": "cpu"}
            workers.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
            stack.callback(workers[-1].kill)
        expected = two_processes.results(two_processes.cohort())
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]
    for output in outputs:
        found = json.loads(output.splitlines()[-1])
        assert not found.pop("gathers")
        for name in ("value", "gradient", "loss"):
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-11)
        np.testing.assert_allclose(found["theta"], expected["theta"], rtol=1e-6)


def test_shard_rows_names_arrays_of_other_lengths():
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    with pytest.raises(ValueError, match=r"'time': \(4,\), 'age': \(3,\)"):
        nac.shard_rows(mesh, time=np.ones((4, 2)), age=np.ones(3))
    with pytest.raises(ValueError, match="Name one of them 'rows'"):
        nac.shard_rows(jax.sharding.Mesh(jax.devices(), ("x",)), time=np.ones((4, 2)))
