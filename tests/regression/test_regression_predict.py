"""``predict`` against closed forms, for every layout of table."""

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from regression_tables import LONG, every_margin, patients, posterior_at
from scipy import integrate, special

import numpyro_nac as nac
from numpyro_nac.regression import forecasts

TABLE = patients(40)
RATES, THETA = np.array([0.1, 0.2]), 2.0


def clayton(*hazards, theta=THETA):
    """The joint survival function, from the cumulative hazards."""
    return (1 + sum(np.expm1(theta * np.asarray(x)) for x in hazards)) ** (-1 / theta)


def rates_at(age):
    return RATES * np.exp(0.03 * (age - TABLE.age.mean()))


def fitted(table=TABLE, **keywords):
    model = nac.Regression(table, "age", margin="exponential", **(keywords or LONG))
    return posterior_at(model, {"age": [0.03, 0.03], "rate": RATES, "theta": [THETA]})


@pytest.mark.quick
def test_without_times_each_row_gets_its_margin_in_the_tables_order(monkeypatch, capsys):
    monkeypatch.setattr(forecasts, "_MOST_PAIRS", 4)  # several chunks, the last one padded
    new = {"id": [9, 2, 9, 5, 7], "outcome": ["relapse", "death", "death", "death", "relapse"]}
    new = pl.DataFrame(new | {"age": [70, 50, 70, 60, 65]})
    found = fitted().predict(new, [3, 1])
    assert list(found) == ["id", "outcome", "time", "estimate", "lower", "upper"]
    assert found["id"].tolist() == np.repeat(new["id"], 2).tolist()
    assert found["outcome"].tolist() == np.repeat(new["outcome"], 2).tolist()
    rates = [rates_at(age)[int(x == "relapse")] for _, x, age in new.rows()]
    np.testing.assert_allclose(found["estimate"], np.exp(-np.outer(rates, [3, 1])).ravel())
    assert "Predicting" in capsys.readouterr().err


def test_history_is_read_with_the_fitted_event_codes():
    fit = fitted(TABLE.assign(event=np.where(TABLE.event, "yes", "no")), **LONG, event_label="yes")
    new = pd.DataFrame({"id": [1, 2], "outcome": "relapse", "time": [2.0, 4.0], "event": "no"})
    found = fit.predict(new.assign(age=70), [5], outcome="death")
    death, relapse = rates_at(70)
    expected = clayton(5 * death, new.time * relapse) / clayton(new.time * relapse)
    np.testing.assert_allclose(found["estimate"], expected)


def test_an_entry_alone_says_that_nothing_had_happened_by_then():
    fit = fitted(TABLE.assign(entry=TABLE.time / 2), **LONG, entry="entry")
    new = pd.DataFrame({"id": [1], "age": [70], "entry": [2.0]})
    death, relapse = rates_at(70)
    expected = clayton(5 * death, 2 * relapse) / clayton(2 * death, 2 * relapse)
    assert fit.predict(new, [1, 5], outcome="death")["estimate"].tolist() == pytest.approx(
        [1, expected]
    )


@pytest.mark.slow
def test_incidence_and_restricted_mean():
    fit, new = fitted(), pd.DataFrame({"id": [1], "age": [70]})
    death, relapse = rates_at(70)

    def first_is_relapse(t):
        return (
            relapse * np.exp(THETA * relapse * t) * clayton(death * t, relapse * t) ** (1 + THETA)
        )

    found = fit.predict(new, 5, "incidence", terminal=["death"])
    expected = [-np.expm1(-5 * death), integrate.quad(first_is_relapse, 0, 5)[0]]
    np.testing.assert_allclose(found["estimate"], expected, atol=1e-6)
    found = fit.predict(new, [2, 5], "restricted_mean", outcome="death")
    np.testing.assert_allclose(
        found["estimate"], -np.expm1(-death * np.array([2, 5])) / death, 1e-6
    )


def test_a_wide_table_with_a_covariate_for_each_outcome_and_varying_dependence():
    wide = TABLE.pivot(index=["id", "age"], columns="outcome", values=["time", "event", "dose"])
    wide = wide.set_axis([f"{b} {a}" for a, b in wide.columns], axis=1).reset_index()
    model = nac.Regression(
        wide, "`{} dose`", time="{} time", event="{} event", margin="exponential", dependence="age"
    )
    values = {"{} dose": [0.5, -0.5], "rate": RATES, "dependence": [0.2], "dependence:age": [0.05]}
    new = wide.head(3).assign(**{"death time": np.nan, "death event": np.nan, "relapse event": 0})
    fit = posterior_at(model, values)
    found = fit.predict(new, 4, outcome="death")
    doses = wide[["death dose", "relapse dose"]]
    death, relapse = (RATES * np.exp((doses - doses.mean()).to_numpy()[:3] * [0.5, -0.5])).T
    theta = np.exp(0.2 + 0.05 * (new.age - wide.age.mean()))
    known = relapse * new["relapse time"]
    expected = clayton(4 * death, known, theta=theta) / np.exp(-known)
    np.testing.assert_allclose(found["estimate"], expected)
    assert fit.coefficients()["outcome"].tolist() == ["death", "relapse", "dependence"]


