"""Boosted trees, which mend what the regressions have missed."""

from collections.abc import Mapping

import numpy as np

from bci_helpers.learners.splines import LEADING
from bci_helpers.learners.task import FOLDS, Prediction, Task
from bci_helpers.models.sampling import keep_random_state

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
    with keep_random_state():
        import lightgbm

    start, arms = earlier["interactions"], np.eye(task.arms, dtype=np.float32)
    columns, y = task.columns[:, start.leading(LEADING)], task.y[task.rows]
    settings = SETTINGS | {"objective": OBJECTIVES[task.scale]}
    features = np.hstack([columns[task.rows], arms[task.arm[task.rows]]])
    binned = lightgbm.Dataset(features, y, weight=task.weights[task.rows], params=settings)
    held_out = start.held_out.copy()
    for fold in range(FOLDS):
        kept, held = task.folds[task.rows] != fold, task.folds == fold
        if kept.sum() < 2 * MIN_LEAF or np.ptp(y[kept]) == 0 or not held.any():
            continue  # nothing to split, or nothing to predict
        training = binned.subset(np.flatnonzero(kept).tolist()).construct()
        booster = lightgbm.Booster(settings, training.set_init_score(start.fitted[fold, kept]))
        for _ in range(TREES):
            booster.update()
        for arm, indicators in enumerate(arms):
            under_arm = np.hstack([columns[held], np.tile(indicators, (held.sum(), 1))])
            held_out[held, arm] += booster.predict(under_arm, raw_score=True, num_threads=1)
    return start._replace(held_out=held_out)
