"""A design matrix whose coding is fixed once, on the fitted rows, and reused for any others."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.core.limits import check_size
from bci_helpers.errors import TableError
from bci_helpers.models.factors import Categories, Column, Factor
from bci_helpers.models.redundancy import Redundancy, independent_columns, invert, orthogonalise

__all__ = [
    "Design",
    "GroupTerm",
    "Term",
    "build_design",
    "independent_columns",
    "invert",
    "orthogonalise",
]

CHECKED_ROWS = 200  # enough to show that a term depends on the other rows
FAR_OFF = 5  # how many ranges from zero a variable must lie for its powers to lose precision

type Factors = tuple[Factor, ...]
"""The factors that a term multiplies. The intercept has none."""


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
        plain = all(factor.labels == [factor.name] for factor in self.factors)
        every = [self.name] if plain else _labels(self.factors)
        return [every[position] for position in self.kept]


@dataclass(frozen=True, eq=False)
class GroupTerm:
    """A term with its own coefficients at each level of a grouping, such as ``t | site``."""

    factors: Factors
    by: tuple[Categories, ...]

    @property
    def name(self) -> str:
        """The term's name, as Bambi gives it."""
        return f"{_name(self.factors) or 1}|{_name(self.by)}"

    @property
    def factor(self) -> tuple[Any, ...]:
        """The columns that define the groups."""
        return _variables(self.by)

    @property
    def n_levels(self) -> int:
        """The number of groups."""
        return prod(len(each.levels) for each in self.by)

    @property
    def labels(self) -> list[str]:
        """The name of each coefficient, level by level."""
        levels = [[f"{each.name}[{level}]" for level in each.spellings] for each in self.by]
        columns = _labels(self.factors) if self.factors else ["1"]
        return [f"{column}|{':'.join(level)}" for level in product(*levels) for column in columns]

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
        terms = [term for term in self.terms.values() if len(term.kept)]
        matrix = np.empty((len(frame), sum(len(term.kept) for term in terms)), order="F")
        for term in terms:
            block = multiply(term.factors, frame)
            _refuse_gaps(term.name, block)
            span = slice(term.positions[0], term.positions[-1] + 1)
            matrix[:, span] = block if len(term.kept) == term.width else block[:, term.kept]
        return matrix

    def matrix(self, frame: pd.DataFrame) -> Array:
        """Evaluate the fixed and group-level columns on any rows."""
        blocks = [self.fixed(frame)]
        for term in self.groups.values():
            values = term.values(frame)
            block = np.zeros((len(frame), term.n_levels, values.shape[1]))
            block[np.arange(len(frame)), term.codes(frame)] = values
            blocks.append(block.reshape(len(frame), -1))
        return np.hstack(blocks) if self.groups else blocks[0]

    @property
    def labels(self) -> list[str]:
        """Each column's name, as Bambi gives it."""
        terms: list[Term | GroupTerm] = [*self.terms.values(), *self.groups.values()]
        return _distinct(label for term in terms for label in term.labels)

    @property
    def discrete(self) -> set[Any]:
        """The variables that are used as categories."""
        return set(_variables(each for term in self._products() for each in term if each.discrete))

    @property
    def fixed_variables(self) -> tuple[Any, ...]:
        """The columns that the fixed terms use."""
        return _variables(factor for term in self.terms.values() for factor in term.factors)

    @property
    def variables(self) -> tuple[Any, ...]:
        """The columns that any term uses, those of the fixed terms first."""
        return _variables(factor for term in self._products() for factor in term)

    def interacts(self, a: Hashable, b: Hashable) -> bool:
        """Say whether some fixed or group-level term holds both columns."""
        return any({a, b} <= set(_variables(term)) for term in self._products())

    def inestimable(self, frame: pd.DataFrame) -> Array:
        """Mark the rows whose prediction the fitted rows do not determine.

        If no treated row has some level of g, ``t * g`` cannot predict a treated row at that level.
        Such a row breaks a relation among the columns that held in every fitted row.
        """
        if not len(self.redundancy.dropped):
            return np.zeros(len(frame), bool)
        every = _every_column([term.factors for term in self.terms.values()], frame)
        return self.redundancy.broken_in(every)

    def _products(self) -> list[Factors]:
        fixed = [term.factors for term in self.terms.values()]
        return fixed + [term.factors + term.by for term in self.groups.values()]


