"""The two regressions: a sum of curves, and a surface that also lets the columns interact."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.learners import products
from bci_helpers.learners.basis import AdditiveBasis
from bci_helpers.learners.process import Bumps
from bci_helpers.learners.ridge import cross_fit_ridge
from bci_helpers.learners.task import Prediction, Task

LINE, PRODUCT, BUMP = 1, 3, 4  # kinds of basis column, numbered as in `AdditiveBasis.groups`
SPLINE_CELLS = 10_000_000  # 80 MB
LEADING = 16  # the most relevant columns get finer curves, steps and trees; the rest keep a line
FAR_OUT = 8  # SDs, which even exponential noise passes only once in 6,000 rows
MAX_BUMPS, ROWS_PER_BUMP = 100, 4  # twice as many bumps were hardly more accurate


def splines(task: Task, earlier: Mapping[str, Prediction]) -> Prediction:
    """Fit a line and a penalised curve in each column.

    The lines may differ between the arms. So may the curves, if no later learner will see to that.
    """
    basis = AdditiveBasis.learn(task.columns[task.rows].astype(float), SPLINE_CELLS)
    groups = basis.groups
    varying = np.flatnonzero((groups[:, 0] <= LINE) | task.alone)
    fit = cross_fit_ridge(task, basis, groups, varying, earlier["averages"])
    return fit._replace(relevance=np.bincount(groups[1:, 1], fit.relevance[1:]))


def surface(task: Task, earlier: Mapping[str, Prediction]) -> Prediction:
    """Fit curves, steps, products and a Gaussian process together, where the splines point.

    A model of treatment, which has no arms, gets no Gaussian process: it did not help.
    """
    additive, columns = earlier["splines"], task.columns[task.rows].astype(float)
    leading = additive.leading(min(LEADING, 1 + len(columns) // 10))
    others = np.setdiff1d(np.arange(columns.shape[1]), leading)
    curves = AdditiveBasis.learn(columns[:, leading], SPLINE_CELLS)
    terms, relevance = find_terms(task, additive, columns, leading, curves(columns[:, leading]))
    if task.arms == 1 and not terms:
        return additive
    count = min(MAX_BUMPS, len(columns) // ROWS_PER_BUMP) if task.arms > 1 else 0
    bumps = Bumps(columns, relevance, max(count, 1))
    basis = Surface(leading, curves, terms, bumps, others)
    groups = basis.groups
    # With many arms there is room for few differences: lines come first, then products.
    priority = np.array([0, 1, 3, 2, 4])[groups[: len(groups) - len(others), 0]]
    varying = np.argsort(priority, kind="stable")
    if terms and task.scale == "identity":
        weights = task.weights.copy()
        weights[task.rows] *= _restraint(task.y[task.rows])
        task = replace(task, weights=weights)
    fit = cross_fit_ridge(task, basis, groups, varying, earlier["averages"])
    return fit._replace(relevance=relevance)


@dataclass(frozen=True, eq=False)
class Surface:
    """A basis: curves in the leading columns, steps and products, bumps, and lines in the rest."""

    leading: Array
    curves: AdditiveBasis
    terms: list[products.Term]
    bumps: Bumps
    others: Array

    def __call__(self, columns: Array) -> Array:
        columns = np.asfortranarray(columns, float)
        curves, found = (
            self.curves(columns[:, self.leading]),
            products.evaluate(self.terms, columns),
        )
        return np.hstack([curves, found.T, self.bumps(columns), columns[:, self.others]])

    @property
    def groups(self) -> Array:
        """As `AdditiveBasis.groups`."""
        return np.array(
            [
                *self.curves.groups,
                *((PRODUCT, number) for number in range(len(self.terms))),
                *((BUMP, 0) for _ in self.bumps.centres),
                *((LINE, len(self.leading) + number) for number in range(len(self.others))),
            ]
        )


def _restraint(y: Array) -> Array:
    """Return weights under which no standardised outcome counts as more than `FAR_OUT` SDs.

    Least squares would bend the products to reach one enormous outcome, and so predict wildly for
    other rows. The other learners and the correction still take that row in full.
    """
    squares, variance = (y - np.median(y)) ** 2 + 1e-9, 1.0
    limit = max(FAR_OUT**2, np.sqrt(len(y)))  # it grows with the table, so that its bias fades
    for _ in range(3):  # the SD must not itself depend on the enormous outcomes
        variance = np.minimum(squares, limit * variance).mean()
    return np.minimum(1, limit * variance / squares)


def find_terms(
    task: Task, additive: Prediction, columns: Array, leading: Array, curves: Array
) -> tuple[list[products.Term], Array]:
    """Search the splines' residuals. Return the terms, and each column's relevance with them."""
    mean = task.mean(additive.central)
    curvature = task.curvature(mean) + 1e-6
    residual, weights = (task.y[task.rows] - mean) / curvature, task.weights[task.rows] * curvature
    # The arms join the search, to find what holds in one arm alone. They are then struck from
    # the terms, because the regression crosses every term with the arms anyway.
    arms = np.eye(task.arms)[task.arm[task.rows], int(task.arms <= 2) :]
    arms -= arms.mean(axis=0)
    with_arms, known = np.hstack([columns, arms]), np.hstack([curves, arms])
    clustering = np.append(task.clustering, np.ones(arms.shape[1]))
    found = products.search(with_arms, leading, known, residual, weights, clustering)
    struck = (tuple(each for each in term if each.column < columns.shape[1]) for term in found)
    terms = [term for term in dict.fromkeys(struck) if products.is_new(term)]

    relevance = additive.relevance.copy()
    for term, values in zip(terms, products.evaluate(terms, columns), strict=True):
        slope = values @ (weights * residual) / (values**2 @ weights + 1e-9)
        relevance[[factor.column for factor in term]] += slope**2 * values.var()
    return terms, relevance
