"""Every published number, reproduced from the original data through the package."""

import arviz as az
import numpy as np
import pytest
import statsmodels.api as sm

import bci_helpers as bci
from bci_helpers.book import published, reproductions
from bci_helpers.reproductions import fit_model, ledger, results

originals = pytest.mark.originals
EXAMPLES = [
    pytest.param(name, marks=[] if name in published.NEVER_STAND_INS else originals)
    for name in published.table().index.unique("example")
]
# It comes from a custom sampler and another prior; the tests below hold what can be held of it.
OTHER_MODEL = "weighted_posterior"


def assert_reproduced(table):
    assert table["reproduced"].drop(OTHER_MODEL, errors="ignore").all(), table.to_string()


@pytest.fixture(scope="module")
def propensity():
    return fit_model("nets_propensity", seed=1)


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_published_number(example):
    table = ledger(example, seed=1)
    assert list(table.index) == list(published.table(example).index)
    assert_reproduced(table)


@originals
@pytest.mark.parametrize("example", ["horan_ancova", "wilson_ancova"])
def test_nuts_reproduces_them_too(example):
    assert_reproduced(ledger(example, engine="nuts", seed=1))


@originals
def test_the_engine_is_passed_on():
    with pytest.raises(ValueError, match="no coefficients to take priors"):
        ledger("horan_ancova", engine="bart")


@originals
def test_a_changed_prior_is_noticed(monkeypatch):
    priors = reproductions.MODELS["horan_anova"][2]
    monkeypatch.setitem(priors, "experimental", reproductions.Prior("Normal", {"sigma": 5}))
    assert not ledger("horan_anova", seed=1).loc["experimental", "reproduced"]


@originals
def test_the_weighted_posterior_beside_the_second_post():
    ours = results("nets_liao_zigler", seed=1)
    draws = ours[OTHER_MODEL]
    theirs = published.table("nets_liao_zigler").loc[OTHER_MODEL]
    assert draws.std() == pytest.approx(ours["pooled_se"], rel=4 / np.sqrt(2 * len(draws)))
    assert draws.std() == pytest.approx(theirs["sd"], rel=0.1)
    # Its weights sum to 2n, which halves the variance, and its prior is N(0, 2.5²).
    shrinkage = 2.5**2 / (2.5**2 + ours["mean_se"] ** 2 / 2)
    assert shrinkage * ours["ate"] == pytest.approx(theirs["mean"], abs=0.15 * theirs["sd"])


@originals
def test_the_raw_difference_in_the_nets():
    means = bci.load("mosquito_nets").groupby("net_num")["malaria_risk"].mean()
    assert means[1] - means[0] == pytest.approx(-16.33, abs=0.005)


@originals
@pytest.mark.parametrize(("se", "value"), [("sandwich", 0.812), ("m_estimation", 0.399)])
def test_the_nets_standard_errors(propensity, se, value):
    effect = bci.iptw(propensity, "malaria_risk", se=se)
    assert effect.mean == pytest.approx(-10.1312, abs=0.00005)
    assert effect.sd == pytest.approx(value, abs=0.0005)


@originals
def test_a_bootstrap_that_refits_the_propensity_agrees_with_m_estimation():
    nets, resamples = bci.load("mosquito_nets"), 1000
    x = sm.add_constant(nets[["income", "health", "temperature"]].to_numpy())
    a, y = nets["net_num"].to_numpy(), nets["malaria_risk"].to_numpy()

    def estimate(i):
        e = sm.Logit(a[i], x[i]).fit(disp=False).predict()
        return np.average(y[i], weights=a[i] / e) - np.average(y[i], weights=(1 - a[i]) / (1 - e))

    rows = np.random.default_rng(1).integers(len(y), size=(resamples, len(y)))
    assert np.std([estimate(i) for i in rows]) == pytest.approx(
        0.399, rel=4 / (2 * resamples) ** 0.5
    )


@originals
def test_the_spread_between_designs(propensity):
    between = bci.liao_zigler(propensity, "malaria_risk").diagnostics["between_sd"]
    assert between == pytest.approx(0.75, rel=4 / np.sqrt(2 * propensity.diagnostics["ess"]))


def test_the_nhefs_m_estimation_standard_error():
    effect = bci.iptw(fit_model("nhefs_propensity", seed=1), "wt82_71")
    assert effect.sd == pytest.approx(0.487, abs=0.0005)


@originals
@pytest.mark.parametrize("seed", range(20))
def test_nuts_converges_on_the_raw_nets_columns(seed):
    model = fit_model("nets_propensity", engine="nuts", seed=seed)
    assert (model.engine, model.chains) == ("nuts", 4)
    chains = az.summary(model.to_arviz(), kind="diagnostics", round_to="none")
    assert (chains["r_hat"] < 1.01).all()
    assert (chains["ess_bulk"] > 400).all()
    # With 1,752 rows and weak priors, the posterior is close to the likelihood.
    columns = sm.add_constant(model.problem.table[["income", "health", "temperature"]])
    likelihood = sm.Logit(model.y, columns.to_numpy()).fit(disp=False)
    posterior = model.summary()
    assert (np.abs(posterior["mean"] - likelihood.params) < 0.15 * likelihood.bse).all()
    np.testing.assert_allclose(posterior["sd"], likelihood.bse, rtol=0.1)
