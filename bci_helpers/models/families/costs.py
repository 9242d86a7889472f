"""Families for costs: skewed positive amounts, with or without zeros."""

from typing import Any

import numpy as np
from scipy.special import gammaln

from bci_helpers.core.blocks import Array
from bci_helpers.models.families.base import Family, SimpleFamily
from bci_helpers.models.priors import NormalPrior, Prior, PriorBuilder
from bci_helpers.models.rows import Rows

SHAPE_PRIOR = Prior("LogNormal", {"mu": 0.0, "sigma": 1.0})
SEVERITY_SLOPE = 0.5  # prior SD of the change in a claim's log size per SD of a predictor


class Gamma(SimpleFamily):
    """Positive amounts with mean μ = exposure × exp(η) and variance μ² / α."""

    link, dispersion = "log", "alpha"
    guards_tails, variance_power = True, 2.0

    def check(self, y: Array) -> str | None:
        hint = '. For costs with zeros, use family="hurdle_gamma"' if y.min() == 0 else ""
        return None if y.min() > 0 else f"positive values, but {{name}} holds {y.min():g}{hint}"

    def log_likelihood(self, rows: Rows, theta: Array, dispersion: Any) -> Array:
        def misfit(part: Rows) -> Array:
            return _misfit(part, np.log(part.y / part.exposure)[:, None] - part.matrix @ theta)

        return _gamma_log_likelihood(rows, rows.total(misfit, theta.shape[1]), dispersion)

    def slopes(self, y: Array, exposure: Array, eta: Array, dispersion: Any) -> tuple[Array, Array]:
        ratio = y / exposure * np.exp(-eta)
        return dispersion * (ratio - 1), dispersion * ratio

    def pymc_logp(self, rows: Rows, eta: Any, extra: Any, dispersion: Any) -> Any:
        import pymc as pm

        mean = rows.exposure * pm.math.exp(eta)
        return pm.logp(pm.Gamma.dist(dispersion, dispersion / mean), rows.y)

    def dispersion_prior(self, rows: Rows) -> Prior:
        return SHAPE_PRIOR

    def held_dispersion(self, rows: Rows, theta: Array, spare: float) -> float | None:
        log_ratio = np.log(rows.y / rows.exposure) - rows.matrix @ theta
        return _shape_for_heavy_tails(rows, log_ratio, spare)


