"""The effect as a function of the covariates: a constant, plus what holds up out of fold.

Three models propose how the effect varies: the stack's own difference between the arms, and the
two `Shapes`. Their shares get a flat prior, and a posterior from how well they predict the
pseudo-outcomes of other rows. Whatever share they do not earn goes to the constant. Each level of a
large category then adds a random effect. The fitted model holds no row.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from bci_helpers.core.blocks import Array, serial_blas, stack_blocks
from bci_helpers.core.study import Study
from bci_helpers.learners.basis import recode, rounded, split
from bci_helpers.learners.stack import UNSEEN_ERROR, Predictions, Predictor
from bci_helpers.learners.task import FOLDS, Task
from bci_helpers.targeting.shapes import Shapes

GRID = 20  # steps from no share to the whole
SHARES = np.array([each for each in np.ndindex(*[GRID + 1] * 3) if sum(each) <= GRID]) / GRID
LEVEL_SDS = np.geomspace(1e-3, 1, 60)  # a grid for the random effects' SD, in the model's unit


class PseudoOutcomes(NamedTuple):
    """Each row's noisy measure of its own effect, as in the R-learner (Nie & Wager, 2021)."""

    values: Array
    treatment_residual: Array  # a value's noise is inversely proportional to it
    weights: Array  # for sampling and dropout; zero for a row that says nothing
    stack: Predictions
    contrast: Array  # turns the stack's predictions for all arms into the effect


class EffectModel(NamedTuple):
    """The effect is ``unit × (constant + shares @ (proposals − centres) + level effects)``."""

    predictor: Predictor
    contrast: Array  # learners × arms: turns the predictor's means into the stack's proposal
    shapes: list[Shapes]  # one without each fold
    constant: float
    constant_variance: float
    centres: Array
    shares: Array
    covariance: Array  # of the shares
    levels: list[Array]  # for each large category, levels × (mean, variance); last, a new level
    unit: float
    limit: float  # on the size of an effect: 1 for a difference of risks

    @classmethod
    def fit(cls, study: Study, pseudo: PseudoOutcomes, limit: float) -> "EffectModel":
        """Fit the proposals, their shares and the levels' effects."""
        stack, cluster, folds = pseudo.stack, study.cluster.values, study.folds
        assert stack.predictor is not None
        columns, codes = _split(stack.predictor, recode(stack.predictor.recipes, study.covariates))
        weights = pseudo.weights * pseudo.treatment_residual**2
        weights /= weights[weights > 0].mean()
        unit = np.sqrt(np.average(pseudo.values**2, weights=weights)) or 1.0
        y, stacked = rounded(pseudo.values / unit), stack.means @ pseudo.contrast / unit

        design_effect = _design_effect(cluster, weights * (y - stacked))
        noise = design_effect * max(np.average((y - stacked) ** 2, weights=weights), 1e-9)
        # No one term is expected to make more than a quarter of the variation that the stack sees.
        prior = max(stacked.var(), noise / len(y)) / 4
        task = Task(columns, [], study.arm.values, y, weights, folds, "identity")
        shapes, proposals = [], np.array([stacked] * 3)
        with serial_blas():
            for fold in range(FOLDS):
                rows, held = task.rows[folds[task.rows] != fold], folds == fold
                data = columns[rows], y[rows], weights[rows], task.clustering
                shapes.append(Shapes.fit(*data, noise, prior))
                proposals[1:, held] = shapes[-1](columns[held])

        weights /= weights.sum()
        constant, centres = weights @ y, proposals @ weights
        x, y = proposals.T - centres, y - constant
        shares, covariance = _share_posterior(x, y, weights, cluster)
        residual, levels = y - x @ shares, []
        for each in codes:
            inflation = design_effect if study.assigned_by_cluster else 1
            levels.append(_level_effects(each, residual, pseudo, inflation))
            residual -= levels[-1][each, 0]
        totals = np.bincount(cluster, weights * residual)[np.bincount(cluster, weights) > 0]
        variance = totals @ totals * len(totals) / max(len(totals) - 2, 1)
        contrast = np.outer(list(stack.shares.values()), pseudo.contrast) / unit
        blend = constant, variance, centres, shares, covariance
        return cls(stack.predictor, contrast, shapes, *blend, levels, unit, limit)

    def __call__(self, covariates: pd.DataFrame) -> Array:
        """Return rows × (mean, variance) of the effect."""
        recoded = recode(self.predictor.recipes, covariates)
        return stack_blocks(lambda rows: self._predict(recoded[rows]), len(recoded), 32)

    def _predict(self, recoded: Array) -> Array:
        columns, codes = _split(self.predictor, recoded)
        stacked = np.einsum("lrfa,la->fr", self.predictor(recoded), self.contrast)
        proposals = [[own, *each(columns)] for own, each in zip(stacked, self.shapes, strict=True)]
        by_fold = np.transpose(proposals, (0, 2, 1)) - self.centres  # folds × rows × proposals
        departures = by_fold.mean(axis=0)
        gaps = departures[:, :, None] - departures[:, None]
        mean = self.constant + departures @ self.shares
        variance = (
            # Variation is missed if it is within the noise of a χ² test on all of the columns.
            self.constant_variance * (1 + np.sqrt(2 * columns.shape[1]))
            + np.vecdot(departures @ self.covariance, departures)  # about the shares
            + UNSEEN_ERROR * (FOLDS - 1) * np.var(by_fold @ self.shares, axis=0)  # the jackknife
            + gaps**2 @ self.shares @ self.shares / 2  # the proposals' disagreement
        )
        for effects, each in zip(self.levels, codes, strict=True):
            mean += effects[each, 0]
            variance += effects[each, 1]
        # Rounding lets like rows tie exactly, whatever other rows are predicted with them.
        mean = np.clip(self.unit * rounded(mean), -self.limit, self.limit)
        return np.column_stack([mean, self.unit**2 * variance])


