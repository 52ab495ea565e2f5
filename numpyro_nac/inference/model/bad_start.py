"""Explain why a model's log density, or its gradient, is not finite where a fit would start.

A compiled likelihood gives only NaN or -inf. To find the cause, we run the model once more outside
``jit``, where every number can be read, and go through its sites in order. This happens only after
a fit has failed to start, so it need not be fast.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.censoring.masks import find_cell
from numpyro_nac.distributions import stacked
from numpyro_nac.distributions.joint_distribution import JointDistribution, read_value
from numpyro_nac.distributions.mixture import components_of
from numpyro_nac.distributions.nested import parts_of
from numpyro_nac.inference.model.argument_arrays import gather_shards
from numpyro_nac.inference.model.call import arguments_by_name
from numpyro_nac.inference.model.replay import (
    Program,
    Site,
    components_at,
    is_joint,
    layers,
    unmasked,
)
from numpyro_nac.inference.model.sites import is_factor, is_imputed, is_term, stand_in
from numpyro_nac.jax_utils.concrete import first_index
from numpyro_nac.jax_utils.eager import jit_for
from numpyro_nac.margins.classes import parts

Index = tuple[int, ...]

_IMPOSSIBLE = (
    "That is impossible at the starting values, or too improbable for a float. Check it against "
    "the model's bounds and units, or pass init_values under which it is possible."
)
_NOT_COMPUTABLE = (
    "That cannot be computed at the starting values; docs/limits.md has the causes. Check it "
    "against the model's units, or pass init_values that are nearer to the data."
)
_NO_DERIVATIVE = (
    "A square root, a power or a norm has no derivative at 0, and a NaN spoils a gradient even in "
    "the branch of jnp.where that is not taken. Rewrite such a formula, or pass other init_values."
)


def explain_bad_start(
    program: Program, values: Mapping[str, ArrayLike], *, with_priors: bool = True
) -> str:
    """Return a message that names the cell or the parameter which keeps a fit from starting.

    If the data are spread over several processes, all of them must make this call together.

    Args:
        program: The model with its arguments.
        values: The constrained values of the latent sites, and of any ``param`` sites that the fit
            moves, at a point where the log density or its gradient is not finite.
        with_priors: Whether the priors are part of that log density. For maximum likelihood they
            are not.
    """
    args, kwargs, values = gather_shards((program.args, dict(program.kwargs), dict(values)))
    start = _Start(replace(program, args=args, kwargs=kwargs), values, with_priors)
    # NumPyro's own validation would stop the model at a bad parameter, without saying in which row.
    with numpyro.validation_enabled(False), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            fault = next(start.faults())
        except ValueError as error:  # from a check that cannot be turned off
            fault = str(error)
    shown = ", ".join(f"{name} = {_format(value)}" for name, value in list(values.items())[:8])
    return fault + f" The starting values were {shown}{', ...' * (len(values) > 8)}." * bool(values)


class _Start:
    """A model at its starting values, with the search for what is wrong there."""

    def __init__(self, program: Program, values: Mapping[str, Any], with_priors: bool) -> None:
        self._program, self._with_priors = program, with_priors
        self._values = {name: jnp.asarray(value) for name, value in values.items()}

    def faults(self) -> Iterator[str]:
        """Yield a description of each fault, the most direct first. There is always one."""
        trace = self._trace(self._values)
        sites = [
            site
            for site in trace.values()
            if is_term(site) or (self._with_priors and site["type"] == "sample")
        ]
        for name, site in trace.items():
            if site["type"] == "sample" and name in self._values:
                is_bad = ~np.isfinite(self._values[name])
                if (index := first_index(is_bad)) is not None:
                    advice = _invalid_parameter(site["fn"], None) or "Give it init_values."
                    found = self._values[name][index]
                    yield f"The starting value of {_entry(name, index)} is {found}. {advice}"
        for site in sites:
            yield from self._density_faults(site)
        for site in sites:
            yield from _values_outside_support(site)
        for site in sites:
            yield from self._gradient_faults(site)
        for site in trace.values():
            if site["type"] == "sample" and (cause := _invalid_parameter(site["fn"], None)):
                yield f"At site {site['name']!r}: {cause}{self._blank_arguments(site, ())}"
        yield (
            "Every site has a finite log density and gradient by itself, so their sum overflows, "
            "or a parameter starts on the boundary of its support. Pass init_values that are well "
            "inside the supports and near the data."
        )

    def _trace(self, values: Mapping[str, jax.Array]) -> dict[str, Site]:
        """Run the model with its parameters at these values, and return its sites."""
        program = replace(self._program, params={**self._program.params, **values})
        return program.trace(
            lambda site: values.get(site["name"], stand_in(site) if is_imputed(site) else None)
        )

    def _density_faults(self, site: Site) -> Iterator[str]:
        """Describe the first row of a site whose weight or log density is not finite, if any."""
        name, fn, value = site["name"], site["fn"], site["value"]
        weights = np.asarray(1.0 if site["scale"] is None else site["scale"], float)
        if (row := first_index(~np.isfinite(weights))) is not None:
            yield (
                f"The weight that handlers.scale gives to site {name!r} is {weights[row]}"
                f"{_place(~np.isfinite(weights))}. Give every row a positive weight, and leave "
                "rows out with handlers.mask."
            )
        try:
            terms, is_bad = _log_densities(site)
        except FloatingPointError as error:
            yield f"At site {name!r}: {error}"
            return
        if (row := first_index(is_bad)) is None:
            return
        found, blanks = f"{terms[row]}{_place(is_bad)}", self._blank_arguments(site, row)
        if is_factor(site):
            yield f"Factor {name!r} is {found}.{blanks or ' Check its formula, or init_values.'}"
            return
        *_, base = layers(fn)
        is_chosen = np.zeros_like(is_bad)
        is_chosen[row] = True
        cause = _invalid_parameter(base, is_chosen)
        if cause is None and isinstance(base, JointDistribution):
            cause = _joint_fault(base, value, is_chosen)
        elif cause is None:
            cause = _value_fault(base, value, is_chosen)
        if cause is None:
            held = np.broadcast_to(np.ma.getdata(value), is_bad.shape + base.event_shape)[row]
            remedy = _IMPOSSIBLE if terms[row] < 0 else _NOT_COMPUTABLE
            cause = f"Its value there is {_format(held)}. {remedy}"
        subject = f"Site {name!r}" if is_term(site) else f"The prior of site {name!r}"
        yield f"{subject} has the log density {found}. {cause}{blanks}"

    def _gradient_faults(self, site: Site) -> Iterator[str]:
        """Describe the first parameter in which a site's log density has no finite derivative."""

        def terms(values: Mapping[str, jax.Array]) -> jax.Array:
            own = self._trace(self._values | dict(values))[site["name"]]
            return own["fn"].log_prob(own["value"])

        point = {n: x for n, x in self._values.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        gradient = jit_for(0, jax.grad(lambda values: terms(values).sum()))(point)
        for name, value in point.items():
            if (index := first_index(~np.isfinite(gradient[name]))) is None:
                continue
            step = {other: np.zeros(x.shape, x.dtype) for other, x in point.items()}
            step[name][index] = 1.0
            # Forward mode keeps the rows apart, and is not spoilt by a row that is masked.
            slopes = jit_for(0, lambda *pair: jax.jvp(terms, pair[:1], pair[1:])[1])(point, step)
            is_bad = ~np.isfinite(slopes)
            blanks = self._blank_arguments(site, first_index(is_bad) or ())
            cause = _invalid_parameter(site["fn"], None) or _NO_DERIVATIVE
            yield (
                f"Site {site['name']!r} has a finite log density, but its derivative in "
                f"{_entry(name, index)} = {_format(value[index])} is {gradient[name][index]}"
                f"{_place(is_bad)}. {cause}{blanks}"
            )

    def _blank_arguments(self, site: Site, row: Index) -> str:
        """Return a sentence on each of the model's arguments that is not finite in this row.

        An empty ``row`` stands for any row. The site's own values, masks and bounds are left out,
        since those may be NaN in cells where they play no part.
        """
        *_, base = layers(site["fn"])
        own = [np.ma.getdata(site["value"])]
        own += jax.tree.leaves([parts_of(one).censoring for one in components_at(site)])
        given = arguments_by_name(self._program.fn, self._program.args, self._program.kwargs)
        num_rows = np.broadcast_shapes(base.batch_shape, (1,) * max(len(row), 1))[0]
        sentences = []
        for label, array in _numeric_columns(given):
            is_blank = ~np.isfinite(array)
            if row and array.shape[:1] == (num_rows,):
                is_blank[np.arange(num_rows) != row[0]] = False
            index = first_index(is_blank)
            if index is not None and not any(np.array_equal(array, x, True) for x in own):
                sentences.append(f" The model's argument {_entry(label, index)} is {array[index]}.")
        return "".join(sentences[:3])


def _log_densities(site: Site) -> tuple[np.ndarray, np.ndarray]:
    """Return a site's log density by row, and a mask of the rows in which it is not finite.

    Rows that ``to_event`` sums are taken apart again, so that a message can name one of them.
    """
    fn, value = site["fn"], site["value"]
    *_, base = layers(fn)
    terms = np.asarray(fn.log_prob(value))
    is_bad, num_summed = ~np.isfinite(terms), fn.event_dim - base.event_dim
    if not (num_summed and is_bad.any()):
        return terms, is_bad
    terms = np.asarray(base.log_prob(value))
    is_bad = is_bad.reshape(is_bad.shape + (1,) * num_summed) & ~np.isfinite(terms)
    is_unmasked = is_bad & unmasked(fn, value)
    return np.broadcast_to(terms, is_bad.shape), is_unmasked if is_unmasked.any() else is_bad


def _joint_fault(joint: JointDistribution, value: Any, is_chosen: np.ndarray) -> str | None:
    """Return the fault in a copula's parameters or in one row's cells, or None if none is found.

    Args:
        joint: A ``NestedArchimedean`` or a ``Mixture``.
        value: All the rows that it observes.
        is_chosen: True in the one row to check. The others are replaced by valid values, because
            the checks name only the first fault, and that may lie in a row which is masked.
    """
    if stacked.is_stacked(joint):
        return None
    joint, given = read_value(joint, value)
    array = np.where(is_chosen[..., None], given, joint.support.feasible_like(given))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Out-of-support")
        try:
            joint.validate_args(strict=False)
            for component in map(copy.copy, components_of(joint)):
                component._validate_args = True
                component.validate_args(strict=False)
                component.log_prob(array)
        except (ValueError, FloatingPointError, UserWarning) as error:
            return str(error).removeprefix("Out-of-support values provided to log prob method: ")
    first = components_of(joint)[0]
    margins, censoring = parts_of(first).margins, parts_of(first).censoring
    log_density = np.asarray(margins.log_density(jnp.asarray(array)))
    is_bad = is_chosen[..., None] & censoring.cells(array).observed & ~np.isfinite(log_density)
    if cell := find_cell(first.tree, is_bad, array, log_density):
        value, found = cell.values
        remedy = _IMPOSSIBLE if found < 0 else _NOT_COMPUTABLE
        return f"Its margin gives {value:.6g}, in {cell}, the log density {found}. {remedy}"
    return None


def _value_fault(fn: dist.Distribution, value: Any, is_wanted: np.ndarray) -> str | None:
    """Describe the first of the wanted values that is outside a distribution's support, if any."""
    is_outside = _is_outside(fn, value) & is_wanted
    if (index := first_index(is_outside)) is None:
        return None
    held = np.broadcast_to(value, is_outside.shape + fn.event_shape)[index]
    return (
        f"Its value there is {_format(held)}, which is outside the support of "
        f"{type(fn).__name__}. Correct the value, or leave it out with handlers.mask."
    )


def _values_outside_support(site: Site) -> Iterator[str]:
    """Describe an unmasked value that NumPyro's validation rejects, though its formula is finite.

    A negative time under ``Exponential`` is an example.
    """
    if is_joint(site) or is_factor(site):
        return
    *_, base = layers(site["fn"])
    is_bad = _is_outside(base, site["value"]) & unmasked(site["fn"], site["value"])
    if cause := _value_fault(base, site["value"], is_bad):
        yield f"Site {site['name']!r} has the log density -inf{_place(is_bad)}. {cause}"


def _is_outside(fn: dist.Distribution, value: Any) -> np.ndarray:
    """Return a mask of the values that are outside a distribution's support, if it states one."""
    if fn.support is None or constraints.is_dependent(fn.support):
        return np.zeros((), bool)
    return ~np.asarray(fn.support(jnp.asarray(value)))


def _invalid_parameter(fn: dist.Distribution, is_wanted: np.ndarray | None) -> str | None:
    """Describe the first parameter that breaks its constraint, in a distribution or its parts.

    Args:
        fn: A site's distribution. The parts of a copula are its margins.
        is_wanted: A mask of the rows to look in, or None for all of them.
    """
    *_, fn = layers(fn)
    labelled: list[tuple[str, dist.Distribution]] = [("", fn)]
    if isinstance(fn, JointDistribution):
        one = components_of(fn)[0]
        margins = parts_of(one).margins
        labelled = [
            (f" in the margin of column {column!r}", margin)
            for column, margin in zip(one.tree.columns, margins.each, strict=False)
        ] or [(" in marginal_dist", margins.joint)]
    for label, outer in labelled:
        for part in parts(outer):
            if not isinstance(part, dist.Distribution) or isinstance(part, dist.Unit):
                continue
            for name, value in part.get_args().items():
                constraint = part.arg_constraints[name]
                if constraints.is_dependent(constraint):
                    continue
                is_bad = ~np.asarray(constraint(value))
                if is_wanted is not None and part.batch_shape:
                    # A part's batch may end in axes that the rows lack, such as the columns'.
                    is_by_column = isinstance(fn, JointDistribution) and not margins.each
                    extra = max(len(part.batch_shape) - is_wanted.ndim, is_by_column)
                    is_bad = _within(is_bad, is_wanted.reshape(is_wanted.shape + (1,) * extra))
                if (index := first_index(is_bad)) is not None:
                    return (
                        f"{type(part).__name__}'s parameter {_entry(name, index)}{label} is "
                        f"{_format(np.asarray(value)[index])}, which is not valid. Every row needs "
                        "valid parameters, even if it is masked or missing."
                    )
    return None


def _within(is_bad: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
    """Keep the true entries of ``is_bad`` that broadcast onto a wanted row, in its own shape."""
    if any(a not in (1, b) and b != 1 for a, b in zip(is_bad.shape[::-1], is_wanted.shape[::-1])):  # noqa: B905
        return is_bad
    both = is_bad & is_wanted
    both = both.any(axis=tuple(range(both.ndim - is_bad.ndim)))
    return both.any(axis=tuple(i for i, n in enumerate(is_bad.shape) if n == 1), keepdims=True)


def _numeric_columns(given: Mapping[Any, Any], outer: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yield a label and the values of each array of floats among a model's arguments.

    That includes the entries of a dict and the columns of a pandas or Polars table.
    """
    for name, value in given.items():
        label = f"{outer}[{name!r}]" if outer else str(name)
        table = nw.from_native(value, eager_only=True, pass_through=True)
        if isinstance(table, nw.DataFrame):
            value = table.to_dict()
        if isinstance(value, Mapping):
            yield from _numeric_columns(value, label)
        elif hasattr(value, "__array__") and jnp.issubdtype(_dtype_of(value), jnp.floating):
            yield label, np.array(value, float)


def _dtype_of(array: Any) -> Any:
    """Return an array's NumPy type. A JAX array is not converted, since a key cannot be."""
    return array.dtype if isinstance(array, jax.Array) else np.asarray(array).dtype


def _place(is_bad: np.ndarray) -> str:
    """Return words for where a mask is first true, such as " in row 3 (and 2 more)"."""
    if not (index := first_index(is_bad)):
        return ""
    place = f"in row {index[0]}" if len(index) == 1 else f"at index {index}"
    return f" {place}" + f" (and {is_bad.sum() - 1} more)" * int(is_bad.sum() > 1)


def _entry(name: str, index: Index) -> str:
    """Return one entry of an array as Python would write it, such as "theta[1]"."""
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def _format(value: ArrayLike) -> str:
    """Return a number or an array as one short line of text."""
    style: Any = {"float_kind": "{:.6g}".format}
    text = np.array2string(np.asarray(value), threshold=8, separator=", ", formatter=style)
    return " ".join(text.split())
