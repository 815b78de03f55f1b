"""Timing cases for `scil_imitation.plots`."""

import io
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from benchmarks.timing.runner import TimingCase, Workload, WorkloadPair
from benchmarks.timing.synthetic import (
    CONTINUOUS_ACTIONS,
    RGB_SHAPE,
    make_trainer,
    make_trajectories,
)
from scil_imitation import SCILBC, Demonstrations, plots


def _make_plot_workload(plot: Callable[..., Figure], *args: object, **kwargs: object) -> Workload:
    return lambda: plot(*args, **kwargs).savefig(io.BytesIO())


def _plot_histograms(values: np.ndarray) -> Figure:
    figure = Figure(figsize=(13, 7), layout="constrained")
    for axes, column in zip(figure.subplots(2, 3).flat, values.T, strict=True):
        axes.hist(column, bins=41)
    return figure


def _prepare_action_plot(plot: Callable[..., Figure], n_steps: int) -> WorkloadPair:
    actions = np.random.default_rng(0).uniform(-1, 1, (n_steps, 6)).astype(np.float32)
    demonstrations = Demonstrations.from_arrays(actions, actions)
    return (
        _make_plot_workload(_plot_histograms, actions),
        _make_plot_workload(plot, demonstrations, CONTINUOUS_ACTIONS),
    )


def _prepare_training_curves() -> WorkloadPair:
    trainer = make_trainer(make_trajectories((8,), 1024), SCILBC, validation=0.5)
    trainer.train(n_batches=200, log_interval=2, progress_bar=False)
    return (
        _make_plot_workload(_plot_histograms, np.zeros((100, 6))),
        _make_plot_workload(plots.training_curves, trainer),
    )


def _prepare_embedding_plot(n_steps: int) -> WorkloadPair:
    demonstrations = Demonstrations(make_trajectories(RGB_SHAPE, 1024))
    policy = make_trainer(demonstrations, SCILBC).policy
    embeddings = np.random.default_rng(0).random((n_steps, policy.features_dim), np.float32)
    return (
        partial(TSNE(init="random").fit_transform, embeddings),
        _make_plot_workload(plots.embeddings, policy, demonstrations, n_steps=n_steps),
    )


def generate_plot_cases() -> Iterator[TimingCase]:
    """Each plot, saved as a PNG, against the matplotlib or scikit-learn call at its core."""
    for plot in (plots.actions, plots.bins):
        for n_steps in (20_000, 200_000):
            name = f"`{plot.__name__}`, {n_steps:,} steps of 6-D Box actions"
            yield TimingCase(name, "Six histograms", partial(_prepare_action_plot, plot, n_steps))
    yield TimingCase("`training_curves`, 100 rows", "Six histograms", _prepare_training_curves)
    for n_steps in (100, 1000):
        name = f"`embeddings`, {n_steps:,} steps"
        yield TimingCase(name, "t-SNE", partial(_prepare_embedding_plot, n_steps))
