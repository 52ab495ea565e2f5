"""Tail levels and log densities against mpmath, with their first and second derivatives."""

import itertools
import math

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform, ExpTransform, PowerTransform

from numpyro_nac.margins.tails import log_density, tail_level

# Each oracle gives (CDF, survival, density), all three to full relative precision.


def from_hazard(cumulative, hazard):
    return -mp.expm1(-cumulative), mp.exp(-cumulative), hazard * mp.exp(-cumulative)


def flipped(law, slope=1):
    return law[1], law[0], law[2] * slope


def scaled(law, slope):
    return law[0], law[1], law[2] * slope


def weibull(x, scale, k):
    return from_hazard((x / scale) ** k, k / x * (x / scale) ** k)


def normal(x, loc=0, scale=1):
    z = (x - loc) / scale
    return mp.ncdf(z), mp.ncdf(-z), mp.npdf(z) / scale


def half_normal(x, scale=1):
    z = x / scale
    return mp.erf(z / mp.sqrt(2)), mp.erfc(z / mp.sqrt(2)), 2 * mp.npdf(z) / scale


def logistic(z):
    return 1 / (1 + mp.exp(-z)), 1 / (1 + mp.exp(z)), 1 / (2 + 2 * mp.cosh(z))


def arctangent(y, slope):
    return 2 * mp.atan(y) / mp.pi, 2 * mp.acot(y) / mp.pi, 2 * slope / mp.pi / (1 + y * y)


def cauchy(z):
    return mp.atan2(1, -z) / mp.pi, mp.atan2(1, z) / mp.pi, 1 / (mp.pi * (1 + z * z))


def laplace(z):
    tail = mp.exp(-abs(z)) / 2
    return (tail, 1 - tail, tail) if z < 0 else (1 - tail, tail, tail)


def gamma(x, a, rate=1):
    y = x * rate
    kernel = mp.exp(a * mp.log(y) - y - mp.loggamma(a))
    if y < a + 40 + 10 * mp.sqrt(a):
        with mp.extradps(30):
            below = mp.exp(a * mp.log(y) - y - mp.loggamma(a + 1))
            below *= mp.hyp1f1(1, a + 1, y, maxterms=10**6)
            return below, 1 - below, kernel / x
    fraction = 0  # Legendre's continued fraction, which is fast this far above the mean
    for n in range(100, 0, -1):
        fraction = n * (n - a) / (y + 2 * n + 1 - a - fraction)
    above = kernel / (y + 1 - a - fraction)
    return 1 - above, above, kernel / x


def beta(x, a, b, rest=None):
    rest = 1 - x if rest is None else rest
    if x * (a + b + 2) > a + 1:
        return flipped(beta(rest, b, a, x))
    kernel = x**a * rest**b / mp.beta(a, b)
    fraction = 0  # DLMF 8.17.22
    for m in range(120, -1, -1):
        fraction = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2)) / (1 + fraction)
        fraction = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)) / (1 + fraction)
    below = kernel / a / (1 + fraction)
    return below, 1 - below, kernel / (x * rest)


def student(x, df, loc=0, scale=1):
    z = (x - loc) / scale
    mode = 1 / (mp.sqrt(df) * mp.beta(df / 2, 0.5))
    density = mode * (1 + z * z / df) ** (-(df + 1) / 2) / scale
    if abs(z) < 5:
        half = z * mode * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -z * z / df)
        return 0.5 + half, 0.5 - half, density
    tail = beta(df / (df + z * z), df / 2, mp.mpf(0.5), z * z / (df + z * z))[0] / 2
    return (tail, 1 - tail, density) if z < 0 else (1 - tail, tail, density)


def affine_weibull(x, k, loc, scale):
    law = scaled(weibull((x - loc) / scale, 1, k), 1 / abs(scale))
    return law if scale > 0 else flipped(law)


def truncated(law, x, low, high):
    def mass(start, stop):
        return stop[0] - start[0] if start[0] < 0.5 else start[1] - stop[1]

    with mp.extradps(40):
        start, point, stop = law(low), law(x), (1, 0) if high is None else law(high)
        total = mass(start, stop)
        return mass(start, point) / total, mass(point, stop) / total, point[2] / total


def power_law(x, alpha, low, high):
    def mass(start, stop):
        with mp.extradps(60):
            power = 1 + alpha
            return (stop**power - start**power) / power if power else mp.log(stop / start)

    return (
        mass(low, x) / mass(low, high),
        mass(x, high) / mass(low, high),
        x**alpha / mass(low, high),
    )


