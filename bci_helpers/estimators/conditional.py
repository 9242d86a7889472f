"""Conditional effects: a constant, plus as much of three flexible models as holds up out of fold.

Each row gives a noisy reading of its own effect: its outcome's residual over its treatment's, as in
the R-learner (Nie & Wager, 2021). Three models propose how the effect varies: the stack's own
difference between the arms, a few steps fitted to the readings, and a smooth surface in the columns
that the steps use. Their shares get a flat prior, and a posterior from how well they predict the
readings of other rows. Whatever share they do not earn goes to the constant.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bci_helpers.core.blocks import Array, serial_blas, stack_blocks
from bci_helpers.core.study import Study
from bci_helpers.learners.columns import rounded
from bci_helpers.learners.smooth import Smooth
from bci_helpers.learners.stack import UNSEEN_ERROR, Predictions
from bci_helpers.learners.steps import Steps
from bci_helpers.learners.task import FOLDS, Task

GRID = 20  # steps from no share to the whole
SHARES = np.array([each for each in np.ndindex(*[GRID + 1] * 3) if sum(each) <= GRID]) / GRID


class Readings(NamedTuple):
    """Each row's noisy reading of its effect, and the stack that predicts the effect."""

    values: Array
    weights: Array  # zero for a row that says nothing
    stack: Predictions
    contrast: Array  # turns the stack's predictions for all arms into the effect


class Blend(NamedTuple):
    """The effect is ``constant + shares @ (proposals − centres)``."""

    constant: float
    constant_variance: float
    centres: Array
    shares: Array
    covariance: Array  # of the shares

    @classmethod
    def fit(cls, proposals: Array, y: Array, weights: Array, cluster: Array) -> "Blend":
        """Weigh out-of-fold ``proposals`` (rows × 3) against the readings ``y``."""
        weights = weights / weights.sum()
        constant, centres = weights @ y, weights @ proposals
        x, y = proposals - centres, y - constant
        gram, pull = (x.T * weights) @ x, (weights * y) @ x
        gains = SHARES @ pull - np.vecdot(SHARES @ gram, SHARES) / 2
        # The noise is measured by cluster and from the residuals, as in a sandwich variance.
        errors = weights * (y - x @ SHARES[gains.argmax()])
        noise = sum(np.sum(np.bincount(cluster, errors * each) ** 2) for each in x.T)
        posterior = softmax(gains * gram.trace() / (noise + 1e-300))
        shares = posterior @ SHARES
        covariance = ((SHARES - shares).T * posterior) @ (SHARES - shares)
        totals = np.bincount(cluster, errors)[np.bincount(cluster, weights) > 0]
        variance = np.sum(totals**2) * len(totals) / max(len(totals) - 2, 1)
        return cls(constant, variance, centres, shares, covariance)

    def __call__(self, proposals: Array) -> Array:
        return self.constant + (proposals - self.centres) @ self.shares


@dataclass(frozen=True, eq=False)
class Conditional:
    """The fitted model of the effect. It works in units of ``unit``, so that none matters."""

    readings: Readings
    unit: float
    models: list[tuple[Steps, Smooth]]  # a pair without each fold
    held_out: Array  # rows × the three proposals, each from the models that did not see the row
    blend: Blend

    @classmethod
    def learn(cls, study: Study, columns: Array, readings: Readings) -> "Conditional":
        """Fit the models and their shares. ``columns`` are coded as the stack codes them."""
        weights = readings.weights / readings.weights[readings.weights > 0].mean()
        unit = float(np.sqrt(np.average(readings.values**2, weights=weights))) or 1.0
        y, stacked = (
            rounded(readings.values / unit),
            readings.stack.means @ readings.contrast / unit,
        )
        folds = study.folds
        task = Task(columns, [], study.arm.values, y, weights, folds, "identity")
        noise = max(np.mean(weights * (y - stacked) ** 2) / weights.mean(), 1e-9)
        noise *= _design_effect(study, weights * (y - stacked))
        # No one term is expected to make more than a quarter of the variation that the stack sees.
        prior = max(stacked.var(), noise / len(y)) / 4
        models, held_out = [], np.column_stack([stacked] * 3)
        with serial_blas():
            for fold in range(FOLDS):
                rows, held = task.rows[folds[task.rows] != fold], folds == fold
                data = columns[rows], y[rows], weights[rows], task.clustering
                steps = Steps.fit(*data, noise, prior)
                smooth = Smooth.fit(columns[rows], steps.used, y[rows], weights[rows])
                models.append((steps, smooth))
                held_out[held, 1] = steps.predict(columns[held])[0]
                held_out[held, 2] = smooth.predict(columns[held])[0]
        blend = Blend.fit(held_out, y, weights, study.cluster.values)
        return cls(readings, unit, models, held_out, blend)

    def predict(self, columns: Array) -> Array:
        """Return rows × (mean, variance) of the effect."""
        summaries = stack_blocks(lambda rows: self._predict(columns[rows]), len(columns), 32)
        return summaries * [self.unit, self.unit**2]

    def _propose(self, columns: Array) -> tuple[Array, Array]:
        """Return rows × folds × proposals of the effect, and rows × proposals of its variance."""
        stack = self.readings.stack
        assert stack.predictor is not None
        shares = np.array(list(stack.shares.values()))
        learners = stack.predictor(columns) @ self.readings.contrast / self.unit
        stacked = np.tensordot(shares, learners, 1)
        # As for the average effect: the folds' jackknife, plus the learners' disagreement.
        jackknife = UNSEEN_ERROR * (FOLDS - 1) * stacked.var(axis=1)
        disagreement = shares @ (learners.mean(axis=2) - stacked.mean(axis=1)) ** 2
        predictions = [[each.predict(columns) for each in pair] for pair in self.models]
        means, variances = np.transpose(predictions, (2, 3, 0, 1))
        unsure = np.column_stack([jackknife + disagreement, variances.mean(axis=1)])
        return np.dstack([stacked, means]), unsure

    def _predict(self, columns: Array) -> Array:
        by_fold, unsure = self._propose(columns)
        blend, proposals = self.blend, by_fold.mean(axis=1)
        departures = proposals - blend.centres
        gaps = departures[:, :, None] - departures[:, None]
        variance = (
            # Variation is missed if it is within the noise of a χ² test on all of the columns.
            blend.constant_variance * (1 + np.sqrt(2 * columns.shape[1]))
            + np.vecdot(departures @ blend.covariance, departures)  # about the shares
            + unsure @ blend.shares  # within each model
            + gaps**2 @ blend.shares @ blend.shares / 2  # between them
        )
        return np.column_stack([blend(proposals), variance])


def _design_effect(study: Study, errors: Array) -> float:
    """Return how many rows count as one, for estimating a mean."""
    errors = errors - errors.mean()
    return max(
        np.sum(np.bincount(study.cluster.values, errors) ** 2) / (errors @ errors + 1e-300), 1
    )
