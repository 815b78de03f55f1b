"""The reader for imitation's rollouts, as dataset directories and `.npz` files."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from imitation.data import serialize

from scil_imitation import load_demonstrations
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    FileCreatingPickle,
    assert_same_trajectories,
    assert_same_weights,
    make_random_trajectories,
    make_trained_trainer,
)

ROLLOUTS_DIRECTORY = Path(__file__).parents[2] / "shared/data/imitation_rollouts"


def save_npz(path, trajectories, **overrides):
    arrays = {
        "obs": np.concatenate([episode.obs for episode in trajectories]),
        "acts": np.concatenate([episode.acts for episode in trajectories]),
        "infos": np.array([{}] * sum(map(len, trajectories))),
        "terminal": np.ones(len(trajectories), bool),
        "indices": np.cumsum([len(episode) for episode in trajectories[:-1]]),
    }
    np.savez_compressed(path, **arrays | overrides)


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (VECTOR_SPACE, DISCRETE_SPACE),
        (DISCRETE_SPACE, spaces.Box(-1, 1, (2,))),
        (IMAGE_SPACE, spaces.MultiBinary(2)),
    ],
)
def test_dataset_directory_round_trip(observation_space, action_space, tmp_path):
    trajectories = make_random_trajectories(observation_space, action_space, lengths=(12, 1, 5))
    serialize.save(tmp_path / "rollouts", trajectories)
    loaded = load_demonstrations(tmp_path / "rollouts")
    assert_same_trajectories(loaded, trajectories)
    assert next(iter(loaded)).obs.dtype == observation_space.dtype
    assert_same_weights(
        make_trained_trainer(
            observation_space, action_space, demonstrations=serialize.load(tmp_path / "rollouts")
        ),
        make_trained_trainer(observation_space, action_space, demonstrations=trajectories),
    )


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.sampled_from([IMAGE_SPACE, VECTOR_SPACE]),
)
def test_npz_round_trip(tmp_path_factory, lengths, observation_space):
    path = tmp_path_factory.mktemp("npz") / "rollouts.npz"
    trajectories = make_random_trajectories(observation_space, DISCRETE_SPACE, lengths)
    save_npz(path, trajectories)
    assert_same_trajectories(load_demonstrations(path), trajectories)


def test_directory_or_list_joins_files(tmp_path):
    trajectories = make_random_trajectories(lengths=(3, 4, 5))
    serialize.save(tmp_path / "a.npz", trajectories[:1])  # A directory, as DAgger names them.
    save_npz(tmp_path / "b.npz", trajectories[1:])
    assert_same_trajectories(load_demonstrations(tmp_path), trajectories)
    assert_same_trajectories(
        load_demonstrations([str(tmp_path / "a.npz"), tmp_path / "b.npz"]), trajectories
    )


@pytest.mark.skipif(not ROLLOUTS_DIRECTORY.exists(), reason="needs imitation's test rollouts")
@pytest.mark.filterwarnings("ignore:Loading old npz")
@pytest.mark.parametrize("task", ["cartpole_0", "pendulum_0"])
def test_imitation_test_rollouts_match_its_loader(task):
    path = ROLLOUTS_DIRECTORY / task / "final.npz"
    assert_same_trajectories(load_demonstrations(path), serialize.load(path))


def test_pickles_are_never_executed(tmp_path):
    trajectories = make_random_trajectories()
    pickled_array = np.array([FileCreatingPickle(tmp_path / "ran")])
    save_npz(tmp_path / "infos.npz", trajectories, infos=pickled_array)
    save_npz(tmp_path / "obs.npz", trajectories, obs=pickled_array)
    (tmp_path / "old.pkl").write_bytes(pickled_array.dumps())
    assert_same_trajectories(load_demonstrations(tmp_path / "infos.npz"), trajectories)
    for name in ("obs.npz", "old.pkl"):
        with pytest.raises(ValueError, match="never loaded"):
            load_demonstrations(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_invalid_files_are_rejected(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load_demonstrations(tmp_path / "absent")
    with pytest.raises(ValueError, match="Found no demonstrations"):
        load_demonstrations(tmp_path)
    path = tmp_path / "rollouts.npz"
    np.savez(path, frames=np.zeros(3))
    with pytest.raises(ValueError, match=r"fields \['frames'\]"):
        load_demonstrations(path)
    save_npz(path, make_random_trajectories(), acts=np.zeros(3))
    with pytest.raises(ValueError, match="66 observations for 3 actions"):
        load_demonstrations(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="damaged"):
        load_demonstrations(path)
