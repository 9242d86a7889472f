"""The simplest learner, from which the others start: a mean for each arm and each postcode.

"Postcode" stands for any category with too many levels to give each one a column.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.core.links import LINKS
from bci_helpers.learners.basis import AdditiveBasis
from bci_helpers.learners.ridge import FIRST_PENALTY, MAX_MOVE
from bci_helpers.learners.task import FOLDS, Prediction, Task

SLIVER = 0.1  # of a row at the overall mean, which keeps an arm with no events in range
SWEEPS = 6  # of backfitting to find the postcodes' variance, and as many again to settle
CURVE_CELLS = 10_000_000  # 80 MB
# Shrinking a postcode's effect in both models leaves part of its confounding, however many
# postcodes there are. So a model of an outcome or a dose keeps only this share of the best penalty.
OUTCOME_SHRINKAGE = 0.01


def averages(task: Task, earlier: Mapping[str, Prediction]) -> Prediction:
    """Predict each arm's mean in the other folds, plus the effects of the row's postcodes."""
    predicted = np.empty((*task.sources.shape, task.arms))
    fitted, by_model = np.empty((task.models, len(task.rows))), np.empty((task.models, task.arms))
    link, _ = LINKS[task.scale]
    others = _arms_and_curves(task) if task.levels else None
    # For each large category, levels × models. A new level reads the last row, which stays zero.
    by_level = [np.zeros((codes.max() + 2, task.models)) for codes in task.levels]
    for model in range(task.models):
        weights = task.weights * (task.folds != model)
        overall = (weights @ task.y + SLIVER * task.mean(np.zeros(1))) / (weights.sum() + SLIVER)
        totals = np.bincount(task.arm, weights * task.y) + SLIVER * overall
        means = link(totals / (np.bincount(task.arm, weights) + SLIVER))
        effects = np.zeros(len(weights))
        if others is not None:
            shifts, found = _postcode_effects(task, weights, means[task.arm], others)
            means = means + shifts
            for table, codes, effect in zip(by_level, task.levels, found, strict=True):
                table[:-1, model] = effect
                effects += effect[codes]
        rows, source = np.nonzero(task.sources == model)
        by_model[model], predicted[rows, source] = means, means + effects[rows, None]
        fitted[model] = (means[task.arm] + effects)[task.rows]
    if task.scale == "logit":  # sampling on the outcome moves the odds, as in a case-control study
        sampled = np.bincount(task.strata[task.rows], minlength=2 * task.arms) + SLIVER
        present = np.bincount(task.strata[task.weights > 0], minlength=2 * task.arms) + SLIVER
        non_events, events = np.log(sampled / present).reshape(-1, 2).T
        fitted += (events - non_events)[task.arm[task.rows]]
    parts = (partial(_predict, by_model, by_level),)
    return Prediction(predicted, fitted, np.zeros(task.columns.shape[1]), parts)


def _predict(means: Array, by_level: list[Array], levels: Array) -> Array:
    """Return rows × folds × arms, given the codes of the large categories (categories × rows)."""
    effects = np.zeros((levels.shape[1], len(means)))
    for table, codes in zip(by_level, levels, strict=True):
        effects += table[codes]
    return (means + effects[..., None])[:, :FOLDS]


def _arms_and_curves(task: Task) -> Array:
    """Return what is fitted alongside the postcodes, lest they take its credit."""
    columns = task.columns[task.rows].astype(float)
    width = min(len(task.y) / 50, CURVE_CELLS / len(task.y))
    curves = AdditiveBasis.learn(columns, width * len(columns))(task.columns)
    return np.hstack([np.eye(task.arms)[task.arm], curves[:, 1:]])


def _postcode_effects(
    task: Task, weights: Array, eta: Array, others: Array
) -> tuple[Array, list[Array]]:
    """Backfit random effects on top of ``eta``. Return the arms' shifts and the levels' effects."""
    ridge = np.where(np.arange(others.shape[1]) < task.arms, SLIVER, FIRST_PENALTY)
    slopes, total = np.zeros(len(ridge)), np.zeros(len(eta))
    effects = [np.zeros(codes.max() + 1) for codes in task.levels]
    penalties = np.ones(len(effects))
    for sweep in range(2 * SWEEPS):
        mean = task.mean(eta + total)
        if sweep == 0 or (task.scale != "identity" and sweep % 3 == 0):
            hessian = (others.T * (weights * task.curvature(mean))) @ others + np.diag(ridge)
        step = np.linalg.solve(hessian, (weights * (task.y - mean)) @ others - ridge * slopes)
        change = others @ step
        length = 1 if task.scale == "identity" else MAX_MOVE / max(np.abs(change).max(), MAX_MOVE)
        slopes, eta = slopes + length * step, eta + length * change
        if sweep == SWEEPS and (task.arms > 1 or task.scale != "logit"):
            penalties *= OUTCOME_SHRINKAGE
        for k, (codes, effect) in enumerate(zip(task.levels, effects, strict=True)):
            mean = task.mean(eta + total)
            information = np.bincount(codes, weights * task.curvature(mean))
            pull = np.bincount(codes, weights * (task.y - mean)) - penalties[k] * effect
            step = np.clip(pull / (information + penalties[k]), -1, 1)
            effect += step
            total += step[codes]
            if sweep < SWEEPS:  # MacKay's update, as for the splines
                misfit = weights @ (task.y - mean) ** 2 / (information.sum() + SLIVER)
                variance = 1 if task.scale == "logit" else misfit
                determined = np.sum(information / (information + penalties[k]))
                penalties[k] = max(variance * determined / (effect @ effect + 1e-9), 1e-3)
    return slopes[: task.arms], effects
