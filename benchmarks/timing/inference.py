"""Timing cases for prediction, rollouts, evaluation and recording."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from imitation.data import rollout
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from benchmarks.timing.runner import TimingCase, WorkloadPair
from benchmarks.timing.synthetic import (
    CONTINUOUS_ACTIONS,
    DISCRETE_ACTIONS,
    STACK_SHAPE,
    NoiseEnv,
    PolicyFactory,
    Shape,
    format_shape,
    make_observation_space,
    make_sb3_policy,
)
from scil_imitation import (
    EnergyPolicy,
    RecordDemonstrations,
    SCILPolicy,
    evaluate,
    generate_trajectories,
)

_N_ENVS = 4


def _prepare_predict(
    make_policy: PolicyFactory, shape: Shape, action_space: gym.Space
) -> WorkloadPair:
    observation_space = make_observation_space(shape)
    baseline = make_sb3_policy(observation_space, action_space)
    policy = make_policy(observation_space, action_space)
    obs = observation_space.sample()
    return (
        partial(baseline.predict, obs, deterministic=True),
        partial(policy.predict, obs, deterministic=True),
    )


def _make_env_and_policies(shape: Shape) -> tuple[VecEnv, ActorCriticPolicy, SCILPolicy]:
    venv = DummyVecEnv([lambda: NoiseEnv(shape)] * _N_ENVS)
    baseline = make_sb3_policy(venv.observation_space, DISCRETE_ACTIONS)
    return venv, baseline, SCILPolicy(venv.observation_space, DISCRETE_ACTIONS)


def _prepare_rollouts(shape: Shape) -> WorkloadPair:
    venv, baseline, policy = _make_env_and_policies(shape)
    sample_until = rollout.make_min_episodes(_N_ENVS)
    rng = np.random.default_rng(0)
    return (
        partial(rollout.generate_trajectories, baseline, venv, sample_until, rng),
        partial(generate_trajectories, policy, venv, sample_until, rng),
    )


def _prepare_evaluation(shape: Shape) -> WorkloadPair:
    venv, baseline, policy = _make_env_and_policies(shape)
    return (
        partial(evaluate_policy, baseline, venv, _N_ENVS, deterministic=False, warn=False),
        partial(evaluate, policy, venv, _N_ENVS),
    )


def _run_episode(env: gym.Env) -> list[np.ndarray]:
    return [env.reset()[0], *(env.step(0)[0] for _ in range(NoiseEnv.episode_length))]


def _prepare_recording(shape: Shape, directory: str) -> WorkloadPair:
    env = NoiseEnv(shape)
    return (
        lambda: np.save(Path(directory, "episode.npy"), _run_episode(env)),
        partial(_run_episode, RecordDemonstrations(env, directory)),
    )


def generate_inference_cases() -> Iterator[TimingCase]:
    """One action, or one step of 4 environments of negligible cost, with our default policy
    against SB3's. A 60 Hz control loop allows 16 ms."""
    n_steps = NoiseEnv.episode_length
    for shape in [(8,), STACK_SHAPE]:
        label = format_shape(shape)
        prepare = partial(_prepare_predict, SCILPolicy, shape, DISCRETE_ACTIONS)
        yield TimingCase(f"`predict`, {label}", "SB3", prepare)
        prepare = partial(_prepare_predict, EnergyPolicy, shape, CONTINUOUS_ACTIONS)
        name = f"`EnergyPolicy.predict`, {label}, 6-D Box actions"
        yield TimingCase(name, "SB3, Gaussian", prepare)
        prepare = partial(_prepare_rollouts, shape)
        yield TimingCase(f"`generate_trajectories`, {label}", "imitation", prepare, n_steps)
        prepare = partial(_prepare_evaluation, shape)
        yield TimingCase(f"`evaluate`, {label}", "`evaluate_policy`", prepare, n_steps)
        with tempfile.TemporaryDirectory() as directory:
            prepare = partial(_prepare_recording, shape, directory)
            name = f"`RecordDemonstrations`, {label}"
            yield TimingCase(name, "A list, and `np.save`", prepare, n_steps)
