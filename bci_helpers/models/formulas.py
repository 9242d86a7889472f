"""From a formula to a `Design`.

formulaic parses a formula and multiplies out its terms, and Python's own parser reads what is
inside a call. Both see only stand-ins for the user's names and labels, so that a column called
``C`` or ``class`` is like any other. Such text is called ``code`` below.
"""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import transforms
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver, types
from pandas.api.types import infer_dtype

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.errors import TableError
from bci_helpers.models import design
from bci_helpers.models.design import Design, Factors, GroupTerm
from bci_helpers.models.factors import Categories, Factor, bs, column_factor, read

_NUMPY = "abs clip cos exp log log10 log1p log2 maximum minimum sin sqrt square where"
_KEEP_UNITS = ("I", "C", "abs", "clip", "maximum", "minimum", "where")
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_SCALE = partial(transforms.scale, ddof=0)
# Each of these keeps what it learns from the fitted rows in the dictionary given as `_state`.
_LEARNED: dict[str, Callable[..., Any]] = {"bs": bs, "poly": transforms.poly}
_LEARNED |= {"center": transforms.center, "scale": _SCALE, "standardize": _SCALE}
_USERS_WORD = re.compile(
    r"""(?P<label>'[^']*'|"[^"]*") | `[^`]*`
      | (?<![\w.]) (?!(True|False|None)\b) [^\W\d][\w.]*+ (?!\s*(\(|=[^=]))  # no call or keyword
    """,
    re.VERBOSE,
)

type Product = tuple[str, ...]  # a term, as the code of the factors that it multiplies


def _hide(formula: str) -> str:
    """Swap each name and label for a plain identifier that spells it in hexadecimal."""

    def stand_in(word: re.Match[str]) -> str:
        return f"_{'label' if word['label'] else 'name'}_{word[0].strip('`').encode().hex()}"

    text = _USERS_WORD.sub(stand_in, formula).replace("{", "I(").replace("}", ")")
    return re.sub(r"(?<=\w)\s+\(", "(", text)  # Bambi allows a space, as in log (x)


def _show(code: str | ast.AST) -> str:
    """Put the user's names and labels back."""
    text = code if isinstance(code, str) else ast.unparse(code)
    return re.sub(r"_(?:name|label)_([0-9a-f]*)", lambda x: bytes.fromhex(x[1]).decode(), text)


@lru_cache(maxsize=4096)
def _columns(code: str) -> tuple[str, ...]:
    """List the columns that some code reads. In C(g, Sum), only the first argument is one."""
    if code.startswith("C(") and (arguments := _arguments(_tree(code))):
        code = ast.unparse(arguments[0])
    return tuple(dict.fromkeys(map(_show, re.findall(r"_name_\w*", code))))


def _tree(code: str) -> Any:
    return ast.parse(code.strip(), mode="eval").body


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
    parser = DefaultFormulaParser(operator_resolver=_Operators())
    try:
        sides: Any = parser.get_terms(_with_group_intercepts(_hide(formula)))
        if len(getattr(sides, "lhs", [])) != 1 or len(next(iter(sides.lhs)).factors) != 1:
            raise SyntaxError("the response must be one column or call, such as I(a - b)")
        if any("|" in str(term) and len(term.factors) > 1 for term in sides.rhs):
            raise SyntaxError("a group-level term can only be added, as in x + (1 | site)")
    except (FormulaicError, SyntaxError, IndexError) as error:
        reason = _show(str(error).splitlines()[0])
        raise ValueError(
            f"Cannot read the formula {formula[:200]!r} ({reason}). Put a column name that holds "
            "spaces or symbols between backticks, as in y ~ `net use` + x."
        ) from None

    terms: dict[Product, list[Product]] = {(): []}
    for term in sides.rhs:
        pieces, _, grouping = ":".join(each.expr for each in term.factors).partition("|")
        by = tuple(grouping.split(":")) if grouping else ()
        terms.setdefault(by, []).append(tuple(each for each in pieces.split(":") if each != "1"))
    terms[()].sort(key=bool)  # the intercept comes first

    def columns(products: list[Product]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(x for term in products for code in term for x in _columns(code)))

    code, _, level = str(next(iter(sides.lhs))).removesuffix("]").partition("[")
    every = columns([term + by for by in terms for term in terms[by]])
    label = _show(level).strip("'\"") if level else None
    return Formula(_show(code), _columns(code), columns(terms[()]), every, code, label, terms)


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


def changes_scale(formula: str) -> bool:
    """Say whether the response is a log, a power or the like, so that ratios of it mean nothing."""

    def changes(node: ast.AST) -> bool:
        if isinstance(node, ast.Compare) or not _columns(ast.unparse(node)):
            return False
        if isinstance(node, ast.Call) and _show(node.func).removeprefix("np.") not in _KEEP_UNITS:
            return True
        if isinstance(node, ast.BinOp):
            left, right = (set(_columns(ast.unparse(side))) for side in (node.left, node.right))
            power = isinstance(node.op, ast.Pow) or (isinstance(node.op, ast.Mult) and left & right)
            if power or (isinstance(node.op, ast.Div) and not left):
                return True
        return any(map(changes, ast.iter_child_nodes(node)))

    return changes(_tree(_hide(formula).partition("~")[0]))


