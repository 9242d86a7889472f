"""Which columns of a matrix the earlier ones explain, up to rounding error."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.linalg import solve_triangular

from bci_helpers.core.blocks import Array, stack_blocks

DOUBLE_ROUNDING = 2e-13  # a thousand times the error of one operation, since errors add up
SINGLE_ROUNDING = 1e-7  # the error of storing a number as a float32, as Stata does
CLEARLY_NEW = 1e-4  # the share of a column, left unexplained, that no rounding accounts for


def independent_columns(matrix: Array, intercept: bool = True) -> tuple[Array, Array]:
    """Find the columns that earlier ones do not explain, and their triangular factor R.

    With an intercept, which must come first, the others are centred beforehand, so that a far-off
    origin costs no precision.

    Returns
    -------
    keep, triangle
        The positions of those columns X, and the R of X = ZR, where the columns of Z are
        orthogonal with mean square 1.
    """
    keep, projected = _independent(matrix, intercept)
    return keep, np.triu(projected[:, keep])


def invert(triangle: Array) -> Array:
    """Return R⁻¹, which turns coefficients on Z into coefficients on X."""
    # Not SciPy's solver, whose own pool of threads then competes with NumPy's for the cores.
    return np.linalg.inv(triangle)


def orthogonalise(matrix: Array) -> Array:
    """Return Z: orthogonal columns that span an intercept (first) and those of ``matrix``."""
    matrix = np.column_stack([np.ones(len(matrix)), matrix])
    keep, triangle = independent_columns(matrix)
    return matrix[:, keep] @ invert(triangle)


@dataclass(frozen=True, eq=False)
class Redundancy:
    """How the redundant columns followed from the others, in the fitted rows."""

    keep: Array
    dropped: Array
    recipes: Array  # all columns × dropped ones: combinations that were zero in every fitted row
    slack: Array  # how far from zero rounding may take each

    @classmethod
    def find(cls, matrix: Array, intercept: bool) -> "Redundancy":
        """Sort the columns of a fitted matrix into independent and redundant ones."""
        keep, projected = _independent(matrix, intercept)
        dropped = np.delete(np.arange(matrix.shape[1]), keep)
        recipes = -np.eye(matrix.shape[1])[:, dropped]
        if len(dropped):
            recipes[keep] = solve_triangular(projected[:, keep], projected[:, dropped])
        rounding = DOUBLE_ROUNDING * np.linalg.norm(projected, axis=0) @ np.abs(recipes)
        return cls(keep, dropped, recipes, 100 * np.abs(matrix @ recipes).max(axis=0) + rounding)

    def broken_in(self, matrix: Array) -> Array:
        """Mark the rows in which a redundant column does not follow from the others."""
        rounding = DOUBLE_ROUNDING * np.abs(matrix) @ np.abs(self.recipes)
        return (np.abs(matrix @ self.recipes) > self.slack + rounding).any(axis=1)


def _compress(matrix: Array, intercept: bool) -> Array:
    """Return a small triangle whose columns have the same mean products as the matrix's."""
    rows, width = matrix.shape
    shift = matrix.mean(axis=0) if intercept else np.zeros(width)
    shift[0] = 0  # the intercept itself stays, and takes back the means below
    blocks = stack_blocks(lambda part: np.linalg.qr(matrix[part] - shift, "r"), rows, width)
    compact = np.linalg.qr(blocks, "r") / np.sqrt(rows)
    compact[np.diag(compact) < 0] *= -1
    compact[0] += shift
    return compact


def _independent(matrix: Array, intercept: bool) -> tuple[Array, Array]:
    """Return the independent columns, and every column in an orthogonal basis for those."""
    compact = _compress(matrix, intercept) if matrix.size else np.empty((0, 0))
    height, width = compact.shape
    sizes = np.linalg.norm(compact, axis=0)
    if height == width and (np.diag(compact) > CLEARLY_NEW * sizes).all():
        return np.arange(width), compact

    basis, triangle = np.zeros((height, width), order="F"), np.zeros((width, width))
    keep: list[int] = []
    is_single = cache(lambda position: _was_float32(matrix[:, position]))
    for position, values in enumerate(compact.T):
        rank = len(keep)
        earlier = basis[:, :rank]
        explained = earlier.T @ values
        rest = values - earlier @ explained
        rest -= earlier @ (earlier.T @ rest)  # a second pass removes the first one's error
        left_over = float(np.linalg.norm(rest))
        if left_over <= CLEARLY_NEW * sizes[position]:
            coefficients = solve_triangular(triangle[:rank, :rank], explained, check_finite=False)
            columns = [*keep, position]
            parts = np.abs(np.append(coefficients, 1)) * sizes[columns]
            if _is_rounding(left_over, parts, map(is_single, columns)):
                continue
        basis[:, rank] = rest / left_over
        triangle[: rank + 1, rank] = np.append(explained, left_over)
        keep.append(position)
    return np.array(keep, int), basis[:, : len(keep)].T @ compact


def _is_rounding(left_over: float, parts: Array, single: Iterable[bool]) -> bool:
    """Say whether rounding could leave so much of a column unexplained.

    ``parts`` are the sizes of the terms that explain it, and then its own size. ``single`` says
    which of those columns were stored as float32.
    """
    if left_over <= DOUBLE_ROUNDING * parts.sum():
        return True
    if left_over > SINGLE_ROUNDING * parts.sum():
        return False
    rounded = np.fromiter(single, bool)
    # The square of a far-off number is explained by large parts that cancel. A copy is not.
    could_be_a_copy = rounded[-1] or parts[:-1].sum() < 2 * parts[-1]
    return bool(could_be_a_copy and left_over <= SINGLE_ROUNDING * parts[rounded].sum())


def _was_float32(values: Array) -> bool:
    """Say whether a column was rounded to float32. Small whole numbers lose nothing by it."""
    with np.errstate(over="ignore"):
        fits = (values == values.astype(np.float32)).all()
    return bool(fits and ((values != values.round()) | (np.abs(values) > 2**24)).any())
