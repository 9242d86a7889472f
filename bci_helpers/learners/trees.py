"""Boosted trees, which mend what the regressions have missed."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from bci_helpers.core.blocks import Array, import_quietly, in_parallel
from bci_helpers.learners.splines import LEADING
from bci_helpers.learners.task import FOLDS, Prediction, Task

OBJECTIVES = {"identity": "regression", "logit": "cross_entropy", "log": "poisson"}
TREES = 30  # few and small, as they start from a good fit; the stack decides how far to trust them
MIN_LEAF = 10
SETTINGS = {
    "learning_rate": 0.2,
    "num_leaves": 6,
    "min_data_in_leaf": MIN_LEAF,
    "lambda_l2": 1,  # keeps a leaf with almost no expected events from leaping
    "max_bin": 63,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


def trees(task: Task, earlier: Mapping[str, Prediction]) -> Prediction:
    """Boost from the ``interactions`` learner, on the leading columns and the arm."""
    lightgbm = import_quietly("lightgbm")
    start, arms = earlier["interactions"], np.eye(task.arms, dtype=np.float32)
    leading = start.leading(LEADING)
    columns, y = task.columns[:, leading], task.y[task.rows]
    settings = SETTINGS | {"objective": OBJECTIVES[task.scale]}
    features = np.hstack([columns[task.rows], arms[task.arm[task.rows]]])
    binned = lightgbm.Dataset(features, y, weight=task.weights[task.rows], params=settings)
    binned.construct()
    predicted = start.predicted.copy()

    def boost(model: int) -> Any:
        kept = task.folds[task.rows] != model
        rows, source = np.nonzero(task.sources == model)
        if kept.sum() < 2 * MIN_LEAF or np.ptp(y[kept]) == 0 or not rows.size:
            return None  # nothing to split, or nothing to predict
        training = binned.subset(np.flatnonzero(kept).tolist()).construct()
        booster = lightgbm.Booster(settings, training.set_init_score(start.fitted[model, kept]))
        for _ in range(TREES):
            booster.update()
        predicted[rows, source] += _under_each_arm(booster, arms, columns[rows])
        return booster.free_dataset()

    boosters = in_parallel(boost, range(task.models)[::-1])[::-1][:FOLDS]  # the longest first
    part = partial(_predict, boosters, arms, leading)
    return start._replace(predicted=predicted, parts=(*start.parts, part))


def _predict(boosters: list[Any], arms: Array, leading: Array, columns: Array) -> Array:
    added = np.zeros((len(columns), FOLDS, len(arms)))
    for fold, booster in enumerate(boosters):
        if booster is not None:
            added[:, fold] = _under_each_arm(booster, arms, columns[:, leading])
    return added


def _under_each_arm(booster: Any, arms: Array, columns: Array) -> Array:
    tables = (np.hstack([columns, np.tile(indicators, (len(columns), 1))]) for indicators in arms)
    return np.column_stack(
        [booster.predict(each, raw_score=True, num_threads=1) for each in tables]
    )
