"""Collection of DAgger episodes, for array and Dict observations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from imitation.algorithms import dagger
from imitation.data import rollout, types
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

EpisodeWriter = Callable[[types.Trajectory, str, np.random.Generator], None]
"""Takes an episode, the prefix of its file name, and the generator for the rest of the name."""


class EpisodeCollector(dagger.InteractiveTrajectoryCollector):
    """imitation's collector, extended to Dict observations.

    Args:
        write_episode: Called with each finished episode, whose actions are the expert's.
        **kwargs: The arguments of `InteractiveTrajectoryCollector`.
    """

    def __init__(self, *, write_episode: EpisodeWriter, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._write_episode = write_episode

    def reset(self) -> VecEnvObs:  # type: ignore[override]
        """Reset the environments, and start recording an episode in each."""
        observations = self.venv.reset()
        indexable = _make_indexable(observations)
        self.traj_accum = rollout.TrajectoryAccumulator()
        for env_index, observation in enumerate(indexable):
            self.traj_accum.add_step({"obs": observation}, key=env_index)
        self._last_obs = indexable
        self._last_user_actions = None
        self._is_reset = True
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        """Finish the step, record the expert's actions, and write the episodes that ended."""
        observations, rewards, dones, infos = self.venv.step_wait()
        assert self.traj_accum is not None
        assert self._last_user_actions is not None
        indexable = _make_indexable(observations)
        self._last_obs = indexable
        finished_episodes = self.traj_accum.add_steps_and_auto_finish(
            self._last_user_actions, indexable, rewards, dones, infos
        )
        for index, episode in enumerate(finished_episodes):
            self._write_episode(episode, f"dagger-demo-{index}", self.rng)
        return observations, rewards, dones, infos


def _make_indexable(observations: VecEnvObs) -> Any:
    """Wrap a dict in a `DictObs`, which can be iterated and masked by environment as an array can.

    imitation annotates the attributes that receive the result as arrays.
    """
    return types.DictObs(observations) if isinstance(observations, dict) else observations
