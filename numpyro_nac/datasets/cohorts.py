"""Load the tables that are installed with the package, as arrays of times and events."""

from __future__ import annotations

import gzip
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_EYES = ("treated", "untreated")
_CONDITIONS = ("diabetes", "htn", "dyslipidemia", "angina", "mi", "heart_failure", "afib", "stroke")
_DAYS_A_YEAR = 365.25


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SurvivalData:
    """Right-censored times, with a row for each person and a column for each outcome.

    Attributes:
        time: ``(n, d)`` floats: the time from entry to the event, or to the end of follow-up.
        event: ``(n, d)`` booleans: true where the event was seen, false where it is censored.
        prevalent: ``(n, d)`` booleans: true where the event came at or before entry.
        columns: The ``d`` outcomes' names.
        covariates: Arrays with ``n`` rows, by name.
        id: ``(n,)`` integers: each person's number in the source.

    Example:
        >>> import numpyro_nac as nac
        >>> data = nac.datasets.retinopathy()
        >>> data.columns, data.event.sum(axis=0).tolist()
        (('treated', 'untreated'), [54, 101])
    """

    time: np.ndarray
    event: np.ndarray
    prevalent: np.ndarray
    columns: tuple[str, ...]
    covariates: dict[str, np.ndarray]
    id: np.ndarray

    def to_frame(self) -> pd.DataFrame:
        """Return the data as a long table, which `Regression` and `from_frame` can read.

        Returns:
            A pandas frame with a row for each person and outcome. Its columns are `id`, `outcome`,
            `time`, `event`, then `prevalent` if any cell is, and then the covariates.

        Example:
            >>> import numpyro_nac as nac
            >>> nac.datasets.retinopathy().to_frame().iloc[2:4, :6]
               id    outcome  time  event  trt  risk
            2  14    treated  42.5  False    1     8
            3  14  untreated  31.3   True    0     6
        """
        import pandas as pd  # slow to import

        count, width = self.time.shape
        columns = {"id": self.id, "outcome": np.tile(self.columns, (count, 1))}
        columns |= {"time": self.time, "event": self.event}
        if self.prevalent.any():
            columns["prevalent"] = self.prevalent
        columns |= self.covariates
        return pd.DataFrame(
            {name: x.ravel() if x.ndim == 2 else x.repeat(width) for name, x in columns.items()}
        )

    def __repr__(self) -> str:
        return (
            f"SurvivalData({len(self.time):,} rows, {1 - self.event.mean():.0%} of cells censored\n"
            f"  columns: {', '.join(self.columns)}\n"
            f"  covariates: {', '.join(self.covariates)})"
        )


def retinopathy() -> SurvivalData:
    """Load the months to loss of vision in both eyes of 197 patients with diabetes.

    One eye of each patient was treated by laser. The data are from Huster, Brookmeyer and Self
    (1989).

    Returns:
        The columns ``treated`` and ``untreated``. The covariates are ``trt`` and ``risk``, which
        have an entry for each eye, and ``eye`` (the treated side), ``age`` (at diagnosis of
        diabetes), ``laser`` and ``type``.

    Example:
        >>> import numpyro_nac as nac
        >>> nac.datasets.retinopathy()
        SurvivalData(197 rows, 61% of cells censored
          columns: treated, untreated
          covariates: trt, risk, eye, age, laser, type)
    """
    table = _read("retinopathy.csv")

    def by_eye(name: str) -> np.ndarray:
        return np.column_stack([table[f"{name}_{eye}"] for eye in _EYES])

    time = by_eye("futime").astype(float)
    return SurvivalData(
        time=time,
        event=by_eye("status") == "1",
        prevalent=np.zeros(time.shape, bool),
        columns=_EYES,
        covariates={
            "trt": np.tile([1, 0], (len(time), 1)),
            "risk": by_eye("risk").astype(int),
            "eye": table["eye"],
            "age": table["age"].astype(int),
            "laser": table["laser"],
            "type": table["type"],
        },
        id=table["id"].astype(int),
    )


def nafld(*, include_prevalent: bool = False) -> SurvivalData:
    """Load the years to first diagnosis of eight conditions, in a study of fatty liver disease.

    The data are from Allen et al. (2018). Death and the end of follow-up both censor.

    Args:
        include_prevalent: False gives the 7,486 people free of all eight at entry. True gives all
            17,549. A condition present at entry then has ``prevalent`` and ``event`` true, and the
            time of its diagnosis, which is zero or negative: pass ``missing=data.prevalent``, or
            model the age at diagnosis.

    Returns:
        A column for each condition. The covariates at entry are ``age``, ``male``, ``bmi`` (NaN if
        unknown), ``nafld`` and ``case_id`` (the matched case; NaN if unknown). ``follow_up``
        (years) and ``died`` say how follow-up ended.

    Example:
        >>> import numpyro_nac as nac
        >>> nac.datasets.nafld().time.shape
        (7486, 8)
    """
    table = _read("nafld.csv.gz")
    days = np.column_stack([_floats(table[condition]) for condition in _CONDITIONS])
    if not include_prevalent:
        is_free = ~(days <= 0).any(axis=1)
        days, table = days[is_free], {name: cells[is_free] for name, cells in table.items()}
    event = ~np.isnan(days)
    follow_up = _floats(table["futime"]) / _DAYS_A_YEAR
    return SurvivalData(
        time=np.where(event, days / _DAYS_A_YEAR, follow_up[:, None]),
        event=event,
        prevalent=days <= 0,
        columns=_CONDITIONS,
        covariates={
            "age": table["age"].astype(int),
            "male": table["male"] == "1",
            "bmi": _floats(table["bmi"]),
            "nafld": _floats(table["nafld"]) <= 0,
            "case_id": _floats(table["case_id"]),
            "follow_up": follow_up,
            "died": table["status"] == "1",
        },
        id=table["id"].astype(int),
    )


def _read(name: str) -> dict[str, np.ndarray]:
    """Read one of the installed CSV files, and return each column as an array of text, by name."""
    content = resources.files("numpyro_nac.datasets").joinpath(name).read_bytes()
    text = (gzip.decompress(content) if name.endswith(".gz") else content).decode()
    columns = zip(*(line.split(",") for line in text.splitlines()), strict=True)
    return {header: np.array(cells) for header, *cells in columns}


def _floats(cells: np.ndarray) -> np.ndarray:
    """Convert an array of text to floats, with NaN for an empty string."""
    return np.where(cells == "", "nan", cells).astype(float)
