"""Tables in which an event ends the follow-up of other outcomes, and times far beyond it."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from regression_tables import LONG, patients, posterior_at

import numpyro_nac as nac

TABLE, NEW = patients(80), pd.DataFrame({"id": [1]})
INDEPENDENT = {"margin": "exponential", "family": nac.Independence, **LONG}


def ended_by(*outcomes):
    """The table, with each patient's follow-up cut at the first of these outcomes."""
    end = TABLE.time.where(TABLE.outcome.isin(outcomes)).groupby(TABLE.id).transform("min")
    return TABLE.assign(time=np.minimum(TABLE.time, end), event=TABLE.event * (TABLE.time <= end))


def test_competing_risks_need_their_dependence_stated():
    table = ended_by("death", "relapse")
    for rows in table, table.iloc[1:]:
        with pytest.raises(ValueError, match=r"competing risks.*Independence.*'theta'"):
            nac.Regression(rows, "age", **LONG)
    with pytest.raises(ValueError, match="site 'dependence'"):
        nac.Regression(table, dependence="age", **LONG)
    assert "Independence" in str(nac.Regression(table, **INDEPENDENT))
    assert "Delta" in str(nac.Regression(table, priors={"theta": dist.Delta(2.0)}, **LONG))


def test_other_designs_do_identify_the_dependence():
    assert "nesting_prior" in str(nac.Regression(ended_by("death"), **LONG))
    visit = 2.0 + TABLE.id % 7
    is_found = TABLE.time < visit
    status = TABLE.assign(time=visit.mask(is_found, 0), upper=visit.where(is_found, np.inf))
    model = nac.Regression(status, id="id", outcome="outcome", time="time", upper="upper")
    assert "nesting_prior" in str(model)


def test_incidence_asks_for_the_terminal_outcome_that_the_table_shows():
    fit = posterior_at(nac.Regression(ended_by("death"), **INDEPENDENT), {"rate": [0.1, 0.2]})
    with pytest.raises(ValueError, match=r"terminal=\['death'\]"):
        fit.predict(NEW, 5, "incidence")
    death = fit.predict(NEW, 5, "incidence", "death")["estimate"].item()
    relapse = fit.predict(NEW, 5, "incidence", "relapse", [])["estimate"].item()
    assert [death, relapse] == pytest.approx(-np.expm1([-0.5, -1.0]))
    assert nac.Regression(TABLE, **LONG).description.specification.terminal == ()


def test_a_time_in_the_wrong_unit_gets_a_warning_after_loading_too(tmp_path):
    fit = posterior_at(nac.Regression(TABLE, **INDEPENDENT), {"rate": [0.1, 0.2]})
    fit.save(tmp_path / "fit.nc")
    longest = TABLE.time[TABLE.outcome == "relapse"].max()
    with pytest.warns(UserWarning, match=f"holds 1826, .* ends at {longest:g}") as caught:
        nac.load(tmp_path / "fit.nc").predict(NEW, [1, 1826], outcome="relapse")
    assert caught[0].filename == __file__
