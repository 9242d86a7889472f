"""What the default adds to the stack: its folds, its refit and its threads."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from threadpoolctl import threadpool_limits

import bci_helpers as bci
from bci_helpers.core.blocks import alongside


def run(data, **options):
    covariates = [name for name in data if name.startswith("x")]
    return bci.estimate(data, treatment="a", outcome="y", covariates=covariates, seed=1, **options)


def table(rows, columns, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    return data.assign(a=rng.binomial(1, expit(0.7 * data["x0"]))), rng


def test_folds_share_each_arm_evenly_and_the_covariates_at_random():
    data, rng = table(2000, 1, seed=0)
    study = run(data.assign(y=rng.binomial(1, 0.3, 2000))).source.study
    rows = study.covariates.assign(a=study.arm.values, fold=study.folds)
    cells = rows.groupby(["a", "fold"])["x0"]
    assert np.ptp(cells.size().unstack().to_numpy(), axis=1).max() <= 1
    # Between folds, the means vary as those of random samples do: a χ² on 8 degrees of freedom.
    gaps = cells.transform("mean") - rows.groupby("a")["x0"].transform("mean")
    assert 0.5 < np.sum(gaps**2) / rows["x0"].var() < 32  # its 0.01% and 99.99% points


def test_one_extreme_row_does_not_swamp_the_estimate():
    """A control row lies alone, far out, with an outcome that no other row could predict."""
    data, rng = table(2000, 3, seed=0)
    data["y"] = rng.normal(data["a"] + data["x0"], 0.2)
    data.loc[0, ["a", "x1", "y"]] = 0, 50, 300
    effect = run(data, estimand="att")
    swamped = 300 / np.sum(data["a"] == 0)  # what its out-of-fold residual would move the estimate
    assert abs(effect.mean - 1) < swamped / 4
    assert "refitted" in effect.diagnostics["outcome_model"]


def test_a_trial_is_not_refitted():
    data, rng = table(300, 2, seed=0)
    effect = run(data.assign(y=rng.normal(size=300)), randomised=True)
    assert effect.diagnostics["outcome_model"] == "the stack"


@pytest.mark.parametrize("timed", [False, True])
def test_a_second_core_changes_no_draw(timed):
    data, rng = table(20_000, 8, seed=0)  # large enough for every threaded step
    data["t"] = rng.exponential(np.exp(data["x0"] * data["x1"] / 3))
    data["y"] = rng.binomial(1, 0.8, len(data)) if timed else data["t"]
    results = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            effect = run(data, draws=100, **{"time": "t", "horizon": 1} if timed else {})
            results.append(effect.survival()["upper"] if timed else effect.posterior())
    np.testing.assert_allclose(*results, atol=1e-10)


@pytest.mark.parametrize("threads", [1, 2])
def test_two_refusals_at_once_give_the_same_message_on_any_machine(threads):
    with threadpool_limits(threads), pytest.raises(ZeroDivisionError):
        alongside(lambda: [][0], lambda: 1 / 0)


def test_a_refused_att_does_not_recommend_the_att():
    data, rng = table(1000, 1, seed=0)
    data = data.assign(y=rng.normal(size=1000)).query("a == 1 or x0 < 0")
    with pytest.raises(bci.OverlapError, match="too little for the ATT.* Ask for the ATO"):
        run(data, estimand="att")
