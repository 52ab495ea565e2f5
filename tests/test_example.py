"""python -m numpyro_nac, cut short."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

# Each node's tau at the maximum of the whole cohort's likelihood, -15494.0211.
KNOWN_TAUS = {"root": 0.533, "metabolic": 0.559, "cardiovascular": 0.735, "heart": 0.854}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    command = [sys.executable, "-m", "numpyro_nac", "--rows=60", "--draws=100"]
    folder = tmp_path_factory.mktemp("elsewhere")
    # As a user runs it, with XLA's optimiser on. Without that, its many SVI steps take minutes.
    environment = os.environ | {"XLA_FLAGS": ""}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=True
    ).stdout


def read(pattern, output):
    return np.array(re.findall(pattern, output, re.MULTILINE), float)


def check_taus(output):
    by_node = [read(rf"{name} +(\S+) \((\S+), (\S+)\)", output) for name in KNOWN_TAUS]
    (svi, svi_low, svi_high), (nuts, low, high) = np.transpose(by_node, (1, 2, 0))
    # The prior leaves SVI a little short of the maximum.
    assert_allclose(svi, list(KNOWN_TAUS.values()), atol=0.1)
    assert np.all((svi_low < svi) & (svi < svi_high) & (svi_high - svi_low < 0.2))
    # With so few people NUTS leans on the prior. Its Monte Carlo error is about 0.02.
    assert_allclose(nuts, [0.22, 0.42, 0.37, 0.53], atol=0.1)
    assert np.all((low < nuts) & (nuts < high) & (high - low < 0.75))
    assert np.all(np.abs(nuts - svi) < 5 * (high - low) / 4)  # five posterior standard deviations
    for root, metabolic, cardiovascular, heart in svi, nuts:
        assert root < metabolic
        assert root < cardiovascular < heart


def check_diagnostics(output):
    header = re.search(r"^ +estimate .*", output, re.MULTILINE)[0].split()
    rows = re.findall(r"^(?:theta|scale|shape)\[\w+\] +(.*)", output, re.MULTILINE)
    summary = dict(zip(header, np.array([row.split() for row in rows], float).T, strict=True))
    assert len(rows) == 4 + 8 + 8
    assert np.median(summary["r_hat"]) < 1.1
    assert np.median(summary["ess_bulk"]) > 60  # of 200 draws
    assert read(r"(\d+) divergent", output).item() <= 2
    assert read(r"^elpd_loo +(\S+)", output).item() == pytest.approx(-181, abs=5)


@pytest.mark.slow
def test_the_example_finds_the_known_fit_from_another_folder(output):
    for words in ("7,486 people", "95% of their times", "theta[heart]", "scale[mi]"):
        assert words in output
    check_taus(output)
    check_diagnostics(output)
