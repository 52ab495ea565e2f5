"""The outline that a maximum-likelihood fit keeps, so that it can be tested against another fit.

An outline is plain data, and holds no rows. Whatever needs the model or its data is read when the
fit ends, since the user may change them later. Whatever needs more compiling or more evaluations of
the likelihood waits until the fit is tested or stored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import numpy as np

from numpyro_nac.distributions.nested import NestedArchimedean
from numpyro_nac.inference.mle.compiled import CompiledLikelihood
from numpyro_nac.inference.mle.likelihood import Likelihood
from numpyro_nac.inference.mle.ratio_test.boundary_fits import fits_on_boundaries
from numpyro_nac.inference.mle.ratio_test.copula_outline import (
    CopulaOutline,
    Skeleton,
    has_scalar_parameters,
    node_parameters,
    outline_copula,
    typical_rows,
)
from numpyro_nac.inference.mle.ratio_test.row_digests import RowDigest, digest_rows
from numpyro_nac.inference.mle.row_terms import NoRowsError, score_products
from numpyro_nac.inference.mle.search import Maximum
from numpyro_nac.inference.model.precision import in_float64
from numpyro_nac.inference.model.replay import Site, components_at, wrapped_censoring
from numpyro_nac.inference.model.sites import has_data, is_factor, is_term, row_shape
from numpyro_nac.inference.model.weights import count_rows


class Outline(TypedDict):
    """All that the likelihood-ratio test needs of a fit, besides its public attributes.

    Attributes:
        rows: The digests of each observed site.
        copulas: For each of those sites, its copula, or its mixture's components, or none. It is
            None if some copula cannot be outlined, as a neural one cannot.
        covariance: Of the unconstrained numbers that move the copulas, as if none had a boundary,
            in the units of the steps' gradients. It is None if it cannot be estimated.
        boundaries: For each boundary of the parameters: its site, whether that parameter moves a
            copula, and the best log-likelihood there.
    """

    rows: list[RowDigest]
    copulas: list[list[CopulaOutline]] | None
    covariance: np.ndarray | None
    boundaries: list[tuple[str, bool, float]]


class LazyOutline:
    """An outline that is finished when it is first needed, or when the fit is stored."""

    def __init__(self, finish: Callable[[], Outline]) -> None:
        self._finish: Callable[[], Outline] | None = finish

    def get(self) -> Outline:
        """Return the outline, and let go of the compiled programs that it was made from."""
        if self._finish:
            self._outline, self._finish = self._finish(), None
        return self._outline

    def __getstate__(self) -> dict[str, Any]:
        self.get()
        return vars(self)

    def __deepcopy__(self, memo: object) -> LazyOutline:
        return self  # it never changes, and a copy through __getstate__ would be slow


def start_outline(likelihood: Likelihood, maximum: Maximum) -> LazyOutline | str:
    """Begin the outline of a converged fit, or return the reason why it cannot be tested."""
    terms = {name: site for name, site in likelihood.sites.items() if is_term(site)}
    observed = [name for name, site in terms.items() if not is_factor(site)]
    for name, site in terms.items():
        if is_factor(site) and has_data(site).any() and not (observed and row_shape(site)):
            return (
                f"its factor {name!r} may be a penalty, or hide data that the test cannot compare. "
                "Pass the data to obs= in numpyro.sample, and leave penalties out."
            )
    arrays = jax.tree.leaves([(site["fn"], site["value"]) for site in terms.values()])
    if not all(getattr(array, "is_fully_addressable", True) for array in arrays):
        return "its rows were spread over several processes, so none of them could digest all."

    def joints(sites: Mapping[str, Site]) -> list[NestedArchimedean]:
        return [joint for name in observed for joint in components_at(sites[name])]

    skeletons = parameters = covariance = None
    is_hidden = any(wrapped_censoring(terms[name]["fn"]) for name in observed)
    if not is_hidden and all(map(has_scalar_parameters, joints(terms))):
        skeletons = [[*map(Skeleton.of, components_at(terms[name]))] for name in observed]
    if skeletons and any(skeletons):
        parameters = likelihood.lower_slopes(lambda sites: [*map(node_parameters, joints(sites))])
        covariance = _covariance_without_bounds(likelihood, maximum)
    rows = [digest_rows(terms[name]) for name in observed]
    sites = [name for name, place in likelihood.slices.items() for _ in maximum.x[place]]
    compiled = likelihood.compiled
    return LazyOutline(
        functools.partial(
            _finish, rows, skeletons, parameters, covariance, sites, compiled, maximum
        )
    )


def _covariance_without_bounds(likelihood: Likelihood, maximum: Maximum) -> np.ndarray | None:
    """Estimate the covariance that the unconstrained numbers would have if none had a boundary.

    Inside the support it is the inverse of the observed information. Along a number on a boundary
    the Hessian is lost to rounding, but the rows' scores are not, so their outer product stands in
    for it. The result is None if there are then no rows to take it from.
    """
    if not maximum.at_edge:
        return maximum.curved.T @ maximum.curved
    x, curved = maximum.x, len(maximum.curved)
    directions = np.concatenate([maximum.curved, np.eye(len(x))[maximum.at_edge]])
    try:
        products = score_products(likelihood.sites, likelihood.scores(x), directions, True)
    except NoRowsError:
        return None
    scales = np.sqrt(np.r_[np.ones(curved), np.diag(products)[curved:]])
    if not (np.isfinite(products).all() and scales.all()):
        return None
    # With few rows the outer product is singular. So it is pooled with the identity, which is the
    # observed information along the curved directions, as if that came from one row a parameter.
    pooled = len(x) / (len(x) + count_rows(likelihood.sites))
    information = (1 - pooled) * products / np.outer(scales, scales) + pooled * np.eye(len(x))
    directions = directions / scales[:, None]
    return directions.T @ np.linalg.solve(information, directions)


@in_float64
def _finish(
    rows: list[RowDigest],
    skeletons: list[list[Skeleton]] | None,
    parameters: jax.stages.Lowered | None,
    covariance: np.ndarray | None,
    sites: list[str],
    likelihood: CompiledLikelihood,
    maximum: Maximum,
) -> Outline:
    """Complete an outline from what ``start_outline`` gathered. ``sites`` has each number's."""
    copulas: Any = skeletons
    units = np.zeros(len(maximum.x))
    with likelihood.in_use():
        if skeletons and parameters:
            flat = [skeleton for site in skeletons for skeleton in site]
            outlines, units = _outline_copulas(flat, parameters.compile(), maximum.x)
            copulas = [[outlines.pop(0) for _ in site] for site in skeletons]
        fits = list(fits_on_boundaries(likelihood, maximum))
    if covariance is not None:
        covariance = (covariance * np.outer(units, units))[np.ix_(units > 0, units > 0)]
    boundaries = [(sites[index], bool(units[index]), float(best)) for index, best in fits]
    return Outline(rows=rows, copulas=copulas, covariance=covariance, boundaries=boundaries)