def mixture(weight, first, second):
    return [weight * a + (1 - weight) * b for a, b in zip(first, second, strict=True)]


def two_weights(weight):
    return dist.Categorical(jnp.stack([weight, 1 - weight]))


def gamma_cases():
    rng = np.random.default_rng(0)
    shapes = [1e-3, 0.05, 1.0, 2.0, 11.9, 12.1, 300.0]
    cases = [(x, a, 2.0) for a in shapes for x in (1e-100, a / 2, (a + 0.26) / 2, a + 1, 1e4)]
    cases += [(1e6 + 1e3 * z, 1e6, 1.0) for z in (-40, -1, 0, 2, 40)] + [(1e30, 2.5, 1.0)]
    return cases + [(rng.gamma(a + 0.3), a, 1.0) for a in 10 ** rng.uniform(-3, 3, 20)]


def student_cases():
    rng = np.random.default_rng(1)
    cases = [(z, df, 0.0, 1.0) for df in (0.1, 2.0, 1e6) for z in (0, -1e-9, 1.7, -40, 1e3, 1e60)]
    return cases + [(rng.normal(0, 5), df, 0.5, 2.0) for df in 10 ** rng.uniform(-1, 3, 8)]


def beta_cases():
    shapes = [(0.01, 0.02), (1.0, 1.0), (0.04, 1.3), (3.0, 40.0), (500.0, 0.3)]
    return [(x, a, b) for a, b in shapes for x in (1e-50, 0.1, 0.5, 0.999)] + [(0.41, 2e3, 3e3)]


REAL = [(0.5 + 2 * z, 0.5, 2.0) for z in (-1000, -40, -10.1, -9.9, -1, 0, 0.3, 6, 40, 1000)]
HEAVY = [*REAL, (1e100, 0.5, 2.0), (-3e8, 0.5, 2.0)]
POSITIVE = [1e-100, 1e-9, 0.01, 0.9, 2.0, 30.0, 1e3]
OFF_CENTRE = [case for case in REAL if case[0] != case[1]]

