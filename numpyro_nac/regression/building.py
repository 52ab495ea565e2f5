"""From the arguments of ``Regression`` to its specification and its rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from numpyro_nac.data.frames.table import Table, fold, listed
from numpyro_nac.data.frames.table_layout import Layout
from numpyro_nac.data.frames.ties import warn_of_ties
from numpyro_nac.data.frames.typed_columns import numbers
from numpyro_nac.generators.neural.neural_family import NeuralFamily
from numpyro_nac.margins.sides import read_survival
from numpyro_nac.regression import formula_syntax as syntax
from numpyro_nac.regression.coding import Coding, learn_coding
from numpyro_nac.regression.copula_part import THETA, Copula, choose_copula
from numpyro_nac.regression.design_matrix import (
    Design,
    Predictors,
    add_to_design,
    by_id,
    measure_spreads,
)
from numpyro_nac.regression.margin_kinds import (
    DISCRETE,
    MEANINGS,
    WEAK,
    Baseline,
    Bounds,
    choose_baseline,
    is_time,
    unsuitable,
)
from numpyro_nac.regression.parameter_sites import (
    Parameter,
    check_priors,
    for_outcome,
    over_outcomes,
)
from numpyro_nac.regression.printout import describe_distribution
from numpyro_nac.regression.specification import Effect, Rows, Specification, centres
from numpyro_nac.regression.study_design import (
    are_competing_risks,
    longest_times,
    terminal_outcomes,
)
from numpyro_nac.regression.table_format import TableFormat, read_fitted_table
from numpyro_nac.regression.variables import Records, describe_variable
from numpyro_nac.tree import Tree, is_ordered, one_each, suggest_name

# The names of the model's other sites and plates, and of ArviZ's axes.
_RESERVED = "chain coordinate dependence depth draw network node obs outcome row sample tau theta"


def build(
    frame: Any,
    formula: Any,
    *,
    tree: Any,
    family: Any,
    margin: Any,
    shared: Any,
    dependence: str,
    survival: Any,
    weights: str | None,
    priors: Mapping[str, Any] | None,
    keywords: Mapping[str, Any],
) -> tuple[Specification, Rows]:
    """Check the arguments of ``Regression``, read its table, and choose its knots and priors."""
    if tree is None and isinstance(family, NeuralFamily):
        is_named = any(isinstance(column, str) for column in family.tree.columns)
        tree = family.tree if is_named else None
    weights = None if weights is None else str(weights)
    table, texts = Table(frame), [*formula.values()] if isinstance(formula, Mapping) else [formula]
    covariates = [name for text in texts for name in _variables(text, table)]
    covariates += _variables(dependence, table, "dependence") + ([weights] if weights else [])
    given_tree = tree if isinstance(tree, Tree) else None
    data, layout, form = read_fitted_table(frame, given_tree, covariates, keywords)
    if tree is not None and given_tree is None:
        if len(form.cluster) > 1:
            raise ValueError("Clusters within clusters have their own tree, so leave tree out.")
        tree = Tree(tree, data.tree.columns)
    copula = choose_copula(family, tree or data.tree, len(form.cluster) > 1)
    tree, shape = copula.tree, layout.rows.shape

    formulas, margins = _by_outcome(formula, tree, "formula"), _read_margins(margin, tree)
    shared_terms = _read_shared(shared, form, formulas, margins)
    cells = Bounds.of(np.asarray(data.value), {k: np.asarray(x) for k, x in data.masks.items()})
    refuse_unsuitable(layout, form, margins, cells)
    is_continuous = (cells.lower == cells.upper) & ~np.isin(margins, DISCRETE)
    warn_of_ties(layout, form.main, np.where(is_continuous, cells.lower, np.nan), form.is_time)
    has_data = ~np.isnan(cells.lower)
    # A group is a set of cells with one baseline.
    groups = [has_data & (np.arange(tree.dim) == column) for column in range(tree.dim)]
    groups = [has_data] if shared_terms is None else groups
    baselines, parameters = _baselines(layout, form, margins, cells, groups)

    _refuse_outcomes_as_covariates(layout, form, formulas)
    codings, design = _code_margins(layout, formulas, bool(shared_terms))
    taken = {*_RESERVED.split(), *(parameter.name for parameter in parameters)}
    effects, slopes = _effects(codings, design, groups, shared_terms, baselines, tree, taken)
    dependence_coding, strength_design = _code_dependence(layout, dependence)
    dependence_effects, own = _dependence(copula, strength_design, priors)
    parameters = [*slopes, *parameters, *own]
    checked = check_priors(priors, parameters)
    are_times = np.array([is_time(x) for x in margins])
    if own and own[0].name not in checked and are_competing_risks(cells, are_times):
        raise ValueError(
            "No row is followed past its first event, so the outcomes are competing risks, and the "
            "data do not identify their dependence. Pass family=Independence for cause-specific "
            "hazards. Or state the dependence, with a value or a prior of your own for the site "
            f"{own[0].name!r}, as in priors={{{own[0].name!r}: dist.Delta(...)}}, and try several."
        )
    sides = are_times if survival is None else read_survival(survival, tree)
    specification = Specification(
        table=form,
        codings=codings,
        effects=effects,
        baselines=baselines,
        survival=tuple(np.broadcast_to(sides, tree.dim).tolist()),
        copula=copula,
        dependence=dependence_coding,
        dependence_effects=dependence_effects,
        dependence_labels=tuple(copula.free_labels() if dependence_effects else ()),
        weights=weights,
        parameters=tuple(parameters),
        priors=checked,
        prior_texts={name: describe_distribution(prior) for name, prior in checked.items()},
        longest_times=longest_times(cells, are_times, len(baselines) == 1),
        terminal=() if form.cluster else terminal_outcomes(cells, are_times),
    )
    return specification, Rows(
        *specification.coded(data.value, data.masks),
        Predictors.pack(design, centres(effects), shape),
        Predictors.pack(strength_design, centres(dependence_effects), (shape[0], 1)),
        None if weights is None else _read_weights(layout, weights),
    )


def refuse_unsuitable(
    layout: Layout, form: TableFormat, margins: Sequence[str], cells: Bounds
) -> None:
    """Raise if any cell holds a value that its outcome's margin cannot have."""
    for margin in dict.fromkeys(margins):
        is_bad, needs = unsuitable(margin, cells)
        layout.refuse(
            is_bad & (np.array(margins) == margin),
            [form.main],
            f"The margin {margin!r} needs {needs}",
            "Correct those rows, or choose another margin.",
        )


