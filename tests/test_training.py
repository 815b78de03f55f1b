import math
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.algorithms.bc import BC
from imitation.data import rollout, types
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticCnnPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from scil_imitation.networks.distributions import compute_log_prob_and_entropy
from scil_imitation.utils import precision
from tests.helpers import (
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    compute_supcon_reference,
    flatten_weights,
    get_log_rows,
    make_random_batches,
    make_random_trajectories,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
    make_trajectory,
)


class NoisyExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 16)
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout())
        self.training_passes = []

    def forward(self, observations):
        if th.is_grad_enabled():
            self.training_passes.append((self.training, self.layers[1].training))
        return self.layers(observations)


def test_bc_arguments_keep_their_defaults():
    trainer = make_trainer()
    for method in ("__init__", "train"):
        actual = getattr(type(trainer), method).__kwdefaults__
        assert getattr(BC, method).__kwdefaults__.items() <= actual.items()


def test_rng_determines_the_weights():
    first = make_trained_trainer(seed=1)
    th.manual_seed(99)
    state = th.get_rng_state()
    assert_same_weights(first, make_trained_trainer(seed=1))
    assert th.equal(state, th.get_rng_state())
    assert not th.allclose(
        flatten_weights(first.policy), flatten_weights(make_trained_trainer(seed=2).policy)
    )


