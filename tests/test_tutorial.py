"""The code blocks of docs/tutorial.md, executed in order."""

import contextlib
import functools
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import doom_video
from benchmarks.doom_controller import Combat
from scil_imitation import Agent, load_demonstrations
from tests.helpers import make_trainer

ROOT = Path(__file__).parent.parent


def run_command(line, monkeypatch):
    """Run a `python -m` or `scil` command in this process, which has imported torch already."""
    _, _, module, *arguments = re.sub("^scil", "python -m scil_imitation.cli", line).split()
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as exit_request:
        assert exit_request.code == 0


def test_tutorial_agents_reach_80_percent_of_demonstrator(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    # ONNX Runtime's idle threads would spin on the cores of the game and of the other tests.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    open_session = functools.partial(onnxruntime.InferenceSession, sess_options=options)
    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    namespace = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            for line in code.splitlines():
                run_command(line, monkeypatch)
        elif language == "python":
            exec(code, namespace)
    output = capsys.readouterr().out
    print(output)
    demonstrator_score = float(re.search(r"mean score is ([\d.]+)", output)[1])
    # Turning while holding the trigger scores about 3.
    assert demonstrator_score >= 8
    assert np.mean(namespace["python_scores"]) >= 0.8 * demonstrator_score
    assert np.mean(namespace["onnx_scores"]) >= 0.8 * demonstrator_score
    assert len(list(tmp_path.rglob("*.png"))) == 4


def test_gamepad_recordings_match_environment(tmp_path):
    with contextlib.closing(Combat()) as env:
        doom_video.record_episode(env, 0, tmp_path / "game-00.mp4")
    columns = {"stick": ["turn", "walk"], "button": "fire"}
    demonstrations = load_demonstrations(tmp_path, columns=columns, size=(60, 80))
    trainer = make_trainer(env.observation_space, env.action_space, demonstrations=demonstrations)
    assert Agent(trainer.policy).control_names == ["fire", "turn", "walk"]
