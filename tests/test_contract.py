"""What NumPyro and JAX expect of a distribution, for every family.

The tests share one shape of data, so that a family's kernel is compiled as seldom as it can be.
"""

import functools
import pickle
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density, log_likelihood

import numpyro_nac as nac

NESTED = nac.Tree([1, [2, 0]])


class Family(NamedTuple):
    """``build(parameters)`` is the generator. They must stay valid when multiplied by 1.1."""

    name: str
    build: Callable
    parameters: tuple[float, ...]
    tree: nac.Tree = NESTED


class Formula(nac.Generator):
    arg_constraints = {"theta": dist.constraints.positive}

    def psi(self, t):
        return (1 + t) ** (-1 / self.theta)


FLAT, NEURAL = nac.Tree([0, 1, 2]), nac.NeuralFamily(NESTED, width=1)
FAMILIES = [
    Family("Clayton", nac.Clayton, (0.8, 2.0)),
    Family("Gumbel", nac.Gumbel, (1.3, 2.1)),
    Family("Frank", nac.Frank, (1.5, 4.0)),
    Family("Joe", nac.Joe, (1.4, 2.5)),
    Family("AMH", nac.AMH, (0.3, 0.7)),
    Family("InverseGaussian", nac.InverseGaussian, (0.8, 2.0)),
    Family("Nelsen9", nac.Nelsen9, (0.4,), nac.Tree([0, 1])),
    Family("Nelsen12", nac.Nelsen12, (1.3, 2.1)),
    Family("Nelsen13", nac.Nelsen13, (1.5, 4.0)),
    Family("Nelsen17", nac.Nelsen17, (2.5,), FLAT),
    Family("BB1", lambda p: nac.BB1(p[0], p[1:]), (0.7, 1.3, 2.1)),
    Family("Independence", lambda p: [nac.Independence(), nac.Clayton(p[0])], (2.0,)),
    Family("formula", Formula, (0.8, 2.0)),
    Family("neural", NEURAL, tuple(np.linspace(-1, 1, NEURAL.num_weights))),
]
# The families with a nesting_prior.
NESTING = [nac.Clayton, nac.Gumbel, nac.Frank, nac.Joe, nac.AMH]
QUICK = "Clayton"

TIME = np.array([[0.4, 1.3, 0.9], [2.1, 0.2, 1.1], [0.7, 0.8, 1.9], [1.5, 0.6, 0.3]])
RIGHT = np.array([[0, 0, 0], [0, 1, 0], [1, 0, 1], [1, 0, 0]], bool)
MISSING = np.array([[0, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 1]], bool)
WEIBULL = np.array([[1.2, 0.9, 1.6], [1.4, 0.8, 1.1]])

assert_close = functools.partial(assert_allclose, rtol=1e-11, atol=1e-11, equal_nan=False)


class Case:
    """A family with its data, and the results that other ways of computing must reproduce."""

    def __init__(self, family):
        self.family, self.tree = family, family.tree
        self.parameters = np.array(family.parameters)
        self.time, self.right, self.missing, self.weibull = (
            array[:, : self.tree.dim] for array in (TIME, RIGHT, MISSING, WEIBULL)
        )
        self.point = np.concatenate([self.parameters, self.weibull.ravel(), self.time.ravel()])
        self.expected = np.asarray(self.joint().log_prob(self.time))
        self.scaled = np.asarray(self.joint(1.1 * self.parameters).log_prob(self.time))
        self.derivatives = jax.jit(self._derivatives)
        self.traces = 0

    def joint(self, parameters=None, weibull=None, right=None, missing=None):
        return nac.NestedArchimedean(
            self.tree,
            self.family.build(self.parameters if parameters is None else parameters),
            dist.Weibull(*(self.weibull if weibull is None else weibull)),
            survival=True,
            right_censored=self.right if right is None else right,
            missing=self.missing if missing is None else missing,
        )

    def total(self, point, right=None):
        """The log-likelihood, in the generator's parameters, the margins' and the values."""
        ends = np.cumsum([self.parameters.size, self.weibull.size])
        parameters, weibull, time = jnp.split(point, ends)
        joint = self.joint(parameters, weibull.reshape(2, -1), right)
        return joint.log_prob(time.reshape(self.time.shape)).sum()

    def _derivatives(self, point, right):
        """jax.hessian, which is jacfwd of jacrev, with the value and its gradient in both modes."""
        self.traces += 1

        def gradient(point):
            pair = jax.value_and_grad(self.total)(point, right)
            return pair, pair

        (forward, hessian), (value, reverse) = jax.jacfwd(gradient, has_aux=True)(point)
        return value, reverse, hessian, forward

    def differences(self, order):
        """Central differences of the value (0) or of the gradient (1)."""

        def at(point):
            return np.asarray(self.derivatives(point, self.right)[order])

        steps = 1e-5 * np.eye(len(self.point))
        return np.array([at(self.point + step) - at(self.point - step) for step in steps]) / 2e-5


