"""Reading fits as an outcome model and a propensity, and checking that they belong together."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array, Block
from bci_helpers.errors import ConvergenceError, TableError, choose
from bci_helpers.estimators.estimands import row_weights
from bci_helpers.models.base import Fit, LinearFit, check_same_rows
from bci_helpers.models.design import independent_columns, invert
from bci_helpers.models.families import log_odds
from bci_helpers.models.sampling import diagnose_chains

MAX_CHAIN_ERROR = 0.2  # in posterior SDs; with four chains, about an R-hat of 1.1
MAX_EFFECT_RHAT = 1.5


@dataclass(frozen=True, eq=False)
class Propensity:
    """A fit read as a model of treatment, with its central log odds for each row."""

    fit: Fit
    treated: Array
    log_odds: Array

    @property
    def covariates(self) -> pd.DataFrame:
        return self.fit.data[list(self.fit.predictors)]

    def weights(self, estimand: str) -> Block:
        """Return blocks of each row's weight under each posterior draw."""
        eta, link = self.fit.linear_predictor(self.fit.data), self.fit.link
        return lambda rows: row_weights(estimand, self.treated[rows], log_odds(eta(rows), link))

    def paired(self, draws: int, rng: np.random.Generator) -> "Propensity":
        """Shuffle to ``draws`` draws, independent of an outcome model's even under one seed."""
        order = np.resize(rng.permutation(self.fit.n_draws), draws)
        return replace(self, fit=self.fit.select(order))


@dataclass(frozen=True, eq=False)
class Outcome:
    """A fit read as a model of the outcome, with the treatment among its predictors."""

    fit: Fit
    arms: tables.Arms

    @property
    def rate(self) -> Array:
        """The observed outcome per unit of exposure."""
        return self.fit.y / self.fit.exposure

    @property
    def binary(self) -> bool:
        return self.fit.exposure_name is None and tables.is_binary(self.fit.y)

    def counterfactuals(self, frame: pd.DataFrame | None = None) -> list[pd.DataFrame]:
        """Return the rows (by default the fitted ones) all untreated, then all treated."""
        frame = self.fit.data if frame is None else frame
        return [self.arms.assign(frame, self.fit.data, arm) for arm in (0, 1)]

    def describe(self, method: str, estimand: str, contrast: str, over: str) -> dict[str, Any]:
        """Return the fields by which an `Effect` says what it is."""
        return {
            "method": method,
            "estimand": estimand,
            "contrast": contrast,
            "averages_over": over,
            "treatment": self.arms.name,
            "outcome": self.fit.response,
            "exposure": self.fit.exposure_name,
            "rows": len(self.fit.y),
        }

    def check_chains(self, draws: Array) -> dict[str, float]:
        """Judge BART's convergence on the effect itself: trees have no parameters to compare.

        Chains of trees can stay in different modes for any practical length. Pooling them carries
        that disagreement into the interval, so what must be small is the error of the pooled
        mean, measured from the spread of the chains' own means.
        """
        if self.fit.engine != "bart" or np.ptp(draws) == 0:
            return {}
        checks = diagnose_chains(draws, self.fit.chains)
        means = draws.reshape(self.fit.chains, -1).mean(axis=1)
        checks["mcse"] = float(means.std(ddof=1) / np.sqrt(len(means)))
        if checks["mcse"] > MAX_CHAIN_ERROR * draws.std() or checks["rhat"] > MAX_EFFECT_RHAT:
            raise ConvergenceError(
                f"BART's chains disagree about the effect (R-hat {checks['rhat']:.2f}). Fit again "
                "with more draws."
            )
        return checks


def read_propensity(fit: Fit) -> Propensity:
    """Check that a fit models a binary treatment."""
    if _require_fit(fit, "propensity").family != "bernoulli":
        raise TableError(
            f"The propensity must model a binary treatment, but {fit.formula!r} is {fit.family}. "
            "If the treatment has two values other than 0 and 1, fit it with treated=."
        )
    return Propensity(fit, fit.y == 1, log_odds(fit.score(fit.data), fit.link))


def read_outcome(fit: Fit, treatment: str, treated: Any = None) -> Outcome:
    """Check that a fit has a binary treatment among its predictors."""
    choose(treatment, _require_fit(fit, "outcome").predictors, "treatment in the outcome model:")
    return Outcome(fit, tables.read_arms(fit.data[treatment], treated))


def read_pair(outcome: Fit, propensity: Fit) -> tuple[Outcome, Propensity]:
    """Check that two fits describe the same study, row for row."""
    if (
        _require_fit(outcome, "outcome").response
        in _require_fit(propensity, "propensity").predictors
    ):
        raise TableError(
            f"The outcome {outcome.response!r} is among the propensity's covariates. Remove it, or "
            "check the order of the arguments: the outcome model comes first."
        )
    model = read_propensity(propensity)
    check_same_rows(outcome.table, propensity, [outcome.response, *outcome.predictors])
    return read_outcome(outcome, propensity.response, propensity.treated), model


def fixed_design(
    fit: Fit, method: str, links: list[str], frame: pd.DataFrame | None = None
) -> Array:
    """Return a design for a method that refits the model: the fitted rows' is orthogonal."""
    if not isinstance(fit, LinearFit) or fit.design.group or fit.link not in links:
        raise ValueError(
            f"{method} refits its models, so {fit.formula!r} must be a fixed-effect regression "
            f"with the link {' or '.join(links)}, not BART or a group-level model. Use one_step."
        )
    matrix = fit.design.fixed(fit.data)
    keep, triangle = independent_columns(matrix, "Intercept" in fit.design.common)
    return (matrix if frame is None else fit.design.fixed(frame))[:, keep] @ invert(triangle)


def generator(seed: Any, method: str, *fits: Fit) -> np.random.Generator:
    """Seed an estimator from ``seed``, or else from its fits, apart from the fits' own streams."""
    entropy = (
        [fit.entropy for fit in fits]
        if seed is None
        else [seed, *(fit.fingerprint for fit in fits)]
    )
    return np.random.default_rng([*entropy, zlib.crc32(method.encode())])


def _require_fit(fit: Any, role: str) -> Fit:
    if not isinstance(fit, Fit):
        raise TypeError(f"The {role} must come from fit or from_bambi, not {type(fit).__name__}.")
    return fit
