"""Batches of tensors, and the spaces that they must match."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium.spaces import Space
from stable_baselines3.common.policies import BasePolicy

from scil_imitation.data import episodes
from scil_imitation.space_utils import spaces
from scil_imitation.space_utils.action_layout import ActionLayout, is_composite_space
from scil_imitation.type_aliases import TensorObs

# Input statistics are fitted on about this many observation values: 2,400 stacks of 4x84x84.
MAX_VALUES_TO_FIT = 2**26


class Batch(NamedTuple):
    """The tensors of N steps.

    Attributes:
        obs: Observations of shape (N, *space.shape), or a dict of them.
        acts: Actions of shape (N, columns), or (N,) for a space of scalars.
        later: For each requested offset, the observations that many steps ahead, or back if it is
            negative. Offsets are clipped to the episode.
        act_sequence: If requested, the (N, offsets, columns) float32 actions at several offsets,
            the first of which is 0. An episode's last action repeats past its end.
    """

    obs: TensorObs
    acts: th.Tensor
    later: dict[int, TensorObs]
    act_sequence: th.Tensor | None = None

    def map_tensors(self, function: Callable[[th.Tensor], th.Tensor]) -> "Batch":
        """Return the batch with `function` applied to each tensor, in a fixed order."""

        def map_observations(obs: TensorObs) -> TensorObs:
            if isinstance(obs, dict):
                return {key: function(part) for key, part in obs.items()}
            return function(obs)

        return Batch(
            map_observations(self.obs),
            function(self.acts),
            {offset: map_observations(obs) for offset, obs in self.later.items()},
            None if self.act_sequence is None else function(self.act_sequence),
        )

    def list_tensors(self) -> list[th.Tensor]:
        """Return the tensors in the order of `map_tensors`."""
        tensors: list[th.Tensor] = []

        def record(tensor: th.Tensor) -> th.Tensor:
            tensors.append(tensor)
            return tensor

        self.map_tensors(record)
        return tensors

    def to(self, device: th.device) -> "Batch":
        """Return the batch with all its tensors on `device`."""
        return self.map_tensors(lambda tensor: tensor.to(device))

    def split(self, size: int) -> Iterator["Batch"]:
        """Yield views of `size` consecutive steps each; the last may be smaller."""
        for start in range(0, self.acts.shape[0], size):
            yield self.map_tensors(operator.itemgetter(slice(start, start + size)))

    @staticmethod
    def concatenate(batches: Sequence["Batch"]) -> "Batch":
        """Return one batch with the steps of all `batches`. A single batch is not copied."""
        if len(batches) == 1:
            return batches[0]
        groups = zip(*(batch.list_tensors() for batch in batches), strict=True)
        return batches[0].map_tensors(lambda _: th.cat(next(groups)))


@dataclasses.dataclass(frozen=True)
class BatchFormat:
    """What batches hold: validates arrays, and converts them to tensors.

    Attributes:
        observation_space: The space of `Batch.obs`.
        layout: The columns of the action space.
        history_offsets: The negative step offsets that `Batch.later` must hold.
        action_offsets: The step offsets of `Batch.act_sequence`; empty for none.
    """

    observation_space: Space
    layout: ActionLayout
    history_offsets: tuple[int, ...] = ()
    action_offsets: tuple[int, ...] = ()

    @classmethod
    def from_policy(cls, policy: BasePolicy) -> "BatchFormat":
        """Return the format for a policy's spaces, and any `n_obs_steps` and `chunk_size`."""
        return cls(
            policy.observation_space,
            ActionLayout(policy.action_space),
            history_offsets=tuple(range(1 - getattr(policy, "n_obs_steps", 1), 0)),
            action_offsets=tuple(range(getattr(policy, "chunk_size", 0))),
        )

    def validate(
        self, observations: episodes.ArraysByKey, actions: np.ndarray, first_step: int
    ) -> None:
        """Raise ValueError for the first invalid step, counting steps from `first_step`."""
        subspaces = spaces.split_by_key(self.observation_space)
        if not subspaces.keys() <= observations.keys():
            raise ValueError(
                f"The demonstrations have {_describe_keys(observations)}, but the observation "
                f"space has {_describe_keys(subspaces)}: pass the space they were recorded in."
            )
        for key, space in subspaces.items():
            spaces.check_values(observations[key], space, spaces.describe_key(key), first_step)
        self.layout.validate(actions, first_step)

    def make_batch(self, observations: episodes.ArraysByKey, actions: np.ndarray) -> Batch:
        """Return validated steps as tensors with the spaces' shapes and training dtypes."""
        return Batch(self.convert_observations(observations), self.convert_actions(actions), {})

    def convert_observations(self, observations: episodes.ArraysByKey) -> TensorObs:
        """Return validated observations in the format of `Batch.obs`."""
        tensors = {
            key: spaces.to_tensor(observations[key], space, spaces.describe_key(key))
            for key, space in spaces.split_by_key(self.observation_space).items()
        }
        return spaces.merge_by_key(tensors)

    def convert_actions(self, actions: np.ndarray) -> th.Tensor:
        """Return validated actions in the format of `Batch.acts`."""
        if is_composite_space(self.layout.space):
            return th.from_numpy(self.layout.flatten(actions).astype(np.float32))
        acts = spaces.to_tensor(actions, self.layout.space, "action")
        return acts.flatten(1) if acts.ndim > 1 else acts

    @property
    def values_per_step(self) -> int:
        """The number of scalars in one observation."""
        subspaces = spaces.split_by_key(self.observation_space).values()
        return sum(math.prod(space.shape or ()) for space in subspaces)


def _describe_keys(parts: Mapping[str, object]) -> str:
    return "plain arrays" if spaces.ROOT_KEY in parts else f"the keys {list(parts)}"