class _Coder:
    """Fixes what a formula's factors mean on one table: as the user gave it, and cleaned."""

    def __init__(self, table: pd.DataFrame, data: pd.DataFrame) -> None:
        self.table, self.data = table, data

    def factor(self, code: str) -> Factor:
        """Return a column or a call as a factor."""
        name, columns = _show(code), _columns(code)
        if not columns:
            raise ValueError(f"The term {name!r} uses no column.")
        if code.isidentifier():
            return column_factor(self.data, name)
        try:
            if code.startswith("C("):
                return self.categories(code)
            source = self._source(code)
            values = source(self.data)
        except (ArithmeticError, IndexError, SyntaxError, TypeError, ValueError) as error:
            advice = ""
            for column in self.data[list(columns)].select_dtypes("category"):
                kind = "an ordered" if tables.is_ordered(self.data[column]) else "a"
                advice = f" Column {column!r} is {kind} category: compare it with a label by ==."
            reason = _show(str(error)).rstrip(".")
            raise TableError(f"Cannot compute the term {name!r}: {reason}.{advice}") from None
        if values.dtype.kind not in "fiub":
            return self.categories(code)
        undefined = code.partition("(")[0] in _LEARNED and not np.isfinite(values).all()
        if undefined and (self.data[list(columns)].nunique() == 1).all():
            return replace(column_factor(self.data, columns[0]), name=name)  # scale(a constant)
        width = values.size // len(values)
        return Factor(name, columns, source, range(width) if width > 1 else ())

    def categories(self, code: str) -> Categories:
        """Take the values of a column or a call as labels, even if they are numbers."""
        if code.startswith("C("):
            return self._with_coding(code)
        name, source = _show(code), self._source(code)
        codes, levels = pd.factorize(source(self.data), sort=True)
        spellings = levels.tolist()
        if code.isidentifier() and not isinstance(levels, pd.Categorical):  # "Yes" is now 1.0
            written = tables.column(self.table, name).iloc[np.unique(codes, return_index=True)[1]]
            spellings = [each.strip() if isinstance(each, str) else each for each in written]
        elif isinstance(_tree(code), ast.Compare):
            spellings = [bool(level) for level in spellings]
        return Categories(name, _columns(code), source, spellings, levels=pd.Index(levels.tolist()))

    def _with_coding(self, code: str) -> Categories:
        """Read C(g), C(g, Sum) or C(g, Treatment("b"))."""
        values, *options = _arguments(_tree(code))
        categories = self.categories(ast.unparse(values))
        coding = _show(options[0]).partition("(")[0] if options else "Treatment"
        if coding not in ("Treatment", "Sum") or len(options) > 1:
            raise ValueError('write C(g), C(g, Sum) or C(g, Treatment("reference label"))')
        sums = coding == "Sum"
        reference = len(categories.tags) - 1 if sums else 0
        if options and (named := _arguments(options[0])):
            reference = tables.find_label(_literal(named[0]), categories.tags, categories.name)
        return replace(categories, name=_show(code), reference=reference, sum_to_zero=sums)

    def _source(self, code: str) -> Callable[[pd.DataFrame], Any]:
        """Return the function that computes some code from any rows."""
        return partial(_apply, _as_array, [self._read(_tree(code))], {})

    def _read(self, node: ast.expr) -> Any:
        """Return a constant's value, and for anything else a function of the rows."""
        match node:
            case ast.Name() if _is_column(node):
                return partial(read, _show(node))
            case ast.Name() | ast.Constant():
                return _literal(node)
            case ast.UnaryOp(sign, value) if type(sign) in _ARITHMETIC:
                return partial(_apply, _ARITHMETIC[type(sign)], [self._read(value)], {})
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                sides = [self._read(left), self._read(right)]
                return partial(_apply, _ARITHMETIC[type(sign)], sides, {})
            case ast.Compare(left, [sign], [right]) if type(sign) in _COMPARISONS:
                sides = [self._compared(left, right), self._compared(right, left)]
                truth = partial(_apply, _COMPARISONS[type(sign)], sides, {})
                return partial(_apply, operator.mul, [1.0, truth], {})  # so that truths add up
            case ast.Call(ast.Name("I"), [value], []):
                return self._read(value)
            case ast.Call(name, arguments, keywords):
                function = _function(ast.unparse(name))
                if self._is_category(_arguments(node)[0]):
                    raise ValueError(f"{_show(name)} needs numbers")
                options = {each.arg: self._read(each.value) for each in keywords}
                return partial(_apply, function, [*map(self._read, arguments)], options)
        raise ValueError(f"{_show(node)} has no meaning there")

    def _compared(self, node: ast.expr, other: ast.expr) -> Any:
        """Read one side of a comparison, swapping a label for its value once cleaned."""
        value = self._read(node)
        if callable(value) or not (isinstance(value, str) or self._is_category(other)):
            return value
        if not _is_column(other):
            raise ValueError("a label can only be compared with a column")
        known = self.categories(ast.unparse(other))
        return known.levels.tolist()[tables.find_label(value, known.tags, known.name)]

    def _is_category(self, node: ast.expr) -> bool:
        return _is_column(node) and self.data[_show(node)].dtype == "category"


