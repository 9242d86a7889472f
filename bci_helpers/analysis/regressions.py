"""The regressions that `estimate` builds from the names of columns, or reads from formulas."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.study import Study, are_counts, is_skewed
from bci_helpers.designs.analysis import Model
from bci_helpers.errors import choose
from bci_helpers.learners.basis import capped
from bci_helpers.models.base import Fit
from bci_helpers.models.families import FAMILIES
from bci_helpers.models.fitting import fit_problem
from bci_helpers.models.problem import Problem, column_problem, read_problem

EVENTS_PER_SLOPE = 10  # the usual rule for a logistic regression (Peduzzi et al., 1996)
WITH_SPREAD = ("gaussian", "negativebinomial", "gamma", "hurdle_gamma")


@dataclass(eq=False)
class Regressions:
    """States and fits one study's models, and keeps a description of each in ``models``."""

    study: Study
    formulas: Mapping[str, str]
    named_family: str | None
    contrast: str
    models: dict[str, Model] = field(default_factory=dict)

    @cached_property
    def family(self) -> str:
        """The family that was named, or else one that suits the outcome."""
        study, y = self.study, self.study.y[self.study.observed]
        if (
            self.named_family is not None
        ):  # an ordinal outcome's mean level is a mean like any other
            return (
                "gaussian" if self.named_family in ("ordinal", "cumulative") else self.named_family
            )
        if study.scale == "logit":
            return "bernoulli"
        skewed_ratio = self.contrast == "ratio" and y.min() >= 0 and is_skewed(y)
        on_the_log = study.scale == "log" or skewed_ratio
        # A user's formula keeps the identity link that it appears to have.
        if not study.exposure.given and (not on_the_log or "outcome_model" in self.formulas):
            return "gaussian"
        if tables.is_binary(y):  # an event that ends the time at risk cannot show overdispersion
            return "poisson"
        if are_counts(y):
            return "negativebinomial"
        return "gamma" if y.min() > 0 else "hurdle_gamma"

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
        terms = self.study.listed + (by_group if self._has_events_for(by_group) else [])
        varying = [name for name in terms if crossed and self._seen_in_every_arm(name)]
        if not self._has_events_for(varying):  # but subgroups must be free to differ
            varying = [name for name in varying if name == study.group.name]
        form = _form(spline_df) + " within subgroups" * (len(terms) > len(self.study.listed))
        self.models[role] = Model(form + ", with slopes by arm" * bool(varying), self.study.listed)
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
        names = self.study.listed + by_group + ([] if to_balance else beyond)
        if study.randomised and not to_balance:
            names = []
        else:
            self.models[role] = Model(
                _form(spline_df) + " within subgroups" * bool(by_group), self.study.listed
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

    def propensity(self, **options: Any) -> Fit:
        """Fit the regression of the arm."""
        family = "bernoulli" if self.study.shape[1] == 2 else "categorical"
        return self._fit("propensity_model", self.propensity_problem(), family=family, **options)

    @cached_property
    def columns(self) -> tuple[pd.DataFrame, list[str], list[str]]:
        """Return the regressions' table, and the names of its two kinds of added column.

        A few values far beyond the rest, such as a code of 999, would set a whole column's slope.
        So the column is capped, and what lies beyond the cap gets a slope of its own. A straight
        line through both is still possible.

        Subgroups may differ in how the covariates act, so given the rows, each gets its own slopes.
        """
        study = self.study
        data, beyond = study.predictors.copy(), []
        for name in data.select_dtypes("number"):
            values = data[name].to_numpy()
            inside = capped(values)
            if np.any(inside != values):
                beyond.append(f"{name} (far values)")
                data[name], data[beyond[-1]] = inside, values - inside
        products = self._by_subgroup(data.drop(columns=beyond)) if study.group.given else {}
        arm, labels = study.arm.values, study.arm.labels
        added = products | {
            study.arm.name: pd.Categorical.from_codes(arm, labels) if len(labels) > 2 else 1.0 * arm
        }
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
        problem = read_problem(formula, self.study.table, weights=self.study.weight.name, **options)
        treatment = self.study.arm.name
        if role == "outcome_model":
            choose(treatment, problem.predictors, "treatment in the outcome model:")
        self.models[role] = Model(
            formula, [name for name in problem.predictors if name != treatment]
        )
        return problem

    def _fit(self, role: str, problem: Problem, **options: Any) -> Fit:
        bootstrap = self.study.bootstrap
        fit = fit_problem(problem, draws=bootstrap.draws, seed=bootstrap.stream(role), **options)
        if role in self.models:
            model = self.models[role]
            if options.get("engine") == "bart":
                self.models[role] = model._replace(description="BART around splines")
            elif role == "outcome_model":
                self.models[role] = model._replace(family=self.family)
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


def _slopes(columns: pd.DataFrame) -> int:
    categories = columns.select_dtypes("category")
    return columns.shape[1] + int((categories.nunique() - 2).sum())


def _form(spline_df: int) -> str:
    return f"splines with {spline_df} degrees of freedom" if spline_df else "linear"
