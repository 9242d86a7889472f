"""Partial pooling: let many small groups borrow from one another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from uuid import uuid4

import numpy as np
from scipy.special import softmax

from bci_helpers.core.blocks import Array
from bci_helpers.core.seeds import entropy
from bci_helpers.effect import Effect
from bci_helpers.result import summarise

MIN_GROUPS = 3
DRAWS = 4000
GRID = 400  # values of the spread between groups


def pool(
    effects: Mapping[Any, Effect],
    *,
    relative: bool = False,
    spread: float | None = None,
    seed: Any = None,
) -> dict[Any, Effect]:
    r"""Shrink the subgroups' effects towards one another, as far as the data warrant.

    The estimates are taken as normal, with the covariance of their draws, around true effects
    :math:`\tau_j \sim N(\mu, \sigma^2)`. Ratios are pooled on the log scale. The prior on
    :math:`\mu` is flat. This lowers the error on average, and an unusual group pays for that.

    Parameters
    ----------
    effects : mapping of label to Effect
        Three or more results of one call with ``by=``.
    relative : bool
        Pool each difference as a share of its group's control mean, taken as known. That suits
        counts and costs, where a group with little to prevent cannot gain much.
    spread : float, optional
        The scale of a half-normal prior on :math:`\sigma`. By default it is as wide as the
        estimates' own scatter and errors together, which leaves the data to decide.
    seed : int, optional
        By default a fixed one.

    Returns
    -------
    dict of Effect
        With joint draws. Their ``diagnostics`` hold the draws of the ``centre`` and the ``spread``,
        and the ``unpooled`` effect.

    Examples
    --------
    >>> by_segment = bci.estimate(policies, **roles, by="segment", seed=1)
    >>> bci.compare(bci.pool(by_segment, relative=True))
    """
    groups = list(effects.values()) if isinstance(effects, Mapping) else [effects]
    if len(groups) < MIN_GROUPS:
        raise ValueError(f"Pooling needs {MIN_GROUPS} or more groups to learn how groups differ.")
    if len({(each.joint, each.comparison) for each in groups}) > 1 or groups[0].joint is None:
        raise ValueError("Pool the subgroups of one call with by=, for one comparison of arms.")
    is_ratio = bool(groups[0].null)
    if is_ratio and relative:
        raise ValueError("relative=True is for differences: a ratio is relative already.")
    draws = np.array([each.posterior() for each in groups])
    unit = np.ones(len(groups))
    if is_ratio:
        draws = np.log(draws)
    elif relative:
        unit = np.array([each.arms["mean"].iloc[0] for each in groups])
        if unit.min() <= 0:
            raise ValueError("relative=True needs every group's control mean to be positive.")
    draws = draws / unit[:, None]
    if spread is None:
        spread = np.sqrt(draws.mean(axis=1).var() + np.median(draws.var(axis=1)))
    if not spread > 0:
        raise ValueError(f"The spread must be positive; got {spread}.")

    rng = np.random.default_rng(entropy(seed, "pool"))
    pooled, centre, sigma = sample_hierarchy(draws.mean(axis=1), np.cov(draws), spread, rng)
    pooled, joint = np.exp(pooled) if is_ratio else pooled * unit, uuid4().int
    return {
        label: replace(
            effect,
            **summarise(pooled[:, position].copy()),
            method=f"{effect.method}, partly pooled",
            kind="quasi-posterior",
            diagnostics={"centre": centre, "spread": sigma, "unpooled": effect},
            arm_summaries={},
            joint=joint,
            source=None,
        )
        for position, (label, effect) in enumerate(effects.items())
    }


def sample_hierarchy(
    estimates: Array, covariance: Array, prior_scale: float, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return exact draws of the groups' effects, of their mean μ and of their SD σ."""
    # Along the covariance's principal axes, the estimates' errors are independent.
    noise, axes = np.linalg.eigh(covariance)
    noise = noise.clip(noise.max() * 1e-12)
    rotated, ones = estimates @ axes, axes.sum(axis=0)

    # σ, on a grid, with μ integrated out.
    grid = 5 * prior_scale * (np.arange(GRID) + 0.5) / GRID
    precision = 1 / (noise + grid[:, None] ** 2)
    information = precision @ ones**2
    best_mean = precision @ (ones * rotated) / information
    misfit = np.sum(precision * (rotated - np.outer(best_mean, ones)) ** 2, axis=1)
    log_likelihood = (np.log(precision).sum(axis=1) - np.log(information) - misfit) / 2
    chosen = rng.choice(GRID, DRAWS, p=softmax(log_likelihood - (grid / prior_scale) ** 2 / 2))

    # Then μ given σ, and each effect given both.
    sigma = grid[chosen]
    mu = rng.normal(best_mean[chosen], information[chosen] ** -0.5)
    trust = sigma[:, None] ** 2 * precision[chosen]
    shrunk = trust * rotated + (1 - trust) * np.outer(mu, ones)
    return rng.normal(shrunk, np.sqrt(trust * noise)) @ axes.T, mu, sigma
