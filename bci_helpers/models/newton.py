"""Newton's method for many weighted, penalised regressions at once, or for one posterior."""

from collections.abc import Callable

import numpy as np

from bci_helpers.core.blocks import Array, stack_blocks
from bci_helpers.models.families.links import Cumulant

TOLERANCE = 1e-9  # on the squared Newton decrement, which is in units of log likelihood
JITTER = 1e-8  # keeps a Hessian invertible where the data say nothing


def minimise(
    matrix: Array,
    cumulant: Cumulant,
    weights: Array,
    target: Array,
    precision: Array,
    start: Array,
    iterations: int = 60,
    near: Array | None = None,
) -> tuple[Array, Array]:
    """Minimise ``Σᵢ wᵢ b(zᵢ·θ) − target·θ + θ·precision·θ / 2`` for each row of ``weights``.

    A generalised linear model has ``target = Σᵢ wᵢ yᵢ zᵢ`` (plus the prior's pull), and so does
    a covariate-balancing problem, with another target. ``near`` is the Hessian of a similar
    problem; each problem reuses it, which saves most of the work, until its progress slows.

    Returns
    -------
    theta, hessian
        Problems × coefficients, and problems × coefficients × coefficients.
    """

    def evaluate(theta: Array) -> tuple[Array, Array, Array]:
        value, slope, curvature = cumulant(theta @ matrix.T)
        pull = theta @ precision
        loss = np.vecdot(weights, value) + np.vecdot(pull / 2 - target, theta)
        return loss, (weights * slope) @ matrix + pull - target, weights * curvature

    def hessians(curvature: Array) -> Array:
        def block(part: slice) -> Array:
            return (matrix.T * curvature[part, None, :]) @ matrix + precision

        return stack_blocks(block, len(curvature), matrix.size)

    count, jitter = len(weights), JITTER * np.eye(len(start))
    theta, hessian = (
        np.tile(start, (count, 1)),
        np.tile(jitter if near is None else near, (count, 1, 1)),
    )
    stale, done, last = np.full(count, near is None), np.zeros(count, bool), np.inf
    with np.errstate(over="ignore", invalid="ignore"):
        loss, gradient, curvature = evaluate(theta)
        for _ in range(iterations):
            if stale.any():
                hessian[stale] = hessians(curvature[stale])
            step = np.linalg.solve(hessian + jitter, gradient[..., None])[..., 0]
            step[done] = 0
            decrement = np.vecdot(step, gradient)
            done = decrement < TOLERANCE
            if done.all():
                return theta - step, hessian
            stale, last = ~done & ((near is None) | (decrement > last / 10)), decrement
            ceiling = np.where(done, np.inf, loss + 1e-12 * np.abs(loss))
            for _ in range(50):
                trial = evaluate(theta - step)
                if (improved := trial[0] <= ceiling).all():
                    break
                step[~improved] /= 2
            theta, (loss, gradient, curvature) = theta - step, trial
    return theta, hessian


def maximise(
    height: Callable[[Array], float],
    derivatives: Callable[[Array], tuple[Array, Array]],
    start: Array,
    iterations: int = 100,
) -> tuple[Array, Array]:
    """Climb one smooth function, given its gradient and minus its Hessian.

    Returns
    -------
    theta, curvature
        The maximum, and minus the Hessian there, made positive definite if it is not.
    """
    theta, current = start, height(start)
    for _ in range(iterations):
        gradient, curvature = derivatives(theta)
        try:
            np.linalg.cholesky(curvature)
        except np.linalg.LinAlgError:  # not concave here: flip the axes that bend upwards
            bends, axes = np.linalg.eigh(curvature)
            curvature = axes * (np.abs(bends) + JITTER * np.abs(bends).max()) @ axes.T
        step = np.linalg.solve(curvature, gradient)
        if step @ gradient < TOLERANCE:
            return theta + step, curvature
        for _ in range(50):
            if (trial := height(theta + step)) >= current - 1e-12 * abs(current):
                break
            step /= 2
        theta, current = theta + step, trial
    return theta, curvature
