"""For each method of `estimate`: fit what it needs, and apply it to every estimand."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from bci_helpers.analysis.models import Learnt, Models, Used
from bci_helpers.core.blocks import Array, alongside, stack_blocks
from bci_helpers.core.estimand import Estimand
from bci_helpers.core.study import Study
from bci_helpers.diagnostics.balance import check_collapse, measure
from bci_helpers.diagnostics.overlap import check_overlap, screen
from bci_helpers.errors import BalanceError, CollapseError, OverlapError
from bci_helpers.estimators import bootstrap
from bci_helpers.estimators.correction import (
    STACKED,
    correct_posterior,
    correct_predictions,
    row_weights,
)
from bci_helpers.estimators.findings import Draws, Finding
from bci_helpers.estimators.inputs import check_estimable, counterfactuals
from bci_helpers.estimators.liao_zigler import average_over_designs
from bci_helpers.estimators.refit import fixed_design
from bci_helpers.estimators.standardisation import standardise
from bci_helpers.estimators.survival import Survival, survival_means
from bci_helpers.estimators.tilting import tilt
from bci_helpers.estimators.weighting import weigh
from bci_helpers.learners.nuisance import dropout_weights, learn_study
from bci_helpers.learners.stack import FOLDS, Chances, Outcomes, learn_chances
from bci_helpers.models.base import Fit
from bci_helpers.models.problem import column_problem, curved

SPLINE_DF = (6, 4, 2)  # tried in turn, before straight lines, until the arms can be balanced
ROWS_PER_SPLINE_COLUMN = 15  # in the smallest arm
SIDE_BY_SIDE = 250_000  # rows; past this, two models at once would take too much memory


def one_step(models: Models, estimands: list[Estimand]) -> list[Finding]:
    """Correct the stack's predictions or, if asked for, the posteriors of regressions or BART."""
    study, formulas = models.study, models.formulas
    if study.follow_up is not None:
        return _correct_survival(models, estimands)
    if models.engine == "bart":
        return _correct_bart(models, estimands)
    if "outcome_model" in formulas and ("propensity_model" in formulas or study.randomised):
        _screen(models, estimands)
        outcome, propensity = models.outcome(), models.propensity()
        _record_dropout(models, "splines")
        return [
            correct_posterior(study, each, outcome, propensity, models.seed) for each in estimands
        ]

    outcomes, chances = _both_models(models, estimands)
    followed = learn_dropout(models)
    if "outcome_model" not in formulas:
        models.learnt = Learnt(models, followed, chances, outcomes)
    findings = [
        correct_predictions(study, each, outcomes, chances, followed, models.draws, models.seed)
        for each in estimands
    ]
    if formulas:
        return [replace(each, method="stabilised one-step correction") for each in findings]
    return findings


def balanced_bootstrap(models: Models, estimands: list[Estimand]) -> list[Finding]:
    """Balance the most flexible splines that can be balanced. The report says which those were."""
    study, overlap = models.study, _screen(models, estimands)

    def attempt(spline_df: int) -> list[Finding]:
        outcome = models.outcome_problem(spline_df, crossed=False)  # it is fitted arm by arm
        propensity = models.propensity_problem(spline_df, to_balance=True)
        setup = outcome, models.link, propensity, overlap, models.draws, models.seed
        return [bootstrap.balance_and_refit(study, each, *setup) for each in estimands]

    smallest_arm = study.by_cell(study.observed).sum(axis=0).min()
    for spline_df in () if len(models.formulas) == 2 else SPLINE_DF:
        columns = spline_df * len(curved(study.covariates, models.listed, spline_df))
        if 0 < columns <= smallest_arm / ROWS_PER_SPLINE_COLUMN:
            try:
                return attempt(spline_df)
            except (BalanceError, CollapseError):
                continue
    return attempt(0)


