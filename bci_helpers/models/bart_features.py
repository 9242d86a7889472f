"""What BART sees of a row: ranks for its trees, and a basis for its smooth part."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.models.additive import AdditiveBasis, fit_additive
from bci_helpers.models.base import Fit
from bci_helpers.models.design import Design
from bci_helpers.models.families.links import expit
from bci_helpers.models.priors import fences
from bci_helpers.models.problem import Problem

SCREENING_ROUNDS = 2
SPLINE_CELLS = 10_000_000
RANK_GRID = 256


@dataclass(frozen=True, eq=False)
class Features:
    """A coding of the design's columns and the propensity's log odds, fixed on the fitted rows."""

    design: Design
    propensity: Fit | None
    varying: Array  # which of the columns are not constant
    treatment: Array  # which of those mark an arm, if the treatment is known
    is_score: Array  # which of the others come from the propensity
    bounds: Array  # the others' fences, as 2 × columns
    cuts: list[Array]
    basis: AdditiveBasis
    treatment_mean: Array

    @classmethod
    def learn(cls, problem: Problem, fitted: Array, propensity: Fit | None) -> "Features":
        """Fix the coding on the rows at the positions ``fitted``."""
        columns = _columns(problem.design, propensity, problem.data)[fitted]
        varying = np.ptp(columns, axis=0) > 0
        scores = 0 if propensity is None else max(len(propensity.problem.levels), 2) - 1
        is_score = (np.arange(len(varying)) >= len(varying) - scores)[varying]
        columns = columns[:, varying]
        treatment = np.zeros(columns.shape[1], bool)
        if propensity is not None:
            arms = propensity.problem.y[fitted]
            treatment[_arm_dummies(columns[:, ~is_score], arms, scores)] = True
        grid = np.linspace(0, 1, RANK_GRID)
        cuts = [np.unique(np.quantile(each, grid, method="lower")) for each in columns.T]
        others = columns[:, ~treatment]
        bounds = np.reshape([fences(each) for each in others.T], (-1, 2)).T
        return cls(
            design=problem.design,
            propensity=propensity,
            varying=varying,
            treatment=treatment,
            is_score=is_score[~treatment],
            bounds=bounds,
            cuts=cuts,
            basis=AdditiveBasis.learn(_split_tails(others, bounds), SPLINE_CELLS),
            treatment_mean=columns[:, treatment].mean(axis=0),
        )

    def with_products(self, columns: Array, y: Array, weights: Array, binary: bool) -> "Features":
        """Screen for pairwise interactions, which trees are slow to find among many columns."""
        features = self
        for _ in range(SCREENING_ROUNDS):
            smooth = features.smooth(columns)
            eta = smooth @ fit_additive(smooth, features.groups, y, binary, weights)[0]
            residual = weights * (y - (expit(eta) if binary else eta))
            basis = features.basis.with_products(self._covariates(columns), residual)
            if basis.products == features.basis.products:
                break
            features = replace(features, basis=basis)
        return features

    def columns(self, frame: pd.DataFrame) -> Array:
        return _columns(self.design, self.propensity, frame)[:, self.varying]

    def ranks(self, columns: Array) -> Array:
        """Rank each column, so that neither units nor skewness affect where a tree can split."""
        ranked = [
            np.searchsorted((cuts[1:] + cuts[:-1]) / 2 + 1e-7 * np.diff(cuts), values)
            for cuts, values in zip(self.cuts, columns.T, strict=True)
        ]
        return np.column_stack(ranked or [np.zeros(len(columns))]).astype(float)

    def smooth(self, columns: Array) -> Array:
        """Evaluate the basis, and again times each arm, whose effect may vary smoothly."""
        basis = self.basis(self._covariates(columns))
        if not self.treatment.any():
            return basis
        arms = columns[:, self.treatment] - self.treatment_mean
        return np.hstack([basis, *(basis * arm[:, None] for arm in arms.T)])

    @property
    def groups(self) -> Array:
        """Which smooth coefficients share a prior; the treatment and the propensity are free."""
        main = self.basis.groups
        interactions = main + np.outer(main[:, 0] > 0, [3, 0])
        main[1 + np.flatnonzero(self.is_score), 0] = 0
        return np.vstack([main, *[interactions] * self.treatment.sum()])

    def _covariates(self, columns: Array) -> Array:
        return _split_tails(columns[:, ~self.treatment], self.bounds)


def _arm_dummies(columns: Array, arms: Array, most: int) -> list[int]:
    """Find the first column that marks each arm, for every arm but one."""
    marks = [((arms == arm) == columns.T).all(axis=1) for arm in range(most + 1)]
    return [each.argmax() for each in marks if each.any()][:most]


def _split_tails(columns: Array, bounds: Array) -> Array:
    """Give what lies beyond a column's fences a column of its own.

    A few far-out values, real or codes such as 999, then cannot flatten the line through the rest.
    """
    fenced = np.isfinite(bounds[0])
    if not fenced.any():
        return columns
    inside = np.clip(columns, *bounds)
    return np.hstack([inside, (columns - inside)[:, fenced]])


def _columns(design: Design, propensity: Fit | None, frame: pd.DataFrame) -> Array:
    columns = design.fixed(frame)
    if propensity is None:
        return columns
    central = propensity.central_log_probabilities(propensity.problem.recode(frame))
    return np.column_stack([columns, central[:, 1:] - central[:, :1]])