def _is_column(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id.startswith("_name_")


def _literal(node: ast.expr) -> Any:
    """Return a label without its quotes, or a number, True, False or None."""
    is_label = isinstance(node, ast.Name) and node.id.startswith("_label_")
    return _show(node)[1:-1] if is_label else ast.literal_eval(node)


def _arguments(node: ast.AST) -> list[ast.expr]:
    return [*node.args, *(x.value for x in node.keywords)] if isinstance(node, ast.Call) else []


def _function(name: str) -> Callable[..., Any]:
    """Look up a function that a formula may call. Each use of one gets its own memory."""
    if name in _LEARNED:
        return partial(_LEARNED[name], _state={})
    if name.removeprefix("np.") in _NUMPY.split():
        return getattr(np, name.removeprefix("np."))
    if name == "offset":
        raise ValueError("use exposure= in place of offset()")
    known = ", ".join(["C", "I", *_LEARNED, *_NUMPY.split()])
    raise ValueError(f"it calls an unknown function, {name}. A formula may use {known}")


def _apply(function: Callable[..., Any], arguments: list, options: dict, rows: pd.DataFrame) -> Any:
    """Call a function, having computed those of its arguments that depend on the rows."""

    def value(argument: Any) -> Any:
        return argument(rows) if callable(argument) else argument

    with np.errstate(all="ignore"):  # the design refuses a value that is not finite, by name
        return function(*map(value, arguments), **{key: value(x) for key, x in options.items()})


def _as_array(values: Any) -> Any:
    return values if isinstance(values, pd.Categorical) else np.asarray(values)


def response_values(formula: Formula, table: pd.DataFrame, data: pd.DataFrame) -> pd.Series:
    """Return the response as the user wrote it, or computed, and missing where any input is."""
    if formula.code.isidentifier():
        return tables.column(table, formula.name)
    known = data[list(formula.response)].notna().all(axis=1).to_numpy()
    factor, rows = _Coder(table[known], data[known]).factor(formula.code), data[known]
    if isinstance(factor, Categories):
        values = pd.Categorical.from_codes(factor.codes(rows), factor.tags)
    elif factor.tags:
        raise TableError(f"The response {factor.name!r} must be one number for each row.")
    else:
        values = design.evaluate([(factor,)], rows)[:, 0]
    return pd.Series(values, rows.index, name=factor.name).reindex(data.index)


def formula_design(
    formula: Formula, table: pd.DataFrame, data: pd.DataFrame, fitted: Array
) -> Design:
    """Fix a formula's coding on a table, of which the ``fitted`` rows inform the fit."""
    coder = _Coder(table, data)
    factor = cache(coder.factor)  # a piece is the same factor in every term that holds it
    coded = {
        grouping: _choose_dummies(
            [tuple(map(factor, term)) for term in _with_margins(terms, table, data)]
        )
        for grouping, terms in formula.terms.items()
    }
    fixed, groups = coded.pop(()), []
    for grouping, terms in coded.items():
        by = tuple(replace(coder.categories(x), full=True, sum_to_zero=False) for x in grouping)
        groups += [GroupTerm(term, by) for term in terms]
    return design.build_design(fixed, data, groups, fitted)


def _with_margins(terms: list[Product], table: pd.DataFrame, data: pd.DataFrame) -> list[Product]:
    """Give "no" its own slope where a yes/no column would, as a category, have one.

    Such a column becomes 0 and 1, so ``t:x`` alone would leave x out of the rows that say no.
    """

    def says_yes_or_no(code: str) -> bool:
        if not code.isidentifier():
            return False
        written = infer_dtype(tables.column(table, _show(code)))
        return data[_show(code)].dtype == float and written in ("string", "boolean", "categorical")

    complete, present = list(terms), set(map(frozenset, terms))
    for term in complete:  # which grows, so that a margin gets its own margins too
        for code in term:
            margin = tuple(each for each in term if each != code)
            if frozenset(margin) not in present and says_yes_or_no(code):
                complete.append(margin)
                present.add(frozenset(margin))
    return sorted(complete, key=bool)  # the intercept comes first


def _choose_dummies(terms: list[Factors]) -> list[Factors]:
    """Give a category all of its dummies in each term where no other term stands in for one.

    In ``x + g:x`` the slope of x is that of g's reference level, so ``g:x`` leaves that level out.
    In ``g:x`` alone it must not.
    """
    coded: dict[Factors, Factors] = {}
    earlier: dict[frozenset[Factor], list[set[Categories]]] = {}
    for term in sorted(terms, key=len):
        categories = {each for each in term if isinstance(each, Categories)}
        same_numbers = earlier.setdefault(frozenset(term) - categories, [])
        full: dict[Factor, Factor] = {
            each: replace(each, full=True)
            for each in categories
            if not any(categories - {each} <= other for other in same_numbers)
        }
        coded[term] = tuple(full.get(each, each) for each in term)
        same_numbers.append(categories)
    return [coded[term] for term in terms]
