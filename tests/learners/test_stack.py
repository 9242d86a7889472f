"""The stack as a whole: known truths, what must not matter, and awkward tables."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from threadpoolctl import threadpool_limits

from bci_helpers.learners import base, task
from bci_helpers.learners.stack import FOLDS, learn_outcome, learn_propensities


def dealt(arm):
    """Deal each arm's rows into the folds in turn."""
    return pd.Series(arm).groupby(arm).cumcount().to_numpy() % FOLDS


def outcomes(covariates, arm, y, scale="identity", **options):
    ones = np.ones(len(y))
    defaults = {"exposure": ones, "weights": ones, "folds": dealt(arm)}
    return learn_outcome(covariates, arm, y, scale=scale, **defaults | options)


def chances(covariates, labels, **options):
    defaults = {"weights": np.ones(len(labels)), "folds": dealt(labels)}
    return learn_propensities(covariates, labels, **defaults | options)


def corrected(covariates, arm, y, target=None):
    """Return the doubly robust contrast of arms 1 and 0, over everyone or over one arm."""
    means = outcomes(covariates, arm, y).means
    chance = np.exp(chances(covariates, arm).log_probabilities)
    rows, tilt = (arm >= 0, 1) if target is None else (arm == target, chance[:, target])
    control, treated = (
        means[rows, a].mean()
        + np.average(y - means[:, a], weights=(arm == a) * tilt / chance[:, a])
        for a in (0, 1)
    )
    return treated - control


