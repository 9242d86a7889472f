"""Simulation-based calibration of ``engine="laplace"`` (Talts et al., 2018; Modrák et al., 2025).

Run as ``python benchmarks/calibration.py``.

Draw parameters from the prior, and data from them. If the sampler is right, the rank of any
function of the true parameters among its posterior draws is uniform. Two samplers that are wrong
on purpose show what the test can catch. The likelihoods here owe nothing to the package.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import bambi as bmb
import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, softmax
from store import Cell, Study, main

import bci_helpers as bci

REPLICATES = 1000
SIZES = (30, 200)
DRAWS, BINS = 99, 20  # the 100 possible ranks fall five to a bin
TERMS = ["Intercept", "a", "x", "z"]
PRIOR_SD = {  # of every coefficient
    "gaussian": 1.0,
    "bernoulli": 1.5,
    "poisson": 0.7,
    "gaussian by arm": 1.0,
    "negativebinomial": 0.7,
    "gamma": 0.7,
    "hurdle_gamma": 0.5,
    "ordinal": 0.7,
    "categorical": 0.7,
}
FIRST_THREE = ["gaussian", "bernoulli", "poisson"]
ADDED = {  # parameters with the coefficients' prior, after the coefficients
    "hurdle_gamma": [f"severity_{term}" for term in TERMS],
    "ordinal": ["log_gap"],
    "categorical": [f"{term}[2]" for term in TERMS],
}
DISPERSIONS = {
    "gaussian": ["sigma"],
    "gaussian by arm": ["sigma[0]", "sigma[1]"],
    **dict.fromkeys(["negativebinomial", "gamma", "hurdle_gamma"], ["alpha"]),
}
SHAPE, RATE = 3, 2  # of the gamma prior on every dispersion
WITH_EXPOSURE = ["poisson", "negativebinomial", "gamma", "hurdle_gamma"]

type Array = np.ndarray
type Sampler = Callable[[str, pd.DataFrame, np.random.Generator], Array]


def names(family: str) -> list[str]:
    """List a family's parameters."""
    return [*TERMS, *ADDED.get(family, []), *DISPERSIONS.get(family, [])]


def simulate(family: str, n: int, rng: np.random.Generator) -> tuple[Array, pd.DataFrame]:
    """Draw parameters from the prior, and a table with a binary, a normal and a skewed column."""
    a = rng.permutation(np.arange(n) < 0.3 * n).astype(float)
    data = pd.DataFrame({"Intercept": 1.0, "a": a, "x": rng.normal(a / 2), "z": rng.beta(1, 3, n)})
    truth = np.append(
        rng.normal(0, PRIOR_SD[family], len(TERMS) + len(ADDED.get(family, []))),
        rng.gamma(SHAPE, 1 / RATE, len(DISPERSIONS.get(family, []))),
    )
    if family == "categorical":  # the two levels' coefficients have a correlation of one half
        truth[len(TERMS) :] = truth[: len(TERMS)] / 2 + truth[len(TERMS) :] * np.sqrt(3 / 4)
    data["time"] = rng.uniform(0.1, 1, n) if family in WITH_EXPOSURE else 1.0
    if family in ("ordinal", "categorical"):
        below = level_chances(family, data, truth[None])[:2, 0].cumsum(axis=0)
        return truth, data.assign(y=(rng.random(n) > below).sum(axis=0))
    chance, rest = distribution(family, data, truth[None])
    y = rest.rvs(size=(1, n), random_state=rng)
    return truth, data.assign(y=(y * (rng.random(n) < chance) if np.ndim(chance) else y)[0])


def level_chances(family: str, data: pd.DataFrame, parameters: Array) -> Array:
    """Return the chances of three levels, as levels × parameter sets × rows."""
    x, (beta, added) = data[TERMS].to_numpy().T, np.hsplit(parameters, [len(TERMS)])
    if family == "categorical":
        return softmax([0 * beta @ x, beta @ x, added @ x], axis=0)
    low, high = expit(-np.exp(added) / 2 - beta @ x), expit(np.exp(added) / 2 - beta @ x)
    return np.array([low, high - low, 1 - high])


def distribution(family: str, data: pd.DataFrame, parameters: Array) -> tuple[Any, Any]:
    """Return the chance of passing any hurdle, and SciPy's distribution of the response if so."""
    x, spread = data[TERMS].to_numpy().T, parameters[:, -1:]
    eta = parameters[:, : len(TERMS)] @ x
    mean, chance = data["time"].to_numpy() * np.exp(eta), 1.0
    if family == "gaussian by arm":
        spread = parameters[:, -2:][:, data["a"].to_numpy(int)]
    if family.startswith("gaussian"):
        return chance, stats.norm(eta, spread)
    if family == "bernoulli":
        return chance, stats.bernoulli(expit(eta))
    if family == "poisson":
        return chance, stats.poisson(mean)
    if family == "negativebinomial":
        return chance, stats.nbinom(spread, spread / (spread + mean))
    if family == "hurdle_gamma":
        chance = -np.expm1(-mean / np.exp(parameters[:, len(TERMS) : -1] @ x))
    return chance, stats.gamma(spread, scale=mean / chance / spread)


def log_likelihood(family: str, data: pd.DataFrame, parameters: Array) -> Array:
    """Evaluate each row of ``parameters``."""
    y = data["y"].to_numpy()
    if family in ("ordinal", "categorical"):
        return np.log(np.choose(y, level_chances(family, data, parameters))).sum(axis=1)
    chance, rest = distribution(family, data, parameters)
    each = rest.logpmf(y) if hasattr(rest, "logpmf") else rest.logpdf(y)
    if family == "hurdle_gamma":
        with np.errstate(divide="ignore"):
            each = np.where(y > 0, each + np.log(chance), np.log1p(-chance))
    return each.sum(axis=1)


