"""Reading a formula: formulaic multiplies out its terms, which are kept as code."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver, types

from bci_helpers.models.expressions import columns_in, hide, show

CATEGORY = re.compile(
    r"""C\( (?P<values>.+?)                            # C(g)
        (,\s (\w+=)? (?P<coding>\w+)                   # C(g, Sum)
            (\( (\w+=)? (?P<reference>[^()]*) \))?     # C(g, Treatment("b"))
        )? \)""",
    re.VERBOSE,
)

type Product = tuple[str, ...]  # a term, as the code of the factors that it multiplies


class Formula(NamedTuple):
    """A formula with its terms multiplied out, and the columns that it uses, by role."""

    name: str  # the response, as text
    response: tuple[str, ...]
    fixed: tuple[str, ...]
    predictors: tuple[str, ...]  # the fixed ones, then those used only in group-level terms
    code: str  # of the response
    level: str | None  # the label in y["yes"] ~ x
    terms: dict[Product, list[Product]]  # by grouping; the fixed terms have the empty one


@lru_cache(maxsize=128)
def variables(formula: str) -> Formula:
    """Read a formula such as ``y ~ t * x + (1 | site)``."""
    if not isinstance(formula, str) or "~" not in formula:
        raise ValueError(f"The formula {formula!r} needs a response, as in y ~ treatment + x.")
    try:
        response, terms = _multiply_out(_with_group_intercepts(hide(formula)))
    except (FormulaicError, SyntaxError, IndexError) as error:
        reason = show(str(error).splitlines()[0])
        raise ValueError(
            f"Cannot read the formula {formula[:200]!r} ({reason}). Put a column name that holds "
            "spaces or symbols between backticks, as in y ~ `net use` + x."
        ) from None
    code, _, level = response.removesuffix("]").partition("[")
    return Formula(
        name=show(code),
        response=_columns([(code,)]),
        fixed=_columns(terms[()]),
        predictors=_columns([term + by for by in terms for term in terms[by]]),
        code=code,
        level=show(level).strip("'\"") if level else None,
        terms=terms,
    )


def values_of(code: str) -> str:
    """Return the first argument of C(), and any other code as it is."""
    category = CATEGORY.fullmatch(code)
    return category["values"] if category else code


def _columns(terms: list[Product]) -> tuple[str, ...]:
    return columns_in(" ".join(values_of(code) for term in terms for code in term))


def _multiply_out(code: str) -> tuple[str, dict[Product, list[Product]]]:
    """Return the response, and the terms by grouping."""
    sides: Any = DefaultFormulaParser(operator_resolver=_Operators()).get_terms(code)
    response = [factor.expr for term in getattr(sides, "lhs", []) for factor in term.factors]
    if len(response) != 1:
        raise SyntaxError("the response must be one column or call, such as I(a - b)")
    terms: dict[Product, list[Product]] = {(): []}
    for term in sides.rhs:
        pieces, _, grouping = ":".join(each.expr for each in term.factors).partition("|")
        if grouping and len(term.factors) > 1:
            raise SyntaxError("a group-level term can only be added, as in x + (1 | site)")
        by = tuple(grouping.split(":")) if grouping else ()
        terms.setdefault(by, []).append(tuple(each for each in pieces.split(":") if each != "1"))
    terms[()].sort(key=bool)  # the intercept comes first
    return response[0], terms


def _with_group_intercepts(text: str) -> str:
    """Write out the intercept that (x | site) implies."""
    characters, opened = list(text), []
    for position, character in enumerate(text):
        if character == "(":
            opened.append(position)
        elif character in "|)" and not opened:
            raise SyntaxError(f"{character} is outside any brackets")
        elif character == "|" and text[opened[-1] - 1].isalnum():
            raise SyntaxError("| has no meaning inside a call")
        elif character == "|":
            characters[opened[-1]] = "(1 + "
        elif character == ")":
            opened.pop()
    return "".join(characters)


class _Operators(DefaultOperatorResolver):
    """formulaic's operators, with Bambi's meaning for ``|`` and its order of terms for ``**``."""

    @property
    def operators(self) -> list[types.Operator]:
        def group(terms: Any, groupings: Any) -> Any:
            pairs = [f"{term}|{by}" for term in terms for by in groupings if by != "1"]
            return types.OrderedSet(types.Term([types.Factor(pair)]) for pair in pairs)

        def power(terms: Any, exponent: Any) -> Any:
            if len(terms) == 1:  # formulaic would read x**2 as x
                raise SyntaxError(f"write I({next(iter(terms))} ** {next(iter(exponent))})")
            crossed = usual_power.to_terms(terms, exponent)
            return types.OrderedSet(sorted(crossed, key=lambda term: term.degree))

        usual = super().operators
        usual_power = next(each for each in usual if each.symbol == "**")
        return [
            *(each for each in usual if each.symbol not in ("|", "**", "^", ".")),
            types.Operator("|", arity=2, precedence=50, to_terms=group),
            types.Operator("**", arity=2, precedence=usual_power.precedence, to_terms=power),
        ]
