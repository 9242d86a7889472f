"""Posteriors of fixed-effect models without a Markov chain.

Bernoulli and Poisson models draw from a Student-t around the mode, which importance sampling then
corrects. A Gaussian model needs no correction: given σ its posterior is exactly normal, and σ's
own marginal is a curve in one dimension.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import softmax

from bci_helpers.core.blocks import Array, sum_blocks
from bci_helpers.errors import ConvergenceError
from bci_helpers.models.base import Sample
from bci_helpers.models.families import FAMILIES
from bci_helpers.models.glm import GLM
from bci_helpers.models.sampling import effective_size, resample, smooth_weights

MAX_PARETO_K = 0.7
MIN_EFFECTIVE_SHARE = 0.6  # of the draws asked for
MIN_PROPOSALS = 1000  # fewer cannot estimate the tail shape k
ROUNDS = (1, 2, 4, 12)  # proposals in each attempt, as multiples of the first

# Log densities of σ, up to a constant, by PyMC's names for the distribution and its arguments.
SIGMA_PRIORS: dict[tuple[str, ...], Callable[..., Array]] = {
    ("Exponential", "lam"): lambda s, lam: -lam * s,
    ("Exponential", "scale"): lambda s, scale: -s / scale,
    ("HalfNormal", "sigma"): lambda s, sigma: -((s / sigma) ** 2) / 2,
    ("HalfCauchy", "beta"): lambda s, beta: -np.log1p((s / beta) ** 2),
    ("HalfStudentT", "nu", "sigma"): (
        lambda s, nu, sigma: -(nu + 1) / 2 * np.log1p((s / sigma) ** 2 / nu)
    ),
    ("Gamma", "alpha", "beta"): lambda s, alpha, beta: (alpha - 1) * np.log(s) - beta * s,
    ("InverseGamma", "alpha", "beta"): lambda s, alpha, beta: -(alpha + 1) * np.log(s) - beta / s,
}


def obstacle(model: GLM) -> str | None:
    """Say why this engine cannot sample the model, or return None if it can."""
    if model.groups:
        return "the model has group-level effects"
    if model.family == "negativebinomial":
        return "the family is negative binomial"
    if model.other_priors:
        return f"a coefficient has a {model.other_priors[0][1].name} prior"
    if hasattr(model.dispersion, "args") and _sigma_density(model.dispersion) is None:
        return f"sigma has a {model.dispersion.name} prior"
    return None


def sample(model: GLM, draws: int, rng: np.random.Generator) -> Sample:
    """Draw from the posterior, or raise `ConvergenceError` if the correction is unreliable."""
    if model.family == "gaussian":
        return _sample_gaussian(model, draws, rng)
    centre, hessian = model.mode()
    covariance = np.linalg.inv(hessian)
    centre = centre + _skew_shift(model, centre, covariance)
    size = len(centre)
    freedom = 10.0 + 5 * size  # a t's radius strays further from a normal's as dimension grows
    for multiple in ROUNDS:
        count = multiple * max(draws, MIN_PROPOSALS)
        unit = rng.standard_normal((count, size))
        unit *= np.sqrt(freedom / rng.chisquare(freedom, (count, 1)))
        log_proposal = -(freedom + size) / 2 * np.log1p(np.vecdot(unit, unit) / freedom)
        theta = centre + unit @ np.linalg.cholesky(covariance).T
        weights, pareto_k = smooth_weights(_log_posterior(model, theta) - log_proposal)
        ess = effective_size(weights)
        if pareto_k < MAX_PARETO_K and ess >= MIN_EFFECTIVE_SHARE * max(draws, MIN_PROPOSALS):
            chosen = resample(weights, draws, rng)
            repeats = np.bincount(chosen).astype(float)
            checks = {"pareto_k": pareto_k, "ess": effective_size(repeats), "proposals": count}
            return Sample(theta[chosen], {}, checks)
        if not ess > 10:
            break
        # Try again with heavier tails, trusting the weighted moments as far as their size allows.
        trust = ess / (ess + 10 * size)
        centre = centre + ess / (ess + 2 * size) * (weights @ theta - centre)
        covariance = (1 - trust) * covariance + trust * np.cov(theta.T, aweights=weights)
        freedom = max(freedom / 2, 5.0, size)
    raise ConvergenceError(
        f"importance sampling is unreliable (Pareto k {pareto_k:.2f}, effective size {ess:,.0f})"
    )


def _skew_shift(model: GLM, mode: Array, covariance: Array) -> Array:
    """Approximate the posterior mean minus its mode from the log likelihood's third derivative."""

    def block(rows: slice) -> Array:
        matrix = model.matrix[rows]
        _, mean, variance = FAMILIES[model.family].cumulant(matrix @ mode)
        third = variance * (1 - 2 * mean if model.family == "bernoulli" else model.exposure[rows])
        return (third * np.vecdot(matrix @ covariance, matrix)) @ matrix

    return -covariance @ sum_blocks(block, *model.matrix.shape) / 2


