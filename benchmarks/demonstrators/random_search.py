"""A linear policy trained by augmented random search (Mania et al. 2018)."""

from collections.abc import Callable

import numpy as np
from imitation.data.rollout import PolicyCallable
from stable_baselines3.common.running_mean_std import RunningMeanStd

from benchmarks.type_aliases import EnvPool, Observations, Prediction

_N_DIRECTIONS = 16
_N_TOP_DIRECTIONS = 4
_HORIZON = 200
_PERTURBATION_STD = 0.03
_STEP_SIZE = 0.02
_ACTION_NOISE_STD = 0.1


def train_linear_policy(
    make_pool: Callable[[int, int], EnvPool], n_steps: int, seed: int
) -> PolicyCallable:
    """Search for `n_steps` in `make_pool(n_envs, seed)`, and return a policy with action noise."""
    rng = np.random.default_rng(seed)
    pool = make_pool(2 * _N_DIRECTIONS, seed)
    weights = np.zeros((*pool.action_space.shape, *pool.observation_space.shape))
    obs_stats = RunningMeanStd(shape=pool.observation_space.shape)

    def compute_torques(matrices: np.ndarray, obs: np.ndarray) -> np.ndarray:
        standardized = (obs - obs_stats.mean) / np.sqrt(obs_stats.var + 1e-8)
        return (matrices @ standardized[..., None])[..., 0].clip(-1, 1)

    for _ in range(n_steps // (2 * _N_DIRECTIONS * _HORIZON)):
        directions = rng.normal(size=(_N_DIRECTIONS, *weights.shape))
        candidates = weights + _PERTURBATION_STD * np.concatenate([directions, -directions])
        observations = [pool.reset()[0]]
        returns = np.zeros(len(candidates))
        for _ in range(_HORIZON):
            obs, rewards, *_ = pool.step(compute_torques(candidates, observations[-1]))
            observations.append(obs)
            returns += rewards
        obs_stats.update(np.concatenate(observations))
        pairs = returns.reshape(2, -1)
        top = pairs.max(axis=0).argsort()[-_N_TOP_DIRECTIONS:]
        differences = (pairs[0, top] - pairs[1, top]) / (pairs[:, top].std() or 1)
        weights += _STEP_SIZE * np.tensordot(differences, directions[top], 1) / _N_TOP_DIRECTIONS

    def predict(obs: Observations, *_: object) -> Prediction:
        torques = compute_torques(weights, np.asarray(obs))
        return rng.normal(torques, _ACTION_NOISE_STD).clip(-1, 1), None

    return predict
