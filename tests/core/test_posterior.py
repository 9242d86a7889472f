"""Each correction that `draw` applies, on the kind of study that needs it.

With 40,000 draws, the Monte Carlo error of a 2.5% quantile is 0.013 SDs for a normal, and under 2%
of the quantile for the t and gamma distributions below. The tolerances are about four of those.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit

import bci_helpers as bci
from bci_helpers.core.posterior import Information, Score, as_sums, draw, mix
from bci_helpers.core.sample import Bootstrap, Column, Sample
from bci_helpers.designs import arms
from bci_helpers.learners.stack import Predictions

DRAWS, TAILS = 40_000, [0.025, 0.975]


def one_mean(y, scale="identity", cluster=None, modelled=1.0, expected=1.0, draws=DRAWS, seed=0):
    """Draw the mean of ``y``, as of one arm in which every row has the same weight."""
    n, ones = len(y), np.ones(len(y))
    units = np.arange(n) if cluster is None else cluster
    sample = Sample(
        weight=Column(None, ones),
        cluster=Column(None if cluster is None else "cluster", units),
        group=Column(None, np.zeros(n, int)),
        bootstrap=Bootstrap.over(units, draws, seed),
    )
    sizes = sample.by_unit(ones)
    totals = as_sums(sample.by_unit(y) / sizes) * sizes[..., None, None]
    totals[..., 0, 0] *= modelled
    totals[..., 2, 0] *= expected
    information = Information.weigh(sample, scale, ones[:, None], y, ones, 0 * ones)
    return draw([Score(totals[:, :, None], information)], sample.bootstrap)[0].ravel()


def events(count, rows):
    return 1.0 * (np.arange(rows) < count)


def test_the_link_keeps_a_corrected_risk_below_one():
    """Added as risks, 0.9 + (0.8 − 0.5) would be 1.2."""
    risks = one_mean(events(900, 1000), "logit", modelled=0.8, expected=0.5)
    assert risks.max() < 1
    assert np.median(risks) == pytest.approx(expit(logit(0.9) + logit(0.8)), abs=0.001)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_the_prior_gives_a_rare_risk_its_jeffreys_posterior(count):
    exact = stats.beta(count + 0.5, 200 - count + 0.5)
    risks = one_mean(events(count, 200), "logit")
    assert stats.kstest(risks, exact.cdf).statistic < 2 / np.sqrt(DRAWS)  # the 0.1% point


def test_the_prior_gives_a_rare_count_its_jeffreys_posterior():
    rates = one_mean(events(2, 2000), "log")
    exact = stats.gamma(2.5, scale=1 / 2000)
    assert np.quantile(rates, TAILS) == pytest.approx(exact.ppf(TAILS), rel=0.07)


def test_the_prior_lets_a_skewed_mean_be_higher_than_it_looks():
    """A small sample of costs seldom holds its share of the large ones, so a t interval is low."""
    samples = np.random.default_rng(0).exponential(size=(1500, 25))
    ours = [np.quantile(one_mean(y, draws=1000, seed=i), 0.975) for i, y in enumerate(samples)]
    student = samples.mean(axis=1) + stats.t(24).ppf(0.975) * stats.sem(samples, axis=1)
    # The correction is of second order, so at 25 rows it removes only most of the excess.
    assert np.mean(np.less(ours, 1)) - 0.025 < (np.mean(student < 1) - 0.025) / 2


def test_the_prior_counts_a_cluster_of_copies_as_one_row():
    y, cluster = events(1, 200), np.repeat(np.arange(200), 10)
    copied = np.quantile(one_mean(y[cluster], "logit", cluster), [0.5, 0.9])
    assert copied == pytest.approx(stats.beta(1.5, 199.5).ppf([0.5, 0.9]), rel=0.05)


def test_a_few_clusters_give_a_t_interval():
    """The stretch and the inflation together turn the bootstrap of eight clusters into a t.

    One arm is given two degrees of freedom fewer than its clusters, as a comparison of two is.
    """
    means = stats.norm.ppf((np.arange(8) + 0.5) / 8)
    cluster = np.repeat(np.arange(8), 500)
    y = means[cluster] + np.tile([-30, 30], 2000)  # so the rows are no more alike than by chance
    drawn = one_mean(y, cluster=cluster)
    exact = stats.t(6, scale=stats.sem(means))
    assert np.ptp(np.quantile(drawn, TAILS)) == pytest.approx(np.ptp(exact.ppf(TAILS)), rel=0.06)


def test_imputed_tables_are_pooled_by_rubins_rules():
    centres, within = np.linspace(-1, 1, 9), 0.5
    rng = np.random.default_rng(0)
    runs = [rng.normal(centre, within, (DRAWS // 9, 1, 1)) for centre in centres]
    pooled = mix(runs, "identity", Bootstrap.over(np.arange(2), DRAWS, 0))
    # The part between the tables is a t on 8 degrees of freedom, whose variance is 8 / 6.
    between = (1 + 1 / 9) * centres.var(ddof=1) * 8 / 6
    assert pooled.var() == pytest.approx(within**2 + between, rel=0.04)


class TestWhatTheBootstrapCannotSee:
    """A small bias of the outcome model, which the weights leave, in a nearly noiseless study."""

    @pytest.fixture(scope="class")
    @classmethod
    def source(cls):
        rng = np.random.default_rng(0)
        x = rng.standard_normal(2000)
        a = rng.binomial(1, expit(x))
        table = pd.DataFrame({"x": x, "a": a, "y": rng.normal(a + x, 0.05)})
        return bci.estimate(table, treatment="a", outcome="y", covariates=["x"], seed=0).source

    @staticmethod
    def means(source, slope):
        return slope * source.study.covariates[["x"]].to_numpy() + np.arange(2)

    @staticmethod
    def interval(source, predictions):
        study, ones = source.completed, np.ones(len(source.study))
        weights = arms.by_arm(study, source.estimand, ones)
        score = arms.score(study, source.estimand, predictions, study.of_own_arm, ones, weights)
        means = draw([score], study.bootstrap)[0][:, 0]
        return np.quantile(means[:, 1] - means[:, 0], TAILS)

    def test_a_learner_that_disagrees_widens_the_interval_to_its_answer(self, source):
        stack = Predictions.plain(self.means(source, 0.9))
        assert self.interval(source, stack)[0] > 1
        learners = np.array([self.means(source, 0.8), self.means(source, 1.0)])
        stack = stack._replace(base_learners=learners, disagreement_weights=np.full(2, 0.5))
        lower, upper = self.interval(source, stack)
        assert lower < 1 < upper

    @pytest.mark.parametrize(("out_of_fold", "refitted"), [(0.9, 1.0), (1.0, 0.9)])
    def test_the_interval_holds_whether_the_refit_helps_or_harms(
        self, source, out_of_fold, refitted
    ):
        stack = Predictions.plain(self.means(source, out_of_fold))
        lower, upper = self.interval(source, stack._replace(refitted=self.means(source, refitted)))
        assert lower < 1 < upper
        alone = self.interval(source, Predictions.plain(self.means(source, refitted)))
        assert (lower + upper) / 2 == pytest.approx(alone.mean(), abs=0.05 * (upper - lower))
