"""Storage, frame stacking and round trips of `Demonstrations`."""

import copy
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from imitation.algorithms.bc import BC
from imitation.data import rollout, types
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from scil_imitation import Demonstrations, load_demonstrations
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_trajectories,
    assert_same_weights,
    make_random_batches,
    make_random_trajectories,
    make_sb3_policy,
    make_trained_trainer,
    make_trajectory,
    sample_space,
)

DICT_SPACE = spaces.Dict({"image": IMAGE_SPACE, "vector": VECTOR_SPACE})


class ReplayEnv(gym.Env):
    action_space = DISCRETE_SPACE

    def __init__(self, frames):
        self.observation_space = spaces.Box(0, 255, frames.shape[1:], np.uint8)
        self._frames = iter(frames)

    def reset(self, *, seed=None, options=None):
        return next(self._frames), {}

    def step(self, action):
        return next(self._frames), 0.0, False, False, {}


def stack_with_sb3(episode, depth):
    venv = VecFrameStack(DummyVecEnv([lambda: ReplayEnv(episode.obs)]), depth)
    frames = [venv.reset().copy()] + [venv.step([0])[0].copy() for _ in episode.acts]
    return make_trajectory(np.concatenate(frames), episode.acts)


def stack_with_gymnasium(episode, depth):
    # gymnasium 1.0 renamed it.
    wrapper = getattr(gym.wrappers, "FrameStackObservation", None) or gym.wrappers.FrameStack
    env = wrapper(ReplayEnv(episode.obs), depth)
    frames = [env.reset()[0]] + [env.step(0)[0] for _ in episode.acts]
    return make_trajectory(np.array(frames), episode.acts)


@pytest.mark.parametrize("space", [VECTOR_SPACE, DISCRETE_SPACE, IMAGE_SPACE, DICT_SPACE])
def test_trajectories_round_trip_through_every_source(space, tmp_path):
    trajectories = make_random_trajectories(space, lengths=(5, 1, 7))
    Demonstrations(trajectories).save(tmp_path / "demonstrations")
    for source in (
        trajectories,
        rollout.flatten_trajectories(trajectories),
        load_demonstrations(tmp_path / "demonstrations"),
    ):
        demonstrations = Demonstrations(source)
        assert len(demonstrations) == 13
        assert_same_trajectories(demonstrations, trajectories)


def test_transitions_preserve_truncated_episode_boundaries():
    trajectories = [
        make_trajectory(item.obs, item.acts, terminal=False) for item in make_random_trajectories()
    ]
    assert_same_trajectories(
        Demonstrations(rollout.flatten_trajectories(trajectories)), trajectories
    )


def test_batches_preserve_step_order():
    batches = make_random_batches()
    demonstrations = Demonstrations(iter(batches))
    expected = np.concatenate([batch["obs"] for batch in batches])
    np.testing.assert_array_equal(demonstrations.observations(range(64)), expected)


@given(
    st.sampled_from([(1, 16, 20), (16, 20, 1), (3, 16, 20), (16, 20, 3)]),
    st.lists(st.integers(1, 6), min_size=1, max_size=3),
    st.integers(1, 4),
)
def test_stack_frames_matches_sb3_within_episodes(shape, lengths, depth):
    trajectories = make_random_trajectories(spaces.Box(0, 255, shape, np.uint8), lengths=lengths)
    expected = [stack_with_sb3(episode, depth) for episode in trajectories]
    assert_same_trajectories(Demonstrations(trajectories).stack_frames(depth), expected)


def test_repeat_padding_matches_gymnasium():
    trajectories = make_random_trajectories(spaces.Box(0, 255, (16, 20), np.uint8))
    expected = [stack_with_gymnasium(episode, 4) for episode in trajectories]
    assert_same_trajectories(
        Demonstrations(trajectories).stack_frames(4, padding="repeat"), expected
    )


