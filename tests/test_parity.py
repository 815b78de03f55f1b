"""SCILBC equals imitation's BC without SupCon, and otherwise adds the paper's loss to BC's."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.algorithms.bc import BC, BehaviorCloningLossCalculator
from imitation.data import types
from imitation.policies.base import FeedForward32Policy, NormalizeFeaturesExtractor
from stable_baselines3.common.policies import ActorCriticCnnPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from scil_imitation import SCILPolicy
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    compute_supcon_reference,
    flatten_weights,
    get_log_rows,
    make_random_batches,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
)

CONTINUOUS_SPACE = spaces.Box(-1, 1, (2,))
DICT_OBSERVATION_SPACE = spaces.Dict({"image": IMAGE_SPACE, "vector": VECTOR_SPACE})
SGD = {"optimizer_cls": th.optim.SGD, "optimizer_kwargs": {"lr": 0.05}}


class ViewingExtractor(BaseFeaturesExtractor):
    """Calls `view`, which fails on channels-last tensors, and keeps running statistics."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 4 * 4 * 5)
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations).view(len(observations), -1)


class ScaledLogProbPolicy(ActorCriticCnnPolicy):
    def evaluate_actions(self, obs, actions):
        values, log_prob, entropy = super().evaluate_actions(obs, actions)
        return values, 2 * log_prob, entropy


POLICY_FACTORIES = {
    "bc default": lambda: make_sb3_policy(cls=FeedForward32Policy),
    "normalised": lambda: make_sb3_policy(features_extractor_class=NormalizeFeaturesExtractor),
    "continuous": lambda: make_sb3_policy(actions=CONTINUOUS_SPACE),
    "binary": lambda: make_sb3_policy(actions=spaces.MultiBinary(3)),
    "categorical": lambda: make_sb3_policy(spaces.Discrete(6), spaces.MultiDiscrete([2, 3])),
    "gSDE": lambda: make_sb3_policy(actions=CONTINUOUS_SPACE, use_sde=True, squash_output=True),
    "nature": lambda: make_sb3_policy(IMAGE_SPACE, cls=ActorCriticCnnPolicy),
    "unshared": lambda: make_sb3_policy(
        IMAGE_SPACE, cls=ActorCriticCnnPolicy, share_features_extractor=False
    ),
    "dict": lambda: make_sb3_policy(DICT_OBSERVATION_SPACE, cls=MultiInputActorCriticPolicy),
    "custom extractor": lambda: make_sb3_policy(
        IMAGE_SPACE, features_extractor_class=ViewingExtractor
    ),
    "custom policy": lambda: make_sb3_policy(IMAGE_SPACE, cls=ScaledLogProbPolicy),
}


def train_bc_and_scilbc(policy, **options):
    space_pair = policy.observation_space, policy.action_space
    size = options.get("minibatch_size", 16)
    batches = make_random_batches(*space_pair, size=size)
    for batch in batches:
        batch["obs"] = types.maybe_wrap_in_dictobs(batch["obs"])
        if batch["acts"].dtype == np.int8:
            batch["acts"] = batch["acts"].astype(np.float32)  # BC fails on int8 actions.
    options |= {"demonstrations": batches, "n_batches": 6, "log_interval": 2}
    bc_trainer = make_trained_trainer(*space_pair, cls=BC, policy=copy.deepcopy(policy), **options)
    scil_trainer = make_trained_trainer(
        *space_pair, policy=policy, supcon_weight=0, precision="fp32", **options
    )
    return bc_trainer, scil_trainer


def detach_sde_noise(policy):
    if policy.use_sde:  # Its sampled noise is part of a graph, which cannot be copied.
        with th.no_grad():
            policy.reset_noise()
    return policy


@pytest.mark.parametrize("name", POLICY_FACTORIES)
def test_weights_match_bc_for_any_policy(name):
    policy = detach_sde_noise(POLICY_FACTORIES[name]())
    before = flatten_weights(policy)
    assert_same_weights(*train_bc_and_scilbc(policy, **SGD), atol=1e-5)
    assert (flatten_weights(policy) - before).abs().max() > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2_weight": 0.01, "ent_weight": 0.1},
        {"minibatch_size": 4},
        {"optimizer_cls": th.optim.AdamW, "optimizer_kwargs": {"lr": 0.01}},
    ],
)
def test_weights_and_log_match_bc_under_its_options(options):
    bc_trainer, scil_trainer = train_bc_and_scilbc(POLICY_FACTORIES["continuous"](), **options)
    assert_same_weights(bc_trainer, scil_trainer, atol=1e-6)
    assert len(get_log_rows(bc_trainer)) == 3
    for expected, row in zip(get_log_rows(bc_trainer), get_log_rows(scil_trainer), strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def compute_reference_embeddings(policy, obs):
    features = policy.extract_features(obs)
    features = features if policy.share_features_extractor else features[0]
    trainable = list(policy.pi_features_extractor.parameters())
    return features if trainable else policy.mlp_extractor.forward_actor(features)


@pytest.mark.parametrize("minibatch_size", [16, 4])
@pytest.mark.parametrize("name", ["bc default", "nature", "unshared", "custom policy", "scil"])
def test_update_matches_full_batch_reference_gradient(name, minibatch_size):
    policy = SCILPolicy(IMAGE_SPACE, DISCRETE_SPACE) if name == "scil" else POLICY_FACTORIES[name]()
    (batch,) = make_random_batches(policy.observation_space, count=1)
    options = {"supcon_weight": 0.7, "precision": "fp32", "minibatch_size": minibatch_size}
    trainer = make_trainer(
        policy.observation_space, policy=policy, demonstrations=[batch], **options, **SGD
    )
    expected = copy.deepcopy(policy)
    obs = th.tensor(batch["obs"])
    acts = th.tensor(batch["acts"])
    loss = BehaviorCloningLossCalculator(1e-3, 0.0)(expected, obs, acts).loss
    loss = loss + 0.7 * compute_supcon_reference(
        compute_reference_embeddings(expected, obs), acts.tolist()
    )
    loss.backward()
    th.optim.SGD(expected.parameters(), lr=0.05).step()

    trainer.train(n_batches=1, progress_bar=False)
    th.testing.assert_close(policy.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


def test_gradient_caching_updates_running_statistics_once_per_minibatch():
    policy = POLICY_FACTORIES["custom extractor"]()
    make_trained_trainer(IMAGE_SPACE, policy=policy, minibatch_size=4, n_batches=3)
    assert policy.features_extractor.layers[1].num_batches_tracked == 12


def test_custom_loss_calculator_is_used():
    class ShiftedActionLossCalculator(BehaviorCloningLossCalculator):
        def __call__(self, policy, obs, acts):
            return super().__call__(policy, obs, (acts + 1) % 3)

    policy = make_sb3_policy()
    batches = make_random_batches()
    bc_trainer = make_trainer(cls=BC, policy=copy.deepcopy(policy), demonstrations=batches)
    scil_trainer = make_trainer(policy=policy, demonstrations=batches, supcon_weight=0)
    for trainer in (bc_trainer, scil_trainer):
        trainer.loss_calculator = ShiftedActionLossCalculator(0.0, 0.0)
        trainer.train(n_epochs=1, progress_bar=False)
    assert_same_weights(bc_trainer, scil_trainer, atol=1e-6)
