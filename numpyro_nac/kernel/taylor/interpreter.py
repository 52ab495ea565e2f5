"""Run a user's formula on Taylor series, by interpreting its jaxpr one equation at a time.

Each variable of the jaxpr holds a ``Taylor`` series, a ``Number`` (a value with extra digits) or a
plain array. The formula's own variable is called t. The tables at the end say which of JAX's
primitives have a rule, and of what kind.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.typing import ArrayLike

from numpyro_nac.kernel.polynomial import pad, resize
from numpyro_nac.kernel.taylor import algebra, numbers
from numpyro_nac.kernel.taylor.algebra import Taylor, exp, from_slope, log, power
from numpyro_nac.kernel.taylor.numbers import Number
from numpyro_nac.numerics.rounding import add_noise

# A scan is unrolled, so a longer one would be slow to compile.
_MOST_SCAN_STEPS = 64

_Value = TypeVar("_Value", Taylor, Number)


class UnsupportedOperationError(NotImplementedError):
    """A formula uses an operation that has no Taylor rule. The argument is the operation's name."""


class Mode(NamedTuple):
    """The disturbances to apply while a formula is run. By default there are none."""

    is_noisy: bool = False
    """Whether to add noise to each operation, to estimate rounding error; see
    ``numerics.rounding``.
    """
    shift: Array | None = None
    """A number to add to each exponential that has no other inside it. ``expand_log``
    differentiates in it.
    """


def run(function: Callable[..., Array], t: _Value, mode: Mode, *args: Any) -> _Value:
    """Evaluate ``function(t, *args)`` on a series or a ``Number`` t, and return the same kind.

    The other arguments are pytrees of plain arrays.
    """
    closed = jax.make_jaxpr(function)(t.value, *args)
    (result,) = _run(closed, [t, *jax.tree.leaves(args)], mode)
    return t.constant(result) if isinstance(t, Taylor) else _number(result)


