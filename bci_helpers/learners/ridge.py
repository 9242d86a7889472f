"""Cross-fit a penalised regression on any basis: tune it once, then refit it without each fold.

Arm ``a`` has the coefficients ``shared + contrasts[a] @ differences``. The differences are shrunk
like any other coefficient, so the arms are pooled as far as the data allow and no further.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import cholesky, helmert, lapack

from bci_helpers.core.blocks import Array, in_parallel, stack_blocks, sum_blocks
from bci_helpers.learners.basis import FREE, LINE, updated_precision
from bci_helpers.learners.task import FOLDS, Prediction, Task

FIRST_PENALTY = 25.0  # before any update, a standardised column moves the outcome by about 0.2
UPDATES = 6  # of the penalties; twice as many were no more accurate
MAX_DIFFERENCES = 300  # coefficients for all arms together, since the work grows as their cube
MAX_STEPS, MAX_MOVE = 30, 3.0  # Newton steps, and how far one may move a log odds or a log mean
# Shrinkage leaves confounding behind, while noise in the predictions largely cancels in an average.
# So the refit keeps only this share of the penalties that predict best: it doubles each prior SD.
REFIT_SHRINKAGE = 0.25
# A few rows may hide a difference by chance, and tuning then shrinks it to nothing. So in the
# implied weights, the prior on a line or a level never counts for more than this many rows.
MAX_LINE_PENALTY = 1.0
TOLERANCE = 1e-2  # on the gain in log likelihood that another step would bring


def cross_fit_ridge(
    task: Task, basis: Callable[[Array], Array], groups: Array, varying: Array, start: Prediction
) -> Prediction:
    """Add a ridge regression on ``basis(columns)`` to ``start``.

    ``groups`` says which basis columns share a penalty, as in `AdditiveBasis.groups`. ``varying``
    lists those whose coefficients may differ between the arms, the most important first.
    The result's ``relevance`` is the mean square that each *basis* column contributes.
    """
    matrix = np.ascontiguousarray(basis(task.columns[task.rows]))
    regression = Regression(task, matrix, varying[: 1 + MAX_DIFFERENCES // max(task.arms - 1, 1)])
    coefficients, fitted, hessian = regression.cross_fit(groups, start)
    by_arm = regression.by_arm(coefficients)

    def predict(rows: slice) -> Array:
        values = matrix[rows] if len(matrix) == len(task.y) else basis(task.columns[rows])
        return _every_model(by_arm, values)[np.arange(len(values))[:, None], task.sources[rows]]

    predicted = start.predicted + stack_blocks(predict, len(task.y), 64)
    squares = np.einsum("ij,ij->j", matrix, matrix) / len(matrix)
    sizes = squares * (by_arm[:FOLDS].mean(axis=0) ** 2).mean(axis=0)
    part = partial(_predict, basis, by_arm[:FOLDS])
    implied = partial(regression.implied_weights, basis, hessian)
    return Prediction(predicted, fitted, sizes, (*start.parts, part), implied)


def _predict(basis: Callable[[Array], Array], by_arm: Array, columns: Array) -> Array:
    return _every_model(by_arm, basis(columns))


def _every_model(by_arm: Array, matrix: Array) -> Array:
    return (matrix @ by_arm.reshape(-1, matrix.shape[1]).T).reshape(-1, *by_arm.shape[:2])


class Regression:
    """The training rows' basis, crossed with the arms without ever building that wider matrix."""

    def __init__(self, task: Task, matrix: Array, varying: Array) -> None:
        self.task, self.matrix, self.width = task, matrix, matrix.shape[1]
        self.y, self.weights = task.y[task.rows], task.weights[task.rows]
        self.arm, self.held = task.arm[task.rows], task.folds[task.rows] == np.c_[: task.models]
        # For each coefficient, the basis column that it multiplies, and its factor in each arm.
        self.source = np.concatenate([np.arange(self.width), np.tile(varying, task.arms - 1)])
        contrasts = np.repeat(helmert(task.arms).T, len(varying), axis=1)
        self.factors = np.hstack([np.ones((task.arms, self.width)), contrasts])

    def cross_fit(self, groups: Array, start: Prediction) -> tuple[Array, Array, Array]:
        """Return each model's coefficients and linear predictors, and a Hessian for the weights."""
        groups = groups[self.source]
        is_line, kinds = groups[:, 0] == LINE, groups[self.width :, 0]
        kinds[kinds > 0] += groups[:, 0].max()  # differences shrink apart from shared terms
        penalty, whole, parts = self.tune(groups, start.central)
        penalties = np.tile(penalty, (self.task.models, 1))
        if self.task.arms > 1:  # a model of the treatment would overfit, and hide its overlap
            penalties[FOLDS:] *= REFIT_SHRINKAGE
        # A fold's Hessian is the whole table's less that fold's part, so five cost as much as one.
        hessians = map(self.crossed, parts.sum(axis=0) - parts)
        roots = [lower_root(*each) for each in zip(hessians, penalties, strict=True)]
        coefficients, eta = np.repeat(whole, len(roots), axis=0), start.fitted + self.predict(whole)
        weights = self.weights * ~self.held
        for _ in range(1 if self.task.scale == "identity" else MAX_STEPS):
            coefficients, eta, gain = self.step(coefficients, eta, weights, penalties, roots)
            if gain < TOLERANCE:
                break
        light = np.minimum(REFIT_SHRINKAGE * penalty, np.where(is_line, MAX_LINE_PENALTY, np.inf))
        return coefficients, eta, self.crossed(parts.sum(axis=0)) + np.diag(light)

    def implied_weights(
        self, basis: Callable[[Array], Array], hessian: Array, target: Array
    ) -> Array:
        """Return each row's weight in the sum of its arm's linear predictors over a ``target``.

        That sum is linear in the outcomes, with the weights W X H⁻¹ (Σ target × x) (Chattopadhyay
        & Zubizarreta, 2023). The target has a weight for every row under every arm.
        """
        rows = np.flatnonzero(target.any(axis=1))
        totals = sum_blocks(
            lambda part: target[rows[part]].T @ basis(self.task.columns[rows[part]]), len(rows), 64
        )
        gradients = (totals[:, self.source] * self.factors).T
        directions = lapack.dpotrs(lower_root(hessian, 0), gradients, lower=True)[0].T
        weights = np.zeros(len(target))
        weights[self.task.rows] = self.predict(directions)[self.arm, np.arange(len(self.y))]
        return weights * self.task.weights

    def tune(self, groups: Array, offset: Array) -> tuple[Array, Array, Array]:
        """Maximise the marginal likelihood. Return the penalties, coefficients and `grams`."""
        task, weights = self.task, self.weights
        penalty = np.where(groups[:, 0] == 0, FREE, FIRST_PENALTY)
        coefficients, eta = np.zeros((1, len(groups))), offset[None]
        variance = task.dispersion or 1.0
        for update in range(UPDATES):
            if update == 0 or (task.scale != "identity" and update % 3 == 0):
                curvature = task.curvature(task.mean(eta[0]))
                parts = self.grams(weights * curvature)
                gram = self.crossed(parts.sum(axis=0))
            root = lower_root(gram, penalty)
            coefficients, eta, _ = self.step(coefficients, eta, weights[None], penalty, [root])
            inverse = inverted(root)
            determined = np.maximum(1 - penalty * np.vecdot(inverse.T, inverse.T), 1e-9)
            if task.scale != "logit" and not task.dispersion:  # the residual variance
                misfit = weights @ (self.y - task.mean(eta[0])) ** 2 / curvature.mean()
                variance = max(misfit / max(len(self.y) - determined.sum(), 1), 1e-6)
            penalty = variance * updated_precision(groups, coefficients[0], determined, variance)
        return penalty, coefficients, parts

    def step(
        self, coefficients: Array, eta: Array, weights: Array, penalty: Array, roots: list[Array]
    ) -> tuple[Array, Array, float]:
        """Take a Newton step for each model. Return their new states, and the largest gain."""
        mean = self.task.mean(eta)
        residuals = (weights * (self.y - mean))[:, None] * (self.arm == np.c_[: self.task.arms])
        by_arm = (residuals.reshape(-1, len(self.y)) @ self.matrix)[:, self.source]
        by_arm = by_arm.reshape(len(eta), *self.factors.shape) * self.factors
        gradient = by_arm.sum(axis=1) - penalty * coefficients
        step = np.array([lapack.dpotrs(roots[k], g, lower=True)[0] for k, g in enumerate(gradient)])
        change, gain = self.predict(step), np.vecdot(step, gradient)
        # The Hessians may be out of date, so take the step's length from the true curvature.
        bend = np.vecdot(weights * self.task.curvature(mean), change**2)
        bend += np.vecdot(penalty, step**2)
        length = gain / (bend + 1e-300)
        if self.task.scale != "identity":
            length = np.minimum(length, MAX_MOVE / np.abs(change * (weights > 0)).max(1).clip(1e-9))
        return coefficients + length[:, None] * step, eta + length[:, None] * change, gain.max()

    def by_arm(self, coefficients: Array) -> Array:
        """Turn models × coefficients into models × arms × basis columns."""
        parts = (coefficients[:, None] * self.factors).reshape(-1, len(self.source))
        sums = [np.bincount(self.source, part) for part in parts]
        return np.reshape(sums, (len(coefficients), -1, self.width))

    def predict(self, coefficients: Array) -> Array:
        """Return models × rows of linear predictors, each under the row's own arm."""
        every_arm = self.by_arm(coefficients).reshape(-1, self.width) @ self.matrix.T
        every_arm = every_arm.reshape(len(coefficients), -1, len(self.y))
        return every_arm[:, self.arm, np.arange(len(self.y))]

    def grams(self, weights: Array) -> Array:
        """Return models × arms of XᵀWX, each from the arm's rows that the model leaves out."""
        parts = np.zeros((self.task.models, self.task.arms, self.width, self.width))

        def fill(fold: int) -> None:
            for arm in range(self.task.arms):
                rows = self.held[fold] & (self.arm == arm)
                scaled = self.matrix[rows]
                scaled *= np.sqrt(weights[rows, None])
                parts[fold, arm] = scaled.T @ scaled

        in_parallel(fill, range(FOLDS), cells=self.matrix.size)
        return parts

    def crossed(self, grams: Array) -> Array:
        """Assemble XᵀWX for all of the coefficients from each arm's XᵀWX for the basis."""
        varying, width = self.source[self.width :], self.width
        total = np.zeros((len(self.source), len(self.source)))
        for gram, factors in zip(grams, self.factors[:, width:], strict=True):
            side = gram[varying] * factors[:, None]
            total[:width, :width] += gram
            total[width:, :width] += side
            total[width:, width:] += side[:, varying] * factors
        total[:width, width:] = total[width:, :width].T
        return total


def lower_root(gram: Array, ridge: Array | float) -> Array:
    """Return the Cholesky factor of ``gram``, with ``ridge`` added to its diagonal."""
    steadied = gram.copy()
    steadied[np.diag_indices(len(gram))] += ridge + 1e-12 * gram.trace()  # more than rounding takes
    return cholesky(steadied.T, lower=True, overwrite_a=True, check_finite=False)


def inverted(root: Array) -> Array:
    """Return the inverse of a lower triangular matrix."""
    return lapack.dtrtri(root, lower=True)[0]
