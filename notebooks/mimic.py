"""Hours to each lab's first abnormal result, from MIMIC-IV's own tables.

DuckDB streams ``labevents`` once, keeps only the results that are needed, and spills to a temporary
folder past its memory limit. Only the answer, one row a stay and lab, has to fit in memory.
"""

import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

# 53 common blood tests that have a reference range, by their itemid in d_labitems.
PANELS = {
    "chemistry": {
        "sodium": 50983,
        "potassium": 50971,
        "chloride": 50902,
        "bicarbonate": 50882,
        "anion gap": 50868,
        "glucose": 50931,
        "calcium": 50893,
        "magnesium": 50960,
        "phosphate": 50970,
    },
    "kidney": {"creatinine": 50912, "urea nitrogen": 51006},
    "blood count": {
        "hemoglobin": 51222,
        "hematocrit": 51221,
        "red cells": 51279,
        "MCV": 51250,
        "MCH": 51248,
        "MCHC": 51249,
        "RDW": 51277,
        "RDW-SD": 52172,
        "platelets": 51265,
        "white cells": 51301,
    },
    "differential": {
        "neutrophils %": 51256,
        "lymphocytes %": 51244,
        "monocytes %": 51254,
        "eosinophils %": 51200,
        "basophils %": 51146,
        "neutrophil count": 52075,
        "lymphocyte count": 51133,
        "monocyte count": 52074,
    },
    "coagulation": {"PT": 51274, "INR": 51237, "PTT": 51275, "fibrinogen": 51214},
    "blood gas": {
        "pH": 50820,
        "pO2": 50821,
        "pCO2": 50818,
        "total CO2": 50804,
        "lactate": 50813,
        "free calcium": 50808,
        "gas sodium": 50824,
        "gas potassium": 50822,
        "gas chloride": 50806,
        "gas glucose": 50809,
        "gas hemoglobin": 50811,
    },
    "liver": {"ALT": 50861, "AST": 50878, "ALP": 50863, "bilirubin": 50885, "albumin": 50862},
    "enzymes": {"troponin T": 51003, "CK": 50910, "CK-MB": 50911, "LDH": 50954},
}
HOW_TO_GET = """Download the open demo, and name the folder above it in NUMPYRO_NAC_DATA:

    wget -r -N -c -np -nH --cut-dirs=3 -P data/mimic-iv-demo \\
        https://physionet.org/files/mimic-iv-demo/2.2/
    export NUMPYRO_NAC_DATA=$PWD/data

The full database, at https://physionet.org/content/mimiciv/, needs credentialed access."""

_STAYS = """
CREATE TABLE stays AS
SELECT subject_id, stay_id, intime, outtime
FROM read_csv(?, header = true, types = {
    subject_id: BIGINT, hadm_id: BIGINT, stay_id: BIGINT, intime: TIMESTAMP, outtime: TIMESTAMP})
QUALIFY row_number() OVER (PARTITION BY hadm_id ORDER BY intime, stay_id) = 1
"""
# Many results have no hadm_id, so they are matched to a stay by patient and time. One beyond an
# assay's range has no number, and often no flag: its text or its comment starts with a bound.
_RESULTS = r"""
CREATE TABLE results AS
WITH events AS (
    FROM read_csv(?, header = true, all_varchar = true, quote = '"', escape = '"', types = {
        subject_id: BIGINT, itemid: INTEGER, charttime: TIMESTAMP, valuenum: DOUBLE})
    -- An extract may lack these columns.
    UNION ALL BY NAME
    FROM (VALUES ('', '', '', '')) t(value, comments, ref_range_lower, ref_range_upper) WHERE false
), parsed AS (
    SELECT stay_id, itemid, epoch(charttime - intime) / 3600 AS hours, valuenum,
        flag IS NOT DISTINCT FROM 'abnormal' AS is_flagged,
        ref_range_lower::DOUBLE AS low, ref_range_upper::DOUBLE AS high,
        CASE WHEN valuenum IS NULL THEN upper(trim(
            CASE WHEN regexp_matches(value, '[[:alnum:]]') THEN value ELSE comments END
        )) END AS words,
        regexp_extract(
            replace(replace(words, 'LESS THAN', '<'), 'GREATER THAN', '>'),
            '^([<>]) *(=|OR EQUAL TO)? *((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)',
            ['side', 'equal', 'number']
        ) AS bound,
        try_cast(replace(bound['number'], ',', '') AS DOUBLE) AS edge
    FROM events JOIN stays USING (subject_id)
    WHERE itemid IN (SELECT itemid FROM labs) AND charttime > intime AND charttime <= outtime
)
SELECT stay_id, itemid, hours, CASE
    WHEN valuenum IS NOT NULL THEN is_flagged
    WHEN regexp_matches(words, '^(ERROR|UNABLE|ND|NOT DONE)\b') THEN NULL  -- even if flagged
    WHEN is_flagged THEN true
    WHEN bound.side = '<' THEN CASE
        WHEN low > 0 AND (edge < low OR edge = low AND bound.equal = '') THEN true
        WHEN coalesce(low <= 0, true) AND coalesce(edge <= high, true) THEN false END
    WHEN bound.side = '>' THEN CASE
        WHEN edge > high OR edge = high AND bound.equal = '' THEN true
        WHEN high IS NULL AND coalesce(edge >= low, true) THEN false END
    WHEN regexp_matches(words, '^(NEG|NEGATIVE|NOT DETECTED)\b') THEN false
END AS is_abnormal
FROM parsed WHERE is_abnormal IS NOT NULL
"""
_FIRSTS = """
WITH firsts AS (
    SELECT stay_id, itemid, min(hours) FILTER (is_abnormal) AS first_abnormal
    FROM results GROUP BY ALL
), bounds AS (
    SELECT stay_id, itemid, first_abnormal,
        max(hours) FILTER (first_abnormal IS NULL OR hours < first_abnormal) AS last_normal
    FROM results JOIN firsts USING (stay_id, itemid) GROUP BY ALL
)
SELECT stay_id, subject_id, lab, coalesce(first_abnormal, last_normal) AS hours,
    first_abnormal IS NOT NULL AS abnormal, last_normal, first_abnormal
FROM bounds JOIN labs USING (itemid) JOIN stays USING (stay_id)
ORDER BY stay_id, lab
"""