def _split(predictor: Predictor, recoded: Array) -> tuple[Array, Array]:
    """As `split`, with a column of zeros for the shapes if large categories are all there is."""
    columns, codes = split(predictor.recipes, recoded)
    return columns if columns.size else np.zeros((len(recoded), 1)), codes


def _share_posterior(x: Array, y: Array, weights: Array, cluster: Array) -> tuple[Array, Array]:
    """Return the mean and covariance of the shares with which ``x`` (rows × 3) predicts ``y``."""
    gram = (x.T * weights) @ x
    gains = SHARES @ (weights * y @ x) - np.vecdot(SHARES @ gram, SHARES) / 2
    # The noise is measured by cluster and from the residuals, as in a sandwich variance.
    errors = weights * (y - x @ SHARES[gains.argmax()])
    noise = sum(np.sum(np.bincount(cluster, errors * each) ** 2) for each in x.T)
    posterior = softmax(gains * gram.trace() / (noise + 1e-300))
    return posterior @ SHARES, np.cov(SHARES.T, aweights=posterior, ddof=0)


def _level_effects(
    codes: Array, residual: Array, pseudo: PseudoOutcomes, design_effect: float
) -> Array:
    """Return the posterior mean and variance of each level's effect, and then a new level's.

    Each level has its own regression of the outcome's residual on the treatment's. The slopes are
    partially pooled, as normal random effects whose SD has a flat prior.
    """

    def total(values: Array | float) -> Array:
        return np.bincount(codes, pseudo.weights * values, codes.max() + 2)

    sizes, counted = total(1) + 1e-300, pseudo.weights > 0
    x, y = (
        values - (total(values) / sizes)[codes]
        for values in (pseudo.treatment_residual, pseudo.treatment_residual * residual)
    )
    squares = total(x**2) + 1e-9 * sizes * np.mean(x**2)
    slopes = total(x * y) / squares
    precision = total(x**2) ** 2 / (total(pseudo.weights * x**2) + 1e-300)
    errors = (y - slopes[codes] * x)[counted]
    fitted = np.bincount(codes, counted).clip(0, 2).sum()
    precision *= max(len(errors) - fitted, 1) / (design_effect * errors @ errors + 1e-9)

    priors = LEVEL_SDS[:, None] ** 2
    inflation = 1 + priors * precision  # of a slope's variance, for each SD and level
    log_likelihood = -np.sum(precision * slopes**2 / inflation + np.log(inflation), axis=1) / 2
    variance = softmax(log_likelihood + np.log(LEVEL_SDS)) @ (priors / inflation)
    return np.column_stack([variance * precision * slopes, variance])


def _design_effect(cluster: Array, errors: Array) -> float:
    """Return how many rows count as one, for estimating a mean."""
    errors = errors - errors.mean()
    return max(np.sum(np.bincount(cluster, errors) ** 2) / (errors @ errors + 1e-300), 1)
