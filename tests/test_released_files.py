"""Files that release 0.1.0 (commit 1fd6b50) wrote. Add files here; never rewrite them.

Each `*-expected.safetensors` holds what that release computed from the file of the same prefix.
`interrupted-5` and `dagger-1` hold the same trainers in policy format 5 and DAgger format 1.
"""

import shutil
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch as th
from imitation.policies.base import RandomPolicy
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation import SCILBC, SCILDAgger, SCILPolicy, load_demonstrations, load_policy
from tests.helpers import FileCreatingPickle

STORED_DIRECTORY = Path(__file__).parent / "stored"
OBSERVATIONS = th.linspace(-1, 1, 20).reshape(5, 4)


def load_expected(prefix):
    return safetensors.torch.load_file(STORED_DIRECTORY / f"{prefix}-expected.safetensors")


def assert_expected_probabilities(policy, expected):
    probabilities = policy.get_distribution(OBSERVATIONS).distribution.probs
    th.testing.assert_close(probabilities, expected["probabilities"])


def assert_expected_weights(trainer, expected):
    actual = trainer.policy.state_dict(prefix="policy/")
    actual |= trainer.objectives.state_dict(prefix="objectives/")
    weights = {name: tensor for name, tensor in expected.items() if "/" in name}
    th.testing.assert_close(dict(actual), weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("version", [4, 5])
def test_interrupted_trainer_resumes_to_the_released_weights(version, tmp_path, monkeypatch):
    """Update 8 of 20, with an objective, averaging, a validation fraction, cosine and keep_best."""
    monkeypatch.chdir(tmp_path)
    path = shutil.copy(STORED_DIRECTORY / f"interrupted-{version}.safetensors", tmp_path)
    demonstrations = load_demonstrations(
        STORED_DIRECTORY / "interrupted-demonstrations.safetensors"
    )
    expected = load_expected("interrupted-4")
    trainer = SCILBC.load(path, demonstrations=demonstrations, device="cpu")
    assert_expected_probabilities(trainer.policy, expected)
    trainer.resume()
    assert_expected_weights(trainer, expected)
    losses = th.tensor([row["validation_loss"] for row in trainer.history])
    th.testing.assert_close(losses, expected["validation_losses"], rtol=0, atol=1e-4)


def test_ppo_archive_predicts_the_released_values_and_trains():
    agent = PPO.load(STORED_DIRECTORY / "ppo-0.1.0.zip", make_vec_env("CartPole-v1"), device="cpu")
    expected = load_expected("ppo-0.1.0")
    assert isinstance(agent.policy, SCILPolicy)
    assert_expected_probabilities(agent.policy, expected)
    th.testing.assert_close(agent.policy.predict_values(OBSERVATIONS), expected["values"])
    agent.learn(32)
    assert not th.equal(agent.policy.predict_values(OBSERVATIONS), expected["values"])


@pytest.fixture
def dagger_directory(tmp_path):
    """Two rounds of one 12-step CartPole episode each, with an objective."""
    return shutil.copytree(STORED_DIRECTORY / "dagger-0.1.0", tmp_path / "moved")


def load_dagger(path):
    venv = make_vec_env("CartPole-v1", seed=1, env_kwargs={"max_episode_steps": 12})
    expert = ActorCriticPolicy(venv.observation_space, venv.action_space, lambda _: 0, net_arch=[])
    expert.action_net.weight.data = th.tensor([[0.0, 0, -1, -1], [0, 0, 1, 1]])
    return SCILDAgger.load(path, venv=venv, expert_policy=expert, device="cpu")


@pytest.mark.parametrize("name", ["", "checkpoint-002.pt"])
def test_dagger_directory_continues_to_the_released_weights(name, dagger_directory):
    assert_dagger_matches_release(load_dagger(dagger_directory / name))
    assert (dagger_directory / "demos" / "round-002").is_dir()


def test_dagger_file_continues_to_the_released_weights(tmp_path):
    path = shutil.copy(STORED_DIRECTORY / "dagger-1.safetensors", tmp_path)
    assert_dagger_matches_release(load_dagger(path))


def assert_dagger_matches_release(trainer):
    expected = load_expected("dagger-0.1.0")
    assert trainer.round_num == 2
    assert trainer.beta_schedule(2) == pytest.approx(0.49)
    assert [row["updates"] for row in trainer.bc_trainer.history] == [1, 5]
    assert_expected_probabilities(trainer.policy, expected)
    th.manual_seed(0)
    trainer.train(
        1,
        rollout_round_min_episodes=1,
        rollout_round_min_timesteps=1,
        bc_train_kwargs={"n_batches": 4, "log_rollouts_venv": None, "progress_bar": False},
    )
    assert_expected_weights(trainer.bc_trainer, expected)


@pytest.mark.parametrize("name", ["policy-002.pt", "policy-latest.pt"])
def test_load_policy_reads_the_policy_pickles_of_save_trainer(name):
    policy = load_policy(STORED_DIRECTORY / "dagger-0.1.0" / name, "cpu")
    assert type(policy) is SCILPolicy
    assert_expected_probabilities(policy, load_expected("dagger-0.1.0"))


def test_load_policy_reads_a_pickled_sb3_policy_with_an_action_offset():
    """`util.save_policy` wrote it, after `SCILBC` had trained it on `Discrete(3, start=-1)`."""
    policy = load_policy(STORED_DIRECTORY / "offset-policy-0.1.0.pt", "cpu")
    assert type(policy) is ActorCriticPolicy
    actions, _ = policy.predict(OBSERVATIONS.repeat(40, 1).numpy())
    assert set(actions) == {-1, 0, 1}


def test_load_policy_rejects_the_pickle_of_a_dagger_trainer():
    with pytest.raises(ValueError, match="never loaded"):
        load_policy(STORED_DIRECTORY / "dagger-0.1.0" / "checkpoint-latest.pt")


class ImageEnv(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (1, 8, 8), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (2,))


def test_dagger_directory_restores_an_sb3_policy_and_its_other_demonstrations():
    """gSDE, SGD, a frozen bias, a momentum encoder, `validation` episodes and `extra_rollouts`."""
    trainer = SCILDAgger.load(
        STORED_DIRECTORY / "dagger-sb3-0.1.0",
        venv=make_vec_env(ImageEnv),
        expert_policy=RandomPolicy(ImageEnv.observation_space, ImageEnv.action_space),
        device="cpu",
    )
    expected = load_expected("dagger-sb3-0.1.0")
    trainer.bc_trainer.train(n_batches=3, progress_bar=False)
    assert_expected_weights(trainer.bc_trainer, expected)
    validation_loss = trainer.bc_trainer.history[-1]["validation_loss"]
    assert validation_loss == pytest.approx(expected["validation_loss"].item(), abs=1e-4)
    assert trainer.rng.integers(2**62) == expected["next_integer"].item()
    assert trainer.beta_schedule(3) == pytest.approx(0.8)


def edit_pickle(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members[f"{path.stem}/data.pkl"]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(old, new) if name.endswith(".pkl") else data)


def test_dagger_pickle_reader_imports_nothing(dagger_directory, tmp_path, monkeypatch):
    (tmp_path / "unimported.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    path = dagger_directory / "checkpoint-latest.pt"
    edit_pickle(path, b"scil_imitation.training.recipe\n", b"unimported\n")
    assert load_dagger(path).round_num == 2
    edit_pickle(path, b"scil_imitation.objectives.dynamics\n", b"unimported\n")
    with pytest.raises(ValueError, match="import that module first"):
        load_dagger(path)
    assert "unimported" not in sys.modules


def test_load_policy_imports_nothing_that_a_pickle_names(dagger_directory, tmp_path, monkeypatch):
    (tmp_path / "unimported.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    path = dagger_directory / "policy-latest.pt"
    edit_pickle(path, b"scil_imitation.policies\n", b"unimported\n")
    with pytest.raises(ValueError, match="import that module first"):
        load_policy(path)
    assert "unimported" not in sys.modules


def test_dagger_pickle_reader_executes_nothing(tmp_path):
    th.save(FileCreatingPickle(tmp_path / "executed"), tmp_path / "checkpoint-latest.pt")
    with pytest.raises(ValueError, match="not the checkpoint of a DAgger trainer"):
        load_dagger(tmp_path)
    assert not (tmp_path / "executed").exists()


def test_dagger_pickle_reader_rejects_a_missing_round(dagger_directory):
    shutil.rmtree(dagger_directory / "demos" / "round-000")
    with pytest.raises(ValueError, match="round-000 holds no episodes"):
        load_dagger(dagger_directory)


def test_dagger_pickle_reader_rejects_a_truncated_checkpoint(dagger_directory):
    path = dagger_directory / "checkpoint-latest.pt"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        load_dagger(dagger_directory)
