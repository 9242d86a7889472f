"""The audit's generators. Each takes a random generator and returns a table's columns as arrays.

The treatment is ``a`` and the outcome ``y``. Of the covariates, ``s`` is a stratum, and ``x`` and
``z`` are numbers. Every truth has a closed form.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from audit_twins import SCALES, Array, Columns
from scipy.special import expit

type Random = np.random.Generator


@dataclass(frozen=True)
class Strata:
    """A study that is confounded only by a stratum. Each sequence has a value for each stratum.

    Attributes
    ----------
    control, treated
        The mean outcome in each arm. For counts and survival times, the rate of events.
    kind : {"normal", "binary", "cost", "count", "survival"}
    responding
        The chance that a control's outcome is observed, and a treated row's.
    times
        For counts, the mean exposure in each arm. Some rows have none.
    horizon, censoring
        For survival times. The second is the rate of dropping out, though a few rows never do.
    last_event
        No event happens after this time.
    visits
        The gap between visits, if events and dropouts are recorded only at the next one.
    """

    n: int = 500
    shares: Sequence[float] = (0.5, 0.3, 0.2)
    propensity: Sequence[float] = (0.3, 0.5, 0.7)
    control: Sequence[float] = (0.0, 1.0, 2.0)
    treated: Sequence[float] = (0.5, 2.0, 3.5)
    kind: str = "normal"
    sd: Sequence[float] | float = 1.0
    responding: Sequence[Sequence[float]] | None = None
    times: Sequence[Sequence[float]] | None = None
    horizon: float = 1.0
    censoring: Sequence[float] | float = 0.4
    last_event: float = np.inf
    visits: float | None = None

    def __call__(self, rng: Random) -> Columns:
        n, strata = self.n, len(self.shares)
        s, x = rng.choice(strata, n, p=self.shares), rng.uniform(-1, 1, n)
        a = rng.binomial(1, np.take(self.propensity, s))
        mean = np.array([self.control, self.treated])[a, s]
        data, multiple = {"s": s, "x": x, "a": a}, mean * (1 + 0.3 * x)
        match self.kind:
            case "normal":
                y = rng.normal(mean + 0.5 * x, np.broadcast_to(self.sd, strata)[s])
            case "binary":
                y = rng.binomial(1, multiple)
            case "cost":  # half are zero
                y = rng.binomial(1, 0.5, n) * rng.gamma(2, multiple)
            case "count":
                data["time"] = np.array(self.times)[a, s] * rng.poisson(4, n) / 4
                y = rng.poisson(multiple * data["time"])
            case "survival":
                data["t"], y = self._follow(rng, mean, np.broadcast_to(self.censoring, strata)[s])
        if self.responding:
            y = np.where(rng.random(n) < np.array(self.responding)[a, s], y, np.nan)
        return data | {"y": y}

    def _follow(self, rng: Random, hazard: Array, censoring: Array) -> tuple[Array, Array]:
        event, end = rng.exponential(1 / hazard), rng.exponential(1 / censoring)
        event[event > self.last_event], end[:16] = np.inf, np.inf
        end = np.minimum(end, 1.5 * self.horizon)
        if self.visits:
            event, end = (np.ceil(each / self.visits) * self.visits for each in (event, end))
        return np.minimum(event, end).round(6), 1 * (event <= end)

    def truth(
        self, estimand: str = "ate", contrast: str = "difference", area: bool = False
    ) -> float:
        """Return the effect; for survival times, on the risk or on the ``area`` under the curve."""
        e, means = np.array(self.propensity), np.array([self.control, self.treated])
        target = {"ate": 1, "att": e, "atc": 1 - e, "ato": e * (1 - e)}[estimand]
        weights = np.array(self.shares) * target * np.array(self.times or np.ones_like(means))
        if self.kind == "survival":
            end = min(self.horizon, self.last_event)
            risk = 1 - np.exp(-means * end)
            if area and self.visits:
                raise NotImplementedError("The area is for continuous times.")
            means = risk / means + (self.horizon - end) * (1 - risk) if area else risk
        control, treated = SCALES[contrast][0](np.average(means, axis=1, weights=weights))
        return treated - control


def linear(
    rng: Random,
    n: int = 500,
    uptake: float = 0.0,
    confounding: float = 0.5,
    treated_sd: float = 1.0,
) -> Columns:
    """Two normal confounders, and an effect of 1. ``uptake`` is the mean log odds of treatment."""
    x, z = rng.standard_normal((2, n))
    a = rng.binomial(1, expit(uptake + confounding * (x - z / 2)))
    return {"x": x, "z": z, "a": a, "y": rng.normal(a + x + z / 2, np.where(a, treated_sd, 1))}


def product(rng: Random, n: int = 600) -> Columns:
    """The product of two covariates confounds, a quarter of one is missing, and the effect is 1."""
    x, z = rng.uniform(-2, 2, (2, n))
    a = rng.binomial(1, expit(0.5 * x * z))
    y = rng.normal(a + x * z)
    return {"x": np.where(rng.random(n) < 0.25, np.nan, x), "z": z, "a": a, "y": y}


def survey(rng: Random, n: int = 1200) -> Columns:
    """A trial whose effect is 1 + x, in a sample that favours a high ``x``."""
    x, a = rng.standard_normal(n), rng.integers(2, size=n)
    chance = 0.1 + 0.6 * expit(2 * x)
    columns = {"x": x, "a": a, "y": rng.normal(x + a * (1 + x)), "w": 1 / chance}
    sampled = rng.random(n) < chance
    return {name: column[sampled] for name, column in columns.items()}


def clustered(
    rng: Random, clusters: int = 16, size: int = 30, gaps: bool = False, modified: bool = False
) -> Columns:
    """Half of some unequal clusters are treated, with an effect of 1. ``z`` is a cluster's trait.

    With ``gaps``, an eighth of the clusters lack ``z``. If ``modified``, the effect is 1 + 2z, and
    ``z`` is as likely to be 1 as −1.
    """
    cluster = np.repeat(np.arange(clusters), rng.integers(size // 2, 3 * size // 2, clusters))
    z, shock = rng.standard_normal((2, clusters))
    if modified:
        z = rng.choice([-1.0, 1.0], clusters)
    x, a, z = rng.standard_normal(len(cluster)), cluster % 2, z[cluster]
    y = rng.normal(a * (1 + 2 * z * modified) + x + 0.3 * z + 0.5 * shock[cluster])
    z = np.where(gaps & (cluster < clusters // 8), np.nan, z)
    return {"cluster": cluster, "x": x, "z": z, "a": a, "y": y}


def three_arms(rng: Random, n: int = 300) -> Columns:
    """A trial with a small last arm. An arm's number is its effect."""
    x, a = rng.standard_normal(n), rng.choice(3, n, p=[0.46, 0.46, 0.08])
    return {"x": x, "a": a, "y": rng.normal(a + x, 1 + a / 2)}


