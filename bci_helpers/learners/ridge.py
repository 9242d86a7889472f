"""Cross-fit a penalised regression on any basis: tune it once, then refit it without each fold."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import helmert

from bci_helpers.core.blocks import Array, stack_blocks
from bci_helpers.learners.task import FOLDS, Prediction, Task
from bci_helpers.models.additive import (
    CUMULANTS,
    fit_penalised,
    inverse_root,
    step_length,
    weighted_gram,
)

MAX_STEPS = 30
TOLERANCE = 1e-3  # on the gain in log likelihood that another step would bring


def refit_folds(
    task: Task, rows: Array, matrix: Array, penalty: Array, offset: Array, start: Array
) -> Array:
    """Return folds × coefficients: the penalised fit to ``rows`` without each fold in turn.

    A fold's Hessian is the whole table's less that fold's part, so all cost as much as one.
    On the identity scale a single Newton step is exact.
    """
    cumulant, weights = CUMULANTS[task.scale], task.training_weights(rows)
    coefficients, eta = np.tile(start, (FOLDS, 1)), offset + matrix @ start
    curvature = task.weights[rows] * cumulant(eta.mean(axis=0))[2]
    held = [task.folds[rows] == fold for fold in range(FOLDS)]
    parts = [weighted_gram(matrix[each], curvature[each]) for each in held]
    whole = sum(parts) + np.diag(penalty)
    roots = [inverse_root(whole - part) for part in parts]
    for _ in range(1 if task.scale == "identity" else MAX_STEPS):
        gradient = (weights * (task.y[rows] - task.mean(eta))) @ matrix - penalty * coefficients
        step = np.array([r.T @ (r @ g) for r, g in zip(roots, gradient, strict=True)])
        change = step @ matrix.T
        length = step_length(change, weights, task.scale)[:, None]
        coefficients, eta = coefficients + length * step, eta + length * change
        if np.vecdot(step, gradient).max() < TOLERANCE:
            break
    return coefficients


def cross_fit_ridge(
    task: Task,
    basis: Callable[[Array], Array],
    groups: Array,
    varying: Array,
    start: Prediction,
    only: int | None = None,
) -> tuple[Prediction, Array]:
    """Add a ridge regression on ``basis(row numbers)`` to ``start``.

    The arms share the coefficients, but for shrunken differences in the ``varying`` columns.
    With ``only``, one arm's rows are fitted. Also returns the coefficients, averaged over folds.
    """
    used = np.arange(len(task.rows)) if only is None else task.arm[task.rows] == only
    rows, offset = task.rows[used], start.fitted[:, used]
    contrasts = helmert(task.arms).T if only is None else np.zeros((task.arms, 0))
    shared = basis(rows)
    differences = [shared[:, varying] * each[task.arm[rows], None] for each in contrasts.T]
    matrix = np.hstack([shared, *differences])
    own_kinds = groups[varying] + np.outer(groups[varying, 0] > 0, [groups[:, 0].max(), 0])
    groups = np.vstack([groups, *[own_kinds] * len(differences)])

    whole, precision, variance = fit_penalised(
        matrix, groups, task.y[rows], task.scale, task.weights[rows], offset.mean(axis=0)
    )
    coefficients = refit_folds(task, rows, matrix, precision * variance, offset, whole)
    width = shared.shape[1]
    by_arm = np.repeat(coefficients[:, None, :width], task.arms, axis=1)
    gaps = coefficients[:, width:].reshape(FOLDS, len(differences), varying.sum())
    by_arm[:, :, varying] += contrasts @ gaps

    def predict(block: slice) -> Array:
        some = np.arange(block.start, block.stop)
        every_fold = (basis(some) @ by_arm.reshape(-1, width).T).reshape(len(some), FOLDS, -1)
        return every_fold[np.arange(len(some)), task.folds[some]]

    held_out = start.held_out + stack_blocks(predict, len(task.y), max(width // 16, 1))
    fitted = start.fitted.copy()
    fitted[:, used] += coefficients @ matrix.T
    return Prediction(held_out, fitted), by_arm.mean(axis=0)
