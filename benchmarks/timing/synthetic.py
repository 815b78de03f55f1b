"""Synthetic trajectories, a synthetic environment and trainer factories for the timing cases."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from imitation.algorithms.bc import BC
from imitation.data.types import Trajectory, assert_not_dictobs
from imitation.util import logger
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy

from benchmarks.timing.runner import Workload
from benchmarks.type_aliases import Info, ResetResult, StepResult

Shape = tuple[int, ...]
PolicyFactory = Callable[[spaces.Space, spaces.Space], ActorCriticPolicy]
TrainerT = TypeVar("TrainerT", bound=BC)

DISCRETE_ACTIONS = spaces.Discrete(9)
CONTINUOUS_ACTIONS = spaces.Box(-1, 1, (6,))
STACK_SHAPE = (4, 84, 84)
RGB_SHAPE = (3, 64, 64)
EPISODE_LENGTH = 512


def format_shape(shape: Shape) -> str:
    """Return a label such as "4x84x84" or "8 values"."""
    return "x".join(map(str, shape)) if len(shape) > 1 else f"{shape[0]} values"


def make_observation_space(shape: Shape) -> spaces.Box:
    """Return a uint8 space for an image shape and a float32 space for a vector shape."""
    return spaces.Box(0, 255, shape, np.uint8 if len(shape) > 1 else np.float32)


def make_trajectories(
    shape: Shape, n_steps: int, action_space: spaces.Space = DISCRETE_ACTIONS
) -> list[Trajectory]:
    """Return at least one random episode. Four-channel images overlap like a frame stack."""
    rng = np.random.default_rng(0)
    action_space.seed(0)
    dtype = make_observation_space(shape).dtype
    episodes = []
    for _ in range(max(1, n_steps // EPISODE_LENGTH)):
        if len(shape) == 3 and shape[0] == 4:
            frames = rng.integers(256, size=(EPISODE_LENGTH + 4, *shape[1:]), dtype=np.uint8)
            obs = frames[np.arange(EPISODE_LENGTH + 1)[:, None] + np.arange(4)]
        else:
            obs = rng.integers(256, size=(EPISODE_LENGTH + 1, *shape), dtype=np.uint8)
        acts = np.array([action_space.sample() for _ in range(EPISODE_LENGTH)])
        episodes.append(Trajectory(obs.astype(dtype, copy=False), acts, None, True))
    return episodes


class NoiseEnv(gym.Env):
    """An environment with uniformly random observations and fixed-length episodes."""

    action_space = DISCRETE_ACTIONS
    episode_length = 128

    def __init__(self, shape: Shape) -> None:
        self.observation_space = make_observation_space(shape)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        self._step_count = -1
        return self.step(0)[0], {}

    def step(self, action: int) -> StepResult:
        self._step_count += 1
        obs = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        terminated = self._step_count == self.episode_length
        return obs.astype(self.observation_space.dtype), 0.0, terminated, False, {}


def make_sb3_policy(
    observation_space: spaces.Space, action_space: spaces.Space, **policy_kwargs: object
) -> ActorCriticPolicy:
    """Return SB3's default policy: `NatureCNN` for images, otherwise two layers of 64 units."""
    is_image = len(observation_space.shape or ()) > 1
    policy_class: Callable[..., ActorCriticPolicy] = (
        ActorCriticCnnPolicy if is_image else ActorCriticPolicy
    )
    return policy_class(observation_space, action_space, lambda _: 0.0, **policy_kwargs)


def make_trainer(
    demonstrations: Iterable[Trajectory],
    trainer_class: Callable[..., TrainerT],
    make_policy: PolicyFactory | None = None,
    action_space: spaces.Space = DISCRETE_ACTIONS,
    **trainer_kwargs: object,
) -> TrainerT:
    """Return a seeded trainer with no log output. `make_policy=None` gives its default policy."""
    first_observations = assert_not_dictobs(next(iter(demonstrations)).obs)
    observation_space = make_observation_space(first_observations.shape[1:])
    th.manual_seed(0)
    return trainer_class(
        observation_space=observation_space,
        action_space=action_space,
        demonstrations=demonstrations,
        policy=make_policy(observation_space, action_space) if make_policy else None,
        rng=np.random.default_rng(0),
        custom_logger=logger.configure(format_strs=[]),
        **trainer_kwargs,
    )


def make_training_workload(trainer: BC, n_batches: int) -> Workload:
    """Return a workload that runs `n_batches` updates."""
    return partial(trainer.train, n_batches=n_batches, progress_bar=False)
