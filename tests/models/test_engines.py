"""The fast engine against quadrature and against NUTS, and NUTS against Bambi."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import bambi as bmb
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit, softmax

import bci_helpers as bci
from bci_helpers.models import dispersion, laplace, nuts
from bci_helpers.models.sampling import draw_prior, smooth_weights


def normal(mu, sigma):
    return bmb.Prior("Normal", mu=mu, sigma=sigma)


def assert_same_posterior(first, second):
    """Means and variances agree within 4.5 Monte Carlo errors, for every parameter."""
    a, b = first.coefficients, second.coefficients[first.coefficients.columns]
    error = np.sqrt(1 / first.diagnostics["ess"] + 1 / second.diagnostics["ess"])
    assert ((a.mean() - b.mean()).abs() < 4.5 * error * b.std()).all()
    # NUTS anticorrelates its draws but not their squares, whose effective size is lower.
    error = np.hypot(error, np.sqrt(2 / len(b))) * np.sqrt(b.kurt() + 2)
    assert (np.abs(np.log(a.var() / b.var())) < 4.5 * error).all()


def test_smoothing_keeps_the_weights_the_right_way_up():
    log_weights = np.random.default_rng(0).normal(0, 0.3, 4000)
    weights, pareto_k = smooth_weights(log_weights)
    np.testing.assert_allclose(weights, softmax(log_weights), rtol=0.3)
    assert pareto_k < 0.5 < 0.7 < smooth_weights(log_weights * 20)[1]


@pytest.mark.parametrize("spread", [0.1, 1, 4])
def test_smoothing_is_arvizs(spread):
    from arviz_stats.base import array_stats

    log_weights = np.random.default_rng(0).normal(0, spread, 4000)
    weights, pareto_k = smooth_weights(log_weights)
    expected, expected_k = array_stats.psislw(-log_weights)  # ArviZ takes the negative
    np.testing.assert_allclose(weights, np.exp(expected), rtol=1e-6)
    assert pareto_k == pytest.approx(expected_k)


def test_weights_that_have_collapsed_get_an_endless_tail():
    assert smooth_weights(-1000.0 * np.arange(1000))[1] == np.inf


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_a_skewed_posterior_matches_quadrature(family):
    x, years = np.linspace(-1, 3, 14), np.linspace(0.2, 2, 14)
    y = np.array([0] * 10 + [1, 0, 1, 1])
    intercept, slope = np.meshgrid(*[np.linspace(-16, 12, 500)] * 2)
    eta = intercept[..., None] + slope[..., None] * x
    likelihood = {
        "bernoulli": lambda: y * eta - np.logaddexp(0, eta),
        "poisson": lambda: stats.poisson.logpmf(y, years * np.exp(eta)),
    }[family]()
    mass = softmax(likelihood.sum(-1) - (intercept - 1) ** 2 / 32 - slope**2 / 18)
    fit = bci.fit(
        "y ~ x",
        pd.DataFrame({"x": x, "y": y, "years": years}),
        exposure="years" if family == "poisson" else None,
        priors={"Intercept": normal(1, 4), "x": normal(0, 3)},
        engine="laplace",
        draws=40_000,
        seed=1,
    )
    for name, grid in (("Intercept", intercept), ("x", slope)):
        for power in (1, 2, 3):
            draws = fit.coefficients[name] ** power
            error = draws.std() / np.sqrt(fit.diagnostics["ess"])
            assert draws.mean() == pytest.approx((mass * grid**power).sum(), abs=4 * error)


@pytest.mark.parametrize("key", dispersion.DENSITIES)
def test_each_sigma_density_is_pymcs(key):
    import pymc as pm

    args, sigma = dict(zip(key[1:], (2.5, 1.5), strict=False)), np.array([0.3, 1.0, 4.0])
    expected = pm.logp(getattr(pm, key[0]).dist(**args), sigma).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(np.diff(dispersion.DENSITIES[key](sigma, **args)), np.diff(expected))


MIXTURE = bmb.Prior("NormalMixture", w=[0.7, 0.2, 0.1], mu=[0, 0.5, -1], sigma=[0.2, 0.5, 1])
MIXED = stats.norm([0, 0.5, -1], [0.2, 0.5, 1])


def test_priors_with_vector_arguments_match_quadrature():
    """The columns are orthogonal and σ is known, so each slope's posterior is one-dimensional."""
    import pymc as pm

    rng = np.random.default_rng(0)
    columns = np.linalg.qr(rng.normal(size=(30, 3)))[0] * 3
    data = pd.DataFrame(columns, columns=[*"abc"]).assign(y=rng.normal(size=30))
    priors = {
        "a": MIXTURE,
        "b": bmb.Prior("Truncated", dist=pm.Normal.dist(0, 0.5), lower=0),
        "c": bmb.Prior("Mine", dist=lambda name, shape: pm.Laplace(name, 0, 0.3, shape=shape)),
        "sigma": 1.0,
    }
    fit = bci.fit("y ~ 0 + a + b + c", data, priors=priors, seed=1)
    assert fit.diagnostics["why_nuts"] == "a coefficient has a NormalMixture prior"
    grid = np.linspace(-3, 3, 6000)
    densities = {
        "a": MIXED.pdf(grid[:, None]) @ [0.7, 0.2, 0.1],
        "b": stats.halfnorm.pdf(grid, scale=0.5),
        "c": stats.laplace.pdf(grid, scale=0.3),
    }
    for name, prior in densities.items():
        mass = prior * stats.norm.pdf(grid, data[name] @ data["y"] / 9, 1 / 3)
        for power in (1, 2):
            draws = fit.coefficients[name] ** power
            error = draws.std() / np.sqrt(fit.diagnostics["ess"])
            assert draws.mean() == pytest.approx(np.average(grid**power, 0, mass), abs=4 * error)


