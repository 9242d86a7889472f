"""The ways in which the package refuses, each with a message that says what to do next."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any

MAX_CELLS = 100_000_000  # 800 MB of floats, which a laptop can hold and copy once
MAX_COLUMNS = 2_000  # a regression's work grows as the cube of its width
MAX_LEVELS = 100  # more arms, subgroups or rows of a balance table are more than anyone reads
MIN_DRAWS, MAX_DRAWS = 100, 100_000  # too few to summarise; too many to hold


class Refusal(ValueError):
    """The data cannot answer the question.

    :meta private:
    """

    # If only some subgroups are at fault, the reason for each, by its factor and its label.
    subgroups: Mapping[tuple[Any, Any], str] = {}


class TableError(Refusal):
    """The table, or a column's role in the analysis, cannot be used as it stands."""


class OverlapError(Refusal):
    """The arms have too little in common to support the estimand."""


class BalanceError(Refusal):
    """No weights give both arms the target population's covariate means."""


class CollapseError(Refusal):
    """A few rows or draws carry nearly all of the weight."""


class ConvergenceError(RuntimeError):
    """A sampler's diagnostics failed, so its draws are not the posterior."""


def choose[T](value: T, options: Iterable[T], what: str, error: type[ValueError] = ValueError) -> T:
    """Return ``value`` if it is among ``options``; otherwise raise, naming any that is near."""
    valid = list(options)
    if value in valid:
        return value
    written, spellings = str(value).casefold(), {str(each).casefold(): each for each in valid}
    # A slip of the finger comes first, then one of the words written, as in "risk_ratio".
    near = [
        *get_close_matches(written, spellings, cutoff=0.85),
        *(word for word in re.split(r"[\W_]+", written) if word in spellings),
        *get_close_matches(written, spellings, cutoff=0.6),
    ]
    hint = f" Did you mean {spellings[near[0]]!r}?" if near else ""
    choices = f" The choices are {listing(valid)}." if len(valid) <= 8 or not near else ""
    raise error(f"Unknown {what} {value!r}.{hint}{choices}")


def listing(values: Iterable[object], most: int = 8, quoted: bool = True) -> str:
    """List the first few values for a message."""
    shown = [repr(value) if quoted else str(value) for value in values]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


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
