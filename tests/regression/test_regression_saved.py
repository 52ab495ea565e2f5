"""A saved or pickled fit of a ``Regression`` predicts, holds no rows, and runs no stored code."""

import pickle
import pickletools

import numpyro.distributions as dist
import pandas as pd
import pytest
from regression_tables import LONG, patients, posterior_at

import numpyro_nac as nac
from numpyro_nac.regression.formula_syntax import is_safe

TABLE = patients(100)
VALUES = {"rate": [0.1, 0.2], "theta": [2.0]}


class Ours(nac.Clayton):
    """A family that a file cannot name."""


@pytest.mark.slow
def test_a_maximum_likelihood_fit_predicts_alike_after_saving_and_pickling(tmp_path):
    priors = {"rate": dist.Uniform(0, 5), "theta": dist.Delta(2.0), "arm[T.b]": dist.Cauchy()}
    formula = "poly(age, 2) + arm + scale(dose)"
    model = nac.Regression(TABLE, formula, margin="exponential", shared=True, priors=priors, **LONG)
    fit = nac.fit_mle(model)
    fit.save(tmp_path / "fit.nc")
    pickled = pickle.dumps(fit)
    for column in "time", "age", "dose":
        assert TABLE[column].to_numpy()[7].tobytes() not in pickled
    new = TABLE.head(1).assign(event=0)
    expected = fit.predict(new, 30)
    for copy in nac.load(tmp_path / "fit.nc"), pickle.loads(pickled):
        pd.testing.assert_frame_equal(copy.coefficients(), fit.coefficients())
        pd.testing.assert_frame_equal(copy.predict(new, 30), expected, rtol=1e-12)
        assert str(copy.model).splitlines()[1:] == str(model).splitlines()[1:]
        with pytest.raises(ValueError, match="holds none of the data's rows"):
            copy.model()


def test_a_pickled_model_keeps_its_rows_and_names_no_private_module():
    model = nac.Regression(TABLE, "age", priors={"age": dist.Normal(0, 0.1)}, **LONG)
    pickled = pickle.dumps(model)
    texts = [text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
    assert [text for text in texts if text.startswith("numpyro_nac.")] == []
    assert str(pickle.loads(pickled)) == str(model)
    assert "on 100 rows" in str(model)


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [("I(age.clip(50))", nac.Clayton, "is not run"), ("age", Ours, "the family Ours")],
)
def test_what_is_code_needs_the_model(tmp_path, formula, family, message):
    def build(table):
        return nac.Regression(table, formula, margin="exponential", family=family, **LONG)

    path, new = tmp_path / "fit.nc", TABLE[["id", "age"]].head(1)
    posterior_at(build(TABLE), VALUES | {formula: [0.01, 0.02]}).save(path)
    loaded = nac.load(path)
    assert loaded.coefficients()["estimate"].tolist() == [0.01, 0.02]
    for fit in loaded, pickle.loads(pickle.dumps(loaded)):
        with pytest.raises(ValueError, match=rf"{message}.*load\(path, model=...\)"):
            fit.predict(new, 1)
    assert nac.load(path, build(TABLE)).predict(new, 0, outcome="death")["estimate"].item() == 1
    with pytest.raises(ValueError, match="not the one that was fitted"):
        nac.load(path, build(TABLE.head(100)))


@pytest.mark.parametrize(
    "formula",
    [
        "x * C(g, contr.treatment(base='a')) + bs(x, df=4, extrapolation='extend')",
        "np.log1p(`a b` / 2) + I((x > 1) & (g == 'a')) + {x ** 2} + Q('a b')",
    ],
)
def test_usual_formulas_are_safe(formula):
    assert is_safe(formula, ["x", "g", "a b"])


@pytest.mark.parametrize(
    "formula",
    [
        "print(x)",
        "I(open)",
        "np.load('name')",
        "I(np.lib.npyio)",
        "x.to_csv('name')",
        "I(x.__class__)",
        "I([y for y in x])",
        "I((lambda: 1)())",
        "I(f'{x}')",
        "center(x, _state=1)",
        "center(x, 'a\" + b')",
        "I(`a-b`)",
    ],
)
def test_other_code_is_not(formula):
    assert not is_safe(formula, ["x"])
