"""From a formula to a `Design`: our own formulas, and those of a model that Bambi has built.

This is the only file that touches Bambi's terms, which come from the formulae library. Our own
formulas have the same syntax and names, but are read by `syntax` and `calls`. formulae would read
``x z`` as ``x`` and ``-x**2`` as ``(-x)**2``, predicts ``a/x`` from other columns than it fitted,
and sees the caller's variables. formulaic runs a formula as Python and has no group-level terms.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.errors import choose
from bci_helpers.models import calls, syntax
from bci_helpers.models.design import (
    Design,
    Factors,
    GroupTerm,
    build_design,
    check_rebuilt,
    multiply,
    spaced_rows,
)
from bci_helpers.models.factors import Categories, Column, Numbers, choose_dummies


@dataclass(frozen=True)
class Variables:
    """The columns that a formula uses, by role."""

    response: tuple[str, ...]
    fixed: tuple[str, ...]
    predictors: tuple[str, ...]  # the fixed ones, then those used only in group-level terms


def formula_variables(formula: syntax.Formula) -> Variables:
    """List the columns that a formula reads, in the order of their first use."""
    grouped = [term + by for by, terms in formula.groups.items() for term in terms]
    response = calls.variables(formula.response)
    return Variables(response, _columns(formula.fixed), _columns(formula.fixed + grouped))


def _columns(terms: list[syntax.Product]) -> tuple[str, ...]:
    nodes = dict.fromkeys(node for term in terms for node in term)
    return tuple(dict.fromkeys(name for node in nodes for name in calls.variables(node)))


def formula_design(formula: syntax.Formula, coder: calls.Coder, fitted: Array) -> Design:
    """Fix a formula's coding on a table, of which the ``fitted`` rows inform the fit."""
    if not formula.fixed:
        raise ValueError("A formula needs a fixed term, such as the intercept.")
    factor = cache(coder.factor)  # a piece is the same factor in every term that holds it

    def coded(terms: list[syntax.Product]) -> list[Factors]:
        return choose_dummies([tuple(factor(node) for node in term) for term in terms])

    groups = []
    for grouping, terms in formula.groups.items():
        by = tuple(cast(Categories, coder.factor(node, categorical=True)) for node in grouping)
        groups += [GroupTerm(term, by) for term in coded(terms)]
    return build_design(coded(formula.fixed), coder.data, groups, fitted)


@dataclass(frozen=True)
class BambiResponse:
    """What a Bambi model was fitted to."""

    name: str
    y: Array
    levels: tuple[Any, ...]
    transformed: bool
    log_exposure: Array | None  # the sum of the offsets, if there are any


def bambi_rows(model: Any) -> pd.DataFrame:
    """Return the rows that Bambi kept, which under ``dropna=True`` are the complete ones."""
    used = model.parameters[model.family.likelihood.parent].design.data.columns
    return model.data.loc[model.data[used].notna().all(axis=1).to_numpy()]


def bambi_response(model: Any) -> BambiResponse:
    """Read a Bambi model's response as Bambi coded it."""
    response, rows = model.response_term, bambi_rows(model)
    name, y = response.name, np.asarray(response.data, float)
    labelled = response.term.kind == "categoric"
    if y.size != len(rows) or (np.ndim(response.term.data) > 1 and not labelled):
        raise ValueError(
            f"The response {name!r} is not one number for each row. Weighted, censored, truncated "
            "and binomial responses cannot be read. For weights, use bci_helpers.fit with weights=."
        )
    y = y.ravel()

    levels: tuple[Any, ...] = ()
    if labelled and name in rows:
        values = [rows[name][y == code].unique().tolist() for code in np.unique(y)]
        # y["a"] codes every other label as 0.
        levels = tuple(each[0] if len(each) == 1 else f"not {values[-1][0]}" for each in values)
        y = np.unique(y, return_inverse=True)[1].astype(float)
    elif labelled:
        raise ValueError(f"The labelled response {name!r} must be a column. Make it beforehand.")
    try:
        transformed = calls.changes_scale(syntax.parse_response(model.formula.main))
    except SyntaxError:
        transformed = True

    offsets = model.parameters[model.family.likelihood.parent].offset_terms.values()
    log_exposure = np.sum([np.ravel(term.data) for term in offsets], axis=0) if offsets else None
    return BambiResponse(name, y, levels, transformed, log_exposure)


