"""Posteriors of fixed-effect models without a Markov chain.

Coefficients are drawn from a Student-t around the mode, and any dispersions from curves near their
posteriors; importance sampling then corrects both. A Gaussian model with one σ needs no
correction: given σ its posterior is exactly normal, and σ's own marginal is a curve.
"""

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.errors import ConvergenceError
from bci_helpers.models.dispersion import Approximation, Curve, prior_density
from bci_helpers.models.glm import GLM
from bci_helpers.models.sampling import Sample, effective_size, resample, smooth_weights

MAX_PARETO_K = 0.7
MIN_EFFECTIVE_SHARE = 0.6  # of the draws asked for
MIN_PROPOSALS = 1000  # fewer cannot estimate the tail shape k
ROUNDS = (1, 2, 4, 12)  # proposals in each attempt, as multiples of the first
LAST_ROUND, LAST_ROUND_CELLS = 36, 10_000_000  # a further attempt, if it fits in 80 MB an array


def obstacle(model: GLM) -> str | None:
    """Say why this engine cannot sample the model, or return None if it can."""
    if model.groups:
        return "the model has group-level effects"
    if model.other_priors:
        return f"a coefficient has a {model.other_priors[0][1].name} prior"
    for part in model.parts:
        if part.is_free and prior_density(part.prior) is None:
            return f"{model.family.dispersion} has a {part.prior.name} prior"
    return None


def sample(model: GLM, draws: int, rng: np.random.Generator) -> Sample:
    """Draw from the posterior, or raise `ConvergenceError` if the correction is unreliable."""
    if model.family.conjugate and len(model.parts) == 1:
        return _sample_exactly(model, draws, rng)
    near = Approximation(model)
    size = len(near.mode)
    # The proposal's centre and covariance, in the units in which the approximation is N(0, I).
    centre, covariance = _skew_shift(model, near), np.eye(size)
    freedom = 10.0 + 5 * size  # a t's radius strays further from a normal's as dimension grows
    first = max(draws, MIN_PROPOSALS)
    needed = MIN_EFFECTIVE_SHARE * first
    for multiple in (*ROUNDS, LAST_ROUND):
        count = multiple * first
        noise = rng.standard_normal((count, size))
        noise *= np.sqrt(freedom / rng.chisquare(freedom, (count, 1)))
        log_t = -(freedom + size) / 2 * np.log1p(np.vecdot(noise, noise) / freedom)
        noise = centre + noise @ np.linalg.cholesky(covariance).T
        theta, dispersions, log_rest = near.draw(noise, rng)
        log_ratio = model.log_posterior(theta, dispersions) - log_t - log_rest
        for number in near.free:
            log_ratio += prior_density(model.parts[number].prior)(np.log(dispersions[number]))
        weights, pareto_k = smooth_weights(log_ratio)
        ess = effective_size(weights)
        if pareto_k < MAX_PARETO_K and ess >= needed:
            chosen = resample(weights, draws, rng)
            repeats = np.bincount(chosen).astype(float)
            checks = {"pareto_k": pareto_k, "ess": effective_size(repeats), "proposals": count}
            auxiliary = {
                part.name: np.broadcast_to(values, count)[chosen]
                for part, values in zip(model.parts, dispersions, strict=True)
                if part.name
            }
            return Sample(theta[chosen], auxiliary, checks)
        within_reach = ess > needed / 5 and LAST_ROUND * first * size <= LAST_ROUND_CELLS
        if not ess > 10 or (multiple == ROUNDS[-1] and not within_reach):
            break
        # Try again with heavier tails, trusting the weighted moments as far as their size allows.
        trust = ess / (ess + 10 * size)
        centre = centre + ess / (ess + 2 * size) * (weights @ noise - centre)
        covariance = (1 - trust) * covariance + trust * np.cov(noise.T, aweights=weights)
        freedom = max(freedom / 2, 5.0, size)
        for number, curve in near.curves.items():
            near.curves[number] = curve.mixed(np.log(dispersions[number]), weights, 0.8 * trust)
    raise ConvergenceError(
        f"importance sampling is unreliable (Pareto k {pareto_k:.2f}, effective size {ess:,.0f})"
    )


def _skew_shift(model: GLM, near: Approximation) -> Array:
    """Approximate the posterior mean minus its mode from the log likelihood's third derivative."""
    pulls = [
        model.family.skew(part.rows, near.mode, dispersion, near.root)
        for part, dispersion in zip(model.parts, near.dispersions, strict=True)
    ]
    return np.sum(pulls, axis=0) @ near.root


def _sample_exactly(model: GLM, draws: int, rng: np.random.Generator) -> Sample:
    (part,), prior = model.parts, model.prior
    matrix, y, weights = part.rows.matrix, part.rows.y, part.rows.weights
    rows, size = weights.sum(), matrix.shape[1]
    least_squares = (weights * y) @ matrix / rows
    residual = weights @ (y - matrix @ least_squares) ** 2
    # Z'WZ = nI, so along the prior's principal axes the coefficients are independent given σ.
    left, stiffness, axes = np.linalg.svd(prior.root, full_matrices=False)
    misfit = left.T @ (prior.centre - prior.root @ least_squares)

    def log_marginal(log_sigma: Array) -> Array:
        sigma = np.exp(log_sigma)
        spread = 1 + np.outer(sigma**2 / rows, stiffness**2)
        return (
            prior_density(part.prior)(log_sigma)
            - (rows - size) * log_sigma
            - residual / (2 * sigma**2)
            - (np.log(spread) + misfit**2 / spread).sum(axis=1) / 2
        )

    if part.is_free:
        curve = Curve.of(log_marginal, np.log(model.unit), 1000)
        sigma = np.exp(curve.quantile(rng.random(draws)))
    else:
        sigma = np.full(draws, float(part.prior))
    precision = rows / sigma[:, None] ** 2 + stiffness**2
    noise = rng.standard_normal((draws, size)) @ axes.T  # so the choice of axes changes no draw
    shift = stiffness * misfit / precision + noise / np.sqrt(precision)
    return Sample(least_squares + shift @ axes, {part.name: sigma}, {"ess": float(draws)})
