"""G-computation: predict every row under each treatment, then average within each draw."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bci_helpers.core.blocks import Array, stack_blocks
from bci_helpers.core.bootstrap import Bootstrap
from bci_helpers.core.estimand import Estimand, take_contrast
from bci_helpers.core.score import Rows
from bci_helpers.core.seeds import entropy
from bci_helpers.core.study import Study
from bci_helpers.diagnostics.overlap import check_overlap, screen
from bci_helpers.effect import Effect
from bci_helpers.errors import OverlapError, choose
from bci_helpers.estimators.findings import Draws, Effects, Finding, to_effects
from bci_helpers.estimators.inputs import (
    Request,
    check_estimable,
    counterfactuals,
    read_request,
    require_fit,
)
from bci_helpers.models.base import DESCRIPTION, Fit, LinearFit, describe


def g_computation(
    outcome: Fit,
    treatment: str,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    at: str | Mapping[str, Any] | None = None,
    by: str | None = None,
    population: bool = False,
    treated: Any = None,
    control: Any = None,
    cluster: str | None = None,
    weights: str | None = None,
    extrapolate: bool = False,
    seed: Any = None,
) -> Effects:
    r"""Estimate an effect from an outcome model alone.

    For each posterior draw :math:`\beta`, average :math:`m_1(X_i; \beta)` and
    :math:`m_0(X_i; \beta)` over the estimand's rows, and contrast the two averages. The result is
    right only if the outcome model is. If that was fitted with ``missing="at_random"``, the rows
    with no outcome are averaged over too.

    Parameters
    ----------
    outcome : Fit
        A model of the outcome with the treatment among its predictors.
    treatment : str
        The treatment's column.
    estimand : {"ate", "att", "atc"}
        Average over all rows, the treated or the untreated.
    contrast : {"difference", "ratio", "odds_ratio"}
        How to compare the two averages.
    at : "typical" or mapping, optional
        One covariate profile in place of an average. ``"typical"`` takes the means of numbers and
        the modes of categories and 0/1 columns (the TEMM); a mapping overrides some of those.
    by, treated, control, weights
        As for `estimate`. By default the weights are those that the model was fitted with.
    population : bool
        Also allow for having sampled the covariates, by a Bayesian bootstrap of the rows.
    cluster : str, optional
        With ``population=True``, resample these clusters and not the rows. The model must have a
        group-level term for them, such as ``(1 | school)``.
    extrapolate : bool
        Skip the checks of overlap, and let the model answer for rows that have no counterpart.
    seed : int, optional
        For ``population=True``. By default it follows from the fit's seed.

    Returns
    -------
    Effect or dict of Effect
        A dictionary with ``by`` or with three or more arms.

    Raises
    ------
    OverlapError
        If many of the estimand's rows have no counterpart in the other arm, or the model has a
        term, such as one level's own effect, about which the data say nothing.
    """
    require_fit(outcome, "outcome")
    if at is not None and (by is not None or population or estimand != "ate"):
        raise ValueError("at= is one profile, so it takes no by=, population= or estimand=.")
    design = outcome.problem.design
    if cluster is not None and not any(cluster in term.factor for term in design.groups.values()):
        raise ValueError(
            f"The model takes the rows of {cluster!r} as independent, so its posterior is too "
            f"narrow. Add (1 | {cluster}) to its formula, or give cluster= to estimate or one_step."
        )
    request = read_request(
        "g_computation",
        outcome,
        treatment,
        estimand=estimand,
        contrast=contrast,
        population=population,
        treated=treated,
        control=control,
        by=by,
        cluster=cluster,
        weights=weights,
        extrapolate=extrapolate,
    )
    if at is not None:
        return _at_profile(outcome, request, at)
    study = request.study
    if not extrapolate:
        # A grouping column need not overlap: whole groups may have been assigned to an arm.
        fixed = [name for name in study.covariates if name in design.fixed_variables]
        screened = replace(study, covariates=study.covariates[fixed])
        for each in request.estimands:
            check_estimable(outcome.problem, study, each)
        log_probabilities = screen(screened)
        for each in request.estimands:
            check_overlap(screened, each, log_probabilities)
    seeds = entropy(seed, "g_computation", outcome)
    findings = [standardise(study, each, outcome, seeds) for each in request.estimands]
    return to_effects(study, findings, one_arm=request.one_arm)


def standardise(study: Study, estimand: Estimand, outcome: Fit, seed: Any) -> Finding:
    """Average the model's predictions over the estimand's rows."""
    check_estimable(outcome.problem, study, estimand)
    caution = ""
    if study.group.given and isinstance(outcome, LinearFit):
        treatment, by = study.arm.name, study.group.name
        if not outcome.problem.design.interacts(treatment, by):
            caution = (
                f"The model has no {treatment} × {by} term, so it forces the same treatment "
                "coefficients on every subgroup. It cannot show whether they differ."
            )
    return Finding(
        estimand,
        Draws(average_outcomes(study, estimand, outcome, seed), outcome.check),
        "g-computation",
        _kind(outcome),
        caution=caution,
    )


def average_outcomes(study: Study, estimand: Estimand, outcome: Fit, seed: Any = None) -> Array:
    """Return draws × subgroups × arms of the mean prediction over the estimand's rows."""
    share = study.weight.values * estimand.members(study.arm.values)
    if not study.by_cell(share).sum(axis=1).all():
        raise OverlapError(f"A subgroup has no rows for the {estimand.name.upper()} to average.")
    frames = counterfactuals(outcome.problem, study, estimand.arms)
    if not estimand.population:
        return _over_these_rows(study, share, outcome, frames)
    bootstrap = study.bootstrap(np.random.default_rng(seed))
    if isinstance(outcome, LinearFit) and outcome.link == "identity" and not outcome.rest.size:
        return _at_the_mean_row(study, share, outcome, frames, bootstrap)

    means, every_row = [outcome.mean(frame) for frame in frames], Rows.of(study)

    def terms(rows: Array, xi: Array) -> Array:
        total = every_row.take(rows).totaller(study.shape[0])
        modelled = [total(share[rows], xi * mean(rows)) for mean in means]
        return np.array([total(share[rows], xi), *modelled])

    size, *modelled = bootstrap.sum_rows(terms, outcome.n_draws, outcome.n_draws)
    return (np.array(modelled) / size).T


