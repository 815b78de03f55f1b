"""The default extractors of policies, and those that saved files and reward networks rely on."""

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from torch.nn import functional as F

from scil_imitation import SCILPolicy, SCILRewardNet
from scil_imitation.networks import DictExtractor, VectorExtractor, extractors
from tests.helpers import DISCRETE_SPACE, IMAGE_SPACE, VECTOR_SPACE

CONTINUOUS_SPACE = spaces.Box(-1, 1, (2,))
TWO_LAYER_NAMES = ["mlp.0.weight", "mlp.0.bias", "mlp.2.weight", "mlp.2.bias"]


def list_parameter_names(module):
    return [name for name, _ in module.named_parameters()]


def test_policy_extractor_matches_the_equations_of_its_blocks():
    extractor = SCILPolicy(VECTOR_SPACE, CONTINUOUS_SPACE).features_extractor
    observations = th.linspace(-1, 1, 8).view(2, 4)
    first_layer, *blocks = extractor.mlp
    expected = first_layer(observations)
    assert len(blocks) == 3
    for block in blocks:
        hidden = block.expand(F.layer_norm(expected, (128,)))
        gates = hidden[:, :85]
        expected = expected + block.project(gates * gates.sigmoid() * hidden[:, 85:])
    th.testing.assert_close(extractor(observations), expected)


def test_constructors_reward_networks_and_discrete_policies_default_to_two_layers():
    dict_space = spaces.Dict(vector=VECTOR_SPACE)
    for extractor in (
        VectorExtractor(VECTOR_SPACE),
        SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE).features_extractor,
        DictExtractor(dict_space).extractors["vector"],
        SCILRewardNet(VECTOR_SPACE, DISCRETE_SPACE).features_extractor,
    ):
        assert list_parameter_names(extractor) == TWO_LAYER_NAMES


def test_policy_names_the_default_network_of_each_key(monkeypatch):
    monkeypatch.setattr(extractors, "get_default_network", lambda space: "nature")
    space = spaces.Dict(image=IMAGE_SPACE, vector=VECTOR_SPACE)
    policy = SCILPolicy(space, CONTINUOUS_SPACE, ortho_init=False)
    assert policy.features_extractor_kwargs == {"network": {"image": "nature"}, "n_blocks": 3}
    assert len(policy.features_extractor.extractors["vector"].mlp) == 4


@pytest.mark.parametrize("n_blocks", [None, 3], ids=["released", "current"])
def test_ppo_archive_without_policy_kwargs_loads_and_trains(n_blocks, tmp_path):
    agent = PPO(
        SCILPolicy,
        "Pendulum-v1",
        n_steps=4,
        batch_size=4,
        n_epochs=1,
        policy_kwargs={"features_extractor_kwargs": {"n_blocks": n_blocks}},
        device="cpu",
    )
    agent.learn(4)
    agent.policy_kwargs = {}
    agent.save(tmp_path / "agent.zip")
    loaded = PPO.load(tmp_path / "agent.zip", agent.env, device="cpu")
    th.testing.assert_close(loaded.policy.state_dict(), agent.policy.state_dict())
    loaded.learn(4)
    first_layers = [model.policy.features_extractor.mlp[0] for model in (agent, loaded)]
    assert not th.equal(first_layers[0].weight, first_layers[1].weight)


def test_ortho_init_leaves_the_residual_branches_small():
    th.manual_seed(0)
    extractor = SCILPolicy(VECTOR_SPACE, CONTINUOUS_SPACE).features_extractor
    observations = th.randn(64, 4)
    linear_path = extractor.mlp[0](observations)
    assert (extractor(observations) - linear_path).std() < 0.5 * linear_path.std()


def test_extractor_rejects_zero_blocks():
    with pytest.raises(ValueError, match="n_blocks=0"):
        VectorExtractor(VECTOR_SPACE, n_blocks=0)
