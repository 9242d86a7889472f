"""Two regressions for how an effect varies: a few steps, and a smooth surface in their columns.

A sum of curves can only blur a threshold. The steps start from a constant, so that a threshold
competes fairly. The surface has far less to learn than one in all of the columns.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, softmax

from bci_helpers.core.blocks import Array
from bci_helpers.learners.base import SPLINE_CELLS, Surface
from bci_helpers.learners.basis import FREE, AdditiveBasis, updated_precision
from bci_helpers.learners.interactions import Bumps, Factor, Term, evaluate, search

# All are heuristics, which benchmarks/cate_study.py puts to the test.
SEARCHED = 8  # columns; an effect that needs more is better left to the stack
MIN_Z_SQUARED = 7.0  # a term's squared z-score: about the largest that a dozen useless ones give
PAIRED = 6  # factors, whose products are tried without the search's high bar
FAR = 4.0  # in SDs: a column goes no further, lest one row decide a product
BUMPS = 30  # centres of the Gaussian process


class SoftStep(Factor):
    """A step whose place is uncertain: normal, with the mean ``cut`` and the SD ``width``."""

    width: float

    def __call__(self, columns: Array) -> Array:
        above = ndtr((columns[:, self.column] - self.cut) / self.width)
        return (above - self.share) / _spread(self)


class Shapes(NamedTuple):
    """Both fitted regressions."""

    searched: Array  # positions of the columns that the terms are made of
    terms: list[Term]
    term_coefficients: Array
    surface: Surface
    surface_coefficients: Array

    @classmethod
    def fit(
        cls, columns: Array, y: Array, weights: Array, clustering: Array, noise: float, prior: float
    ) -> "Shapes":
        """Fit ``y``, whose variance is ``noise / weights``. ``prior`` is a coefficient's."""
        # Rank the columns by how strongly y follows each, or its distance from zero.
        columns = columns.clip(-FAR, FAR)
        gradient = weights * (y - np.average(y, weights=weights))
        strength = (gradient @ columns) ** 2 + (gradient @ np.abs(columns)) ** 2
        searched = np.argsort(-strength)[:SEARCHED]
        chosen, every = np.asfortranarray(columns[:, searched], float), np.arange(len(searched))

        regression = _Regression(chosen, y, weights / noise, prior)
        found = search(chosen, every, np.ones((len(y), 1)), y, weights, clustering[searched])
        lines = [(Factor(column),) for column in every.tolist()]
        terms, _ = regression.prune([(), *found, *lines])
        pairs = combinations(sorted(_factors(terms)[:PAIRED]), 2)
        terms += [pair for pair in pairs if pair[0].column != pair[1].column and pair not in terms]
        terms, coefficients = regression.prune(terms)
        terms, coefficients = regression.prune(regression.soften(terms, coefficients))

        used = np.unique([factor.column for factor in _factors(terms)] or [0])
        curves = AdditiveBasis.learn(chosen[:, used], SPLINE_CELLS)
        bumps = Bumps(chosen, 1.0 * np.isin(every, used), BUMPS)
        surface = Surface(used, curves, [], bumps, others=every[:0])
        smooth = _fit_ridge(surface(chosen), surface.groups, y, weights)
        return cls(searched, terms, coefficients, surface, smooth)

    def __call__(self, columns: Array) -> list[Array]:
        """Return the steps' predictions, and the surface's."""
        chosen = columns[:, self.searched].clip(-FAR, FAR).astype(float)
        steps = self.term_coefficients @ evaluate(self.terms, chosen)
        return [steps, self.surface(chosen) @ self.surface_coefficients]


class _Regression(NamedTuple):
    """A Bayesian linear regression on terms, of which the first is the constant."""

    columns: Array
    y: Array
    precision: Array  # of each row
    prior: float

    def prune(self, terms: list[Term]) -> tuple[list[Term], Array]:
        """Drop the weakest term while it is weak. Return the rest, and their coefficients."""
        values, kept = evaluate(terms, self.columns), list(range(len(terms)))
        information = (values * self.precision) @ values.T
        information += np.diag([bool(term) / self.prior for term in terms])
        gradient = values @ (self.precision * self.y)
        while True:
            covariance = np.linalg.inv(information[np.ix_(kept, kept)])
            coefficients = covariance @ gradient[kept]
            z_squared = (coefficients**2 / covariance.diagonal())[1:]
            if z_squared.min(initial=np.inf) > MIN_Z_SQUARED:
                return [terms[position] for position in kept], coefficients
            del kept[1 + z_squared.argmin()]

    def soften(self, terms: list[Term], coefficients: Array) -> list[Term]:
        """Give each step in turn the posterior of its place, given everything else."""
        for step in [factor for factor in _factors(terms) if factor.share]:
            values = self.columns[:, step.column]
            others = [tuple(factor for factor in term if factor != step) for term in terms]
            involved = coefficients * [step in term for term in terms]
            height = involved @ evaluate(others, self.columns) / _spread(step)
            residual = self.y - coefficients @ evaluate(terms, self.columns)
            residual += height * (values > step.cut)
            # What the log likelihood gains from each row that lies above the step.
            gain = self.precision * height * (residual - height / 2)
            distinct, rank = np.unique(values, return_inverse=True)
            places = (distinct[:-1] + distinct[1:]) / 2
            posterior = softmax(-np.bincount(rank, gain).cumsum()[:-1])
            soft = SoftStep(step.column, posterior @ places, step.share)
            soft.width = np.sqrt(posterior @ (places - soft.cut) ** 2) + 1e-6
            terms = [tuple(soft if factor == step else factor for factor in term) for term in terms]
        return terms


def _factors(terms: list[Term]) -> list[Factor]:
    return list(dict.fromkeys(factor for term in terms for factor in term))


def _spread(step: Factor) -> float:
    return (step.share * (1 - step.share)) ** 0.5


def _fit_ridge(matrix: Array, groups: Array, y: Array, weights: Array) -> Array:
    """Fit a ridge regression whose penalties maximise the marginal likelihood (MacKay, 1992)."""
    precision, variance = np.where(groups[:, 0] == 0, FREE, 1.0), 1.0
    gram, target = (matrix.T * weights) @ matrix, (weights * y) @ matrix
    for _ in range(12):
        covariance = np.linalg.inv(gram / variance + np.diag(precision))
        coefficients = covariance @ target / variance
        determined = np.maximum(1 - precision * np.diag(covariance), 1e-9)
        misfit = weights @ (y - matrix @ coefficients) ** 2
        variance = max(misfit / max(len(y) - determined.sum(), 1), 1e-10)
        precision = updated_precision(groups, coefficients, determined, variance)
    return coefficients
