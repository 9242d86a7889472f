"""Turn a table of covariates into numbers that no unit, origin or name of a level can change."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array, sum_blocks
from bci_helpers.models.additive import capped

MAX_INDICATORS = 30  # a category with more levels gets an effect a level, not a column a level
REDUNDANT = 1e-11  # the share of a column's variance that rounding alone leaves unexplained


class Coded(NamedTuple):
    """Standardised columns, and the level codes of each category too large to spell out."""

    columns: Array
    levels: list[Array]


def code(covariates: pd.DataFrame) -> Coded:
    """Code the covariates, leaving out those that are constant or that earlier ones determine."""
    blocks: list[list[Array]] = []  # for each covariate, its values or its levels' indicators
    levels: list[Array] = []
    for _, column in covariates.items():
        if not isinstance(column.dtype, pd.CategoricalDtype):
            values = column.to_numpy(float)
            blocks.append([values] if np.ptp(values) > 0 else [])
            continue
        codes, names = pd.factorize(column)  # numbered in order of appearance, whatever the names
        if len(names) <= MAX_INDICATORS:
            first = 0 if len(names) > 2 else 1
            blocks.append([codes == level for level in range(first, len(names))])
        elif not any(np.array_equal(codes, earlier) for earlier in levels):
            levels.append(codes)

    columns = []
    for values in _informative(blocks) if any(blocks) else []:
        # What lies beyond the fences gets its own column, so that it cannot bend the rest.
        inside = values * 1.0 if values.dtype == bool else capped(values)
        for part in inside, values - inside:
            if part.any():
                columns.append(rounded((part - part.mean()) / part.std()).astype(np.float32))
    return Coded(np.array(columns, np.float32).reshape(-1, len(covariates)).T, levels)


def rounded(standardised: Array) -> Array:
    """Round at the seventh decimal, lest the units' last bits break a tie between terms."""
    return np.rint(standardised * 2**22) / 2**22


def _informative(blocks: list[list[Array]]) -> list[Array]:
    """Return the columns of each covariate that is not a linear function of earlier ones."""
    columns = [values for block in blocks for values in block]
    owners = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
    means, rows = np.array([values.mean() for values in columns]), len(columns[0])

    def products(part: slice) -> Array:
        centred = np.array([values[part] for values in columns]) - means[:, None]
        return centred @ centred.T

    covariance = sum_blocks(products, rows, min(len(columns), 32))
    root, new = np.zeros_like(covariance), np.zeros(len(columns), bool)
    for j in range(len(columns)):  # a Cholesky factorisation that skips what is already explained
        unexplained = covariance[j] - root[:j, j] @ root[:j]
        new[j] = unexplained[j] > REDUNDANT * covariance[j, j]
        root[j] = unexplained / np.sqrt(unexplained[j]) if new[j] else 0
    if new.sum() >= rows - 1:  # too few rows to tell: any further column would look redundant
        return columns
    return [values for owner in np.unique(owners[new]) for values in blocks[owner]]
