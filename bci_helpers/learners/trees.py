"""Boosted trees, which find the thresholds and interactions that a smooth learner has missed."""

from collections.abc import Mapping

import numpy as np

from bci_helpers.learners.task import FOLDS, Prediction, Task

OBJECTIVES = {"identity": "regression", "logit": "cross_entropy", "log": "poisson"}
ROUNDS = 40
SETTINGS = {
    "learning_rate": 0.15,
    "num_leaves": 6,
    "min_data_in_leaf": 10,
    "max_bin": 63,
    "max_delta_step": 2,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


def trees(task: Task, earlier: Mapping[str, Prediction]) -> Prediction:
    """Boost from the splines' predictions, with the arm among the columns."""
    import lightgbm

    start, indicators = earlier["splines"], np.eye(task.arms, dtype=np.float32)
    features = np.hstack([task.columns[task.rows], indicators[task.arm[task.rows]]])
    settings = SETTINGS | {"objective": OBJECTIVES[task.scale]}
    held_out = start.held_out.copy()
    for fold in range(FOLDS):
        kept, held = task.folds[task.rows] != fold, task.folds == fold
        rows = task.rows[kept]
        if len(rows) < 20 or np.ptp(task.y[rows]) == 0 or not held.any():
            continue
        data = lightgbm.Dataset(
            features[kept],
            task.y[rows],
            weight=task.weights[rows],
            params=settings,
            init_score=start.fitted[fold, kept],
        )
        booster = lightgbm.Booster(settings, data)
        for _ in range(ROUNDS):
            booster.update()
        for arm, indicator in enumerate(indicators):
            under_arm = np.hstack([task.columns[held], np.tile(indicator, (held.sum(), 1))])
            held_out[held, arm] += booster.predict(under_arm, raw_score=True, num_threads=1)
    return Prediction(held_out, start.fitted)
