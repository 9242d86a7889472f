"""Other libraries' doubly robust estimators, in the form that `simulation_study` calls."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from bci_helpers.core.tables import is_binary
from bci_helpers.simulate import Simulated


@dataclass(frozen=True)
class Wald:
    """An estimate and its standard error."""

    mean: float
    sd: float

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        half = NormalDist().inv_cdf(0.5 + level / 2) * self.sd
        return self.mean - half, self.mean + half


def coded(study: Simulated, *lists: Sequence[str]) -> tuple[pd.DataFrame, list[list[str]]]:
    """Give a peer plain numeric columns: ``a``, ``y`` (per unit of exposure) and dummies."""
    data = study.data
    exposure = data[study.exposure] if study.exposure else 1
    frame = pd.DataFrame({"a": data[study.treatment] * 1, "y": data[study.outcome] / exposure})
    names = []
    for covariates in lists:
        dummies = pd.get_dummies(data[list(covariates)], drop_first=True).astype(float)
        dummies.columns = dummies.columns.str.replace(r"\W", "_", regex=True)
        frame[dummies.columns] = dummies
        names.append(list(dummies.columns))
    return frame, names


def zepid_estimate(
    method: str, study: Simulated, for_propensity: Sequence[str], for_outcome: Sequence[str]
) -> Wald:
    """Run zEpid's ``AIPTW`` or ``TMLE`` on main-effects regressions."""
    with warnings.catch_warnings(action="ignore"):
        from sklearn.linear_model import LinearRegression, LogisticRegression
        from zepid.causal import doublyrobust

        frame, (propensity, outcome) = coded(study, for_propensity, for_outcome)
        model = getattr(doublyrobust, method)(frame, exposure="a", outcome="y")
        model.exposure_model(" + ".join(propensity), print_results=False)
        # zEpid's own outcome regression writes into an array that pandas 3 makes read-only.
        learner = LogisticRegression(C=np.inf) if is_binary(frame["y"]) else LinearRegression()
        model.outcome_model(" + ".join(["a", *outcome]), custom_model=learner, print_results=False)
        if method == "TMLE":  # it also indexes a result by position, which needs arrays
            model.df = model.df.to_records(index=False)
        model.fit()
    name = "risk_difference" if is_binary(frame["y"]) else "average_treatment_effect"
    return Wald(getattr(model, name), getattr(model, f"{name}_se"))


def double_ml(
    study: Simulated, seed: int, score: str = "ATE", tuned: bool = False, threads: int = 1
) -> Wald:
    """Run DoubleML's interactive model with five folds and gradient boosting.

    The trees have scikit-learn's default shape (100 of depth 3) and LightGBM's speed. LightGBM's
    own default, 31 leaves, overfits the propensity at these sizes and would flatter our methods.
    If ``tuned``, each model's depth and number of trees are chosen by three-fold cross-validation.
    """
    import doubleml
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn import model_selection

    learners = LGBMRegressor, LGBMClassifier
    options = {
        "max_depth": 3,
        "min_child_samples": 10,
        "random_state": seed,
        "verbose": -1,
        "n_jobs": threads,
    }
    frame, (names,) = coded(study, study.covariates)
    model = doubleml.DoubleMLIRM(
        doubleml.DoubleMLData(frame, "y", "a", names),
        ml_g=learners[is_binary(frame["y"])](**options),
        ml_m=learners[1](**options),
        score=score,
        draw_sample_splitting=False,
    )
    folds = model_selection.StratifiedKFold(5, shuffle=True, random_state=seed)
    model.set_sample_splitting(list(folds.split(np.zeros(len(frame)), frame["a"])))
    with warnings.catch_warnings(action="ignore"):
        if tuned:
            grid = {"max_depth": [2, 3, 5], "n_estimators": [50, 150, 400]}
            model.tune({"ml_g": grid, "ml_m": grid}, n_folds_tune=3)
        model.fit()
    return Wald(float(model.coef[0]), float(model.se[0]))


@dataclass(frozen=True)
class Drawn:
    """Posterior draws of an effect."""

    draws: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.draws.mean())

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        lower, upper = np.quantile(self.draws, [0.5 - level / 2, 0.5 + level / 2])
        return lower, upper


def stochtree_att(study: Simulated, seed: int, causal_forest: bool) -> Drawn:
    """Estimate the sample's ATT by stochtree's BCF or plain BART, with their default priors."""
    import stochtree

    frame, (names,) = coded(study, study.covariates)
    x, a, y = frame[names].to_numpy(), frame["a"].to_numpy(float), frame["y"].to_numpy()
    options = {"num_gfr": 10, "num_burnin": 100, "num_mcmc": 400}
    general = {"random_seed": seed, "num_threads": 1}
    if causal_forest:
        model = stochtree.BCFModel()
        model.sample(x, a, y, **options, general_params=general)
        effects = model.predict(x[a == 1], a[a == 1], terms="cate")
    else:
        model = stochtree.BARTModel()
        model.sample(np.column_stack([x, a]), y, **options, general_params=general)
        arms = [np.column_stack([x[a == 1], np.full(int(a.sum()), arm)]) for arm in (0, 1)]
        effects = model.predict(arms[1], terms="y_hat") - model.predict(arms[0], terms="y_hat")
    return Drawn(np.mean(effects, axis=0))
