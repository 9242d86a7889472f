"""Reading fits as an outcome model and a propensity model, and the study behind them."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array, Block
from bci_helpers.core.estimand import Estimand, read_estimands
from bci_helpers.core.limits import MAX_LEVELS
from bci_helpers.core.study import Column, Study, allows_gaps, read_study
from bci_helpers.errors import OverlapError, TableError, choose, listing
from bci_helpers.estimators.methods import check_request
from bci_helpers.learners.nuisance import with_expected_exposure
from bci_helpers.models.base import Fit, check_same_rows
from bci_helpers.models.problem import Problem


@dataclass(frozen=True, eq=False)
class Propensity:
    """A fit read as a model of the treatment."""

    fit: Fit
    arm: Array  # of each row

    @property
    def levels(self) -> list[int]:
        """The fit's own code for each arm."""
        examples = [np.argmax(self.arm == arm) for arm in range(self.arm.max() + 1)]
        return self.fit.problem.y[examples].astype(int).tolist()

    def central(self, by_chain: bool = False) -> Array:
        """Return each row's log probability of each arm, at the fit's central estimate."""
        every = self.fit.central_log_probabilities(self.fit.problem.data, by_chain)
        return every[..., self.levels]

    def weights(self, estimand: Estimand) -> Block:
        """Return blocks of each row's weight under each posterior draw."""
        data, levels = self.fit.problem.data, self.levels
        if levels == [0, 1]:
            log_odds = self.fit.log_odds(data)
            return lambda rows: estimand.weights(self.arm[rows], log_odds(rows)[None])
        log_probabilities = self.fit.log_probabilities(data)

        def block(rows: Any) -> Array:
            by_arm = np.moveaxis(log_probabilities(rows), -1, 0)[levels]
            return estimand.weights(self.arm[rows], by_arm[1:] - by_arm[0])

        return block

    def paired(self, draws: int, rng: np.random.Generator) -> "Propensity":
        """Shuffle to ``draws`` draws, independent of an outcome model's even under one seed."""
        order = np.resize(rng.permutation(self.fit.n_draws), draws)
        return replace(self, fit=self.fit.select(order))


@dataclass(frozen=True, eq=False)
class Request:
    """A study, and what is asked of it."""

    study: Study
    estimands: list[Estimand]
    one_arm: bool


def read_request(
    method: str,
    outcome: Fit | Hashable,
    treatment: Fit | Hashable,
    *,
    estimand: str,
    contrast: str,
    population: bool,
    treated: Any = None,
    control: Any = None,
    exposure: Hashable = None,
    missing: str | None = None,
    weights: Hashable = None,
    extrapolate: bool = False,
    **roles: Hashable,
) -> Request:
    """Read the study behind an outcome and a treatment, each given as a fit or as a column."""
    fits = [each for each in (outcome, treatment) if isinstance(each, Fit)]
    problems = [each.problem for each in fits]
    table = problems[0].table
    if isinstance(outcome, Fit) and isinstance(treatment, Fit):
        _check_order(outcome.problem, treatment.problem)
    if isinstance(treatment, Fit):
        arms = modelled_arms(treatment, treated, control)
    else:
        choose(treatment, problems[0].predictors, "treatment in the outcome model:")
        arms = tables.read_arms(tables.column(table, treatment), treated, control)

    if isinstance(outcome, Fit):
        problem = outcome.problem
        if isinstance(treatment, Fit):
            check_same_rows(table, treatment, [problem.response, *problem.predictors])
            choose(arms.name, problem.predictors, "treatment in the outcome model:")
        if problem.transformed and contrast != "difference":
            raise ValueError(
                f"A {contrast.replace('_', ' ')} of the means of {problem.response!r} is no ratio "
                'of outcomes. Model the outcome itself (family="gamma" suits one that is skewed). '
                "For a logged outcome, exp(difference) is the ratio of geometric means."
            )
        y = Column(problem.response, outcome_values(outcome))
        if outcome.family == "ordinal":
            if contrast != "difference":
                raise ValueError(
                    "Ordered levels have no zero, so a ratio of their means says nothing. Use a "
                    "difference, or the risk of a level or higher, from the fit's at_least."
                )
            y = replace(y, name=f"{problem.response}'s mean level, 1 to {len(problem.levels)}")
        time = Column(problem.exposure_name, problem.exposure)
    else:
        named = {} if exposure is None else {"exposure": exposure}
        tables.check_roles(problems[0].predictors, treatment=arms.name, outcome=outcome, **named)
        values = tables.column(table, outcome)
        y = Column(outcome, tables.read_numbers(values, "outcome", allows_gaps(missing)))
        time = Column(exposure, tables.read_exposure(table, exposure, y.values))

    covariates = fitted_covariates(fits, arms.name)
    if weights is None:  # those that a model was fitted with
        used = {each.weights_name for each in problems} - {None}
        if len(used) > 1:
            raise ValueError(f"The fits have different weights, {listing(used)}. Give weights=.")
        weights = next(iter(used), None)
    study = read_study(table, arms, y, covariates, time, weights=weights, **roles)
    if isinstance(outcome, Fit) and outcome.scale == "log":
        study = replace(study, scale="log")
    request = make_request(method, study, arms.chosen, estimand, contrast, population, extrapolate)
    if method == "g_computation":  # which needs no residuals
        return request
    return replace(request, study=with_expected_exposure(study))


