"""Faulty input gets a sentence with the place, the value and the mend; or -inf, if it is traced."""

import os
import subprocess
import sys

import jax
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_nac as nac

TREE = nac.Tree({"heart": ["mi", "afib"]}, columns=["htn", "mi", "afib"])
TIME = np.array([[0.4, 1.3, 0.9], [2.1, 0.2, 1.1]])
CELL = np.array([[0, 0, 0], [0, 1, 0]], bool)
PLACE = "column 'mi' of row 1"


def build(generator=None, margins=None, **options):
    generator = nac.Clayton([1.0, 2.0]) if generator is None else generator
    margins = dist.Weibull(1.0, 2.0) if margins is None else margins
    return nac.NestedArchimedean(TREE, generator, margins, **{"survival": True} | options)


def with_cell(value):
    return np.where(CELL, value, TIME)


WRONG_VALUES = {
    r"value has the shape \(3, 2\).*3 columns. Pass": lambda: build().log_prob(TIME.T),
    r"value has the shape \(2, 1\)": lambda: build().log_prob(TIME[:, :1]),
    r"\(5, 3\).*rows of shape \(2,\).*subsample": lambda: build(missing=CELL).log_prob(
        np.ones((5, 3))
    ),
    r"right_censored has the shape \(2,\).*\[:, None\]": lambda: build(right_censored=[1, 0]),
    r"Clayton's .* \(3,\).*2 node.*Give a value": lambda: build(nac.Clayton([1.0, 2.0, 3.0])),
    r"marginal_dist has the batch shape \(2,\).*3 columns": lambda: build(
        margins=dist.Weibull(np.ones(2), 1.0)
    ),
    r"missing is for \(2,\).*generator is for \(5,\)": lambda: build(
        nac.Clayton(np.ones((5, 2))), missing=CELL
    ),
    "generator has 1 entries.*2 nodes.*'root', 'heart'": lambda: build([nac.Clayton(1.0)]),
    "'hart'.*Did you mean 'heart'": lambda: build(dict.fromkeys(["root", "hart"], nac.Joe(2.0))),
    "no entry for node 'heart'": lambda: build({"root": nac.Clayton(1.0)}),
    "'strok' .* not a column": lambda: nac.Tree(["mi", "strok"], columns=["mi", "stroke"]),
    "Leaf 1 is repeated": lambda: nac.Tree([[0, 1], [1, 2]]),
    r"Clayton.*0.0.*must be in \(0, inf\)": lambda: nac.Clayton(0.0),
    r"Gumbel.*0.5.*node 1.*must be in \[1, inf\)": lambda: nac.Gumbel([2.0, 0.5]),
    "Joe.*nan.*theta must be": lambda: nac.Joe(np.nan),
    "Clayton.*inf.*theta must be": lambda: nac.Clayton(np.inf),
    "Frank.*inf.*theta must be in": lambda: nac.Frank(np.inf),
    r"AMH.*1.0.*must be in \[-1, 1\)": lambda: nac.AMH(1.0),
    "'root' has Frank.*-2.0.*flat pair": lambda: build(nac.Frank([-2.0, 1.0])),
    "'root' has AMH.*-0.5.*flat pair": lambda: build(nac.AMH([-0.5, 0.5])),
    "'heart'.*1.0.*parent 'root'.*5.0.*nesting_prior": lambda: build(nac.Clayton([5.0, 1.0])),
    "'heart'.*1.5.* in row 1.*'root'.*2.0": lambda: build(nac.Gumbel([[1.0, 2.0], [2.0, 1.5]])),
    f"right_censored is 2 in {PLACE}.*status == 1": lambda: build(right_censored=1 + CELL),
    "right_censored is -[12] in .*event == 0": lambda: build(right_censored=~CELL.astype(int)),
    "right_censored is 25.*event == 0": lambda: build(right_censored=~CELL.astype(np.uint8)),
    "right_censored is 2.*Pass a comparison": lambda: build(right_censored=2 * CELL),
    f"missing is 0.5 in {PLACE}": lambda: build(missing=CELL / 2),
    f"missing is nan in {PLACE}": lambda: build(missing=np.where(CELL, np.nan, 0)),
    f"right_censored and missing are set in {PLACE}.*clear": lambda: build(
        right_censored=CELL, missing=CELL
    ),
    f"NaN in {PLACE}.*missing=np.isnan": lambda: build().log_prob(with_cell(np.nan)),
    f"NaN in {PLACE}": lambda: build(right_censored=CELL).log_prob(with_cell(np.nan)),
    f"event at time 0 in {PLACE}.*left_censored": lambda: build().log_prob(with_cell(0.0)),
    "BetaBinomial.*column 'mi'.*discrete.*Categorical": lambda: build(
        margins=[dist.Normal(), dist.BetaBinomial(1.0, 2.0, 5), dist.Normal()]
    ),
    "marginal_dist.*already censored.*right_censored": lambda: build(
        margins=dist.RightCensoredDistribution(dist.Exponential(1.0), np.ones(3, bool))
    ),
}
WRONG_TYPES = {
    r"tree is \[0, 1\]. Pass a Tree": lambda: nac.NestedArchimedean([0, 1], nac.Clayton(1.0)),
    r"class Clayton.*Clayton\(theta\)": lambda: build(nac.Clayton),
    "generator is 2.0. Pass a generator": lambda: build(2.0),
    "class Weibull.*instance": lambda: build(margins=dist.Weibull),
    "survival is 'yes'. Pass True or False": lambda: build(survival="yes"),
    "right_censored holds text, such as no": lambda: build(right_censored=["no", "yes", "no"]),
    "value must be an array of numbers": lambda: build().log_prob(["a", "b", "c"]),
}


