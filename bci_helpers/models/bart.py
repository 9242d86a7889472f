"""The BART engine: Bayesian additive regression trees around a smooth additive regression.

Trees alone spend their data imitating straight lines with steps. Here a penalised spline in each
column carries the smooth part, and the trees find the thresholds and interactions that it misses.
"""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array, Block, stack_blocks
from bci_helpers.core.progress import progress_bar
from bci_helpers.errors import ConvergenceError, TableError, check_size, choose
from bci_helpers.models.additive import fit_additive
from bci_helpers.models.bart_features import Features
from bci_helpers.models.base import Fit, both_levels, check_same_rows
from bci_helpers.models.families import FAMILIES
from bci_helpers.models.families.base import Family
from bci_helpers.models.families.links import log_odds
from bci_helpers.models.forest import Forests, Sampler, predict_trees
from bci_helpers.models.problem import Problem
from bci_helpers.models.rows import Rows
from bci_helpers.models.sampling import diagnose_chains

MAX_ROWS = 1_000_000
MAX_CHAIN_ERROR = 0.2  # in posterior SDs; with four chains, about an R-hat of 1.1
MAX_EFFECT_RHAT = 1.5
PILOT_STEPS = 6
PILOT_DEPTH = 3  # how far below the overall log rate the pilot may go: with no events, −∞
KNEE = 0.25  # the share of the pilot's rate below which a mean bends away from zero


