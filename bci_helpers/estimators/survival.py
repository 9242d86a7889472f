"""Time to an event: replace each row's censored outcome by a stand-in, and use the usual score.

Cut time at t₁ < t₂ < …. Let S be a row's modelled chance of surviving, and W its weight: zero once
it is censored, and otherwise one over its chance of not having been. Its stand-in for survival is

    S(t) × [1 + Σ W(tₖ) × (alive(tₖ) / S(tₖ) − alive(tₖ₋₁) / S(tₖ₋₁))],  summed up to t.

That is the prediction, plus each interval's weighted surprise. Its mean is right if either the
model of the event or that of censoring is (Robins & Rotnitzky, 1992). With no censoring it is
exactly 0 or 1, and with no covariates its mean is the Kaplan-Meier estimate.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array, alongside, in_parallel
from bci_helpers.core.estimand import Estimand
from bci_helpers.core.follow_up import Baseline, exit_times
from bci_helpers.core.score import Sums, resample, unit_totals
from bci_helpers.core.stabilise import Evidence, stabilised_means
from bci_helpers.core.study import Study
from bci_helpers.diagnostics.overlap import REMOTE, TOLERATED_SHARE
from bci_helpers.errors import OverlapError
from bci_helpers.estimators.correction import row_weights, take_stock
from bci_helpers.learners.hazards import Hazard, learn_hazard
from bci_helpers.learners.stack import Chances, Outcomes

INTERVALS = 40  # censoring within an interval rests on its own model alone, so they are short
AT_ONCE = 4  # times whose stand-ins are held in memory together, and scored side by side
MAX_HAZARD = 200.0  # keeps a chance of surviving above zero, so that it can be divided by


class StandIn(NamedTuple):
    """A study whose outcome has no censoring left in it, with that outcome's predictions."""

    study: Study
    outcomes: Outcomes
    followed: Array  # each row's weight W


class Step(NamedTuple):
    """Each row's stand-ins for being alive at one time, and for the time alive until then."""

    time: float
    alive: Array
    lived: Array
    weight: Array


