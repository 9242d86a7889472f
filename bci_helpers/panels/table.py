"""From a long table to a panel: a row for each unit and a column for each period."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.study import Column
from bci_helpers.errors import TableError, check_size, listing
from bci_helpers.panels.periods import Periods, read_periods


@dataclass(frozen=True, eq=False)
class Panel:
    """The checked units and their roles. Periods are numbered from 0."""

    y: Array  # units × periods
    start: Array  # each unit's first treated period, or the number of periods if it has none
    periods: Periods
    covariates: dict[int, pd.DataFrame]  # for each start, all units' values in the period before
    varying: list[Hashable]  # the covariates that change over time
    weight: Column
    cluster: Column  # without clusters, each unit is its own

    @property
    def never(self) -> int:
        """The start of a unit that is never treated."""
        return self.y.shape[1]

    @cached_property
    def clusters(self) -> int:
        return int(self.cluster.values.max()) + 1

    def by_cluster(self, units: Array, values: Array) -> Array:
        """Add up, within clusters, a value or a row of values for each of these units."""
        if values.ndim == 2:
            return np.transpose([self.by_cluster(units, column) for column in values.T])
        return np.bincount(self.cluster.values[units], values, self.clusters)


def read_panel(
    data: Any,
    covariates: Sequence[Hashable],
    *,
    treatment: Hashable,
    outcome: Hashable,
    unit: Hashable,
    time: Hashable,
    treated: Any = None,
    cluster: Hashable = None,
    weights: Hashable = None,
) -> Panel:
    """Check a long table, and refuse any that is not a complete panel with lasting treatment."""
    table = tables.as_frame(data)
    tables.check_roles(covariates, treatment=treatment, outcome=outcome, unit=unit, time=time)
    periods = read_periods(tables.column(table, time))
    row = _arrange(_read_units(table, unit), periods, tables.column(table, unit))
    names = tables.column(table, unit).take(row[:, 0]).to_numpy()

    on = _read_treatment(tables.column(table, treatment), treated)[row]
    start = _read_starts(on, names, treatment)
    y = _read_outcome(tables.column(table, outcome), row)
    weight = _one_per_unit(tables.read_weights(table, weights)[row], names, "weight", weights)
    group = np.arange(len(row))
    if cluster is not None and cluster != unit:
        group = _one_per_unit(
            _read_units(table, cluster, "cluster")[row], names, "cluster", cluster
        )

    counted = weight > 0
    row, start = row[counted], start[counted]
    starts = np.unique(start[start < len(periods.labels)]).tolist()
    if not starts:
        raise TableError(f"All of the treated units have a weight of zero in {weights!r}.")
    varying = [name for name in covariates if _varies(tables.column(table, name), row)]
    in_period = cache(lambda period: _read_covariates(table, covariates, row[:, period]))
    return Panel(
        y[counted],
        start,
        periods,
        {each: in_period(each - 1 if varying else 0) for each in starts},
        varying,
        Column(weights, weight[counted] / weight[counted].mean()),
        Column(None if cluster == unit else cluster, pd.factorize(group[counted])[0]),
    )


def _read_units(table: pd.DataFrame, name: Hashable, role: str = "unit") -> Array:
    """Number the units, or the clusters, in an order that the order of the rows cannot change."""
    values = tables.column(table, name)
    numeric = is_numeric_dtype(values)
    codes, labels = pd.factorize(values, sort=numeric)
    blank = [] if numeric else [code for code, label in enumerate(labels) if not str(label).strip()]
    if count := np.isin(codes, [-1, *blank]).sum():
        raise TableError(f"The {role} {name!r} is missing in {count:,} of the rows. Fill it in.")
    if len(labels) < 2:
        raise TableError(f"Column {name!r} holds only one {role}, so there is nothing to compare.")
    return codes if numeric else tables.read_clusters(pd.DataFrame({name: labels}), name)[codes]


def _arrange(unit: Array, periods: Periods, names: pd.Series) -> Array:
    """Return units × periods of positions in the table, if each pair has exactly one."""
    units, width = int(unit.max()) + 1, len(periods.labels)
    cell = unit * width + periods.codes
    if (repeated := pd.Index(cell).duplicated()).any():
        first = int(np.argmax(repeated))
        raise TableError(
            f"A unit may have only one row in a period, but {names.name} {names[first]} has "
            f"several in {periods.name(periods.codes[first])} (repeated rows: "
            f"{repeated.sum():,}). Remove copies. If the rows are parts of a unit, average them, "
            "or give the parts as unit= and the whole as cluster=."
        )
    if (short := np.bincount(unit) < width).any():
        own = unit == np.argmax(short)
        absent = np.setdiff1d(np.arange(width), periods.codes[own])[0]
        raise TableError(
            f"The panel has gaps: {short.sum():,} of {units:,} units lack a period. For example, "
            f"{names.name} {names[own].iloc[0]} has no row for {periods.name(absent)}. No unit "
            "is dropped for you: keep the units or the periods that are complete, and report it."
        )
    row = np.empty(units * width, int)
    row[cell] = np.arange(len(cell))
    return row.reshape(units, width)


def _read_treatment(values: pd.Series, treated: Any) -> Array:
    try:
        return tables.read_arms(values, treated).codes == 1
    except TableError:
        labels = tables.read_levels(values)[1]
        if len(labels) == 2:
            raise
    raise TableError(
        f"The treatment {values.name!r} must be 0 until a unit's treatment starts and 1 from then "
        f"on, but holds {listing(labels)}. If it is the period of the start, compare it with the "
        "time column."
    )


def _read_outcome(values: pd.Series, row: Array) -> Array:
    y = tables.read_numbers(tables.clean(values, imputable=False), "outcome")[row]
    if not np.ptp(y - y[:, :1], axis=0).any():
        raise TableError(
            f"The outcome {values.name!r} changes alike in every unit, so there is nothing to "
            "compare. It must be measured on each unit in each period."
        )
    return y


def _read_starts(on: Array, names: Array, treatment: Hashable) -> Array:
    """Return each unit's first treated period, given units × periods of the treatment."""
    if (stops := (on[:, :-1] & ~on[:, 1:]).any(axis=1)).any():
        raise TableError(
            f"The treatment {treatment!r} switches off again in {_some(names[stops])}. It must "
            "stay on once it starts. For the effect of having ever been treated, keep it at 1 from "
            "then on; otherwise leave those units out. Check the order of the periods too."
        )
    if (always := on[:, 0]).any():
        raise TableError(
            f"The treatment {treatment!r} is already on in the first period in "
            f"{_some(names[always])}, so there is no before to compare with. Leave such units out "
            "and report it. If the column marks the treated group, set it to 0 before treatment."
        )
    return np.sum(~on, axis=1)


def _one_per_unit(values: Array, names: Array, role: str, name: Hashable) -> Array:
    if (changes := (values != values[:, :1]).any(axis=1)).any():
        raise TableError(
            f"The {role} {name!r} changes over time in {_some(names[changes])}. Give each unit "
            "one value, such as its first."
        )
    return values[:, 0]


def _read_covariates(table: pd.DataFrame, names: Sequence[Hashable], rows: Array) -> pd.DataFrame:
    chosen = pd.DataFrame({name: tables.column(table, name).take(rows) for name in names}, rows)
    for _, values in chosen.items():
        tables.clean(values, imputable=False)  # lest the refusal of a gap offer missing=
    cleaned = tables.clean_table(chosen, names, names)
    check_size(len(rows), len(names) + int(cleaned.select_dtypes("category").nunique().sum()))
    return cleaned


def _varies(values: pd.Series, row: Array) -> bool:
    wide = (values.to_numpy() if values.dtype == float else pd.factorize(values)[0])[row]
    return bool((wide != wide[:, :1]).any())


def _some(names: Array) -> str:
    return f"{len(names):,} unit{'s' * (len(names) > 1)} ({listing(names.tolist(), 3)})"
