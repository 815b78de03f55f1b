"""The `scil` command, run in this process. tests/test_tutorial.py runs it on Doom captures."""

import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from click.testing import CliRunner
from gymnasium import spaces

from scil_imitation import SCILPolicy, load_agent, load_policy, save_policy
from scil_imitation.cli import main, train
from tests.synthetic_captures import write_capture


class RawFrameEnv(gym.Env):
    """Rewards each step whose action is a member of the space, whose keys are in another order."""

    observation_space = spaces.Box(0, 255, (72, 128, 3), np.uint8)
    action_space = spaces.Dict(
        {
            "fire": spaces.MultiBinary(1),
            "stick": spaces.Box(-40000, 40000, (1,)),
            "weapon": spaces.Discrete(3),
        }
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action in self.action_space), False, False, {}


def run_scil(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def run_training(video_path, output, *arguments, exit_code=0):
    options = "--size 16,16 --frame-stack 2 --epochs 2 --batch-size 8 --validation 0.25"
    with pytest.MonkeyPatch.context() as patch:
        # The plots take longer than the rest, and the tutorial's test covers them.
        patch.setattr(train, "_save_plots", lambda *_: None)
        return run_scil(
            "train", video_path, "-o", output, *options.split(), *arguments, exit_code=exit_code
        )


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_capture(tmp_path_factory.mktemp("captures"))


@pytest.fixture(scope="module")
def checkpoint(video_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("output") / "agent.safetensors"
    output = run_training(video_path, path)
    assert "24 steps, with 8 held out" in output
    assert "validation_loss" in output
    return path


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "scil_imitation.cli", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--resume" in result.stdout
    assert modules & {"click", "numpy", "torch"} == {"click"}


def test_inspect_prints_summary_and_writes_picture(video_path, tmp_path):
    output = run_scil("inspect", video_path, "-o", tmp_path / "a.png", "--option", "frame_skip=4")
    assert "Episodes: 4\nSteps: 8\nDuration: 0:00:03, at 2.5 steps per second" in output
    # Each episode has two steps, with different weapons.
    assert "weapon categorical 0.000 2.000 0.875 0.625 1.250" in " ".join(output.split())
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_resume_matches_uninterrupted_run(video_path, checkpoint, tmp_path, monkeypatch):
    def interrupt_training(printer):
        raise KeyboardInterrupt

    path = tmp_path / "agent.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(train._ValidationPrinter, "print_new_rows", interrupt_training)
        assert "--resume" in run_training(video_path, path, exit_code=130)
    assert "other demonstrations" in run_training(
        video_path, path, "--resume", "--crop", "0,0,20,20", exit_code=1
    )
    run_training(video_path, path, "--resume")
    expected = load_policy(checkpoint).state_dict()
    th.testing.assert_close(load_policy(path).state_dict(), expected, rtol=0, atol=0)


def test_evaluate_reads_captures_with_preprocessing_of_agent(video_path, checkpoint):
    assert load_agent(checkpoint).policy.observation_space.shape == (16, 16, 6)
    output = run_scil("evaluate", checkpoint, video_path)
    assert "repeat_last" in output
    assert "32" in output.split("mean_absolute_error")[1].split()


def test_evaluate_accepts_event_log_without_every_key(video_path, checkpoint, tmp_path):
    shutil.copy(video_path, tmp_path)
    (tmp_path / "run.csv").write_text("time,key,state\n0.1,fire,down\n3.1,fire,up\n")
    assert "weapon" in run_scil("evaluate", checkpoint, tmp_path)


def test_evaluate_matches_controls_to_env_with_raw_frames(checkpoint, monkeypatch):
    spec = gym.envs.registration.EnvSpec("RawFrame-v0", RawFrameEnv, max_episode_steps=3)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    output = run_scil("evaluate", checkpoint, "--env", spec.id, "--episodes", 2)
    assert output.startswith("Mean return: 3 ")


def test_evaluate_runs_policy_without_record(tmp_path):
    env = gym.make("CartPole-v1")
    save_policy(SCILPolicy(env.observation_space, env.action_space), tmp_path / "policy")
    arguments = ["evaluate", tmp_path / "policy", "--env", "CartPole-v1", "--episodes", 2]
    assert "over 2 episodes" in run_scil(*arguments)
    assert run_scil(*arguments) == run_scil(*arguments)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect missing", "does not exist"),
        ("inspect {video} --size 84", "HEIGHT,WIDTH"),
        ("inspect {video} --crop 0,0,500,500", "crop="),
        ("inspect {video} --columns jump", "jump"),
        ("inspect {video} --option colour=1", "colour"),
        ("train {video} -o {checkpoint}", "--overwrite"),
        ("train {video} -o missing --resume", "omit --resume"),
        ("train {video} --epochs 0", "--epochs"),
        ("evaluate {checkpoint}", "PATHS or --env"),
        ("evaluate {checkpoint} --env Missing-v0", "Missing-v0"),
        ("evaluate {checkpoint} --env CartPole-v1", "3 controls"),
        ("export {video}", "not a scil_imitation policy file"),
        ("export {checkpoint} -o {checkpoint}", "checkpoint itself"),
    ],
)
def test_invalid_input_gets_one_line(video_path, checkpoint, command, message):
    arguments = [word.format(video=video_path, checkpoint=checkpoint) for word in command.split()]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code in (1, 2)
    (line,) = result.output.splitlines()
    assert line.startswith("Error: ")
    assert message in line
