"""The scale of the omitted-variable bound, from cross-fitted additive models."""

from typing import NamedTuple

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.core.tables import read_exposure
from bci_helpers.effect import Analysis
from bci_helpers.estimators.estimands import members, row_weights
from bci_helpers.models.additive import (
    SCREENING_CELLS,
    AdditiveBasis,
    fit_additive,
    numeric_columns,
)

FOLDS = 10


class Predictions(NamedTuple):
    """Each row's arm and outcome, and what models fitted to other rows predict for it."""

    treated: Array
    rate: Array
    means: Array  # untreated, then treated: 2 × rows
    log_odds: Array


class Moments(NamedTuple):
    """The doubly robust estimate, the residual variance and the weights' mean square."""

    estimate: float
    sigma2: float
    nu2: float


def cross_fit(analysis: Analysis) -> Predictions:
    """Predict each fold from the others. The arms' curves differ as far as the data warrant."""
    data = analysis.data
    treated = data[analysis.treatment].to_numpy() == 1
    exposure = read_exposure(data, analysis.exposure)
    rate = data[analysis.outcome].to_numpy() / exposure
    standard, weights = (rate - rate.mean()) / rate.std(), exposure / exposure.mean()

    columns = numeric_columns(data[list(analysis.covariates)])
    basis = AdditiveBasis.learn(columns, SCREENING_CELLS)
    matrix, groups = basis(columns), basis.groups
    arm = treated - treated.mean()
    crossed = np.hstack([matrix, matrix * arm[:, None]])
    # Interactions get kinds of their own, so that they shrink apart from the main effects.
    crossed_groups = np.vstack([np.maximum(groups * [2, 1] - [1, 0], 0), groups * [2, 1]])

    means, log_odds = np.empty((2, len(rate))), np.empty(len(rate))
    folds = np.arange(len(rate)) % FOLDS  # the rows are sorted by arm, so this stratifies
    for fold in range(FOLDS):
        held, rest = folds == fold, folds != fold
        slopes = fit_additive(matrix[rest], groups, treated[rest].astype(float), binary=True)[0]
        scores = matrix @ slopes  # a spline can run wild beyond the rows that it was fitted to
        log_odds[held] = scores[held].clip(scores[rest].min(), scores[rest].max())
        both = fit_additive(crossed[rest], crossed_groups, standard[rest], False, weights[rest])[0]
        shared, gap = both.reshape(2, -1) @ matrix[held].T
        means[:, held] = shared + np.outer(np.arange(2) - treated.mean(), gap)
    return Predictions(treated, rate, rate.mean() + rate.std() * means, log_odds)


def moments(estimand: str, predictions: Predictions) -> Moments:
    """Estimate the moments from cross-fitted predictions."""
    treated, rate, means, log_odds = predictions
    target = members(estimand, treated)
    control_weight, treated_weight = (
        row_weights(estimand, np.full(len(rate), arm), log_odds[:, None])[:, 0] / target.mean()
        for arm in (False, True)
    )
    signed = np.where(treated, treated_weight, -control_weight)
    residual = rate - np.where(treated, means[1], means[0])
    # The paper's debiased estimate of ν² can be dragged below zero by one extreme weight, which
    # would understate the bias. The plug-in estimate cannot, so take the larger.
    plug_in = (treated_weight + control_weight)[target].mean()
    nu2 = max(2 * plug_in - np.mean(signed**2), plug_in)
    estimate = (means[1] - means[0])[target].mean() + np.mean(signed * residual)
    return Moments(float(estimate), float(np.mean(residual**2)), float(nu2))
