import contextlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import demo
from benchmarks.environments import doom_discrete
from tests.helpers import assert_same_trajectories
from tests.test_atari_head import make_uniform_screens, write_trial

ROOT = Path(__file__).parents[1]


def test_scripted_policy_is_deterministic_and_scores_well(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(doom_discrete.DefendTheCenter()) as env:
        episodes = doom_discrete.record_episodes(env, 3, seed=0)
        assert_same_trajectories(doom_discrete.record_episodes(env, 3, seed=0), episodes)
    assert np.mean([episode.rews.sum() for episode in episodes]) > 15


def test_short_demo_learns_and_saves_figures(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo.main(["--recordings", "3", "--batches", "200", "--games", "3"])
    scores = dict(re.findall(r"^(\w+) +(-?[\d.]+) ±", capsys.readouterr().out, re.MULTILINE))
    assert scores.keys() == {"BC", "SCILBC"}
    assert float(scores["SCILBC"]) > 5  # A random policy scores about 1.
    with Image.open("output/demo/play.gif") as animation:
        assert animation.size == (320, 120)
        assert animation.n_frames > 50
    with Image.open("output/demo/embeddings.png") as image:
        assert image.width > image.height


def test_ms_pacman_example_imitates_trial(tmp_path):
    write_trial(tmp_path, make_uniform_screens(70), [0] * 70)
    script = ROOT / "examples/ms_pacman.py"
    command = [sys.executable, script, tmp_path, "--epochs", "20", "--games", "1"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    scores = dict(re.findall(r"^(\w+): (\d+) points", output, re.MULTILINE))
    assert scores["SCILBC"] == "60"  # The score of a NOOP-only policy.
    assert int(scores["Random"]) > 60