def test_logged_metrics_match_reference():
    (batch,) = make_random_batches(count=1)
    batch["acts"] = np.array([0] * 8 + [1] * 7 + [2])
    trainer = make_trainer(demonstrations=[batch], supcon_weight=0.5)
    with th.no_grad():
        embeddings = trainer.policy.extract_features(th.tensor(batch["obs"]))
    trainer.train(n_batches=1, progress_bar=False)

    def compute_mean_cosine(same):
        return np.mean(
            [
                th.cosine_similarity(embeddings[i], embeddings[k], dim=0)
                for i in range(16)
                for k in range(i)
                if (batch["acts"][i] == batch["acts"][k]) == same
            ]
        )

    (row,) = get_log_rows(trainer)
    supcon = compute_supcon_reference(embeddings, batch["acts"]).item()
    expected = {
        "bc/supcon_loss": supcon,
        "bc/supcon_positive_share": 15 / 16,
        "bc/supcon_positive_similarity": compute_mean_cosine(True),
        "bc/supcon_negative_similarity": compute_mean_cosine(False),
        "bc/loss": row["bc/neglogp"] + row["bc/ent_loss"] + 0.5 * supcon,
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("length", [{"n_epochs": 3}, {"n_batches": 7}])
@pytest.mark.parametrize("minibatch_size", [24, 8])
def test_callback_order_matches_bc(length, minibatch_size):
    def record_events(**options):
        events = []
        make_trainer(batch_size=24, minibatch_size=minibatch_size, **options).train(
            on_epoch_end=lambda: events.append("epoch"),
            on_batch_end=lambda: events.append("batch"),
            progress_bar=False,
            **length,
        )
        return events

    assert record_events() == record_events(cls=BC)


def test_training_mode_is_restored_after_predict_and_rollouts():
    venv = make_vec_env("CartPole-v1")
    pair = venv.observation_space, venv.action_space
    policy = make_sb3_policy(*pair, features_extractor_class=NoisyExtractor)
    policy.features_extractor.layers[1].eval()
    make_trainer(
        *pair, policy=policy, demonstrations=make_random_trajectories(VECTOR_SPACE, pair[1])
    ).train(
        n_batches=4,
        on_batch_end=lambda: policy.predict(np.zeros(4)),
        on_epoch_end=lambda: policy.predict(np.zeros(4)),
        log_interval=2,
        log_rollouts_venv=venv,
        log_rollouts_n_episodes=1,
    )
    assert policy.features_extractor.training_passes == [(True, False)] * 4
    assert policy.training


def test_gradient_caching_replays_the_same_dropout():
    policy = make_sb3_policy(features_extractor_class=NoisyExtractor)
    outputs = []
    policy.features_extractor.register_forward_hook(lambda _, __, output: outputs.append(output))
    make_trained_trainer(policy=policy, minibatch_size=8, n_batches=1)
    assert len(outputs) == 4
    th.testing.assert_close(outputs[:2], outputs[2:])


def test_critic_extractor_is_not_trained():
    policy = make_sb3_policy(IMAGE_SPACE, cls=ActorCriticCnnPolicy, share_features_extractor=False)
    actor, critic = (
        flatten_weights(policy.pi_features_extractor),
        flatten_weights(policy.vf_features_extractor),
    )
    make_trained_trainer(IMAGE_SPACE, policy=policy)
    assert not th.equal(actor, flatten_weights(policy.pi_features_extractor))
    assert th.equal(critic, flatten_weights(policy.vf_features_extractor))


def test_minimal_transitions_give_the_same_weights():
    full = rollout.flatten_trajectories(make_random_trajectories())
    minimal = types.TransitionsMinimal(full.obs, full.acts, full.infos)
    assert_same_weights(
        make_trained_trainer(demonstrations=minimal), make_trained_trainer(demonstrations=full)
    )


def test_zero_batches_leave_the_weights_unchanged():
    assert_same_weights(make_trained_trainer(n_batches=0), make_trainer())


def test_fewer_steps_than_a_batch_form_one_batch():
    trainer = make_trained_trainer(
        demonstrations=make_random_trajectories(lengths=[5]), log_interval=1
    )
    assert [row["bc/samples_so_far"] for row in get_log_rows(trainer)] == [5, 10, 15, 20]


def test_progress_bars_can_be_disabled_from_the_environment():
    code = "from tests.helpers import *; make_trainer().train(n_epochs=2); print('trained')"
    environment = os.environ | {"TQDM_DISABLE": "1"}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert run.stdout.split() == [b"trained"], run.stderr
    assert b"batch" not in run.stderr


def test_fitting_statistics_does_not_consume_an_iterator():
    batches = make_random_batches()
    assert_same_weights(
        make_trained_trainer(demonstrations=iter(batches)),
        make_trained_trainer(demonstrations=batches),
    )


def test_embedding_collapse_warns_once():
    demonstrations = [make_trajectory(np.ones((65, 4)), np.arange(64) % 3)]
    with pytest.warns(UserWarning, match="collapsed") as caught:
        trainer = make_trained_trainer(
            demonstrations=demonstrations, n_batches=300, log_interval=299
        )
    assert len(caught) == 1
    assert get_log_rows(trainer)[-1]["bc/supcon_loss"] == pytest.approx(math.log(15), abs=1e-3)


def test_embeddings_do_not_collapse_on_a_static_textured_background():
    rng = np.random.default_rng(0)
    frames = np.repeat(rng.integers(256, size=(1, 3, 36, 44), dtype=np.uint8), 257, axis=0)
    columns = rng.integers(8, 26, size=257)
    for frame, column in zip(frames, columns, strict=True):
        frame[:, 16:19, column : column + 2] = 255
    demonstrations = [make_trajectory(frames, (columns[:-1] - 8) // 6)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        row = get_log_rows(
            make_trained_trainer(
                IMAGE_SPACE, demonstrations=demonstrations, n_batches=121, log_interval=120
            )
        )[-1]
    assert row["bc/supcon_positive_similarity"] > row["bc/supcon_negative_similarity"] + 0.2


def test_policy_without_hidden_layer_warns():
    with pytest.warns(UserWarning, match="no trainable hidden layer"):
        make_trained_trainer(policy=make_sb3_policy(net_arch=[]))


@pytest.mark.parametrize("native", [False, True])
def test_auto_precision_is_bf16_only_for_images_on_native_hardware(native, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bf16", lambda _: native)
    on_images = make_trained_trainer(IMAGE_SPACE, precision="bf16" if native else "fp32")
    assert_same_weights(make_trained_trainer(IMAGE_SPACE), on_images)
    assert_same_weights(
        make_trained_trainer(VECTOR_SPACE), make_trained_trainer(VECTOR_SPACE, precision="fp32")
    )
    other = make_trained_trainer(IMAGE_SPACE, precision="fp32" if native else "bf16")
    assert not th.equal(flatten_weights(other.policy), flatten_weights(on_images.policy))
    assert flatten_weights(other.policy).dtype == th.float32


def test_policy_without_entropy_trains():
    actions = spaces.Box(-1, 1, (2,))
    policy = make_sb3_policy(actions=actions, use_sde=True, squash_output=True)
    trainer = make_trained_trainer(actions=actions, policy=policy, n_batches=41, log_interval=40)
    first, last = get_log_rows(trainer)
    assert first["bc/entropy"] is None
    assert math.isfinite(last["bc/loss"])
    assert last["bc/l2_norm"] != first["bc/l2_norm"]


def test_nan_loss_raises_before_the_optimizer_step():
    trainer, twin = make_trained_trainer(), make_trained_trainer()
    trainer.policy.action_net.register_forward_hook(lambda *passed: passed[2] * math.nan)
    with pytest.raises(ValueError, match="loss is NaN"):
        trainer.train(n_batches=1, progress_bar=False)
    assert_same_weights(trainer, twin)


@pytest.mark.parametrize("mask", [0, -1e8, -math.inf])
def test_log_prob_and_entropy_match_torch_with_masked_actions(mask):
    leaf, actions = th.randn(5, 4, requires_grad=True), th.tensor([0, 1, 2, 2, 0])
    logits = leaf + th.tensor([0, 0, 0, mask])
    reference = th.distributions.Categorical(logits=logits)
    actual, expected = (
        compute_log_prob_and_entropy(logits, actions),
        (reference.log_prob(actions), reference.entropy()),
    )
    th.testing.assert_close(actual, expected)
    gradients = [
        th.autograd.grad(sum(t).mean(), leaf, retain_graph=True) for t in (actual, expected)
    ]
    th.testing.assert_close(*gradients)
