"""From a formula to a design matrix whose coding is fixed once and reused for any rows."""

from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any

import formulae
import numpy as np
import pandas as pd
from formulae.categorical import ENCODINGS
from formulae.environment import Environment
from scipy.linalg import solve_triangular

from bci_helpers.core.blocks import Array, stack_blocks
from bci_helpers.errors import TableError

MAX_CELLS = 100_000_000
MAX_COLUMNS = 2_000
REDUNDANT = 1e-6  # the share of a column's spread below which earlier columns explain it

# A formula sees its table's columns and these functions, never the caller's variables.
_FUNCTION_NAMES = "abs clip cos exp log log10 log1p log2 maximum minimum sin sqrt square where"
_FUNCTIONS = {name: getattr(np, name) for name in _FUNCTION_NAMES.split()}
_ENVIRONMENT = Environment([_FUNCTIONS | {"np": SimpleNamespace(**_FUNCTIONS)}])


@dataclass(frozen=True)
class Variables:
    """The columns that a formula uses, by role."""

    response: tuple[str, ...]
    fixed: tuple[str, ...]
    predictors: tuple[str, ...]  # the fixed ones, then those used only in group-level terms


def parse(formula: str) -> tuple[Any, Variables]:
    """Parse a formula into formulae's description of it and the columns that it names."""
    try:
        description = formulae.model_description(formula)
    except Exception as error:  # formulae's errors share no narrower base class
        raise ValueError(
            f"Cannot read the formula {formula!r} ({error}). Put a column name that holds spaces "
            "or symbols between backticks, as in y ~ `net use` + x."
        ) from error
    if description.response is None:
        raise ValueError(f"The formula {formula!r} needs a response, as in y ~ treatment + x.")

    def names(terms: list[Any]) -> tuple[str, ...]:
        found = (name for term in terms for name in sorted(term.var_names))
        return tuple(name for name in dict.fromkeys(found) if name and name not in ENCODINGS)

    fixed = description.common_terms
    everything = fixed + description.group_terms
    return description, Variables(names([description.response]), names(fixed), names(everything))


@dataclass(frozen=True, eq=False)
class Design:
    """A formula's fitted coding: the independent fixed columns, then any group-level ones."""

    common: dict[str, Any]
    group: dict[str, Any]
    keep: Array  # positions, among all the fixed columns, of those that are not redundant

    def fixed(self, frame: pd.DataFrame) -> Array:
        """Evaluate the fixed columns on any rows."""
        frame = _unordered(frame)
        columns = [np.asarray(term.eval_new_data(frame)) for term in self.common.values()]
        every = [each for block in columns for each in block.reshape(len(frame), -1).T]
        return np.array([every[position] for position in self.keep], float).T

    def matrix(self, frame: pd.DataFrame) -> Array:
        """Evaluate the fixed and group-level columns on any rows."""
        grouped = [term.eval_new_data(_unordered(frame)).toarray() for term in self.group.values()]
        return np.hstack([self.fixed(frame), *grouped]) if grouped else self.fixed(frame)

    @property
    def labels(self) -> list[str]:
        """Each column's name, as Bambi gives it."""
        fixed = [label for term in self.common.values() for label in term.labels]
        grouped = [label for term in self.group.values() for label in term.labels]
        return [fixed[position] for position in self.keep] + grouped

    @property
    def discrete(self) -> set[str]:
        """The variables that are used as categories."""
        terms = [*self.common.values(), *(term.factor for term in self.group.values())]
        parts = (part for term in terms for part in getattr(term, "components", []))
        return {name for part in parts if part.kind == "categoric" for name in part.var_names}


def _unordered(frame: pd.DataFrame) -> pd.DataFrame:
    """Let new rows lack some levels, which formulae's C() refuses of an ordered categorical."""
    frame = frame.copy(deep=False)
    for name, dtype in frame.dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype):
            frame[name] = frame[name].cat.as_unordered()
    return frame


