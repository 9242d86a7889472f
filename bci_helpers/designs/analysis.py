"""What a design, or a method, returns for one study and one estimand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from bci_helpers.core.blocks import Array
from bci_helpers.core.overlap import Balance
from bci_helpers.core.posterior import Score
from bci_helpers.core.question import Estimand
from bci_helpers.core.study import Study
from bci_helpers.core.wald import Estimates
from bci_helpers.learners.stack import Predictions, Propensities


class Model(NamedTuple):
    """What one model was, in words, and the covariates that it saw."""

    description: str
    covariates: Sequence[Any]
    shares: Mapping[str, float] | None = None  # of a stack's base learners
    family: str = ""  # of a formula


class Nuisances(NamedTuple):
    """What the default has learnt, from which conditional effects follow."""

    study: Study  # with pseudo-outcomes in place of any that were censored
    dropout_weights: Array
    weights: Array  # as an observation of the row's own arm, sampling and dropout included
    propensities: Propensities | None = None
    predictions: Predictions | None = None
    residuals: tuple[Array, Array] | None = None  # of a dose and the outcome, given the covariates


class Curves(Protocol):
    """Further scores that follow from the models of a time to an event."""

    def risks(self, estimand: Estimand) -> dict[float, Score]:
        """Score the risk by each of several times."""

    def restricted_mean(self, estimand: Estimand) -> Score:
        """Score the time free of the event."""


@dataclass(frozen=True, eq=False)
class Analysis:
    """The means of the estimand's arms in each subgroup, and how they were found."""

    study: Study
    estimand: Estimand
    means: Score | Array | Estimates  # to be drawn; or draws × subgroups × arms; or with no draws
    method: str
    kind: str = "quasi-posterior"
    models: Mapping[str, Model] = field(default_factory=dict)
    balance: Mapping[tuple[int, int], Balance] = field(default_factory=dict)  # by subgroup and arm
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    caution: str = ""
    check: Callable[[Array], Mapping[str, Any]] | None = None  # for draws that are not independent
    fields: Callable[[int, int], Mapping[str, Any]] | None = None  # an effect's own, if it has any
    members: Array | None = None  # rows × arms, if a row may serve in several
    nuisances: Nuisances | None = None
    curves: Curves | None = None
