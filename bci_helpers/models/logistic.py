"""Logistic regression by maximum likelihood, with what a sandwich standard error needs."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from bci_helpers.core.blocks import Array
from bci_helpers.models.newton import JITTER, TOLERANCE

SETTLED = TOLERANCE**1.5  # stricter than elsewhere, since the last step is not taken


@dataclass(frozen=True, eq=False)
class Logistic:
    """A maximum-likelihood logistic regression of two or more classes, the first the reference."""

    matrix: Array
    log_probabilities: Array  # rows × classes
    residuals: Array  # rows × the other classes: whether a row is in one, minus its probability
    information: Array

    @classmethod
    def fit(cls, matrix: Array, labels: Array, weights: Array) -> "Logistic":
        """Take Newton's steps, halving any that would lower the likelihood."""
        rows, others = np.arange(len(labels)), np.arange(1, labels.max() + 1)
        coefficients = np.zeros((1 + len(others), matrix.shape[1]))
        current = np.full((len(rows), len(coefficients)), -np.log(len(coefficients)))
        for _ in range(100):
            chance = np.exp(current)
            residuals = (labels[:, None] == others) - chance[:, 1:]
            gradient = ((residuals.T * weights) @ matrix).ravel()
            information = _information(matrix, chance[:, 1:], weights)
            step = np.linalg.solve(information, gradient)
            if step @ gradient < SETTLED:
                break
            for _ in range(30):
                trial = coefficients.copy()
                trial[1:] += step.reshape(len(others), -1)  # the reference class keeps its zeros
                proposed = log_softmax(trial @ matrix.T, axis=0).T
                if weights @ (proposed - current)[rows, labels] > -TOLERANCE:
                    break
                step /= 2
            coefficients, current = trial, proposed
        return cls(matrix, current, residuals, information)

    def by_coefficient(self, by_predictor: Array) -> Array:
        """Carry derivatives in the linear predictors to the coefficients, row by row."""
        return (by_predictor[:, :, None] * self.matrix[:, None]).reshape(len(self.matrix), -1)


def _information(matrix: Array, chance: Array, weights: Array) -> Array:
    """Return minus the log likelihood's second derivative, in a block for each pair of classes."""

    def block(j: int, k: int) -> Array:
        covariance = chance[:, j] * ((j == k) - chance[:, k])
        return (matrix.T * (weights * covariance)) @ matrix

    classes = range(chance.shape[1])
    information = np.block([[block(j, k) for k in classes] for j in classes])
    return information + JITTER * np.eye(len(information))
