"""Means that are known by estimates and a covariance, and not by draws."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.core.question import take_contrast
from bci_helpers.core.intervals import ArmLimits, Wald
from bci_helpers.core.stabilise import Evidence


@dataclass(frozen=True, eq=False)
class Estimates:
    """Estimates of the means (subgroups × columns), and their covariance of each kind."""

    values: Array
    covariances: dict[str, Array]
    se: str
    evidence: Evidence
    clustered: bool

    def compare(self, contrast: str, group: int, column: int) -> dict[str, Any]:
        means = self.values[group, [0, column]]
        if contrast != "difference" and self.evidence.scale != "identity" and not means.all():
            raise ValueError(
                f"IPTW cannot give the {contrast.replace('_', ' ')}: one arm has no events, so the "
                "estimate is zero or infinite. Use a difference, or the default of estimate."
            )
        estimate = float(take_contrast(contrast, *means))
        # The delta method: the contrast's derivative in each arm's mean.
        slopes = {"difference": 1, "ratio": means, "odds_ratio": means * (1 - means)}[contrast]
        gradient = np.zeros(self.values.shape)
        gradient[group, [0, column]] = np.array([-1, 1]) / slopes
        gradient = gradient.ravel() * (1 if contrast == "difference" else estimate)
        if self.clustered:  # the usual allowance for having few clusters
            gradient *= np.sqrt(self.evidence.inflation[group])
        errors = {
            name: float(np.sqrt(np.abs(gradient @ covariance @ gradient)))
            for name, covariance in self.covariances.items()
        }
        variances, axes = np.linalg.eigh(self.covariances[self.se])
        limits: Any = Wald(estimate, errors[self.se], is_ratio=contrast != "difference")
        if self.se == "m_estimation" and self.evidence.scale == "identity" and limits.is_ratio:
            limits = replace(limits, freedom=self.evidence.freedom[group])
        elif self.se == "m_estimation":
            limits = self._limits(contrast, group, column)
        return {
            "mean": estimate,
            "sd": errors[self.se],
            "draws": None,
            "limits": limits,
            "influence": gradient @ axes * np.sqrt(variances.clip(0)),
            "diagnostics": {f"se_{name}": error for name, error in errors.items()},
        }

    def describe(self, group: int, column: int) -> dict[str, float]:
        limits = self._limits("difference", group, column)
        lower, upper = limits.of_arms(0.95)
        sd = np.sqrt(limits.covariance[1, 1])
        return {"mean": limits.means[1], "sd": sd, "lower": lower[1], "upper": upper[1]}

    def pool(self, runs: Sequence["Estimates"]) -> "Estimates":
        """Apply Rubin's rules."""
        values = np.array([each.values for each in runs])
        between = np.cov(values.reshape(len(values), -1).T) * (1 + 1 / len(values))
        covariances = {
            name: np.mean([each.covariances[name] for each in runs], axis=0) + between
            for name in self.covariances
        }
        return replace(self, values=values.mean(axis=0), covariances=covariances)

    def _limits(self, contrast: str, group: int, column: int) -> ArmLimits:
        evidence, pair = self.evidence, np.array([0, column])
        cells = group * self.values.shape[1] + pair
        return ArmLimits(
            contrast,
            evidence.scale,
            self.values[group, pair],
            # The sandwich falls short by about the square root of what the bootstrap does.
            self.covariances[self.se][np.ix_(cells, cells)] * evidence.inflation[group],
            evidence.surprise(1)[group, pair],
            evidence.surprise(2)[group, pair],
            evidence.freedom[group],
        )
