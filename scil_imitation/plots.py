"""Plots of training metrics, embeddings and actions. Each function returns a matplotlib figure."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from gymnasium.spaces import Space
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.frame_store import FrameStore
from scil_imitation.evaluation.control_statistics import find_changes, flatten_controls
from scil_imitation.evaluation.embeddings import compute_tsne, embed
from scil_imitation.space_utils import images
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.discretizer import ActionDiscretizer, BinCounts
from scil_imitation.type_aliases import DemonstrationSource
from scil_imitation.utils.argument_checks import require_between, require_count

_MAX_SUBPLOT_COUNT = 24
_MAX_COLOR_COUNT = 9
_MAX_CAPTION_LINE_COUNT = 6
# For each subplot title, the legend label of each logged metric.
_CURVE_LABELS: dict[str, dict[str, str | None]] = {
    "Prediction loss": {"neglogp": "training batch", "validation_loss": "held out"},
    "SupCon loss": {"supcon_loss": None},
    "Cosine similarity": {
        "supcon_positive_similarity": "positives",
        "supcon_negative_similarity": "negatives",
    },
    "Held-out accuracy": {"validation_accuracy": None},
    "Held-out error of continuous actions": {"validation_error": None},
    "Return": {"return_mean": None},
    "Score": {"score": None},
}


class SupportsHistory(Protocol):
    """A trainer that keeps its logged metrics, such as `SCILBC`."""

    @property
    def history(self) -> Sequence[Mapping[str, float | None]]:
        """One row of metrics for each log step."""


def training_curves(trainer: SupportsHistory) -> Figure:
    """Plot the logged metrics against the number of updates.

    Args:
        trainer: A `SCILBC`. Its `history` spans all calls of `train`, and is saved with it.

    Raises:
        ValueError: If the history is empty.
    """
    rows = trainer.history
    if not rows:
        raise ValueError("trainer.history is empty: call trainer.train first.")
    logged_keys = {key for row in rows for key, value in row.items() if value is not None}
    titles = [title for title, labels in _CURVE_LABELS.items() if logged_keys & labels.keys()]
    figure, subplots = _create_subplots(titles)
    for subplot, title in zip(subplots, titles, strict=True):
        labels = _CURVE_LABELS[title]
        for key, label in labels.items():
            if key in logged_keys:
                points = [(row["updates"], row[key]) for row in rows if row.get(key) is not None]
                subplot.plot(*zip(*points, strict=True), ".-", label=label)
        subplot.set_xlabel("updates")
        if len(labels) > 1:
            subplot.legend()
    return figure


def embeddings(
    policy: ActorCriticPolicy,
    demonstrations: DemonstrationSource,
    *,
    n_steps: int = 1000,
    names: Sequence[str] | None = None,
) -> Figure:
    """Plot a t-SNE projection of the embeddings, colored by one action dimension per subplot.

    Args:
        policy: Any SB3 actor-critic policy.
        demonstrations: Any source that `Demonstrations` accepts.
        n_steps: The maximum number of points.
        names: The names of a Discrete space's actions, or else of the action dimensions.

    Raises:
        ValueError: If `names` has the wrong length.
    """
    demonstrations = Demonstrations(demonstrations)
    layout = ActionLayout(policy.action_space)
    titles, value_names = _build_labels(layout, names, demonstrations)
    embedded = embed(policy, demonstrations, n_steps)
    x, y = compute_tsne(embedded.vectors).T
    flat_actions = layout.flatten(embedded.actions.numpy())
    figure, subplots = _create_subplots(titles)
    for column, subplot in enumerate(subplots):
        values = flat_actions[:, column]
        subplot.set(xticks=[], yticks=[])
        if column in layout.continuous_columns:
            figure.colorbar(subplot.scatter(x, y, c=values, s=6))
            continue
        unique_values, counts = np.unique(values, return_counts=True)
        frequent_values = unique_values[np.argsort(-counts, kind="stable")[:_MAX_COLOR_COUNT]]
        is_rare = ~np.isin(values, frequent_values)
        if is_rare.any():
            subplot.scatter(x[is_rare], y[is_rare], s=6, c="black", label="others")
        for value in frequent_values:
            mask = values == value
            subplot.scatter(x[mask], y[mask], s=6, label=value_names.get(value, f"{value:.0f}"))
        subplot.legend(loc="center left", bbox_to_anchor=(1, 0.5), markerscale=2)
    return figure


def actions(
    demonstrations: DemonstrationSource, action_space: Space, *, names: Sequence[str] | None = None
) -> Figure:
    """Plot a histogram of each dimension of the demonstrated actions.

    Args:
        demonstrations: Any source that `Demonstrations` accepts.
        action_space: The space of the actions.
        names: The names of a Discrete space's actions, or else of the action dimensions.

    Raises:
        ValueError: If the actions do not match `action_space`, or `names` has the wrong length.
    """
    demonstrations = Demonstrations(demonstrations)
    layout = ActionLayout(action_space)
    titles, value_names = _build_labels(layout, names, demonstrations)
    flat_actions = _validate_and_flatten_actions(demonstrations, layout)
    figure, subplots = _create_subplots(titles)
    for column, subplot in enumerate(subplots):
        if column in layout.continuous_columns:
            subplot.hist(flat_actions[:, column], bins=41)
            subplot.locator_params("x", nbins=6)
        else:
            _plot_value_counts(subplot, flat_actions[:, column])
        if value_names:
            subplot.set_xticks(list(value_names), list(value_names.values()), rotation=90)
        subplot.set_ylabel("steps")
    return figure


def bins(
    demonstrations: DemonstrationSource,
    action_space: Space,
    n_bins: BinCounts = 5,
    *,
    quantiles: bool = True,
    names: Sequence[str] | None = None,
) -> Figure:
    """Plot the step count of each bin of each continuous dimension, and of each joint label.

    Args:
        demonstrations: Any source that `Demonstrations` accepts.
        action_space: The space of the actions.
        n_bins: The number of bins of the continuous dimensions.
        quantiles: Whether the bin edges are quantiles of the actions. False gives the SCIL paper's
            bins, which `positives="bins"` uses.
        names: The names of a Discrete space's actions, or else of the action dimensions.

    Raises:
        ValueError: If the actions do not match `action_space`, or `names` has the wrong length.
    """
    demonstrations = Demonstrations(demonstrations)
    discretizer = ActionDiscretizer(action_space, n_bins, quantiles=quantiles)
    layout = discretizer.layout
    flat_actions = _validate_and_flatten_actions(demonstrations, layout)
    columns = layout.continuous_columns[layout.continuous_columns < _MAX_SUBPLOT_COUNT]
    titles, _ = _build_labels(layout, names, demonstrations)
    bin_indices = discretizer.compute_bin_indices(flat_actions)
    figure, subplots = _create_subplots([*(titles[column] for column in columns), "Joint labels"])
    label_subplot = subplots.pop()
    for column, subplot in zip(columns, subplots, strict=True):
        _plot_value_counts(subplot, bin_indices[:, column])
        subplot.set(xlabel="bin", ylabel="steps")
    _, label_counts = np.unique(discretizer(flat_actions).numpy(), return_counts=True)
    label_subplot.stairs(np.sort(label_counts)[::-1], fill=True)
    label_subplot.set(xlabel="labels, most frequent first", ylabel="steps")
    return figure


def frames(demonstrations: DemonstrationSource, *, n_rows: int = 6, n_steps: int = 7) -> Figure:
    """Plot rows of consecutive frames with their actions, to show whether the two are aligned.

    Each row is around a large change of one control, and the rows are spread over the steps. The
    effect of an action should first be visible in the frame after it.

    Args:
        demonstrations: Any source that `Demonstrations` accepts. The newest frame of the first
            image stack is shown, with the controls that are not zero.
        n_rows: The maximum number of rows.
        n_steps: The number of steps in a row.

    Raises:
        ValueError: If the observations have no image.
    """
    for name, count in {"n_rows": n_rows, "n_steps": n_steps}.items():
        require_count(name, count)
        require_between(name, count, 1, _MAX_SUBPLOT_COUNT)
    dataset = Demonstrations(demonstrations)
    stores = [column for column in dataset.columns.values() if isinstance(column, FrameStore)]
    if not stores:
        raise ValueError(f"demonstrations={dataset} holds no images to plot.")
    values = flatten_controls(dataset)
    names = _escape_mathtext(dataset.control_names)
    is_categorical = np.array([control.kind == "categorical" for control in dataset.controls])
    change_steps = _select_change_steps(values, dataset.episode_ends, n_rows)
    _, height, width = images.get_plane_shape(stores[0].image_shape)
    row_height = 2 * max(0.9, 1.9 * min(height / width, 2))
    figure = Figure(figsize=(2 * n_steps, row_height * len(change_steps)))
    # A constrained layout of this many subplots would take seconds.
    margin = 1 / len(change_steps)
    figure.subplots_adjust(0.01, 0.35 * margin, 0.99, 1 - 0.15 * margin, wspace=0.04, hspace=1)
    for row, change_step in zip(
        figure.subplots(len(change_steps), n_steps, squeeze=False), change_steps, strict=True
    ):
        episode = int(dataset.episode_ends.searchsorted(change_step, side="right"))
        episode_steps, _ = dataset.get_episode_indices(episode)
        first_index = max(0, change_step - episode_steps[0] - n_steps // 3)
        steps = episode_steps[first_index : first_index + n_steps]
        for subplot in row[len(steps) :]:
            subplot.set_axis_off()
        for subplot, step in zip(row, steps, strict=False):
            subplot.imshow(_get_newest_frame(dataset, stores[0], step), cmap="gray")
            subplot.set(xticks=[], yticks=[])
            subplot.set_title(f"episode {episode}, step {step - episode_steps[0]}", fontsize=8)
            columns = np.flatnonzero((values[step] != 0) | is_categorical)[:_MAX_CAPTION_LINE_COUNT]
            subplot.set_xlabel("\n".join(f"{names[i]} {values[step, i]:.5g}" for i in columns))
    return figure


def _select_change_steps(values: np.ndarray, episode_ends: np.ndarray, count: int) -> list[int]:
    """Return the step of the largest increase of one control in each of `count` equal ranges."""
    increases = np.diff(values, axis=0, prepend=values[:1]) * find_changes(values, episode_ends)
    selection_counts = np.zeros(values.shape[1])
    selected_steps = []
    for steps in np.array_split(np.arange(len(values)), min(count, len(values))):
        has_increase = (increases[steps] > 0).any(axis=0)
        column = np.where(has_increase, selection_counts, np.inf).argmin()
        selection_counts[column] += 1
        selected_steps.append(int(steps[increases[steps, column].argmax()]))
    return selected_steps


def _get_newest_frame(dataset: Demonstrations, store: FrameStore, step: int) -> np.ndarray:
    """Return the last frame of a step's stack, as RGB of shape (H, W, 3) or gray of (H, W)."""
    (planes,) = images.to_planes(store[dataset.get_observation_rows(np.array([step]))])
    is_grayscale = dataset.preprocessing is not None and dataset.preprocessing.grayscale
    if is_grayscale or len(planes) % 3:
        return planes[-1]
    pixels = planes[-3:].transpose(1, 2, 0)
    return pixels if pixels.dtype == np.uint8 else (pixels - pixels.min()) / (np.ptp(pixels) or 1)


