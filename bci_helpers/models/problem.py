"""What is to be fitted: a response, a design and the rows, from a formula, columns or Bambi."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.limits import MAX_LEVELS
from bci_helpers.errors import TableError, choose, listing
from bci_helpers.models import calls, factors, formulas, syntax
from bci_helpers.models.design import Design, Factors, build_design
from bci_helpers.models.formulas import bambi_design
from bci_helpers.models.redundancy import find_copies

__all__ = ["Problem", "bambi_design", "bambi_problem", "column_problem", "curved", "read_problem"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """A regression before any likelihood or prior. Every array has one value for each row."""

    formula: str
    design: Design
    table: pd.DataFrame  # as the user gave it
    data: pd.DataFrame  # the predictors, coded as the design expects
    predictors: tuple[Any, ...]
    response: str
    y: Array  # numbers, or the positions of labels in `levels`; NaN where missing
    levels: tuple[Any, ...] = ()  # a labelled response's values; of two, the second counts as 1
    ordered: bool = False  # whether the user declared an order for those labels
    transformed: bool = False  # whether the response is a log or the like, so ratios mean nothing
    exposure: Array
    exposure_name: str | None = None
    weights: Array  # sampling weights, which are 1 where no column is named
    weights_name: str | None = None

    @property
    def observed(self) -> Array:
        """Mark the rows whose response is known, which are the ones fitted."""
        return ~np.isnan(self.y)

    def recode(self, table: pd.DataFrame) -> pd.DataFrame:
        """Spell new rows as the fitted table does."""
        recoded, discrete = {}, self.design.discrete
        for name in self.predictors:
            fitted, values = self.data[name], tables.column(table, name)
            if pd.api.types.is_numeric_dtype(fitted) and name not in discrete:
                recoded[name] = tables.read_numbers(values, "predictor")
            else:
                recoded[name] = _respell(values, fitted)
        return pd.DataFrame(recoded, index=range(len(table)))


def read_problem(
    formula: str,
    table: pd.DataFrame,
    *,
    treated: Any = None,
    labelled: bool = False,
    exposure: str | None = None,
    weights: str | None = None,
    gaps: bool = False,
) -> Problem:
    """Read a formula and the columns that it names.

    Parameters
    ----------
    formula : str
        As in Bambi.
    table : DataFrame
        The user's table.
    treated : optional
        The value of a two-valued response that counts as 1.
    labelled : bool
        Take even a numeric response's values as labels.
    exposure, weights : str, optional
        The columns of time at risk and of sampling weights.
    gaps : bool
        Let the response, but no predictor, be missing.
    """
    parsed = syntax.parse(formula)
    used = formulas.formula_variables(parsed)

    # A change score may have its baseline as a predictor, so long as some column is its own.
    own = [name for name in used.response if name not in used.predictors]
    if used.response and not own:
        tables.check_roles(used.predictors, response=used.response[0])
    data = tables.clean_table(table, [*own, *used.predictors], used.fixed, outcomes=own, gaps=gaps)
    coder = calls.Coder(table, data)

    values = _response_values(parsed.response, coder)
    treated = parsed.level if treated is None else treated  # y["yes"] ~ x says it too
    if _holds_labels(values) or labelled or treated is not None:
        y, levels, ordered = _read_labels(values, treated, labelled)
    else:
        numbers = data[values.name] if parsed.response.kind == "name" else values
        y, levels, ordered = numbers.to_numpy(), (), False

    row_weights = tables.read_weights(table, weights)
    return Problem(
        formula=formula,
        design=formulas.formula_design(parsed, coder, _fitted_rows(values.name, y, row_weights)),
        table=table,
        data=data,
        predictors=used.predictors,
        response=str(parsed.response),
        y=y,
        levels=levels,
        ordered=ordered,
        transformed=calls.changes_scale(parsed.response),
        exposure=tables.read_exposure(table, exposure),
        exposure_name=exposure,
        weights=row_weights,
        weights_name=weights,
    )


def column_problem(
    data: pd.DataFrame,
    covariates: Sequence[Hashable],
    *,
    response: Any,
    y: Array,
    levels: Sequence[Any] = (),
    treatment: Hashable | None = None,
    crossed: Collection[Hashable] = (),
    spline_df: int = 0,
    exposure: Array | None = None,
    exposure_name: str | None = None,
    weights: Array | None = None,
    weights_name: str | None = None,
) -> Problem:
    """Build a regression on columns, which may have any names, as no formula is read.

    Parameters
    ----------
    data : DataFrame
        Cleaned columns: floats and categoricals.
    covariates : sequence
        The columns to adjust for.
    response, y, levels
        The response's name, its values (NaN where missing), and the labels that they stand for.
    treatment : optional
        A column of 0 and 1, or a categorical whose first level is the control.
    crossed : collection
        The covariates with which the treatment's effect may vary.
    spline_df : int
        The number of columns in the piecewise-linear spline that each `curved` covariate gets.
    exposure, weights : array, optional
        Each row's time at risk and sampling weight.
    exposure_name, weights_name : str, optional
        Their names, for reports.
    """
    y = np.asarray(y, float)
    weights = np.ones(len(data)) if weights is None else np.asarray(weights, float)
    with_spline = set(curved(data, covariates, spline_df))
    coded = {
        name: _spline(data, name, spline_df)
        if name in with_spline
        else factors.column_factor(data, name)
        for name in covariates
    }
    main: list[Factors] = [(factor,) for factor in coded.values()]
    if treatment is not None:
        arms = factors.column_factor(data, treatment)
        products = [(arms, coded[choose(name, coded, "covariate")]) for name in crossed]
        main = [(arms,), *main, *products]
    design = build_design([(), *main], data, fitted=_fitted_rows(response, y, weights))
    return Problem(
        formula=f"{response} ~ {' + '.join(list(design.terms)[1:]) or 1}",
        design=design,
        table=data,
        data=data,
        predictors=design.variables,
        response=response,
        y=y,
        levels=tuple(levels),
        exposure=np.ones(len(data)) if exposure is None else np.asarray(exposure, float),
        exposure_name=exposure_name,
        weights=weights,
        weights_name=weights_name,
    )


def curved(data: pd.DataFrame, covariates: Sequence[Hashable], spline_df: int) -> list[Any]:
    """List the covariates that have enough distinct numbers for a spline of this size.

    A copy of an earlier one, perhaps in other units, gets none: it would add only rounding error.
    """
    if spline_df <= 0:
        return []
    numeric = [name for name in covariates if data[name].dtype != "category"]
    varied = [name for name in numeric if data[name].nunique() > 2 * spline_df]
    repeats = find_copies([data[name].to_numpy(float) for name in varied])
    return [name for position, name in enumerate(varied) if position not in repeats]


def bambi_problem(model: Any) -> Problem:
    """Read the rows, response and design of a `bambi.Model`, all coded as Bambi coded them."""
    table = tables.as_frame(formulas.bambi_rows(model))
    response = formulas.bambi_response(model)
    log_exposure = response.log_exposure
    return Problem(
        formula=model.formula.main,
        design=bambi_design(model, model.family.likelihood.parent),
        table=table,
        data=table.reset_index(drop=True),
        predictors=formulas.bambi_variables(model),
        response=response.name,
        y=response.y,
        levels=response.levels,
        ordered=bool(response.levels) and tables.is_ordered(table[response.name]),
        transformed=response.transformed,
        exposure=np.ones(len(table)) if log_exposure is None else np.exp(log_exposure),
        exposure_name=None if log_exposure is None else "exposure",
        weights=np.ones(len(table)),
    )


def _spline(data: pd.DataFrame, name: Hashable, df: int) -> factors.Numbers:
    # Piecewise linear, because a cubic's tails swing wildly where only one arm has rows.
    basis = factors.Spline.learn(data[name].to_numpy(), df, degree=1)
    source = factors.Apply(basis, (factors.Column(name),))
    title = f"bs({name}, df={df}, degree=1)"
    return factors.Numbers(title, (name,), source, factors.number_labels(title, df))


def _response_values(response: syntax.Node, coder: calls.Coder) -> pd.Series:
    """Return the response as the user wrote it, or computed, and missing where any input is."""
    if response.kind == "name":
        return tables.column(coder.table, response.text)
    factor = coder.factor(response)
    missing = coder.data[list(factor.variables)].isna().any(axis=1).to_numpy()
    if isinstance(factor, factors.Categories):
        codes = np.full(len(missing), -1)
        codes[~missing] = factor.codes(coder.data[~missing])
        return pd.Series(pd.Categorical.from_codes(codes, factor.spellings), name=factor.name)
    if len(factor.labels) > 1:
        raise TableError(f"The response {factor.name!r} must be one number for each row.")
    y = factor(coder.data)[:, 0]
    if count := (~np.isfinite(y) & ~missing).sum():
        raise TableError(f"The term {factor.name!r} is missing or infinite in {count:,} rows.")
    return pd.Series(np.where(missing, np.nan, y), name=factor.name)


def _holds_labels(values: pd.Series) -> bool:
    """Say whether a column is text or a category, rather than numbers or booleans."""
    return pd.api.types.infer_dtype(values) in ("string", "categorical", "mixed", "mixed-integer")


def _read_labels(
    values: pd.Series, treated: Any, labelled: bool
) -> tuple[Array, tuple[Any, ...], bool]:
    """Return a labelled response's positions, its levels, and whether they have an order."""
    declared = tables.is_ordered(values)
    if values.dtype == "category" and not declared:
        values = values.cat.reorder_categories(values.cat.categories.sort_values(key=_sortable))
    codes, levels = tables.read_levels(values, gaps=True)
    observed = codes >= 0
    y = np.where(observed, codes, np.nan)
    ordered = declared or (labelled and not _holds_labels(values))
    if len(levels) > MAX_LEVELS:
        raise TableError(
            f"The response {values.name!r} has {len(levels):,} different values, such as "
            f"{listing(levels[:3])}. As labels, the limit is {MAX_LEVELS}."
        )
    if len(levels) > 2 and treated is not None:
        raise TableError(
            f"Column {values.name!r} must have exactly two values, but has {len(levels):,}: "
            f"{listing(levels)}. For one against the rest, write I({values.name} == {treated!r})."
        )
    if len(levels) > 2 or (len(levels) == 2 and declared and labelled and treated is None):
        return y, levels, ordered
    arms = tables.read_arms(values[observed], treated)
    y[observed] = arms.codes
    return y, arms.labels, ordered


def _sortable(labels: pd.Index) -> pd.Index:
    return labels.astype(str) if labels.dtype == object else labels


def _fitted_rows(response: Hashable, y: Array, weights: Array) -> Array:
    """Mark the rows that inform the fit: those with a response and some weight."""
    fitted = ~np.isnan(y) & (weights > 0)
    if not fitted.any():
        raise TableError(f"The response {response!r} is missing in every row that has weight.")
    return fitted


def _respell(values: pd.Series, fitted: pd.Series) -> Any:
    """Return the values of a fitted column that new values stand for."""
    examples = fitted.drop_duplicates()
    known = examples.tolist()
    position = {label: index for index, label in enumerate(known)}
    codes, labels = pd.factorize(values, use_na_sentinel=False)
    matches = [
        position[label] if label in position else tables.find_label(label, known, values.name)
        for label in labels.tolist()
    ]
    return examples.array.take(np.array(matches)[codes])
