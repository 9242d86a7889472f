"""The study: checked rows and their roles. It alone makes bootstrap weights and folds."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.bootstrap import Bootstrap
from bci_helpers.core.limits import MAX_LEVELS
from bci_helpers.errors import OverlapError, TableError, choose

MIN_CLUSTERS = 2  # in each arm: one cluster cannot show how clusters differ
CONFINED = 0.05  # of the rows: more than a fringe, whose confounding would otherwise remain
PILE_OF_ZEROS = 0.05  # a share of zeros that marks zero as the outcome's natural floor
TYPICAL_COUNT = 50  # at most; whole numbers that are usually larger are taken as amounts
SKEWED = 1.0  # a skewness beyond which a mean is better modelled by its logarithm


@dataclass(frozen=True, eq=False)
class Column:
    """A column that plays a role. Where the user named none, its values are neutral."""

    name: Any
    values: Array
    labels: tuple[Any, ...] = (None,)  # what the values stand for, if they are codes

    @property
    def given(self) -> bool:
        return self.name is not None

    def take(self, rows: Array) -> "Column":
        return replace(self, values=self.values[rows])


@dataclass(frozen=True, eq=False, kw_only=True)
class Study:
    """Everything that an estimator may know about the rows."""

    arm: Column  # 0 is the control
    outcome: Column  # NaN where it is missing
    covariates: pd.DataFrame
    exposure: Column
    weight: Column  # sampling weights
    cluster: Column  # without clusters, each row is its own
    group: Column  # without subgroups, all rows are in one
    scale: str  # where the outcome's mean lies: "identity" (anywhere), "logit" or "log"
    expected_exposure: Array  # given the arm and the covariates
    randomised: bool = False
    dose: Column | None = None  # a numeric treatment; all rows are then in one arm
    follow_up: Column | None = None  # until the event, censoring or the horizon
    horizon: float = np.inf  # the outcome says whether the event was seen by then

    def __len__(self) -> int:
        return len(self.arm.values)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of subgroups and of arms."""
        return len(self.group.labels), len(self.arm.labels)

    @cached_property
    def cell(self) -> Array:
        """Each row's subgroup and arm, as one code."""
        return self.group.values * self.shape[1] + self.arm.values

    @cached_property
    def observed(self) -> Array:
        return ~np.isnan(self.outcome.values)

    @cached_property
    def y(self) -> Array:
        """The outcome per unit of *expected* exposure, or 0 where it is missing.

        Dividing by a row's own exposure would be wrong wherever an event ends the time at risk.
        """
        return np.where(self.observed, self.outcome.values, 0) / self.expected_exposure

    @cached_property
    def time(self) -> Array:
        """The exposure in the same unit, so that a row's residual is ``y − mean × time``."""
        return self.exposure.values / self.expected_exposure

    @property
    def censored(self) -> Array:
        """Mark the rows that were lost from sight before the horizon, with no event."""
        if self.follow_up is None:
            return np.zeros(len(self), bool)
        return (self.follow_up.values < self.horizon) & (self.outcome.values == 0)

    @property
    def amounts(self) -> list[Array]:
        """The dose and the length of follow-up, where the study has them."""
        return [each.values for each in (self.dose, self.follow_up) if each is not None]

    @property
    def has_gaps(self) -> bool:
        """Whether any outcome or covariate is missing."""
        return not self.observed.all() or any(each.hasnans for _, each in self.covariates.items())

    @property
    def assigned_by_cluster(self) -> bool:
        """Whether there are clusters, each wholly in one arm."""
        if not self.cluster.given:
            return False
        treatments = pd.Series((self.dose or self.arm).values).groupby(self.cluster.values)
        return bool(treatments.nunique().max() == 1)

    @cached_property
    def confined(self) -> dict[Any, float]:
        """For each category, the share of rows whose level occurs in no cluster but their own."""
        if not self.cluster.given:
            return {}
        clusters = pd.Series(self.cluster.values)
        return {
            name: clusters.groupby(levels).transform("nunique").eq(1).mean()
            for name, levels in self.covariates.select_dtypes("category").items()
        }

    def by_cell(self, values: Array) -> Array:
        """Add up one value for each row, into subgroups × arms."""
        groups, arms = self.shape
        return np.bincount(self.cell, values, groups * arms).reshape(groups, arms)

    def count_clusters(self, rows: Array) -> Array:
        """Count the clusters among the marked rows, by subgroup and arm."""
        if self.cluster.given:
            pairs = pd.DataFrame(
                {"cluster": self.cluster.values, "cell": self.cell, "marked": rows}
            )
            rows = rows & ~pairs.duplicated().to_numpy()
        return self.by_cell(rows).astype(int)

    def take(self, rows: Array) -> "Study":
        """Return these rows, given by their positions."""
        roles = {name: role for name, role in vars(self).items() if isinstance(role, Column)}
        taken: dict[str, Any] = {name: role.take(rows) for name, role in roles.items()}
        taken["cluster"] = Column(self.cluster.name, pd.factorize(self.cluster.values[rows])[0])
        return replace(
            self,
            covariates=self.covariates.take(rows).reset_index(drop=True),
            expected_exposure=self.expected_exposure[rows],
            **taken,
        )

    def bootstrap(self, rng: np.random.Generator) -> Bootstrap:
        """Return Bayesian bootstrap weights, which the rows of a cluster share."""
        return Bootstrap.over(self.cluster.values, rng)

    def folds(self, count: int) -> Array:
        """Deal each arm's clusters (or rows) into folds, in turn. No seed changes them."""
        return self._turn % count

    @cached_property
    def _turn(self) -> Array:
        """Each row's place in its arm's queue, in order of outcome (a cluster's lowest).

        So folds of rows get like shares of the events, or of the large values. Ties stand in a
        fixed random order. Sorted by a covariate, they would give every fold the same chance
        relation between it and the outcome, and each fold would seem to confirm it in the rest.

        If the clusters are themselves adjusted for, as stores or schools often are, the rows are
        dealt instead. Other clusters could say nothing about a cluster's own level.
        """
        cluster = self.cluster.values
        if max(self.confined.values(), default=0) > CONFINED and not self.assigned_by_cluster:
            cluster = np.arange(len(self))
        usual_arm = np.round(np.bincount(cluster, self.arm.values) / np.bincount(cluster))
        lowest = np.full(len(usual_arm), np.inf)  # which a missing outcome leaves as it is
        np.fmin.at(lowest, cluster, self.outcome.values)
        queue = np.random.default_rng(0).permutation(len(lowest))
        queue = queue[np.lexsort([lowest[queue], usual_arm[queue]])]
        first_of_arm = np.searchsorted(usual_arm[queue], usual_arm)
        return (np.argsort(queue) - first_of_arm)[cluster]

    def arm_name(self, arm: int) -> str:
        """Name an arm in a sentence: "the … rows"."""
        return ("control", "treated")[arm] if self.shape[1] == 2 else repr(self.arm.labels[arm])

    def subgroup(self, group: int | np.integer) -> str | None:
        """Name a subgroup, if there are any."""
        return f"{self.group.name} = {self.group.labels[group]}" if self.group.given else None

    def where(self, group: int | np.integer) -> str:
        """Name a subgroup at the end of a phrase, or return nothing if there are none."""
        return f" where {self.subgroup(group)}" if self.group.given else ""

    def check_arms(self, arms: tuple[int, ...]) -> None:
        """Refuse unless each of these arms can be summarised, in every subgroup."""
        rows, seen = self.by_cell(np.ones(len(self))), self.by_cell(self.observed)
        clusters = self.count_clusters(self.observed & (self.weight.values > 0))
        for group in range(self.shape[0]):
            where = self.where(group)
            advice = " Merge that subgroup with another, or leave it out." if where else ""
            for arm in arms:
                name, count = self.arm_name(arm), clusters[group, arm]
                if rows[group, arm] == 0:
                    raise OverlapError(
                        f"There are no {name} rows{where}, so there is nothing to compare.{advice}"
                    )
                if seen[group, arm] == 0:
                    raise TableError(
                        f"The outcome {self.outcome.name!r} is missing in all of the {name} rows"
                        f"{where}, so nothing is known about that arm.{advice}"
                    )
                if count == 0:
                    raise TableError(f"All of the {name} rows{where} have a weight of zero.")
                if count < MIN_CLUSTERS and self.cluster.given:
                    raise TableError(
                        f"All of the {name} rows{where} are in one cluster of "
                        f"{self.cluster.name!r}, so the effect cannot be told from the "
                        f"differences between clusters.{advice}"
                    )
                if count < MIN_CLUSTERS and where:
                    raise OverlapError(f"There is only one {name} outcome{where}.{advice}")