def build_design(formula: str, data: pd.DataFrame) -> tuple[Design, Array, Array, Any]:
    """Fit a formula's coding to cleaned data.

    Returns
    -------
    design, matrix, triangle, response
        The coding; its fixed columns X; the R of X = ZR, where the columns of Z are orthogonal
        with mean square 1; and formulae's response term.
    """
    description, _ = parse(formula)
    description.common_terms = _without_constants(description.common_terms, data)
    check_size(len(data), _count_columns(description, data))
    try:
        with np.errstate(all="ignore"):
            description.eval(data, _ENVIRONMENT)
            description.response.set_type(data, _ENVIRONMENT)
            description.response.set_data()
    except (KeyError, AttributeError) as error:
        raise ValueError(
            f"The formula {formula!r} calls an unknown function, {getattr(error, 'name', error)}. "
            f"It may use C, I, bs, center, poly, scale, {', '.join(_FUNCTIONS)}."
        ) from None
    common = {term.name: term for term in description.common_terms}
    if not common or any(term.kind == "offset" for term in common.values()):
        raise ValueError("A formula needs a fixed term, and exposure= in place of offset().")
    for term in (*common.values(), description.response.term):
        if count := (~np.isfinite(term.data)).sum():
            raise TableError(f"The term {term.name!r} is missing or infinite in {count:,} rows.")

    matrix = np.column_stack([term.data for term in common.values()]).astype(float, copy=False)
    keep, triangle = independent_columns(matrix, intercept="Intercept" in common)
    if len(keep) >= len(data):
        raise TableError(f"{len(data):,} rows are too few for {matrix.shape[1]:,} coefficients.")
    design = Design(common, {term.name: term for term in description.group_terms}, keep)
    if len(keep) < matrix.shape[1]:
        matrix = matrix[:, keep]
    return design, matrix, triangle, description.response.term


def _without_constants(terms: list[Any], data: pd.DataFrame) -> list[Any]:
    """Drop a term that is another times a constant, which formulae may be unable to code."""
    varying = {name for name, values in data.items() if (values != values.iloc[0]).any()}
    parts = [getattr(term, "components", []) for term in terms]
    whole = [{part.name for part in each} for each in parts]
    rest = [{part.name for part in each if part.var_names & varying} for each in parts]
    return [term for term, a, b in zip(terms, whole, rest, strict=True) if a == b or b not in whole]


def independent_columns(matrix: Array, intercept: bool = True) -> tuple[Array, Array]:
    """Find the columns that earlier ones do not explain, and their triangular factor R.

    With an intercept, which must come first, the others are centred beforehand, so that a far-off
    origin neither costs precision nor makes a column look constant.
    """
    rows, width = matrix.shape
    means = matrix.mean(axis=0) if intercept else np.zeros(width)
    factors = stack_blocks(lambda part: np.linalg.qr(matrix[part] - means, "r"), rows, width)
    compact = np.linalg.qr(factors, "r") / np.sqrt(rows)
    if intercept:
        compact = np.vstack([means, compact])
    spread = np.linalg.norm(compact[int(intercept) :], axis=0)
    basis, keep = np.zeros((len(compact), 0)), []
    for position, values in enumerate(compact.T):
        rest = values - basis @ (basis.T @ values)
        rest -= basis @ (basis.T @ rest)
        size = np.linalg.norm(rest)
        if size > REDUNDANT * spread[position] + 1e-10 * abs(means[position]):
            basis = np.column_stack([basis, rest / size])
            keep.append(position)
    return np.array(keep), np.triu(basis.T @ compact[:, keep])


def invert(triangle: Array) -> Array:
    """Return R⁻¹, which turns coefficients on Z into coefficients on X."""
    return solve_triangular(triangle, np.eye(len(triangle)))


def orthogonalise(matrix: Array) -> Array:
    """Return Z: orthogonal columns that span an intercept (first) and those of ``matrix``."""
    matrix = np.column_stack([np.ones(len(matrix)), matrix])
    keep, triangle = independent_columns(matrix)
    return matrix[:, keep] @ invert(triangle)


def check_size(rows: int, columns: int) -> None:
    """Refuse a matrix that would not fit in a laptop's memory, before it is built."""
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise TableError(
            f"This model needs about {rows:,} rows × {columns:,} columns. The limit is "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells: use fewer terms or sample the rows."
        )


def _count_columns(description: Any, data: pd.DataFrame) -> int:
    """Bound a design's width from the formula and the number of levels alone."""

    def levels(part: Any) -> int:
        return prod(data[name].nunique() for name in part.var_names if name in data)

    def width(part: Any) -> int:
        call = getattr(part, "call", None)
        if call is None:
            return levels(part) if data[part.name].dtype == "category" else 1
        if call.callee in ("bs", "poly"):
            sizes = (getattr(each, "value", 1) for each in (*call.args, *call.kwargs.values()))
            return max(size for size in sizes if isinstance(size, int))
        return levels(part) if call.callee in ("C", "S", "T") else 1

    def term_width(term: Any) -> int:
        return prod(width(part) for part in getattr(term, "components", []))

    grouped = (term_width(term.expr) * levels(term.factor) for term in description.group_terms)
    return sum(map(term_width, description.common_terms)) + sum(grouped)
