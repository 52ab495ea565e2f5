"""Each family's psi, inverse, Kendall's tau and tail dependence, against mpmath."""

import jax
import mpmath as mp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_nac as nac

# For each family, a list of values for each of its parameters. Equal lengths compile once.
PARAMETERS = {
    "Clayton": [[1e-6, 0.05, 0.5, 2.0, 8.0, 30.0]],
    "Gumbel": [[1.0, 1.000001, 1.3, 2.0, 6.0, 30.0]],
    "Frank": [[-40.0, -1.5, 1e-6, 1.999, 2.001, 60.0]],
    "Joe": [[1.0, 1.000001, 1.3, 2.0, 6.0, 30.0]],
    "AMH": [[-1.0, -0.31, 1e-6, 0.29, 0.8, 0.999]],
    "InverseGaussian": [[1e-3, 0.05, 0.5, 2.0, 8.0, 30.0]],
    "Nelsen9": [[1e-3, 0.05, 0.3, 0.5, 0.8, 0.99]],
    "Nelsen12": [[1.0, 1.000001, 1.3, 2.0, 6.0, 30.0]],
    "Nelsen13": [[0.1, 0.5, 1.3, 2.0, 6.0, 30.0]],
    "Nelsen17": [[-20.0, -3.0, -0.5, 0.1, 2.0, 30.0]],
    "BB1": [[0.05, 0.5, 0.5, 2.0, 8.0, 1.0], [1.0, 1.3, 6.0, 2.0, 1.5, 10.0]],
}
FAMILIES = [pytest.param(f, marks=[pytest.mark.quick] if f == "Frank" else []) for f in PARAMETERS]
WITH_FROM_TAU = [family for family, parameters in PARAMETERS.items() if len(parameters) == 1]
UNREACHABLE_TAU = {"Clayton": -0.1, "Gumbel": -0.1, "Frank": 1.0, "Joe": 1.0, "AMH": 0.4}
UNREACHABLE_TAU |= {"InverseGaussian": 0.6, "Nelsen9": 0.1, "Nelsen12": 0.3}
UNREACHABLE_TAU |= {"Nelsen13": -0.4, "Nelsen17": -0.7}


def batch(family):
    return getattr(nac, family)(*map(np.array, PARAMETERS[family]))


def for_each_member(function, family, digits=60):
    members = list(zip(*PARAMETERS[family], strict=True)) or [()]
    with mp.workdps(digits):
        return np.array([float(function((family, *member))) for member in members])


@pytest.mark.parametrize("family", FAMILIES)
def test_psi(family):
    psi = jax.jit(lambda generator, t: generator.psi(t))
    for t in (1e-30, 1e-9, 0.02, 1.0, 7.0, 300.0):
        expected = for_each_member(lambda g, t=t: oracle.psi(g, t), family)
        assert_allclose(psi(batch(family), t), expected, rtol=1e-11, atol=1e-300)
    assert_array_equal(psi(batch(family), 0.0), 1.0)
    assert_array_equal(psi(batch(family), np.inf), 0.0)


@pytest.mark.parametrize("family", FAMILIES)
def test_psi_inverse(family):
    inverse = jax.jit(lambda generator, u: generator.psi_inverse(u))
    for u in (1e-9, 0.02, 0.5, 0.97, 1 - 1e-9):
        expected = for_each_member(lambda g, u=u: oracle.psi_inverse(g, u), family)
        assert_allclose(inverse(batch(family), u), expected, rtol=1e-11, atol=1e-300)
    assert_array_equal(inverse(batch(family), 1.0), 0.0)
    assert_array_equal(inverse(batch(family), 0.0), np.inf)


def tau_by_quadrature(generator):
    """1 + 4 times the integral of phi / phi', where phi is the inverse of psi."""

    def ratio(u):
        with mp.workdps(70):
            step = min(u, 1 - u) * mp.mpf(10) ** -12
            low, high = (oracle.psi_inverse(generator, u + side * step) for side in (-1, 1))
            return step * (high + low) / (high - low) if high != low else 0

    return 1 + 4 * mp.quad(ratio, [0, 0.1, 0.9, 1])


@pytest.mark.parametrize("family", FAMILIES)
def test_kendall_tau(family):
    tau = jax.jit(lambda generator: generator.kendall_tau())(batch(family))
    assert_allclose(tau, for_each_member(tau_by_quadrature, family, 18), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("family", WITH_FROM_TAU)
def test_from_tau_and_its_gradient(family):
    kind, theta = getattr(nac, family), np.array(PARAMETERS[family][0])

    @jax.jit
    def with_slopes(theta):
        ones = np.ones(theta.shape)
        tau, tau_slope = jax.jvp(lambda x: kind(x).kendall_tau(), (theta,), (ones,))
        back, pull_back = jax.vjp(lambda x: kind.from_tau(x).theta, tau)
        return tau, tau_slope, back, pull_back(ones)[0]

    tau, tau_slope, back, back_slope = map(np.asarray, with_slopes(theta))
    assert_allclose(back, theta, rtol=1e-10)
    assert_allclose(tau_slope * back_slope, 1.0, rtol=1e-8)
    step = 1e-7 * np.maximum(1, np.abs(theta))
    assert_allclose(tau_slope, (with_slopes(theta + step)[0] - tau) / step, rtol=1e-4)


@pytest.mark.parametrize(("family", "tau"), UNREACHABLE_TAU.items())
def test_a_tau_that_the_family_cannot_reach_is_refused(family, tau):
    with pytest.raises(ValueError, match=f"{family}.*tau = {tau}.*Choose"):
        getattr(nac, family).from_tau(tau)


@pytest.mark.parametrize("family", FAMILIES)
def test_tail_dependence(family):
    def diagonal(generator, u):
        return oracle.psi(generator, 2 * oracle.psi_inverse(generator, u))

    def lower(generator):
        u = mp.mpf(10) ** -1000
        return diagonal(generator, u) / u

    def upper(generator):
        gap = mp.mpf(10) ** -30
        return 2 - (1 - diagonal(generator, 1 - gap)) / gap

    found = batch(family).tail_dependence()
    assert_allclose(found[0], for_each_member(lower, family), atol=1e-10)
    assert_allclose(found[1], for_each_member(upper, family, digits=1000), atol=1e-10)