# name: (margin from parameters, oracle, cases as (value, *parameters))
FAMILIES = {
    "weibull": (
        dist.Weibull,
        weibull,
        [(x, 2.0, k) for x in [*POSITIVE, 1e20] for k in (0.3, 1.0, 4.0)],
    ),
    "exponential": (
        dist.Exponential,
        lambda x, rate: from_hazard(rate * x, rate),
        [(x, 3.0) for x in POSITIVE],
    ),
    "gompertz": (
        dist.Gompertz,
        lambda x, c, r: from_hazard(c * mp.expm1(r * x), c * r * mp.exp(r * x)),
        [(x, c, 0.1) for x in POSITIVE for c in (1e-4, 2.0)],
    ),
    "normal": (dist.Normal, normal, REAL),
    "log_normal": (
        dist.LogNormal,
        lambda x, loc, scale: scaled(normal(mp.log(x), loc, scale), 1 / x),
        [(x, 0.4, 0.25) for x in [*POSITIVE, 1e100]],
    ),
    "logistic": (dist.Logistic, lambda x, m, s: scaled(logistic((x - m) / s), 1 / s), REAL),
    "gamma": (dist.Gamma, gamma, gamma_cases()),
    "inverse_gamma": (
        dist.InverseGamma,
        lambda x, a, rate: flipped(gamma(1 / x, a, rate), x**-2),
        [(x, 3.0, 2.0) for x in (1e-4, 0.7, 1e40)],
    ),
    "power_law": (
        dist.DoublyTruncatedPowerLaw,
        power_law,
        [(x, alpha, 1.0, 4.0) for x in (1 + 1e-9, 2.5, 4 - 1e-9) for alpha in (-2.0, -1.0, 3.0)],
    ),
    "student": (dist.StudentT, student, student_cases()),
    "beta": (dist.Beta, beta, beta_cases()),
    "uniform": (
        dist.Uniform,
        lambda x, a, b: ((x - a) / (b - a), (b - x) / (b - a), 1 / (b - a)),
        [(1e-5, 0.0, 1.0), (0.5, 0.0, 1.0), (-1e-5, -3.0, 0.0), (3 - 1e-9, -1.0, 3.0)],
    ),
    "cauchy": (dist.Cauchy, lambda x, m, s: scaled(cauchy((x - m) / s), 1 / s), HEAVY),
    "laplace": (dist.Laplace, lambda x, m, s: scaled(laplace((x - m) / s), 1 / s), OFF_CENTRE),
    "soft_laplace": (
        dist.SoftLaplace,
        lambda x, m, s: arctangent(mp.exp((x - m) / s), mp.exp((x - m) / s) / s),
        REAL,
    ),
    "gumbel": (
        dist.Gumbel,
        lambda x, m, s: flipped(from_hazard(mp.exp((m - x) / s), mp.exp((m - x) / s) / s)),
        REAL[1:],
    ),
    "half_normal": (dist.HalfNormal, half_normal, [(x, 2.0) for x in POSITIVE]),
    "half_cauchy": (
        dist.HalfCauchy,
        lambda x, s: arctangent(x / s, 1 / s),
        [(x, 2.0) for x in [*POSITIVE, 1e100]],
    ),
    "levy": (
        dist.Levy,
        lambda x, m, s: flipped(half_normal(mp.sqrt(s / (x - m))), mp.sqrt(s / (x - m) ** 3) / 2),
        [(x, 0.0, 2.0) for x in (1e-3, 1.0, 30.0, 1e50)],
    ),
    "kumaraswamy": (
        dist.Kumaraswamy,
        lambda x, a, b: from_hazard(-b * mp.log1p(-(x**a)), a * b * x ** (a - 1) / (1 - x**a)),
        [(x, 5.0, 0.7) for x in (1e-100, 0.3, 1 - 1e-9)],
    ),
    "dagum": (
        dist.Dagum,
        lambda x, p, a, b: flipped(
            from_hazard(p * mp.log1p((b / x) ** a), p * a / x / (1 + (x / b) ** a))
        ),
        [(x, 0.6, 5.0, 2.0) for x in [*POSITIVE, 1e100]],
    ),
    "pareto": (
        dist.Pareto,
        lambda x, s, a: from_hazard(a * mp.log(x / s), a / x),
        [(x, 2.0, 5.0) for x in (2.01, 7.0, 1e100)],
    ),
    "log_logistic": (
        lambda s, k: dist.TransformedDistribution(
            dist.Logistic(), [AffineTransform(jnp.log(s), 1 / k), ExpTransform()]
        ),
        lambda x, s, k: scaled(logistic(k * mp.log(x / s)), k / x),
        [(x, 2.0, 5.0) for x in [*POSITIVE, 1e100]],
    ),
    "traced_sign": (
        lambda k, m, s: dist.TransformedDistribution(dist.Weibull(1.0, k), AffineTransform(m, s)),
        affine_weibull,
        [(s * x, 4.0, 0.0, s) for x in (0.01, 1.0, 30.0) for s in (-2.0, 2.0)],
    ),
    "mixture": (
        lambda w, a, b: dist.MixtureSameFamily(two_weights(w), dist.Normal(jnp.stack([a, b]))),
        lambda x, w, a, b: mixture(w, normal(x, a), normal(x, b)),
        [(x, 0.3, -1.0, 2.0) for x in (-50.0, 0.0, 3.0, 50.0)],
    ),
    "mixed_supports": (
        lambda w, k, s: dist.MixtureGeneral(
            two_weights(w), [dist.Weibull(1.0, k), dist.Normal(0.0, s)], support=constraints.real
        ),
        lambda x, w, k, s: mixture(w, weibull(x, 1, k) if x > 0 else (0, 1, 0), normal(x, 0, s)),
        [(x, 0.3, 1.5, 2.0) for x in (-90.0, -1.0, 0.5, 90.0)],
    ),
    "left_truncated": (
        lambda m: dist.TruncatedNormal(m, 1.0, low=0.0),
        lambda x, m: truncated(lambda at: normal(at, m), x, 0, None),
        [(x, m) for x in (1e-20, 1e-5, 0.1, 50.0) for m in (-40.0, 1.0)],
    ),
    "truncated": (
        lambda s, a, b: dist.TwoSidedTruncatedDistribution(dist.Logistic(0.0, s), a, b),
        lambda x, s, a, b: truncated(lambda at: scaled(logistic(at / s), 1 / s), x, a, b),
        [(0.5, 2.0, -1.0, 3.0), (901.0, 1.0, 900.0, 903.0), (-1e-7, 1.0, -2.0, 0.0)],
    ),
}
QUICK = {"weibull", "normal", "gamma", "traced_sign"}
# Hessians are slow to compile, so the other laws stop at the gradient.
WITH_HESSIAN = QUICK | {"exponential", "gompertz", "logistic", "student", "uniform"}


