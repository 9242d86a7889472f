"""Tables as users bring them, through `estimate`, for every method."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import bci_helpers as bci
from bci_helpers.core.question import METHODS

ROLES = {"treatment": "t", "outcome": "y", "covariates": ["x"]}
TRUTH = {"ate": 3, "att": 3.5, "atc": 2.5, "ato": 3}
every_method = pytest.mark.parametrize("method", METHODS)


def estimands(method):
    return [name for name in TRUTH if f"estimand={name!r}" not in METHODS[method]]


def table(copies=25):
    columns = {"x": [0, 0, 0, 0, 1, 1, 1, 1], "t": [0, 0, 0, 1, 0, 1, 1, 1]}
    eight = pd.DataFrame(columns | {"y": [1, 2, 3, 4, 5, 8, 9, 10]})
    return pd.concat([eight] * copies, ignore_index=True)


def run(data, method, **options):
    return bci.estimate(data, method=method, **{"seed": 1, "draws": 200} | ROLES | options)


def assert_near(effect, truth):
    """Within 4 Monte Carlo errors of 200 draws, with a third of them effective."""
    assert abs(effect.mean - truth) < 4 * effect.sd / np.sqrt(200 / 3)


@pytest.mark.parametrize(
    ("method", "estimand"), [(name, each) for name in METHODS for each in estimands(name)]
)
def test_each_estimand_is_its_closed_form(method, estimand):
    effect = run(table(), method, estimand=estimand)
    assert effect.estimand == estimand
    assert_near(effect, TRUTH[estimand])


@every_method
def test_eight_rows_give_an_interval_no_shorter_than_least_squares(method):
    effect = run(table(1), method)
    assert_near(effect, 3)
    assert np.ptp(effect.interval()) > np.ptp(
        smf.ols("y ~ t + x", table(1)).fit().conf_int().loc["t"]
    )


def test_one_treated_row_cannot_be_weighted():
    with pytest.raises(bci.OverlapError, match="only one treated outcome"):
        run(table().assign(t=np.arange(200) == 0), "iptw", covariates=[])


def spelt(data, no, yes):
    return data.assign(t=[(no, yes)[t][row % len(no)] for row, t in enumerate(data["t"])])


SAME_TABLE = {
    "float": lambda d: d.astype({"t": float}),
    "bool": lambda d: d.astype({"t": bool}),
    "nullable": lambda d: d.astype({"t": "boolean", "x": "Int64", "y": "Float64"}),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "object": lambda d: d.astype(object),
    "categorical": lambda d: d.assign(t=pd.Categorical(d["t"], [1, 0])),
    "yes/no": lambda d: spelt(d, ["no", " No", "NO "], ["Yes", "yes ", "YES"]),
    "true/false": lambda d: spelt(d, ["False", "FALSE"], ["true", " True"]),
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "repeated index": lambda d: d.set_axis([7] * len(d)),
    "text index": lambda d: d.set_axis([f"row {i}" for i in range(len(d))]),
    "polars": pl.from_pandas,
    "gap in an unused column": lambda d: d.assign(notes=np.nan),
    "units of a covariate": lambda d: d.assign(x=d["x"] * 1e4 + 1e6),
    "unused level": lambda d: d.assign(x=pd.Categorical.from_codes(d["x"] + 1, ["a", "b", "c"])),
    "spaces around labels": lambda d: d.assign(
        x=np.where(d["x"], "b", np.where(d["t"], "a ", "a"))
    ),
}


@every_method
def test_the_same_table_in_another_form_gives_the_same_answer(method):
    clean = run(table(), method)
    for name, change in SAME_TABLE.items():
        other = run(change(table()), method)
        assert (other.mean, other.sd) == pytest.approx((clean.mean, clean.sd), rel=1e-5), name


def test_row_order_changes_nothing_where_only_the_exposures_differ():
    data = table().assign(years=np.linspace(0.5, 2, 200))
    first_run, backwards = (
        run(d, "balanced_bootstrap", exposure="years") for d in (data, data[::-1])
    )
    np.testing.assert_array_equal(first_run.draws, backwards.draws)


@every_method
def test_constant_and_redundant_covariates_change_nothing(method):
    data = table().assign(one=1.5, site="A", twice=lambda d: 2 * d["x"] + 1)
    padded = run(data, method, covariates=["one", "x", "site", "twice"])
    assert padded.mean == pytest.approx(run(table(), method).mean, rel=1e-6)


@every_method
def test_a_formula_may_name_a_constant_column(method):
    formulas = {
        "outcome_model": "y ~ t * (x + one + site)",
        "propensity_model": "t ~ site + x + one",
    }
    assert_near(run(table().assign(one=1.5, site="A"), method, covariates=None, **formulas), 3)


@every_method
def test_the_answer_follows_the_outcomes_unit(method):
    clean, scaled = run(table(), method), run(table().eval("y = y * 1e5 - 3e7"), method)
    assert (scaled.mean, scaled.sd) == pytest.approx((1e5 * clean.mean, 1e5 * clean.sd), rel=1e-5)


@every_method
@pytest.mark.parametrize(
    "names",
    [
        ("âge (ans)", "net use?", "risk ~ 1 + a|b"),
        ("x` + exit() + `x", "Intercept", "sigma"),
        (0, "a:b", "$np.log(y)$"),
    ],
)
def test_any_column_name_stays_a_name(method, names):
    x, t, y = names
    effect = run(table().set_axis(names, axis=1), method, treatment=t, outcome=y, covariates=[x])
    assert effect.mean == pytest.approx(run(table(), method).mean)


@every_method
@pytest.mark.parametrize("labels", [("A", "B"), (1, 2)])
def test_other_labels_need_treated(method, labels):
    data = table().assign(t=lambda d: np.array(labels)[d["t"]])
    with pytest.raises(bci.TableError, match="treated="):
        run(data, method)
    estimand = "att" if "att" in estimands(method) else "ate"
    truths = (-2.5, 3.5) if estimand == "att" else (-3, 3)
    for label, truth in zip(labels, truths, strict=True):
        assert_near(run(data, method, treated=label, estimand=estimand), truth)


def first(data, name, value):
    return data.assign(**{name: [value, *data[name][1:]]})


FAULTS = [
    (lambda d: d.assign(t=1), {}, r"'t' must have exactly two values, but has 1: 1\."),
    (lambda d: first(d, "t", 2), {}, "has 3: 0, 1, 2"),
    (lambda d: first(d, "y", np.nan), {}, "'y' has 1 missing value"),
    (lambda d: first(d, "t", None), {}, "'t' has 1 missing value"),
    (lambda d: first(d, "x", np.inf), {}, "'x' has 1 infinite value"),
    (lambda d: first(d.astype({"x": str}), "x", " "), {}, r"'x' has 1 missing \(blank\)"),
    (lambda d: d.assign(x=np.where(d["x"], "1,5", "1,200")), {}, "'x' looks like numbers.*'1,200'"),
    (lambda d: first(d.astype({"y": str}), "y", "n/a"), {}, "'y' looks like numbers.*'n/a'"),
    (lambda d: first(d, "x", "n/a"), {}, "'x' looks like numbers.*'n/a'"),
    (lambda d: d.assign(x=[f"P{i:03}" for i in d.index]), {}, "'x' has 200 different.*'P000'"),
    (lambda d: d.assign(x=d.index + 501), {}, "'x' looks like an ID.*501"),
    (lambda d: d.assign(patient_id=d.index * 7.0), {"covariates": ["patient_id"]}, "like an ID"),
    (lambda d: d.assign(x=np.where(d["x"], "Male", "male")), {}, "both 'Male' and 'male'"),
    (lambda d: d.assign(x=pd.Timestamp("2020-01-01")), {}, "'x' holds datetime"),
    (lambda d: d.assign(y=np.where(d["t"], "good", "bad")), {}, "outcome 'y' must hold numbers"),
    (lambda d: d.assign(y=2.0), {}, "'y' has only one value"),
    (lambda d: pd.concat([d, d["x"]], axis=1), {}, "2 columns are named 'x'"),
    (lambda d: d.rename(columns={"x": "income"}), {"covariates": ["incme"]}, "mean 'income'"),
    (lambda d: d, {"estimand": "ATT "}, "Did you mean 'att'"),
    (lambda d: d, {"covariates": ["x", "t"]}, "treatment 't' is also among the covariates"),
    (lambda d: d, {"covariates": ["x", "y"]}, "outcome 'y' is also among the covariates"),
    (lambda d: d, {"outcome": "t"}, "both the treatment and the outcome"),
    (lambda d: d.assign(years=0), {"exposure": "years"}, "'years' must be positive"),
    (lambda d: d[["x"]].set_axis(["x;t;y"], axis=1), {}, "right separator"),
    (lambda d: d, {"exposure": "y"}, "both the outcome and the exposure"),
    (lambda d: d.eval("x = x + 1"), {"exposure": "x"}, "exposure 'x' is also among the covariates"),
    (lambda d: d.iloc[:0], {}, "no rows"),
    (lambda d: "study.csv", {}, "pandas.read_csv"),
]


@every_method
@pytest.mark.parametrize(("change", "options", "message"), FAULTS)
def test_a_fault_is_named(method, change, options, message):
    with pytest.raises(ValueError, match=message):
        run(change(table()), method, **options)


def test_a_misspelt_or_impossible_request_is_named():
    with pytest.raises(ValueError, match="Did you mean 'liao_zigler'"):
        run(table(), "liao-ziegler")
    with pytest.raises(ValueError, match="entropic_tilting cannot take estimand='att'"):
        run(table(), "entropic_tilting", estimand="att")
    with pytest.raises(ValueError, match="'odds_ratio' needs a binary outcome"):
        run(table(), "one_step", contrast="odds_ratio")
    with pytest.raises(TypeError, match="covariates="):
        run(table(), "one_step", covariates=None)


def one_sided():
    """Nobody with x below 0 is treated; the effect is 2."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 2, 1000)
    t = (x > 0) & (rng.random(1000) < 0.5)
    return pd.DataFrame({"x": x, "t": t, "y": x + 2 * t + rng.normal(size=1000)}).rename(
        "r{}".format
    )