def two_visits(rng: Random, n: int = 400) -> Columns:
    """A trial with an effect of 1 at the second visit, which controls miss if the first was low."""
    x, health = rng.standard_normal((2, n))
    a = rng.integers(2, size=n)
    first, second = rng.normal(x / 2 + health, 0.6), rng.normal(a + x / 2 + health, 0.6)
    stays = rng.random(n) < np.where(a, 0.9, expit(0.8 + first))
    return {"x": x, "a": a, "first": first, "second": np.where(stays, second, np.nan)}


def costs_and_benefits(rng: Random, n: int = 400) -> Columns:
    """A trial that adds 0.5 to a benefit and 2 to a cost. The sicker rows cost more."""
    x, health = rng.standard_normal((2, n))
    a = rng.integers(2, size=n)
    benefit, cost = rng.normal(a / 2 + x / 2 + health / 2, 0.3), rng.normal(9 + 2 * a - 2 * health)
    return {"x": x, "a": a, "benefit": benefit, "cost": cost}


def dosed(rng: Random, n: int = 600, heap: str | None = None, treated_sd: float = 0.0) -> Columns:
    """Each unit of a dose from 0 to 10 adds 0.5, and a higher ``x`` gets higher doses.

    A ``heap`` at "zero" holds 70% of the rows. One at the "top" holds 20%, who gain 2 more.
    ``treated_sd`` is how much the noise grows from the lowest dose to the highest.
    """
    x = rng.uniform(-1, 1, n)
    a = 10 * rng.beta(1.3 + 0.3 * x, 1.3 - 0.3 * x)
    if heap:
        dose, share = {"zero": (0.0, 0.7), "top": (10.0, 0.2)}[heap]
        a = np.where(rng.random(n) < share, dose, a)
    return {"x": x, "a": a, "y": rng.normal(a / 2 + 2 * (a == 10) + x, 1 + treated_sd * a / 10)}


def few_doses(rng: Random, n: int = 500) -> Columns:
    """Doses of 0.1 to 0.8 in steps of 0.1. Each step adds 0.5."""
    x = rng.uniform(-1, 1, n)
    steps = np.ceil(8 * rng.beta(1 + 0.2 * x, 1 - 0.2 * x)).clip(1, 8)
    return {"x": x, "a": steps / 10, "y": rng.normal(steps / 2 + x)}


def panel(
    rng: Random,
    starts: Sequence[int],
    untreated: int,
    times: Sequence[int] = range(4),
    treated_sd: float = 1.0,
    confounded: bool = False,
    binary: bool = False,
) -> Columns:
    """Each treated unit has its place among the ``times`` in ``starts``. The effect is 1.

    If ``confounded``, a stratum with a steeper trend is commoner among the treated. A ``binary``
    outcome has a risk of 0.2, and the effect is 0.1.
    """
    start = np.array([*starts, *[len(times)] * untreated])
    unit, period = np.indices((len(start), len(times))).reshape(2, -1)
    ever, a = start < len(times), 1 * (period >= start[unit])
    level = rng.normal(ever)[unit] + np.cos(period)
    y = rng.normal(level + a, np.where(ever, treated_sd, 1)[unit])
    data = {"unit": unit, "t": np.array(times)[period], "a": a}
    if confounded:
        data["s"] = rng.binomial(1, np.where(ever, 0.7, 0.3))[unit]
        y += data["s"] * period
    return data | {"y": rng.binomial(1, 0.2 + 0.1 * a) if binary else y}


def small_treated_cluster(rng: Random) -> Columns:
    """One cluster of 6 units is treated, and 20 clusters of 30 are not."""
    data = panel(rng, [2] * 6, 600)
    return data | {"cluster": (data["unit"] + 24) // 30}