shared_case = functools.cache(Case)


@pytest.fixture(
    params=[
        pytest.param(f, id=f.name, marks=[pytest.mark.quick] if f.name == QUICK else [])
        for f in FAMILIES
    ],
)
def case(request):
    return shared_case(request.param)


# For paths that cost a compilation and in which the family plays no part.
one_family = pytest.mark.parametrize("case", FAMILIES[:1], indirect=True, ids=[FAMILIES[0].name])


def test_shapes(case):
    joint = case.joint()
    assert (joint.batch_shape, joint.event_shape) == ((4,), (case.tree.dim,))
    assert case.expected.shape == (4,)
    assert np.isfinite(case.expected).all()


def test_pytree(case):
    leaves, structure = jax.tree.flatten(case.joint())
    other_leaves, other_structure = jax.tree.flatten(case.joint(1.1 * case.parameters))
    assert structure == other_structure
    assert_close(structure.unflatten(leaves).log_prob(case.time), case.expected)
    assert_close(structure.unflatten(other_leaves).log_prob(case.time), case.scaled)


def test_jit_builds_it_and_returns_it(case):
    joint = jax.jit(case.joint)(case.parameters, case.weibull, case.right, case.missing)
    assert_close(joint.log_prob(case.time), case.expected)


@one_family
def test_jit_takes_it_as_an_argument_without_retracing_for_a_new_mask(case):
    traces = []

    @jax.jit
    def log_prob(joint):
        traces.append(joint)
        return joint.log_prob(case.time)

    assert_close(log_prob(case.joint()), case.expected)
    flipped = case.joint(right=~case.right & ~case.missing)
    assert_close(log_prob(flipped), flipped.log_prob(case.time))
    assert len(traces) == 1


@pytest.mark.slow
def test_a_new_mask_does_not_retrace_the_derivatives(case):
    before = case.derivatives(case.point, case.right)[0]
    after = case.derivatives(case.point, np.zeros_like(case.right))[0]
    assert_close(before, case.expected.sum())
    assert_close(after, case.joint(right=np.zeros_like(case.right)).log_prob(case.time).sum())
    assert case.traces == 1


def test_gradient(case):
    gradient = case.derivatives(case.point, case.right)[1]
    assert_allclose(gradient, case.differences(0), rtol=1e-6, atol=1e-7, equal_nan=False)


def test_hessian(case):
    hessian = case.derivatives(case.point, case.right)[2]
    assert_allclose(hessian, case.differences(1), rtol=1e-6, atol=1e-6, equal_nan=False)


def test_forward_mode(case):
    _, gradient, _, forward = case.derivatives(case.point, case.right)
    assert_close(forward, gradient)


@one_family
def test_jvp(case):
    direction = np.random.default_rng(0).normal(size=case.point.shape)
    slope = jax.jvp(case.total, (case.point,), (direction,))[1]
    assert_close(slope, np.asarray(case.derivatives(case.point, case.right)[1]) @ direction)


