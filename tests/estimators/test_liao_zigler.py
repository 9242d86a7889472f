"""Which standard error Liao-Zigler uses within each regression, and what that does to coverage."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from scipy.stats import binom

import bci_helpers as bci


def rare_treatment(seed, rows=2000):
    """About 6% are treated, and the effect is 1 for everyone."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    a = rng.binomial(1, expit(0.7 * x - 3))
    y = a + 0.2 * x + rng.normal(size=rows)
    table = pd.DataFrame({"x": x, "a": a, "y": y, "group": rng.integers(2, size=rows)})
    table["time"] = rng.uniform(0.2, 2, rows)
    table["count"] = rng.poisson(table["time"] * np.exp(0.3 * x))
    return table


def propensity(table):
    return bci.fit("a ~ x", table, draws=100, seed=1)


@pytest.mark.parametrize("estimand", ["ate", "att", "atc", "ato"])
def test_the_sandwich_is_the_default(estimand):
    model = propensity(rare_treatment(0))
    default = bci.liao_zigler(model, "y", estimand=estimand)
    assert default.sd == bci.liao_zigler(model, "y", estimand=estimand, se="sandwich").sd


def test_the_att_of_a_rare_treatment_is_covered_only_with_the_sandwich():
    replicates, covered = 100, {"sandwich": 0, "least_squares": 0}
    for seed in range(replicates):
        model = propensity(rare_treatment(seed))
        for se in covered:
            lower, upper = bci.liao_zigler(model, "y", estimand="att", se=se).interval()
            covered[se] += lower < 1 < upper
    assert covered["least_squares"] < binom.ppf(0.001, replicates, 0.95) <= covered["sandwich"]


def test_the_report_says_that_least_squares_can_be_too_narrow():
    model = propensity(rare_treatment(0))
    assert "far below" in bci.liao_zigler(model, "y", se="least_squares").notes["Caution"]
    assert "far below" not in bci.liao_zigler(model, "y").notes["Caution"]


def test_the_sandwich_for_a_subgroups_rate_is_statsmodels():
    table = rare_treatment(1)
    model = bci.fit("a ~ 1", table, draws=100, seed=1)  # no covariates, so no model of exposure
    effects = bci.liao_zigler(model, "count", estimand="att", exposure="time", by="group")
    e = model.predict()[0]
    table["w"] = np.where(table["a"], 1, e / (1 - e)) * table["time"]
    for group, rows in table.groupby("group"):
        regression = sm.WLS(rows["count"] / rows["time"], sm.add_constant(rows["a"]), rows["w"])
        expected = regression.fit(cov_type="HC0").bse["a"]
        assert effects[group].diagnostics["standard_errors"][0] == pytest.approx(expected)


def test_an_unknown_standard_error_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'sandwich'"):
        bci.liao_zigler(propensity(rare_treatment(0)), "y", se="sandwitch")