def test_a_joint_prior_on_a_term_skips_a_redundant_column():
    data = pd.DataFrame({"g": [*"abcd"] * 10, "y": np.arange(40.0) % 7}).eval("b = g == 'b'")
    joint = bmb.Prior("MvNormal", mu=np.array([1, 2, 3]), cov=1e-6 * (np.eye(3) + 1))
    slopes = bci.fit("y ~ b + g", data, priors={"g": joint}, seed=1).coefficients[["g[c]", "g[d]"]]
    np.testing.assert_allclose(slopes.mean(), [2, 3], atol=1e-3)


@pytest.mark.parametrize(
    ("prior", "cdf"),
    [
        (MIXTURE, lambda x: MIXED.cdf(x[:, None]) @ [0.7, 0.2, 0.1]),
        (bmb.Prior("Truncated", dist=normal(0, 2), lower=0), stats.halfnorm(scale=2).cdf),
        (normal(normal(1, 4), 3), stats.norm(1, 5).cdf),
    ],
)
def test_draws_from_a_prior_have_its_distribution(prior, cdf):
    assert stats.kstest(draw_prior(prior, 4000, seed=1), cdf).pvalue > 1e-4


def hard_case(name):
    rng = np.random.default_rng(0)
    rows = {"20 rows": 20, "20 rows, counts": 20, "rare outcome": 1000, "100 columns": 600}.get(
        name, 120
    )
    data = pd.DataFrame(rng.normal(size=(rows, 100))).add_prefix("x")
    x, chance = data["x0"], rng.random(rows)
    groups = np.array(list("abcde"))[np.searchsorted([2, 5, 9, 60], np.arange(rows), "right")]
    y, terms, options = {
        "rare outcome": (chance < expit(x - 5.5), "x0 + x1", {}),
        "near separation": (chance < expit(25 * x), "x0 + x1", {}),
        "sparse categories": ((chance < expit(x)) & (groups > "b"), "x0 + g", {}),
        "20 rows": (chance < expit(x), "x0 + x1 + x2", {}),
        "20 rows, counts": (rng.poisson(np.exp(x - 1)), "x0 + x1", {"family": "poisson"}),
        "100 columns": (chance < expit(x), " + ".join(data), {}),
        "conflict": (chance < expit(2 * x), "x0 + x1", {"priors": {"x0": normal(-3, 0.2)}}),
        "conflict, Gaussian": (3 * x + chance, "x0 + x1", {"priors": {"x0": normal(-3, 0.5)}}),
    }[name]
    return {"formula": f"y ~ {terms}", "data": data.assign(y=y, g=groups), "seed": 1, **options}


