"""The one-step posterior correction, which makes any pair of posteriors doubly robust."""

from math import ceil
from typing import Any

import numpy as np

from bci_helpers.core.blocks import Array, bootstrap_weights, sum_blocks
from bci_helpers.effect import Effect
from bci_helpers.estimators.balance import check_weights
from bci_helpers.estimators.estimands import check_request, members, take_contrast
from bci_helpers.estimators.inputs import generator, read_pair
from bci_helpers.models.base import Fit

MIN_DRAWS = 4000  # a shorter posterior is reused under fresh bootstrap weights


def one_step(
    outcome: Fit,
    propensity: Fit,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    hold_propensity: bool = False,
    seed: Any = None,
) -> Effect:
    r"""Correct each posterior draw by its influence function (Yiu et al., 2025).

    With flat Dirichlet weights :math:`\xi`, a draw of the ATE is

    .. math:: \sum_i \xi_i \{m_1(X_i) - m_0(X_i) + h_i (Y_i - m_{A_i}(X_i))\},
        \qquad h_i = A_i / e_i - (1 - A_i) / (1 - e_i).

    Nothing is refitted, so it suits BART. If one of two parametric models is wrong, the result is
    centred but too wide.

    Parameters
    ----------
    outcome, propensity : Fit
        Models of the outcome and of the treatment, fitted to the same rows.
    estimand : {"ate", "att", "atc", "ato"}
        Whom to average over. The propensity defines the ATO, which therefore needs it to be right.
    contrast : {"difference", "ratio", "odds_ratio"}
        How to compare the corrected means of the two arms.
    hold_propensity : bool
        Use the propensity's central estimate in every draw. This variant is ours. It removes the
        noise that an uncertain propensity adds to the weights.
    seed : int, optional
        By default it follows from the fits' seeds.

    Raises
    ------
    OverlapError, CollapseError
        If the arms overlap too little, or a few rows carry an arm's weight.
    ConvergenceError
        If BART's chains disagree about the effect.
    """
    model, design = read_pair(outcome, propensity)
    check_request("one_step", estimand, contrast, model.binary)
    balance = check_weights(design, estimand)
    rng = generator(seed, "one_step", outcome, propensity)
    size, treated, rate = outcome.n_draws, design.treated, model.rate
    repeats = ceil(MIN_DRAWS / size)
    means = [outcome.mean(frame) for frame in model.counterfactuals()]
    drawn_weights = None if hold_propensity else design.paired(size, rng).weights(estimand)
    bootstrap = bootstrap_weights(rng, size * repeats)
    inside = members(estimand, treated)[:, None].astype(float)

    def block(rows: slice) -> Array:
        weights = balance.weights[rows, None] if drawn_weights is None else drawn_weights(rows)
        share = weights**2 if estimand == "ato" else inside[rows]  # (A − e)² for the ATO
        xi = bootstrap(rows).reshape(-1, repeats, size)
        terms = []
        for arm, mean in enumerate(means):
            fitted, observed = mean(rows), treated[rows] == arm
            corrected = share * fitted
            corrected[observed] += weights[observed] * (rate[rows, None] - fitted)[observed]
            terms.append(corrected)
        terms.append(np.broadcast_to(share, terms[0].shape))
        return np.array([np.einsum("irs,is->rs", xi, term).T.ravel() for term in terms])

    sums = sum_blocks(block, len(rate), size * max(1, repeats // 4))
    draws = take_contrast(contrast, *sums[:2] / sums[2])
    method = "one-step correction" + ", propensity held" * hold_propensity
    return Effect.from_draws(
        draws,
        diagnostics=model.check_chains(draws),
        balance=balance,
        **model.describe(method, estimand, contrast, "population"),
    )
