"""Entropic tilting: move two separate posteriors until they meet the doubly robust condition."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import softmax

from bci_helpers.core.blocks import Array, stack_blocks, sum_blocks
from bci_helpers.effect import Effect
from bci_helpers.errors import CollapseError, choose
from bci_helpers.estimators.balance import check_weights
from bci_helpers.estimators.estimands import check_request
from bci_helpers.estimators.inputs import Outcome, Propensity, generator, read_pair
from bci_helpers.estimators.standardisation import average_outcomes
from bci_helpers.models.base import Fit, LinearFit
from bci_helpers.models.sampling import effective_size, resample

GOOD_SHARE = 0.5  # effective share of the draws at which one reweighting is enough
COLLAPSED_SHARE = 0.1  # the authors' floor, used where the particles cannot be moved
STEP_SHARE = 0.85  # effective share that each SMC step keeps: about 0.4 SD of the moment
MEMORY = 0.7  # the kernel's a; the authors' 0.99 cannot renew the cloud after steps this long
MAX_STEPS = 200
DRAWS_PER_PARAMETER = 5  # fewer cannot estimate the kernel's covariance


def entropic_tilting(
    outcome: Fit,
    propensity: Fit,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    hold_propensity: bool = False,
    algorithm: str = "auto",
    seed: Any = None,
) -> Effect:
    r"""Tilt two posteriors to meet the doubly robust moment condition (Orihara et al., 2025).

    With :math:`B = n^{-1} \sum_i h_i(\alpha) \{Y_i - m_{A_i}(X_i; \beta)\}`, the tilted posterior
    is proportional to :math:`e^{\lambda B} p(\alpha \mid D)\, p(\beta \mid D)`, where
    :math:`\lambda` makes the mean of :math:`B` zero. The effect is g-computation's, under that
    posterior. If only the propensity is right, about half of the outcome model's bias stays.

    Parameters
    ----------
    outcome, propensity : Fit
        Models of the outcome and of the treatment, fitted to the same rows.
    estimand, contrast : str
        Only ``"ate"`` and ``"difference"``, which are what the moment condition protects.
    hold_propensity : bool
        Tilt the outcome model alone, with each :math:`h_i` at its posterior mean. This variant is
        ours and has no published theory. In simulations it removes the remaining bias.
    algorithm : {"auto", "importance", "smc"}
        ``"auto"`` reweights the draws once if that keeps half their effective size, and otherwise
        raises :math:`\lambda` in steps, resampling and moving the draws (SMC). The move is a
        Gaussian kernel, so SMC loses a posterior's skewness and can misjudge its spread. With few
        events, check it against ``"importance"`` on many draws, which needs a tenth of their size.
    seed : int, optional
        By default it follows from the fits' seeds.

    Returns
    -------
    Effect
        Its ``diagnostics`` hold ``algorithm``, ``lambda`` (per unit of the outcome),
        ``moment_before`` and ``moment_after`` with their Monte Carlo errors (``..._mcse``), the
        ``untilted`` effect, ``ess``, and the ``path``: lambda, moment, effect and the Kish
        effective size of the weights at each step.

    Raises
    ------
    CollapseError
        If the weights collapse and the draws cannot be moved, as BART's cannot.

    Notes
    -----
    ``ess`` covers the whole calculation: on refitting with other seeds, the effect's mean varies
    by about ``sd / sqrt(ess)`` or less. It is the fits' effective size over :math:`1 + k^2`, where
    :math:`k` adds up the steps' coefficients of variation of the weights, and is about the length
    of the tilt in SDs of :math:`B`. Holding the propensity adds the error of its mean weights.
    ``moment_before_mcse`` is the standard error over refits. ``moment_after`` is zero but for the
    last resampling, whose noise its error bounds. None includes the kernel's approximation.
    """
    model, design = read_pair(outcome, propensity)
    check_request("entropic_tilting", estimand, contrast, False)
    choose(algorithm, ["auto", "importance", "smc"], "algorithm")
    balance = check_weights(design, "ate")
    rng = generator(seed, "entropic_tilting", outcome, propensity)
    size = outcome.n_draws
    cloud = Cloud(model, design.paired(size, rng))
    moment, effects = cloud.moment(), cloud.effects()
    joint_variance = moment.var()
    if hold_propensity:
        weights = design.weights("ate")
        held = stack_blocks(lambda rows: weights(rows).mean(1), len(outcome.y), propensity.n_draws)
        cloud = Cloud(model, held)
        moment = cloud.moment()
    obstacle = 'algorithm="importance" was asked for' if algorithm == "importance" else cloud.stuck

    description = model.describe("g-computation", estimand, contrast, "sample")
    untilted = Effect.from_draws(effects, diagnostics=model.check_chains(effects), **description)
    supply = min(size, *(x.diagnostics.get("ess", size) for x in (outcome, propensity, untilted)))
    held_noise = max(joint_variance / moment.var() - 1, 0)
    diagnostics = {"untilted": untilted, **_describe("before", moment, supply / (1 + held_noise))}
    path = [(0.0, moment.mean(), float(size), effects.mean())]
    share = COLLAPSED_SHARE if obstacle else GOOD_SHARE if algorithm == "auto" else STEP_SHARE
    while True:
        step, solved = _step(moment, share)
        if not solved and (obstacle or len(path) > MAX_STEPS):
            raise CollapseError(
                "The tilt's weights collapse before they meet the moment condition, and SMC cannot "
                f"help: {obstacle or f'{MAX_STEPS} steps were not enough'}. Use one_step, which "
                "needs no reweighting."
            )
        if not solved and share != STEP_SHARE:
            share = STEP_SHARE
            continue
        weights_now = softmax(step * moment)
        ess = effective_size(weights_now)
        path.append((path[-1][0] + step, weights_now @ moment, ess, weights_now @ effects))
        if solved:
            break
        cloud = cloud.moved(weights_now, rng)
        moment, effects = cloud.moment(), cloud.effects()

    chosen = resample(weights_now, size, rng)
    steps = pd.DataFrame(path, columns=["lambda", "moment", "ess", "effect"])
    length = np.sqrt(np.maximum(size / steps["ess"] - 1, 0)).sum()
    diagnostics |= {
        "algorithm": "smc" if share == STEP_SHARE else "importance",
        "lambda": float(path[-1][0]),
        **_describe("after", moment[chosen], ess),
        "ess": float(supply / (1 + length**2 + held_noise)),
        "path": steps,
    }
    description["method"] = "entropic tilting" + ", propensity held" * hold_propensity
    return Effect.from_draws(
        effects[chosen], diagnostics=diagnostics, balance=balance, **description
    )


@dataclass(frozen=True, eq=False)
class Cloud:
    """Paired draws of the outcome model and the propensity, or the latter's fixed weights."""

    outcome: Outcome
    propensity: Any  # a Propensity, or an array of weights

    @property
    def fits(self) -> list[Any]:
        return [part.fit for part in (self.outcome, self.propensity) if hasattr(part, "fit")]

    @property
    def stuck(self) -> str | None:
        """Why the particles cannot be moved, if they cannot."""
        if not all(isinstance(fit, LinearFit) for fit in self.fits):
            return "BART has no coefficients to move"
        needed = DRAWS_PER_PARAMETER * sum(fit.theta.shape[1] for fit in self.fits)
        return f"it needs {needed:,} draws or more" if self.outcome.fit.n_draws < needed else None

    def moment(self) -> Array:
        """Return B for each particle."""
        fit, rate = self.outcome.fit, self.outcome.rate
        sign = np.where(self.outcome.arms.treated, 1, -1) / len(rate)
        if not isinstance(self.propensity, Propensity):
            signed = sign * self.propensity
            return signed @ rate - fit.total(fit.data, signed[None])[0]
        mean, weights = fit.mean(fit.data), self.propensity.weights("ate")

        def block(rows: slice) -> Array:
            terms = mean(rows)
            np.subtract(rate[rows, None], terms, out=terms)
            return sign[rows] @ np.multiply(terms, weights(rows), out=terms)

        return sum_blocks(block, len(rate), fit.n_draws)

    def effects(self) -> Array:
        """Return the ATE for each particle."""
        control, treated = average_outcomes(self.outcome, np.ones(len(self.outcome.rate), bool))
        return treated - control

    def moved(self, weights: Array, rng: np.random.Generator) -> "Cloud":
        """Resample the particles and move them by the kernel."""
        theta = kernel_move(np.hstack([fit.theta for fit in self.fits]), weights, rng)
        pieces = np.split(theta, [self.fits[0].theta.shape[1]], axis=1)
        parts = [self.outcome, self.propensity]
        for position, fit in enumerate(self.fits):
            parts[position] = replace(parts[position], fit=replace(fit, theta=pieces[position]))
        return Cloud(*parts)


