"""Bad input to ``Regression`` and ``predict`` gets an error that names the column and the rows."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from regression_tables import LONG, patients, posterior_at

import numpyro_nac as nac

TABLE = patients(30)
ROW_5 = np.arange(len(TABLE)) == 5


def changed(name, value):
    return TABLE.assign(**{name: TABLE[name].mask(ROW_5, value)})


@pytest.mark.parametrize(
    ("table", "formula", "options", "message"),
    [
        (changed("age", np.nan), "age", {}, r"'age' is blank: row 5 \(id=2"),
        (changed("arm", None), "arm", {}, r"'arm' is blank: row 5"),
        (changed("arm", " "), "C(arm)", {}, r"'arm' is blank: row 5"),
        (changed("age", np.inf), "age", {}, r"'age' is infinite: row 5"),
        (changed("dose", 0), "np.log(dose)", {}, r"'np.log\(dose\)' is infinite.*row 5.*dose=0"),
        (changed("arm", "d"), "C(arm, levels=['a', 'b', 'c'])", {}, "never saw: row 5"),
        (TABLE.assign(x=TABLE.age * 2 - TABLE.dose), "age + arm + dose + x", {},
         "'x' is collinear with 'age', 'dose' for 'death'"),
        (TABLE.assign(x=TABLE.age + 1), "age + x", {"shared": ["x"]}, "'x' is collinear with the"),
        (TABLE.assign(x=0.1), "x", {}, "'x' has the same value in every row for 'death'"),
        (TABLE.assign(x="same"), "x", {}, "only the level 'same'"),
        (TABLE, "outcome", {}, "shared=True"),
        (TABLE.assign(event=TABLE.event * (TABLE.outcome == "death")), "1", {},
         "'relapse' in column 'event' has no events"),
        (TABLE, "agee", {}, "no column 'agee'. Did you mean 'age'"),
        (TABLE, "np.log(weight)", {}, "no column 'weight'"),
        (TABLE, "spline(age)", {}, "cannot be evaluated.*spline"),
        (TABLE, "age +", {}, "cannot be read"),
        (TABLE, "time ~ age", {}, "only a right-hand side"),
        (TABLE, "age + age^2", {}, r"after 'age'.*I\(age\*\*2\)"),
        (TABLE, "np.log(age) ** 2", {}, "crosses a term with itself"),
        (TABLE, "age + np.log(Time)", {}, "'Time', which holds the outcome"),
        (TABLE, {"death": "1", "relapse": "event"}, {}, "'event', which holds the outcome"),
        (TABLE, "0 + age", {}, "removes the intercept"),
        (TABLE, "I(age - age.mean())", {}, "depends on the other rows"),
        (TABLE, "I(age > np.median(age))", {}, "depends on the other rows"),
        (TABLE.assign(x=TABLE.id.astype(str).mask(ROW_5, "<5")), "x", {}, "mostly numbers.*row 5"),
        (TABLE.assign(x=pd.to_datetime(TABLE.id, unit="D")), "x", {}, "dates or durations"),
        (TABLE, {"death": "age"}, {}, "no entry for column 'relapse'"),
        (TABLE, "1", {"margin": "weibul"}, "Did you mean 'weibull'"),
        (TABLE, "1", {"margin": "poisson"}, r"'poisson' needs counts.*row 0 \(id=0"),
        (TABLE, "age", {"shared": ["dose"]}, "'dose', which is not a term"),
        (TABLE, "age", {"shared": ["age"], "margin": {"death": "weibull", "relapse": "lognormal"}},
         "cannot be shared"),
        (TABLE, {"death": "age", "relapse": "1"}, {"shared": True}, "one margin and one formula"),
        (TABLE, "1", {"dependence": "dose"}, "one value for each id: row 0"),
        (TABLE, "1", {"dependence": "age", "family": nac.NeuralFamily}, "scalar parameters"),
        (TABLE, "1", {"weights": "dose"}, "weights vary within 30 of the ids: row 0"),
        (changed("age", -1), "1", {"weights": "age"}, "not a positive number: row 5"),
        (TABLE, "age", {"priors": {"beta": dist.Normal()}}, "sites are 'age', 'weights"),
        (TABLE, "age", {"priors": {"age": dist.Normal(np.zeros(3))}}, "does not broadcast"),
        (TABLE, "age", {"priors": {"weights[death]": dist.Normal()}}, "must be positive"),
    ],
)  # fmt: skip
def test_bad_tables_and_arguments(table, formula, options, message):
    with pytest.raises(ValueError, match=message):
        nac.Regression(table, formula, **options, **LONG)


@pytest.mark.parametrize(
    ("margin", "value"),
    [("bernoulli", 2), ("poisson", -1), ("ordinal", 0.5), ("weibull", 0), ("spline", -1)],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_values_that_do_not_suit_the_margin(margin, value):
    table = pd.DataFrame({"y": [1, 1, value, 1]})
    with pytest.raises(ValueError, match=rf"'{margin}' needs .*: row 2 \(y={value}"):
        nac.Regression(table, margin=margin)


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="Did you mean 'cluster'"):
        nac.Regression(TABLE, clusters="id")
    with pytest.raises(TypeError, match=r"dist.Delta\(2.0\)"):
        nac.Regression(TABLE, family=nac.Clayton(2.0), **LONG)
    fit = posterior_at(lambda: numpyro.sample("x", dist.Normal()), {"x": 0.0})
    with pytest.raises(TypeError, match="needs a fit of a Regression"):
        fit.coefficients()


def test_powers_that_mean_something_are_accepted():
    model = nac.Regression(TABLE, "(age + dose)^2 + I(age**2) + {dose**2}", **LONG)
    terms = {effect.name for effect in model.description.specification.effects}
    assert terms == {"age", "dose", "age:dose", "I(age ** 2)", "dose ** 2"}


def test_odd_names_work_and_text_is_never_evaluated():
    code = "a'); raise SystemExit; ('{1/0}"
    names = {"age": "âge (years) %", "dose": "shape", "arm": "center"}
    table = TABLE.assign(arm=TABLE.arm.replace("b", code)).rename(columns=names)
    formula = "np.log(`âge (years) %`) + shape + C(center)"
    model = nac.Regression(table, formula, margin="weibull", **LONG)
    sites = [parameter.name for parameter in model.description.specification.parameters]
    assert sites[:3] == ["np.log(`âge (years) %`)", "shape_coefficient", f"C(center)[T.{code}]"]


NEW = pd.DataFrame({"id": [1, 2], "outcome": "relapse", "arm": "a", "stage": 1, "dose": 2.0})


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (NEW.assign(arm=["a", "z"]), {}, r"'arm' has a level that the fit never saw: row 1"),
        (NEW.assign(stage=[1, 7]), {}, r"'C\(stage\)' has a level .* row 1 .*stage=7"),
        (NEW.assign(dose=[1, None]), {}, "'dose' is blank: row 1"),
        (NEW.assign(dose=["1", "high"]), {}, "should hold numbers.*row 1"),
        (NEW.drop(columns="dose"), {}, "no column 'dose'"),
        (NEW.assign(time=1.0), {}, "no column 'event'"),
        (NEW.assign(time=[1.0, 0.0], event=1), {}, "needs positive times: row 1"),
        (NEW.assign(outcome="stroke"), {}, "'stroke'"),
        (NEW, {"outcome": "deth"}, "Did you mean 'death'"),
        (NEW, {"outcome": "death"}, "'dose' differs by outcome"),
        (NEW, {"kind": "hazard"}, "kind is 'hazard'"),
        (NEW, {"terminal": ["death"]}, "only to kind='incidence'"),
        (NEW, {"level": 95}, "level is 95"),
        (NEW, {"times": [-1]}, "cannot be negative"),
        (NEW, {"times": [np.nan]}, "blank or infinite"),
        (NEW, {"times": []}, "Pass a number"),
    ],
)
def test_bad_new_rows(table, options, message):
    model = nac.Regression(TABLE.assign(stage=TABLE.id % 2), "arm + C(stage) + dose", **LONG)
    with pytest.raises(ValueError, match=message):
        posterior_at(model, {}).predict(table, **({"times": [1]} | options))


@pytest.mark.filterwarnings("error")
def test_ties_get_a_warning_only_under_a_continuous_margin():
    table = pd.DataFrame({"visits": np.arange(40) % 4})
    nac.Regression(table, margin="poisson")
    with pytest.warns(UserWarning, match="'visits' are whole numbers with many ties"):
        nac.Regression(table, margin="normal")