@dataclass(frozen=True, eq=False)
class Pilot:
    """A smooth fit of the log rate, around which BART's model of a count or cost is linearised.

    With η₀ the pilot's log rate, BART fits the working response η₀ + rate / exp(η₀) − 1, as one
    step of fitting a log-link regression does. Undoing that gives E[Y | x] / E[exposure | x],
    whether or not the pilot is right.
    """

    coefficients: Array
    bounds: tuple[float, float]

    @classmethod
    def learn(cls, smooth: Array, groups: Array, rows: Rows, family: Family) -> "Pilot":
        """Fit by iteratively reweighted ridge regression, in steps of limited size."""
        level = family.level(rows)
        pilot = cls(np.zeros(len(groups)), (level, level))
        for _ in range(PILOT_STEPS):
            y, weights = pilot.working_response(smooth, rows, family)
            coefficients = fit_additive(smooth, groups, y - level, False, weights)[0]
            coefficients[0] += level
            top = np.clip((smooth @ coefficients).max(), level, pilot.bounds[1] + 1)
            pilot = cls(coefficients, (level - PILOT_DEPTH, top))
        return pilot

    def log_rate(self, smooth: Array) -> Array:
        return np.clip(smooth @ self.coefficients, *self.bounds)

    def working_response(self, smooth: Array, rows: Rows, family: Family) -> tuple[Array, Array]:
        """Return the working response and its weights."""
        log_rate = self.log_rate(smooth)
        precision = rows.exposure * np.exp((2 - family.variance_power) * log_rate)
        return log_rate + rows.y / rows.exposure / np.exp(log_rate) - 1, _weights(rows, precision)

    def rate(self, smooth: Array, eta: Array) -> Array:
        """Turn fitted working responses into rates, which a smooth bend keeps above zero."""
        log_rate = self.log_rate(smooth)[:, None]
        ratio = 1 + eta - log_rate
        low = ratio < KNEE
        ratio[low] = KNEE**2 / (2 * KNEE - ratio[low])
        return np.exp(log_rate) * ratio


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BartFit(Fit):
    """A `Fit` whose draws are forests. It has no coefficients to report."""

    features: Features
    forests: Forests
    smooth: Array  # draws × coefficients
    order: Array  # the stored draws that this fit uses
    origin: float
    unit: float
    pilot: Pilot | None
    fitted_score: Array | None  # a probit's mean linear predictor, as table rows × chains
    shift: Array | None = None  # a combination of the stored draws that is added to each of them

    overfits: ClassVar[bool] = True

    @property
    def description(self) -> str:
        if self.family == "bernoulli":
            return "bernoulli family"
        if self.pilot is not None:
            return "normal working model of a positive rate"
        return (
            "normal working model of the level" if self.family == "ordinal" else "gaussian family"
        )

    @property
    def n_draws(self) -> int:
        return len(self.order)

    @property
    def coefficients(self) -> pd.DataFrame:
        """Raise an error that says what to use instead, since trees have no coefficients."""
        raise AttributeError(  # which leaves hasattr working
            "A BART fit has no coefficients, so no summary() or to_arviz() either. Use predict() "
            "for draws of the mean, or pass the fit to an estimator and summarise the effect."
        )

    def _predict(self, columns: Array) -> tuple[Array, Array]:
        """Return these rows' smooth basis, and their linear predictor as rows × draws."""
        smooth = self.features.smooth(columns)
        eta = smooth @ self.smooth.T
        if len(columns):
            eta += predict_trees(self.forests, self.features.ranks(columns))
        if self.shift is not None:
            eta += (eta @ self.shift)[:, None]
        return smooth, self.origin + self.unit * eta[:, self.order]

    def mean(self, frame: pd.DataFrame) -> Block:
        columns = self.features.columns(frame)

        def block(rows: Any) -> Array:
            smooth, eta = self._predict(columns[rows])
            if self.pilot is not None:
                return self.pilot.rate(smooth, eta)
            if self.family == "ordinal":
                return np.clip(eta, 1, len(self.problem.levels))
            return ndtr(eta) if self.family == "bernoulli" else eta

        return block

    def log_odds(self, frame: pd.DataFrame) -> Block:
        self._require_binary()
        columns = self.features.columns(frame)
        return lambda rows: log_odds(self._predict(columns[rows])[1], "probit")

    def central_log_probabilities(self, frame: pd.DataFrame, by_chain: bool = False) -> Array:
        eta = self._chain_means(frame)
        return both_levels(log_odds(eta if by_chain else eta.mean(axis=1), "probit"))

    def _chain_means(self, frame: pd.DataFrame) -> Array:
        self._require_binary()
        names, data = list(self.problem.predictors), self.problem.data
        stored = self.fitted_score
        if stored is not None and len(frame) == len(data) and frame[names].equals(data[names]):
            return stored if stored.shape[1] == self.chains else stored.mean(axis=1, keepdims=True)
        columns = self.features.columns(frame)

        def block(rows: Any) -> Array:
            eta = self._predict(columns[rows])[1]
            return eta.reshape(len(eta), self.chains, -1).mean(axis=2)

        return stack_blocks(block, len(frame), self.n_draws)

    def select(self, draws: Array) -> Self:
        return replace(self, order=self.order[draws], chains=1)

    def shifted(self, combination: Array) -> Self:
        """Add a combination of the draws, whose weights sum to zero, to each linear predictor.

        A weighted sum of forests is a forest, so the result still predicts any row in any arm.
        """
        shift = np.bincount(self.order, combination, len(self.smooth))
        if self.shift is not None:
            shift += self.shift
        return replace(self, shift=shift, fitted_score=None)

    def check(self, draws: Array) -> dict[str, float]:
        """Judge convergence on the effect itself: trees have no parameters to compare.

        Chains of trees can stay in different modes for any practical length. Pooling them carries
        that disagreement into the interval, so what must be small is the error of the pooled
        mean, measured from the spread of the chains' own means.
        """
        if np.ptp(draws) == 0:
            return {"rhat": 1.0, "ess": float(len(draws)), "mcse": 0.0}
        checks = diagnose_chains(draws, self.chains)
        means = [chain.mean() for chain in np.array_split(draws, max(self.chains, 2))]
        checks["mcse"] = float(np.std(means, ddof=1) / np.sqrt(len(means)))
        if checks["mcse"] > MAX_CHAIN_ERROR * draws.std() or checks["rhat"] > MAX_EFFECT_RHAT:
            raise ConvergenceError(
                f"BART's chains disagree about the effect (R-hat {checks['rhat']:.2f}). Fit again "
                "with more draws."
            )
        return checks