@pytest.mark.parametrize(
    "name",
    [
        "rare outcome",
        "near separation",
        "sparse categories",
        "20 rows",
        "20 rows, counts",
        "100 columns",
        "conflict",
        "conflict, Gaussian",
    ],
)
def test_the_fast_engine_takes_a_hard_case_and_agrees_with_nuts(name):
    fast, chains = (bci.fit(**hard_case(name), engine=each) for each in ("laplace", "nuts"))
    assert_same_posterior(fast, chains)


@pytest.mark.parametrize("family", ["negativebinomial", "hurdle_gamma", "ordinal", "categorical"])
def test_the_engines_agree_on_a_family_with_more_parameters(family):
    rng, t = np.random.default_rng(0), np.arange(80) % 2
    data = pd.DataFrame({"t": t, "x": rng.normal(size=80), "w": rng.uniform(1, 2, 80)})
    counts = rng.poisson(np.exp(0.4 * data["x"] - 0.5 * t))  # so a negative binomial's α is endless
    y = {"negativebinomial": counts, "hurdle_gamma": rng.gamma(counts, 100)}
    options = {"family": family, "weights": "w", "dispersion_by": "t" if family in y else None}
    data["y"] = y.get(family, np.minimum(counts, 3))
    fits = [bci.fit("y ~ t + x", data, engine=e, seed=1, **options) for e in ("laplace", "nuts")]
    logged = [
        replace(fit, auxiliary={k: np.arcsinh(v) for k, v in fit.auxiliary.items()}) for fit in fits
    ]
    assert_same_posterior(*logged)  # α itself has no finite mean