def _validate_and_flatten_actions(
    demonstrations: Demonstrations, layout: ActionLayout
) -> np.ndarray:
    """Return the demonstrated actions as floats of shape (N, layout.size)."""
    action_array = demonstrations.match_action_space(layout.space).actions
    layout.validate(action_array)
    return layout.flatten(action_array).astype(float)


def _plot_value_counts(subplot: Axes, values: np.ndarray) -> None:
    subplot.bar(*np.unique(values, return_counts=True))
    subplot.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _build_labels(
    layout: ActionLayout, names: Sequence[str] | None, demonstrations: Demonstrations
) -> tuple[list[str], dict[float, str]]:
    """Return the titles of the plotted dimensions, and the names of a Discrete space's values."""
    titles = []
    for key in layout.parts:
        title = key or "action"
        width = layout.columns[key].stop - layout.columns[key].start
        titles += [f"{title}[{index}]" if width > 1 else title for index in range(width)]
    is_discrete = layout.size == len(layout.categorical_columns) == 1
    if names is None:
        preprocessing = demonstrations.match_action_space(layout.space).preprocessing
        if preprocessing and len(preprocessing.controls) == len(titles):
            titles = [control.name for control in preprocessing.controls]
        return _escape_mathtext(titles)[:_MAX_SUBPLOT_COUNT], {}
    if is_discrete:
        values = np.arange(layout.low[0], layout.high[0] + 1)
        _require_name_count(names, len(values), layout.space)
        return ["action"], dict(zip(values, _escape_mathtext(names), strict=True))
    _require_name_count(names, len(titles), layout.space)
    return _escape_mathtext(names)[:_MAX_SUBPLOT_COUNT], {}


def _require_name_count(names: Sequence[str], expected_count: int, space: Space) -> None:
    if len(names) != expected_count:
        raise ValueError(f"names has {len(names)} entries, but {space} needs {expected_count}.")


def _escape_mathtext(labels: Sequence[str]) -> list[str]:
    # matplotlib parses the text between two dollar signs as a formula.
    return [str(label).replace("$", r"\$") for label in labels]


def _create_subplots(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    column_count = 2 if len(titles) == 4 else min(3, len(titles))
    row_count = math.ceil(len(titles) / column_count)
    figure = Figure(figsize=(4.2 * column_count + 0.8, 3.4 * row_count), layout="constrained")
    subplots = [
        figure.add_subplot(row_count, column_count, index, title=title)
        for index, title in enumerate(titles, start=1)
    ]
    return figure, subplots
