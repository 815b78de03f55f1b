"""Complete evaluation episodes. Unlike `evaluate_policy`, no surplus episodes are simulated."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from benchmarks.type_aliases import Observations, Prediction, StepResult


class EpisodeResult(NamedTuple):
    """An episode's return, and whether it reached the step limit."""

    score: float
    truncated: bool


class _IdleEnv(gym.Wrapper):
    """A no-op replacement for a finished environment, since a VecEnv steps all of its members."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._obs = self.observation_space.sample()

    def step(self, action: object) -> StepResult:
        return self._obs, 0.0, False, False, {}


class RandomPolicy:
    """Samples the action space. imitation's `RandomPolicy` does not support Dict actions."""

    def __init__(self, action_space: gym.Space) -> None:
        self._action_space = action_space

    def predict(self, observation: Observations, *args: object, **kwargs: object) -> Prediction:
        """Return one random action per observation."""
        return np.array([self._action_space.sample() for _ in observation]), None


def run_episodes(
    policy: PolicyPredictor, venv: VecEnv, n_episodes: int, *, deterministic: bool = False
) -> list[EpisodeResult]:
    """Run `n_episodes`, with a fixed quota per environment to avoid a bias toward short ones.

    `venv` must be a monitored DummyVecEnv with array observations, and cannot be reused afterward.
    The arrays of the policy's state must have the environments on their first axis.
    """
    base_venv = venv.unwrapped
    assert isinstance(base_venv, DummyVecEnv)
    envs = base_venv.envs
    remaining = (n_episodes + np.arange(len(envs))) // len(envs)
    obs = venv.reset()
    results = []
    state = None
    episode_starts = np.ones(len(envs), bool)
    while remaining.any():
        active = np.flatnonzero(remaining)
        active_actions, state = policy.predict(
            np.asarray(obs)[active],
            state=state,
            episode_start=episode_starts[active],
            deterministic=deterministic,
        )
        actions = np.zeros((len(envs), *active_actions.shape[1:]), active_actions.dtype)
        actions[active] = active_actions
        obs, _, episode_starts, infos = venv.step(actions)
        for index in active[episode_starts[active]]:
            score = float(infos[index]["episode"]["r"])
            results.append(EpisodeResult(score, bool(infos[index]["TimeLimit.truncated"])))
            remaining[index] -= 1
            if not remaining[index]:
                envs[index] = _IdleEnv(envs[index])
        if state is not None:
            state = tuple(array[remaining[active] > 0] for array in state)
    return results
