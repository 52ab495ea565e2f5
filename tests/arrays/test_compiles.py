"""Nothing is compiled twice for the same shapes. A program that is kept cannot leak, either."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIRunResult

import numpyro_nac as nac
from numpyro_nac.likelihood.intervals.corners import padded_groups

TREE = nac.Tree([0, [1, 2]])
PAIR = nac.Tree([0, 1])
ROWS = 12


@contextlib.contextmanager
def compiles():
    """The names of the programs that XLA compiles meanwhile."""
    names = []

    def note(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def assert_compiles_once(call):
    """``call(rng)`` makes new values of the same shapes."""
    call(np.random.default_rng(0))
    with compiles() as names:
        call(np.random.default_rng(1))
    assert names == []


def test_a_new_program_is_noticed():
    with compiles() as names:
        jax.jit(lambda x: x + 1)(np.zeros(2))
    assert len(names) == 1


class Power(nac.Generator):
    arg_constraints = {"theta": dist.constraints.positive}

    def psi(self, t):
        return (1 + t) ** (-1 / self.theta)


class Lomax(dist.Distribution):
    """A user's margin, which would not survive being flattened."""

    support = dist.constraints.positive

    def __init__(self, power):
        self.power = power
        super().__init__()

    def log_prob(self, value):
        return jnp.log(self.power) - (self.power + 1) * jnp.log1p(value)

    def log_survival(self, value):
        return -self.power * jnp.log1p(value)


def _key(rng):
    return jax.random.key(rng.integers(100))


def _thetas(rng, tree=TREE):
    return 1.0 + np.sort(rng.random(tree.num_nodes))


def _times(rng, tree=TREE):
    return rng.uniform(0.2, 2.0, (ROWS, tree.dim))


def _joint(rng, margin=dist.Exponential, tree=TREE, **masks):
    masks = masks or {"right_censored": rng.random((ROWS, tree.dim)) < 0.4}
    generator, margins = nac.Clayton(_thetas(rng, tree)), margin(rng.uniform(1, 2))
    return nac.NestedArchimedean(tree, generator, margins, survival=True, **masks)


METHODS = {
    "log_prob": lambda d, rng: d.log_prob(_times(rng, PAIR)),
    "log_cdf": lambda d, rng: d.log_cdf(_times(rng, PAIR)),
    "log_survival": lambda d, rng: d.log_survival(_times(rng, PAIR)),
    "sample": lambda d, rng: d.sample(_key(rng)),
    "sample_conditional": lambda d, rng: d.sample_conditional(_key(rng), _times(rng, PAIR)),
    "rosenblatt": lambda d, rng: d.rosenblatt(_times(rng, PAIR)),
    "kendall_tau": lambda d, rng: d.kendall_tau(),
    "tail_dependence": lambda d, rng: d.tail_dependence(),
}


# The search for a quantile is the one program that has to close over a user's margin.
@pytest.mark.parametrize(
    ("method", "margin"),
    [(method, dist.HalfCauchy) for method in METHODS]
    + [(method, Lomax) for method in ("log_prob", "log_survival", "rosenblatt")],
)
def test_a_method_compiles_once(method, margin):
    assert_compiles_once(lambda rng: METHODS[method](_joint(rng, margin, PAIR), rng))


def test_a_gradient_outside_jit_compiles_once():
    def call(rng):
        def total(theta, rate):
            joint = nac.NestedArchimedean(PAIR, nac.Clayton(theta), dist.Exponential(rate))
            return joint.log_prob(_times(rng, PAIR)).sum()

        jax.grad(total, (0, 1))(_thetas(rng, PAIR), rng.uniform(1, 2))

    assert_compiles_once(call)


@pytest.mark.parametrize("side", ["left", "interval"])
def test_changing_two_sided_masks_share_their_programs(side):
    def log_prob(rng):
        mask, times = rng.random((ROWS, 2)) < rng.uniform(0.2, 0.6), _times(rng, PAIR)
        mask[0], mask[1] = True, False
        masks = {f"{side}_censored": mask} | ({"upper": times + 1} if side == "interval" else {})
        _joint(rng, tree=PAIR, **masks).log_prob(times)

    assert_compiles_once(lambda rng: [log_prob(rng) for _ in range(5)])


def test_drawing_within_intervals_compiles_once():
    def call(rng):
        times = _times(rng, PAIR)
        joint = _joint(rng, tree=PAIR, interval_censored=np.array([True, False]), upper=times + 1)
        joint.sample_conditional(_key(rng), times)

    assert_compiles_once(call)


