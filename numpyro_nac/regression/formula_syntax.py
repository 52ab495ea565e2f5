"""Read a formula's text without evaluating it: its terms, its variables and whether it is safe.

formulaic hands a factor such as ``np.log(age)`` to Python's ``eval``. That is fine for a formula
that the user typed, but not for one that was read from a file, which ``is_safe`` must accept first.
"""

from __future__ import annotations

import ast
import builtins
import itertools
from collections.abc import Collection, Iterator

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Term, Token
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

_CONTRASTS = "treatment sum helmert diff poly SAS"
_NUMPY = (
    "abs arctan ceil clip cos exp expm1 floor isin log log10 log1p log2 maximum minimum pi power "
    "round sign sin sqrt square tanh where"
)
_PLAIN = (
    "C I Q abs bs cc center cr cs exp exp2 log log10 log2 poly scale standardize "
    "Diff Helmert Poly Sum Treatment"
)
_SAFE_NAMES = {
    *_PLAIN.split(),
    *(f"np.{name}" for name in _NUMPY.split()),
    *(f"contr.{name}" for name in _CONTRASTS.split()),
}
_SAFE_SYNTAX = (
    *(ast.BinOp, ast.BoolOp, ast.Compare, ast.UnaryOp, ast.List, ast.Tuple, ast.Dict),
    *(ast.boolop, ast.cmpop, ast.operator, ast.unaryop, ast.Load),
)


def parse(text: object, argument: str = "formula") -> SimpleFormula:
    """Return the terms of a right-hand side, or raise an error that names ``argument``."""
    if not isinstance(text, str):
        raise TypeError(f"{argument} is {text!r:.80}. Pass text, such as 'age + sex'.")
    try:
        formula = Formula(text)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"{argument} {text!r} cannot be read. Put a column's name between backticks if it has "
            f"spaces or symbols. {str(error).splitlines()[0]}"
        ) from None
    if not isinstance(formula, SimpleFormula):
        raise ValueError(
            f"{argument} {text!r} has several parts. Give only a right-hand side, such as "
            "'age + sex', and name the outcome's columns with time and event, or with value."
        )
    if not any(map(is_intercept, formula)):
        raise ValueError(
            f"{argument} {text!r} removes the intercept, but the baseline always has one. Leave "
            "out the 0 or the -1."
        )
    for base, operator in itertools.pairwise(tokenize(text)):
        is_power = operator.kind is Token.Kind.OPERATOR and operator.token in ("^", "**")
        if is_power and base.kind in (Token.Kind.NAME, Token.Kind.PYTHON):
            raise ValueError(
                f"{argument} {text!r} has {operator.token} after {base.token!r}. In a formula that "
                "crosses a term with itself, which adds nothing. Write a power as in I(age**2)."
            )
    return formula


def is_intercept(term: Term) -> bool:
    """Return whether a term is the constant."""
    return all(factor.eval_method is Factor.EvalMethod.LITERAL for factor in term.factors)


def term_key(term: Term) -> frozenset[str]:
    """Return what identifies a term, so that ``a:b`` and ``b:a`` are the same."""
    return frozenset(factor.expr for factor in term.factors)


def factors(formula: SimpleFormula) -> list[Factor]:
    """Return the distinct factors of all the terms, in order."""
    return list(dict.fromkeys(factor for term in formula for factor in term.factors))


def is_code(factor: Factor) -> bool:
    """Return whether a factor is a Python expression, and not a bare name or a number."""
    return factor.eval_method is Factor.EvalMethod.PYTHON


def variables_of(factor: Factor, columns: Collection[str]) -> list[str]:
    """Return the names that a factor takes from the table.

    Args:
        factor: One factor of a formula.
        columns: The table's columns. A name such as ``center`` is a variable only if it is among
            these, and otherwise means formulaic's or Python's object of that name.
    """
    if not is_code(factor):
        return [factor.expr] if factor.eval_method is Factor.EvalMethod.LOOKUP else []
    code, aliases = _syntax_tree(factor)
    calls = [node for node in ast.walk(code) if isinstance(node, ast.Call)]
    functions = [call.func for call in calls]
    names = [
        aliases.get(node.id, node.id)
        for node in ast.walk(code)
        if isinstance(node, ast.Name) and node not in functions
    ]
    found = [x for x in names if x in columns or not (x in TRANSFORMS or hasattr(builtins, x))]
    for call in calls:
        match call:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                found.append(name)
    return list(dict.fromkeys(found))


def is_safe(text: str, variables: Collection[str]) -> bool:
    """Return whether evaluating a formula can do nothing but compute columns from ``variables``.

    A safe formula has only those names, literals, operators, and calls of a fixed list of
    formulaic's transforms and NumPy's elementwise functions.
    """
    trees = (_syntax_tree(factor) for factor in factors(parse(text)) if is_code(factor))
    return all(all(_verdicts(code, aliases, variables)) for code, aliases in trees)


def _verdicts(node: ast.AST, aliases: dict[str, str], variables: Collection[str]) -> Iterator[bool]:
    """Yield, for an expression and for each part of it, whether that part is allowed."""
    parts: list[ast.AST] = []
    match node:
        case ast.Name(name) if aliases.get(name, name) in variables:
            yield True
        case ast.Name() | ast.Attribute():
            yield ast.unparse(node) in _SAFE_NAMES
        case ast.Constant(str(text)):
            # formulaic pastes the text of a call between quotes into code that it then evaluates.
            yield text.isprintable() and not set(text) & set("\"'\\`")
        case ast.Constant(value):
            yield isinstance(value, int | float | None)
        case ast.Call(function, arguments, keywords):
            yield ast.unparse(function) in _SAFE_NAMES
            yield all(keyword.arg and keyword.arg[0] != "_" for keyword in keywords)
            parts = [*arguments, *(keyword.value for keyword in keywords)]
        case _:
            yield isinstance(node, _SAFE_SYNTAX)
            parts = list(ast.iter_child_nodes(node))
    for part in parts:
        yield from _verdicts(part, aliases, variables)


def _syntax_tree(factor: Factor) -> tuple[ast.expr, dict[str, str]]:
    """Parse a Python factor. The dict maps the stand-ins for backticked names to those names."""
    aliases: dict[str, str] = {}
    return ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval").body, aliases
