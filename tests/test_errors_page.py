"""The page of errors quotes messages that the package really has, under the right error."""

import ast
import math
import re
from functools import cache
from pathlib import Path

import pytest

import bci_helpers as bci
from bci_helpers import errors
from bci_helpers.core import overlap
from bci_helpers.models import bart

PAGE = (Path(__file__).parents[1] / "book/reference/errors.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
QUOTED = [
    (error, quote)
    for error, text in SECTIONS.items()
    for quote in re.findall(r"^\*\*(.+)\*\*\\$", text, re.MULTILINE)
]
# These are raised as one error, and reach the user inside another.
WRAPPED = {"the SHA256 checksum of … is wrong": "ValueError"}


def wording(node):
    """Return a string literal's text, with … for each value that is formatted into it."""
    if isinstance(node, ast.JoinedStr):
        return "".join(wording(part) or "…" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def messages_in(node, error=None):
    """Yield each string but the docstrings, with the error that it is passed to, if any."""
    if isinstance(node, ast.Expr) and wording(node.value):
        return
    if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("Error"):
        error = node.func.id
    if text := wording(node):
        yield error, text
        return
    for child in ast.iter_child_nodes(node):
        yield from messages_in(child, error)


@cache
def messages():
    files = Path(bci.__file__).parent.rglob("*.py")
    return [each for path in files for each in messages_in(ast.parse(path.read_text("utf-8")))]


def pattern_of(quote):
    return ".*".join(re.escape(piece.strip()) for piece in quote.split("…"))


def raised_as(quote):
    """Return the errors of the messages that hold the quotation's pieces, in order."""
    pattern = re.compile(pattern_of(quote), re.DOTALL)
    return {error for error, text in messages() if pattern.search(text)}


@pytest.mark.parametrize(("error", "quote"), QUOTED)
def test_a_quoted_message_is_in_the_source_under_its_error(error, quote):
    found = raised_as(quote)
    assert found, "no message has these words"
    # A message that is put together before it is raised belongs to no error that we can see.
    assert WRAPPED.get(quote, error) in found or found == {None}


def test_a_reworded_or_misfiled_message_is_noticed():
    assert raised_as("The table has no rows.") == {"TableError"}
    assert not raised_as("The table has no lines.")
    assert not raised_as("Rename all but one. … columns are named")


def test_every_bold_passage_is_checked():
    assert PAGE.count("**") == 2 * len(QUOTED)


def test_every_exported_error_has_a_section_with_messages():
    exported = {name for name in bci.__all__ if name.endswith("Error")}
    assert exported | {"ValueError"} <= {error for error, _ in QUOTED}


def test_every_message_that_is_raised_whole_is_quoted():
    patterns = [re.compile(pattern_of(quote), re.DOTALL) for _, quote in QUOTED]
    unquoted = {
        text
        for error, text in messages()
        if error and text.endswith(".") and not re.match("[a-z]| [A-Z]", text)
        if not any(pattern.search(text) for pattern in patterns)
    }
    assert not unquoted


def test_the_stated_limits_are_the_real_ones():
    prose = " ".join(PAGE.split())
    for statement in (
        f"{errors.MAX_COLUMNS:,} columns and {errors.MAX_CELLS:,} cells",
        f"There may be {errors.MAX_LEVELS} arms",
        f"between {errors.MIN_DRAWS} and {errors.MAX_DRAWS:,} draws",
        f"BART takes {bart.MAX_ROWS:,} rows",
        f"their odds are, on average, within a factor of {math.exp(overlap.BEYOND):.1f}",
        f"tolerated: {overlap.TOLERATED_SHARE:.0%} of the estimand's rows",
    ):
        assert statement in prose
