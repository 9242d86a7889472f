"""A quick additive regression: a line and a spline in each column, shrunk by the evidence.

It screens for overlap, it is the smooth part of the BART engine's mean, and the cross-fitted
learners build on its basis.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.errors import check_size
from bci_helpers.models.families.links import CUMULANTS
from bci_helpers.models.newton import minimise
from bci_helpers.models.redundancy import independent_columns

MAX_KNOTS = 6
MAX_PRODUCTS = 10  # in each round of screening
MAX_SPLINE_COLUMNS = 300
SCREENING_CELLS = 400_000
FREE = 1e-4  # the precision of a coefficient that is hardly shrunk
FENCE = 1.5  # in widths of the middle 90%: about 6.6 SDs from the centre of a normal column


@dataclass(frozen=True, eq=False)
class AdditiveBasis:
    """Standardised columns, a low-rank thin-plate spline in each, and any chosen products."""

    bounds: tuple[Array, Array]  # outlying values are pulled in to these
    means: Array
    scales: Array
    splines: dict[int, tuple[Array, Array]]  # column → knots, and the map to its basis
    products: list[tuple[int, int]] = field(default_factory=list)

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
        linear = np.ascontiguousarray(self._standardised(columns).T)
        curves = (
            to_basis.T @ _cubic_terms(linear[position], knots)
            for position, (knots, to_basis) in self.splines.items()
        )
        products = (_tamed(linear[i]) * _tamed(linear[j]) for i, j in self.products)
        return np.vstack([np.ones(len(columns)), linear, *curves, *products]).T

    def _standardised(self, columns: Array) -> Array:
        return (columns.clip(*self.bounds) - self.means) / self.scales

    def with_products(self, columns: Array, residual: Array) -> "AdditiveBasis":
        """Add the products of two columns that explain more of ``residual`` than chance would."""
        linear = _tamed(self._standardised(columns))
        covariance = (linear.T * residual) @ linear
        variance = (linear.T**2 * (residual**2 + residual.var()) / 2) @ linear**2
        evidence = np.triu(covariance**2 / (variance + 1e-300), 1)
        best = zip(
            *np.unravel_index(np.argsort(-evidence, None)[:MAX_PRODUCTS], evidence.shape),
            strict=True,
        )
        bar = 2 * np.log(max(evidence.size / 2, 2))  # about the largest that noise would give
        chosen = [(i, j) for i, j in best if evidence[i, j] > bar and (i, j) not in self.products]
        return replace(self, products=self.products + chosen)

    @property
    def groups(self) -> Array:
        """For each basis column, its kind (0 intercept, 1 line, 2 spline, 3 product) and source."""
        lines = [(1, position) for position in range(len(self.means))]
        curves = [(2, position) for position, (knots, _) in self.splines.items() for _ in knots[2:]]
        return np.array([(0, 0), *lines, *curves, *((3, k) for k in range(len(self.products)))])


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


def _tamed(standardised: Array) -> Array:
    return np.clip(standardised, -3, 3)


def _cubic_terms(values: Array, knots: Array) -> Array:
    """Return 1, x and |x − knot|³ as rows. Past the last two knots, the bounds, all stay level."""
    values = np.clip(values, *knots[-2:])
    distance = np.abs(values - knots[:-2, None])
    return np.vstack([np.ones_like(values), values, distance * distance * distance])


def fit_additive(
    matrix: Array, groups: Array, y: Array, binary: bool, weights: Array | None = None
) -> tuple[Array, Array, float]:
    """Fit a ridge regression whose penalties maximise the marginal likelihood (MacKay's updates).

    Columns with the same kind and source share a prior variance, which is itself drawn towards
    the average for its kind. Kind 0 is left free. A continuous ``y`` should be standardised.

    Returns
    -------
    coefficients, precision, variance
        The posterior mode, each coefficient's prior precision, and the residual variance.
    """
    weights = np.ones(len(y)) if weights is None else weights
    kinds = groups[:, 0]
    precision = np.where(kinds == 0, FREE, 1.0)
    target, variance = (weights * y) @ matrix, 1.0
    coefficients = np.zeros(len(kinds))
    gram = None if binary else (matrix.T * weights) @ matrix
    for _ in range(12):
        if gram is None:
            cumulant, penalty = CUMULANTS["logit"], np.diag(precision)
            (coefficients,), (hessian,) = minimise(
                matrix, cumulant, weights[None], target, penalty, coefficients, iterations=1
            )
            covariance = np.linalg.inv(hessian)
        else:
            covariance = np.linalg.inv(gram / variance + np.diag(precision))
            coefficients = covariance @ target / variance
        determined = np.maximum(1 - precision * np.diag(covariance), 1e-9)
        if gram is not None:
            misfit = float(weights @ (y - matrix @ coefficients) ** 2)
            variance = max(misfit / max(len(y) - determined.sum(), 1), 1e-10)
        precision = updated_precision(groups, coefficients, determined, variance)
    return coefficients, precision, variance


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


def numeric_columns(frame: pd.DataFrame) -> Array:
    """Code cleaned columns as numbers, leaving out constant and redundant ones."""
    categories = frame.select_dtypes("category")
    check_size(len(frame), frame.shape[1] + sum(categories.nunique() - 1))
    coded = pd.get_dummies(frame, drop_first=True) if frame.shape[1] else frame
    matrix = np.column_stack([np.ones(len(frame)), coded.to_numpy(float)])
    return matrix[:, independent_columns(matrix)[0][1:]]


def screening_log_odds(covariates: pd.DataFrame, treated: Array) -> Array:
    """Return a quick, flexible estimate of each row's log odds of treatment."""
    columns = numeric_columns(covariates)
    basis = AdditiveBasis.learn(columns, SCREENING_CELLS)
    matrix = basis(columns)
    return matrix @ fit_additive(matrix, basis.groups, treated.astype(float), binary=True)[0]
