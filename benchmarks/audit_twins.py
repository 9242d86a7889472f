"""The textbook analyses beside which the audit runs the package. They owe nothing to it.

A twin takes a table's columns as arrays: ``a`` is the treatment, ``y`` the outcome and ``s`` the
stratum. It returns an estimate and a 95% interval, on the log scale for a ratio or an odds ratio.
Where it has no answer, they are not finite.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logit, stdtrit

type Array = np.ndarray
type Columns = dict[str, Array]
type Summary = Callable[[Columns], tuple[float, float, float]]
"""The estimate from one arm of one stratum, its variance and its degrees of freedom."""

# A contrast's scale, and the derivative of that.
SCALES: dict[str, tuple[Callable, Callable]] = {
    "difference": (lambda mean: mean, np.ones_like),
    "ratio": (np.log, np.reciprocal),
    "odds_ratio": (logit, lambda risk: 1 / (risk * (1 - risk))),
}
NO_SUMMARY = (np.nan, np.nan, np.nan)


class Answer(NamedTuple):
    estimate: float
    lower: float
    upper: float


def t_interval(estimate: float, variances: Sequence[float], dfs: Sequence[float]) -> Answer:
    """Add independent variances, with the degrees of freedom of Welch and Satterthwaite."""
    variance = np.sum(variances)
    df = variance**2 / np.sum(np.square(variances) / dfs)
    half = stdtrit(df, 0.975) * np.sqrt(variance)
    return Answer(estimate, estimate - half, estimate + half)


def rows(data: Columns, kept: Array) -> Columns:
    return {name: column[kept] for name, column in data.items()}


def mean(data: Columns) -> tuple[float, float, float]:
    """The mean of the observed outcomes."""
    y = data["y"][~np.isnan(data["y"])].astype(float)
    return (y.mean(), y.var(ddof=1) / len(y), len(y) - 1) if len(y) > 1 else NO_SUMMARY


def kaplan_meier(data: Columns, horizon: float, area: bool) -> tuple[float, float, float]:
    """The risk by the horizon, or the area under the curve, with Greenwood's variance."""
    time, event = data["t"].astype(float).round(6), data["y"] == 1
    times, events = np.unique(time[event & (time <= horizon)], return_counts=True)
    at_risk = len(time) - np.searchsorted(np.sort(time), times)
    curve = np.append(1, np.cumprod(1 - events / at_risk))
    if time.max(initial=0) < horizon and curve[-1] > 0:
        return NO_SUMMARY
    terms = events / (at_risk * np.maximum(at_risk - events, 1))
    if not area:
        return 1 - curve[-1], curve[-1] ** 2 * terms.sum(), len(time) - 1
    pieces = curve * np.diff([0, *times, horizon])
    remaining = pieces.sum() - pieces.cumsum()[:-1]
    return pieces.sum(), remaining**2 @ terms, len(time) - 1


def stratified(
    data: Columns, estimand: str = "ate", contrast: str = "difference", summary: Summary = mean
) -> Answer:
    """Summarise each arm in each stratum, and average over the estimand's population.

    With one stratum this is Welch's test or the crude ratio. Rows with no stratum are dropped.
    """
    data = rows(data, ~np.isnan(data["s"])) if "s" in data else data | {"s": 0 * data["a"]}
    a, s = data["a"], np.unique(data["s"], return_inverse=True)[1]
    cells = [
        [summary(rows(data, (a == arm) & (s == level))) for level in range(s.max() + 1)]
        for arm in (0, 1)
    ]
    means, variances, dfs = np.moveaxis(cells, 2, 0)  # each is arms × strata
    propensity = (np.bincount(s, a) / np.bincount(s))[s]
    target = {"ate": a * 0 + 1, "att": a, "atc": 1 - a, "ato": (a - propensity) ** 2}[estimand]
    target = target / target.sum()
    shares = np.bincount(s, target)
    arms = means @ shares
    scale, derivative = SCALES[contrast]
    gradient = np.array([-1, 1]) * derivative(arms)
    within = np.outer(gradient, shares) ** 2 * variances
    between = np.sum((target * (gradient @ means - gradient @ arms)[s]) ** 2)  # the shares' noise
    estimate = scale(arms[1]) - scale(arms[0])
    return t_interval(estimate, np.append(within, between), np.append(dfs, len(a) - 1))


def stratified_kaplan_meier(
    data: Columns, horizon: float, area: bool = False, contrast: str = "difference"
) -> Answer:
    summary = partial(kaplan_meier, horizon=horizon, area=area)
    return stratified(data, contrast=contrast, summary=summary)


def rates(data: Columns, contrast: str = "difference") -> Answer:
    """Compare the arms' standardised events over their standardised times."""
    a, s, y, time = data["a"], data["s"], data["y"], data["time"]
    sizes = np.bincount(s)
    scale, derivative = SCALES[contrast]
    estimate, influence = 0.0, np.zeros(len(a))
    for sign, arm in (-1, a == 0), (1, a == 1):
        count = np.bincount(s, arm)
        events, times = np.bincount(s, arm * y) / count, np.bincount(s, arm * time) / count
        rate = (sizes @ events) / (sizes @ times)
        expected = (events - rate * times)[s]
        residual = y - rate * time - expected
        each = expected + arm * residual * (sizes / count)[s]
        estimate += sign * scale(rate)
        influence += sign * derivative(rate) * each / (sizes @ times)
    return t_interval(estimate, [influence @ influence], [len(a) - 1])


