"""Imputed covariates must keep the confounding that the complete table would show."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bci_helpers as bci
from bci_helpers.analysis.imputation import Response, fill, impute, with_indicators

ROWS = 3000
CONFOUNDERS = {
    "product": lambda table: table["u"] * table["v"],
    "square": lambda table: table["u"] ** 2 - 1,
    "step": lambda table: 2.0 * (table["u"] > 0.5) - 0.6,
    "product with a category": lambda table: table["u"] * table["kind"].cat.codes - table["u"],
}


def study(confounder="product", rows=ROWS, dose=False):
    """Simulate a table in which the treatment does nothing, and return its confounder too."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["u", "v"])
    table["kind"] = pd.Categorical.from_codes(rng.integers(3, size=rows), ["m", "a", "z"])
    hidden = CONFOUNDERS[confounder](table).to_numpy()
    table["t"] = rng.normal(np.tanh(hidden)) if dose else rng.binomial(1, expit(np.sign(hidden)))
    table["y"] = rng.normal(2 * hidden)
    return table, hidden


def with_gaps(table, names, chance=0.3):
    rng = np.random.default_rng(1)
    return table.assign(**{k: table[k].mask(rng.random(len(table)) < chance) for k in names})


def completed(table, responses=None, cluster=None):
    rows = np.arange(len(table))
    cluster = rows if cluster is None else cluster
    responses = responses or [
        Response(table["t"].to_numpy(), "logit" if table["t"].nunique() == 2 else "identity"),
        Response(table["y"].to_numpy(), "identity"),
    ]
    covariates = table.drop(columns=["t", "y"])
    imputations = impute(covariates, responses, cluster, cluster % 5, np.random.default_rng(2))
    return [fill(table, donors) for donors in imputations]


def regression(table, confounder):
    """Return least squares on the treatment and the true confounder, and its standard errors."""
    design = np.column_stack([table["t"], CONFOUNDERS[confounder](table), np.ones(len(table))])
    slopes, (squares,), *_ = np.linalg.lstsq(design, table["y"])
    return slopes, np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / len(table))


def assert_keeps_the_confounding(tables, confounder="product"):
    """Pool the true model by Rubin's rules. The treatment does nothing, and the confounder 2."""
    slopes, errors = np.array([regression(each, confounder) for each in tables]).swapaxes(0, 1)
    variance = np.mean(errors**2, axis=0) + (1 + 1 / len(tables)) * slopes.var(axis=0, ddof=1)
    assert np.all(abs(slopes.mean(axis=0) - [0, 2, 0]) < 3.5 * np.sqrt(variance))
    assert variance.max() < 0.08**2


def estimate(table, **options):
    covariates = [name for name in table if name not in ("t", "y", *options.values())]
    return bci.estimate(
        table,
        treatment="t",
        outcome="y",
        covariates=covariates,
        missing="at_random",
        seed=1,
        **options,
    )


@pytest.mark.parametrize("confounder", CONFOUNDERS)
def test_confounding_of_any_shape_is_kept(confounder):
    table, _ = study(confounder)
    assert_keeps_the_confounding(completed(with_gaps(table, ["u"])), confounder)


@pytest.mark.parametrize(
    ("confounder", "names"), [("product", ["u", "v"]), ("product with a category", ["kind"])]
)
def test_gaps_may_lie_in_several_columns_or_in_a_category(confounder, names):
    table, _ = study(confounder)
    assert_keeps_the_confounding(completed(with_gaps(table, names, 0.2)), confounder)


@pytest.mark.parametrize("cause", ["t", "y"])
def test_gaps_may_depend_on_the_arm_or_the_outcome(cause):
    table, _ = study()
    chance = np.where(table[cause] > 0, 0.5, 0.1)
    assert_keeps_the_confounding(completed(with_gaps(table, ["u"], chance)))


def test_a_second_outcome_informs_the_gaps_where_the_first_is_missing():
    table, hidden = study()
    first = np.random.default_rng(3).normal(hidden)
    first[::2] = np.nan
    responses = [Response(table["t"].to_numpy(), "logit"), Response(first, "identity")]
    responses.append(Response(table["y"].to_numpy(), "identity"))
    assert_keeps_the_confounding(completed(with_gaps(table, ["u"]), responses))


