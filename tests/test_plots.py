"""The data that each function of `plots` displays."""

import numpy as np
import pytest
from gymnasium import spaces

from scil_imitation import Demonstrations, plots
from tests.helpers import (
    DISCRETE_SPACE,
    VECTOR_SPACE,
    get_log_rows,
    make_random_trajectories,
    make_trained_trainer,
    make_trainer,
)
from tests.test_mixed_actions import GAMEPAD_SPACE


def test_training_curves_span_train_calls():
    trainer = make_trainer(validation=0.3)
    for _ in range(2):
        trainer.train(n_batches=3, log_interval=2, progress_bar=False)
    loss_subplot, *other_subplots = plots.training_curves(trainer).axes
    assert loss_subplot.lines[1].get_xdata().tolist() == [1, 3, 4, 6]
    assert list(loss_subplot.lines[1].get_ydata()) == [
        row["bc/validation_loss"] for row in get_log_rows(trainer)
    ]
    assert other_subplots[-1].get_title() == "Held-out accuracy"


def test_bins_counts_steps():
    actions = np.r_[-9:0, [0] * 30, 1:10]
    demonstrations = Demonstrations.from_arrays(np.zeros((48, 4)), actions)
    action_space = spaces.Box(-99, 99, (1,))
    for quantiles, counts in [(True, [9, 30, 9]), (False, [48])]:
        axes, _ = plots.bins(demonstrations, action_space, quantiles=quantiles).axes
        assert [bar.get_height() for bar in axes.patches] == counts


def test_actions_counts_steps_and_validates_names():
    demonstrations = Demonstrations.from_arrays(np.zeros((3, 4)), [0, 2, 2])
    figure = plots.actions(demonstrations, DISCRETE_SPACE, names=["wait", r"$\buy$", "fire"])
    figure.draw_without_rendering()
    assert [(bar.get_center()[0], bar.get_height()) for bar in figure.axes[0].patches] == [
        (0, 1),
        (2, 2),
    ]
    with pytest.raises(ValueError, match="needs 3"):
        plots.actions(demonstrations, DISCRETE_SPACE, names=["wait"])


def test_embeddings_are_colored_by_each_action_dimension():
    demonstrations = make_random_trajectories(VECTOR_SPACE, GAMEPAD_SPACE)
    policy = make_trained_trainer(VECTOR_SPACE, GAMEPAD_SPACE).policy
    subplots = plots.embeddings(policy, demonstrations).axes[:6]
    titles = ["buttons[0]", "buttons[1]", "buttons[2]", "stick[0]", "stick[1]", "weapon"]
    assert [axes.get_title() for axes in subplots] == titles
    actions = Demonstrations(demonstrations).actions
    np.testing.assert_array_equal(subplots[4].collections[0].get_array(), actions["stick"][:, 1])
    sizes = {
        int(scatter.get_label()): len(scatter.get_offsets()) for scatter in subplots[5].collections
    }
    assert sizes == dict(zip(*np.unique(actions["weapon"], return_counts=True), strict=True))
