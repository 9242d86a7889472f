"""What an `Effect` offers, how it prints, and the plots."""

import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest

import bci_helpers as bci

STUDY = bci.simulate.mosquito_nets(400, seed=0)
NAME = "<b>risk</b> $x^$"


def analyse(method, **options):
    data = STUDY.data.rename(columns={"malaria_risk": NAME})
    roles = {"treatment": "net", "outcome": NAME, "covariates": STUDY.covariates}
    return bci.estimate(data, method=method, seed=1, **roles, **options)


@pytest.fixture(scope="module")
def effect():
    return analyse("entropic_tilting")


def test_summaries_are_the_draws(effect):
    row = bci.compare({"tilted": effect}).loc["tilted"]
    expected = [effect.draws.mean(), *np.quantile(effect.draws, [0.025, 0.975])]
    assert list(row[["mean", "lower", "upper"]]) == pytest.approx(expected)
    assert effect.prob_below(effect.interval(0.5)[0]) == pytest.approx(0.25, abs=0.002)
    assert effect.prob_above(effect.interval(0.9)[1]) == pytest.approx(0.05, abs=0.002)
    with pytest.raises(ValueError, match="between 0 and 1"):
        effect.interval(95)


def test_it_is_immutable_also_after_pickling(effect):
    for each in (effect, pickle.loads(pickle.dumps(effect))):
        assert repr(each) == repr(effect)
        with pytest.raises(dataclasses.FrozenInstanceError):
            each.mean = 0
        with pytest.raises(ValueError, match="read-only"):
            each.draws[0] = 0
        with pytest.raises(TypeError):
            each.diagnostics["lambda"] = 0


def test_a_saved_result_opens_in_arviz(effect, tmp_path):
    effect.to_arviz().to_netcdf(tmp_path / "effect.nc")
    posterior = az.from_netcdf(tmp_path / "effect.nc")["posterior"]
    np.testing.assert_array_equal(posterior["effect"][0], effect.draws)
    assert (posterior.attrs["estimand"], posterior.attrs["outcome"]) == ("ate", NAME)


def test_iptw_makes_no_probability_statement():
    effect = analyse("iptw", contrast="ratio")
    assert not effect.is_posterior and "confidence interval" in repr(effect)
    wald = effect.mean * np.exp(np.array([-1.96, 1.96]) * effect.sd / effect.mean)
    assert effect.interval() == pytest.approx(wald, abs=effect.sd / 10)  # in a large sample
    for call in (lambda: effect.prob_below(1), effect.to_arviz):
        with pytest.raises(ValueError, match="frequentist"):
            call()


def test_the_printed_result_explains_itself(effect):
    text = " ".join(repr(effect).split())
    for part in (
        f"{effect.mean:.2f}",
        "for everyone",
        "Overlap",
        "Balance",
        "removes all confounding",
    ):
        assert part in text
    assert "<b>" not in effect._repr_html_()


def test_plots_draw_the_numbers_that_they_are_given(effect):
    ax = bci.plot.forest({NAME: effect}, truth=STUDY.ate)
    assert tuple(ax.lines[0].get_xdata()) == effect.interval(0.95)
    assert tuple(ax.lines[1].get_xdata()) == effect.interval(0.5)
    bars = [patch.get_data().values.sum() for patch in bci.plot.mirror(effect).patches]
    treated, weights = effect.balance.treated, effect.balance.weights
    assert bars == pytest.approx(
        [weights @ treated, treated.sum(), -weights @ ~treated, -sum(~treated)]
    )
    after = bci.plot.love(effect).lines[-1].get_xdata()
    assert sorted(after) == sorted(effect.balance.table["after"])
    given = plt.subplots()[1]
    assert bci.plot.tilt(effect, ax=given) is given
    graph = bci.plot.dag([("x", "a"), ("a", NAME), ("x", NAME)], treatment="a", outcome=NAME)
    assert sum(hasattr(text, "arrow_patch") for text in graph.texts) == 3
    for figure in (ax.figure, given.figure, graph.figure, effect.plot_diagnostics()):
        figure.draw_without_rendering()  # fails if a name is read as mathematics
    plt.close("all")


def test_a_fast_analysis_imports_no_heavy_library():
    script = (
        "import sys, bci_helpers as bci;"
        "bci.g_computation(bci.fit('y ~ a + x1', bci.simulate.orihara(seed=1).data), 'a');"
        "print(*{'pymc', 'bambi', 'matplotlib', 'stochtree', 'arviz'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.originals
def test_the_default_recovers_the_nets_true_effect():
    nets = bci.load("mosquito_nets")
    roles = {"treatment": "net", "outcome": "malaria_risk", "covariates": STUDY.covariates}
    default, pooled = (
        bci.estimate(nets, **roles, seed=1, **o) for o in ({}, {"method": "liao_zigler"})
    )
    lower, upper = default.interval()
    assert lower < bci.simulate.mosquito_nets_truth(nets).ate < upper
    assert upper - lower < np.ptp(pooled.interval()) / 2


def test_an_effect_saved_by_the_first_release_opens_and_has_todays_form(effect, tmp_path):
    effect.to_arviz().to_netcdf(tmp_path / "effect.nc")
    old, new = (
        az.from_netcdf(path)["posterior"]
        for path in (Path(__file__).parent / "stored/effect-0.1.0.nc", tmp_path / "effect.nc")
    )
    assert old["effect"].shape == (1, 100) and old["effect"].dims == new["effect"].dims
    by_arviz = {name for name in old.attrs if name.startswith("creat")} | {"sample_dims"}
    assert set(old.attrs) - by_arviz <= set(new.attrs)
    assert f"{float(old['effect'].mean()):.2f}" in old.attrs["report"]


def test_ratios_are_drawn_on_a_log_axis(effect):
    ratio = analyse("iptw", contrast="ratio")
    drawn = analyse("g_computation", contrast="ratio")
    for ax in (ratio.plot(), drawn.plot(), bci.plot.forest({"a": ratio, "b": drawn})):
        ax.figure.draw_without_rendering()
        low, high = ax.get_xlim()
        assert ax.get_xscale() == "log" and sum(low < at < high for at in ax.get_xticks()) >= 2
    assert effect.plot().get_xscale() == "linear"
    plt.close("all")
