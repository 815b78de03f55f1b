"""`evaluate` and `embedding_quality`."""

import av
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy import stats
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

from scil_imitation import Demonstrations, embedding_quality, evaluate
from tests.helpers import DISCRETE_SPACE, VECTOR_SPACE, make_sb3_policy


class IncreasingLengthEnv(gym.Env):
    """Episode n lasts 3 + n steps, and the rendered gray level is 50 times the step index."""

    observation_space = VECTOR_SPACE
    action_space = DISCRETE_SPACE
    render_mode = "rgb_array"
    _length = 2

    def reset(self, *, seed=None, options=None):
        self._length += 1
        self._step = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self._step += 1
        return np.zeros(4, np.float32), 2.0, self._step == self._length, False, {}

    def render(self):
        return np.full((33, 47, 3), 50 * self._step, np.uint8)


def test_evaluate_reports_returns_and_confidence_interval():
    result = evaluate(make_sb3_policy(), IncreasingLengthEnv(), 4)
    assert result.returns == [6, 8, 10, 12]
    assert result.lengths == [3, 4, 5, 6]
    assert result.mean == 9
    expected = stats.ttest_1samp([6, 8, 10, 12], 0).confidence_interval()
    assert result.interval == pytest.approx(tuple(expected))
    assert str(result) == "9 (95%: 4.891 to 13.11) over 4 episodes"


@pytest.mark.parametrize(("n_envs", "n_episodes"), [(1, 2), (3, 1)])
def test_evaluate_records_one_episode(n_envs, n_episodes, tmp_path):
    evaluate(
        make_sb3_policy(),
        DummyVecEnv([IncreasingLengthEnv] * n_envs),
        n_episodes,
        video=tmp_path / "a.mp4",
    )
    with av.open(str(tmp_path / "a.mp4")) as video:
        gray_levels = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode(video=0)]
    assert gray_levels == pytest.approx([50, 100], abs=4)


def test_video_requires_rgb_array_render_mode(tmp_path):
    with pytest.raises(ValueError, match="rgb_array"):
        evaluate(make_sb3_policy(), gym.make("CartPole-v1"), video=tmp_path / "a.mp4")


class IdentityExtractor(FlattenExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.unused = th.nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("encoded_variable", "rank", "accuracy"), [("action", 3, 1), ("episode", 4, None)]
)
def test_embedding_quality_of_one_hot_embeddings(encoded_variable, rank, accuracy):
    episodes = np.arange(48) // 12
    actions = np.arange(48) % 3 if encoded_variable == "action" else episodes % 3
    obs = np.eye(4)[actions if encoded_variable == "action" else episodes]
    demonstrations = Demonstrations.from_arrays(obs, actions, [12, 24, 36, 48])
    metrics = embedding_quality(
        make_sb3_policy(features_extractor_class=IdentityExtractor), demonstrations
    )
    assert metrics["effective_rank"] == pytest.approx(rank)
    if accuracy:
        assert metrics["neighbour_accuracy"] == 1
        assert metrics["chance_accuracy"] == pytest.approx(1 / 3)
    else:
        # Neighbors from the same episode would give an accuracy of 1.
        assert metrics["neighbour_accuracy"] <= 0.5