def dependence_design(coding: Coding, matrix: np.ndarray, records: Records) -> Design:
    """Return the design for the dependence, which has one value for each id and so one column."""
    design: Design = {}
    add_to_design(design, coding.columns, matrix, records)
    layout = records.layout
    for name, cells in design.items():
        common, varies = by_id(cells)
        layout.refuse(
            varies[:, None] & (records.index >= 0),
            coding.names,
            f"The term {name!r} of dependence must have one value for each {layout.noun}",
            f"Use a summary of the {layout.noun}, such as a mean.",
        )
        design[name] = common[:, None]
    return design


def _variables(text: str, table: Table, argument: str = "formula") -> list[str]:
    """Return the names that a formula takes from the table."""
    found = syntax.factors(syntax.parse(text, argument))
    return list(dict.fromkeys(x for each in found for x in syntax.variables_of(each, table.names)))


def _refuse_outcomes_as_covariates(
    layout: Layout, form: TableFormat, formulas: Sequence[str]
) -> None:
    """Raise if an outcome's formula names a column that holds its own time, value or event."""
    sources = [layout.names(x) for x in (form.main, form.event, form.upper) if x is not None]
    for text in dict.fromkeys(formulas):
        for name in _variables(text, layout.table):
            for formula, column, *own in zip(formulas, layout.names(name), *sources, strict=True):
                if formula == text and fold(column) in map(fold, own):
                    raise ValueError(
                        f"The formula {text!r} has {column!r}, which holds the outcome that it is "
                        "to explain. Leave it out: a covariate must be known beforehand."
                    )


def _by_outcome(given: Any, tree: Tree, argument: str) -> list[Any]:
    """Return an argument's value for each outcome, whether it is a mapping or one for all."""
    if isinstance(given, Mapping):
        return one_each(given, tree.columns, argument, "column")
    return [given] * tree.dim


def _read_margins(margin: Any, tree: Tree) -> list[str]:
    """Return the name of each outcome's margin."""
    margins = _by_outcome(margin, tree, "margin")
    for name in margins:
        if not (isinstance(name, str) and name in MEANINGS):
            raise ValueError(f"margin is {name!r:.80}. {suggest_name(name, list(MEANINGS))}")
    return margins