def test_a_new_cluster_may_be_larger_than_any_fitted_one():
    model = nac.Regression(
        TABLE, "dose", cluster="id", time="time", event="event", margin="exponential"
    )
    fit = posterior_at(model, {"dose": 0.4, "rate": 0.1, "theta": [THETA]})
    new = pd.DataFrame(
        {"id": [2, 1, 2, 2], "dose": [1.0, 2, 3, 2], "time": [1.0, 2, 3, 4], "event": 0}
    )
    rates = 0.1 * np.exp(0.4 * (new.dose - TABLE.dose.mean())).to_numpy()
    now = rates * new.time.to_numpy()
    expected = []
    for row in range(4):
        own, later = new.id == new.id[row], np.where(np.arange(4) == row, 6 * rates, now)
        expected.append(clayton(*later[own]) / clayton(*now[own]))
    np.testing.assert_allclose(fit.predict(new, 6)["estimate"], expected)


def test_clusters_within_clusters_have_one_theta_for_each_depth():
    table = TABLE.assign(centre=TABLE.id // 2)
    keywords = {"cluster": ["centre", "id"], "time": "time", "event": "event"}
    model = nac.Regression(table, "dose", margin="exponential", **keywords)
    assert "each of 2 depths" in str(model)
    fit = posterior_at(model, {"dose": 0.4, "rate": 0.1, "theta": [0.5, 2.0, 2.0]})
    new = pd.DataFrame({"centre": 1, "id": [1, 2, 3, 2, 3, 3], "time": np.arange(1.0, 7)})
    new = new.assign(event=0, dose=np.linspace(1, 3, 6))
    rates = 0.1 * np.exp(0.4 * (new.dose - TABLE.dose.mean())).to_numpy()

    def joint(times):
        inner = (-np.log(clayton(*(rates * times)[new.id == x])) for x in (1, 2, 3))
        return clayton(*inner, theta=0.5)

    expected = [joint(np.where(np.arange(6) == k, 8, new.time)) / joint(new.time) for k in range(6)]
    found = fit.predict(new, 8)
    np.testing.assert_allclose(found["estimate"], expected)
    assert found["outcome"].tolist() == list(range(6))


def test_an_ordinal_outcome_keeps_its_own_values():
    table = every_margin().assign(y=lambda x: 10 * x.ordinal_value)
    model = nac.Regression(table, value={"y": "y"}, margin="ordinal")
    fit = posterior_at(model, {"cutpoints": [-1.0, 0.0, 2.0]})
    found = fit.predict(pd.DataFrame({"x": [1]}), [5, 10, 25, 30, 40])
    np.testing.assert_allclose(found["estimate"], special.expit([np.inf, 1, 0, -2, -np.inf]))
    with pytest.raises(ValueError, match=r"level that the fit never saw: row 0 \(y=15\)"):
        fit.predict(pd.DataFrame({"y": [15]}), 10)
    with pytest.raises(ValueError, match="is for times"):
        fit.predict(pd.DataFrame({"x": [1]}), 10, "restricted_mean")


def test_a_single_new_row_is_coded_as_it_was_in_the_fit():
    table = TABLE.assign(stage=TABLE.id % 3, **{"dose (mg)": TABLE.dose})
    formula = "bs(age, df=4) + scale(`dose (mg)`):arm + C(stage, Sum) + poly(np.log(dose), 2)"
    model = nac.Regression(table, formula, margin="exponential", shared=True, **LONG)

    matrix = formulaic.model_matrix(formula, table).iloc[:, 1:]
    slopes = dict(zip(matrix, np.linspace(-0.3, 0.4, matrix.shape[1]), strict=True))
    fit = posterior_at(model, slopes | {"rate": 0.1, "theta": [THETA]})
    assert fit.coefficients()["term"].tolist() == list(matrix)
    found = fit.predict(table.drop(columns=["time", "event"]).iloc[[7]], 2)["estimate"].item()
    predictor = (matrix - matrix.mean()).iloc[7] @ pd.Series(slopes)
    assert found == pytest.approx(np.exp(-0.2 * np.exp(predictor)))


def test_intervals_are_central_ones_of_the_draws():
    model = nac.Regression(
        TABLE, margin="exponential", shared=True, family=nac.Independence, **LONG
    )
    rates = np.random.default_rng(0).gamma(20, 0.01, (3, 41))
    fit = nac.Posterior({"rate": rates}, {}, True, (), model, "nuts", {}, _labels={})
    (line,) = fit.predict(pd.DataFrame({"id": [1]}), 2, outcome="death", level=0.8).itertuples()
    curves = np.exp(-2 * rates)
    expected = [curves.mean(), *np.quantile(curves, [0.1, 0.9])]
    assert [line.estimate, line.lower, line.upper] == pytest.approx(expected)