class HurdleGamma(Family):
    """Costs that are often zero, with mean exposure × exp(η) over the zeros and the rest together.

    A second linear predictor is the log severity, or cost per claim. The expected number of claims
    is then m = mean / severity, and a cost is positive with the Poisson chance 1 − exp(−m). A
    positive cost is gamma, with the mean that makes the overall mean right.
    """

    link, dispersion, extra = "log", "alpha", "severity"
    guards_tails, variance_power = True, 1.5

    def check(self, y: Array) -> str | None:
        if y.min() > 0:
            return 'some zeros, but {name} has none. Use family="gamma"'
        return None if y.min() == 0 else f"zero or positive values, but {{name}} holds {y.min():g}"

    def log_likelihood(self, rows: Rows, theta: Array, dispersion: Any) -> Array:
        def block(part: Rows) -> Array:
            zeros, paid = part[part.y == 0], part[part.y > 0]
            log_chance, log_ratio = _positive_part(paid, theta)
            whether = paid.weights @ log_chance - zeros.weights @ _claims(zeros, theta)
            return whether + _gamma_log_likelihood(paid, _misfit(paid, log_ratio), dispersion)

        return rows.total(block, theta.shape[1])

    def score(self, rows: Rows, theta: Array, dispersion: Any) -> Array:
        zeros, paid = rows[rows.y == 0], rows[rows.y > 0]
        claims = _claims(paid, theta)
        in_mean = dispersion * np.expm1(_positive_part(paid, theta)[1])
        in_claims = (1 - in_mean) * claims / np.expm1(claims)
        by_mean = (paid.matrix.T * paid.weights) @ in_mean
        by_claims = (paid.matrix.T * paid.weights) @ in_claims
        by_claims -= (zeros.matrix.T * zeros.weights) @ _claims(zeros, theta)
        return np.vstack([by_mean + by_claims, -by_claims])

    def pymc_logp(self, rows: Rows, eta: Any, extra: Any, dispersion: Any) -> Any:
        import pymc as pm

        log_mean = eta + np.log(rows.exposure)
        claims = pm.math.exp(log_mean - pm.math.dot(rows.matrix, extra))
        log_chance = pm.math.log1mexp(-claims)
        amount = pm.Gamma.dist(dispersion, dispersion * pm.math.exp(log_chance - log_mean))
        positive = log_chance + pm.logp(amount, np.where(rows.y > 0, rows.y, rows.y.max() or 1))
        return pm.math.switch(rows.y > 0, positive, -claims)

    def start(self, rows: Rows, constant: Array, size: int) -> Array:
        return np.append(self.level(rows) * constant, _log_severity(rows) * constant)

    def normal_prior(self, rows: Rows, builder: PriorBuilder) -> NormalPrior:
        severity = builder.default(_log_severity(rows), SEVERITY_SLOPE)
        chosen = builder.chosen("severity", builder.to_raw)
        return builder.for_mean(self.level(rows)).beside(chosen or severity)

    def half_events(self, rows: Rows) -> dict[float, Array]:
        return {rows.average(rows.y) / rows.average(rows.y > 0): rows.y > 0}

    def dispersion_prior(self, rows: Rows) -> Prior:
        return SHAPE_PRIOR

    def held_dispersion(self, rows: Rows, theta: Array, spare: float) -> float | None:
        paid = rows[rows.y > 0]
        return _shape_for_heavy_tails(paid, _positive_part(paid, theta[:, None])[1][:, 0], spare)


def _log_severity(rows: Rows) -> float:
    """Return the log cost per claim in a model with no predictors."""
    claims = -np.log(rows.average(rows.y == 0))
    return np.log(rows.average(rows.y) / claims)


def _claims(rows: Rows, theta: Array) -> Array:
    """Return the expected number of claims, which is the mean over the severity."""
    mean, severity = np.split(theta, 2)
    return rows.exposure[:, None] * np.exp(np.clip(rows.matrix @ (mean - severity), -300, 300))


def _positive_part(paid: Rows, theta: Array) -> tuple[Array, Array]:
    """Return the log chance of a positive cost, and the log of each cost over its mean if so."""
    log_chance = np.log(-np.expm1(-_claims(paid, theta)))
    eta = paid.matrix @ theta[: len(theta) // 2]
    return log_chance, np.log(paid.y / paid.exposure)[:, None] - eta + log_chance


def _misfit(rows: Rows, log_ratio: Array) -> Array:
    """Return half the gamma deviance, given the log of each amount over its mean."""
    return rows.weights @ (np.exp(log_ratio) - 1 - log_ratio)


def _gamma_log_likelihood(rows: Rows, misfit: Array, shape: Any) -> Array:
    return rows.weights.sum() * (shape * (np.log(shape) - 1) - gammaln(shape)) - shape * misfit


def _shape_for_heavy_tails(rows: Rows, log_ratio: Array, spare: float) -> float | None:
    """Return the shape that matches the amounts' variance, if that is clearly over a gamma's.

    The likelihood learns the shape from the amounts' logs. With a heavier tail, such as a
    lognormal's, that shape understates the variance, and with it the uncertainty of the mean.
    ``spare`` is the share of the degrees of freedom that the coefficients leave.
    """
    size = rows.weights.sum()
    if size < 5 or spare <= 0 or (misfit := float(_misfit(rows, log_ratio)) / size) < 1e-12:
        return None
    likeliest = (3 - misfit + np.sqrt((misfit - 3) ** 2 + 24 * misfit)) / (12 * misfit)
    variance = rows.average(np.expm1(log_ratio) ** 2)
    standard_error = np.sqrt((2 / likeliest + 0.5) / size)  # of their product, for a true gamma
    return spare / variance if likeliest * variance > 1 + 2 * standard_error else None
