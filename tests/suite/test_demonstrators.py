import contextlib
import zipfile

import huggingface_sb3
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks import ingredients, tasks
from benchmarks.demonstrators import action_log, collect_demonstrations, sb3
from scil_imitation import Demonstrations, atari

INVADERS = tasks.TASKS["space_invaders"]


@pytest.fixture(autouse=True)
def _use_two_envs(monkeypatch):
    monkeypatch.setattr(tasks, "N_ENVS", 2)


def collect(task, source, directory):
    return collect_demonstrations(
        task, source, data_directory=directory, steps=1, ppo_steps=1, tuning=False
    )


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A PPO agent with the game's six minimal actions that always selects the last, LEFTFIRE."""
    venv = VecFrameStack(make_atari_env("ale_py:SpaceInvadersNoFrameskip-v4"), 4)
    agent = PPO("CnnPolicy", venv, n_steps=64)
    with th.no_grad():
        agent.policy.action_net.bias[5] = 100
    path = tmp_path_factory.mktemp("agent") / "agent.zip"
    agent.save(path)
    return path


def test_scripted_invaders_policy_beats_random(tmp_path, capsys):
    collect(INVADERS, "scripted", tmp_path)
    assert float(capsys.readouterr().out.split()[2]) > 300  # A random policy scores about 150.


@pytest.mark.parametrize(
    ("name", "min_score"), [("defend_the_center", 8), ("health_gathering_supreme", 600)]
)
def test_scripted_doom_policy_beats_random(name, min_score, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = tasks.TASKS[name]
    options = {"steps": 900, "ppo_steps": 1, "tuning": False}
    demonstrations = collect_demonstrations(task, "scripted", data_directory=tmp_path, **options)
    assert float(capsys.readouterr().out.split()[2]) > min_score  # Random: about 2 and 320.
    held_out = collect_demonstrations(
        task, "scripted", data_directory=tmp_path, held_out=True, **options
    )
    assert not np.array_equal(demonstrations.actions[:20], held_out.actions[:20])
    assert demonstrations.actions.std(axis=0).min() > 0.2


def test_checkpoint_actions_map_to_ale_actions(checkpoint, tmp_path):
    actions = collect(INVADERS, f"sb3:{checkpoint}", tmp_path).actions
    assert {atari.ACTION_MEANINGS[action] for action in actions} == {"LEFTFIRE"}


def test_download_checkpoint_uses_imitation_file_name(checkpoint, monkeypatch):
    name = huggingface_sb3.ModelName("ppo", huggingface_sb3.EnvironmentName("PongNoFrameskip-v4"))
    repository = huggingface_sb3.ModelRepoId("sb3", name)
    hub = {(repository, name.filename): str(checkpoint)}
    monkeypatch.setattr(huggingface_sb3, "load_from_hub", lambda *key: hub[key])
    assert sb3.download_checkpoint("sb3/ppo-PongNoFrameskip-v4") == checkpoint


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_checkpoint_pickle_is_rejected_without_execution(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "agent.zip", "w") as archive,
        archive.open("policy.pth", "w") as file,
    ):
        th.save(TouchOnUnpickle(tmp_path / "ran"), file)
    with pytest.raises(ValueError, match="is not a PPO or A2C checkpoint"):
        collect(INVADERS, f"sb3:{tmp_path / 'agent.zip'}", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("task", "source", "message"),
    [
        ("coinrun", "sb3:{}", "for this game"),
        ("coinrun", "scripted", "no demonstrator 'scripted' for coinrun"),
        ("jumper", "ppo_sampled", "jumper_ppo.safetensors is missing"),
    ],
)
def test_invalid_demonstrator_raises_descriptive_error(task, source, message, checkpoint, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        collect(tasks.TASKS[task], source.format(checkpoint), tmp_path)


def test_action_log_replay_matches_environment(tmp_path):
    actions = np.random.default_rng(0).integers(18, size=40)
    log = {"actions": actions.repeat(4), "rewards": np.zeros(160), "ram_patch_step": -1}
    np.savez(tmp_path / "log.npz", **log)
    replayed = action_log.replay_actions(tmp_path / "log.npz", "montezuma_revenge")
    with contextlib.closing(
        atari.make_env("MontezumaRevenge", sticky_actions=0, noop_max=0)
    ) as env:
        env.reset()
        expected = [env.step([action])[0][0] for action in actions]
    assert np.array_equal(replayed.observations(np.arange(16, 160, 4)), expected[3:-1])

    np.savez(tmp_path / "log.npz", **log | {"rewards": np.eye(160)[7]})
    with pytest.raises(ValueError, match="diverges at frame 7"):
        action_log.replay_actions(tmp_path / "log.npz", "montezuma_revenge")


def test_cache_is_invalidated_when_recordings_change(tmp_path, monkeypatch):
    monkeypatch.setenv("SCIL_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "custom.safetensors"
    for count in (3, 5):
        frames = np.zeros((count, 4, 84, 84), np.uint8)
        Demonstrations.from_arrays(frames, np.zeros(count, int)).save(path)
        demonstrators = {INVADERS.name: f"recordings:{path}"}
        assert (
            len(ingredients.get_demonstrations(INVADERS, False, demonstrators, {"atari": 1}, 1, 1))
            == count
        )