def test_a_posterior_that_no_ellipse_fits_is_handed_to_nuts():
    """Thirty columns separate forty rows, so under wide priors the posterior is a cone."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(40, 30))).add_prefix("x")
    formula, data["y"] = "y ~ " + " + ".join(data), rng.integers(2, size=40)
    fit = bci.fit(formula, data, priors={"common": normal(0, 10)}, seed=1)
    assert fit.engine == "nuts"
    assert "importance sampling is unreliable" in fit.diagnostics["why_nuts"]


def test_the_default_prior_leaves_a_skewed_predictors_slope_alone():
    """A fair 95% interval misses the truth more than 4 times in 20 with a chance of 0.003."""
    covered = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"x": rng.lognormal(0, 2, 1000)})
        data["y"] = rng.binomial(1, expit(0.5 * data["x"] - 1))
        slope = bci.fit("y ~ x", data, engine="laplace", draws=1000, seed=1).summary().loc["x"]
        covered += slope["lower"] < 0.5 < slope["upper"]
    assert covered >= 16
    with np.errstate(over="ignore"):
        likeliest = smf.logit("y ~ x", data).fit(disp=False)
    assert slope["mean"] == pytest.approx(likeliest.params["x"], abs=likeliest.bse["x"] / 3)


def test_the_default_prior_ignores_units_and_reference_levels_with_outliers_and_few_events():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.lognormal(0, 2, 400), "g": np.repeat([*"abc"], [30, 170, 200])})
    data["y"] = rng.binomial(1, expit(0.3 * data["x"] - 2)) * (data["g"] != "a")
    recoded = data.assign(x=5 - 100 * data["x"], g=data["g"].replace("a", "z"))
    fits = [bci.fit("y ~ g * x", each, draws=20_000, seed=1) for each in (data, recoded)]
    a, b = (fit.predict() for fit in fits)
    error = a.std(axis=0) * np.sqrt(sum(1 / fit.diagnostics["ess"] for fit in fits))
    np.testing.assert_array_less(np.abs(a.mean(axis=0) - b.mean(axis=0)), 4.5 * error + 1e-4)


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_an_arm_with_no_events_is_not_certainly_safer(family):
    data = pd.DataFrame({"t": np.arange(1000) < 40, "y": np.arange(1000) >= 1000 - 29})
    risks = bci.fit("y ~ t", data, family=family, seed=1).predict(data.iloc[[0, -1]])
    jeffreys = stats.beta(0.5, 40.5).cdf(stats.beta(29.5, 931.5).ppf(np.arange(0.5, 500) / 500))
    assert np.mean(risks[:, 0] < risks[:, 1]) == pytest.approx(jeffreys.mean(), abs=0.03)


def test_many_sparse_categories_do_not_inflate_the_overall_risk():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(2000) % 20, "y": rng.permutation(2000) < 40})
    events = bci.fit("y ~ C(g)", data, draws=1000, seed=1).predict().sum(axis=1)
    assert events.mean() == pytest.approx(41, abs=1)  # not 50; the Monte Carlo error is 0.25


def test_log_probabilities_are_exact_far_into_the_tails():
    data = pd.DataFrame({"x": np.linspace(-1, 1, 50), "y": np.arange(50) % 3 == 0})
    far = pd.DataFrame({"x": [-3000.0, -30, 0, 30, 3000]})
    logit = bci.fit("y ~ x", data, draws=100, seed=1)
    for link, distribution in [("logit", stats.logistic), ("probit", stats.norm)]:
        fit = replace(logit, link=link)
        eta = fit.linear_predictor(far)(slice(None))
        expected = np.stack([distribution.logsf(eta), distribution.logcdf(eta)], axis=-1)
        ours = fit.log_probabilities(far)(np.arange(5))
        np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-250)
        central = fit.central_log_probabilities(far, by_chain=True)
        np.testing.assert_allclose(central[:, 0, 1], distribution.logcdf(eta.mean(1)), 1e-3, 1e-250)


@pytest.mark.parametrize(
    "call",
    [
        "bci.fit('y ~ x', data)",
        "bci.fit('x ~ y', data).to_arviz()",
        "bci.fit('y ~ x', data, engine='nuts', draws=100)",
        "bci.fit('y ~ x', data, engine='bart', draws=100).check(np.sin(np.arange(100)))",
    ],
)
def test_the_first_fit_leaves_the_global_random_state_alone(call):
    script = f"""
