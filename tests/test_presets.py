"""Shifts, history dropout, sampling weights and weight averaging match reference loops."""

import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy

from scil_imitation import Demonstrations
from scil_imitation.augmentation import functional
from scil_imitation.data import sampling_weights
from scil_imitation.data.stack_detection import detect_stack_depths
from scil_imitation.space_utils import images
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    flatten_weights,
    make_random_batches,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
    sample_space,
)

DISABLED_SETTINGS = {"history_dropout": 0, "change_weight": 1, "average_weights": False}


def make_noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize("dtype", [th.uint8, th.float32])
@pytest.mark.parametrize("shape", [(4, 20, 24), (20, 24, 3), (2, 20, 24, 3), (20, 24)])
def test_shift_uses_one_offset_for_all_channels(shape, dtype):
    th.manual_seed(0)
    pixels = th.tensor(make_noise(100, *shape)).to(dtype)
    shifted = functional.shift(pixels, 1)
    assert (shifted.shape, shifted.dtype) == (pixels.shape, dtype)
    actual = []
    for before, after in zip(
        *(images.to_planes(x.numpy()) for x in (pixels, shifted)), strict=True
    ):
        padded = np.pad(before, [(0, 0), (1, 1), (1, 1)], "edge")
        offsets = itertools.product(range(3), repeat=2)
        actual += [(y, x) for y, x in offsets if (padded[:, y : y + 20, x : x + 24] == after).all()]
    assert (len(actual), len(set(actual))) == (100, 9)


def test_history_dropout_repeats_the_newest_frame():
    th.manual_seed(0)
    stacks = make_noise(400, 16, 16, 6)
    augmented = functional.drop_history(th.tensor(stacks), 2, 0.25).numpy()
    kept = (augmented == stacks).all(axis=(1, 2, 3))
    assert kept.mean() == pytest.approx(0.75, abs=0.06)
    np.testing.assert_array_equal(augmented[~kept], np.tile(stacks[~kept, ..., 3:], 2))


def stack_frames(frames, depth, stride=1):
    count = len(frames) - stride * (depth - 1)
    return np.concatenate([frames[stride * k :][:count] for k in range(depth)], axis=1)


def make_mostly_grey_frames():
    frames = make_noise(200, 1, 16, 16).repeat(3, axis=1)
    frames[::10, 0] //= 2
    return frames


@pytest.mark.parametrize(
    ("observations", "depth"),
    [
        (stack_frames(make_noise(900, 1, 16, 16), 4), 4),
        (stack_frames(make_noise(900, 1, 16, 16), 4, stride=4), 4),
        (stack_frames(make_noise(30, 1, 16, 16), 3), 3),
        (stack_frames(make_noise(200, 3, 16, 16), 4).transpose(0, 2, 3, 1), 4),
        (stack_frames(make_noise(200, 4, 16, 16), 2), 2),
        (stack_frames(make_noise(50, 1, 16, 16).repeat(6, axis=0), 4), 4),
        (stack_frames(make_noise(200, 1, 16, 16), 4)[:, ::-1], None),
        (make_noise(200, 4, 16, 16), None),
        (make_noise(1, 4, 16, 16), None),
        (np.zeros((200, 3, 16, 16), np.uint8), None),
        (make_mostly_grey_frames(), None),
    ],
)
def test_detect_stack_depths(observations, depth):
    demonstrations = Demonstrations.from_arrays(observations, np.zeros(len(observations), int))
    assert detect_stack_depths(demonstrations, [""]).get("") == depth


def make_repeated_actions(length, count, episode_ends=None):
    actions = np.arange(count).repeat(length) % 3
    return Demonstrations.from_arrays(np.zeros((len(actions), 1)), actions, episode_ends)


@pytest.mark.parametrize(("length", "new_steps"), [(6, 1), (24, 4)])
def test_step_weights_are_independent_of_frame_rate(length, new_steps):
    actual = sampling_weights.compute_step_weights(
        make_repeated_actions(length, 10, [5 * length, 10 * length]), 3
    )
    expected = np.ones((10, length))
    expected[[1, 2, 3, 4, 6, 7, 8, 9], :new_steps] = 3
    np.testing.assert_allclose(actual, expected.ravel() / expected.mean())


def test_action_changes_are_at_most_45_percent_of_an_epoch():
    actual = sampling_weights.compute_step_weights(make_repeated_actions(4, 100), 50)
    assert actual[4::4].sum() / actual.sum() == pytest.approx(0.45)
    for length, count in [(1, 100), (2, 100), (100, 1)]:
        assert (
            sampling_weights.compute_step_weights(make_repeated_actions(length, count), 50) is None
        )


def test_epoch_samples_steps_in_proportion_to_weight():
    step_weights, rng = (
        sampling_weights.compute_step_weights(make_repeated_actions(6, 10), 3),
        np.random.default_rng(0),
    )
    counts = np.array(
        [
            np.bincount(sampling_weights.sample_epoch(step_weights, rng), minlength=60)
            for _ in range(500)
        ]
    )
    assert (abs(counts - step_weights) < 1).all()
    np.testing.assert_allclose(counts.mean(axis=0), step_weights, atol=0.08)


