"""The input and output of a training procedure."""

import dataclasses
from typing import NamedTuple

from stable_baselines3.common.policies import BasePolicy

from benchmarks.tasks import Task
from benchmarks.training.learning_curve import LearningCurve
from benchmarks.type_aliases import Kwargs


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    """One method on one task with one seed.

    Attributes:
        overrides: Trainer arguments that replace the method's own.
        n_samples: The budget: training samples for BC, environment steps for other methods.
    """

    task: Task
    method: str
    seed: int
    overrides: Kwargs
    n_samples: int
    curve: LearningCurve


class TrainingResult(NamedTuple):
    """The trained policy, the budget that it used and the size of its demonstrations."""

    policy: BasePolicy
    n_samples: int
    n_demonstrated_steps: int
