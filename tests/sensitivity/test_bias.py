"""Bias adjustment and tipping points, against closed forms."""

import dataclasses
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bci_helpers as bci
from bci_helpers.result import summarise

SIZE = 20_000
NORMAL = stats.norm.ppf((np.arange(SIZE) + 0.5) / SIZE)  # sorted, to expose any pairing by order


def effect_of(draws, contrast="difference"):
    return bci.Effect(
        kind="posterior",
        **summarise(draws),
        estimand="ate",
        contrast=contrast,
        averages_over="sample",
        method="test",
        treatment="a",
        outcome="y",
        exposure=None,
        rows=10,
    )


DIFFERENCE = effect_of(3 + 0.3 * NORMAL)
RATIO = effect_of(np.exp(-0.5 + 0.1 * NORMAL), "ratio")


def estimated(method):
    rng = np.random.default_rng(1)
    x = rng.normal(size=300)
    a = rng.random(300) < 0.5
    table = pd.DataFrame({"x": x, "a": a, "y": a + x + rng.normal(size=300)})
    return bci.estimate(table, treatment="a", outcome="y", covariates=["x"], method=method, seed=1)


def test_a_known_bias_is_subtracted_or_divided_out():
    shifted = bci.adjust_for_bias(DIFFERENCE, 1)
    np.testing.assert_allclose(shifted.draws, DIFFERENCE.draws - 1)
    assert shifted.diagnostics["unadjusted"] is DIFFERENCE
    assert "bias" not in DIFFERENCE.diagnostics
    np.testing.assert_allclose(bci.adjust_for_bias(RATIO, np.log(2)).draws, RATIO.draws / 2)


@pytest.mark.parametrize("form", ["scipy", "draws", "few draws", "bambi"])
def test_a_normal_prior_gives_the_normal_convolution(form):
    if form == "bambi":
        import bambi

        prior = bambi.Prior("Normal", mu=1, sigma=0.4)
    else:
        few = 1 + 0.4 * stats.zscore(NORMAL[10::20])
        prior = {"scipy": stats.norm(1, 0.4), "draws": 1 + 0.4 * NORMAL, "few draws": few}[form]
    adjusted = bci.adjust_for_bias(DIFFERENCE, prior, seed=1)
    error = 4 * 0.5 / np.sqrt(SIZE)
    assert (adjusted.mean, adjusted.sd) == pytest.approx((2, 0.5), abs=error)
    assert adjusted.prob_above(2.5) == pytest.approx(stats.norm.sf(1), abs=error)
    np.testing.assert_array_equal(
        adjusted.draws, bci.adjust_for_bias(DIFFERENCE, prior, seed=1).draws
    )
    assert (adjusted.draws != bci.adjust_for_bias(DIFFERENCE, prior, seed=2).draws).any()


def test_the_bias_is_independent_of_draws_made_with_the_same_seed():
    effect = effect_of(np.random.default_rng(1).normal(size=SIZE))
    bias = bci.adjust_for_bias(effect, stats.norm(), seed=1).diagnostics["bias"]
    assert abs(np.corrcoef(effect.draws, bias)[0, 1]) < 4 / np.sqrt(SIZE)


def test_the_report_owns_up_to_the_adjustment():
    effect = estimated("g_computation")
    adjusted = pickle.loads(pickle.dumps(bci.adjust_for_bias(effect, [0.25, 0.75])))
    before, after = (" ".join(repr(result).split()) for result in (effect, adjusted))
    assert "removes all confounding" in before and "bias" not in before
    assert "removes all confounding" not in after
    assert "bias-adjusted" in after and "mean 0.50 and SD 0.25" in after
    assert "mean 0.200 and SD 0.000 on the log scale" in repr(bci.adjust_for_bias(RATIO, 0.2))


def test_tipping_points_match_normal_quantiles():
    z = stats.norm.ppf(0.95)
    assert bci.tipping_point(DIFFERENCE, above=0) == pytest.approx(3 - 0.3 * z, abs=1e-3)
    assert bci.tipping_point(DIFFERENCE, below=5) == pytest.approx(-2 + 0.3 * z, abs=1e-3)
    assert bci.tipping_point(RATIO, below=1) == pytest.approx(-0.5 + 0.1 * z, abs=1e-3)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    contrast=st.sampled_from(["difference", "ratio", "odds_ratio"]),
    conclusion=st.sampled_from([("above", 0.3), ("below", 1.0)]),
    probability=st.floats(0.5, 0.995),
)
def test_at_the_tipping_point_the_conclusion_just_holds(contrast, conclusion, probability):
    effect, (side, value) = replace(RATIO, contrast=contrast), conclusion
    bias = bci.tipping_point(effect, **{side: value}, probability=probability)
    reached = getattr(bci.adjust_for_bias(effect, bias), f"prob_{side}")(value)
    assert reached == pytest.approx(probability, abs=2 / SIZE)


@pytest.mark.parametrize("bias", [np.nan, [], [1, np.inf], np.ones((2, 2)), None])
def test_an_unusable_bias_is_refused(bias):
    with pytest.raises(ValueError, match="must be a finite number"):
        bci.adjust_for_bias(DIFFERENCE, bias)


def test_a_second_adjustment_is_refused():
    with pytest.raises(ValueError, match="already bias-adjusted"):
        bci.adjust_for_bias(bci.adjust_for_bias(DIFFERENCE, 1), 1)


def test_iptw_is_refused():
    effect = estimated("iptw")
    with pytest.raises(ValueError, match="no posterior draws"):
        bci.adjust_for_bias(effect, 1)
    with pytest.raises(ValueError, match="no posterior draws"):
        bci.tipping_point(effect, above=0)


@pytest.mark.parametrize(
    ("conclusion", "error", "message"),
    [
        ({}, TypeError, "one of below= and above="),
        ({"below": 1, "above": 0.1}, TypeError, "one of below= and above="),
        ({"below": 1, "probability": 95}, ValueError, "between 0 and 1"),
        ({"above": 0}, ValueError, "A ratio cannot be 0. No effect is 1"),
        ({"above": 1}, ValueError, "no conclusion to tip"),
    ],
)
def test_an_unusable_conclusion_is_refused(conclusion, error, message):
    with pytest.raises(error, match=message):
        bci.tipping_point(RATIO, **conclusion)


def test_the_e_value_is_the_papers():
    """VanderWeele and Ding's example: a risk ratio of 3.9, from 1.8 to 8.7."""
    spread = np.log(3.9 / 1.8) / stats.norm.ppf(0.975)
    for sign in (1, -1):
        effect = effect_of(np.exp(sign * (np.log(3.9) + spread * NORMAL)), "ratio")
        values = bci.e_value(dataclasses.replace(effect, mean=3.9**sign))
        assert values.tolist() == pytest.approx([7.26, 3.0], abs=0.01)
    assert bci.e_value(effect_of(np.exp(0.1 + NORMAL), "ratio"))["interval"] == 1
    with pytest.raises(ValueError, match="for a ratio"):
        bci.e_value(DIFFERENCE)
