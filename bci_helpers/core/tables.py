"""Every check on a user's table, made once, where the table enters."""

import re
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_integer_dtype

from bci_helpers.core.blocks import Array
from bci_helpers.errors import TableError, choose, listing

MAX_LEVELS = 100
_YES_NO = dict.fromkeys(["yes", "y", "true", "1"], 1.0) | dict.fromkeys(
    ["no", "n", "false", "0"], 0.0
)
_NUMERIC_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
_NUMBER_AS_TEXT = re.compile(r"[-+−(]?[$€£]?\s?-?[.,]?\d[\d\s.,'’]*([eE][-+]?\d+)?\s?[%$€£)]?")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|seqn|index|unnamed: \d+)$)|[a-z]I[dD]$")


def as_frame(data: Any) -> pd.DataFrame:
    """Return a pandas frame that later edits to ``data`` cannot change."""
    frame = data.to_pandas() if hasattr(data, "to_pandas") else data
    if not isinstance(frame, pd.DataFrame):
        raise TableError(
            f"Expected a pandas or polars data frame, not {type(data).__name__}. "
            "Read a file first, for instance with pandas.read_csv."
        )
    if frame.empty:
        raise TableError("The table has no rows.")
    return frame.copy(deep=False)


def column(table: pd.DataFrame, name: Hashable) -> pd.Series:
    """Return one column, indexed by position."""
    if name not in table.columns:
        unnamed = table.columns.astype(str).str.fullmatch(r"Unnamed: \d+|-?[\d.]+")
        if len(table.columns) == 1 or unnamed.mean() >= 0.5:
            raise TableError(
                f"There is no column {name!r}, only {listing(table.columns)}. Was the file read "
                "with the right separator and header row (sep= and skiprows= in pandas.read_csv)?"
            )
    values = table[choose(name, table.columns, "column", TableError)]
    if isinstance(values, pd.DataFrame):
        raise TableError(f"{values.shape[1]} columns are named {name!r}. Rename all but one.")
    return values.reset_index(drop=True)


def clean_table(
    table: pd.DataFrame, names: Iterable[Hashable], covariates: Collection[Hashable] = ()
) -> pd.DataFrame:
    """Return the named columns cleaned, refusing any of ``covariates`` that is an identifier."""
    cleaned = {}
    for name in names:
        raw = column(table, name)
        cleaned[name] = clean(raw)
        if name in covariates:
            _refuse_identifier(cleaned[name], whole_numbers=is_integer_dtype(raw))
    return pd.DataFrame(cleaned, index=pd.RangeIndex(len(table)), copy=False)


def clean(values: pd.Series) -> pd.Series:
    """Return a column as floats (yes/no as 1/0), or as an ordered categorical of used levels."""
    _refuse_gaps(values, values.isna().to_numpy(), "missing")
    kind = infer_dtype(values)
    if kind in _NUMERIC_KINDS:
        numbers = values.astype(float)
        _refuse_gaps(values, np.isinf(numbers.to_numpy()), "infinite")
        return numbers
    if kind.startswith(("date", "time", "period", "complex")):
        raise TableError(
            f"Column {values.name!r} holds {kind} values, such as {values.iloc[0]}. "
            "Turn it into a number first, for instance days since a start date."
        )
    declared = kind == "categorical"
    codes, levels = pd.factorize(values if declared else values.astype(str), sort=True)
    labels = [level.strip() if isinstance(level, str) else level for level in levels.tolist()]
    _refuse_gaps(values, np.array([label == "" for label in labels])[codes], "missing (blank)")
    answers = [_as_answer(label) for label in labels]
    if all(answer in (0, 1) for answer in answers):
        return pd.Series(np.array(answers, float)[codes], name=values.name)
    if not declared:
        _refuse_mistyped(values.name, labels)
    distinct = pd.Index(list(dict.fromkeys(labels)) if declared else sorted(set(labels)))
    recoded = distinct.get_indexer(labels)[codes]
    return pd.Series(pd.Categorical.from_codes(recoded, distinct, ordered=True), name=values.name)


def match_level(values: pd.Series, label: Any) -> Any:
    """Return the value of a cleaned column that a user means by ``label``."""
    levels = values.unique().tolist()
    for level in levels:
        if _as_answer(label) == level or str(label).strip() == str(level):
            return level
    return choose(label, levels, f"value of {values.name!r}:")


def is_binary(values: Any) -> bool:
    """Say whether every value is 0 or 1."""
    array = np.asarray(values)
    return bool(((array == 0) | (array == 1)).all())


