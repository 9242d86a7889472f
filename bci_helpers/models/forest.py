"""One Gibbs chain for a mean that is a smooth regression plus a sum of trees.

stochtree updates the trees. The other steps (the smooth coefficients, the residual and leaf
variances, and a probit's latent variables) are conjugate draws between its sweeps.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtr, ndtri

from bci_helpers.core.blocks import Array, import_quietly
from bci_helpers.learners.task import Task
from bci_helpers.models.bart_features import Ridge

if TYPE_CHECKING:
    import stochtree
else:
    stochtree = import_quietly("stochtree")

# The constants are heuristics, unless they cite a source.
TREES_PER_COLUMN, MIN_TREES, MAX_TREES = 4, 20, 50
GROW_SWEEPS = 2  # grow-from-root sweeps (He & Hahn, 2023), which start each chain near the fit
MIN_WARM_UP = 25
LOGIT_PER_PROBIT = 1.7  # the usual factor between the two links' coefficients
LEAF_SHARE = 0.5  # prior guess at the trees' variance, as a share of the smooth fit's residual
REMEMBERED_BLOCKS = 64  # of about 1 MB each, for all fits together


class Forests(stochtree.ForestContainer):
    """Stored draws of the trees, made picklable."""

    def __getstate__(self) -> tuple[int, str]:
        return self.num_trees, self.dump_json_string()

    def __setstate__(self, state: tuple[int, str]) -> None:
        super().__init__(state[0])
        self.load_from_json_string(state[1])


def as_dataset(ranks: Array) -> stochtree.Dataset:
    """Hand rows to stochtree."""
    dataset = stochtree.Dataset()
    dataset.add_covariates(ranks)
    return dataset


def predict_trees(forests: Forests, ranks: Array) -> Array:
    """Return each stored forest's prediction for a block of rows, as rows × draws (read-only).

    Walking the trees is slow, and a tilt asks about the same rows many times, so the latest
    blocks are remembered.
    """
    return _predict_block(forests, ranks.tobytes(), len(ranks))


@lru_cache(REMEMBERED_BLOCKS)
def _predict_block(forests: Forests, ranks: bytes, rows: int) -> Array:
    dataset = as_dataset(np.frombuffer(ranks).reshape(rows, -1).copy())
    predictions = forests.predict(dataset).reshape(rows, -1)
    predictions.flags.writeable = False
    return predictions


class Sampler:
    """What the chains share. The task's ``y`` is 0/1, or normal with variance σ² / ``weights``.

    The weights add up to the effective number of rows. ``ridge`` is a fit of the ``basis`` alone,
    which sets the priors and starts each chain.
    """

    def __init__(self, task: Task, ranks: Array, basis: Array, ridge: Ridge) -> None:
        self.task, self.basis = task, basis
        trees = int(np.clip(TREES_PER_COLUMN * ranks.shape[1], MIN_TREES, MAX_TREES))
        self.forests, self.dataset = Forests(trees), as_dataset(ranks)
        if np.ptp(task.weights):  # stochtree's weights multiply a row's variance
            self.dataset.add_variance_weights(1 / task.weights)
        unit = LOGIT_PER_PROBIT if task.scale == "logit" else 1
        self.start, self.variance = ridge.coefficients / unit, ridge.variance
        # Along these axes the coefficients' prior is N(0, I) and their likelihood is diagonal.
        prior_sd = ridge.precision**-0.5 / unit
        gram = (basis.T * task.weights) @ basis * np.outer(prior_sd, prior_sd)
        information, self.rotation = np.linalg.eigh(gram)
        self.information, self.axes = np.maximum(information, 0), prior_sd[:, None] * self.rotation

    def chain(self, draws: int, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
        """Add draws to ``forests``, yielding each one's smooth coefficients and fitted values."""
        y, weights, binary = self.task.y, self.task.weights, self.task.scale == "logit"
        (rows, width), variance = self.task.columns.shape, self.variance
        count, warm_up = self.forests.num_trees, max(MIN_WARM_UP, draws // 2)
        typical_leaf = LEAF_SHARE * variance / count
        noise = stochtree.GlobalModelConfig(variance)
        prior = stochtree.ForestModelConfig(
            num_trees=count,
            num_features=width,
            num_observations=rows,
            feature_types=np.zeros(width, int),
            variable_weights=np.full(width, 1 / width),
            leaf_model_scale=typical_leaf,
            min_samples_leaf=min(5, max(1, rows // 4)),  # stochtree fails if the root cannot split
            max_depth=10,
        )
        forest = stochtree.Forest(count)
        sampler = stochtree.ForestSampler(self.dataset, noise, prior)
        residual, stream = stochtree.Residual(np.zeros(rows)), stochtree.RNG(rng.integers(2**31))
        leaf_model = stochtree.LeafVarianceModel()  # draws from IG((a + leaves)/2, (b + squares)/2)
        sampler.prepare_for_sampler(self.dataset, residual, forest, 0, np.zeros(1))
        target, smooth, trees = y, self.basis @ self.start, np.zeros(rows)

        for sweep in range(-warm_up, draws):
            if binary:
                target = _latent(smooth + trees, y, rng)
            residual.update_data(target - smooth - trees)
            sampler.sample_one_iteration(
                *(self.forests, forest, self.dataset, residual, stream, noise, prior),
                keep_forest=sweep >= 0,
                gfr=sweep < GROW_SWEEPS - warm_up,
            )
            trees = target - smooth - residual.get_residual().ravel()

            coefficients = self._draw_coefficients(target - trees, variance, rng)
            smooth = self.basis @ coefficients

            # Scaled inverse chi-squared priors, each worth three observations.
            if not binary:
                squares = weights @ (target - smooth - trees) ** 2
                variance = (3 * self.variance + squares) / rng.chisquare(3 + weights.sum())
                noise.update_global_error_variance(float(variance))
            leaf = leaf_model.sample_one_iteration(forest, stream, 3, 3 * typical_leaf)
            prior.update_leaf_model_scale(leaf)
            if sweep >= 0:
                yield coefficients, smooth + trees

    def _draw_coefficients(self, y: Array, variance: float, rng: np.random.Generator) -> Array:
        """Draw from the normal posterior of a regression of ``y`` on the basis."""
        precision = 1 + self.information / variance
        gradient = (self.task.weights * y) @ self.basis @ self.axes / variance
        # Rotating the noise makes the draw the same whichever eigenvectors were found.
        noise = rng.standard_normal(len(gradient)) @ self.rotation
        return self.axes @ (gradient / precision + noise / np.sqrt(precision))


def _latent(eta: Array, y: Array, rng: np.random.Generator) -> Array:
    """Draw N(η, 1), truncated to the side of zero that y shows (Albert & Chib, 1993)."""
    side = 2 * y - 1
    tail = np.maximum((1 - rng.random(len(y))) * ndtr(side * eta), 1e-300)
    return eta - side * ndtri(tail)
