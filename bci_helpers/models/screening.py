"""A quick additive regression, shrunk by the evidence, which screens for overlap."""

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.core.limits import check_size
from bci_helpers.learners.basis import FREE, AdditiveBasis, updated_precision
from bci_helpers.models.families.links import CUMULANTS
from bci_helpers.models.newton import minimise
from bci_helpers.models.redundancy import independent_columns

SCREENING_CELLS = 400_000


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
