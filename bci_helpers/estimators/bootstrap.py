"""Bayesian bootstraps that refit their models under every set of Dirichlet weights."""

from typing import Any

import numpy as np

from bci_helpers.assemble import Answer
from bci_helpers.core.blocks import Array
from bci_helpers.core.overlap import check_collapse, check_overlap, measure_balance
from bci_helpers.core.question import Estimand
from bci_helpers.core.study import Study
from bci_helpers.designs.analysis import Analysis
from bci_helpers.errors import BalanceError, check_draws, listing
from bci_helpers.estimators.correction import augmented
from bci_helpers.estimators.inputs import (
    TreatmentModel,
    apply,
    check_estimable,
    counterfactuals,
    require_fit,
)
from bci_helpers.estimators.refit import (
    OutcomeRegression,
    Refit,
    Refitted,
    Regression,
    Resampler,
    differences,
    fixed_design,
    refuse_swamped,
    require_regression,
)
from bci_helpers.models.base import Fit
from bci_helpers.models.problem import Problem
from bci_helpers.models.redundancy import orthogonalise

DRAWS = 2000
MAX_GAP = 0.01  # the imbalance, in SDs, above which a balancing problem counts as unsolved
MAX_UNBALANCED_SHARE = 0.05
PILOT_DRAWS = 60  # enough to give up early on a problem that is plainly unsolvable


def balanced_bootstrap(
    outcome: Fit,
    propensity: Fit,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    balance: bool = True,
    draws: int = DRAWS,
    population: bool = True,
    by: str | list[str] | None = None,
    control: Any = None,
    treated: Any = None,
    cluster: str | None = None,
    weights: str | None = None,
    seed: Any = None,
) -> Answer:
    r"""Refit both models under Dirichlet weights, with weights that balance the covariates.

    For each draw :math:`\xi`, each arm's weights :math:`\xi_i \{1 + \exp(-x_i'a)\}` are solved so
    that its covariate means equal the whole sample's (inverse probability tilting; Graham, Pinto
    & Egel, 2012). The outcome is fitted in each arm under those weights and averaged over the
    sample. The plain Bayesian bootstrap is too narrow in small samples, so the draws are then
    stretched to the jackknife's SD and stabilised as in `one_step`. This combination is ours.

    Only the formulas and rows of the two fits are used, not their priors or draws. The slopes of a
    risk, count or cost are shrunk by a weak prior, which keeps them finite. If the outcome was
    fitted with ``missing="at_random"``, it is each arm's observed rows that are balanced.

    Parameters
    ----------
    outcome, propensity : Fit
        Fixed-effect regressions on the same rows. The propensity's columns are the ones balanced.
    estimand : {"ate", "att", "atc"}
        The population whose covariate means the arms are given.
    contrast : {"difference", "ratio", "odds_ratio"}
        How to compare the arms' means.
    balance : bool
        False gives the method of Saarela, Belzile & Stephens (2016), for two arms and complete
        outcomes: both models refitted, the augmented weighting estimator, and no stretch.
    draws : int
        The number of bootstrap draws.
    population, by, control, treated, cluster, weights
        As for `estimate`. By default the weights are those that the models were fitted with.
    seed : int, optional
        By default it follows from the fits' seeds.

    Returns
    -------
    Effect or dict of Effect
        Its ``diagnostics`` hold the ``stretch`` and the number of ``unbalanced_draws``, in which
        balance was only approximate. They are kept, and may be at most 5% of the draws.

    Raises
    ------
    BalanceError
        If no weights balance the covariates. It names those that stay apart.
    CollapseError
        If a few draws are so wild that the SD exceeds the 95% interval's length.
    """
    check_draws(draws)
    for role, fit in {"outcome": outcome, "propensity": propensity}.items():
        require_fit(fit, role)
        require_regression(fit, "balanced_bootstrap", logit_only=fit is propensity and not balance)

    def estimator(study: Study, estimand: Estimand, outcome: Fit, propensity: Fit) -> Analysis:
        central = TreatmentModel(propensity, study.arm.values).central()
        check_overlap(study, estimand, central)
        method = balance_and_refit if balance else augment_and_refit
        return method(study, estimand, outcome.problem, outcome.scale, propensity.problem, central)

    return apply(
        "balanced_bootstrap",
        estimator,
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
        draws=draws,
        seed=seed,
    )


def balance_and_refit(
    study: Study,
    estimand: Estimand,
    outcome: Problem,
    link: str,
    propensity: Problem,
    log_scores: Array,
) -> Analysis:
    """Run the balanced bootstrap. The log propensity scores serve only to describe the overlap."""
    resampler = Resampler(
        study, estimand, balanced_refit(study, estimand, outcome, link, propensity)
    )
    weights = resampler.whole.weights[0]

    def require_balance(imbalance: Array, tolerated: float) -> None:
        if (count := np.sum(~(imbalance <= MAX_GAP))) > tolerated * len(imbalance):
            when = f"in {count:,} of {len(imbalance):,} draws" if tolerated else "by any weights"
            names = _furthest_apart(study, estimand, propensity, None if tolerated else weights)
            raise BalanceError(
                f"The arms cannot be balanced for the {estimand.name.upper()} {when}. The "
                f"covariates furthest apart are {listing(names)}. Merge rare categories, use fewer "
                "terms, or use one_step."
            )

    require_balance(resampler.whole.imbalance, 0)
    check_collapse(study, estimand, weights)
    pilot, first_gaps = resampler.draw(0, PILOT_DRAWS)
    require_balance(first_gaps, 3 * MAX_UNBALANCED_SHARE)
    rest, other_gaps = resampler.draw(PILOT_DRAWS, study.bootstrap.draws)
    imbalance, sums = np.concatenate([first_gaps, other_gaps]), np.concatenate([pilot, rest])
    require_balance(imbalance, MAX_UNBALANCED_SHARE)
    refuse_swamped(differences(sums))
    score = resampler.with_jackknife(sums)
    return Analysis(
        study,
        estimand,
        score,
        "balanced bootstrap",
        balance=measure_balance(study, estimand, log_scores, weights),
        diagnostics={
            "stretch": float(np.max(score.information.inflation)),
            "unbalanced_draws": int(np.sum(imbalance > MAX_GAP)),
        },
    )


