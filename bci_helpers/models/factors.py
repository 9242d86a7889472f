"""The pieces that a term multiplies: numbers and categories, each with its coding fixed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.errors import TableError, check_size


@dataclass(frozen=True, eq=False)
class Factor:
    """One or more columns of numbers, which ``source`` computes from any rows."""

    name: str
    variables: tuple[Any, ...]
    source: Callable[[pd.DataFrame], Any]
    tags: Sequence[Any] = ()  # what tells several columns apart, such as levels as they are spelt
    discrete: bool = False

    @property
    def labels(self) -> list[str]:
        return [f"{self.name}[{tag}]" for tag in self.tags] or [self.name]

    def __call__(self, frame: pd.DataFrame) -> Array:
        return np.asarray(self.source(frame), float).reshape(len(frame), len(self.tags) or 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Categories(Factor):
    """Dummies: one for each level but the reference, or for every level if ``full``."""

    levels: pd.Index
    discrete: bool = True
    reference: int = 0
    sum_to_zero: bool = False  # whether the reference is coded -1 in each column instead of 0
    full: bool = False

    @property
    def labels(self) -> list[str]:
        mean = ["mean"] if self.full and self.sum_to_zero else []
        return [f"{self.name}[{tag}]" for tag in mean + [self.tags[i] for i in self._shown()]]

    def codes(self, frame: pd.DataFrame) -> Array:
        """Return each row's position among the levels."""
        values = self.source(frame)
        if isinstance(values, pd.Categorical):  # a missing value has the code -1
            codes = np.append(self.levels.get_indexer(values.categories), -1)[values.codes]
        else:
            codes = self.levels.get_indexer(values)
        if (codes < 0).any():
            unknown = values[codes < 0].tolist()
            raise TableError(f"The fitted rows have no level {unknown[0]!r} of {self.name!r}.")
        return codes

    def __call__(self, frame: pd.DataFrame) -> Array:
        codes = self.codes(frame)[:, None]
        dummies = codes == self._shown()
        if not self.sum_to_zero:
            return dummies
        contrasts = dummies.astype(float) - (codes == self.reference)
        return np.column_stack([np.ones(len(frame)), contrasts]) if self.full else contrasts

    def _shown(self) -> Array:
        levels = np.arange(len(self.levels))
        return levels if self.full and not self.sum_to_zero else levels[levels != self.reference]


def read(name: Hashable, frame: pd.DataFrame) -> Any:
    """Return a column as a categorical, or as an array that cannot be overwritten."""
    values = frame[name]
    return values.array if isinstance(values.dtype, pd.CategoricalDtype) else values.to_numpy()


def column_factor(data: pd.DataFrame, name: Hashable, spline_df: int = 0) -> Factor:
    """Return dummies for a cleaned category, and otherwise a column's numbers or their spline."""
    if isinstance(dtype := data[name].dtype, pd.CategoricalDtype):
        levels = dtype.categories
        return Categories(str(name), (name,), partial(read, name), levels.tolist(), levels=levels)
    if not spline_df:
        return Factor(str(name), (name,), partial(read, name))
    source = partial(_linear_spline, name, spline_df, {})
    source(data)  # fixes the knots
    return Factor(f"bs({name}, df={spline_df}, degree=1)", (name,), source, range(spline_df))


def _linear_spline(name: Hashable, df: int, state: dict, frame: pd.DataFrame) -> Array:
    # Piecewise linear, because a cubic's tails swing wildly where only one arm has rows.
    return bs(read(name, frame), df, degree=1, _state=state)


def bs(
    x: Array,
    df: int,
    *,
    degree: int = 3,
    intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    _state: dict,
) -> Array:
    """Return ``df`` B-splines, whose knots are the quantiles of the first ``x`` that is seen."""
    from scipy.interpolate import BSpline

    if not _state:
        check_size(len(x), df)
        if df < degree + intercept:
            raise ValueError(f"df={df} is too small for degree={degree}")
        lower = x.min() if lower_bound is None else lower_bound
        upper = x.max() if upper_bound is None else upper_bound
        inner = np.quantile(x, np.linspace(0, 1, df - degree - intercept + 2)[1:-1])
        # A knot on a bound, as when many rows share the top value, would cut those rows off.
        inner = inner[(lower < inner) & (inner < upper)]
        _state["knots"] = np.pad([lower, *inner, upper], degree, mode="edge")
    knots = _state["knots"]
    if knots[0] == knots[-1]:
        return np.zeros((len(x), df))
    # Each column picks one basis function. Those of knots that were left out stay empty.
    picks = np.eye(len(knots) - degree - 1, df, k=0 if intercept else -1)
    return BSpline(knots, picks, degree)(x)