@every_method
def test_no_ate_without_overlap_but_trimming_on_request(method):
    data = one_sided()
    with pytest.raises(bci.OverlapError, match=r"\d+ of 1,000 rows lack support.*ATT.*ATO.*trim"):
        run(data, method)
    trimmed = run(data, method, trim=0.1)
    dropped = trimmed.diagnostics["dropped_rows"]
    assert set(data.index[data["x"] < -0.5]) <= set(dropped)
    assert trimmed.rows == 1000 - len(dropped)
    assert f"{len(dropped)} rows trimmed" in trimmed.subset
    assert abs(trimmed.mean - 2) < 4 * trimmed.sd


@every_method
def test_separated_arms_support_nothing(method):
    data = one_sided().assign(t=lambda d: d["x"].abs() < 1)  # no straight line separates them
    for estimand in estimands(method):
        with pytest.raises(bci.OverlapError, match="lack support"):
            run(data, method, estimand=estimand)


@every_method
def test_a_seed_fixes_the_draws_and_nothing_else_is_touched(method):
    data, state = table(), np.random.get_state()[1].copy()  # noqa: NPY002
    first_run, again, other = (run(data, method, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first_run.draws, again.draws)
    assert method == "iptw" or not np.array_equal(first_run.draws, other.draws)
    pd.testing.assert_frame_equal(data, table())
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


@every_method
def test_no_covariates_is_the_raw_difference(method):
    assert_near(run(table(), method, covariates=[]), 5)


@every_method
def test_formulas_replace_covariates(method):
    formulas = {"outcome_model": "y ~ t * C(x)", "propensity_model": "t ~ scale(x)"}
    effect = run(table(), method, covariates=None, **formulas)
    assert_near(effect, 3)
    assert {*formulas.items()} & {(k, v) for k, v in effect.diagnostics.items() if k in formulas}


def test_a_formula_neither_leaks_into_the_other_model_nor_is_ignored():
    effect = run(table(), "entropic_tilting", covariates=[], outcome_model="y ~ t * x")
    assert "Propensity: linear, given no covariates" in repr(effect)
    with pytest.raises(ValueError, match="iptw cannot take outcome_model= alone"):
        run(table(), "iptw", outcome_model="y ~ t * x")


def test_a_ratio_needs_a_two_valued_outcome_coded_from_zero():
    with pytest.raises(bci.TableError, match="only 1 and 2. For a risk ratio"):
        run(table().eval("y = 1 + (y > 3)"), "one_step", contrast="ratio")


@pytest.mark.parametrize("method", [name for name in METHODS if name != "iptw"])
def test_one_seed_gives_disjoint_samples_independent_draws(method):
    data = bci.simulate.binary_outcome(800, seed=0).data
    roles = {"treatment": "a", "covariates": ["x1", "x4"], "draws": 400}
    halves = [run(half, method, **roles).draws for half in (data[:400], data[400:])]
    assert abs(np.corrcoef(*halves)[0, 1]) < 4 / np.sqrt(400)


def test_too_large_a_table_is_refused_by_the_default():
    with pytest.raises(bci.TableError, match="The limit is 2,000 columns"):
        run(table(), "one_step", covariates=[f"x{j}" for j in range(2001)])


@pytest.mark.parametrize("method", [name for name in METHODS if name != "one_step"])
def test_too_large_a_model_is_refused_before_it_is_built(method, monkeypatch):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {f"c{j}": pd.Categorical(rng.integers(100, size=60_000)) for j in range(20)}
    )
    covariates = list(data)
    data = data.assign(t=rng.integers(2, size=len(data)), y=rng.normal(size=len(data)))
    monkeypatch.setattr(pd, "get_dummies", None)
    with pytest.raises(bci.TableError, match="The limit is 2,000 columns and 100,000,000 cells"):
        run(data, method, covariates=covariates)


@pytest.mark.parametrize("method", [bci.one_step, bci.entropic_tilting, bci.balanced_bootstrap])
def test_fits_on_different_rows_are_refused(method):
    outcome = bci.fit("y ~ t + x", table(), draws=100)
    for rows in (table().iloc[8:], table().sample(frac=1, random_state=0)):
        with pytest.raises(bci.TableError, match="different rows"):
            method(outcome, bci.fit("t ~ x", rows, draws=100))
