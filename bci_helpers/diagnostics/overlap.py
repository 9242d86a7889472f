"""Whether the data hold counterparts for the rows that an estimand averages over."""

from functools import reduce

import numpy as np
import pandas as pd
from scipy.special import log_expit, log_softmax, logit

from bci_helpers.core.blocks import Array
from bci_helpers.core.estimand import Estimand
from bci_helpers.core.limits import MAX_LEVELS
from bci_helpers.core.study import Study
from bci_helpers.core.tables import is_binary
from bci_helpers.errors import OverlapError, listing
from bci_helpers.models.screening import screening_log_odds

REMOTE = np.log(20)
TOLERATED_SHARE = 0.05  # of the target's rows: a fringe, for which the outcome model may answer
TREE_SLACK = 3  # in square roots of the number of rows
EMPTY_LEVEL_SHARE = 0.02  # a lower bar, since no model can bridge a gap between categories
NOT_CHANCE = 0.001


def screen(study: Study) -> Array:
    """Return a quick, flexible estimate of each row's log probability of each arm."""
    arm, (_, arms) = study.arm.values, study.shape
    if study.randomised:
        return np.tile(np.log(np.bincount(arm) / len(arm)), (len(arm), 1))
    covariates = _screenable(study)
    if arms == 2:
        log_odds = screening_log_odds(covariates, arm == 1)
        return log_expit(np.column_stack([-log_odds, log_odds]))
    each = [screening_log_odds(covariates, arm == one) for one in range(arms)]
    return log_softmax(log_expit(np.column_stack(each)), axis=1)


def lacks_support(in_arm: Array, log_odds: Array, lowest: float | None = None) -> Array:
    """Mark the rows that have no counterpart in one arm, given their log odds of being in it.

    Such a row lies beyond every row of that arm, *and* its odds of being in the arm are under a
    twentieth of the overall odds. Some rows meet the first condition by chance in any sample; the
    second alone does no harm where the arm has rows as extreme. To judge rows outside the study,
    give the ``lowest`` log odds in the arm.
    """
    lowest = log_odds[in_arm].min() if lowest is None else lowest
    return log_odds < min(lowest - 1e-9, logit(in_arm.mean()) - REMOTE)


def unsupported(study: Study, arms: tuple[int, ...], log_probabilities: Array) -> Array:
    """Mark the rows that have no counterpart in at least one of ``arms``."""
    marks = [
        lacks_support(study.arm.values == arm, _log_odds(log_probabilities, arm)) for arm in arms
    ]
    return np.any(marks, axis=0)


def check_overlap(
    study: Study, estimand: Estimand, log_probabilities: Array, overfits: bool = False
) -> None:
    """Refuse if more than a fringe of the estimand's rows lack support, in any subgroup.

    Trees pull each fitted row's propensity towards its own arm, which makes a small sample look
    separable, so a model that ``overfits`` gets more slack.
    """
    _refuse_hopeless_dropout(study, estimand)
    if study.randomised:
        return
    arm, lacking = study.arm.values, unsupported(study, estimand.arms, log_probabilities)
    if lacking.sum() > overfits * TREE_SLACK * np.sqrt(len(arm)):
        for compared in estimand.arms[1:]:
            _refuse_separation(arm, compared, log_probabilities)
    if estimand.name == "ato":
        return
    inside = estimand.members(arm)
    counts, totals = (study.by_cell(rows).sum(axis=1) for rows in (inside & lacking, inside))
    allowed = TOLERATED_SHARE * totals + (TREE_SLACK if overfits else 1) * np.sqrt(totals)
    for group in np.flatnonzero(counts > allowed):
        where = study.where(group)
        by_arm = study.by_cell(lacking)[group]
        parts = [
            f"{by_arm[each]:,.0f} {study.arm_name(each)}" for each in range(study.shape[1])[::-1]
        ]
        raise OverlapError(
            f"The arms overlap too little for the {estimand.name.upper()}{where}: "
            f"{counts[group]:,.0f} of {totals[group]:,.0f} rows lack support "
            f"({' and '.join(parts)} rows have no counterpart in the other arm). "
            + _advice(estimand)
        )
    _refuse_empty_levels(study, estimand)


