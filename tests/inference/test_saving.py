"""Saved fits come back whole, hold no rows, and run nothing. All data here are simulated."""

import copy
import dataclasses
import functools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import arviz as az
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import numpyro_nac as nac
from numpyro_nac.inference.model.call import remember_call
from numpyro_nac.inference.saving import netcdf
from numpyro_nac.inference.saving.plain_data import describe, is_plain_data, rebuild

RNG, PAIR = np.random.default_rng(0), nac.Tree(["a", "b"], columns=["a", "b"])
TIME, AGE = RNG.exponential(size=(24, 2)) + 0.01, RNG.normal(size=24)
ROWS = [*TIME.ravel(), *AGE]


def model(time, age, margin=dist.Exponential, link=jnp.exp, weights=1.0):
    with numpyro.plate("outcome", 2):
        level = numpyro.sample("level", dist.Normal())
    slope = numpyro.sample("slope", dist.HalfNormal())  # whose estimate is on its boundary
    numpyro.deterministic("ratio", jnp.exp(slope + level[0]))
    numpyro.deterministic("age", age)
    numpyro.deterministic("filled", jnp.where(jnp.arange(len(age)) == 0, level[0], age))
    numpyro.deterministic("curve", jnp.exp(-jnp.exp(level[0]) * jnp.arange(25.0)))
    margins = margin(link(level + slope * jnp.sign(age[:, None]) * SIGN))
    with numpyro.plate("row", len(age)), numpyro.handlers.scale(scale=weights):
        numpyro.sample("time", nac.NestedArchimedean(PAIR, nac.Independence(), margins), obs=time)


# The sign under which the data favour a negative slope, for a margin whose parameter is its scale.
SIGN = -np.sign(np.sign(AGE) @ (TIME**2 / np.mean(TIME**2, axis=0) - 1).sum(axis=1))


def posterior_of(fitted, *args, **kwargs):
    """A Posterior of ``fitted`` whose draws come from the prior, which is cheaper than NUTS."""
    sites = numpyro.handlers.trace(numpyro.handlers.seed(fitted, 0)).get_trace(*args, **kwargs)
    draws = numpyro.infer.Predictive(fitted, num_samples=20)(jax.random.key(0), *args, **kwargs)
    draws = {k: np.reshape(x, (2, 10, *x.shape[1:])) for k, x in draws.items() if k != "time"}
    draws = jax.device_get(draws)
    labels = {"level": ["level[a]", "level[b]"], "age": [f"age[{i}]" for i in range(24)]}
    stats = {"diverging": np.arange(20).reshape(2, 10) == 3, "n_steps": np.ones((2, 10), "i4")}
    call = remember_call(fitted, args, kwargs, sites)
    return nac.Posterior(
        draws, stats, False, ("Run longer.",), fitted, "nuts", {}, _labels=labels, _call=call
    )


@pytest.fixture(scope="module")
def maximum():
    with pytest.warns(UserWarning, match="boundary"):
        return nac.fit_mle(model, TIME, AGE, dist.HalfNormal, weights=1.0 + np.arange(24) % 2 / 64)


@pytest.fixture(scope="module")
def posterior():
    return posterior_of(model, TIME, AGE, dist.HalfNormal, weights=np.ones(24))


