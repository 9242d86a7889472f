"""Turn covariates into a regression's columns: their coding, the rule for far values, and splines.

No unit, origin or name of a level can change the result.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array, sum_blocks

# Heuristics, all of them.
MAX_KNOTS = 6
MAX_SPLINE_COLUMNS = 300
INTERCEPT, LINE, CURVE, PRODUCT, BUMP = range(5)  # kinds of basis column
FREE = 1e-4  # the precision of a coefficient that is hardly shrunk
FENCE = 1.5  # in widths of the middle 90%: about 6.6 SDs from the centre of a normal column
MAX_INDICATORS = 30  # a category with more levels gets an effect a level, not a column a level
REDUNDANT = 1e-11  # the share of a column's variance that rounding alone leaves unexplained


@dataclass(frozen=True, eq=False)
class AdditiveBasis:
    """Standardised columns, and a low-rank thin-plate spline in each."""

    bounds: tuple[Array, Array]  # outlying values are pulled in to these
    means: Array
    scales: Array
    splines: dict[int, tuple[Array, Array]]  # column → knots, and the map to its basis

    @classmethod
    def learn(cls, columns: Array, cells: float) -> "AdditiveBasis":
        """Place knots at quantiles, as many as the rows support and ``cells`` of memory allow."""
        rows, width = columns.shape
        bounds = fences(columns)
        columns = np.asfortranarray(columns.clip(*bounds))
        scales = np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), 1)
        basis = cls(bounds, columns.mean(axis=0), scales, {})
        count = int(
            min(MAX_KNOTS, rows / 20, min(cells / rows, MAX_SPLINE_COLUMNS) / max(width, 1))
        )
        for position in range(width if count >= 2 else 0):
            values = (columns[:, position] - basis.means[position]) / basis.scales[position]
            distinct = np.unique(values)
            if len(distinct) < 3:
                continue
            size = max(2, min(count, len(distinct) - 2))
            shares = np.append(np.arange(1, size + 1) / (size + 1), [0.005, 0.995])
            bounded = np.interp(shares * (len(distinct) - 1), np.arange(len(distinct)), distinct)
            knots = bounded[:-2]
            roughness, axes = np.linalg.eigh(np.abs(knots[:, None] - knots) ** 3)
            terms = _cubic_terms(values, bounded)
            moments = terms @ terms.T / rows
            shape = axes / np.sqrt(np.abs(roughness) + 1e-12) @ axes.T
            line = np.linalg.solve(moments[:2, :2], moments[:2, 2:] @ shape)
            to_basis = np.vstack([-line, shape])  # the curves, less their straight part
            size_of_curves = np.sqrt(np.sum((to_basis.T @ terms) ** 2) / rows)
            basis.splines[position] = bounded, to_basis / size_of_curves
        return basis

    def __call__(self, columns: Array) -> Array:
        standardised = (columns.clip(*self.bounds) - self.means) / self.scales
        linear = np.ascontiguousarray(standardised.T)
        curves = (
            to_basis.T @ _cubic_terms(linear[position], knots)
            for position, (knots, to_basis) in self.splines.items()
        )
        return np.vstack([np.ones(len(columns)), linear, *curves]).T

    @property
    def groups(self) -> Array:
        """For each basis column, its kind and the column that it comes from."""
        lines = [(LINE, position) for position in range(len(self.means))]
        curves = [
            (CURVE, position) for position, (knots, _) in self.splines.items() for _ in knots[2:]
        ]
        return np.array([(INTERCEPT, 0), *lines, *curves])


def fences(values: Array) -> tuple[Array, Array]:
    """Return the bounds past which a value is far from its column's bulk, as a code of 999 is."""
    tail = len(values) // 20
    low, high = np.sort(values, axis=0)[[tail, -1 - tail]]
    reach = np.where(high > low, FENCE * (high - low), np.inf)
    return low - reach, high + reach


def capped(values: Array) -> Array:
    """Pull a column's far values in to the most extreme of its ordinary ones."""
    return values.clip(*ordinary_range(values))


def ordinary_range(values: Array) -> tuple[float, float]:
    """Return the least and the greatest of a column's values that are not far from its bulk."""
    low, high = fences(values)
    ordinary = values[(values >= low) & (values <= high)]
    return ordinary.min(), ordinary.max()


def _cubic_terms(values: Array, knots: Array) -> Array:
    """Return 1, x and |x − knot|³ as rows. Past the last two knots, the bounds, all stay level."""
    values = np.clip(values, *knots[-2:])
    distance = np.abs(values - knots[:-2, None])
    return np.vstack([np.ones_like(values), values, distance * distance * distance])


def updated_precision(
    groups: Array, coefficients: Array, determined: Array, variance: float
) -> Array:
    """Make one of MacKay's updates to each coefficient's prior precision.

    ``determined`` is the share of each coefficient that the data, and not the prior, decide. A
    group's prior variance is its sum of squares over its sum of these shares, with half a
    coefficient of the size that is typical of its kind added to both.
    """
    kinds, sources = groups.T
    group = kinds * (sources.max() + 1) + sources
    size, count = np.bincount(group, coefficients**2)[group], np.bincount(group, determined)[group]
    typical = np.bincount(kinds, coefficients**2)[kinds] / np.bincount(kinds, determined)[kinds]
    spread = np.clip((size + typical / 2) / (count + 1 / 2), 1e-6 * variance, 25)
    return np.where(kinds == INTERCEPT, FREE, 1 / spread)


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
