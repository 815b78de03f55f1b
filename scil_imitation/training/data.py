"""The data of a trainer, and the fingerprint by which a checkpoint recognises it."""

import dataclasses
import functools

import numpy as np
import xxhash

from scil_imitation.data.sampler import DemonstrationSampler
from scil_imitation.data.shuffled_loader import ShuffledLoader
from scil_imitation.data.sources import Loader
from scil_imitation.space_utils.spaces import split_by_key


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """The loaders of one trainer.

    Attributes:
        train: The demonstrations, in minibatches.
        validation: The held-out demonstrations, if any.
        extra_rollouts: Other rollouts, for the objectives that need no expert.
        stack_depths: For each image key, the number of stacked frames; 1 for a single frame.
    """

    train: Loader
    validation: DemonstrationSampler | None
    extra_rollouts: DemonstrationSampler | None
    stack_depths: dict[str, int]

    @property
    def has_frame_stacks(self) -> bool:
        return any(depth > 1 for depth in self.stack_depths.values())

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """A hash of the actions followed by a hash of all the data, in hexadecimal.

        None for a user's loader or iterator, whose content is unknown until it is consumed.
        """
        content = xxhash.xxh3_64()
        if isinstance(self.train, ShuffledLoader):
            content.update(self.train.demonstrations.compute_episode_hashes().tobytes())
        elif self.train.is_sequence:
            for batch in self.train:
                for part in split_by_key(batch.obs).values():
                    content.update(np.ascontiguousarray(part.numpy()).data)
        else:
            return None
        if self.extra_rollouts is not None:
            content.update(self.extra_rollouts.demonstrations.compute_episode_hashes().tobytes())
        actions = xxhash.xxh3_64(self.train.get_action_rows().astype(float).tobytes())
        return actions.hexdigest() + content.hexdigest()

    def matches_fingerprint(self, fingerprint: str | None) -> bool:
        """Return whether this can be the data of `fingerprint`, which may be a prefix of one."""
        if fingerprint is None:
            return not isinstance(self.train, ShuffledLoader)
        return (self.fingerprint or "").startswith(fingerprint)