def engine(family: str, data: pd.DataFrame, rng: np.random.Generator, width: float = 1) -> Array:
    """Fit through the public interface, with priors ``width`` times as wide as the true ones."""
    normal = bmb.Prior("Normal", mu=0, sigma=width * PRIOR_SD[family])
    added = {"hurdle_gamma": ["severity"], "ordinal": ["log_gap"]}.get(family, [])
    priors = dict.fromkeys(TERMS + added, normal)
    for name in DISPERSIONS.get(family, []):
        priors[name.partition("[")[0]] = bmb.Prior("Gamma", alpha=SHAPE, beta=RATE)
    fit = bci.fit(
        "y ~ a + x + z",
        data,
        family=family.removesuffix(" by arm"),
        priors=priors,
        exposure="time" if family in WITH_EXPOSURE else None,
        dispersion_by="a" if family.endswith("by arm") else None,
        engine="laplace",
        draws=DRAWS + 1,
        seed=rng,
    )
    draws = fit.coefficients.rename(columns={f"{term}[1]": term for term in TERMS})
    if family == "ordinal":
        low, high = draws["threshold[0]"], draws["threshold[1]"]
        draws = draws.assign(Intercept=-(low + high) / 2, log_gap=np.log(high - low))
    return draws[names(family)].to_numpy()[:DRAWS]


def normal_approximation(family: str, data: pd.DataFrame, rng: np.random.Generator) -> Array:
    """Draw from the uncorrected normal at the mode of a Bernoulli or Poisson posterior."""
    x, y = data[TERMS].to_numpy(), data["y"].to_numpy()
    precision, mode = np.eye(len(TERMS)) / PRIOR_SD[family] ** 2, np.zeros(len(TERMS))
    for _ in range(200):
        binary = family == "bernoulli"
        mean = expit(x @ mode) if binary else data["time"].to_numpy() * np.exp(x @ mode)
        curvature = (x.T * (mean * (1 - mean) if binary else mean)) @ x + precision
        step = np.linalg.solve(curvature, (y - mean) @ x - precision @ mode)
        if np.abs(step).max() < 1e-8:
            return rng.multivariate_normal(mode, np.linalg.inv(curvature), DRAWS)
        mode += step / max(1, np.abs(x @ step).max())
    raise bci.ConvergenceError("Newton's method did not find the mode.")


SAMPLERS: dict[str, tuple[Sampler, list[str], tuple[int, ...]]] = {
    "laplace": (engine, list(PRIOR_SD), SIZES),
    "normal approximation": (normal_approximation, ["bernoulli", "poisson"], SIZES),
    "priors half as wide": (partial(engine, width=0.5), FIRST_THREE, SIZES[:1]),
}


def draw(sampler: Sampler, family: str, n: int, replicate: int) -> Array:
    """Return the true quantities in the first row, and their posterior draws below."""
    rng = np.random.default_rng([list(PRIOR_SD).index(family), n, replicate])
    truth, data = simulate(family, n, rng)
    parameters = np.vstack([truth, sampler(family, data, rng)])
    return np.column_stack([parameters, log_likelihood(family, data, parameters)])


def calibrate(name: str, family: str, n: int, replicates: int) -> pd.DataFrame:
    """Return each quantity's rank histogram and its chi-squared test of uniformity."""
    ranks, refused = [], {"refused_table": 0, "refused_weights": 0}
    for replicate in range(replicates):
        try:
            values = draw(SAMPLERS[name][0], family, n, replicate)
        except bci.TableError:  # every outcome is the same, or a level or the zeros are absent
            refused["refused_table"] += 1
        except bci.ConvergenceError:
            refused["refused_weights"] += 1
        else:
            ranks.append((values[1:] < values[0]).sum(axis=0))
    bins = np.transpose(ranks) * BINS // (DRAWS + 1)
    counts = np.array([np.bincount(each, minlength=BINS) for each in bins])
    return pd.DataFrame(
        {"sampler": name, "family": family, "n": n, "quantity": [*names(family), "log likelihood"]}
        | {"replicates": replicates, **refused, "p_value": stats.chisquare(counts, axis=1).pvalue}
        | {f"bin_{number}": column for number, column in enumerate(counts.T, 1)}
    )


def errors(name: str, family: str, n: int, replicates: int) -> pd.DataFrame:
    """Score each parameter's mean and 95% interval, which say more than two ranks would."""
    error, length = [], []
    for replicate in range(replicates):
        with suppress(bci.TableError, bci.ConvergenceError):
            values = draw(SAMPLERS[name][0], family, n, replicate)[:, :-1]
            error.append(values[1:].mean(axis=0) - values[0])
            length.append(np.ptp(np.quantile(values[1:], [0.025, 0.975], axis=0), axis=0))
    scores = {"bias": np.mean(error, axis=0), "rmse": np.sqrt(np.mean(np.square(error), axis=0))}
    return pd.DataFrame({"quantity": names(family), **scores, "length": np.mean(length, axis=0)})


def cell(*key: Any) -> Cell:
    name = ", ".join(map(str, key))
    return Cell(name, partial(calibrate, *key), REPLICATES, first=partial(errors, *key))


CELLS = [
    cell(name, family, n)
    for name, (_, families, sizes) in SAMPLERS.items()
    for family in families
    for n in sizes
]
STUDY = Study("calibration", "calibration.py", CELLS)


if __name__ == "__main__":
    main(STUDY)