def read_study(
    table: pd.DataFrame,
    arms: tables.Arms,
    outcome: Column,
    covariates: pd.DataFrame,
    exposure: Column,
    *,
    by: Hashable = None,
    cluster: Hashable = None,
    weights: Hashable = None,
) -> Study:
    """Read the columns that describe how the study was run."""
    for role, name in {"subgroup": by, "cluster": cluster, "weight": weights}.items():
        if name is not None:
            tables.check_roles([], treatment=arms.name, outcome=outcome.name, **{role: name})
    rows = len(table)
    sampling = tables.read_weights(table, weights)
    return Study(
        arm=Column(arms.name, arms.codes, arms.labels),
        outcome=outcome,
        covariates=covariates,
        exposure=exposure,
        weight=Column(weights, sampling / sampling.mean()),
        cluster=Column(
            cluster, np.arange(rows) if cluster is None else tables.read_clusters(table, cluster)
        ),
        group=Column(None, np.zeros(rows, int)) if by is None else _subgroups(table, by),
        scale=natural_scale(outcome.values, exposure.given),
        expected_exposure=np.ones(rows),
    )


def allows_gaps(missing: str | None) -> bool:
    """Read the option ``missing=``."""
    return choose(missing, [None, "at_random"], "value of missing=:") is not None


def natural_scale(y: Array, has_exposure: bool) -> str:
    """Say whether an outcome is a risk ("logit"), a count or a cost ("log"), or neither."""
    y = y[~np.isnan(y)]
    if not y.size or y.min() < 0:
        return "identity"
    if has_exposure:
        return "log"
    if tables.is_binary(y):
        return "logit"
    return "log" if np.mean(y == 0) >= PILE_OF_ZEROS and is_skewed(y) else "identity"


def are_counts(y: Array) -> bool:
    """Tell counts of events from costs, which may be whole numbers too but are larger."""
    positive = y[y > 0]
    return not np.any(positive % 1) and (not positive.size or np.median(positive) <= TYPICAL_COUNT)


def is_skewed(y: Array) -> bool:
    """Say whether values have a long right tail."""
    centred = y - y.mean()
    return bool(np.mean(centred**3) > SKEWED * np.mean(centred**2) ** 1.5)


def _subgroups(table: pd.DataFrame, name: Hashable) -> Column:
    codes, labels = tables.read_levels(tables.column(table, name))
    if len(labels) > MAX_LEVELS:
        raise TableError(
            f"by={name!r} makes {len(labels):,} subgroups, and the limit is {MAX_LEVELS}. "
            "Cut the column into bands first."
        )
    return Column(name, codes, tuple(labels))
