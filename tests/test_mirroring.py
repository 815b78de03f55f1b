"""Mirrored images get the mirrored actions."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from scil_imitation import SCILBC, SCILGAIL, Demonstrations, atari
from scil_imitation.augmentation.mirroring import Mirroring
from scil_imitation.data.batches import Batch
from scil_imitation.space_utils.action_layout import ActionLayout
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    make_random_trajectories,
    make_trained_trainer,
    make_trainer,
)
from tests.test_adversarial import DICT_SPACE, make_adversarial_trainer

TRIGGER = spaces.Box(0, 1, (1,))
CONTROLLER = spaces.Dict(
    left=TRIGGER, menu=spaces.Discrete(2), right=TRIGGER, stick=spaces.Box(-1, 1, (2,))
)


@pytest.mark.parametrize(
    ("space", "table", "action", "expected"),
    [
        (spaces.Discrete(3, start=-1), [1, 0, -1], [-1], [1]),
        (spaces.MultiDiscrete([3, 2]), [[0, 2, 1], None], [1, 1], [2, 1]),
        (spaces.MultiBinary(3), [1, 0, 2], [1, 0, 1], [0, 1, 1]),
        (spaces.Box(-3, 9, (2,)), [-1, 1], [2, 2], [-2, 2]),
        (spaces.Box(0, 640, (2,)), [-1, 1], [40, 40], [600, 40]),
        (spaces.Box(-np.inf, np.inf, (1,)), -1, [7], [-7]),
        (spaces.Tuple([DISCRETE_SPACE, TRIGGER]), [[2, 1, 0], None], [0, 1], [2, 1]),
        (
            CONTROLLER,
            {"left": "right", "right": "left", "stick": [-1, 1]},
            [1, 1, 0, 0.5, 0.5],
            [0, 1, 1, -0.5, 0.5],
        ),
        (CONTROLLER, {}, [1, 1, 0, 0.5, 0.5], [1, 1, 0, 0.5, 0.5]),
        (spaces.Box(0, 1, (2,)), lambda rows: rows.flip(1), [1, 0], [0, 1]),
    ],
)
@pytest.mark.parametrize(("shape", "width_axis"), [((2, 16, 20), 2), ((16, 20, 3), 1)])
def test_actions_are_mirrored_with_their_images(space, table, action, expected, shape, width_axis):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    obs = {"screen": th.tensor(image).expand(32, *shape), "state": th.ones(32, 4)}
    actions = th.tensor(action, dtype=th.float32).expand(32, -1)
    observation_space = spaces.Dict(screen=spaces.Box(0, 255, shape, np.uint8), state=VECTOR_SPACE)
    mirroring = Mirroring(table, observation_space, ActionLayout(space))
    batch = mirroring(Batch(obs, actions, {-1: obs}, actions[:, None].expand(-1, 3, -1)))
    mirrored_count = 0
    for index, screen in enumerate(batch.obs["screen"].numpy()):
        is_mirrored = not np.array_equal(screen, image)
        mirrored_count += is_mirrored
        np.testing.assert_array_equal(screen, np.flip(image, width_axis) if is_mirrored else image)
        assert batch.acts[index].tolist() == (expected if is_mirrored else action)
        assert batch.act_sequence[index].tolist() == [batch.acts[index].tolist()] * 3
    assert 8 < mirrored_count < 24
    th.testing.assert_close(batch.later[-1], batch.obs)
    assert th.equal(batch.obs["state"], obs["state"])


def test_policy_learns_the_side_that_was_never_demonstrated():
    frames = np.zeros((64, *IMAGE_SPACE.shape), np.uint8)
    frames[::2, :, 14:22, 4:12] = 255
    demonstrations = Demonstrations.from_arrays(frames, np.tile([0, 1], 32))
    trainer = make_trained_trainer(
        IMAGE_SPACE, demonstrations=demonstrations, mirror_actions=[2, 1, 0], n_batches=60
    )
    observations = np.stack([frames[0], frames[1], frames[0][..., ::-1]])
    assert trainer.policy.predict(observations, deterministic=True)[0].tolist() == [0, 1, 2]


def test_mirroring_replaces_flip_and_survives_a_save(tmp_path):
    expected = make_trained_trainer(IMAGE_SPACE, mirror_actions=[2, 1, 0])
    trainer = make_trainer(IMAGE_SPACE, mirror_actions=np.array([2, 1, 0]), augmentation="flip")
    trainer.save(tmp_path / "trainer")
    demonstrations = make_random_trajectories(IMAGE_SPACE)
    loaded = SCILBC.load(tmp_path / "trainer", demonstrations=demonstrations, device="cpu")
    loaded.train(n_batches=4, progress_bar=False)
    assert_same_weights(loaded, expected)


def test_flip_without_mirror_actions_is_rejected():
    with pytest.raises(ValueError, match="pass mirror_actions"):
        make_trainer(IMAGE_SPACE, augmentation=["shift", "flip"])
    with pytest.raises(ValueError, match="pass mirror_actions"):
        make_adversarial_trainer(SCILGAIL, DICT_SPACE, augmentation="flip")


def test_discriminator_trains_on_mirrored_actions():
    def record_actions(mirror_actions):
        trainer = make_adversarial_trainer(SCILGAIL, DICT_SPACE, mirror_actions=mirror_actions)
        trainer.train_gen()
        batch = next(trainer._make_disc_train_batches())
        return batch["action"]

    unchanged = record_actions({})
    mirrored = record_actions([2, 1, 0])
    is_changed = (mirrored != unchanged).any(dim=1)
    assert is_changed.any()
    assert th.equal(mirrored[is_changed], unchanged[is_changed].flip(1))


@pytest.mark.parametrize(
    ("space", "table"),
    [
        (DISCRETE_SPACE, [1, 2, 0]),
        (DISCRETE_SPACE, [0, 1]),
        (DISCRETE_SPACE, ["left", "right", "up"]),
        (DISCRETE_SPACE, True),
        (spaces.MultiDiscrete([3, 2]), [2, 1, 0]),
        (spaces.Box(-1, 1, (2,)), [1, 0]),
        (spaces.Box(0, np.inf, (1,)), [-1]),
        (CONTROLLER, {"left": "right"}),
        (CONTROLLER, {"left": "menu"}),
        (CONTROLLER, {"unknown": [-1]}),
    ],
)
def test_invalid_table_is_rejected(space, table):
    with pytest.raises(ValueError, match="mirror_actions"):
        Mirroring(table, IMAGE_SPACE, ActionLayout(space))


def test_atari_table_swaps_left_and_right():
    expected = [0, 1, 2, 4, 3, 5, 7, 6, 9, 8, 10, 12, 11, 13, 15, 14, 17, 16]
    assert atari.get_mirror_actions() == expected
    assert atari.get_mirror_actions(["NOOP", "FIRE", "RIGHT", "LEFT"]) == [0, 1, 3, 2]
    with pytest.raises(ValueError, match="LEFT"):
        atari.get_mirror_actions(["NOOP", "RIGHT"])