def augment_and_refit(
    study: Study,
    estimand: Estimand,
    outcome: Problem,
    link: str,
    propensity: Problem,
    log_scores: Array,
) -> Analysis:
    """Run the bootstrap of Saarela, Belzile and Stephens."""
    if study.shape[1] > 2 or not study.observed.all():
        raise ValueError("balance=False cannot take three or more arms, or missing=.")
    weights = study.weight.values * estimand.held_weights(study.arm.values, log_scores)
    check_collapse(study, estimand, weights)
    refit = pooled_refit(study, estimand, outcome, link, fixed_design(propensity))
    means = augmented(Resampler(study, estimand, refit).draw(0, study.bootstrap.draws)[0])
    refuse_swamped(np.diff(means))
    balance = measure_balance(study, estimand, log_scores, weights)
    return Analysis(study, estimand, means, "Bayesian bootstrap", balance=balance)


def standardise_and_refit(
    study: Study, estimand: Estimand, outcome: Problem, link: str
) -> Analysis:
    """Run g-computation under the bootstrap, which honours clusters and sampling weights."""
    resampler = Resampler(study, estimand, pooled_refit(study, estimand, outcome, link))
    sums, _ = resampler.draw(0, min(study.bootstrap.draws, DRAWS))
    method = "g-computation with a Bayesian bootstrap"
    if study.group.given and not outcome.design.interacts(study.arm.name, study.group.name):
        method += ", plus each subgroup's mean residual in each arm"
    return Analysis(study, estimand, resampler.with_jackknife(sums), method)


def balanced_refit(
    study: Study, estimand: Estimand, outcome: Problem, link: str, propensity: Problem
) -> Refit:
    """In each arm, solve for balancing weights and then fit the outcome under them."""
    covariates = orthogonalise(fixed_design(propensity))
    inside = estimand.members(study.arm.values)
    frames = counterfactuals(outcome, study, estimand.arms)
    parts = []
    for arm, design in zip(estimand.arms, fixed_design(outcome, frames), strict=True):
        rows, matrix = (study.arm.values == arm) & study.observed, orthogonalise(design)
        tilt = Regression(covariates[rows], "log", 1e-4) if inside[~rows].any() else None
        parts.append((rows, tilt, matrix, OutcomeRegression(study, link, matrix, rows)))

    def refit(xi: Array, share: Array) -> Refitted:
        means, weights, imbalance = [], np.zeros_like(xi), np.zeros(len(xi))
        target = share @ covariates
        for rows, tilt, matrix, regression in parts:
            # A row of the target population stands for itself. It also stands, by a weight of
            # exp(x'a), for the part of the target that was not observed in its arm.
            own = xi[:, rows]
            final = own * inside[rows]
            if tilt is not None:
                unseen = target - final @ tilt.matrix
                on_behalf = own * tilt.cumulant(tilt.solve(own, unseen) @ tilt.matrix.T)[1]
                gap = np.abs(on_behalf @ tilt.matrix - unseen).max(axis=1) / share.sum(axis=1)
                final, imbalance = final + on_behalf, np.maximum(imbalance, gap)
            weights[:, rows] = final
            means += regression.predict(weights, matrix)
        return Refitted(means, weights, imbalance)

    return refit


def pooled_refit(
    study: Study, estimand: Estimand, outcome: Problem, link: str, for_arm: Array | None = None
) -> Refit:
    """Fit one outcome model to all arms and, given its design, a logistic propensity."""
    check_estimable(outcome, study, estimand)
    frames = [outcome.data, *counterfactuals(outcome, study, estimand.arms)]
    as_observed, *under_each_arm = fixed_design(outcome, frames)
    regression = OutcomeRegression(study, link, as_observed, study.observed)
    propensity = None if for_arm is None else Regression(for_arm, "logit")
    arm = study.arm.values

    def refit(xi: Array, share: Array) -> Refitted:
        weights = xi * study.observed
        if propensity is not None:
            slopes = propensity.solve(xi, (xi * arm) @ propensity.matrix)
            weights *= estimand.weights(arm, (propensity.matrix @ slopes.T)[None]).T
        return Refitted(regression.predict(xi, *under_each_arm), weights, np.zeros(len(xi)))

    return refit


def _furthest_apart(
    study: Study, estimand: Estimand, propensity: Problem, weights: Array | None
) -> list[str]:
    """Name the propensity's columns in which an arm differs most from the target population."""
    matrix, arm = propensity.design.fixed(propensity.data), study.arm.values
    weights = study.weight.values if weights is None else weights
    target = np.average(matrix, 0, study.weight.values * estimand.members(arm))
    means = np.array([np.average(matrix, 0, weights * (arm == each)) for each in estimand.arms])
    spread = np.where(np.ptp(matrix, axis=0) > 0, matrix.std(axis=0), np.inf)
    gaps = np.abs(means - target).max(axis=0) / spread
    labels = propensity.design.labels
    return [labels[column] for column in np.argsort(-gaps) if gaps[column] >= gaps.max() / 3]
