"""From one run of the default to a model of how its effect varies, for any rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from bci_helpers.analysis.models import Learnt
from bci_helpers.core.blocks import Array
from bci_helpers.core.overlap import TOLERATED_SHARE, lacks_support, unsupported
from bci_helpers.core.question import Estimand
from bci_helpers.core.study import Study
from bci_helpers.errors import TableError
from bci_helpers.estimators.conditional import Conditional, Readings
from bci_helpers.learners.columns import recode
from bci_helpers.learners.nuisance import learn_mean, learn_study
from bci_helpers.learners.stack import FOLDS, Predictions, Propensities

MIN_ROWS = 10  # or clusters, on each side of the comparison: two for each fold
MIN_SURPRISE = 0.05  # of the usual surprise in a row's treatment, which its reading divides by
BEYOND = 0.25  # of a covariate's range: a row so far outside it is unlike any that was fitted


@dataclass(frozen=True, eq=False)
class Heterogeneity:
    """How one arm's effect, or the slope, depends on the covariates."""

    study: Study  # with stand-ins for any censored outcomes
    listed: list[Any]
    arm: int
    followed: Array
    chances: Propensities | None
    stack: Predictions | None  # the outcome's, if it can predict other rows
    dose_terms: tuple[Array, Array] | None

    @classmethod
    def of(cls, run: Learnt, arm: int) -> "Heterogeneity":
        study, stack = run.models.study, run.outcomes
        if run.survival is not None:  # a stand-in need not lie between 0 and 1
            study = replace(run.survival.risk().study, scale="identity")
        return cls(study, run.models.listed, arm, run.followed, run.chances, stack, run.dose_terms)

    @cached_property
    def readings(self) -> Readings:
        """Divide each row's surprise in outcome by its surprise in treatment."""
        study = self.study
        weights = study.weight.values * self.followed
        if self.dose_terms is not None:
            surprise, residual = self.dose_terms[0], np.nan_to_num(self.dose_terms[1])
            slope = (weights * surprise) @ residual / (weights @ surprise**2)
            squares = np.maximum(surprise**2, MIN_SURPRISE * surprise.var())
            values = slope + surprise * (residual - slope * surprise) / squares
            seen = np.where(study.observed, values, np.nan)
            stack = learn_mean(study, self._covariates, seen, weights=weights * squares)
            return Readings(values, weights * squares, stack, np.ones(1))

        assert self.chances is not None
        stack = self.stack or learn_study(study, self._covariates)
        arms = np.eye(study.shape[1])
        contrast = arms[self.arm] - arms[0]
        side = contrast[study.arm.values]  # 1 in this arm, −1 in the control, and 0 in any other
        usual = np.sum(side > 0) / np.sum(side != 0)
        chance = expit(self.chances.raw @ contrast)
        surprise = (side > 0) - chance.clip(MIN_SURPRISE * usual, 1 - MIN_SURPRISE * (1 - usual))
        values = stack.means @ contrast + self._residuals(stack.means) / surprise
        return Readings(values, weights * surprise**2 * np.abs(side), stack, contrast)

    @cached_property
    def model(self) -> Conditional:
        study, arms = self.study, [0, self.arm]
        if study.count_clusters(study.observed).sum(axis=0)[arms].min() < MIN_ROWS:
            raise TableError(
                f"Conditional effects need at least {MIN_ROWS} "
                f"{'clusters' if study.cluster.given else 'rows'} in each arm. Report the average."
            )
        if not self.columns.size:
            raise TableError("Conditional effects need covariates on which the effect may depend.")
        return Conditional.learn(study, self.columns, self.readings)

    @cached_property
    def columns(self) -> Array:
        return self._code(self.readings.stack, self.study.covariates)

    @cached_property
    def fitted(self) -> Array:
        """Rows × (mean, variance) of the effect, for the study's own rows."""
        return self._with_doubt(self.model.predict(self.columns), self.study.covariates)

    def predict(self, covariates: pd.DataFrame) -> Array:
        """Return the same for other rows."""
        # In a trial, a covariate with gaps has an indicator of them, which new rows do not need.
        covariates = covariates.reindex(columns=self.study.covariates.columns, fill_value=0.0)
        columns = self._code(self.readings.stack, covariates)
        return self._with_doubt(self.model.predict(columns), covariates)

    @cached_property
    def judged(self) -> tuple[Array, Array]:
        """Rows × folds of the effect as learnt without that fold, and the rows' scores.

        The stack chooses its terms and penalties on all of its rows. That does an average no harm,
        but it would flatter a rule. So here everything about the outcome is learnt anew.
        """
        study, contrast, folds = self.study, self.readings.contrast, self.study.folds
        assert self.chances is not None
        effects, means = [], np.empty((len(study), study.shape[1]))
        for fold in range(FOLDS):
            kept, held = np.flatnonzero(folds != fold), folds == fold
            chances = self.chances._replace(raw=self.chances.raw[kept])
            rest = replace(
                self,
                study=study.take(kept),
                followed=self.followed[kept],
                chances=chances,
                stack=None,
            )
            stack = rest.readings.stack
            columns = self._code(stack, study.covariates)
            effects.append(
                Conditional.learn(rest.study, rest.columns, rest.readings).predict(columns)[:, 0]
            )
            means[held] = stack.predict(columns[held])
        weights = Estimand("ate").held_weights(study.arm.values, self.chances.log_probabilities)
        correction = contrast[study.arm.values] * weights * self.followed * self._residuals(means)
        return np.column_stack(effects), means @ contrast + correction

    def _with_doubt(self, summaries: Array, covariates: pd.DataFrame) -> Array:
        """Let the effect be off by the size of a typical one, where the data say nothing of it."""
        unknown = self._lacking(covariates)
        for name, fitted in self.study.covariates.select_dtypes("number").items():
            low, high, values = fitted.min(), fitted.max(), covariates[name].to_numpy()
            unknown |= np.abs(values - values.clip(low, high)) > BEYOND * (high - low)
        effects = self.model.unit * self.model.blend(self.model.held_out)
        return summaries + np.outer(unknown, [0, np.mean(effects**2)])

    def _lacking(self, covariates: pd.DataFrame) -> Array:
        """Mark the rows with no counterpart in an arm, if more than a fringe have none."""
        marks = np.zeros(len(covariates), bool)
        for arm, chances in self._chances_of_arms.items():
            in_arm = self.study.arm.values == arm
            own = chances.predict(self._code(chances, self.study.covariates[in_arm]))
            odds = logit(chances.predict(self._code(chances, covariates))[:, 0])
            marks |= lacks_support(in_arm, odds, lowest=logit(own.min()))
        return marks

    @cached_property
    def _chances_of_arms(self) -> dict[int, Predictions]:
        study, chances = self.study, self.chances
        return {
            arm: learn_mean(
                study, self._covariates, 1.0 * (study.arm.values == arm), scale="logit", quick=True
            )
            for arm in (0, self.arm)
            if chances and unsupported(study, (arm,), chances.raw).mean() > TOLERATED_SHARE
        }

    def _residuals(self, means: Array) -> Array:
        study = self.study
        own = means[np.arange(len(study)), study.arm.values]
        return study.observed * (study.y - own * study.time)

    @property
    def _covariates(self) -> pd.DataFrame:
        return self.study.covariates[self.listed]

    @staticmethod
    def _code(stack: Predictions, covariates: pd.DataFrame) -> Array:
        assert stack.predictor is not None
        return recode(stack.predictor.recipes, covariates)
