"""A user's own family, from its formula for psi, and ACNet, which is one."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro
import oracle
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import biject_to, constraints
from numpyro.infer.util import potential_energy

import numpyro_nac as nac

PAIR = nac.Tree([0, 1])
SPEC = [0, [1, 2, 3]]
TREE = nac.Tree(SPEC)
ABOVE_ONE = constraints.greater_than_eq(1.0)


def define(name, psi, constraint=constraints.positive, **more):
    body = {"arg_constraints": {"theta": constraint}, "psi": lambda self, t: psi(t, self.theta)}
    return type(name, (nac.Generator,), body | more)


MyClayton = define("MyClayton", lambda t, a: (1 + t) ** (-1 / a))
MyGumbel = define(
    "MyGumbel",
    lambda t, a: jnp.exp(-(t ** (1 / a))),
    ABOVE_ONE,
    psi_inverse=lambda self, u: (-jnp.log(u)) ** self.theta,
    nesting_order={"theta": "increasing"},
)
MyAMH = define("MyAMH", lambda t, a: (1 - a) / (jnp.exp(t) - a), constraints.unit_interval)
MyJoe = define("MyJoe", lambda t, a: 1 - (1 - jnp.exp(-t)) ** (1 / a), ABOVE_ONE)
Inverted = define("Inverted", lambda t, a: (1 + t) ** -a)  # Clayton(1 / theta)


class MyBB1(nac.Generator):
    arg_constraints = {"theta": constraints.positive, "delta": ABOVE_ONE}

    def psi(self, t):
        return (1 + t ** (1 / self.delta)) ** (-1 / self.theta)


def log_prob(tree, family, theta, u, left):
    return nac.NestedArchimedean(tree, family(theta), left_censored=left).log_prob(u)


values = jax.jit(log_prob, static_argnums=(0, 1))


def rows(count, dim, seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(0.02, 0.98, (count, dim)), rng.random((count, dim)) < 0.4


def expected(spec, family, theta, u, left, function=oracle.log_prob, *direction):
    status = "".join("l" if cell else "o" for cell in left)
    return function(spec, [(family, a) for a in theta], *direction, u, status)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "spec"),
    [
        pytest.param(MyClayton, "Clayton", SPEC, marks=pytest.mark.quick),
        (MyGumbel, "Gumbel", [0, 1, 2, 3]),
    ],
    ids=["solved inverse", "given inverse"],
)
def test_value_and_gradient_and_far_tails(family, name, spec):
    tree = nac.Tree(spec)
    ends = [1e-300, 1e-100, 1e-30, 1e-8, 1 - 1e-5, 1 - 1e-8, 1 - 1e-11, 1 - 1e-15]
    u, left = rows(8 + 3 * len(ends), 4)
    for index, end in enumerate(ends):
        start = 8 + 3 * index
        u[start], u[start + 1, 0], u[start + 2, 1:3] = end, end, end
    theta = np.tile([1.5, 2.5], (len(u), 1))
    theta[0], theta[1], theta[2] = (2, 2), (1, 1.01), (3, 12)
    theta, direction = theta[:, -tree.num_nodes :], np.array([1.0, 3.0])[: tree.num_nodes]
    found, slopes = jax.jit(
        lambda x: jax.jvp(lambda x: log_prob(tree, family, x, u, left), (x,), (0 * x + direction,))
    )(theta)
    cases = list(zip(theta, u, left, strict=True))
    truth = np.array([expected(spec, name, *case) for case in cases])
    assert_allclose(found[:8], truth[:8], rtol=1e-10, atol=1e-11)
    true_slopes = [expected(spec, name, *case, oracle.slope, direction) for case in cases[:8]]
    assert_allclose(slopes[:8], true_slopes, rtol=1e-8, atol=1e-9)
    # A tail is right or refused, and within 1e-30 < u < 1 - 1e-5 it is right.
    is_kept = ~np.isnan(found)
    assert is_kept[(u.min(axis=1) >= 1e-30) & (u.max(axis=1) <= 1 - 1e-5)].all()
    assert_allclose(found[is_kept], truth[is_kept], rtol=1e-6, atol=1e-6)
    assert np.isfinite(slopes[is_kept]).all()


@pytest.mark.slow
def test_an_inverse_that_loses_its_digits_is_only_a_start():
    def psi_inverse(self, u):
        return -jnp.log(1 - (1 - u) ** self.theta)

    copula = nac.NestedArchimedean(PAIR, type("Naive", (MyJoe,), {"psi_inverse": psi_inverse})(4.0))
    u = np.array([[0.9, 0.5], [0.999, 0.5], [1 - 1e-9, 0.5]])
    truth = [oracle.log_prob([0, 1], [("Joe", 4.0)], row, "oo") for row in u]
    assert_allclose(copula.log_prob(u), truth, rtol=1e-10)


@pytest.mark.slow
def test_a_wrong_inverse_never_gives_a_number():
    family = define(
        "Wrong", lambda t, a: (1 + t) ** (-1 / a), psi_inverse=lambda self, u: 1 / u - 1
    )
    with pytest.raises(ValueError, match=r"Wrong.*psi_inverse must be the inverse of psi"):
        family(2.0)
    found = values(PAIR, family, np.array([[1.0], [1.001], [2.0]]), np.array([0.3, 0.6]), None)
    assert_allclose(found[0], math.log(2 * 0.18 / 0.72**3))
    assert not np.isfinite(found[1:]).any()


def test_the_solved_inverse():
    u = np.array([0, 1e-100, 0.3, 0.999, 1])
    with np.errstate(divide="ignore"):
        assert_allclose(MyClayton(2.0).psi_inverse(u), u**-2.0 - 1, rtol=1e-11)
    assert np.isnan(MyClayton(2.0).psi_inverse(np.array([1e-200, -1, 2, np.nan, 1e-300]))).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "built_in", "thetas"),
    [(MyAMH, nac.AMH, [0.05, 0.5, 0.95]), (MyJoe, nac.Joe, [1.05, 2.0, 4.0])],
    ids=["AMH", "Joe"],
)
def test_53_columns(family, built_in, thetas):
    tree, (u, left) = nac.Tree(list(range(53))), rows(30, 53)
    left[:6] = False
    theta = np.resize(thetas, (30, 1))
    found, truth = (values(tree, f, theta, u, left) for f in (family, built_in))
    assert_allclose(found, truth, rtol=1e-8)


@pytest.mark.slow
def test_equal_parameters_with_a_group_of_14():
    u, left = rows(60, 16)
    left[:20] = False
    theta = np.resize([[0.2, 0.2], [1, 1], [4, 4], [1, 1 + 1e-9], [1, 1.001], [1, 3]], (60, 2))
    tree = nac.Tree([0, 1, list(range(2, 16))])
    found, truth = (values(tree, f, theta, u, left) for f in (MyClayton, nac.Clayton))
    assert_allclose(found, truth, rtol=1e-7)


@pytest.mark.slow
def test_hessian():
    u, theta = np.array([0.3, 0.8]), np.array([1.2, 2.5])
    found = jax.jit(jax.hessian(lambda x: log_prob(PAIR, lambda x: MyBB1(*x), x, u, None)))(theta)

    def log_density(*x):
        t = [oracle.psi_inverse(("BB1", *x), cell) for cell in u]
        slopes = [mp.diff(lambda s: oracle.psi(("BB1", *x), s), at) for at in t]
        return mp.log(mp.diff(lambda s: oracle.psi(("BB1", *x), s), sum(t), 2) / mp.fprod(slopes))

    truth = [[mp.diff(log_density, theta, (2 - i - j, i + j)) for j in (0, 1)] for i in (0, 1)]
    assert_allclose(found, np.array(truth, float), rtol=1e-8)


@pytest.mark.parametrize(
    ("family", "built_in", "theta"),
    [
        (MyClayton, nac.Clayton, [0.05, 1.0, 8.0]),
        (MyGumbel, nac.Gumbel, [1.0, 1.5, 6.0]),
        (MyJoe, nac.Joe, [1.1, 2.0, 6.0]),
    ],
    ids=["Clayton", "Gumbel", "Joe"],
)
def test_tau_and_tail_dependence(family, built_in, theta):
    found, truth = family(np.array(theta)), built_in(np.array(theta))
    assert_allclose(found.kendall_tau(), truth.kendall_tau(), atol=1e-7)
    assert_allclose(found.tail_dependence(), truth.tail_dependence(), atol=1e-4)


@pytest.mark.slow
def test_from_tau():
    assert_allclose(Inverted.from_tau([0.05, 0.5, 0.8]).theta, [9.5, 0.5, 0.125], rtol=1e-6)
    with pytest.raises(ValueError, match=r"No Inverted copula has tau = -0\.2"):
        Inverted.from_tau([0.1, -0.2, 0.3])
    with pytest.raises(TypeError, match=r"MyBB1 has the parameters \['theta', 'delta'\]"):
        MyBB1.from_tau(0.5)


@pytest.mark.parametrize(
    ("psi", "error", "words"),
    [
        (lambda t, a: 1 / (a + t), ValueError, r"psi\(0\) must be 1"),
        (lambda t, a: (1 + jnp.exp(-a * t)) / 2, ValueError, "must fall to 0"),
        (lambda t, a: (a + t) / (a + 2 * t), ValueError, "must fall to 0"),
        (lambda t, a: jnp.exp(a * t), ValueError, "must fall to 0"),
        (lambda t, a: jnp.exp(-t) * jnp.cos(t), NotImplementedError, "operation 'cos'"),
        (lambda t, a: math.exp(-t), TypeError, "jax.numpy"),
        (lambda t, a: np.exp(-t), TypeError, "jax.numpy"),
        (lambda t, a: 1 - t if t < 1 else 0, TypeError, "jnp.where"),
        (lambda t, a: jnp.exp(-t * jnp.ones(2)), ValueError, "one number"),
    ],
)
def test_a_bad_formula_is_refused_with_its_class_and_cause(psi, error, words):
    with pytest.raises(error, match=f"Faulty.*{words}"):
        define("Faulty", psi)(2.0)


def test_a_bad_definition_is_refused():
    with pytest.raises(NotImplementedError, match="Empty must define psi"):
        type("Empty", (nac.Generator,), {})()
    with pytest.raises(TypeError, match=r"Unordered\.nesting_order"):
        define("Unordered", None, nesting_order={"theta": "up"})
    with pytest.raises(TypeError, match="Subclass Generator instead"):
        type("Changed", (nac.Clayton,), {"psi": lambda self, t: 1 / (1 + t)})
    with pytest.raises(TypeError, match=r"Call it as MyBB1\(theta, delta\)"):
        MyBB1(1.0)
    with pytest.raises(ValueError, match=r"MyClayton\(theta=-1\.0\) at index \[1\]"):
        MyClayton([1.0, -1.0, 2.0])


def test_a_family_that_is_not_valid_in_the_dimension_is_refused():
    family = define("OnlyPairs", lambda t, a: jnp.exp(-jnp.expm1(t) / a))
    assert nac.check_nesting(PAIR, family(0.8))
    with pytest.raises(ValueError, match=r"OnlyPairs is not valid for 3 columns.*order 3"):
        nac.NestedArchimedean(nac.Tree([0, 1, 2]), family(0.8))
    with pytest.raises(ValueError, match="Nelsen9, which is valid only for a pair"):
        nac.NestedArchimedean(nac.Tree([0, 1, 2]), nac.Nelsen9(0.5))
    with pytest.raises(ValueError, match="Nelsen17, which does not nest"):
        nac.NestedArchimedean(TREE, nac.Nelsen17([1.0, 2.0]))


def test_a_declared_order_is_enforced():
    with pytest.raises(ValueError, match="a child's theta must be at least its parent's"):
        nac.NestedArchimedean(TREE, MyGumbel([3.0, 2.0]))


OrderedBB1 = type("OrderedBB1", (MyBB1,), {"nesting_order": nac.BB1.nesting_order})
STEPS = np.log([0.5, 2.0, 4.0])
# The parameters at these steps. Saved fits depend on them.
PINNED = {
    MyGumbel: (TREE, [1.5, 3.5]),
    Inverted: (TREE, [2.0, 0.4]),
    OrderedBB1: (TREE, [[0.5, 3.0], [0.5, 7.0]]),
    nac.BB1: (TREE, [[0.5, 3.0], [0.5, 7.0]]),
    nac.InverseGaussian: (TREE, [0.5, 2.5]),
    nac.Nelsen12: (TREE, [1.5, 3.5]),
    nac.Nelsen13: (TREE, [1.5, 3.5]),
    nac.Nelsen9: (PAIR, [1 / 3]),
    nac.Nelsen17: (PAIR, [0.5]),
}


@pytest.mark.parametrize("family", PINNED, ids=lambda family: family.__name__)
def test_the_transform_and_the_prior_inside_a_jitted_model(family):
    tree, pinned = PINNED[family]

    def model():
        numpyro.sample("theta", nac.nesting_prior(tree, family))

    @jax.jit
    def run(x, key):
        prior = nac.nesting_prior(tree, family)
        transform = biject_to(prior.support)
        jacobian = jax.jacfwd(transform)(x).reshape(-1, len(x))
        free = jacobian if len(jacobian) == len(x) else jacobian[np.array([0, 1, 3])]
        draws = prior.sample(key, (2000,))
        energy, slope = jax.vmap(
            jax.value_and_grad(lambda x: potential_energy(model, (), {}, {"theta": x}))
        )(transform.inv(draws))
        y = transform(x)
        log_dets = transform.log_abs_det_jacobian(x, y), jnp.linalg.slogdet(free)[1]
        return y, log_dets, prior.support(draws), transform.inv(draws), energy, slope

    (size,) = nac.NestingTransform(tree, family).inverse_shape(np.shape(pinned))
    y, log_dets, is_valid, x, energy, slope = map(np.asarray, run(STEPS[:size], jax.random.key(0)))
    assert_allclose(y, pinned, rtol=1e-14)
    assert_allclose(*log_dets, atol=1e-12)
    assert is_valid.all()
    assert np.isfinite(energy).all()
    # Stein's identity holds only if the draws follow the density.
    for terms in (slope, slope * (x - x.mean(axis=0)) - 1):
        assert (np.abs(terms.mean(axis=0)) < 4 * terms.std(axis=0) / len(x) ** 0.5).all()


def test_the_prior_of_a_formula_is_on_kendalls_scale():
    draws = jax.jit(lambda key: nac.nesting_prior(TREE, Inverted).sample(key, (4000,)))
    tau = 1 / (1 + 2 * draws(jax.random.key(1)))
    assert_allclose(tau.mean(axis=0), [1 / 4, 7 / 16], atol=0.03)


def test_what_has_no_order_has_no_prior():
    with pytest.raises(TypeError, match="MyBB1 has several parameters, so declare"):
        nac.nesting_prior(TREE, MyBB1)
    with pytest.raises(TypeError, match="ACNet does not have scalar parameters"):
        nac.nesting_prior(PAIR, nac.ACNet)
    with pytest.raises(ValueError, match="Nelsen9 does not nest, so it needs a flat pair"):
        nac.NestingTransform(TREE, nac.Nelsen9)


@pytest.mark.slow
def test_acnet_is_the_mixture_that_its_weights_lay_out():
    first, second = np.array([0.2, 1.0, 3.0]), np.array([0.1, 0.7])
    inner, outer = np.array([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]), np.array([0.4, 0.6])
    weights = np.log(np.concatenate([first, inner.ravel(), second, outer]))
    rates, shares = (second[:, None] + first).ravel(), (outer[:, None] * inner).ravel()

    def derivative(t, order):
        return np.exp(-np.multiply.outer(t, rates)) @ (shares * rates**order)

    generator, t = nac.ACNet(weights, (3, 2)), np.random.default_rng(2).exponential(size=(5, 20))
    assert_allclose(generator.psi(t), derivative(t, 0), rtol=1e-13)
    found = nac.NestedArchimedean(nac.Tree(list(range(20))), generator).log_prob(derivative(t, 0))
    truth = np.log(derivative(t.sum(axis=1), 20)) - np.log(derivative(t, 1)).sum(axis=1)
    assert_allclose(found, truth, rtol=1e-9)


@pytest.mark.slow
def test_acnet_has_finite_gradients_for_random_weights():
    u, left = rows(100, 2)
    u[:10], u[10:20] = u[:10] ** 10, 1 - 1e-6 * u[10:20]
    weights = np.random.default_rng(3).normal(0, 2, (100, 1, nac.ACNet.num_weights()))
    total = jax.value_and_grad(lambda w: log_prob(PAIR, nac.ACNet, w, u, left).sum())
    value, gradient = jax.jit(total)(weights)
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()


def test_acnet_refuses_bad_input():
    with pytest.raises(ValueError, match="has 130 on its last axis"):
        nac.ACNet(np.zeros(5))
    with pytest.raises(ValueError, match="at least one layer"):
        nac.ACNet.num_weights(())
    with pytest.raises(ValueError, match="ACNet, which does not nest"):
        nac.NestedArchimedean(TREE, nac.ACNet(np.zeros(2), (1,)))


@pytest.mark.slow
def test_a_lost_row_is_nan_under_grad_so_that_a_sampler_can_try_another_start():
    class Plain(nac.Generator):
        arg_constraints = {"theta": constraints.positive}

        def psi(self, t):
            return (1 + t) ** (-1 / self.theta)

    def log_prob(theta):
        joint = nac.NestedArchimedean(
            nac.Tree([0, 1]), Plain(theta), numpyro.distributions.Exponential(), survival=True
        )
        return joint.log_prob(np.array([1.0, 5000.0]))

    assert np.isnan(jax.value_and_grad(log_prob)(2.0)[0])
    with pytest.raises(FloatingPointError, match="lost its digits"):
        log_prob(2.0)


class Odds(nac.Generator):
    """Clayton(1), as a formula with no parameters."""

    def psi(self, t):
        return 1 / (1 + t)


@pytest.mark.slow
def test_a_formula_needs_no_parameters():
    tree, u = nac.Tree([0, [1, 2]]), np.array([0.2, 0.5, 0.7])
    found, expected = (nac.NestedArchimedean(tree, g).log_prob(u) for g in (Odds(), nac.Clayton(1)))
    assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.slow
def test_a_two_sided_cell_past_the_formulas_digits_is_refused():
    @partial(jax.jit, static_argnums=0)
    def log_prob(generator, time):
        margins = numpyro.distributions.Exponential()
        joint = nac.NestedArchimedean(PAIR, generator(), margins, right_censored=[True, False])
        return joint.log_prob(jnp.stack([time, jnp.ones_like(time)], axis=-1))

    times = np.array([10.0, 25.0, 30.0, 35.0, 50.0])
    truth = log_prob(lambda: nac.Clayton(1), times)
    assert_allclose(log_prob(Odds, times), truth, rtol=1e-9)
    # A sum over a vector keeps no more digits of 1 - psi than the floats have.
    blunt = define("Blunt", lambda t, a: jnp.sum(jnp.array([0.3, 0.7]) / (1 + a * t)))
    found = np.asarray(log_prob(lambda: blunt(1.0), times))
    is_kept = ~np.isnan(found)
    assert is_kept[0]
    assert not is_kept[-1]
    assert_allclose(found[is_kept], truth[is_kept], atol=1e-4)


@pytest.mark.slow
def test_a_formula_that_is_no_generator_is_not_drawn_from_when_traced():
    family = define("Stretched", lambda t, a: jnp.exp(-(t**a)))

    @jax.jit
    def draw(theta):
        joint = nac.NestedArchimedean(nac.Tree([0, 1, 2]), family(theta[:, None]))
        return joint.sample(jax.random.key(0), (50,))

    draws = draw(np.array([0.5, 1.05, 2.0]))
    assert np.isfinite(draws[:, 0]).all()
    assert np.isnan(draws[:, 1:]).all()
