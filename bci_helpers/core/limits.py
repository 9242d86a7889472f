"""The sizes past which a request is refused, each with its reason."""

from numbers import Integral
from typing import Any

from bci_helpers.errors import TableError

MAX_CELLS = 100_000_000  # 800 MB of floats, which a laptop can hold and copy once
MAX_COLUMNS = 2_000  # a regression's work grows as the cube of its width
MAX_LEVELS = 100  # more arms, subgroups or rows of a balance table are more than anyone reads
MIN_DRAWS, MAX_DRAWS = 100, 100_000  # too few to summarise; too many to hold


def check_size(rows: int, columns: int) -> None:
    """Refuse a matrix that would not fit in a laptop's memory, before it is built."""
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise TableError(
            f"This model needs about {rows:,} rows × {columns:,} columns. The limit is "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells: use fewer terms or sample the rows."
        )


def check_draws(draws: Any) -> None:
    """Refuse too few draws to summarise, or too many to hold."""
    if not isinstance(draws, Integral) or not MIN_DRAWS <= int(draws) <= MAX_DRAWS:
        raise ValueError(f"draws must be a whole number from {MIN_DRAWS} to {MAX_DRAWS:,}.")