def test_vmap(case):
    draws, expected = np.outer([1, 1.1], case.parameters), [case.expected, case.scaled]
    assert_close(jax.vmap(lambda p: case.joint(p).log_prob(case.time))(draws), expected)


@one_family
def test_vmap_returns_stacked_distributions(case):
    stacked = jax.vmap(case.joint)(np.outer([1, 1.1], case.parameters))
    assert_close(stacked.log_prob(case.time), [case.expected, case.scaled])


def test_log_likelihood(case):
    def model():
        prior = dist.Normal().expand(case.parameters.shape).to_event(1)
        joint = case.joint(numpyro.sample("parameters", prior))
        with numpyro.plate("row", 4):
            numpyro.sample("time", joint, obs=case.time)

    draws = {"parameters": np.outer([1, 1.1], case.parameters)}
    assert_close(log_likelihood(model, draws, parallel=True)["time"], [case.expected, case.scaled])


def test_expand(case):
    expanded = case.joint().expand((2, 4))
    assert expanded.shape() == (2, 4, case.tree.dim)
    assert_close(expanded.log_prob(case.time), [case.expected] * 2)


def test_mask(case):
    keep = np.array([True, False, True, False])
    time = np.where(keep[:, None], case.time, np.nan)
    assert_close(case.joint().mask(keep).log_prob(time), np.where(keep, case.expected, 0))


def test_plate_with_subsampling(case):
    def model():
        with numpyro.plate("row", 12, subsample_size=4):
            time, right, missing = (
                numpyro.subsample(jnp.tile(array, (3, 1)), event_dim=1)
                for array in (case.time, case.right, case.missing)
            )
            numpyro.sample("time", case.joint(right=right, missing=missing), obs=time)

    rows = jnp.array([9, 2, 6, 7])
    total, _ = log_density(handlers.substitute(model, {"row": rows}), (), {}, {})
    assert_close(total, 3 * case.expected[[1, 2, 2, 3]].sum())


def test_scan(case):
    def step(factor, time):
        with numpyro.plate("row", 4):
            numpyro.sample("time", case.joint(factor * case.parameters), obs=time)
        return 1.1 * factor, None

    total, trace = log_density(lambda: scan(step, 1.0, np.stack([case.time] * 2)), (), {}, {})
    assert trace["time"]["fn"].batch_shape == (2, 4)
    assert_close(total, case.expected.sum() + case.scaled.sum())


def test_pickling(case):
    joint = pickle.loads(pickle.dumps(case.joint()))
    assert_array_equal(joint.log_prob(case.time), case.expected)


@pytest.mark.parametrize("family", NESTING)
def test_pickling_the_prior_and_the_transform(family):
    prior, transform = nac.nesting_prior(NESTED, family), nac.NestingTransform(NESTED, family)
    new_prior, new_transform = pickle.loads(pickle.dumps((prior, transform)))
    x = np.array([-0.3, 0.4])
    assert_array_equal(new_transform(x), transform(x))
    assert_array_equal(new_prior.log_prob(transform(x)), prior.log_prob(transform(x)))


ONE_THETA = [f for f in FAMILIES if f.name in oracle.PSI and f.name not in ("BB1", "Independence")]


def test_values_match_the_oracle(case):
    if case.family not in ONE_THETA:
        pytest.skip("The oracle takes one theta a node here.")
    spec = [1, [2, 0]] if case.tree is NESTED else [*range(case.tree.dim)]
    generators = [(case.family.name, theta) for theta in case.parameters]
    statuses = np.where(case.missing, "m", np.where(case.right, "r", "o"))
    expected = [
        oracle.log_prob(spec, generators, row, "".join(s), survival=True, weibull=case.weibull)
        for row, s in zip(case.time, statuses, strict=True)
    ]
    assert_allclose(case.expected, expected, rtol=1e-9)
