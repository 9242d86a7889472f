"""The process behind Andrew Heiss's simulated mosquito-net data, and its true effects."""

import numpy as np
import pandas as pd
from scipy.special import expit

from bci_helpers.errors import TableError
from bci_helpers.simulate.population import (
    Seed,
    Simulated,
    Units,
    assign,
    average_effects,
    package,
    population_effects,
)

# Each score's bend, least and greatest value. Heiss took them from his sample; fixed at his
# values, they make rows independent and give the population a true effect.
RISK_SCALE = (-78.9730, -224.0075, 246.9960)
UPTAKE_SCALE = (61.2549, -6.9185, 190.1820)
ROLES = {
    "treatment": "net",
    "outcome": "malaria_risk",
    "covariates": ("income", "health", "temperature"),
}


def mosquito_nets(n: int = 1752, *, seed: Seed = None) -> Simulated:
    """Households with the columns of ``load("mosquito_nets")``.

    The risk is nonlinear in the confounders and, but for rounding, has no noise beyond that from
    ``resistance``. ``household`` and ``eligible`` move only the use of nets, so income, health
    and temperature suffice for adjustment.
    """
    units, net, risk = assign(_households, n, np.random.default_rng(seed))
    columns = {
        "id": np.arange(1, n + 1),
        "net": net == 1,
        "net_num": net,
        "malaria_risk": risk.round().astype(np.int64),
    }
    return package(units, columns | units.columns, population_effects(_households), **ROLES)


def mosquito_nets_truth(data: pd.DataFrame) -> Simulated:
    """Recover both potential outcomes for each row of ``load("mosquito_nets")``.

    It also takes the stand-in, a table from `mosquito_nets`, or some rows of any of them.

    Returns
    -------
    Simulated
        ``mu0`` and ``mu1`` are the unrounded risks without and with a net. Here ``ate``, ``att``
        and ``atc`` average over *these rows*, not over the population.

    Raises
    ------
    TableError
        If the generator does not give back the table's outcomes, as after rescaling a column.
    """
    units = _units({name: column.to_numpy() for name, column in data.items()})
    net = data["net"].to_numpy(dtype=float)
    error = np.abs(np.where(net, units.mu1, units.mu0) - data["malaria_risk"].to_numpy())
    if not (error < 1).all():
        raise TableError(
            "The mosquito-net generator does not give this table's 'malaria_risk', so its true "
            "effects are unknown. Pass the columns as they were loaded, in their own units."
        )
    return package(units, data.copy(), average_effects(units, net), **ROLES)


def _households(rng: np.random.Generator, n: int) -> Units:
    correlation = np.array([[1, 0.8, 0.2], [0.8, 1, 0.2], [0.2, 0.2, 1]])
    kept = np.empty((0, 3))
    while len(kept) < n:  # a truncated normal, by rejection
        standard = rng.multivariate_normal(
            np.zeros(3), correlation, n - len(kept), method="cholesky"
        )
        drawn = [900, 50, 75] + standard * [200, 20, 10]
        inside = ((drawn >= [100, 5, 60]) & (drawn <= [2000, 100, 90])).all(axis=1)
        kept = np.concatenate([kept, drawn[inside]])
    income, health = kept[:, :2].T.round().astype(np.int64)
    household = 1 + rng.poisson(2, n)
    columns = {
        "income": income,
        "health": health,
        "household": household,
        "eligible": (household > 4) & (income < 700),
        "temperature": ((kept[:, 2] - 32) / 1.8).round(1),
        "resistance": rng.normal(48, 14, n).clip(5, 95).round().astype(np.int64),
    }
    return _units(columns)


def _units(x: dict) -> Units:
    fahrenheit = 32 + 1.8 * x["temperature"]
    risk = -0.5 * x["income"] + 3.9 * fahrenheit + 1.4 * x["resistance"] + 0.9 * x["health"]
    uptake = 0.185 * x["income"] - 1.7 * fahrenheit + 0.18 * x["health"]
    uptake += 150 * x["eligible"] + 2.9 * x["household"]
    return Units(
        x,
        _probability(uptake, *UPTAKE_SCALE),
        100 * _probability(risk, *RISK_SCALE),
        100 * _probability(risk - 80, *RISK_SCALE),
    )


def _probability(score: np.ndarray, bend: float, least: float, greatest: float) -> np.ndarray:
    """Halve the score's slope below the bend, then map its range to log odds of -2.2 to 2.2."""
    bent = np.maximum(score, (score + bend) / 2)
    return expit(-2.2 + 4.4 * (bent - least) / (greatest - least))