@pytest.mark.parametrize("design", ["number", "binary", "rate", "survival", "slope", "three arms"])
def test_the_estimate_finds_no_effect_where_there_is_none(design):
    table, hidden = study(dose=design == "slope")
    rng, options = np.random.default_rng(3), {}
    if design == "binary":
        table["y"] = rng.binomial(1, expit(3 * hidden))
    elif design == "rate":
        table["years"], options = rng.uniform(1, 3, ROWS), {"exposure": "years"}
        table["y"] = rng.poisson(table["years"] * np.exp(hidden.clip(-2, 2)))
    elif design == "survival":
        time = rng.exponential(np.exp(-2 * hidden))
        table = table.assign(years=time.clip(max=2), y=1 * (time < 2))
        options = {"time": "years", "horizon": 2}
    elif design == "slope":
        options = {"estimand": "slope"}
    elif design == "three arms":
        table["t"] *= rng.integers(1, 3, ROWS)
        options = {"control": 0, "treated": 2}
    effect = estimate(with_gaps(table, ["u"]), **options)
    assert abs(effect.mean) < 3 * effect.sd < 6 * estimate(table, **options).sd


def test_a_category_of_many_levels_is_imputed_from_like_levels():
    rng = np.random.default_rng(0)
    level, local = rng.integers(60, size=ROWS), rng.normal(size=60)
    table = pd.DataFrame(
        {"place": pd.Categorical(level), "t": rng.binomial(1, expit(local[level]))}
    )
    effect = estimate(with_gaps(table.assign(y=rng.normal(2 * local[level])), ["place"]))
    assert abs(effect.mean) < 3 * effect.sd < 0.25


def schools():
    """Simulate schools that are treated whole, with gaps in their size: some in every row."""
    rng = np.random.default_rng(0)
    school, size = np.arange(80).repeat(15), rng.normal(size=80)
    treated = rng.binomial(1, expit(0.5 * size))
    y = rng.normal((treated + size + rng.normal(0, 0.3, 80))[school])
    table = pd.DataFrame({"size": size[school], "t": treated[school], "y": y})
    gone = (rng.random(len(table)) < 0.3) | (school < 16)
    return table, table.assign(size=table["size"].mask(gone)), school


def test_a_covariate_of_clusters_has_one_value_in_each():
    table, incomplete, school = schools()
    for each in completed(incomplete, cluster=school):
        assert each["size"].groupby(school).nunique().eq(1).all()
        assert each["size"][school >= 16].equals(table["size"][school >= 16])


def test_gaps_in_a_covariate_of_clusters_are_no_lack_of_overlap():
    _, incomplete, school = schools()
    effect = estimate(incomplete.assign(school=school), cluster="school")
    assert abs(effect.mean - 1) < 3 * effect.sd < 0.5


def test_a_column_that_is_missing_in_a_whole_arm_is_refused():
    table, _ = study(rows=200)
    with pytest.raises(bci.TableError, match="'u' is missing in all of the treated rows"):
        estimate(with_gaps(table, ["u"], table["t"]))


def test_known_values_stay_and_imputed_ones_are_real_and_differ():
    table = with_gaps(study(rows=300)[0], ["u", "kind"])
    first, *_, last = completed(table)
    assert first.where(table.notna()).equals(table) and first.notna().all(axis=None)
    assert first["u"].isin(table["u"]).all() and not first.equals(last)


def test_units_names_and_the_order_of_columns_change_nothing():
    table = with_gaps(study(rows=500)[0], ["u", "kind"])
    changed = table.assign(u=1000 * table["u"] + 7, v=table["v"] / 50, y=30 * table["y"] - 4)
    changed["kind"] = (
        table["kind"].cat.rename_categories(["3", "1", "2"]).cat.reorder_categories(["1", "2", "3"])
    )
    changed = changed.iloc[:, ::-1].rename(columns={"u": "a"})
    assert np.allclose(completed(changed)[-1]["a"], 1000 * completed(table)[-1]["u"] + 7)


def test_a_trial_marks_its_gaps():
    table = pd.DataFrame({"u": [1, np.nan, 3, 8], "v": [1.0, 2, 3, 4]})
    expected = {"u": [1, 3, 3, 8], "v": [1, 2, 3, 4], "u (missing)": [0, 1, 0, 0]}
    assert with_indicators(table).to_dict("list") == expected
