"""Average the cohorts' effects, and draw all of the averages under one set of bootstrap weights.

An average's error has two parts: that of the treated units' changes, and that of the changes that
the comparison units predict for them. A bootstrap finds the first from how the treated units differ
among themselves, so it finds none in one unit, and too little in a few. These are taken to be at
least as noisy as the comparison units, after Conley and Taber (2011).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.core.bootstrap import Bootstrap
from bci_helpers.core.stabilise import MIN_FREEDOM
from bci_helpers.errors import check_size
from bci_helpers.panels.cohorts import Fitted, Match
from bci_helpers.panels.table import Panel

FEW = 5  # treated units or clusters; fewer say too little about their own noise
MAX_LEVERAGE = 0.9  # beyond this, a residual is too shrunken to be scaled up


@dataclass(frozen=True, eq=False)
class Averages:
    """What is asked for. Every treated unit counts once for each of its periods in an average."""

    keys: Array  # each average's event time or start, or a single 0
    shares: dict[Match, Array]  # the match's periods × averages; an average's shares sum to 1
    treated: Array  # the effective number of treated clusters in each
    elapsed: Array  # the mean number of periods since the last untreated one
    few: Array  # whether the treated units are too few, or too alike, to measure their own noise

    @classmethod
    def plan(cls, panel: Panel, matches: list[Match], by: str | None) -> "Averages":
        def key(match: Match) -> Array:
            if by == "event_time":
                return match.periods - match.start
            return np.full(len(match.periods), match.start if by == "cohort" else 0)

        keys = np.unique(np.concatenate([key(match) for match in matches]))
        check_size(panel.clusters, len(keys))
        sizes, by_cluster = {}, np.zeros((panel.clusters, len(keys)))
        lowest, highest = np.full(len(keys), np.inf), np.full(len(keys), -np.inf)
        for match in matches:
            cohort, counted = (
                np.flatnonzero(panel.start == match.start),
                key(match)[:, None] == keys,
            )
            weight = panel.by_cluster(cohort, panel.weight.values[cohort])
            sizes[match] = weight.sum() * counted
            by_cluster += np.outer(weight, counted.sum(axis=0))
            change, position = match.changes(panel, cohort), counted.argmax(axis=1)
            np.minimum.at(lowest, position, change.min(axis=0))
            np.maximum.at(highest, position, change.max(axis=0))
        total = by_cluster.sum(axis=0)
        shares = {match: size / total for match, size in sizes.items()}
        elapsed = sum((match.periods - match.start + 1) @ shares[match] for match in matches)
        treated = total**2 / np.sum(by_cluster**2, axis=0)
        few = (treated < FEW - 1e-9) | (lowest == highest)  # as a rare event's changes may be
        return cls(keys, shares, treated, np.asarray(elapsed), few)


class Errors(NamedTuple):
    """The averages, and what is known of their errors."""

    estimate: Array
    treated: Array  # clusters × averages: the influence of the units as members of a cohort
    others: Array  # and as comparison units
    freedom: Array  # the degrees of freedom of the latter
    borrowed: Array  # among the averages of few units: their covariance, were they like the others
    borrowed_freedom: Array


def combine(panel: Panel, averages: Averages, fits: Iterable[Fitted]) -> Errors:
    """Add up the matches' estimates and influences."""
    shape, few = (panel.clusters, len(averages.keys)), averages.few
    estimate, spare = np.zeros(shape[1]), np.zeros(shape[1])
    treated, others, membership, reliance = (np.zeros(shape, order="F") for _ in range(4))
    cohort_shares: dict[int, Array] = {}
    noise: dict[int, Array] = {}
    for match, fit, leverage in fits:
        (units, inside), shares = match.units(panel), averages.shares[match]
        outside, total = ~inside, shares.sum(axis=0)
        cohort, rest = units[inside], units[outside]
        estimate += fit.att @ shares

        # A treated unit also moves an average by raising its cohort's share of it.
        share = panel.by_cluster(cohort, fit.weights[inside])
        effects = fit.influence[inside] + np.outer(fit.weights[inside], fit.att)
        treated += panel.by_cluster(cohort, effects @ shares)
        membership += np.outer(share, total)

        weight = panel.by_cluster(rest, fit.weights[outside])
        freedom = np.count_nonzero(leverage) - leverage.sum()
        residuals = _mean_residuals(panel, rest, fit.residuals[outside]) @ shares / np.sqrt(freedom)
        influence = panel.by_cluster(rest, fit.influence[outside] @ shares)
        others += _unshrunk(influence, weight, leverage, np.linalg.norm(residuals, axis=0))
        reliance += np.outer(weight, total)
        spare += total * freedom

        if total[few].any():
            cohort_shares[match.start] = share
            noise[match.start] = noise.get(match.start, 0) + residuals[:, few]

    borrowed = np.zeros((few.sum(), few.sum()))
    for first, share in cohort_shares.items():
        for second, other_share in cohort_shares.items():
            if overlap := share @ other_share:  # two cohorts share noise only within a cluster
                borrowed += overlap * noise[first].T @ noise[second]
    treated -= membership * estimate
    treated *= np.sqrt(averages.treated / np.maximum(averages.treated - 1, 1))
    squares = reliance**2
    freedom = squares.sum(axis=0) ** 2 / np.sum(squares**2, axis=0) - 1
    return Errors(estimate, treated, others, freedom.clip(MIN_FREEDOM, spare), borrowed, spare)


