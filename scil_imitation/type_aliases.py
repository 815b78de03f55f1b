"""Types of observations, actions, spaces and metrics that the packages share."""

import os
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from imitation.data import types

ArraySpace: TypeAlias = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
"""A space whose members are single arrays."""

ObservationSpace: TypeAlias = ArraySpace | spaces.Dict
"""An array space, or a flat Dict of array spaces."""

ActionSpace: TypeAlias = ArraySpace | spaces.Dict | spaces.Tuple
"""An array space, or any nesting of Dict and Tuple spaces around array spaces."""

ArrayObs: TypeAlias = np.ndarray | dict[str, np.ndarray]
"""One observation, or a batch of them, as NumPy arrays."""

TensorObs: TypeAlias = th.Tensor | dict[str, th.Tensor]
"""A batch of observations as tensors, with the batch on the first axis."""

Action: TypeAlias = np.ndarray | np.generic | dict[str, "Action"] | tuple["Action", ...]
"""One member of an action space."""

DemonstrationSource: TypeAlias = (
    Iterable[types.Trajectory] | types.TransitionsMinimal | Iterable[Mapping[str, object]]
)
"""Trajectories (which `Demonstrations` yields too), transitions, or an iterable of batches."""

Metrics: TypeAlias = dict[str, th.Tensor | float | None]
"""Scalars to log, by name. None marks a metric that is undefined for the batch."""

PathLike: TypeAlias = str | os.PathLike[str]
