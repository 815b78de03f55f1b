"""A results directory: `runs.csv`, the config that its runs share, and t-SNE embedding maps."""

import csv
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.methods import SUITE_METHODS
from benchmarks.tasks import TASKS
from scil_imitation.serialization.container import write_atomically

PUBLISHED_DIRECTORY = Path(__file__).parent / "results"

# Sacred's config, as decoded JSON.
Settings = dict[str, Any]
Row = dict[str, str]

_SETTINGS_VERSION = 1


class RunKey(NamedTuple):
    """Identifies a run. The field names are Sacred config keys and columns of runs.csv."""

    task: str
    arm: str
    seed: int

    def __str__(self) -> str:
        return f"{self.task}/{self.arm}/{self.seed}"


class ResultStore:
    """Reads and atomically updates the files in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._runs_path = directory / "runs.csv"
        self._settings_path = directory / "settings.json"

    def read_rows(self) -> list[Row]:
        """Return the rows of runs.csv, or an empty list if it does not exist."""
        if not self._runs_path.exists():
            return []
        with self._runs_path.open(newline="") as file:
            return list(csv.DictReader(file))

    def read_completed_runs(self) -> set[RunKey]:
        """Return the keys of the stored runs."""
        return {_get_run_key(row) for row in self.read_rows()}

    def read_settings(self) -> Settings:
        """Return the config that the stored runs share."""
        return json.loads(self._settings_path.read_text())["settings"]

    def update_settings(self, settings: Settings) -> None:
        """Store `settings` for the runs to come.

        Raises:
            ValueError: Stored runs used different settings, so new runs would not be comparable.
        """
        rows = self.read_rows()
        stored = self.read_settings() if rows else {}
        unused_keys = {*TASKS, *SUITE_METHODS}
        for row in rows:
            unused_keys -= {row["task"], row["suite"], TASKS[row["task"]].suite}
        conflicts = [
            key for key in stored if not _is_compatible(key, settings, stored, unused_keys)
        ]
        if conflicts:
            raise ValueError(
                f"{self.directory} contains runs with other settings for {conflicts}. "
                "Pass a different --results directory."
            )
        if stored != settings:
            text = json.dumps({"version": _SETTINGS_VERSION, "settings": settings}, indent=2)
            _write_text(self._settings_path, text + "\n")

    def add_result(self, result: Mapping[str, object]) -> None:
        """Store a run. Each task and method keeps the embedding map of its lowest seed."""
        row = dict(result)
        points = row.pop("map")
        key = _get_run_key(row)
        row |= {name: json.dumps(value) for name, value in row.items() if isinstance(value, list)}
        has_lower_seed = any(
            (other.task, other.arm) == (key.task, key.arm) and other.seed < key.seed
            for other in self.read_completed_runs()
        )
        if points and not has_lower_seed:
            lines = [f"{x:.1f},{y:.1f},{action:.0f}" for x, y, action in np.asarray(points)]
            path = self._get_map_path(key.task, key.arm)
            _write_text(path, "\n".join(["x,y,action", *lines, ""]))
        buffer = io.StringIO()
        rows: list[Mapping[str, object]] = [*self.read_rows(), row]
        writer = csv.DictWriter(buffer, list({**rows[0], **row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=_get_run_key))
        _write_text(self._runs_path, buffer.getvalue())

    def read_embedding_map(self, task: str, method: str) -> np.ndarray:
        """Return rows of (x, y, demonstrated action)."""
        return np.loadtxt(self._get_map_path(task, method), delimiter=",", skiprows=1, ndmin=2)

    def _get_map_path(self, task: str, method: str) -> Path:
        return self.directory / "maps" / f"{task}-{method}.csv"


def _is_compatible(key: str, new: Settings, old: Settings, unused_keys: set[str]) -> bool:
    """Return whether `new[key]` leaves the runs made with `old[key]` valid.

    Nested keys may be added, and those in `unused_keys` changed, except under `trainer`.
    """
    if key != "trainer" and isinstance(new.get(key), dict) and isinstance(old[key], dict):
        return all(_is_compatible(child, new[key], old[key], unused_keys) for child in old[key])
    return key in unused_keys or new.get(key) == old[key]


def _get_run_key(row: Mapping[str, object]) -> RunKey:
    return RunKey(str(row["task"]), str(row["arm"]), int(str(row["seed"])))


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)