@pytest.mark.parametrize("stack", [stack_with_sb3, stack_with_gymnasium])
@pytest.mark.parametrize("shape", [(1, 84, 84), (40, 40, 3)])
def test_prestacked_frames_are_deduplicated(stack, shape):
    trajectories = make_random_trajectories(spaces.Box(0, 255, shape, np.uint8), lengths=(150, 150))
    stacks = [stack(episode, 4) for episode in trajectories]
    transitions = rollout.flatten_trajectories(stacks)
    tracemalloc.start()
    demonstrations = Demonstrations(transitions)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 1.2 * sum(episode.obs.nbytes for episode in trajectories)
    assert_same_trajectories(demonstrations, stacks)


def test_fractional_pixels_after_uint8_pixels_are_lossless():
    (original,) = make_random_trajectories(IMAGE_SPACE, lengths=[3])
    trajectories = [
        make_trajectory(original.obs * scale, original.acts) for scale in (1.0, 0.5, 1.0)
    ]
    assert_same_trajectories(Demonstrations(trajectories), trajectories)


def test_memory_mapped_frames_stay_on_disk_and_give_same_weights(tmp_path):
    frames = sample_space(IMAGE_SPACE, 400)
    actions = sample_space(DISCRETE_SPACE, 400)
    np.save(tmp_path / "frames.npy", frames)
    in_memory = Demonstrations.from_arrays(frames, actions, [100, 400])
    in_memory.save(tmp_path / "demonstrations")
    tracemalloc.start()
    mapped = np.load(tmp_path / "frames.npy", mmap_mode="r")
    on_disk = [
        Demonstrations.from_arrays(mapped, actions, [100, 400]),
        load_demonstrations(tmp_path / "demonstrations"),
    ]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < frames.nbytes / 10
    expected = make_trained_trainer(IMAGE_SPACE, demonstrations=in_memory)
    for source in on_disk:
        assert_same_weights(make_trained_trainer(IMAGE_SPACE, demonstrations=source), expected)


def test_save_overwrites_memory_mapped_file(tmp_path):
    trajectories = make_random_trajectories(IMAGE_SPACE)
    Demonstrations(trajectories).save(tmp_path / "demonstrations")
    mapped = load_demonstrations(tmp_path / "demonstrations")
    mapped.stack_frames(2).save(tmp_path / "demonstrations")
    assert_same_trajectories(mapped, trajectories)
    assert_same_trajectories(
        load_demonstrations(tmp_path / "demonstrations"), mapped.stack_frames(2)
    )


@pytest.mark.parametrize("make_source", [make_random_trajectories, make_random_batches])
@pytest.mark.parametrize("space", [VECTOR_SPACE, IMAGE_SPACE])
def test_training_does_not_modify_source_arrays(make_source, space):
    source = make_source(space, spaces.Box(-1, 1, (2,)))
    before = copy.deepcopy(source)
    make_trained_trainer(space, spaces.Box(-1, 1, (2,)), demonstrations=source)
    for expected, actual in zip(before, source, strict=True):
        if isinstance(actual, types.Trajectory):
            expected = vars(expected)
            actual = vars(actual)
        np.testing.assert_equal(actual, expected)
        assert actual["obs"].flags.writeable


def test_imitation_bc_accepts_demonstrations():
    trajectories = make_random_trajectories()
    trainers = []
    policy = make_sb3_policy()
    for source in (trajectories, Demonstrations(trajectories)):
        options = {"demonstrations": source, "policy": copy.deepcopy(policy), "batch_size": 64}
        trainers.append(make_trained_trainer(cls=BC, **options))
    assert_same_weights(*trainers, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Demonstrations([]), "no demonstrations"),
        (lambda: Demonstrations.from_arrays(np.zeros((3, 2)), np.zeros(4)), "3 observations"),
        (lambda: Demonstrations.from_arrays(np.zeros((3, 2)), np.zeros(3), [2]), "episode_ends"),
        (lambda: Demonstrations(make_random_trajectories()).stack_frames(10**7), "depth="),
        (lambda: Demonstrations(make_random_trajectories(IMAGE_SPACE)).stack_frames(0), "depth=0"),
    ],
)
def test_invalid_input_raises_value_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()
