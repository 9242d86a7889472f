"""A low-rank Gaussian process, written as basis columns for a ridge regression (Nyström)."""

import numpy as np
from scipy.spatial.distance import cdist

from bci_helpers.core.blocks import Array
from bci_helpers.learners.columns import rounded
from bci_helpers.learners.ridge import inverted, lower_root
from bci_helpers.learners.task import spread_sample

LENGTH_SCALE = 2.0  # in SDs of the stretched columns together: a surface with one or two bends
MIN_STRETCH = 0.3  # of the greatest; many irrelevant columns would add up to a blur
ROWS_PER_CENTRE = 5  # a heuristic: enough that a saved model gives away no row's covariates


class Bumps:
    """Matérn-3/2 bumps, mixed so that a ridge penalty on them is the process's prior."""

    def __init__(self, columns: Array, relevance: Array, count: int) -> None:
        # Each column gets a length scale of its own, shorter the more that it matters.
        stretch = relevance**0.25 + 1e-12
        self.used = np.flatnonzero(stretch >= MIN_STRETCH * stretch.max())
        self.stretch = stretch[self.used] / np.linalg.norm(stretch[self.used]) / LENGTH_SCALE
        sample = columns[spread_sample(np.arange(len(columns)), 20 * count)]
        points = sample[:, self.used] * self.stretch
        distances = cdist(_far_apart(points, count), points, "sqeuclidean")
        nearest = np.argsort(rounded(distances), kind="stable")[:, :ROWS_PER_CENTRE]
        self.centres = points[nearest].mean(axis=1)
        self.mixing = inverted(lower_root(matern(self.centres, self.centres), 1e-6)).T

    def __call__(self, columns: Array) -> Array:
        return matern(columns[:, self.used] * self.stretch, self.centres) @ self.mixing


def matern(points: Array, centres: Array) -> Array:
    """Return points × centres of the Matérn-3/2 correlation."""
    squares = points @ (-6 * centres.T)
    squares += 3 * np.vecdot(points, points)[:, None]
    squares += 3 * np.vecdot(centres, centres)
    distance = np.sqrt(np.abs(squares, out=squares), out=squares)  # times √3
    decay = np.exp(-distance)
    decay *= np.add(distance, 1, out=distance)
    return decay


def _far_apart(points: Array, count: int) -> Array:
    """Choose up to ``count`` distinct points, each the farthest from those before it."""
    squares = np.vecdot(points, points)
    chosen, gap = [int(squares.argmin())], np.full(len(points), np.inf)
    while len(chosen) < count:
        gap = np.minimum(gap, squares + squares[chosen[-1]] - 2 * (points @ points[chosen[-1]]))
        if gap.max() < 1e-6:
            break
        chosen.append(int(gap.argmax()))
    return points[chosen]
