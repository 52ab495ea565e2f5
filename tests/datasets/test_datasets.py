import dataclasses
from importlib import resources

import numpy as np
import pytest

from numpyro_nac import datasets

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def free():
    return datasets.nafld()


@pytest.fixture(scope="module")
def everyone():
    return datasets.nafld(include_prevalent=True)


def test_fields_agree_in_shape_and_type(free, everyone):
    for data, rows in [(datasets.retinopathy(), 197), (free, 7486), (everyone, 17549)]:
        shape = (rows, len(data.columns))
        assert data.time.shape == data.event.shape == data.prevalent.shape == shape
        assert (data.time.dtype, data.event.dtype, data.prevalent.dtype) == (float, bool, bool)
        assert np.isfinite(data.time).all()
        assert len(set(data.id)) == rows
        assert {len(values) for values in data.covariates.values()} == {rows}
        assert len(repr(data)) < 250


def test_retinopathy_matches_the_source():
    data = datasets.retinopathy()
    assert data.columns == ("treated", "untreated")
    assert data.event.sum(axis=0).tolist() == [54, 101]
    np.testing.assert_allclose(data.time.sum(axis=0), [7657.55, 6360.69])
    assert not data.prevalent.any()
    assert (data.id[1], *data.time[1], *data.event[1]) == (14, 42.5, 31.3, False, True)
    assert {name: values[1].tolist() for name, values in data.covariates.items()} == {
        "trt": [1, 0],
        "risk": [8, 6],
        "eye": "right",
        "age": 12,
        "laser": "argon",
        "type": "juvenile",
    }


def test_nafld_counts(free, everyone):
    assert dict(zip(free.columns, free.event.sum(axis=0), strict=True)) == {
        "diabetes": 287,
        "htn": 812,
        "dyslipidemia": 1368,
        "angina": 128,
        "mi": 78,
        "heart_failure": 115,
        "afib": 155,
        "stroke": 147,
    }
    assert everyone.prevalent.sum(axis=0).tolist() == [2394, 5023, 8665, 1369, 691, 832, 793, 1030]
    for name, counts in {"nafld": (721, 3533), "died": (314, 1364)}.items():
        assert (free.covariates[name].sum(), everyone.covariates[name].sum()) == counts
    assert np.isnan(free.covariates["bmi"]).sum() == 3153


def test_nafld_default_is_those_free_at_entry(free, everyone):
    is_free = ~everyone.prevalent.any(axis=1)
    assert not free.prevalent.any()
    np.testing.assert_array_equal(free.time, everyone.time[is_free])
    np.testing.assert_array_equal(free.id, everyone.id[is_free])
    for name, values in free.covariates.items():
        np.testing.assert_array_equal(values, everyone.covariates[name][is_free])


def test_nafld_times_follow_the_convention(everyone):
    follow_up = everyone.covariates["follow_up"][:, None]
    np.testing.assert_array_equal(everyone.prevalent, everyone.time <= 0)
    assert everyone.event[everyone.prevalent].all()
    assert (everyone.time <= follow_up).all()
    assert (everyone.time == follow_up)[~everyone.event].all()
    assert (everyone.covariates["age"][:, None] + everyone.time > 0).all()


def test_nafld_takes_the_first_of_repeated_diagnoses(everyone):
    # The source gives person 4 angina on days -1226 and -90, and follows them to day 3143.
    (days,) = everyone.time[everyone.id == 4] * 365.25
    np.testing.assert_allclose(days, [3143, -1287, -1287, -1226, 3143, 3143, 3143, 3143])


def test_one_load_cannot_change_the_next():
    data = datasets.retinopathy()
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.time = None
    data.time[:] = 0
    assert datasets.retinopathy().time.min() > 0


def test_the_licence_travels_with_the_data():
    folder = resources.files(datasets)
    assert "LGPL >= 2" in folder.joinpath("NOTICE").read_text()
    assert folder.joinpath("COPYING.LIB").is_file()
