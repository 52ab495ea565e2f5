"""Evaluate an arithmetic circuit by one short loop, which computes a few gates in each step.

XLA's compile time follows the number of distinct array operations. Here the operations are data, in
tables that NumPy fills in, so the program is the same for every circuit.

As in ``circuit``, a *wire* is a value named by an integer, and a *gate* is a wire that sums some
*terms*, each a weighted product of two wires. A *layer* is a set of terms that read only the inputs
and earlier layers. While the loop runs, each wire lives in a *slot*, which is a row of one buffer.
"""

from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.kernel.shapes import WireValues
from numpyro_nac.numerics.logspace import materialize

# The first two wires hold the numbers 0 and 1. The inputs follow, and then the gates.
ZERO, ONE = 0, 1
# A step of the loop computes this many gates, and each adds up this many products.
_GATES, _TERMS = 8, 4


class Terms(NamedTuple):
    """A table of terms. Each position means wire[gate] += weight * wire[left] * wire[right]."""

    gate: np.ndarray
    weight: np.ndarray
    left: np.ndarray
    right: np.ndarray

    def take(self, index: np.ndarray) -> "Terms":
        """Return the terms that an index or a mask selects."""
        return Terms(*(field[index] for field in self))


def join(layers: list[Terms]) -> Terms:
    """Concatenate several tables of terms into one."""
    return Terms(*map(np.concatenate, zip(*layers, strict=True)))


class Schedule(NamedTuple):
    """A circuit's gates, packed into the steps of a loop that reads and writes one buffer."""

    weights: np.ndarray
    """The weight of each term, as (steps, terms, gates)."""
    sources: np.ndarray
    """The slots of each term's two factors, as (steps, 2, terms, gates)."""
    is_reciprocal: np.ndarray
    """Whether a gate gives 1 / |its sum|, with no derivative, as (steps, gates)."""
    starts: np.ndarray
    """The first of the consecutive slots that each step writes."""
    num_slots: int
    results: np.ndarray
    """The slots of the wanted wires."""

    def run(self, inputs: WireValues) -> WireValues:
        """Run the loop on the circuit's inputs, and return the values of the wanted wires."""
        largest = jnp.finfo(inputs.dtype).max

        def advance(buffer: Array, step: tuple) -> tuple[Array, None]:
            """Compute one step's gates, and write them to their slots."""
            weights, (lefts, rights), is_reciprocal, start = step
            first, *others = (
                weights[j][:, None] * (_read(buffer, lefts[j]) * _read(buffer, rights[j]))
                for j in range(_TERMS)
            )
            total = sum(others, first)
            total = jnp.where(is_reciprocal[:, None], 1 / abs(lax.stop_gradient(total)), total)
            # Clamping keeps an overflow finite, so that it gives 0 and not NaN when it is
            # multiplied by 0.
            total = materialize(lax.clamp(-largest, total, largest))
            return lax.dynamic_update_slice(buffer, total, (start, np.int32(0))), None

        # The slot ZERO starts as 0 and all the others as 1. Those after ONE are overwritten before
        # they are read.
        first = (np.arange(self.num_slots) > ZERO).astype(inputs.dtype)
        buffer = materialize(jnp.broadcast_to(first[:, None], (self.num_slots, inputs.shape[1])))
        buffer = lax.dynamic_update_slice_in_dim(buffer, inputs, ONE + 1, 0)
        steps = self.weights.astype(inputs.dtype), self.sources, self.is_reciprocal, self.starts
        return _read(lax.scan(advance, buffer, steps)[0], self.results)


def _read(buffer: Annotated[Array, "slots rows"], slots: Array | np.ndarray) -> Array:
    """Gather rows of the buffer, without JAX's checks for negative or out-of-range indices."""
    return buffer.at[slots].get(mode="promise_in_bounds", wrap_negative_indices=False)


def schedule(
    layers: list[Terms], num_inputs: int, num_wires: int, reciprocals: list[int], wanted: np.ndarray
) -> Schedule:
    """Turn a circuit's layers into the ``Schedule`` that computes the ``wanted`` wires.

    Gates that those wires do not need are dropped. The others are packed into steps, and each is
    given a slot. A wire that no term feeds is 0. ``reciprocals`` lists the gates that give 1 /
    |their sum|.
    """
    short: list[Terms] = []
    for layer in _prune(layers, wanted, num_wires):
        parts, num_wires = _shorten(layer, num_wires)
        short += parts
    terms, (step_of, place_of) = join(short), _assign_steps(short, num_wires)
    step, place, num_steps = step_of[terms.gate], place_of[terms.gate], step_of.max() + 1

    last_read = np.full(num_steps + 1, -1)  # the last entry takes the inputs, whose step is -1
    for source in (terms.left, terms.right):
        np.maximum.at(last_read, step_of[source], step)
    last_read[step_of[wanted]] = num_steps
    starts, num_slots = _allocate(last_read[:-1], num_inputs)
    slot_of = np.where(step_of >= 0, starts[step_of] + place_of, ZERO).astype(np.int32)
    slot_of[:num_inputs] = np.arange(num_inputs)

    rank, _ = _rank_in_gate(terms.gate)
    weights = np.zeros((num_steps, _TERMS, _GATES))
    sources = np.full((num_steps, 2, _TERMS, _GATES), ZERO, np.int32)
    weights[step, rank, place] = terms.weight
    sources[step, :, rank, place] = slot_of[np.stack([terms.left, terms.right], axis=1)]
    is_reciprocal = np.zeros((num_steps, _GATES), bool)
    is_reciprocal[step_of[reciprocals], place_of[reciprocals]] = True
    return Schedule(weights, sources, is_reciprocal, starts, num_slots, slot_of[wanted])