def g_computation(models: Models, estimands: list[Estimand]) -> list[Finding]:
    """Standardise a regression's posterior or, for clusters and weights, its bootstrap."""
    study, overlap = models.study, _screen(models, estimands)
    problem = models.outcome_problem()
    modelled = any(study.cluster.name in term.factor for term in problem.design.groups.values())
    if study.weight.given or (study.cluster.given and not modelled):
        setup = problem, models.link, min(models.draws, bootstrap.DRAWS), models.seed
        findings = [bootstrap.standardise_and_refit(study, each, *setup) for each in estimands]
    else:
        outcome = models.outcome(problem)
        findings = [standardise(study, each, outcome, models.seed) for each in estimands]

    def with_balance(finding: Finding) -> Finding:
        weights = study.weight.values * finding.estimand.held_weights(study.arm.values, overlap)
        caution = (
            ""
            if study.randomised
            else " This method uses no propensity score; the weighting above is only a check."
        )
        balance = measure(study, finding.estimand, overlap, weights)
        return replace(finding, balance=balance, caution=finding.caution + caution)

    return [with_balance(each) for each in findings]


def iptw(models: Models, estimands: list[Estimand]) -> list[Finding]:
    """Weight by a maximum-likelihood propensity and, where outcomes are missing, for dropout."""
    study = models.study
    _screen(models, estimands)
    for_arm = for_dropout = fixed_design(models.propensity_problem())
    if not study.observed.all():
        if "propensity_model" not in models.formulas:
            data, beyond, by_group = models.columns
            names = models.listed + beyond + by_group
            for_dropout = fixed_design(column_problem(data, names, response="", y=study.observed))
        seen = models.used.get("propensity_model", Used("", models.listed)).covariates
        models.used["dropout_model"] = Used("linear", seen)
    if study.censored.any():
        study = _learn_survival(models).risk().study
    return [weigh(study, each, for_arm, for_dropout) for each in estimands]


def liao_zigler(models: Models, estimands: list[Estimand]) -> list[Finding]:
    """Average weighted regressions over a logistic propensity's posterior."""
    _screen(models, estimands)
    propensity = models.propensity()
    return [average_over_designs(models.study, each, propensity, models.seed) for each in estimands]


def entropic_tilting(models: Models, estimands: list[Estimand]) -> list[Finding]:
    """Tilt the posteriors of two regressions or, if asked for, of BART where no formula is."""
    _screen(models, estimands)
    outcome = models.outcome(None, **_engine(models, "outcome_model"))
    propensity = models.propensity(**_engine(models, "propensity_model"))
    return [tilt(models.study, each, outcome, propensity, models.seed) for each in estimands]


RECIPES: dict[str, Callable[[Models, list[Estimand]], list[Finding]]] = {
    recipe.__name__: recipe
    for recipe in (one_step, balanced_bootstrap, g_computation, iptw, liao_zigler, entropic_tilting)
}
USUAL_DRAWS = dict.fromkeys(RECIPES, 4000) | {
    "one_step": bootstrap.DRAWS,
    "balanced_bootstrap": bootstrap.DRAWS,
    "bart": 800,
}


def _screen(models: Models, estimands: list[Estimand]) -> Array:
    """Check overlap on every covariate by quick splines, and return their log probabilities."""
    log_probabilities = screen(models.study)
    for estimand in estimands:
        check_overlap(models.study, estimand, log_probabilities)
    return log_probabilities


def _both_models(models: Models, estimands: list[Estimand]) -> tuple[Outcomes, Chances]:
    """Learn the two models, side by side unless one is a formula's, which is threaded already."""
    if models.formulas or len(models.study) > SIDE_BY_SIDE:
        chances = _chances(models, estimands)
        return _outcomes(models, estimands), chances
    return alongside(partial(_outcomes, models, estimands), partial(_chances, models, estimands))


def _chances(models: Models, estimands: list[Estimand]) -> Chances:
    """Return each row's chance of each arm: known, from a formula, or learnt by the stack."""
    study = models.study
    if study.randomised or "propensity_model" in models.formulas:
        known = _screen(models, estimands)
        known = known if study.randomised else models.propensity().central()
        return Chances(known, known, {})
    chances = learn_chances(
        models.covariates,
        study.arm.values,
        weights=study.weight.values,
        folds=study.folds(FOLDS),
    )
    if not _overlaps(study, estimands, chances.raw):
        # Out-of-fold scores are noisy in a small table. So the gap is believed only if it is too
        # wide for noise, or if the splines see it too.
        for estimand in estimands:
            check_overlap(study, estimand, chances.raw, overfits=True)
        _screen(models, estimands)
    models.used["propensity_model"] = Used("the stack", models.listed, chances.shares)
    return chances


