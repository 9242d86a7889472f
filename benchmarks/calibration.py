"""Simulation-based calibration of ``engine="laplace"`` (Talts et al., 2018; Modrák et al., 2025).

Run as ``python benchmarks/calibration.py``.

Draw parameters from the prior, and data from them. If the sampler is right, the rank of any
function of the true parameters among its posterior draws is uniform. Two samplers that are wrong
on purpose show what the test can catch. The likelihoods here owe nothing to the package.
"""

from collections.abc import Callable
from functools import partial

import bambi as bmb
import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import chisquare
from store import store

import bci_helpers as bci
from bci_helpers.core.blocks import Array

REPLICATES = 1000
SIZES = (30, 200)
DRAWS, BINS = 99, 20  # the 100 possible ranks fall five to a bin
TERMS = ["Intercept", "a", "x", "z"]
PRIOR_SD = {"gaussian": 1.0, "bernoulli": 1.5, "poisson": 0.7}  # of every coefficient
SIGMA_SHAPE, SIGMA_RATE = 3, 2

type Sampler = Callable[[str, pd.DataFrame, np.random.Generator], Array]


def simulate(family: str, n: int, rng: np.random.Generator) -> tuple[Array, pd.DataFrame]:
    """Draw parameters from the prior, and a table with a binary, a normal and a skewed column."""
    a = rng.permutation(np.arange(n) < 0.3 * n).astype(float)
    data = pd.DataFrame({"Intercept": 1.0, "a": a, "x": rng.normal(a / 2), "z": rng.beta(1, 3, n)})
    truth = rng.normal(0, PRIOR_SD[family], len(TERMS))
    eta = data[TERMS].to_numpy() @ truth
    if family == "gaussian":
        truth = np.append(truth, rng.gamma(SIGMA_SHAPE, 1 / SIGMA_RATE))
        return truth, data.assign(y=rng.normal(eta, truth[-1]))
    if family == "bernoulli":
        return truth, data.assign(y=rng.binomial(1, expit(eta)))
    time = rng.uniform(0.1, 1, n)
    return truth, data.assign(y=rng.poisson(time * np.exp(eta)), time=time)


def log_likelihood(family: str, data: pd.DataFrame, parameters: Array) -> Array:
    """Evaluate each row of ``parameters``, up to a constant."""
    y, eta = data["y"].to_numpy(), parameters[:, : len(TERMS)] @ data[TERMS].to_numpy().T
    if family == "gaussian":
        sigma = parameters[:, -1:]
        return (-np.log(sigma) - ((y - eta) / sigma) ** 2 / 2).sum(axis=1)
    if family == "bernoulli":
        return eta @ y - np.logaddexp(0, eta).sum(axis=1)
    return eta @ y - np.exp(eta) @ data["time"].to_numpy()


def engine(family: str, data: pd.DataFrame, rng: np.random.Generator, width: float = 1) -> Array:
    """Fit through the public interface, with priors ``width`` times as wide as the true ones."""
    priors = dict.fromkeys(TERMS, bmb.Prior("Normal", mu=0, sigma=width * PRIOR_SD[family]))
    if family == "gaussian":
        priors["sigma"] = bmb.Prior("Gamma", alpha=SIGMA_SHAPE, beta=SIGMA_RATE)
    fit = bci.fit(
        "y ~ a + x + z",
        data,
        family=family,
        priors=priors,
        exposure="time" if family == "poisson" else None,
        engine="laplace",
        draws=DRAWS + 1,
        seed=rng,
    )
    assert isinstance(fit, bci.LinearFit)
    return fit.coefficients[list(priors)].to_numpy()[:DRAWS]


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
    "priors half as wide": (partial(engine, width=0.5), list(PRIOR_SD), SIZES[:1]),
}


def calibrate(sampler: Sampler, family: str, n: int, replicates: int = REPLICATES) -> pd.DataFrame:
    """Return each quantity's rank histogram and its chi-squared test of uniformity."""
    ranks, refused = [], {"refused_table": 0, "refused_weights": 0}
    for replicate in range(replicates):
        rng = np.random.default_rng([list(PRIOR_SD).index(family), n, replicate])
        truth, data = simulate(family, n, rng)
        try:
            parameters = np.vstack([truth, sampler(family, data, rng)])
        except bci.TableError:  # every outcome is the same
            refused["refused_table"] += 1
        except bci.ConvergenceError:
            refused["refused_weights"] += 1
        else:
            values = np.column_stack([parameters, log_likelihood(family, data, parameters)])
            ranks.append((values[1:] < values[0]).sum(axis=0))
    bins = np.transpose(ranks) * BINS // (DRAWS + 1)
    counts = np.array([np.bincount(each, minlength=BINS) for each in bins])
    quantities = [*TERMS, *["sigma"] * (family == "gaussian"), "log likelihood"]
    return pd.DataFrame(
        {"replicates": replicates, **refused, "p_value": chisquare(counts, axis=1).pvalue}
        | {f"bin_{number}": column for number, column in enumerate(counts.T, 1)},
        pd.Index(quantities, name="quantity"),
    )


if __name__ == "__main__":
    tables = {
        (name, family, n): calibrate(sampler, family, n)
        for name, (sampler, families, sizes) in SAMPLERS.items()
        for family in families
        for n in sizes
    }
    store("calibration", pd.concat(tables, names=["sampler", "family", "n"]))
