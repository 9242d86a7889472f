"""A design matrix whose coding is fixed once, on the fitted rows, and reused for any others."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.errors import TableError, check_size
from bci_helpers.models.factors import Categories, Factor
from bci_helpers.models.redundancy import Redundancy, independent_columns

CHECKED_ROWS = 200  # enough to show that a term depends on the other rows
FAR_OFF = 5  # how many ranges from zero a variable must lie for its powers to lose precision

type Factors = tuple[Factor, ...]  # those that a term multiplies; the intercept has none


@dataclass(frozen=True, eq=False)
class Term:
    """A fixed term."""

    name: str
    factors: Factors
    width: int  # its columns, before redundant ones were dropped
    kept: Array  # which of those survive, counted from 0
    positions: Array  # where they are in `Design.fixed`

    @property
    def labels(self) -> list[str]:
        """The names of the columns that survive."""
        every = _labels(self.factors) if self.factors else [self.name]
        return [every[position] for position in self.kept]


@dataclass(frozen=True, eq=False)
class GroupTerm:
    """A term with its own coefficients at each level of a grouping, such as ``t | site``."""

    factors: Factors
    by: tuple[Categories, ...]  # each with a dummy for every level

    @property
    def name(self) -> str:
        """The term's name, as Bambi gives it."""
        return f"{_name(self.factors) or 1}|{_name(self.by)}"

    @property
    def factor(self) -> tuple[Any, ...]:
        """The columns that define the groups."""
        return _variables([self.by])

    @property
    def n_levels(self) -> int:
        """The number of groups."""
        return _width(self.by)

    @property
    def labels(self) -> list[str]:
        """The name of each coefficient, level by level."""
        pairs = product(_labels(self.by), _labels(self.factors))
        return [f"{column or 1}|{level}" for level, column in pairs]

    def codes(self, frame: pd.DataFrame) -> Array:
        """Return each row's group."""
        shape = [len(each.levels) for each in self.by]
        return np.ravel_multi_index([each.codes(frame) for each in self.by], shape)

    def values(self, frame: pd.DataFrame) -> Array:
        """Return what a group's coefficients multiply, as rows × coefficients."""
        return multiply(self.factors, frame).astype(float)


@dataclass(frozen=True, eq=False)
class Design:
    """A model's fitted coding: the independent fixed columns, then any group-level ones."""

    terms: dict[str, Term]
    groups: dict[str, GroupTerm]
    redundancy: Redundancy

    def fixed(self, frame: pd.DataFrame) -> Array:
        """Evaluate the fixed columns on any rows."""
        matrix = evaluate(self._fixed(), frame)
        whole = all(len(term.kept) == term.width for term in self.terms.values())
        return matrix if whole else matrix[:, self.redundancy.keep]

    def matrix(self, frame: pd.DataFrame) -> Array:
        """Evaluate the fixed and group-level columns on any rows."""
        grouped = [multiply(term, frame) for term in self._grouped()]
        return np.hstack([self.fixed(frame), *grouped]) if grouped else self.fixed(frame)

    @property
    def labels(self) -> list[str]:
        """Each column's name, as Bambi gives it."""
        terms: list[Term | GroupTerm] = [*self.terms.values(), *self.groups.values()]
        return _distinct(label for term in terms for label in term.labels)

    @property
    def discrete(self) -> set[Any]:
        """The variables that are used as categories."""
        factors = [factor for term in self._fixed() + self._grouped() for factor in term]
        return {name for factor in factors if factor.discrete for name in factor.variables}

    @property
    def fixed_variables(self) -> tuple[Any, ...]:
        """The columns that the fixed terms use."""
        return _variables(self._fixed())

    def interacts(self, a: Hashable, b: Hashable) -> bool:
        """Say whether some fixed or group-level term holds both columns."""
        return any({a, b} <= set(_variables([term])) for term in self._fixed() + self._grouped())

    def inestimable(self, frame: pd.DataFrame) -> Array:
        """Mark the rows that the fit cannot predict, such as treated ones at an untreated level."""
        if not len(self.redundancy.dropped):
            return np.zeros(len(frame), bool)
        return self.redundancy.broken_in(evaluate(self._fixed(), frame))

    def _fixed(self) -> list[Factors]:
        return [term.factors for term in self.terms.values()]

    def _grouped(self) -> list[Factors]:
        return [term.by + term.factors for term in self.groups.values()]


