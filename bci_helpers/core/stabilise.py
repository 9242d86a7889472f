"""Three repairs that make the score's draws hold in small samples. All fade as samples grow.

1. The correction is made on the outcome's own scale, with weights that sum to one in each arm, so
   a risk stays between 0 and 1 and a rate stays positive.
2. Each arm gets half a row of prior data, because resampling cannot see events that did not
   happen. For a risk this is Jeffreys' prior, half an event and half a non-event. For a count or
   a cost it is half of a positive residual, picked in proportion to its size, which for a rare
   Poisson count is Jeffreys' prior again. Otherwise it is half of any residual, picked in
   proportion to its square, which corrects the interval for skewness to second order.
3. The draws are stretched as a normal is to a Student's t, since a few clusters, or a few heavily
   weighted rows, measure the noise only roughly.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit, logit

from bci_helpers.core.blocks import Array
from bci_helpers.core.estimand import Estimand
from bci_helpers.core.score import Sums
from bci_helpers.core.study import Study

LINKS = {"identity": (np.asarray, np.asarray), "log": (np.log, np.exp), "logit": (logit, expit)}
MIN_FREEDOM = 2.0  # two clusters in each arm have this many degrees of freedom
TINY = 1e-15  # keeps a mean off the very edge of its range


@dataclass(frozen=True, eq=False)
class Evidence:
    """How much the rows can say about each arm's mean. Arrays are subgroups × the arms in use."""

    scale: str
    row_share: Array  # the weight of one more row, as a share of its arm's
    size: Array  # the scale of the arm's residuals
    residuals: Array  # those of all arms, each divided by its arm's size
    freedom: Array  # degrees of freedom, for each subgroup; infinite where none are needed
    inflation: Array  # how far the bootstrap's SD falls short, for each subgroup
    variance: Array  # of each arm's weighted mean residual, were the rows independent

    @classmethod
    def weigh(cls, study: Study, estimand: Estimand, weights: Array, fitted: Array) -> "Evidence":
        """Take stock, from each row's final weight and its prediction under its own arm."""
        scale, arms = estimand.scale(study), list(estimand.arms)
        used = np.isin(study.arm.values, arms) & (weights > 0)
        share = used * weights / _of_own_cell(study, study.by_cell(used * weights))
        residual = used * (study.y - fitted * study.time)
        residual -= used * study.by_cell(share * residual).ravel()[study.cell]

        size = _residual_size(study, scale, used, residual)
        standard = (residual / _of_own_cell(study, size))[used]
        freedom, inflation = _degrees_of_freedom(study, arms, share)
        if scale == "logit" and not study.cluster.given:  # a risk's mean already fixes its variance
            freedom, inflation = np.full_like(freedom, np.inf), np.ones_like(inflation)
        row_share = study.by_cell(share**2) * _design_effect(study, share * residual)
        donors = standard[standard > 0] if scale == "log" else standard
        donors = donors if donors.any() else np.full(1, float(scale == "log"))
        variance = study.by_cell((share * residual) ** 2)[:, arms]
        return cls(scale, row_share[:, arms], size[:, arms], donors, freedom, inflation, variance)

    def thinned(
        self, study: Study, estimand: Estimand, weights: Array, followed: Array
    ) -> "Evidence":
        """Allow for the rows that are still ``followed`` having to stand for the censored too."""
        arms = list(estimand.arms)
        before, after = (
            each / _of_own_cell(study, study.by_cell(each))
            for each in (weights, weights * followed)
        )
        growth = study.by_cell(after**2)[:, arms] / study.by_cell(before**2)[:, arms]
        freedom, _ = _degrees_of_freedom(study, arms, after)
        return replace(self, row_share=self.row_share * growth, freedom=freedom)

    @cached_property
    def chances(self) -> Array:
        """The chance that each residual is the one picked for the prior row."""
        sizes = TINY + (self.residuals if self.scale == "log" else self.residuals**2)
        return sizes / sizes.sum()

    def surprise(self, power: int) -> Array:
        """Return a moment of what one whole prior row adds to an arm's mean."""
        if self.scale == "logit":
            return self.row_share**power
        moment = np.average(self.residuals**power, weights=self.chances)
        return (self.row_share * self.size) ** power * moment

    def with_prior_row(self, observed: Array, rng: np.random.Generator) -> Array:
        """Add half a row to each draw of each arm's observed mean."""
        weight = self.row_share * rng.gamma(0.5, size=observed.shape)
        if self.scale == "logit":
            non_event = self.row_share * rng.gamma(0.5, size=observed.shape)
            return (observed.clip(0, 1) + weight) / (1 + weight + non_event)
        residual = rng.choice(self.residuals, observed.shape, p=self.chances)
        return observed + weight * self.size * residual

    def adjustment(self, sums: Sums) -> Array:
        """Return modelled minus expected on the outcome's scale: the covariates' imbalance."""
        modelled, expected = sums.modelled / sums.target, sums.expected / sums.time
        if self.scale == "identity":
            return modelled - expected
        # A model may predict almost nothing for an arm with no events; half an event steadies it.
        half = self.surprise(1) / 2
        if self.scale == "log":
            return np.log((modelled.clip(0) + half) / (expected.clip(0) + half))
        modelled, expected = ((x.clip(0, 1) + half) / (1 + 2 * half) for x in (modelled, expected))
        return logit(modelled) - logit(expected)

    def stretch(self, draws: int, rng: np.random.Generator) -> Array:
        """Return draws × subgroups of the factor √(df / χ²), which turns a normal into a t.

        All subgroups and arms stretch together, so what cancels between them still does.
        """
        rank = rng.permutation(draws)
        factors = np.ones((draws, len(self.freedom)))
        for group in np.flatnonzero(np.isfinite(self.freedom)):
            freedom = self.freedom[group]
            factors[:, group] = np.sqrt(freedom / np.sort(rng.chisquare(freedom, draws)))[rank]
        return factors * self.inflation


