"""Default optimiser, augmentation, sampling and weight-averaging settings for each policy."""

import dataclasses
from typing import TypedDict

from gymnasium.spaces import Space
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation.policies.actor_critic import SCILPolicy
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.space_utils import images, spaces
from scil_imitation.utils.argument_checks import require_between, require_count, require_positive


class PresetOverrides(TypedDict, total=False):
    """The fields of `TrainingPreset` that the user passed to `SCILBC`."""

    max_shift: int
    history_dropout: float
    change_weight: float
    average_weights: bool
    weight_decay: float


@dataclasses.dataclass(frozen=True)
class TrainingPreset:
    """The arguments of `SCILBC` and `train` with these names. The defaults train as `BC` does.

    Attributes:
        learning_rate: That of Adam or AdamW, unless `optimizer_kwargs` has one.
    """

    learning_rate: float = 1e-3
    lr_schedule: str = "constant"
    weight_decay: float = 0.0
    max_shift: int = 0
    history_dropout: float = 0.0
    change_weight: float = 1.0
    average_weights: bool = False

    @property
    def needs_frame_stack_detection(self) -> bool:
        return self.history_dropout > 0 or self.change_weight > 1

    def validate(self, observation_space: Space) -> None:
        """Raise ValueError for a value that is out of range for `observation_space`."""
        require_positive("weight_decay", self.weight_decay, allow_zero=True)
        require_count("max_shift", self.max_shift, minimum=0)
        require_between("history_dropout", self.history_dropout, 0, 1)
        require_between("change_weight", self.change_weight, 1, 1000)
        image_spaces = spaces.get_image_subspaces(observation_space).values()
        min_side = min((min(images.get_plane_shape(s.shape)[1:]) for s in image_spaces), default=0)
        if self.max_shift and self.max_shift >= min_side:
            raise ValueError(
                f"max_shift={self.max_shift} needs images whose height and width are larger, but "
                f"the observation space is {observation_space}."
            )


_BC_PRESET = TrainingPreset()
_VECTOR_PRESET = TrainingPreset(learning_rate=2e-3, lr_schedule="warmup_cosine", weight_decay=0.1)
_IMAGE_PRESET = TrainingPreset(average_weights=True)
# A frame stack shows the previous action, which invites causal confusion (the copycat problem).
_FRAME_STACK_PRESET = TrainingPreset(history_dropout=0.5, change_weight=5.0, average_weights=True)


def select_preset(
    policy: ActorCriticPolicy, overrides: PresetOverrides, *, has_frame_stacks: bool
) -> TrainingPreset:
    """Return the preset for this policy and data, with `overrides` applied."""
    has_images = bool(spaces.get_image_subspaces(policy.observation_space))
    if not isinstance(policy, SCILPolicy):
        preset = _BC_PRESET
    elif isinstance(policy, FlowPolicy) or not has_images:
        preset = _VECTOR_PRESET
    elif has_frame_stacks:
        preset = _FRAME_STACK_PRESET
    else:
        preset = _IMAGE_PRESET
    return dataclasses.replace(preset, **overrides)
