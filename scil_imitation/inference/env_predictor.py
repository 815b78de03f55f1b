"""An `Agent` behind SB3's `predict`, so that `evaluate` can run it in a gymnasium environment."""

import dataclasses

import gymnasium as gym
import numpy as np

from scil_imitation.inference.agent import Agent
from scil_imitation.space_utils.action_columns import ActionColumns, match_columns
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.spaces import is_equal_up_to_layout, merge_by_key, split_by_key
from scil_imitation.type_aliases import ArrayObs


class EnvPredictor:
    """Passes one environment's observations to an agent, and its controls to the environment.

    Args:
        agent: The agent. If `env` has the observation space of its policy, the observations count
            as processed already. Otherwise they are the agent's frames.
        env: The environment. Controls are matched to the keys of a Dict action space by name, and
            are otherwise in the order of the flattened action.

    Raises:
        ValueError: If the controls do not match the environment's action space.
    """

    def __init__(self, agent: Agent, env: gym.Env) -> None:
        policy = agent.policy
        if is_equal_up_to_layout(env.observation_space, policy.observation_space):
            preprocessing = dataclasses.replace(agent.preprocessing, size=None, frame_stack=1)
            agent = Agent(policy, n_threads=agent.n_threads, preprocessing=preprocessing)
        self._agent = agent
        self._layout = ActionLayout(env.action_space)
        names = [name.lower() for name in agent.control_names]
        if self._layout.size != len(names):
            raise ValueError(
                f"The agent has the {len(names)} controls {agent.control_names}, but the action "
                f"space {env.action_space} has {self._layout.size} dimensions: pass an environment "
                "with the actions of the demonstrations."
            )
        self._order = list(range(len(names)))
        if env.action_space != policy.action_space:
            self._order = match_columns(ActionColumns(names, is_ordered=False), env.action_space)

    def predict(
        self,
        observation: ArrayObs,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, None]:
        """Return a batch of one action for a batch of one observation. The agent has the state."""
        if episode_start is not None and episode_start[0]:
            self._agent.reset()
        frame = merge_by_key({key: batch[0] for key, batch in split_by_key(observation).items()})
        values = np.array(list(self._agent.act(frame, deterministic).values()), float)
        return self._layout.unflatten(values[None, self._order]), None