def _read_shared(
    shared: Any, form: TableFormat, formulas: Sequence[str], margins: Sequence[str]
) -> set[frozenset[str]] | None:
    """Return the terms with one coefficient for all outcomes, or None if all else is shared too."""
    shared = bool(form.cluster) if shared is None else shared
    is_flag = isinstance(shared, bool | np.bool_)
    terms = [set(map(syntax.term_key, syntax.parse(text))) for text in dict.fromkeys(formulas)]
    if is_flag and shared:
        if len(set(margins)) > 1 or len(terms) > 1:
            raise ValueError(
                "The outcomes share one baseline and one set of coefficients, so they need one "
                "margin and one formula. To share only some terms, list them in shared."
            )
        return None
    if len(form.cluster) > 1:
        raise ValueError(
            "In clusters within clusters a member's place means nothing, so all members share one "
            "baseline and one set of coefficients. Leave shared out."
        )
    names = [] if is_flag else [shared] if isinstance(shared, str) else shared
    if isinstance(names, Mapping) or not (is_ordered(names) or isinstance(names, set)):
        raise TypeError(f"shared is {shared!r:.80}. Pass True, False or a list of terms.")
    found = set()
    for name in names:
        keys = {
            syntax.term_key(x) for x in syntax.parse(name, "shared") if not syntax.is_intercept(x)
        }
        if not keys or not keys <= set().union(*terms):
            known = sorted({":".join(sorted(key)) for each in terms for key in each} - {"1"})
            raise ValueError(
                f"shared has {name!r}, which is not a term of the formula. Its terms are "
                f"{listed(known) or 'none'}. To share the baseline too, pass shared=True."
            )
        found |= keys
    return None if len(formulas) == 1 else found


def _baselines(
    layout: Layout,
    form: TableFormat,
    margins: Sequence[str],
    cells: Bounds,
    groups: Sequence[np.ndarray],
) -> tuple[tuple[Baseline, ...], list[Parameter]]:
    """Return each group's baseline, and the sites of all their parameters."""
    chosen = []
    for column, group in enumerate(groups):
        source = layout.names(form.event or form.upper or form.main)[column]
        name = f" {layout.outcomes[column]!r}" if len(groups) > 1 else ""
        label = f"The outcome{name} in column {source!r}"
        chosen.append(choose_baseline(margins[column], Bounds(*(x[group] for x in cells)), label))
    baselines, own = zip(*chosen, strict=True)
    if len(groups) == 1:
        return baselines, own[0]
    if all(map(baselines[0].is_like, baselines)):
        return baselines, [over_outcomes(each) for each in zip(*own, strict=True)]
    pairs = zip(layout.outcomes, own, strict=True)
    return baselines, [for_outcome(x, outcome) for outcome, each in pairs for x in each]


def _code(
    layout: Layout, text: str, is_used: np.ndarray, earlier: Coding | None = None
) -> tuple[np.ndarray, Coding, Records]:
    """Learn a formula's coding from the cells that it applies to, and evaluate it on them."""
    names = _variables(text, layout.table)
    records = Records(layout, is_used, names)
    bare = {x.expr for x in syntax.factors(syntax.parse(text)) if not syntax.is_code(x)}
    variables = [describe_variable(records, name, name not in bare) for name in names]
    return *learn_coding(text, variables, records, earlier), records


def _code_margins(
    layout: Layout, formulas: Sequence[str], shares_terms: bool
) -> tuple[tuple[tuple[Coding, tuple[int, ...]], ...], Design]:
    """Return each distinct formula's coding with its outcomes, and the design that they give."""
    codings: list[tuple[Coding, tuple[int, ...]]] = []
    design: Design = {}
    earlier = None
    for text in dict.fromkeys(formulas):
        is_used = np.array([formula == text for formula in formulas])
        matrix, coding, records = _code(layout, text, is_used, earlier)
        add_to_design(design, coding.columns, matrix, records)
        codings.append((coding, tuple(np.flatnonzero(is_used).tolist())))
        earlier = coding if shares_terms else None
    return tuple(codings), design


def _code_dependence(layout: Layout, text: str) -> tuple[Coding, Design]:
    """Return the coding of the formula for the dependence, and its design."""
    matrix, coding, records = _code(layout, text, np.array(True))
    return coding, dependence_design(coding, matrix, records)


