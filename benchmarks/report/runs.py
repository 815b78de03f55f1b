"""Rows of `runs.csv`, indexed by task and method."""

import json

import numpy as np

from benchmarks.methods import METHODS
from benchmarks.results import Row
from benchmarks.tasks import TASKS


class RunTable:
    """A selection of runs.

    Attributes:
        rows: The selected rows.
        methods: The methods that occur in `rows`.
        tasks: The tasks that have runs for all of `methods`.
    """

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.methods = [method for method in METHODS if any(row["arm"] == method for row in rows)]
        started = [task for task in TASKS if any(row["task"] == task for row in rows)]
        self.tasks = [
            task for task in started if all(self.get_runs(task, method) for method in self.methods)
        ]

    def filter_by(self, column: str, value: str) -> "RunTable":
        """Return the runs whose `column` equals `value`."""
        return RunTable([row for row in self.rows if row[column] == value])

    def get_runs(self, task: str, method: str) -> list[Row]:
        """Return one row per seed."""
        return [row for row in self.rows if row["task"] == task and row["arm"] == method]

    def get_values(self, task: str, method: str, column: str = "score") -> np.ndarray:
        """Return a numeric column, with shape (seeds,)."""
        return np.array([float(row[column]) for row in self.get_runs(task, method)])

    def compute_gains(self, task: str, method: str) -> np.ndarray:
        """Return each seed's score minus the random policy's."""
        return self.get_values(task, method) - self.get_values(task, method, "random_score")

    def get_curves(self, task: str, method: str, column: str = "curve") -> np.ndarray:
        """Return a column of `LearningCurve` rows, with shape (seeds, points, fields)."""
        return np.array([json.loads(row[column]) for row in self.get_runs(task, method)])

    def compute_mean_curve(self, task: str, method: str, column: str = "curve") -> np.ndarray:
        """Return the mean of `get_curves` over seeds."""
        return self.get_curves(task, method, column).mean(axis=0)
