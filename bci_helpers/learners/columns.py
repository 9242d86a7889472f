"""Turn a table of covariates into numbers that no unit, origin or name of a level can change."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.models.additive import fenced
from bci_helpers.models.design import independent_columns

MAX_INDICATORS = 30  # a category with more levels gets an effect a level, not a column a level


class Coded(NamedTuple):
    """Standardised columns, and the level codes of each category too large to spell out."""

    columns: Array
    levels: list[Array]


def code(covariates: pd.DataFrame) -> Coded:
    """Code the covariates, leaving out those that are constant or that earlier ones determine."""
    blocks: list[list[Array]] = []
    levels: list[Array] = []
    for _, column in covariates.items():
        if column.dtype != "category":
            blocks.append([column.to_numpy(float)])
            continue
        codes, names = pd.factorize(column)  # numbered in order of appearance, whatever the names
        if len(names) <= MAX_INDICATORS:
            first = 0 if len(names) > 2 else 1
            blocks.append([codes == level for level in range(first, len(names))])
        elif not any(np.array_equal(codes, earlier) for earlier in levels):
            levels.append(codes)

    columns = []
    for block in _informative(blocks, len(covariates)):
        for values in block:
            # What lies beyond the fences gets its own column, so that it cannot bend the rest.
            inside = fenced(values.astype(float))
            parts = (inside, values - inside)
            columns += [(part - part.mean()) / part.std() for part in parts if np.ptp(part) > 0]
    # Single precision halves the memory, and rounds away the last traces of the units.
    matrix = np.array(columns, np.float32).reshape(len(columns), len(covariates))
    return Coded(np.ascontiguousarray(matrix.T), levels)


def _informative(blocks: list[list[Array]], rows: int) -> list[list[Array]]:
    """Keep each covariate that has a column which is not a linear function of earlier ones."""
    owners = np.array([-1, *(owner for owner, block in enumerate(blocks) for _ in block)])
    matrix = np.array([np.ones(rows), *(values for block in blocks for values in block)]).T
    independent = independent_columns(matrix)[0]
    if len(independent) == rows:  # too few rows to tell: any further column would look redundant
        return blocks
    return [blocks[owner] for owner in np.unique(owners[independent[1:]])]