def _effects(
    codings: Sequence[tuple[Coding, tuple[int, ...]]],
    design: Design,
    groups: Sequence[np.ndarray],
    shared_terms: Collection[frozenset[str]] | None,
    baselines: Sequence[Baseline],
    tree: Tree,
    taken: set[str],
) -> tuple[tuple[Effect, ...], list[Parameter]]:
    """Return the columns of the margins' design, and the sites of their coefficients.

    ``taken`` has the names that other sites use, and gains those of the new ones.
    """
    outcomes: dict[str, list[int]] = {name: [] for name in design}
    shared = []
    for coding, own in codings:
        for name, term in zip(coding.columns, coding.terms, strict=True):
            outcomes[name] = sorted([*outcomes[name], *own])
            if name not in shared and frozenset(term) in (shared_terms or ()):
                shared.append(name)
    by_group = [
        {name: cells[group] for name, cells in design.items() if index in outcomes[name]}
        for index, group in enumerate(groups)
    ]
    places = [f" for {x!r}" for x in tree.columns] if len(groups) > 1 else [""]
    spreads = measure_spreads(list(zip(places, by_group, strict=True)), shared)

    effects, parameters = [], []
    for name, cells in design.items():
        own = tuple(index for index in outcomes[name] if index < len(groups))
        site = name
        while site in taken or any(f"{site}[{outcome}]" in taken for outcome in tree.columns):
            site += "_coefficient"
        is_shared = len(groups) == 1 or name in shared
        if is_shared and len(meanings := {MEANINGS[baselines[k].margin] for k in own}) > 1:
            raise ValueError(
                f"The term {name!r} cannot be shared, since its coefficients are "
                f"{' and '.join(sorted(meanings))} under these margins."
            )
        units = np.array([baselines[k].unit for k in own])
        each = [
            Parameter(site, "normal", np.zeros(()), WEAK * unit / x.own, unit / x.overall)
            for unit, x in zip(
                [units.max()] if is_shared else units, (spreads[k][name] for k in own), strict=False
            )
        ]
        if not is_shared and len(own) == tree.dim:
            each = [over_outcomes(each)]
        elif not is_shared:
            each = [for_outcome(x, tree.columns[k]) for x, k in zip(each, own, strict=True)]
        common, varies = by_id(cells)
        centre = np.array(np.nanmean(common))
        if varies.any():
            centre = np.array([x[name].mean() if name in x else 0.0 for x in by_group])
        names = tuple(parameter.name for parameter in each)
        effects.append(Effect(name, centre, tuple(outcomes[name]), names, is_shared))
        parameters += each
        taken.update(names)
    return tuple(effects), parameters


def _dependence(
    copula: Copula, design: Design, priors: Mapping[str, Any] | None
) -> tuple[tuple[Effect, ...], list[Parameter]]:
    """Return the columns of the dependence's design, and all the sites of the copula."""
    prior = priors.get(THETA) if isinstance(priors, Mapping) else None
    strength = copula.parameter(bool(design), getattr(prior, "event_dim", None) == 0)
    columns = {name: cells[:, 0] for name, cells in design.items()}
    (spreads,) = measure_spreads([(" of dependence", columns)], [])
    slopes = {
        name: copula.for_free_numbers(f"dependence:{name}", 1 / spread.own, 1 / spread.overall)
        for name, spread in spreads.items()
    }
    effects = (Effect(x, np.array(columns[x].mean()), (), (slopes[x].name,), False) for x in slopes)
    return tuple(effects), [strength, *slopes.values()] if strength else []


def _read_weights(layout: Layout, name: str) -> np.ndarray:
    """Return each id's weight, scaled to a mean of 1.

    The scaling makes unequal weights fractional, which is how ``fit_mle`` knows sampling weights
    from counts. It also gives a posterior the information of as many rows as there are.
    """
    cells = layout.gather(name, lambda column: numbers(layout.table, column, None))
    has_row = layout.rows >= 0
    layout.refuse(
        has_row & ~((cells > 0) & (cells < np.inf)),
        [name],
        "A weight is blank, or is not a positive number",
        "Correct it, or drop those rows yourself.",
    )
    common, varies = by_id(cells)
    layout.refuse(
        has_row & varies[:, None],
        [name],
        f"The weights vary within {varies.sum():,} of the {layout.noun}s",
        f"All the outcomes of one {layout.noun} make one term of the likelihood, with one weight.",
    )
    return common / common.mean() if np.ptp(common) else np.ones_like(common)
