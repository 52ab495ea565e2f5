import numpy as np

import numpyro_nac as nac


def test_the_long_table_reads_back_as_the_arrays():
    data = nac.datasets.retinopathy()
    keys = {name: name for name in ("id", "outcome", "time", "event")}
    keys |= {"covariates": ["age"], "outcome_covariates": ["risk"]}
    read = nac.from_frame(data.to_frame(), data.columns, **keys)
    np.testing.assert_array_equal(read.id, data.id)
    np.testing.assert_array_equal(read.value, data.time)
    np.testing.assert_array_equal(read.masks["right_censored"], ~data.event)
    for name in "age", "risk":
        np.testing.assert_array_equal(read.covariates[name], data.covariates[name])


def test_the_long_table_marks_prevalent_cells():
    table = nac.datasets.nafld(include_prevalent=True).to_frame()
    assert table["prevalent"].equals(table["time"] <= 0)
    assert table.query("outcome == 'diabetes'")["prevalent"].sum() == 2394