def run_once(function, *args):
    """Compiling is nearly all of the cost here, so spare LLVM its optimisations."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*args)


def fields(margin, value):
    """log and loglog of the CDF, the same of the survival function, and the log density."""
    levels = [tail_level(margin, value, survival=side) for side in (False, True)]
    return jnp.stack([*levels[0], *levels[1], log_density(margin, value)])


def exact_fields(oracle, point):
    below, above, density = oracle(*point)
    logs = [mp.log(u) if u < 0.5 else mp.log1p(-v) for u, v in ((below, above), (above, below))]
    return np.array([logs[0], mp.log(-logs[0]), logs[1], mp.log(-logs[1]), mp.log(density)])


def exact_derivatives(oracle, case):
    """The fields with their gradients and Hessians, by central differences at 110 digits."""
    with mp.workdps(110):
        steps = [mp.mpf(10) ** -25 * (abs(at) or 1) for at in case]

        def shifted(*axes, by=1):
            moves = [by * axes.count(i) * step for i, step in enumerate(steps)]
            return exact_fields(oracle, [at + move for at, move in zip(case, moves, strict=True)])

        centre, axes = shifted(), range(len(case))
        ups, downs = [shifted(i) for i in axes], [shifted(i, by=-1) for i in axes]
        bends = [up + down - 2 * centre for up, down in zip(ups, downs, strict=True)]
        gradient = [(ups[i] - downs[i]) / (2 * steps[i]) for i in axes]
        hessian = [[bends[i] / steps[i] ** 2 for _ in axes] for i in axes]
        for i, j in itertools.combinations(axes, 2):
            cross = shifted(i, j) + shifted(i, j, by=-1) - 2 * centre - bends[i] - bends[j]
            hessian[i][j] = hessian[j][i] = cross / (2 * steps[i] * steps[j])
        return centre.astype(float), np.array(gradient, float).T, np.array(hessian, float).T


def errors(name):
    """The errors of the values, gradients and Hessians, for each case and field."""
    build, oracle, cases = FAMILIES[name]

    def value(point):
        result = fields(build(*point[1:]), point[0])
        return result, result

    def gradient(point):
        slopes, result = jax.jacrev(value, has_aux=True)(point)
        return slopes, (slopes, result)

    hessian = jax.jacfwd(gradient, has_aux=True) if name in WITH_HESSIAN else gradient
    second, (first, got) = run_once(jax.vmap(hessian), np.array(cases))
    exact = [exact_derivatives(oracle, case) for case in cases]
    want, want_first, want_second = (np.array(part) for part in zip(*exact, strict=True))

    # log u is judged relatively. The other two are logs of what matters, so absolutely near 0.
    floor = np.array([1e-290, 1, 1e-290, 1, 1])
    value_error = abs(got - want) / np.maximum(abs(want), floor)
    # Derivatives are put in units of each argument, and judged beside the largest of their kind.
    unit = np.array([[abs(at) or 1 for at in case] for case in cases])[:, None]
    area = unit[..., None] * unit[..., None, :]
    size = np.maximum(abs(want_first * unit).max(-1), 1e-3 * np.minimum(abs(want), 1) + 1e-290)
    first_error = abs((first - want_first) * unit).max(-1) / size
    if name not in WITH_HESSIAN:
        return value_error, first_error
    size = np.maximum(abs(want_second * area).max((-2, -1)), size)
    return value_error, first_error, abs((second - want_second) * area).max((-2, -1)) / size


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name in QUICK)) for name in FAMILIES]
)
def test_values_and_derivatives_match_mpmath(name):
    for error, tolerance in zip(errors(name), (3e-12, 1e-10, 1e-9), strict=False):
        worst = np.unravel_index(np.argmax(error), error.shape)
        assert error[worst] < tolerance, (FAMILIES[name][2][worst[0]], worst[1])


@pytest.mark.parametrize("name", ["weibull", "normal", "gamma", "student"])
def test_float32_holds_on_moderate_input(name):
    build, oracle, cases = FAMILIES[name]
    cases = np.float32([case for case in cases if 1e-3 < abs(case[0]) < 50 and case[1] > 0.04])
    with jax.enable_x64(False):
        got = run_once(lambda columns: fields(build(*columns[1:]), columns[0]), cases.T)
    with mp.workdps(30):
        want = [exact_fields(oracle, [mp.mpf(float(at)) for at in case]) for case in cases]
    assert got.dtype == np.float32
    assert_allclose(got.T, np.array(want, float), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("copies", [1, 200], ids=["few dfs", "a df for each of many cells"])
def test_student_tails_hold_for_any_df(copies):
    rng = np.random.default_rng(2)
    df, z = 10 ** rng.uniform(-4, 7, 100), 10 ** rng.uniform(-2, 2, 100)
    got = run_once(
        lambda df, z: tail_level(dist.StudentT(df), z, survival=True).log,
        *np.tile([df, z], copies),
    )
    with mp.workdps(40):
        want = [float(mp.log(student(*map(mp.mpf, case))[1])) for case in zip(z, df, strict=True)]
    assert_allclose(got, np.tile(want, copies), rtol=5e-14)


@pytest.mark.quick
def test_a_hazard_beyond_the_range_of_floats_keeps_its_log():
    level = tail_level(dist.Weibull(1.0, 4.0), np.array([1e-100, 1e100]), survival=True)
    assert_allclose(level.loglog, np.array([-400, 400]) * math.log(10), rtol=1e-15)


@pytest.mark.quick
def test_results_have_the_batch_shape_and_integers_are_welcome():
    margin = dist.Exponential(np.array([1, 2])).expand([3, 2])
    assert_allclose(tail_level(margin, 2, survival=True).log, np.tile([-2.0, -4.0], (3, 1)))
    assert log_density(margin, np.ones((4, 1, 1), int)).shape == (4, 3, 2)


def test_a_batch_may_mix_directions():
    margin = dist.TransformedDistribution(dist.Exponential(), PowerTransform(np.array([1.0, -1.0])))
    assert_allclose(tail_level(margin, 1e-20, survival=False).log, [math.log(1e-20), -1e20])


def test_a_power_law_may_start_at_zero():
    level = tail_level(dist.DoublyTruncatedPowerLaw(2.0, 0.0, 2.0), 1e-20, survival=False)
    assert_allclose(level.log, 3 * math.log(0.5e-20))


def test_laplace_has_its_slope_at_the_kink():
    slope = jax.grad(lambda x: tail_level(dist.Laplace(), x, survival=False).log)
    assert_allclose(slope(0.0), 1.0)


def test_a_truncated_gamma_matches_mpmath():
    def oracle(x, low):
        return truncated(lambda at: gamma(at, 2.5) if at else (0, 1), x, low, None)

    cases = [(1 + 1e-9, 1.0), (2.0, 1.0), (902.0, 900.0), (0.5, 0.0)]
    with mp.workdps(50):
        want = [exact_fields(oracle, [mp.mpf(at) for at in case]) for case in cases]
    got = run_once(
        lambda x, low: fields(dist.LeftTruncatedGamma(dist.Gamma(2.5), low), x), *np.array(cases).T
    )
    assert_allclose(got.T, np.array(want, float), rtol=3e-12)


def test_a_vanishing_gamma_shape_gives_nan_not_noise():
    assert np.isnan(tail_level(dist.Gamma(1e-14), 0.1, survival=True)).all()


class OwnSurvival(dist.Normal):
    """Logistic, so neither Normal's formula nor the `log_cdf` it inherits may be used."""

    def log_prob(self, value):
        return dist.Logistic().log_prob(value)

    def log_survival(self, value):
        return jax.nn.log_sigmoid(-value)


