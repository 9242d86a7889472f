"""One statement of a generalised linear model and its priors, which both samplers read.

The samplers work on θ = Rβ, the coefficients of the orthogonalised design Z = XR⁻¹. Default priors
are equal, independent normals on θ. They are therefore the same whatever the units, origin,
reference level or order of the columns, interactions and squares included.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.errors import choose
from bci_helpers.models.design import Design, invert
from bci_helpers.models.families import FAMILIES
from bci_helpers.models.newton import minimise

WIDE = 2.5  # prior SD of the centred intercept, and of Gaussian slopes, in SDs of the response
LINK_SLOPE = 1.5  # prior SD of the change in log odds or log rate per SD of a predictor


@dataclass(frozen=True)
class Prior:
    """A PyMC distribution by name: as much of `bambi.Prior` as a default needs."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    dist: None = None


@dataclass(frozen=True, eq=False)
class GLM:
    """A likelihood and its priors; the normal ones say that ``root @ θ − centre`` is N(0, I)."""

    family: str
    matrix: Array  # Z
    y: Array
    exposure: Array
    to_raw: Array  # R⁻¹
    root: Array
    centre: Array
    other_priors: list[tuple[Array, Any]]  # positions in β, and a prior that is not normal
    dispersion: Any  # a prior, a fixed number, or None
    groups: list[tuple[Any, Any]]  # a group-level term and its prior

    def mode(self) -> tuple[Array, Array]:
        """Return the mode and curvature of θ's posterior under the normal priors alone.

        A Gaussian model's σ is taken to be the response's SD, which is enough to start NUTS.
        """
        sigma = self.y.std() if self.family == "gaussian" else 1.0
        family = FAMILIES[self.family]
        level = family.apply_link(self.y.sum() / self.exposure.sum())
        theta, hessian = minimise(
            self.matrix,
            family.cumulant,
            self.exposure[None] / sigma**2,
            self.y @ self.matrix / sigma**2 + self.centre @ self.root,
            self.root.T @ self.root,
            start=level * self.matrix.mean(axis=0),
        )
        return theta[0], hessian[0]


def specify(
    design: Design,
    matrix: Array,
    triangle: Array,
    y: Array,
    exposure: Array,
    family: str,
    priors: dict[str, Any],
) -> GLM:
    """Combine the user's priors on raw coefficients with defaults for the rest."""
    dispersion = FAMILIES[family].dispersion
    names = [*design.common, *design.group, *filter(None, [dispersion]), "common", "group_specific"]
    for name in priors:
        choose(name, names, "name in priors:")
    to_raw = invert(triangle)
    matrix = matrix @ to_raw
    unit = y.std() if family == "gaussian" else 1.0
    slope_sd = WIDE * unit if family == "gaussian" else LINK_SLOPE

    roots, centres, other_priors = [], [], []
    default = np.ones(len(design.keep), bool)
    first = 0
    for name, term in design.common.items():
        width = len(term.labels)
        inside = np.flatnonzero((design.keep >= first) & (design.keep < first + width))
        prior = priors.get(name, priors.get("common"))
        if prior is not None and inside.size:
            default[inside] = False
            prior = _subset(prior, name, width, design.keep[inside] - first)
            if prior.name == "Normal" and prior.dist is None and set(prior.args) <= {"mu", "sigma"}:
                sd = prior.args.get("sigma", np.ones(inside.size))
                if (sd <= 0).any():
                    raise ValueError(f"The prior on {name!r} needs a positive sigma.")
                roots.append(to_raw[inside] / sd[:, None])
                centres.append(prior.args.get("mu", 0) / sd)
            else:
                other_priors.append((inside, prior))
        first += width

    # The part of the linear predictor that the default coefficients make, in Z's coordinates.
    root = triangle[:, default] @ to_raw[default] / slope_sd
    level = FAMILIES[family].apply_link(y.sum() / exposure.sum())
    centre = level * matrix.mean(axis=0) / slope_sd
    if "Intercept" in design.common:
        precision = default[0] / (WIDE * unit)
        root[0], centre[:] = 0, 0
        root[0, 0], centre[0] = precision, level * precision

    def group_prior(term: Any) -> Any:
        spread = Prior("HalfNormal", {"sigma": slope_sd / (np.std(term.expr.data) or 1.0)})
        fallback = priors.get("group_specific", Prior("Normal", {"mu": 0, "sigma": spread}))
        return priors.get(term.name, fallback)

    default_dispersion = {
        "sigma": Prior("Exponential", {"lam": 1 / unit}),
        "alpha": Prior("InverseGamma", {"alpha": 0.4, "beta": 0.3}),
    }
    return GLM(
        family,
        matrix,
        y,
        exposure,
        to_raw,
        np.vstack([root, *roots]),
        np.concatenate([centre, *centres]),
        other_priors,
        dispersion and priors.get(dispersion, default_dispersion[dispersion]),
        [(term, group_prior(term)) for term in design.group.values()],
    )


def _subset(prior: Any, name: str, width: int, positions: Array) -> Prior:
    """Give a term's prior one value of each argument for each column that was kept."""
    if not hasattr(prior, "args"):
        raise TypeError(f"The prior on {name!r} must be a bambi.Prior, not {prior!r}.")
    args = {
        key: np.broadcast_to(np.asarray(value, float), width)[positions]
        for key, value in prior.args.items()
    }
    return Prior(prior.name, args, prior.dist)