def _prune(layers: list[Terms], wanted: np.ndarray, num_wires: int) -> list[Terms]:
    """Return the layers without the gates on which no wanted wire depends."""
    is_needed, kept = np.zeros(num_wires, bool), []
    is_needed[wanted] = True
    for layer in reversed(layers):
        layer = layer.take(is_needed[layer.gate])
        is_needed[layer.left] = is_needed[layer.right] = True
        kept += [layer] if len(layer.gate) else []
    return kept[::-1]


def _rank_in_gate(gates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each term's position within its gate, and the number of terms that its gate has.

    ``gates`` has the gate of each term, and the terms of a gate must be adjacent.
    """
    starts = np.flatnonzero(np.diff(gates, prepend=-1))
    counts = np.diff(starts, append=len(gates))
    return np.arange(len(gates)) - starts.repeat(counts), counts.repeat(counts)


def _shorten(layer: Terms, num_wires: int) -> tuple[list[Terms], int]:
    """Split a layer's long sums into partial sums, so that no gate has more than ``_TERMS`` terms.

    It returns the layers that replace this one, and the new number of wires, since each partial sum
    takes a wire of its own.
    """
    layers: list[Terms] = []
    while True:
        layer = layer.take(np.argsort(layer.gate, kind="stable"))
        rank, count = _rank_in_gate(layer.gate)
        # Each partial sum takes _TERMS terms away, and gives one back.
        parts = np.minimum(-(-(count - _TERMS) // (_TERMS - 1)), count // _TERMS)
        is_moved = rank < parts * _TERMS
        if not is_moved.any():
            return [*layers, layer], num_wires
        moved = layer.take(is_moved)
        sums = num_wires + np.arange(len(moved.gate) // _TERMS)
        num_wires += len(sums)
        layers.append(moved._replace(gate=sums.repeat(_TERMS)))
        returned = Terms(moved.gate[::_TERMS], np.ones(len(sums)), sums, np.full_like(sums, ONE))
        layer = join([layer.take(~is_moved), returned])


def _assign_steps(layers: list[Terms], num_wires: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each wire, the step of the loop that computes it and its position in that step.

    A gate takes the first step that follows all of its sources and still has room. A wire that is
    not computed, such as an input, gets the step -1.
    """
    step_of, place_of = np.full(num_wires, -1), np.zeros(num_wires, int)
    filled: list[int] = []
    skip_to: list[int] = []  # from a full step, a later one with only full steps in between
    for layer in layers:
        gates, starts = np.unique(layer.gate, return_index=True)
        latest = np.maximum.reduceat(np.maximum(step_of[layer.left], step_of[layer.right]), starts)
        steps, places = [], []
        for earliest in (latest + 1).tolist():
            step = earliest
            while step < len(filled) and filled[step] == _GATES:
                step = skip_to[step]
            if step == len(filled):
                filled.append(0)
                skip_to.append(step + 1)
            if step > earliest:
                skip_to[earliest] = step
            steps.append(step)
            places.append(filled[step])
            filled[step] += 1
        step_of[gates], place_of[gates] = steps, places
    return step_of, place_of


def _allocate(last_read: np.ndarray, num_slots: int) -> tuple[np.ndarray, int]:
    """Choose where in the buffer each step writes, and return those slots and the buffer's size.

    ``last_read`` has the last step that reads each step's results, and ``num_slots`` counts the
    inputs. Slots that nothing will read again are reused, so that the buffer stays in the cache.
    """
    starts: list[int] = []
    free: list[int] = []
    released: dict[int, list[int]] = {}
    for step, end in enumerate(last_read.tolist()):
        free += released.pop(step, [])
        if not free:
            free, num_slots = [num_slots], num_slots + _GATES
        starts.append(free.pop())
        released.setdefault(max(end, step + 1), []).append(starts[-1])
    return np.array(starts, np.int32), num_slots
