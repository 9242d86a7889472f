"""The stack applied to a study: to its outcome, its time at risk and its dropout."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.core.study import Study
from bci_helpers.learners.stack import FOLDS, Outcomes, learn_chances, learn_outcome

MIN_WEIGHT = 1e-9  # the learners take no weight of exactly zero


def learn_study(
    study: Study, covariates: pd.DataFrame, quick: bool = False, refit: bool = False
) -> Outcomes:
    """Predict a study's outcome under each arm."""
    return learn_outcome(
        covariates,
        study.arm.values,
        study.outcome.values,
        scale=study.scale,
        exposure=study.exposure.values,
        weights=study.weight.values,
        folds=study.folds(FOLDS),
        quick=quick,
        refit=refit,
    )


def learn_mean(
    study: Study,
    covariates: pd.DataFrame,
    y: Array,
    *,
    weights: Array | None = None,
    scale: str = "identity",
    quick: bool = False,
) -> Outcomes:
    """Predict a number from the covariates alone, by default under the sampling weights."""
    return learn_outcome(
        covariates,
        np.zeros(len(study), int),
        y,
        scale=scale,
        exposure=np.ones(len(study)),
        weights=study.weight.values if weights is None else weights,
        folds=study.folds(FOLDS),
        quick=quick,
    )


def with_expected_exposure(study: Study) -> Study:
    """Model each row's time at risk, from its arm and covariates.

    A rate is E[Y | arm, x] / E[time | arm, x], so a residual is Y − rate × time, divided by this
    expectation. A wrong model here only changes how the rows' rates are weighted together.
    """
    time, arm = study.exposure.values, study.arm.values
    weights = study.weight.values * study.observed
    if np.ptp(time) == 0 or not study.covariates.shape[1]:
        typical = np.bincount(arm, weights * time) / np.bincount(arm, weights).clip(MIN_WEIGHT)
        return replace(study, expected_exposure=np.where(typical > 0, typical, 1)[arm])
    learnt = learn_outcome(
        study.covariates,
        arm,
        np.where(study.observed, time, np.nan),
        scale="log",
        exposure=np.ones(len(study)),
        weights=study.weight.values.clip(MIN_WEIGHT),
        folds=study.folds(FOLDS),
        quick=True,
    )
    expected = learnt.means[np.arange(len(study)), arm]
    return replace(study, expected_exposure=expected.clip(time.min(), time.max()))


def dropout_weights(study: Study, quick: bool = True) -> Array:
    """Return one over the chance of being observed for each observed row, and 0 for the rest."""
    observed = study.observed
    if observed.all():
        return np.ones(len(study))
    predictors = study.covariates.copy(deep=False)
    arm = pd.Categorical(study.arm.values)
    predictors[study.arm.name] = arm if study.dose is None else study.dose.values
    chances = learn_chances(
        predictors,
        observed.astype(int),
        weights=study.weight.values.clip(MIN_WEIGHT),
        folds=study.folds(FOLDS),
        quick=quick,
    )
    return observed * np.exp(-chances.log_probabilities[:, 1])