def stabilised_means(
    sums: Sums,
    evidence: Evidence,
    rng: np.random.Generator,
    doubts: Sequence[Array] = (),
    shift: Array | float = 0.0,
) -> Array:
    """Return draws × subgroups × arms of the arms' means.

    Each of ``doubts`` is a shift, on the outcome's scale, that the models might need. A standard
    normal multiple of it is added to every draw. So is the whole of ``shift``.
    """
    link, inverse = LINKS[evidence.scale]
    observed = evidence.with_prior_row(sums.observed / sums.time, rng)
    with np.errstate(divide="ignore"):
        means = link(observed) + evidence.adjustment(sums) + shift
    if evidence.scale == "logit":
        means = means.clip(logit(TINY), -logit(TINY))
    centre = np.median(means, axis=0)
    means = centre + (means - centre) * evidence.stretch(len(means), rng)[..., None]
    for doubt in doubts:
        means += rng.standard_normal((len(means), 1, 1)) * doubt
    if evidence.scale != "identity":  # no stretch may carry a draw to exactly zero or one
        middle = centre if evidence.scale == "log" else 0
        means = means.clip(middle + logit(TINY), middle - logit(TINY))
    return inverse(means)


def _of_own_cell(study: Study, table: Array) -> Array:
    """Look up each row's entry in a subgroups × arms table, with 1 in place of 0."""
    return np.where(table > 0, table, 1).ravel()[study.cell]


def _residual_size(study: Study, scale: str, used: Array, residual: Array) -> Array:
    """Measure each arm's residuals, so that arms lend each other their shape but not their size.

    A count or a cost is measured by the geometric mean of the outcomes that are not zero. An arm
    may have none, so that of all arms counts as one more.
    """
    if scale != "log":
        return study.by_cell(np.abs(residual)) / np.maximum(study.by_cell(used), 1)
    positive = used & (study.y > 0)
    logs = np.log(np.where(positive, study.y, 1))
    overall = logs[positive].mean() if positive.any() else np.log(study.y.max())
    return np.exp((study.by_cell(logs) + overall) / (study.by_cell(positive) + 1))


def _design_effect(study: Study, influence: Array) -> float:
    """Return the variance of the comparison with clusters, over its variance without them.

    It is never put below 1, since events that fall evenly among clusters do so by chance.
    """
    if not study.cluster.given or not influence.any():
        return 1.0
    signed = np.where(study.arm.values == 0, -influence, influence)
    _, cell = np.unique(
        study.cluster.values * study.shape[0] + study.group.values, return_inverse=True
    )
    return max(np.sum(np.bincount(cell, signed) ** 2) / np.sum(signed**2), 1)


def _degrees_of_freedom(study: Study, arms: list[int], share: Array) -> tuple[Array, Array]:
    """Return Satterthwaite's degrees of freedom and the bootstrap's shortfall, by subgroup.

    Both follow from each cluster's share of an arm's weight. The weakest comparison decides.
    """
    cell = study.cell
    if study.cluster.given:
        cells = np.prod(study.shape)
        pairs, position = np.unique(study.cluster.values * cells + cell, return_inverse=True)
        cell, share = pairs % cells, np.bincount(position, share)
    squares, fourths = (
        np.bincount(cell, powers, np.prod(study.shape)).reshape(study.shape)[:, arms]
        for powers in (share**2, np.square(share**2))
    )
    variance = squares[:, :1] + squares[:, 1:]
    freedom = variance**2 / (fourths[:, :1] + fourths[:, 1:]) - 2
    # Over n equal clusters the Bayesian bootstrap's variance is short by (n − 1) / (n + 1).
    clusters = np.maximum(1 / squares, MIN_FREEDOM)
    unbiased = squares * (clusters + 1) / (clusters - 1)
    inflation = np.sqrt((unbiased[:, :1] + unbiased[:, 1:]) / variance)
    return np.maximum(freedom.min(axis=1), MIN_FREEDOM), inflation.max(axis=1)
