"""`Effect`, the result of every estimator, and `compare`, which tabulates several."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from bci_helpers.core.blocks import Array
from bci_helpers.errors import ConvergenceError
from bci_helpers.report import report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import DataTree

    from bci_helpers.estimators.balance import Balance


class Diagnostics(Mapping[str, Any]):
    """A mapping that cannot be edited and, unlike `types.MappingProxyType`, pickles."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, eq=False)
class Analysis:
    """The cleaned rows behind a result of `estimate`, with the treatment coded 0/1."""

    data: pd.DataFrame
    treatment: str
    outcome: str
    covariates: tuple[str, ...]
    exposure: str | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Effect:
    """An estimated causal effect, which says what it is an estimate of.

    Attributes
    ----------
    mean, sd : float
        The posterior mean and SD; for `iptw`, the estimate and its standard error.
    draws : ndarray or None
        Read-only posterior draws. `iptw` has none.
    estimand : str
        ``"ate"``, ``"att"``, ``"atc"``, ``"ato"``, ``"temm"`` or ``"cate"``.
    contrast : str
        ``"difference"``, ``"ratio"`` or ``"odds_ratio"``, of the averaged potential outcomes.
    averages_over : str
        ``"sample"`` if the covariates are taken as fixed, ``"population"`` if the interval allows
        for having sampled them, or ``"profile"`` for one set of values.
    subset : str or None
        The subgroup, profile or trimming rule to which the estimand is restricted.
    method, kind : str
        The estimator, and whether its draws are a ``"posterior"`` or a ``"quasi-posterior"``, or
        it is ``"frequentist"``.
    diagnostics : mapping
        What the estimator measured about itself.
    balance : Balance or None
        Overlap and covariate balance, where the estimator has a propensity.
    """

    mean: float
    sd: float
    draws: Array | None
    estimand: str
    contrast: str
    averages_over: str
    method: str
    kind: str
    treatment: str
    outcome: str
    exposure: str | None
    rows: int
    subset: str | None = None
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    balance: "Balance | None" = None
    analysis: Analysis | None = None

    def __post_init__(self) -> None:
        if not np.isfinite([self.mean, self.sd]).all():
            raise ConvergenceError(
                f"{self.method} gave no finite answer. Look for extreme values in the table, or "
                "simplify the models."
            )
        object.__setattr__(self, "diagnostics", Diagnostics(self.diagnostics))
        if self.draws is not None:
            self.draws.flags.writeable = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    @classmethod
    def from_draws(cls, draws: Array, **description: Any) -> "Effect":
        """Summarise draws.

        :meta private:
        """
        summary: dict[str, Any] = {
            "mean": float(draws.mean()),
            "sd": float(draws.std(ddof=1)),
            "kind": "posterior",
        }
        return cls(draws=draws, **summary | description)

    @property
    def is_posterior(self) -> bool:
        """Whether there are draws, from which probabilities can be read."""
        return self.draws is not None

    @property
    def null(self) -> float:
        """The value that means no effect, which is 0 for a difference and 1 for a ratio."""
        return 0.0 if self.contrast == "difference" else 1.0

    @property
    def label(self) -> str:
        """A short description, such as an axis needs."""
        per = f" per unit of {self.exposure}" if self.exposure else ""
        contrast = self.contrast.replace("_", " ")
        return f"{self.estimand.upper()} of {self.treatment} on {self.outcome}{per} ({contrast})"

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the equal-tailed interval; for `iptw` a Wald interval, on the log of a ratio."""
        if not 0 < level < 1:
            raise ValueError(f"The level must lie between 0 and 1, as in 0.95; got {level}.")
        tails = np.array([1 - level, 1 + level]) / 2
        if self.draws is not None:
            lower, upper = np.quantile(self.draws, tails)
        elif self.contrast == "difference":
            lower, upper = self.mean + ndtri(tails) * self.sd
        else:
            lower, upper = self.mean * np.exp(ndtri(tails) * self.sd / self.mean)
        return float(lower), float(upper)

    def prob_below(self, threshold: float) -> float:
        """Return the posterior probability that the effect is less than ``threshold``."""
        return float(np.mean(self.posterior() < threshold))

    def prob_above(self, threshold: float) -> float:
        """Return the posterior probability that the effect is greater than ``threshold``."""
        return float(np.mean(self.posterior() > threshold))

    def posterior(self) -> Array:
        """Return the draws, or refuse if the method has none.

        :meta private:
        """
        if self.draws is None:
            raise ValueError(
                f"{self.method} is frequentist: it has no posterior draws, so it gives no "
                "probability for the effect. Use its interval, or a Bayesian method."
            )
        return self.draws

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Return a one-row table of the mean, SD and interval."""
        return compare({self.method: self}, level)

    def to_arviz(self) -> "DataTree":
        """Return the draws as an ArviZ data tree, which ``.to_netcdf(path)`` saves."""
        from arviz_base import from_dict

        tree = from_dict({"posterior": {"effect": self.posterior()[None].copy()}})
        names = "estimand contrast averages_over subset method kind treatment outcome exposure rows"
        described = {name: getattr(self, name) for name in names.split()}
        tree["posterior"].attrs.update(
            {name: value for name, value in described.items() if value is not None},
            report=report(self),
        )
        return tree

    def plot(self, ax: "Axes | None" = None, **options: Any) -> "Axes":
        """Draw the posterior with its 50% and 95% intervals; see `plot.posterior`."""
        from bci_helpers import plot

        return plot.posterior(self, ax=ax, **options)

    def plot_diagnostics(self) -> "Figure":
        """Draw the effect, overlap and balance in one figure; see `plot.diagnostics`."""
        from bci_helpers import plot

        return plot.diagnostics(self)

    def __repr__(self) -> str:
        return report(self)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(report(self))}</pre>"


def compare(effects: Mapping[Any, Effect], level: float = 0.95) -> pd.DataFrame:
    """Tabulate effects side by side.

    Parameters
    ----------
    effects : mapping of label to Effect
        Such as ``{"IPTW": a, "tilted": b}``, or what ``g_computation(..., by=...)`` returns.
    level : float
        The probability in each interval.

    Returns
    -------
    DataFrame
        One row an effect: estimand, mean, sd, lower and upper; and the contrast, if they differ.
    """
    if not isinstance(effects, Mapping):
        raise TypeError('compare needs a label for each effect, as in {"IPTW": a, "tilted": b}.')
    rows = [
        (effect.estimand.upper(), effect.contrast, effect.mean, effect.sd, *effect.interval(level))
        for effect in effects.values()
    ]
    table = pd.DataFrame(
        rows, pd.Index(list(effects)), ["estimand", "contrast", "mean", "sd", "lower", "upper"]
    )
    return table if table["contrast"].nunique() > 1 else table.drop(columns="contrast")
