"""The one-step correction, which makes any pair of models doubly robust."""

from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from bci_helpers.core.blocks import Array, Block
from bci_helpers.core.estimand import Estimand
from bci_helpers.core.score import drawn_sums, held_sums
from bci_helpers.core.seeds import entropy
from bci_helpers.core.stabilise import Evidence, stabilised_means
from bci_helpers.core.study import Study
from bci_helpers.diagnostics.balance import check_collapse, measure
from bci_helpers.diagnostics.overlap import check_overlap
from bci_helpers.estimators.findings import Draws, Effects, Finding, to_effects
from bci_helpers.estimators.inputs import (
    Propensity,
    check_estimable,
    counterfactuals,
    read_request,
    require_fit,
)
from bci_helpers.learners.nuisance import dropout_weights
from bci_helpers.learners.stack import Chances, Outcomes
from bci_helpers.models.base import Fit

STACKED = "cross-fitted stack with a one-step correction"
MIN_DRAWS = 4000  # a shorter posterior is reused under fresh bootstrap weights


def one_step(
    outcome: Fit,
    propensity: Fit,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    hold_propensity: bool = False,
    stabilise: bool = True,
    population: bool = True,
    by: str | None = None,
    control: Any = None,
    treated: Any = None,
    cluster: str | None = None,
    weights: str | None = None,
    seed: Any = None,
) -> Effects:
    r"""Correct each posterior draw by its influence function (Yiu et al., 2025).

    With flat Dirichlet weights :math:`\xi`, a draw of the ATE is

    .. math:: \sum_i \xi_i \{m_1(X_i) - m_0(X_i) + h_i (Y_i - m_{A_i}(X_i))\},
        \qquad h_i = A_i / e_i - (1 - A_i) / (1 - e_i).

    Nothing is refitted, so it suits BART. If one of two parametric models is wrong, the result is
    centred but too wide. An outcome model fitted with ``missing="at_random"`` also gets weights
    for dropout.

    Parameters
    ----------
    outcome, propensity : Fit
        Models of the outcome and of the treatment, fitted to the same rows. For a randomised
        trial, the second is ``fit("treatment ~ 1", data)``.
    estimand : {"ate", "att", "atc", "ato"}
        Whom to average over. The propensity defines the ATO, which therefore needs it to be right.
    contrast : {"difference", "ratio", "odds_ratio"}
        How to compare the corrected means of the two arms.
    hold_propensity : bool
        Use the propensity's central estimate in every draw. This variant is ours. It removes the
        noise that an uncertain propensity adds to the weights.
    stabilise : bool
        Apply our three repairs for small samples: normalised weights on the outcome's own scale,
        half a row of prior data in each arm (for a risk, half an event and half a non-event), and
        Student's t tails. False gives the formula above exactly, which is too sure of itself when
        events or clusters are few.
    population, by, control, treated, cluster, weights
        As for `estimate`. By default the weights are those that the models were fitted with.
    seed : int, optional
        By default it follows from the fits' seeds.

    Returns
    -------
    Effect or dict of Effect
        A dictionary with ``by`` or with three or more arms.

    Raises
    ------
    OverlapError, CollapseError
        If the arms overlap too little, or a few rows carry an arm's weight.
    ConvergenceError
        If BART's chains disagree about the effect.
    """
    require_fit(outcome, "outcome")
    require_fit(propensity, "propensity")
    request = read_request(
        "one_step",
        outcome,
        propensity,
        estimand=estimand,
        contrast=contrast,
        population=population,
        by=by,
        control=control,
        treated=treated,
        cluster=cluster,
        weights=weights,
    )
    study, seeds = request.study, entropy(seed, "one_step", outcome, propensity)
    model = Propensity(propensity, study.arm.values)
    findings = [
        correct_posterior(study, each, outcome, model, seeds, hold_propensity, stabilise)
        for each in request.estimands
    ]
    return to_effects(study, findings, one_arm=request.one_arm)


