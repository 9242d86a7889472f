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
from bci_helpers.result import Result, check_level, summarise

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
        ``"ate"``, ``"att"``, ``"atc"``, ``"ato"``, ``"slope"``, ``"policy"``, ``"temm"`` or
        ``"cate"``.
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
        # Subgroups have rows of their own, while each of a panel's effects counts the whole table.
        apart = self.subset != other.subset and "cohorts" not in self.diagnostics
        return replace(
            self,
            **numbers,
            contrast=f"difference of {self.contrast}s" if self.null else self.contrast,
            comparison=_minus(self.comparison, other.comparison),
            subset=_minus(self.subset, other.subset),
            rows=self.rows + other.rows * apart,
            diagnostics={},
            balance=None,
            arm_summaries={},
            notes={name: text for name, text in self.notes.items() if name != "Missing"},
            source=None,
        )

    def cate(self, rows: Any = None, level: float = 0.95) -> pd.DataFrame:
        r"""Return the conditional average effect, for the fitted rows or for new ones.

        .. math:: \tau(x) = E\{Y(1) - Y(0) \mid X = x\}

        That is the average among rows like this one, not any one person's own effect. For a slope
        it is the slope among such rows, and with ``time=`` the difference in risk. It comes from
        the default of `estimate`, and is shrunk towards a constant: variation is kept only as far
        as it predicts rows that the models did not see.

        The intervals are a normal approximation that covers *on average over rows*, and may do so
        less often for the most extreme ones. They widen for rows with no counterpart in an arm, or
        far outside the fitted range. The levels of a large category are partially pooled.

        Parameters
        ----------
        rows : DataFrame, optional
            New rows, with the covariates. A gap or a new level counts as the typical one, and
            widens that row's interval. By default the fitted rows, in the table's order and with
            its index; with ``by=``, those of this subgroup.
        level : float
            The probability in each interval.

        Returns
        -------
        DataFrame
            ``mean``, ``sd``, ``lower`` and ``upper``. `plot.unit_effects` draws it.

        Examples
        --------
        >>> study = bci.simulate.varying_effect(2000, seed=1)
        >>> effect = bci.estimate(study.data, treatment="a", outcome="y",
        ...                       covariates=study.covariates, seed=1)
        >>> effect.cate().head()
        >>> effect.cate(study.data.head().assign(x1=2.0))
        """
        check_level(level)
        return self._further("cate").cate(self, rows, level)

    def policy(self, *, better: str, cost: float = 0.0, budget: float = 1.0) -> Any:
        """Choose whom to treat, and estimate what that rule is worth.

        The rule treats the rows whose `cate` is a benefit greater than the cost, the greatest
        first, until the budget is spent. It is judged honestly: each fifth of the rows is ranked
        by the model learnt from the rest, treated in the same share, and scored by the doubly
        robust estimator. So the value is a little below that of the final rule, which learns from
        all rows.

        Parameters
        ----------
        better : {"higher", "lower"}
            Which way the outcome should go. There is no default, since a wrong guess would treat
            exactly the wrong rows.
        cost : float
            Of treating one row, in the outcome's unit.
        budget : float
            The largest share of rows that can be treated. Rows that tie for the last places draw
            lots: see `Policy.decide`.

        Returns
        -------
        Policy

        Examples
        --------
        >>> study = bci.simulate.varying_effect(2000, seed=1)
        >>> effect = bci.estimate(study.data, treatment="a", outcome="y",
        ...                       covariates=study.covariates, seed=1)
        >>> rule = effect.policy(better="higher", cost=0.5, budget=0.3)
        >>> rule.gain.interval(), rule.decide(study.data.head())
        """
        return self._further("policy").policy(self, cost, budget, better)

    def restricted_mean(self, contrast: str = "difference") -> "Effect":
        """Return the effect on the time lived free of the event, up to the horizon.

        That is the area under the curves of `survival`, in the unit of ``time=``. The
        ``contrast`` is ``"difference"`` or ``"ratio"``, and the result's ``arms`` has each area.
        """
        return self._further("restricted_mean").restricted_mean(self, contrast)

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
