"""Seeded odd input gives a result or an error of our own, and never another exception."""

import collections
import contextlib
import datetime
import random
import traceback
import warnings
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import numpyro_nac as nac

pytestmark = pytest.mark.quick
DAY = datetime.timedelta(1)
SCALARS = [
    *(None, True, 0, -1, 2, 2**63, 10**400, 0.5, -0.0, 1e300, np.nan, np.inf, 1j),
    *("", " ", "a", "A", "1", "1,5", "NA", "inf", "{}", "root", "\ud800", b"a"),
    *(Decimal("1.5"), Decimal("NaN"), Fraction(1, 3), pd.NA, pd.NaT, np.ma.masked),
    *(np.int8(1), np.float16(2), np.longdouble(3), np.True_, np.str_("b"), np.array(1)),
    *(DAY, pd.Timedelta(5), np.timedelta64(3, "ns"), np.timedelta64(1, "M")),
    *(np.timedelta64("NaT", "s"), np.datetime64("2020-01-01"), datetime.date(2020, 1, 1)),
    *(pd.Timestamp(0), pd.Timestamp(0, tz="UTC"), datetime.time(1), pd.Interval(0, 1), len),
]
CONTAINERS = [
    *([], {}, (), set(), [1], ("a", "b"), (1, 2), ([1],), {"a", "b"}, {"a": "a"}, {"a": None}),
    *(range(2), np.arange(2), np.ones((2, 2)), pd.Series(["a", "b"]), pl.Series(["a", "b"])),
    *(pd.DataFrame({"a": [1, 2]}), pl.DataFrame({"a": [1, 2]}), collections.deque([0, [1]])),
]
ODD = SCALARS + CONTAINERS


