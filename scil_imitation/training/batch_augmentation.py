"""The augmentations of a training batch: mirroring, history dropout, shifts and the user's."""

import dataclasses

from scil_imitation.augmentation import functional
from scil_imitation.augmentation.mirroring import Mirroring
from scil_imitation.augmentation.pipeline import AugmentationPipeline
from scil_imitation.data.batches import Batch
from scil_imitation.space_utils import spaces
from scil_imitation.training.presets import TrainingPreset
from scil_imitation.type_aliases import TensorObs
from scil_imitation.utils.torch_state import apply_with_shared_rng


@dataclasses.dataclass(frozen=True)
class BatchAugmentation:
    """Augments a batch's observations and future observations with the same random parameters.

    Attributes:
        preset: Gives `history_dropout` and `max_shift`.
        stack_depths: For each image key, the number of stacked frames; 1 for a single frame.
        pipeline: The user's `augmentation`.
        mirroring: Mirrors images and actions, if the user passed `mirror_actions`.
    """

    preset: TrainingPreset
    stack_depths: dict[str, int]
    pipeline: AugmentationPipeline
    mirroring: Mirroring | None

    def __call__(self, batch: Batch) -> Batch:
        if self.mirroring is not None:
            batch = self.mirroring(batch)
        views = [*batch.later.values(), batch.obs]
        *later, obs = apply_with_shared_rng(self._augment, views, batch.acts.device)
        return batch._replace(obs=obs, later=dict(zip(batch.later, later, strict=True)))

    def _augment(self, obs: TensorObs) -> TensorObs:
        preset = self.preset
        parts = spaces.split_by_key(obs)
        for key, depth in self.stack_depths.items():
            if preset.history_dropout and depth > 1:
                parts[key] = functional.drop_history(parts[key], depth, preset.history_dropout)
            if preset.max_shift:
                parts[key] = functional.shift(parts[key], preset.max_shift)
        return self.pipeline(spaces.merge_by_key(parts))
