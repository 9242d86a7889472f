"""Priors on a regression's coefficients: the user's, and defaults for the rest.

The samplers work on θ = Rβ, the coefficients of the orthogonalised design Z = XR⁻¹. Default priors
are equal, independent normals on θ. They are therefore the same whatever the units, origin,
reference level or order of the columns, interactions and squares included.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from bci_helpers.core.blocks import Array
from bci_helpers.models.design import Design
from bci_helpers.models.problem import Problem

WIDE = 2.5  # prior SD of the centred intercept, and of Gaussian slopes, in SDs of the response
LINK_SLOPE = 1.5  # prior SD of the change in log odds or log rate per SD of a predictor
FAR_OUT = 3  # Tukey's fences lie this many interquartile ranges beyond the quartiles
DOMINANT = 1.5  # values beyond the fences dominate a column if they multiply its SD by this


@dataclass(frozen=True)
class Prior:
    """A PyMC distribution by name: as much of `bambi.Prior` as a default needs."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    dist: None = None


@dataclass(frozen=True, eq=False)
class NormalPrior:
    """The statement that ``root @ θ − centre`` is N(0, I)."""

    root: Array
    centre: Array

    def beside(self, other: "NormalPrior") -> "NormalPrior":
        """Append an independent prior on further parameters."""
        return NormalPrior(block_diag(self.root, other.root), np.append(self.centre, other.centre))


class PriorBuilder:
    """Reads ``priors=`` term by term. ``spread`` is from `typical_spread`, or the identity."""

    def __init__(
        self,
        design: Design,
        priors: dict[str, Any],
        triangle: Array,
        to_raw: Array,
        spread: Array,
        constant: Array,
        intercept_sd: float,
        slope_sd: float,
    ) -> None:
        self.priors, self.triangle, self.to_raw, self.spread = priors, triangle, to_raw, spread
        self.constant, self.intercept_sd, self.slope_sd = constant, intercept_sd, slope_sd
        self.has_intercept = "Intercept" in design.terms
        self.intercept_shift = 0.0
        self.is_default = np.ones(len(to_raw), bool)
        self.normal: list[NormalPrior] = []
        self.other: list[tuple[Array, Prior]] = []  # positions in β, and a prior that is not normal
        for name, term in design.terms.items():
            prior, positions = priors.get(name, priors.get("common")), np.asarray(term.positions)
            if prior is None or not positions.size:
                continue
            self.is_default[positions] = False
            prior = _subset(prior, name, term.width, term.kept)
            if normal := _as_normal(prior, name, to_raw[positions]):
                self.normal.append(normal)
            else:
                self.other.append((positions, prior))

    def default(self, level: float, slope_sd: float, columns: Any = slice(None)) -> NormalPrior:
        """Shrink the part of a linear predictor that ``columns`` make towards ``level``."""
        root = self.spread @ self.triangle[:, columns] @ self.to_raw[columns] / slope_sd
        if not self.has_intercept:
            return NormalPrior(root, level * self.spread @ self.constant / slope_sd)
        precision = np.any(root[:, 0]) / self.intercept_sd  # zero if the user gave its prior
        root[0] = self.spread[0] * precision
        return NormalPrior(root, np.append(level * precision, np.zeros(len(root) - 1)))

    def for_mean(self, level: float) -> NormalPrior:
        """Combine the user's normal priors with the default for the other coefficients."""
        level += self.intercept_shift
        parts = [self.default(level, self.slope_sd, self.is_default), *self.normal]
        return NormalPrior(
            np.vstack([part.root for part in parts]), np.hstack([part.centre for part in parts])
        )

    def chosen(self, name: str, to_raw: Array) -> NormalPrior | None:
        """Return the user's prior on the parameters that a family adds, if there is one."""
        if name not in self.priors:
            return None
        prior = _subset(self.priors[name], name, len(to_raw), slice(None))
        if normal := _as_normal(prior, name, to_raw):
            return normal
        raise ValueError(f"The prior on {name!r} must be Normal, with mu and sigma.")


def fences(values: Array) -> tuple[float, float]:
    """Return bounds that tame a column whose SD a few far-out values dominate, or else ±∞."""
    ordered = np.sort(values)
    if ordered[len(ordered) // 4] == ordered[-1 - len(ordered) // 4]:  # mostly one value, as zero
        ordered = np.unique(ordered)
    low, high = ordered[len(ordered) // 4], ordered[-1 - len(ordered) // 4]
    bounds = low - FAR_OUT * (high - low), high + FAR_OUT * (high - low)
    beyond = ordered[0] < bounds[0] or ordered[-1] > bounds[1]
    dominated = beyond and values.std() > DOMINANT * np.clip(values, *bounds).std()
    return bounds if dominated else (-np.inf, np.inf)


def typical_spread(problem: Problem, fitted: Any, to_raw: Array) -> Array:
    """Return the triangular factor of Z's mean squares, with far-out predictors pulled in.

    A prior per SD is too tight if a few rows make up that SD: the slope is learned from the others.
    The predictors are winsorised, not Z's columns, so that origins and reference levels still do
    not matter. A spline's columns are bounded already.
    """
    design, discrete, tamed = problem.design, problem.design.discrete, {}
    splines = " ".join(name for name in design.terms if "bs(" in name)
    for name in design.fixed_variables:
        if name in discrete or f"bs({name}," in splines:
            continue
        values = problem.data[name].to_numpy()
        if values.dtype == float and np.isfinite((bounds := fences(values[fitted]))[0]):
            tamed[name] = values.clip(*bounds)
    identity = np.eye(len(to_raw))
    if not tamed:
        return identity
    data = problem.data.copy(deep=False)
    for name, values in tamed.items():
        data[name] = values
    matrix = design.fixed(data)[fitted] @ to_raw
    floor = 1e-6 * identity  # keeps the prior proper for a column that only far-out rows use
    return np.linalg.cholesky(matrix.T @ matrix / len(matrix) + floor).T


def _as_normal(prior: Prior, name: str, to_raw: Array) -> NormalPrior | None:
    if prior.name != "Normal" or prior.dist is not None or not set(prior.args) <= {"mu", "sigma"}:
        return None
    sd = prior.args.get("sigma", np.ones(len(to_raw)))
    if (sd <= 0).any():
        raise ValueError(f"The prior on {name!r} needs a positive sigma.")
    return NormalPrior(to_raw / sd[:, None], prior.args.get("mu", 0) / sd)


def _subset(prior: Any, name: str, width: int, kept: Any) -> Prior:
    """Give a term's prior one value of each argument for each column that was kept."""
    if not hasattr(prior, "args"):
        raise TypeError(f"The prior on {name!r} must be a bambi.Prior, not {prior!r}.")
    args = {
        key: np.broadcast_to(np.asarray(value, float), width)[kept]
        for key, value in prior.args.items()
    }
    return Prior(prior.name, args, prior.dist)
