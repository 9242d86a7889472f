"""Two or more arms: the augmented inverse probability weighted (AIPW) score.

An arm's mean is the outcome model's, averaged over the target population, plus the weighted mean of
its residuals in that arm. With an exposure it is a rate, E[Y(a)] / E[T(a)]: each of the score's
averages is then events over time, where it is otherwise outcomes over rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bci_helpers.core.blocks import Array, alongside
from bci_helpers.core.overlap import check_collapse, measure_balance
from bci_helpers.core.posterior import Information, Score, averages
from bci_helpers.core.question import Estimand
from bci_helpers.core.study import Study
from bci_helpers.designs import nuisances
from bci_helpers.designs.analysis import Analysis, Model, Nuisances
from bci_helpers.learners.stack import Predictions, Propensities

METHOD = "cross-fitted stack with a one-step correction"
SIDE_BY_SIDE = 250_000  # rows; past this, two models at once would take too much memory

type Propensity = Callable[[Study, list[Estimand]], tuple[Propensities, dict[str, Model]]]
"""Finds the propensity scores, checks overlap, and says what its model was."""


def by_stack(study: Study, estimands: list[Estimand]) -> tuple[Propensities, dict[str, Model]]:
    """Learn the propensity scores by the stack. A trial's are known."""
    learnt = nuisances.treatment_propensities(study, estimands)
    model = Model("the stack", study.listed, learnt.shares)
    return learnt, {} if study.randomised else {"propensity_model": model}


def analyse(
    studies: Sequence[Study], estimands: list[Estimand], propensity: Propensity = by_stack
) -> list[Analysis]:
    """Score each study, for each estimand. The studies differ only in outcome and subgroups."""
    first = studies[0]
    learn_treatment = partial(propensity, first, estimands)
    # The refit trades noise for less confounding, of which a trial has none.
    learn_outcome = partial(
        nuisances.learn_study, covariates=first.predictors, refit=not first.randomised
    )
    if len(first) > SIDE_BY_SIDE:
        (propensities, models), predictions = learn_treatment(), learn_outcome(first)
    else:
        predictions, (propensities, models) = alongside(
            partial(learn_outcome, first), learn_treatment
        )
    analyses, latest = [], first.outcome.name
    for study in studies:
        if study.outcome.name != latest:
            predictions, latest = learn_outcome(study), study.outcome.name
        dropout, lost = nuisances.learn_dropout(study)
        time, own_models = nuisances.expected_time(study), models | describe(study, predictions)
        kept = predictions._replace(implied_weights=None)  # which would hold a large matrix
        for estimand in estimands:
            share, weights = row_weights(study, estimand, propensities, predictions, dropout, lost)
            in_arms = by_arm(study, estimand, weights)
            own = study.of_own_arm
            analyses.append(
                Analysis(
                    study,
                    estimand,
                    score(study, estimand, predictions, own, share, in_arms, time),
                    METHOD,
                    models=own_models,
                    balance=measure_balance(study, estimand, propensities.raw, weights),
                    nuisances=Nuisances(study, dropout, weights, propensities, kept),
                )
            )
    return analyses


def describe(study: Study, predictions: Predictions) -> dict[str, Model]:
    """Say which models the stack made of the outcome, and of its being missing."""
    scale = nuisances.learning_scale(study)
    where = "" if scale == "identity" else f", on the {scale} scale"
    refit = ", cross-fitted and then refitted" * (predictions.refitted is not predictions.means)
    models = {"outcome_model": Model(f"the stack{where}{refit}", study.listed, predictions.shares)}
    if not study.observed.all():
        models["dropout_model"] = Model("the stack", list(study.covariates))
    return models


