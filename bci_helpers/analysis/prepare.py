"""From a user's table to a study whose rows stand in an order of their own."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.study import Column, Study, read_study
from bci_helpers.diagnostics.overlap import screen
from bci_helpers.errors import OverlapError, TableError
from bci_helpers.models import formulas as formula_reader
from bci_helpers.models import syntax
from bci_helpers.models.families import ALIASES, FAMILIES, choose_family
from bci_helpers.models.problem import column_problem


@dataclass(frozen=True, eq=False)
class Prepared:
    """A study, with what `estimate` needs in order to build its models."""

    study: Study
    chosen: int | None  # the arm named by treated=
    listed: list[Any]  # the covariates for a model that has no formula
    formulas: dict[str, str]
    table: pd.DataFrame  # the columns that formulas read, as the user wrote and indexed them
    family: str | None
    levels: tuple[Any, ...] = ()  # an ordinal outcome's
    trimmed: tuple[float, pd.Index] | None = None  # the threshold, and the rows left out

    def take(self, rows: Array) -> "Prepared":
        return replace(self, study=self.study.take(rows), table=self.table.take(rows))


def prepare(
    table: pd.DataFrame,
    arms: tables.Arms,
    outcome: Hashable,
    covariates: Sequence[Hashable] | None,
    formulas: dict[str, str],
    *,
    family: str | None,
    exposure: Hashable,
    gaps: bool,
    randomised: bool,
    **roles: Hashable,
) -> Prepared:
    """Check the columns in use, drop rows of zero weight, and sort the rest."""
    if covariates is None and not formulas:
        raise TypeError(
            "Name the confounders with covariates=[...] (an empty list for a plain experiment), "
            "or give outcome_model= and propensity_model=."
        )
    fixed, in_formulas = _formula_columns(formulas, arms.name, outcome)
    listed = [covariates] if isinstance(covariates, str) else covariates
    listed = list(fixed if listed is None else listed)
    names = list(dict.fromkeys(listed + fixed))
    named = {"treatment": arms.name, "outcome": outcome, "exposure": exposure}
    tables.check_roles(names, **{role: name for role, name in named.items() if name is not None})

    y, levels = _read_outcome(tables.column(table, outcome), family, gaps)
    cleaned = tables.clean_table(table, names, names, gaps=gaps)
    time = Column(exposure, tables.read_exposure(table, exposure))
    study = read_study(table, arms, Column(outcome, y), cleaned, time, **roles)
    if study.group.given:  # the models must know the subgroups
        subgroups = pd.Categorical.from_codes(study.group.values, study.group.labels)
        if cleaned.get(study.group.name) is None or cleaned[study.group.name].dtype != "category":
            cleaned[study.group.name] = (
                study.group.values * 1.0 if len(subgroups.categories) == 2 else subgroups
            )
        listed.append(study.group.name)
    varying = cleaned.loc[:, [_varies(values) for _, values in cleaned.items()]]
    study = replace(study, covariates=varying, randomised=randomised)
    study, family = _check_family(study, family, levels)

    needed = [arms.name, outcome, exposure, roles["weights"], *in_formulas] if formulas else []
    prepared = Prepared(
        study,
        arms.chosen,
        [name for name in dict.fromkeys(listed) if name in varying],
        formulas,
        table[[name for name in dict.fromkeys(needed) if name is not None]],
        family,
        levels,
    )
    order = _own_order(study)
    return prepared.take(order[study.weight.values[order] > 0])


def trim_rows(rows: Prepared, trim: float) -> Prepared:
    """Keep the rows whose chance of every arm is at least ``trim``."""
    if not 0 < trim < 0.5:
        raise ValueError(f"trim must lie between 0 and 0.5, as in trim=0.1; got {trim}.")
    study = rows.study
    filled = study.covariates.apply(lambda values: values.fillna(values.mode().iloc[0]))
    kept = screen(replace(study, covariates=filled)).min(axis=1) >= np.log(trim)
    if np.bincount(study.arm.values[kept], minlength=study.shape[1]).min() < 2:
        raise OverlapError(f"Trimming at {trim:g} leaves too few rows in an arm to compare.")
    dropped = rows.table.index[~kept]
    return replace(rows.take(np.flatnonzero(kept)), trimmed=(trim, dropped))


def fingerprint(rows: Prepared) -> int:
    """Tell data sets apart, whatever their units, so that they never share random numbers."""
    study = rows.study
    y, arm = study.outcome.values[study.observed], study.arm.values[study.observed]
    standard = (y - y.mean()) / y.std()
    explained = np.sum(np.bincount(arm, standard) ** 2) / len(y) ** 2
    return int(1e5 * (explained + np.mean(standard**3) ** 2 + np.log(len(y) + np.pi)))


def _formula_columns(
    formulas: dict[str, str], treatment: Hashable, outcome: Hashable
) -> tuple[list[Any], list[Any]]:
    """List the formulas' fixed covariates, and then every column that they read."""
    fixed, every = [], []
    for role, formula in formulas.items():
        parsed = syntax.parse(formula)
        response = outcome if role == "outcome_model" else treatment
        if str(parsed.response) != response:
            raise TableError(f"The formula {formula!r} must have {response!r} on its left.")
        variables = formula_reader.formula_variables(parsed)
        fixed += [name for name in variables.fixed if name != treatment]
        every += variables.predictors
    return fixed, every


