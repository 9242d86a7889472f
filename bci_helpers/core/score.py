"""The doubly robust score: from predictions, weights and residuals to draws of the arms' means.

For each subgroup and arm, and under each set of bootstrap weights, we take three averages:

- *modelled*: the outcome model's mean over the target population, as in g-computation;
- *observed*: the weighted mean of the arm's outcomes, as in IPTW;
- *expected*: the weighted mean of what the model predicts for those same rows.

The arm's mean is ``modelled + (observed − expected)``. If the outcome model is right, the last two
cancel. If the weights are right, the first and the last do.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bci_helpers.core.blocks import Array, Block
from bci_helpers.core.bootstrap import Bootstrap
from bci_helpers.core.question import Estimand
from bci_helpers.core.study import Study

type Total = Callable[[Array, Array], Array]
"""Adds up ``factor × values`` within each subgroup, given one factor for each row."""


class Sums(NamedTuple):
    """The weighted sums behind the three averages, each as draws × subgroups × arms."""

    target: Array  # the size of the target population
    modelled: Array
    time: Array  # the weighted size of the arm
    observed: Array
    expected: Array

    def augmented(self) -> Array:
        """Return the textbook augmented estimator, whose weights are not normalised."""
        return (self.modelled + self.observed - self.expected) / self.target


class Rows(NamedTuple):
    """What the score reads from each row of a study."""

    arm: Array
    group: Array
    y: Array
    time: Array

    @classmethod
    def of(cls, study: Study) -> "Rows":
        return cls(study.arm.values, study.group.values, study.y, study.time)

    def take(self, rows: Array) -> "Rows":
        return Rows(*(values[rows] for values in self))

    def totaller(self, groups: int) -> Total:
        """Return the way to add up values that are rows × draws."""
        membership = self.group == np.arange(groups)[:, None]
        return lambda factor, values: (membership * factor) @ values


def score_sums(
    rows: Rows,
    arms: Sequence[int],
    means: Sequence[Array],
    share: Array,
    weights: Array,
    total: Total,
) -> Array:
    """Return the five sums for each arm, as sums × arms × whatever ``total`` returns.

    ``means`` holds the predictions under each of ``arms``, ``share`` is each row's weight in the
    target population, and ``weights`` its weight as an observation of its own arm.
    """
    everyone = np.ones(len(rows.arm))
    target = total(everyone, share)
    sums = []
    for arm, mean in zip(arms, means, strict=True):
        own = rows.arm == arm
        modelled = total(everyone, share * mean)
        time = total(own * rows.time, weights)
        observed = total(own * rows.y, weights)
        expected = total(own * rows.time, weights * mean)
        sums.append(np.broadcast_arrays(target, modelled, time, observed, expected))
    return np.swapaxes(sums, 0, 1)


def held_sums(
    study: Study,
    estimand: Estimand,
    means: Array,
    share: Array,
    weights: Array,
    bootstrap: Bootstrap | None = None,
    draws: int = 1,
) -> Sums:
    """Score models that are the same in every draw, so that only the bootstrap weights vary.

    ``means`` is rows × all arms. Without a bootstrap, there is one draw with equal weights.
    """
    by_unit = unit_totals(study, estimand, means, share, weights, bootstrap)
    return resample(by_unit, estimand, bootstrap, draws)


def unit_totals(
    study: Study,
    estimand: Estimand,
    means: Array,
    share: Array,
    weights: Array,
    bootstrap: Bootstrap | None,
) -> Array:
    """Return the sums of each of the bootstrap's units, as units × subgroups × arms × sums."""
    groups = study.shape[0]
    unit, units = (0, 1) if bootstrap is None else (bootstrap.unit, bootstrap.count)
    cell = study.group.values * units + unit

    def total(factor: Array, values: Array) -> Array:
        if groups * units == 1:  # many times faster
            return np.full((1, 1), factor @ values)
        return np.bincount(cell, factor * values, groups * units).reshape(groups, units)

    predictions = [means[:, arm] for arm in estimand.arms]
    return score_sums(Rows.of(study), estimand.arms, predictions, share, weights, total).T


def resample(by_unit: Array, estimand: Estimand, bootstrap: Bootstrap | None, draws: int) -> Sums:
    """Add up the units' totals under each draw of the bootstrap's weights."""
    fixed = by_unit.sum(axis=0, keepdims=True)
    drawn = fixed if bootstrap is None else bootstrap.sum_units(by_unit, draws)
    if not estimand.population:  # the target is these very rows, so only the residuals vary
        drawn[..., :2] = fixed[..., :2]
    return Sums(*np.moveaxis(drawn, -1, 0))


def drawn_sums(
    study: Study,
    estimand: Estimand,
    means: Sequence[Block],
    weights: Block,
    followed: Array,
    bootstrap: Bootstrap,
    draws: int,
    repeats: int = 1,
) -> tuple[Sums, Array]:
    """Score models that differ in every draw, a block of rows at a time.

    ``means`` has a block for each of the estimand's arms, ``weights`` gives the propensity
    weights, and ``followed`` each row's weight for dropout. Each of the models' ``draws`` is used
    ``repeats`` times, under fresh bootstrap weights.

    Returns
    -------
    sums, fitted
        The second is each row's mean prediction under its own arm.
    """
    every_row, fitted = Rows.of(study), np.zeros(len(study))

    def repeated(values: Array) -> Array:
        return values if 1 in (repeats, values.shape[1]) else np.repeat(values, repeats, axis=1)

    def terms(positions: Array, xi: Array) -> Array:
        rows = every_row.take(positions)
        predictions = [mean(positions) for mean in means]
        for arm, prediction in zip(estimand.arms, predictions, strict=True):
            own = rows.arm == arm
            fitted[positions[own]] = prediction.mean(axis=1)[own]
        sampling = study.weight.values[positions, None]
        weight = repeated(weights(positions))
        share = sampling * estimand.share(rows.arm, weight)
        return score_sums(
            rows,
            estimand.arms,
            [repeated(prediction) for prediction in predictions],
            xi * share if estimand.population else share,
            xi * (weight * (sampling * followed[positions, None])),
            rows.totaller(study.shape[0]),
        )

    sums = bootstrap.sum_rows(terms, draws * repeats, draws * max(1, repeats // 4))
    return Sums(*sums.transpose(0, 3, 2, 1)), fitted
