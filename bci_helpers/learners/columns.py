"""Turn a table of covariates into numbers that no unit, origin or name of a level can change."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array, sum_blocks
from bci_helpers.learners.basis import ordinary_range

MAX_INDICATORS = 30  # a category with more levels gets an effect a level, not a column a level
REDUNDANT = 1e-11  # the share of a column's variance that rounding alone leaves unexplained


class Recipe(NamedTuple):
    """How one column is made from a covariate: from a level's indicator, or from its numbers."""

    name: Hashable
    level: Any = None
    bounds: tuple[float, float] = (-np.inf, np.inf)
    beyond: bool = False  # whether it is the part that lies beyond the bounds
    mean: float = 0.0
    sd: float = 1.0

    def raw(self, covariates: pd.DataFrame) -> Array:
        values = covariates[self.name]
        return values.to_numpy(float) if self.level is None else (values == self.level).to_numpy()

    def part(self, raw: Array) -> Array:
        inside = raw * 1.0 if raw.dtype == bool else raw.clip(*self.bounds)
        return raw - inside if self.beyond else inside

    def standardise(self, part: Array) -> Array:
        return rounded((part - self.mean) / self.sd).astype(np.float32)

    def __call__(self, covariates: pd.DataFrame) -> Array:
        return self.standardise(self.part(self.raw(covariates)))


class Levels(NamedTuple):
    """How a category too large to spell out becomes one column of codes, −1 for a new level."""

    name: Hashable
    labels: pd.Index

    def __call__(self, covariates: pd.DataFrame) -> Array:
        return self.labels.get_indexer(covariates[self.name])


class Coded(NamedTuple):
    """Standardised columns, and the level codes of each category too large to spell out."""

    columns: Array
    levels: list[Array]
    recipes: list[Recipe | Levels]  # for each column, and then for each of those categories


def code(covariates: pd.DataFrame) -> Coded:
    """Code the covariates, leaving out those that are constant or that earlier ones determine."""
    blocks: list[list[tuple[Recipe, Array]]] = []  # each covariate's values, or its indicators
    levels: list[Array] = []
    large: list[Levels] = []
    for name, column in covariates.items():
        if not isinstance(column.dtype, pd.CategoricalDtype):
            values = column.to_numpy(float)
            blocks.append([(Recipe(name), values)] if np.ptp(values) > 0 else [])
            continue
        codes, labels = pd.factorize(column)  # numbered in order of appearance, whatever the names
        if len(labels) <= MAX_INDICATORS:
            shown = range(0 if len(labels) > 2 else 1, len(labels))
            blocks.append([(Recipe(name, labels[level]), codes == level) for level in shown])
        elif not any(np.array_equal(codes, earlier) for earlier in levels):
            levels.append(codes)
            large.append(Levels(name, pd.Index(labels.tolist())))

    columns, recipes = [], []
    for plain, values in _informative(blocks) if any(blocks) else []:
        # What lies beyond the fences gets its own column, so that it cannot bend the rest.
        bounds = plain.bounds if values.dtype == bool else ordinary_range(values)
        for beyond in False, True:
            recipe = plain._replace(bounds=bounds, beyond=beyond)
            if (part := recipe.part(values)).any():
                recipes.append(recipe._replace(mean=part.mean(), sd=part.std()))
                columns.append(recipes[-1].standardise(part))
    matrix = np.array(columns, np.float32).reshape(-1, len(covariates)).T
    return Coded(matrix, levels, [*recipes, *large])


def recode(recipes: list[Recipe | Levels], covariates: pd.DataFrame) -> Array:
    """Make the same columns for other rows, followed by the codes of any large categories."""
    columns = [each(covariates) for each in recipes]
    return np.array(columns, np.float32).reshape(-1, len(covariates)).T


def split(recipes: list[Recipe | Levels], recoded: Array) -> tuple[Array, Array]:
    """Part the result of `recode` into rows × standardised columns, and categories × rows."""
    width = sum(isinstance(each, Recipe) for each in recipes)
    return recoded[:, :width], recoded[:, width:].T.astype(int)


def rounded(standardised: Array) -> Array:
    """Round at the seventh decimal, lest the units' last bits break a tie between terms."""
    return np.rint(standardised * 2**22) / 2**22


def _informative(blocks: list[list[tuple[Recipe, Array]]]) -> list[tuple[Recipe, Array]]:
    """Return the columns of each covariate that is not a linear function of earlier ones."""
    columns = [values for block in blocks for _, values in block]
    owners = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
    means, rows = np.array([values.mean() for values in columns]), len(columns[0])

    def products(part: slice) -> Array:
        centred = np.array([values[part] for values in columns]) - means[:, None]
        return centred @ centred.T

    covariance = sum_blocks(products, rows, min(len(columns), 32))
    root, new = np.zeros_like(covariance), np.zeros(len(columns), bool)
    for j in range(len(columns)):  # a Cholesky factorisation that skips what is already explained
        unexplained = covariance[j] - root[:j, j] @ root[:j]
        new[j] = unexplained[j] > REDUNDANT * covariance[j, j]
        root[j] = unexplained / np.sqrt(unexplained[j]) if new[j] else 0
    if new.sum() >= rows - 1:  # too few rows to tell: any further column would look redundant
        return [each for block in blocks for each in block]
    return [each for owner in np.unique(owners[new]) for each in blocks[owner]]
