"""Pickles from earlier releases open whole, and new ones name only public paths."""

import functools
import pickle
import pickletools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from public_objects import make_objects, measure

import numpyro_nac as nac
from numpyro_nac import migration, pickling
from numpyro_nac.generators.edges import is_built_in
from numpyro_nac.inference.reading.float64_joints import keep_in_float64

RELEASES = sorted((Path(__file__).parent / "releases").glob("*.pkl"))
PUBLIC = {
    (package.__name__, name): getattr(package, name)
    for package in (nac, nac.datasets, nac.plots)
    for name in package.__all__
    if callable(getattr(package, name))
}


def names_in(value):
    """The (module, name) of each of the package's classes and functions in a value's pickle."""
    # Unlike later protocols, protocol 3 has the module and the name inside one opcode.
    opcodes = pickletools.genops(pickle.dumps(value, protocol=3))
    found = set()
    for opcode, argument, _ in opcodes:
        if opcode.name == "GLOBAL":
            found.add(tuple(argument.split()))
        elif isinstance(argument, bytes) and b"numpyro_nac" in argument:  # a pickle in the pickle
            found |= names_in(pickle.loads(argument))
    return {(module, name) for module, name in found if module.startswith("numpyro_nac")}


def near_a_boundary(y, shift=None):
    """A model whose fit keeps profiles, since the estimate of its shift is 0."""
    if shift is None:
        shift = numpyro.sample("shift", dist.HalfNormal())
    numpyro.deterministic("twice", 2 * shift)
    numpyro.sample("y", dist.Normal(shift), obs=y)


@pytest.fixture(scope="module")
def objects():
    grade = pd.Categorical(["low", "high"], ["low", "high"], ordered=True)
    table = pd.DataFrame({"a": [1.0, 2.0], "b": [2.0, 1.0], "grade": grade})
    released, y = make_objects(), np.array([-0.3, 0.5, 0.1])
    profiled = nac.fit_mle(near_a_boundary, y)
    null = nac.fit_mle(functools.partial(near_a_boundary, shift=0.0), y)
    rng = np.random.default_rng(0)
    cohort = pd.DataFrame({"days": rng.exponential(size=24), "age": rng.normal(size=24)})
    cohort = cohort.assign(ward=np.arange(24) // 3, grade=grade[np.arange(24) % 2])
    regression = nac.Regression(cohort, "scale(age) + grade", cluster="ward", time="days")
    tied = nac.nesting_prior(released["tree"], nac.Clayton, tied="depth")
    posterior = nac.Posterior({"x": np.ones((1, 4))}, {}, True, (), None, "svi", {}, _labels={})
    return released | {
        "ordered covariate": nac.from_frame(table, ["a", "b"], covariates=["grade"]),
        "tied prior": [tied, tied.support, dist.biject_to(tied.support)],
        "joints of a float32 program": [keep_in_float64(released[x]) for x in ("joint", "mixture")],
        "profiled fit": profiled,
        "test": nac.likelihood_ratio_test(null, profiled),
        "regression": regression,
        "posteriors": [replace(posterior, model=x) for x in (near_a_boundary, regression)],
    }


@pytest.mark.slow
@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.stem)
def test_a_release_s_pickle_gives_the_numbers_that_it_gave_then(path):
    stored, expected = pickle.loads(path.read_bytes())
    found = measure(stored)
    assert found.keys() == expected.keys()
    for name in expected:
        assert_allclose(found[name], expected[name], rtol=1e-9, err_msg=name)


@pytest.mark.slow
def test_old_pickles_open_in_a_process_that_has_not_imported_the_package():
    assert len(RELEASES) == 2
    code = "import pickle, sys; print(*(len(pickle.load(open(p, 'rb'))) for p in sys.argv[1:]))"
    command = [sys.executable, "-c", f"import sys; sys.path += {sys.path}; {code}", *RELEASES]
    assert subprocess.check_output(command, text=True).split() == ["2", "2"]


def test_every_old_path_leads_to_the_class_of_that_name():
    known = pickling.PARTS | {name: member for (_, name), member in PUBLIC.items()}
    for module, names in migration._OLD_PATHS.items():
        for name in names.split():
            found = pickle.loads(f"cnumpyro_nac.{module}\n{name}\n.".encode())
            assert found is known[name.lstrip("_")]


def test_new_pickles_name_only_public_paths(objects):
    private = {label: names_in(value) - PUBLIC.keys() for label, value in objects.items()}
    assert not {label: names for label, names in private.items() if names}
    assert ("numpyro_nac", "Clayton") in names_in(objects["joint"])
    assert all(names_in(member) == {path} for path, member in PUBLIC.items())


def test_every_public_class_is_among_the_objects_that_are_checked(objects):
    classes = {path for path, member in PUBLIC.items() if isinstance(member, type)}
    assert not classes - names_in(objects)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_loading_and_pickling_again_gives_the_same_content(objects, protocol):
    def content(value):
        return [x for _, x, _ in pickletools.genops(pickle.dumps(value)) if isinstance(x, bytes)]

    for label, value in objects.items():
        loaded = pickle.loads(pickle.dumps(value, protocol))
        assert type(loaded) is type(value)
        assert set(content(loaded)) == set(content(value)), label


def test_a_pickle_from_a_newer_release_says_to_upgrade():
    with pytest.raises(ValueError, match=r"holds a Novelty, .* Upgrade"):
        pickle.loads(b"cnumpyro_nac\nrestore_part\n(VNovelty\ntR.")


def test_a_public_path_does_not_make_a_family_look_like_a_user_s():
    assert is_built_in(nac.Clayton(1.0))
