"""What can be asked of a result afterwards, from the models that the default has learnt."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd

from bci_helpers.analysis.models import Learnt, Models
from bci_helpers.analysis.prepare import Prepared
from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.estimand import read_estimands
from bci_helpers.core.study import Study
from bci_helpers.effect import Effect
from bci_helpers.errors import choose
from bci_helpers.estimators.findings import Draws, independent
from bci_helpers.estimators.survival import Survival, survival_means
from bci_helpers.result import summarise
from bci_helpers.targeting.conditional import Conditional, tabulate
from bci_helpers.targeting.policy import ALTERNATIVES, Policy, Rule, value_terms
from bci_helpers.targeting.rows import RowReader


@dataclass(frozen=True, eq=False)
class Further:
    """One call's rows and runs. `Effect` documents the methods."""

    rows: Prepared
    runs: list[Learnt]
    _conditional: dict[int, list[Conditional]] = field(default_factory=dict)  # by arm

    def cate(self, effect: Effect, rows: Any, level: float) -> pd.DataFrame:
        runs = self._conditional_runs(effect)
        if rows is None:
            order = self._own_rows(effect)
            index, summaries = self.rows.table.index[order], [run.predict()[order] for run in runs]
        else:
            table = tables.as_frame(rows)
            read = self._reader(effect)(table)
            index, summaries = table.index, [run.predict(*read) for run in runs]
        return tabulate(runs[0], np.array(summaries), level).set_axis(index)

    def policy(self, effect: Effect, cost: Any, budget: Any, better: str) -> Policy:
        if effect.estimand == "slope":
            raise ValueError("A policy chooses between two arms. For a dose, read cate().")
        if effect.estimand != "ate" or effect.averages_over != "population":
            raise ValueError(
                "A policy chooses among everyone in the population, so it needs the default "
                'estimand="ate" and population=True. If the arms overlap too little, trim.'
            )
        if not isinstance(cost, Real) or not np.isfinite(float(cost)):
            raise ValueError("The cost is one number, in the unit of the outcome.")
        if not isinstance(budget, Real) or not 0 < float(budget) <= 1:
            raise ValueError("The budget is the share of rows that can be treated, as in 0.2.")
        sign = 1 if choose(better, ["higher", "lower"], "value of better=:") == "higher" else -1
        runs, order = self._conditional_runs(effect), self._own_rows(effect)
        weights = np.zeros(len(self.rows.study))
        weights[order] = self.rows.study.weight.values[order]
        benefit = sign * effect.cate()["mean"]
        rule = Rule.fit(benefit, weights[order], float(cost), float(budget))
        treat = rule(benefit)
        share, draws = np.average(treat, weights=weights[order]), []
        for run, learnt in zip(runs, self.runs, strict=True):
            assert learnt.chances is not None
            net = sign * run.scores(learnt.chances.log_probabilities) - float(cost)
            terms = value_terms(run.study, sign * run.cross_fitted[0], net, weights, share)
            draws.append(_draw_values(run.study, *terms, weights, learnt.models))
        value, over_everyone, gain = (
            replace(
                effect,
                **summarise(each.copy()),
                estimand="policy",
                comparison=f"The rule versus treating {alternative}, net of costs",
                method="doubly robust value of a cross-fitted rule",
                diagnostics=independent(each),
                balance=None,
                arm_summaries={},
                joint=None,
                source=None,
            )
            for alternative, each in zip(ALTERNATIVES, np.concatenate(draws).T, strict=True)
        )
        reader, models = self._reader(effect), [run.model for run in runs]
        counts = f"{treat.sum():,} of {len(treat):,}"
        return Policy(value, over_everyone, gain, rule, sign, reader, models, counts, treat)

    def survival(self, effect: Effect, level: float) -> pd.DataFrame:
        assert effect.source is not None
        group, labels = effect.source.group, self.rows.study.arm.labels
        alive = 1 - self._survival_draws(effect, curves=True)[:, :, group]  # times × draws × arms
        tables = []
        for column, arm in enumerate((0, effect.source.arm)):
            draws = alive[..., column]
            lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=1)
            # Noise can make an estimated curve rise. Sorting mends that, and never adds error.
            curves = {"mean": draws.mean(axis=1), "lower": lower, "upper": upper}
            falling = {name: np.sort(values)[::-1] for name, values in curves.items()}
            table = pd.DataFrame(falling, self._survival(self.runs[0]).times)
            table = table.reindex(table.index.union([0.0]), fill_value=1.0)
            tables.append(table.rename_axis("time").reset_index().assign(arm=labels[arm]))
        return pd.concat(tables, ignore_index=True)[["arm", "time", "mean", "lower", "upper"]]

    def restricted_mean(self, effect: Effect, contrast: str) -> Effect:
        assert effect.source is not None
        choose(contrast, ["difference", "ratio"], "contrast")
        study, group = self.rows.study, effect.source.group
        (values,) = self._survival_draws(effect, curves=False)
        means = Draws(values.clip(1e-9 * study.horizon, study.horizon))
        assert study.follow_up is not None
        return replace(
            effect,
            **means.compare(contrast, group, 1),
            contrast=contrast,
            outcome=f"{study.follow_up.name} free of {study.outcome.name}, up to {study.horizon:g}",
            arm_summaries={
                label: {name: value for name, value in arm.items() if name != "unadjusted"}
                | means.describe(group, column)
                for column, (label, arm) in enumerate(effect.arm_summaries.items())
            },
            joint=self._joint,
            source=replace(effect.source, further=None),
        )

    def _conditional_runs(self, effect: Effect) -> list[Conditional]:
        if effect.contrast != "difference":
            raise ValueError(
                'Conditional effects are differences. Call estimate with contrast="difference".'
            )
        assert effect.source is not None
        arm = effect.source.arm
        if arm not in self._conditional:
            self._conditional[arm] = [_conditional(run, arm) for run in self.runs]
        return self._conditional[arm]

    def _own_rows(self, effect: Effect) -> Array:
        """Return the positions of the effect's subgroup in the study, in the table's order."""
        assert effect.source is not None
        order = np.argsort(self.rows.position)
        return order[self.rows.study.group.values[order] == effect.source.group]

    def _reader(self, effect: Effect) -> RowReader:
        assert effect.source is not None
        study = self.rows.study
        return RowReader.of(study.covariates[self.rows.listed], study.group, effect.source.group)

    @cached_property
    def _joint(self) -> int:
        return uuid4().int

    def _survival(self, run: Learnt) -> Survival:
        if run.survival is None:
            raise ValueError("This needs times to an event: give estimate time= and horizon=.")
        return run.survival

    def _survival_draws(self, effect: Effect, curves: bool) -> Array:
        """Return times × draws × subgroups × (control, arm), from all of the runs."""
        assert effect.source is not None
        population, arm = effect.averages_over == "population", effect.source.arm
        question = effect.estimand, "difference", population, self.rows.chosen
        (estimand,) = (
            each for each in read_estimands(self.rows.study, *question) if arm in each.arms
        )
        values: list[Any] = []
        for run in self.runs:
            survival = self._survival(run)
            stand_ins = survival.risks() if curves else [survival.restricted_mean()]
            assert run.chances is not None
            models = run.models
            values.append(
                survival_means(stand_ins, estimand, run.chances, models.draws, models.seed)
            )
        return np.concatenate(values, axis=1)[..., [0, estimand.arms.index(arm)]]


