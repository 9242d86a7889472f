"""A model that Bambi has built, as a `Problem`. Rows are coded by Bambi's own terms."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.models import design
from bci_helpers.models.design import Design, Factors, GroupTerm
from bci_helpers.models.factors import Categories, Factor, read
from bci_helpers.models.formulas import changes_scale
from bci_helpers.models.problem import Problem


def bambi_problem(model: Any) -> Problem:
    """Read the rows, response and design of a `bambi.Model`. Its offsets are the log exposure."""
    table, mean = tables.as_frame(_rows(model)), model.family.likelihood.parent
    response, y, levels = _response(model, table)
    offsets = [np.ravel(term.data) for term in model.parameters[mean].offset_terms.values()]
    terms = [term for part in model.conditional_parameters.values() for term in terms_of(part)]
    return Problem(
        formula=model.formula.main,
        design=bambi_design(model, mean),
        table=table,
        data=table.reset_index(drop=True),
        predictors=tuple(dict.fromkeys(name for term in terms for name in _columns(term, table))),
        response=response,
        y=y,
        levels=levels,
        transformed=changes_scale(model.formula.main),
        exposure=np.exp(sum(offsets, np.zeros(len(table)))),
        exposure_name="exposure" if offsets else None,
        weights=np.ones(len(table)),
    )


def bambi_design(model: Any, parameter: str) -> Design:
    """Return the design of one of a Bambi model's parameters, with all of Bambi's columns."""
    part = model.parameters[parameter]
    if part.hsgp_terms or (part.offset_terms and parameter != model.family.likelihood.parent):
        raise ValueError("from_bambi takes no hsgp() term, and an offset() only for the mean.")
    rows = _rows(model).reset_index(drop=True)

    terms = [_reuse(term, rows) for term in _fixed_terms(part)]
    groups = []
    for term in _group_terms(part):
        by = tuple(_grouping(each, rows) for each in term.factor.components)
        group = GroupTerm(_reuse(term.expr, rows), by)
        design.check_rebuilt(term.name, group.codes(rows), term.factor.data.argmax(axis=1))
        groups.append(group)
    return design.build_design(terms, rows, groups)


def terms_of(part: Any) -> list[Any]:
    """List the terms that have coefficients in one parameter's model, in its design's order."""
    return [*_fixed_terms(part), *_group_terms(part)]


def _rows(model: Any) -> pd.DataFrame:
    """Return the rows that Bambi kept, which under ``dropna=True`` are the complete ones."""
    used = model.parameters[model.family.likelihood.parent].design.data.columns
    return model.data.loc[model.data[used].notna().all(axis=1).to_numpy()]


def _response(model: Any, rows: pd.DataFrame) -> tuple[str, Array, tuple[Any, ...]]:
    """Return the name, values and any levels of a Bambi model's response, as Bambi coded it."""
    response = model.response_term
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
    return name, y, levels


def _columns(term: Any, rows: pd.DataFrame) -> tuple[str, ...]:
    return tuple(name for name in sorted(term.var_names) if name in rows)


def _fixed_terms(part: Any) -> list[Any]:
    terms = part.design.common.terms if part.design.common else {}
    return [term for name, term in terms.items() if name not in part.offset_terms]


def _group_terms(part: Any) -> list[Any]:
    return list(part.design.group.terms.values()) if part.design.group else []


def _ask(component: Any, every_level: pd.DataFrame | None, frame: pd.DataFrame) -> Array:
    """Ask a component of Bambi's for its columns. C() refuses rows that lack a level, so pad."""
    if every_level is None:
        return component.eval_new_data(frame)
    padded = pd.concat([frame[every_level.columns], every_level], ignore_index=True)
    return component.eval_new_data(padded)[: len(frame)]


def _reuse(term: Any, rows: pd.DataFrame) -> Factors:
    """Wrap one of Bambi's terms, having checked that it codes other rows as it did these."""
    factors = []
    for component in getattr(term, "components", []):  # the intercept has none
        columns = _columns(component, rows)
        discrete = component.kind == "categoric"
        every_level = None
        if discrete and component.name.startswith(("C(", "S(", "T(")):
            examples = np.unique(component.value, axis=0, return_index=True)[1]
            every_level = rows[list(columns)].take(examples)
        source = partial(_ask, component, every_level)
        tags = [x[len(component.name) + 1 : -1] for x in component.labels if x != component.name]
        factors.append(Factor(component.name, columns, source, tags, discrete))

    # A term such as x - np.mean(x) or x > np.median(x) shows itself on a subset, or on a lone row.
    fitted = np.asarray(term.data, float).reshape(len(rows), -1)
    sample, totals = design.spaced_rows(len(rows)), fitted.sum(axis=1)
    for subset in (sample, sample[::2], [totals.argmin()], [totals.argmax()]):
        try:
            rebuilt = design.multiply(tuple(factors), rows.take(subset))
        except (IndexError, KeyError, TypeError, ValueError):
            rebuilt = None
        design.check_rebuilt(term.name, rebuilt, fitted[subset])
    return tuple(factors)


def _grouping(component: Any, rows: pd.DataFrame) -> Categories:
    columns = _columns(component, rows)
    levels = pd.Index(component.levels)
    if len(columns) != 1 or not rows[columns[0]].isin(levels).all():
        raise ValueError(f"The grouping {component.name!r} must be a column. Make it beforehand.")
    source = partial(read, columns[0])
    return Categories(component.name, columns, source, component.levels, levels=levels, full=True)
