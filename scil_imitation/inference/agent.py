"""A trained policy with its preprocessing: raw frames in, named controls out."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Literal, get_args

import cv2
import numpy as np
import torch as th
from gymnasium.spaces import Space
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation.data.preprocessing import Preprocessing
from scil_imitation.policies.checkpoints import get_preprocessing, load_policy
from scil_imitation.space_utils import spaces
from scil_imitation.space_utils.action_arrays import as_array
from scil_imitation.space_utils.observations import Observation
from scil_imitation.type_aliases import ArrayObs, PathLike
from scil_imitation.utils.argument_checks import require_choice, require_count

ColorOrder = Literal["rgb", "bgr", "rgba", "bgra"]

_CONVERSIONS_TO_RGB = {
    "bgr": cv2.COLOR_BGR2RGB,
    "rgba": cv2.COLOR_RGBA2RGB,
    "bgra": cv2.COLOR_BGRA2RGB,
}


class Agent:
    """Runs a policy on one stream of raw frames, with the preprocessing of its demonstrations.

    If the demonstrations were not read from raw frames, as with recorded environments, a frame is
    an observation before any `Demonstrations.stack_frames`. Controls that the demonstrations did
    not name are named after the action space, as "action" or "stick/0".

    Args:
        policy: Any SB3 actor-critic policy. It is shared, and not copied.
        color_order: The channels of the frames: "rgb", "bgr", "rgba" or "bgra".
        n_threads: The number of torch threads during `act`; None keeps the process's setting.
            Threads that wait for each other are slow while a game occupies the cores.
        preprocessing: Replaces the policy's own record, as `Demonstrations.preprocessing` can.

    Attributes:
        control_names: The keys of the result of `act`, in order.

    Raises:
        ValueError: If an argument is not valid, or `color_order` is set for a policy that does not
            take raw frames.
    """

    def __init__(
        self,
        policy: ActorCriticPolicy,
        *,
        color_order: ColorOrder = "rgb",
        n_threads: int | None = 1,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        if not isinstance(policy, ActorCriticPolicy):
            raise ValueError(
                f"policy={policy!r} is not an ActorCriticPolicy: pass one, such as trainer.policy."
            )
        require_choice("color_order", color_order, get_args(ColorOrder))
        if n_threads is not None:
            require_count("n_threads", n_threads)
        self.policy = policy
        self.color_order = color_order
        self.n_threads = n_threads
        self.preprocessing = preprocessing or get_preprocessing(policy) or Preprocessing()
        if color_order != "rgb" and self.preprocessing.size is None:
            raise ValueError(
                f"color_order={color_order!r} applies to raw frames, and the policy has no record "
                "of how they were processed: convert its observations yourself, or train on "
                "videos from load_demonstrations."
            )
        controls = self.preprocessing.get_controls(policy.action_space)
        self.control_names = [control.name for control in controls]
        self._spaces = spaces.split_by_key(policy.observation_space)
        self._stacked_keys = list_stacked_keys(policy.observation_space)
        self.reset()

    @property
    def step_rate(self) -> float | None:
        """The calls of `act` per second of game time, or None if the demonstrations had no rate."""
        return self.preprocessing.step_rate

    def reset(self) -> None:
        """Start an episode: discard the frame stack and the rest of any action chunk."""
        self._frames: dict[str, collections.deque[np.ndarray]] = {
            key: collections.deque(maxlen=self.preprocessing.frame_stack)
            for key in self._stacked_keys
        }
        self._policy_state: tuple[np.ndarray, ...] | None = None
        self._is_episode_start = True

    def act(self, frame: Observation, deterministic: bool = False) -> dict[str, int | float]:
        """Return the value of each control for the next step, in the units of the input logs.

        A button is 0 or 1. A relative control, such as mouse movement, is the sum over the step.

        Args:
            frame: One uncropped uint8 frame of shape (height, width, channels), in `color_order`.
                It may have any resolution with the aspect ratio of the demonstrations' frames.
            deterministic: Whether to take the mode instead of a sample at `action_temperature`.

        Raises:
            ValueError: If the frame's shape or dtype is not valid. The agent's state is unchanged.
        """
        parts = self._process_frame(frame)
        observation = self._stack_frames(parts)
        with _limit_threads(self.n_threads):
            actions, self._policy_state = self.policy.predict(
                observation, self._policy_state, np.array([self._is_episode_start]), deterministic
            )
        self._is_episode_start = False
        for key, frames in self._frames.items():
            frames.append(parts[key])
        return self.preprocessing.name_action(actions[0], self.policy.action_space)

    def _process_frame(self, frame: Observation) -> dict[str, np.ndarray]:
        """Return the parts of one unstacked observation. None shares memory with `frame`."""
        if self.preprocessing.size is None:
            parts = spaces.split_by_key(frame)
            if not self._spaces.keys() <= parts.keys():
                raise ValueError(
                    f"frame has other keys than {self.policy.observation_space}: pass an "
                    "observation of that space."
                )
            return {key: as_array(parts[key]).copy() for key in self._spaces}
        pixels = as_array(frame)
        channel_count = len(self.color_order)
        if pixels.shape[2:] != (channel_count,) or pixels.dtype != np.uint8 or not pixels.size:
            raise ValueError(
                f"frame has shape {pixels.shape} and dtype {pixels.dtype}: pass a uint8 array of "
                f"shape (height, width, {channel_count}) for color_order={self.color_order!r}, or "
                f"load the agent with another of {get_args(ColorOrder)}."
            )
        if self.color_order in _CONVERSIONS_TO_RGB:
            pixels = cv2.cvtColor(pixels, _CONVERSIONS_TO_RGB[self.color_order])
        return {spaces.ROOT_KEY: self.preprocessing.process_frame(pixels)}

    def _stack_frames(self, parts: dict[str, np.ndarray]) -> ArrayObs:
        """Return a batch of one observation: the earlier frames of the stack, and `parts`."""
        batches = {}
        for key, space in self._spaces.items():
            try:
                values = parts[key]
                if key in self._frames:
                    values = self.preprocessing.stack_frames([*self._frames[key], values])
                batches[key] = spaces.reshape_to_space(values[None], space, key)
            except ValueError:
                raise self._make_shape_error(key, parts[key]) from None
        return spaces.merge_by_key(batches)

    def _make_shape_error(self, key: str, values: np.ndarray) -> ValueError:
        if self.preprocessing.size is None:
            remedy = (
                "It has no record of how raw frames were processed: pass observations as in its "
                "demonstrations, or train on videos from load_demonstrations."
            )
        else:
            remedy = "Pass the preprocessing of the demonstrations that it was trained on."
        return ValueError(
            f"The {spaces.describe_key(key, 'frame')} has shape {values.shape}, but the policy "
            f"takes {self._spaces[key].shape} with frame_stack={self.preprocessing.frame_stack}. "
            f"{remedy}"
        )


def load_agent(
    path: PathLike,
    *,
    color_order: ColorOrder = "rgb",
    n_threads: int | None = 1,
    device: th.device | str = "cpu",
) -> Agent:
    """Return the `Agent` of a file from `scil train`, `SCILBC.save` or `save_policy`.

    Args:
        path: The file, which is read by `load_policy`.
        color_order: The channels of the frames: "rgb", "bgr" as from OpenCV, "rgba", or "bgra" as
            from most screen capture libraries.
        n_threads: The number of torch threads during `act`; None keeps the process's setting.
        device: The device of the policy.
    """
    return Agent(load_policy(path, device), color_order=color_order, n_threads=n_threads)


def list_stacked_keys(space: Space) -> list[str]:
    """Return the keys of the parts that `Demonstrations.stack_frames` stacks."""
    return list(spaces.get_image_subspaces(space) or spaces.split_by_key(space))


@contextlib.contextmanager
def _limit_threads(count: int | None) -> Iterator[None]:
    """Set torch's thread count within the block. Other running threads keep their own count."""
    previous_count = th.get_num_threads()
    if count is None or count == previous_count:
        yield
        return
    th.set_num_threads(count)
    try:
        yield
    finally:
        th.set_num_threads(previous_count)
