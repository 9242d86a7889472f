"""Times to an event, against Kaplan-Meier, published figures and a known truth."""

import pickle

import causaldata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import beta
from statsmodels.duration.survfunc import SurvfuncRight

import bci_helpers as bci

STUDY = bci.simulate.survival(600, seed=5)
NAMES = {"treatment": "a", "outcome": "event", "time": "months", "seed": 1}


def estimate(data=STUDY.data, **options):
    return bci.estimate(data, **NAMES | {"covariates": STUDY.covariates, "horizon": 24} | options)


def kaplan_meier(rows, horizon):
    """Return statsmodels' survival at the horizon, its SE, and the area up to there."""
    fit = SurvfuncRight(rows["months"], rows["event"], freq_weights=rows.get("w"))
    kept = fit.surv_times <= horizon
    heights = np.append(1, fit.surv_prob[kept])
    area = np.diff([0, *fit.surv_times[kept], horizon]) @ heights
    return heights[-1], fit.surv_prob_se[kept][-1], area


@pytest.fixture(scope="module")
def effect():
    return estimate()


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([0.001, 1, 6]), st.booleans())
def test_weighting_with_no_covariates_is_exactly_kaplan_meier(seed, tick, weighted):
    data = bci.simulate.survival(300, seed=seed).data
    data["months"] = np.ceil(data["months"] / tick) * tick  # events tie with censoring
    if weighted:
        data["w"] = np.random.default_rng(seed).integers(1, 4, len(data))
    arms = estimate(data, covariates=[], method="iptw", weights="w" if weighted else None).arms
    expected = [1 - kaplan_meier(rows, 24)[0] for _, rows in data.groupby("a")]
    np.testing.assert_allclose(arms["mean"], expected, rtol=1e-6)
    np.testing.assert_allclose(arms["unadjusted"], expected, rtol=1e-9)


def test_the_default_with_no_covariates_is_kaplan_meier_with_greenwoods_error():
    data = bci.simulate.survival(4000, seed=2).data
    effect = estimate(data, covariates=[], randomised=True)
    curves, areas = effect.survival(), effect.restricted_mean().arms
    for arm, rows in data.groupby("a"):
        alive, se, area = kaplan_meier(rows, 24)
        # 2,000 draws give a mean to 0.022 SD; they and the bundling give an SD to 2.3%.
        assert 1 - effect.arms["mean"][arm] == pytest.approx(alive, abs=0.1 * se)
        assert effect.arms["sd"][arm] == pytest.approx(se, rel=0.08)
        assert areas["mean"][arm] == pytest.approx(area, abs=0.1 * areas["sd"][arm])
        midway = curves[curves["arm"] == arm].iloc[20]
        assert midway["mean"] == pytest.approx(kaplan_meier(rows, midway["time"])[0], abs=0.1 * se)


def test_nhefs_survival_by_weighting_is_the_published_one():
    data = causaldata.nhefs.load_pandas().data
    data["months"] = ((data["yrdth"] - 83) * 12 + data["modth"]).where(data["death"] == 1, 120)
    squared = (f"{x} + I({x}**2)" for x in ("age", "smokeintensity", "smokeyrs", "wt71"))
    formula = f"qsmk ~ sex + race + C(education) + C(exercise) + C(active) + {' + '.join(squared)}"
    names = {"treatment": "qsmk", "outcome": "death", "time": "months", "horizon": 120}
    arms = bci.estimate(data, **names, method="iptw", propensity_model=formula).arms
    assert (100 * (1 - arms["unadjusted"])).round(1).tolist() == [82.0, 76.2]
    assert (100 * (1 - arms["mean"])).round(1).tolist() == [80.5, 80.7]


def test_censoring_that_depends_on_covariates_is_undone():
    study = bci.simulate.survival(20_000, censoring=2, seed=3)
    effect = estimate(study.data)
    areas = effect.restricted_mean().arms
    for arm, row in effect.arms.iterrows():
        assert abs(1 - row["mean"] - study.survival(24, arm)) < 3 * row["sd"]
        assert abs(areas["mean"][arm] - study.restricted_mean(arm)) < 3 * areas["sd"][arm]
    control = effect.arms.loc[0]
    assert 1 - control["unadjusted"] - study.survival(24, 0) > 6 * control["sd"]


def test_the_curves_fall_from_one_to_the_arms_risks(effect):
    for arm, curve in effect.survival().groupby("arm"):
        assert curve.iloc[0].tolist()[1:] == [0, 1, 1, 1]
        assert curve["mean"].is_monotonic_decreasing and curve["time"].iloc[-1] == 24
        row = effect.arms.loc[arm]
        assert 1 - curve["mean"].iloc[-1] == pytest.approx(row["mean"], abs=0.1 * row["sd"])
    assert len(bci.plot.survival(effect).lines) == 2


