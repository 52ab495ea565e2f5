"""The ICU notebook's loader, on made-up tables in MIMIC-IV's layout."""

import gzip
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numpyro_nac as nac

pytest.importorskip("duckdb")
mimic = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "notebooks/mimic.py")))

STAYS = """subject_id,hadm_id,stay_id,first_careunit,intime,outtime
1,10,101,MICU,2150-01-05 00:00:00,2150-01-06 00:00:00
1,10,102,MICU,2150-01-01 00:00:00,2150-01-02 00:00:00
1,11,103,MICU,2151-01-01 00:00:00,2151-01-02 00:00:00
2,20,201,MICU,2150-01-01 00:00:00,2150-01-02 00:00:00
"""
EVENTS = """subject_id,hadm_id,itemid,charttime,value,valuenum,flag,comments
1,10,50983,2150-01-01 09:00:00,150,150,abnormal,a later abnormal result
1,10,50983,2150-01-01 07:00:00,140,140,,normal again
1,,50983,2150-01-01 06:30:00,150,150,abnormal,"no hadm_id, and a ""quoted""
line break"
1,10,50983,2150-01-01 06:30:00,140,140,,a normal result of the same draw
1,10,50983,2150-01-01 02:00:00,140,140,,
1,10,50983,2150-01-01 01:00:00,140,140,,
1,10,50983,2149-12-31 23:00:00,150,150,abnormal,before the stay
1,10,50971,2150-01-01 03:00:00,4,4,,
1,10,50971,2150-01-01 20:00:00,4,4,,
1,10,50971,2150-01-01 22:00:00,___,,,no result
1,10,50971,2150-01-02 01:00:00,7,7,abnormal,after the stay
1,10,50971,2150-01-05 01:00:00,7,7,abnormal,the admission's second stay
1,11,50971,2151-01-01 04:00:00,>10,,abnormal,
2,20,50983,2150-01-01 05:00:00,140,140,,
2,20,99999,2150-01-01 05:00:00,1,1,abnormal,another lab
3,,50983,2150-01-01 05:00:00,150,150,abnormal,never in the ICU
"""


@pytest.mark.parametrize(("suffix", "pack"), [(".csv", bytes), (".csv.gz", gzip.compress)])
def test_first_abnormal_results(tmp_path, suffix, pack):
    for name, text in ("icu/icustays", STAYS), ("hosp/labevents", EVENTS):
        (tmp_path / name).parent.mkdir()
        (tmp_path / (name + suffix)).write_bytes(pack(text.encode()))
    table, labs = mimic.first_abnormal(tmp_path), ["sodium", "potassium"]

    exact = nac.from_frame(table, labs, id="stay_id", outcome="lab", time="hours", event="abnormal")
    assert exact.id.tolist() == [102, 103, 201]
    assert_array_equal(exact.value, [[6.5, 20], [np.nan, 4], [5, np.nan]])
    assert exact.masks["right_censored"].tolist() == [[False, True], [False, False], [True, False]]

    bounds = nac.from_frame(
        table, labs, id="stay_id", outcome="lab", time="last_normal", upper="first_abnormal"
    )
    assert_array_equal(bounds.value, [[2, 20], [np.nan, 4], [5, np.nan]])
    assert bounds.masks["upper"][0, 0] == 6.5
    assert np.argwhere(bounds.masks["left_censored"]).tolist() == [[1, 1]]


# value, reference range, flag, comment; and whether that is abnormal, or None for no result.
IN_WORDS = [
    (',0,0.01,,"<0.01.  cTropnT > 0.10 ng/mL suggests Acute MI."', False),
    (",0,40,,<5.", False),
    ("<0.2,0,1.5,,", False),
    ("___,0,10,,less than 1", False),
    (",,,,<.5", False),
    (",60,,,>60.", False),
    ("NEG,,,,", False),
    (",6,20,abnormal,<3*.", True),
    (",6,20,,LESS THAN 6.", True),
    (",70,105,,GREATER THAN 500.  VERIFIED.", True),
    (',47,322,,">20,000"', True),
    (",150,400,abnormal,___", True),
    (",6,20,,<=6", None),
    (",6,20,,<10", None),
    (",6,20,,>10", None),
    (",0,0.01,,<0.03", None),
    (",150,400,,___", None),
    ("-,0,1,,", None),
    (',0,1,,"ND .  Not Done, WBC <=0.1."', None),
    (",0.9,1.1,,UNABLE TO REPORT.", None),
    ("ERROR,0.9,1.1,abnormal,___", None),
    ("UNABLE TO REPORT,9.4,12.5,abnormal,___", None),
]


@pytest.mark.quick
def test_results_that_are_given_only_in_words(tmp_path):
    stays = ["subject_id,hadm_id,stay_id,intime,outtime"]
    events = [
        "subject_id,itemid,charttime,valuenum,value,ref_range_lower,ref_range_upper,flag,comments"
    ]
    for i, (text, _) in enumerate(IN_WORDS):
        stays.append(f"{i},{i},{i},2150-01-01 00:00:00,2150-01-02 00:00:00")
        events.append(f"{i},51003,2150-01-01 03:00:00,,{text}")
    for name, lines in ("icu/icustays.csv", stays), ("hosp/labevents.csv", events):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("\n".join(lines))
    found = mimic.first_abnormal(tmp_path).set_index("stay_id").abnormal
    assert [(text, found.get(i)) for i, (text, _) in enumerate(IN_WORDS)] == IN_WORDS


def test_the_stand_in_has_53_distinct_labs(tmp_path):
    mimic.write_simulated_tables(tmp_path, stays=3)
    assert mimic.first_abnormal(tmp_path).groupby("stay_id").lab.nunique().tolist() == [53] * 3
    assert len({item for panel in mimic.PANELS.values() for item in panel.values()}) == 53


def test_without_the_tables_it_says_how_to_get_them(tmp_path):
    with pytest.raises(FileNotFoundError, match="NUMPYRO_NAC_DATA"):
        mimic.first_abnormal(tmp_path)
