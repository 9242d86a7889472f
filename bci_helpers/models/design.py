"""A design matrix whose coding is fixed once, on the fitted rows, and reused for any others."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.errors import TableError, check_size
from bci_helpers.models.factors import Factor, product
from bci_helpers.models.redundancy import decompose

FAR_OFF = 5  # heuristic: how many ranges from zero a variable lies when its powers lose precision


@dataclass(frozen=True, eq=False, kw_only=True)
class Term(Factor):
    """A fixed term, of whose columns some may be redundant."""

    kept: Array  # the columns that survive, counted from 0
    positions: Array  # where they are in `Design.fixed`


class GroupTerm:
    """A term with its own coefficients at each level of a grouping, such as ``t | site``."""

    def __init__(self, values: Factor, by: Factor) -> None:
        self.values = values  # what a group's coefficients multiply
        self.by = by  # a dummy for every group
        self.name = f"{values.name or 1}|{by.name}"
        self.labels = [f"{column or 1}|{level}" for level in by.labels for column in values.labels]
        self.factor, self.n_levels = by.variables, by.width

    def codes(self, frame: pd.DataFrame) -> Array:
        """Return each row's group."""
        return self.by(frame).argmax(axis=1)


@dataclass(frozen=True, eq=False)
class Design:
    """A model's fitted coding: the independent fixed columns, then any group-level ones."""

    terms: dict[str, Term]
    groups: dict[str, GroupTerm]
    blocks: list[Factor]  # the columns of each fixed term, and then of each group-level one
    keep: Array | slice  # among the columns of the fixed terms
    null_space: Array  # combinations of those columns that were zero in every fitted row
    slack: Array  # how far from zero rounding may take each

    def fixed(self, frame: pd.DataFrame) -> Array:
        """Evaluate the fixed columns on any rows."""
        return evaluate(self.terms.values(), frame)[:, self.keep]

    def matrix(self, frame: pd.DataFrame) -> Array:
        """Evaluate the fixed and group-level columns on any rows."""
        grouped = [block(frame) for block in self.blocks[len(self.terms) :]]
        return np.hstack([self.fixed(frame), *grouped]) if grouped else self.fixed(frame)

    @property
    def labels(self) -> list[str]:
        """Each column's name, as Bambi gives it."""
        fixed = [term.labels[i] or "Intercept" for term in self.terms.values() for i in term.kept]
        return _distinct(fixed + [label for term in self.groups.values() for label in term.labels])

    @property
    def discrete(self) -> set:
        """The variables that are used as categories."""
        return {name for block in self.blocks for name in block.discrete}

    @property
    def fixed_variables(self) -> tuple:
        """The columns that the fixed terms use."""
        return tuple(dict.fromkeys(x for term in self.terms.values() for x in term.variables))

    def interacts(self, a: Hashable, b: Hashable) -> bool:
        """Say whether some fixed or group-level term holds both columns."""
        return any({a, b} <= set(block.variables) for block in self.blocks)

    def inestimable(self, frame: pd.DataFrame) -> Array:
        """Mark the rows that the fit cannot predict, such as treated ones at an untreated level."""
        if not self.slack.size:
            return np.zeros(len(frame), bool)
        return (abs(evaluate(self.terms.values(), frame) @ self.null_space) > self.slack).any(
            axis=1
        )

    def term_name(self, name: str) -> str:
        """Return the term that a name means however it is spaced, or else the name itself."""
        names = [*self.terms, *self.groups]
        unspaced = {term.replace(" ", ""): term for term in names}
        return name if name in names else unspaced.get(str(name).replace(" ", ""), name)