def test_many_rows_of_changing_masks_need_few_programs():
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(200):
        counts = (rng.random((5000, 8)) < 0.2).sum(axis=1)
        groups = padded_groups(counts, 8)
        shapes.add(tuple((count, len(rows)) for count, rows in groups.items()))
        assert all((counts[rows] <= count).all() for count, rows in groups.items())
        assert len(np.unique(np.concatenate(list(groups.values())))) == len(counts)
        assert sum(len(rows) << count for count, rows in groups.items()) < 1.4 * sum(2**counts)
    assert len(shapes) <= 8


FAMILIES = [
    *(nac.AMH, nac.Clayton, nac.Frank, nac.Gumbel, nac.InverseGaussian, nac.Joe),
    *(nac.Nelsen9, nac.Nelsen12, nac.Nelsen13, nac.Nelsen17),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_generator_compiles_once(family):
    def call(rng):
        tau = {nac.AMH: 0.2, nac.Nelsen9: -0.2}.get(family, 0.35) + rng.uniform(0, 0.05)
        generator = family.from_tau(tau)
        generator.psi(generator.psi_inverse(rng.random()))
        generator.kendall_tau(), generator.tail_dependence()

    assert_compiles_once(call)


def test_a_formula_compiles_once():
    assert_compiles_once(lambda rng: Power(rng.uniform(1, 2)).psi_inverse(rng.random()))


@pytest.mark.parametrize("families", [(nac.Clayton, nac.Clayton), (nac.AMH, nac.Gumbel)])
def test_check_nesting_compiles_once(families):
    def call(rng):
        parent, child = families
        nac.check_nesting(TREE, [parent(rng.uniform(0.1, 0.5)), child(rng.uniform(2, 3))])

    assert_compiles_once(call)


@pytest.mark.parametrize("family", [nac.Clayton, nac.Frank, nac.BB1])
def test_the_prior_and_its_transform_compile_once(family):
    def call(rng):
        prior, transform = nac.nesting_prior(TREE, family), nac.NestingTransform(TREE, family)
        theta = prior.sample(_key(rng))
        prior.log_prob(theta)
        free = transform.inv(theta)
        transform.log_abs_det_jacobian(free, transform(free))

    assert_compiles_once(call)


def test_the_transform_does_not_grow_with_the_depth():
    def size(depth):
        spec = [0, 1]
        for column in range(2, depth + 1):
            spec = [spec, column]
        transform = nac.NestingTransform(nac.Tree(spec), nac.Clayton)
        return len(jax.make_jaxpr(transform)(np.zeros(depth)).eqns)

    assert size(20) == size(40)


def _model(time, event):
    theta = numpyro.sample("theta", nac.nesting_prior(PAIR, nac.Clayton))
    margins = dist.Exponential(numpyro.sample("rate", dist.LogNormal()))
    masks = {"right_censored": ~event}
    joint = nac.NestedArchimedean(PAIR, nac.Clayton(theta), margins, survival=True, **masks)
    with numpyro.plate("row", len(time)):
        numpyro.sample("time", joint, obs=time)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return rng.exponential(size=(40, 2)) * rng.exponential(size=(40, 1)), rng.random((40, 2)) < 0.8


@pytest.fixture
def kernels(tmp_path):
    """A function that counts the compiled programs which hold the likelihood's kernel."""
    previous = jax.config.read("jax_dump_ir_to")
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield lambda: sum("@_log_derivative" in path.read_text() for path in tmp_path.glob("*.mlir"))
    jax.config.update("jax_dump_ir_to", previous)


@pytest.mark.slow
def test_fit_mle_compiles_the_likelihood_once(data, kernels):
    nac.fit_mle(_model, *data)
    assert kernels() == 1


def test_to_arviz_compiles_the_likelihood_once(data, kernels):
    def guide(*_):
        numpyro.sample("theta", dist.LogNormal(np.zeros(1)).to_event(1))
        numpyro.sample("rate", dist.LogNormal())

    fit = SVI(_model, guide, numpyro.optim.Adam(0.1), Trace_ELBO()), SVIRunResult({}, None, None)
    nac.to_arviz(fit, *data, num_samples=150, log_likelihood=False)
    assert kernels() == 0
    nac.to_arviz(fit, *data, num_samples=150)
    assert kernels() == 1


@pytest.mark.parametrize("plot", nac.plots.__all__)
def test_a_plot_compiles_the_likelihood_only_if_it_conditions(plot, data, kernels):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    draws = {"theta": np.linspace(1, 2, 40)[:, None], "rate": np.ones(40)}
    options = {"row": int(np.argmin(data[1].all(axis=1)))} if plot == "patient" else {}
    getattr(nac.plots, plot)((_model, draws), *data, ax=figure.subplots(), **options)
    assert kernels() == (plot in ("residuals", "patient"))
