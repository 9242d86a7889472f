"""The BART engine: Bayesian additive regression trees around a smooth additive regression.

Trees alone spend their data imitating straight lines with steps. Here a penalised spline in each
column carries the smooth part, and the trees find the thresholds and interactions that it misses.
"""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Self

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array, Block, stack_blocks
from bci_helpers.core.progress import progress_bar
from bci_helpers.errors import TableError, choose
from bci_helpers.models.additive import AdditiveBasis, fit_additive
from bci_helpers.models.base import Fit, check_same_rows
from bci_helpers.models.design import Design, check_size
from bci_helpers.models.families import expit
from bci_helpers.models.forest import Forests, Sampler, as_dataset

SCREENING_ROUNDS = 2
MAX_ROWS = 1_000_000
SPLINE_CELLS = 10_000_000
RANK_GRID = 256


@dataclass(frozen=True, eq=False)
class Features:
    """What the model sees of a row: ranks for the trees, and a basis for the smooth part."""

    design: Design
    propensity: Fit | None
    varying: Array  # which of the design's columns, and the propensity's score, are not constant
    treatment: Array  # which of those is the treatment, if it is known
    cuts: list[Array]
    basis: AdditiveBasis
    treatment_mean: Array

    @classmethod
    def learn(cls, design: Design, data: pd.DataFrame, propensity: Fit | None) -> "Features":
        """Fix the coding on the fitted rows."""
        columns = _columns(design, propensity, data)
        varying = np.ptp(columns, axis=0) > 0
        columns = columns[:, varying]
        treatment = np.zeros(columns.shape[1], bool)
        if propensity is not None:
            matches = (propensity.y == columns.T).all(1) | (1 - propensity.y == columns.T).all(1)
            treatment[np.flatnonzero(matches)[:1]] = True
        grid = np.linspace(0, 1, RANK_GRID)
        cuts = [np.unique(np.quantile(each, grid, method="lower")) for each in columns.T]
        basis = AdditiveBasis.learn(columns[:, ~treatment], SPLINE_CELLS)
        return cls(
            design, propensity, varying, treatment, cuts, basis, columns[:, treatment].mean(0)
        )

    def with_products(self, columns: Array, y: Array, weights: Array, binary: bool) -> "Features":
        """Screen for pairwise interactions, which trees are slow to find among many columns."""
        features = self
        for _ in range(SCREENING_ROUNDS):
            smooth = features.smooth(columns)
            eta = smooth @ fit_additive(smooth, features.groups, y, binary, weights)[0]
            residual = weights * (y - (expit(eta) if binary else eta))
            basis = features.basis.with_products(columns[:, ~self.treatment], residual)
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
        """Evaluate the basis, and again times the treatment, whose effect may vary smoothly."""
        basis = self.basis(columns[:, ~self.treatment])
        if not self.treatment.any():
            return basis
        return np.hstack([basis, basis * (columns[:, self.treatment] - self.treatment_mean)])

    @property
    def groups(self) -> Array:
        """Which smooth coefficients share a prior; the treatment and the propensity are free."""
        main = self.basis.groups
        interactions = main + np.outer(main[:, 0] > 0, [3, 0])
        if self.propensity is not None and self.varying[-1]:
            main[len(self.basis.means), 0] = 0
        return np.vstack([main, interactions]) if self.treatment.any() else main


def _columns(design: Design, propensity: Fit | None, frame: pd.DataFrame) -> Array:
    columns = design.fixed(frame)
    if propensity is None:
        return columns
    return np.column_stack([columns, propensity.score(propensity.recode(frame))])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BartFit(Fit):
    """A `Fit` whose draws are forests. It has no coefficients to report or to move."""

    features: Features
    forests: Forests
    smooth: Array  # draws × coefficients
    order: Array  # the stored draws that this fit uses
    origin: float
    unit: float
    fitted_score: Array

    @property
    def n_draws(self) -> int:
        return len(self.order)

    def linear_predictor(self, frame: pd.DataFrame) -> Block:
        columns = self.features.columns(frame)
        ranks = self.features.ranks(columns)

        def block(rows: slice) -> Array:
            eta = self.features.smooth(columns[rows]) @ self.smooth.T
            eta += self.forests.predict(as_dataset(ranks[rows])).reshape(eta.shape)
            return self.origin + self.unit * eta[:, self.order]

        return block

    def score(self, frame: pd.DataFrame) -> Array:
        names = list(self.predictors)
        if len(frame) == len(self.data) and frame[names].equals(self.data[names]):
            return self.fitted_score
        eta = self.linear_predictor(frame)
        return stack_blocks(lambda rows: eta(rows).mean(axis=1), len(frame), self.n_draws)

    def select(self, draws: Array) -> Self:
        return replace(self, order=self.order[draws], chains=1)


def fit_bart(
    shared: dict[str, Any], propensity: Fit | None, draws: int, rng: np.random.Generator
) -> BartFit:
    """Sample a probit model for a binary response, and otherwise a Gaussian one for the rate."""
    design, data, exposure = shared["design"], shared["data"], shared["exposure"]
    if design.group:
        raise ValueError('engine="bart" takes no group-level terms: list the column plainly.')
    if len(data) > MAX_ROWS:
        raise TableError(f"BART's limit is {MAX_ROWS:,} rows, and the table has {len(data):,}.")
    if propensity is not None:
        choose(propensity.response, shared["predictors"], "treatment in the outcome model:")
        tables.check_roles(propensity.predictors, outcome=shared["response"])
        check_same_rows(shared["table"], propensity, [])
    features = Features.learn(design, data, propensity)
    check_size(len(data), len(features.groups))
    columns, binary = features.columns(data), shared["family"] == "bernoulli"
    rate = shared["y"] / exposure
    origin, unit = (0.0, 1.0) if binary else (rate.mean(), rate.std() or 1.0)
    y, weights = (rate - origin) / unit, exposure / exposure.mean()
    features = features.with_products(columns, y, weights, binary)
    sampler = Sampler(
        features.ranks(columns), features.smooth(columns), features.groups, y, weights, binary
    )

    # A chain of trees explores slowly, so a longer run gets more chains as well as longer ones.
    chains = 4 if draws < 800 else 8 if draws < 3200 else 16
    per_chain = ceil(draws / chains)
    smooth, total = [], np.zeros(len(data))
    with progress_bar(chains * per_chain, "BART") as bar:
        for stream in rng.spawn(chains):
            for coefficients, fitted in sampler.chain(per_chain, stream):
                smooth.append(coefficients)
                total += fitted
                bar.update()
    return BartFit(
        **shared,
        link="probit" if binary else "identity",
        engine="bart",
        diagnostics={"trees": sampler.forests.num_trees, "chains": chains},
        chains=chains,
        features=features,
        forests=sampler.forests,
        smooth=np.array(smooth),
        order=np.arange(len(smooth)),
        origin=origin,
        unit=unit,
        fitted_score=origin + unit * total / len(smooth),
    )
