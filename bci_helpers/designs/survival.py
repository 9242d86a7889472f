"""Time to an event: replace each row's censored outcome by a pseudo-outcome, and score as usual.

Cut time at t₁ < t₂ < …. Let S be a row's modelled probability of surviving, and W its censoring
weight: zero once it is censored, and otherwise one over its probability of not having been. Its
pseudo-outcome for survival is

    S(t) × [1 + Σ W(tₖ) × (alive(tₖ) / S(tₖ) − alive(tₖ₋₁) / S(tₖ₋₁))],  summed up to t.

That is the prediction, plus each interval's weighted residual. Its mean is right if either the
model of the event or that of censoring is (Robins & Rotnitzky, 1992). With no censoring it is
exactly 0 or 1, and with no covariates its mean is the Kaplan-Meier estimate.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bci_helpers.core.blocks import Array, alongside
from bci_helpers.core.overlap import REMOTE, exceeds_fringe, measure_balance
from bci_helpers.core.posterior import Score
from bci_helpers.core.question import Estimand
from bci_helpers.core.study import Study
from bci_helpers.designs import arms
from bci_helpers.designs.analysis import Analysis, Model, Nuisances
from bci_helpers.designs.hazards import Baseline, Hazard, exit_times, learn_hazard
from bci_helpers.errors import OverlapError
from bci_helpers.learners.stack import Predictions

INTERVALS = 40  # censoring within an interval rests on its own model alone, so they are short
MAX_HAZARD = 200.0  # keeps a probability of surviving above zero, so that it can be divided by


def analyse(
    studies: Sequence[Study], estimands: list[Estimand], propensity: arms.Propensity = arms.by_stack
) -> list[Analysis]:
    """Score each study's risk by the horizon. The studies differ only in their subgroups."""
    analyses = []
    learnt, of_treatment = alongside(
        lambda: [Survival.learn(study) for study in studies],
        lambda: propensity(studies[0], estimands),
    )
    propensities, models = of_treatment
    for study, survival in zip(studies, learnt, strict=True):
        weights = {
            each: arms.row_weights(study, each, propensities, survival.event.risks)
            for each in estimands
        }
        risks = survival.event.risks._replace(implied_weights=None, predictor=None)
        survival = replace(survival, event=survival.event._replace(risks=risks), weights=weights)
        last = survival.last_step()
        pseudo = study.with_outcome(1 - last.alive, scale="identity")
        analyses += [
            Analysis(
                study,
                estimand,
                survival.risk(estimand, last),
                arms.METHOD,
                models=models | survival.describe(),
                balance=measure_balance(study, estimand, propensities.raw, weights[estimand][1]),
                nuisances=Nuisances(
                    pseudo, np.ones(len(study)), weights[estimand][1], propensities
                ),
                curves=survival,
            )
            for estimand in estimands
        ]
    return analyses


class Step(NamedTuple):
    """Each row's pseudo-outcomes for being alive at one time, and for the time alive until then."""

    time: float
    alive: Array
    lived: Array


