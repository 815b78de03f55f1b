"""`to_ppo` and `export_onnx` preserve a policy's actions."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from imitation.data.rollout import make_min_episodes
from imitation.policies.base import FeedForward32Policy
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticCnnPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

from scil_imitation import (
    EnergyPolicy,
    SCILPolicy,
    evaluate,
    export_onnx,
    generate_trajectories,
    to_ppo,
)
from scil_imitation.space_utils.action_arrays import as_actions
from scil_imitation.space_utils.action_layout import ActionLayout
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    flatten_weights,
    make_sb3_policy,
    make_trained_trainer,
    sample_space,
)
from tests.test_mixed_actions import COMPOSITE_SPACES, GAMEPAD_SPACE
from tests.test_spaces import ACTIONS, OBSERVATIONS
from tests.test_training import NoisyExtractor

MATRIX_SPACE = ACTIONS["matrix"]
CHANNELS_LAST_SPACE = OBSERVATIONS["channels last"]
SB3_POLICIES = {
    "imitation default": lambda: make_sb3_policy(cls=FeedForward32Policy),
    "cnn": lambda: make_sb3_policy(IMAGE_SPACE, ACTIONS["multi-binary"], ActorCriticCnnPolicy),
    "gaussian": lambda: make_sb3_policy(actions=MATRIX_SPACE),
    "squashed": lambda: make_sb3_policy(
        actions=ACTIONS["continuous"], use_sde=True, squash_output=True
    ),
    "batch norm": lambda: make_sb3_policy(features_extractor_class=NoisyExtractor),
    "multi-input": lambda: make_sb3_policy(
        spaces.Dict(a=IMAGE_SPACE, b=VECTOR_SPACE), MATRIX_SPACE, MultiInputActorCriticPolicy
    ),
}
PPO_POLICIES = SB3_POLICIES | {
    "scil": lambda: SCILPolicy(VECTOR_SPACE, MATRIX_SPACE),
    "channels last": lambda: SCILPolicy(CHANNELS_LAST_SPACE, ACTIONS["from -1"]),
}
ALL_OBSERVATIONS_SPACE = spaces.Dict({k: v for k, v in OBSERVATIONS.items() if k != "dict"})
ONNX_POLICIES = PPO_POLICIES | {
    "every observation and action": lambda: SCILPolicy(
        ALL_OBSERVATIONS_SPACE, spaces.Dict(ACTIONS)
    ),
    "pooled": lambda: SCILPolicy(IMAGE_SPACE, ACTIONS["multi-discrete from 1"], network="pooled"),
    "nature": lambda: SCILPolicy(IMAGE_SPACE, COMPOSITE_SPACES["mouse"], network="nature"),
    "energy": lambda: EnergyPolicy(VECTOR_SPACE, COMPOSITE_SPACES["nested"]),
}


def train_policy(policy):
    obs = sample_space(policy.observation_space, 16)
    batches = [{"obs": obs, "acts": sample_action_rows(policy.action_space)}]
    trainer = make_trained_trainer(
        policy.observation_space,
        policy.action_space,
        policy=policy,
        demonstrations=batches,
        n_batches=3,
    )
    return trainer.policy


def sample_action_rows(space):
    space.seed(0)
    return ActionLayout(space).flatten(as_actions([space.sample() for _ in range(16)]))


class ConstantRewardEnv(gym.Env):
    """Five-step episodes in the policy's spaces, with reward 1 for any action."""

    def __init__(self, policy):
        self.observation_space = policy.observation_space
        self.action_space = policy.action_space

    def reset(self, *, seed=None, options=None):
        self._remaining_steps = 5
        return self.observation_space.sample(), {}

    def step(self, action):
        assert np.asarray(action, self.action_space.dtype) in self.action_space
        self._remaining_steps -= 1
        return self.observation_space.sample(), 1.0, not self._remaining_steps, False, {}