@dataclass(frozen=True, eq=False)
class Survival:
    """The models of the event and of censoring."""

    study: Study
    event: Hazard
    censoring: Hazard
    unadjusted_censoring: Baseline

    @classmethod
    def learn(cls, study: Study, covariates: pd.DataFrame) -> "Survival":
        """Fit both models, and refuse if some kind of row is never followed to the horizon."""
        event, censoring = alongside(
            lambda: learn_hazard(study, covariates, study.outcome.values, quick=False),
            lambda: learn_hazard(study, study.covariates, study.censored, quick=True),
        )
        survival = cls(study, event, censoring, Baseline.fit(study, study.censored))
        survival._check_support()
        return survival

    @property
    def times(self) -> Array:
        """The ends of the intervals: every time at which a row leaves, or evenly many of them."""
        assert self.study.follow_up is not None
        times = np.union1d(self.study.follow_up.values, self.study.horizon)
        positions = np.linspace(0, len(times) - 1, INTERVALS + 1)
        return times[np.unique(positions.round().astype(int))]

    def steps(self) -> Iterator[Step]:
        """Work through the intervals, as in the formula above."""
        study, exits = self.study, exit_times(self.study)
        risk, censored = self.event.own, study.censored
        censoring_at_exit = self._censoring(lambda baseline: baseline.at_exit(study))
        bracket, lived = np.ones(len(study)), np.zeros(len(study))
        start, chance_before, ratio_before = 0.0, np.ones(len(study)), np.ones(len(study))
        for end in self.times.tolist():
            alive = exits > end
            hazard = np.minimum(self._censoring_by(end), censoring_at_exit)
            weight = (alive | ~censored) * np.exp(hazard)
            chance = _surviving(self.event.baseline.at(end)[study.cell] * risk)

            # The time lived in this interval is likewise a prediction plus a surprise.
            expected = (end - start) * (chance_before + chance) / 2
            surprise = exits.clip(start, end) - start - expected * ratio_before
            lived = lived + expected * bracket + weight * surprise

            ratio = alive / chance
            bracket = bracket + weight * (ratio - ratio_before)
            yield Step(end, chance * bracket, lived, weight)
            start, chance_before, ratio_before = end, chance, ratio

    def risks(self) -> Iterator[StandIn]:
        """Yield the stand-in for an event by each of `times`."""
        return (self._risk(step) for step in self.steps())

    def risk(self) -> StandIn:
        """Return the stand-in for an event by the horizon."""
        return self._risk(self._last_step())

    def restricted_mean(self) -> StandIn:
        """Return the stand-in for the time without an event, up to the horizon."""
        times = np.append(0, self.times)

        def area(risks: Array) -> Array:
            widths = np.convolve(np.diff(times), [0.5, 0.5])  # the trapezium rule
            total = np.zeros_like(risks)
            for time, width in zip(times, widths, strict=True):
                total += width * self._chances(time, risks)
            return total

        step = self._last_step()
        return self._stand_in(step, step.lived, self.event.risks.map(area), "identity")

    def _last_step(self) -> Step:
        return deque(self.steps(), maxlen=1)[0]

    def _risk(self, step: Step) -> StandIn:
        outcomes = self.event.risks.map(lambda risks: 1 - self._chances(step.time, risks))
        return self._stand_in(step, 1 - step.alive, outcomes, "logit")

    def _stand_in(self, step: Step, y: Array, outcomes: Outcomes, scale: str) -> StandIn:
        study = self.study
        complete = replace(study, outcome=replace(study.outcome, values=y), scale=scale)
        return StandIn(complete, outcomes, step.weight)

    def _chances(self, time: float, risks: Array) -> Array:
        """Return rows × arms of the chance of surviving past ``time``."""
        baseline = self.event.baseline.at(time).reshape(self.study.shape)
        return _surviving(baseline.take(self.study.group.values, axis=0) * risks)

    def _censoring_by(self, time: float) -> Array:
        return self._censoring(lambda baseline: baseline.at(time)[self.study.cell])

    def _censoring(self, read: Callable[[Baseline], Array]) -> Array:
        """Return cumulative hazards of censoring, such that no weight is 20 times its arm's."""
        modelled = read(self.censoring.baseline) * self.censoring.own
        return np.minimum(modelled, read(self.unadjusted_censoring) + REMOTE)

    def _check_support(self) -> None:
        """Refuse if many censored rows had almost no chance of being followed to the horizon."""
        study = self.study
        hazard = self._censoring_by(study.horizon)
        capped = hazard >= self.unadjusted_censoring.at(study.horizon)[study.cell] + REMOTE
        count = np.sum(capped & study.censored)
        if count > TOLERATED_SHARE * len(study) + np.sqrt(len(study)):
            raise OverlapError(
                f"The horizon, {study.horizon:g}, lies beyond follow-up for some kinds of row: "
                f"{count:,} censored rows had almost no chance of reaching it, given their "
                "covariates. Choose an earlier horizon or, if a date of entry decides this and "
                "confounds nothing, leave it out of the covariates."
            )


def survival_means(
    stand_ins: Iterable[StandIn], estimand: Estimand, chances: Chances, draws: int, seed: Any
) -> list[Array]:
    """Return draws × subgroups × arms for each stand-in, all under the same bootstrap weights."""
    rng, stand_ins = np.random.default_rng(seed), iter(stand_ins)
    first = next(stand_ins)
    bootstrap, weights = first.study.bootstrap(rng), row_weights(first.study, estimand, chances)

    def score(stand_in: StandIn) -> tuple[Array, Evidence, list[Array]]:
        study, outcomes, followed = stand_in
        evidence, doubts = take_stock(study, estimand, outcomes, *weights)
        totals = unit_totals(study, estimand, outcomes.means, *weights, bootstrap)
        return totals, evidence.thinned(study, estimand, weights[1], followed), doubts

    scored = [score(first)]
    for batch in batched(stand_ins, AT_ONCE):
        scored += in_parallel(score, batch, cells=AT_ONCE * first.outcomes.rivals.size)
    sums = resample(np.stack([each[0] for each in scored], axis=1), estimand, bootstrap, draws)
    return [
        stabilised_means(Sums(*(each[:, k] for each in sums)), evidence, deepcopy(rng), doubts)
        for k, (_, evidence, doubts) in enumerate(scored)
    ]


def _surviving(cumulative_hazard: Array) -> Array:
    exponent = np.maximum(-cumulative_hazard, -MAX_HAZARD)
    return np.exp(exponent, out=exponent)