def make_request(
    method: str,
    study: Study,
    chosen: int | None,
    estimand: str,
    contrast: str,
    population: bool,
    extrapolate: bool = False,
) -> Request:
    """Check that the method can answer the question, and that the study has the rows for it."""
    estimands = read_estimands(study, estimand, contrast, population, chosen)
    for each in estimands:
        check_request(method, study, each)
        if not extrapolate:
            study.check_arms(each.arms)
    return Request(study, estimands, one_arm=chosen is not None)


def fitted_covariates(fits: list[Fit], treatment: Hashable) -> pd.DataFrame:
    """Gather the columns, cleaned, that any of the fits has as predictors."""
    columns = {}
    for fit in fits:
        data = fit.problem.data
        for name in fit.problem.predictors:
            if name != treatment and name not in columns:
                values = data[name]
                columns[name] = values if values.dtype == float else tables.clean(values)
    return pd.DataFrame(columns, data.index, copy=False)


def outcome_values(fit: Fit) -> Array:
    """Return the outcome on the scale of the fit's mean, which numbers ordered levels from 1."""
    if fit.family == "categorical":
        raise TableError(
            f"The outcome {fit.problem.response!r} has unordered labels, and so no mean. Model "
            'whether it takes one of them, or declare an order and use family="ordinal".'
        )
    return fit.y


def counterfactuals(
    problem: Problem, study: Study, arms: tuple[int, ...], frame: pd.DataFrame | None = None
) -> list[pd.DataFrame]:
    """Return the rows (by default the fitted ones) with everyone put in each arm in turn."""
    assignment = tables.Arms(study.arm.name, study.arm.values, study.arm.labels)
    frame = problem.data if frame is None else frame
    return [assignment.assign(frame, problem.data, arm) for arm in arms]


def check_estimable(problem: Problem, study: Study, estimand: Estimand) -> None:
    """Refuse if the model cannot tell what an arm would do to some of the estimand's rows."""
    frames = counterfactuals(problem, study, estimand.arms)
    for arm, frame in zip(estimand.arms, frames, strict=True):
        unknown = problem.design.inestimable(frame) & estimand.members(study.arm.values)
        if unknown.any():
            raise OverlapError(
                f"The model cannot predict {unknown.sum():,} rows in the {study.arm_name(arm)} "
                f"arm, which has none like them{_shared_level(study, arm, unknown)}. Merge "
                "that level with another, leave its rows out, or ask for the ATT or ATC."
            )


def require_fit(fit: Any, role: str) -> None:
    """Refuse anything but a fit."""
    if not isinstance(fit, Fit):
        raise TypeError(f"The {role} must come from fit or from_bambi, not {type(fit).__name__}.")


def modelled_arms(propensity: Fit, treated: Any, control: Any) -> tables.Arms:
    """Check that a fit models a treatment, and read the arms from it."""
    problem = propensity.problem
    if propensity.family not in ("bernoulli", "categorical") or not problem.observed.all():
        raise TableError(
            f"The propensity must model a binary treatment, but {propensity.formula!r} is "
            f"{propensity.family}. If the treatment has two values other than 0 and 1, fit it "
            'with treated=; if it has more, with family="categorical".'
        )
    if treated is None and control is None and len(problem.levels) <= 2:
        return tables.Arms(problem.response, problem.y.astype(int), problem.levels or (0, 1), 1)
    return tables.read_arms(tables.column(problem.table, problem.response), treated, control)


def _check_order(outcome: Problem, propensity: Problem) -> None:
    if outcome.response in propensity.predictors:
        raise TableError(
            f"The outcome {outcome.response!r} is among the propensity's covariates. Remove it, or "
            "check the order of the arguments: the outcome model comes first."
        )


def _shared_level(study: Study, arm: int, rows: Array) -> str:
    """Name the levels, among the marked rows, of the first category that one arm lacks them in."""
    in_arm = (study.arm.values == arm) & study.observed
    for name, values in study.covariates.items():
        absent = values[rows & ~values.isin(values[in_arm])].unique()
        if len(absent) and values.nunique() <= MAX_LEVELS:
            return f" ({name!r} is {listing(absent.tolist())})"
    return ""
