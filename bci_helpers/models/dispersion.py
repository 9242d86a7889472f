"""A dispersion's posterior as a curve in one dimension, and how the coefficients respond to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax

from bci_helpers.core.blocks import Array
from bci_helpers.models.glm import GLM

ROUNDS = 4  # of alternating between the coefficients' mode and the dispersions' curves
SETTLED = 0.02  # a change in log dispersion too small to need another round
GRID = 100
MAX_MOVE, MAX_RATIO = 3, 4  # in SDs of θ and multiples of precision: how far to extrapolate

# Log densities of a dispersion, up to a constant, by PyMC's names for them and their arguments.
DENSITIES: dict[tuple[str, ...], Callable[..., Array]] = {
    ("Exponential", "lam"): lambda s, lam: -lam * s,
    ("Exponential", "scale"): lambda s, scale: -s / scale,
    ("HalfNormal", "sigma"): lambda s, sigma: -((s / sigma) ** 2) / 2,
    ("HalfCauchy", "beta"): lambda s, beta: -np.log1p((s / beta) ** 2),
    ("HalfStudentT", "nu", "sigma"): (
        lambda s, nu, sigma: -(nu + 1) / 2 * np.log1p((s / sigma) ** 2 / nu)
    ),
    ("Gamma", "alpha", "beta"): lambda s, alpha, beta: (alpha - 1) * np.log(s) - beta * s,
    ("InverseGamma", "alpha", "beta"): lambda s, alpha, beta: -(alpha + 1) * np.log(s) - beta / s,
    ("LogNormal", "mu", "sigma"): (
        lambda s, mu, sigma: -np.log(s) - ((np.log(s) - mu) / sigma) ** 2 / 2
    ),
}


def prior_density(prior: Any) -> Any:
    """Return the log density of a dispersion's logarithm, or None for a prior not listed above."""
    density = None if prior.dist else DENSITIES.get((prior.name, *sorted(prior.args)))
    if density is None or any(hasattr(value, "args") for value in prior.args.values()):
        return None
    return lambda log_value: density(np.exp(log_value), **prior.args) + log_value


@dataclass(frozen=True, eq=False)
class Curve:
    """A distribution in one dimension, as a histogram with equal bins."""

    edges: Array
    mass: Array

    @classmethod
    def of(cls, log_density: Callable[[Array], Array], near: float, points: int) -> "Curve":
        """Tabulate a density on a grid that zooms in on its mass."""
        grid = near + np.linspace(-25, 25, points)
        for _ in range(2):
            height = log_density(grid)
            inside = np.flatnonzero(height > height.max() - 30)
            ends = np.clip([inside[0] - 1, inside[-1] + 1], 0, points - 1)
            grid = np.linspace(grid[ends[0]], grid[ends[1]], points)
        return cls(grid, softmax(log_density((grid[1:] + grid[:-1]) / 2)))

    def quantile(self, share: Any) -> Array:
        return np.interp(share, np.append(0, np.cumsum(self.mass)), self.edges)

    def log_density(self, values: Array) -> Array:
        return np.log(self.mass[np.searchsorted(self.edges[1:-1], values)])

    def mixed(self, values: Array, weights: Array, trust: float) -> "Curve":
        """Move part of the way towards the histogram of some weighted draws."""
        seen = np.histogram(values, self.edges, weights=weights)[0]
        return Curve(self.edges, (1 - trust) * self.mass + trust * seen / seen.sum())


