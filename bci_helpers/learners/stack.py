"""Cross-fit several learners, and average them with the weights that predict best out of fold.

To add a learner, write a function of the type `task.Learner` and list it in `LEARNERS`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import nnls
from threadpoolctl import ThreadpoolController

from bci_helpers.core.blocks import Array
from bci_helpers.learners.baseline import averages
from bci_helpers.learners.columns import code, rounded
from bci_helpers.learners.splines import splines, surface
from bci_helpers.learners.task import FOLDS, Learner, Prediction, Task
from bci_helpers.learners.trees import trees

__all__ = ["FOLDS", "Chances", "Outcomes", "learn_chances", "learn_outcome"]

QUICK: dict[str, Learner] = {"averages": averages, "splines": splines}
FOR_CHANCES: dict[str, Learner] = QUICK | {"interactions": surface}  # trees added only time
LEARNERS: dict[str, Learner] = FOR_CHANCES | {"boosted trees": trees}
EDGE = 1e-9  # keeps a probability or a rate where its link is finite


class Outcomes(NamedTuple):
    """Out-of-fold means of the outcome, per unit of exposure, for every row under every arm."""

    means: Array  # rows × arms
    rivals: Array  # rivals × rows × arms: the learners whose disagreement enters the interval
    rival_weights: Array  # what each rival's squared disagreement adds to the variance
    shares: dict[str, float]  # each learner's weight in the stack


class Chances(NamedTuple):
    """Out-of-fold log probabilities of each class, for every row."""

    log_probabilities: Array  # rows × classes, kept away from zero for use as weights
    raw: Array  # the same before that, for judging overlap
    shares: dict[str, float]


class Stacked(NamedTuple):
    """The learners' out-of-fold means, their shares, and the noise in their average."""

    means: Array  # learners × rows × arms
    shares: dict[str, float]
    variance: float  # of a prediction: the jackknife's, from the folds' models

    @property
    def weights(self) -> Array:
        return np.array(list(self.shares.values()))

    @property
    def average(self) -> Array:
        return np.tensordot(self.weights, self.means, 1)


def learn_outcome(
    covariates: pd.DataFrame,
    arm: Array,
    y: Array,
    *,
    scale: str,
    exposure: Array,
    weights: Array,
    folds: Array,
    log_propensity: Array | None = None,
    quick: bool = False,
) -> Outcomes:
    """Predict each row's mean outcome under each arm, from the rows of the other folds.

    Parameters
    ----------
    covariates : DataFrame
        Cleaned float and categorical columns, or none.
    arm, folds : ndarray
        Each row's arm and fold, as codes from 0. There are `FOLDS` folds.
    y : ndarray
        The outcome, NaN where it is missing. Those rows are predicted but not learnt from.
    scale : {"identity", "logit", "log"}
        The link, for any number, for 0 or 1, and for a count or a cost.
    exposure, weights : ndarray
        Time at risk and sampling weights. The target is E[y | arm, x] / E[exposure | arm, x].
    log_propensity : ndarray, optional
        Not used. As a covariate or in the prior, it made the corrected estimates no better.
    quick : bool
        Use the splines alone, and return no rivals.
    """
    observed = ~np.isnan(y)
    rate = np.where(observed, y / exposure, 0)
    weights = observed * weights * exposure
    weights = weights / weights[observed].mean()
    origin, unit = 0.0, 1.0
    if scale == "identity":
        origin, unit = rate[observed].mean(), rate[observed].std() or 1.0
        rate = rounded(observed * (rate - origin) / unit)
    elif scale == "log":
        unit = np.average(rate, weights=weights) or 1.0
        rate = rate / unit
    task = Task(*code(covariates), arm, rate, weights, folds, scale)
    stacked = _stack(task, QUICK if quick else LEARNERS)
    average = stacked.average
    rivals = stacked.means[: 0 if quick or len(stacked.means) == 1 else None]
    # The truth may lie towards any rival: by the rival's share, or as far as the stack is unsure.
    distances = np.array([np.mean((rival - average) ** 2) for rival in rivals])
    unsure = stacked.variance / (distances + stacked.variance + EDGE)
    rival_weights = stacked.weights[: len(rivals)] + unsure
    return Outcomes(origin + unit * average, origin + unit * rivals, rival_weights, stacked.shares)


def learn_chances(
    covariates: pd.DataFrame, labels: Array, *, weights: Array, folds: Array, quick: bool = False
) -> Chances:
    """Predict each row's probability of each class, from the rows of the other folds.

    Three or more classes are each learnt against the rest. The arguments are as in `learn_outcome`.
    """
    coded, classes, no_arm = code(covariates), int(labels.max()) + 1, np.zeros(len(labels), int)
    stacks = []
    for label in [1] if classes == 2 else range(classes):
        task = Task(*coded, no_arm, (labels == label) * 1.0, weights, folds, "logit")
        stacks.append(_stack(task, QUICK if quick else FOR_CHANCES))
    raw = np.hstack([each.average for each in stacks])
    raw = np.hstack([1 - raw, raw]) if classes == 2 else raw / raw.sum(axis=1, keepdims=True)
    # No row may stand for more than √m of the m rows in its class (Ionides's truncation). That
    # tames the weights in a small table, and lets go of them as the table grows.
    tamed = np.maximum(raw, raw.mean(axis=0) / np.sqrt(np.bincount(labels).clip(1)))
    tamed /= tamed.sum(axis=1, keepdims=True)
    shares = np.mean([each.weights for each in stacks], axis=0).tolist()
    return Chances(np.log(tamed), np.log(raw), dict(zip(stacks[0].shares, shares, strict=True)))


def _stack(task: Task, learners: dict[str, Learner]) -> Stacked:
    """Run the learners in order, and weigh them."""
    done: dict[str, Prediction] = {}
    with _threads().limit(limits=1):  # so that the number of cores cannot change a result
        for name, learner in learners.items():
            prediction = learner(task, done)
            done[name] = prediction
            if not task.columns.size:
                break
    low, high = _plausible_range(task)
    means = np.array([task.mean(each.held_out).clip(low, high) for each in done.values()])
    shares = _shares(task, means)
    by_fold = [task.mean(each.fitted).clip(low, high) for each in done.values()]
    variance = (FOLDS - 1) * np.tensordot(shares, by_fold, 1).var(axis=0).mean()
    return Stacked(means, dict(zip(done, shares.tolist(), strict=True)), variance)


def _plausible_range(task: Task) -> tuple[float, float]:
    """Bound the predictions, which may otherwise run wild for a row far from all others."""
    if task.scale == "logit":
        return EDGE, 1 - EDGE
    low, high = task.y.min(), task.y.max()
    return EDGE if task.scale == "log" else low - (high - low), high + (high - low) + EDGE


def _shares(task: Task, means: Array) -> Array:
    """Find the weights, not negative and adding to 1, that give the least squared error."""
    errors = (task.y - means[:, np.arange(len(task.y)), task.arm]) * np.sqrt(task.weights)
    triangle = np.linalg.qr(errors.T, "r") / (np.linalg.norm(errors, axis=1).min() + EDGE)
    # Asking also that the weights add to 1 finds them up to a factor. The small ridge makes
    # learners that agree share equally.
    system = np.vstack([triangle, 1e-4 * np.eye(len(means)), np.ones(len(means))])
    shares = nnls(system, np.eye(len(system))[-1])[0]
    return shares / shares.sum()


@cache
def _threads() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