def bambi_variables(model: Any) -> tuple[str, ...]:
    """List the columns that the model of any parameter uses, leaving out offsets."""
    parts = model.conditional_parameters.values()
    terms = [term for part in parts for term in (*_fixed_terms(part), *_group_terms(part))]
    names = (name for term in terms for name in sorted(term.var_names) if name in model.data)
    return tuple(dict.fromkeys(names))


def bambi_design(model: Any, parameter: str) -> Design:
    """Return the design of one of a Bambi model's parameters, with all of Bambi's columns.

    Raises
    ------
    ValueError
        If a term cannot be rebuilt for other rows as it was fitted.
    """
    modelled = model.conditional_parameters
    part = modelled[choose(parameter, modelled, "modelled parameter")]
    if part.hsgp_terms or (part.offset_terms and parameter != model.family.likelihood.parent):
        raise ValueError("from_bambi takes no hsgp() term, and an offset() only for the mean.")
    rows = bambi_rows(model).reset_index(drop=True)

    terms = [_reuse(term, rows) for term in _fixed_terms(part)]
    groups = []
    for term in _group_terms(part):
        by = tuple(_grouping(each, rows) for each in term.factor.components)
        group = GroupTerm(_reuse(term.expr, rows), by)
        check_rebuilt(term.name, group.codes(rows), term.factor.data.argmax(axis=1))
        groups.append(group)
    return build_design(terms, rows, groups, drop=False)


def _fixed_terms(part: Any) -> list[Any]:
    terms = part.design.common.terms if part.design.common else {}
    return [term for name, term in terms.items() if name not in part.offset_terms]


def _group_terms(part: Any) -> list[Any]:
    return list(part.design.group.terms.values()) if part.design.group else []


@dataclass(frozen=True, eq=False)
class _Reused:
    """The source that asks one of Bambi's components for its columns."""

    component: Any
    every_level: pd.DataFrame | None  # added and removed again, as C() refuses rows that lack one

    def __call__(self, frame: pd.DataFrame) -> Array:
        if self.every_level is None:
            return self.component.eval_new_data(frame)
        padded = pd.concat([frame[self.every_level.columns], self.every_level], ignore_index=True)
        return self.component.eval_new_data(padded)[: len(frame)]


def _reuse(term: Any, rows: pd.DataFrame) -> Factors:
    """Wrap one of Bambi's terms, having checked that it codes other rows as it did these."""
    factors = []
    for component in getattr(term, "components", []):  # the intercept has none
        variables = tuple(name for name in sorted(component.var_names) if name in rows)
        discrete = component.kind == "categoric"
        every_level = None
        if discrete and component.name.startswith(("C(", "S(", "T(")):
            examples = np.unique(component.value, axis=0, return_index=True)[1]
            every_level = rows[list(variables)].take(examples)
        source = _Reused(component, every_level)
        factors.append(Numbers(component.name, variables, source, component.labels, discrete))

    # A term such as x - np.mean(x) or x > np.median(x) shows itself on a subset, or on a lone row.
    fitted = np.asarray(term.data, float).reshape(len(rows), -1)
    sample, totals = spaced_rows(len(rows)), fitted.sum(axis=1)
    for subset in (sample, sample[::2], [totals.argmin()], [totals.argmax()]):
        try:
            rebuilt = multiply(tuple(factors), rows.take(subset))
        except (IndexError, KeyError, TypeError, ValueError):
            rebuilt = None
        check_rebuilt(term.name, rebuilt, fitted[subset])
    return tuple(factors)


def _grouping(component: Any, rows: pd.DataFrame) -> Categories:
    variables = tuple(name for name in sorted(component.var_names) if name in rows)
    levels = pd.Index(component.levels)
    if len(variables) != 1 or not rows[variables[0]].isin(levels).all():
        raise ValueError(f"The grouping {component.name!r} must be a column. Make it beforehand.")
    return Categories(component.name, variables, Column(variables[0]), levels, component.levels)
