"""The grammar of a formula, which is Bambi's: from text to a response and lists of terms.

The text is only ever read into a tree of `Node`. None of it is run as Python.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from bci_helpers.core.limits import MAX_COLUMNS
from bci_helpers.errors import TableError

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
MAX_CALL_TOKENS = 500  # keeps the tree of one call well within Python's recursion limit
MAX_PRODUCTS = 20 * MAX_COLUMNS  # counted before a:b and b:a are merged, so with room to spare

# An operator with a higher number binds more tightly.
_BINDING = {
    "|": 1,
    **dict.fromkeys(COMPARISONS, 2),
    "+": 3,
    "-": 3,
    "*": 4,
    "/": 4,
    ":": 5,
    "**": 6,
}
_CONSTANTS = {"True": True, "False": False, "None": None}
_TOKEN = re.compile(
    r"""(?P<quoted>`[^`]*`)
      | (?P<label>'[^']*'|"[^"]*")
      | (?P<number>(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)
      | (?P<name>[^\W\d][\w.]*)
      | (?P<symbol>\*\*|[=!<>]=|\S)""",
    re.VERBOSE,
)


class Node(NamedTuple):
    """A piece of a formula. As text, it is the name that Bambi gives it."""

    kind: str  # "name", "constant", "operator", "call" or "keyword"
    text: str
    parts: tuple["Node", ...] = ()
    value: Any = None  # of a constant

    def __str__(self) -> str:
        parts = [str(part) for part in self.parts]
        if self.kind == "call":
            return f"{self.text}({', '.join(parts)})"
        if self.kind == "keyword":
            return f"{self.text}={parts[0]}"
        return f" {self.text} ".join(parts) if len(parts) == 2 else self.text + "".join(parts)


type Product = tuple[Node, ...]
"""A term, as the pieces that are multiplied in it. The intercept is the empty product."""


@dataclass(frozen=True)
class Formula:
    """A formula with ``*``, ``/`` and brackets multiplied out."""

    response: Node
    level: str | None  # the label in y["yes"] ~ x
    fixed: list[Product]
    groups: dict[Product, list[Product]]  # each grouping, and the terms that vary by it


def parse(formula: str) -> Formula:
    """Read a formula such as ``y ~ t * x + (1 | site)``."""
    if not isinstance(formula, str):
        raise TypeError(f'A formula is text, as in "y ~ t + x", not {type(formula).__name__}.')
    if "~" not in formula:
        raise ValueError(f"The formula {formula!r} needs a response, as in y ~ treatment + x.")
    try:
        reader = _Reader(formula)
        response, level = reader.response()
        right = reader.expression(_BINDING["|"])  # a group-level term needs its brackets
        reader.expect("the end")
        terms = _expand(right, start=[()])
    except (SyntaxError, RecursionError) as error:
        reason = error if isinstance(error, SyntaxError) else "its brackets are nested too deeply"
        raise ValueError(
            f"Cannot read the formula {formula[:200]!r} ({reason}). Put a column name that holds "
            "spaces or symbols between backticks, as in y ~ `net use` + x."
        ) from None

    fixed: list[Product] = []
    groups: dict[Product, list[Product]] = {}
    for term in sorted(terms, key=bool):  # the intercept comes first
        if isinstance(term, _Grouped):
            groups.setdefault(term.by, []).append(term.term)
        else:
            fixed.append(term)
    return Formula(response, level, fixed, groups)


def parse_response(formula: str) -> Node:
    """Read only the left of a formula."""
    return _Reader(formula).response()[0]


class _Reader:
    """Reads tokens from left to right into a tree."""

    def __init__(self, formula: str) -> None:
        tokens = [(match.lastgroup, match.group()) for match in _TOKEN.finditer(formula)]
        self.unread = [("symbol", "the end"), *reversed(tokens)]

    def peek(self, ahead: int = 0) -> str:
        return self.unread[-1 - ahead][1] if ahead < len(self.unread) else ""

    def accept(self, symbol: str) -> bool:
        found = self.peek() == symbol
        if found:
            self.unread.pop()
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            raise SyntaxError(f"expected {symbol} but found {self.peek()}")

    def response(self) -> tuple[Node, str | None]:
        response, level = self.operand(), None
        if response.kind not in ("name", "call"):
            raise SyntaxError("the response must be a column or a call, such as I(a - b)")
        if self.accept("["):
            label = self.operand()
            level = label.value if label.kind == "constant" else label.text
            self.expect("]")
        self.expect("~")
        return response, level

    def expression(self, tighter_than: int = 0) -> Node:
        left = self.operand()
        while _BINDING.get(symbol := self.peek(), 0) > tighter_than:
            self.unread.pop()
            groups_from_the_right = symbol == "**"
            right = self.expression(_BINDING[symbol] - groups_from_the_right)
            left = Node("operator", symbol, (left, right))
        return left

    def operand(self) -> Node:
        kind, text = self.unread.pop()
        if text in ("+", "-"):
            return Node("operator", text, (self.expression(_BINDING[":"]),))
        if text == "(":
            inside = self.expression()
            self.expect(")")
            return inside
        if text == "{":
            return self.call("I", "}")
        if kind == "number":
            number = int(text) if text.isdigit() else float(text)
            return Node("constant", str(number), value=number)
        if kind == "label":
            return Node("constant", text, value=text[1:-1])
        if kind == "quoted":
            return Node("name", text[1:-1])
        if text in _CONSTANTS:
            return Node("constant", text, value=_CONSTANTS[text])
        if kind == "name":
            return self.call(text, ")") if self.accept("(") else Node("name", text)
        raise SyntaxError(f"expected a term but found {text}")

    def call(self, function: str, closing: str) -> Node:
        unread = len(self.unread)
        arguments = [self.argument()]
        while self.accept(","):
            arguments.append(self.argument())
        self.expect(closing)
        if unread - len(self.unread) > MAX_CALL_TOKENS:
            raise SyntaxError(f"a call of {function}() is too long: make that column beforehand")
        return Node("call", function, tuple(arguments))

    def argument(self) -> Node:
        if self.peek(1) != "=":
            return self.expression()
        keyword = self.unread.pop()[1]
        self.expect("=")
        return Node("keyword", keyword, (self.expression(),))


@dataclass(frozen=True)
class _Grouped:
    """The term of ``(term | by)``."""

    term: Product
    by: Product


def _expand(node: Node, start: list[Any]) -> list[Any]:
    """Add the terms of a sum to ``start``, or take them away, from left to right."""
    steps = []
    while node.kind == "operator" and node.text in ("+", "-") and len(node.parts) == 2:
        steps.append((node.text, node.parts[1]))  # a loop, as a sum may have thousands of terms
        node = node.parts[0]
    steps.append(("+", node))

    terms = {_identity(term): term for term in start}
    for sign, part in reversed(steps):
        adding = sign == "+"
        if part.kind == "operator" and len(part.parts) == 1:
            adding, part = adding == (part.text == "+"), part.parts[0]
        if part.kind == "constant" and part.value == 0:  # "+ 0" means "- 1"
            adding, part = not adding, Node("constant", "1", value=1)
        for term in _multiply_out(part):
            if adding:
                terms.setdefault(_identity(term), term)
            else:
                terms.pop(_identity(term), None)
    return list(terms.values())


def _identity(term: Any) -> Any:
    """Make a:b and b:a the same term."""
    if isinstance(term, _Grouped):
        return frozenset(term.term), frozenset(term.by)
    return frozenset(term)


def _multiply_out(node: Node) -> list[Any]:
    if node.kind in ("name", "call"):
        return [(node,)]
    if node.kind == "constant" and node.value == 1:
        return [()]
    if node.kind != "operator" or node.text in COMPARISONS:
        raise SyntaxError(f"{node} is not a term: arithmetic and comparisons go inside I()")
    if node.text in ("+", "-"):
        return _expand(node, [])

    left = _fixed_terms(node.parts[0], start=[()] if node.text == "|" else [])
    if node.text == "**":
        power = node.parts[1].value
        if not isinstance(power, int) or power < 1 or len(left) < 2:
            raise SyntaxError(f"for the power {node}, write I({node})")
        terms = left
        for _ in range(min(power, len(left)) - 1):
            terms = _distinct(terms + _products(terms, left))
        return terms
    right = _fixed_terms(node.parts[1], start=[])
    if node.text == "|":
        if not left or () in right:
            raise SyntaxError("a group-level term is written as in (1 + x | site)")
        return [_Grouped(term, by) for term in left for by in right]
    if node.text == ":":
        return _products(left, right)
    if node.text == "*":
        return left + right + _products(left, right)
    everything = tuple(piece for term in left for piece in term)
    return left + _products([everything], right)  # a / b nests b within a


def _fixed_terms(node: Node, start: list[Product]) -> list[Product]:
    terms = _expand(node, start)
    if any(isinstance(term, _Grouped) for term in terms):
        raise SyntaxError("a group-level term can only be added, as in x + (1 | site)")
    return terms


def _products(left: list[Product], right: list[Product]) -> list[Product]:
    if len(left) * len(right) > MAX_PRODUCTS:
        raise TableError(f"This formula multiplies out to over {MAX_COLUMNS:,} terms, the limit.")
    return [tuple(dict.fromkeys(a + b)) for a in left for b in right]


def _distinct(terms: list[Product]) -> list[Product]:
    first: dict[frozenset[Node], Product] = {}
    for term in terms:
        first.setdefault(frozenset(term), term)
    return list(first.values())