@pytest.mark.quick
@pytest.mark.parametrize("message", WRONG_VALUES)
def test_wrong_values(message):
    with pytest.raises(ValueError, match=message):
        WRONG_VALUES[message]()


@pytest.mark.quick
@pytest.mark.parametrize("message", WRONG_TYPES)
def test_wrong_types(message):
    with pytest.raises(TypeError, match=message):
        WRONG_TYPES[message]()


@pytest.mark.quick
def test_constant_data_are_checked_while_the_parameters_are_traced():
    def trace(time, **masks):
        jax.eval_shape(lambda x: build(nac.Clayton(x), **masks).log_prob(time), np.ones(2))

    with pytest.raises(ValueError, match=f"NaN in {PLACE}"):
        trace(with_cell(np.nan))
    with pytest.raises(ValueError, match=f"right_censored is 2 in {PLACE}"):
        trace(TIME, right_censored=1 + CELL)


def test_a_table_with_its_columns_in_another_order_is_refused():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(TIME, columns=["mi", "htn", "afib"])
    with pytest.raises(ValueError, match=r"value has the columns \['mi', 'htn'.*Reorder"):
        build().log_prob(frame)
    with pytest.raises(ValueError, match=r"right_censored has the columns \['mi', 'htn'.*Reorder"):
        build(right_censored=frame > 1)


def test_masks_may_be_zeros_and_ones():
    expected = build(right_censored=CELL).log_prob(TIME)
    for mask in (CELL.astype(int), CELL.astype(float), CELL.tolist()):
        assert_array_equal(build(right_censored=mask).log_prob(TIME), expected)


@pytest.mark.parametrize("value", [-1.0, np.inf])
def test_a_value_outside_the_support_warns_and_gives_its_row_minus_inf(value):
    joint = build(right_censored=~CELL)
    with pytest.warns(UserWarning, match=f"Out-of-support.*{value} in {PLACE}"):
        result = joint.log_prob(with_cell(value))
    assert_array_equal(result, [joint.log_prob(TIME)[0], -np.inf])


def test_without_validation_faults_give_minus_inf():
    options = {"right_censored": ~CELL, "validate_args": False}
    assert_array_equal(build(nac.Clayton([5.0, 1.0]), **options).log_prob(TIME), -np.inf)
    assert build(**options).log_prob(with_cell(np.nan))[1] == -np.inf


# A valid pair of thetas, and then invalid ones.
THETAS = {
    "Clayton": [[1, 2], [5, 1], [-1, 2], [0, 2], [-2, -1], [1, np.nan], [1, np.inf], [0, 0]],
    "Gumbel": [[1.5, 2], [5, 2], [0.5, 2], [0, 2], [-2, -1], [1, np.nan], [1, np.inf], [0, 0]],
    "Frank": [[1, 2], [5, 1], [-1, 2], [-1e-9, 2], [-2, -1], [1, np.nan], [1, np.inf], [1e-9, 0]],
    "Joe": [[1.5, 2], [5, 2], [0.5, 2], [0, 2], [-2, -1], [1, np.nan], [1, np.inf], [0, 0]],
    "AMH": [[0.2, 0.5], [0.5, 0.2], [-0.5, 0.2], [0, 1], [1, 1], [0, np.nan], [0, 2], [-3, -2]],
}


@jax.jit
def traced(generator, scale, time, right, missing):
    def total(generator, scale, time):
        margins = dist.Weibull(scale, 2.0)
        rows = build(generator, margins, right_censored=right, missing=missing).log_prob(time)
        return rows.sum(), rows

    return jax.grad(total, (0, 1, 2), has_aux=True)(generator, scale, time)