def study(rows, seed=0):
    """Return covariates, arms, and true means that hold a curve, a step and a product."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 4)), columns=list("uvwx"))
    table["kind"] = pd.Categorical(rng.choice(list("abc"), rows))
    arm = rng.binomial(1, expit(0.7 * table.u))
    base = np.sin(table.u) + (table.v > 0.5) + 0.5 * table.w * table.x + (table.kind == "b")
    return table, arm, np.column_stack([base, base + 1 + 0.5 * table.u]), rng


def own(means, arm):
    return means[np.arange(len(arm)), arm]


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.fixture(scope="module")
def small():
    table, arm, truth, rng = study(300)
    y = rng.normal(own(truth, arm), 0.5)
    return table, arm, y, outcomes(table, arm, y).means, chances(table, arm).raw


@pytest.mark.parametrize("scale", ["identity", "logit", "log"])
def test_both_arms_means_are_learnt_on_each_scale(scale):
    table, arm, eta, rng = study(4000)
    truth = {"identity": eta, "logit": expit(eta - 1), "log": np.exp(eta / 2)}[scale]
    draw = {"identity": rng.normal, "logit": lambda p: rng.binomial(1, p), "log": rng.poisson}
    y = draw[scale](own(truth, arm)).astype(float)
    full, quick = outcomes(table, arm, y, scale), outcomes(table, arm, y, scale, quick=True)
    assert rms(full.means - truth) < truth.std() / 3
    assert rms(full.means - truth) < rms(quick.means - truth)
    assert sum(full.shares.values()) == pytest.approx(1)
    assert full.base_learners.shape == (len(full.disagreement_weights), 4000, 2)
    assert quick.base_learners.shape == (0, 4000, 2)


@pytest.mark.parametrize(("target", "effect"), [(None, 3), (1, 3.5), (0, 2.5)])
def test_a_saturated_table_gives_the_closed_form(target, effect):
    x, arm, y = np.repeat(
        [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1], [1, 2, 3, 4, 5, 8, 9, 10]], 25, axis=1
    )
    estimate = corrected(pd.DataFrame({"x": x * 1.0}), arm, y * 1.0, target)
    assert estimate == pytest.approx(effect, abs=0.03)


def test_a_death_that_ends_the_time_gives_the_hazard():
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=6000), rng.binomial(1, 0.5, 6000)
    hazard = 0.3 * np.exp(0.5 * x[:, None] - [0, 0.4])
    life = rng.exponential(1 / own(hazard, arm))
    table, died = pd.DataFrame({"x": x}), (life < 4) * 1.0
    means = outcomes(table, arm, died, "log", exposure=np.minimum(life, 4)).means
    assert means.mean(axis=0) == pytest.approx(hazard.mean(axis=0), rel=0.08)  # 3 standard errors


def test_missing_outcomes_are_predicted_and_weights_are_heeded():
    rng = np.random.default_rng(0)
    x, arm, hidden = rng.normal(size=2000), np.arange(2000) % 2, rng.binomial(1, 0.5, 2000)
    y = np.where(rng.random(2000) < 0.3, np.nan, 10 + x + hidden)
    means = outcomes(pd.DataFrame({"x": x}), arm, y, weights=0.2 + 1.6 * hidden).means
    assert rms(means - (10.9 + x)[:, None]) < 0.1  # without the weights it would be 10.5 + x


def test_three_classes_get_their_probabilities():
    table, _, _, rng = study(3000)
    truth = softmax(np.column_stack([table.u, -table.v, 0 * table.u]), axis=1)
    labels = (rng.random((3000, 1)) > truth.cumsum(axis=1)).sum(axis=1)
    learnt = chances(table, labels)
    assert rms(np.exp(learnt.raw) - truth) < 0.04
    assert np.exp(learnt.log_probabilities).sum(axis=1) == pytest.approx(1)


def test_renumbering_three_arms_only_reorders_the_answer():
    table, _, truth, rng = study(450)
    arm, order = np.arange(450) % 3, np.array([2, 0, 1])
    y = rng.normal(truth[:, 0] + arm * table.u)
    before, after = (outcomes(table, each, y).base_learners[:3] for each in (arm, order[arm]))
    assert after[:, :, order] == pytest.approx(before, abs=1e-5)


def test_taming_the_weights_does_not_hide_a_lack_of_overlap():
    table, arm, _, _ = study(2000)
    barred = (table.v > 0.8).to_numpy()
    learnt = chances(table, arm * ~barred)
    assert np.median(np.exp(learnt.raw[barred, 1])) < 0.01
    assert np.exp(learnt.log_probabilities).min() > 0.01


@settings(max_examples=8)
@given(unit=st.floats(1e-6, 1e6), origin=st.floats(-1e3, 1e3))
def test_units_and_origins_do_not_matter(small, unit, origin):
    table, arm, y, means, raw = small
    moved = table.assign(u=unit * (table.u + origin), v=(table.v - origin) / unit)
    learnt = outcomes(moved, arm, unit * (y + origin)).means
    assert learnt / unit - origin == pytest.approx(means, abs=1e-6)
    assert chances(moved, arm).raw == pytest.approx(raw, abs=1e-6)


@settings(max_examples=4)
@given(names=st.permutations(["north", "south", "west"]))
def test_names_and_needless_columns_do_not_matter(small, names):
    table, arm, y, means, raw = small
    kind = table.kind.cat.rename_categories(names).cat.set_categories([*sorted(names), "unused"])
    padded = table.assign(kind=kind, same=kind, fixed=0.1, total=table.u + 2 * table.v)
    padded.columns = [("any", number) for number in range(padded.shape[1])]
    assert np.array_equal(outcomes(padded, arm, y).means, means)
    assert np.array_equal(chances(padded, arm).raw, raw)


def test_the_number_of_threads_does_not_matter(small):
    table, arm, y, means, _ = small
    with threadpool_limits(2):
        assert np.array_equal(outcomes(table, arm, y).means, means)


def test_the_first_call_leaves_global_random_state_alone():
    script = """
