"""Partial pooling: let many small groups borrow from one another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from scipy.special import ndtri, softmax

from bci_helpers.core.blocks import Array
from bci_helpers.core.links import LINKS
from bci_helpers.core.question import CONTRASTS, link_slope
from bci_helpers.core.sample import entropy
from bci_helpers.effect import Effect, Effects
from bci_helpers.result import summarise

MIN_GROUPS = 3
DRAWS = 4000
GRID = 400  # values of the spread between groups
TRUSTED_EVENTS = 30  # a heuristic: with so many, a group's own variance counts as the usual does
ITERATIONS = 6  # of penalised quasi-likelihood, after which the ratios have settled


def pool(
    effects: Mapping[Any, Effect],
    *,
    relative: bool = False,
    spread: float | None = None,
    seed: Any = None,
) -> Effects:
    r"""Shrink the subgroups' effects towards one another, as far as the data warrant.

    The estimates are taken as normal, with the correlations of their draws, around true effects
    :math:`\tau_j \sim N(\mu, \sigma^2)`. Ratios are pooled on the log scale. The prior on
    :math:`\mu` is flat. This lowers the error on average, and an unusual group pays for that.

    Each group enters without its own Jeffreys prior, which would otherwise be counted once for
    every group. A group with few events has its variance judged from all of the groups, since its
    own would give most weight to those that happened to have fewest.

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
    Effects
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
    if (
        len({(x.joint, x.comparison, x.outcome, str(x.subset).split(" = ")[0]) for x in groups}) > 1
        or groups[0].joint is None
    ):
        raise ValueError(
            "Pool the subgroups of one call with by=, for one factor, outcome and comparison "
            "of arms."
        )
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
        spread = np.sqrt(np.median(draws, axis=1).var() + np.median(draws.var(axis=1)))
    if not spread > 0:
        raise ValueError(f"The spread must be positive; got {spread}.")
    rng = np.random.default_rng(entropy(seed, "pool"))
    # Normal scores, so that the far tails of small groups cannot decide the correlations.
    correlation = np.corrcoef(ndtri((draws.argsort().argsort() + 0.5) / draws.shape[1]))
    pooled, likelihoods = draws.T, _likelihoods(groups)
    for _ in range(ITERATIONS if likelihoods and is_ratio else 1):
        estimates, errors = draws.mean(axis=1), draws.std(axis=1)
        if likelihoods:
            estimates, errors = likelihoods.near(pooled.mean(axis=0)) / unit
        covariance = correlation * np.outer(errors, errors)
        pooled, centre, sigma = sample_hierarchy(estimates, covariance, spread, rng)
    pooled, joint = np.exp(pooled) if is_ratio else pooled * unit, uuid4().hex
    results = {
        label: replace(
            effect,
            **summarise(pooled[:, position].copy()),
            method=f"{effect.method}, partly pooled",
            kind="quasi-posterior",
            diagnostics={"centre": centre, "spread": sigma, "unpooled": effect},
            arm_summaries={},
            joint=joint,
            likelihood=None,
            prior_shift=(0.0, 0.0),
            source=None,
        )
        for position, (label, effect) in enumerate(effects.items())
    }
    return Effects(results, getattr(effects, "names", ()), getattr(effects, "left_out", None))


class Likelihoods(NamedTuple):
    """What the groups' rows say without any prior. Arrays are (control, treated) × groups."""

    link: str  # of the contrast
    scale: str  # of the outcome
    means: Array
    rows: Array  # effective
    dispersion: Array  # each group's variance, over that of independent rows or events

    def variance(self, means: Array) -> Array:
        """Return the variance of each group's contrast at these means, but for the dispersion."""
        if self.link == "identity":
            return np.sum(1 / self.rows, axis=0)
        return np.sum(
            link_slope(self.link, means) ** 2 / link_slope(self.scale, means) / self.rows, axis=0
        )

    def near(self, effects: Array) -> Array:
        """Return estimates and errors whose normal likelihood matches the true one at ``effects``.

        For a ratio, each group's events are shared between its arms as that effect would have it.
        This is penalised quasi-likelihood (Breslow & Clayton, 1993). No arm need have events.
        """
        if self.link == "identity":
            return np.array(
                [
                    np.diff(self.means, axis=0)[0],
                    np.sqrt(self.dispersion * self.variance(self.means)),
                ]
            )
        (link, inverse), apart = LINKS[self.link], np.outer([0, 1], effects)
        highest = 1 - 1e-4 if self.scale == "logit" else np.inf
        overall = np.average(self.means, axis=0, weights=self.rows)
        overall = overall.clip(1e-4 * overall.mean() + 1e-12, highest)
        control = link(overall) - effects / 2
        for _ in range(20):  # until the expected events are those that were seen
            control += link(overall) - link(
                np.average(inverse(control + apart), axis=0, weights=self.rows)
            )
        fitted = inverse(control + apart).clip(max=highest)
        residuals = np.diff((self.means - fitted) * link_slope(self.link, fitted), axis=0)[0]
        return np.array([effects + residuals, np.sqrt(self.dispersion * self.variance(fitted))])


def _likelihoods(groups: list[Effect]) -> Likelihoods | None:
    """Gather the groups' likelihoods, if their method has kept them apart from its prior."""
    known = [each.likelihood for each in groups if each.likelihood]
    if len(known) < len(groups):
        return None
    means, rows, row_variance, variance = (
        np.transpose([x[name] for x in known])
        for name in ("means", "rows", "row_variance", "variance")
    )
    found = Likelihoods(CONTRASTS[groups[0].contrast], known[0]["scale"], means, rows, variance)
    with_prior = np.transpose([[arm["mean"] for arm in x.arm_summaries.values()] for x in groups])
    own = variance / found.variance(with_prior)
    seen = np.transpose([[arm["events"] for arm in x.arm_summaries.values()] for x in groups])
    events, usual = np.fmin(rows, seen).min(axis=0), own.mean()
    if found.scale != "identity":
        # As many Poisson events would give this relative error.
        events = 1 / np.max(
            own / with_prior**2 / rows if found.link == "identity" else [variance], axis=0
        )
        # The draws of a group with few events are mostly prior, so go back to the residuals.
        squares, sizes = np.sum(rows * row_variance), np.sum(np.maximum(rows - 1, rows / 2))
        if found.link != "identity":  # Pearson's dispersion
            sizes = np.sum(rows * means * (1 - means * (found.scale == "logit")))
        usual = squares / sizes if squares > 1e-12 * sizes else np.median(own)
    trust = events / (events + TRUSTED_EVENTS)
    return found._replace(dispersion=trust * own + (1 - trust) * usual)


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
