"""Products of polynomials whose coefficients lie on the first axis of an array.

Convolution and correlation are JAX primitives here. Each is linear in both operands, and their
transposes are again convolutions and correlations, so a derivative of any order runs the same fast
loops. Differentiating the loops themselves would store every iteration and run several times
slower.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from numpyro_nac.kernel.shapes import Batched, Coefficients
from numpyro_nac.numerics.logspace import materialize

# A sum of up to this many terms is written out, and becomes one fused loop. Longer ones would be
# slow to compile.
MOST_UNROLLED = 16
# A longer sum is a loop that adds this many terms on each pass, so that it stores its total less
# often.
_STRIDE = 4


def convolve(a: Coefficients, b: Coefficients) -> Coefficients:
    """Multiply two polynomials: c[k] = sum_j a[j] b[k - j]. The other axes broadcast."""
    return _convolve_p.bind(*_align(a, b))


def correlate(a: Coefficients, c: Coefficients) -> Coefficients:
    """Return b[k] = sum_j a[j] c[k + j], for each k at which all of ``a`` fits inside ``c``.

    This is the transpose of multiplying by ``a``. The other axes broadcast.
    """
    return _correlate_p.bind(*_align(a, c))


def times(scalar: Batched, a: Coefficients | np.ndarray) -> Coefficients:
    """Multiply every coefficient of a polynomial by ``scalar``.

    The value is that of ``scalar * a``. The gradient is far faster, because the transpose of that
    broadcast would be XLA's slow sum over the first axis.
    """
    return convolve(scalar[None], jnp.asarray(a))


def resize(a: Coefficients, size: int) -> Coefficients:
    """Give a polynomial ``size`` coefficients, by dropping the highest or by appending zeros."""
    return a[:size] if len(a) >= size else pad(a, 0, size - len(a))


def pad(a: Coefficients, before: int, after: int, value: float = 0.0) -> Coefficients:
    """Extend the first axis with copies of ``value``, before and after the coefficients."""
    widths = [(before, after, 0)] + [(0, 0, 0)] * (a.ndim - 1)
    return lax.pad(a, jnp.asarray(value, a.dtype), widths)


def degrees(size: int, like: Batched) -> np.ndarray:
    """Return 0, 1, ..., size - 1 on a new first axis that broadcasts against ``like``."""
    return np.arange(size, dtype=like.dtype).reshape((size,) + (1,) * like.ndim)


def _align(a: Coefficients, b: Coefficients) -> list[Coefficients]:
    """Give two polynomials the same dtype and batch shape, as the primitives require."""
    shape, dtype = jnp.broadcast_shapes(a.shape[1:], b.shape[1:]), jnp.result_type(a, b)
    return [jnp.broadcast_to(x.astype(dtype), (len(x), *shape)) for x in (a, b)]


def _convolve_loop(a: Coefficients, b: Coefficients) -> Coefficients:
    """Implement ``convolve`` in ordinary JAX operations, for operands of the same batch shape."""
    short, long = sorted((a, b), key=len)

    if len(short) == 1:
        return materialize(short[0]) * long
    if len(short) <= MOST_UNROLLED:
        return _correlate_loop(short[::-1], pad(long, len(short) - 1, len(short) - 1))

    def add_term(j: Array, total: Array) -> Array:
        window = lax.dynamic_slice_in_dim(total, j, len(long))
        return lax.dynamic_update_slice_in_dim(total, window + short[j] * long, j, 0)

    return lax.fori_loop(1, len(short), add_term, pad(short[0] * long, 0, len(short) - 1))


def _correlate_loop(a: Coefficients, c: Coefficients) -> Coefficients:
    """Implement ``correlate`` in ordinary JAX operations, for operands of the same batch shape."""
    size = len(c) - len(a) + 1

    def add_up(a: Array, c: Array, start: Array | int, count: int) -> Array:
        """Return the part of the correlation that comes from ``count`` terms of ``a``."""
        a = lax.dynamic_slice_in_dim(a, start, count)
        c = lax.dynamic_slice_in_dim(c, start, count + size - 1)
        # Written in lax, since jax.numpy's indexing would double the time to lower this.
        terms = (
            lax.mul(lax.slice_in_dim(a, j, j + 1), lax.slice_in_dim(c, j, j + size))
            for j in range(count)
        )
        return reduce(lax.add, terms)

    if len(a) <= MOST_UNROLLED:
        # Without the barriers, XLA would recompute the operands for each term, and the result for
        # each of its uses.
        if size > 1:
            a, c = materialize((a, c))
        return materialize(add_up(a, c, 0, len(a)))
    first = (len(a) - 1) % _STRIDE + 1
    return lax.fori_loop(
        0,
        (len(a) - first) // _STRIDE,
        lambda j, total: total + add_up(a, c, first + j * _STRIDE, _STRIDE),
        add_up(a, c, 0, first),
    )


def _bilinear(
    name: str,
    loop: Callable[[Array, Array], Array],
    size: Callable[[int, int], int],
    transpose_first: Callable[[Array, Array], Array],
    transpose_second: Callable[[Array, Array], Array],
) -> Primitive:
    """Define a JAX primitive of two polynomials that is linear in each, with all of its rules.

    ``loop`` computes it, and ``size`` gives the result's number of terms from the operands'.
    ``transpose_first(cotangent, second)`` returns the cotangent of the first operand, and
    ``transpose_second(cotangent, first)`` that of the second.
    """
    primitive = Primitive(name)

    def result_type(x: ShapedArray, y: ShapedArray) -> ShapedArray:
        return x.update(shape=(size(x.shape[0], y.shape[0]), *x.shape[1:]), weak_type=False)

    def transpose(cotangent: Any, x: Any, y: Any) -> tuple[Array | None, Array | None]:
        cotangent = ad.instantiate_zeros(cotangent)
        if ad.is_undefined_primal(x):
            return transpose_first(cotangent, y), None
        return None, transpose_second(cotangent, x)

    def batch(args: tuple[Array, Array], axes: tuple[int | None, ...]) -> tuple[Array, int]:
        """Apply the primitive under ``vmap``, with the mapped axis placed after the terms."""
        moved = [
            x[:, None] if axis is None else jnp.moveaxis(x, axis, 1)
            for x, axis in zip(args, axes, strict=True)
        ]
        return primitive.bind(*_align(*moved)), 1

    primitive.def_impl(jax.jit(loop))
    primitive.def_abstract_eval(result_type)
    ad.defjvp(primitive, lambda d, x, y: primitive.bind(d, y), lambda d, x, y: primitive.bind(x, d))
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = lambda _, args, axes: (
        (primitive.bind(*args), None) if all(axis is None for axis in axes) else batch(args, axes)
    )
    mlir.register_lowering(primitive, mlir.lower_fun(loop, multiple_results=False))
    return primitive


_convolve_p = _bilinear(
    "nac_convolve",
    _convolve_loop,
    lambda a, b: a + b - 1,
    lambda cotangent, b: correlate(b, cotangent),
    lambda cotangent, a: correlate(a, cotangent),
)
_correlate_p = _bilinear(
    "nac_correlate",
    _correlate_loop,
    lambda a, c: c - a + 1,
    correlate,
    convolve,
)
