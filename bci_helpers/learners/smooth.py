"""A smooth surface in a few chosen columns, which has far less to learn than one in them all."""

from dataclasses import dataclass

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.learners.basis import AdditiveBasis
from bci_helpers.learners.process import Bumps
from bci_helpers.learners.splines import SPLINE_CELLS, Surface
from bci_helpers.models.screening import fit_additive

BUMPS = 30


@dataclass(frozen=True, eq=False)
class Smooth:
    """A ridge regression on a curve in each column, and a Gaussian process in all of them."""

    used: Array
    basis: Surface
    coefficients: Array
    covariance: Array

    @classmethod
    def fit(cls, columns: Array, used: Array, y: Array, weights: Array) -> "Smooth":
        """Fit ``y``, which should be of order 1, from the columns at the positions ``used``."""
        chosen, every = columns[:, used].astype(float), np.arange(len(used))
        curves = AdditiveBasis.learn(chosen, SPLINE_CELLS)
        bumps = Bumps(chosen, np.ones(len(used)), BUMPS)
        basis = Surface(every, curves, [], bumps, others=every[:0])
        matrix = basis(chosen)
        coefficients, precision, noise = fit_additive(matrix, basis.groups, y, False, weights)
        information = (matrix.T * weights) @ matrix / noise + np.diag(precision)
        return cls(used, basis, coefficients, np.linalg.inv(information))

    def predict(self, columns: Array) -> tuple[Array, Array]:
        """Return each row's posterior mean and variance."""
        matrix = self.basis(columns[:, self.used])
        return matrix @ self.coefficients, np.vecdot(matrix @ self.covariance, matrix)
