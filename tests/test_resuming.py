"""A resumed trainer ends on exactly the weights of an uninterrupted one."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.util import logger
from torch.utils.data import DataLoader

from scil_imitation import SCILBC, Demonstrations, EnergyPolicy, load_policy, save_policy
from scil_imitation.training import state
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    flatten_weights,
    make_random_batches,
    make_random_trajectories,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
    sample_space,
)
from tests.test_mixed_actions import GAMEPAD_SPACE
from tests.test_training import NoisyExtractor

GREYSCALE_SPACE = spaces.Box(0, 255, (1, 36, 36), np.uint8)


def make_frame_stack_options():
    actions = np.arange(64) // 8 % 3
    demonstrations = Demonstrations.from_arrays(
        sample_space(GREYSCALE_SPACE, 64), actions, [40, 64]
    ).stack_frames(2)
    options = {"demonstrations": demonstrations, "max_shift": 1}
    return options | {"observations": spaces.Box(0, 255, (2, 36, 36), np.uint8)}


def make_partly_frozen_options():
    policy = make_sb3_policy(features_extractor_class=NoisyExtractor)
    policy.features_extractor.layers[0].requires_grad_(False)
    policy.features_extractor.layers[1].eval()
    return {"policy": policy, "optimizer_cls": th.optim.SGD, "optimizer_kwargs": {"momentum": 0.9}}


def make_data_loader_options():
    steps = [{"obs": obs, "acts": n % 3} for n, obs in enumerate(sample_space(VECTOR_SPACE, 64))]
    return {"demonstrations": DataLoader(steps, batch_size=16, shuffle=True)}


TRAINER_OPTIONS = {
    "vectors": lambda: {"supcon_weight": 0.5, "temperature": 0.2, "l2_weight": 0.01},
    "frame stacks": make_frame_stack_options,
    "custom extractor": lambda: {
        "policy": make_sb3_policy(features_extractor_class=NoisyExtractor)
    },
    "partly frozen": make_partly_frozen_options,
    "energy": lambda: {
        "actions": GAMEPAD_SPACE,
        "policy": EnergyPolicy(VECTOR_SPACE, GAMEPAD_SPACE),
        "n_bins": {"stick": 2},
    },
    "squared error": lambda: {"actions": GAMEPAD_SPACE, "prediction_loss": "squared_error"},
    "minibatches": lambda: {"batch_size": 24, "minibatch_size": 8},
    "held out": lambda: {
        "validation": 0.3,
        "demonstrations": make_random_trajectories(lengths=[40, 24, 24]),
    },
    "list of batches": lambda: {"demonstrations": make_random_batches()},
    "shuffling loader": make_data_loader_options,
}


def make_named_trainer(name):
    th.manual_seed(0)
    options = TRAINER_OPTIONS[name]()
    space_pair = options.get("observations", VECTOR_SPACE), options.get("actions", DISCRETE_SPACE)
    options.setdefault("demonstrations", make_random_trajectories(*space_pair))
    return make_trainer(**options), options["demonstrations"]


def load_trainer(path, demonstrations=None):
    return SCILBC.load(
        path,
        demonstrations=demonstrations,
        device="cpu",
        custom_logger=logger.configure(format_strs=[]),
    )


def make_interrupting_callback(count, before_interrupt=lambda: None):
    calls = iter(range(1, 1000))

    def callback():
        if next(calls) == count:
            before_interrupt()
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize("name", TRAINER_OPTIONS)
@pytest.mark.parametrize(
    ("length", "callback", "count"),
    [
        ({"n_batches": 11, "lr_schedule": "cosine"}, "on_batch_end", 5),
        ({"n_epochs": 3}, "on_batch_end", 4),
        ({"n_epochs": 3}, "on_epoch_end", 1),
    ],
    ids=["mid-epoch", "last batch", "between epochs"],
)
def test_resume_matches_uninterrupted_run(name, length, callback, count, tmp_path):
    (uninterrupted, _), (interrupted, demonstrations) = (
        make_named_trainer(name),
        make_named_trainer(name),
    )
    uninterrupted.train(**length, progress_bar=False)
    stop = make_interrupting_callback(count, lambda: interrupted.save(tmp_path / "trainer"))
    with pytest.raises(KeyboardInterrupt):
        interrupted.train(**length, **{callback: stop}, progress_bar=False)
    assert not th.equal(flatten_weights(interrupted.policy), flatten_weights(uninterrupted.policy))
    for trainer in (load_trainer(tmp_path / "trainer", demonstrations), interrupted):
        trainer.resume()
        assert_same_weights(trainer, uninterrupted)


@pytest.mark.parametrize("name", ["vectors", "frame stacks", "custom extractor", "energy"])
def test_save_and_load_between_calls_preserve_the_result(name, tmp_path):
    (uninterrupted, _), (interrupted, demonstrations) = (
        make_named_trainer(name),
        make_named_trainer(name),
    )
    uninterrupted.train(n_batches=5, lr_schedule="constant", progress_bar=False)
    uninterrupted.train(n_batches=6, lr_schedule="constant", progress_bar=False)
    interrupted.train(n_batches=5, lr_schedule="constant", progress_bar=False)
    interrupted.save(tmp_path / "trainer")
    assert th.equal(
        flatten_weights(load_policy(tmp_path / "trainer", "cpu")),
        flatten_weights(interrupted.policy),
    )
    loaded = load_trainer(tmp_path / "trainer", demonstrations)
    loaded.resume()
    loaded.train(n_batches=6, lr_schedule="constant", progress_bar=False)
    assert_same_weights(loaded, uninterrupted)
    if name != "frame stacks":  # Weight averaging covers one call.
        single_call, _ = make_named_trainer(name)
        single_call.train(n_batches=11, lr_schedule="constant", progress_bar=False)
        assert_same_weights(loaded, single_call)


def test_weights_modified_between_calls_are_kept():
    trainer = make_trained_trainer(IMAGE_SPACE, optimizer_kwargs={"lr": 0})
    th.nn.init.constant_(trainer.policy.action_net.bias, 7)
    trainer.train(n_batches=1, progress_bar=False)
    assert trainer.policy.action_net.bias.tolist() == [7, 7, 7]


def test_resume_restores_early_stopping_state(tmp_path):
    def run_training(trainer, **options):
        trainer.train(n_batches=99, log_interval=2, patience=6, progress_bar=False, **options)

    uninterrupted, interrupted, demonstrations = (
        make_trainer(validation=0.3),
        make_trainer(validation=0.3),
        make_random_trajectories(),
    )
    run_training(uninterrupted)
    with pytest.raises(KeyboardInterrupt):
        run_training(
            interrupted,
            checkpoint_path=tmp_path / "t",
            checkpoint_interval=3,
            on_batch_end=make_interrupting_callback(10),
        )
    loaded = load_trainer(tmp_path / "t", demonstrations)
    loaded.resume()
    assert_same_weights(loaded, uninterrupted)
    assert loaded._state.update_count == uninterrupted._state.update_count < 99
    assert th.equal(
        flatten_weights(load_policy(tmp_path / "t", "cpu")), flatten_weights(uninterrupted.policy)
    )


def test_resume_errors_name_the_missing_input(tmp_path):
    trainer, demonstrations = make_named_trainer("vectors")
    options = {
        "checkpoint_path": tmp_path / "trainer",
        "on_batch_end": make_interrupting_callback(1),
    }
    with pytest.raises(KeyboardInterrupt):
        trainer.train(n_batches=9, lr_schedule=lambda remaining: remaining**2, **options)
    with pytest.raises(ValueError, match="other demonstrations"):
        load_trainer(tmp_path / "trainer", make_random_trajectories(lengths=[64]))
    with pytest.raises(ValueError, match="lr_schedule"):
        load_trainer(tmp_path / "trainer", demonstrations).resume()
    save_policy(trainer.policy, tmp_path / "policy")
    with pytest.raises(ValueError, match="no trainer"):
        load_trainer(tmp_path / "policy")


def test_invalid_checkpoint_path_fails_before_any_update(tmp_path):
    (tmp_path / "file").touch()
    trainer = make_trainer()
    with pytest.raises(OSError, match="file"):
        trainer.train(n_batches=9, checkpoint_path=tmp_path / "file" / "trainer")
    assert_same_weights(trainer, make_trainer())


def test_new_run_keeps_the_old_checkpoint_until_its_first_save(tmp_path):
    old = make_trained_trainer()
    old.save(tmp_path / "trainer")
    with pytest.raises(KeyboardInterrupt):
        make_trainer().train(
            n_batches=9,
            checkpoint_path=tmp_path / "trainer",
            on_batch_end=make_interrupting_callback(2),
        )
    assert_same_weights(load_trainer(tmp_path / "trainer"), old)


def test_long_history_is_downsampled(monkeypatch):
    monkeypatch.setattr(state, "_MAX_HISTORY_LENGTH", 4)
    assert [
        row["updates"] for row in make_trained_trainer(n_batches=6, log_interval=1).history
    ] == [1, 3, 5, 6]


@pytest.mark.parametrize("delay", [0.013, 0.05])
def test_checkpoint_is_valid_after_sigkill(delay, tmp_path):
    path = tmp_path / "trainer"
    code = (
        "import sys; from tests.helpers import *; th.set_num_threads(1); "
        "make_trainer().train(n_batches=150, "
        "checkpoint_path=sys.argv[1], checkpoint_interval=1, progress_bar=False, "
        "on_epoch_end=lambda: print(flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(delay)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    loaded = load_trainer(path, make_random_trajectories())
    loaded.resume(checkpoint_interval=100)
    assert_same_weights(loaded, make_trained_trainer(n_batches=150))
    assert list(tmp_path.iterdir()) == [path]
