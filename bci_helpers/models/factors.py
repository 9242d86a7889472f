"""Blocks of columns whose coding is fixed: numbers, dummies, splines and their products."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.errors import TableError, check_size

type Source = Callable[[pd.DataFrame], Any]


@dataclass(frozen=True, eq=False)
class Factor:
    """One or more columns of numbers, which ``source`` computes from any rows."""

    name: str
    labels: list[str]  # of the columns
    source: Source
    variables: tuple  # the table's columns that it reads
    discrete: tuple = ()  # those of them that it takes as categories

    @property
    def width(self) -> int:
        return len(self.labels)

    def __call__(self, frame: pd.DataFrame) -> Array:
        return np.asarray(self.source(frame)).reshape(len(frame), self.width)


def tagged(name: str, tags: Sequence) -> list[str]:
    """Label a factor's columns as Bambi does."""
    return [f"{name}[{tag}]" for tag in tags]


def product(*factors: Factor) -> Factor:
    """Multiply factors, with the last one's columns varying fastest. None make the intercept."""
    if len(factors) == 1:
        return factors[0]
    return Factor(
        ":".join(each.name for each in factors),
        [":".join(labels) for labels in itertools.product(*(each.labels for each in factors))],
        partial(_multiply, factors),
        sum((each.variables for each in factors), ()),
        sum((each.discrete for each in factors), ()),
    )


def _multiply(factors: Sequence[Factor], frame: pd.DataFrame) -> Array:
    block = factors[0](frame) if factors else np.ones((len(frame), 1))
    for factor in factors[1:]:
        products = block[:, :, None] * factor(frame)[:, None, :]
        block = products.reshape(len(frame), block.shape[1] * factor.width)
    return block


def read(name: Hashable, frame: pd.DataFrame) -> Any:
    """Return a column as a categorical, or as an array that cannot be overwritten."""
    return frame[name].values


def column_factor(data: pd.DataFrame, name: Hashable, spline_df: int = 0) -> Factor:
    """Return dummies for a cleaned category, and otherwise a column's numbers or their spline."""
    source, values = partial(read, name), read(name, data)
    if isinstance(values, pd.Categorical):
        return dummies(str(name), source, (name,), values.categories, values.categories)
    if not spline_df:
        return Factor(str(name), [str(name)], source, (name,))
    term, spline = (
        f"bs({name}, df={spline_df}, degree=1)",
        partial(_broken_line, name, spline_df, {}),
    )
    spline(data)  # fixes the knots
    return Factor(term, tagged(term, range(spline_df)), spline, (name,))


def dummies(
    name: str,
    source: Source,
    variables: tuple,
    levels: pd.Index,
    tags: Sequence,
    *,
    full: bool = False,
    reference: int = 0,
    sum_to_zero: bool = False,
) -> Factor:
    """Code a category by a dummy for each level but the reference, or for every level if ``full``.

    ``tags`` are the ``levels`` as the user spells them. With ``sum_to_zero`` the reference is -1 in
    each column, and a full coding starts with the mean.
    """
    contrasts, tags = np.eye(len(levels), dtype=np.int8), list(tags)
    if sum_to_zero:
        contrasts[reference] = -1
    if sum_to_zero or not full:
        contrasts = np.delete(contrasts, reference, axis=1)
        del tags[reference]
    if sum_to_zero and full:
        contrasts, tags = np.insert(contrasts, 0, 1, axis=1), ["mean", *tags]
    coded = partial(_look_up, name, source, levels, contrasts)
    return Factor(name, tagged(name, tags), coded, variables, variables)


def _look_up(
    name: str, source: Source, levels: pd.Index, contrasts: Array, frame: pd.DataFrame
) -> Array:
    """Give each row the contrasts of its level."""
    values = source(frame)
    codes = levels.get_indexer(values)
    if (codes < 0).any():
        unknown = values[codes < 0].tolist()
        raise TableError(f"The fitted rows have no level {unknown[0]!r} of {name!r}.")
    return contrasts.take(codes, axis=0)


def _broken_line(name: Hashable, df: int, state: dict, frame: pd.DataFrame) -> Array:
    # Piecewise linear, because a cubic's tails swing wildly where only one arm has rows.
    return bs(read(name, frame), df, degree=1, _state=state)


def bs(x: Array, df: int, *, degree: int = 3, _state: dict) -> Array:
    """Return ``df`` B-splines, whose knots are the quantiles of the first ``x`` that is seen."""
    from scipy.interpolate import BSpline

    if not _state:
        check_size(len(x), df)
        if df < degree:
            raise ValueError(f"df={df} is too small for degree={degree}")
        lower, *inner, upper = np.quantile(x, np.linspace(0, 1, df - degree + 2))
        # A knot on a bound, as when many rows share the top value, would cut those rows off.
        inner = [knot for knot in inner if lower < knot < upper]
        _state["knots"] = np.pad([lower, *inner, upper], degree, mode="edge")
    # Each column picks a basis function after the first. Those of knots left out stay empty.
    picks = np.eye(len(_state["knots"]) - degree - 1, df, k=-1)
    return BSpline(_state["knots"], picks, degree)(x)
