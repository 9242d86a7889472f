"""`estimate`: from a table and the names of its columns to an effect, in one call."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from bci_helpers.analysis import imputation
from bci_helpers.analysis.models import Models
from bci_helpers.analysis.notes import annotate
from bci_helpers.analysis.prepare import fingerprint, prepare, trim_rows
from bci_helpers.analysis.recipes import RECIPES, USUAL_DRAWS
from bci_helpers.core import tables
from bci_helpers.core.limits import MIN_DRAWS, check_draws
from bci_helpers.core.study import allows_gaps
from bci_helpers.effect import Effect
from bci_helpers.errors import choose
from bci_helpers.estimators.findings import Effects, to_effects
from bci_helpers.estimators.inputs import make_request
from bci_helpers.estimators.methods import METHODS
from bci_helpers.learners.nuisance import with_expected_exposure
from bci_helpers.result import Source

# Trees mix slowly, so only separate runs of both models show how far the answer moves.
BART_RUNS = 4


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
    control: Any = None,
    by: str | None = None,
    cluster: str | None = None,
    weights: str | None = None,
    missing: str | None = None,
    randomised: bool = False,
    population: bool = True,
    family: str | None = None,
    exposure: str | None = None,
    outcome_model: str | None = None,
    propensity_model: str | None = None,
    engine: str = "auto",
    trim: float | None = None,
    draws: int | None = None,
    seed: Any = None,
) -> Effects:
    """Estimate the effect of a treatment on a continuous, binary, count or cost outcome.

    The default needs no functional form. It predicts the treatment and the outcome by a stack of
    cross-fitted learners, and applies the doubly robust one-step correction under the Bayesian
    bootstrap. It takes every option below, in any combination; another method refuses by name any
    that it cannot honour. Print the result to read the effect, its overlap, balance and
    assumptions, and call its ``plot_diagnostics()`` to see them.

    Parameters
    ----------
    data : pandas or polars DataFrame
        One row a unit.
    treatment, outcome : str
        Their columns.
    covariates : list of str
        The confounders, measured before treatment; ``[]`` for a plain experiment.
    method : str
        The name of an estimator. Given only covariates, the models are:

        - ``"one_step"``: the stack, for both.
        - ``"balanced_bootstrap"``: additive splines, as flexible as still lets the arms balance.
        - ``"g_computation"``, ``"iptw"``, ``"liao_zigler"``, ``"entropic_tilting"``: linear in
          the covariates. Each arm's outcome gets its own spread and, unless it has under ten
          events for each, its own slopes. Values far beyond the rest of a column get a slope of
          their own.
    estimand : {"ate", "att", "atc", "ato"}
        Whom to average over: everyone, the treated, the untreated, or the overlap population.
        With several arms, each arm's ATT is over its own rows.
    contrast : {"difference", "ratio", "odds_ratio"}
        How to compare the averaged potential outcomes.
    treated : optional
        The treated value, unless the treatment is 0/1 or yes/no.
    control : optional
        The arm with which the others are compared, which three or more arms need. With
        ``treated`` as well, only that arm is compared.
    by : str, optional
        A column, measured before treatment, whose values define subgroups. It joins the
        covariates. `pool` lets many small subgroups borrow from one another.
    cluster : str, optional
        A column whose rows are not independent, such as the school or the household. The interval
        holds for as few as 12 clusters.
    weights : str, optional
        A column of sampling weights, used in the models and in the average. Only their relative
        sizes matter: they do not count as repeated rows.
    missing : "at_random", optional
        Analyse rows with gaps, assuming that being missing depends only on what was observed.
        Missing outcomes get a model of dropout. Missing covariates get indicators in a trial, and
        are otherwise imputed ten times. By default, missing values are refused.
    randomised : bool
        Every row had the same known chance of each arm, so no propensity model is fitted. If the
        chances differed, say by site, leave this False and list the site among the covariates.
    population : bool
        False gives the average effect for these very rows, with their covariates taken as fixed.
    family : str, optional
        As for `fit`. By default it suits the outcome: Bernoulli for 0/1; negative binomial, gamma
        or hurdle gamma given an exposure, or for a skewed outcome with many zeros; and otherwise
        Gaussian. The stack takes only its scale from it. ``"ordinal"`` compares mean levels:
        numbers as they stand, or an ordered category's levels numbered from 1.
    exposure : str, optional
        The column of time at risk. The effect is then on the rate, E[outcome] / E[time] among rows
        with the same covariates, averaged over rows. An event may end the time, as a death does.
    outcome_model, propensity_model : str, optional
        A whole formula, fitted as a regression, in place of the model that ``method`` would build.
        A model with no formula uses ``covariates`` or, without those, the other formula's columns.
    engine : {"auto", "bart"}
        ``"bart"`` gives ``"one_step"`` BART in place of the stack, for two arms and no clusters.
        Four separate runs share the draws, and are pooled.
    trim : float, optional
        Keep only rows whose chance of each arm is at least ``trim``. This changes the estimand:
        the result's ``subset`` says how, and ``diagnostics["dropped_rows"]`` holds the index
        labels of the rows left out.
    draws : int, optional
        More draws mean less Monte Carlo error. By default a bootstrap takes 2,000, a regression
        4,000 and BART 800.
    seed : int, optional
        Drives every stage.

    Returns
    -------
    Effect or dict of Effect
        With ``by`` or with three or more arms, a dictionary by subgroup, by arm, or by
        (arm, subgroup). Its draws are joint, so two entries can be subtracted. The ``diagnostics``
        describe each model and, as ``outcome_shares`` and ``propensity_shares``, give each
        learner's weight in the stack.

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
    >>> trial = bci.load("horan1971")
    >>> arms = bci.estimate(trial, treatment="treatment", outcome="post", covariates=["pre"],
    ...                     control="delayed", randomised=True, seed=1)
    >>> arms["experimental"] - arms["placebo"]
    """
    given = {"outcome_model": outcome_model, "propensity_model": propensity_model}
    formulas = {role: formula for role, formula in given.items() if formula is not None}
    _check_options(method, engine, formulas, randomised, draws)
    for name, flag in {"randomised": randomised, "population": population}.items():
        choose(flag, [False, True], f"value of {name}=:")
    table = tables.as_frame(data)
    if weights is not None:  # a row with no weight is no part of the study, gaps and all
        table = table[tables.read_weights(table, weights) > 0]
    rows = prepare(
        table,
        tables.read_arms(tables.column(table, treatment), treated, control),
        outcome,
        covariates,
        formulas,
        family=family,
        exposure=exposure,
        gaps=allows_gaps(missing),
        randomised=randomised,
        by=by,
        cluster=cluster,
        weights=weights,
    )
    if rows.levels and contrast != "difference":
        raise ValueError("Ordered levels have no zero, so a ratio of their means says nothing.")
    question = rows.chosen, estimand, contrast, population
    request = make_request(method, rows.study, *question)
    if trim is not None:
        rows = trim_rows(rows, trim)
        request = make_request(method, rows.study, *question)

    own_seed = int(np.random.default_rng(seed).integers(2**63))
    rng = np.random.default_rng([own_seed, fingerprint(rows)])
    completed = imputation.complete(rows, rng)
    copies = completed * BART_RUNS if engine == "bart" and len(completed) == 1 else completed
    size = draws or USUAL_DRAWS["bart" if engine == "bart" else method]
    size = max(ceil(size / len(copies)), MIN_DRAWS)
    runs = []
    for each in copies:
        each = replace(each, study=with_expected_exposure(each.study))
        models = Models(each, contrast, engine, size, rng)
        runs.append(RECIPES[method](models, request.estimands))
    findings = runs[0]
    if len(runs) > 1:
        findings = [
            replace(first, means=first.means.pool([first.means, *(each.means for each in rest)]))
            for first, *rest in zip(*runs, strict=True)
        ]

    def describe(effect: Effect, source: Source) -> Effect:
        return annotate(effect, source, rows, models, len(completed))

    return to_effects(models.study, findings, one_arm=request.one_arm, annotate=describe)


def _check_options(
    method: str, engine: str, formulas: dict[str, str], randomised: bool, draws: int | None
) -> None:
    """Refuse an option that would otherwise be ignored."""
    fitted = METHODS[choose(method, METHODS, "method")].models
    if choose(engine, ["auto", "bart"], "engine") == "bart" and method != "one_step":
        raise ValueError(f'{method} cannot take engine="bart", which is for one_step.')
    if formulas and not set(formulas) & set(fitted):
        raise ValueError(f"{method} would ignore {next(iter(formulas))}=: it fits only the other.")
    if randomised and "propensity_model" in formulas:
        raise ValueError("randomised=True would ignore propensity_model=: the chances are known.")
    if draws is not None:
        check_draws(draws)