@pytest.fixture(params=["maximum", "posterior"])
def fit(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def saved(fit, path, fitted=None):
    fit.save(path)
    return nac.load(path, fitted)


def score(fit, *args, **kwargs):
    return nac.posterior_joint(fit, *args, **kwargs).log_prob(TIME[:2])


def has_rows(content):
    return any(x.tobytes() in content or repr(float(x)).encode() in content for x in ROWS)


@pytest.mark.slow
@pytest.mark.quick
def test_a_maximum_gives_the_same_tables_without_its_model(maximum, path):
    loaded = saved(maximum, path)
    assert loaded.model is None
    for options in {}, {"level": 0.6, "robust": False}, {"robust": True, "weights": "counts"}:
        found, expected = loaded.table(**options), maximum.table(**options)
        is_copy = expected.index.str.match(r"age|filled\[[1-9]")
        assert_frame_equal(found[~is_copy], expected[~is_copy], check_exact=True)
        assert found[is_copy].isna().all(axis=None)
    assert_array_equal(loaded.covariance(), maximum.covariance())
    assert loaded.summary().splitlines()[:8] == maximum.summary().splitlines()[:8]
    assert (loaded.aic, loaded.problems) == (maximum.aic, maximum.problems)
    assert vars(loaded).keys() == vars(maximum).keys()
    with pytest.raises(ValueError, match="A profile needs the data"):
        loaded.profile("slope")


@pytest.mark.quick
def test_a_posterior_keeps_its_draws_and_opens_in_arviz(posterior, path):
    loaded, data = saved(posterior, path), az.from_netcdf(str(path))
    assert list(loaded.draws) == [name for name in posterior.draws if name != "age"]
    for name in "level", "slope", "ratio", "curve":
        assert_array_equal(loaded.draws[name], posterior.draws[name], strict=True)
        assert_array_equal(data["posterior"][name], posterior.draws[name])
    assert_array_equal(loaded.draws["filled"][..., 0], posterior.draws["level"][..., 0])
    for name, values in posterior.sample_stats.items():
        assert_array_equal(loaded.sample_stats[name], values, strict=True)
        assert_array_equal(data["sample_stats"][name].values, values, strict=True)
    assert_frame_equal(loaded.table(), posterior.table()[:2])
    assert loaded.summary().startswith("NUTS: NOT converged (2 chains of 10 draws, 1 divergent)")
    assert list(az.summary(data, var_names=["level"]).index) == ["level[a]", "level[b]"]


def test_with_its_model_a_fit_predicts_under_its_settings(fit, path):
    new, options = (None, AGE[:2]), {"weights": 1.0, "num_samples": 5}
    loaded = saved(saved(fit, path), path, model)  # A loaded fit can be saved again.
    assert_array_equal(score(loaded, *new, **options), score(fit, *new, **options))
    with pytest.raises(TypeError, match=r"'time', 'age', 'weights'.*holds no data"):
        nac.posterior_joint(loaded)


def test_whatever_needs_the_model_says_so(fit, path):
    loaded = saved(fit, path)
    functions = [nac.posterior_joint, nac.plots.tree, nac.plots.kaplan_meier]
    for function in functions + [nac.to_arviz] * isinstance(fit, nac.Posterior):
        with pytest.raises(ValueError, match=r"needs the fit's model.*model=model"):
            function(loaded, TIME, AGE)
    with pytest.raises(TypeError, match="model is 'model'"):
        nac.load(path, "model")


def test_neither_a_file_nor_a_pickle_holds_rows_and_the_fit_keeps_them(fit, path):
    fit.save(path)
    assert not has_rows(path.read_bytes())
    assert not has_rows(pickle.dumps(fit))
    for kept in fit, copy.copy(fit), copy.deepcopy(fit):
        sites = kept.draws if isinstance(kept, nac.Posterior) else kept.derived
        assert has_rows(sites["age"].tobytes())


def test_a_search_that_stopped_short_holds_no_rows_either(maximum, path):
    errors = {name: x * np.nan for name, x in maximum.derived_std_errors.items()}
    dataclasses.replace(maximum, converged=False, derived_std_errors=errors).save(path)
    assert not has_rows(path.read_bytes())


@pytest.mark.parametrize(
    ("args", "keywords", "rest"),
    [
        ((TIME, AGE, dist.HalfNormal), {}, ()),
        ((TIME,), {"margin": dist.HalfNormal}, (AGE,)),
        ((), {"age": AGE, "margin": dist.HalfNormal}, (TIME,)),
    ],
)
def test_a_partial_loses_its_rows_and_keeps_its_settings(posterior, path, args, keywords, rest):
    bound = functools.partial(model, *args, **keywords)
    fit, expected = posterior_of(bound, *rest), score(posterior, None, AGE[:2], weights=1.0)
    for stored in saved(fit, path, model), pickle.loads(content := pickle.dumps(fit)):
        assert_allclose(score(stored, None, AGE[:2]), expected)
        with pytest.raises(TypeError, match="fitted with 'age', which"):
            score(stored, None)
    assert not has_rows(content + path.read_bytes())
    assert nac.posterior_joint(nac.load(path, bound), *rest).batch_shape == (20, 24)
    with pytest.raises(ValueError, match=r"bound to margin=.*Exponential.*but the fitted one"):
        nac.load(path, functools.partial(model, margin=dist.Exponential))


class Cohort:
    def __init__(self, time, age):
        self.time, self.age = time, age

    def __call__(self):
        model(self.time, self.age)


@pytest.mark.parametrize("fitted", [Cohort(TIME, AGE), lambda: model(TIME, AGE)])
def test_a_pickle_leaves_out_any_other_model_that_holds_rows(fitted):
    content = pickle.dumps(posterior_of(fitted))
    assert not has_rows(content)
    with pytest.raises(ValueError, match=r"dataclasses\.replace\(fit, model=model\)"):
        nac.posterior_joint(pickle.loads(content))
    restored = dataclasses.replace(pickle.loads(content), model=fitted)
    assert nac.posterior_joint(restored).batch_shape == (20, 24)


def test_a_setting_that_is_code_is_asked_for(path):
    fit = posterior_of(model, TIME, AGE, link=jax.nn.softplus)
    loaded = saved(fit, path, model)
    with pytest.raises(TypeError, match="fitted with 'link', which"):
        score(loaded, None, AGE[:2])
    assert_allclose(score(loaded, None, AGE[:2], link=jax.nn.softplus), score(fit, None, AGE[:2]))


@pytest.mark.parametrize(
    "setting",
    [
        [None, True, 2**70, 0.1, -np.inf, "é\0"],
        {"dict": (1, [2]), (0, "a"): {}},
        [np.float32(0.1), np.bool_(True), np.str_("a"), np.zeros((0, 3))],
        [np.array(["ab", "c"]), np.array([None, "a"], object), np.arange(6, dtype="u1")],
        [nac.Clayton, dist.Weibull, nac.Independence(), nac.BB1(1.0, 2.0)],
        [PAIR, nac.NeuralFamily(PAIR, width=2)],
    ],
)
def test_settings_come_back_as_they_were(setting):
    found = rebuild(json.loads(json.dumps(describe(setting, []))), [])
    assert repr(found) == repr(setting)


def test_a_jax_array_keeps_its_digits_in_a_program_that_uses_float32():
    description = describe(jnp.array([0.1]), [])
    with jax.enable_x64(False):
        found = rebuild(description, [])
    assert isinstance(found, jax.Array)
    assert np.asarray(found).tolist() == [0.1]


def test_what_cannot_be_stored_exactly_is_not_stored():
    class Own(nac.Clayton):
        pass

    values = [Own, Own(1.0), jax.random.key(0), np.ma.array([1.0]), pd.Series([1.0]), [print], 1j]
    assert not any(map(is_plain_data, values))


def test_any_site_name_and_shape(posterior, path):
    names = ["a/b", "a_b", "chain", "draw", "", ".", " θ ", "x", "x_dim_0", "\0", "n" * 300, "(a)"]
    draws = {name: RNG.normal(size=(2, 10, 2)) for name in names}
    draws |= {"empty": np.zeros((2, 10, 0)), "whole": np.ones((2, 10, 2, 2), "u1")}
    labels = {name: [f"{name}[1, 2]", f"{name}[é/]"] for name in names}
    params = {"net": [(np.ones((40, 40), "f4"), jnp.zeros(2)), ()]}
    fit = dataclasses.replace(posterior, draws=draws, _labels=labels, params=params)
    loaded = saved(fit, path)
    assert list(loaded.draws) == list(draws)
    strictly_equal = functools.partial(assert_array_equal, strict=True)
    jax.tree.map(strictly_equal, (loaded.draws, loaded.params), (draws, params))
    assert_frame_equal(loaded.table(), fit.table())
    assert len(az.from_netcdf(str(path))["posterior"].data_vars) == len(draws)


@pytest.mark.slow
def test_a_fit_from_a_script_opens_in_a_new_process(maximum, path):
    dataclasses.replace(maximum, model=lambda: None).save(path)
    code = "import sys, numpyro_nac as nac; print(nac.load(sys.argv[1]).table().upper['ratio'])"
    found = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert float(found) == maximum.table().upper["ratio"]


def test_the_files_of_format_1_still_open():
    """They hold fits of y ~ Normal(mean, 1) to 1, 2 and 6, under a Normal(0, 100) prior."""
    folder = Path(__file__).parents[1] / "releases"
    maximum, posterior = (nac.load(folder / f"format_1_{x}.nc") for x in ("mle", "nuts"))
    error, score = 1 / np.sqrt(3), 1.959964
    expected = np.array([3, error, 3 - score * error, 3 + score * error])
    assert_allclose(maximum.table(), [expected, 2 * expected], rtol=1e-3)
    assert_allclose(maximum.covariance(robust=True), [[14 / 9]], rtol=1e-6)
    assert_allclose(posterior.table().loc["mean"][:2], expected[:2], atol=0.2)
    assert posterior.summary().startswith("NUTS: ")


def test_a_failed_save_leaves_the_older_file_whole(maximum, posterior, path, monkeypatch):
    maximum.save(path)
    path.chmod(0o600)
    before = path.read_bytes()
    with pytest.raises(TypeError, match="which a file cannot store"):
        dataclasses.replace(posterior, params={"f": print}).save(path)

    def full_disk(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        with pytest.raises(OSError, match="No space"):
            posterior.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    assert isinstance(saved(posterior, path), nac.Posterior)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match=r"folder .*absent' does not exist"):
        posterior.save(path.parent / "absent" / "fit.nc")
    with pytest.raises(FileExistsError, match="is a folder"):
        posterior.save(path.parent)


def test_damage_is_reported_or_harmless(posterior, path):
    expected = pickle.dumps(saved(posterior, path))
    content, reports = path.read_bytes(), 0
    for start in range(0, len(content), len(content) // 60):
        inverted = bytes(255 - x for x in content[start : start + 16])
        path.write_bytes(content[:start] + inverted + content[start + 16 :])
        try:
            assert pickle.dumps(nac.load(path)) == expected
        except ValueError as error:
            reports += 1
            assert "is damaged" in str(error)  # noqa: PT017
    assert reports > 10
    for other in content[: len(content) // 2], b"", pickle.dumps(posterior):
        path.write_bytes(other)
        with pytest.raises(ValueError, match=r"is damaged, or was not written by fit\.save"):
            nac.load(path)


def test_other_files_are_named_for_what_they_are(posterior, path):
    with pytest.raises(FileNotFoundError):
        nac.load(path)
    posterior.save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["numpyro_nac_format_version"] += 1
    with pytest.raises(ValueError, match=r"format version 2, .* upgrade"):
        nac.load(path)
    pd.DataFrame(TIME, columns=["a", "b"]).to_xarray().to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"not a saved fit.*arviz\.from_netcdf"):
        nac.load(path)


@pytest.mark.parametrize("document", [{"object": ["numpyro.Normal", {}]}, {"class": "os.getcwd"}])
def test_a_file_cannot_ask_for_any_other_class(document, path):
    netcdf.write_file(path, document, [])
    with pytest.raises(ValueError, match="does not know"):
        nac.load(path)
