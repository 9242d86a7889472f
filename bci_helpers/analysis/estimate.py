"""`estimate`: from a table and the names of its columns to an effect, in one call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bci_helpers.analysis.doses import estimate_slope
from bci_helpers.analysis.further import Further
from bci_helpers.analysis.notes import annotate
from bci_helpers.analysis.prepare import prepare, trim_rows
from bci_helpers.analysis.recipes import RECIPES, USUAL_DRAWS
from bci_helpers.analysis.runs import runs
from bci_helpers.core.estimand import ESTIMANDS
from bci_helpers.core.limits import check_draws
from bci_helpers.effect import Effect
from bci_helpers.errors import choose
from bci_helpers.estimators.findings import Effects, pooled, to_effects
from bci_helpers.estimators.inputs import make_request
from bci_helpers.estimators.methods import METHODS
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
    time: str | None = None,
    horizon: float | None = None,
    outcome_model: str | None = None,
    propensity_model: str | None = None,
    engine: str = "auto",
    trim: float | None = None,
    draws: int | None = None,
    seed: Any = None,
) -> Effects:
    """Estimate the effect of a treatment on a number, a risk, a count, a cost or a survival time.

    The default needs no functional form. It predicts the treatment and the outcome by a stack of
    cross-fitted learners, and applies the doubly robust one-step correction under the Bayesian
    bootstrap. Except for a trial, a slope or a survival time, the draws are then centred on the
    outcome's learners refitted to all folds. The options below combine, and one that a method or a
    design cannot honour is refused by name. Print the result to read the effect, its overlap,
    balance and assumptions, and call its ``plot_diagnostics()`` to see them.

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
    estimand : {"ate", "att", "atc", "ato", "slope"}
        Whom to average over: everyone, the treated, the untreated, or the overlap population.
        With several arms, each arm's ATT is over its own rows.

        ``"slope"`` is for a numeric treatment: the effect of one more unit, as in a partially
        linear model. If that differs among rows or doses, it is an average that counts a row by
        how much its dose could have varied, given its covariates. With the logarithms of a price
        and of demand, it is an elasticity. It takes ``by``, ``cluster``, ``weights``, ``missing``
        and ``randomised``. For the whole curve, see `dose_response`.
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
    time : str, optional
        The column of follow-up times. The outcome is then 1 for an event at that time, and 0 for
        censoring. The effect is on the risk by the ``horizon``, and the result also gives
        `Effect.survival` and `Effect.restricted_mean`. Censoring may depend on the arm and the
        covariates. The arms' hazards need not be proportional, but in each model a covariate
        multiplies the hazard alike at all times. For ``"one_step"`` and ``"iptw"``.
    horizon : number, optional
        In the unit of ``time``. Each arm must have rows that were followed so far.
    outcome_model, propensity_model : str, optional
        A whole formula, fitted as a regression, in place of the model that ``method`` would build.
        A model with no formula uses ``covariates`` or, without those, the other formula's columns.
    engine : {"auto", "bart"}
        ``"bart"`` gives ``"one_step"`` BART in place of the stack, for two arms and no clusters.
        Four separate runs share the draws, and are pooled. It gives ``"entropic_tilting"`` BART in
        place of the regressions, in one run. That tilt is only as good as BART's propensity score,
        and covered 83% of the time on Kang and Schafer's design: give a ``propensity_model`` if
        you can.
    trim : float, optional
        Keep only rows whose chance of each arm is at least ``trim``. This changes the estimand:
        the result's ``subset`` says how, and ``diagnostics["dropped_rows"]`` holds the index
        labels of the rows left out.
    draws : int, optional
        More draws mean less Monte Carlo error. By default a bootstrap takes 2,000, a regression
        4,000 and BART 800, or 4,000 if it is to be tilted.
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

    A slope in each segment, and a time to an event:

    >>> study = bci.simulate.doses(2000, seed=1)
    >>> bci.estimate(study.data, treatment="dose", outcome="y", covariates=study.covariates,
    ...              estimand="slope", by="segment", seed=1)
    >>> study = bci.simulate.survival(1000, seed=1)
    >>> bci.estimate(study.data, treatment="a", outcome="event", covariates=study.covariates,
    ...              time="months", horizon=24, seed=1)
    """
    given = {"outcome_model": outcome_model, "propensity_model": propensity_model}
    formulas = {role: formula for role, formula in given.items() if formula is not None}
    _check_options(method, engine, formulas, randomised, draws)
    choose(population, [False, True], "value of population=:")
    is_slope = choose(estimand, [*ESTIMANDS, "slope"], "estimand") == "slope"
    unsuited = {"family=": family, "exposure=": exposure, "outcome_model=": outcome_model}
    unsuited['engine="bart"'] = None if engine == "auto" else engine
    if is_slope:
        _refuse_with(
            'estimand="slope"',
            unsuited
            | {"treated=": treated, "control=": control, "trim=": trim}
            | {"time=": time, "horizon=": horizon, "propensity_model=": propensity_model}
            | {f"method={method!r}": None if method == "one_step" else method}
            | {f"contrast={contrast!r}": None if contrast == "difference" else contrast}
            | {"population=False": None if population else population},
        )
    elif time is not None:
        _refuse_with("time=", unsuited)
    rows = prepare(
        data,
        treatment,
        outcome,
        covariates,
        formulas,
        numeric=is_slope,
        treated=treated,
        control=control,
        family=family,
        exposure=exposure,
        time=time,
        horizon=horizon,
        missing=missing,
        randomised=randomised,
        by=by,
        cluster=cluster,
        weights=weights,
    )
    if is_slope:
        return estimate_slope(rows, draws, seed)
    if rows.levels and contrast != "difference":
        raise ValueError("Ordered levels have no zero, so a ratio of their means says nothing.")
    question = rows.chosen, estimand, contrast, population
    request = make_request(method, rows.study, *question)
    if trim is not None:
        rows = trim_rows(rows, trim)
        request = make_request(method, rows.study, *question)

    in_runs = engine == "bart" and method == "one_step"
    size = draws or USUAL_DRAWS["bart" if in_runs else method]
    found, learnt = [], []
    for models in runs(rows, contrast, size, seed, engine, BART_RUNS if in_runs else 1):
        found.append(RECIPES[method](models, request.estimands))
        learnt += [models.learnt] if models.learnt else []
    further = Further(rows, learnt) if learnt else None

    def describe(effect: Effect, source: Source) -> Effect:
        return annotate(effect, replace(source, further=further), rows, models)

    findings = [pooled(each) for each in zip(*found, strict=True)]
    return to_effects(models.study, findings, one_arm=request.one_arm, annotate=describe)


def _refuse_with(design: str, options: dict[str, Any]) -> None:
    """Refuse the first of these options that was given."""
    for option, value in options.items():
        if value is not None:
            raise ValueError(f"{design} cannot take {option}. Leave it out.")


def _check_options(
    method: str, engine: str, formulas: dict[str, str], randomised: bool, draws: int | None
) -> None:
    """Refuse an option that would otherwise be ignored."""
    fitted = METHODS[choose(method, METHODS, "method")].models
    with_trees = "one_step", "entropic_tilting"
    if choose(engine, ["auto", "bart"], "engine") == "bart" and method not in with_trees:
        raise ValueError(f'{method} cannot take engine="bart": {" and ".join(with_trees)} can.')
    if formulas and not set(formulas) & set(fitted):
        raise ValueError(f"{method} would ignore {next(iter(formulas))}=: it fits only the other.")
    if randomised and "propensity_model" in formulas:
        raise ValueError("randomised=True would ignore propensity_model=: the chances are known.")
    if draws is not None:
        check_draws(draws)
