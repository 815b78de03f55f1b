"""`save_policy` and `load_policy`."""

import json

import pytest
import safetensors.torch
import torch as th
from imitation.policies.base import FeedForward32Policy
from stable_baselines3.common.policies import ActorCriticCnnPolicy
from stable_baselines3.common.torch_layers import NatureCNN

from scil_imitation import Demonstrations, SCILPolicy, load_policy, objectives, save_policy
from scil_imitation.serialization import container
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    FileCreatingPickle,
    make_random_trajectories,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
    sample_space,
)


class CustomPolicy(SCILPolicy):
    pass


class CustomExtractor(NatureCNN):
    pass


@pytest.mark.parametrize(
    "make_policy",
    [
        lambda: make_sb3_policy(cls=FeedForward32Policy),
        lambda: make_sb3_policy(net_arch={"pi": [8], "vf": [4]}, activation_fn=th.nn.ELU),
        lambda: make_sb3_policy(
            IMAGE_SPACE, cls=ActorCriticCnnPolicy, share_features_extractor=False
        ),
        lambda: make_sb3_policy(IMAGE_SPACE, features_extractor_class=CustomExtractor),
        lambda: SCILPolicy(
            IMAGE_SPACE, DISCRETE_SPACE, network="impala", share_features_extractor=False
        ),
    ],
)
def test_load_policy_restores_the_saved_policy(make_policy, tmp_path):
    policy = make_policy()
    make_trained_trainer(policy.observation_space, policy=policy)
    save_policy(policy, tmp_path / "new directory" / "policy")
    loaded = load_policy(tmp_path / "new directory" / "policy", "cpu")
    obs = th.tensor(sample_space(policy.observation_space, 3))
    assert type(loaded) is type(policy)
    assert loaded.share_features_extractor == policy.share_features_extractor
    actions = th.arange(3)
    th.testing.assert_close(
        loaded.evaluate_actions(obs, actions), policy.evaluate_actions(obs, actions)
    )


def test_policy_save_and_load_methods_round_trip(tmp_path):
    policy = make_trained_trainer().policy
    policy.save(tmp_path / "policy")
    loaded = SCILPolicy.load(tmp_path / "policy", "cpu")
    th.testing.assert_close(loaded.state_dict(), policy.state_dict())


def test_failed_write_preserves_the_existing_file(tmp_path, monkeypatch):
    def fail_with_full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    path = tmp_path / "policy"
    path.write_bytes(b"old")
    monkeypatch.setattr(safetensors.torch, "save_file", fail_with_full_disk)
    with pytest.raises(OSError, match="No space"):
        save_policy(SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_saved_file_has_default_permissions(tmp_path):
    (tmp_path / "reference").touch()
    save_policy(SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE), tmp_path / "policy")
    assert (tmp_path / "policy").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_load_policy_rejects_invalid_files_without_executing_them(tmp_path):
    path = tmp_path / "file"
    th.save(FileCreatingPickle(tmp_path / "ran"), path)
    with pytest.raises(ValueError, match="never loaded"):
        load_policy(path)
    assert not (tmp_path / "ran").exists()
    Demonstrations(make_random_trajectories()).save(path)
    with pytest.raises(ValueError, match="is a demonstrations file"):
        load_policy(path)
    container.write_file(path, "policy", 99, {}, {})
    with pytest.raises(ValueError, match="format version 99"):
        load_policy(path)
    save_policy(SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE), path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        load_policy(path)


def test_save_policy_rejects_an_unloadable_policy(tmp_path):
    with pytest.raises(ValueError, match="without a pickle"):
        save_policy(make_sb3_policy(activation_fn=lambda: th.nn.ReLU()), tmp_path / "policy")
    assert not list(tmp_path.iterdir())


def test_file_names_package_classes_by_registry_key(tmp_path):
    trainer = make_trainer(objectives=[objectives.InverseDynamics(), objectives.VAE()])
    trainer.save(tmp_path / "trainer")
    text = json.dumps(container.read_file(tmp_path / "trainer", "policy", 5).description)
    assert "scil_imitation" not in text
    for key in ("scil_policy", "vector_extractor", "inverse_dynamics", "vae"):
        assert json.dumps({"registered_class": key}) in text


def test_subclass_does_not_inherit_the_registry_key(tmp_path):
    save_policy(CustomPolicy(VECTOR_SPACE, DISCRETE_SPACE), tmp_path / "policy")
    assert type(load_policy(tmp_path / "policy", "cpu")) is CustomPolicy


def test_load_policy_rejects_a_pickle_of_an_sb3_policy(tmp_path):
    th.save(make_sb3_policy(), tmp_path / "policy.pt")
    with pytest.raises(ValueError, match="never loaded"):
        load_policy(tmp_path / "policy.pt")
