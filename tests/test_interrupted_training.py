"""Each call of `train` or `resume` follows its own arguments, whatever was interrupted before."""

import copy
import math
import pickle
import resource
import signal

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from scil_imitation import SCILBC, SCILPolicy, load_policy, objectives, save_policy
from tests.helpers import (
    DISCRETE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    flatten_weights,
    make_random_batches,
    make_random_trajectories,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
    make_trajectory,
)


class NormalizedExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.linear = nn.Linear(4, 8)
        self.norm = nn.BatchNorm1d(8)
        self.other_norm = nn.BatchNorm1d(8)

    def forward(self, observations):
        return self.other_norm(self.norm(self.linear(observations)).relu())


def make_normalized_policy(cls=None):
    th.manual_seed(0)
    if cls is None:
        return make_sb3_policy(features_extractor_class=NormalizedExtractor)
    return cls(VECTOR_SPACE, DISCRETE_SPACE, features_extractor_class=NormalizedExtractor)


@pytest.fixture(autouse=True)
def _handle_sigint():
    """Install Python's handler, which is absent if a shell started the tests in the background."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def call_once_at(call_index, action):
    """Return a callback or hook that runs `action` at its `call_index`-th call, from 1."""
    calls = []

    def callback(*_):
        calls.append(None)
        if len(calls) == call_index:
            action()

    return callback


def raise_interrupt():
    raise KeyboardInterrupt


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def interrupt_training(trainer, update_count, **options):
    callback = call_once_at(update_count, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(on_batch_end=callback, progress_bar=False, **options)


def test_resume_writes_only_the_loaded_file(tmp_path, monkeypatch):
    original = tmp_path / "agent.safetensors"
    renamed = tmp_path / "renamed.safetensors"
    options = {"n_batches": 9, "checkpoint_path": original, "checkpoint_interval": 2}
    interrupt_training(make_trainer(), 5, **options)
    assert str(tmp_path).encode() not in original.read_bytes()
    original.rename(renamed)
    make_trained_trainer(seed=1).save(original)
    other_model = original.read_bytes()
    monkeypatch.chdir(tmp_path)
    loaded = SCILBC.load(renamed.name, demonstrations=make_random_trajectories(), device="cpu")
    monkeypatch.chdir(tmp_path.parent)
    loaded.resume()
    assert original.read_bytes() == other_model
    assert th.equal(
        flatten_weights(load_policy(renamed, "cpu")),
        flatten_weights(make_trained_trainer(n_batches=9).policy),
    )


def test_resume_keeps_a_checkpoint_path_that_it_was_given(tmp_path):
    interrupt_training(make_trainer(), 5, n_batches=9, checkpoint_path=tmp_path / "first")
    first = (tmp_path / "first").read_bytes()
    loaded = SCILBC.load(
        tmp_path / "first", demonstrations=make_random_trajectories(), device="cpu"
    )
    callback = call_once_at(2, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        loaded.resume(checkpoint_path=tmp_path / "second", on_batch_end=callback)
    loaded.resume()
    assert (tmp_path / "first").read_bytes() == first
    assert th.equal(
        flatten_weights(load_policy(tmp_path / "second", "cpu")), flatten_weights(loaded.policy)
    )


def test_failed_final_save_raises_and_keeps_the_trainer(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill_disk = call_once_at(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, limits[1])))
    options = {"checkpoint_path": tmp_path / "full", "checkpoint_interval": 2}
    trainer = make_trainer()
    try:
        with pytest.raises(OSError, match="checkpoint_path"), pytest.warns(UserWarning):
            trainer.train(
                n_batches=6,
                lr_schedule="constant",
                on_batch_end=fill_disk,
                progress_bar=False,
                **options,
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [tmp_path / "full"]
    assert_same_weights(
        SCILBC.load(tmp_path / "full", device="cpu"),
        make_trained_trainer(n_batches=2, lr_schedule="constant"),
    )
    trainer.save(tmp_path / "elsewhere")
    assert_same_weights(
        SCILBC.load(tmp_path / "elsewhere", device="cpu"),
        make_trained_trainer(n_batches=6, lr_schedule="constant"),
    )


@pytest.mark.parametrize("interrupted_length", [{"n_epochs": 2}, {"n_batches": 50}])
@pytest.mark.parametrize("is_list", [False, True])
def test_train_runs_whole_epochs_after_an_interrupt(interrupted_length, is_list):
    demonstrations = (
        make_random_batches(count=20) if is_list else make_random_trajectories(lengths=[320])
    )
    trainer = make_trainer(demonstrations=demonstrations)
    interrupt_training(trainer, 18, **interrupted_length)
    updates = []
    trainer.train(n_epochs=1, on_batch_end=lambda: updates.append(None), progress_bar=False)
    assert len(updates) == 20


def test_rejected_train_call_keeps_the_interrupted_run(tmp_path):
    trainer = make_trainer()
    interrupt_training(trainer, 3, n_batches=9)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        trainer.train(n_batches=1, checkpoint_path=tmp_path / "file" / "checkpoint")
    trainer.resume()
    assert_same_weights(trainer, make_trained_trainer(n_batches=9))


def make_stateful_trainer():
    return make_trainer(
        policy=make_normalized_policy(),
        average_weights=True,
        objectives=[objectives.TemporalCPC(momentum=0.9, queue_size=32)],
    )


@pytest.mark.parametrize(
    ("location", "action"),
    [
        ("forward", send_sigint),
        ("forward", raise_interrupt),
        ("before step", send_sigint),
        ("after step", send_sigint),
        ("evaluation", send_sigint),
        ("evaluation", raise_interrupt),
    ],
)
def test_resume_is_exact_after_an_interrupt_inside_an_update(location, action):
    def train(trainer, on_score=lambda: None):
        def compute_score(policy):
            on_score()
            return -abs(len(trainer.history) - 2)

        options = {"keep_best": compute_score} if location == "evaluation" else {}
        try:
            trainer.train(n_batches=7, log_interval=2, progress_bar=False, **options)
        except KeyboardInterrupt:
            trainer.resume(**options)
            return True
        return False

    expected = make_stateful_trainer()
    assert not train(expected)
    trainer = make_stateful_trainer()
    hook = call_once_at(3, action)
    register_hook = {
        "forward": trainer.policy.action_net.register_forward_hook,
        "before step": trainer.optimizer.register_step_pre_hook,
        "after step": trainer.optimizer.register_step_post_hook,
    }
    if location == "evaluation":
        assert train(trainer, hook)
    else:
        register_hook[location](hook)
        assert train(trainer)
    assert_same_weights(trainer, expected)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_second_sigint_stops_inside_the_update():
    trainer = make_trainer()
    hook = call_once_at(3, lambda: [send_sigint(), send_sigint()])
    trainer.policy.action_net.register_forward_hook(hook)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(n_batches=9, lr_schedule="constant", progress_bar=False)
    assert_same_weights(trainer, make_trained_trainer(n_batches=2, lr_schedule="constant"))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_loss_leaves_weights_and_statistics_unchanged(value):
    actions = spaces.Box(-1, 1, (2,))
    policy = make_sb3_policy(actions=actions, features_extractor_class=NormalizedExtractor)
    trainer = make_trained_trainer(actions=actions, policy=policy)
    expected = copy.deepcopy(policy.state_dict())
    policy.action_net.register_forward_hook(lambda _, __, output: output + value)
    with pytest.raises(ValueError, match="loss is NaN"):
        trainer.train(n_batches=1, progress_bar=False)
    th.testing.assert_close(policy.state_dict(), expected, rtol=0, atol=0)


def test_weight_average_covers_only_the_current_call():
    trainer = make_trained_trainer(average_weights=True, n_batches=200, lr_schedule="constant")
    iterates = []
    trainer.train(
        n_batches=30,
        lr_schedule="constant",
        on_batch_end=lambda: iterates.append(flatten_weights(trainer.policy)),
        progress_bar=False,
    )
    expected = iterates[0]
    for index, iterate in enumerate(iterates):
        expected = expected + (iterate - expected) * 10 / (10 + index)
    th.testing.assert_close(flatten_weights(trainer.policy), expected)
    th.testing.assert_close(
        iterates[-1],
        flatten_weights(make_trained_trainer(n_batches=230, lr_schedule="constant").policy),
    )


@pytest.mark.parametrize("options", [{}, {"keep_best": lambda _: 0.0}, {"is_list": True}])
def test_batch_norm_statistics_match_the_averaged_weights(options):
    options = dict(options)
    batches = make_random_batches()
    observations = np.concatenate([batch["obs"] for batch in batches])
    actions = np.concatenate([batch["acts"] for batch in batches])
    episode = make_trajectory(np.concatenate([observations, observations[:1]]), actions)
    trainer = make_trainer(
        policy=make_normalized_policy(),
        demonstrations=batches if options.pop("is_list", False) else [episode],
        average_weights=True,
        optimizer_kwargs={"lr": 0.1},
    )
    trainer.train(n_batches=12, progress_bar=False, **options)
    extractor = trainer.policy.features_extractor
    with th.no_grad():
        inputs = extractor.linear(th.tensor(observations))
    th.testing.assert_close(extractor.norm.running_mean, inputs.mean(dim=0))
    th.testing.assert_close(extractor.norm.running_var, inputs.var(dim=0), rtol=0.1, atol=0)


@pytest.mark.parametrize("cls", [None, SCILPolicy])
@pytest.mark.parametrize(
    "steps",
    [
        "freeze build predict",
        "build freeze predict",
        "build predict freeze",
        "build freeze predict reload",
        "build reload_policy freeze build",
    ],
)
def test_frozen_batch_norm_stays_frozen_after_predict(steps, cls, tmp_path):
    policy = make_normalized_policy(cls)
    for step in steps.split():
        if step == "freeze":
            policy.features_extractor.norm.eval()
        elif step == "build":
            trainer = make_trainer(policy=policy, average_weights=True)
        elif step == "predict":
            policy.predict(np.zeros(4, np.float32))
        elif step == "reload_policy":
            save_policy(policy, tmp_path / "policy")
            policy = load_policy(tmp_path / "policy", "cpu")
        else:
            trainer.save(tmp_path / "trainer")
            trainer = SCILBC.load(
                tmp_path / "trainer", demonstrations=make_random_trajectories(), device="cpu"
            )
    trainer.train(n_batches=2, progress_bar=False)
    assert not trainer.policy.features_extractor.norm.running_mean.any()
    assert trainer.policy.features_extractor.other_norm.running_mean.any()


def test_our_policy_tracks_frozen_layers_before_it_has_a_trainer():
    policy = make_normalized_policy(SCILPolicy)
    policy.features_extractor.norm.eval()
    policy.predict(np.zeros(4, np.float32))
    make_trained_trainer(policy=policy)
    assert not policy.features_extractor.norm.running_mean.any()
    policy.predict(np.zeros(4, np.float32))
    policy.features_extractor.norm.train()
    make_trained_trainer(policy=policy)
    assert policy.features_extractor.norm.running_mean.any()


def test_copy_of_a_tracked_policy_is_independent():
    policy = make_normalized_policy()
    make_trainer(policy=policy)
    pickled = pickle.dumps(policy)
    assert b"scil_imitation" not in pickled
    for duplicate in (copy.deepcopy(policy), pickle.loads(pickled)):
        duplicate.eval()
        assert not any(module.training for module in duplicate.modules())
        assert all(module.training for module in policy.modules())


def shift_observations(demonstrations):
    if isinstance(demonstrations[0], dict):
        return [batch | {"obs": batch["obs"] / 2} for batch in demonstrations]
    return [make_trajectory(episode.obs / 2, episode.acts) for episode in demonstrations]


@pytest.mark.parametrize("make_demonstrations", [make_random_trajectories, make_random_batches])
def test_resume_rejects_other_observations_with_the_same_actions(make_demonstrations, tmp_path):
    demonstrations = make_demonstrations()
    trainer = make_trainer(demonstrations=demonstrations)
    interrupt_training(trainer, 3, n_batches=9)
    trainer.save(tmp_path / "trainer")
    other = shift_observations(demonstrations)
    with pytest.raises(ValueError, match="other demonstrations"):
        SCILBC.load(tmp_path / "trainer", demonstrations=other, device="cpu")
    for interrupted in (trainer, SCILBC.load(tmp_path / "trainer", device="cpu")):
        interrupted.set_demonstrations(other)
        with pytest.raises(ValueError, match="other demonstrations"):
            interrupted.resume()


def test_resume_continues_after_setting_the_same_demonstrations():
    trainer = make_trainer()
    interrupt_training(trainer, 3, n_batches=9)
    trainer.set_demonstrations(make_random_trajectories())
    trainer.resume()
    assert_same_weights(trainer, make_trained_trainer(n_batches=9))


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_episode_keeps_its_side_of_the_validation_split(is_reloaded, tmp_path):
    episodes = [
        make_trajectory(np.full((9, 4), k / 50, np.float32), np.arange(8) % 3) for k in range(40)
    ]

    def get_trained_episodes(trainer):
        seen = set()

        def record(module, inputs):
            if module.training:
                seen.update((inputs[0][:, 0] * 50).round().int().tolist())

        with trainer.policy.features_extractor.register_forward_pre_hook(record):
            trainer.train(n_epochs=1, progress_bar=False)
        return seen

    trainer = make_trainer(demonstrations=episodes[:30], validation=0.2)
    first = get_trained_episodes(trainer)
    assert len(first) == 24
    if is_reloaded:
        trainer.save(tmp_path / "trainer")
        trainer = SCILBC.load(tmp_path / "trainer", device="cpu")
    trainer.set_demonstrations(episodes[:0:-1])
    second = get_trained_episodes(trainer)
    assert second & set(range(30)) == first - {0}
    assert len(second) in (31, 32)
