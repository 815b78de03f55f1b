"""One call of a policy's `predict` as a function of tensors, with a flat float32 state."""

import math

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from scil_imitation.networks.sampling import sample_at_temperature
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.spaces import merge_by_key, split_by_key
from scil_imitation.type_aliases import TensorObs


class FeedforwardStep(nn.Module):
    """Maps a batch of one observation to an action. Its state is empty.

    Args:
        policy: A policy with an action distribution.
        temperature: The sampling temperature; 0 gives the mode.
    """

    state_size = 0

    def __init__(self, policy: ActorCriticPolicy, temperature: float) -> None:
        super().__init__()
        self.policy = policy
        self._temperature = temperature

    def forward(
        self, obs: TensorObs, state: th.Tensor, is_start: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        if self._temperature == 0:
            return self.policy._predict(obs, deterministic=True), state
        distribution = self.policy.get_distribution(obs)
        return sample_at_temperature(distribution, self._temperature, 1, state.device), state


class ChunkStep(nn.Module):
    """Maps a batch of one observation to the next action of a `FlowPolicy`.

    The state holds the number of queued actions, the queue, and the earlier observations. The graph
    has no branch, so each step generates a chunk, which it uses only if the queue is empty.

    Args:
        policy: The policy, which samples at its own `action_temperature`.
        deterministic: Whether to generate chunks without noise.
    """

    def __init__(self, policy: FlowPolicy, *, deterministic: bool) -> None:
        super().__init__()
        self.policy = policy
        self._deterministic = deterministic
        self._column_count = ActionLayout(policy.action_space).size
        history_sizes = [
            (policy.n_obs_steps - 1) * math.prod(space.shape or ())
            for space in split_by_key(policy.observation_space).values()
        ]
        self._state_sizes = [1, policy.n_action_steps * self._column_count, *history_sizes]
        self.state_size = sum(self._state_sizes)

    def forward(
        self, obs: TensorObs, state: th.Tensor, is_start: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        policy = self.policy
        queued_count, queue, *history_states = state.split(self._state_sizes)
        history = {}
        next_history_states = []
        for (key, newest), values in zip(split_by_key(obs).items(), history_states, strict=True):
            steps = newest.float()
            if policy.n_obs_steps > 1:
                earlier = th.where(is_start, steps, values.reshape(-1, *newest.shape[1:]))
                steps = th.cat([earlier, steps])
                next_history_states.append(steps[1:].flatten())
            history[key] = steps[None]
        shape = (1, policy.chunk_size, self._column_count)
        noise = th.zeros(shape) if self._deterministic else th.randn(shape)
        chunk = policy.generate_chunk(merge_by_key(history), noise, self._deterministic)
        is_empty = queued_count == 0
        queue = th.where(is_empty, chunk[0, : policy.n_action_steps].flatten(), queue)
        next_count = th.where(is_empty, policy.n_action_steps, queued_count) - 1
        next_queue = queue.roll(-self._column_count, 0)
        return queue[: self._column_count], th.cat([next_count, next_queue, *next_history_states])
