"""Sampling from action distributions at a temperature, as a pure function of explicit noise.

At temperature T, a distribution `p` is replaced by one proportional to `p ** (1 / T)`. That divides
logits by T, and multiplies a Gaussian's variance by T. Temperature 0 gives the mode.
"""

import math
from typing import NamedTuple

import torch as th
from stable_baselines3.common.distributions import (
    BernoulliDistribution,
    CategoricalDistribution,
    DiagGaussianDistribution,
    MultiCategoricalDistribution,
    StateDependentNoiseDistribution,
)

from scil_imitation.networks.distributions import (
    ActionDistribution,
    JointDistribution,
    OffsetCategorical,
    OffsetMultiCategorical,
)
from scil_imitation.networks.energy import EnergyDistribution

# Positive temperatures are clamped to this, so that dividing float32 logits cannot overflow.
_MIN_TEMPERATURE = 1e-12


class NoiseSizes(NamedTuple):
    """The number of U[0, 1) and of N(0, 1) values that one action needs. Either may be 0."""

    uniform: int
    normal: int


def get_noise_sizes(distribution: ActionDistribution) -> NoiseSizes:
    """Return the widths of the noise tensors that `sample_with_noise` takes.

    Raises:
        ValueError: If the distribution is neither this package's nor one of SB3's on-policy ones.
    """
    if isinstance(distribution, JointDistribution):
        sizes = [get_noise_sizes(part) for part in distribution.parts]
        return NoiseSizes(sum(size.uniform for size in sizes), sum(size.normal for size in sizes))
    if isinstance(distribution, EnergyDistribution):
        candidate_size = math.prod(distribution.candidate_shape)
        return NoiseSizes(uniform=1 + candidate_size, normal=candidate_size)
    if isinstance(distribution, CategoricalDistribution | MultiCategoricalDistribution):
        return NoiseSizes(uniform=len(_list_logits(distribution)), normal=0)
    if isinstance(distribution, BernoulliDistribution):
        return NoiseSizes(uniform=distribution.action_dims, normal=0)
    if type(distribution).sample in (  # type: ignore[attr-defined]
        DiagGaussianDistribution.sample,
        StateDependentNoiseDistribution.sample,
    ):
        return NoiseSizes(uniform=0, normal=distribution.action_dim)  # type: ignore[attr-defined]
    raise ValueError(
        f"A {type(distribution).__name__} cannot be sampled from explicit noise: use a "
        "categorical, Bernoulli or diagonal Gaussian distribution."
    )


def sample_at_temperature(
    distribution: ActionDistribution, temperature: float, batch_size: int, device: th.device
) -> th.Tensor:
    """Return `sample_with_noise` of noise from torch's global generator."""
    sizes = get_noise_sizes(distribution)
    uniform_noise = th.rand(batch_size, sizes.uniform, device=device)
    normal_noise = th.randn(batch_size, sizes.normal, device=device)
    return sample_with_noise(distribution, temperature, uniform_noise, normal_noise)


def sample_with_noise(
    distribution: ActionDistribution,
    temperature: float,
    uniform_noise: th.Tensor,
    normal_noise: th.Tensor,
) -> th.Tensor:
    """Return N sampled actions, with the shape and dtype of the distribution's mode.

    It draws no random numbers and has no data-dependent branch, so `torch.export` can trace it.

    Args:
        distribution: A batch of N action distributions, such as `policy.get_distribution(obs)`.
        temperature: A non-negative number. At 0 the noise is unused.
        uniform_noise: U[0, 1) values, of shape (N, `get_noise_sizes(distribution).uniform`).
        normal_noise: N(0, 1) values, of shape (N, `get_noise_sizes(distribution).normal`).
    """
    if temperature == 0:
        return distribution.get_actions(deterministic=True)
    temperature = max(temperature, _MIN_TEMPERATURE)
    if isinstance(distribution, JointDistribution):
        return _sample_joint(distribution, temperature, uniform_noise, normal_noise)
    if isinstance(distribution, EnergyDistribution):
        shape = (-1, *distribution.candidate_shape)
        candidates, logits = distribution.propose_candidates(
            temperature, normal_noise.reshape(shape), uniform_noise[:, 1:].reshape(shape)
        )
        indices = _sample_indices(logits, uniform_noise[:, 0])
        return candidates.gather(1, indices[:, None, None].expand(-1, 1, shape[2]))[:, 0]
    if isinstance(distribution, CategoricalDistribution | MultiCategoricalDistribution):
        return _sample_categorical(distribution, temperature, uniform_noise)
    if isinstance(distribution, BernoulliDistribution):
        return (uniform_noise < (distribution.distribution.logits / temperature).sigmoid()).float()
    assert isinstance(distribution, DiagGaussianDistribution | StateDependentNoiseDistribution)
    normal = distribution.distribution
    actions = normal.loc + math.sqrt(temperature) * normal.scale * normal_noise
    bijector = getattr(distribution, "bijector", None)
    return actions if bijector is None else bijector.forward(actions)


def _sample_joint(
    distribution: JointDistribution,
    temperature: float,
    uniform_noise: th.Tensor,
    normal_noise: th.Tensor,
) -> th.Tensor:
    """Sample each part from its own consecutive columns of the noise."""
    actions = []
    for part in distribution.parts:
        sizes = get_noise_sizes(part)
        part_actions = sample_with_noise(
            part, temperature, uniform_noise[:, : sizes.uniform], normal_noise[:, : sizes.normal]
        )
        actions.append(part_actions.float())
        uniform_noise = uniform_noise[:, sizes.uniform :]
        normal_noise = normal_noise[:, sizes.normal :]
    return distribution.merge_columns(actions)


def _sample_categorical(
    distribution: CategoricalDistribution | MultiCategoricalDistribution,
    temperature: float,
    uniform_noise: th.Tensor,
) -> th.Tensor:
    columns = [
        _sample_indices(logits / temperature, uniform_noise[:, index])
        for index, logits in enumerate(_list_logits(distribution))
    ]
    actions = th.stack(columns, dim=1)
    if isinstance(distribution, OffsetCategorical | OffsetMultiCategorical):
        actions = actions + distribution.start.get(actions.device)
    return actions[:, 0] if isinstance(distribution, CategoricalDistribution) else actions


def _list_logits(
    distribution: CategoricalDistribution | MultiCategoricalDistribution,
) -> list[th.Tensor]:
    """Return the (N, categories) logits of each categorical dimension."""
    if isinstance(distribution, CategoricalDistribution):
        return [distribution.distribution.logits]
    return [categorical.logits for categorical in distribution.distribution]


def _sample_indices(logits: th.Tensor, uniform_noise: th.Tensor) -> th.Tensor:
    """Return (N,) int64 samples of (N, categories) logits, by inverting their CDF at (N,) noise."""
    cdf = logits.softmax(dim=1).cumsum(dim=1)
    return (cdf[:, :-1] <= uniform_noise[:, None] * cdf[:, -1:]).sum(dim=1)