def test_neither_the_unit_of_time_nor_the_order_of_rows_matters(effect):
    data = STUDY.data.assign(months=STUDY.data["months"] / 12).sample(frac=1, random_state=0)
    years = estimate(data.assign(event=data["event"].map({0: "No", 1: "yes "})), horizon=2)
    np.testing.assert_allclose(years.draws, effect.draws, atol=1e-6)
    assert 12 * years.restricted_mean().mean == pytest.approx(effect.restricted_mean().mean, 1e-4)


def test_what_happens_after_the_horizon_does_not_matter(effect):
    late = STUDY.data["months"] > 24
    changed = STUDY.data.assign(event=STUDY.data["event"].mask(late, 1))
    np.testing.assert_array_equal(estimate(changed).draws, effect.draws)


def test_options_combine_and_stay_joint():
    rng, data = np.random.default_rng(0), bci.simulate.survival(1500, seed=1).data
    data["a"] = np.where(data["a"], rng.choice(["low", "high"], len(data)), "none")
    data = data.assign(g=rng.integers(2, size=len(data)), site=rng.integers(60, size=len(data)))
    options = {"control": "none", "by": "g", "cluster": "site", "contrast": "ratio"}
    effects = estimate(data, **options, estimand="att")
    assert set(effects) == {(arm, g) for arm in ("low", "high") for g in (0, 1)}
    gap = effects["low", 1].restricted_mean() - effects["low", 0].restricted_mean()
    assert abs(gap.mean) < 3 * gap.sd
    assert effects["high", 1].survival()["arm"].unique().tolist() == ["none", "high"]


def test_missing_covariates_are_imputed(effect):
    data = STUDY.data.assign(x4=STUDY.data["x4"].mask(STUDY.data.index % 10 == 0))
    imputed = estimate(data, missing="at_random")
    assert abs(imputed.mean - effect.mean) < effect.sd
    assert len(imputed.restricted_mean().draws) == len(imputed.draws)


def test_an_arm_with_no_events_gets_jeffreys_upper_limit():
    data = bci.simulate.survival(600, censoring=0, seed=5).data
    data.loc[data["a"] == 1, ["months", "event"]] = 36, 0
    treated = estimate(data, covariates=[], randomised=True).arms.loc[1]
    # 2,000 draws give this quantile to about 5%.
    assert treated["upper"] == pytest.approx(beta.ppf(0.975, 0.5, treated["rows"] + 0.5), rel=0.2)


def test_the_result_says_what_was_done_and_pickles(effect):
    text = " ".join(str(effect).split())
    assert "event by months = 24" in text and "censoring says nothing about later risk" in text
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(effect)).survival(), effect.survival())


def test_a_horizon_that_late_entrants_cannot_reach_is_refused():
    data = bci.simulate.survival(2000, censoring=0, seed=0).data
    data["entry"] = np.random.default_rng(0).uniform(0, 30, len(data))
    closed = 36 - data["entry"]
    data["event"] *= data["months"] <= closed
    data["months"] = np.minimum(data["months"], closed)
    with pytest.raises(bci.OverlapError, match="some kinds of row"):
        estimate(data, covariates=[*STUDY.covariates, "entry"])


@pytest.mark.parametrize(
    "change, options, message",
    [
        ({}, {"horizon": 40}, "beyond follow-up .* whose longest 'months' is 36"),
        (
            {"months": lambda d: d["months"].clip(upper=36 - 16 * d["a"])},
            {},
            "beyond follow-up in the treated rows",
        ),
        ({}, {"horizon": None}, "go together"),
        ({}, {"time": None}, "go together"),
        ({}, {"horizon": "24"}, "positive number"),
        ({"event": lambda d: d["event"] + 1}, {}, "1 for an event and 0 for censoring"),
        ({"months": lambda d: d["months"] - 1}, {}, "must not be negative"),
        ({"months": lambda d: d["months"].mask(d.index < 2)}, {}, "2 missing values"),
        ({"event": lambda d: d["event"].mask(d.index < 2)}, {"missing": "at_random"}, "last seen"),
        ({}, {"covariates": ["x1", "months"]}, "The time 'months' is also among the covariates"),
        ({}, {"method": "g_computation"}, "cannot take time="),
        ({}, {"outcome_model": "event ~ a"}, "cannot take outcome_model="),
        ({}, {"engine": "bart"}, "cannot take engine"),
    ],
)
def test_refusals_name_the_cause(change, options, message):
    with pytest.raises(ValueError, match=message):
        estimate(STUDY.data.assign(**change), **options)


def test_only_a_time_to_an_event_has_curves_and_it_has_no_bound(effect):
    with pytest.raises(ValueError, match="give estimate time="):
        estimate(time=None, horizon=None).survival()
    with pytest.raises(ValueError, match="not for doses or times"):
        bci.confounding(effect)