def build_design(
    terms: Sequence[Factors],
    data: pd.DataFrame,
    groups: Sequence[GroupTerm] = (),
    fitted: Array | None = None,
) -> Design:
    """Check the terms, of which any intercept is first, and drop their redundant columns.

    Redundancy is judged on the rows marked as ``fitted``. Without those, the model is one that was
    fitted elsewhere, and it keeps every column.
    """
    if fitted is not None:
        check_size(len(data), sum(map(_width, [*terms, *(g.by + g.factors for g in groups)])))
    matrix = evaluate(terms, data)
    evaluate([group.factors for group in groups], data)  # refuses values that are not finite
    rows = matrix if fitted is None or fitted.all() else matrix[fitted]
    redundancy = Redundancy.find(rows, intercept=() in terms)
    keep = np.arange(matrix.shape[1]) if fitted is None else redundancy.keep

    # A column may itself be called "Intercept", which is the name of the term with no factors.
    names = _distinct(["Intercept", *(_name(term) for term in terms if term)])
    sample = spaced_rows(len(data))[1::2]
    built, start, some_rows = {}, 0, data.take(sample)
    for name, term in zip(names if () in terms else names[1:], terms, strict=True):
        stop = start + _width(term)
        check_rebuilt(name, multiply(term, some_rows), matrix[sample, start:stop])
        positions = np.arange(*np.searchsorted(keep, [start, stop]))
        built[name] = Term(name, term, stop - start, keep[positions] - start, positions)
        start = stop
    design = Design(built, {term.name: term for term in groups}, redundancy)

    if fitted is not None and len(keep) >= len(rows):
        raise TableError(f"{len(rows):,} rows are too few for {matrix.shape[1]:,} coefficients.")
    if fitted is not None and not len(keep):
        raise TableError("A model needs a fixed term that is not zero, such as the intercept.")
    if len(keep) < matrix.shape[1]:
        _refuse_lost_precision(design, data[fitted], rows)
    return design


def multiply(factors: Factors, frame: pd.DataFrame) -> Array:
    """Return every product of one column from each factor, with the last factor varying fastest."""
    block = factors[0](frame) if factors else np.ones((len(frame), 1))
    for factor in factors[1:]:
        products = block[:, :, None] * factor(frame)[:, None, :]
        block = products.reshape(len(frame), prod(products.shape[1:]))
    return block


def spaced_rows(rows: int) -> Array:
    """Pick a few rows from all over a table."""
    return np.arange(0, rows, max(1, rows // CHECKED_ROWS))


def check_rebuilt(name: str, rebuilt: Array | None, fitted: Array) -> None:
    """Refuse a term whose columns, built again for some of the fitted rows, come out otherwise."""
    tolerance = 1e-9 * np.abs(fitted).max(initial=0)
    same_shape = rebuilt is not None and rebuilt.shape == fitted.shape
    if not same_shape or not (np.abs(rebuilt - fitted) <= tolerance).all():
        raise ValueError(
            f"The term {name!r} cannot be rebuilt for other rows as it was fitted, so predictions "
            "would be wrong. If it depends on the other rows, use center() or scale(), or make the "
            "column beforehand. If it is an interaction, write it with *, as in a * b."
        )


def _refuse_lost_precision(design: Design, data: pd.DataFrame, matrix: Array) -> None:
    """Refuse to drop a column, such as a year's fourth power, that only looks redundant.

    It is found by moving each far-off variable near to zero, which cures no true redundancy.
    """
    moved, far_off = data.copy(deep=False), set()
    for name in set(design.fixed_variables) - design.discrete:
        if data[name].dtype == float and 0 < FAR_OFF * np.ptp(data[name]) < abs(data[name].min()):
            moved[name] = data[name] - data[name].min() + np.ptp(data[name])
            far_off.add(name)
    owners = [term for term in design.terms.values() for _ in range(term.width)]
    suspects = []
    for position in design.redundancy.dropped:
        users = [each for each in owners[position].factors if far_off & set(each.variables)]
        computed = len(users) > 1 or any(each.name != str(each.variables[0]) for each in users)
        if computed and np.ptp(matrix[:, position]) > 0:
            suspects.append(position)
    if not suspects:
        return
    near = np.hstack([multiply(term.factors, moved) for term in design.terms.values()])
    keep, _ = independent_columns(np.where(np.isfinite(near), near, 0), "Intercept" in design.terms)
    regained = np.intersect1d(keep, suspects)
    if len(keep) > len(design.redundancy.keep) and len(regained):
        raise TableError(
            f"Rounding error hides whether the term {owners[regained[0]].name!r} adds anything, "
            "because its values lie far from zero. Use center() or poly(), as in poly(year, 4)."
        )


def evaluate(terms: Sequence[Factors], frame: pd.DataFrame) -> Array:
    """Evaluate every column of the terms, redundant or not."""
    starts = np.cumsum([0, *map(_width, terms)])
    matrix = np.empty((len(frame), starts[-1]), order="F")
    for term, start, stop in zip(terms, starts, starts[1:], strict=False):
        matrix[:, start:stop] = block = multiply(term, frame)
        if not np.isfinite(block).all():
            count = (~np.isfinite(block)).any(axis=1).sum()
            raise TableError(f"The term {_name(term)!r} is missing or infinite in {count:,} rows.")
    return matrix


def _width(factors: Factors) -> int:
    return prod(len(factor.labels) for factor in factors)


def _name(factors: Factors) -> str:
    return ":".join(factor.name for factor in factors)


def _labels(factors: Factors) -> list[str]:
    return [":".join(labels) for labels in product(*(factor.labels for factor in factors))]


def _variables(terms: Iterable[Factors]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(name for term in terms for each in term for name in each.variables))


def _distinct(names: Iterable[str]) -> list[str]:
    """Put a name that is already taken between backticks."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name = f"`{name}`"
        taken[name] = None
    return list(taken)
