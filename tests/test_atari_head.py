"""The Atari-HEAD reader, on trials recorded from the emulator and on human trials if present."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from scil_imitation import atari, load_demonstrations
from tests.helpers import assert_same_trajectories, make_trainer
from tests.png_archives import write_png_archive

HUMAN_TRIALS_DIRECTORY = Path(__file__).parents[2] / "shared/data/atari_head/ms_pacman/highscore"
HEADER = "frame_id,episode_id,score,duration(ms),unclipped_reward,action,gaze_positions"
TRIAL_NAME = "1_AB_77_Jan-01-00-00-00"


def write_trial(directory, screens, actions, scores=None):
    """Write a trial in the dataset's layout, with the members in lexicographic order."""
    frame_numbers = sorted(range(1, len(screens) + 1), key=str)
    members = {f"{TRIAL_NAME}/AB_77_{number}.png": screens[number - 1] for number in frame_numbers}
    write_png_archive(directory / f"{TRIAL_NAME}.tar.bz2", members)
    rows = [
        f"AB_77_{row + 1},null,{scores[row] if scores else 0},50,0,{action}"
        + ",8.5,9.1" * (row % 3)
        for row, action in enumerate(actions)
    ]
    (directory / f"{TRIAL_NAME}.txt").write_text("\n".join([HEADER, *rows, ""]))
    return directory / f"{TRIAL_NAME}.txt"


def make_uniform_screens(count):
    return [np.full((210, 160, 3), level, np.uint8) for level in range(1, count + 1)]


@pytest.fixture
def labels_path(tmp_path):
    return write_trial(tmp_path, make_uniform_screens(12), [0, 0, 2, 3, 4, 5, 10, 2, 3, 4, 5, 1])


def test_observations_match_evaluation_environment(tmp_path):
    actions = np.random.default_rng(0).integers(18, size=110)
    venv = atari.make_env("MsPacman", sticky_actions=0, noop_max=0)
    venv.reset()
    env_observations = np.concatenate([venv.step([action])[0].copy() for action in actions])

    emulator = gym.make(
        "ale_py:ALE/MsPacman-v5", frameskip=1, repeat_action_probability=0, full_action_space=True
    )
    frame_actions = np.repeat(actions, 4)
    screens = [emulator.reset(seed=0)[0]] + [emulator.step(action)[0] for action in frame_actions]
    demonstrations = load_demonstrations(write_trial(tmp_path, screens, [*frame_actions, 0]))

    # The reader skips the first two frames, so the first stacks are padded differently.
    steps = 4 * np.arange(4, 110) - 2
    assert len(np.unique(env_observations[3:-1], axis=0)) > 40
    np.testing.assert_array_equal(demonstrations.observations(steps), env_observations[3:-1])
    np.testing.assert_array_equal(demonstrations.actions[steps], actions[4:])


@pytest.mark.skipif(not HUMAN_TRIALS_DIRECTORY.exists(), reason="needs the Atari-HEAD trials")
def test_human_trial_matches_emulator_after_reset():
    demonstrations = load_demonstrations(
        HUMAN_TRIALS_DIRECTORY / "593_RZ_5037271_Aug-05-15-35-12.txt"
    )
    assert len(demonstrations.episode_ends) == 2
    assert demonstrations.nbytes < 1.02 * 17_382 * 84 * 84
    venv = atari.make_env("MsPacman", sticky_actions=0, noop_max=0)
    venv.reset()
    for _ in range(16):
        env_observations = venv.step([0])[0]
    # The trial ends with frames 56 to 64 of a new episode: two frames of a stack.
    np.testing.assert_array_equal(
        demonstrations.observations([len(demonstrations) - 1])[:, 2:], env_observations[:, 2:]
    )


def test_null_actions_are_skipped_and_score_reset_starts_episode(tmp_path):
    actions = [0, 0, 2, "null", 4, 5, 6, 7]
    path = write_trial(tmp_path, make_uniform_screens(8), actions, [0, 0, 50, "null", 60, 0, 0, 10])
    demonstrations = load_demonstrations(path, frame_stack=2, frame_skip=1, screen_size=20)
    assert demonstrations.actions.tolist() == [2, 4, 5, 6, 7]
    assert demonstrations.episode_ends.tolist() == [2, 5]
    levels = demonstrations.observations(range(5))[:, :, 0, 0]
    assert levels.tolist() == [[0, 3], [4, 5], [0, 6], [6, 7], [7, 8]]


def test_actions_map_to_minimal_action_set(labels_path):
    meanings = gym.make("ale_py:ALE/MsPacman-v5").unwrapped.get_action_meanings()
    demonstrations = load_demonstrations(labels_path, action_meanings=meanings)
    expected = ["UP", "RIGHT", "LEFT", "DOWN"] * 2 + ["NOOP"]
    assert [meanings[action] for action in demonstrations.actions] == [
        *expected[:4],
        "UP",
        *expected[4:],
    ]
    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    with pytest.raises(ValueError, match="action_meanings"):
        make_trainer(
            observation_space, spaces.Discrete(9), demonstrations=load_demonstrations(labels_path)
        )


def test_archive_and_directory_paths_load_same_trial(labels_path):
    for path in (labels_path.parent, labels_path.with_suffix(".tar.bz2")):
        assert_same_trajectories(load_demonstrations(path), load_demonstrations(labels_path))


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: text.upper(),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\n,,,,\n"),
        lambda text: "Ms. Pac-Man, trial 1\n\n" + text,
        lambda text: "\n".join([HEADER, *text.splitlines()[:0:-1]]),
    ],
)
def test_label_file_dialects_load_identically(labels_path, reformat):
    expected = load_demonstrations(labels_path)
    labels_path.write_bytes(reformat(labels_path.read_text()).encode())
    assert_same_trajectories(load_demonstrations(labels_path), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("frame_id", "frame", "no header"),
        (",action,", ",key,", r"lacks the columns \['action'\]"),
        (",0,10", ",0,18", "line 8: the action '18'"),
        (",0,10", ",0,up", "line 8: the action 'up'"),
        (",50,0,10", "", "line 8: the row has only 3"),
        ("AB_77_5,", "AB_77_4,", "two rows for frame 4"),
        ("AB_77_12,", "AB_77_13,", "lacks 1 frames"),
    ],
)
def test_invalid_labels_are_rejected(labels_path, old, new, message):
    labels_path.write_text(labels_path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_demonstrations(labels_path)


def test_invalid_archives_are_rejected(labels_path):
    archive = labels_path.with_suffix(".tar.bz2")
    archive.write_bytes(archive.read_bytes()[:-30])
    with pytest.raises(ValueError, match="cannot be read"):
        load_demonstrations(labels_path)
    write_trial(labels_path.parent, [np.zeros((84, 84, 3), np.uint8)] * 4, [0] * 4)
    with pytest.raises(ValueError, match="not a 160x210 PNG"):
        load_demonstrations(labels_path)
    archive.unlink()
    with pytest.raises(ValueError, match=r"tar\.bz2 is missing"):
        load_demonstrations(labels_path)