def _run(closed: Any, inputs: Sequence[Any], mode: Mode) -> list[Any]:
    """Interpret a jaxpr, closed or not, on series, numbers or arrays, and return its outputs."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else known[variable]

    for equation in jaxpr.eqns:
        outputs = _apply(jaxpr, equation, [read(v) for v in equation.invars], mode)
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(v) for v in jaxpr.outvars]


def _apply(jaxpr: Jaxpr, equation: Any, inputs: list[Any], mode: Mode) -> list[Any]:
    """Evaluate one equation of a jaxpr, and return its outputs.

    A nested call is interpreted in turn. Any other equation goes to the rules for series if one of
    its inputs is a series, and otherwise to those for numbers.
    """
    name, params = equation.primitive.name, equation.params
    moving = [x for x in inputs if isinstance(x, Taylor)]
    # On numbers, a custom_jvp is called as it is, because its body may have a kink that its rule
    # does not.
    if name in _CALLS and (
        moving or (name != "custom_jvp_call" and any(map(_depends_on_t, inputs)))
    ):
        return _run(params.get("call_jaxpr", params.get("jaxpr")), inputs, mode)
    if name == "convert_element_type" and params["new_dtype"] == equation.invars[0].aval.dtype:
        return inputs
    if not moving:
        return _apply_to_numbers(jaxpr, equation, inputs, mode)
    outputs = _apply_to_series(jaxpr, equation, inputs, mode)
    return [_finish(name, x, inputs, mode) if isinstance(x, Taylor) else x for x in outputs]


def _apply_to_numbers(jaxpr: Jaxpr, equation: Any, inputs: list[Any], mode: Mode) -> list[Any]:
    """Evaluate an equation that has no series among its inputs, and return its outputs.

    It uses the accurate arithmetic of ``numbers`` where that has a rule, and JAX's own operation
    elsewhere. Noise is added if the mode asks for it.
    """
    name, depends_on_t = equation.primitive.name, any(map(_depends_on_t, inputs))
    is_real = [jnp.issubdtype(v.aval.dtype, jnp.floating) for v in equation.outvars]
    has_split = name in ("exp", "expm1") or any(isinstance(x, Number) for x in inputs)
    # A power's rule has no derivative at 0, where a parameter may well be.
    has_rule = name in numbers.RULES and (depends_on_t or name not in ("pow", "sqrt", "rsqrt"))
    if has_rule and has_split and all(is_real):
        outputs = [numbers.RULES[name](*map(_number, inputs))]
    else:
        outputs = _evaluate(jaxpr, equation, *map(_value, inputs))

    def finish(x: Number | Array) -> Number | Array:
        number = replace(_number(x), depends_on_t=depends_on_t)
        number = number.with_noise() if mode.is_noisy and name not in _EXACT else number
        return number if depends_on_t or isinstance(x, Number) else number.value

    return [finish(x) if real else x for x, real in zip(outputs, is_real, strict=True)]


def _finish(name: str, result: Taylor, inputs: list[Any], mode: Mode) -> Taylor:
    """Complete the series that the operation ``name`` has just returned.

    Its constant term is recomputed by the more accurate arithmetic of ``numbers``, and its
    ``source`` is recorded. Then the mode's shift and noise are applied.
    """
    first, *others = (x for x in inputs if isinstance(x, Taylor))
    source = first.source if all(x.source is first.source for x in others) else None
    number = numbers.RULES[name](*map(_number, inputs)) if name in numbers.RULES else None
    if number is not None and name in ("exp", "expm1") and source is None:
        source = first
        if mode.shift is not None:
            result, number = result + mode.shift, Number(number.rest + mode.shift, number.integer)
    if mode.is_noisy and name not in _EXACT:
        result = replace(result, terms=add_noise(result.terms), number=None)
        number = number and replace(number, depends_on_t=True).with_noise()
    return replace(result.with_number(number) if number else result, source=source)


def _apply_to_series(jaxpr: Jaxpr, equation: Any, inputs: list[Any], mode: Mode) -> list[Any]:
    """Evaluate an equation that has a series among its inputs, by its primitive's Taylor rule.

    It returns the equation's outputs, or raises ``UnsupportedOperationError`` if there is no rule.
    """
    name, params = equation.primitive.name, equation.params
    evaluate = partial(_evaluate, jaxpr, equation)
    if name in _PIECEWISE_CONSTANT or not any(
        jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in equation.outvars
    ):
        return evaluate(*map(_value, inputs))
    inputs = [x.value if isinstance(x, Number) else x for x in inputs]
    moving = [x for x in inputs if isinstance(x, Taylor)]
    if name == "cond":
        outcomes = [_run(branch, inputs[1:], mode) for branch in params["branches"]]
        return [_select(inputs[0], *choices) for choices in zip(*outcomes, strict=True)]
    if name == "scan":
        return _unroll(equation, inputs, mode)
    if name == "integer_pow":
        return [algebra.integer_power(inputs[0], params["y"])]
    if name == "pow" and not isinstance(inputs[1], Taylor):
        return [power(*inputs)]
    if name == "dot_general" and len(moving) == 2:
        return [_bilinear(evaluate, *inputs)]
    if name == "reduce_prod":
        return [_product(inputs[0], params["axes"])]
    if name in _RULES:
        return [_RULES[name](*map(moving[0].constant, inputs))]
    if name in _PIECEWISE_LINEAR:
        return _linear(evaluate, inputs)
    raise UnsupportedOperationError(name)


def _evaluate(jaxpr: Jaxpr, equation: JaxprEqn, *inputs: Any) -> list[Any]:
    """Evaluate one equation on plain arrays as JAX would, keeping any custom derivative."""
    given = {
        v: x for v, x in zip(equation.invars, inputs, strict=True) if not isinstance(v, Literal)
    }
    if equation.primitive.name not in _CALLS:
        outputs = equation.primitive.bind(*inputs, **equation.params)
        return outputs if equation.primitive.multiple_results else [outputs]
    alone = jaxpr.replace(
        constvars=[],
        invars=list(given),
        outvars=equation.outvars,
        eqns=[equation],
        debug_info=jaxpr.debug_info._replace(arg_names=None, result_paths=None),
        **({"consts": []} if hasattr(jaxpr, "consts") else {}),
    )
    return jaxpr_as_fun(ClosedJaxpr(alone, []))(*given.values())


def _unroll(equation: Any, inputs: list[Any], mode: Mode) -> list[Any]:
    """Interpret a ``scan`` equation one step at a time, and return its carry and stacked outputs.

    A scan that is empty or too long to unroll raises ``UnsupportedOperationError``.
    """
    body, length = equation.params["jaxpr"], equation.params["length"]
    if not 0 < length <= _MOST_SCAN_STEPS:
        raise UnsupportedOperationError(f"scan of {length} steps")
    # JAX versions count the operands differently, but what is scanned always has one more axis.
    inner = getattr(body, "jaxpr", body)
    num_unscanned, num_carried = (
        sum(a.aval.ndim == b.aval.ndim for a, b in zip(*pair, strict=True))
        for pair in ((equation.invars, inner.invars), (equation.outvars, inner.outvars))
    )
    fixed, carried = (
        inputs[: num_unscanned - num_carried],
        inputs[num_unscanned - num_carried : num_unscanned],
    )
    results: list[Any] = [None] * length
    for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
        items = [_rearrange(itemgetter(step), x) for x in inputs[num_unscanned:]]
        outputs = _run(body, [*fixed, *carried, *items], mode)
        carried, results[step] = outputs[:num_carried], outputs[num_carried:]
    stacked = (_rearrange(lambda *xs: jnp.stack(xs), *xs) for xs in zip(*results, strict=True))
    return [*carried, *stacked]


def _value(x: Any) -> Any:
    """Return the plain array that is the value of a series, a ``Number`` or an array."""
    return x.value if isinstance(x, Taylor | Number) else x


def _depends_on_t(x: object) -> bool:
    """Return whether ``x`` is a ``Number`` that depends on the formula's variable."""
    return isinstance(x, Number) and x.depends_on_t


