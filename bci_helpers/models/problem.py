"""What is to be fitted: a response, a design and the rows, read from a formula and a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.errors import TableError
from bci_helpers.models.design import Design, build_design, parse


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """A regression before any likelihood or prior. Every array has one value for each row."""

    formula: str
    design: Design
    table: pd.DataFrame  # as the user gave it
    data: pd.DataFrame  # the predictors, coded as the design expects
    predictors: tuple[str, ...]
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
        recoded = {}
        for name in self.predictors:
            fitted, values = tables.clean(self.data[name]), tables.column(table, name)
            if fitted.dtype != "category" and name not in self.design.discrete:
                recoded[name] = tables.read_numbers(values, "predictor")
                continue
            codes, labels = pd.factorize(values, use_na_sentinel=False)
            examples = [(fitted == tables.match_level(fitted, each)).argmax() for each in labels]
            recoded[name] = self.data[name].array.take(np.array(examples)[codes])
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
    """Read a formula. ``labelled`` takes even a numeric response's values as labels, and ``gaps``
    lets the response be missing."""
    description, variables = parse(formula)
    for name in variables.response:
        tables.check_roles(variables.predictors, response=name)
    cleaned = tables.clean_table(table, variables.response + variables.predictors, variables.fixed)
    response = description.response.term.name
    if treated is None:  # Bambi's other spelling of it is y["yes"] ~ x
        treated = getattr(description.response.term.components[0], "reference", None)
    design, _, _, response_term = build_design(formula, cleaned)
    levels: tuple[Any, ...] = ()
    if response not in cleaned:
        y = np.asarray(response_term.data, float)
        if y.ndim > 1:
            raise TableError(f"The response {response!r} must be one number for each row.")
    elif treated is not None or labelled or cleaned[response].dtype == "category":
        arms = tables.read_arms(cleaned[response], treated)
        y, levels = arms.codes.astype(float), arms.labels
    else:
        y = cleaned[response].to_numpy()
    return Problem(
        formula=formula,
        design=design,
        table=table,
        data=cleaned,
        predictors=variables.predictors,
        response=response,
        y=y,
        levels=levels,
        exposure=tables.read_exposure(table, exposure),
        exposure_name=exposure,
        weights=tables.read_exposure(table, weights),
        weights_name=weights,
    )
