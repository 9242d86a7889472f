"""Bayesian bootstraps that refit both models under every set of Dirichlet weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bci_helpers.core.blocks import Array, bootstrap_weights, stack_blocks
from bci_helpers.core.progress import progress_bar
from bci_helpers.effect import Effect
from bci_helpers.errors import BalanceError, CollapseError, listing
from bci_helpers.estimators.balance import check_weights
from bci_helpers.estimators.estimands import check_request, members, row_weights, take_contrast
from bci_helpers.estimators.inputs import Outcome, Propensity, fixed_design, generator, read_pair
from bci_helpers.estimators.overlap import check_overlap
from bci_helpers.models.base import Fit
from bci_helpers.models.design import orthogonalise
from bci_helpers.models.families import FAMILIES, INVERSE_LINKS
from bci_helpers.models.fitting import check_draws
from bci_helpers.models.glm import LINK_SLOPE
from bci_helpers.models.newton import minimise

LINK_FAMILIES = {"identity": "gaussian", "logit": "bernoulli", "log": "poisson"}
MAX_GAP = 0.01  # the imbalance, in SDs, above which a balancing problem counts as unsolved
MAX_UNBALANCED_SHARE = 0.05
PILOT_DRAWS = 60
JACKKNIFE_GROUPS = 1000  # with more rows than this, or than draws, rows are left out in groups

type Refit = Callable[[Array], Array]
"""From draws × rows of weights to draws × (control mean, treated mean, worst imbalance)."""


def balanced_bootstrap(
    outcome: Fit,
    propensity: Fit,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    balance: bool = True,
    draws: int = 2000,
    seed: Any = None,
) -> Effect:
    r"""Refit both models under Dirichlet weights, with weights that balance the covariates.

    For each draw :math:`\xi`, each arm's weights :math:`\xi_i \{1 + \exp(-x_i'a)\}` are solved so
    that its covariate means equal the whole sample's (inverse probability tilting; Graham, Pinto
    & Egel, 2012). The outcome is fitted in each arm under those weights and averaged over the
    sample. The plain Bayesian bootstrap is too narrow in small samples, so the draws are then
    stretched to the jackknife's SD. This combination is ours.

    Only the formulas and rows of the two fits are used, not their priors or draws. A binary or
    count outcome's slopes are shrunk by `fit`'s weak default prior, which keeps them finite.

    Parameters
    ----------
    outcome, propensity : Fit
        Fixed-effect regressions on the same rows. The propensity's columns are the ones balanced.
    estimand : {"ate", "att", "atc"}
        The population whose covariate means the arms are given.
    contrast : {"difference", "ratio", "odds_ratio"}
        How to compare the arms' means.
    balance : bool
        False gives the method of Saarela, Belzile & Stephens (2016): both models refitted
        under the weights, the augmented weighting estimator, and no stretch.
    draws : int
        The number of bootstrap draws.
    seed : int, optional
        By default it follows from the fits' seeds.

    Returns
    -------
    Effect
        Its ``diagnostics`` hold the ``stretch`` and the number of ``unbalanced_draws``, in which
        balance was only approximate. They are kept, and may be at most 5% of the draws.

    Raises
    ------
    BalanceError
        If no weights balance the covariates. It names those that stay apart.
    CollapseError
        If a few draws are so wild that the SD exceeds the 95% interval's length.
    """
    model, design = read_pair(outcome, propensity)
    check_request("balanced_bootstrap", estimand, contrast, model.binary)
    check_draws(draws)
    check_overlap(estimand, design.treated, design.log_odds)
    rng = generator(seed, "balanced_bootstrap", outcome, propensity)
    rows = len(outcome.y)
    refit, weights = (_balanced if balance else _augmented)(model, design, estimand)
    measured = check_weights(design, estimand, weights)
    groups = rng.permutation(rows) % min(draws, JACKKNIFE_GROUPS)
    count = int(groups.max()) + 1 if balance else 0

    with progress_bar(draws + count, "bootstrap") as bar:

        def run(make_weights: Callable[[slice], Array], length: int) -> Array:
            def block(part: slice) -> Array:
                bar.update(part.stop - part.start)
                return refit(make_weights(part))

            # Long tables still get several draws a block, so that each pass over them does more.
            return stack_blocks(block, length, min(2 * rows, max(8192, rows // 16))).T

        xi = bootstrap_weights(rng, rows)
        first = run(xi, PILOT_DRAWS)
        _count_unbalanced(first[2], 3 * MAX_UNBALANCED_SHARE, design, estimand)  # give up early
        rest = run(
            lambda part: xi(slice(part.start + PILOT_DRAWS, part.stop + PILOT_DRAWS)),
            draws - PILOT_DRAWS,
        )
        control, treated, gaps = np.hstack([first, rest])
        effects, diagnostics = take_contrast(contrast, control, treated), {}
        if (
            effects.std()
            > np.ptp(np.quantile(effects, [0.025, 0.975]))
            > 1e-9 * abs(effects.mean())
        ):
            raise CollapseError(
                "The weights have collapsed in some bootstrap draws, which swamp the rest. "
                "Simplify the propensity model, or use one_step."
            )
        if balance:
            unbalanced = _count_unbalanced(gaps, MAX_UNBALANCED_SHARE, design, estimand)
            left_out = run(lambda part: 1.0 * (groups != np.arange(count)[part, None]), count)
            jackknife = take_contrast(contrast, *left_out[:2])
            effects, stretch = _stretch(effects, jackknife, contrast)
            diagnostics = {"stretch": stretch, "unbalanced_draws": unbalanced}
    method = "balanced bootstrap" if balance else "Bayesian bootstrap"
    return Effect.from_draws(
        effects,
        diagnostics=diagnostics,
        balance=measured,
        **model.describe(method, estimand, contrast, "population"),
    )


class _Regression:
    """A weighted regression that is refitted many times, each from the full sample's solution."""

    def __init__(self, matrix: Array, link: str, ridge: float = 1e-6) -> None:
        self.matrix = matrix
        self.cumulant = FAMILIES[LINK_FAMILIES[link]].cumulant
        # The columns are standardised, so one ridge suits them all; the intercept is left free.
        self.precision = ridge * np.diag(np.ptp(matrix, axis=0) > 1e-9)
        self.start, self.hessian = np.zeros(matrix.shape[1]), None

    def __call__(self, weights: Array, target: Array) -> Array:
        problem = self.matrix, self.cumulant, weights, target, self.precision
        theta, hessian = minimise(*problem, self.start, near=self.hessian)
        if self.hessian is None:
            self.start, self.hessian = theta[0], hessian[0]
        return theta


def _outcome_regression(
    model: Outcome, matrix: Array, rows: Array
) -> Callable[[Array, Array], Array]:
    """Return a function that fits the outcome on some rows and predicts a design matrix."""
    link, rate = model.fit.link, model.rate
    origin, unit = (rate.mean(), rate.std()) if link == "identity" else (0, 1)
    unit = rate.mean() if link == "log" else unit
    regression = _Regression(matrix[rows], link, 1e-6 if link == "identity" else LINK_SLOPE**-2)
    scaled = matrix[rows] * ((rate[rows] - origin) / unit)[:, None]

    def fit_and_predict(weights: Array, new: Array) -> Array:
        return origin + unit * INVERSE_LINKS[link](regression(weights, weights @ scaled) @ new.T)

    return fit_and_predict


def _balanced(model: Outcome, design: Propensity, estimand: str) -> tuple[Refit, Array]:
    """Set up the balanced estimator, and return it with the full sample's weights."""
    covariates = orthogonalise(fixed_design(design.fit, "balanced_bootstrap", ["logit", "probit"]))
    inside = members(estimand, design.treated)
    arms = []
    for arm, frame in enumerate(model.counterfactuals()):
        rows = design.treated == arm
        matrix = orthogonalise(
            fixed_design(model.fit, "balanced_bootstrap", [*LINK_FAMILIES], frame)
        )
        tilt = _Regression(covariates[rows], "log", 1e-4) if inside[~rows].any() else None
        arms.append((rows, tilt, matrix[inside], _outcome_regression(model, matrix, rows)))

    def arm_weights(xi: Array, rows: Array, tilt: _Regression | None) -> tuple[Array, Array]:
        """Count an arm's rows for themselves, if they are members, and for the other arm's."""
        own = xi[:, rows]
        if tilt is None:
            return own, np.zeros(len(xi))
        target = xi[:, ~rows] @ covariates[~rows]
        stand_in = own * tilt.cumulant(tilt(own, target) @ tilt.matrix.T)[1]
        gap = np.abs(stand_in @ tilt.matrix - target).max(axis=1) / xi[:, inside].sum(axis=1)
        return own * inside[rows] + stand_in, gap

    def refit(xi: Array) -> Array:
        means, gaps, target = [], [], xi[:, inside]
        for rows, tilt, matrix, regression in arms:
            weights, gap = arm_weights(xi, rows, tilt)
            means.append(np.vecdot(target, regression(weights, matrix)) / target.sum(axis=1))
            gaps.append(gap)
        return np.column_stack([*means, np.maximum(*gaps)])

    equal, weights = np.ones((1, len(inside))), np.empty(len(inside))
    for rows, tilt, _, _ in arms:
        weights[rows] = arm_weights(equal, rows, tilt)[0][0]
    if not refit(equal)[0, 2] <= MAX_GAP:
        raise _balance_error(design, estimand, weights, "by any weights")
    return refit, weights


def _augmented(model: Outcome, design: Propensity, estimand: str) -> tuple[Refit, None]:
    """Set up the augmented weighting estimator on two weighted maximum-likelihood fits."""
    treated = design.treated
    propensity = _Regression(fixed_design(design.fit, "balanced_bootstrap", ["logit"]), "logit")
    matrices = [
        fixed_design(model.fit, "balanced_bootstrap", [*LINK_FAMILIES], frame)
        for frame in model.counterfactuals()
    ]
    observed, both = np.where(treated[:, None], *matrices[::-1]), np.vstack(matrices)
    regression = _outcome_regression(model, observed, np.ones_like(treated))
    inside = members(estimand, treated)

    def refit(xi: Array) -> Array:
        alpha = propensity(xi, xi[:, treated] @ propensity.matrix[treated])
        weights = xi * row_weights(estimand, treated, propensity.matrix @ alpha.T).T
        totals = [
            (xi * fitted) @ inside + (weights * (model.rate - fitted)) @ (treated == arm)
            for arm, fitted in enumerate(np.split(regression(xi, both), 2, axis=1))
        ]
        return np.column_stack([*(totals / (xi @ inside)), np.zeros(len(xi))])

    refit(np.ones((1, len(treated))))
    return refit, None


def _count_unbalanced(gaps: Array, most: float, design: Propensity, estimand: str) -> int:
    count = int((gaps > MAX_GAP).sum())
    if count > most * len(gaps):
        raise _balance_error(design, estimand, None, f"in {count:,} of {len(gaps):,} draws")
    return count


def _stretch(draws: Array, jackknife: Array, contrast: str) -> tuple[Array, float]:
    """Give the draws the jackknife's SD, on the log scale for a ratio."""
    if contrast != "difference":
        stretched, stretch = _stretch(np.log(draws), np.log(jackknife), "difference")
        return np.exp(stretched), stretch
    stretch = np.sqrt(len(jackknife) - 1) * jackknife.std() / draws.std() if np.ptp(draws) else 1
    return draws.mean() + stretch * (draws - draws.mean()), float(stretch)


def _balance_error(
    design: Propensity, estimand: str, weights: Array | None, when: str
) -> BalanceError:
    """Name the propensity's columns that stay furthest apart."""
    treated, matrix = design.treated, design.fit.design.fixed(design.fit.data)
    weights = np.ones(len(treated)) if weights is None else weights
    target = matrix[members(estimand, treated)].mean(axis=0)
    means = np.array([np.average(matrix[arm], 0, weights[arm]) for arm in (treated, ~treated)])
    gaps = np.abs(means - target).max(axis=0) / np.where(np.ptp(matrix, 0), matrix.std(0), np.inf)
    names = [design.fit.design.labels[j] for j in np.argsort(-gaps) if gaps[j] >= gaps.max() / 3]
    return BalanceError(
        f"The arms cannot be balanced for the {estimand.upper()} {when}. The covariates furthest "
        f"apart are {listing(names)}. Merge rare categories, use fewer terms, or use one_step."
    )