def _number(x: Taylor | Number | ArrayLike) -> Number:
    """Return the value of a series, a ``Number`` or an array as a ``Number``."""
    if isinstance(x, Taylor):
        return x.as_number()
    return x if isinstance(x, Number) else Number(jnp.asarray(x))


def _linear(function: Callable[..., list[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Apply a linear or piecewise linear function of arrays to inputs of which some are series.

    The constant terms go through the function itself, and each higher coefficient through its
    linearisation there. It returns the list of outputs, in which floats are series.
    """
    moving = {i: x for i, x in enumerate(inputs) if isinstance(x, Taylor)}
    order = next(iter(moving.values())).order
    terms = [x.coefficients() for x in moving.values()]
    size = max(2, *map(len, terms))

    def of_moving(*values: Array) -> list[Any]:
        replaced = dict(zip(moving, values, strict=True))
        return function(*(replaced.get(i, x) for i, x in enumerate(inputs)))

    values, higher = jax.vmap(partial(jax.jvp, of_moving), (None, 0), (None, 0))(
        [x[0] for x in terms], [resize(x, size)[1:] for x in terms]
    )
    return [
        value
        if rest.dtype == jax.dtypes.float0
        else Taylor(jnp.concatenate([value[None], rest]), order)
        for value, rest in zip(values, higher, strict=True)
    ]


def _bilinear(function: Callable[..., list[Any]], x: Taylor, y: Taylor) -> Taylor:
    """Apply a bilinear function, such as a matrix product, to two series, by Cauchy's product."""
    size, right = x.order + 1, resize(y.coefficients(), x.order + 1)

    def horner(total: Array, left: Array) -> tuple[Array, None]:
        return pad(total[:-1], 1, 0) + jax.vmap(lambda term: function(left, term)[0])(right), None

    zero = jnp.zeros((size, *function(x.value, y.value)[0].shape), right.dtype)
    return Taylor(lax.scan(horner, zero, x.coefficients(), reverse=True)[0], x.order)


def _product(x: Taylor, axes: Sequence[int]) -> Taylor:
    """Return the series of the product of an array's elements along ``axes``."""
    terms = jnp.moveaxis(x.coefficients(), [axis + 1 for axis in axes], range(len(axes)))
    factors = terms.reshape(-1, *terms.shape[len(axes) :])
    return reduce(Taylor.__mul__, (Taylor(factor, x.order) for factor in factors))


def _rearrange(function: Callable[..., Array], *inputs: Any) -> Any:
    """Apply a function that only selects or stacks elements to series, numbers or arrays.

    Its one result is a series if any input is, and otherwise a plain array.
    """
    inputs = tuple(x.value if isinstance(x, Number) else x for x in inputs)
    if any(isinstance(x, Taylor) for x in inputs):
        return _linear(lambda *values: [function(*values)], inputs)[0]
    return function(*inputs)


def _select(index: Array, *choices: Any) -> Any:
    """Choose among series or arrays by ``index``, element by element, as ``lax.select_n`` does."""
    return _rearrange(partial(lax.select_n, index), *choices)


def _sign(x: Taylor) -> Array:
    """Return the sign, 1 or -1, that a series has just beside its point of expansion.

    Where the value is 0 the slope decides, so that max and abs take the same side of a tie, as
    logaddexp needs.
    """
    value, slope = resize(x.coefficients(), 2)
    return jnp.where(jnp.where(value == 0, slope, value) < 0, -1.0, 1.0)


def _larger(x: Taylor, y: Taylor, sign: float = 1.0) -> Taylor:
    """Return the series of the maximum of x and y, or of their minimum if ``sign`` is -1."""
    x, y = x.align(y)
    return _select(sign * _sign(x - y) > 0, y, x)


def _cube_root(x: Taylor) -> Taylor:
    """Return the series of the real cube root of x, which may be negative."""
    return power(x * _sign(x), 1 / 3) * _sign(x)


def _gaussian(x: Taylor) -> Taylor:
    """Return the series of 2 exp(-x^2) / sqrt(pi), which is the derivative of erf."""
    return exp(-(x * x)) * (2 / math.sqrt(math.pi))


_RULES: dict[str, Callable[..., Taylor]] = {
    "add": Taylor.__add__,
    "add_any": Taylor.__add__,
    "sub": Taylor.__sub__,
    "neg": Taylor.__neg__,
    "mul": Taylor.__mul__,
    "div": Taylor.__truediv__,
    "abs": lambda x: x * _sign(x),
    "max": _larger,
    "min": partial(_larger, sign=-1.0),
    "square": lambda x: x * x,
    "polynomial": lambda x, *terms: reduce(lambda total, term: total * x + term, reversed(terms)),
    "sqrt": lambda x: power(x, 0.5),
    "rsqrt": lambda x: power(x, -0.5),
    "cbrt": _cube_root,
    "pow": lambda x, y: exp(y * log(x)),
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": algebra.expm1,
    "log": log,
    "log2": lambda x: log(x) / math.log(2),
    "log1p": algebra.log1p,
    "logistic": algebra.logistic,
    "tanh": lambda x: (algebra.logistic(x * 2.0) * 2.0).with_value(jnp.tanh(x.value)),
    "sinh": lambda x: ((exp(x) - exp(-x)) / 2.0).with_value(jnp.sinh(x.value)),
    "cosh": lambda x: (exp(x) + exp(-x)) / 2.0,
    "asinh": from_slope(jnp.arcsinh, lambda x: power(x * x + 1.0, -0.5)),
    "acosh": from_slope(jnp.arccosh, lambda x: power((x - 1.0) * (x + 1.0), -0.5)),
    "atanh": from_slope(jnp.arctanh, lambda x: power((-x + 1.0) * (x + 1.0), -1.0)),
    "atan": from_slope(jnp.arctan, lambda x: x.constant(1.0) / (x * x + 1.0)),
    "erf": from_slope(lax.erf, _gaussian),
    "erfc": from_slope(lax.erfc, lambda x: -_gaussian(x)),
}
_CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
}
_PIECEWISE_CONSTANT = {"sign", "stop_gradient"}
# These primitives only select or rearrange elements.
_COPIES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "pad", "tile", "copy"),
    *("concatenate", "stack", "unstack", "split", "slice", "dynamic_slice", "gather", "sort"),
    *("dynamic_update_slice", "scatter", "convert_element_type"),
    *("reduce_max", "reduce_min", "select_n", "clamp"),
}
_PIECEWISE_LINEAR = {*_COPIES, "scatter-add", "scatter_add", "reduce_sum", "cumsum", "dot_general"}
# These primitives make no rounding error of their own, so they get no noise.
_EXACT = {*_COPIES, *_PIECEWISE_CONSTANT, "neg", "abs", "max", "min", "cond", "scan"}
