"""Each learner against an independent implementation, or a truth that it should find."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest
from scipy.linalg import helmert
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import BayesianRidge, Ridge

from bci_helpers.core.links import CUMULANTS
from bci_helpers.learners import base, interactions, ridge
from bci_helpers.learners.base import averages
from bci_helpers.learners.basis import AdditiveBasis
from bci_helpers.learners.interactions import Bumps
from bci_helpers.learners.task import FOLDS, Prediction, Task, spread_sample

ROWS = 600
GROUPS = np.array([(0, 0), (1, 0), (1, 1), (1, 2)])


def make_task(scale="identity", arms=3):
    rng = np.random.default_rng(0)
    columns, arm = rng.normal(size=(ROWS, 3)), rng.integers(arms, size=ROWS)
    mean = CUMULANTS[scale](0.5 * columns[:, 0] + 0.3 * arm * columns[:, 1])[1]
    draw = {"identity": rng.normal, "logit": lambda p: rng.binomial(1, p), "log": rng.poisson}
    weights, folds = rng.uniform(0.5, 1.5, ROWS), np.arange(ROWS) % FOLDS
    return Task(columns, [], arm, draw[scale](mean) * 1.0, weights, folds, scale, refit=True)


def lines(columns):
    return np.column_stack([np.ones(len(columns)), columns])


def from_zero(task):
    return Prediction(np.zeros((ROWS, 2, task.arms)), np.zeros((FOLDS + 1, ROWS)), np.ones(3))


@pytest.mark.parametrize("scale", ["identity", "logit", "log"])
def test_the_ridge_agrees_with_a_naive_loop_over_folds(scale, monkeypatch):
    """The loop never sees the held-out rows, so only the penalty can carry their outcomes."""
    task, penalty = make_task(scale), 7.0
    tune = ridge.Regression.tune
    monkeypatch.setattr(ridge, "TOLERANCE", 1e-12)
    monkeypatch.setattr(
        ridge.Regression, "tune", lambda *given: (np.full(8, penalty), *tune(*given)[1:])
    )
    predicted, *_ = ridge.cross_fit_ridge(task, lines, GROUPS, np.array([0, 2]), from_zero(task))

    def crossed(arm):
        shared = lines(task.columns)
        return np.hstack([shared, *(shared[:, [0, 2]] * each[arm, None] for each in helmert(3))])

    def loss(coefficients, kept, penalty):
        eta = crossed(task.arm)[kept] @ coefficients
        misfit = task.weights[kept] @ (CUMULANTS[scale](eta)[0] - task.y[kept] * eta)
        return misfit + penalty * coefficients @ coefficients / 2

    for fold in range(FOLDS):
        held = task.folds == fold
        best = minimize(loss, np.zeros(8), args=(~held, penalty)).x
        for arm in range(3):
            expected = crossed(np.full(ROWS, arm))[held] @ best
            assert predicted[held, 0, arm] == pytest.approx(expected, abs=1e-4)
    refit = minimize(loss, np.zeros(8), args=(slice(None), penalty / 4)).x
    for arm in range(3):
        assert predicted[:, 1, arm] == pytest.approx(crossed(np.full(ROWS, arm)) @ refit, abs=1e-4)


def test_the_penalty_is_the_one_that_scikit_learn_finds():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(ROWS, 60))
    y = rng.normal(columns @ rng.normal(0, 0.08, 60))
    task = replace(make_task(arms=1), columns=columns, y=y, weights=np.ones(ROWS))
    regression = ridge.Regression(task, columns, np.array([0]))
    penalty, _, _ = regression.tune(np.tile([1, 0], (60, 1)), np.zeros(ROWS))
    reference = BayesianRidge(fit_intercept=False).fit(columns, y)
    assert penalty == pytest.approx(reference.lambda_ / reference.alpha_, rel=0.01)


def test_a_bump_at_every_row_is_the_exact_gaussian_process(monkeypatch):
    monkeypatch.setattr("bci_helpers.learners.interactions.ROWS_PER_CENTRE", 1)
    rng = np.random.default_rng(0)
    columns, new, y = rng.normal(size=(40, 2)), rng.normal(size=(9, 2)), rng.normal(size=40)
    bumps = Bumps(columns, np.array([1.0, 0.2]), 40)
    ours = Ridge(0.1, fit_intercept=False).fit(bumps(columns), y).predict(bumps(new))
    exact = GaussianProcessRegressor(Matern(1 / bumps.stretch, nu=1.5), alpha=0.1, optimizer=None)
    assert ours == pytest.approx(exact.fit(columns, y).predict(new), abs=1e-3)


def search(columns, y):
    ones = np.ones(len(y))
    return interactions.search(columns, np.arange(5), lines(columns), y, ones, ones[:20])


def test_the_search_finds_a_step_and_a_product_of_three():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 20))
    found = search(x, rng.normal(2 * (x[:, 1] > 0.5) + x[:, 7] * x[:, 12] * (1 + x[:, 15])))
    assert (7, 12, 15) in [tuple(factor.column for factor in term) for term in found]
    cuts = [term[0].cut for term in found if len(term) == 1 and term[0].column == 1]
    assert cuts[0] == pytest.approx(0.5, abs=0.09)  # the gap between two cuts


def test_the_search_seldom_finds_anything_in_noise():
    rng = np.random.default_rng(0)
    finds = [bool(search(rng.normal(size=(300, 20)), rng.standard_t(3, 300))) for _ in range(40)]
    assert np.mean(finds) < 0.25


def test_the_search_seldom_finds_anything_when_the_known_columns_are_many():
    rng = np.random.default_rng(0)
    ones, finds = np.ones(300), []
    for _ in range(40):
        x, y = rng.normal(size=(300, 120)), rng.normal(size=300)
        finds.append(bool(interactions.search(x, np.arange(16), lines(x), y, ones, ones[:120])))
    assert np.mean(finds) < 0.25


def test_a_product_with_a_step_brings_the_plain_product():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 20))
    found = search(x, rng.normal(2 * (x[:, 1] > 0.5) * x[:, 9]))
    assert (interactions.Factor(1), interactions.Factor(9)) in found


@pytest.mark.parametrize("refit", [False, True])
def test_the_trees_agree_with_lightgbm_fitted_to_the_other_folds_or_to_all(refit):
    task = make_task(arms=2)
    task = replace(task, columns=np.round(task.columns.clip(-2, 2)))  # so that binning is moot
    start = from_zero(task)._replace(fitted=np.tile(task.columns[:, 0], (FOLDS + 1, 1)))
    predicted = base.trees(task, {"interactions": start}).predicted[:, int(refit)]
    features, held = np.hstack([task.columns, np.eye(2)[task.arm]]), task.folds == 3
    kept = ~held | refit
    data = lightgbm.Dataset(
        features[kept], task.y[kept], weight=task.weights[kept], init_score=features[kept, 0]
    )
    expected = lightgbm.train(base.SETTINGS, data, base.TREES).predict(features[held])
    assert predicted[held, task.arm[held]] == pytest.approx(expected, abs=1e-6)


def test_the_averages_are_the_other_folds_weighted_means():
    task = make_task()
    rows = (task.folds != 0) & (task.arm == 2)
    expected = np.average(task.y[rows], weights=task.weights[rows])
    assert averages(task, {}).held_out[0, 2] == pytest.approx(expected, abs=1e-3)


def test_a_folds_outcomes_do_not_reach_its_postcode_effects():
    task = replace(make_task(), levels=[np.arange(ROWS) % 47])
    held = task.folds == 0
    before, after = (averages(each, {}).held_out for each in (task, replace(task, y=task.y + held)))
    assert np.array_equal(before[held], after[held])
    assert not np.allclose(before[~held], after[~held])


def test_a_sample_covers_the_rows_and_every_step_of_a_cycle():
    sample = spread_sample(np.arange(10_000), 1000)
    assert np.bincount(sample // 1000) == pytest.approx(100, abs=5)
    assert np.bincount(sample % 10) == pytest.approx(100, abs=5)


def test_the_spline_basis_is_the_same_however_wild_a_wild_value_is():
    x = np.random.default_rng(0).normal(size=(500, 1))
    wild, wilder = (np.vstack([x, [[value]]]) for value in (99.0, 1e9))
    assert AdditiveBasis.learn(wild, 1e6)(x) == pytest.approx(AdditiveBasis.learn(wilder, 1e6)(x))