def good_inputs(family):
    generator = getattr(nac, family)(np.tile(np.array(THETAS[family][0], float), (8, 1)))
    masks = {"right": np.zeros((8, 3)), "missing": np.zeros((8, 3))}
    return {"generator": generator, "scale": np.ones((8, 3)), "time": np.ones((8, 3))} | masks


def assert_only_the_first_row_is_possible(family, inputs):
    gradients, rows = traced(**inputs)
    good_gradients, good_rows = traced(**good_inputs(family))
    assert np.isfinite(good_rows).all()
    assert_array_equal(rows, [np.asarray(good_rows)[0]] + [-np.inf] * 7)
    for gradient, good in zip(*map(jax.tree.leaves, (gradients, good_gradients)), strict=True):
        assert_array_equal(np.isnan(gradient), False)
        assert_allclose(np.asarray(gradient)[0], np.asarray(good)[0], rtol=1e-12)


@pytest.mark.parametrize("family", THETAS)
def test_traced_invalid_thetas_give_minus_inf_and_no_nan_gradient(family):
    inputs = good_inputs(family)
    inputs["generator"] = jax.tree.map(lambda _: np.array(THETAS[family]), inputs["generator"])
    assert_only_the_first_row_is_possible(family, inputs)


def test_traced_invalid_margins_give_minus_inf_and_no_nan_gradient():
    inputs = good_inputs("Clayton")
    inputs["scale"][1:, 1] = [-1.0, 0.0, np.nan, np.inf, -np.inf, -1e-9, -1e9]
    assert_only_the_first_row_is_possible("Clayton", inputs)


def test_traced_faulty_data_give_minus_inf_and_no_nan_gradient():
    inputs = good_inputs("Clayton")
    inputs["time"][1:5, 1] = [np.nan, 0.0, -1.0, np.inf]
    inputs["right"][5:, 1] = [2, np.nan, 1]
    inputs["missing"][7, 1] = 1
    assert_only_the_first_row_is_possible("Clayton", inputs)


FRESH_PROCESS = """
import os, warnings
import arviz, jax, numpy as np, numpyro.distributions as dist

def settings():
    return dict(jax.config.values), dict(os.environ), np.geterr(), list(warnings.filters), (
        np.get_printoptions(), dist.Distribution._validate_args, dict(arviz.rcParams))

before = settings()
import numpyro_nac as nac
assert settings() == before, "importing changed a setting"

for generator in nac.Clayton([1.0, 2.0]), nac.Joe([1.5, 2.5]):
    joint = nac.NestedArchimedean(nac.Tree([0, [1, 2]]), generator, dist.Weibull(1.0, 2.0),
                                  survival=True, right_censored=[False, True, False])
    result = jax.jit(joint.log_prob)(np.array([0.4, 1.3, 0.9]))
    assert result.dtype == np.float32
    print(result)
"""


@pytest.mark.slow
def test_importing_changes_no_setting_and_float32_works_with_one_warning():
    environment = {k: v for k, v in os.environ.items() if k != "JAX_ENABLE_X64"}
    command = [sys.executable, "-c", FRESH_PROCESS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    warned = [line for line in done.stderr.splitlines() if "UserWarning" in line]
    assert len(warned) == 1, done.stderr
    assert "numpyro.enable_x64()" in warned[0]
    options = {"survival": True, "weibull": ([1] * 3, [2] * 3)}
    expected = [
        oracle.log_prob([0, [1, 2]], generators, TIME[0], "oro", **options)
        for generators in ([("Clayton", 1), ("Clayton", 2)], [("Joe", 1.5), ("Joe", 2.5)])
    ]
    assert_allclose([float(line) for line in done.stdout.split()], expected, atol=1e-3)


def test_an_observed_cell_whose_level_rounds_to_one_is_refused():
    class Coarse(dist.Exponential):
        def log_cdf(self, value):
            return jax.numpy.log(1 - jax.numpy.exp(-value))

    joint = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Frank(5.0), Coarse())
    with pytest.raises(FloatingPointError, match="lost its digits"):
        joint.log_prob([50.0, 1.0])


def test_a_row_of_a_table_in_another_order_is_refused():
    import pandas as pd

    joint = nac.NestedArchimedean(nac.Tree(["a", "b"], columns=["a", "b"]), nac.Clayton(1.0))
    with pytest.raises(ValueError, match="the tree expects"):
        joint.log_prob(pd.Series({"b": 0.2, "a": 0.7}))


@pytest.mark.quick
def test_what_a_joint_distribution_lacks_says_where_to_find_it():
    for name in ("mean", "variance"):
        with pytest.raises(NotImplementedError, match=f"marginal_dist.{name}"):
            getattr(build(), name)
    with pytest.raises(NotImplementedError, match="margin's icdf"):
        build().icdf(0.5)
