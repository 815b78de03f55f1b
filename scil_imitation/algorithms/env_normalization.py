"""Compatibility of a trained policy with environment wrappers that normalise observations."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecNormalize,
)

from scil_imitation.networks.extractors import get_standardizers
from scil_imitation.networks.standardization import VectorStandardizer
from scil_imitation.space_utils.spaces import ROOT_KEY, describe_key, split_by_key

# Statistics of fewer observations cannot be the ones that normalised the demonstrations.
_MIN_OBSERVATION_COUNT = 100
# Demonstrations within this mean Bhattacharyya distance of N(0, 1) count as normalised.
_MAX_NORMALIZED_DISTANCE = 0.05
# Frozen statistics were chosen deliberately, so rejecting them takes a distance ratio this large.
_FROZEN_DISTANCE_RATIO = 20


class _Normalizer(NamedTuple):
    """The running statistics that one wrapper applies to one part of the observation."""

    wrapper_name: str
    key: str
    statistics: RunningMeanStd
    is_training: bool


def check_normalization(policy: ActorCriticPolicy, venv: VecEnv) -> None:
    """Raise ValueError if `venv` normalises observations unlike the policy's training data.

    A wrapper without statistics is always rejected. One with statistics is rejected if the input
    statistics stored in the policy show that it was trained on unnormalised observations.
    """
    for normalizer in _find_normalizers(venv):
        count = normalizer.statistics.count
        if count < _MIN_OBSERVATION_COUNT:
            cause = f"its statistics are new (count={count:.0f})"
        elif _is_trained_on_raw_observations(policy, normalizer):
            cause = "the policy's input statistics match the unnormalised values"
        else:
            continue
        raise ValueError(
            f"The environment's {normalizer.wrapper_name} normalises the "
            f"{describe_key(normalizer.key)}, and {cause}, so the policy's actions would change. "
            "Remove the wrapper or pass VecNormalize(norm_obs=False). If the demonstrations were "
            "normalised, load the statistics that they were recorded with and set training=False."
        )


@contextlib.contextmanager
def freeze_observation_statistics(venv: VecEnv | None) -> Iterator[None]:
    """Stop `VecNormalize` from updating its observation statistics, but not those of rewards."""
    frozen = [normalizer.statistics for normalizer in _find_vec_normalizers(venv)]
    for statistics in frozen:
        vars(statistics)["update"] = _skip_update
    try:
        yield
    finally:
        for statistics in frozen:
            vars(statistics).pop("update", None)


def _skip_update(observations: np.ndarray) -> None:
    """Replace `RunningMeanStd.update` while the statistics are frozen."""


def _find_vec_normalizers(venv: VecEnv | None) -> Iterator[_Normalizer]:
    while isinstance(venv, VecEnvWrapper):
        if isinstance(venv, VecNormalize) and venv.norm_obs:
            for key, statistics in split_by_key(venv.obs_rms).items():
                yield _Normalizer("VecNormalize", key, statistics, venv.training)
        venv = venv.venv


def _find_normalizers(venv: VecEnv) -> Iterator[_Normalizer]:
    yield from _find_vec_normalizers(venv)
    # Other VecEnv classes need not implement `env_is_wrapped`.
    has_gymnasium_envs = isinstance(venv.unwrapped, DummyVecEnv | SubprocVecEnv)
    if has_gymnasium_envs and all(venv.env_is_wrapped(NormalizeObservation)):
        for statistics in venv.env_method("get_wrapper_attr", "obs_rms"):
            yield _Normalizer("NormalizeObservation", ROOT_KEY, statistics, is_training=False)


def _is_trained_on_raw_observations(policy: ActorCriticPolicy, normalizer: _Normalizer) -> bool:
    """Return whether the demonstrations are closer to the wrapper's input than to N(0, 1)."""
    standardizer = get_standardizers(policy.pi_features_extractor).get(normalizer.key)
    if not (isinstance(standardizer, VectorStandardizer) and standardizer.fitted):
        return False
    raw_mean = normalizer.statistics.mean.ravel()
    raw_variance = normalizer.statistics.var.ravel()
    gain = standardizer.gain.numpy(force=True).astype(float)
    if gain.shape != raw_mean.shape:
        return False
    # A dimension that was constant in the demonstrations has a gain of exactly 1.
    is_varying = (gain != 1) & (raw_variance > 0)
    if not is_varying.any():
        return False
    mean = standardizer.mean.numpy(force=True)[is_varying]
    variance = gain[is_varying] ** -2
    raw_distance = _compute_distance(
        mean - raw_mean[is_varying], variance, raw_variance[is_varying]
    )
    normalized_distance = _compute_distance(mean, variance, np.ones_like(variance))
    ratio = 1 if normalizer.is_training else _FROZEN_DISTANCE_RATIO
    return normalized_distance > max(_MAX_NORMALIZED_DISTANCE, ratio * raw_distance)


def _compute_distance(
    mean_difference: np.ndarray, first_variance: np.ndarray, second_variance: np.ndarray
) -> float:
    """Return the Bhattacharyya distance of two diagonal Gaussians, averaged over dimensions."""
    total_variance = first_variance + second_variance
    scale_term = np.log(total_variance / (2 * np.sqrt(first_variance * second_variance))) / 2
    return float(np.mean(mean_difference**2 / (4 * total_variance) + scale_term))
