"""Sequential Monte Carlo for an exponential tilt: how far to step, and how to move particles."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from bci_helpers.core.blocks import Array
from bci_helpers.models.sampling import effective_size, resample

MEMORY = 0.7  # the kernel's a; the authors' 0.99 cannot renew the cloud after steps this long
LONGEST_STEP = 50.0  # in SDs of the moment


def next_step(moment: Array, share: float) -> tuple[float, bool]:
    """Return a step in λ, and whether it brings the weighted mean of the moment to zero.

    If getting there would leave less than ``share`` of the particles' effective size, the step is
    the longest that keeps that share.
    """
    scale = -np.sign(moment.mean()) * moment.std()
    if scale == 0:
        return 0.0, not moment.any()
    standard = moment / scale  # free of units, with a negative mean

    def mean_moment(step: float) -> float:
        return softmax(step * standard) @ standard

    def share_to_spare(step: float) -> float:
        return effective_size(softmax(step * standard)) / len(standard) - share

    longest = LONGEST_STEP
    if share_to_spare(longest) < 0:
        longest = brentq(share_to_spare, 0, longest)
    if mean_moment(longest) < 0:
        return longest / scale, False
    return brentq(mean_moment, 0, longest) / scale, True


def kernel_move(theta: Array, weights: Array, rng: np.random.Generator) -> Array:
    """Resample, then move θ to aθ + (1 − a)·mean + N(0, (1 − a²)·covariance)."""
    # Standardise, so that θ = mean + standard @ root and `standard` has unit weighted covariance.
    mean = weights @ theta
    root = np.linalg.qr((theta - mean) * np.sqrt(weights)[:, None], "r")
    root *= np.sign(np.diag(root))[:, None]
    standard = (theta - mean) @ np.linalg.pinv(root)

    # Move half as many particles as are needed, and mirror them.
    moved = MEMORY * standard[resample(weights, (len(theta) + 1) // 2, rng)]
    moved += np.sqrt(1 - MEMORY**2) * rng.standard_normal(moved.shape)
    moved = np.vstack([moved, -moved])[: len(theta)]

    # Restore the mean and covariance exactly, so that noise does not build up over the steps.
    moved -= moved.mean(axis=0)
    drift = np.linalg.cholesky(moved.T @ moved / len(moved)).T
    return mean + moved @ np.linalg.solve(drift, root)
