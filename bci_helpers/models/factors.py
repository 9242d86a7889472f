"""The pieces that a term multiplies: numbers and categories, each with its coding fixed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.core.limits import check_size
from bci_helpers.errors import TableError

type Source = Callable[[pd.DataFrame], Any]
"""A function from rows to their values."""


@dataclass(frozen=True)
class Column:
    """The source that reads one column."""

    name: Hashable

    def __call__(self, frame: pd.DataFrame) -> Any:
        values = frame[self.name].array
        return values if isinstance(values, pd.Categorical) else np.asarray(values)


@dataclass(frozen=True, eq=False)
class Apply:
    """The source that applies a function to other sources."""

    function: Callable[..., Any]
    arguments: tuple[Source, ...] = ()

    def __call__(self, frame: pd.DataFrame) -> Any:
        with np.errstate(all="ignore"):  # the design refuses a value that is not finite, by name
            return self.function(*[argument(frame) for argument in self.arguments])


@dataclass(frozen=True, eq=False)
class Numbers:
    """A factor of one or more numeric columns."""

    name: str
    variables: tuple[Any, ...]
    source: Source
    labels: list[str]
    discrete: bool = False  # whether the numbers stand for categories that were coded elsewhere

    def __call__(self, frame: pd.DataFrame) -> Array:
        return np.asarray(self.source(frame), float).reshape(len(frame), len(self.labels))


@dataclass(frozen=True, eq=False)
class Categories:
    """A factor of dummies: one for each level but the reference, or for every level if ``full``."""

    name: str
    variables: tuple[Any, ...]
    source: Source
    levels: pd.Index
    spellings: Sequence[Any]  # the levels as the user wrote them
    reference: int = 0
    sum_to_zero: bool = False  # whether the reference is coded -1 in each column instead of 0
    full: bool = False
    discrete: bool = True

    @property
    def labels(self) -> list[str]:
        shown = [self.spellings[level] for level in self._own_column()]
        if self.full and self.sum_to_zero:
            shown.insert(0, "mean")
        return [f"{self.name}[{spelling}]" for spelling in shown]

    def codes(self, frame: pd.DataFrame) -> Array:
        """Return each row's position among the levels."""
        values = self.source(frame)
        if isinstance(values, pd.Categorical):
            codes = np.append(self.levels.get_indexer(values.categories), -1)[values.codes]
        else:
            codes = self.levels.get_indexer(values)
        if (codes < 0).any():
            unknown = values[codes < 0].tolist()[0]
            raise TableError(f"The fitted rows have no level {unknown!r} of {self.name!r}.")
        return codes

    def __call__(self, frame: pd.DataFrame) -> Array:
        codes = self.codes(frame)[:, None]
        dummies = codes == self._own_column()
        if not self.sum_to_zero:
            return dummies
        contrasts = dummies.astype(float) - (codes == self.reference)
        return np.column_stack([np.ones(len(frame)), contrasts]) if self.full else contrasts

    def _own_column(self) -> Array:
        levels = np.arange(len(self.levels))
        return levels if self.full and not self.sum_to_zero else levels[levels != self.reference]


type Factor = Numbers | Categories


def column_factor(data: pd.DataFrame, name: Hashable) -> Factor:
    """Return a cleaned column as it stands: dummies for a category, and otherwise its numbers."""
    dtype = data[name].dtype
    if isinstance(dtype, pd.CategoricalDtype):
        levels = dtype.categories
        return Categories(str(name), (name,), Column(name), levels, levels.tolist())
    return Numbers(str(name), (name,), Column(name), [str(name)])


def number_labels(name: str, width: int) -> list[str]:
    """Name the columns of a numeric factor."""
    return [name] if width == 1 else [f"{name}[{position}]" for position in range(width)]


