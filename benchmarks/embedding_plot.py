"""Scatter plots of two-dimensional embeddings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def save_embedding_plot(
    maps: Mapping[str, np.ndarray], actions: np.ndarray, action_names: Sequence[str], path: Path
) -> None:
    """Save one scatter plot per policy, colored by demonstrated action.

    Args:
        maps: Plot title to points of shape (n, 2), all for the same observations.
        actions: Action indices of shape (n,).
        action_names: The legend label of each action index.
        path: The image file.
    """
    figure = Figure(figsize=(4 * len(maps) + 1.5, 4), layout="constrained")
    for index, (title, points) in enumerate(maps.items(), start=1):
        axes = figure.add_subplot(1, len(maps), index, title=title, xticks=[], yticks=[])
        for action in np.unique(actions):
            x, y = points[actions == action].T
            axes.scatter(x, y, s=8, label=action_names[action])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", markerscale=2)
    figure.savefig(path, dpi=90)
