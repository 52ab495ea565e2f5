"""Build arithmetic circuits, and evaluate them with their gradients.

A *wire* holds one number for each row of the data, and is named by an integer. Each wire is an
input or a *gate*, which is a weighted sum of products of two earlier wires. The gradient is more
gates of the same kind, so one loop, which ``schedule`` lays out, gives both it and the value.
``tree_circuit`` says why the likelihood is sometimes computed this way.
"""

import math
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from numpyro_nac.kernel.schedule import ONE, ZERO, Schedule, Terms, join, schedule
from numpyro_nac.kernel.shapes import RowValues, WireValues


class Circuit:
    """A circuit that is being built. Each method adds gates, and returns their wires.

    A polynomial is an array of wires. The inputs are ``variables``, which get a gradient, and
    ``constants``, which do not. Nothing is computed until the circuit is made into a ``Function``.
    """

    def __init__(self, num_variables: int, num_constants: int) -> None:
        self.variables = 2 + np.arange(num_variables)
        self.constants = 2 + num_variables + np.arange(num_constants)
        self.num_inputs = self.num_wires = 2 + num_variables + num_constants
        self.layers: list[Terms] = []
        self.reciprocals: list[int] = []

    def add(
        self, gate: npt.ArrayLike, weight: npt.ArrayLike, left: npt.ArrayLike, right: npt.ArrayLike
    ) -> np.ndarray:
        """Add gates: the k-th sums weight * left * right over the entries where ``gate`` is k.

        The four arguments broadcast. A gate whose terms are all known to be zero is not added, and
        its wire is ``ZERO``.
        """
        terms = Terms(*(array.ravel() for array in np.broadcast_arrays(gate, weight, left, right)))
        wires = np.full(terms.gate.max() + 1, ZERO)
        terms = terms.take((terms.weight != 0) & (terms.left != ZERO) & (terms.right != ZERO))
        used = np.unique(terms.gate)
        wires[used] = self.num_wires + np.arange(len(used))
        self.num_wires += len(used)
        self.layers.append(terms._replace(gate=wires[terms.gate]))
        return wires

    def multiply(
        self, left: npt.ArrayLike, right: npt.ArrayLike, weight: npt.ArrayLike = 1.0
    ) -> np.ndarray:
        """Add a gate for weight * left * right at each element, and return their wires."""
        return self.add(np.arange(np.broadcast(left, right).size), weight, left, right)

    def convolve(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Add gates for the product of two polynomials, and return its coefficients' wires."""
        return self.add(np.add.outer(np.arange(len(a)), np.arange(len(b))), 1.0, a[:, None], b)

    def correlate(self, a: np.ndarray, c: np.ndarray, weight: npt.ArrayLike) -> np.ndarray:
        """Add gates for b[k] = sum_j a[j] c[k + j] weight[k + j], where ``c`` is 0 past its end."""
        k, j = np.nonzero(np.add.outer(np.arange(len(c)), np.arange(len(a))) < len(c))
        return self.add(k, np.broadcast_to(weight, len(c))[k + j], a[j], c[k + j])

    def running_product(self, x: int, weights: np.ndarray) -> np.ndarray:
        """Add gates for 1, weights[0] x, weights[0] weights[1] x^2, ..., and return their wires."""
        products = [ONE]
        for weight in weights:
            products.append(self.multiply(products[-1], x, weight)[0])
        return np.array(products)

    def scale_of(self, wires: np.ndarray) -> int:
        """Add a gate for 1 / |sum of these wires|, which normalises them and has no derivative."""
        (scale,) = self.add(0, 1.0, wires, ONE)
        self.reciprocals.append(scale)
        return scale


class Function:
    """A finished circuit, as a differentiable JAX function of its inputs.

    The wire ``result`` is differentiated. The wires in ``readings`` are also returned, but have no
    derivative.
    """

    def __init__(self, circuit: Circuit, result: int, readings: np.ndarray) -> None:
        self._circuit, self._result = circuit, result
        self._wanted = np.append(result, readings)

    def __call__(
        self, variables: WireValues, constants: WireValues
    ) -> tuple[RowValues, WireValues]:
        """Return log |result|, and an array of the result and the readings with no derivative."""
        return _evaluate(self, variables, constants)

    @cached_property
    def _value(self) -> Schedule:
        """The schedule that computes the result and the readings."""
        c = self._circuit
        return schedule(c.layers, c.num_inputs, c.num_wires, c.reciprocals, self._wanted)

    @cached_property
    def _value_and_gradient(self) -> Schedule:
        """The schedule that also computes the result's derivative in each variable, after those."""
        c = self._circuit
        layers = [*c.layers, *_adjoint_layers(c, self._result)]
        wanted = np.append(self._wanted, c.variables + c.num_wires)
        return schedule(layers, c.num_inputs, 2 * c.num_wires, c.reciprocals, wanted)


def _adjoint_layers(circuit: Circuit, result: int) -> list[Terms]:
    """Return the further gates that compute the gradient of ``result``, by reverse mode.

    Each term of a gate adds weight * d gate * right to d left, and likewise for the right. The
    result's derivative in wire w is the wire w + num_wires.
    """
    count, terms = circuit.num_wires, join(circuit.layers)
    layer_of, is_moving = np.full(count, -1), np.zeros(count, bool)
    is_moving[circuit.variables] = True
    for index, layer in enumerate(circuit.layers):
        layer_of[layer.gate] = index
        is_moving[layer.gate[is_moving[layer.left] | is_moving[layer.right]]] = True
        is_moving[circuit.reciprocals] = False
    terms = terms.take(np.flatnonzero(is_moving[terms.gate])[::-1])
    seed = np.where(terms.gate == result, ONE, terms.gate + count)
    adjoint = join(
        [
            Terms(moved + count, terms.weight, seed, other).take(is_moving[moved])
            for moved, other in ((terms.left, terms.right), (terms.right, terms.left))
        ]
    )
    order = np.argsort(-layer_of[adjoint.gate - count], kind="stable")
    ends = np.flatnonzero(np.diff(layer_of[adjoint.gate[order] - count])) + 1
    return [adjoint.take(part) for part in np.split(order, ends)]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evaluate(
    function: Function, variables: WireValues, constants: WireValues
) -> tuple[RowValues, WireValues]:
    """Run a circuit without its gradient, and return what ``Function.__call__`` does."""
    wires = function._value.run(jnp.concatenate([variables, constants]))
    return jnp.log(jnp.abs(wires[0])), wires


@_evaluate.defjvp
def _evaluate_jvp(
    function: Function, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Differentiate log |result| by running the circuit together with its gradient's gates.

    A row whose result is 0 gets a derivative of 0.
    """
    wires = function._value_and_gradient.run(jnp.concatenate(primals))
    wires, slopes = jnp.split(wires, [len(function._wanted)])
    is_zero = wires[0] == 0
    result = jnp.where(is_zero, 1.0, wires[0])
    slopes = jnp.where(is_zero, 0.0, slopes) / result
    # At a variable of exactly 0 the derivative may be beyond the floats, so it is capped as in
    # ``capped_exp``.
    cap = math.sqrt(jnp.finfo(slopes.dtype).max)
    slopes = jnp.where(primals[0] == 0, jnp.clip(slopes, -cap, cap), slopes)
    log_size = jnp.where(is_zero, -jnp.inf, jnp.log(jnp.abs(result)))
    change = jnp.sum(slopes * tangents[0], axis=0)
    return (log_size, jax.lax.stop_gradient(wires)), (change, jnp.zeros_like(wires))
