"""Numeric treatments, against least squares, DoubleML and a known curve."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from peers import double_ml_slope
from scipy.special import expit

import bci_helpers as bci

STUDY = bci.simulate.doses(1500, seed=4)
NAMES = {"treatment": "dose", "outcome": "y", "covariates": STUDY.covariates, "seed": 1}


def slope(data=STUDY.data, **options):
    return bci.estimate(data, **NAMES | {"estimand": "slope"} | options)


def curve(data=STUDY.data, **options):
    return bci.dose_response(data, **NAMES | {"at": [4, 6], "reference": 5} | options)


@pytest.mark.parametrize("cluster", [None, "site"])
def test_with_no_covariates_the_slope_is_least_squares_with_a_sandwich(cluster):
    rng, site = np.random.default_rng(0), np.repeat(np.arange(300), 5)
    dose = rng.normal(size=300)[site] + rng.normal(size=1500)
    y = 2 * dose + 2 * rng.normal(size=300)[site] + dose * rng.normal(size=1500)
    data = pd.DataFrame({"dose": dose, "y": y, "site": site})
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": site}} if cluster else {}
    fit = smf.ols("y ~ dose", data).fit(**{"cov_type": "HC1"} | robust)
    effect = slope(data, covariates=[], cluster=cluster)
    assert effect.mean == pytest.approx(fit.params["dose"], abs=0.1 * effect.sd)
    assert effect.sd == pytest.approx(fit.bse["dose"], rel=0.08)


def test_the_slope_agrees_with_double_ml_and_the_truth_where_regression_fails():
    study = bci.simulate.doses(5000, seed=1)
    ours, peer = slope(study.data), double_ml_slope(study, 1)
    assert abs(ours.mean - peer.mean) < 2 * peer.sd  # the same data, so well within one's error
    assert ours.sd == pytest.approx(peer.sd, rel=0.15)
    assert abs(ours.mean - study.slope) < 3 * ours.sd
    assert study.slope - np.polyfit(study.data["dose"], study.data["y"], 1)[0] > 10 * ours.sd


def test_each_segment_has_its_own_slope_and_the_conditional_slopes_find_them():
    effects = slope(by="segment")
    gap = effects["b"] - effects["a"]
    assert abs(gap.mean - 1) < 3 * gap.sd
    table, truth = slope().cate(), STUDY.mu1 - STUDY.mu0
    assert np.sqrt(np.mean((table["mean"] - truth) ** 2)) < 0.6 * truth.std()
    assert effects["a"].cate().index.equals(STUDY.data.query("segment == 'a'").index)


@settings(max_examples=3, deadline=None, derandomize=True)
@given(st.floats(0.01, 100), st.floats(-1000, 1000))
def test_units_origins_and_order_change_only_the_units(unit, origin):
    data = STUDY.data[:400]
    moved = data.assign(dose=origin + unit * data["dose"], y=3 * data["y"] - origin)[::-1]
    assert slope(moved).mean * unit / 3 == pytest.approx(slope(data).mean, rel=1e-5)
    at, reference = origin + 6 * unit, origin + 5 * unit
    effect = curve(moved, at=[at], reference=reference)[at]
    assert effect.mean / 3 == pytest.approx(curve(data, at=[6])[6].mean, rel=1e-4)


def test_the_curve_bends_as_the_truth_does():
    study = bci.simulate.doses(8000, seed=2)
    effects = curve(study.data, at=[3.5, 5, 6.5])
    assert list(effects) == [3.5, 5, 6.5] and not effects[5].draws.any()
    for dose in 3.5, 6.5:
        truth, effect = study.response(dose), effects[dose]
        assert abs(effect.mean - (truth - study.response(5))) < 3 * effect.sd
        assert abs(effect.arms["mean"][dose] - truth) < 3 * effect.arms["sd"][dose]
    np.testing.assert_allclose(
        (effects[6.5] - effects[3.5]).draws, effects[6.5].draws - effects[3.5].draws
    )


def test_a_few_randomised_doses_give_each_doses_mean():
    rng = np.random.default_rng(0)
    dose = rng.choice([0, 10, 20, 40], 2000)
    data = pd.DataFrame({"dose": dose, "y": rng.binomial(1, expit(np.sin(dose) - 1))})
    options = {"covariates": [], "randomised": True, "contrast": "ratio"}
    effects, means = curve(data, at=[10, 40], reference=0, **options), data.groupby("dose")["y"]
    for dose, effect in effects.items():
        assert effect.mean == pytest.approx(means.mean()[dose] / means.mean()[0], abs=effect.sd / 4)
        assert effect.arms["rows"][dose] == means.size()[dose]
    with pytest.raises(bci.OverlapError, match="do not support dose = 30"):
        curve(data, at=[30], reference=0, **options)


def test_a_jump_from_no_dose_to_a_small_one_is_kept():
    rng = np.random.default_rng(0)
    dose = rng.exponential(size=3000) * rng.integers(2, size=3000)
    data = pd.DataFrame({"dose": dose, "y": rng.normal(dose > 0)})
    effect = curve(data, at=[0.05], reference=0, covariates=[])[0.05]
    assert abs(effect.mean - 1) < 3 * effect.sd < 0.5


def test_many_small_groups_are_adjusted_for_in_full():
    rng, product = np.random.default_rng(0), np.repeat(np.arange(400), 5)
    appeal, noise = rng.normal(size=400)[product], 0.3 * rng.normal(size=(2, 2000))
    data = pd.DataFrame({"product": pd.Categorical(product), "dose": appeal + noise[0]})
    effect = slope(data.assign(y=2 * appeal - data["dose"] + noise[1]), covariates=["product"])
    assert abs(effect.mean + 1) < 3 * effect.sd < 0.15


def test_dropout_and_sampling_weights_are_honoured():
    rng, data = np.random.default_rng(0), bci.simulate.doses(9000, bend=0, seed=3).data
    chance = np.where(data["segment"] == "b", 0.9, 0.3)  # the steeper segment is oversampled
    data = data.assign(w=1 / chance)[rng.random(len(data)) < chance]
    data["y"] = data["y"].mask(rng.random(len(data)) < expit(data["dose"] - 6.5))
    options = {"weights": "w", "missing": "at_random"}
    for effect in slope(data, **options), curve(data, at=[6], **options)[6]:
        assert abs(effect.mean - 1) < 3 * effect.sd and "The outcome, in" in str(effect)
    unweighted = slope(data, missing="at_random")
    assert unweighted.mean - 1 > 5 * unweighted.sd


def test_by_default_the_curve_is_drawn_at_supported_deciles_for_each_subgroup():
    effects = curve(at=None, reference=None, by="segment")
    assert 10 <= len(effects) <= 18 and {label for _, label in effects} == {"a", "b"}
    assert bci.plot.dose_response(effects).get_legend() is not None


@pytest.mark.parametrize(
    "call, change, options, message",
    [
        (curve, {}, {"at": [12]}, "do not support dose = 12"),
        (curve, {}, {"reference": 0}, "do not support dose = 0"),
        (curve, {"dose": lambda d: d["dose"] + 3 * d["x1"]}, {}, "unlike any that got about"),
        (curve, {}, {"at": ["4"]}, "takes doses as numbers"),
        (curve, {}, {"at": range(200)}, "the limit is 100"),
        (curve, {}, {"contrast": "odds_ratio"}, "needs a binary outcome"),
        (slope, {"dose": lambda d: d["x1"] ** 2 + d["x2"]}, {}, "hardly varies"),
        (slope, {"dose": 3}, {}, "hardly varies"),
        (slope, {"dose": lambda d: d["dose"].mask(d.index == 0, 99999)}, {}, "extreme doses"),
        (slope, {"dose": lambda d: d["segment"]}, {}, "must hold numbers"),
        (slope, {}, {"contrast": "ratio"}, "cannot take contrast='ratio'"),
        (slope, {}, {"method": "iptw"}, "iptw cannot take estimand='slope'"),
        (slope, {}, {"population": False}, "cannot take population=False"),
        (slope, {}, {"trim": 0.1}, "cannot take trim="),
        (slope, {}, {"estimand": "ate"}, 'For a dose, use estimate.*estimand="slope"'),
    ],
)
def test_refusals_name_the_cause(call, change, options, message):
    with pytest.raises(ValueError, match=message):
        call(STUDY.data.assign(**change), **options)
