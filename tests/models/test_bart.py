"""The BART engine against known truths."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from bci_helpers.estimators.overlap import check_overlap
from scipy.special import ndtr

import bci_helpers as bci
from bci_helpers.estimators.inputs import read_propensity
from bci_helpers.models.additive import AdditiveBasis
from bci_helpers.models.forest import Sampler


def surface(frame):
    """A box, which no sum of splines and pairwise products can draw."""
    return 2.0 * ((frame["u"] > 0) & (frame["v"] > 0) & (frame["w"] > 0)) + frame["u"] / 2


def rows(count, seed):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(count, 3)), columns=[*"uvw"])


@pytest.mark.parametrize("binary", [False, True])
def test_it_predicts_new_rows_better_than_splines_with_interactions(binary):
    rng, data, new = np.random.default_rng(0), rows(2000, 1), rows(500, 2)
    latent = surface(data) - 0.5 + rng.normal(size=2000)
    data["y"] = latent > 0 if binary else latent
    truth = (ndtr if binary else np.asarray)(surface(new) - 0.5)
    trees = bci.fit("y ~ u + v + w", data, engine="bart", draws=400, seed=1)
    splines = "y ~ bs(u, df=4) + bs(v, df=4) + bs(w, df=4) + u:v + u:w + v:w"
    errors = [
        (fit.predict(new).mean(axis=0) - truth) ** 2
        for fit in (trees, bci.fit(splines, data, draws=400, seed=1))
    ]
    gain = errors[1] - errors[0]
    assert gain.mean() > 3 * gain.std() / np.sqrt(len(new))  # a paired test on the new rows
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(trees)).predict(new), trees.predict(new)
    )
    stored = ndtr(trees.fitted_score) if binary else trees.fitted_score
    eta = trees.linear_predictor(trees.data)(slice(0, 2000)).mean(axis=1)
    np.testing.assert_allclose(ndtr(eta) if binary else eta, stored, atol=1e-8)


def test_the_trees_trust_rows_with_more_weight():
    """Precise rows say that a step is +1 and noisy ones that it is −1."""
    rng = np.random.default_rng(0)
    side, precise = np.repeat([0.0, 1.0], 400), np.tile([True, False], 400)
    y = np.where(precise, side, -side) + rng.normal(0, 0.1, 800)
    intercept, weights = np.ones((800, 1)), np.where(precise, 1.98, 0.02)
    sampler = Sampler(side[:, None], intercept, np.zeros((1, 2), int), y, weights, False)
    fitted = np.mean([each for _, each in sampler.chain(100, rng)], axis=0)
    assert fitted[-1] - fitted[0] == pytest.approx(0.98, abs=0.06)  # 4 posterior SDs


def test_screening_finds_a_real_product_among_many_columns():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(500, 30))
    basis = AdditiveBasis.learn(columns, 1e6)
    residual = columns[:, 3] * columns[:, 17] + rng.normal(size=500)
    assert basis.with_products(columns, residual).products[0] == (3, 17)


@pytest.fixture(scope="module")
def nets():
    study = bci.simulate.mosquito_nets(1500, seed=0)
    terms = " + ".join(study.covariates)
    options = {"data": study.data, "engine": "bart", "draws": 400, "seed": 1}
    propensity = bci.fit(f"net ~ {terms}", **options)
    return (
        study,
        bci.fit(f"malaria_risk ~ net + {terms}", propensity=propensity, **options),
        propensity,
    )


def test_every_estimator_that_takes_bart_finds_the_truth(nets):
    study, outcome, propensity = nets
    for effect in (
        bci.g_computation(outcome, "net", population=True),
        bci.one_step(outcome, propensity),
        bci.entropic_tilting(outcome, propensity),
    ):
        assert abs(effect.mean - study.ate) < 4 * effect.sd
    typical = bci.g_computation(outcome, "net", at="typical")
    assert (study.mu1 - study.mu0).min() < typical.mean < 0
    with pytest.raises(ValueError, match="not BART"):
        bci.iptw(propensity, "malaria_risk")


def test_overfitted_trees_raise_no_false_alarm_but_still_see_a_real_gap():
    for seed in range(50):  # every row of this design could have been in either arm
        study = bci.simulate.orihara(200, seed=seed)
        fit = bci.fit("a ~ x1 + x2 + x3 + x4", study.data, engine="bart", draws=100, seed=1)
        model = read_propensity(fit)
        check_overlap("ate", model.treated, model.log_odds, trees=True)
    data = study.data.assign(a=model.treated & (study.data["x1"] > 0.3))
    options = {"data": data, "engine": "bart", "draws": 200, "seed": 1}
    with pytest.raises(bci.OverlapError):
        bci.one_step(bci.fit("y ~ a + x1", **options), bci.fit("a ~ x1", **options))


def test_separated_arms_have_no_overlap_population_under_trees_either():
    data = bci.simulate.orihara(300, seed=0).data.eval("a = x1 > 0")
    options = {"data": data, "engine": "bart", "draws": 200, "seed": 1}
    pair = bci.fit("y ~ a + x1", **options), bci.fit("a ~ x1", **options)
    with pytest.raises(bci.OverlapError, match="do not overlap"):
        bci.one_step(*pair, estimand="ato")


def test_chains_that_disagree_about_the_effect_are_refused(nets):
    outcome = nets[1]
    smooth = outcome.smooth.copy()
    smooth[:100, smooth.shape[1] // 2] += 0.1  # the treatment's coefficient, in one chain
    with pytest.raises(bci.ConvergenceError, match="chains disagree about the effect"):
        bci.g_computation(replace(outcome, smooth=smooth), "net")
