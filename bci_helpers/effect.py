"""`Effect`, the result of every estimator, and `compare`, which tabulates several."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bci_helpers.core.intervals import Wald
from bci_helpers.models.sampling import keep_random_state
from bci_helpers.report import report
from bci_helpers.result import Result, summarise

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import DataTree


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Effect(Result):
    """An estimated causal effect, which says what it is an estimate of.

    Two effects from one call, such as two subgroups' or two arms', can be subtracted:
    ``effects["men"] - effects["women"]`` is an `Effect` too.

    Attributes
    ----------
    mean, sd : float
        The posterior mean and SD; for `iptw`, the estimate and its standard error. Where a few
        huge draws would set both, as in a ratio with almost no control events, they are the median
        and half the length of the 68% interval, and the report says so.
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
        The estimator, and whether its draws are a ``"posterior"``, which come from a likelihood
        and a prior alone, or a ``"quasi-posterior"``; or it is ``"frequentist"``.
    diagnostics : mapping
        What the estimator measured about itself. ``"mcse"``, where there is one, is how much
        ``mean`` moves from seed to seed.
    balance : Balance or None
        Overlap and covariate balance, where the estimator has a propensity.
    """

    def __sub__(self, other: object) -> "Effect":
        if not isinstance(other, Effect):
            return NotImplemented
        if self.joint is None or self.joint != other.joint:
            raise ValueError(
                "These results' draws are not joint, so their difference has no interval. Get "
                "both from one call, with by= or control=."
            )
        if self.contrast != other.contrast or (
            self.estimand == "att" and self.comparison != other.comparison
        ):
            raise ValueError(
                "These results are on different scales, or are ATTs over different arms' rows, so "
                "their difference is no effect. To compare two arms, make one of them the control."
            )
        if self.influence is None or other.influence is None:
            numbers = summarise(self.posterior() - other.posterior())
        else:
            influence = self.influence - other.influence
            mean, sd = self.mean - other.mean, float(np.linalg.norm(influence))
            freedom = min(getattr(each.limits, "freedom", np.inf) for each in (self, other))
            limits = Wald(mean, sd, freedom)
            numbers = {"mean": mean, "sd": sd, "influence": influence, "limits": limits}
        return replace(
            self,
            **numbers,
            contrast=f"difference of {self.contrast}s" if self.null else self.contrast,
            comparison=_minus(self.comparison, other.comparison),
            subset=_minus(self.subset, other.subset),
            rows=self.rows + other.rows * (self.subset != other.subset),
            diagnostics={},
            balance=None,
            arm_summaries={},
            notes={name: text for name, text in self.notes.items() if name != "Missing"},
            source=None,
        )

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Return a one-row table of the mean, SD and interval."""
        return compare({self.method: self}, level)

    def to_arviz(self) -> "DataTree":
        """Return the draws as an ArviZ data tree, which ``.to_netcdf(path)`` saves."""
        with keep_random_state():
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
        from bci_helpers.plot import posterior

        return posterior(self, ax=ax, **options)

    def plot_diagnostics(self) -> "Figure":
        """Draw the effect, overlap and balance in one figure; see `plot.diagnostics`."""
        from bci_helpers.plot import diagnostics

        return diagnostics(self)

    def __repr__(self) -> str:
        return report(self)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(report(self))}</pre>"


def compare(effects: Mapping[Any, Effect], level: float = 0.95) -> pd.DataFrame:
    """Tabulate effects side by side.

    Parameters
    ----------
    effects : mapping of label to Effect
        Such as ``{"IPTW": a, "tilted": b}``, or what ``by=`` and ``control=`` return.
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


def _minus(first: Any, second: Any) -> Any:
    return first if first == second else f"{first}, minus {second}"
