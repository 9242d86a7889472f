"""The models that `estimate` builds from the names of columns, and a record of what each used."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.analysis.prepare import Prepared, as_column
from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.study import are_counts, is_skewed
from bci_helpers.errors import choose
from bci_helpers.estimators.inputs import Propensity
from bci_helpers.estimators.survival import Survival
from bci_helpers.learners.basis import capped
from bci_helpers.learners.stack import Chances, Outcomes
from bci_helpers.models.base import Fit
from bci_helpers.models.families import FAMILIES
from bci_helpers.models.fitting import fit_problem
from bci_helpers.models.problem import Problem, column_problem, read_problem

EVENTS_PER_SLOPE = 10  # the usual rule for a logistic regression
WITH_SPREAD = ("gaussian", "negativebinomial", "gamma", "hurdle_gamma")


class Used(NamedTuple):
    """What one model was, in words, and the covariates that it saw."""

    description: str
    covariates: Sequence[Any]
    shares: dict[str, float] | None = None  # of a stack's learners


class Learnt(NamedTuple):
    """What the default learnt in one run, from which conditional effects and curves follow."""

    models: "Models"
    followed: Array  # each row's weight for dropout
    chances: Chances | None = None
    outcomes: Outcomes | None = None
    survival: Survival | None = None
    dose_terms: tuple[Array, Array] | None = None  # the dose and the outcome, less their means


class Models:
    """Reads the user's formula for a model where there is one, and otherwise builds the model."""

    def __init__(
        self, rows: Prepared, contrast: str, engine: str, draws: int, rng: np.random.Generator
    ) -> None:
        self.rows, self.study, self.listed = rows, rows.study, rows.listed
        self.formulas, self.engine, self.draws, self.rng = rows.formulas, engine, draws, rng
        self.family = rows.family or self._suitable_family(contrast)
        self.seed = int(rng.integers(2**63))  # one set of bootstrap weights for every estimand
        self.used: dict[str, Used] = {}
        self.learnt: Learnt | None = None

    @property
    def covariates(self) -> pd.DataFrame:
        """The columns for a model that has no formula."""
        return self.study.covariates[self.listed]

    def record_outcome(self, outcomes: Outcomes, scale: str) -> None:
        """Note that the stack made these predictions."""
        where = "" if scale == "identity" else f", on the {scale} scale"
        refit = ", cross-fitted and then refitted" * (outcomes.refitted is not outcomes.means)
        self.used["outcome_model"] = Used(f"the stack{where}{refit}", self.listed, outcomes.shares)

    @property
    def link(self) -> str:
        """The link for a regression of the outcome's mean that is refitted many times."""
        return FAMILIES[self.family].link

    def outcome_problem(self, spline_df: int = 0, crossed: bool = True) -> Problem:
        """State the regression of the outcome on the treatment and the covariates."""
        study, role = self.study, "outcome_model"
        if role in self.formulas:
            return self._read(role, exposure=study.exposure.name, gaps=True)
        data, beyond, by_group = self.columns
        terms = self.listed + (by_group if self._has_events_for(by_group) else [])
        varying = [name for name in terms if crossed and self._seen_in_every_arm(name)]
        if not self._has_events_for(varying):  # but subgroups must be free to differ
            varying = [name for name in varying if name == study.group.name]
        form = _form(spline_df) + " within subgroups" * (len(terms) > len(self.listed))
        self.used[role] = Used(form + ", with slopes by arm" * bool(varying), self.listed)
        return column_problem(
            data,
            terms + beyond,
            response=study.outcome.name,
            y=study.outcome.values,
            treatment=study.arm.name,
            crossed=varying,
            spline_df=spline_df,
            exposure=study.exposure.values,
            exposure_name=study.exposure.name,
            weights=study.weight.values,
            weights_name=study.weight.name,
        )

    def propensity_problem(self, spline_df: int = 0, to_balance: bool = False) -> Problem:
        """State the regression of the arm on the covariates, of which a trial needs none."""
        study, role = self.study, "propensity_model"
        if role in self.formulas:
            treated = study.arm.labels[1] if study.shape[1] == 2 else None
            return self._read(role, treated=treated, labelled=True)
        data, beyond, by_group = self.columns
        # A few far values cannot be balanced, so they count as the largest ordinary one.
        names = self.listed + by_group + ([] if to_balance else beyond)
        if study.randomised and not to_balance:
            names = []
        else:
            self.used[role] = Used(
                _form(spline_df) + " within subgroups" * bool(by_group), self.listed
            )
        return column_problem(
            data,
            names,
            response=study.arm.name,
            y=study.arm.values,
            levels=study.arm.labels,
            spline_df=spline_df,
            weights=study.weight.values,
            weights_name=study.weight.name,
        )

    def outcome(self, problem: Problem | None = None, **options: Any) -> Fit:
        """Fit the outcome's regression, giving each arm its own spread."""
        if self.family in WITH_SPREAD and options.get("engine") != "bart":
            options["dispersion_by"] = self.study.arm.name
        problem = problem or self.outcome_problem(crossed=options.get("engine") != "bart")
        return self._fit("outcome_model", problem, family=self.family, **options)

    def propensity(self, **options: Any) -> Propensity:
        """Fit the regression of the arm."""
        family = "bernoulli" if self.study.shape[1] == 2 else "categorical"
        fit = self._fit("propensity_model", self.propensity_problem(), family=family, **options)
        return Propensity(fit, self.study.arm.values)

    @cached_property
    def columns(self) -> tuple[pd.DataFrame, list[str], list[str]]:
        """Return the regressions' table, and the names of its two kinds of added column.

        A few values far beyond the rest, such as a code of 999, would set a whole column's slope.
        So the column is capped, and what lies beyond the cap gets a slope of its own. A straight
        line through both is still possible.

        Subgroups may differ in how the covariates act, so given the rows, each gets its own slopes.
        """
        study = self.study
        data, beyond = study.covariates[self.listed].copy(), []
        for name in data.select_dtypes("number"):
            values = data[name].to_numpy()
            inside = capped(values)
            if np.any(inside != values):
                beyond.append(f"{name} (far values)")
                data[name], data[beyond[-1]] = inside, values - inside
        products = self._by_subgroup(data.drop(columns=beyond)) if study.group.given else {}
        added = products | {study.arm.name: as_column(study.arm.values, study.arm.labels)}
        return pd.concat([data, pd.DataFrame(added)], axis=1), beyond, list(products)

    def _by_subgroup(self, data: pd.DataFrame) -> dict[str, Array]:
        """Return each covariate times each subgroup's indicator, if every cell has the rows."""
        study, others = self.study, data.drop(columns=self.study.group.name, errors="ignore")
        if others.empty or study.by_cell(study.observed).min() < EVENTS_PER_SLOPE * _slopes(others):
            return {}
        numbers = pd.get_dummies(others, drop_first=True, dtype=float)
        return {
            f"{name} × {label}": (values - values.mean()).to_numpy() * (study.group.values == group)
            for group, label in list(enumerate(study.group.labels))[1:]
            for name, values in numbers.items()
        }

    def _read(self, role: str, **options: Any) -> Problem:
        formula = self.formulas[role]
        problem = read_problem(formula, self.rows.table, weights=self.study.weight.name, **options)
        treatment = self.study.arm.name
        if role == "outcome_model":
            choose(treatment, problem.predictors, "treatment in the outcome model:")
        self.used[role] = Used(formula, [name for name in problem.predictors if name != treatment])
        return problem

    def _fit(self, role: str, problem: Problem, **options: Any) -> Fit:
        fit = fit_problem(problem, draws=self.draws, seed=self.rng, **options)
        if role in self.used:
            form, covariates, _ = self.used[role]
            if options.get("engine") == "bart":
                form = "BART around splines"
            elif role == "outcome_model" and role not in self.formulas:
                form = f"{self.family}, {form}"
            self.used[role] = Used(form, covariates)
        return fit

    def _seen_in_every_arm(self, name: Any) -> bool:
        """Say whether each arm has the rows to give a covariate a slope of its own.

        Otherwise the covariate gets one slope for all arms. A level that one arm lacks then takes
        the common effect, and not that of whichever level comes first.
        """
        study, values = self.study, self.columns[0][name]
        needed = values.nunique() if values.dtype == "category" else 2
        seen = values[study.observed].groupby(study.arm.values[study.observed]).nunique()
        return bool(seen.min() >= needed)

    def _has_events_for(self, names: list[Any]) -> bool:
        """Say whether each arm has enough events to give these covariates slopes of their own."""
        if self.link == "identity" or not names:
            return True
        study, data = self.study, self.columns[0]
        events = study.by_cell(study.y > 0).sum(axis=0)
        if self.family == "bernoulli":  # the rarer of the two outcomes is what counts
            events = np.minimum(events, study.by_cell(study.observed).sum(axis=0) - events)
        return bool(events.min() >= EVENTS_PER_SLOPE * _slopes(data[names]))

    def _suitable_family(self, contrast: str) -> str:
        study = self.study
        y: Array = study.outcome.values[study.observed]
        if study.scale == "logit":
            return "bernoulli"
        skewed_ratio = contrast == "ratio" and y.min() >= 0 and is_skewed(y)
        on_the_log = study.scale == "log" or skewed_ratio
        # A user's formula keeps the identity link that it appears to have.
        if not study.exposure.given and (not on_the_log or "outcome_model" in self.formulas):
            return "gaussian"
        if tables.is_binary(y):  # an event that ends the time at risk cannot show overdispersion
            return "poisson"
        if are_counts(y):
            return "negativebinomial"
        return "gamma" if y.min() > 0 else "hurdle_gamma"


def _slopes(columns: pd.DataFrame) -> int:
    categories = columns.select_dtypes("category")
    return columns.shape[1] + int((categories.nunique() - 2).sum())


def _form(spline_df: int) -> str:
    return f"splines with {spline_df} degrees of freedom" if spline_df else "linear"
