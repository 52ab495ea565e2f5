"""python -m numpyro_nac, cut short."""

import re
import subprocess
import sys


def test_the_example_runs_from_another_folder(tmp_path):
    command = [sys.executable, "-m", "numpyro_nac", "--rows=60", "--draws=30", "--steps=200"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    roots, hearts = (re.findall(rf"{name} +(0\.\d\d) \(", output) for name in ("root", "heart"))
    assert len(roots) == len(hearts) == 2  # by SVI and by NUTS
    assert all(0 < float(r) < float(h) < 1 for r, h in zip(roots, hearts, strict=True))
    for words in ("7,486 people", "theta[heart]", "scale[mi]", "Divergences", "elpd_loo"):
        assert words in output