def _conditional(run: Learnt, arm: int) -> Conditional:
    study = run.models.study
    limit = 1 if study.scale == "logit" and study.dose is None else np.inf
    if run.survival is not None:  # a pseudo-outcome need not lie between 0 and 1
        study = replace(run.survival.risk().study, scale="identity")
    study = replace(study, covariates=run.models.covariates)
    log_propensity = run.chances.raw if run.chances else None
    return Conditional(
        study, arm, run.followed, log_propensity, run.outcomes, run.dose_terms, limit
    )


def _draw_values(
    study: Study, terms: Array, extra_sd: float, weights: Array, models: Models
) -> Array:
    """Return draws × alternatives of a rule's advantage, from the result of `value_terms`."""
    rng, draws = np.random.default_rng(models.seed), models.draws
    bootstrap = study.bootstrap(rng)
    totals = [np.bincount(bootstrap.unit, each, bootstrap.count) for each in (weights, *terms)]
    sums = bootstrap.sum_units(np.transpose(totals), draws)
    advantages = sums[:, 1:] / sums[:, :1] + extra_sd * rng.standard_normal((draws, 1))
    # Student's t, for when a few clusters measure the noise.
    sizes = np.bincount(study.cluster.values, weights)
    clusters = max(float(sizes.sum() ** 2 / (sizes @ sizes)), 4)
    stretch = np.sqrt((clusters + 1) / rng.chisquare(clusters - 2, (draws, 1)))
    centre = advantages.mean(axis=0)
    return centre + (advantages - centre) * stretch