@dataclass(frozen=True, eq=False)
class Survival:
    """The models of the event and of censoring."""

    study: Study
    event: Hazard
    censoring: Hazard
    crude_censoring: Baseline
    weights: dict[Estimand, tuple[Array, Array]]  # in the target population, and in the row's arm

    @classmethod
    def learn(cls, study: Study) -> "Survival":
        """Fit both models, and refuse if some kind of row is never followed to the horizon."""
        event, censoring = alongside(
            lambda: learn_hazard(study, study.predictors, study.y, quick=False),
            lambda: learn_hazard(study, study.covariates, study.censored, quick=True),
        )
        risks = Predictions.plain(censoring.risks.means)
        crude = Baseline.fit(study, study.censored)
        modelled = censoring.baseline.at(study.horizon)[study.cell] * censoring.own
        remote = modelled >= crude.at(study.horizon)[study.cell] + REMOTE
        if exceeds_fringe(count := np.sum(remote & study.censored), len(study)):
            raise OverlapError(
                f"The horizon, {study.horizon:g}, lies beyond follow-up for some kinds of row: "
                f"{count:,} censored rows had almost no chance of reaching it, given their "
                "covariates. Choose an earlier horizon or, if a date of entry decides this and "
                "confounds nothing, leave it out of the covariates."
            )
        return cls(study, event, censoring._replace(risks=risks), crude, {})

    def describe(self) -> dict[str, Model]:
        """Say what the two models were."""
        study, form, shares = self.study, "a baseline hazard for each arm", self.event.risks.shares
        stack = ", times the stack" * bool(shares)
        models = {"outcome_model": Model(form + stack, study.listed, shares)}
        if study.censored.any():
            splines = ", times splines" * bool(np.ptp(self.censoring.own))
            models["censoring_model"] = Model(form + splines, list(study.covariates))
        return models

    @property
    def times(self) -> Array:
        """The ends of the intervals: every time at which a row leaves, or evenly many of them."""
        assert self.study.follow_up is not None
        times = np.union1d(self.study.follow_up.values, self.study.horizon)
        positions = np.linspace(0, len(times) - 1, INTERVALS + 1)
        return times[np.unique(positions.round().astype(int))]

    def steps(self) -> Iterator[Step]:
        """Work through the intervals, as in the formula above."""
        study, exits, censored = self.study, exit_times(self.study), self.study.censored
        baselines = self.censoring.baseline, self.crude_censoring
        at_exit = self._censoring(*(each.at_exit(study) for each in baselines))
        bracket, lived = np.ones(len(study)), np.zeros(len(study))
        start, surviving_before, ratio_before = 0.0, np.ones(len(study)), np.ones(len(study))
        for end in self.times.tolist():
            alive = exits > end
            by_end = self._censoring(*(each.at(end)[study.cell] for each in baselines))
            weight = (alive | ~censored) * np.exp(np.minimum(by_end, at_exit))
            surviving = _surviving(self.event.baseline.at(end)[study.cell] * self.event.own)
            # The time lived in this interval is likewise a prediction plus a residual.
            expected = (end - start) * (surviving_before + surviving) / 2
            residual = exits.clip(start, end) - start - expected * ratio_before
            lived = lived + expected * bracket + weight * residual
            ratio = alive / surviving
            bracket = bracket + weight * (ratio - ratio_before)
            yield Step(end, surviving * bracket, lived)
            start, surviving_before, ratio_before = end, surviving, ratio

    def last_step(self) -> Step:
        return deque(self.steps(), maxlen=1)[0]

    def risk(self, estimand: Estimand, step: Step) -> Score:
        """Score the risk by one time."""
        predictions = self.event.risks.map(lambda risks: 1 - self._predict(step.time, risks))
        score = self._score(estimand, 1 - step.alive, predictions, "logit")
        # The prior's one half event falls in the time that was observed, which censoring shortens.
        study, weights = self.study, self.weights[estimand][1]
        seen = np.where(study.censored, exit_times(study) / max(step.time, 1e-300), 1).clip(max=1)
        share_seen = study.by_cell(weights * seen) / study.by_cell(weights).clip(1e-300)
        row_weight = score.information.row_weight / share_seen[:, estimand.arms]
        return replace(score, information=replace(score.information, row_weight=row_weight))

    def risks(self, estimand: Estimand) -> dict[float, Score]:
        """Score the risk by each of `times`."""
        return {step.time: self.risk(estimand, step) for step in self.steps()}

    def restricted_mean(self, estimand: Estimand) -> Score:
        """Score the time without an event, up to the horizon."""
        times = np.append(0, self.times)
        widths = np.convolve(np.diff(times), [0.5, 0.5])  # the trapezium rule

        def area(risks: Array) -> Array:
            heights = (self._predict(time, risks) for time in times)
            return sum(map(np.multiply, widths, heights), np.zeros_like(risks))

        return self._score(estimand, self.last_step().lived, self.event.risks.map(area), "identity")

    def _score(self, estimand: Estimand, y: Array, predictions: Predictions, scale: str) -> Score:
        study, (share, weights) = self.study.with_outcome(y, scale=scale), self.weights[estimand]
        in_arms, plain = (
            arms.by_arm(study, estimand, weights),
            replace(estimand, contrast="difference"),
        )
        return arms.score(study, plain, predictions, study.of_own_arm, share, in_arms)

    def _predict(self, time: float, risks: Array) -> Array:
        """Return rows × arms of the probability of surviving past ``time``."""
        baseline = self.event.baseline.at(time).reshape(self.study.shape)
        return _surviving(baseline.take(self.study.group.values, axis=0) * risks)

    def _censoring(self, baseline: Array, crude: Array) -> Array:
        """Return cumulative hazards of censoring, such that no weight is 20 times its arm's."""
        return np.minimum(baseline * self.censoring.own, crude + REMOTE)


def _surviving(cumulative_hazard: Array) -> Array:
    exponent = np.maximum(-cumulative_hazard, -MAX_HAZARD)
    return np.exp(exponent, out=exponent)
