"""Predictive mean matching, as the regression inside scikit-learn's chained equations."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from bci_helpers.core.blocks import Array


class MeanMatching(BaseEstimator):
    """Fills a gap with the value of an observed row whose prediction is near the gap's own.

    So an imputed value is always a possible one, be the column skewed, bounded or a category.
    """

    def __init__(self, donors: int, seed: int) -> None:
        self.donors, self.seed = donors, seed

    def fit(self, predictors: Array, values: Array) -> Self:
        """Fit a regression, and draw its coefficients so that imputations differ as they should."""
        rng = self.rng_ = np.random.default_rng([self.seed, len(values)])
        matrix = np.column_stack([np.ones(len(values)), predictors])
        covariance = np.linalg.inv(matrix.T @ matrix + 0.1 * np.eye(matrix.shape[1]))
        best = covariance @ (values @ matrix)
        fitted, freedom = matrix @ best, max(len(values) - len(best), 1)
        sigma = np.sqrt(np.sum((values - fitted) ** 2) / rng.chisquare(freedom))
        self.drawn_ = best + sigma * np.linalg.cholesky(covariance) @ rng.standard_normal(len(best))
        order = np.argsort(fitted)
        self.fitted_, self.values_ = fitted[order], values[order]
        return self

    def predict(self, predictors: Array) -> Array:
        """Return a donor's value for each row."""
        rng, rows = self.rng_, len(predictors)
        predicted = self.drawn_[0] + predictors @ self.drawn_[1:]
        first = np.searchsorted(self.fitted_, predicted) - self.donors // 2
        first = first.clip(0, max(len(self.values_) - self.donors, 0))
        near = first + rng.integers(min(self.donors, len(self.values_)), size=rows)
        # Rows that tie with the donor are as near as it is.
        lowest, highest = (
            np.searchsorted(self.fitted_, self.fitted_[near] + gap) for gap in (-1e-9, 1e-9)
        )
        return self.values_[rng.integers(lowest, highest)]
