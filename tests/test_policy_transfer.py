"""A policy acts the same in training, validation, PPO, a warm start and an ONNX file."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from imitation.util import logger
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import scil_imitation
from scil_imitation import SCILAIRL, SCILGAIL, Demonstrations, SCILPolicy, export_onnx, to_ppo
from tests.helpers import (
    DISCRETE_SPACE,
    VECTOR_SPACE,
    make_random_trajectories,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
    sample_space,
)

GRID_SPACE = spaces.Box(0, 255, (7, 7, 3), np.uint8)
BOX_SPACE = spaces.Box(-5, 5, (2,))
PPO_OPTIONS = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "device": "cpu"}


class RandomEnv(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def make_venv(observation_space, action_space=BOX_SPACE):
    return DummyVecEnv([lambda: RandomEnv(observation_space, action_space)])


def make_adversarial_trainer(policy, venv, trainer_class=SCILGAIL, **options):
    return trainer_class(
        demonstrations=make_random_trajectories(venv.observation_space, venv.action_space),
        demo_batch_size=16,
        venv=venv,
        warm_start=policy,
        custom_logger=logger.configure(format_strs=[]),
        **options,
    )


def assert_same_actions(actual_policy, expected_policy):
    observations = sample_space(expected_policy.observation_space, 8)
    actual, _ = actual_policy.predict(observations, deterministic=True)
    expected, _ = expected_policy.predict(observations, deterministic=True)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("policy_class", [ActorCriticPolicy, SCILPolicy])
def test_squashed_policy_learns_actions_in_units_of_space(policy_class, tmp_path):
    th.manual_seed(0)
    space = spaces.Box(np.float32([0, 10]), np.float32([1, 12]))
    policy = make_sb3_policy(actions=space, cls=policy_class, use_sde=True, squash_output=True)
    observations = sample_space(VECTOR_SPACE, 16)
    actions = np.tile([0.25, 11.5], (16, 1))
    source = Demonstrations.from_arrays(observations, actions)
    options = {"demonstrations": source, "validation": source, "supcon_weight": 0}
    trainer = make_trained_trainer(
        actions=space, policy=policy, n_batches=151, log_interval=150, **options
    )
    predicted, _ = policy.predict(observations, deterministic=True)
    np.testing.assert_allclose(predicted.mean(axis=0), actions[0], atol=0.02)
    last_row = {key.split("/")[-1]: value for key, value in trainer.history[-1].items()}
    assert last_row["validation_error"] < 0.03**2
    assert last_row["validation_loss"] == pytest.approx(last_row["neglogp"], abs=0.1)
    if policy_class is ActorCriticPolicy:
        export_onnx(policy, tmp_path / "policy.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        (exported,) = session.run(None, {"observation": observations})
        np.testing.assert_allclose(exported, predicted, atol=1e-4)


def test_airl_evaluates_squashed_policy_in_its_own_units():
    space = spaces.Box(0, 1, (1,))
    policy = make_sb3_policy(actions=space, use_sde=True, squash_output=True)
    trainer = make_adversarial_trainer(policy, make_venv(VECTOR_SPACE, space), SCILAIRL)
    observations = sample_space(VECTOR_SPACE, 16)
    batch = {"obs": observations, "acts": np.full((16, 1), 0.25), "next_obs": observations}
    batch["dones"] = np.zeros(16, bool)
    inputs = next(trainer._make_disc_train_batches(gen_samples=batch, expert_samples=batch))
    _, expected, _ = policy.evaluate_actions(th.tensor(observations), th.full((16, 1), -0.5))
    th.testing.assert_close(inputs["log_policy_act_prob"][:16].cpu(), expected)


def test_onnx_file_holds_no_paths(tmp_path):
    export_onnx(SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE), tmp_path / "policy.onnx")
    content = (tmp_path / "policy.onnx").read_bytes()
    for text in (Path(scil_imitation.__file__).parent, sys.prefix, tmp_path, ".py"):
        assert str(text).encode() not in content


@pytest.mark.parametrize(
    ("space", "policy_class"),
    [
        (GRID_SPACE, SCILPolicy),
        (GRID_SPACE, ActorCriticPolicy),
        (spaces.Box(0, 255, (5, 9, 2), np.uint8), SCILPolicy),
        (spaces.Dict(grid=GRID_SPACE, state=VECTOR_SPACE), SCILPolicy),
    ],
)
def test_to_ppo_keeps_actions_on_small_uint8_grid(space, policy_class):
    policy = make_trained_trainer(
        space, BOX_SPACE, policy=make_sb3_policy(space, BOX_SPACE, policy_class)
    ).policy
    agent = to_ppo(policy, RandomEnv(space, BOX_SPACE), warmup_steps=16, **PPO_OPTIONS)
    assert_same_actions(agent, policy)


@pytest.mark.parametrize("trainer_class", [SCILGAIL, SCILAIRL])
def test_warm_start_keeps_actions_on_small_uint8_grid(trainer_class):
    policy = make_trained_trainer(GRID_SPACE, BOX_SPACE).policy
    venv = make_venv(GRID_SPACE)
    generator = PPO(SCILPolicy, venv, **PPO_OPTIONS)
    trainer = make_adversarial_trainer(policy, venv, trainer_class, gen_algo=generator)
    assert_same_actions(generator, policy)
    trainer.train_gen(16)
    assert_same_actions(generator, policy)


def test_to_ppo_rejects_other_key_order():
    policy = SCILPolicy(spaces.Dict([("state", VECTOR_SPACE), ("goal", VECTOR_SPACE)]), BOX_SPACE)
    env = RandomEnv(spaces.Dict([("goal", VECTOR_SPACE), ("state", VECTOR_SPACE)]), BOX_SPACE)
    with pytest.raises(ValueError, match="keys in the same order"):
        to_ppo(policy, env, warmup_steps=0, device="cpu")


def test_warm_start_rejects_other_activation():
    venv = make_venv(VECTOR_SPACE)
    policy = make_sb3_policy(actions=BOX_SPACE, activation_fn=th.nn.ReLU)
    with pytest.raises(ValueError, match="activation_fn"):
        make_adversarial_trainer(policy, venv, gen_algo=PPO("MlpPolicy", venv, **PPO_OPTIONS))


@pytest.mark.parametrize("policy_class", [ActorCriticPolicy, SCILPolicy])
def test_new_vec_normalize_is_rejected(policy_class):
    policy = make_trained_trainer(
        actions=BOX_SPACE, policy=make_sb3_policy(actions=BOX_SPACE, cls=policy_class)
    ).policy
    venv = VecNormalize(make_venv(VECTOR_SPACE))
    venv.reset()
    with pytest.raises(ValueError, match="norm_obs=False"):
        to_ppo(policy, venv, warmup_steps=0)
    for generator in (None, PPO(policy_class, venv, **PPO_OPTIONS)):
        with pytest.raises(ValueError, match="norm_obs=False"):
            make_adversarial_trainer(policy, venv, gen_algo=generator)
    venv = VecNormalize(make_venv(VECTOR_SPACE), norm_obs=False)
    assert_same_actions(to_ppo(policy, venv, warmup_steps=0, device="cpu"), policy)


def test_new_normalize_observation_is_rejected():
    venv = make_vec_env("CartPole-v1", wrapper_class=gym.wrappers.NormalizeObservation)
    with pytest.raises(ValueError, match="NormalizeObservation"):
        to_ppo(SCILPolicy(venv.observation_space, venv.action_space), venv, warmup_steps=0)


@pytest.mark.parametrize("training", [False, True])
def test_fitted_vec_normalize_requires_normalized_demonstrations(training):
    space = spaces.Box(0, 0.5, (4,))
    venv = VecNormalize(make_venv(space), training=training)
    venv.obs_rms.update(sample_space(space, 200))
    raw = sample_space(space, 200, seed=1)
    normalized = venv.normalize_obs(raw)

    def train_policy(observations):
        demonstrations = Demonstrations.from_arrays(observations, raw[:, :2])
        return make_trained_trainer(space, BOX_SPACE, demonstrations=demonstrations).policy

    raw_policy = train_policy(raw)
    normalized_policy = train_policy(normalized)
    with pytest.raises(ValueError, match="match the unnormalised values"):
        to_ppo(raw_policy, venv, warmup_steps=0)
    agent = to_ppo(normalized_policy, venv, warmup_steps=16, **PPO_OPTIONS)
    np.testing.assert_array_equal(venv.normalize_obs(raw), normalized)
    assert_same_actions(agent, normalized_policy)
    agent.learn(16)
    assert (venv.obs_rms.count > 201) == training


class RecurrentPolicy(ActorCriticPolicy):
    """Has the signature of sb3-contrib's `RecurrentActorCriticPolicy.evaluate_actions`."""

    def evaluate_actions(self, obs, actions, lstm_states, episode_starts):
        raise NotImplementedError


def test_recurrent_policy_is_rejected_at_construction(tmp_path):
    policy = make_sb3_policy(cls=RecurrentPolicy)
    with pytest.raises(ValueError, match="Recurrent policies are not supported"):
        make_trainer(policy=policy)
    with pytest.raises(ValueError, match="Recurrent policies are not supported"):
        to_ppo(policy, make_venv(VECTOR_SPACE, DISCRETE_SPACE))
    with pytest.raises(ValueError, match="Recurrent policies are not supported"):
        export_onnx(policy, tmp_path / "policy.onnx")