def fit_bart(
    shared: dict[str, Any], rows: Rows, propensity: Fit | None, draws: int, rng: np.random.Generator
) -> BartFit:
    """Sample a probit model for a binary response, and otherwise a normal one."""
    problem, family = shared["problem"], FAMILIES[shared["family"]]
    _check(problem, shared["family"], propensity)
    if propensity is not None:
        problem = _with_predictors_of(propensity, problem)
    features = Features.learn(problem, rows.index, propensity)
    check_size(len(problem.data), len(features.groups))
    columns, binary = features.columns(problem.data)[rows.index], shared["family"] == "bernoulli"

    def target(features: Features) -> tuple[Array, Array, Pilot | None]:
        if family.link != "log":
            return rows.y + (shared["family"] == "ordinal"), rows.weights, None
        smooth = features.smooth(columns)
        pilot = Pilot.learn(smooth, features.groups, rows, family)
        return *pilot.working_response(smooth, rows, family), pilot

    y, weights, pilot = target(features)
    origin = 0.0 if binary else np.average(y, weights=weights)
    unit = 1.0 if binary else np.sqrt(np.average((y - origin) ** 2, weights=weights)) or 1.0
    screened = features.with_products(columns, (y - origin) / unit, weights, binary)
    if screened is not features:
        features, (y, weights, pilot) = screened, target(screened)
    ranks, basis = features.ranks(columns), features.smooth(columns)
    sampler = Sampler(ranks, basis, features.groups, (y - origin) / unit, weights, binary)

    # A chain of trees explores slowly, so a longer run gets more chains as well as longer ones.
    chains = 4 if draws < 800 else 8 if draws < 3200 else 16
    per_chain = ceil(draws / chains)
    stores_score = binary and len(y) == len(problem.data)  # saves predicting a propensity again
    smooth, totals = [], np.zeros((chains, len(y) if stores_score else 0))
    with progress_bar(chains * per_chain, "BART") as bar:
        for total, stream in zip(totals, rng.spawn(chains), strict=True):
            for coefficients, fitted in sampler.chain(per_chain, stream):
                smooth.append(coefficients)
                total += fitted[: len(total)]
                bar.update()
    return BartFit(
        **shared | {"problem": problem},
        engine="bart",
        diagnostics={"trees": sampler.forests.num_trees, "chains": chains},
        chains=chains,
        features=features,
        forests=sampler.forests,
        smooth=np.array(smooth),
        order=np.arange(len(smooth)),
        origin=origin,
        unit=unit,
        pilot=pilot,
        fitted_score=totals.T / per_chain if stores_score else None,
    )


def _weights(rows: Rows, precision: Array) -> Array:
    """Multiply the rows' weights by their precisions, keeping the total."""
    return rows.weights * precision / rows.average(precision)


def _check(problem: Problem, family: str, propensity: Fit | None) -> None:
    if family == "categorical":
        raise ValueError('engine="bart" cannot model three or more unordered levels. Use "auto".')
    if problem.design.groups:
        raise ValueError('engine="bart" takes no group-level terms: list the column plainly.')
    if len(problem.data) > MAX_ROWS:
        raise TableError(
            f"BART's limit is {MAX_ROWS:,} rows, and the table has {len(problem.y):,}."
        )
    if propensity is not None:
        choose(propensity.problem.response, problem.predictors, "treatment in the outcome model:")
        tables.check_roles(propensity.problem.predictors, outcome=problem.response)
        check_same_rows(problem.table, propensity, [])


def _with_predictors_of(propensity: Fit, problem: Problem) -> Problem:
    """Add the propensity's predictors, on which the outcome now depends through its score."""
    more = [name for name in propensity.problem.predictors if name not in problem.predictors]
    data = problem.data.copy(deep=False)
    for name in more:
        data[name] = propensity.problem.data[name]
    return replace(problem, data=data, predictors=(*problem.predictors, *more))
