"""The Sacred scripts with imitation's named configs, on real CartPole."""

import numpy as np
import pytest
import sacred
import torch as th
from imitation.data import serialize, types
from imitation.policies.base import FeedForward32Policy, NormalizeFeaturesExtractor
from imitation.rewards.reward_nets import BasicRewardNet, BasicShapedRewardNet

from scil_imitation import SCILBC, EnergyPolicy, SCILPolicy, SCILRewardNet, load_policy
from scil_imitation.scripts.train_adversarial import train_adversarial_ex
from scil_imitation.scripts.train_imitation import imitation_experiment, train_imitation_ex

FAST_CONFIGS = ["cartpole", "fast", "environment.fast", "policy_evaluation.fast"]


@pytest.fixture(scope="module")
def demonstration_path(tmp_path_factory):
    """Episodes whose action is 1 if the pole falls to the right, each with a return of 40."""
    obs = np.random.default_rng(0).normal(0, 0.05, (4, 41, 4)).astype(np.float32)
    trajectories = [
        types.TrajectoryWithRew(rows, (rows[:-1, 3] > 0).astype(int), None, True, np.ones(40))
        for rows in obs
    ]
    path = tmp_path_factory.mktemp("demonstrations")
    serialize.save(path, trajectories)
    return path


@pytest.fixture(autouse=True)
def _skip_host_info(monkeypatch):
    """Sacred's CPU query takes a second for each run."""
    monkeypatch.setattr(sacred.SETTINGS.HOST_INFO, "INCLUDE_CPU_INFO", False)


@pytest.fixture
def run_script(demonstration_path, tmp_path):
    def run(command, *arguments, log_directory=tmp_path):
        is_adversarial = command in ("gail", "airl")
        experiment = train_adversarial_ex if is_adversarial else train_imitation_ex
        settings = [
            *FAST_CONFIGS,
            *(["rl.fast", "total_timesteps=4"] if is_adversarial else []),
            "seed=0",
            "expert.policy_type=zero",
            "demonstrations.source=local",
            f"demonstrations.path={demonstration_path}",
            f"logging.log_dir={log_directory}",
            "logging.log_format_strs=['csv']",
            *arguments,
        ]
        return experiment.run_commandline(
            ["script", command, "--debug", "--capture=no", "with", *settings]
        )

    return run


def get_config(experiment, command, *named_configs):
    return experiment._create_run(command, named_configs=named_configs).config


def test_bc_trains_with_our_settings_and_continues_from_its_file(run_script, tmp_path):
    run = run_script(
        "bc",
        "bc.supcon_weight=0.5",
        "bc.optimizer_kwargs.lr=0.002",
        "bc.validation=0.25",
        "policy.policy_kwargs.action_temperature=0.5",
    )
    assert run.result["expert_stats"]["return_mean"] == 40
    assert run.result["imit_stats"]["return_mean"] == 5
    trainer = SCILBC.load(tmp_path / "final.safetensors")
    assert type(trainer.policy) is SCILPolicy
    assert trainer.supcon_weight == 0.5
    assert trainer.optimizer.param_groups[0]["lr"] == 0.002
    assert trainer.history[-1]["validation_accuracy"] is not None
    obs = np.float32([[0, 0, 0, -0.1], [0, 0, 0, 0.1]])
    assert trainer.policy.predict(obs, deterministic=True)[0].tolist() == [0, 1]
    assert th.load(tmp_path / "final.th", weights_only=False).action_temperature == 0.5

    agent_path = tmp_path / "final.safetensors"
    arguments = [f"bc.agent_path={agent_path}", "bc.train_kwargs.n_batches=1"]
    run_script("bc", *arguments, log_directory=tmp_path / "second")
    assert load_policy(tmp_path / "second" / "final.safetensors").action_temperature == 0.5


def test_bc_uses_the_policy_that_the_config_selects(run_script, tmp_path):
    policy_class = "{'py/type': 'imitation.policies.base.FeedForward32Policy'}"
    run_script("bc", "policy.normalize_running", f"policy.policy_cls={policy_class}")
    policy = load_policy(tmp_path / "final.safetensors")
    assert type(policy) is FeedForward32Policy
    assert type(policy.features_extractor) is NormalizeFeaturesExtractor
    assert policy.features_extractor.normalize.count > 0


def test_misspelt_setting_is_rejected(run_script):
    with pytest.raises(sacred.utils.ConfigAddedError, match="supcon_wieght"):
        run_script("bc", "bc.supcon_wieght=1")


def test_dagger_learns_the_expert_action(run_script, tmp_path):
    run = run_script(
        "dagger",
        "dagger.total_timesteps=20",
        "dagger.rollout_round_min_timesteps=10",
        "dagger.rollout_round_min_episodes=2",
        "bc.batch_size=8",
        "bc.supcon_weight=0.3",
        "bc.train_kwargs.n_batches=10",
    )
    assert run.result["expert_stats"]["n_traj"] == 4
    trainer = SCILBC.load(tmp_path / "final.safetensors")
    assert trainer.supcon_weight == 0.3
    assert not trainer.policy.predict(np.zeros(4, np.float32), deterministic=True)[0]
    assert (tmp_path / "scratch" / "checkpoint-latest.safetensors").exists()


@pytest.mark.parametrize("command", ["gail", "airl"])
def test_adversarial_script_trains_our_networks(run_script, tmp_path, command):
    run_script(
        command,
        "algorithm_kwargs.demo_batch_size=8",
        "algorithm_kwargs.supcon_weight=0.5",
        "rl.rl_kwargs.gamma=0.9",
        "checkpoint_interval=1",
    )
    assert "supcon" in (tmp_path / "log" / "progress.csv").read_text()
    for name in ("00000", "final"):
        directory = tmp_path / "checkpoints" / name
        assert type(load_policy(directory / "gen_policy.safetensors")) is SCILPolicy
    reward_net = th.load(directory / "reward_train.pt", weights_only=False)
    assert SCILRewardNet in map(type, reward_net.modules())
    if command == "airl":
        assert reward_net.base.discount_factor == 0.9


def test_warm_start_is_a_policy_file(run_script, tmp_path):
    run_script("bc", "bc.train_kwargs.n_batches=2", log_directory=tmp_path / "bc")
    path = tmp_path / "bc" / "final.safetensors"
    run_script("gail", f"algorithm_kwargs.warm_start={path}")
    generator = load_policy(tmp_path / "checkpoints" / "final" / "gen_policy.safetensors")
    # Both rounds are within the warm-up, in which the actor is frozen.
    assert th.equal(generator.action_net.weight, load_policy(path).action_net.weight)


def test_named_configs_have_priority_over_our_defaults():
    tuned = get_config(train_imitation_ex, "bc", "bc_seals_ant")
    assert tuned["policy"]["policy_cls"] is FeedForward32Policy
    assert tuned["bc"]["batch_size"] == 16
    energy = get_config(train_imitation_ex, "bc", "policy.energy")
    assert energy["policy"]["policy_cls"] is EnergyPolicy
    tuned = get_config(train_adversarial_ex, "airl", "airl_seals_ant")
    assert tuned["reward"]["net_cls"] is BasicShapedRewardNet
    unnormalized = get_config(train_adversarial_ex, "gail", "reward.normalize_input_disable")
    assert unnormalized["reward"]["net_cls"] is BasicRewardNet


def test_imitation_script_keeps_its_defaults():
    config = get_config(imitation_experiment, "bc")
    assert config["policy"]["policy_cls"] is FeedForward32Policy
    assert "supcon_weight" not in config["bc"]
