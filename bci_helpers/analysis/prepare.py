"""From a user's table to a study whose rows stand in an order of their own."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.follow_up import with_follow_up
from bci_helpers.core.limits import check_size
from bci_helpers.core.study import Column, Study, allows_gaps, read_study
from bci_helpers.diagnostics.overlap import screen
from bci_helpers.errors import OverlapError, TableError, choose
from bci_helpers.models import formulas as formula_reader
from bci_helpers.models.families import FAMILIES, choose_family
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
    position: Array  # where each row stood, among those of the user's table
    levels: tuple[Any, ...] = ()  # an ordinal outcome's
    trimmed: tuple[float, pd.Index] | None = None  # the threshold, and the rows left out

    def take(self, rows: Array) -> "Prepared":
        study, table = self.study.take(rows), self.table.take(rows)
        return replace(self, study=study, table=table, position=self.position[rows])


def prepare(
    data: Any,
    treatment: Hashable,
    outcome: Hashable,
    covariates: Sequence[Hashable] | None,
    formulas: dict[str, str] | None = None,
    *,
    numeric: bool = False,
    treated: Any = None,
    control: Any = None,
    family: str | None = None,
    exposure: Hashable = None,
    time: Hashable = None,
    horizon: Any = None,
    missing: str | None,
    randomised: bool,
    **roles: Hashable,
) -> Prepared:
    """Check the columns in use, and sort the rows. A ``numeric`` treatment is a dose."""
    choose(randomised, [False, True], "value of randomised=:")
    table, gaps, formulas = tables.as_frame(data), allows_gaps(missing), formulas or {}
    if roles["weights"] is not None:  # a row with no weight is no part of the study, gaps and all
        table = table[tables.read_weights(table, roles["weights"]) > 0]
    given, dose = tables.column(table, treatment), None
    if numeric:
        dose = Column(treatment, tables.read_numbers(given, "dose"))
        arms = tables.Arms(treatment, np.zeros(len(table), int), (treatment,), None)
    else:
        arms = tables.read_arms(given, treated, control)
    if covariates is None and not formulas:
        raise TypeError(
            "Name the confounders with covariates=[...] (an empty list for a plain experiment), "
            "or give outcome_model= and propensity_model=."
        )
    fixed, in_formulas = _formula_columns(formulas, arms.name, outcome)
    listed = [covariates] if isinstance(covariates, str) else covariates
    listed = list(fixed if listed is None else listed)
    names = list(dict.fromkeys(listed + fixed))
    check_size(len(table), len(names))
    named = {"treatment": arms.name, "outcome": outcome, "exposure": exposure, "time": time}
    tables.check_roles(names, **{role: name for role, name in named.items() if name is not None})

    levels: tuple[Any, ...] = ()
    if family in ("ordinal", "cumulative"):  # whose mean level is a mean like any other
        y, levels = _read_levels(tables.column(table, outcome), gaps)
        family, table = "gaussian", table.copy(deep=False)
        table[outcome] = y
    y = tables.read_numbers(tables.column(table, outcome), "outcome", gaps)
    cleaned = tables.clean_table(table, names, names, outcomes=names, gaps=gaps)
    if roles["cluster"] in listed:  # even if the clusters are numbered, they are labels
        cleaned[roles["cluster"]] = cleaned[roles["cluster"]].astype("category")
    at_risk = Column(exposure, tables.read_exposure(table, exposure, y))
    study = read_study(table, arms, Column(outcome, y), cleaned, at_risk, **roles)
    if study.group.given:  # the models must know the subgroups
        cleaned[study.group.name] = as_column(study.group.values, study.group.labels)
        listed.append(study.group.name)
    varying = cleaned.loc[:, [_varies(values) for _, values in cleaned.items()]]
    study = replace(study, covariates=varying, randomised=randomised, dose=dose)
    _check_clusters(study)
    if time is None and horizon is None:
        study = _check_family(study, family)
    else:
        study = with_follow_up(study, table, time, horizon)

    needed = [arms.name, outcome, exposure, roles["weights"], *in_formulas] if formulas else []
    prepared = Prepared(
        study,
        arms.chosen,
        [name for name in dict.fromkeys(listed) if name in varying],
        formulas,
        table[[name for name in dict.fromkeys(needed) if name is not None]],
        family,
        np.arange(len(table)),
        levels,
    )
    return prepared.take(_own_order(study))


def as_column(codes: Array, labels: tuple[Any, ...]) -> Any:
    """Return two labels as 0 and 1, and more as a category."""
    return pd.Categorical.from_codes(codes, labels) if len(labels) > 2 else 1.0 * codes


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
    if study.follow_up is not None:
        y = y - study.follow_up.values / study.horizon
    standard = (y - y.mean()) / y.std()
    explained = np.sum(np.bincount(arm, standard) ** 2) / len(y) ** 2
    return int(1e5 * (explained + np.mean(standard**3) ** 2 + np.log(len(y) + np.pi)))


def _formula_columns(
    formulas: dict[str, str], treatment: Hashable, outcome: Hashable
) -> tuple[list[Any], list[Any]]:
    """List the formulas' fixed covariates, and then every column that they read."""
    fixed: list[Any] = []
    every: list[Any] = []
    for role, formula in formulas.items():
        variables = formula_reader.variables(formula)
        response = outcome if role == "outcome_model" else treatment
        if variables.name != response:
            raise TableError(f"The formula {formula!r} must have {response!r} on its left.")
        fixed += [name for name in variables.fixed if name != treatment]
        every += variables.predictors
    return fixed, every


