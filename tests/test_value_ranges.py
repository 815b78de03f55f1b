"""Demonstrations on another scale than their space are rejected, and noisy ones are not."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from imitation.util import logger
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from scil_imitation import SCILAIRL, SCILGAIL, ActionDiscretizer, Demonstrations
from tests.helpers import (
    DISCRETE_SPACE,
    VECTOR_SPACE,
    make_trained_trainer,
    make_trainer,
    sample_space,
)

STICK_SPACE = spaces.Box(-1, 1, (2,))


def make_source(observations, actions, is_streamed=False):
    if is_streamed:
        return [{"obs": observations, "acts": actions}]
    return Demonstrations.from_arrays(observations, actions)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(36, 36, 3), (36, 36), (7, 7, 3)])
def test_raw_pixels_are_rejected_for_unit_box(shape, dtype, is_streamed):
    frames = sample_space(spaces.Box(0, 255, shape, np.uint8), 16).astype(dtype)
    source = make_source(frames, sample_space(DISCRETE_SPACE, 16), is_streamed)
    with pytest.raises(ValueError, match=r"observation at step 0 .* far outside Box\(0.0, 1.0"):
        make_trainer(spaces.Box(0, 1, shape), demonstrations=source)


@pytest.mark.parametrize(
    ("space", "is_binary"),
    [
        (spaces.Box(0, 255, (36, 36, 3), np.float32), False),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), False),
        (spaces.Box(0, 255, (36, 36, 3), np.uint8), True),
    ],
)
def test_scaled_pixels_are_rejected_for_raw_box(space, is_binary):
    frames = sample_space(spaces.Box(0, 1, space.shape), 16)
    source = make_source(
        frames.round() if is_binary else frames, sample_space(DISCRETE_SPACE, 16), is_binary
    )
    with pytest.raises(ValueError, match="pass unscaled values"):
        make_trainer(space, demonstrations=source)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("scale", "dtype"), [(32_767, np.int16), (32_767, np.float32), (255, np.uint8), (100, float)]
)
def test_raw_sticks_are_rejected_for_unit_box(scale, dtype, is_streamed):
    actions = (np.abs(sample_space(STICK_SPACE, 16)) * scale).astype(dtype)
    source = make_source(sample_space(VECTOR_SPACE, 16), actions, is_streamed)
    with pytest.raises(ValueError, match=r"action at step \d+ .* far outside Box\(-1.0, 1.0"):
        make_trainer(actions=STICK_SPACE, demonstrations=source)


def test_error_names_action_part_and_step():
    actions = {"stick": sample_space(STICK_SPACE, 16), "weapon": sample_space(DISCRETE_SPACE, 16)}
    actions["stick"][9, 1] = -32_767
    source = make_source(sample_space(VECTOR_SPACE, 16), actions)
    with pytest.raises(ValueError, match="action 'stick' at step 9 holds -32767"):
        make_trainer(
            actions=spaces.Dict(stick=STICK_SPACE, weapon=DISCRETE_SPACE), demonstrations=source
        )


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_scaled_sticks_are_rejected_for_raw_box(dtype):
    source = make_source(sample_space(VECTOR_SPACE, 16), sample_space(STICK_SPACE, 16))
    with pytest.raises(ValueError, match="pass unscaled values"):
        make_trainer(actions=spaces.Box(-32_768, 32_767, (2,), dtype), demonstrations=source)


@pytest.mark.parametrize("bound", [0.1, 0.4, 1, 2])
def test_unclipped_gaussian_actions_train(bound):
    actions = np.random.default_rng(0).normal(bound, 1, (10_000, 2))
    source = make_source(np.zeros((10_000, 4)), actions)
    trainer = make_trained_trainer(actions=spaces.Box(-bound, bound, (2,)), demonstrations=source)
    assert (trainer.policy.predict(np.zeros(4), deterministic=True)[0] > bound / 2).all()


def test_standardized_frames_train_in_unit_box():
    space = spaces.Box(0, 1, (3, 16, 16))
    frames = (sample_space(space, 16) - 0.45) / 0.22
    trainer = make_trained_trainer(
        space, demonstrations=make_source(frames, sample_space(DISCRETE_SPACE, 16)), n_batches=1
    )
    assert trainer.policy.predict(frames[0])[0] in DISCRETE_SPACE


def make_adversarial_trainer(trainer_class, demonstrations):
    venv = make_vec_env("Pendulum-v1", seed=0)
    return trainer_class(
        demonstrations=demonstrations,
        demo_batch_size=16,
        venv=venv,
        gen_algo=PPO("MlpPolicy", venv, n_steps=16, batch_size=16, device="cpu", seed=0),
        custom_logger=logger.configure(format_strs=[]),
    )


def make_transitions(action):
    observations = np.zeros((16, 3), np.float32)
    actions = np.full((16, 1), action, np.float32)
    dones = np.zeros(16, bool)
    return {"obs": observations, "acts": actions, "next_obs": observations, "dones": dones}


@pytest.mark.parametrize("trainer_class", [SCILGAIL, SCILAIRL])
def test_adversarial_trainers_reject_raw_sticks(trainer_class):
    valid = make_transitions(1)
    invalid = make_transitions(32_767)
    for source in (Demonstrations([invalid]), [valid, invalid]):
        with pytest.raises(ValueError, match="far outside"):
            make_adversarial_trainer(trainer_class, source)
    trainer = make_adversarial_trainer(trainer_class, Demonstrations([valid]))
    with pytest.raises(ValueError, match="far outside"):
        trainer.train_disc(expert_samples=invalid, gen_samples=valid)


def test_discriminator_cannot_identify_expert_by_overshoot():
    trainer = make_adversarial_trainer(SCILGAIL, [make_transitions(3)])
    for _ in range(10):
        stats = trainer.train_disc(gen_samples=make_transitions(2))
    assert stats["disc_loss"] >= np.log(2) - 1e-6


def test_quantile_bins_of_million_steps_use_bounded_memory():
    actions = np.random.default_rng(0).uniform(-1, 1, (10**6, 1))
    discretizer = ActionDiscretizer(spaces.Box(-1, 1, (1,)), 256, quantiles=True)
    tracemalloc.start()
    try:
        labels = discretizer(actions)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16 * actions.nbytes
    np.testing.assert_allclose(np.bincount(labels), np.full(256, 10**6 / 256), atol=1)


@pytest.mark.parametrize("n_bins", [10**9, [5, 10**9], {"": 10**30}])
def test_excessive_n_bins_is_rejected(n_bins):
    with pytest.raises(ValueError, match=r"n_bins=10+ is too large: pass at most 65536"):
        make_trainer(actions=STICK_SPACE, n_bins=n_bins, demonstrations=None)
