"""Entropic tilting: move two separate posteriors until they meet the doubly robust condition."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from bci_helpers.assemble import Call
from bci_helpers.core.blocks import Array, stack_blocks, sum_blocks
from bci_helpers.core.overlap import check_collapse, check_overlap, measure_balance
from bci_helpers.core.question import Estimand
from bci_helpers.core.study import Study
from bci_helpers.designs import nuisances
from bci_helpers.designs.analysis import Analysis
from bci_helpers.effect import Effect
from bci_helpers.errors import CollapseError, choose
from bci_helpers.estimators.inputs import TreatmentModel, apply, measure_information, require_fit
from bci_helpers.estimators.particles import find_shift, kernel_move, next_step
from bci_helpers.estimators.standardisation import average_outcomes, standardise
from bci_helpers.models.base import Fit, LinearFit
from bci_helpers.models.sampling import effective_size, resample

GOOD_SHARE = 0.5  # effective share of the draws at which one reweighting is enough
COLLAPSED_SHARE = 0.1  # the authors' floor, used where the particles cannot be moved
STEP_SHARE = 0.85  # effective share that each SMC step keeps: about 0.4 SD of the moment
MAX_STEPS = 200
DRAWS_PER_PARAMETER = 5  # fewer cannot estimate the kernel's covariance
MAX_KURTOSIS = 12  # a normal's is 3; far above that, a few draws would set a shift's direction


def entropic_tilting(
    outcome: Fit,
    propensity: Fit,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    hold_propensity: bool = False,
    algorithm: str = "auto",
    stabilise: bool = True,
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
    algorithm : {"auto", "importance", "smc", "shift"}
        ``"auto"`` reweights the draws once if that keeps half their effective size. Otherwise it
        uses SMC for regressions, and the shift where BART has to move.

        - ``"importance"`` only reweights, and needs a tenth of the draws' size to survive.
        - ``"smc"`` raises :math:`\lambda` in steps, resampling and moving the coefficients. The
          move is a Gaussian kernel, so SMC loses a posterior's skewness and can misjudge its
          spread. With few events, check it against ``"importance"`` on many draws.
        - ``"shift"`` moves every draw's linear predictor by :math:`\lambda` times its posterior
          covariance with :math:`B`. This approximation is ours, and the result's ``method`` names
          it. It is exact for a normal posterior and a linear :math:`B`, and needs no coefficients.
          In our tests, a long tilt of both models fell about 3% short.
    stabilise : bool
        For a risk, count or cost, count the Jeffreys prior in each arm's part of :math:`B`,
        as `one_step` does. This repair is ours. Without it, the tilt drives an arm with no events
        to a risk of zero. False, and any other outcome, gives the published condition.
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
        If the weights collapse and the draws cannot be moved: there are too few, or a few
        extreme propensity scores dominate :math:`B`.
    ConvergenceError
        If BART's chains disagree about the untilted effect.

    Notes
    -----
    ``ess`` covers the whole calculation: on refitting with other seeds, the effect's mean varies
    by about ``sd / sqrt(ess)`` or less. It is the fits' effective size over :math:`1 + k^2`, where
    :math:`k` adds up the steps' coefficients of variation of the weights, and is about the length
    of the tilt in SDs of :math:`B`. Holding the propensity adds the error of its mean weights.
    ``moment_before_mcse`` is the standard error over refits. ``moment_after`` is zero but for the
    last resampling, whose noise its error bounds. None includes the error of the kernel or of the
    shift as an approximation.

    Examples
    --------
    >>> nets = bci.load("mosquito_nets")
    >>> confounders = "income + health + temperature"
    >>> propensity = bci.fit(f"net ~ {confounders}", nets, seed=1)
    >>> line = bci.fit(f"malaria_risk ~ net + {confounders}", nets, seed=1)
    >>> bci.entropic_tilting(line, propensity).prob_below(-10.5)

    BART is tilted in the same way, even when it lacks two confounders and has far to go:

    >>> trees = bci.fit("malaria_risk ~ net + temperature", nets, engine="bart", draws=800, seed=1)
    >>> tilted = bci.entropic_tilting(trees, propensity, hold_propensity=True)
    >>> bci.compare({"before": tilted.diagnostics["untilted"], "after": tilted})
    """
    choose(algorithm, ["auto", "importance", "smc", "shift"], "algorithm")
    require_fit(outcome, "outcome")
    require_fit(propensity, "propensity")
    return apply(
        "entropic_tilting",
        partial(tilt, hold_propensity=hold_propensity, algorithm=algorithm, stabilise=stabilise),
        outcome,
        propensity,
        estimand=estimand,
        contrast=contrast,
        population=population,
        seed=seed,
    )


