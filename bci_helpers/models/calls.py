"""What the calls in a formula mean. A formula sees its table and these functions, and no more."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.errors import TableError, choose, listing
from bci_helpers.models import factors
from bci_helpers.models.factors import Apply, Categories, Column, Factor, Numbers, Source
from bci_helpers.models.syntax import COMPARISONS, Node

_NUMPY = "abs clip cos exp log log10 log1p log2 maximum minimum sin sqrt square where"
_ELEMENTWISE = {name: getattr(np, name) for name in _NUMPY.split()}
_KEEP_UNITS = ("I", "C", "abs", "clip", "maximum", "minimum", "where")
_CODINGS = {"C": "Treatment", "T": "Treatment", "S": "Sum"}  # the calls that make categories
_SIGNS = {"+": np.positive, "-": np.negative}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _center(x: Array) -> Callable[[Array], Array]:
    return partial(_standardise, mean=np.nanmean(x), sd=1.0)


def _scale(x: Array) -> Callable[[Array], Array]:
    return partial(_standardise, mean=np.nanmean(x), sd=np.nanstd(x) or 1.0)


def _standardise(x: Array, mean: float, sd: float) -> Array:
    return (x - mean) / sd


# Each of these looks at the fitted rows once, and returns the function to use on any rows.
_LEARNED: dict[str, Callable[..., Any]] = {
    "bs": factors.Spline.learn,
    "center": _center,
    "poly": factors.Polynomial.learn,
    "scale": _scale,
    "standardize": _scale,
}


def variables(node: Node) -> tuple[str, ...]:
    """List the columns that a piece of a formula reads."""
    if node.kind == "name":
        return (node.text,)
    # In C(g, Treatment), the second argument is no column, even if the table has one so named.
    parts = node.parts[:1] if node.kind == "call" and node.text in _CODINGS else node.parts
    return tuple(dict.fromkeys(name for part in parts for name in variables(part)))


def changes_scale(node: Node) -> bool:
    """Say whether a response is a log, a power or the like, so that ratios of it mean nothing."""
    if not node.parts or not variables(node) or node.text in COMPARISONS:
        return False
    if node.kind == "call" and node.text.removeprefix("np.") not in _KEEP_UNITS:
        return True
    first, last = set(variables(node.parts[0])), set(variables(node.parts[-1]))
    power = node.text == "**" or (node.text == "*" and bool(first & last))
    reciprocal = node.text == "/" and not first
    return power or reciprocal or any(changes_scale(part) for part in node.parts)


@dataclass(frozen=True, eq=False)
class Coder:
    """Fixes the meaning of a formula's pieces on one table."""

    table: pd.DataFrame  # as the user gave it, for the spelling of labels
    data: pd.DataFrame  # its cleaned columns

    def factor(self, node: Node, categorical: bool = False) -> Factor:
        """Return a column or call as a factor. ``categorical`` takes even numbers as labels."""
        if node.kind == "name" and not categorical:
            return factors.column_factor(self.data, node.text)
        if not variables(node):
            raise ValueError(f"The term {str(node)!r} uses no column.")
        try:
            if node.kind == "call" and node.text in _CODINGS:
                return self._coded_categories(node)
            source = self._source(node)
            values = source(self.data)
            if categorical or values.dtype.kind not in "fiub":
                return self._categories(str(node), node)
        except TableError:
            raise
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot compute the term {str(node)!r}: {error}.") from None
        labels = factors.number_labels(str(node), values.size // len(values))
        return Numbers(str(node), variables(node), source, labels)

    def _categories(self, name: str, node: Node) -> Categories:
        while node.kind == "call" and node.text == "I" and len(node.parts) == 1:
            node = node.parts[0]
        source = self._source(node)
        codes, levels = pd.factorize(source(self.data), sort=True)
        spellings = levels.tolist()
        if node.kind == "name" and not isinstance(levels, pd.Categorical):
            found, first_rows = np.unique(codes, return_index=True)
            written = tables.column(self.table, node.text).iloc[first_rows[found >= 0]].tolist()
            spellings = [each.strip() if isinstance(each, str) else each for each in written]
        elif node.kind == "operator" and node.text in COMPARISONS:
            spellings = [bool(level) for level in spellings]
        return Categories(name, variables(node), source, pd.Index(levels.tolist()), spellings)

    def _coded_categories(self, node: Node) -> Categories:
        """Read C(g), C(g, Sum) or C(g, Treatment("b")), or the short forms S(g) and T(g, "b")."""
        categories = self._categories(str(node), node.parts[0])
        coding, options = _CODINGS[node.text], _without_keywords(node.parts[1:])
        if node.text == "C" and len(options) == 1:
            coding, options = options[0].text, _without_keywords(options[0].parts)
        at_most_a_label = len(options) <= 1 and all(each.kind == "constant" for each in options)
        if coding not in ("Treatment", "Sum") or not at_most_a_label:
            raise ValueError('write C(g), C(g, Sum) or C(g, Treatment("reference label"))')
        reference = len(categories.levels) - 1 if coding == "Sum" else 0
        if options:
            column = str(node.parts[0])
            reference = tables.find_label(options[0].value, categories.spellings, column)
        return replace(categories, reference=reference, sum_to_zero=coding == "Sum")

    def _source(self, node: Node) -> Source:
        if node.kind == "name":
            return Column(node.text)
        if node.kind == "constant":
            return Apply(partial(_constant, node.value))
        if node.kind == "call":
            return self._call(node)
        if node.text in COMPARISONS:
            return self._comparison(node)
        if node.kind == "keyword" or node.text not in _OPERATORS:
            raise ValueError(f"{node} has no meaning there")
        function = _SIGNS[node.text] if len(node.parts) == 1 else _OPERATORS[node.text]
        return Apply(function, tuple(self._numbers(part) for part in node.parts))

    def _numbers(self, node: Node) -> Source:
        if self._is_category(node):
            labels = self.data[node.text].cat.categories
            kind = (
                "an ordered category" if tables.is_ordered(self.data[node.text]) else "a category"
            )
            raise TableError(
                f"Column {node.text!r} is {kind} ({listing(labels)}), so a formula cannot compute "
                f"with it. Compare it with a label, as in I({node} == {labels.tolist()[0]!r}), or "
                "recode it as numbers."
            )
        return self._source(node)

    def _call(self, node: Node) -> Source:
        name = node.text.removeprefix("np.")
        if node.text == "I" and len(node.parts) == 1:
            return self._source(node.parts[0])
        if node.text in _LEARNED:
            argument, options = self._numbers(node.parts[0]), node.parts[1:]
            positional = [self._setting(each) for each in options if each.kind != "keyword"]
            named = {
                each.text: self._setting(each.parts[0])
                for each in options
                if each.kind == "keyword"
            }
            learned = _LEARNED[node.text](argument(self.data), *positional, **named)
            return Apply(learned, (argument,))
        if name in _ELEMENTWISE:
            function = _ELEMENTWISE[name]
            needed = getattr(function, "nin", 3)  # NumPy would overwrite a further argument
            if len(node.parts) != needed:
                raise ValueError(f"{name} takes {needed} argument{'s' * (needed > 1)}")
            read = self._source if name == "where" else self._numbers  # where may choose labels
            first, *others = node.parts
            return Apply(function, (self._numbers(first), *map(read, others)))
        if node.text == "offset":
            raise ValueError("use exposure= in place of offset()")
        if node.text in ("I", *_CODINGS):
            raise ValueError(f"{node} has no meaning there")
        raise ValueError(
            f"it calls an unknown function, {node.text}. A formula may use C, I, bs, center, poly, "
            f"scale, {', '.join(_ELEMENTWISE)}"
        )

    def _setting(self, node: Node) -> Any:
        """Return an option such as the 4 of ``df=4``."""
        if variables(node):
            raise ValueError(f"its option {node} must be a number")
        return node.value if node.kind == "constant" else float(self._source(node)(self.data))

    def _comparison(self, node: Node) -> Source:
        compare = _OPERATORS[node.text]
        left, right = node.parts
        if self._is_label(right, of=left):
            return self._compare_with_label(left, right.value, compare)
        if self._is_label(left, of=right):
            return self._compare_with_label(right, left.value, lambda a, b: compare(b, a))
        if any(isinstance(part.value, str) for part in node.parts):
            raise ValueError("a label can only be compared with a column")
        both_labels = self._is_category(left) and self._is_category(right)
        read = self._source if both_labels and node.text in ("==", "!=") else self._numbers
        return Apply(partial(_compare, compare), (read(left), read(right)))

    def _compare_with_label(self, column: Node, label: Any, compare: Callable[..., Any]) -> Source:
        """Find the levels for which a comparison holds, going by the labels as written."""
        values = tables.column(self.table, column.text)
        labels = tables.read_levels(values, gaps=True)[1]
        tests_equality = compare(0, 1) == compare(1, 0)
        if isinstance(label, str) and tables.is_yes_no(labels):  # any letter case will do
            label = {str(each).casefold(): each for each in labels}.get(label.casefold(), label)
        if tables.is_ordered(values) and not tables.is_yes_no(labels):
            declared = values.cat.categories.tolist()  # a threshold may be a level with no rows
            order = [each.strip() if isinstance(each, str) else each for each in declared]
        elif tests_equality or tables.is_yes_no(labels):
            order = list(labels)
        else:
            raise TableError(
                f"The labels of {column.text!r} have no declared order, so they can be compared "
                "only by == and !=. Declare one with pandas.Categorical(..., ordered=True)."
            )
        label = label.strip() if isinstance(label, str) else label
        threshold = order.index(choose(label, order, f"value of {column.text!r}:", TableError))
        levels = pd.factorize(self.data[column.text], sort=True)[1].tolist()
        matching = [
            level
            for level, each in zip(levels, labels, strict=True)
            if compare(order.index(each), threshold)
        ]
        return Apply(partial(_is_among, matching), (Column(column.text),))

    def _is_category(self, node: Node) -> bool:
        return node.kind == "name" and self.data[node.text].dtype == "category"

    def _is_label(self, node: Node, of: Node) -> bool:
        if node.kind != "constant" or of.kind != "name":
            return False
        return isinstance(node.value, str) or self._is_category(of)


def _without_keywords(arguments: tuple[Node, ...]) -> list[Node]:
    return [each.parts[0] if each.kind == "keyword" else each for each in arguments]


def _constant(value: Any) -> Any:
    """Make a number a NumPy float, whose arithmetic overflows to infinity instead of raising."""
    return value if value is None or isinstance(value, str) else np.float64(value)


def _compare(compare: Callable[..., Any], left: Any, right: Any) -> Array:
    return np.asarray(compare(np.asarray(left), np.asarray(right)), float)


def _is_among(levels: list[Any], values: Any) -> Array:
    return pd.Series(values).isin(levels).to_numpy(float)