def result_or_none(function, *args, **kwargs):
    """None if one of the package's own ``raise`` statements refuses the call."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*args, **kwargs)
    except (ValueError, TypeError) as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = Path(origin.filename).is_relative_to(Path(nac.__file__).parent)
        if not (is_ours and origin.line.startswith("raise")):
            raise
    return None


def random_spec(rng, leaves, depth=0):
    if rng.random() < 0.06:
        return rng.choice(ODD)
    if depth > 3 or (depth and rng.random() < 0.55):
        leaves.append(len(leaves))
        return leaves[-1]
    items = [random_spec(rng, leaves, depth + 1) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.3:
        keys = rng.sample([f"g{rng.random()}", None, 1, "node1", (1, 2)], len(items))
        return dict(zip(keys, items, strict=True))
    return rng.choice([list, list, tuple, collections.deque])(items)


def try_a_tree(seed):
    rng, leaves = random.Random(seed), []
    if rng.random() < 0.25:
        groups = [rng.choice(ODD if rng.random() < 0.2 else "xy") for _ in range(rng.randint(0, 4))]
        named = dict(zip(rng.sample(["a", "b", "c", 0, 7, None, 0.5], 4), groups, strict=False))
        tree = result_or_none(nac.Tree.from_groups, rng.choice([groups, named, rng.choice(ODD)]))
    else:
        spec = random_spec(rng, leaves)
        names = [f"c{i}" for i in range(len(leaves) + 1)]
        columns = rng.choice([None, None, names, [*names, rng.choice(ODD)], rng.choice(ODD)])
        tree = result_or_none(nac.Tree, spec, columns)
    if tree is not None:
        assert len(set(tree.columns)) == tree.dim >= len(leaves)
        assert len(set(tree.node_names)) == tree.num_nodes == len(repr(tree).splitlines())
        assert all(parent < node for node, parent in enumerate(tree.parents))
    return tree


PANDAS_TYPES = [
    *(object, str, bool, complex, "category", "string", "boolean", "Int8", "UInt64", "Float32"),
    *("float16", "longdouble", ">f8", "S3", "m8[s]", "m8[ns]", "M8[s]", "period[D]"),
    *("Sparse[float]", "Sparse[int]", "datetime64[ns, UTC]"),
]
POLARS_TYPES = [
    *(pl.String, pl.Boolean, pl.Categorical, pl.UInt8, pl.Int128, pl.Float32, pl.Decimal(9, 2)),
    *(pl.Binary, pl.Date, pl.Time, pl.Datetime("ns"), pl.Duration("ns"), pl.Duration("ms")),
    *(pl.Null, pl.List(pl.Float64), pl.Struct({"x": pl.Float64}), pl.Enum(["a", "b"])),
]


def as_objects(items):
    array = np.empty(len(items), object)
    for i, item in enumerate(items):
        array[i] = item
    return array


def random_column(rng, library, items):
    chance = rng.random()
    if chance < 0.1:
        items = [rng.choice(ODD) if rng.random() < 0.4 else item for item in items]
    elif chance < 0.13:
        items = [rng.choice(ODD)] * len(items)
    if chance < 0.13:
        if library is pd:
            return pd.Series(as_objects(items), dtype=object)
        return pl.Series(["", *items], dtype=pl.Object)[1:]
    series = library.Series([None if rng.random() < 0.02 else item for item in items])
    if chance < 0.3:
        with warnings.catch_warnings(), contextlib.suppress(Exception):  # no such cast
            warnings.simplefilter("ignore")
            if library is pd:
                return series.astype(rng.choice(PANDAS_TYPES))
            return series.cast(rng.choice(POLARS_TYPES))
    return series


def random_call(rng):
    """A sound table and its arguments, with a few things spoilt."""
    library, rows = rng.choice([pd, pl]), rng.choice([0, 1, 2, 4, 4, 4, 5, 6])

    def numbers(low, high):
        return [rng.uniform(low, high) for _ in range(rows)]

    makers = {
        "t": lambda: numbers(1, 2),
        "e": lambda: [round(x) for x in numbers(0, 1)],
        "to": lambda: numbers(2, 3),
        "in": lambda: numbers(0, 1),
        "x": lambda: [rng.choice("FM") for _ in range(rows)],
    }
    if rng.random() < 0.5:
        table = {"id": [i // 2 for i in range(rows)], "kind": [*"ababab"][:rows]}
        table |= {name: make() for name, make in makers.items()}
        arguments, prefix = {"id": "id", "outcome": "kind"}, ""
    else:
        table = {"id": list(range(rows))}
        table |= {f"{kind}_{name}": make() for name, make in makers.items() for kind in "ab"}
        arguments, prefix = rng.choice([{}, {"id": "id"}]), "{}_"
    table["age"] = [50] * rows
    arguments[rng.choice(["time", "time", "value"])] = prefix + "t"
    optional = {"entry": prefix + "in", "covariates": ["age"], "outcome_covariates": [prefix + "x"]}
    optional |= {"columns": ["b", "a"]}
    optional |= rng.choice([{"event": prefix + "e"}, {"upper": prefix + "to"}])
    arguments |= {name: given for name, given in optional.items() if rng.random() < 0.5}
    if rng.random() < 0.1:
        arguments["unit"] = "days"
        table |= {
            k: [x * DAY for x in v] for k, v in table.items() if k.endswith(("t", "to", "in"))
        }
    if rng.random() < 0.1:
        arguments["event_label"] = rng.choice([1, {1: rng.choice(ODD), 0: False}, rng.choice(ODD)])
    while rng.random() < 0.25:
        name = rng.choice([*arguments, "columns", "id", "covariates", "event", "unit"])
        odd = rng.choice([*ODD, *table, "{}_{}", "{}("])
        arguments[name] = rng.choice([odd, odd, [odd], {"a": odd, "b": "age"}])

    frame = library.DataFrame({k: random_column(rng, library, v) for k, v in table.items()})
    if library is pd and rng.random() < 0.15:
        names = list(table)
        names[rng.randrange(len(names))] = rng.choice([*names, None, np.nan, 0, ("a", "t"), DAY])
        levels = pd.MultiIndex.from_product([["a"], table])
        frame.columns = levels if rng.random() < 0.2 else names
    if library is pd and rng.random() < 0.15:
        frame.index = [rng.choice([0, 1, "a", None]) for _ in range(rows)]
    return rng.choice(ODD) if rng.random() < 0.02 else frame, arguments


def try_a_table(seed):
    frame, arguments = random_call(random.Random(seed))
    data = result_or_none(nac.from_frame, frame, **arguments)
    if data is not None:
        shape = (len(data.id), len(data.columns))
        assert data.id.ndim == 1
        assert len(set(data.id.tolist())) == shape[0] > 0
        assert {array.shape for array in (data.value, *data.masks.values())} == {shape}
        assert {array.shape for array in data.covariates.values()} <= {shape, shape[:1]}
        assert data.value.dtype == float
        assert (np.isfinite(data.value) != data.masks["missing"]).all()
        assert repr(data[:1]).startswith("FrameData(1 rows")
    return data


@pytest.mark.parametrize(("attempt", "count"), [(try_a_tree, 2000), (try_a_table, 500)])
def test_a_result_or_a_clear_error(attempt, count):
    results = 0
    for seed in range(count):
        try:
            results += attempt(seed) is not None
        except Exception as error:
            error.add_note(f"To repeat: {attempt.__name__}({seed})")
            raise
    assert 0.15 < results / count < 0.8
