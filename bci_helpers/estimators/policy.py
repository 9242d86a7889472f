"""Whom to treat, and what that is worth, judged on rows that had no part in the choice."""

from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.core.study import Study
from bci_helpers.effect import Effect, compare
from bci_helpers.learners.task import FOLDS
from bci_helpers.report import formatter

RIVALS = ("no one", "everyone", "as many at random")


@dataclass(frozen=True)
class Rule:
    """Treat the rows whose benefit exceeds the cost, the greatest first, while the budget lasts."""

    cost: float
    budget: float
    sign: int  # −1 if a lower outcome is better

    def bar(self, effects: Array, weights: Array) -> float:
        """Return the benefit that a row must exceed, for a population with these effects."""
        if self.budget == 1:
            return self.cost
        last = np.quantile(
            self.sign * effects, 1 - self.budget, weights=weights, method="inverted_cdf"
        )
        return max(self.cost, float(last))

    def shares(self, effects: Array, weights: Array) -> Array:
        """Return 1 or 0 for each row. Rows that tie at the bar share what is left of the budget."""
        bar, benefit = self.bar(effects, weights), self.sign * effects
        above, tied = benefit > bar, (benefit == bar) & (bar > self.cost)
        left = self.budget * weights.sum() - weights @ above
        return above + tied * np.clip(left / (weights @ tied or 1), 0, 1)


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A rule for whom to treat, from `Effect.policy`.

    Every value is a benefit less its cost, in the outcome's unit, *per row of the population*.

    Attributes
    ----------
    treat : Series of bool
        The rule's choice for each fitted row. `decide` chooses for others.
    threshold : float
        The benefit that a row must be expected to exceed: the cost, or more if the budget binds.
    value : Effect
        The rule, against treating no one.
    over_everyone : Effect
        The rule, against treating everyone.
    gain : Effect
        The rule, against treating as many rows picked at random. This is what knowing who benefits
        is worth, and it is zero if the effect is the same for all.
    """

    treat: pd.Series
    threshold: float
    value: Effect
    over_everyone: Effect
    gain: Effect
    _sign: int
    _cate: Callable[[Any], pd.DataFrame]

    def decide(self, rows: Any) -> pd.Series:
        """Say whether to treat each of these rows, given their covariates."""
        return (self._sign * self._cate(rows)["mean"] > self.threshold).rename("treat")

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the rule's advantage over each alternative."""
        effects = dict(zip(RIVALS, (self.value, self.over_everyone, self.gain), strict=True))
        return compare(effects, level).drop(columns="estimand").rename_axis("against treating")

    def __repr__(self) -> str:
        table = self.summary()
        shown = table.to_string(float_format=formatter(table["sd"].max(), 0))
        return (
            f"Treat where the expected benefit exceeds {self.threshold:.3g}: {self.treat.sum():,} "
            f"of {len(self.treat):,} rows.\nNet benefit per row, judged out of fold, with 95% "
            f"intervals:\n{shown}"
        )

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"


def value_draws(
    study: Study, rule: Rule, by_fold: Array, scores: Array, weights: Array, draws: int, seed: Any
) -> Array:
    """Return draws × `RIVALS` of the rule's advantage.

    ``by_fold`` has each row's effect as learnt without each fold. ``scores`` are the rows' doubly
    robust scores, whose mean over any set of rows is that set's effect.
    """
    folds, rng = study.folds, np.random.default_rng(seed)
    choices = np.column_stack([rule.shares(each, weights) for each in by_fold.T])
    treat, net = choices[np.arange(len(folds)), folds], rule.sign * scores - rule.cost
    # Each fold is compared with its own rule's share, or a fold's luck would count as targeting.
    usual = np.average(choices, axis=0, weights=weights)[folds]
    surprise = net - np.average(net, weights=weights)
    terms = weights * np.array(
        [np.ones(len(net)), treat * net, (treat - 1) * net, (treat - usual) * surprise]
    )
    bootstrap = study.bootstrap(rng)
    totals = np.array([np.bincount(bootstrap.unit, each, bootstrap.count) for each in terms])
    sums = bootstrap.sum_units(totals.T, draws)
    advantages = sums[:, 1:] / sums[:, :1]

    # A row's noise also steers the other folds' rules, which the bootstrap cannot see. That adds as
    # much again wherever the choice is itself noise, which the folds' jackknife measures.
    fickle = np.minimum((FOLDS - 1) * choices.var(axis=1), usual * (1 - usual))
    unseen = np.sqrt(np.sum(fickle * (weights * surprise) ** 2)) / weights.sum()
    advantages += unseen * rng.standard_normal((draws, 1))

    # Student's t, for when a few clusters measure the noise.
    sizes = np.bincount(study.cluster.values, weights)
    clusters = max(float(sizes.sum() ** 2 / (sizes @ sizes)), 4)
    stretch = np.sqrt((clusters + 1) / rng.chisquare(clusters - 2, (draws, 1)))
    centre = advantages.mean(axis=0)
    return centre + (advantages - centre) * stretch
