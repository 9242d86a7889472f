"""What BART sees of a row: ranks for its trees, and the stack's `Surface` for its smooth part."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array, serial_blas
from bci_helpers.core.links import LINKS
from bci_helpers.learners.base import LEADING, SPLINE_CELLS, Surface, averages, find_terms, splines
from bci_helpers.learners.basis import AdditiveBasis, Levels, Recipe, code, recode
from bci_helpers.learners.interactions import Bumps
from bci_helpers.learners.ridge import Regression
from bci_helpers.learners.task import Task
from bci_helpers.models.base import Fit
from bci_helpers.models.design import Design

# Heuristics. On Kang and Schafer's design, 30 bumps left a little more bias and 100 no less.
BUMPS = 50
BUMP_CELLS = 200_000  # every sweep reads them, so a large table leaves more to its trees
RANKS = 256


@dataclass(frozen=True, eq=False)
class Coding:
    """Codes the design's columns, and the propensity score's log odds, as the stack would."""

    design: Design
    propensity: Fit | None
    recipes: list[Recipe | Levels]

    @classmethod
    def learn(cls, design: Design, propensity: Fit | None, frame: pd.DataFrame) -> "Coding":
        raw = _raw_columns(design, propensity, frame)
        # One at a time, or a logistic regression's score would be left out as redundant.
        recipes = [recipe for name in raw for recipe in code(raw[[name]]).recipes]
        return cls(design, propensity, recipes or [Recipe(0)])

    def __call__(self, frame: pd.DataFrame) -> Array:
        return recode(self.recipes, _raw_columns(self.design, self.propensity, frame))


def _raw_columns(design: Design, propensity: Fit | None, frame: pd.DataFrame) -> pd.DataFrame:
    """Return the design's columns, which are numbered, and the scores, which are named."""
    raw = pd.DataFrame(design.fixed(frame))
    if propensity is None:
        return raw
    central = propensity.central_log_probabilities(propensity.problem.recode(frame))
    return raw.join(pd.DataFrame(central[:, 1:] - central[:, :1]).add_prefix("score"))


@dataclass(frozen=True, eq=False)
class Features:
    """The trees' and the smooth part's inputs, as functions of the coded columns."""

    cuts: list[Array]
    surface: Surface
    treatment: Array  # the positions of the columns that mark an arm, if the treatment is known
    scores: Array  # and of those that hold the propensity score

    @classmethod
    @serial_blas()  # so that the number of cores cannot change which terms are found
    def learn(cls, task: Task, arm: Array, recipes: list[Recipe | Levels]) -> "Features":
        """Search the residuals of an additive fit for steps, products and relevant columns."""
        columns, every = task.columns[task.rows].astype(float), np.arange(len(recipes))
        curves = AdditiveBasis.learn(columns, SPLINE_CELLS * len(columns) / len(task.y))
        additive = splines(task, {"averages": averages(task, {})})
        leading = additive.leading(LEADING)
        terms, relevance = find_terms(task, additive, columns, leading, curves(columns))
        # A heuristic: a yes/no response or a rate is too noisy to repay a Gaussian process.
        count = min(BUMPS, 1 + BUMP_CELLS // len(task.y)) if task.scale == "identity" else 1
        bumps = Bumps(columns, relevance, count)

        quantiles = np.quantile(columns, np.linspace(0, 1, RANKS), axis=0, method="lower")
        by_arm = pd.DataFrame(task.columns).groupby(arm)
        fixed_by_arm = (by_arm.min() == by_arm.max()).all()
        is_score = [
            isinstance(each, Recipe) and isinstance(each.name, str) and not each.beyond
            for each in recipes
        ]
        return cls(
            cuts=[np.unique(each) for each in quantiles.T],
            surface=Surface(every, curves, terms, bumps, others=every[:0]),
            treatment=every[fixed_by_arm & (np.ptp(columns, axis=0) > 0)],
            scores=every[is_score],
        )

    def ranks(self, columns: Array) -> Array:
        """Rank each column, so that neither units nor skewness affect where a tree can split."""
        return np.column_stack(list(map(np.searchsorted, self.cuts, columns.T))).astype(float)

    def smooth(self, columns: Array) -> Array:
        """Evaluate the surface, and its curves again times each arm, whose effect may vary."""
        basis = self.surface(columns)
        curves = basis[:, : len(self.surface.curves.groups)]
        return np.hstack([basis, *(curves * columns[:, [arm]] for arm in self.treatment)])

    @property
    def groups(self) -> Array:
        """As `AdditiveBasis.groups`. The treatment and the propensity score are not shrunk."""
        shared, varying = self.surface.groups, self.surface.curves.groups
        shared[1 + self.scores, 0] = 0  # their lines, which follow the intercept
        varying[1:, 0] += shared[:, 0].max()  # new kinds, to be shrunk apart from the shared ones
        return np.vstack([shared, *[varying] * len(self.treatment)])


class Ridge(NamedTuple):
    """A penalised regression's posterior mode, prior precisions and residual variance."""

    coefficients: Array
    precision: Array
    variance: float


def fit_ridge(task: Task, basis: Array, groups: Array) -> Ridge:
    """Fit ``basis``, whose first column is 1, with penalties chosen by empirical Bayes."""
    link, _ = LINKS[task.scale]
    basis, y, weights = basis[task.rows], task.y[task.rows], task.weights[task.rows]
    offset = np.full(len(y), link(np.average(y, weights=weights)))
    penalty, (coefficients,), _ = Regression(task, basis, np.arange(0)).tune(groups, offset)
    # The penalised sum of squares is about nσ², however many coefficients there are.
    misfit = weights @ (y - offset - basis @ coefficients) ** 2 + penalty @ coefficients**2
    variance = max(misfit / len(y), 1e-10) if task.scale == "identity" else 1.0
    # A large table is sampled by outcome, which moves only the intercept (Prentice & Pyke, 1979).
    coefficients[0] += link(np.average(task.y, weights=task.weights))
    return Ridge(coefficients, penalty / variance, variance)
