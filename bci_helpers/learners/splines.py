"""Penalised splines: a line and a curve in each column, and the few products that stand out."""

from collections.abc import Mapping

from bci_helpers.core.blocks import Array
from bci_helpers.learners.ridge import cross_fit_ridge
from bci_helpers.learners.task import Prediction, Task
from bci_helpers.models.additive import AdditiveBasis

SPLINE_CELLS = 10_000_000


def splines(task: Task, earlier: Mapping[str, Prediction]) -> Prediction:
    """Fit curves that the arms share, with slopes that differ as far as the data warrant."""
    columns = task.columns[task.rows].astype(float)
    basis = AdditiveBasis.learn(columns, SPLINE_CELLS)
    groups = basis.groups

    def evaluate(rows: Array) -> Array:
        return basis(task.columns[rows])

    prediction, _ = cross_fit_ridge(task, evaluate, groups, groups[:, 0] < 2, earlier["averages"])
    return prediction