def draw(averages: Averages, errors: Errors, draws: int, rng: np.random.Generator) -> Array:
    """Return draws × averages, by the Bayesian bootstrap of the clusters' influences."""
    few = averages.few
    own, others = np.sum(errors.treated**2, axis=0), np.sum(errors.others**2, axis=0)

    influence = errors.others + errors.treated * ~few
    bootstrap = Bootstrap.over(np.arange(len(influence)), rng)
    totals = np.transpose([np.bincount(bootstrap.unit, column) for column in influence.T])
    deviations = bootstrap.sum_units(totals, draws)

    if few.any():  # the comparison units' noise, or the treated units' own if that is larger
        own[few] = np.maximum(own[few], np.diag(errors.borrowed))
        covariance = errors.borrowed + np.diag(own[few] - np.diag(errors.borrowed))
        spread, axes = np.linalg.eigh(covariance)
        root = axes * np.sqrt(spread.clip(0)) @ axes.T
        deviations[:, few] += rng.standard_normal((draws, few.sum())) @ root

    # Stretch the draws as a normal is to a Student's t, on Welch's degrees of freedom.
    part = own / np.where(own > 0, own + others, 1)
    own_freedom = np.where(few, errors.borrowed_freedom, averages.treated - 1)
    freedom = 1 / (part**2 / own_freedom + (1 - part) ** 2 / errors.freedom)
    freedom[few] = np.minimum(freedom, own_freedom)[few]  # one set of residuals measures both parts
    stretch = np.sqrt(freedom / np.sort(rng.chisquare(freedom, deviations.shape), axis=0))
    deviations = (deviations - deviations.mean(axis=0)) * stretch[rng.permutation(draws)]
    return errors.estimate + deviations - deviations.mean(axis=0)


def _unshrunk(influence: Array, weight: Array, leverage: Array, usual_sd: Array) -> Array:
    """Allow for residuals being smaller than errors, the more so the more a cluster pulls the fit.

    A cluster that is fitted almost exactly shows none of its noise, so it gets the usual amount.
    """
    pull = np.maximum(leverage, weight)
    exact = pull > MAX_LEVERAGE
    influence = influence / np.sqrt(1 - pull.clip(max=MAX_LEVERAGE))[:, None]
    influence[exact] = np.outer(weight[exact], usual_sd)
    return influence


def _mean_residuals(panel: Panel, units: Array, residuals: Array) -> Array:
    """Return clusters × periods, with zeros for a cluster that has none of these units."""
    w = panel.weight.values[units]
    sizes, totals = panel.by_cluster(units, w), panel.by_cluster(units, w[:, None] * residuals)
    return totals / np.where(sizes > 0, sizes, 1)[:, None]
