"""Cross-fit several learners, and average them with the weights that predict best out of fold."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from bci_helpers.core.blocks import Array
from bci_helpers.learners.baseline import averages
from bci_helpers.learners.columns import code
from bci_helpers.learners.splines import splines
from bci_helpers.learners.task import FOLDS, Learner, Prediction, Task
from bci_helpers.learners.trees import trees

__all__ = ["FOLDS", "Chances", "Outcomes", "learn_chances", "learn_outcome"]

QUICK: dict[str, Learner] = {"averages": averages, "splines": splines}
LEARNERS: dict[str, Learner] = QUICK | {"boosted trees": trees}
EDGE = 1e-9  # keeps a probability or a rate where its link is finite


class Outcomes(NamedTuple):
    """Out-of-fold means of the outcome, for every row under every arm."""

    means: Array
    rivals: Array
    rival_weights: Array
    shares: dict[str, float]


class Chances(NamedTuple):
    """Out-of-fold log probabilities of each class, for every row."""

    log_probabilities: Array
    raw: Array
    shares: dict[str, float]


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
    """Predict each row's mean outcome under each arm, from the rows of the other folds."""
    observed = ~np.isnan(y)
    rate = np.where(observed, y / exposure, 0)
    weights = np.where(observed, weights * exposure, 0)
    weights = weights / weights[observed].mean()
    origin, unit = 0.0, 1.0
    if scale == "identity":
        origin, unit = rate[observed].mean(), rate[observed].std() or 1.0
    elif scale == "log":
        unit = np.average(rate, weights=weights) or 1.0
    scores = np.zeros((len(y), 0))
    task = Task(*code(covariates), arm, (rate - origin) / unit, weights, folds, scale, scores)
    names, means = _run(task, QUICK if quick else LEARNERS)
    shares = _shares(task, means)
    stacked = np.tensordot(shares, means, 1)
    rivals = slice(0, 0) if quick else slice(1, None)
    return Outcomes(
        origin + unit * stacked,
        origin + unit * means[rivals],
        shares[rivals],
        dict(zip(names, shares.tolist(), strict=True)),
    )


def learn_chances(
    covariates: pd.DataFrame, labels: Array, *, weights: Array, folds: Array, quick: bool = False
) -> Chances:
    """Predict each row's probability of each class, from the rows of the other folds."""
    coded, classes = code(covariates), int(labels.max()) + 1
    no_arm, scores = np.zeros(len(labels), int), np.zeros((len(labels), 0))
    chances, all_shares = [], []
    for label in range(1 if classes == 2 else 0, classes):
        task = Task(*coded, no_arm, (labels == label) * 1.0, weights, folds, "logit", scores)
        names, means = _run(task, QUICK if quick else LEARNERS)
        all_shares.append(_shares(task, means))
        chances.append(all_shares[-1] @ means[:, :, 0])
    raw = np.column_stack([1 - chances[0], *chances] if classes == 2 else chances)
    raw /= raw.sum(axis=1, keepdims=True)
    tamed = np.maximum(raw, raw.mean(axis=0) / 10)
    tamed /= tamed.sum(axis=1, keepdims=True)
    shares = dict(zip(names, np.mean(all_shares, axis=0).tolist(), strict=True))
    return Chances(np.log(tamed), np.log(raw), shares)


def _run(task: Task, learners: dict[str, Learner]) -> tuple[list[str], Array]:
    """Return the learners' names, and their means as learners × rows × arms."""
    done: dict[str, Prediction] = {}
    for name, learner in learners.items():
        done[name] = learner(task, done)
        if not task.columns.size:
            break
    means = np.array([task.mean(each.held_out) for each in done.values()])
    bounds = {"identity": (-np.inf, np.inf), "logit": (EDGE, 1 - EDGE), "log": (EDGE, np.inf)}
    return list(done), means.clip(*bounds[task.scale])


def _shares(task: Task, means: Array) -> Array:
    """Find the weights, positive and adding to 1, that give the least squared error."""
    errors = (task.y - means[:, np.arange(len(task.y)), task.arm]) * np.sqrt(task.weights)
    triangle = np.linalg.qr(errors.T / np.sqrt(len(task.y)), "r")
    system = np.vstack([triangle, np.ones(len(means))])
    shares = nnls(system, np.eye(len(system))[-1])[0]
    return shares / shares.sum()
