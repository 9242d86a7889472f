"""Every estimator recovers an effect per unit of exposure when the treatment moves the exposure."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import bci_helpers as bci
from bci_helpers.core.question import METHODS

TERMS = "segment + np.log(mileage) + bs(driver_age, df=4) + vehicle_age + urban + prior_claims"
DIRECT = {
    "g_computation": lambda m, e, exposure, **ask: bci.g_computation(m, "device", **ask),
    "iptw": lambda m, e, exposure, **ask: bci.iptw(e, "claims", exposure=exposure, **ask),
    "liao_zigler": lambda m, e, exposure, **ask: bci.liao_zigler(
        e, "claims", exposure=exposure, **ask
    ),
    "entropic_tilting": lambda m, e, exposure: bci.entropic_tilting(m, e),
    "entropic_tilting, held": lambda m, e, exposure: bci.entropic_tilting(
        m, e, hold_propensity=True
    ),
    "one_step": lambda m, e, exposure, **ask: bci.one_step(m, e, **ask),
    "one_step, held": lambda m, e, exposure: bci.one_step(m, e, hold_propensity=True),
    "balanced_bootstrap": lambda m, e, exposure, **ask: bci.balanced_bootstrap(
        m, e, draws=100, **ask
    ),
    "plain bootstrap": lambda m, e, exposure: bci.balanced_bootstrap(
        m, e, draws=100, balance=False
    ),
}


@cache
def portfolio(rows, vehicles):
    """The telematics portfolio, with `vehicles` on a policy: more claims make a sharper test."""
    study = bci.simulate.telematics(rows, seed=1)
    mu0, mu1 = vehicles * study.mu0, vehicles * study.mu1
    expected = np.where(study.data["device"], mu1, mu0) * study.data["exposure"]
    data = study.data.assign(claims=np.random.default_rng(2).poisson(expected))
    return replace(study, data=data, mu0=mu0, mu1=mu1, ate=vehicles * study.ate)


def fleets():
    return portfolio(4000, 100)


@cache
def two_groups():
    """Policies with short cover gain most, so averaging over policies gives another answer."""
    rng = np.random.default_rng(1)
    short = rng.binomial(1, 0.5, 2000)
    propensity = np.where(short, 0.7, 0.3)
    device = rng.binomial(1, propensity)
    mu0, mu1 = np.where(short, 200.0, 100.0), np.where(short, 120.0, 100.0)
    exposure = np.where(short, 0.2, 1) * (1 + device) * rng.uniform(0.5, 1, len(short))
    claims = rng.poisson(np.where(device, mu1, mu0) * exposure)
    data = pd.DataFrame({"short": short, "device": device, "exposure": exposure, "claims": claims})
    # Of the policy-years, the short policies hold 0.2 s / (0.2 s + 1 − s), if their share is s.
    shares = {"ate": 0.5, "att": 0.7, "atc": 0.3}
    truth = {name: -80 * 0.2 * s / (1 - 0.8 * s) for name, s in shares.items()}
    truth |= {"mu0": mu0, "mu1": mu1}
    return bci.simulate.Simulated(
        data, "device", "claims", ["short"], "exposure", propensity=propensity, **truth
    )


def tolerance(study, estimand="ate"):
    """Four standard errors of weighting by the true propensity, the noisiest estimator here.

    It comes from the truth alone, so a wide interval cannot help an estimator to pass.
    """
    e, device = study.propensity, study.data["device"].to_numpy()
    rate = (study.data["claims"] / study.data["exposure"]).to_numpy()
    target = {"ate": np.ones_like(e), "att": e, "atc": 1 - e}[estimand]
    control, treated = (np.average(mu, weights=target) for mu in (study.mu0, study.mu1))
    influence = target * np.where(device, (rate - treated) / e, (rate - control) / (1 - e))
    return 4 * np.linalg.norm(influence) / target.sum()


def recovers(effect, study):
    truth = getattr(study, effect.estimand)
    return abs(effect.mean - truth) < tolerance(study, effect.estimand)


@cache
def fits(make_study, terms, exposure):
    data, options = make_study().data, {"draws": 400, "seed": 1}
    outcome = bci.fit(
        f"claims ~ device * ({terms})", data, family="poisson", exposure=exposure, **options
    )
    return outcome, bci.fit(f"device ~ {terms}", data, **options)


def through_estimate(study, method, exposure, **options):
    return bci.estimate(
        study.data,
        treatment="device",
        outcome="claims",
        covariates=study.covariates,
        method=method,
        family="poisson",
        exposure=exposure,
        draws=100 if method in ("one_step", "balanced_bootstrap") else 400,
        seed=1,
        **options,
    )


def test_the_treatment_lengthens_exposure_and_every_method_is_listed():
    years = fleets().data.groupby("device")["exposure"].mean()
    assert years[1] > 1.1 * years[0]
    assert set(METHODS) <= set(DIRECT)


@pytest.mark.parametrize("name", DIRECT)
def test_an_estimator_recovers_the_truth_only_with_exposure(name):
    right, ignored = (
        DIRECT[name](*fits(fleets, TERMS, exposure), exposure) for exposure in ("exposure", None)
    )
    assert recovers(right, fleets())
    assert not recovers(ignored, fleets())
    assert (right.exposure, ignored.exposure) == ("exposure", None)


@pytest.mark.parametrize("method", METHODS)
def test_estimate_recovers_the_truth_only_with_exposure(method):
    right, ignored = (through_estimate(fleets(), method, each) for each in ("exposure", None))
    assert recovers(right, fleets())
    assert not recovers(ignored, fleets())
    assert "per unit of exposure" in right.label


@pytest.mark.parametrize("method", ["g_computation", "iptw", "one_step"])
def test_rare_claims_give_the_truth_only_with_exposure(method):
    study = portfolio(60_000, 1)
    models = {
        "propensity_model": f"device ~ {TERMS}",
        "outcome_model": f"claims ~ device + {TERMS}",
    }
    assert recovers(through_estimate(study, method, "exposure", **models), study)
    assert not recovers(through_estimate(study, method, None, **models), study)


@pytest.mark.parametrize(
    ("method", "estimand"),
    [(m, e) for m in METHODS for e in ("ate", "att", "atc") if f"estimand={e!r}" not in METHODS[m]],
)
def test_a_rate_is_events_over_policy_years_and_no_average_of_policies_rates(method, estimand):
    study, ask = two_groups(), {} if estimand == "ate" else {"estimand": estimand}
    effect = DIRECT[method](*fits(two_groups, "short", "exposure"), "exposure", **ask)
    assert recovers(effect, study)

    device = study.data["device"]
    policies = {"ate": 1 + 0 * device, "att": device, "atc": 1 - device}[estimand]
    over_policies = np.average(study.mu1 - study.mu0, weights=policies)
    assert not recovers(replace(effect, mean=over_policies), study)


@pytest.mark.parametrize("method", METHODS)
def test_estimate_gives_the_rate_in_the_exposures_own_unit(method):
    study = two_groups()
    in_months = replace(study, data=study.data.assign(exposure=12 * study.data["exposure"]))
    monthly = through_estimate(in_months, method, "exposure")
    assert recovers(replace(monthly, mean=12 * monthly.mean), study)
