"""Missing cells and counts in ArviZ's own predictive checks. All data here are simulated."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import numpyro_nac as nac

PAIR = nac.Tree(["a", "b"], ["a", "b"])
IS_OLD = az.__version__.startswith("0.")
MISSING = np.random.default_rng(1).random((300, 2)) < 0.3


def model(value, margins, name="y", **masks):
    with numpyro.plate("row", len(value)):
        joint = nac.NestedArchimedean(PAIR, nac.Independence(), margins, survival=True, **masks)
        numpyro.sample(name, joint, obs=value)


def replicate(function, *args, num_draws=100, **kwargs):
    def with_a_parameter():
        numpyro.sample("unused", dist.Normal())
        function(*args, **kwargs)

    fit = with_a_parameter, {"unused": np.zeros(num_draws)}
    return nac.to_arviz(fit, posterior_predictive=True, log_likelihood=False)


@pytest.mark.slow
def test_a_true_model_with_missing_cells_has_uniform_pit_values(tmp_path):
    complete = np.random.default_rng(0).exponential(size=(300, 2)) * [1, 5]
    right = (complete > 12) & ~MISSING
    value = np.where(MISSING, np.nan, complete.clip(max=12))
    margins = dist.Exponential(np.array([1, 0.2]))
    masks = {"missing": MISSING, "right_censored": right}
    replicate(model, value, margins, num_draws=2000, **masks).to_netcdf(str(tmp_path / "fit.nc"))
    data = az.from_netcdf(str(tmp_path / "fit.nc"))
    np.testing.assert_array_equal(data.observed_data["y"], value[~MISSING])
    np.testing.assert_array_equal(data.observed_data["y_event"], ~right[~MISSING])
    first = data.sel(outcome="a")
    observed, new = first.observed_data["y"], first.posterior_predictive["y"]
    np.testing.assert_array_equal(observed, value[observed["outcome_row"], 0])
    assert observed.size == np.sum(~MISSING[:, 0])
    assert stats.kstest((new < observed).mean(["chain", "draw"]), "uniform").pvalue > 0.05
    for one in data, first:
        if IS_OLD:
            assert az.plot_ppc(one, var_names="y", num_pp_samples=3).lines
            density = az.plot_bpv(one, var_names="y", reference=None).lines[0].get_ydata()
            assert density.max() < 2
        else:
            assert az.plot_ppc_dist(one, var_names="y", num_samples=3).viz["figure"]
            (text,) = az.plot_ppc_pit(one, var_names="y").viz["figure"].item().axes[0].texts
            assert float(text.get_text().removeprefix("p=")[:4]) > 0.01
    plt.close("all")


@pytest.mark.parametrize("missing", [np.zeros_like(MISSING), MISSING], ids=["complete", "missing"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_counts_are_integers(is_mixed, missing):
    value = np.where(missing, np.nan, np.random.default_rng(0).poisson([3, 4], (300, 2)))
    margins = [dist.Poisson(3.0), dist.Exponential(0.25) if is_mixed else dist.Poisson(4.0)]
    data = replicate(model, value, margins, missing=missing)
    name, cells = ("y_a", value[:, 0]) if is_mixed else ("y", value)
    observed, new = data.observed_data[name], data.posterior_predictive[name]
    assert observed.dtype.kind == new.dtype.kind == "i"
    np.testing.assert_array_equal(observed.values.ravel(), cells[~np.isnan(cells)])
    assert new.mean() == pytest.approx(3 if is_mixed else 3.5, abs=0.05)
    if not IS_OLD:
        assert az.plot_ppc_rootogram(data.sel(outcome="a"), var_names=name).viz["figure"]
        plt.close("all")


def test_two_joints_keep_their_own_cells():
    value = np.random.default_rng(0).exponential(size=(300, 2))

    def both():
        with numpyro.plate("row", 300):
            for name, missing in ("y", MISSING), ("z", False):
                joint = nac.NestedArchimedean(
                    PAIR, nac.Independence(), dist.Exponential(), missing=missing
                )
                numpyro.sample(name, joint, obs=value)

    data = replicate(both).observed_data
    np.testing.assert_array_equal(data["y"].sel(y_outcome="b"), value[~MISSING[:, 1], 1])
    np.testing.assert_array_equal(data["z"].sel(outcome="b"), value[:, 1])