def mantel_haenszel(data: Columns) -> Answer:
    """The common risk ratio, with the variance of Greenland and Robins (1985)."""
    a, y = data["a"], data["y"]
    s = np.unique(data["s"], return_inverse=True)[1]
    n1, n0, y1, y0 = (np.bincount(s, each) for each in (a, 1 - a, a * y, (1 - a) * y))
    n = n0 + n1
    top, bottom = np.sum(y1 * n0 / n), np.sum(y0 * n1 / n)
    variance = np.sum((n1 * n0 * (y1 + y0) - y1 * y0 * n) / n**2) / (top * bottom)
    return t_interval(np.log(top / bottom), [variance], [len(a) - 1])


def least_squares(
    y: Array, terms: Sequence[Array], cluster: Array | None = None, weights: Array | None = None
) -> Answer:
    """The first term's coefficient among the complete rows, with a jackknife variance.

    That is HC3 or, with clusters, CR3 (MacKinnon, Nielsen & Webb, 2023).
    """
    table = np.column_stack([y, *terms, np.ones(len(y))]).astype(float)
    complete = ~np.isnan(table).any(axis=1)
    if weights is not None:
        table *= np.sqrt(weights)[:, None]
    y, x = table[complete, 0], table[complete, 1:]
    inverse = np.linalg.pinv(x.T @ x)
    coefficients = inverse @ (x.T @ y)
    residual, solved = y - x @ coefficients, x @ inverse
    if cluster is None:
        changes = solved[:, 0] * residual / (1 - np.sum(solved * x, axis=1))
        return t_interval(coefficients[0], [changes @ changes], [len(y) - x.shape[1]])
    others = [cluster[complete] != each for each in np.unique(cluster[complete])]
    changes = np.array([np.linalg.lstsq(x[kept], y[kept])[0][0] for kept in others])
    variance = np.sum((changes - coefficients[0]) ** 2) * (1 - 1 / len(others))
    return t_interval(coefficients[0], [variance], [len(others) - 1])


def regression(data: Columns, outcome: Array | None = None) -> Answer:
    """Regress on the treatment, ``x`` and any ``z``, with any clusters and sampling weights."""
    terms = [data[name] for name in ("a", "x", "z") if name in data]
    y = data["y"] if outcome is None else outcome
    return least_squares(y, terms, data.get("cluster"), data.get("w"))


def two_doses(data: Columns, dose: float, reference: float, width: float = 1.0) -> Answer:
    """Compare the rows near two doses by local linear regression, or those on a heap at one."""
    a = data["a"].astype(float).round(6)
    high, low = (
        a == each if np.mean(a == each) > 0.05 else np.abs(a - each) < width
        for each in (dose, reference)
    )
    terms = [high, high * (a - dose), low * (a - reference), data["x"]]
    return least_squares(np.where(high | low, data["y"], np.nan), terms)


def _wide(data: Columns) -> tuple[Array, Array]:
    """Return a sorted panel's outcomes and treatments as units × periods."""
    units = len(np.unique(data["unit"]))
    return data["y"].reshape(units, -1), data["a"].reshape(units, -1)


def two_by_two(data: Columns) -> Answer:
    """Compare changes since the last untreated period, within the strata of any ``s``."""
    y, a = _wide(data)
    start = a.any(axis=0).argmax()
    units = {"a": a[:, -1], "y": y[:, start:].mean(axis=1) - y[:, start - 1]}
    if "s" in data:
        units["s"] = data["s"][:: y.shape[1]]
    return stratified(units, "att")


def two_by_two_by_cohort(data: Columns) -> Answer:
    """Average each cohort's two-by-two difference from the untreated, by its treated periods."""
    y, a = _wide(data)
    periods = a.sum(axis=1)
    estimate, variances, dfs, untreated = 0.0, [], [], 0.0
    for count in np.unique(periods[periods > 0]):
        change = y[:, -count:].mean(axis=1) - y[:, -count - 1]
        share = a[periods == count].sum() / a.sum()
        centre, variance, df = mean({"y": share * change[periods == count]})
        estimate, variances, dfs = estimate + centre, [*variances, variance], [*dfs, df]
        untreated += share * change[periods == 0]
    centre, variance, df = mean({"y": untreated})
    return t_interval(estimate - centre, [*variances, variance], [*dfs, df])


def two_by_two_of_one(data: Columns) -> Answer:
    """For one treated unit, take the noise from its earlier gaps to the other units' mean."""
    y, a = _wide(data)
    gap = y[a[:, -1] == 1].mean(axis=0) - y[a[:, -1] == 0].mean(axis=0)
    before, after = np.split(gap, [a.any(axis=0).argmax()])
    variance = before.var(ddof=1) * (1 + 1 / len(after))
    return t_interval(after.mean() - before[-1], [variance], [len(before) - 1])
