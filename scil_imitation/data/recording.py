"""A gymnasium wrapper that records episodes as demonstrations."""

import copy
import time
import uuid
from pathlib import Path
from typing import SupportsFloat

import gymnasium as gym

from scil_imitation.data.builder import DemonstrationsBuilder
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.episodes import to_arrays_by_key
from scil_imitation.data.metadata import Metadata
from scil_imitation.space_utils.action_arrays import as_actions
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.spaces import require_observation_space
from scil_imitation.type_aliases import Action, ArrayObs, PathLike


class RecordDemonstrations(gym.Wrapper):
    """Saves each episode to a separate file, in a directory that `load_demonstrations` reads.

    `reset` and `close` save an unfinished episode too. Any number of environments and processes can
    share the directory. If a save raises OSError, as on a full disk, the episode stays in memory
    and the next `reset` or `close` saves it.

    Args:
        env: The environment to record.
        folder: The output directory, which is created if necessary.
    """

    def __init__(self, env: gym.Env, folder: PathLike) -> None:
        super().__init__(env)
        require_observation_space(env.observation_space)
        ActionLayout(env.action_space)  # Raises ValueError for an unsupported space.
        self._output_directory = Path(folder).expanduser().absolute()
        self._output_directory.mkdir(parents=True, exist_ok=True)
        self._builder = DemonstrationsBuilder()
        self._actions: list[Action] = []
        self._needs_reset = True
        self._has_unsaved_episode = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[ArrayObs, dict[str, object]]:
        """Save any unsaved episode, reset the environment, and start a new episode."""
        self._save_episode(terminal=False)
        obs, info = self.env.reset(seed=seed, options=options)
        self._builder = DemonstrationsBuilder()
        self._record_observation(obs)
        self._needs_reset = False
        return obs, info

    def step(self, action: Action) -> tuple[ArrayObs, SupportsFloat, bool, bool, dict[str, object]]:
        """Record one step, and save the episode if it ends."""
        if self._needs_reset:
            raise gym.error.ResetNeeded("No episode is being recorded: call reset first.")
        # The environment may modify the action in place.
        recorded_action = copy.deepcopy(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        # If the observation cannot be stored, the episode ends with the previous step.
        self._needs_reset = True
        self._record_observation(obs)
        self._actions.append(recorded_action)
        self._needs_reset = False
        if terminated or truncated:
            self._save_episode(terminal=bool(terminated))
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        """Save any unsaved episode, and close the environment."""
        try:
            self._save_episode(terminal=False)
        finally:
            super().close()

    def _record_observation(self, obs: ArrayObs) -> None:
        self._builder.add_observations(
            {key: part[None] for key, part in to_arrays_by_key(obs).items()}
        )

    def _save_episode(self, *, terminal: bool) -> None:
        self._needs_reset = True
        if self._actions:
            actions = self._actions
            self._actions = []
            self._builder.end_episode(as_actions(actions, len(actions)), terminal)
            self._has_unsaved_episode = True
        if not self._has_unsaved_episode:
            return
        path = self._output_directory / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.safetensors"
        metadata = Metadata(self.action_space, default_observation_space=self.observation_space)
        try:
            episode = Demonstrations.from_columns(*self._builder.build(), metadata=metadata)
            # `select` drops the parts of an observation that was stored incompletely.
            episode.select([0]).save(path)
        except OSError as error:
            raise OSError(
                f"The episode could not be saved in {self._output_directory} ({error}). It is "
                "kept in memory: remove the cause, then call reset() or close() to save it."
            ) from error
        self._has_unsaved_episode = False
