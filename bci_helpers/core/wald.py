"""Confidence intervals, for a method that has estimates and standard errors but no draws."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import betaincinv, gammaincinv, ndtr, stdtrit

from bci_helpers.core.blocks import Array
from bci_helpers.core.links import LINKS
from bci_helpers.core.posterior import Information
from bci_helpers.core.question import CONTRASTS, link_slope, take_contrast


@dataclass(frozen=True)
class Wald:
    """The estimate, give or take a multiple of its standard error; for a ratio, on the log."""

    mean: float
    sd: float
    df: float = np.inf
    is_ratio: bool = False

    def __call__(self, level: float) -> tuple[float, float]:
        reach = float(stdtrit(self.df, (1 + level) / 2)) * self.sd
        if self.is_ratio:
            factor = float(np.exp(reach / self.mean))
            return self.mean / factor, self.mean * factor
        return self.mean - reach, self.mean + reach


@dataclass(frozen=True, eq=False)
class ArmLimits:
    """An interval for a contrast, made from one for each arm (Zou & Donner, 2008).

    A risk gets Jeffreys' beta interval, and a count or a cost the like gamma interval. So an arm
    with no events still has an upper limit above zero.
    """

    contrast: str
    scale: str
    means: Array  # the control's, then the treated arm's
    covariance: Array
    prior_moments: Array  # the mean, and the mean square, of what one event adds to each arm
    df: float

    def of_arms(self, level: float) -> Array:
        """Return the arms' lower limits, and their upper ones."""
        quantile = stdtrit(self.df, (1 + level) / 2) * np.array([[-1], [1]])
        if self.scale == "identity":
            return self.means + quantile * np.sqrt(np.diag(self.covariance))
        event, square = self.prior_moments
        mean = self.means + event / 2
        variance = np.diag(self.covariance) + 3 / 4 * square - event**2 / 4
        tails = ndtr(quantile).clip(1e-12, 1 - 1e-12)
        if self.scale == "log":
            lower, upper = gammaincinv(mean**2 / variance, tails) * variance / mean
        else:
            mean, variance = mean / (1 + event), variance / (1 + event) ** 2
            rows = np.maximum(mean * (1 - mean) / variance - 1, 1)
            lower, upper = betaincinv(rows * mean, rows * (1 - mean), tails)
        return np.array([np.minimum(lower, self.means), np.maximum(upper, self.means)])

    def __call__(self, level: float) -> tuple[float, float]:
        link, inverse = LINKS[CONTRASTS[self.contrast]]
        with np.errstate(divide="ignore"):
            below, above = np.abs(link(self.of_arms(level)) - link(self.means))
        errors = np.sqrt(np.diag(self.covariance))
        correlation = self.covariance[0, 1] / errors.prod() if errors.all() else 0
        treated, control = np.array([below[1], above[1]]), np.array([above[0], below[0]])
        reach = np.sqrt((treated**2 + control**2 - 2 * correlation * treated * control).clip(0))
        ends = np.diff(link(self.means)) + reach * [-1, 1]
        lower, upper = ends if self.contrast == "difference" else np.exp(ends)
        return float(lower), float(upper)


@dataclass(frozen=True, eq=False)
class Estimates:
    """Estimates of the means (subgroups × arms), and their covariance of each kind."""

    values: Array
    covariances: dict[str, Array]
    se: str  # the kind that is reported
    information: Information
    clustered: bool

    @staticmethod
    def pooled(runs: Sequence["Estimates"]) -> "Estimates":
        """Combine the estimates from imputed tables by Rubin's rules."""
        if len(runs) == 1:
            return runs[0]
        values = np.array([each.values for each in runs])
        between = np.cov(values.reshape(len(values), -1).T) * (1 + 1 / len(values))
        covariances = {
            name: np.mean([each.covariances[name] for each in runs], axis=0) + between
            for name in runs[0].covariances
        }
        return replace(runs[0], values=values.mean(axis=0), covariances=covariances)

    def compare(self, contrast: str, group: int, column: int) -> dict[str, Any]:
        """Return the numbers of an effect that compares one arm with the control."""
        means, is_ratio = self.values[group, [0, column]], contrast != "difference"
        if is_ratio and self.information.scale != "identity" and not means.all():
            raise ValueError(
                f"IPTW cannot give the {contrast.replace('_', ' ')}: one arm has no events, so the "
                "estimate is zero or infinite. Use a difference, or the default of estimate."
            )
        estimate = float(take_contrast(contrast, *means))
        gradient = np.zeros(self.values.shape)  # for the delta method
        gradient[group, [0, column]] = np.array([-1, 1]) * link_slope(CONTRASTS[contrast], means)
        gradient = gradient.ravel() * (estimate if is_ratio else 1)
        if self.clustered:  # the usual allowance for having few clusters
            gradient *= np.sqrt(self._inflation(group))
        errors = {
            f"se_{name}": float(np.sqrt(np.abs(gradient @ covariance @ gradient)))
            for name, covariance in self.covariances.items()
        }
        sd, arms = errors[f"se_{self.se}"], self._limits(contrast, group, column)
        limits: Wald | ArmLimits = arms
        if self.se != "m_estimation" or (is_ratio and arms.scale == "identity"):
            limits = Wald(estimate, sd, arms.df if self.se == "m_estimation" else np.inf, is_ratio)
        variances, axes = np.linalg.eigh(self.covariances[self.se])
        influence = gradient @ axes * np.sqrt(variances.clip(0))
        return {
            "mean": estimate,
            "sd": sd,
            "limits": limits,
            "influence": influence,
            "diagnostics": errors,
        }

    def describe(self, group: int, column: int) -> dict[str, float]:
        """Return one arm's mean, standard error and 95% interval."""
        limits = self._limits("difference", group, column)
        lower, upper = limits.of_arms(0.95)[:, 1]
        sd = np.sqrt(limits.covariance[1, 1])
        return {"mean": limits.means[1], "sd": sd, "lower": lower, "upper": upper}

    def _inflation(self, group: int) -> float:
        """The sandwich's variance falls short by about as much as the bootstrap's SD does."""
        return np.ravel(self.information.inflation)[group]

    def _limits(self, contrast: str, group: int, column: int) -> ArmLimits:
        information, pair = self.information, np.array([0, column])
        cells = group * self.values.shape[1] + pair
        return ArmLimits(
            contrast,
            information.scale,
            self.values[group, pair],
            self.covariances[self.se][np.ix_(cells, cells)] * self._inflation(group),
            np.array([information.prior_moment(power)[group, pair] for power in (1, 2)]),
            information.df[group, 0],
        )