def _advice(estimand: Estimand) -> str:
    """Name the estimands that need less overlap than the one refused."""
    one_arm = 'the ATT (estimand="att") or ATC if that arm is supported, for '
    return (
        f'Ask for {one_arm * (estimand.name == "ate")}the ATO (estimand="ato"), or for trimming '
        "(estimate(..., trim=0.1))."
    )


def _log_odds(log_probabilities: Array, arm: int) -> Array:
    others = (each for position, each in enumerate(log_probabilities.T) if position != arm)
    return log_probabilities[:, arm] - reduce(np.logaddexp, others)


def _refuse_separation(arm: Array, compared: int, log_probabilities: Array) -> None:
    """Refuse two arms whose scores mingle in a mere handful of rows, or not at all."""
    score = log_probabilities[:, compared] - log_probabilities[:, 0]
    control, treated = score[arm == 0], score[arm == compared]
    mingled = np.sum(control >= treated.min()), np.sum(treated <= control.max())
    smaller_arm = min(len(control), len(treated))
    if sum(mingled) <= min(np.sqrt(len(arm)), smaller_arm / 10):
        raise OverlapError(
            f"The arms do not overlap: the covariates separate them, so all {len(arm):,} rows "
            "lack support. Neither the ATE nor the ATT, ATO or trimming can help. Check whether a "
            "covariate is a copy or a consequence of the treatment."
        )


def _refuse_hopeless_dropout(study: Study, estimand: Estimand) -> None:
    """Refuse if an arm's missing outcomes belong to rows unlike any whose outcome was seen."""
    for arm in estimand.arms:
        rows = study.arm.values == arm
        observed, allowed = study.observed[rows], TOLERATED_SHARE * rows.sum() + np.sqrt(rows.sum())
        if np.sum(~observed) <= allowed:
            continue
        log_odds = screening_log_odds(_screenable(study)[rows], observed)
        if (count := lacks_support(observed, log_odds).sum()) > allowed:
            raise OverlapError(
                f"The outcome is missing in {count:,} {study.arm_name(arm)} rows that are unlike "
                "any in which it was observed, so no weights can stand in for them. Find the "
                "covariate that decides who is missing, and leave such rows out of every arm."
            )


def _screenable(study: Study) -> pd.DataFrame:
    """Return the covariates, but for categories with too many levels for a column each."""
    categories = study.covariates.select_dtypes("category")
    return study.covariates.drop(columns=categories.columns[categories.nunique() > MAX_LEVELS])


def _refuse_empty_levels(study: Study, estimand: Estimand) -> None:
    """Refuse if a category's level is missing from an arm, and chance cannot explain that."""
    arm, inside = study.arm.values, estimand.members(study.arm.values)
    rows_per_cluster = np.bincount(study.cluster.values)[study.cluster.values]
    for name, values in study.covariates.items():
        if values.dtype == "category":
            codes, levels = values.cat.codes.to_numpy(), values.cat.categories
        elif is_binary(values.to_numpy()):
            codes, levels = values.to_numpy(int), pd.Index([0, 1])
        else:
            continue
        clusters = np.bincount(codes, 1 / rows_per_cluster, len(levels))
        targeted = np.bincount(codes, inside, len(levels))
        tolerated = EMPTY_LEVEL_SHARE if len(levels) <= MAX_LEVELS else TOLERATED_SHARE
        for each in estimand.arms:
            in_arm = (arm == each) & study.observed
            chance = len(levels) * (1 - in_arm.mean()) ** clusters
            empty = (np.bincount(codes, in_arm, len(levels)) == 0) & (chance < NOT_CHANCE)
            if targeted[empty].sum() > tolerated * inside.sum():
                raise OverlapError(
                    f"The arms overlap too little for the {estimand.name.upper()}: "
                    f"{targeted[empty].sum():,.0f} of {inside.sum():,} rows lack support, because "
                    f"no {study.arm_name(each)} outcome has {name!r} equal to "
                    f"{listing(levels[empty].tolist())}. Leave those rows out, or merge that level "
                    f"with another. {_advice(estimand)}"
                )
