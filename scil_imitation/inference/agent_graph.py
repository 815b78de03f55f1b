"""One call of `Agent.act` as a function of tensors, with the history as an explicit state."""

import json
import math

import numpy as np
import torch as th
from gymnasium.spaces import Space
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from scil_imitation.data.preprocessing import Size, find_stack_axis
from scil_imitation.inference.agent import Agent, list_stacked_keys
from scil_imitation.inference.frame_graph import FrameGraph
from scil_imitation.inference.policy_steps import ChunkStep, FeedforwardStep
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.space_utils import images, spaces
from scil_imitation.space_utils.action_conversion import convert_actions
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.type_aliases import ArraySpace
from scil_imitation.utils.argument_checks import require_between, require_count

_MAX_FRAME_SIDE_LENGTH = 8192


class _FrameStack:
    """`Preprocessing.stack_frames` for one part of the observations.

    Args:
        space: The space of the stacks.
        depth: The number of frames in a stack.
        repeats_first_frame: Whether an episode's first frame is the padding, instead of zeros.

    Attributes:
        frame_shape: The shape of one frame, in the layout of `space`.
        state_size: The number of values in the `depth - 1` earlier frames.
    """

    def __init__(self, space: Space, depth: int, *, repeats_first_frame: bool) -> None:
        self._shape = space.shape or ()
        self._depth = depth
        self._repeats_first_frame = repeats_first_frame
        self._axis = find_stack_axis(self._shape, np.dtype(space.dtype))
        self.frame_shape = tuple(
            length // depth if axis == self._axis else length
            for axis, length in enumerate(self._shape)
        )
        self.state_size = (depth - 1) * math.prod(self.frame_shape)

    def append(
        self, frame: th.Tensor, state: th.Tensor, is_start: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        """Return the stack that ends with `frame`, and the next (state_size,) float32 state."""
        newest = frame.float().reshape(1, *self.frame_shape)
        earlier = state.reshape(self._depth - 1, *self.frame_shape)
        if self._repeats_first_frame:
            earlier = th.where(is_start, newest, earlier)
        frames = th.cat([earlier, newest])
        return frames.movedim(0, self._axis).reshape(self._shape), frames[1:].flatten()


class AgentGraph(nn.Module):
    """Maps a frame and a float32 state to the (controls,) float32 values and the next state.

    The state is a vector of zeros at the start of an episode. It holds a flag that is 1 afterwards,
    the earlier frames of each stack, and the state of the policy.

    Args:
        agent: Gives the preprocessing and the color order.
        policy: A CPU copy of the agent's policy.
        frame_size: The (height, width) of raw frames; by default, that of the demonstrations.
        deterministic: Whether to take the mode instead of a sample at `action_temperature`.

    Attributes:
        example_inputs: Valid arguments of `forward`, by input name.
        metadata: The ONNX metadata, in which `color_order` is text and the others are JSON.

    Raises:
        ValueError: If `frame_size` is not valid, or is needed and unknown.
    """

    output_names = ("controls", "next_state")

    def __init__(
        self,
        agent: Agent,
        policy: ActorCriticPolicy,
        frame_size: Size | None,
        *,
        deterministic: bool,
    ) -> None:
        super().__init__()
        preprocessing = agent.preprocessing
        temperature = 0.0 if deterministic else getattr(policy, "action_temperature", 1.0)
        self.policy_step = (
            ChunkStep(policy, deterministic=deterministic)
            if isinstance(policy, FlowPolicy)
            else FeedforwardStep(policy, temperature)
        )
        self._layout = ActionLayout(policy.action_space)
        self._is_squashed = policy.squash_output
        self._controls = preprocessing.get_controls(policy.action_space)
        self._spaces = spaces.split_by_key(policy.observation_space)
        self._stacks = {
            key: _FrameStack(
                self._spaces[key],
                preprocessing.frame_stack,
                repeats_first_frame=preprocessing.padding == "repeat",
            )
            for key in list_stacked_keys(policy.observation_space)
            if preprocessing.frame_stack > 1
        }
        self.frame_graph: FrameGraph | None = None
        frame_size = _select_frame_size(agent, frame_size)
        if frame_size is None:
            frames = {key: self._make_example_frame(key) for key in self._spaces}
        else:
            self.frame_graph = FrameGraph(preprocessing, frame_size, agent.color_order)
            frames = {
                spaces.ROOT_KEY: th.zeros(*frame_size, len(agent.color_order), dtype=th.uint8)
            }
        stack_sizes = [stack.state_size for stack in self._stacks.values()]
        self._state_sizes = [1, *stack_sizes, self.policy_step.state_size]
        self.example_inputs = {
            spaces.join_names("frame", key): frame for key, frame in frames.items()
        } | {"state": th.zeros(sum(self._state_sizes))}
        self.metadata = {
            "control_names": json.dumps(agent.control_names),
            "step_rate": json.dumps(agent.step_rate),
            "color_order": agent.color_order,
            "action_temperature": json.dumps(temperature),
            "preprocessing": json.dumps(preprocessing.to_dict()),
        }

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        *frames, state = inputs
        has_started, *stack_states, policy_state = state.split(self._state_sizes)
        is_start = has_started == 0
        parts = dict(zip(self._spaces, frames, strict=True))
        if self.frame_graph is not None:
            parts[spaces.ROOT_KEY] = self._convert_layout(self.frame_graph(frames[0]))
        next_states = [has_started.clamp(min=1)]
        for (key, stack), stack_state in zip(self._stacks.items(), stack_states, strict=True):
            parts[key], next_stack_state = stack.append(parts[key], stack_state, is_start)
            next_states.append(next_stack_state)
        obs = spaces.merge_by_key({key: part[None] for key, part in parts.items()})
        action, next_policy_state = self.policy_step(obs, policy_state, is_start)
        return self._convert_action(action), th.cat([*next_states, next_policy_state])

    def _get_frame_shape(self, key: str) -> images.Shape:
        return (
            self._stacks[key].frame_shape if key in self._stacks else self._spaces[key].shape or ()
        )

    def _make_example_frame(self, key: str) -> th.Tensor:
        space: ArraySpace = self._spaces[key]
        return th.tensor(
            np.resize(np.asarray(space.sample(), space.dtype), self._get_frame_shape(key))
        )

    def _convert_layout(self, pixels: th.Tensor) -> th.Tensor:
        """Return (H, W, C) pixels in the layout of the observation space."""
        planes = pixels.permute(2, 0, 1)[None]
        return images.from_planes(planes, self._get_frame_shape(spaces.ROOT_KEY))[0]

    def _convert_action(self, action: th.Tensor) -> th.Tensor:
        """Return the policy's output as `Preprocessing.name_action` does, but as one vector."""
        row = action.reshape(-1)
        parts = [
            convert_actions(
                row[self._layout.columns[name]].reshape(space.shape or ()),
                space,
                is_squashed=self._is_squashed,
            )
            for name, space in self._layout.parts.items()
        ]
        values = th.cat([part.float().reshape(-1) for part in parts])
        bounds = [
            (control.low, control.high)
            if control.kind in ("binary", "categorical")
            else (-math.inf, math.inf)
            for control in self._controls
        ]
        low, high = values.new_tensor(bounds).T
        values = values.maximum(low).minimum(high)
        is_integer = th.tensor([control.is_integer for control in self._controls])
        return th.where(is_integer, values.round(), values)


def _select_frame_size(agent: Agent, frame_size: Size | None) -> Size | None:
    """Return the validated (height, width) of raw frames, or None if the agent takes none."""
    if agent.preprocessing.size is None:
        if frame_size is not None:
            raise ValueError(
                f"frame_size={frame_size!r} applies to raw frames, and the policy has no record of "
                "how they were processed: omit it, or train on videos from load_demonstrations."
            )
        return None
    if frame_size is None:
        frame_size = agent.preprocessing.source_size
    if frame_size is None or np.shape(frame_size) != (2,):
        raise ValueError(
            f"frame_size={frame_size!r} is not valid: pass the game's (height, width)."
        )
    for length in frame_size:
        require_count("frame_size", length)
        require_between("frame_size", length, 1, _MAX_FRAME_SIDE_LENGTH)
    return int(frame_size[0]), int(frame_size[1])
