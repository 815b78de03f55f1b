"""Action distributions that SB3 lacks: with a non-zero `start`, and over mixed action spaces."""

import weakref
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    MultiCategoricalDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from scil_imitation.space_utils.spaces import get_category_ranges
from scil_imitation.utils.torch_state import DeviceConstant

# The stacked lower and upper bounds of each squashed policy's action space.
_ACTION_BOUNDS: weakref.WeakKeyDictionary[BasePolicy, DeviceConstant] = weakref.WeakKeyDictionary()


class ActionDistribution(Protocol):
    """The methods of SB3's `Distribution` that training and `predict` call."""

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        """Return the (N,) log-probabilities of (N, ...) actions."""

    def entropy(self) -> th.Tensor | None:
        """Return the (N,) entropies, or None if there is no closed form."""

    def get_actions(self, deterministic: bool = False) -> th.Tensor:
        """Return the mode if `deterministic`, and otherwise a sample."""


class _OffsetMixin:
    """Shifts the support of a zero-based categorical distribution by `start`."""

    def __init__(self, sizes: int | list[int], start: DeviceConstant) -> None:
        super().__init__(sizes)  # type: ignore[call-arg]
        self.start = start

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return super().log_prob(actions - self.start.get(actions.device))  # type: ignore[misc]

    def sample(self) -> th.Tensor:
        return self._add_start(super().sample())  # type: ignore[misc]

    def mode(self) -> th.Tensor:
        return self._add_start(super().mode())  # type: ignore[misc]

    def _add_start(self, indices: th.Tensor) -> th.Tensor:
        return indices + self.start.get(indices.device)


class OffsetCategorical(_OffsetMixin, CategoricalDistribution):
    """A categorical distribution over `Discrete(n, start=...)`."""


class OffsetMultiCategorical(_OffsetMixin, MultiCategoricalDistribution):
    """Independent categorical distributions over `MultiDiscrete(nvec, start=...)`."""


class StandardizedGaussian(DiagGaussianDistribution):
    """A diagonal Gaussian that carries the scale in which squared errors are measured.

    Args:
        action_std: The (D,) standard deviations of the demonstrated actions.
    """

    def __init__(self, action_std: th.Tensor) -> None:
        super().__init__(len(action_std))
        self.action_std = action_std


class JointDistribution:
    """The product of independent distributions over disjoint columns of an (N, D) action.

    Args:
        parts: The distributions.
        columns: The column indices of each distribution.
    """

    def __init__(
        self, parts: Sequence[ActionDistribution], columns: Sequence[DeviceConstant]
    ) -> None:
        self.parts = parts
        self.columns = columns

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        """Return the (N,) sums of the parts' log-probabilities."""
        log_probs = [
            part.log_prob(actions[:, columns.get(actions.device)])
            for part, columns in zip(self.parts, self.columns, strict=True)
        ]
        return sum(log_probs[1:], start=log_probs[0])

    def entropy(self) -> th.Tensor | None:
        """Return the (N,) sums of the entropies that have a closed form, or None if none has."""
        entropies = [part.entropy() for part in self.parts]
        terms = [entropy for entropy in entropies if entropy is not None]
        return sum(terms[1:], start=terms[0]) if terms else None

    def sample(self) -> th.Tensor:
        """Return (N, D) sampled actions."""
        return self.get_actions(deterministic=False)

    def mode(self) -> th.Tensor:
        """Return the (N, D) most probable actions."""
        return self.get_actions(deterministic=True)

    def get_actions(self, deterministic: bool = False) -> th.Tensor:
        """Return (N, D) float32 actions: the mode if `deterministic`, and otherwise a sample."""
        return self.merge_columns([part.get_actions(deterministic).float() for part in self.parts])

    def merge_columns(self, actions: list[th.Tensor]) -> th.Tensor:
        """Return the (N, D) actions that hold each part's actions in that part's columns."""
        permutation = np.concatenate([columns.values for columns in self.columns]).argsort()
        return th.cat(actions, dim=1)[:, permutation]


def apply_action_offset(policy: ActorCriticPolicy) -> None:
    """Shift the policy's categorical distribution by the `start` of its action space, in place."""
    if not isinstance(policy.action_space, spaces.Discrete | spaces.MultiDiscrete):
        return
    start, sizes = get_category_ranges(policy.action_space)
    if not start.any():
        return
    if type(policy.action_dist) is CategoricalDistribution:
        policy.action_dist = OffsetCategorical(int(sizes[0]), DeviceConstant(start))
    elif type(policy.action_dist) is MultiCategoricalDistribution:
        policy.action_dist = OffsetMultiCategorical(sizes.tolist(), DeviceConstant(start))


def scale_actions(policy: BasePolicy, actions: th.Tensor) -> th.Tensor:
    """Return (N, ...) actions of the action space in the units of the policy's distribution.

    A policy with `squash_output` has a distribution over [-1, 1], which `predict` maps to the
    bounds of the space. For other policies the actions are returned unchanged. The bounds are
    copied to a device on the first call only.
    """
    space = policy.action_space
    if not (policy.squash_output and isinstance(space, spaces.Box)):
        return actions
    if policy not in _ACTION_BOUNDS:
        _ACTION_BOUNDS[policy] = DeviceConstant(np.stack([space.low, space.high]))
    bounds = _ACTION_BOUNDS[policy].get(actions.device).to(actions.dtype)
    low, high = bounds.reshape(2, *actions.shape[1:])
    half_width = ((high - low) / 2).masked_fill(high <= low, 1)
    return (actions - (high + low) / 2) / half_width


def compute_log_prob_and_entropy(
    logits: th.Tensor, actions: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """Return a `Categorical`'s (N,) `log_prob` and `entropy`, with half as many operations.

    Args:
        logits: Unnormalised log-probabilities, of shape (N, categories).
        actions: Zero-based int64 indices, of shape (N,).
    """
    log_probs = logits.log_softmax(dim=1)
    # The logit of a masked action may be -inf, and 0 * inf is NaN.
    negative_log_probs = log_probs.neg().clamp(max=th.finfo(logits.dtype).max)
    entropy = th.linalg.vecdot(log_probs.exp(), negative_log_probs)
    return log_probs.gather(1, actions.view(-1, 1))[:, 0], entropy


def extract_squared_error(distribution: ActionDistribution, actions: th.Tensor) -> th.Tensor:
    """Return the (N,) squared errors of the continuous dimensions, and detach their mean.

    `distribution.log_prob` then trains only the standard deviation, so that the noise of sampled
    actions matches the residuals.

    Args:
        distribution: A diagonal Gaussian, or a `JointDistribution` whose first part is one.
        actions: The demonstrated actions, of shape (N, D).
    """
    if isinstance(distribution, JointDistribution):
        actions = actions[:, distribution.columns[0].get(actions.device)]
        distribution = distribution.parts[0]
    assert isinstance(distribution, DiagGaussianDistribution)
    normal = distribution.distribution
    assert isinstance(normal, th.distributions.Normal)
    errors = normal.loc - actions
    if isinstance(distribution, StandardizedGaussian):
        errors = errors / distribution.action_std
    normal.loc = normal.loc.detach()
    return errors.square().sum(dim=1)
