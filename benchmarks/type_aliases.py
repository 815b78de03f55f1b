"""Types shared by the benchmark environments, demonstrators and trainers."""

from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

Info = dict[str, object]
ResetResult = tuple[np.ndarray, Info]
StepResult = tuple[np.ndarray, float, bool, bool, Info]

# The argument and return types of imitation's `PolicyCallable`.
Observations = np.ndarray | dict[str, np.ndarray]
RecurrentState = tuple[np.ndarray, ...] | None
Prediction = tuple[np.ndarray, RecurrentState]

Kwargs = dict[str, object]


class EnvPool(Protocol):
    """Batched environments with state observations, as in envpool."""

    @property
    def observation_space(self) -> spaces.Box: ...

    @property
    def action_space(self) -> spaces.Box: ...

    def reset(self) -> tuple[Any, ...]:
        """Return a tuple that starts with the states."""

    def step(self, actions: np.ndarray, /) -> tuple[Any, ...]:
        """Return a tuple that starts with the states and the rewards."""
