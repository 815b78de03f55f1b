"""RL demonstrators with state observations, for tasks where a linear policy is too weak."""

import numpy as np
from imitation.data.rollout import PolicyCallable
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from benchmarks.type_aliases import EnvPool

N_ENVS = 64
_HORIZON = 125


class _PoolVecEnv(VecEnv):
    """Adapts a pool of `N_ENVS` environments, truncating all episodes after `_HORIZON` steps."""

    def __init__(self, pool: EnvPool) -> None:
        self._pool = pool
        super().__init__(N_ENVS, pool.observation_space, pool.action_space)

    def reset(self) -> np.ndarray:
        self._step_count = 0
        return self._pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        states, rewards = self._pool.step(self._actions.astype(float))
        self._step_count += 1
        if self._step_count < _HORIZON:
            return states, rewards, np.zeros(N_ENVS, bool), [{}] * N_ENVS
        infos = [{"terminal_observation": last, "TimeLimit.truncated": True} for last in states]
        return self.reset(), rewards, np.ones(N_ENVS, bool), infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[None]:
        return [None] * N_ENVS

    # Abstract in VecEnv, but PPO and SAC never call them.
    set_attr = env_method = env_is_wrapped = close = None  # type: ignore[assignment]


def train_ppo(pool: EnvPool, n_steps: int, seed: int) -> PolicyCallable:
    """Return the deterministic policy of PPO after `n_steps` in `pool`."""
    venv = VecNormalize(_PoolVecEnv(pool), gamma=0.97)
    agent = PPO(
        "MlpPolicy",
        venv,
        learning_rate=_compute_learning_rate,
        n_steps=64,
        batch_size=512,
        gamma=0.97,
        policy_kwargs={"log_std_init": -0.5},
        seed=seed,
        device="cpu",
    )
    return _make_deterministic_policy(agent.learn(n_steps), venv)


def train_sac(pool: EnvPool, n_steps: int, seed: int) -> PolicyCallable:
    """Return the deterministic policy of SAC after `n_steps` in `pool`."""
    venv = VecNormalize(_PoolVecEnv(pool), norm_reward=False)
    agent = SAC(
        "MlpPolicy",
        venv,
        learning_rate=_compute_learning_rate,
        learning_starts=n_steps // 30,
        batch_size=128,
        tau=0.02,
        gamma=0.95,
        gradient_steps=12,
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
        device="cpu",
    )
    return _make_deterministic_policy(agent.learn(n_steps), venv)


def _compute_learning_rate(progress_remaining: float) -> float:
    return 1e-3 * max(0, progress_remaining)


def _make_deterministic_policy(agent: BaseAlgorithm, venv: VecNormalize) -> PolicyCallable:
    return lambda states, *_: agent.predict(venv.normalize_obs(states), deterministic=True)