def build_design(
    terms: Sequence[Factor],
    data: pd.DataFrame,
    groups: Sequence[GroupTerm] = (),
    fitted: Array | None = None,
) -> Design:
    """Check the terms, of which any intercept is first, and drop their redundant columns.

    Redundancy is judged on the rows marked as ``fitted``. Without those, the model is one that was
    fitted elsewhere, and it keeps every column.
    """
    blocks = [*terms, *(product(group.by, group.values) for group in groups)]
    if fitted is not None:
        check_size(len(data), sum(block.width for block in blocks))
    evaluate([group.values for group in groups], data)  # refuses values that are not finite
    matrix = evaluate(terms, data)
    if fitted is not None and not fitted.all():
        matrix, data = matrix[fitted], data[fitted]
    rows, width = matrix.shape
    intercept = any(not term.variables for term in terms)
    keep, _, null_space, rounding = decompose(matrix, intercept)
    if fitted is None:
        keep = np.arange(width)
    elif len(keep) >= rows:
        raise TableError(f"{rows:,} rows are too few for {width:,} coefficients.")
    elif not len(keep):
        raise TableError("A model needs a fixed term that is not zero, such as the intercept.")

    # Heuristic: rounding may leave new rows a hundred times as far from zero as the fitted ones.
    slack = 100 * abs(matrix @ null_space).max(axis=0) + rounding
    whole = len(keep) == width
    design = Design(
        terms=_place(terms, keep),
        groups={group.name: group for group in groups},
        blocks=blocks,
        keep=slice(None) if whole else keep,  # a slice copies nothing
        null_space=null_space,
        slack=slack,
    )
    if not whole:
        _refuse_lost_precision(design, data, len(keep))
    return design


def evaluate(terms: Collection[Factor], frame: pd.DataFrame) -> Array:
    """Evaluate every column of the terms, redundant or not."""
    matrix, start = np.empty((len(frame), sum(term.width for term in terms)), order="F"), 0
    for term in terms:
        matrix[:, start : start + term.width] = block = term(frame)
        start += term.width
        if not np.isfinite(block).all():
            count = (~np.isfinite(block)).any(axis=1).sum()
            raise TableError(f"The term {term.name!r} is missing or infinite in {count:,} rows.")
    return matrix


def _place(terms: Iterable[Factor], keep: Array) -> dict[str, Term]:
    """Name the terms, and tell each which of its columns are among those to ``keep``."""
    placed, start = {}, 0
    for term in terms:
        name = term.name if term.variables else "Intercept"
        while name in placed or (name == "Intercept" and term.variables):  # a column of that name
            name = f"`{name}`"
        positions = np.flatnonzero((start <= keep) & (keep < start + term.width))
        placed[name] = Term(**vars(term), kept=keep[positions] - start, positions=positions)
        start += term.width
    return placed


def _refuse_lost_precision(design: Design, data: pd.DataFrame, rank: int) -> None:
    """Refuse to drop a column, such as a year's fourth power, that only looks redundant.

    It is found by moving each far-off variable near to zero, which cures no true redundancy.
    """
    moved, far_off = data.copy(deep=False), set()
    for name in set(design.fixed_variables) - design.discrete:
        values = data[name]
        if values.dtype == float and 0 < FAR_OFF * np.ptp(values) < abs(values.min()):
            moved[name] = values - values.min() + np.ptp(values)
            far_off.add(name)

    suspects = []
    for name, term in design.terms.items():
        used = [str(each) for each in term.variables if each in far_off]
        nonlinear = len(used) > 1 or not set(used) <= set(name.split(":"))
        if nonlinear and len(term.kept) < term.width and np.ptp(term(data)):
            suspects.append(name)
    if not suspects:
        return
    blocks = [
        term(moved) if name in suspects else term(moved)[:, term.kept]
        for name, term in design.terms.items()
    ]
    near = np.nan_to_num(np.hstack(blocks), posinf=0, neginf=0)
    if len(decompose(near, "Intercept" in design.terms).keep) > rank:
        raise TableError(
            f"Rounding error hides whether the term {' or '.join(map(repr, suspects))} adds "
            "anything, because its values lie far from zero. Use center() or poly(), as in "
            "poly(year, 4)."
        )


def _distinct(names: Iterable[str]) -> list[str]:
    """Put a name that is already taken between backticks."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name = f"`{name}`"
        taken[name] = None
    return list(taken)