@dataclass(frozen=True, eq=False)
class Arms:
    """A treatment column, and which of its rows are treated."""

    name: str
    treated: Array
    labels: tuple[Any, ...] = (0, 1)

    @property
    def codes(self) -> Array:
        return self.treated.astype(int)

    def assign(self, frame: pd.DataFrame, source: pd.DataFrame, arm: int) -> pd.DataFrame:
        """Put every row of ``frame`` in one arm, spelt as ``source`` spells it."""
        example = np.full(len(frame), np.argmax(self.treated == arm))
        counterfactual = frame.copy(deep=False)
        counterfactual[self.name] = source[self.name].array.take(example)
        return counterfactual


def read_arms(values: pd.Series, treated: Any = None) -> Arms:
    """Read a two-valued column; ``treated`` names the treated value unless that is evident."""
    values = clean(values)
    levels = [
        int(level) if isinstance(level, float) and level.is_integer() else level
        for level in values.drop_duplicates().sort_values().tolist()
    ]
    if len(levels) != 2:
        raise TableError(
            f"Column {values.name!r} must have exactly two values, but has {len(levels):,}: "
            f"{listing(levels)}."
        )
    if treated is None and set(levels) != {0, 1}:
        raise TableError(
            f"Column {values.name!r} has the values {listing(levels)}. Say which one counts as 1 "
            f"with treated=, as in treated={levels[1]!r}."
        )
    level = match_level(values, 1 if treated is None else treated)
    return Arms(
        values.name, (values == level).to_numpy(), (*(x for x in levels if x != level), level)
    )


def read_numbers(values: pd.Series, role: str) -> Array:
    """Return a column that must be numeric (or yes/no) in this role."""
    values = clean(values)
    if values.dtype == "category":
        raise TableError(
            f"The {role} {values.name!r} must hold numbers or yes/no, but holds "
            f"{listing(values.cat.categories)}. Recode it."
        )
    return values.to_numpy()


def read_exposure(table: pd.DataFrame, name: str | None) -> Array:
    """Return each row's time at risk, which is 1 where no column is named."""
    if name is None:
        return np.ones(len(table))
    exposure = read_numbers(column(table, name), "exposure")
    if count := (exposure <= 0).sum():
        raise TableError(f"The exposure {name!r} must be positive, but is not in {count:,} rows.")
    return exposure


def check_roles(covariates: Collection[Hashable], **roles: Hashable) -> None:
    """Refuse a column that is given two roles, such as outcome and covariate."""
    seen: dict[Hashable, str] = {}
    for role, name in roles.items():
        if name in covariates:
            raise TableError(f"The {role} {name!r} is also among the covariates. Remove it there.")
        if name in seen:
            raise TableError(f"Column {name!r} cannot be both the {seen[name]} and the {role}.")
        seen[name] = role


def _as_answer(label: Any) -> Any:
    """Turn a spelling of yes or no into 1 or 0, and leave anything else alone."""
    return _YES_NO.get(label.strip().casefold(), label) if isinstance(label, str) else label


def _refuse_gaps(values: pd.Series, gaps: Array, kind: str) -> None:
    if count := gaps.sum():
        raise TableError(
            f"Column {values.name!r} has {count:,} {kind} value{'s' * int(count > 1)}. No row is "
            "dropped for you: fill them in, or drop those rows yourself and report it."
        )


def _refuse_mistyped(name: Hashable, labels: list[str]) -> None:
    """Refuse text that is really numbers, or one category typed in two ways."""
    words = [label for label in labels if not _NUMBER_AS_TEXT.fullmatch(label)]
    if 2 * len(words) <= len(labels):
        example = (words or [label for label in labels if "," in label] or labels)[0]
        raise TableError(
            f"Column {name!r} looks like numbers read as text, for example {example!r}. Convert "
            "it (pandas.read_csv has decimal=, thousands= and na_values=), or use "
            '.astype("category") if these are labels.'
        )
    spellings: dict[str, str] = {}
    for label in labels:
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise TableError(
                f"Column {name!r} has both {other!r} and {label!r}. Spell them alike, or use "
                '.astype("category") if they really differ.'
            )


def _refuse_identifier(values: pd.Series, whole_numbers: bool) -> None:
    rows = len(values)
    if values.dtype == "category":
        levels = len(values.cat.categories)
        if levels > min(MAX_LEVELS, max(rows / 2, 5)):
            raise TableError(
                f"Column {values.name!r} has {levels:,} different labels in {rows:,} rows, such as "
                f"{values.tolist()[0]!r}. If it is an ID, leave it out. Otherwise merge labels "
                f"(the limit is {MAX_LEVELS}), or write a formula with (1 | column)."
            )
        return
    numbered = whole_numbers and rows > 20 and np.ptp(values.to_numpy()) == rows - 1
    if (numbered or _ID_NAME.search(str(values.name))) and values.is_unique:
        raise TableError(
            f"Column {values.name!r} looks like an ID: every row has its own value, such as "
            f"{values.iloc[0]:.15g}. Leave it out. If it is a measurement, store it as floats "
            "under a name that says so."
        )
