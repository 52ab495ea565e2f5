"""Recurrent events in the (start, stop) layout are refused, and true delayed entry is not."""

import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import numpyro_nac as nac
from numpyro_nac.distributions.joint_distribution import read_value

MESSAGE = r"\(start, stop\) layout.*gap times"
MARGIN = dist.Exponential(0.3)
TABLE = {"id": [1, 1, 1, 2, 2], "start": [0, 2, 5, 0, 4], "stop": [2, 5, 9, 4, 8]}
TABLE["event"] = [1, 1, 0, 1, 0]


def read(table):
    return nac.from_frame(
        pd.DataFrame(table), cluster="id", time="stop", entry="start", event="event"
    )


def build(masks, generator=None, tree=None, margin=MARGIN):
    tree = tree or nac.Tree(range(np.shape(masks["entry"])[-1]))
    return nac.NestedArchimedean(
        tree, generator or nac.Clayton(1.0), margin, survival=True, **masks
    )


def simulated_recurrences(subjects, pause=lambda rng: 0.0, origin=lambda rng: 0.0):
    rng, lines = np.random.default_rng(0), []
    for subject in range(subjects):
        start = origin(rng)
        end = start + 10
        while start < end:
            stop = start + rng.exponential(4)
            lines.append((subject, start, min(stop, end), int(stop < end)))
            start = stop + pause(rng)
    return pd.DataFrame(lines, columns=[*TABLE])


@pytest.mark.quick
def test_the_layout_is_refused_however_its_masks_arrive():
    data = read(TABLE)
    plain = {name: np.array(mask)[:, ::-1] for name, mask in data.masks.items()}
    parts = data, data[1:], data[0], pickle.loads(pickle.dumps(data))
    for masks, value in *((x.masks, x.value) for x in parts), (plain, data.value[:, ::-1]):
        with pytest.raises(ValueError, match=MESSAGE):
            build(masks).log_prob(value)
    mixture = nac.Mixture([0.5, 0.5], [build(data.masks, nac.Independence()), build(data.masks)])
    for score in (
        lambda theta: build(data.masks, nac.Gumbel(theta)).log_prob(data.value),
        lambda _: mixture.log_prob(data.value),
        lambda _: build(data.masks).conditional_survival(data.value, 0, [1.0]),
    ):
        with pytest.raises(ValueError, match=MESSAGE):
            jax.jit(score)(2.0)


@pytest.mark.parametrize(
    "table",
    [
        simulated_recurrences(40).sample(frac=1, random_state=0),
        simulated_recurrences(40, origin=lambda rng: rng.uniform(40, 70)),
        simulated_recurrences(100, pause=lambda rng: rng.uniform(0.1, 0.5)),
        simulated_recurrences(4, pause=lambda rng: 1.0),
        simulated_recurrences(40).assign(id=lambda table: table.id // 4),
        simulated_recurrences(40).assign(event=0),
        simulated_recurrences(40).assign(start=lambda table: table.start * (1 + 1e-15)),
    ],
    ids=["shuffled", "ages", "pauses", "next_day", "centres", "split_times", "rounding"],
)
def test_other_forms_of_the_layout(table):
    data = read(table)
    with pytest.raises(ValueError, match=MESSAGE):
        build(data.masks).log_prob(data.value)


def test_events_seen_between_visits():
    start, stop = np.array([[0.0, 3, 6]] * 2), np.array([[3.0, 6, 9]] * 2)
    with pytest.raises(ValueError, match=MESSAGE):
        build({"entry": start, "interval_censored": True, "upper": stop}).log_prob(stop - 1)


def test_traced_data_get_no_finite_likelihood():
    data, more = read(TABLE), read(simulated_recurrences(12))
    assert np.isneginf(jax.jit(build(data.masks).log_prob)(data.value)).all()
    score = jax.jit(lambda masks, x: nac.Mixture([1.0], [build(masks)]).log_prob(x))
    assert np.isneginf(score(more.masks, more.value)).all()
    assert np.isfinite(score(more.masks | {"entry": more.masks["entry"] / 2}, more.value)).all()


def test_independent_columns_keep_the_andersen_gill_likelihood():
    data, right = read(TABLE), np.array([2, 1]) * np.log(0.3) - 0.3 * np.array([9, 8])
    assert_allclose(jax.jit(build(data.masks, nac.Independence()).log_prob)(data.value), right)
    apart = build(data.masks, [nac.Independence(), nac.Clayton(1.0)], nac.Tree([0, 1, [2]]))
    assert_allclose(jax.jit(lambda: apart.log_prob(data.value))(), right)
    joined = build(data.masks, [nac.Independence(), nac.Clayton(1.0)], nac.Tree([[0, 1], 2]))
    with pytest.raises(ValueError, match=MESSAGE):
        joined.log_prob(data.value)


@pytest.mark.parametrize("members", [2, 3, 10, 200])
@pytest.mark.parametrize("rows", [5, 30, 1000])
def test_delayed_entry_in_whole_years_is_accepted(members, rows):
    """In each design many entries equal another member's time by chance."""
    rng, shape = np.random.default_rng(0), (rows, members)
    generations = 30 * np.arange(members) + rng.integers(0, 5, shape)
    from_birth = rng.integers(0, 6, shape) * (np.arange(members) > 0)
    for entry in rng.integers(40, 70, shape), rng.integers(0, 2, shape), generations, from_birth:
        value = entry + rng.integers(1, 12, shape)
        for censored in False, rng.random(shape) < 0.5:
            joint = build({"entry": entry, "right_censored": censored})
            assert_allclose(read_value(joint, value)[1], value)


def test_a_truncated_count_is_no_period():
    joint = build({"entry": np.array([0, 2])}, margin=dist.Poisson(2.0))
    assert read_value(joint, [[2, 3], [2, 4]])[1].tolist() == [[2, 3], [2, 4]]
