"""Validation metrics, early stopping, learning-rate schedules and TensorBoard."""

import math

import numpy as np
import pytest
import torch as th
from imitation.util import logger
from stable_baselines3.common.vec_env import DummyVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from scil_imitation import SCILBC, Demonstrations
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_trajectories,
    assert_same_weights,
    flatten_weights,
    get_log_rows,
    make_random_batches,
    make_random_trajectories,
    make_trained_trainer,
    make_trainer,
    sample_space,
)
from tests.test_mixed_actions import GAMEPAD_SPACE, GamepadEnv, flatten_action, sample_actions


def run_training(trainer, **options):
    trainer.train(**{"n_batches": 9, "log_interval": 2, "progress_bar": False} | options)
    return get_log_rows(trainer)


def test_split_keeps_episodes_whole_without_copying_frames():
    episodes = make_random_trajectories(IMAGE_SPACE, lengths=range(5, 15))
    demonstrations = Demonstrations(episodes)
    kept, held_out = demonstrations.split(0.3, np.random.default_rng(0))
    assert abs(len(held_out) - 0.3 * len(demonstrations)) <= 7
    assert_same_trajectories(sorted([*kept, *held_out], key=len), episodes)
    assert kept.columns[""].pool is demonstrations.columns[""].pool


def test_validation_episodes_do_not_affect_the_weights():
    def train_on(episodes):
        return make_trained_trainer(demonstrations=episodes, validation=0.5)

    episodes = make_random_trajectories(lengths=[32, 33])
    first = train_on(episodes)
    episodes[len(first._data.validation.demonstrations) - 32].obs[:] += 5
    assert_same_weights(first, train_on(episodes))


def test_validation_metrics_match_predict():
    obs, acts = sample_space(VECTOR_SPACE, 40, seed=7), sample_actions(GAMEPAD_SPACE, 40)
    held_out = Demonstrations.from_arrays(obs, acts)
    trainer = make_trainer(
        VECTOR_SPACE, GAMEPAD_SPACE, demonstrations=held_out, validation=held_out
    )
    last = run_training(trainer, n_batches=60, log_interval=500)[-1]
    predicted = trainer.policy.predict(obs, deterministic=True)[0]
    actual, targets = (
        np.stack([flatten_action(a, GAMEPAD_SPACE) for a in column]) for column in (predicted, acts)
    )
    log_probs = trainer.policy.evaluate_actions(th.tensor(obs), th.tensor(targets).float())[1]
    expected = {
        "bc/batch": 59,
        "bc/validation_loss": -log_probs.mean().item(),
        "bc/validation_accuracy": (actual == targets)[:, [0, 1, 2, 5]].all(axis=1).mean(),
        "bc/validation_error": (np.square(actual - targets).mean(0) / targets.var(0))[3:5].mean(),
    }
    assert 0 < expected["bc/validation_accuracy"] < 1
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("observations", [VECTOR_SPACE, IMAGE_SPACE])
def test_validation_does_not_affect_the_weights(observations):
    trainer = make_trainer(observations, validation=make_random_trajectories(observations))
    run_training(trainer)
    assert_same_weights(trainer, make_trained_trainer(observations, n_batches=9))


@pytest.mark.parametrize("observations", [VECTOR_SPACE, IMAGE_SPACE])
def test_early_stopping_restores_the_best_weights(observations):
    scores, evaluated_weights = iter([1, 3, math.nan, 2, 3, 9]), []

    def compute_score(policy):
        evaluated_weights.append(flatten_weights(policy))
        return next(scores)

    trainer = make_trainer(observations)
    rows = run_training(
        trainer, n_batches=99, keep_best=compute_score, patience=3, lr_schedule="constant"
    )
    assert rows[-1]["bc/batch"] == 8
    assert th.equal(flatten_weights(trainer.policy), evaluated_weights[1])
    assert th.equal(
        evaluated_weights[1],
        flatten_weights(
            make_trained_trainer(observations, n_batches=3, lr_schedule="constant").policy
        ),
    )