def first_abnormal(folder, panels=PANELS, memory_limit="2GB"):
    """One row for each lab that was measured in an admission's first ICU stay.

    ``hours`` runs from entering the ICU to the first abnormal result if ``abnormal``, and otherwise
    to the last result. ``last_normal`` and ``first_abnormal`` are the draws on either side of the
    change, and blank where there was none.

    A number is abnormal if the lab flagged it. A result given only in words, such as "<0.01" or
    "GREATER THAN 500", is also abnormal if all that it allows is outside the reference range.
    Failed tests are left out, as are unflagged words that are hidden or could mean either.

    Args:
        folder: The one that holds ``hosp`` and ``icu``, with tables as ``.csv.gz`` or ``.csv``.
        panels: For each panel, the itemid of each lab.
        memory_limit: What DuckDB may use before it spills.
    """
    stays, events = _find(folder, "icu/icustays"), _find(folder, "hosp/labevents")
    labs = pd.DataFrame(_labs(panels), columns=["lab", "itemid"]).astype({"lab": "category"})
    with tempfile.TemporaryDirectory() as spill:
        config = {"memory_limit": memory_limit, "temp_directory": spill}
        with duckdb.connect(config=config | {"preserve_insertion_order": False}) as database:
            database.register("labs", labs)
            database.execute(_STAYS, [stays])
            database.execute(_RESULTS, [events])
            return database.execute(_FIRSTS).df()


def write_simulated_tables(folder, panels=PANELS, stays=30):
    """A stand-in with MIMIC-IV's layout: four draws a stay, each lab abnormal at random."""
    rng, ids, start = np.random.default_rng(0), np.arange(stays), pd.Timestamp("2150-01-01")
    icu = pd.DataFrame({"subject_id": ids, "hadm_id": ids, "stay_id": ids, "intime": start})
    icu["outtime"] = start + pd.Timedelta(days=4)
    minutes = pd.to_timedelta(rng.integers(1, 4 * 24 * 60, 4 * stays), unit="min")
    draws = pd.DataFrame({"subject_id": ids.repeat(4), "charttime": start + minutes})
    events = draws.merge(pd.DataFrame({"itemid": [item for _, item in _labs(panels)]}), how="cross")
    events["valuenum"] = rng.normal(size=len(events))
    events["flag"] = np.where(events.valuenum.abs() > 1, "abnormal", None)
    for name, table in ("icu/icustays", icu), ("hosp/labevents", events):
        path = Path(folder, f"{name}.csv.gz")
        path.parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(path, index=False, mode="x")


def _labs(panels):
    return [pair for panel in panels.values() for pair in panel.items()]


def _find(folder, table):
    for suffix in ".csv.gz", ".csv":
        if (path := Path(folder, table + suffix)).exists():
            return str(path)
    raise FileNotFoundError(f"There is no {table}.csv.gz in {folder}. {HOW_TO_GET}")
