"""The scale of the omitted-variable bound, from cross-fitted spline models."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.core.question import Estimand
from bci_helpers.core.intervals import CONTRAST_SCALES
from bci_helpers.core.score import Sums, held_sums
from bci_helpers.core.posterior import LINKS
from bci_helpers.core.study import Study
from bci_helpers.learners.nuisance import dropout_weights, learn_study
from bci_helpers.learners.stack import FOLDS, learn_propensities


class Predictions(NamedTuple):
    """What models fitted to other rows predict for each row, as rows × arms."""

    means: Array
    log_probabilities: Array


class Moments(NamedTuple):
    """The doubly robust estimate, the residual variance and the weights' mean square.

    For a ratio, the estimate is its logarithm, and the weights are those of that logarithm.
    """

    estimate: float
    sigma2: float
    nu2: float


def cross_fit(study: Study, estimand: Estimand, covariates: Sequence[Any]) -> Predictions:
    """Predict each fold from the others, by the stack's splines alone."""
    columns, arm = study.covariates[list(covariates)], study.arm.values
    folds = study.folds
    chances = learn_propensities(columns, arm, weights=study.weight.values, folds=folds, quick=True)
    return Predictions(learn_study(study, columns, quick=True).means, chances.for_weights(estimand))


def moments(study: Study, estimand: Estimand, group: int, predictions: Predictions) -> Moments:
    """Estimate the moments of one comparison in one subgroup."""
    arm, (means, log_probabilities) = study.arm.values, predictions
    sampling = study.weight.values * (study.group.values == group)
    share, followed = sampling * estimand.members(arm), dropout_weights(study)
    weights = followed * estimand.held_weights(arm, log_probabilities)
    sums = held_sums(study, estimand, means, share, sampling * weights)
    arm_means = Sums(*(each[0, group] for each in sums)).augmented()

    # A change in an arm's mean moves the contrast by this much for each unit.
    link = CONTRAST_SCALES[estimand.contrast]
    steps = {"identity": np.ones(2), "log": arm_means, "logit": arm_means * (1 - arm_means)}
    if steps[link].min() <= 0:
        raise ValueError("The bound on a ratio needs events in both arms. Use e_value.")
    slopes = sampling.sum() / share.sum() / steps[link]
    dropout = np.average(followed**2, weights=sampling)  # 1 if no outcome is missing
    plug_in, squares = 0.0, np.zeros(len(arm))
    for each, slope in zip(estimand.arms, slopes, strict=True):
        if_in_arm = estimand.held_weights(np.full(len(arm), each), log_probabilities)
        plug_in += slope**2 * dropout * (share @ if_in_arm) / sampling.sum()
        squares += (arm == each) * (slope * weights) ** 2
    # The paper's debiased estimate of ν² can be dragged below zero by one extreme weight, which
    # would understate the bias. The plug-in estimate cannot, so take the larger.
    nu2 = max(2 * plug_in - np.average(squares, weights=sampling), plug_in)

    residual = study.y - means[np.arange(len(arm)), arm] * study.time
    sigma2 = np.average(
        residual**2, weights=sampling * study.observed * np.isin(arm, estimand.arms)
    )
    control, treated = LINKS[link][0](arm_means)
    return Moments(float(treated - control), float(sigma2), float(nu2))
