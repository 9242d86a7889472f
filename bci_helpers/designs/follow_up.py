"""Reading times to an event, and refusing those that cannot answer for the horizon."""

from collections.abc import Hashable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.sample import Column
from bci_helpers.core.study import Study
from bci_helpers.designs.hazards import exit_times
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
    _refuse_start_and_stop(table, name, time)
    time = np.where(np.isclose(time, end, rtol=tables.SINGLE_PRECISION, atol=0), end, time)
    follow_up = Column(name, np.minimum(time, end))
    return replace(
        study.with_outcome(event * (time <= end)), follow_up=follow_up, horizon=end, scale="logit"
    )


def check_horizon(study: Study, arm: int) -> None:
    """Refuse the subgroups in which an arm's last row was censored before the horizon.

    If that row had the event instead, nobody is left, and the risk is known to be complete.
    """
    assert study.follow_up is not None
    exits, name = exit_times(study), study.follow_up.name
    last = np.zeros((2, study.groups))  # of the censored rows, and of the others
    rows = study.arm.values == arm
    np.maximum.at(last, (1 - study.censored[rows], study.group.values[rows]), exits[rows])
    study.refuse(
        last[0] > last[1],
        lambda group: OverlapError(
            f"The horizon, {study.horizon:g}, lies beyond follow-up in the {study.arm_name(arm)} "
            f"rows{study.where(group)}, whose longest {name!r} is {last[0, group]:g}. Choose an "
            "earlier one, in the same unit."
        ),
    )


def _refuse_start_and_stop(table: pd.DataFrame, name: Hashable, stop: Array) -> None:
    """Refuse a table in which a person's rows each start where their last one stopped."""
    for start, values in table.select_dtypes("number").items():
        begins = values.to_numpy(float, na_value=np.nan)
        later = begins > 0
        if not (np.all(begins <= stop) and np.any(begins < stop) and later.any()):
            continue
        if np.isin(begins[later][:1000], stop).mean() < 0.5:
            continue
        # An ID has the most values of all the columns that could pass for one.
        for person, labels in sorted(table.items(), key=lambda each: -each[1].nunique()):
            codes = pd.factorize(labels.astype(str) if labels.dtype == object else labels)[0]
            stops = pd.MultiIndex.from_arrays([codes, stop])
            starts = pd.MultiIndex.from_arrays([codes[later], begins[later]])
            if person not in (start, name) and stops.is_unique and starts.isin(stops).mean() > 0.9:
                raise TableError(
                    f"Each {person!r} has several rows, from {start!r} to {name!r}, but time= "
                    "takes one row for each person. Keep each one's last time and event, with the "
                    "treatment and the covariates of the first row. A treatment that changes over "
                    "time needs other methods."
                )
