"""Rollout collection that also supports Dict and Tuple action spaces."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from imitation.data import rollout, types
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from scil_imitation.space_utils.action_arrays import as_actions
from scil_imitation.space_utils.action_layout import ActionLayout, is_composite_space
from scil_imitation.type_aliases import ArrayObs

_HiddenState = tuple[np.ndarray, ...] | None


class _FlatActionWrapper(VecEnvWrapper):
    """Accepts the actions of a Dict or Tuple space as flat rows."""

    def __init__(self, venv: VecEnv, layout: ActionLayout) -> None:
        super().__init__(venv, action_space=spaces.Box(-np.inf, np.inf, (layout.size,)))
        self._layout = layout

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self._layout.unflatten(actions))

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()

    def reset(self) -> VecEnvObs:
        return self.venv.reset()


def generate_trajectories(
    policy: rollout.AnyPolicy,
    venv: VecEnv,
    sample_until: rollout.GenTrajTerminationFn,
    rng: np.random.Generator,
    *,
    deterministic_policy: bool = False,
) -> Sequence[types.TrajectoryWithRew]:
    """Collect trajectories as imitation's `generate_trajectories` does, for any action space.

    Dict and Tuple actions, which imitation rejects, are recorded as flat rows with their parts in
    the space's order. `SCILBC` trains on such rows, and imitation can save them.

    Args:
        policy: An SB3 policy or algorithm, a callable, or None for random actions.
        venv: The environments to run.
        sample_until: Returns whether the completed trajectories are enough.
        rng: Shuffles the trajectories.
        deterministic_policy: Whether the policy takes its most likely action.
    """
    predict = rollout.policy_to_callable(policy, venv, deterministic_policy)
    if not is_composite_space(venv.action_space):
        return rollout.generate_trajectories(predict, venv, sample_until, rng)
    layout = ActionLayout(venv.action_space)

    def predict_flat_actions(
        obs: ArrayObs, state: _HiddenState, episode_starts: np.ndarray | None
    ) -> tuple[np.ndarray, _HiddenState]:
        if policy is None:
            samples = [venv.action_space.sample() for _ in range(venv.num_envs)]
            return layout.flatten(as_actions(samples, venv.num_envs)), state
        actions, state = predict(obs, state, episode_starts)
        return layout.flatten(as_actions(actions, venv.num_envs)), state

    return rollout.generate_trajectories(
        predict_flat_actions, _FlatActionWrapper(venv, layout), sample_until, rng
    )
