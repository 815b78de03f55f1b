"""Atari actions, checked against the real emulator."""

import av
import gymnasium as gym
import numpy as np
import pytest

from scil_imitation import atari, evaluate, load_demonstrations
from tests.png_archives import write_png_archive


def write_trial(directory, actions):
    actions = [0, 0, *actions]  # The reader skips a trial's first two frames.
    screen = np.zeros((210, 160, 3), np.uint8)
    screens = {f"AB_1_{index + 1}.png": screen for index in range(len(actions))}
    directory.mkdir()
    write_png_archive(directory / "trial.tar.bz2", screens)
    rows = [f"AB_1_{index + 1},null,0,0,{action}" for index, action in enumerate(actions)]
    header = "frame_id,episode_id,score,unclipped_reward,action"
    (directory / "trial.txt").write_text("\n".join([header, *rows]))
    return directory


def make_emulator(game):
    env = gym.make(f"ale_py:ALE/{game}-v5", repeat_action_probability=0).unwrapped
    env.reset(seed=0)
    return env


def run_action(ale, state, action_id):
    ale.restoreState(state)
    for _ in range(10):
        ale.act(action_id)
    return ale.getScreen().tobytes()


@pytest.mark.parametrize(
    ("game", "directory_name"),
    [
        ("Phoenix", "trials"),
        ("Enduro", "trials"),
        ("MsPacman", "trials"),
        ("Skiing", "trials"),
        ("MrDo", "trials"),
        ("LostLuggage", "lost_luggage"),
    ],
)
def test_minimal_action_has_same_effect_as_recorded_action(game, directory_name, tmp_path):
    env = make_emulator(game)
    ale = env.ale
    directory = write_trial(tmp_path / directory_name, range(18))
    actions = load_demonstrations(directory, action_meanings=env.get_action_meanings()).actions
    minimal_ids = [action.value for action in ale.getMinimalActionSet()]
    distinct_counts = []
    for warmup_ids in np.random.default_rng(0).choice(minimal_ids, (3, 25)):
        for action_id in np.repeat(warmup_ids, 8):
            ale.act(int(action_id))
        state = ale.cloneState()
        screens = [run_action(ale, state, action_id) for action_id in range(18)]
        mismatched_ids = [i for i in range(18) if screens[i] != screens[minimal_ids[actions[i]]]]
        assert not mismatched_ids
        distinct_counts.append(len(set(screens)))
    assert max(distinct_counts) > 1


def test_ambiguous_action_of_unknown_game_is_rejected(tmp_path):
    meanings = ["NOOP", "FIRE", "UP", "RIGHT", "LEFT", "DOWN"]
    unambiguous = write_trial(tmp_path / "a", [2, 3])
    assert load_demonstrations(unambiguous, action_meanings=meanings).actions.tolist() == [2, 3]
    with pytest.raises(ValueError, match=r"UPRIGHT.*after its game"):
        load_demonstrations(write_trial(tmp_path / "b", [2, 6]), action_meanings=meanings)


@pytest.mark.parametrize("game", ["Skiing", "LostLuggage"])
def test_games_without_fire_accept_full_action_set(game):
    venv = atari.make_env(game, sticky_actions=0, noop_max=0)
    assert venv.action_space == gym.spaces.Discrete(18)
    venv.reset()
    reference = make_emulator(game).ale
    for action_id in [*range(18), *range(18)]:
        venv.step([action_id])
        for _ in range(4):
            reference.act(action_id)
        np.testing.assert_array_equal(venv.get_images()[0], reference.getScreenRGB())


class NoopPolicy:
    def predict(self, observation, **_):
        return np.zeros(len(observation), int), None


def test_evaluate_records_video_at_step_rate(tmp_path):
    venv = atari.make_env("Pong", noop_max=0, max_steps=20)
    result = evaluate(NoopPolicy(), venv, 1, video=tmp_path / "pong.mp4")
    with av.open(str(tmp_path / "pong.mp4")) as container:
        assert container.streams.video[0].average_rate == 15
        sizes = [(frame.height, frame.width) for frame in container.decode(video=0)]
    assert sizes == [(210, 160)] * (result.lengths[0] - 1)


def test_oversized_frame_stack_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="frame_stack=1025"):
        atari.make_env("Pong", frame_stack=1025)
    with pytest.raises(ValueError, match="frame_stack=10000000"):
        load_demonstrations(write_trial(tmp_path / "pong", [0]), frame_stack=10**7)
