"""Inverse probability of treatment weighting: frequentist, and averaged over designs."""

from dataclasses import replace
from typing import Any

import numpy as np

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array, Block, sum_blocks
from bci_helpers.effect import Effect
from bci_helpers.errors import choose
from bci_helpers.estimators.balance import check_weights
from bci_helpers.estimators.estimands import check_request, row_weights, take_contrast
from bci_helpers.estimators.inputs import fixed_design, generator, read_propensity
from bci_helpers.models.base import Fit
from bci_helpers.models.families import FAMILIES, expit
from bci_helpers.models.newton import minimise

STANDARD_ERRORS = ("m_estimation", "sandwich", "least_squares")


def iptw(
    propensity: Fit,
    outcome: str,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    se: str = "m_estimation",
    exposure: str | None = None,
) -> Effect:
    r"""Compare the arms' weighted mean outcomes, with a maximum-likelihood propensity.

    For the ATE, :math:`\hat\mu_1 = \sum A_i Y_i / e_i \,/ \sum A_i / e_i`, and likewise
    :math:`\hat\mu_0` with :math:`1 - e_i`. The result is frequentist: it has no draws.

    Parameters
    ----------
    propensity : Fit
        A fixed-effect logistic model of the treatment. Only its formula and rows are used.
    outcome : str
        The outcome's column in the propensity's table.
    estimand : {"ate", "att", "atc", "ato"}
        The population to which both arms are weighted.
    contrast : {"difference", "ratio", "odds_ratio"}
        How to compare the weighted means.
    se : {"m_estimation", "sandwich", "least_squares"}
        M-estimation allows for having fitted the propensity. The sandwich takes the weights as
        known. Least squares mistakes them for precisions, and is here to reproduce others' work.
        All three are in ``diagnostics``.
    exposure : str, optional
        A column of time at risk, by which each row's outcome is divided.

    Raises
    ------
    OverlapError, CollapseError
        If the arms overlap too little, or a few rows carry an arm's weight.
    """
    choose(se, STANDARD_ERRORS, "standard error")
    model = read_propensity(propensity)
    y, description = _read_outcome(propensity, outcome, exposure)
    check_request("iptw", estimand, contrast, tables.is_binary(y))
    matrix, treated = fixed_design(propensity, "iptw", ["logit"]), model.treated
    size = matrix.shape[1]
    (alpha,), (information,) = minimise(
        matrix,
        FAMILIES["bernoulli"].cumulant,
        np.ones((1, len(y))),
        treated @ matrix,
        np.zeros((size, size)),
        np.zeros(size),
    )
    eta = matrix @ alpha
    balance = check_weights(replace(model, log_odds=eta), estimand)
    weights = balance.weights
    means, variances = weighted_means(y, treated, lambda rows: weights[rows, None], 1)
    estimate = float(take_contrast(contrast, *means)[0])

    # The delta method: the contrast's derivative in each arm's mean.
    means = means[:, 0]
    slopes = {"difference": np.ones(2), "ratio": means, "odds_ratio": means * (1 - means)}[contrast]
    gradient = np.array([-1, 1]) / slopes * (1 if contrast == "difference" else estimate)
    arm = treated.astype(int)
    pull = (gradient / np.bincount(arm, weights))[arm] * (y - means[arm])
    # Each row also moves the fitted propensity, and so every weight. A complex step gives dw/dη.
    weight_slope = row_weights(estimand, treated, eta[:, None] + 1e-20j)[:, 0].imag * 1e20
    response = np.linalg.lstsq(information, (pull * weight_slope) @ matrix)[0]
    errors = {
        "m_estimation": np.linalg.norm(
            pull * weights + (treated - expit(eta)) * (matrix @ response)
        ),
        "sandwich": np.linalg.norm(pull * weights),
        "least_squares": np.sqrt(gradient**2 @ variances[:, 0]),
    }
    return Effect(
        mean=estimate,
        sd=float(errors[se]),
        draws=None,
        estimand=estimand,
        contrast=contrast,
        method="IPTW",
        kind="frequentist",
        diagnostics={f"se_{name}": float(value) for name, value in errors.items()},
        balance=balance,
        **description,
    )


def liao_zigler(
    propensity: Fit,
    outcome: str,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    exposure: str | None = None,
    seed: Any = None,
) -> Effect:
    r"""Average a weighted regression over the propensity's posterior (Liao & Zigler, 2020).

    Each propensity draw gives weights, a weighted least-squares estimate :math:`\hat\Delta_k` and
    its standard error :math:`s_k`. Rubin's rules pool them: ``mean`` is the mean estimate and
    ``sd`` is :math:`\sqrt{\operatorname{mean}(s_k^2) + \operatorname{var}(\hat\Delta_k)}`.
    ``draws`` holds one draw from each weighted outcome posterior, under a flat prior.

    The pooled SD is not the estimator's sampling error, and can be far above or below it.

    Parameters
    ----------
    propensity : Fit
        A model of the treatment.
    outcome, estimand, exposure
        As for `iptw`.
    contrast : {"difference"}
        The outcome step is a linear regression, so there are no ratios.
    seed : int, optional
        By default it follows from the fit's seed.

    Returns
    -------
    Effect
        Its ``diagnostics`` hold ``within_sd``, ``between_sd`` and ``mean_se``, and the arrays
        ``estimates`` and ``standard_errors``.
    """
    model = read_propensity(propensity)
    y, description = _read_outcome(propensity, outcome, exposure)
    check_request("liao_zigler", estimand, contrast, False)
    balance = check_weights(model, estimand)
    means, variances = weighted_means(y, model.treated, model.weights(estimand), propensity.n_draws)
    estimates, errors = means[1] - means[0], np.sqrt(variances.sum(axis=0))
    within, between = np.mean(errors**2), estimates.var(ddof=1)
    noise = generator(seed, "liao_zigler", propensity).standard_t(len(y) - 2, len(errors))
    return Effect(
        mean=float(estimates.mean()),
        sd=float(np.sqrt(within + between)),
        draws=estimates + errors * noise,
        estimand=estimand,
        contrast=contrast,
        method="Liao-Zigler",
        kind="quasi-posterior",
        diagnostics={
            "within_sd": float(np.sqrt(within)),
            "between_sd": float(np.sqrt(between)),
            "mean_se": float(errors.mean()),
            "estimates": estimates,
            "standard_errors": errors,
        },
        balance=balance,
        **description,
    )


def weighted_means(y: Array, treated: Array, weights: Block, draws: int) -> tuple[Array, Array]:
    """Regress y on the arms by weighted least squares, for every draw of the weights.

    Returns each arm's mean and its least-squares variance, both as arms × draws.
    """
    centred = y - y.mean()
    powers = np.array([arm * centred**power for power in range(3) for arm in (~treated, treated)])
    sums = sum_blocks(lambda rows: powers[:, rows] @ weights(rows), len(y), draws)
    total, first, second = sums.reshape(3, 2, draws)
    residual_variance = np.maximum((second - first**2 / total).sum(axis=0), 0) / (len(y) - 2)
    return y.mean() + first / total, residual_variance / total


def _read_outcome(fit: Fit, name: str, exposure: str | None) -> tuple[Array, dict[str, Any]]:
    """Return the outcome per unit of exposure, and the fields that describe its effect."""
    tables.check_roles(fit.predictors, treatment=fit.response, outcome=name)
    y = tables.read_numbers(tables.column(fit.table, name), "outcome")
    return y / tables.read_exposure(fit.table, exposure), {
        "averages_over": "population",
        "treatment": fit.response,
        "outcome": name,
        "exposure": exposure,
        "rows": len(y),
    }