def _read_outcome(
    values: pd.Series, family: str | None, gaps: bool
) -> tuple[Array, tuple[Any, ...]]:
    """Return the outcome as numbers. Ordered levels are numbered from 1, and returned too."""
    if ALIASES.get(family, family) != "ordinal":
        return tables.read_numbers(values, "outcome", gaps), ()
    if not tables.is_ordered(values):
        tables.read_numbers(values, "outcome", gaps)  # only numbers have an order of their own
    codes, levels = tables.read_levels(values, gaps)
    return np.where(codes < 0, np.nan, codes + 1), levels


def _check_family(
    study: Study, family: str | None, levels: tuple[Any, ...]
) -> tuple[Study, str | None]:
    """Check that the outcome varies and suits any family that was named, and adopt its scale."""
    y, name = study.outcome.values[study.observed], study.outcome.name
    if not y.size:
        raise TableError(f"The outcome {name!r} is missing in every row.")
    if np.ptp(y) == 0:
        raise TableError(f"Column {name!r} has only one value, {y[0]:g}: there is nothing to fit.")
    if study.exposure.given and y.min() < 0:
        raise TableError(f"exposure= needs a count or a cost, but {name!r} holds {y.min():g}.")
    if family is None:
        return study, None
    problem = column_problem(
        study.covariates,
        [],
        response=name,
        y=study.outcome.values - bool(levels),
        levels=levels,
        exposure_name=study.exposure.name,
    )
    family = choose_family(family, replace(problem, ordered=bool(levels)))
    if study.scale == "logit":
        return study, family
    return replace(study, scale="log" if FAMILIES[family].link == "log" else "identity"), family


def _varies(values: pd.Series) -> bool:
    first = values.dropna().iloc[:1].tolist()
    return bool(first) and bool((values.notna() & (values != first[0])).any())


def _own_order(study: Study) -> Array:
    """Sort by arm, outcome and then the rest, so that the table's order cannot change a draw."""
    numbers = study.covariates.select_dtypes("number")
    labels = study.covariates.select_dtypes("category")
    candidates = [
        study.outcome.values,
        *(values.to_numpy() for _, values in numbers.items()),
        study.exposure.values,
        study.weight.values,
        *(values.cat.codes.to_numpy() for _, values in labels.items()),
        study.cluster.values,
    ]
    keys = [study.arm.values]
    for values in candidates:
        keys.append(values)
        if pd.Index(values).is_unique:  # later keys have no ties to break
            break
    return np.lexsort(keys[::-1])