import random, numpy as np, pandas as pd
state = lambda: (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2])
before = state()
import bci_helpers as bci
data = pd.DataFrame(dict(x=np.linspace(0, 1, 60), y=np.arange(60) % 2))
{call}
assert state() == before
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_fast_engine_imports_nothing_that_draws_from_the_global_generators():
    script = """
import sys, numpy as np, pandas as pd, bci_helpers as bci
bci.fit("y ~ x", pd.DataFrame(dict(x=np.linspace(0, 1, 60), y=np.arange(60) % 2)))
assert not {"arviz_base", "jax", "rich"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_fit_does_not_rewind_the_generator_that_other_threads_resample_with():
    data = pd.DataFrame({"x": np.linspace(0, 1, 200), "y": np.arange(200) % 2})

    def replicate(_):
        rows = data.sample(frac=1, replace=True)
        bci.fit("y ~ x", rows, seed=1)
        return tuple(rows.index)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(replicate, range(60)))) == 60


def test_failed_diagnostics_never_return_the_approximation(monkeypatch):
    monkeypatch.setattr(laplace, "MAX_PARETO_K", -np.inf)
    assert bci.fit(**hard_case("20 rows")).engine == "nuts"
    with pytest.raises(bci.ConvergenceError, match="importance sampling is unreliable"):
        bci.fit(**hard_case("20 rows"), engine="laplace")
    monkeypatch.setattr(nuts, "MAX_RHAT", 0)
    with pytest.raises(bci.ConvergenceError, match="NUTS did not converge"):
        bci.fit(**hard_case("20 rows"))


@pytest.fixture(scope="module")
def claims():
    rng = np.random.default_rng(0)
    site, x, t = rng.integers(6, size=300), rng.normal(size=300), rng.integers(2, size=300)
    years = rng.uniform(0.5, 2, 300)
    mean = years * np.exp(0.5 + 0.3 * x - 0.5 * t + np.linspace(-0.7, 0.7, 6)[site] * (1 + t))
    columns = {"x": x, "t": t, "site": np.array(list("abcdef"))[site], "years": years}
    return pd.DataFrame(columns | {"y": rng.poisson(mean * rng.gamma(4, 1 / 4, 300))})


def bambi_fit(formula, data, **options):
    model = bmb.Model(formula, data, center_predictors=False, **options)
    sampling = {"inference_method": "nutpie", "chains": 4, "nuts": {"target_accept": 0.95}}
    return model, model.fit(random_seed=1, progressbar=False, **sampling)


def test_a_group_level_count_model_with_bounded_priors_is_bambis(claims):
    priors = {
        "Intercept": normal(0, 1),
        "t": bmb.Prior("StudentT", nu=4, mu=0, sigma=0.5),
        "x": bmb.Prior("HalfNormal", sigma=0.2),
        "group_specific": normal(0, bmb.Prior("HalfNormal", sigma=0.5)),
        "alpha": bmb.Prior("Gamma", alpha=4, beta=1),
    }
    formula, options = (
        "y ~ t + x + (1 + t | site)",
        {"family": "negativebinomial", "priors": priors},
    )
    ours = bci.fit(formula, claims, exposure="years", seed=1, **options)
    assert ours.diagnostics["why_nuts"] == "the model has group-level effects"
    model, idata = bambi_fit(formula + " + offset(log(years))", claims, **options)
    wrapped = bci.from_bambi(model, idata)
    assert_same_posterior(ours, wrapped)

    theirs = model.predict(idata, inplace=False)["posterior"]["mu"].to_numpy().reshape(-1, 300)
    np.testing.assert_allclose(wrapped.predict() * claims["years"].to_numpy(), theirs)
    effect = bci.g_computation(wrapped, "t")
    # Each row's rate counts by its expected time, for which its own time is a noisy substitute.
    share = claims["years"].to_numpy() / claims["years"].sum()
    by_hand = [wrapped.predict(claims.assign(t=arm)) @ share for arm in (0, 1)]
    np.testing.assert_allclose(effect.draws, by_hand[1] - by_hand[0], atol=effect.sd / 5)


def test_a_cluster_trial_is_not_refused_for_its_clusters():
    rng, site = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    y = 2 * (site % 2) + rng.normal(size=20)[site] + rng.normal(size=200)
    trial = pd.DataFrame({"site": site, "t": site % 2, "y": y})
    effect = bci.g_computation(bci.fit("y ~ t + (1 | site)", trial, seed=1), "t")
    means = trial.groupby("site").mean().groupby("t")["y"]
    error = np.hypot(*means.sem())  # the classical analysis of cluster means
    assert effect.mean == pytest.approx(means.mean().diff()[1], abs=error / 4)
    assert error * 0.9 < effect.sd < error * 1.3  # a t with 18 degrees of freedom is a bit wider


def test_from_bambi_reads_text_labels_and_refuses_chains_that_disagree(claims):
    data = claims.assign(high=np.where(claims["y"] > 1, "yes", "no"))
    data.loc[:4, "x"] = np.nan
    model, idata = bambi_fit(
        "high ~ x + site", data, family="bernoulli", link="probit", dropna=True
    )
    wrapped, complete = bci.from_bambi(model, idata), data.dropna()
    fitted = wrapped.predict().mean(axis=0)
    assert np.corrcoef(fitted, complete["high"] == "yes")[0, 1] > 0.3
    assert bci.balance(wrapped).ess["n"]["treated"] == (complete["high"] == "yes").sum()
    idata["posterior"]["x"][0] += 1
    with pytest.raises(bci.ConvergenceError, match="has not converged"):
        bci.from_bambi(model, idata)
