"""The likelihood-ratio test on fits of ``Regression``."""

import pickle

import pytest
from scipy import stats

import numpyro_nac as nac

TABLE = nac.datasets.retinopathy().to_frame()


def model(formula="age", margin="exponential", **options):
    keys = {"id": "id", "outcome": "outcome", "time": "time", "event": "event"}
    return nac.Regression(TABLE, formula, margin=margin, **keys, **options)


@pytest.mark.parametrize(
    ("null", "alternative", "cause"),
    [
        ({}, {"formula": "age + type", "margin": "weibull"}, None),
        ({}, {"formula": "bs(age, df=4)"}, None),
        ({"shared": True}, {"dependence": "type"}, None),
        ({}, {"formula": "risk + type"}, "lacks 'age'"),
        ({"formula": "log(age)"}, {"formula": "age + type"}, "lacks 'log(age)'"),
        ({"dependence": "age"}, {"dependence": "type + laser"}, "lacks 'age'"),
        ({}, {"formula": "age + risk + type", "shared": ["age"]}, "shares 'age'"),
        ({}, {"margin": "lognormal"}, "in place of a lognormal"),
        ({"margin": "spline", "shared": True}, {"margin": "spline"}, "different knots"),
    ],
)
def test_margins_and_formulas_must_be_nested(null, alternative, cause):
    found = model(**null).description.why_not_nested_in(model(**alternative).description)
    assert found is None if cause is None else cause in found


@pytest.mark.slow
def test_stored_regressions_are_compared(tmp_path):
    independent = pickle.loads(pickle.dumps(nac.fit_mle(model(family=nac.Independence))))
    nac.fit_mle(model()).save(tmp_path / "fit.nc")
    constant = nac.load(tmp_path / "fit.nc")
    found = nac.likelihood_ratio_test(independent, constant)
    assert found.p_value == pytest.approx(stats.chi2.sf(found.statistic, 1) / 2)
    varying = nac.fit_mle(model(dependence="age"))
    assert nac.likelihood_ratio_test(constant, varying).mixture == {1: 1}
    with pytest.raises(ValueError, match="no chi-square limit"):
        nac.likelihood_ratio_test(independent, varying)
    with pytest.raises(ValueError, match=r"not nested.*lacks 'age'"):
        nac.likelihood_ratio_test(
            independent, nac.fit_mle(model("risk + type", family=nac.Independence))
        )