def row_weights(
    study: Study,
    estimand: Estimand,
    propensities: Propensities,
    predictions: Predictions,
    dropout: Array | float = 1.0,
    lost: Array | float = 0.0,
) -> tuple[Array, Array]:
    """Return each row's weight in the target population, and as an observation of its own arm."""
    arm, sampling, floored = (
        study.arm.values,
        study.weight.values,
        propensities.for_weights(estimand),
    )
    weights = estimand.held_weights(arm, floored)
    share = sampling * estimand.share(arm, weights)
    check_collapse(study, estimand, sampling * weights * dropout)
    uncovered = share[:, None] * nuisances.shortfall(propensities.raw, floored)
    uncovered[np.arange(len(arm)), arm] += sampling * weights * lost
    return share, nuisances.top_up(sampling * weights * dropout, uncovered, predictions)


def by_arm(study: Study, estimand: Estimand, weights: Array) -> Array:
    """Put each row's weight in the column of its own arm, as rows × the estimand's arms."""
    return weights[:, None] * (study.arm.values[:, None] == estimand.arms)


def arm_sums(
    total: Callable[[Array, Array], Array],
    rows: tuple[Array, Array, Array],
    share: Array,
    weights: Array,
    predicted: Array,
    fitted: Array,
    own: Array | bool = True,
) -> Array:
    """Return one arm's sums for a `Score`, as 3 × 2 × whatever ``total`` returns.

    ``total(factor, values)`` adds up the products, given one factor for each row. ``rows`` are the
    outcome, the exposure and its expectation under this arm. ``share`` weights the rows of the
    target population, and ``weights`` the observations, of which the ``own`` are this arm's. The
    model has ``predicted`` each row under this arm, and ``fitted`` it as it was treated.
    """
    y, time, expected_time = rows
    sums = np.broadcast_arrays(
        *(total(expected_time, share * predicted), total(expected_time, share)),
        *(total(own * y, weights), total(own * time, weights)),
        *(total(own * expected_time, weights * fitted), total(own * expected_time, weights)),
    )
    return np.reshape(sums, (3, 2, *sums[0].shape))


def score(
    study: Study,
    estimand: Estimand,
    predictions: Predictions,
    as_treated: Callable[[Array], Array],
    share: Array,
    weights: Array,
    expected_time: Array | None = None,
) -> Score:
    """Score cross-fitted predictions, given the rows' weights in each arm (rows × arms).

    The first columns of the predictions are the arms', and ``as_treated`` picks out each row's own.
    The draws' spread comes from out-of-fold residuals, since a refit's own are too small. But they
    are centred on the refit, because out of fold one extreme row cannot be predicted, and its
    weighted residual can swamp the rest.
    """

    def sums(means: Array, total: Callable[[Array, Array], Array]) -> Array:
        fitted, by_arm = as_treated(means), []
        for arm, own in zip(estimand.arms, weights.T, strict=True):
            rows = (
                study.y,
                study.time,
                study.time if expected_time is None else expected_time[:, arm],
            )
            by_arm.append(arm_sums(total, rows, share, own, means[:, arm], fitted))
        return np.moveaxis(np.array(by_arm), (0, 1, 2), (-3, -2, -1))

    def in_all(factor: Array, values: Array) -> Array:
        return study.by_group(factor * values) if study.group.given else np.array([factor @ values])

    def imbalance(means: Array) -> Array:
        modelled, _, expected = averages(sums(means, in_all))
        return information.imbalance(modelled, expected)

    fitted = as_treated(predictions.refitted)
    information = Information.weigh(
        study, estimand.scale(study), weights, study.y, study.time, fitted
    )
    if predictions.shares and study.assigned_by_cluster:
        # A cluster's residual from the other folds is larger than its residual from its own arm's
        # mean, by about what the bootstrap falls short.
        information = replace(information, inflation=1.0)
    # The interval allows for how far the refit, and each base learner, would move the estimate.
    of_stack = imbalance(predictions.means)
    shift = imbalance(predictions.refitted) - of_stack
    learners = zip(predictions.base_learners, predictions.disagreement_weights, strict=True)
    disagreement = [np.sqrt(weight) * (imbalance(each) - of_stack) for each, weight in learners]
    totals = sums(predictions.means, lambda factor, values: study.by_unit(factor * values))
    return Score(totals, information, [shift, *disagreement], shift, estimand.population)