def _outline_copulas(
    skeletons: list[Skeleton], program: jax.stages.Compiled, x: np.ndarray
) -> tuple[list[CopulaOutline], np.ndarray]:
    """Outline each copula, given a program for their parameters and for slopes along a step.

    The second result is each unconstrained number's unit: the largest slope of any parameter along
    it, or 0 if it moves no copula. Gradients are given in those units, since near a boundary every
    slope is tiny.
    """
    rows = [typical_rows(np.asarray(table)) for table in program(x, 0 * x)[0]]
    by_axis = [
        [np.asarray(table)[kept] for table, kept in zip(program(x, axis)[1], rows, strict=True)]
        for axis in np.eye(len(x))
    ]
    units = np.array([max(np.abs(table).max() for table in tables) for tables in by_axis])
    moving = np.flatnonzero(units > 0)

    def parameters_at(copula: int, move: np.ndarray) -> np.ndarray:
        point = x.copy()
        point[moving] += move
        return np.asarray(program(point, 0 * x)[0][copula])[rows[copula]]

    outlines = []
    for copula, skeleton in enumerate(skeletons):
        at = functools.partial(parameters_at, copula)
        slopes = np.zeros((*at(np.zeros(len(moving))).shape, len(moving)))
        for column, axis in enumerate(moving):
            slopes[..., column] = by_axis[axis][copula] / units[axis]
        outlines.append(outline_copula(skeleton, slopes, at))
    return outlines, units
