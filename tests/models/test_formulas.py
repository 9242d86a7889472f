"""What formulas mean, against statsmodels and Bambi."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import bci_helpers as bci
from bci_helpers.errors import OverlapError, TableError
from bci_helpers.models.bambi_model import bambi_design, bambi_problem
from bci_helpers.models.formulas import variables
from bci_helpers.models.problem import read_problem


def make_table(seed=0, rows=200):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "x": rng.normal(size=rows),
            "z": rng.uniform(1, 3, rows),
            "t": rng.integers(2, size=rows),
            "g": rng.choice(list("abc"), rows),
            "arm": rng.choice(["drug", "placebo"], rows),
            "smoker": rng.choice(["No", "Yes"], rows),
            "site": rng.integers(4, size=rows),
            "grade": pd.Categorical(rng.choice(list("CBA"), rows), list("CBA"), ordered=True),
        }
    )
    return table.assign(y=np.exp(rng.normal(size=rows) / 3 + table["t"] * table["x"] / 3))


TABLE = make_table()


def matrix(formula, table=TABLE):
    problem = read_problem(formula, table)
    return problem.design.matrix(problem.data)


def predict(formula, table, rows):
    """Predict by least squares."""
    problem = read_problem(formula, table)
    beta = np.linalg.lstsq(problem.design.fixed(problem.data), problem.y)[0]
    return problem.design.fixed(problem.recode(rows)) @ beta


PIECES = ["t", "C(t)", "g", "arm", "smoker", "C(g, Sum)"]
PIECES += ["x", "center(z)", "np.log(z)", "I(x ** 2)"]
SUMS = st.recursive(
    st.sampled_from(PIECES),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("++*:/"), inner),
    max_leaves=5,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(["", "0 + "]), SUMS, st.integers(0, 1000), st.integers(150, 300))
def test_predictions_agree_with_statsmodels(start, terms, seed, rows):
    import statsmodels.formula.api as smf

    formula, table = f"y ~ {start}{terms}", make_table(seed, rows)
    with warnings.catch_warnings(action="ignore"):
        reference = smf.ols(formula, table).fit()
    problem = read_problem(formula, table)
    for changed in (table, table.assign(t=1, arm="drug"), table.assign(t=0, g="b")[:7]):
        determined = ~problem.design.inestimable(problem.recode(changed))
        assume(determined.any())
        np.testing.assert_allclose(
            predict(formula, table, changed)[determined],
            reference.predict(changed)[determined],
            atol=1e-6,
        )


@pytest.mark.parametrize(
    "terms",
    [
        "t * (x + g)",
        "0 + g + arm + x",
        "g:x",
        "smoker:x",
        "C(t) * grade + C(site)",
        "(x + z + g) ** 2 - x:z",
        "bs(x,df=5) + t:poly(z, 2) + bs(z, df=3, degree=1)",
        "center(x) + scale(z) + np.log(z) + {x*z} + I(x + 1 / z) + poly(z, 3, raw=True):t",
        "C(g, Sum) + C(arm, Treatment('placebo')) + C(site, Treatment(2))",
        "0 + C(g, Sum) + I(smoker == 'Yes') + C(x > 0) + C(smoker):z",
        "t + (1 + t | site) + (0 + g | arm)",
        "t + (x | g:arm)",
        "t + (0 + np.log(z) | site) + (t * (x + z) | C(arm))",
    ],
)
def test_names_and_columns_are_bambis(terms):
    import formulae

    theirs = formulae.design_matrices(f"y ~ {terms}", TABLE)
    parts = [part for part in (theirs.common, theirs.group) if part]
    design = read_problem(f"y ~ {terms}", TABLE).design
    assert [*design.terms, *design.groups] == [name for part in parts for name in part.terms]
    assert design.labels == [x for part in parts for t in part.terms.values() for x in t.labels]
    expected = [theirs.common.design_matrix] + [part.design_matrix.toarray() for part in parts[1:]]
    np.testing.assert_allclose(matrix(f"y ~ {terms}"), np.hstack(expected), atol=1e-10)


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("arm/x", "arm * x"),
        ("C(t):(g + x)", "t * g + t * x"),
        ("0 + (g + x)*t", "g + x + t + g:t + x:t"),
        ("g:arm", "g * arm"),
        ("(x + t) * (t + x)", "x * t"),
        ("(x + t) * (x + t)", "x * t"),
        ("np.maximum(x, x)", "x"),
    ],
)
def test_a_short_form_is_the_model_written_in_full(short, full):
    for rows in (TABLE, TABLE.assign(t=1, arm="drug")):
        expected = predict(f"y ~ {full}", TABLE, rows)
        np.testing.assert_allclose(predict(f"y ~ {short}", TABLE, rows), expected)


@pytest.mark.parametrize(
    "name", ["Treatment", "Sum", "C", "I", "np", "log", "center", "Intercept", "lambda", "a.b"]
)
def test_a_column_may_share_a_name_with_the_syntax(name):
    formula = "y ~ {0} + C(g, Treatment) + I({0} ** 2) + np.log({0}) + center({0}):t"
    renamed = TABLE.rename(columns={"z": name})
    np.testing.assert_array_equal(
        matrix(formula.format(name), renamed), matrix(formula.format("z"))
    )
    assert len(set(read_problem(formula.format(name), renamed).design.labels)) == 7


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ('I(smoker == "Yes")', TABLE["smoker"] == "Yes"),
        ('I("yes" != smoker)', TABLE["smoker"] == "No"),
        ("smoker", TABLE["smoker"] == "Yes"),
        ('I(g == "b")', TABLE["g"] == "b"),
        ('I(grade > "B")', TABLE["grade"] == "A"),
        ('I("B" >= grade)', TABLE["grade"] != "A"),
        ('np.where(smoker == "No", x, 0)', TABLE["x"] * (TABLE["smoker"] == "No")),
        ("I(site == 2)", TABLE["site"] == 2),
        ("I(g != 'a') + log (z)", TABLE["g"] != "a"),
        ("I(`x` * x)", TABLE["x"] ** 2),
        ("I(-x**2)", -(TABLE["x"] ** 2)),
        ("clip(x, 0, None)", TABLE["x"].clip(lower=0)),
        ("I(x * 1e3)", TABLE["x"] * 1000),
        ("I((x > 0) + (z > 2))", 1 * (TABLE["x"] > 0) + (TABLE["z"] > 2)),
    ],
)
def test_a_term_has_the_value_that_it_reads_as(term, expected):
    np.testing.assert_allclose(matrix(f"y ~ {term}")[:, 1], expected.astype(float))


def test_terms_that_bambi_would_name_alike_are_both_kept():
    assert matrix("y ~ I((x + z) * t) + I(x + z * t)").shape[1] == 3


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ tt", "Did you mean 't'"),
        ("y ~ x +", "Cannot read the formula"),
        ("y ~ x z", "between `x` and `z`"),
        ("y ~ t + x | site", "outside any brackets"),
        ("y ~ x**2", r"write I\(x \*\* 2\)"),
        ("y ~ x:(1 | site)", "can only be added"),
        ("y ~ C(t | x)", "inside a call"),
        ("y ~ I((x).size)", "has no meaning"),
        ("y ~ I(x * TABLE)", "Unknown column"),
        ("y ~ 2:x", "'2' uses no column"),
        ("x + t", "needs a response"),
        ("y ~ y + x", "also among the covariates"),
        ("log(y) ~ y", "also among the covariates"),
        ("y ~ binary(g, 'b')", "unknown function, binary"),
        ("y ~ I(0 < x < 1)", "has no meaning"),
        ("y ~ print(x)", "unknown function"),
        ("y ~ np.save(x)", "unknown function"),
        ("y ~ I(x - np.mean(x))", r"'I\(x - np.mean\(x\)\)'.*unknown function, np.mean"),
        ("y ~ np.maximum(x, z, t)", r"Cannot compute the term 'np.maximum\(x, z, t\)'"),
        ("y ~ np.maximum(x, z, I(t + 1))", "too many arguments"),
        ("y ~ np.where(x > -9)", "a value for each row"),
        ("y ~ np.where(x > 0, '1', '2')", "needs numbers"),
        ("y ~ I(x @ z)", "has no meaning"),
        ("y ~ C(g, Helmert)", r"write C\(g\), C\(g, Sum\)"),
        ("y ~ C(g, Treatment('d'))", "Unknown value of 'g'"),
        ("y ~ bs(x, df=4, lower_bound=0)", "lower_bound"),
        ("y ~ log(x)", r"'log\(x\)' is missing or infinite"),
        ("log(x) ~ t", r"'log\(x\)' is missing or infinite"),
        ("y ~ offset(x)", "exposure= in place of offset"),
        ("y ~ C(x)", "too few"),
        ("y ~ bs(x, df=100000)", "The limit is 2,000 columns"),
        ("y ~ bs(x)", r"'bs\(x\)'.*'df'"),
        ("y ~ np.where(g, 1, 0)", "'g' is a category"),
        ("y ~ 0", "needs a fixed term"),
        ('y ~ I(smoker == "Yse")', "Did you mean 'yes'"),
        ('y ~ I(t == "high")', "Unknown value of 't'"),
        ('y ~ I(g > "a")', "'g' is a category"),
        ("log(grade) ~ x", "'grade' is an ordered category"),
        ("arm ~ x", "treated="),
        ("g['a'] ~ x", "exactly two values"),
        ("poly(y, 2) ~ x", "one number for each row"),
    ],
    ids=lambda text: text[:30],
)
def test_a_faulty_formula_is_named(formula, message):
    with pytest.raises(ValueError, match=message):
        read_problem(formula, TABLE)


def test_a_long_formula_works():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(1150, 1101))).add_prefix("x")
    columns = matrix("x0 ~ " + " + ".join(table.columns[1:]), table)
    np.testing.assert_array_equal(columns[:, 1:], table.iloc[:, 1:])


def test_a_change_score_may_adjust_for_its_baseline():
    problem = read_problem("I(y - x) ~ t + x", TABLE)
    np.testing.assert_array_equal(problem.y, TABLE["y"] - TABLE["x"])
    assert problem.design.labels == ["Intercept", "t", "x"]


@pytest.mark.parametrize("transformed", [False, True])
def test_a_transformed_response_is_marked(transformed):
    plain = ["y", "I(y > 1)", "I(y / 1000)", "I(y - x)", "I(log(y) > 0)", "minimum(y, 2)"]
    others = ["np.log(y)", "sqrt(y)", "center(y)", "scale(y)", "I(y**2)", "I(1/y)", "I(2*log(y))"]
    others += ["I(y * (y + 1))"]
    for response in others if transformed else plain:
        assert read_problem(f"{response} ~ t", TABLE).transformed is transformed, response


@pytest.mark.parametrize(
    ("response", "options", "levels", "ordered"),
    [
        ("smoker", {}, ("No", "Yes"), False),
        ("smoker['no']", {}, ("Yes", "No"), False),
        ("arm", {"treated": "drug"}, ("placebo", "drug"), False),
        ("g", {}, tuple("abc"), False),
        ("grade", {}, tuple("CBA"), True),
        ("site", {"labelled": True}, (0, 1, 2, 3), True),
    ],
)
def test_a_labelled_response_is_positions_in_its_levels(response, options, levels, ordered):
    problem = read_problem(f"{response} ~ x", TABLE, **options)
    assert (problem.levels, problem.ordered) == (levels, ordered)
    assert [levels[int(code)] for code in problem.y] == TABLE[problem.response].tolist()


def test_only_a_declared_order_settles_a_pair():
    pair = TABLE[TABLE["grade"] != "B"].assign(t=lambda d: d["t"] + 1)
    assert read_problem("grade ~ x", pair, labelled=True).levels == ("C", "A")
    for formula, labelled in (("grade ~ x", False), ("t ~ x", True)):
        with pytest.raises(TableError, match="treated="):
            read_problem(formula, pair, labelled=labelled)


@pytest.mark.parametrize("response", ["y", "I(y > 1)", "scale(y)", "smoker", "grade", "C(g)"])
def test_only_the_response_may_have_gaps(response):
    known = TABLE["z"] < 2.5
    table = TABLE.assign(**{n: TABLE[n].where(known) for n in ("y", "smoker", "grade", "g")})
    problem = read_problem(f"{response} ~ x", table, gaps=True)
    np.testing.assert_array_equal(problem.observed, known)
    np.testing.assert_allclose(problem.y[known], read_problem(f"{response} ~ x", table[known]).y)
    for formula, gaps in ((f"{response} ~ x", False), (f"x ~ {response}", True)):
        with pytest.raises(TableError, match='missing="at_random"'):
            read_problem(formula, table, gaps=gaps)


def bambi_model(formula, table=TABLE, **options):
    import bambi

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "For backward compatibility, 'str' dtypes")
        warnings.filterwarnings("ignore", "invalid value")  # it scales priors by infinite bounds
        return bambi.Model(formula, table, **options)


@pytest.mark.parametrize(
    "terms",
    [
        "t * g + scale(x) + bs(z, df=4) + I(2 * x)",
        "C(grade) + I(smoker == 'Yes') + I(grade > 'B'):x + (1 + t | site) + (1 | g:arm)",
        "0 + (1 | site)",
        "C(grade) * x + (0 + g | C(site))",
    ],
)
def test_a_bambi_design_is_bambis_on_any_rows(terms):
    model = bambi_model(f"y ~ {terms}")
    theirs, problem = model.parameters["mu"].design, bambi_problem(model)
    blocks = [theirs.common.design_matrix] if theirs.common else []
    expected = np.hstack(blocks + ([theirs.group.design_matrix.toarray()] if theirs.group else []))
    np.testing.assert_allclose(problem.design.matrix(problem.data), expected)
    np.testing.assert_allclose(problem.design.matrix(problem.recode(TABLE[3:5])), expected[3:5])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ I(x - np.mean(x))", {}, r"'I\(x - np.mean\(x\)\)' cannot be rebuilt"),
        ("y ~ I(x > np.median(x))", {}, "cannot be rebuilt"),
        ("y ~ I(z / np.max(z))", {}, "cannot be rebuilt"),
        ("y ~ arm/x", {}, "'arm' cannot be rebuilt"),
        ("weighted(y, z) ~ t", {}, "not one number for each row"),
        ("truncated(y, 0) ~ t", {}, "not one number for each row"),
        ("censored(y, status) ~ t", {}, "not one number for each row"),
        ("p(site, 5) ~ t", {"family": "binomial"}, "not one number for each row"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in subtract")  # Bambi, on a bound
def test_a_bambi_model_that_cannot_be_reused_is_refused(formula, options, message):
    model = bambi_model(formula, TABLE.assign(status="none"), **options)
    with pytest.raises(ValueError, match=message):
        bambi_problem(model)


@pytest.mark.filterwarnings("ignore:The intercept is omitted")
@pytest.mark.parametrize(
    ("response", "family"),
    [("smoker", "bernoulli"), ("smoker['Yes']", "bernoulli"), ("grade", "cumulative")],
)
def test_bambis_levels_keep_its_order(response, family):
    model = bambi_model(f"{response} ~ x", family=family)
    problem = bambi_problem(model)
    np.testing.assert_array_equal(problem.y, model.response_term.data)
    assert [problem.levels[int(code)] for code in problem.y] == TABLE[problem.response].tolist()


def test_bambis_rows_offset_and_other_parameters():
    import bambi

    table = TABLE.assign(x=TABLE["x"].where(TABLE["z"] < 2.5)).set_axis([0] * len(TABLE))
    model = bambi_model("site ~ x + offset(np.log(z))", table, family="poisson", dropna=True)
    problem = bambi_problem(model)
    np.testing.assert_allclose(problem.exposure, table.dropna()["z"])
    assert (problem.predictors, problem.exposure_name) == (("x",), "exposure")

    hurdle = bambi_model(bambi.Formula("y ~ t", "psi ~ g"), family="hurdle_gamma")
    assert bambi_design(hurdle, "psi").labels == ["Intercept", "g[b]", "g[c]"]
    assert bambi_problem(hurdle).predictors == ("t", "g")
    assert bambi_problem(bambi_model("np.log(y) ~ t")).transformed


def test_variables_are_listed_by_role():
    used = variables("np.log(y) ~ t * C(g, Sum) + `net use` + (x | site)")
    assert (used.name, used.response) == ("np.log(y)", ("y",))
    assert used.fixed == ("t", "g", "net use")
    assert used.predictors == ("t", "g", "net use", "site", "x")


def test_a_label_may_hold_symbols():
    table = TABLE.assign(g=TABLE["g"].replace("b", "(0, 1] ~ a|b:{c}"))
    column = matrix("y ~ I(g == '(0, 1] ~ a|b:{c}')", table)[:, 1]
    np.testing.assert_array_equal(column, TABLE["g"] == "b")


def effect_draws(formula, table=TABLE, treatment="t", **options):
    fit = bci.fit(formula, table, draws=4000, seed=1)
    return bci.g_computation(fit, treatment, seed=1, **options).draws


@pytest.mark.parametrize("name", ["Treatment", "Sum", "C", "I", "np", "Intercept"])
def test_an_effect_does_not_depend_on_a_columns_name(name):
    expected = effect_draws("y ~ t * x")
    covariate = effect_draws(f"y ~ t * {name}", TABLE.rename(columns={"x": name}))
    treatment = effect_draws(f"y ~ {name} * x", TABLE.rename(columns={"t": name}), name)
    np.testing.assert_allclose([covariate, treatment], [expected, expected])


def test_a_nested_term_gives_the_effect_of_the_crossed_one():
    table = TABLE.assign(y=TABLE["y"] + (TABLE["arm"] == "drug") * (2 + 3 * TABLE["x"]))
    nested, crossed = (
        effect_draws(formula, table, "arm", treated="drug").mean()
        for formula in ("y ~ arm/x", "y ~ arm * x")
    )
    assert nested == pytest.approx(crossed, abs=0.02)
    assert nested == pytest.approx(2 + 3 * TABLE["x"].mean(), abs=0.2)


@pytest.mark.parametrize(
    ("formula", "beforehand"),
    [('y ~ t * I(smoker == "Yes")', "y ~ t * smokes"), ("I(y - x) ~ t + x", "change ~ t + x")],
)
def test_a_computed_term_gives_the_effect_of_a_column_made_beforehand(formula, beforehand):
    table = TABLE.assign(smokes=1 * (TABLE["smoker"] == "Yes"), change=TABLE["y"] - TABLE["x"])
    np.testing.assert_allclose(effect_draws(formula, table), effect_draws(beforehand, table))


def test_a_fitted_cubic_in_years_predicts_the_cubic():
    year = 2016 + np.arange(len(TABLE)) % 6
    truth = (year - 2018.5) ** 3
    table = TABLE.assign(year=year, y=truth + TABLE["x"] / 10)
    fit = bci.fit("y ~ year + I(year**2) + I(year**3)", table, seed=1)
    np.testing.assert_allclose(fit.predict(table[:6]).mean(axis=0), truth[:6], atol=0.1)


def test_no_effect_is_invented_for_a_level_with_one_arm():
    table = TABLE[(TABLE["g"] != "b") | (TABLE["t"] == 0)]
    with pytest.raises(OverlapError, match="'g' is 'b'"):
        effect_draws("y ~ t * g", table)


def test_a_measurement_with_a_value_label_is_refused():
    ages = ["90 or older", *(20 + np.arange(1, len(TABLE)) % 70).tolist()]
    with pytest.raises(TableError, match="read_stata"):
        bci.fit("y ~ t + age", TABLE.assign(age=pd.Categorical(ages)))


@pytest.mark.parametrize(
    ("formula", "message"),
    [("y ~ t + I(x - np.mean(x))", "cannot be rebuilt"), ("weighted(y, z) ~ t", "not one number")],
)
def test_from_bambi_refuses_what_it_would_misread(formula, message):
    with pytest.raises(ValueError, match=message):
        bci.from_bambi(bambi_model(formula), {"posterior": None})


def test_from_bambi_predicts_new_rows_with_the_fitted_centre():
    import xarray

    rng = np.random.default_rng(0)
    names = ["Intercept", "t", "center(x)", "sigma"]
    draws = {name: rng.uniform(1, 2, (2, 500)) for name in names}
    posterior = xarray.Dataset({name: (("chain", "draw"), each) for name, each in draws.items()})
    stats = xarray.Dataset({"diverging": (("chain", "draw"), np.zeros((2, 500), bool))})
    idata = xarray.DataTree.from_dict({"posterior": posterior, "sample_stats": stats})
    fit = bci.from_bambi(bambi_model("y ~ t + center(x)"), idata)
    columns = np.array([np.ones(len(TABLE)), TABLE["t"], TABLE["x"] - TABLE["x"].mean()])
    expected = np.column_stack([draws[name].ravel() for name in names[:3]]) @ columns
    np.testing.assert_allclose(fit.predict(TABLE[:3]), expected[:, :3])