import random, numpy as np, pandas as pd
state = lambda: (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
before = state()
from bci_helpers.learners.stack import learn_outcome
i = np.arange(100)
learn_outcome(pd.DataFrame({"x": np.sin(i)}), i % 2, np.cos(i), scale="identity",
              exposure=np.ones(100), weights=np.ones(100), folds=i % 5)
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_pure_noise_is_not_predicted():
    """Terms and penalties are chosen on all rows, which must not flatter the held-out error."""
    ratios = []
    for seed in range(100):
        table, arm, _, rng = study(200, seed)
        y = rng.normal(size=200)
        ratios.append(rms(y - own(outcomes(table, arm, y).means, arm)) / y.std())
    assert np.mean(ratios) > 0.99


def test_a_coin_tossed_for_each_cluster_is_not_predicted_from_the_clusters_columns():
    cluster, errors = np.repeat(np.arange(12), 40), []
    for seed in range(20):
        table = pd.DataFrame(np.random.default_rng(seed).normal(size=(12, 2))[cluster])
        learnt = chances(table, cluster % 2, folds=cluster // 2 % FOLDS)
        errors.append(np.mean((np.exp(learnt.raw[:, 1]) - cluster % 2) ** 2))
    assert np.mean(errors) > 0.2  # knowing nothing gives 0.25


def test_confounding_by_thousands_of_postcodes_is_removed():
    rng = np.random.default_rng(0)
    postcode, x = rng.integers(2000, size=40_000), rng.normal(size=40_000)
    wealth = rng.normal(size=2000)[postcode]
    arm = rng.binomial(1, expit(wealth + x / 2))
    table = pd.DataFrame({"x": x, "postcode": pd.Categorical(postcode)})
    estimate = corrected(table, arm, rng.normal(arm + wealth + x))
    assert estimate == pytest.approx(1, abs=0.036)  # 3 standard errors; the confounding is 0.8


def test_a_few_wild_values_do_not_bend_the_rest():
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=1000), np.arange(1000) % 2
    table = pd.DataFrame({"x": np.where(np.arange(1000) < 3, 999, x)})
    means = outcomes(table, arm, rng.normal(x + arm)).means
    assert rms((means - x[:, None] - [0, 1])[3:]) < 0.15


def test_one_enormous_outcome_does_not_bend_the_products(monkeypatch):
    table, arm, truth, rng = study(3000)
    y, far = rng.normal(own(truth, arm), 0.2), np.argmax(table.w * table.x)
    y[far] += 60

    def error():
        interactions = outcomes(table, arm, y).base_learners[2]
        return rms(np.delete(interactions - truth, far, axis=0))

    restrained = error()
    monkeypatch.setattr(base, "FAR_OUT", 1000)
    assert restrained < error() / 2


def test_a_large_table_is_learnt_from_a_sample_that_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr(task, "TRAINING_ROWS", 2000)
    rng = np.random.default_rng(0)
    x = rng.normal(size=30_000)
    labels, table = rng.binomial(1, expit(x - 4)), pd.DataFrame({"x": x})
    sampled = task.Task(x[:, None], [], 0 * labels, labels, np.ones(30_000), dealt(labels), "logit")
    assert labels.sum() == labels[sampled.rows].sum() > 0.4 * len(sampled.rows)
    learnt = np.exp(chances(table, labels).raw[:, 1])
    assert learnt.mean() == pytest.approx(labels.mean(), rel=0.1)  # 0.03, not the sample's 0.45
    assert np.corrcoef(learnt, expit(x - 4))[0, 1] > 0.9


@settings(max_examples=150)
@given(
    sizes=st.lists(st.integers(2, 25), min_size=2, max_size=3),
    width=st.integers(0, 12),
    levels=st.sampled_from([0, 3, 60]),
    scale=st.sampled_from(["identity", "logit", "log"]),
    events=st.sampled_from([0.0, 0.1, 0.6, 1.0]),
    seed=st.integers(0, 1000),
)
@pytest.mark.filterwarnings("error")
def test_tiny_tables_get_answers_in_range(sizes, width, levels, scale, events, seed):
    rng = np.random.default_rng(seed)
    arm = np.repeat(np.arange(len(sizes)), sizes)
    table = pd.DataFrame(np.round(rng.lognormal(0, 2, (len(arm), width))))
    if levels:
        table["place"] = pd.Categorical(rng.integers(levels, size=len(arm)))
    y = (rng.random(len(arm)) < events) * (
        1.0 if scale == "logit" else rng.lognormal(0, 2, len(arm))
    )
    y[0] = np.nan
    learnt = outcomes(table, arm, y, scale)
    low, high = {"identity": (-np.inf, np.inf), "logit": (0, 1), "log": (0, np.inf)}[scale]
    assert learnt.means.shape == (len(arm), len(sizes))
    assert ((low < learnt.means) & (learnt.means < high)).all()
    assert (learnt.disagreement_weights >= 0).all()
    assert np.exp(chances(table, arm).log_probabilities).sum(axis=1) == pytest.approx(1)