def _over_these_rows(study: Study, share: Array, outcome: Fit, frames: list[pd.DataFrame]) -> Array:
    averages = np.empty((outcome.n_draws, study.shape[0], len(frames)))
    for group in range(study.shape[0]):
        rows = (study.group.values == group) & (share > 0)
        weights = share[None, rows] / share[rows].sum()
        for arm, frame in enumerate(frames):
            averages[:, group, arm] = outcome.total(frame if rows.all() else frame[rows], weights)
    return averages


def _at_the_mean_row(
    study: Study, share: Array, outcome: LinearFit, frames: list[pd.DataFrame], bootstrap: Bootstrap
) -> Array:
    """Predict each draw's mean row: for a linear model, a quick way to its mean prediction."""
    rows, groups = len(study), study.shape[0]
    cell = bootstrap.unit * groups + study.group.values
    add_up = sparse.csc_array((share, cell, np.arange(rows + 1)), (bootstrap.count * groups, rows))
    columns = [add_up @ outcome.problem.design.matrix(frame) for frame in frames]
    totals = np.column_stack([add_up.sum(axis=1), *columns]).reshape(bootstrap.count, groups, -1)
    sums = bootstrap.sum_units(totals, outcome.n_draws)
    mean_rows = (sums[..., 1:] / sums[..., :1]).reshape(len(sums), groups, len(frames), -1)
    return np.vecdot(mean_rows, outcome.beta.T[:, None, None])


def unit_effects(
    outcome: Fit,
    treatment: str,
    *,
    contrast: str = "difference",
    treated: Any = None,
    control: Any = None,
) -> pd.DataFrame:
    """Summarise the contrast of expected outcomes at each row's covariates.

    These are average effects among people like each row. One person's own effect depends on how
    the two potential outcomes are correlated, which no data reveal.

    Parameters
    ----------
    outcome, treatment, contrast, treated, control
        As for `g_computation`. With three or more arms, name both of the two to compare.

    Returns
    -------
    DataFrame
        The mean, sd and 95% interval (lower, upper) for each row, under the table's index.
    """
    require_fit(outcome, "outcome")
    question = {"contrast": contrast, "treated": treated, "control": control}
    request = read_request(
        "g_computation", outcome, treatment, estimand="ate", population=False, **question
    )
    if not request.one_arm:
        raise ValueError("unit_effects compares two arms. Name the second with treated=.")
    study, (estimand,) = request.study, request.estimands
    check_estimable(outcome.problem, study, estimand)
    without, under = map(outcome.mean, counterfactuals(outcome.problem, study, estimand.arms))
    summaries = stack_blocks(
        lambda rows: describe(take_contrast(contrast, without(rows), under(rows))),
        len(study),
        outcome.n_draws,
    )
    return pd.DataFrame(summaries, outcome.problem.table.index, DESCRIPTION)


def _kind(outcome: Fit) -> str:
    return "posterior" if outcome.problem.weights_name is None else "quasi-posterior"


def _at_profile(outcome: Fit, request: Request, at: str | Mapping[str, Any]) -> Effects:
    """Compare the arms at one set of covariate values."""
    problem, study, (estimand,) = outcome.problem, request.study, request.estimands
    if isinstance(at, str):
        choose(at, ["typical"], "profile")
    profile = {}
    for name, values in study.covariates.items():
        discrete = values.dtype == "category" or name in problem.design.discrete
        typical = discrete or values.nunique() <= 2
        if typical:
            profile[name] = pd.Series(study.weight.values).groupby(values).sum().idxmax()
        else:
            profile[name] = np.average(values, weights=study.weight.values)
    if not isinstance(at, str):
        profile |= {choose(name, profile, "covariate"): value for name, value in at.items()}
    row = pd.DataFrame([profile | {study.arm.name: study.arm.labels[0]}])
    frames = counterfactuals(problem, study, estimand.arms, problem.recode(row))
    if any(problem.design.inestimable(frame).any() for frame in frames):
        raise OverlapError("The model cannot predict this profile in an arm that has none like it.")
    means = np.array([outcome.mean(frame)(slice(0, 1)) for frame in frames]).T
    finding = Finding(estimand, Draws(means, outcome.check), "g-computation", _kind(outcome))
    shown = ", ".join(
        f"{name} = {round(value, 6) + 0:g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in profile.items()
    )

    def describe_profile(effect: Effect, _: object) -> Effect:
        name = "temm" if isinstance(at, str) else "cate"
        return replace(effect, estimand=name, averages_over="profile", subset=shown or None)

    return to_effects(study, [finding], one_arm=request.one_arm, annotate=describe_profile)
