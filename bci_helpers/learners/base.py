"""The stack's four base learners, from the simplest to the most flexible.

- `averages`: a mean for each arm and each postcode, from which the others start. "Postcode" stands
  for any category with too many levels to give each one a column.
- `splines`: a sum of curves.
- `surface`: a regression that also lets the columns interact.
- `trees`: boosted trees, which mend what the regressions have missed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bci_helpers.core.blocks import Array, import_quietly, in_parallel
from bci_helpers.core.links import LINKS
from bci_helpers.learners import interactions
from bci_helpers.learners.basis import BUMP, LINE, PRODUCT, AdditiveBasis
from bci_helpers.learners.interactions import Bumps
from bci_helpers.learners.ridge import FIRST_PENALTY, MAX_MOVE, cross_fit_ridge
from bci_helpers.learners.task import FOLDS, Prediction, Task

# Heuristics, all of them.
SLIVER = 0.1  # of a row at the overall mean, which keeps an arm with no events in range
SWEEPS = 6  # of backfitting to find the postcodes' variance, and as many again to settle
# Shrinking a postcode's effect in both models leaves part of its confounding, however many
# postcodes there are. So a model of an outcome or a dose keeps only this share of the best penalty.
OUTCOME_SHRINKAGE = 0.01

SPLINE_CELLS = 10_000_000  # 80 MB
LEADING = 16  # the most relevant columns get finer curves, steps and trees; the rest keep a line
FAR_OUT = 8  # SDs, which even exponential noise passes only once in 6,000 rows
MAX_BUMPS, ROWS_PER_BUMP = 100, 4  # twice as many bumps were hardly more accurate

OBJECTIVES = {"identity": "regression", "logit": "cross_entropy", "log": "poisson"}
TREES = 30  # few and small, as they start from a good fit; the stack decides how far to trust them
MIN_LEAF = 10
SETTINGS = {
    "learning_rate": 0.2,
    "num_leaves": 6,
    "min_data_in_leaf": MIN_LEAF,
    "lambda_l2": 1,  # keeps a leaf with almost no expected events from leaping
    "max_bin": 63,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


def averages(task: Task, earlier: Mapping[str, Prediction]) -> Prediction:
    """Predict each arm's mean in the other folds, plus the effects of the row's postcodes."""
    predicted = np.empty((*task.sources.shape, task.arms))
    fitted, by_model = np.empty((task.models, len(task.rows))), np.empty((task.models, task.arms))
    link, _ = LINKS[task.scale]
    others = _arms_and_curves(task) if task.levels else None
    # For each large category, levels × models. A new level reads the last row, which stays zero.
    by_level = [np.zeros((codes.max() + 2, task.models)) for codes in task.levels]
    for model in range(task.models):
        weights = task.weights * (task.folds != model)
        overall = (weights @ task.y + SLIVER * task.mean(np.zeros(1))) / (weights.sum() + SLIVER)
        totals = np.bincount(task.arm, weights * task.y) + SLIVER * overall
        means = link(totals / (np.bincount(task.arm, weights) + SLIVER))
        effects = np.zeros(len(weights))
        if others is not None:
            shifts, found = _postcode_effects(task, weights, means[task.arm], others)
            means = means + shifts
            for table, codes, effect in zip(by_level, task.levels, found, strict=True):
                table[:-1, model] = effect
                effects += effect[codes]
        rows, source = np.nonzero(task.sources == model)
        by_model[model], predicted[rows, source] = means, means + effects[rows, None]
        fitted[model] = (means[task.arm] + effects)[task.rows]
    if task.scale == "logit":  # sampling on the outcome moves the odds, as in a case-control study
        sampled = np.bincount(task.strata[task.rows], minlength=2 * task.arms) + SLIVER
        present = np.bincount(task.strata[task.weights > 0], minlength=2 * task.arms) + SLIVER
        non_events, events = np.log(sampled / present).reshape(-1, 2).T
        fitted += (events - non_events)[task.arm[task.rows]]
    parts = (partial(_predict_averages, by_model, by_level),)
    return Prediction(predicted, fitted, np.zeros(task.columns.shape[1]), parts)


def _predict_averages(means: Array, by_level: list[Array], levels: Array) -> Array:
    """Return rows × folds × arms, given the codes of the large categories (categories × rows)."""
    effects = np.zeros((levels.shape[1], len(means)))
    for table, codes in zip(by_level, levels, strict=True):
        effects += table[codes]
    return (means + effects[..., None])[:, :FOLDS]


def _arms_and_curves(task: Task) -> Array:
    """Return what is fitted alongside the postcodes, lest they take its credit."""
    columns = task.columns[task.rows].astype(float)
    width = min(len(task.y) / 50, SPLINE_CELLS / len(task.y))
    curves = AdditiveBasis.learn(columns, width * len(columns))(task.columns)
    return np.hstack([np.eye(task.arms)[task.arm], curves[:, 1:]])


def _postcode_effects(
    task: Task, weights: Array, eta: Array, others: Array
) -> tuple[Array, list[Array]]:
    """Backfit random effects on top of ``eta``. Return the arms' shifts and the levels' effects."""
    ridge = np.where(np.arange(others.shape[1]) < task.arms, SLIVER, FIRST_PENALTY)
    slopes, total = np.zeros(len(ridge)), np.zeros(len(eta))
    effects = [np.zeros(codes.max() + 1) for codes in task.levels]
    penalties = np.ones(len(effects))
    for sweep in range(2 * SWEEPS):
        mean = task.mean(eta + total)
        if sweep == 0 or (task.scale != "identity" and sweep % 3 == 0):
            hessian = (others.T * (weights * task.curvature(mean))) @ others + np.diag(ridge)
        step = np.linalg.solve(hessian, (weights * (task.y - mean)) @ others - ridge * slopes)
        change = others @ step
        length = 1 if task.scale == "identity" else MAX_MOVE / max(np.abs(change).max(), MAX_MOVE)
        slopes, eta = slopes + length * step, eta + length * change
        if sweep == SWEEPS and (task.arms > 1 or task.scale != "logit"):
            penalties *= OUTCOME_SHRINKAGE
        for k, (codes, effect) in enumerate(zip(task.levels, effects, strict=True)):
            mean = task.mean(eta + total)
            information = np.bincount(codes, weights * task.curvature(mean))
            gradient = np.bincount(codes, weights * (task.y - mean)) - penalties[k] * effect
            step = np.clip(gradient / (information + penalties[k]), -1, 1)
            effect += step
            total += step[codes]
            if sweep < SWEEPS:  # MacKay's update, as for the splines
                misfit = weights @ (task.y - mean) ** 2 / (information.sum() + SLIVER)
                variance = 1 if task.scale == "logit" else misfit
                determined = np.sum(information / (information + penalties[k]))
                penalties[k] = max(variance * determined / (effect @ effect + 1e-9), 1e-3)
    return slopes[: task.arms], effects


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
    terms: list[interactions.Term]
    bumps: Bumps
    others: Array

    def __call__(self, columns: Array) -> Array:
        columns = np.asfortranarray(columns, float)
        curves, found = (
            self.curves(columns[:, self.leading]),
            interactions.evaluate(self.terms, columns),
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
) -> tuple[list[interactions.Term], Array]:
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
    found = interactions.search(with_arms, leading, known, residual, weights, clustering)
    struck = (tuple(each for each in term if each.column < columns.shape[1]) for term in found)
    terms = [term for term in dict.fromkeys(struck) if interactions.is_new(term)]

    relevance = additive.relevance.copy()
    for term, values in zip(terms, interactions.evaluate(terms, columns), strict=True):
        slope = values @ (weights * residual) / (values**2 @ weights + 1e-9)
        relevance[[factor.column for factor in term]] += slope**2 * values.var()
    return terms, relevance


def trees(task: Task, earlier: Mapping[str, Prediction]) -> Prediction:
    """Boost from the ``interactions`` learner, on the leading columns and the arm."""
    lightgbm = import_quietly("lightgbm")
    start, arms = earlier["interactions"], np.eye(task.arms, dtype=np.float32)
    leading = start.leading(LEADING)
    columns, y = task.columns[:, leading], task.y[task.rows]
    settings = SETTINGS | {"objective": OBJECTIVES[task.scale]}
    features = np.hstack([columns[task.rows], arms[task.arm[task.rows]]])
    binned = lightgbm.Dataset(features, y, weight=task.weights[task.rows], params=settings)
    binned.construct()
    predicted = start.predicted.copy()

    def boost(model: int) -> Any:
        kept = task.folds[task.rows] != model
        rows, source = np.nonzero(task.sources == model)
        if kept.sum() < 2 * MIN_LEAF or np.ptp(y[kept]) == 0 or not rows.size:
            return None  # nothing to split, or nothing to predict
        training = binned.subset(np.flatnonzero(kept).tolist()).construct()
        booster = lightgbm.Booster(settings, training.set_init_score(start.fitted[model, kept]))
        for _ in range(TREES):
            booster.update()
        predicted[rows, source] += _under_each_arm(booster, arms, columns[rows])
        return booster.free_dataset()

    boosters = in_parallel(boost, range(task.models)[::-1])[::-1][:FOLDS]  # the longest first
    part = partial(_predict_trees, boosters, arms, leading)
    return start._replace(predicted=predicted, parts=(*start.parts, part))


def _predict_trees(boosters: list[Any], arms: Array, leading: Array, columns: Array) -> Array:
    added = np.zeros((len(columns), FOLDS, len(arms)))
    for fold, booster in enumerate(boosters):
        if booster is not None:
            added[:, fold] = _under_each_arm(booster, arms, columns[:, leading])
    return added


def _under_each_arm(booster: Any, arms: Array, columns: Array) -> Array:
    tables = (np.hstack([columns, np.tile(indicators, (len(columns), 1))]) for indicators in arms)
    return np.column_stack(
        [booster.predict(each, raw_score=True, num_threads=1) for each in tables]
    )