def test_patience_monitors_validation_loss_by_default():
    trainer = make_trainer(validation=0.4)
    losses = [
        row["bc/validation_loss"]
        for row in run_training(trainer, n_batches=500, patience=20, lr_schedule="constant")
    ]
    assert np.argmin(losses) == len(losses) - 21
    assert_same_weights(
        trainer,
        make_trained_trainer(
            validation=0.4, n_batches=1 + 2 * int(np.argmin(losses)), lr_schedule="constant"
        ),
    )


def test_keep_best_by_return():
    class FixedRewardEnv(GamepadEnv):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, -abs(len(get_log_rows(trainer)) - 2.0), *rest

    trainer = make_trainer(VECTOR_SPACE, GAMEPAD_SPACE)
    run_training(
        trainer,
        keep_best="return",
        lr_schedule="constant",
        log_rollouts_venv=DummyVecEnv([lambda: FixedRewardEnv(GAMEPAD_SPACE)]),
    )
    assert_same_weights(
        trainer,
        make_trained_trainer(VECTOR_SPACE, GAMEPAD_SPACE, n_batches=5, lr_schedule="constant"),
    )


@pytest.mark.parametrize(
    ("schedule", "make_scheduler"),
    [
        ("linear", lambda optimizer: th.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 8)),
        ("cosine", lambda optimizer: th.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)),
        (np.square, lambda optimizer: th.optim.lr_scheduler.PolynomialLR(optimizer, 8, 2)),
    ],
)
def test_schedules_match_torch_schedulers(schedule, make_scheduler):
    actual, reference = make_trainer(), make_trainer()
    rows = run_training(actual, n_batches=8, lr_schedule=schedule)
    expected = run_training(
        reference, n_batches=8, on_batch_end=make_scheduler(reference.optimizer).step
    )
    assert_same_weights(actual, reference, atol=1e-6)
    assert rows[-1]["bc/learning_rate"] == pytest.approx(expected[-1]["bc/learning_rate"])
    assert actual.optimizer.param_groups[0]["lr"] == 2e-3


def test_validation_loss_is_logged_to_tensorboard(tmp_path):
    trainer = SCILBC(
        observation_space=VECTOR_SPACE,
        action_space=DISCRETE_SPACE,
        demonstrations=make_random_trajectories(),
        rng=np.random.default_rng(0),
        validation=0.4,
        custom_logger=logger.configure(tmp_path, ["tensorboard", "csv"]),
    )
    trainer.train(n_batches=5, log_interval=2, progress_bar=False)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("bc/validation_loss")
    assert [event.step for event in events] == [0, 1, 2]


@pytest.mark.parametrize(
    ("init_options", "train_options", "message"),
    [
        ({"validation": 1.5}, {}, "between 0 and 1"),
        (
            {"validation": 0.2, "demonstrations": make_random_trajectories(lengths=[40])},
            {},
            "one episode",
        ),
        ({"validation": 0.2, "demonstrations": make_random_batches()}, {}, "needs episodes"),
        ({"validation": make_random_trajectories(IMAGE_SPACE)}, {}, "shape"),
        ({}, {"patience": 3}, r"validation=\.\.\."),
        ({}, {"keep_best": "return"}, "log_rollouts_venv"),
        ({}, {"keep_best": True}, "keep_best=True"),
        ({"validation": 0.2}, {"keep_best": "validation_error"}, "does not suit"),
        ({}, {"lr_schedule": "step"}, "lr_schedule='step'"),
        (
            {"demonstrations": make_random_batches()},
            {"lr_schedule": "linear", "n_epochs": 2, "n_batches": None},
            "pass n_batches",
        ),
    ],
)
def test_invalid_settings_raise(init_options, train_options, message):
    with pytest.raises(ValueError, match=message):
        run_training(make_trainer(**init_options), **train_options)
