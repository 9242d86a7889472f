"""Times to an event: reading them, and the Kaplan-Meier estimate from which their models start."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.study import Column, Study
from bci_helpers.errors import OverlapError, TableError, listing


def with_follow_up(study: Study, table: pd.DataFrame, name: Hashable, horizon: Any) -> Study:
    """Stop every row's clock at the horizon, so that the outcome is an event seen by then."""
    if name is None or horizon is None:
        raise ValueError(
            "time= and horizon= go together: the column of follow-up times, and the time by which "
            "the risk is wanted, in the same unit."
        )
    if not isinstance(horizon, Real) or not 0 < float(horizon) < np.inf:
        raise ValueError(f"The horizon must be a positive number, in the unit of {name!r}.")
    end = float(horizon)
    event, time = study.outcome.values, tables.read_numbers(tables.column(table, name), "time")
    if not study.observed.all():
        raise TableError(
            f"The event {study.outcome.name!r} is missing in {np.sum(~study.observed):,} rows. For "
            "someone lost to follow-up, enter 0 and the time at which they were last seen."
        )
    if not tables.is_binary(event):
        raise TableError(
            f"With time=, the outcome {study.outcome.name!r} must be 1 for an event and 0 for "
            f"censoring, but holds {listing(np.unique(event).tolist())}. Recode it. If there are "
            "several kinds of event, counting one as censoring assumes that it could be abolished."
        )
    if count := np.sum(time < 0):
        raise TableError(f"The time {name!r} must not be negative, but is in {count:,} rows.")
    time = np.where(np.isclose(time, end, rtol=1e-9, atol=0), end, time)
    if time.max() < end:
        raise OverlapError(
            f"The horizon, {end:g}, lies beyond follow-up: the longest {name!r} is "
            f"{time.max():g}. Choose an earlier one, in the same unit."
        )
    by_horizon = event * (time <= end)
    if not by_horizon.any():
        raise TableError(f"No row has an event by {name} = {end:g}. Choose a later horizon.")
    return replace(
        study,
        outcome=replace(study.outcome, values=by_horizon),
        follow_up=Column(name, np.minimum(time, end)),
        horizon=end,
        scale="logit",
    )


def check_horizon(study: Study, arms: tuple[int, ...]) -> None:
    """Refuse a horizon that an arm's censored rows never reach, in any subgroup."""
    assert study.follow_up is not None
    time = study.follow_up.values
    unknown = (study.by_cell(time == study.horizon) == 0) & (study.by_cell(study.censored) > 0)
    for group, arm in np.argwhere(unknown).tolist():
        if arm in arms:
            where = study.where(group)
            longest = time[(study.group.values == group) & (study.arm.values == arm)].max()
            raise OverlapError(
                f"The horizon, {study.horizon:g}, lies beyond follow-up in the "
                f"{study.arm_name(arm)} rows{where}, whose longest {study.follow_up.name!r} is "
                f"{longest:g}. Choose an earlier one."
            )


def exit_times(study: Study) -> Array:
    """Return the times of follow-up. At a tie an event comes first, and censoring just after."""
    assert study.follow_up is not None
    time = study.follow_up.values
    return np.where(study.outcome.values == 1, time, np.nextafter(time, np.inf))


@dataclass(frozen=True, eq=False)
class Baseline:
    """A cumulative hazard for each subgroup and arm, as a step function of time."""

    times: list[Array]  # of the steps
    totals: list[Array]  # the height before the first step, and after each

    @classmethod
    def fit(cls, study: Study, happened: Array, risk: Array | float = 1.0) -> "Baseline":
        """Estimate the hazard of ``happened``, for a row whose relative ``risk`` is 1.

        Each step is Kaplan and Meier's, divided by the mean relative risk of those still at risk.
        """
        weight = study.weight.values
        exits, times, totals = exit_times(study), [], []
        for cell in range(np.prod(study.shape)):
            own = study.cell == cell
            distinct, position = np.unique(exits[own], return_inverse=True)
            leaving, leaving_risk, ended = (
                np.bincount(position, (weight * each)[own]) for each in (1, risk, happened)
            )
            at_risk, total_risk = (each[::-1].cumsum()[::-1] for each in (leaving, leaving_risk))
            # If the last row ends, half a row is left, so that the hazard stays finite.
            left = (at_risk - ended).clip(weight[own].min(initial=1) / 2)
            steps = np.log(at_risk / left) * at_risk / total_risk
            times.append(distinct)
            totals.append(np.append(0, np.cumsum(steps)))
        return cls(times, totals)

    def at(self, time: float) -> Array:
        """Return every cell's cumulative hazard at one time."""
        return np.array([self._of_cell(cell, time) for cell in range(len(self.times))])

    def at_exit(self, study: Study) -> Array:
        """Return the cumulative hazard of each row's own cell, at the row's own time."""
        exits, totals = exit_times(study), np.empty(len(study))
        for cell in range(len(self.times)):
            own = study.cell == cell
            totals[own] = self._of_cell(cell, exits[own])
        return totals

    def _of_cell(self, cell: int, time: Array | float) -> Array:
        return self.totals[cell][np.searchsorted(self.times[cell], time, side="right")]


def kaplan_meier_risk(study: Study) -> Array:
    """Return the unadjusted risk by the horizon, as subgroups × arms."""
    hazard = Baseline.fit(study, study.outcome.values).at(study.horizon).reshape(study.shape)
    survivors = study.by_cell(exit_times(study) > study.horizon)
    return np.where(survivors > 0, -np.expm1(-hazard), 1.0)