def _read_levels(values: pd.Series, gaps: bool) -> tuple[Array, tuple[Any, ...]]:
    """Return an ordinal outcome's numbers or, from 1, its declared levels' ranks and labels."""
    if tables.is_ordered(values):
        tables.clean(values, gaps)
        codes = values.cat.codes.to_numpy()
        return np.where(codes < 0, np.nan, codes + 1), tuple(values.cat.categories)
    if tables.clean(values, gaps).dtype == "category":
        raise TableError(
            f"The labels of {values.name!r} have no declared order. Give them one, with "
            "pandas.Categorical(values, categories, ordered=True)."
        )
    return tables.read_numbers(values, "outcome", gaps), ()


def _check_clusters(study: Study) -> None:
    """Refuse to adjust for the very clusters by which the treatment was given."""
    for name, share in study.confined.items():
        if share > 0.5 and study.assigned_by_cluster and not study.randomised:
            raise OverlapError(
                f"Most levels of {name!r} lie within one cluster, where the treatment is the same "
                "for all, so its effect cannot be told from theirs. Leave that covariate out."
            )


def _check_family(study: Study, family: str | None) -> Study:
    """Check that the outcome varies and suits any family that was named, and adopt its scale."""
    y, name = study.outcome.values[study.observed], study.outcome.name
    if not y.size:
        raise TableError(f"The outcome {name!r} is missing in every row.")
    if np.ptp(y) == 0:
        raise TableError(f"Column {name!r} has only one value, {y[0]:g}: there is nothing to fit.")
    if study.exposure.given and y.min() < 0:
        raise TableError(f"exposure= needs a count or a cost, but {name!r} holds {y.min():g}.")
    if family is None:
        return study
    roles = {"response": name, "exposure_name": study.exposure.name}
    choose_family(family, column_problem(study.covariates, [], y=study.outcome.values, **roles))
    if study.scale == "logit":
        return study
    return replace(study, scale="log" if FAMILIES[family].link == "log" else "identity")


def _varies(values: pd.Series) -> bool:
    """Say whether a covariate varies, refusing one that differs only in being missing."""
    known = values.dropna().to_numpy() if values.hasnans else values.to_numpy()
    varies = bool(np.any(known != known[:1]))
    if values.hasnans and not varies:
        raise TableError(
            f"Column {values.name!r} has gaps, and at most one value besides, so nothing can be "
            'imputed. If a blank means "no", fill it in. Otherwise leave the column out.'
        )
    return varies


def _own_order(study: Study) -> Array:
    """Sort by arm, outcome and then the rest, so that the table's order cannot change a draw."""
    columns = [values for _, values in study.covariates.items()]
    candidates = [
        study.outcome.values,
        *study.amounts,
        *(values.to_numpy() for values in columns if values.dtype != "category"),
        study.exposure.values,
        study.weight.values,
        *(values.cat.codes.to_numpy() for values in columns if values.dtype == "category"),
        study.cluster.values,
    ]
    keys, kinds = [study.arm.values], study.arm.values
    for values in candidates:
        keys.append(values)
        kinds = pd.factorize(kinds * len(study) + pd.factorize(values, use_na_sentinel=False)[0])[0]
        if kinds.max() == len(study) - 1:  # later keys have no ties to break
            break
    return np.lexsort(keys[::-1])