def _overlaps(study: Study, estimands: list[Estimand], log_probabilities: Array) -> bool:
    try:
        for estimand in estimands:
            check_overlap(study, estimand, log_probabilities)
    except OverlapError:
        return False
    return True


def _outcomes(models: Models, estimands: list[Estimand]) -> Outcomes:
    """Return each row's mean under each arm, from a formula or learnt by the stack."""
    study = models.study
    if "outcome_model" in models.formulas:
        fit = models.outcome()
        for estimand in estimands:
            check_estimable(fit.problem, study, estimand)
        frames = counterfactuals(fit.problem, study, tuple(range(study.shape[1])))
        means = [_posterior_mean(fit, frame) for frame in frames]
        return Outcomes.plain(np.column_stack(means))
    # The refit trades noise for less confounding, of which a trial has none.
    outcomes = learn_study(study, models.covariates, refit=not study.randomised)
    models.record_outcome(outcomes, study.scale)
    return outcomes


def _correct_survival(models: Models, estimands: list[Estimand]) -> list[Finding]:
    """Score the stand-ins for censored outcomes."""
    survival, chances = alongside(
        partial(_learn_survival, models), partial(_chances, models, estimands)
    )
    risk, findings = survival.risk(), []
    models.learnt = Learnt(models, np.ones(len(risk.study)), chances, survival=survival)
    for estimand in estimands:
        _, weights = row_weights(models.study, estimand, chances)
        check_collapse(models.study, estimand, weights)
        (means,) = survival_means([risk], estimand, chances, models.draws, models.seed)
        balance = measure(models.study, estimand, chances.raw, weights)
        findings.append(Finding(estimand, Draws(means), STACKED, balance=balance))
    return findings


def _learn_survival(models: Models) -> Survival:
    study, form = models.study, "a baseline hazard for each arm"
    survival = Survival.learn(study, models.covariates)
    shares = survival.event.risks.shares
    models.used["outcome_model"] = Used(
        form + ", times the stack" * bool(shares), models.listed, shares
    )
    if study.censored.any():
        description = form + ", times splines" * bool(survival.censoring.risks.shares)
        models.used["censoring_model"] = Used(description, list(study.covariates))
    return survival


def learn_dropout(models: Models) -> Array:
    """Return each row's weight for dropout, from the stack."""
    _record_dropout(models, "the stack")
    return dropout_weights(models.study, quick=False)


def _correct_bart(models: Models, estimands: list[Estimand]) -> list[Finding]:
    """Fit BART to whichever of the two models has no formula, and hold its propensity."""
    study, formulas = models.study, models.formulas
    trees = _engine(models, "propensity_model")
    _screen(models, estimands)
    propensity, held = models.propensity(**trees), bool(trees)
    if "outcome_model" in formulas:
        outcome = models.outcome()
    else:
        outcome = models.outcome(engine="bart", propensity=propensity.fit)
    _record_dropout(models, "splines")
    findings = [
        correct_posterior(study, each, outcome, propensity, models.seed, held) for each in estimands
    ]
    if formulas:
        return findings
    return [
        replace(each, method="BART around splines, with a one-step correction") for each in findings
    ]


def _engine(models: Models, role: str) -> dict[str, str]:
    """Return the option that makes this model BART, if that was asked for and the model is free."""
    study = models.study
    if models.engine != "bart":
        return {}
    if study.cluster.given or study.shape[1] > 2 or len(models.formulas) == 2:
        raise ValueError(
            'engine="bart" cannot take cluster=, three or more arms, or a formula for both '
            "models. Leave it out: the default takes them all."
        )
    known = role == "propensity_model" and study.randomised
    return {} if known or role in models.formulas else {"engine": "bart"}


def _record_dropout(models: Models, form: str) -> None:
    if not models.study.observed.all():
        models.used["dropout_model"] = Used(form, list(models.study.covariates))


def _posterior_mean(fit: Fit, frame: pd.DataFrame) -> Array:
    mean = fit.mean(frame)
    return stack_blocks(lambda rows: mean(rows).mean(axis=1), len(frame), fit.n_draws)
