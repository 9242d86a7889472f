"""Whole solutions in other styles. Each marker gives a style and a question."""

# ruff: noqa: B905, E402, F811, F821, I001
# %% libraries q1
model = bci.fit(FORMULA, data, draws=2000, seed=SEED)
alpha = model.coefficients
first_household = model.predict(data.head(1))[:, 0]
# %% libraries q2
found = bci.liao_zigler(model, "malaria_risk", se="least_squares").diagnostics
estimates, errors = pd.Series(found["estimates"]), pd.Series(found["standard_errors"])
# %% libraries q3
pooled, within = estimates.mean(), errors.pow(2).mean()
between = estimates.var() * (1 + 1 / len(estimates))
pooled_se = (within + between) ** 0.5
# %% libraries q4
from scipy.stats import norm

effect_draws = norm(estimates, errors).rvs(random_state=2)
p_large = norm(estimates, errors).cdf(-10).mean()
# %% libraries q5
import statsmodels.api as sm

design = sm.add_constant(a)
fits = (sm.WLS(y, design, abs(a - e)).fit() for e in model.predict(data))
overlap_estimates, overlap_errors = zip(*((fit.params[1], fit.bse[1]) for fit in fits))
# %% loops q1
alpha = bci.fit(FORMULA, data, draws=2000, seed=7).coefficients.to_numpy()
first_household = [1 / (1 + np.exp(-draw @ Z[0])) for draw in alpha]


# %% loops q2
def analyse(weigh):
    results = []
    for draw in alpha:
        w = weigh(expit(Z @ draw))
        W1, W0 = w @ a, w @ (1 - a)
        m1, m0 = w @ (a * y) / W1, w @ ((1 - a) * y) / W0
        scale = w @ (y - np.where(a, m1, m0)) ** 2 / (len(y) - 2)
        results.append((m1 - m0, np.sqrt(scale / W0 + scale / W1)))
    return np.transpose(results)


estimates, errors = analyse(lambda e: a / e + (1 - a) / (1 - e))
# %% loops q3
pooled = sum(estimates) / len(estimates)
within = sum(error**2 for error in errors) / len(errors)
between = sum((estimate - pooled) ** 2 for estimate in estimates) / len(estimates)
pooled_se = np.hypot(within**0.5, between**0.5)
# %% loops q4
from statistics import NormalDist

generator = np.random.default_rng(SEED)
effect_draws = [m + s * generator.standard_t(1750) for m, s in zip(estimates, errors)]
p_large = np.mean([NormalDist(m, s).cdf(-10) for m, s in zip(estimates, errors)])
# %% loops q5
estimates, errors = analyse(lambda e: a * (1 - e) + (1 - a) * e)
overlap_estimates, overlap_errors = estimates, errors