def _log_posterior(model: GLM, theta: Array) -> Array:
    columns = np.ascontiguousarray(theta.T)

    def poisson(rows: slice) -> Array:
        eta = model.matrix[rows] @ columns
        return model.exposure[rows] @ np.exp(eta, out=eta)

    def bernoulli(rows: slice) -> Array:
        # Σ log(1 + exp(∓η)) as the log of a product: one logarithm for each draw, not each cell.
        terms = (model.matrix[rows] * (1 - 2 * model.y[rows, None])) @ columns
        np.exp(terms, out=terms)
        terms += 1
        total = np.log(terms.prod(axis=0))
        overflowed = np.isinf(total)
        total[overflowed] = np.log(terms[:, overflowed]).sum(axis=0)
        return total

    if model.family == "bernoulli":
        log_likelihood = -sum_blocks(bernoulli, len(model.y), len(theta))
    else:
        expected = sum_blocks(poisson, len(model.y), len(theta))
        log_likelihood = theta @ (model.y @ model.matrix) - expected
    misfit = theta @ model.root.T - model.centre
    return log_likelihood - np.vecdot(misfit, misfit) / 2


def _sample_gaussian(model: GLM, draws: int, rng: np.random.Generator) -> Sample:
    rows, size = model.matrix.shape
    least_squares = model.y @ model.matrix / rows
    residual = np.sum((model.y - model.matrix @ least_squares) ** 2)
    # Z'Z = nI, so along the prior's principal axes the coefficients are independent given σ.
    left, stiffness, axes = np.linalg.svd(model.root, full_matrices=False)
    misfit = left.T @ (model.centre - model.root @ least_squares)

    def log_marginal(log_sigma: Array) -> Array:
        sigma = np.exp(log_sigma)
        spread = 1 + np.outer(sigma**2 / rows, stiffness**2)
        return (
            _sigma_density(model.dispersion)(sigma, **model.dispersion.args)
            - (rows - size - 1) * log_sigma
            - residual / (2 * sigma**2)
            - (np.log(spread) + misfit**2 / spread).sum(axis=1) / 2
        )

    if isinstance(model.dispersion, Real):
        sigma = np.full(draws, float(model.dispersion))
    else:
        sigma = np.exp(_sample_curve(log_marginal, np.log(model.y.std()), draws, rng))
    precision = rows / sigma[:, None] ** 2 + stiffness**2
    noise = rng.standard_normal((draws, size)) @ axes.T  # so the choice of axes changes no draw
    shift = stiffness * misfit / precision + noise / np.sqrt(precision)
    return Sample(least_squares + shift @ axes, {"sigma": sigma}, {"ess": float(draws)})


def _sample_curve(
    log_density: Callable[[Array], Array], near: float, draws: int, rng: np.random.Generator
) -> Array:
    """Invert a one-dimensional distribution function, on a grid that zooms in on its mass."""
    grid = near + np.linspace(-25, 25, 1000)
    for _ in range(2):
        height = log_density(grid)
        inside = np.flatnonzero(height > height.max() - 30)
        ends = np.clip([inside[0] - 1, inside[-1] + 1], 0, len(grid) - 1)
        grid = np.linspace(grid[ends[0]], grid[ends[1]], len(grid))
    mass = softmax(log_density((grid[1:] + grid[:-1]) / 2))
    return np.interp(rng.random(draws), np.concatenate([[0], np.cumsum(mass)]), grid)


def _sigma_density(prior: Any) -> Any:
    return None if prior.dist else SIGMA_PRIORS.get((prior.name, *sorted(prior.args)))
