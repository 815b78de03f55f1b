"""`evaluate_offline`, against scikit-learn and step-by-step prediction."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sklearn import metrics

from scil_imitation import (
    Demonstrations,
    FlowPolicy,
    SCILPolicy,
    evaluate_offline,
    load_demonstrations,
)
from tests.helpers import VECTOR_SPACE, make_sb3_policy, make_trainer, sample_space
from tests.synthetic_captures import write_capture

ACTION_SPACE = spaces.Dict(
    {"fire": spaces.MultiBinary(1), "stick": spaces.Box(-1, 1, (1,)), "weapon": spaces.Discrete(3)}
)


def test_metrics_match_scikit_learn():
    observations = sample_space(VECTOR_SPACE, 300)
    actions = sample_space(ACTION_SPACE, 300)
    policy = SCILPolicy(VECTOR_SPACE, ACTION_SPACE)
    for name, parameter in policy.action_net.named_parameters():
        if name.endswith("weight"):
            th.nn.init.normal_(parameter)
    table = evaluate_offline(policy, Demonstrations.from_arrays(observations, actions, [100, 300]))
    predictions, _ = policy.predict(observations, deterministic=True)
    scorers = {
        ("fire", "precision"): metrics.precision_score,
        ("fire", "recall"): metrics.recall_score,
        ("stick", "mean_absolute_error"): metrics.mean_absolute_error,
        ("weapon", "accuracy"): metrics.accuracy_score,
        ("weapon", "recall"): metrics.balanced_accuracy_score,
        ("weapon", "precision"): lambda target, prediction: metrics.precision_score(
            target, prediction, average="macro", zero_division=np.nan
        ),
    }
    assert len(table) == 2 * len(scorers)
    for (control, metric), compute_score in scorers.items():
        target = actions[control].ravel()
        prediction = np.ravel([action[control] for action in predictions])
        changes = [i for i in range(300) if i not in (0, 100) and target[i] != target[i - 1]]
        for subset, steps in {"all": list(range(300)), "changes": changes}.items():
            row = table.loc[(control, subset, metric)]
            expected = compute_score(target[steps], prediction[steps])
            assert row["policy"] == pytest.approx(expected, abs=1e-6)
            assert row["step_count"] == len(steps)


def test_baselines_do_not_cross_episodes():
    actions = np.array([[0], [1], [1], [1], [0], [0], [0]])
    demonstrations = Demonstrations.from_arrays(sample_space(VECTOR_SPACE, 7), actions, [4, 7])
    policy = make_sb3_policy(actions=spaces.MultiBinary(1))
    table = evaluate_offline(policy, demonstrations, deterministic=False)
    # The rows are precision and recall on all steps, and then on the one change.
    np.testing.assert_allclose(table["repeat_last"], [1, 2 / 3, np.nan, 0])
    np.testing.assert_allclose(table["most_frequent"], [np.nan, 0, np.nan, 0])
    assert table["step_count"].tolist() == [7, 7, 1, 1]
    assert table.equals(evaluate_offline(policy, demonstrations, deterministic=False))


def test_stateful_policy_runs_through_each_episode():
    space = spaces.Box(-9, 9, (1,))
    policy = FlowPolicy(VECTOR_SPACE, space, chunk_size=4, n_action_steps=3)
    for parameter in policy.action_net.parameters():
        th.nn.init.normal_(parameter, std=0.05)
    observations = sample_space(VECTOR_SPACE, 20)
    actions = []
    state = None
    for step, observation in enumerate(observations):
        action, state = policy.predict(observation, state, np.array([step in (7, 8)]), True)
        actions.append(action)
    table = evaluate_offline(policy, Demonstrations.from_arrays(observations, actions, [7, 8, 20]))
    assert table["policy"].max() < 1e-5
    assert table["most_frequent"].min() > 1e-3


def test_other_preprocessing_is_rejected(tmp_path):
    path = write_capture(tmp_path)
    demonstrations = load_demonstrations(path, size=(16, 16))
    policy = make_trainer(
        demonstrations.observation_space, demonstrations.action_space, demonstrations=demonstrations
    ).policy
    controls = evaluate_offline(policy, demonstrations).index.unique("control")
    assert list(controls) == ["stick", "fire", "weapon"]
    with pytest.raises(ValueError, match="fps=10"):
        evaluate_offline(policy, load_demonstrations(path, size=(16, 16), frame_skip=2))
    with pytest.raises(ValueError, match="crop=None"):
        evaluate_offline(policy, load_demonstrations(path, size=(16, 16), crop=(0, 0, 20, 20)))
