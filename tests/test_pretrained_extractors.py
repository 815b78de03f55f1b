"""A custom features extractor keeps the weights that its constructor loads."""

import gymnasium as gym
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import nn

from scil_imitation import EnergyPolicy, SCILPolicy, SCILRewardNet, load_policy, save_policy, to_ppo
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    make_sb3_policy,
    make_trained_trainer,
)

PRETRAINED_STATE = {"weight": th.arange(32.0).reshape(8, 4) / 32, "bias": th.ones(8)}


def load_backbone():
    backbone = nn.Linear(4, 8)
    backbone.load_state_dict(PRETRAINED_STATE)
    return backbone


class PretrainedExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, frozen=False, backbone=None):
        super().__init__(observation_space, 8)
        self.backbone = (backbone or load_backbone()).requires_grad_(not frozen)

    def forward(self, observations):
        return self.backbone(observations)


class PretrainedDictExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.parts = nn.ModuleDict({"state": PretrainedExtractor(observation_space["state"])})


def assert_pretrained(*extractors):
    for extractor in extractors:
        th.testing.assert_close(dict(extractor.backbone.state_dict()), PRETRAINED_STATE)


def make_agent(policy):
    env = gym.make("CartPole-v1")
    env.observation_space = policy.observation_space
    env.action_space = policy.action_space
    return to_ppo(policy, env, warmup_steps=0, device="cpu")


@pytest.mark.parametrize("policy_class", [SCILPolicy, EnergyPolicy])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_policy_keeps_pretrained_weights(policy_class, frozen, shared):
    policy = policy_class(
        VECTOR_SPACE,
        spaces.Box(-1, 1, (2,)),
        features_extractor_class=PretrainedExtractor,
        features_extractor_kwargs={"frozen": frozen},
        share_features_extractor=shared,
    )
    assert_pretrained(policy.pi_features_extractor, policy.vf_features_extractor)


def test_dict_extractor_keeps_pretrained_weights():
    space = spaces.Dict(state=VECTOR_SPACE)
    policy = SCILPolicy(space, DISCRETE_SPACE, features_extractor_class=PretrainedDictExtractor)
    assert_pretrained(policy.features_extractor.parts["state"])


def test_frozen_weights_survive_training_loading_and_to_ppo(tmp_path):
    policy = SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE, features_extractor_class=PretrainedExtractor)
    policy.features_extractor.requires_grad_(False)
    make_trained_trainer(policy=policy)
    save_policy(policy, tmp_path / "policy")
    assert_pretrained(load_policy(tmp_path / "policy", "cpu").features_extractor)
    ppo_policy = make_agent(policy).policy
    assert_pretrained(ppo_policy.pi_features_extractor, ppo_policy.vf_features_extractor)
    assert not ppo_policy.pi_features_extractor.backbone.weight.requires_grad


def test_to_ppo_copies_backbone_passed_as_argument():
    backbone = load_backbone()
    policy = make_sb3_policy(
        features_extractor_class=PretrainedExtractor,
        features_extractor_kwargs={"backbone": backbone},
    )
    backbone.load_state_dict(PRETRAINED_STATE)
    extractor = make_agent(policy).policy.pi_features_extractor
    assert_pretrained(policy.features_extractor, extractor)
    assert extractor.backbone is not backbone


def test_reward_net_keeps_pretrained_weights():
    assert_pretrained(
        SCILRewardNet(VECTOR_SPACE, DISCRETE_SPACE, PretrainedExtractor).features_extractor
    )


@pytest.mark.parametrize("options", [{}, {"features_extractor_class": NatureCNN}])
def test_builtin_extractors_are_initialized_orthogonally(options):
    weight = (
        SCILPolicy(IMAGE_SPACE, DISCRETE_SPACE, **options)
        .features_extractor.cnn[0]
        .weight.flatten(1)
    )
    th.testing.assert_close(weight @ weight.T, 2 * th.eye(32), atol=1e-4, rtol=0)
