"""`estimate`: from a table and the names of its columns to an effect, in one call."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.effect import Analysis, Effect
from bci_helpers.errors import (
    OverlapError,
    TableError,
    choose,
)
from bci_helpers.estimators.balance import measure
from bci_helpers.estimators.estimands import METHODS, check_request
from bci_helpers.estimators.overlap import check_overlap
from bci_helpers.estimators.recipes import UNUSED_MODEL, Models, run
from bci_helpers.models.additive import screening_log_odds
from bci_helpers.models.design import parse
from bci_helpers.models.families import choose_family, expit


def estimate(
    data: Any,
    *,
    treatment: str,
    outcome: str,
    covariates: Sequence[str] | None = None,
    method: str = "one_step",
    estimand: str = "ate",
    contrast: str = "difference",
    treated: Any = None,
    family: str | None = None,
    exposure: str | None = None,
    outcome_model: str | None = None,
    propensity_model: str | None = None,
    trim: float | None = None,
    draws: int | None = None,
    seed: Any = None,
) -> Effect:
    """Estimate the effect of a binary treatment on a continuous, binary or count outcome.

    The default needs no functional form: BART for the treatment and for the outcome, then the
    doubly robust one-step correction. Print the result to read the effect, its overlap, balance
    and assumptions, and call its ``plot_diagnostics()`` to see them.

    Parameters
    ----------
    data : pandas or polars DataFrame
        One row a unit. The columns in use must be complete.
    treatment, outcome : str
        Their columns.
    covariates : list of str
        The confounders, measured before treatment; ``[]`` for a plain experiment.
    method : str
        The name of an estimator. Given only covariates, the models are:

        - ``"one_step"``: BART for both, with the propensity held at its central estimate.
        - ``"balanced_bootstrap"``: additive splines, as flexible as still lets the arms balance.
        - ``"g_computation"``, ``"iptw"``, ``"liao_zigler"``, ``"entropic_tilting"``: linear in
          the covariates, with each arm's outcome given its own slopes.
    estimand : {"ate", "att", "atc", "ato"}
        Whom to average over: everyone, the treated, the untreated, or the overlap population.
    contrast : {"difference", "ratio", "odds_ratio"}
        How to compare the averaged potential outcomes.
    treated : optional
        The treated value, unless the treatment is 0/1 or yes/no.
    family, exposure : str, optional
        As for `fit`. With an exposure, the effect is on the rate per unit of exposure.
    outcome_model, propensity_model : str, optional
        A whole formula, fitted as a regression, in place of the model that ``method`` would build.
        A model with no formula uses ``covariates`` or, without those, the other formula's columns.
    trim : float, optional
        Keep only rows whose propensity lies between ``trim`` and ``1 - trim``. This changes the
        estimand: the result's ``subset`` says how, and ``diagnostics["dropped_rows"]`` holds the
        index labels of the rows left out.
    draws : int, optional
        More draws mean less Monte Carlo error. By default BART starts with 200 and takes more if
        its chains disagree; a bootstrap takes 2,000 and a regression 4,000.
    seed : int, optional
        Drives every stage.

    Raises
    ------
    TableError
        If a column cannot be used as it stands.
    OverlapError
        If many of the estimand's rows have no counterpart in the other arm.

    Examples
    --------
    >>> nets = bci.load("mosquito_nets")
    >>> bci.estimate(nets, treatment="net", outcome="malaria_risk",
    ...              covariates=["income", "health", "temperature"], seed=1)
    """
    choose(method, METHODS, "method")
    table = tables.as_frame(data)
    given = {"outcome_model": outcome_model, "propensity_model": propensity_model}
    formulas = {role: formula for role, formula in given.items() if formula is not None}
    if list(formulas) == [UNUSED_MODEL.get(method)]:
        raise ValueError(f"{method} would ignore {UNUSED_MODEL[method]}=: it fits only the other.")
    listed: Any = [covariates] if isinstance(covariates, str) else covariates
    listed = None if listed is None else list(listed)
    names, groups = _columns(listed, treatment, outcome, formulas)
    analysis, order, safe = _prepare(table, treatment, outcome, names, groups, exposure, treated)
    y = analysis.data[analysis.outcome].to_numpy()
    family = choose_family(family, y, analysis.outcome, exposure is not None)
    check_request(method, estimand, contrast, exposure is None and tables.is_binary(y))
    if contrast == "ratio" and exposure is None and y.all() and len(np.unique(y)) == 2:
        raise TableError(
            f"The outcome {outcome!r} holds only {y.min():g} and {y.max():g}. For a risk ratio, "
            "recode it to 0 and 1."
        )

    def screen() -> tuple[Array, Array]:
        arms = analysis.data[analysis.treatment].to_numpy() == 1
        return arms, screening_log_odds(analysis.data[list(analysis.covariates)], arms)

    arms, log_odds = screen()
    subset, record = None, {}
    if trim is not None:
        kept = _trim(arms, log_odds, trim)
        analysis = replace(analysis, data=analysis.data[kept].reset_index(drop=True))
        subset = f"the propensity is {trim:g} to {1 - trim:g} ({(~kept).sum():,} rows trimmed)"
        record = {"dropped_rows": table.index[np.sort(order[~kept])]}
        arms, log_odds = screen()
    check_overlap(estimand, arms, log_odds)

    own = [safe[name] for name in dict.fromkeys(names if listed is None else listed)]
    built_from = [name for name in own if name in analysis.covariates]
    models = Models(analysis, built_from, family, formulas, draws, seed)
    effect = run(method, models, estimand=estimand, contrast=contrast)
    adjusted_for = analysis.data[list(analysis.covariates)]
    return replace(
        effect,
        subset=subset,
        diagnostics={**effect.diagnostics, **models.used, **record},
        balance=effect.balance or measure(adjusted_for, arms, log_odds, estimand),
        analysis=analysis,
    )


def _columns(
    listed: list[Hashable] | None, treatment: str, outcome: str, formulas: dict[str, str]
) -> tuple[list[Hashable], list[Hashable]]:
    """List the covariates, with any that the formulas name, and then any grouping columns."""
    if listed is None and not formulas:
        raise TypeError(
            "Name the confounders with covariates=[...] (an empty list for a plain experiment), "
            "or give outcome_model= and propensity_model=."
        )
    covariates, groups = list(listed or []), []
    for role, formula in formulas.items():
        description, variables = parse(formula)
        response = outcome if role == "outcome_model" else treatment
        if description.response.term.name != response:
            raise TableError(f"The formula {formula!r} must have {response!r} on its left.")
        covariates += [name for name in variables.fixed if name != treatment]
        groups += [name for name in variables.predictors if name != treatment]
    return list(dict.fromkeys(covariates)), list(dict.fromkeys(groups))


def _prepare(
    table: pd.DataFrame,
    treatment: str,
    outcome: str,
    covariates: list[Hashable],
    groups: list[Hashable],
    exposure: str | None,
    treated: Any,
) -> tuple[Analysis, Array, dict[Hashable, str]]:
    """Clean the columns in use, and sort the rows so that their order cannot change a draw."""
    roles = {"treatment": treatment, "outcome": outcome}
    tables.check_roles(covariates, **roles, **{} if exposure is None else {"exposure": exposure})
    arms = tables.read_arms(tables.column(table, treatment), treated).treated
    data = tables.clean_table(table, dict.fromkeys(covariates + groups), covariates)
    covariates = [name for name in covariates if data[name].nunique() > 1]
    data[treatment] = arms.astype(float)
    data[outcome] = tables.read_numbers(tables.column(table, outcome), "outcome")
    if exposure is not None:
        data[exposure] = tables.read_exposure(table, exposure)
    by = [exposure] * (exposure is not None) + [*groups, *covariates, outcome, treatment]
    keys = [pd.factorize(data[name], sort=True)[0] for name in by]
    order = np.lexsort(keys)

    # Between backticks a formula takes any name, unless it holds one or is a term's own name.
    safe: dict[Hashable, str] = {}
    for name in data.columns:
        text = str(name).replace("`", "'")
        while text in ("", "Intercept", *safe.values()) or (text != name and text in data):
            text += "_"
        safe[name] = text
    data = data.take(order).reset_index(drop=True).rename(columns=safe)
    renamed = tuple(safe[name] for name in covariates)
    return Analysis(data, safe[treatment], safe[outcome], renamed, safe.get(exposure)), order, safe


def _trim(arms: Array, log_odds: Array, trim: float) -> Array:
    if not 0 < trim < 0.5:
        raise ValueError(f"trim must lie between 0 and 0.5, as in trim=0.1; got {trim}.")
    kept = np.abs(expit(log_odds) - 0.5) <= 0.5 - trim
    if min(arms[kept].sum(), (~arms[kept]).sum()) < 2:
        raise OverlapError(f"Trimming at {trim:g} leaves too few rows in an arm to compare.")
    return kept
