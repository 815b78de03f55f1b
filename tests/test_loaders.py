"""The batches of `ShuffledLoader`, and its validation split."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from scil_imitation import Demonstrations
from scil_imitation.data import device_transfer, shuffled_loader
from scil_imitation.data.batches import BatchFormat
from scil_imitation.data.shuffled_loader import ShuffledLoader
from scil_imitation.space_utils.action_layout import ActionLayout
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    make_random_trajectories,
    make_trained_trainer,
)


@pytest.mark.parametrize("skip", [0, 2, 10])
@pytest.mark.parametrize(("chunk_bytes", "batches_per_chunk"), [(1, 1), (90_000, 3), (2**25, 10)])
def test_resident_chunks_match_direct_indexing(chunk_bytes, batches_per_chunk, skip, monkeypatch):
    monkeypatch.setattr(device_transfer, "is_cuda", lambda _: True)
    monkeypatch.setattr(device_transfer, "get_memory_budget", lambda _: 2**40)
    monkeypatch.setattr(shuffled_loader, "_DEVICE_CHUNK_BYTES", chunk_bytes)
    demonstrations = Demonstrations(make_random_trajectories(IMAGE_SPACE))
    batch_format = BatchFormat(IMAGE_SPACE, ActionLayout(DISCRETE_SPACE))
    loader = shuffled_loader.ShuffledLoader(demonstrations, batch_format, 6)

    batches = list(loader.iterate_epoch(np.random.default_rng(0), skip, th.device("cpu")))

    expected_steps = np.random.default_rng(0).permutation(64)[:60].reshape(10, 6)[skip:]
    for batch, steps in zip(batches, expected_steps, strict=True):
        np.testing.assert_array_equal(batch.obs, demonstrations.observations(steps))
        np.testing.assert_array_equal(batch.acts, demonstrations.actions[steps])
    storages = {batch.obs.untyped_storage().data_ptr() for batch in batches}
    assert len(storages) == np.ceil(len(batches) / batches_per_chunk)


def test_validation_set_smaller_than_one_batch_is_evaluated():
    trajectories = make_random_trajectories(lengths=[8] * 10)
    trainer = make_trained_trainer(demonstrations=trajectories, validation=0.1, batch_size=16)
    assert any("validation" in key for key in trainer.history[-1])


@pytest.mark.parametrize("is_resident", [False, True])
def test_history_and_action_sequences_stay_within_their_episode(is_resident, monkeypatch):
    monkeypatch.setattr(device_transfer, "is_cuda", lambda _: is_resident)
    monkeypatch.setattr(device_transfer, "get_memory_budget", lambda _: 2**30)
    episodes = [range(4), range(4, 5), range(5, 12)]
    values = np.arange(12, dtype=np.float32)[:, None]
    demonstrations = Demonstrations.from_arrays(values, values, [4, 5, 12])
    space = spaces.Box(0, 12, (1,))
    batch_format = BatchFormat(space, ActionLayout(space), (-2, -1), (0, 1, 3))
    loader = ShuffledLoader(demonstrations, batch_format, 12)
    loader.steps_ahead = {2}
    (batch,) = loader.iterate_epoch(np.random.default_rng(0), 0, th.device("cpu"))
    for row, step in enumerate(batch.obs[:, 0].int().tolist()):
        episode = next(steps for steps in episodes if step in steps)
        for offset in (-2, -1, 2):
            assert batch.later[offset][row, 0] == np.clip(step + offset, episode[0], episode[-1])
        expected = [min(step + offset, episode[-1]) for offset in (0, 1, 3)]
        assert batch.act_sequence[row, :, 0].tolist() == expected
