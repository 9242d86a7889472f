"""The simplest learner, from which the others start: a mean for each arm and each postcode.

"Postcode" stands for any category with too many levels to give each one a column.
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import logit

from bci_helpers.core.blocks import Array
from bci_helpers.learners.task import FOLDS, Prediction, Task
from bci_helpers.models.additive import CUMULANTS

LINKS = {"identity": np.asarray, "logit": logit, "log": np.log}
SWEEPS = 10


def averages(task: Task, earlier: Mapping[str, Prediction]) -> Prediction:
    """Predict each arm's mean in the other folds, plus the effects of the row's levels."""
    everyone = np.arange(len(task.y))
    held_out, fitted = np.empty((len(task.y), task.arms)), np.empty((FOLDS, len(task.rows)))
    for fold, weights in enumerate(task.training_weights(everyone)):
        # A sliver of a row at the centre of the scale keeps an arm with no events in range.
        totals = np.bincount(task.arm, weights * task.y) + 0.1 * task.mean(np.zeros(1))
        means = LINKS[task.scale](totals / (np.bincount(task.arm, weights) + 0.1))
        effects = _level_effects(task, weights, means[task.arm])
        held = task.folds == fold
        held_out[held] = means + effects[held, None]
        fitted[fold] = (means[task.arm] + effects)[task.rows]
    return Prediction(held_out, fitted)


def _level_effects(task: Task, weights: Array, eta: Array) -> Array:
    total = np.zeros(len(eta))
    effects = [np.zeros(codes.max() + 1) for codes in task.levels]
    for _ in range(SWEEPS):
        for codes, effect in zip(task.levels, effects, strict=True):
            _, mean, curvature = CUMULANTS[task.scale](eta + total)
            gradient = np.bincount(codes, weights * (task.y - mean)) - effect
            step = np.clip(gradient / (np.bincount(codes, weights * curvature) + 1), -1, 1)
            effect += step
            total += step[codes]
    return total