class Approximation:
    """The posterior, roughly: a curve for each log dispersion and, given those, a normal for θ.

    That normal is ``mode + root @ u``. At the central dispersions u is N(0, I). Other values scale
    each part's share of the gradient and of the information, which moves and stretches u.
    """

    def __init__(self, model: GLM) -> None:
        self.model, self.dispersions = model, model.first_dispersions()
        self.free = [number for number, part in enumerate(model.parts) if part.is_free]
        self.curves: dict[int, Curve] = {}
        start = None
        for remaining in reversed(range(ROUNDS)):
            self.mode, hessian = model.mode(self.dispersions, start)
            self.root = np.linalg.cholesky(np.linalg.inv(hessian))
            if not self.free:
                break
            self._measure_responses()
            medians = self.dispersions.copy()
            for number in self.free:
                near = np.log(model.first_dispersions()[number])
                self.curves[number] = Curve.of(partial(self._log_marginal, number), near, GRID)
                medians[number] = np.exp(self.curves[number].quantile(0.5))
            if not remaining or np.abs(np.log(medians / self.dispersions)).max() < SETTLED:
                break
            self.dispersions, start = medians, self.mode

    def draw(self, noise: Array, rng: np.random.Generator) -> tuple[Array, list[Any], Array]:
        """Turn standard noise into draws of θ and the dispersions, with the log density it adds."""
        dispersions, log_density = list(self.dispersions), np.zeros(len(noise))
        if not self.free:
            return self.mode + noise @ self.root.T, dispersions, log_density
        for number, curve in self.curves.items():
            log_value = curve.quantile(rng.random(len(noise)))
            dispersions[number] = np.exp(log_value)
            log_density += curve.log_density(log_value)
        pull, precision = self._respond({number: dispersions[number] for number in self.free})
        moved = pull / precision + noise @ self.axes / np.sqrt(precision)
        theta = self.mode + moved @ (self.root @ self.axes).T
        return theta, dispersions, log_density + np.log(precision).sum(axis=1) / 2

    def _ratio(self, number: int, values: Array) -> Array:
        """Return a part's precision at these dispersions, as a multiple of its central one."""
        precision = partial(self.model.family.precision, self.model.parts[number].rows)
        return precision(values) / precision(self.dispersions[number])

    def _respond(self, dispersions: dict[int, Array]) -> tuple[Array, Array]:
        """Return the log posterior's gradient and curvature along each axis, as draws × axes."""
        ratios = np.column_stack([self._ratio(*each) for each in dispersions.items()])
        trusted = np.minimum(ratios, MAX_RATIO)
        pull = (trusted - 1) @ np.array([self.gradients[number] for number in dispersions])
        change = (ratios - 1) @ np.array([self.informations[number] for number in dispersions])
        # No axis can lose a greater share of its information than the part that loses most.
        precision = np.maximum(1 + change, np.minimum(ratios.min(axis=1, keepdims=True), 1))
        return np.clip(pull, -MAX_MOVE * precision, MAX_MOVE * precision), precision

    def _measure_responses(self) -> None:
        """Find each part's gradient and information per unit of its precision ratio."""
        gradients, informations = {}, {}
        for number in self.free:
            rows, centre = self.model.parts[number].rows, self.dispersions[number]
            others = centre * np.exp(np.linspace(-30, 1, 200))
            other = others[np.abs(self._ratio(number, others) - 0.7).argmin()]
            step = self._ratio(number, other) - 1
            before = self.model.family.derivatives(rows, self.mode, centre)
            after = self.model.family.derivatives(rows, self.mode, other)
            gradients[number] = (after[0] - before[0]) @ self.root / step
            informations[number] = self.root.T @ (after[1] - before[1]) @ self.root / step
        # Axes along which every part's information is diagonal, as nearly as one rotation allows.
        blend = sum((number + 1) * each for number, each in informations.items())
        self.axes = np.linalg.eigh(blend)[1]
        self.gradients = {number: each @ self.axes for number, each in gradients.items()}
        self.informations = {
            number: (each @ self.axes * self.axes).sum(axis=0)
            for number, each in informations.items()
        }

    def _log_marginal(self, number: int, log_value: Array) -> Array:
        """Integrate θ out of one dispersion's posterior, by Laplace's method."""
        part, value = self.model.parts[number], np.exp(log_value)
        pull, precision = self._respond({number: value})
        gain = (pull**2 / precision - np.log(precision)) / 2
        at_mode = self.model.family.log_likelihood(part.rows, self.mode[:, None], value)
        return at_mode + prior_density(part.prior)(log_value) + gain.sum(axis=1)