@dataclass(frozen=True, eq=False)
class Cloud:
    """The particles: draws of the outcome model, each with its own weights for the rows.

    The weights come from a paired draw of the propensity or, if that is held, from one array.
    """

    study: Study
    estimand: Estimand
    outcome: Fit
    propensity: TreatmentModel | Array
    expected_time: Array  # rows × arms
    prior: float  # what the arms' Jeffreys priors add to B

    @property
    def fits(self) -> list[Any]:
        """The fits whose draws are tilted."""
        if isinstance(self.propensity, TreatmentModel):
            return [self.outcome, self.propensity.fit]
        return [self.outcome]

    @property
    def has_trees(self) -> bool:
        """Whether a fit that is tilted has no coefficients."""
        return not all(isinstance(fit, LinearFit) for fit in self.fits)

    @property
    def obstacle(self) -> str | None:
        """Why SMC cannot move the particles, if it cannot."""
        if self.has_trees:
            return 'BART has no coefficients to move, so leave algorithm="auto" to shift its draws'
        needed = DRAWS_PER_PARAMETER * sum(fit.theta.shape[1] for fit in self.fits)
        return f"it needs {needed:,} draws or more" if self.outcome.n_draws < needed else None

    def moment(self) -> Array:
        """Return B, the mean signed and weighted residual, for each particle."""
        study, data = self.study, self.outcome.problem.data
        sign = ([-1, 1] / self.expected_time.sum(axis=0))[study.arm.values]
        signed_y, signed_time = sign * study.y, sign * study.time
        if not isinstance(self.propensity, TreatmentModel):
            expected = self.outcome.total(data, (signed_time * self.propensity)[None])[0]
            return self.prior + signed_y @ self.propensity - expected
        mean, weights = self.outcome.mean(data), self.propensity.weights(self.estimand)

        def block(rows: slice) -> Array:
            weight = weights(rows)
            observed = signed_y[rows] @ weight
            return observed - signed_time[rows] @ np.multiply(weight, mean(rows), out=weight)

        return self.prior + sum_blocks(block, len(study), self.outcome.n_draws)

    def means(self) -> Array:
        """Return each particle's g-computation of the two arms' means, over the rows at hand."""
        sample = replace(self.estimand, population=False)
        return average_outcomes(self.study, sample, self.outcome, self.expected_time)

    def moved(self, weights: Array, rng: np.random.Generator) -> "Cloud":
        """Resample the particles and move them by the kernel."""
        fits = self.fits
        theta = kernel_move(np.hstack([fit.theta for fit in fits]), weights, rng)
        parts = np.split(theta, [fits[0].theta.shape[1]], axis=1)
        return self._with([replace(fit, theta=own) for fit, own in zip(fits, parts, strict=False)])

    def shifted(self, combination: Array) -> "Cloud":
        """Add the same combination of the particles to each of them."""

        def shift(fit: Any) -> Fit:
            if isinstance(fit, LinearFit):
                return replace(fit, theta=fit.theta + combination @ fit.theta)
            return fit.shifted(combination)

        return self._with([shift(fit) for fit in self.fits])

    def _with(self, fits: list[Fit]) -> "Cloud":
        propensity = self.propensity
        if isinstance(propensity, TreatmentModel):
            propensity = replace(propensity, fit=fits[1])
        return replace(self, outcome=fits[0], propensity=propensity)


class Step(NamedTuple):
    """The weighted particles at one value of λ."""

    tilt: float
    moment: float
    ess: float
    effect: float


class Tilted(NamedTuple):
    """The particles, each one's moment and arms' means, and how they came to be where they are."""

    cloud: Cloud
    moment: Array
    means: Array
    path: list[Step]
    length: float = 0.0  # of the path, in SDs of the moment
    chosen: Array | slice = slice(None)  # the particles that make an equally weighted sample


def tilt(
    study: Study,
    estimand: Estimand,
    outcome: Fit,
    propensity_fit: Fit,
    hold_propensity: bool = False,
    algorithm: str = "auto",
    stabilise: bool = True,
) -> Analysis:
    """Raise λ, in one step or several, until the weighted mean of the moment is zero."""
    propensity = TreatmentModel(propensity_fit, study.arm.values)
    central = propensity.central()
    check_overlap(study, estimand, central, propensity.fit.overfits)
    central_weights = estimand.held_weights(study.arm.values, central)
    check_collapse(study, estimand, central_weights)
    plug_in = standardise(study, replace(estimand, population=False), outcome)
    untilted = Call(lambda _: [[plug_in]], keys=[]).answer([study])

    rng, size = study.bootstrap.stream("tilt"), outcome.n_draws
    stabilise = stabilise and study.scale != "identity"
    prior = _prior_moment(study, estimand, central_weights) if stabilise else 0.0
    cloud = Cloud(
        study,
        estimand,
        outcome,
        propensity.paired(size, rng),
        nuisances.expected_time(study),
        prior,
    )
    moment = joint_moment = cloud.moment()
    if hold_propensity:
        drawn = propensity.weights(estimand)
        held = stack_blocks(lambda rows: drawn(rows).mean(1), len(study), propensity.fit.n_draws)
        cloud = replace(cloud, propensity=held)
        moment = cloud.moment()
    means = np.asarray(plug_in.means)

    algorithm, share = _choose_algorithm(algorithm, cloud, moment)
    start = Tilted(cloud, moment, means, [Step(0.0, moment.mean(), size, untilted.mean)])
    end = _shift(start) if algorithm == "shift" else _reweight(start, share, rng)
    means, path = end.means, end.path
    if estimand.population:
        means = average_outcomes(study, estimand, end.cloud.outcome, cloud.expected_time)

    # The Monte Carlo error: see the notes of `entropic_tilting`.
    supply = min(
        size, *(x.diagnostics.get("ess", size) for x in (outcome, propensity.fit, untilted))
    )
    held_noise = max(joint_moment.var() / moment.var() - 1, 0)
    diagnostics = {
        "untilted": untilted,
        "algorithm": algorithm,
        "lambda": float(path[-1].tilt),
        **_describe("before", moment, supply / (1 + held_noise)),
        **_describe("after", end.moment[end.chosen], path[-1].ess),
        "ess": float(supply / (1 + end.length**2 + held_noise)),
        "path": pd.DataFrame(np.array(path), columns=["lambda", "moment", "ess", "effect"]),
    }
    method = "stabilised " * stabilise + "entropic tilting" + " by a shift" * (algorithm == "shift")
    return Analysis(
        study,
        estimand,
        means[end.chosen],
        method + ", propensity held" * hold_propensity,
        balance=measure_balance(study, estimand, central, central_weights),
        diagnostics=diagnostics,
        check=lambda draws: {},
    )


