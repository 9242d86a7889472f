"""Models of the time to an event, or to censoring: a baseline hazard times a relative risk.

Every subgroup and arm has a baseline of its own, so nothing makes the arms' hazards proportional.
The relative risk is learnt from the covariates as a rate, with the baseline as the exposure.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.core.follow_up import Baseline
from bci_helpers.core.study import Study
from bci_helpers.learners.stack import FOLDS, Outcomes, learn_outcome

MIN_EXPOSURE = 0.05  # of the average, lest the very first events look infinitely surprising


class Hazard(NamedTuple):
    """A row's cumulative hazard is its cell's baseline times its relative risk."""

    baseline: Baseline
    risks: Outcomes  # out of fold, for every row under every arm
    own: Array  # the same, under the row's own arm


def learn_hazard(study: Study, covariates: pd.DataFrame, happened: Array, quick: bool) -> Hazard:
    """Alternate between the baseline and the relative risks, as Breslow's fit of Cox's model."""
    arm, baseline = study.arm.values, Baseline.fit(study, happened)
    risks = Outcomes.plain(np.ones((len(study), study.shape[1])))
    if covariates.columns.difference([study.group.name]).empty or not happened.any():
        return Hazard(baseline, risks, np.ones(len(study)))
    for pilot in True, False:
        exposure = baseline.at_exit(study)
        risks = learn_outcome(
            covariates,
            arm,
            happened * 1.0,
            scale="log",
            exposure=exposure.clip(MIN_EXPOSURE * exposure.mean()),
            weights=study.weight.values,
            folds=study.folds(FOLDS),
            quick=quick or pilot,
            poisson=True,
        )
        own = risks.means[np.arange(len(arm)), arm]
        baseline = Baseline.fit(study, happened, own)
    return Hazard(baseline, risks, own)
