"""The one question that every model answers: posterior draws of the mean for these rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array, Block, stack_blocks, sum_blocks
from bci_helpers.errors import TableError
from bci_helpers.models.design import MAX_CELLS, Design
from bci_helpers.models.families import INVERSE_LINKS

if TYPE_CHECKING:
    from xarray import DataTree


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(ABC):
    """A fitted model, as `fit` and `from_bambi` return it.

    Attributes
    ----------
    formula, family : str
        The model.
    engine : str
        What made the draws: ``"laplace"``, ``"nuts"``, ``"bart"`` or ``"bambi"``.
    diagnostics : dict
        The checks that the draws passed, and why ``engine="auto"`` chose NUTS, if it did.
    """

    formula: str
    family: str
    link: str
    engine: str
    diagnostics: dict[str, Any]
    chains: int
    design: Design
    table: pd.DataFrame  # as the user gave it
    data: pd.DataFrame  # the columns in use, coded as the design expects
    response: str
    predictors: tuple[str, ...]
    y: Array
    exposure: Array
    exposure_name: str | None
    treated: Any  # the response's value that counts as 1, where that is not evident
    fingerprint: int  # mixed into every seed, so that different data never share random numbers
    entropy: int  # seeds the estimators, so that the fit's seed drives every later stage

    @property
    @abstractmethod
    def n_draws(self) -> int:
        """The number of posterior draws."""

    @abstractmethod
    def linear_predictor(self, frame: pd.DataFrame) -> Block:
        """Return blocks of the linear predictor for cleaned rows, as rows × draws.

        :meta private:
        """

    @abstractmethod
    def score(self, frame: pd.DataFrame) -> Array:
        """Return the posterior mean of the linear predictor for cleaned rows.

        :meta private:
        """

    @abstractmethod
    def select(self, draws: Array) -> Self:
        """Return the fit with these draws only, in this order.

        :meta private:
        """

    def mean(self, frame: pd.DataFrame) -> Block:
        """Return blocks of the mean per unit of exposure for cleaned rows, as rows × draws.

        :meta private:
        """
        eta, inverse_link = self.linear_predictor(frame), INVERSE_LINKS[self.link]
        return lambda rows: inverse_link(eta(rows))

    def total(self, frame: pd.DataFrame, weights: Array) -> Array:
        """Return ``weights @ mean``, one row of draws for each row of weights.

        :meta private:
        """
        mean = self.mean(frame)
        return sum_blocks(lambda rows: weights[:, rows] @ mean(rows), len(frame), self.n_draws)

    def predict(self, data: Any = None) -> Array:
        """Return posterior draws of the mean (per unit of exposure), as draws × rows.

        Parameters
        ----------
        data : DataFrame, optional
            New rows, coded as in the fitted table. By default, the fitted rows.
        """
        frame = self.data if data is None else self.recode(tables.as_frame(data))
        if len(frame) * self.n_draws > MAX_CELLS:
            raise TableError(
                f"{self.n_draws:,} draws × {len(frame):,} rows is over the limit of {MAX_CELLS:,} "
                "cells. Predict fewer rows at a time; the estimators have no such limit."
            )
        return stack_blocks(self.mean(frame), len(frame), self.n_draws).T

    def recode(self, table: pd.DataFrame) -> pd.DataFrame:
        """Spell new rows as the fitted table does.

        :meta private:
        """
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

    def __repr__(self) -> str:
        return (
            f"Fit of {self.formula}\n{self.family} family, {len(self.y):,} rows, "
            f"{self.n_draws:,} draws, engine {self.engine!r}"
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearFit(Fit):
    """A `Fit` with coefficients: every engine's but BART's."""

    theta: Array  # draws × parameters, on a scale that does not depend on the predictors' units
    to_raw: Array
    auxiliary: dict[str, Array] = field(default_factory=dict)

    @property
    def n_draws(self) -> int:
        return len(self.theta)

    @property
    def coefficients(self) -> pd.DataFrame:
        """Draws of the raw coefficients and of any other parameters, one column each."""
        raw = pd.DataFrame(self.theta @ self.to_raw.T, columns=self.design.labels)
        return pd.concat([raw, pd.DataFrame(self.auxiliary)], axis=1)

    def summary(self) -> pd.DataFrame:
        """Return each parameter's posterior mean, SD and equal-tailed 95% interval."""
        draws = self.coefficients
        return pd.DataFrame(describe(draws.to_numpy().T), draws.columns, DESCRIPTION)

    def to_arviz(self) -> "DataTree":
        """Return the draws as an ArviZ data tree with a ``posterior`` group."""
        from arviz_base import from_dict

        draws = {
            str(name).replace("/", "÷"): values.to_numpy().reshape(self.chains, -1)
            for name, values in self.coefficients.items()
        }
        return from_dict({"posterior": draws})

    def linear_predictor(self, frame: pd.DataFrame) -> Block:
        matrix, beta = self.design.matrix(frame), self.to_raw @ self.theta.T
        return lambda rows: matrix[rows] @ beta

    def score(self, frame: pd.DataFrame) -> Array:
        return self.design.matrix(frame) @ (self.to_raw @ self.theta.mean(axis=0))

    def select(self, draws: Array) -> Self:
        auxiliary = {name: values[draws] for name, values in self.auxiliary.items()}
        return replace(self, theta=self.theta[draws], auxiliary=auxiliary, chains=1)

    def total(self, frame: pd.DataFrame, weights: Array) -> Array:
        if self.link != "identity":
            return super().total(frame, weights)
        return weights @ self.design.matrix(frame) @ self.to_raw @ self.theta.T


def check_same_rows(table: pd.DataFrame, other: Fit, names: list[str]) -> None:
    """Refuse a fit whose rows differ from ``table``'s in a column that either model uses."""
    advice = "Fit both models to the same table."
    if len(table) != len(other.table):
        raise TableError(
            f"The fits were made on different rows ({len(table):,} and {len(other.table):,}). "
            + advice
        )
    for name in dict.fromkeys([other.response, *other.predictors, *names]):
        if name in table and name in other.table:
            first, second = (tables.column(each, name) for each in (table, other.table))
            if not first.equals(second) and not np.array_equal(*map(tables.clean, (first, second))):
                raise TableError(
                    f"The fits were made on different rows: {name!r} differs. {advice}"
                )


DESCRIPTION = ["mean", "sd", "lower", "upper"]


def describe(draws: Array) -> Array:
    """Summarise each row of draws by its mean, SD and equal-tailed 95% interval."""
    ends = np.quantile(draws, [0.025, 0.975], axis=1)
    return np.column_stack([draws.mean(axis=1), draws.std(axis=1, ddof=1), *ends])


@dataclass(frozen=True, eq=False)
class Sample:
    """What a sampler returns: θ, then any group-level effects, chain after chain."""

    theta: Array
    auxiliary: dict[str, Array]
    diagnostics: dict[str, Any]
    chains: int = 1
