"""The report's figures. Each `render_*` function saves images and returns Markdown blocks."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.embedding_plot import save_embedding_plot
from benchmarks.environments import procgen
from benchmarks.report.runs import RunTable
from benchmarks.results import ResultStore
from benchmarks.tasks import TASKS
from scil_imitation import atari

_ACTION_NAMES = {"atari": atari.ACTION_MEANINGS, "procgen": procgen.ACTION_MEANINGS}


def _plot_curves(runs: RunTable, column: str, label: str, unit: str = "samples") -> Figure:
    n_columns = min(3, len(runs.tasks))
    n_rows = math.ceil(len(runs.tasks) / n_columns)
    figure = Figure(figsize=(4 * n_columns + 1.5, 3.2 * n_rows), layout="constrained")
    for index, task in enumerate(runs.tasks, start=1):
        axes = figure.add_subplot(n_rows, n_columns, index, title=task)
        axes.set(xlabel=f"thousands of {unit}", ylabel=label)
        for method in runs.methods:
            points = runs.compute_mean_curve(task, method, column)
            axes.plot(points[:, 0] / 1000, points[:, -1], ".-", label=method)
    return figure


def _save_figure(figure: Figure, path: Path, caption: str) -> str:
    """Add a legend, save the figure and return its Markdown image link."""
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)
    return f"![{caption}]({path.parent.name}/{path.name})"


def render_learning_curves(runs: RunTable, path: Path, unit: str = "samples") -> list[str]:
    """Plot the mean score against `unit`, with the random policy's score for reference."""
    figure = _plot_curves(runs, "curve", "score", unit)
    for axes, task in zip(figure.axes, runs.tasks, strict=True):
        random_score = runs.get_values(task, runs.methods[0], "random_score").mean()
        axes.axhline(random_score, color="grey", linestyle=":", label="random")
    return ["### Learning curves", _save_figure(figure, path, f"Score against {unit}")]


def render_validation_curves(runs: RunTable, path: Path) -> list[str]:
    """Plot the mean validation error against training samples."""
    figure = _plot_curves(runs, "validation", "error")
    return [
        "### Validation error",
        "The stick's squared error on held-out episodes, divided by its variance.",
        _save_figure(figure, path, "Validation error against samples"),
    ]


def render_embeddings(runs: RunTable, store: ResultStore, directory: Path) -> list[str]:
    """Plot the stored t-SNE maps, with one image per task."""
    blocks = [
        "### Embeddings",
        "t-SNE of demonstrated observations for each method's first seed, coloured by action.",
    ]
    for task in runs.tasks:
        maps = {method: store.read_embedding_map(task, method) for method in runs.methods}
        actions = maps[runs.methods[0]][:, 2].astype(int)
        points = {f"{task}: {method}": rows[:, :2] for method, rows in maps.items()}
        action_names = _ACTION_NAMES[TASKS[task].suite]
        save_embedding_plot(points, actions, action_names, directory / f"{task}.png")
        blocks.append(f"![Embeddings of {task}]({directory.name}/{task}.png)")
    return blocks
