"""Read new rows as a study's covariates were read, whatever gaps and new levels they have."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.sample import Column
from bci_helpers.errors import TableError, listing
from bci_helpers.learners.basis import MAX_INDICATORS


class RowReader(NamedTuple):
    """What each covariate is like, which is all that new rows need of the old."""

    typical: dict[Any, Any]  # the median or the mode; None for a large category
    spellings: dict[Any, dict[str, Any]]  # for each category, the level that a label stands for
    defaults: dict[Any, Any]  # rows may leave out their subgroup

    @classmethod
    def of(cls, covariates: pd.DataFrame, groups: Column, group: int) -> "RowReader":
        """Describe the covariates as the user gave them, for rows of one subgroup."""
        typical, spellings = {}, {}
        for name, values in covariates.items():
            if values.dtype == "category":
                typical[name] = values.mode()[0] if values.nunique() <= MAX_INDICATORS else None
                spellings[name] = {_spelling(label): label for label in values.cat.categories}
            else:
                typical[name] = values.median()
        return cls(typical, spellings, {groups.name: groups.labels[group]})

    def __call__(self, table: pd.DataFrame) -> tuple[pd.DataFrame, Array]:
        """Return the covariates, and mark the rows in which a typical value had to be guessed.

        A large category needs no guess, as its random effects provide for new levels.
        """
        if absent := [name for name in self.typical if name not in [*table, *self.defaults]]:
            raise TableError(f"New rows need every covariate, but these lack {listing(absent)}.")
        columns, guessed = {}, np.zeros(len(table), bool)
        for name, typical in self.typical.items():
            if name in table:
                values = self._read(tables.column(table, name))
            else:
                values = self._read(pd.Series([self.defaults[name]] * len(table), name=name))
            gaps = values.isna()
            columns[name] = values.mask(gaps, typical)
            columns[f"{name} (missing)"] = 1.0 * gaps  # which a trial with gaps adjusts for
            guessed |= gaps.to_numpy() & (typical is not None)
        return pd.DataFrame(columns), guessed

    def _read(self, values: pd.Series) -> pd.Series:
        if values.name not in self.spellings:
            return pd.Series(tables.read_numbers(values, "covariate", gaps=True))
        known = self.spellings[values.name]
        codes, labels = tables.read_levels(values.astype("category"), gaps=True)
        found = [known.get(_spelling(label)) for label in labels]
        return pd.Series(np.array([*found, None], object)[codes], dtype=object)


def _spelling(label: Any) -> str:
    """Write a label so that 1, "1" and "Yes" agree."""
    answer = tables.as_answer(label)
    return str(int(answer) if answer in (0, 1) else answer)
