"""Families for a response with several levels, coded 0, 1, 2 and so on."""

from typing import Any

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.core.links import expit, log_softmax, softplus
from bci_helpers.models.families.base import Family
from bci_helpers.models.priors import LINK_SLOPE, NormalPrior, PriorBuilder
from bci_helpers.models.rows import Rows


class Ordinal(Family):
    """P(Y > k) = expit(η − cut k). θ ends with the logs of the gaps between the centred cuts."""

    link, extra = "logit", "log_gap"

    def log_likelihood(self, rows: Rows, theta: Array, dispersion: Any) -> Array:
        width = rows.matrix.shape[1]
        lower, upper = _bounds(theta[width:])

        # expit(a) − expit(b) = expit(a) × expit(−b) × (1 − exp(b − a)), which never cancels.
        def block(part: Rows) -> Array:
            eta, level = part.matrix @ theta[:width], part.y.astype(int)
            return part.weights @ (softplus(lower[level] - eta) + softplus(eta - upper[level]))

        counts = np.bincount(rows.y.astype(int), rows.weights)
        return counts @ np.log(-np.expm1(lower - upper)) - rows.total(block, theta.shape[1])

    def score(self, rows: Rows, theta: Array, dispersion: Any) -> Array:
        width, level = rows.matrix.shape[1], rows.y.astype(int)
        (lower, upper), eta = _bounds(theta[width:]), rows.matrix @ theta[:width]
        below, above = expit(lower[level] - eta), expit(eta - upper[level])
        members = (level == np.arange(len(lower))[:, None]) * rows.weights
        by_cut = members[:-1] @ above - members[1:] @ below
        gaps = np.exp(theta[width:])
        by_gap = _to_cuts(len(gaps)).T @ by_cut + members[1:-1].sum(1)[:, None] / np.expm1(gaps)
        return np.vstack([rows.project(below - above), gaps * by_gap])

    def pymc_logp(self, rows: Rows, eta: Any, extra: Any, dispersion: Any) -> Any:
        import pymc as pm

        cuts = pm.math.dot(_to_cuts(int(rows.y.max()) - 1), pm.math.exp(extra))
        return pm.logp(pm.OrderedLogistic.dist(eta, cuts), rows.y.astype(int))

    def level(self, rows: Rows) -> float:
        above = np.array([rows.average(rows.y > cut) for cut in range(int(rows.y.max()))])
        return np.log(above / (1 - above)).mean()

    def normal_prior(self, rows: Rows, builder: PriorBuilder) -> NormalPrior:
        if not builder.has_intercept:
            raise ValueError("An ordinal model needs its intercept, which places the thresholds.")
        each = np.eye(int(rows.y.max()) - 1)
        typical = np.log(4 / (len(each) + 2))  # about the gap between equally common levels
        gaps = NormalPrior(each / LINK_SLOPE, np.full(len(each), typical / LINK_SLOPE))
        return builder.for_mean(self.level(rows)).beside(builder.chosen("log_gap", each) or gaps)


def cuts_from(log_gaps: Array) -> Array:
    """Turn log gaps × draws into cuts × draws, which average zero."""
    return _to_cuts(len(log_gaps)) @ np.exp(log_gaps)


def _to_cuts(gaps: int) -> Array:
    running_sum = np.tri(gaps + 1, gaps, -1)
    return running_sum - running_sum.mean(axis=0)


def _bounds(log_gaps: Array) -> tuple[Array, Array]:
    """Return the cuts below and above each level."""
    cuts, far = cuts_from(log_gaps), np.full((1, log_gaps.shape[1]), np.inf)
    return np.vstack([-far, cuts]), np.vstack([cuts, far])


class Categorical(Family):
    """A multinomial logit. θ holds, level after level, the log odds against the first level."""

    link = "softmax"

    def log_likelihood(self, rows: Rows, theta: Array, dispersion: Any) -> Array:
        by_level = theta.reshape(-1, rows.matrix.shape[1], theta.shape[1])

        def normaliser(part: Rows) -> Array:
            return part.weights @ np.log1p(np.exp(part.matrix @ by_level).sum(axis=0))

        observed = (_indicators(rows, len(by_level)) * rows.weights) @ rows.matrix
        return observed.ravel() @ theta - rows.total(normaliser, len(by_level) * theta.shape[1])

    def score(self, rows: Rows, theta: Array, dispersion: Any) -> Array:
        eta = rows.matrix @ theta.reshape(-1, rows.matrix.shape[1], theta.shape[1])
        fitted = np.exp(log_softmax(eta)[1:])
        residual = _indicators(rows, len(eta))[..., None] - fitted
        return rows.project(residual).reshape(theta.shape)

    def pymc_logp(self, rows: Rows, eta: Any, extra: Any, dispersion: Any) -> Any:
        import pymc as pm

        others = pm.math.dot(rows.matrix, extra.reshape((-1, rows.matrix.shape[1])).T)
        logits = pm.math.concatenate([np.zeros((len(rows.y), 1)), eta[:, None], others], axis=1)
        return pm.logp(pm.Categorical.dist(logit_p=logits), rows.y.astype(int))

    def level(self, rows: Rows) -> float:
        return 0.0

    def normal_prior(self, rows: Rows, builder: PriorBuilder) -> NormalPrior:
        """Correlate the contrasts by one half, so that every pair of levels has the same prior."""
        if builder.design.groups or builder.other:
            raise ValueError(
                "A categorical model takes no group-level terms, and only normal priors. List the "
                "column plainly, or fit the model in Bambi and use from_bambi."
            )
        counts = np.bincount(rows.y.astype(int), rows.weights)
        each = [builder.for_mean(np.log(count / counts[0])) for count in counts[1:]]
        mixing = np.linalg.inv(np.linalg.cholesky((1 + np.eye(len(each))) / 2))
        centres = mixing @ np.array([prior.centre for prior in each])
        return NormalPrior(np.kron(mixing, each[0].root), centres.ravel())


def _indicators(rows: Rows, contrasts: int) -> Array:
    return rows.y == np.arange(1, contrasts + 1)[:, None]
