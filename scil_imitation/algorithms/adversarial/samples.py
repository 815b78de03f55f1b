"""Loading, buffering and batching of expert and generator transitions for a discriminator."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from imitation.data import buffer, types
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from torch.utils.data import DataLoader, Dataset

from scil_imitation.data import episodes
from scil_imitation.data.batches import BatchFormat
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.sources import is_stored
from scil_imitation.space_utils import spaces
from scil_imitation.space_utils.action_arrays import as_array
from scil_imitation.type_aliases import DemonstrationSource


class TransitionBatch(NamedTuple):
    """Transitions in the shapes and dtypes of the spaces, with the observations by key.

    The observations are arrays, or tensors after augmentation.
    """

    obs: dict[str, np.ndarray] | dict[str, th.Tensor]
    acts: np.ndarray
    next_obs: dict[str, np.ndarray] | dict[str, th.Tensor]
    dones: np.ndarray


def concatenate_samples(
    expert: Mapping, generator: Mapping, rows: slice, batch_format: BatchFormat
) -> TransitionBatch:
    """Return `rows` of the expert's samples, followed by `rows` of the generator's.

    Args:
        expert: A batch with the keys "obs", "acts", "next_obs" and "dones".
        generator: A batch with the same keys.
        rows: The rows to take from each.
        batch_format: The spaces whose shapes and dtypes the result has.
    """

    def concatenate_rows(arrays: list[np.ndarray], space: gym.Space, name: str) -> np.ndarray:
        shaped = [spaces.reshape_to_space(as_array(array[rows]), space, name) for array in arrays]
        return np.concatenate(shaped, dtype=space.dtype, casting="unsafe")

    def concatenate_observations(field: str) -> episodes.ArraysByKey:
        expert_obs = spaces.split_by_key(expert[field])
        generator_obs = spaces.split_by_key(generator[field])
        return {
            key: concatenate_rows(
                [expert_obs[key], generator_obs[key]], subspace, spaces.describe_key(key)
            )
            for key, subspace in spaces.split_by_key(batch_format.observation_space).items()
        }

    action_space = batch_format.layout.space
    expert_actions = spaces.reshape_to_space(as_array(expert["acts"]), action_space, "action")
    if isinstance(action_space, gym.spaces.Box):
        # The generator's actions are clipped, so unclipped ones would identify the expert.
        expert_actions = expert_actions.clip(action_space.low, action_space.high)
    return TransitionBatch(
        concatenate_observations("obs"),
        concatenate_rows([expert_actions, generator["acts"]], action_space, "action"),
        concatenate_observations("next_obs"),
        np.concatenate([as_array(batch["dones"][rows]) for batch in (expert, generator)]),
    )


def load_expert_source(source: DemonstrationSource) -> DemonstrationSource:
    """Return `source` as `Demonstrations`, unless it is an iterable of batches."""
    if is_stored(source):
        return Demonstrations(source)
    episodes.require_iterable(source)
    if not isinstance(source, Sequence | Iterator):
        return source  # Iterating over a DataLoader would consume random numbers.
    first = list(itertools.islice(source, 1))
    if isinstance(source, Iterator):
        source = itertools.chain(first, source)
    has_batches = first and isinstance(first[0], Mapping)
    return source if has_batches else Demonstrations(source)


class _IndexDataset(Dataset[int]):
    """The integers from 0 to `size - 1`, for a `collate_fn` that reads the data."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> int:
        return index

    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


def make_expert_loader(demonstrations: Demonstrations, batch_size: int) -> DataLoader:
    """Return a loader with the same batches as imitation's, each read by one indexing operation.

    Raises:
        ValueError: If `batch_size` exceeds the number of steps.
    """
    if len(demonstrations) < batch_size:
        raise ValueError(
            f"demo_batch_size={batch_size} is more than the {len(demonstrations)} demonstrated "
            "steps: pass a smaller demo_batch_size."
        )
    indices = _IndexDataset(len(demonstrations))
    return DataLoader(
        indices, batch_size, shuffle=True, drop_last=True, collate_fn=demonstrations.get_transitions
    )


class DictReplayBuffer:
    """The interface of imitation's `ReplayBuffer`, for up to `capacity` Dict transitions."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._buffer: buffer.Buffer | None = None

    def size(self) -> int:
        """Return the number of stored transitions."""
        return self._buffer.size() if self._buffer else 0

    def store(self, transitions: types.Transitions) -> None:
        """Append `transitions`, overwriting the oldest if the buffer is full."""
        columns = {"acts": transitions.acts, "dones": transitions.dones}
        for field in ("obs", "next_obs"):
            columns |= {f"{field}/{k}": v for k, v in getattr(transitions, field).items()}
        if self._buffer is None:
            self._buffer = buffer.Buffer.from_data(columns, self.capacity, truncate_ok=True)
        else:
            self._buffer.store(columns, truncate_ok=True)

    def sample(self, n_samples: int) -> types.Transitions:
        """Return `n_samples` transitions, sampled uniformly with replacement."""
        assert self._buffer is not None
        columns = self._buffer.sample(n_samples)
        obs = _select_observations(columns, "obs/")
        next_obs = _select_observations(columns, "next_obs/")
        infos = np.full(n_samples, None)
        return types.Transitions(obs, columns["acts"], infos, next_obs, columns["dones"])


def _select_observations(columns: Mapping[str, np.ndarray], prefix: str) -> types.DictObs:
    names = [name for name in columns if name.startswith(prefix)]
    return types.DictObs({name.removeprefix(prefix): columns[name] for name in names})


class DictSpaceShapeWrapper(VecEnvWrapper):
    """Gives a Dict observation space the `shape` and `dtype` that imitation's trainers require."""

    def __init__(self, venv: VecEnv) -> None:
        space: gym.Space = copy.copy(venv.observation_space)
        space._shape = ()
        space.dtype = np.dtype(bool)
        super().__init__(venv, space)

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()