def kernel_move(theta: Array, weights: Array, rng: np.random.Generator) -> Array:
    """Resample, then move θ to aθ + (1 − a)·mean + N(0, (1 − a²)·covariance).

    The particles move in mirrored pairs, and are given the weighted mean and covariance exactly,
    so that the noise of resampling and moving does not build up over the steps.
    """
    mean = weights @ theta
    # θ − mean = standard @ root, where `standard` has unit weighted covariance.
    root = np.linalg.qr((theta - mean) * np.sqrt(weights)[:, None], "r")
    root *= np.sign(np.diag(root))[:, None]
    standard = (theta - mean) @ np.linalg.pinv(root)
    moved = MEMORY * standard[resample(weights, (len(theta) + 1) // 2, rng)]
    moved += np.sqrt(1 - MEMORY**2) * rng.standard_normal(moved.shape)
    moved = np.vstack([moved, -moved])[: len(theta)]
    moved -= moved.mean(axis=0)
    return mean + moved @ np.linalg.solve(np.linalg.cholesky(moved.T @ moved / len(moved)).T, root)


def _step(moment: Array, share: float) -> tuple[float, bool]:
    """Return the step in λ that zeroes the mean moment, or the longest that keeps ``share``."""
    scale = -np.sign(moment.mean()) * moment.std()
    if scale == 0:
        return 0.0, not moment.any()
    standard = moment / scale  # free of units, with a negative mean

    def mean_moment(step: float) -> float:
        return softmax(step * standard) @ standard

    def spare(step: float) -> float:
        return effective_size(softmax(step * standard)) / len(standard) - share

    longest = brentq(spare, 0, 50.0) if spare(50.0) < 0 else 50.0
    solved = mean_moment(longest) >= 0
    return (brentq(mean_moment, 0, longest) if solved else longest) / scale, bool(solved)


def _describe(when: str, moment: Array, ess: float) -> dict[str, float]:
    return {
        f"moment_{when}": float(moment.mean()),
        f"moment_{when}_mcse": float(moment.std() / np.sqrt(ess)),
    }
