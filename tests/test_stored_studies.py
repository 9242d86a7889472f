"""What the stored coverage studies must show."""

import re

import awkward
import options_study
import pytest
from store import METHODS

import bci_helpers as bci

DESIGNS = [
    "orihara",
    "mosquito_nets",
    "binary_outcome",
    "count_outcome",
    "many_covariates",
    "kang_schafer",
]
SIZES = [200, 500, 2000]
DEFAULT = "stack + one-step"
PAPER_MODELS = ["both right", "outcome right", "propensity right", "both wrong"]
FLEXIBLE = [DEFAULT, "balanced splines", "DoubleML"]
LINEAR = [
    "g-computation",
    "IPTW",
    "Liao-Zigler",
    "tilting",
    "tilting, held",
    "one-step",
    "Bayesian bootstrap",
    "balanced bootstrap",
    "AIPW",
    "TMLE",
]


@pytest.fixture(scope="module")
def study():
    keys = ["design", "n", "models", "estimator"]
    return bci.stored_study("intervals").set_index(keys).sort_index()


@pytest.fixture(scope="module")
def balanced():
    return bci.stored_study("balanced").set_index("models")


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("design", DESIGNS)
def test_every_method_ran_on_every_design(study, design, n):
    cell = study.loc[design, n]
    specifications = PAPER_MODELS if design == "orihara" else ["linear"]
    expected = [(models, name) for models in specifications for name in LINEAR]
    expected += [("flexible", name) for name in FLEXIBLE]
    assert sorted(cell.index) == sorted(expected)
    assert cell["replicates"].min() >= (150 if n == 2000 else 300)


def test_every_failure_is_a_deliberate_refusal(study):
    for row in study.itertuples():
        tally = re.findall(r"(\d+) × ([^;]+)", row.errors)
        assert sum(int(count) for count, _ in tally) == row.failures
        assert {kind for _, kind in tally} <= {"BalanceError", "CollapseError", "OverlapError"}


@pytest.mark.parametrize("models", PAPER_MODELS[:3])
def test_the_balanced_bootstrap_covers_if_either_model_is_right(balanced, models):
    row = balanced.loc[models]
    assert row["n"] == 500 and row["replicates"] - row["failures"] >= 990
    assert 0.93 <= row["coverage"] <= 0.975


def test_the_balanced_bootstrap_halves_the_best_published_error(balanced):
    assert balanced.loc["propensity right", "rmse"] <= 0.5


def test_the_two_runs_of_the_balanced_bootstrap_agree(study, balanced):
    for models, precise in balanced.iterrows():
        rough = study.loc["orihara", 500, models, "balanced bootstrap"]
        for name in ("bias", "rmse", "coverage", "length"):
            assert rough[name] == pytest.approx(precise[name], abs=3 * rough[f"{name}_mcse"])


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("design", DESIGNS)
def test_the_default_covers_nine_times_in_ten_and_errs_less_than_double_ml(study, design, n):
    rows = study.loc[design, n, "flexible"]
    assert rows["coverage"][DEFAULT] >= 0.9
    assert rows["rmse"][DEFAULT] <= rows["rmse"]["DoubleML"] * (0.5 if design == "orihara" else 1)


def test_the_default_is_not_too_wide_on_average(study):
    assert 0.93 <= study.xs(DEFAULT, level="estimator")["coverage"].mean() <= 0.975


@pytest.mark.parametrize("n", SIZES)
def test_the_default_is_at_most_half_as_long_as_liao_zigler_on_simulated_nets(study, n):
    length = study.loc["mosquito_nets", n]["length"]
    assert length["flexible", DEFAULT] <= length["linear", "Liao-Zigler"] / 2


def test_every_method_covers_on_awkward_data():
    table = bci.stored_study("awkward")
    assert len(table) == len(awkward.CASES) * len(METHODS) and table["replicates"].min() >= 300
    assert table["coverage"].min() >= 0.9


def test_every_option_covers_as_it_should():
    table = bci.stored_study("options")
    labels = [label for results, *_ in options_study.CELLS for label in results]
    assert table["option"].tolist() == labels and table["replicates"].min() >= 300
    assert table["coverage"].between(0.92, 0.975).all()


def test_on_acic_the_default_covers_and_errs_less_than_every_entrant():
    table = bci.stored_study("acic").query("sets == 77").set_index("method")
    ours, entrants = table.loc["bci_helpers"], table[table["entrant"]]
    assert len(entrants) == 24 and ours["rmse"] < table["rmse"]["DoubleML"]
    assert ours["rmse"] < entrants["rmse"].min() and ours["rmse"] <= 0.011
    assert ours["coverage"] >= 0.93 and ours["length"] <= 0.05 and ours["failures"] == 0
