"""Entropic tilting: move two separate posteriors until they meet the doubly robust condition."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from scipy.special import softmax

from bci_helpers.core.blocks import Array, stack_blocks, sum_blocks
from bci_helpers.core.estimand import Estimand
from bci_helpers.core.seeds import entropy
from bci_helpers.core.study import Study
from bci_helpers.diagnostics.balance import check_collapse, measure
from bci_helpers.diagnostics.overlap import check_overlap
from bci_helpers.effect import Effect
from bci_helpers.errors import CollapseError, choose
from bci_helpers.estimators.findings import Draws, Finding, to_effects
from bci_helpers.estimators.inputs import Propensity, read_request, require_fit
from bci_helpers.estimators.particles import kernel_move, next_step
from bci_helpers.estimators.standardisation import average_outcomes, standardise
from bci_helpers.models.base import Fit, LinearFit
from bci_helpers.models.sampling import effective_size, resample

GOOD_SHARE = 0.5  # effective share of the draws at which one reweighting is enough
COLLAPSED_SHARE = 0.1  # the authors' floor, used where the particles cannot be moved
STEP_SHARE = 0.85  # effective share that each SMC step keeps: about 0.4 SD of the moment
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
    population: bool = False,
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
    population : bool
        Also allow for having sampled the covariates, as in `g_computation`.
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
    choose(algorithm, ["auto", "importance", "smc"], "algorithm")
    require_fit(outcome, "outcome")
    require_fit(propensity, "propensity")
    question = {"estimand": estimand, "contrast": contrast, "population": population}
    request = read_request("entropic_tilting", outcome, propensity, **question)
    study, seeds = request.study, entropy(seed, "entropic_tilting", outcome, propensity)
    model = Propensity(propensity, study.arm.values)
    finding = tilt(study, request.estimands[0], outcome, model, seeds, hold_propensity, algorithm)
    return cast(Effect, to_effects(study, [finding], one_arm=True))


@dataclass(frozen=True, eq=False)
class Cloud:
    """The particles: draws of the outcome model, each with its own weights for the rows.

    The weights come from a paired draw of the propensity or, if that is held, from one array.
    """

    study: Study
    estimand: Estimand
    outcome: Fit
    propensity: Propensity | Array

    @property
    def fits(self) -> list[Any]:
        """The fits whose draws are tilted."""
        if isinstance(self.propensity, Propensity):
            return [self.outcome, self.propensity.fit]
        return [self.outcome]

    @property
    def obstacle(self) -> str | None:
        """Why the particles cannot be moved, if they cannot."""
        if not all(isinstance(fit, LinearFit) for fit in self.fits):
            return "BART has no coefficients to move"
        needed = DRAWS_PER_PARAMETER * sum(fit.theta.shape[1] for fit in self.fits)
        return f"it needs {needed:,} draws or more" if self.outcome.n_draws < needed else None

    def moment(self) -> Array:
        """Return B, the mean signed and weighted residual, for each particle."""
        study, data = self.study, self.outcome.problem.data
        sign = np.where(study.arm.values, 1, -1) / len(study)
        signed_y, signed_time = sign * study.y, sign * study.time
        if not isinstance(self.propensity, Propensity):
            expected = self.outcome.total(data, (signed_time * self.propensity)[None])[0]
            return signed_y @ self.propensity - expected
        mean, weights = self.outcome.mean(data), self.propensity.weights(self.estimand)

        def block(rows: slice) -> Array:
            weight = weights(rows)
            observed = signed_y[rows] @ weight
            return observed - signed_time[rows] @ np.multiply(weight, mean(rows), out=weight)

        return sum_blocks(block, len(study), self.outcome.n_draws)

    def means(self) -> Array:
        """Return each particle's g-computation of the two arms' means, over the rows at hand."""
        return average_outcomes(self.study, replace(self.estimand, population=False), self.outcome)

    def moved(self, weights: Array, rng: np.random.Generator) -> "Cloud":
        """Resample the particles and move them by the kernel."""
        fits = self.fits
        theta = kernel_move(np.hstack([fit.theta for fit in fits]), weights, rng)
        beta, alpha = np.split(theta, [fits[0].theta.shape[1]], axis=1)
        propensity = self.propensity
        if isinstance(propensity, Propensity):
            propensity = replace(propensity, fit=replace(fits[1], theta=alpha))
        return replace(self, outcome=replace(fits[0], theta=beta), propensity=propensity)


class Step(NamedTuple):
    """The weighted particles at one value of λ."""

    tilt: float
    moment: float
    ess: float
    effect: float


def tilt(
    study: Study,
    estimand: Estimand,
    outcome: Fit,
    propensity: Propensity,
    seed: Any,
    hold_propensity: bool = False,
    algorithm: str = "auto",
) -> Finding:
    """Raise λ, in one step or several, until the weighted mean of the moment is zero."""
    central = propensity.central()
    check_overlap(study, estimand, central, propensity.fit.overfits)
    central_weights = estimand.held_weights(study.arm.values, central)
    check_collapse(study, estimand, central_weights)
    plug_in = standardise(study, replace(estimand, population=False), outcome, seed)
    untilted = cast(Effect, to_effects(study, [plug_in], one_arm=True))

    rng, size = np.random.default_rng(seed), outcome.n_draws
    cloud = Cloud(study, estimand, outcome, propensity.paired(size, rng))
    moment = joint_moment = cloud.moment()
    if hold_propensity:
        drawn = propensity.weights(estimand)
        held = stack_blocks(lambda rows: drawn(rows).mean(1), len(study), propensity.fit.n_draws)
        cloud = replace(cloud, propensity=held)
        moment = cloud.moment()
    first_moment, means = moment, cast(Draws, plug_in.means).values

    algorithm, share = _choose_algorithm(algorithm, cloud, moment)
    path = [Step(0.0, moment.mean(), size, untilted.mean)]
    while True:
        step, solved = next_step(moment, share)
        weights = softmax(step * moment)
        effect = weights @ (means[:, 0, 1] - means[:, 0, 0])
        path.append(Step(path[-1].tilt + step, weights @ moment, effective_size(weights), effect))
        if solved:
            break
        if len(path) > MAX_STEPS:
            raise _collapse(f"{MAX_STEPS} steps were not enough")
        cloud = cloud.moved(weights, rng)
        moment, means = cloud.moment(), cloud.means()

    chosen = resample(weights, size, rng)
    if estimand.population:
        means = average_outcomes(study, estimand, cloud.outcome, rng)

    # The Monte Carlo error: see the notes of `entropic_tilting`.
    supply = min(
        size, *(x.diagnostics.get("ess", size) for x in (outcome, propensity.fit, untilted))
    )
    held_noise = max(joint_moment.var() / first_moment.var() - 1, 0)
    length = sum(np.sqrt(max(size / each.ess - 1, 0)) for each in path)
    diagnostics = {
        "untilted": untilted,
        "algorithm": algorithm,
        "lambda": float(path[-1].tilt),
        **_describe("before", first_moment, supply / (1 + held_noise)),
        **_describe("after", moment[chosen], path[-1].ess),
        "ess": float(supply / (1 + length**2 + held_noise)),
        "path": pd.DataFrame(np.array(path), columns=["lambda", "moment", "ess", "effect"]),
    }
    return Finding(
        estimand,
        Draws(means[chosen], lambda draws: {}),
        "entropic tilting" + ", propensity held" * hold_propensity,
        balance=measure(study, estimand, central, central_weights),
        diagnostics=diagnostics,
    )


def _choose_algorithm(asked: str, cloud: Cloud, moment: Array) -> tuple[str, float]:
    """Return the algorithm to run, and the effective share that each of its steps must keep."""
    obstacle = 'algorithm="importance" was asked for' if asked == "importance" else cloud.obstacle
    if obstacle is not None:
        if not next_step(moment, COLLAPSED_SHARE)[1]:
            raise _collapse(obstacle)
        return "importance", COLLAPSED_SHARE
    if asked == "auto" and next_step(moment, GOOD_SHARE)[1]:
        return "importance", GOOD_SHARE
    return "smc", STEP_SHARE


def _collapse(reason: str) -> CollapseError:
    return CollapseError(
        "The tilt's weights collapse before they meet the moment condition, and SMC cannot "
        f"help: {reason}. Use one_step, which needs no reweighting."
    )


def _describe(when: str, moment: Array, ess: float) -> dict[str, float]:
    return {
        f"moment_{when}": float(moment.mean()),
        f"moment_{when}_mcse": float(moment.std() / np.sqrt(ess)),
    }
