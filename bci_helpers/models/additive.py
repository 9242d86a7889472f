"""A quick additive regression: a line and a spline in each column, shrunk by the evidence.

It screens for overlap, and it is the smooth part of the BART engine's mean.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.models.design import check_size, independent_columns
from bci_helpers.models.families import CUMULANTS
from bci_helpers.models.newton import minimise

MAX_KNOTS = 6
MAX_PRODUCTS = 10  # in each round of screening
MAX_SPLINE_COLUMNS = 300
SCREENING_CELLS = 400_000
FREE = 1e-4  # the precision of a coefficient that is hardly shrunk


@dataclass(frozen=True, eq=False)
class AdditiveBasis:
    """Standardised columns, a low-rank thin-plate spline in each, and any chosen products."""

    means: Array
    scales: Array
    splines: dict[int, tuple[Array, Array]]  # column → knots, and the map to its basis
    products: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def learn(cls, columns: Array, cells: float) -> "AdditiveBasis":
        """Place knots at quantiles, as many as the rows support and ``cells`` of memory allow."""
        rows, width = columns.shape
        basis = cls(columns.mean(axis=0), columns.std(axis=0), {})
        count = int(
            min(MAX_KNOTS, rows / 20, min(cells / rows, MAX_SPLINE_COLUMNS) / max(width, 1))
        )
        for position in range(width if count >= 2 else 0):
            values = (columns[:, position] - basis.means[position]) / basis.scales[position]
            distinct = np.unique(values)
            if len(distinct) < 3:
                continue
            size = max(2, min(count, len(distinct) - 2))
            knots = np.quantile(distinct, np.arange(1, size + 1) / (size + 1))
            roughness, axes = np.linalg.eigh(np.abs(knots[:, None] - knots) ** 3)
            knots = np.concatenate([knots, np.quantile(distinct, [0.005, 0.995])])
            raw = _cubic_terms(values, knots)
            shape = axes / np.sqrt(np.abs(roughness) + 1e-12) @ axes.T
            curved = raw[:, 2:] @ shape
            to_basis = np.vstack([-np.linalg.lstsq(raw[:, :2], curved)[0], shape])  # less a line
            basis.splines[position] = knots, to_basis / np.sqrt((raw @ to_basis).var(axis=0).sum())
        return basis

    def __call__(self, columns: Array) -> Array:
        linear = (columns - self.means) / self.scales
        curves = (
            _cubic_terms(linear[:, position], knots) @ to_basis
            for position, (knots, to_basis) in self.splines.items()
        )
        products = (_tamed(linear[:, i]) * _tamed(linear[:, j]) for i, j in self.products)
        return np.column_stack([np.ones(len(linear)), linear, *curves, *products])

    def with_products(self, columns: Array, residual: Array) -> "AdditiveBasis":
        """Add the products of two columns that explain more of ``residual`` than chance would."""
        linear = _tamed((columns - self.means) / self.scales)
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


def _tamed(standardised: Array) -> Array:
    return np.clip(standardised, -3, 3)


def _cubic_terms(values: Array, knots: Array) -> Array:
    """Evaluate 1, x and |x − knot|³. The last two knots are bounds, past which all stay level."""
    values = np.clip(values, *knots[-2:])
    distance = np.abs(values[:, None] - knots[:-2])
    return np.column_stack([np.ones_like(values), values, distance * distance * distance])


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
    _, group = np.unique(groups, axis=0, return_inverse=True)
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
        size, count = (
            np.bincount(group, values)[group] for values in (coefficients**2, determined)
        )
        typical = np.bincount(kinds, coefficients**2)[kinds] / np.bincount(kinds, determined)[kinds]
        spread = np.clip((size + typical / 2) / (count + 1 / 2), 1e-6 * variance, 25)
        precision = np.where(kinds == 0, FREE, 1 / spread)
    return coefficients, precision, variance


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
