"""Joining demonstrations, splitting one long episode, and stacking vectors."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from scil_imitation import SCILBC, Demonstrations


def make_counter(length, start=0, episode_ends=None):
    """Return demonstrations whose observation is the step's index, plus `start`."""
    steps = start + np.arange(length)
    return Demonstrations.from_arrays(steps[:, None].astype(np.float32), steps % 3, episode_ends)


def get_values(demonstrations):
    return demonstrations.observations(range(len(demonstrations))).ravel().astype(int)


def test_join_keeps_episodes_and_preprocessing():
    frames = np.random.default_rng(0).integers(256, size=(7, 16, 16, 1), dtype=np.uint8)
    expected = Demonstrations.from_arrays(frames, np.arange(7), [2, 4, 7]).stack_frames(2)
    parts = [expected.select([0, 1]), expected.select([2])]
    for joined in (Demonstrations(parts), parts[0] + parts[1]):
        assert list(joined) == list(expected)
        assert joined.preprocessing == expected.preprocessing
    repeated = Demonstrations.from_arrays(frames, np.arange(7)).stack_frames(2, padding="repeat")
    with pytest.raises(ValueError, match=r"item 1.*padding='zeros' and 'repeat'"):
        expected + repeated
    with pytest.raises(ValueError, match="shapes"):
        expected + make_counter(5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("length", "episode_ends"), [(400, None), (3000, [20, 3000])])
def test_long_episode_is_split_by_blocks_with_gaps(length, episode_ends, seed):
    demonstrations = make_counter(length, episode_ends=episode_ends)
    train, held_out = demonstrations.split(0.2, np.random.default_rng(seed))
    assert len(held_out) == pytest.approx(0.2 * length, rel=0.05)
    assert len(train) >= 0.8 * length - 8 * 20 - 30
    for part in (train, held_out):
        assert (part.actions == get_values(part) % 3).all()
        assert all((np.diff(episode.obs[:-1, 0]) == 1).all() for episode in part)
    first, second = (values[values >= 20] for values in map(get_values, (train, held_out)))
    assert np.abs(first[:, None] - second).min() == 21


def test_gap_covers_frame_stack():
    train, held_out = make_counter(1000).stack_frames(50).split(0.1, np.random.default_rng(0))
    assert not (set(get_values(train)) & set(get_values(held_out))) - {0}


def test_blocks_keep_their_sets_when_episodes_are_added():
    assignments = {}
    first = make_counter(500)
    train, held_out = first.split(0.1, np.random.default_rng(0), assignments)
    grown = make_counter(900, 1000, [300, 600, 900]) + first
    for before, after in zip(
        (train, held_out), grown.split(0.1, np.random.default_rng(1), assignments), strict=True
    ):
        assert [value for value in get_values(after) if value < 500] == get_values(before).tolist()


def test_trainer_validates_on_one_episode():
    demonstrations = make_counter(200)
    trainer = SCILBC(
        observation_space=demonstrations.observation_space,
        action_space=demonstrations.action_space,
        demonstrations=demonstrations,
        validation=0.1,
        rng=np.random.default_rng(0),
    )
    trainer.train(n_batches=2, log_interval=1, progress_bar=False)
    assert trainer.history[-1]["validation_loss"] > 0


class RandomObservationEnv(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space
        self.observations = []
        space.seed(0)

    def reset(self, **_):
        return self.step(0)[0], {}

    def step(self, action):
        self.observations.append(self.observation_space.sample())
        return self.observations[-1], 0, False, False, {}


@pytest.mark.parametrize(
    "space",
    [
        gym.spaces.Box(-1, 1, (3,)),
        gym.spaces.Box(-1, 1, (2, 3)),
        gym.spaces.Box(0, 255, (7, 7, 3), np.uint8),
        gym.spaces.Box(0, 255, (3, 7, 7), np.uint8),
    ],
)
def test_stacked_vectors_match_vec_frame_stack(space):
    env = RandomObservationEnv(space)
    venv = VecFrameStack(DummyVecEnv([lambda: env]), 3)
    expected = [venv.reset()[0].copy(), *(venv.step([0])[0][0].copy() for _ in range(4))]
    observations = np.array(env.observations * 2)
    stacked = Demonstrations.from_arrays(observations, np.zeros(10), [5, 10]).stack_frames(3)
    np.testing.assert_array_equal(stacked.observations(range(10)), expected * 2)
    assert stacked.observation_space.shape == venv.observation_space.shape
    np.testing.assert_array_equal(stacked.preprocessing.stack_frames(observations[:2]), expected[1])


def test_dict_stacks_vectors_only_without_images():
    observations = {"speed": np.array([[1.0], [2.0]]), "gear": np.array([3, 4])}
    stacked = Demonstrations.from_arrays(observations, [0, 1]).stack_frames(2, padding="repeat")
    assert stacked.observations([0, 1])["speed"].tolist() == [[1, 1], [1, 2]]
    assert stacked.observations([0, 1])["gear"].tolist() == [[3, 3], [3, 4]]
    observations["screen"] = np.zeros((2, 16, 16, 3), np.uint8)
    space = Demonstrations.from_arrays(observations, [0, 1]).stack_frames(2).observation_space
    assert (space["screen"].shape, space["speed"].shape) == ((16, 16, 6), (1,))