def choose_dummies(terms: Sequence[tuple[Factor, ...]]) -> list[tuple[Factor, ...]]:
    """Give a category all of its dummies in each term where no other term stands in for one.

    In ``x + g:x`` the slope of x is that of g's reference level, so ``g:x`` leaves that level out.
    In ``g:x`` alone it must not. A term stands in for any product of its numbers with some of its
    categories: ``0 + g`` for the intercept, for instance.
    """
    coded = list(terms)
    earlier: dict[frozenset[Factor], list[set[Factor]]] = {}
    for position in sorted(range(len(terms)), key=lambda position: len(terms[position])):
        term = terms[position]
        categories: set[Factor] = {each for each in term if isinstance(each, Categories)}
        with_same_numbers = earlier.setdefault(frozenset(term) - categories, [])
        factors = []
        for factor in term:
            if isinstance(factor, Categories):
                covered = any(categories - {factor} <= other for other in with_same_numbers)
                factor = factor if covered else replace(factor, full=True)
            factors.append(factor)
        coded[position] = tuple(factors)
        with_same_numbers.append(categories)
    return coded


@dataclass(frozen=True, eq=False)
class Spline:
    """A B-spline basis whose knots are fixed."""

    knots: Array
    degree: int
    intercept: bool
    width: int

    @classmethod
    def learn(
        cls,
        x: Array,
        df: int | None = None,
        degree: int = 3,
        intercept: bool = False,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
    ) -> "Spline":
        """Put knots at the quantiles of ``x``, so as to make ``df`` columns."""
        if not isinstance(df, int | np.integer):
            raise ValueError("it needs a whole number of columns, as in bs(x, df=4)")
        if degree < 0 or df < max(degree + intercept, 1):
            raise ValueError(f"df={df} is too small for degree={degree}")
        check_size(len(x), df)
        lower = x.min() if lower_bound is None else lower_bound
        upper = x.max() if upper_bound is None else upper_bound
        inner = np.quantile(x, np.linspace(0, 1, df - degree - intercept + 2)[1:-1])
        if lower > upper or (inner < lower).any() or (inner > upper).any():
            raise ValueError("its knots must lie between its bounds")
        # A knot on a bound, as when many rows share the top value, would cut those rows off.
        inner = inner[(lower < inner) & (inner < upper)]
        ends = np.ones(degree + 1)
        return cls(np.concatenate([lower * ends, inner, upper * ends]), degree, intercept, df)

    def __call__(self, x: Array) -> Array:
        from scipy.interpolate import BSpline

        if self.knots[0] == self.knots[-1]:
            return np.zeros((len(x), self.width))
        # Each column picks one basis function. Those of knots that were left out stay empty.
        functions = len(self.knots) - self.degree - 1
        picks = np.eye(functions, self.width, k=0 if self.intercept else -1)
        return BSpline(self.knots, picks, self.degree)(x)


@dataclass(frozen=True, eq=False)
class Polynomial:
    """Polynomials of degree 1 upwards that are orthonormal on the fitted rows, or raw powers."""

    degree: int
    centres: list[float]
    norms: list[float]
    raw: bool = False

    @classmethod
    def learn(cls, x: Array, degree: int = 1, raw: bool = False) -> "Polynomial":
        """Find the constants of the recurrence that makes each polynomial from the last two."""
        if degree < 1:
            raise ValueError("its degree must be at least 1")
        check_size(len(x), degree)
        centres, norms = [], [np.sqrt(len(x))]
        before, current = np.zeros(len(x)), np.ones(len(x)) / norms[0]
        # k distinct values determine only k - 1 polynomials. Any further columns stay empty.
        for _ in range(0 if raw else min(degree, len(np.unique(x)) - 1)):
            centres.append(x @ current**2)
            following = (x - centres[-1]) * current - norms[-1] * before
            norms.append(np.linalg.norm(following))
            before, current = current, following / norms[-1]
        return cls(degree, centres, norms, raw)

    def __call__(self, x: Array) -> Array:
        if self.raw:
            return x[:, None] ** np.arange(1.0, self.degree + 1)
        columns = np.zeros((len(x), self.degree))
        before, current = np.zeros(len(x)), np.ones(len(x)) / self.norms[0]
        for k, centre in enumerate(self.centres):
            following = (x - centre) * current - self.norms[k] * before
            before, current = current, following / self.norms[k + 1]
            columns[:, k] = current
        return columns
