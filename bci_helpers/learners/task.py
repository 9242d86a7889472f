"""What a learner is given, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.models.additive import CUMULANTS

FOLDS = 5
MAX_TRAINING_ROWS = 40_000  # past this, more rows cost time and hardly move the corrected estimate


@dataclass(frozen=True, eq=False)
class Task:
    """One regression to cross-fit: the mean of ``y`` given the columns, under each arm."""

    columns: Array
    levels: list[Array]
    arm: Array
    y: Array
    weights: Array  # zero where the outcome is missing
    folds: Array
    scale: str
    scores: Array  # rows × any number: log odds of treatment, which regressions do not shrink

    @cached_property
    def arms(self) -> int:
        return int(self.arm.max()) + 1

    @cached_property
    def rows(self) -> Array:
        """The rows to learn from: all with an outcome, or on a large table a sample of each arm."""
        observed = (np.flatnonzero((self.arm == a) & (self.weights > 0)) for a in range(self.arms))
        most = MAX_TRAINING_ROWS // self.arms
        return np.sort(np.concatenate([spread_sample(rows, most) for rows in observed]))

    def training_weights(self, rows: Array) -> Array:
        """Return folds × rows of weights, which are zero where a fold holds the row out."""
        return self.weights[rows] * (self.folds[rows] != np.arange(FOLDS)[:, None])

    def mean(self, eta: Array) -> Array:
        """Apply the inverse link."""
        return CUMULANTS[self.scale](eta)[1]


class Prediction(NamedTuple):
    """A learner's predictions, on the scale of the link."""

    held_out: Array  # all rows × arms, each from the model that did not see the row's fold
    fitted: Array  # folds × `Task.rows`: every fold's model, under the row's own arm
    relevance: Array | None = None  # how far each column moves the prediction, if that is known


type Learner = Callable[[Task, Mapping[str, Prediction]], Prediction]
"""A learner sees the task and the earlier learners' predictions, from which it may start."""


def spread_sample(rows: Array, size: int) -> Array:
    """Take at most ``size`` of ``rows``, evenly spread but in step with no cycle among them."""
    if len(rows) <= size:
        return rows
    golden_turns = np.arange(len(rows)) * (np.sqrt(5) - 1) / 2 % 1
    return rows[np.sort(np.argpartition(golden_turns, size)[:size])]
