"""Each stated truth is checked against the data, within four Monte Carlo errors."""

import awkward
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit

from bci_helpers import simulate
from bci_helpers.data import load
from bci_helpers.errors import TableError

TWO_ARMS = [
    simulate.wilson,
    simulate.mosquito_nets,
    simulate.orihara,
    simulate.kang_schafer,
    simulate.binary_outcome,
    simulate.count_outcome,
    simulate.many_covariates,
    simulate.telematics,
]
ALL = [*TWO_ARMS, simulate.horan, simulate.wilson_full]


def z_score(values, expected=0):
    return (np.mean(values) - expected) / (np.std(values) / np.sqrt(len(values)))


@pytest.mark.parametrize("simulator", TWO_ARMS)
def test_the_truths_describe_the_data(simulator):
    study = simulator(100_000, seed=1)
    a, e = study.data[study.treatment].to_numpy(float), study.propensity
    y = study.data[study.outcome] / (study.data[study.exposure] if study.exposure else 1)
    residual = y - np.where(a, study.mu1, study.mu0)
    for weight in [1, e, study.mu0, study.mu1 - study.mu0]:
        assert abs(z_score((a - e) * weight)) < 4
        assert abs(z_score(a * residual * weight)) < 4
        assert abs(z_score((1 - a) * residual * weight)) < 4
    if study.exposure:
        return
    assert study.time0 is None and study.time1 is None
    # Efficient influence functions, which are centred only at the true effects.
    effect, h = study.mu1 - study.mu0, a / e - (1 - a) / (1 - e)
    assert abs(z_score(effect - study.ate + h * residual)) < 4
    assert abs(z_score(a * (effect - study.att) + e * h * residual)) < 4
    assert abs(z_score((1 - a) * (effect - study.atc) + (1 - e) * h * residual)) < 4
    # The sharper, noise-free check.
    for rows, truth in [(a >= 0, study.ate), (a == 1, study.att), (a == 0, study.atc)]:
        error = effect[rows].std() * np.sqrt(1 / rows.sum() + 1 / 400_000)
        assert effect[rows].mean() == pytest.approx(truth, abs=4 * error + 1e-9)


@pytest.mark.parametrize("simulator", [simulate.count_outcome, simulate.telematics])
def test_an_arms_rate_is_its_events_over_its_time(simulator):
    study = simulator(400_000, seed=1)
    a, y, time = (study.data[name] for name in (study.treatment, study.outcome, study.exposure))
    e, expected = study.propensity, [(study.mu0, study.time0), (study.mu1, study.time1)]
    for weight in [a, 1 - a, a * study.mu1, (1 - a) * study.time0**4]:
        assert abs(z_score(weight * (time - np.where(a, study.time1, study.time0)))) < 4
    for target, truth in [(1, study.ate), (e, study.att), (1 - e, study.atc)]:
        observed = [(y, time, target * (1 - a) / (1 - e)), (y, time, target * a / e)]
        assert abs(rates_z_score(observed, truth)) < 4
        # Without noise. The truth's own error is as large as this sample's.
        exact = [(rate * years, years, target) for rate, years in expected]
        assert abs(rates_z_score(exact, truth)) < 4 * np.sqrt(2)


def rates_z_score(arms, truth):
    """Compare a difference in rates with the truth, given each arm's events, times and weights."""
    linearised = []
    for events, time, weight in arms:
        rate = np.sum(weight * events) / np.sum(weight * time)
        linearised.append(rate + weight * (events - rate * time) / np.mean(weight * time))
    return z_score(linearised[1] - linearised[0], truth)


@pytest.mark.parametrize("case", [awkward.overdispersion, awkward.person_time])
def test_the_awkward_rates_are_events_over_time(case):
    data = pd.concat(case(seed).data for seed in range(500))
    a, y, time = (data[name].to_numpy() for name in ("a", "y", "time"))
    e = sm.Logit(a, sm.add_constant(data[["x", "b"]].to_numpy())).fit(disp=False).predict()
    assert abs(rates_z_score([(y, time, (1 - a) / (1 - e)), (y, time, a / e)], case(0).ate)) < 4


@pytest.mark.parametrize("simulator", TWO_ARMS[1:])
def test_observational_designs_are_confounded(simulator):
    study = simulator(20_000, seed=2)
    a = study.data[study.treatment].to_numpy(float)
    assert abs(z_score((a - a.mean()) * (study.mu0 - study.mu0.mean()))) > 8