def _reweight(start: Tilted, share: float, rng: np.random.Generator) -> Tilted:
    """Reweight in steps that each keep ``share`` of the particles, moving them in between."""
    cloud, moment, means, path = start.cloud, start.moment, start.means, [*start.path]
    while True:
        step, solved = next_step(moment, share)
        weights = softmax(step * moment)
        effect = weights @ _effects(means)
        path.append(Step(path[-1].tilt + step, weights @ moment, effective_size(weights), effect))
        if solved:
            break
        if len(path) > MAX_STEPS:
            raise _collapse("SMC", f"{MAX_STEPS} steps were not enough")
        cloud = cloud.moved(weights, rng)
        moment, means = cloud.moment(), cloud.means()
    size = len(moment)
    length = sum(np.sqrt(max(size / each.ess - 1, 0)) for each in path)
    return Tilted(cloud, moment, means, path, length, resample(weights, size, rng))


def _shift(start: Tilted) -> Tilted:
    """Move all the particles together, so that none is lost."""
    shift = find_shift(start.moment, lambda combination: start.cloud.shifted(combination).moment())
    if shift is None:
        raise _collapse("a shift", "the moment is too curved for it to settle")
    cloud = start.cloud.shifted(shift.combination)
    means = cloud.means()
    step = Step(shift.tilt, shift.moment.mean(), len(means), _effects(means).mean())
    length = abs(shift.tilt) * shift.moment.std()
    return Tilted(cloud, shift.moment, means, [*start.path, step], length)


def _effects(means: Array) -> Array:
    return means[:, 0, 1] - means[:, 0, 0]


def _prior_moment(study: Study, estimand: Estimand, weights: Array) -> float:
    """Return how far the Jeffreys prior in each arm moves the difference in weighted means."""
    means = study.by_cell(weights * study.y) / study.by_cell(weights * study.time)
    information = measure_information(study, estimand, weights, means[0, study.arm.values])
    half_event = information.prior_moment(1) / 2
    control, treated = (half_event * (1 - 2 * means if study.scale == "logit" else 1))[0]
    return treated - control


def _choose_algorithm(asked: str, cloud: Cloud, moment: Array) -> tuple[str, float]:
    """Return the algorithm to run, and the effective share that each of its steps must keep."""
    if asked == "shift" or (asked == "auto" and cloud.has_trees):
        mover, obstacle = "shift", _shift_obstacle(moment)
    elif asked == "importance":
        mover, obstacle = "smc", 'algorithm="importance" was asked for'
    else:
        mover, obstacle = "smc", cloud.obstacle
    if obstacle is not None:
        if not next_step(moment, COLLAPSED_SHARE)[1]:
            raise _collapse("SMC" if mover == "smc" else "a shift", obstacle)
        return "importance", COLLAPSED_SHARE
    if asked == "auto" and next_step(moment, GOOD_SHARE)[1]:
        return "importance", GOOD_SHARE
    return mover, STEP_SHARE


def _shift_obstacle(moment: Array) -> str | None:
    """Say why the moment is too far from normal for a shift to stand for the tilt, if it is."""
    if np.ptp(moment) == 0:
        return "the draws all have the same moment"
    standard = (moment - moment.mean()) / moment.std()
    if np.mean(standard**4) > MAX_KURTOSIS:
        return "a few draws of the weights dominate the moment, which hold_propensity=True avoids"
    return None


def _collapse(remedy: str, reason: str) -> CollapseError:
    return CollapseError(
        f"The tilt's weights collapse before they meet the moment condition, and {remedy} cannot "
        f"help: {reason}. Use one_step, which needs no reweighting."
    )


def _describe(when: str, moment: Array, ess: float) -> dict[str, float]:
    return {
        f"moment_{when}": float(moment.mean()),
        f"moment_{when}_mcse": float(moment.std() / np.sqrt(ess)),
    }
