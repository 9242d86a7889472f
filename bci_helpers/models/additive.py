"""A quick additive regression: a line and a spline in each column, shrunk by the evidence.

It screens for overlap, and it is the smooth part of the BART engine's mean.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.linalg import cholesky, lapack

from bci_helpers.core.blocks import Array
from bci_helpers.models.design import check_size, independent_columns
from bci_helpers.models.families import CUMULANTS

MAX_KNOTS = 6
MAX_PRODUCTS = 10  # in each round of screening
MAX_SPLINE_COLUMNS = 300
SCREENING_CELLS = 400_000
FREE = 1e-4  # the precision of a coefficient that is hardly shrunk
FIRST_PRECISION = 25.0  # before any update, a standardised column moves the outcome by about 0.2
UPDATES = 8  # of the penalties; more no longer change the predictions
FENCE = 1.618  # in widths of the middle 90%: 7 SDs from the centre of a normal column
MAX_STEP = 3.0  # in log odds or log means, for one step of Newton's method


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


def fenced(values: Array) -> Array:
    """Pull in values that lie far outside the middle 90% of their column, such as a code of 999."""
    low, high = np.quantile(values, [0.05, 0.95], axis=0)
    reach = np.where(high > low, FENCE * (high - low), np.inf)
    return np.clip(values, low - reach, high + reach)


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
    """Fit `fit_penalised` to a 0/1 or a standardised continuous ``y``, starting from zero."""
    weights = np.ones(len(y)) if weights is None else weights
    scale = "logit" if binary else "identity"
    return fit_penalised(matrix, groups, y, scale, weights, np.zeros(len(y)))


def fit_penalised(
    matrix: Array, groups: Array, y: Array, scale: str, weights: Array, offset: Array
) -> tuple[Array, Array, float]:
    """Fit a ridge regression whose penalties maximise the marginal likelihood (MacKay's updates).

    Columns with the same kind and source share a prior variance, which is itself drawn towards
    the average for its kind. Kind 0 is left free. On the logit and log scales each update follows
    one step of iteratively reweighted least squares.

    Returns
    -------
    coefficients, precision, variance
        The posterior mode, each coefficient's prior precision, and the residual variance
        (the dispersion on the log scale, and 1 on the logit scale).
    """
    kinds = groups[:, 0]
    group = np.unique(kinds * (groups[:, 1].max() + 1) + groups[:, 1], return_inverse=True)[1]
    precision = np.where(kinds == 0, FREE, FIRST_PRECISION)
    coefficients, eta, variance = np.zeros(len(kinds)), offset, 1.0
    _, mean, curvature = CUMULANTS[scale](eta)
    for update in range(UPDATES):
        if update == 0 or (scale != "identity" and update % 2 == 0):
            gram = weighted_gram(matrix, weights * curvature)
        root = inverse_root(gram / variance + np.diag(precision))
        gradient = (weights * (y - mean)) @ matrix / variance - precision * coefficients
        step = root.T @ (root @ gradient)
        change = matrix @ step
        length = step_length(change, weights, scale)
        coefficients, eta = coefficients + length * step, eta + length * change
        _, mean, curvature = CUMULANTS[scale](eta)

        determined = np.maximum(1 - precision * np.vecdot(root.T, root.T), 1e-9)
        if scale != "logit":
            misfit = weights @ (y - mean) ** 2 / np.average(curvature, weights=weights)
            variance = max(misfit / max(len(y) - determined.sum(), 1), 1e-8)
        size = np.bincount(group, coefficients**2)[group]
        count = np.bincount(group, determined)[group]
        typical = np.bincount(kinds, coefficients**2)[kinds] / np.bincount(kinds, determined)[kinds]
        spread = np.clip((size + typical / 2) / (count + 1 / 2), 1e-6 * variance, 25)
        precision = np.where(kinds == 0, FREE, 1 / spread)
    return coefficients, precision, variance


def step_length(change: Array, weights: Array, scale: str) -> Array:
    """Shorten a Newton step that would move some row too far for the quadratic to be trusted."""
    if scale == "identity":
        return np.ones(change.shape[:-1])
    return MAX_STEP / np.maximum(np.abs(change * (weights > 0)).max(axis=-1), MAX_STEP)


def weighted_gram(matrix: Array, weights: Array) -> Array:
    """Return XᵀWX, in the symmetric form that halves the work."""
    scaled = matrix * np.sqrt(weights)[:, None]
    return scaled.T @ scaled


def inverse_root(hessian: Array) -> Array:
    """Return the lower triangle R for which RᵀR is the inverse of ``hessian``."""
    steadied = hessian + np.diag(1e-11 * np.diag(hessian))  # so that rounding leaves it definite
    return lapack.dtrtri(cholesky(steadied.T, lower=True, check_finite=False), lower=True)[0]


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
