"""Episode hashes, and the validation split that relies on them."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from imitation.data import rollout, types

from scil_imitation import SCILBC, Demonstrations, load_demonstrations


def make_trajectories(lengths, shape=(3,), seed=0):
    rng = np.random.default_rng(seed)
    return [
        types.Trajectory(
            obs=rng.integers(0, 256, (length + 1, *shape), np.uint8),
            acts=rng.integers(0, 4, length),
            infos=None,
            terminal=bool(index % 2),
        )
        for index, length in enumerate(lengths)
    ]


def get_hashes(source):
    return Demonstrations(source).compute_episode_hashes().tolist()


def get_lengths(demonstrations):
    return [len(trajectory) for trajectory in demonstrations]


@pytest.mark.parametrize("shape", [(3,), (16, 16), (16, 16, 3), (2, 16, 16)])
def test_hashes_ignore_dtype_storage_and_order(shape, tmp_path):
    trajectories = make_trajectories([4, 5, 6], shape)
    expected = get_hashes(trajectories)
    assert len(set(expected)) == 3
    assert get_hashes(trajectories[::-1]) == expected[::-1]
    for dtype in (np.int64, np.float32, np.float64):
        converted = [
            dataclasses.replace(
                trajectory, obs=trajectory.obs.astype(dtype), acts=trajectory.acts.astype(dtype)
            )
            for trajectory in trajectories
        ]
        assert get_hashes(converted) == expected
    transitions = rollout.flatten_trajectories(trajectories)
    assert get_hashes(transitions) == expected
    np.save(tmp_path / "obs.npy", transitions.obs)
    mapped = np.load(tmp_path / "obs.npy", mmap_mode="r")
    assert get_hashes(Demonstrations.from_arrays(mapped, transitions.acts, [4, 9, 15])) == expected
    Demonstrations(trajectories).save(tmp_path / "saved")
    assert get_hashes(load_demonstrations(tmp_path / "saved").select([2])) == expected[2:]


def test_hashes_ignore_stack_storage_and_other_episodes():
    trajectories = make_trajectories([4, 5], (1, 16, 16))
    stacked = Demonstrations(trajectories).stack_frames(3)
    assert get_hashes(stacked) == get_hashes(list(stacked))
    fractional = dataclasses.replace(trajectories[0], obs=trajectories[0].obs / 255)
    assert get_hashes([fractional, *trajectories])[1:] == get_hashes(trajectories)


@pytest.mark.parametrize("shape", [(3,), (16, 16, 3)])
@pytest.mark.parametrize("field", ["obs", "acts"])
def test_one_changed_value_changes_the_hash(shape, field):
    trajectories = make_trajectories([4, 5], shape)
    before = get_hashes(trajectories)
    getattr(trajectories[1], field)[4:5].flat[0] ^= 1
    after = get_hashes(trajectories)
    assert after[0] == before[0]
    assert after[1] != before[1]


@pytest.mark.parametrize("seed", range(5))
def test_split_of_distinct_episodes_matches_stored_checkpoints(seed):
    lengths = np.arange(5, 17)
    order = np.random.default_rng(seed).random(12).argsort()
    count = min(range(1, 12), key=lambda n: abs(lengths[order[:n]].sum() - 0.3 * lengths.sum()))
    _, held_out = Demonstrations(make_trajectories(lengths)).split(0.3, np.random.default_rng(seed))
    assert get_lengths(held_out) == sorted(lengths[order[:count]])


def test_identical_episodes_get_same_assignment():
    demonstrations = Demonstrations(make_trajectories(range(5, 15)) * 2)
    train, held_out = demonstrations.split(0.3, np.random.default_rng(0))
    assert not set(get_lengths(train)) & set(get_lengths(held_out))
    assert len(train) + len(held_out) == len(demonstrations)


def test_assignments_persist_when_episodes_are_removed_added_or_reordered():
    trajectories = make_trajectories(range(20, 60))
    rng = np.random.default_rng(0)
    assignments = {}
    trained_on = set()
    validated_on = set()
    for subset in (trajectories[:10], trajectories[1:10], trajectories[20::-1], trajectories):
        train, held_out = Demonstrations(subset).split(0.2, rng, assignments)
        trained_on.update(get_lengths(train))
        validated_on.update(get_lengths(held_out))
    assert not trained_on & validated_on
    assert abs(len(held_out) - 0.2 * (len(train) + len(held_out))) < 30


@pytest.mark.parametrize(("index", "missing"), [(0, "validation"), (1, "training")])
def test_split_rejects_empty_subset(index, missing):
    rng = np.random.default_rng(0)
    assignments = {}
    subsets = Demonstrations(make_trajectories(range(5, 15))).split(0.4, rng, assignments)
    expected = dict(assignments)
    with pytest.raises(ValueError, match=f"no episode for {missing}"):
        subsets[index].split(0.4, rng, assignments)
    assert assignments == expected


@pytest.mark.parametrize("shape", [(3,), (16, 16, 3)])
@pytest.mark.parametrize("step_count", [200, 40])
def test_shuffled_transitions_are_not_split(shape, step_count):
    rng = np.random.default_rng(0)
    transitions = rollout.flatten_trajectories(make_trajectories([20] * 10, shape))
    order = rng.permutation(200)[:step_count]
    shuffled = types.Transitions(**{key: value[order] for key, value in vars(transitions).items()})
    with pytest.raises(ValueError, match="shuffled transitions"):
        Demonstrations(shuffled).split(0.2, rng)


def test_declared_one_step_episodes_are_split():
    rng = np.random.default_rng(0)
    samples = Demonstrations.from_arrays(rng.random((50, 3)), np.arange(50), range(1, 51))
    assert [len(subset) for subset in samples.split(0.2, rng)] == [40, 10]


def test_next_obs_that_copies_obs_does_not_fragment_episodes():
    trajectories = [
        dataclasses.replace(trajectory, terminal=True)
        for trajectory in make_trajectories([9, 10, 11])
    ]
    transitions = rollout.flatten_trajectories(trajectories)
    placeholder = dataclasses.replace(transitions, next_obs=transitions.obs.copy())
    assert get_lengths(Demonstrations(placeholder)) == [9, 10, 11]


def test_memory_mapped_transitions_keep_their_episodes(tmp_path):
    shape = (16, 16, 3)
    transitions = rollout.flatten_trajectories(make_trajectories([20] * 4, shape))

    def make_trainer(order):
        fields = {key: value[order] for key, value in vars(transitions).items()}
        np.save(tmp_path / f"{order[0]}.npy", fields["obs"])
        fields["obs"] = np.load(tmp_path / f"{order[0]}.npy", mmap_mode="r")
        return SCILBC(
            observation_space=spaces.Box(0, 255, shape, np.uint8),
            action_space=spaces.Discrete(4),
            demonstrations=types.Transitions(**fields),
            rng=np.random.default_rng(0),
            batch_size=10,
            validation=0.25,
        )

    trainer = make_trainer(np.arange(80))
    trainer.train(n_epochs=1, progress_bar=False, log_interval=1)
    assert trainer.history[-1]["updates"] == 6
    with pytest.raises(ValueError, match="episode"):
        make_trainer(np.random.default_rng(0).permutation(80))