def build_design(
    terms: Sequence[Factors],
    data: pd.DataFrame,
    groups: Sequence[GroupTerm] = (),
    fitted: Array | None = None,
    drop: bool = True,
) -> Design:
    """Find which of the terms' columns the rows can tell apart, and check their coding.

    Parameters
    ----------
    terms, groups
        The fixed terms, with any intercept first, and the group-level ones.
    data : DataFrame
        The rows.
    fitted : array of bool, optional
        The rows that inform the fit, on which redundancy is judged. By default, all.
    drop : bool
        Whether to leave out redundant columns. A model that was fitted elsewhere needs them all.
    """
    widths = [_width(term) for term in terms]
    if drop:
        grouped = sum(term.n_levels * _width(term.factors) for term in groups)
        check_size(len(data), sum(widths) + grouped)
    # A column may itself be called "Intercept", which is the name of the term with no factors.
    names = _distinct(["Intercept", *(_name(term) for term in terms if term)])
    intercept = () in terms
    names = names if intercept else names[1:]
    starts = np.cumsum([0, *widths])

    matrix = _every_column(terms, data)
    sample = spaced_rows(len(data))[1::2]
    some_rows = data.take(sample)
    for name, term, start, stop in zip(names, terms, starts, starts[1:], strict=False):
        _refuse_gaps(name, matrix[:, start:stop])
        check_rebuilt(name, multiply(term, some_rows), matrix[sample, start:stop])
    for group in groups:
        _refuse_gaps(group.name, group.values(data))

    if fitted is not None and not fitted.all():
        matrix, data = matrix[fitted], data[fitted]
    redundancy = Redundancy.find(matrix, intercept)
    keep = redundancy.keep if drop else np.arange(matrix.shape[1])
    if drop and len(keep) >= len(data):
        raise TableError(f"{len(data):,} rows are too few for {matrix.shape[1]:,} coefficients.")
    if drop and not len(keep):
        raise TableError("Every fixed term is zero in every row.")

    built = {}
    for name, term, start, width in zip(names, terms, starts, widths, strict=False):
        positions = np.arange(*np.searchsorted(keep, [start, start + width]))
        built[name] = Term(name, term, width, keep[positions] - start, positions)
    design = Design(built, {term.name: term for term in groups}, redundancy)
    if drop:
        varying = [each for each in redundancy.dropped if np.ptp(matrix[:, each]) > 0]
        del matrix
        _refuse_lost_precision(design, data, varying)
    return design


def multiply(factors: Factors, frame: pd.DataFrame) -> Array:
    """Return every product of one column from each factor, with the last factor varying fastest."""
    if not factors:
        return np.ones((len(frame), 1))
    block = factors[0](frame)
    for factor in factors[1:]:
        columns = factor(frame)
        width = block.shape[1] * columns.shape[1]
        block = (block[:, :, None] * columns[:, None, :]).reshape(len(frame), width)
    return block


def spaced_rows(rows: int) -> Array:
    """Pick a few rows from all over a table."""
    return np.arange(0, rows, max(1, rows // CHECKED_ROWS))


def check_rebuilt(name: str, rebuilt: Array | None, fitted: Array) -> None:
    """Refuse a term whose columns, built again for some of the fitted rows, come out otherwise."""
    if rebuilt is not None and rebuilt.shape == fitted.shape:
        if (rebuilt == fitted).all():
            return
        if np.allclose(rebuilt, fitted, rtol=0, atol=1e-9 * np.abs(fitted).max()):
            return
    raise ValueError(
        f"The term {name!r} cannot be rebuilt for other rows as it was fitted, so predictions "
        "would be wrong. If it depends on the other rows, use center() or scale(), or make the "
        "column beforehand. If it is an interaction, write it with *, as in a * b."
    )


def _refuse_gaps(name: str, block: Array) -> None:
    if not np.isfinite(block).all():
        count = (~np.isfinite(block)).any(axis=1).sum()
        raise TableError(f"The term {name!r} is missing or infinite in {count:,} rows.")


def _refuse_lost_precision(design: Design, data: pd.DataFrame, dropped: list[int]) -> None:
    """Refuse to drop a column, such as a year's fourth power, that only looks redundant.

    It is found by moving each far-off variable near to zero, which cures no true redundancy.
    """
    if not dropped:
        return
    numbers = set(design.fixed_variables) - design.discrete
    far_off = {name for name in numbers if data[name].dtype == float and _is_far_off(data[name])}
    terms = list(design.terms.values())
    owners = [term for term in terms for _ in range(term.width)]
    suspects = [each for each in dropped if _computes_with(owners[each].factors, far_off)]
    if not suspects:
        return

    moved = data.copy(deep=False)
    for name in far_off:
        moved[name] = data[name] - data[name].min() + np.ptp(data[name])
    matrix = _every_column([term.factors for term in terms], moved)
    matrix[~np.isfinite(matrix)] = 0
    keep, _ = independent_columns(matrix, intercept="Intercept" in design.terms)
    regained = np.intersect1d(keep, suspects)
    if len(keep) > len(design.redundancy.keep) and len(regained):
        raise TableError(
            f"Rounding error hides whether the term {owners[regained[0]].name!r} adds anything to "
            "the others, because its values lie far from zero. Use center() or poly(), as in "
            "poly(year, 4), or subtract a round number from the column."
        )


def _is_far_off(values: pd.Series) -> bool:
    return bool(0 < FAR_OFF * np.ptp(values) < abs(values.min()))


def _computes_with(factors: Factors, names: set[Any]) -> bool:
    """Say whether a term is a product of these columns or a function of one."""
    users = [factor for factor in factors if names.intersection(factor.variables)]
    return len(users) > 1 or any(not isinstance(each.source, Column) for each in users)


def _every_column(terms: Sequence[Factors], frame: pd.DataFrame) -> Array:
    starts = np.cumsum([0, *(_width(term) for term in terms)])
    matrix = np.empty((len(frame), starts[-1]), order="F")
    for term, start, stop in zip(terms, starts, starts[1:], strict=False):
        matrix[:, start:stop] = multiply(term, frame)
    return matrix


def _width(factors: Factors) -> int:
    return prod(len(factor.labels) for factor in factors)


def _name(factors: Factors) -> str:
    return ":".join(factor.name for factor in factors)


def _labels(factors: Factors) -> list[str]:
    return [":".join(labels) for labels in product(*(factor.labels for factor in factors))]


def _variables(factors: Iterable[Factor]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(name for factor in factors for name in factor.variables))


def _distinct(names: Iterable[str]) -> list[str]:
    """Put a name that is already taken between backticks."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name = f"`{name}`"
        taken[name] = None
    return list(taken)