@pytest.mark.parametrize("simulator", ALL)
@settings(max_examples=5)
@given(n=st.integers(2, 60), seed=st.integers(0, 2**64))
def test_the_seed_alone_decides_the_table(simulator, n, seed):
    study = simulator(n, seed=seed)
    pd.testing.assert_frame_equal(study.data, simulator(n, seed=np.random.default_rng(seed)).data)
    other = simulator(n, seed=[seed, 1])
    assert not study.data.equals(other.data)
    assert (study.ate, study.att, study.atc) == (other.ate, other.att, other.atc)
    assert len(study.data) == len(study.mu0) == len(study.mu1) == len(study.propensity) == n
    assert {study.treatment, study.outcome, *study.covariates} <= set(study.data)


def test_horan_arms_have_their_stated_sizes_and_effects():
    assert simulate.horan(seed=1).data["treatment"].value_counts().tolist() == [22, 20, 19, 19]
    study = simulate.horan(40_000, seed=1)
    for arm, gain in (study.data["post"] - study.mu0).groupby(study.data["treatment"]):
        assert abs(z_score(gain, simulate.HORAN_EFFECTS[arm])) < 4
    assert study.ate == simulate.HORAN_EFFECTS["experimental"]


def test_wilson_outcomes_are_missing_at_random_but_not_completely():
    study = simulate.wilson_full(200_000, seed=1)
    whole = simulate.wilson_full(200_000, seed=1, missing=False).data
    seen, tx = study.data["anytest"].notna(), whole["tx"]
    assert study.data[seen].equals(whole[seen])
    assert abs(z_score((4 * tx - 2) * whole["anytest"], study.ate)) < 4
    assert abs(z_score((whole["anytest"] - np.where(tx, study.mu1, study.mu0))[seen])) < 4
    assert z_score(whole["anytest"][seen & (tx == 0)], study.mu0.mean()) > 4


def test_orihara_follows_the_papers_equations():
    study = simulate.kang_schafer(20_000, seed=1)
    x = study.data[["x1", "x2", "x3", "x4"]]
    np.testing.assert_allclose(logit(study.propensity), x @ [1, -0.5, 0.25, 0.1], atol=1e-9)
    noise = study.data["y"] - 100 - 110 * study.data["a"] - x @ [27.4, 13.7, 13.7, 13.7]
    assert abs(z_score(noise**2, 1)) < 4
    means = {"z1": np.exp(1 / 8), "z2": 10, "z3": 0.6**3 + 1.8 / 625, "z4": 402}
    assert study.covariates == list(means)
    assert all(abs(z_score(study.data[name], mean)) < 4 for name, mean in means.items())


def test_telematics_is_a_plausible_portfolio():
    study = simulate.telematics(seed=1)
    policies = study.data
    assert 0.25 < policies["claims"].sum() / policies["exposure"].sum() < 0.30
    assert -0.06 < study.ate < -0.05
    assert policies["exposure"].between(0.1, 1).all()
    assert z_score((policies["device"] - study.propensity) * policies["exposure"]) > 4
    assert (policies["segment"].value_counts() < 500).sum() == 2


@pytest.mark.originals
def test_the_nets_generator_gives_back_the_original_outcomes():
    nets = load("mosquito_nets")
    truth = simulate.mosquito_nets_truth(nets)
    assert np.abs(np.where(nets["net"], truth.mu1, truth.mu0) - nets["malaria_risk"]).max() < 0.7
    assert [truth.ate, truth.att, truth.atc] == pytest.approx([-11.71, -10.30, -12.61], abs=0.005)
    # The fixed constants are this table's own: both scores span log odds of -2.2 to 2.2.
    for log_odds in logit([np.where(nets["net"], truth.mu1, truth.mu0) / 100, truth.propensity]):
        assert [log_odds.min(), log_odds.max()] == pytest.approx([-2.2, 2.2], abs=1e-4)
    assert abs(z_score((nets["net"] - truth.propensity) * logit(truth.propensity))) < 4


def test_the_nets_truth_fits_simulated_rows_and_refuses_others():
    study = simulate.mosquito_nets(seed=1)
    truth = simulate.mosquito_nets_truth(study.data.iloc[::-3])
    np.testing.assert_allclose(truth.mu1, study.mu1[::-3])
    with pytest.raises(TableError, match="own units"):
        simulate.mosquito_nets_truth(study.data.assign(income=study.data["income"] / 100))
