"""Missing covariates: indicators in a trial, and multiple imputation in any other study."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.analysis.prepare import Prepared
from bci_helpers.core.blocks import Array
from bci_helpers.errors import MAX_LEVELS
from bci_helpers.errors import TableError
from bci_helpers.models.sampling import keep_random_state

IMPUTATIONS = 10
ROUNDS = 5  # of the chained equations
DONORS = 5  # the nearest observed rows, of which one lends its value


def complete(rows: Prepared, rng: np.random.Generator) -> list[Prepared]:
    """Return one or more versions of the study in which no covariate is missing."""
    gaps = rows.study.covariates.isna()
    incomplete = list(gaps.columns[gaps.any()])
    if not incomplete:
        return [rows]
    if marks_gaps(rows):
        return [_with_indicators(rows, incomplete)]
    return [_imputed(rows, incomplete, rng) for _ in range(IMPUTATIONS)]


def marks_gaps(rows: Prepared) -> bool:
    """Say whether missing covariates get indicators, and are not imputed."""
    return rows.study.randomised and not rows.formulas


def _with_indicators(rows: Prepared, incomplete: list[Any]) -> Prepared:
    """Fill each gap with a typical value, and add a column that marks it.

    Randomisation balances whatever is known at baseline, including what is missing. In any other
    study this would leave part of the confounding in place.
    """
    covariates, listed = rows.study.covariates.copy(deep=False), list(rows.listed)
    for name in incomplete:
        values = covariates[name]
        listed.append(f"{name} (missing)")
        covariates[listed[-1]] = values.isna().astype(float)
        typical = values.mode().iloc[0] if values.dtype == "category" else values.median()
        covariates[name] = values.fillna(typical)
    return replace(rows, study=replace(rows.study, covariates=covariates), listed=listed)


def _imputed(rows: Prepared, incomplete: list[Any], rng: np.random.Generator) -> Prepared:
    """Impute once, within each arm and given the outcome, by scikit-learn's chained equations."""
    with keep_random_state():
        from sklearn.impute import IterativeImputer

        from bci_helpers.analysis.matching import MeanMatching

    study = rows.study
    known = _as_numbers(rows, incomplete)
    filled = known.copy()
    for arm in range(study.shape[1]):
        own = study.arm.values == arm
        for position, name in enumerate(incomplete):
            if np.isnan(known[own, position]).all():
                raise TableError(
                    f"Column {name!r} is missing in all of the {study.arm_name(arm)} rows, so it "
                    "cannot be imputed there. Leave it out."
                )
        matching = MeanMatching(DONORS, int(rng.integers(2**31)))
        imputer = IterativeImputer(
            matching, max_iter=ROUNDS, tol=0, skip_complete=True, keep_empty_features=True
        )
        filled[own] = _quietly(imputer, known[own])

    covariates, table = study.covariates.copy(deep=False), rows.table.copy(deep=False)
    for position, name in enumerate(incomplete):
        # Every imputed value is some row's own, so copy it as that row spells it.
        values, examples = np.unique(known[:, position], return_index=True)
        donors = examples[np.searchsorted(values, filled[:, position])]
        covariates[name] = covariates[name].array.take(donors)
        if name in table:
            table[name] = table[name].array.take(donors)
    return replace(rows, study=replace(study, covariates=covariates), table=table)


def _quietly(imputer: Any, values: Array) -> Array:
    """Run the chain. Its draws are random, so they never meet its test of convergence."""
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return imputer.fit_transform(values)


def _as_numbers(rows: Prepared, incomplete: list[Any]) -> Array:
    """Code what the imputation may use as standardised numbers, the incomplete columns first.

    A category that is incomplete, or has very many levels, becomes its levels' ranks by their mean
    outcome, so that like levels stand side by side.
    """
    study = rows.study
    outcome = pd.Series(study.outcome.values)
    columns = []
    for name in dict.fromkeys([*incomplete, *study.covariates]):
        values = study.covariates[name]
        if values.dtype != "category":
            columns.append(values.to_numpy())
        elif name in incomplete or values.nunique() > MAX_LEVELS:
            ranks = outcome.groupby(values).mean().rank(method="first", na_option="top")
            columns.append(values.map(ranks).to_numpy(float))
        else:
            columns += list(pd.get_dummies(values, dtype=float).to_numpy().T)
    columns += [outcome, study.observed, study.exposure.values, study.weight.values, *study.amounts]
    matrix = np.column_stack(columns).astype(float)
    spread = np.nanstd(matrix, axis=0)
    varying = spread > 1e-12 * np.nanmax(np.abs(matrix), axis=0)
    return ((matrix - np.nanmean(matrix, axis=0)) / np.where(varying, spread, 1))[:, varying]