class OwnLogCdf(dist.Distribution):
    support = constraints.real
    log_prob = OwnSurvival.log_prob

    def log_cdf(self, value):
        return jax.nn.log_sigmoid(value)


class OwnBoth(OwnSurvival):
    log_cdf = OwnLogCdf.log_cdf


class OwnCdf(dist.Normal):
    log_prob = OwnSurvival.log_prob

    def cdf(self, value):
        return jax.nn.sigmoid(value)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("own", "reach"), [(OwnSurvival, 600), (OwnLogCdf, 600), (OwnBoth, 5000), (OwnCdf, 5)]
)
def test_a_users_own_methods_are_honoured(own, reach):
    values = np.array([-reach, -1.0, 0.0, 2.0, reach])
    assert_allclose(fields(own(), values), fields(dist.Logistic(), values), rtol=1e-12)


def test_a_bare_cdf_gives_nan_where_its_digits_are_gone():
    level = tail_level(OwnCdf(), np.array([-30.0, -21.0, 21.0, 30.0, 50.0]), survival=True)
    assert_allclose(level.log, [np.nan, -math.exp(-21), -21, np.nan, np.nan], rtol=1e-6)


def test_a_new_density_does_not_get_its_parents_tails():
    class OnlyDensity(dist.Normal):
        log_prob = OwnSurvival.log_prob

    with pytest.raises(ValueError, match="overrides log_prob"):
        tail_level(OnlyDensity(), 1.0, survival=True)