@pytest.mark.parametrize("name", PPO_POLICIES)
def test_to_ppo_preserves_log_probs(name, tmp_path):
    policy = train_policy(PPO_POLICIES[name]())
    obs = sample_space(policy.observation_space, 16)
    actions = th.tensor(sample_action_rows(policy.action_space))
    actions = actions[:, 0] if isinstance(policy.action_space, spaces.Discrete) else actions.float()

    def compute_log_probs(tested_policy):
        return tested_policy.eval().evaluate_actions(tested_policy.obs_to_tensor(obs)[0], actions)[
            1
        ]

    expected = compute_log_probs(policy)
    initial_weights = flatten_weights(policy)
    options = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "device": "cpu"}
    agent = to_ppo(policy, ConstantRewardEnv(policy), warmup_steps=16, **options)
    th.testing.assert_close(compute_log_probs(agent.policy), expected)
    assert agent.learn(16).num_timesteps == 16
    assert agent.policy.optimizer.param_groups[0]["lr"] == 3e-5
    assert not th.equal(compute_log_probs(agent.policy), expected)
    assert th.equal(flatten_weights(policy), initial_weights)
    agent.save(tmp_path / "agent")
    loaded = PPO.load(tmp_path / "agent", device="cpu")
    th.testing.assert_close(compute_log_probs(loaded.policy), compute_log_probs(agent.policy))


def test_ppo_finetuning_preserves_bc_return():
    venv = make_vec_env("CartPole-v1", 4, seed=0)

    def predict_expert_actions(obs, *_):
        return (obs @ [0.1, 0.5, 10, 2] > 0).astype(int), None

    demonstrations = generate_trajectories(
        predict_expert_actions, venv, make_min_episodes(4), np.random.default_rng(0)
    )
    policy = make_trained_trainer(
        venv.observation_space, venv.action_space, demonstrations=demonstrations, n_batches=400
    ).policy
    agent = to_ppo(policy, venv, warmup_steps=2048, n_steps=256, seed=0, device="cpu").learn(4096)
    assert evaluate(agent.policy, venv, 8).mean > 450  # Of 500; a random policy scores 22.


def test_warmup_fits_value_function():
    policy = train_policy(SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE))
    agent = to_ppo(
        policy, ConstantRewardEnv(policy), warmup_steps=1500, n_steps=128, gamma=1, device="cpu"
    )
    values = agent.policy.predict_values(th.tensor(sample_space(VECTOR_SPACE, 200)))
    assert values.mean().item() == pytest.approx((5 + 4 + 3 + 2 + 1) / 5, abs=0.4)


@pytest.mark.parametrize(
    ("policy", "env_policy", "message"),
    [
        (EnergyPolicy(VECTOR_SPACE, MATRIX_SPACE), None, "exact likelihoods"),
        (SCILPolicy(VECTOR_SPACE, GAMEPAD_SPACE), None, "Box action space"),
        (SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE), make_sb3_policy(IMAGE_SPACE), "same wrappers"),
        (make_sb3_policy(CHANNELS_LAST_SPACE, MATRIX_SPACE, net_arch=[]), None, "channels-first"),
    ],
)
def test_to_ppo_rejects_unsupported_policy_or_env(policy, env_policy, message):
    with pytest.raises(ValueError, match=message):
        to_ppo(policy, ConstantRewardEnv(env_policy or policy), device="cpu")


@pytest.mark.parametrize("name", ONNX_POLICIES)
def test_onnx_actions_match_predict(name, tmp_path):
    policy = train_policy(ONNX_POLICIES[name]())
    for weight in policy.action_net.parameters():
        th.nn.init.normal_(weight, std=0.3)  # Makes the actions vary with the observation.
    export_onnx(policy, tmp_path / "agent.onnx")
    assert policy.training
    assert [file.name for file in tmp_path.iterdir()] == ["agent.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    layout = ActionLayout(policy.action_space)
    for batch_size in (1, 20):
        obs = sample_space(policy.observation_space, batch_size, seed=5)
        if getattr(obs, "ndim", 0) == 4:
            obs = np.uint8(obs * np.random.default_rng(0).random((batch_size, 1, 1, 1)) ** 4)
        parts = {f"/{k}": v for k, v in obs.items()} if isinstance(obs, dict) else {"": obs}
        outputs = session.run(None, {f"observation{k}": v for k, v in parts.items()})
        for actual, space in zip(outputs, layout.parts.values(), strict=True):
            assert (actual.shape, actual.dtype) == ((batch_size, *space.shape), space.dtype)
        expected = layout.flatten(as_actions(policy.predict(obs, deterministic=True)[0]))
        actual = np.hstack([part.reshape(batch_size, -1) for part in outputs])
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert len(np.unique(actual, axis=0)) > 1


class BranchingExtractor(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.sum() > 0 else -observations


def test_export_onnx_rejects_data_dependent_branch(tmp_path):
    with pytest.raises(ValueError, match="no branch on a tensor's values"):
        export_onnx(
            make_sb3_policy(features_extractor_class=BranchingExtractor), tmp_path / "agent.onnx"
        )
    assert not list(tmp_path.iterdir())
