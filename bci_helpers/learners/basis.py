"""The spline basis, the rule for far values, and the update of a basis's penalties."""

from dataclasses import dataclass

import numpy as np

from bci_helpers.core.blocks import Array

# Heuristics, all of them.
MAX_KNOTS = 6
MAX_SPLINE_COLUMNS = 300
FREE = 1e-4  # the precision of a coefficient that is hardly shrunk
FENCE = 1.5  # in widths of the middle 90%: about 6.6 SDs from the centre of a normal column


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
        """For each basis column, its kind (0 intercept, 1 line, 2 spline) and source."""
        lines = [(1, position) for position in range(len(self.means))]
        curves = [(2, position) for position, (knots, _) in self.splines.items() for _ in knots[2:]]
        return np.array([(0, 0), *lines, *curves])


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
    return np.where(kinds == 0, FREE, 1 / spread)