def correct_posterior(
    study: Study,
    estimand: Estimand,
    outcome: Fit,
    propensity: Propensity,
    seed: Any,
    hold_propensity: bool = False,
    stabilise: bool = True,
) -> Finding:
    """Score every draw of the outcome model."""
    central, followed = propensity.central(), dropout_weights(study)
    check_overlap(study, estimand, central, propensity.fit.overfits)
    check_estimable(outcome.problem, study, estimand)
    final = study.weight.values * followed * estimand.held_weights(study.arm.values, central)
    check_collapse(study, estimand, final)

    rng, size = np.random.default_rng(seed), outcome.n_draws
    if hold_propensity:
        weights = _held_by_chain(propensity, estimand, size)
    else:
        weights = propensity.paired(size, rng).weights(estimand)
    means = [outcome.mean(each) for each in counterfactuals(outcome.problem, study, estimand.arms)]
    repeats = ceil(MIN_DRAWS / size)
    sums, fitted = drawn_sums(
        study, estimand, means, weights, followed, study.bootstrap(rng), size, repeats
    )
    if stabilise:
        values = stabilised_means(sums, Evidence.weigh(study, estimand, final, fitted), rng)
    else:
        values = sums.augmented()
    return Finding(
        estimand,
        Draws(values, outcome.check),
        "stabilised " * stabilise + "one-step correction" + ", propensity held" * hold_propensity,
        balance=measure(study, estimand, central, final),
    )


def correct_predictions(
    study: Study,
    estimand: Estimand,
    outcomes: Outcomes,
    chances: Chances,
    followed: Array,
    draws: int,
    seed: Any,
) -> Finding:
    """Score cross-fitted predictions, and add the learners' disagreement about the result."""
    share, final = row_weights(study, estimand, chances, followed)
    check_collapse(study, estimand, final)
    return Finding(
        estimand,
        Draws(corrected_means(study, estimand, outcomes, share, final, draws, seed)),
        STACKED,
        balance=measure(study, estimand, chances.raw, final),
    )


def row_weights(
    study: Study, estimand: Estimand, chances: Chances, followed: Array | float = 1.0
) -> tuple[Array, Array]:
    """Return each row's weight in the target population, and as an observation of its arm."""
    arm, sampling = study.arm.values, study.weight.values
    weights = estimand.held_weights(arm, chances.for_weights(estimand))
    return sampling * estimand.share(arm, weights), sampling * followed * weights


def corrected_means(
    study: Study,
    estimand: Estimand,
    outcomes: Outcomes,
    share: Array,
    final: Array,
    draws: int,
    seed: Any,
) -> Array:
    """Return draws × subgroups × arms of the corrected means.

    The draws are centred where the refitted learners put the estimate. Out of fold, one extreme
    row cannot be predicted, and its weighted residual can swamp the rest. The spread still comes
    from out-of-fold residuals, since the refit's own are too small, and the gap between the two
    estimates counts as one more disagreement.
    """
    evidence, doubts = take_stock(study, estimand, outcomes, share, final)
    rng = np.random.default_rng(seed)
    sums = held_sums(study, estimand, outcomes.means, share, final, study.bootstrap(rng), draws)
    held_out, refitted = (
        evidence.adjustment(held_sums(study, estimand, each, share, final))
        for each in (outcomes.means, outcomes.refitted)
    )
    shift = refitted - held_out
    return stabilised_means(sums, evidence, rng, [*doubts, shift], shift)


def take_stock(
    study: Study, estimand: Estimand, outcomes: Outcomes, share: Array, final: Array
) -> tuple[Evidence, list[Array]]:
    """Weigh the residuals, and find how far each rival learner would move the corrected means."""
    arm = study.arm.values
    # The prior row moves the draws' centre, so its residual is one of the refit's.
    evidence = Evidence.weigh(study, estimand, final, outcomes.refitted[np.arange(len(arm)), arm])
    if outcomes.shares and study.assigned_by_cluster:
        # A cluster's residual from the other folds is larger than its residual from its own arm's
        # mean, by about what the bootstrap falls short.
        evidence = replace(evidence, inflation=np.ones_like(evidence.inflation))

    def adjustment(means: Array) -> Array:
        return evidence.adjustment(held_sums(study, estimand, means, share, final))

    return evidence, outcomes.doubts(adjustment)


def _held_by_chain(propensity: Propensity, estimand: Estimand, draws: int) -> Block:
    """Hold the weights at the propensity's central estimate.

    Each chain of trees has its own, and lends it to an equal run of the outcome model's draws. So
    the spread between those runs measures the Monte Carlo error of both models.
    """
    chains = np.moveaxis(propensity.central(by_chain=True), 1, 0)
    held = np.column_stack([estimand.held_weights(propensity.arm, each) for each in chains])
    chain_of_draw = np.arange(draws) * len(chains) // draws if len(chains) > 1 else [0]
    return lambda rows: held[rows][:, chain_of_draw]
