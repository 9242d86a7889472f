"""Confidence intervals, for a method that has estimates and standard errors but no draws."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, gammaincinv, ndtr, stdtrit

from bci_helpers.core.blocks import Array
from bci_helpers.core.stabilise import LINKS

CONTRAST_SCALES = {"difference": "identity", "ratio": "log", "odds_ratio": "logit"}


@dataclass(frozen=True)
class Wald:
    """The estimate, give or take a multiple of its standard error; for a ratio, on the log."""

    mean: float
    sd: float
    freedom: float = np.inf
    is_ratio: bool = False

    def __call__(self, level: float) -> tuple[float, float]:
        reach = float(stdtrit(self.freedom, (1 + level) / 2)) * self.sd
        if self.is_ratio:
            factor = float(np.exp(reach / self.mean))
            return self.mean / factor, self.mean * factor
        return self.mean - reach, self.mean + reach


@dataclass(frozen=True, eq=False)
class ArmLimits:
    """An interval for a contrast, made from one for each arm (Zou & Donner, 2008).

    A risk gets Jeffreys' beta interval and a count or cost a gamma interval, both with half a row
    of prior data. So an arm with no events still has an upper limit above zero.
    """

    contrast: str
    scale: str
    means: Array  # the control's, then the treated arm's
    covariance: Array
    prior_mean: Array  # what a whole prior row would add to each arm's mean
    prior_square: Array  # and the mean square of that
    freedom: float

    def of_arms(self, level: float) -> tuple[Array, Array]:
        """Return the arms' lower limits, and their upper ones."""
        quantile = stdtrit(self.freedom, (1 + level) / 2) * np.array([[-1], [1]])
        if self.scale == "identity":
            lower, upper = self.means + quantile * np.sqrt(np.diag(self.covariance))
            return lower, upper
        mean = self.means + self.prior_mean / 2
        variance = np.diag(self.covariance) + 3 / 4 * self.prior_square - self.prior_mean**2 / 4
        tails = ndtr(quantile).clip(1e-12, 1 - 1e-12)
        if self.scale == "log":
            lower, upper = gammaincinv(mean**2 / variance, tails) * variance / mean
        else:
            mean, variance = mean / (1 + self.prior_mean), variance / (1 + self.prior_mean) ** 2
            rows = np.maximum(mean * (1 - mean) / variance - 1, 1)
            lower, upper = betaincinv(rows * mean, rows * (1 - mean), tails)
        return np.minimum(lower, self.means), np.maximum(upper, self.means)

    def __call__(self, level: float) -> tuple[float, float]:
        link, _ = LINKS[CONTRAST_SCALES[self.contrast]]
        lower, upper = self.of_arms(level)
        centre = link(self.means)
        with np.errstate(divide="ignore"):
            below, above = centre - link(lower), link(upper) - centre
        errors = np.sqrt(np.diag(self.covariance))
        correlation = self.covariance[0, 1] / errors.prod() if errors.all() else 0

        def combine(first: float, second: float) -> float:
            return np.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0))

        gap = centre[1] - centre[0]
        ends = np.array([gap - combine(below[1], above[0]), gap + combine(above[1], below[0])])
        lowest, highest = ends if self.contrast == "difference" else np.exp(ends)
        return float(lowest), float(highest)