def test_weight_average_matches_reference():
    trainer, iterates = make_trainer(average_weights=True), []
    trainer.train(
        n_batches=30,
        on_batch_end=lambda: iterates.append(flatten_weights(trainer.policy)),
        progress_bar=False,
    )
    average = iterates[0]
    for index, newest in enumerate(iterates):
        average = average + (newest - average) * 10 / (10 + index)
    th.testing.assert_close(flatten_weights(trainer.policy), average)
    th.testing.assert_close(
        iterates[-1], flatten_weights(make_trained_trainer(n_batches=30).policy)
    )


@pytest.mark.parametrize("setting", DISABLED_SETTINGS)
def test_frame_stack_preset_enables_each_setting(setting):
    frames = stack_frames(make_noise(67, 1, 64, 64), 4)
    space = spaces.Dict(screen=spaces.Box(0, 255, (4, 64, 64), np.uint8), state=VECTOR_SPACE)
    obs = {"screen": frames, "state": sample_space(VECTOR_SPACE, 64)}
    options = {"demonstrations": Demonstrations.from_arrays(obs, np.arange(64) // 8 % 3)}
    others_off = options | {
        key: value for key, value in DISABLED_SETTINGS.items() if key != setting
    }
    on, off = (
        make_trained_trainer(space, **others_off),
        make_trained_trainer(space, **options, **DISABLED_SETTINGS),
    )
    assert not th.allclose(flatten_weights(on.policy), flatten_weights(off.policy), atol=1e-4)


def test_max_shift_is_off_by_default():
    space = spaces.Box(0, 255, (3, 64, 64), np.uint8)
    default, off, on = (
        make_trained_trainer(space),
        make_trained_trainer(space, max_shift=0),
        make_trained_trainer(space, max_shift=1),
    )
    assert_same_weights(default, off)
    assert not th.allclose(flatten_weights(on.policy), flatten_weights(off.policy), atol=1e-4)


def test_change_weight_is_off_by_default_without_stacks():
    demonstrations = Demonstrations.from_arrays(
        sample_space(IMAGE_SPACE, 64), np.arange(64) // 8 % 3
    )
    default, off, on = (
        make_trained_trainer(IMAGE_SPACE, demonstrations=demonstrations, change_weight=w)
        for w in (None, 1, 5)
    )
    assert_same_weights(default, off)
    assert not th.allclose(flatten_weights(on.policy), flatten_weights(off.policy), atol=1e-4)


def test_image_settings_are_off_for_vectors_and_sb3_policies():
    assert_same_weights(make_trained_trainer(), make_trained_trainer(**DISABLED_SETTINGS))
    pair = []
    for options in ({}, DISABLED_SETTINGS):
        th.manual_seed(0)
        policy = make_sb3_policy(IMAGE_SPACE, DISCRETE_SPACE, ActorCriticCnnPolicy)
        pair.append(make_trained_trainer(IMAGE_SPACE, policy=policy, **options))
    assert_same_weights(*pair)


@pytest.mark.parametrize(
    "options",
    [{"max_shift": -1}, {"max_shift": 36}, {"history_dropout": 2}, {"change_weight": 0.5}],
)
def test_invalid_setting_is_named_in_the_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_trainer(IMAGE_SPACE, **options)


def record_learning_rates(trainer, **options):
    rates = []
    trainer.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    )
    trainer.train(progress_bar=False, **options)
    return rates


def test_vector_preset_is_adamw_with_warmup_and_cosine_decay():
    trainer = make_trainer(supcon_weight=0)
    assert type(trainer.optimizer) is th.optim.AdamW
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.1
    indices = np.arange(100)
    expected = 1e-3 * np.minimum(1, (indices + 1) / 3) * (1 + np.cos(np.pi * indices / 100))
    np.testing.assert_allclose(record_learning_rates(trainer, n_batches=100), expected)
    assert record_learning_rates(trainer, n_batches=1) == [2e-3]


@pytest.mark.parametrize(
    "make_options",
    [
        lambda: {"policy": make_sb3_policy()},
        lambda: {"optimizer_cls": th.optim.SGD},
        lambda: {"demonstrations": make_random_batches(), "optimizer_kwargs": {"lr": 1e-3}},
    ],
    ids=["sb3 policy", "other optimizer", "unknown length"],
)
def test_learning_rate_is_constant_where_the_preset_does_not_apply(make_options):
    assert record_learning_rates(make_trainer(**make_options()), n_epochs=1) == [1e-3] * 4


def test_weight_decay_overrides_the_preset():
    assert make_trainer(weight_decay=0).optimizer.param_groups[0]["weight_decay"] == 0
    optimizer = make_trainer(policy=make_sb3_policy(), weight_decay=0.3).optimizer
    assert type(optimizer) is th.optim.AdamW
    assert optimizer.param_groups[0]["weight_decay"] == 0.3
