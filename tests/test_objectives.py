"""What each objective learns, and its use with minibatches, checkpoints and extra rollouts."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from pytorch_metric_learning.losses import NTXentLoss
from torch.distributions import Independent, Normal

from scil_imitation import SCILBC, Demonstrations, SCILRewardNet
from scil_imitation.objectives import (
    VAE,
    Dynamics,
    InverseDynamics,
    Objective,
    Sample,
    SimCLR,
    SupCon,
    TemporalCPC,
)
from scil_imitation.policies.encoder import Encoder
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    flatten_weights,
    get_log_rows,
    make_random_batches,
    make_random_trajectories,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
    make_trajectory,
)

OBJECTIVE_CLASSES = [SimCLR, TemporalCPC, VAE, Dynamics, InverseDynamics]
OBJECTIVES_ONLY = {"prediction_weight": 0, "supcon_weight": 0}


def make_random_walks(seed=0, n_episodes=32, length=16):
    """Return episodes in which random actions change x, y is constant and two values are noise."""
    rng = np.random.default_rng(seed)
    trajectories = []
    for _ in range(n_episodes):
        acts = rng.integers(3, size=length)
        obs = rng.uniform(-1, 1, (length + 1, 4))
        obs[:, 0] = obs[0, 0] + np.r_[0, (acts - 1).cumsum()] / 2
        obs[:, 1] = obs[0, 1]
        trajectories.append(make_trajectory(obs.astype(np.float32), acts))
    return trajectories


def train_and_get_metric(objective, key="loss", n_batches=301, **options):
    options = {
        "demonstrations": make_random_walks(),
        "batch_size": 64,
        "lr_schedule": "constant",
        **OBJECTIVES_ONLY,
        **options,
    }
    trainer = make_trained_trainer(
        objectives=[objective], n_batches=n_batches, log_interval=100, **options
    )
    return trainer, float(get_log_rows(trainer)[-1][f"bc/{objective.name}_{key}"])


def compute_inverse_dynamics_accuracy(trainer):
    held_out = Demonstrations(make_random_walks(seed=1)).get_transitions(range(512))
    extractor = trainer.policy.features_extractor
    features = [extractor(th.tensor(held_out[key])) for key in ("obs", "next_obs")]
    predictions = trainer.objectives[0].head(th.cat(features, dim=1)).mode().flatten()
    return (predictions.numpy() == held_out["acts"]).mean()


def test_inverse_dynamics_predicts_random_actions():
    trainer, _ = train_and_get_metric(InverseDynamics())
    assert compute_inverse_dynamics_accuracy(trainer) > 0.95


def test_dynamics_loss_reaches_noise_floor():
    # Of four standardised values, two are noise. Without the action, x would add 0.03.
    options = {"demonstrations": make_random_walks(n_episodes=400), "batch_size": 1024}
    assert train_and_get_metric(Dynamics(), **options)[1] == pytest.approx(0.5, abs=0.025)


@pytest.mark.parametrize(("beta", "error", "kl"), [(1e-6, 0, None), (10, 1, 0)])
def test_vae_beta_trades_reconstruction_error_for_kl(beta, error, kl):
    trainer, actual = train_and_get_metric(VAE(beta=beta), "error")
    assert actual == pytest.approx(error, abs=0.02 + 0.25 * error)
    assert kl is None or get_log_rows(trainer)[-1]["bc/vae_kl"] < 0.02


@pytest.mark.parametrize("options", [{}, {"loss": "ceb"}, {"momentum": 0.9, "queue_size": 64}])
def test_cpc_encodes_persistent_features_and_ignores_noise(options):
    objective = TemporalCPC(head="symmetric", steps_ahead=4, **options)
    trainer, _ = train_and_get_metric(objective, demonstrations=make_random_walks(n_episodes=200))

    def compute_sensitivity(column):
        obs = th.rand(256, 4, generator=th.Generator().manual_seed(0)) - 0.5
        perturbed = obs + 0.3 * th.eye(4)[column]
        net = th.nn.Sequential(
            trainer.policy.features_extractor, trainer.objectives[0].context_head
        )
        return (net.eval()(obs) - net(perturbed)).norm()

    assert compute_sensitivity(1) > 3 * compute_sensitivity(2)


def test_simclr_is_flip_invariant_only_with_flip_augmentation():
    space = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    blocks = np.random.default_rng(0).integers(256, size=(513, 1, 3, 3), dtype=np.uint8)
    frames = blocks.repeat(12, axis=2).repeat(12, axis=3)
    accuracies = {}
    for augmentation in ("flip", "noise"):
        trajectories = [make_trajectory(frames, np.zeros(512))]
        objective = SimCLR(augmentation=augmentation, head="none")
        options = {"observations": space, "demonstrations": trajectories, "batch_size": 32}
        trainer, _ = train_and_get_metric(objective, n_batches=101, **options)
        encoder = Encoder(trainer.policy, "fp32")
        obs = th.tensor(frames[:64])
        original = th.nn.functional.normalize(encoder(obs))
        mirrored = th.nn.functional.normalize(encoder(obs.flip(3)))
        accuracies[augmentation] = (
            ((original @ mirrored.T).argmax(dim=1) == th.arange(64)).float().mean()
        )
    assert accuracies["flip"] > 0.8 > 0.5 > accuracies["noise"]


def compute_loss_on_embeddings(objective, contexts, targets):
    built_objective = make_trainer(IMAGE_SPACE, objectives=[objective]).objectives[0]
    views = iter([contexts, targets])
    obs = th.zeros(len(contexts), *IMAGE_SPACE.shape, dtype=th.uint8)
    sample = Sample(obs, None, {}, None, lambda _: next(views), None, lambda rows: rows, False)
    th.manual_seed(0)
    return built_objective.terms(sample)["loss"]


def test_contrastive_losses_match_reference_formulas():
    contexts, targets = th.randn(2, 6, 512, generator=th.Generator().manual_seed(0)) / 20
    expected = NTXentLoss(0.1)(th.cat([contexts, targets]), th.arange(6).repeat(2))
    th.testing.assert_close(
        compute_loss_on_embeddings(SimCLR(head="none"), contexts, targets), expected
    )

    logits = th.cosine_similarity(contexts[:, None], th.cat([targets, contexts]), dim=2) / 0.1
    logits[:, 6:].fill_diagonal_(-th.inf)
    expected = -logits.log_softmax(dim=1).diagonal().mean()
    th.testing.assert_close(compute_loss_on_embeddings(TemporalCPC(), contexts, targets), expected)

    th.manual_seed(0)
    latents = contexts + th.randn_like(contexts)
    log_densities = Independent(Normal(targets, 1), 1).log_prob(latents[:, None])
    log_ratios = Independent(Normal(contexts, 1), 1).log_prob(latents) - log_densities.diagonal()
    expected = (0.1 * log_ratios - log_densities.log_softmax(dim=1).diagonal()).mean()
    actual = compute_loss_on_embeddings(
        TemporalCPC(loss="ceb", augmentation=None), contexts, targets
    )
    th.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_update_averages_momentum_encoder_and_fills_queue():
    trainer = make_trainer(objectives=[TemporalCPC(momentum=0.75, queue_size=40)])
    objective = trainer.objectives[0]
    online_extractor = trainer.policy.features_extractor
    before = flatten_weights(online_extractor)
    queue = objective.queue.clone()
    assert th.equal(
        objective.target_encoder.extractor.standardize.mean, online_extractor.standardize.mean
    )
    trainer.train(n_batches=1, progress_bar=False)
    th.testing.assert_close(
        flatten_weights(objective.target_encoder),
        0.75 * before + 0.25 * flatten_weights(online_extractor),
    )
    assert th.equal(objective.queue[16:], queue[:24])
    assert (objective.queue[:16] >= 0).all()


class RecordingObjective(Objective):
    steps_ahead = 3
    recorded = ()

    def terms(self, sample):
        self.recorded += ((sample.obs, sample.later[3]),)
        return {"loss": sample.embeddings.mean()}


def test_future_observations_stay_within_episode():
    trajectories = [
        make_trajectory(np.tile(np.arange(start, end + 1.0)[:, None], 4), np.zeros(end - start))
        for start, end in [(0, 5), (100, 101), (200, 210)]
    ]
    trainer = make_trained_trainer(
        objectives=[RecordingObjective()],
        demonstrations=trajectories,
        minibatch_size=4,
        n_batches=1,
    )
    ((obs, later),) = trainer.objectives[0].recorded
    last = th.tensor([5, 101, 210])[(obs // 100).long()]
    assert th.equal(later, th.minimum(obs + 3, last))


def test_future_observations_share_augmentation_parameters():
    constant_frames = np.repeat(make_random_trajectories(IMAGE_SPACE)[0].obs[:1], 17, axis=0)
    options = {"demonstrations": [make_trajectory(constant_frames, np.zeros(16))], "max_shift": 2}
    trainer = make_trained_trainer(
        IMAGE_SPACE, objectives=[RecordingObjective()], augmentation=["rotate", "erase"], **options
    )
    obs, later = trainer.objectives[0].recorded[0]
    assert th.equal(obs, later)
    assert len(obs.unique(dim=0)) == 16


MIXED_ACTION_SPACE = spaces.Dict(
    {
        "stick": spaces.Box(0, 512, (2, 2)),
        "keys": spaces.MultiBinary(3),
        "weapon": spaces.Discrete(4, start=1),
        "menu": spaces.MultiDiscrete([2, 3]),
    }
)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Box(0, 255, (17, 23, 6), np.uint8), spaces.Box(-1, 1, (2,))),
        (
            spaces.Dict({"screen": IMAGE_SPACE, "speed": VECTOR_SPACE, "room": DISCRETE_SPACE}),
            MIXED_ACTION_SPACE,
        ),
        (spaces.Box(-1, 1, (2, 1, 16, 16)), spaces.MultiBinary((2, 2))),
    ],
)
def test_every_objective_trains_its_layers_in_any_space(observations, actions):
    objectives = [SimCLR(head="asymmetric"), *(cls() for cls in OBJECTIVE_CLASSES[1:])]
    trainer = make_trainer(
        observations, actions, objectives=objectives, batch_size=8, **OBJECTIVES_ONLY
    )
    modules = [trainer.policy.features_extractor, *trainer.objectives]
    before = [weight.clone() for module in modules for weight in module.parameters()]
    trainer.train(n_batches=2, progress_bar=False)
    after = [weight for module in modules for weight in module.parameters()]
    assert all(weight.isfinite().all() for weight in after)
    assert not any(map(th.equal, before, after))


@pytest.mark.parametrize("cls", OBJECTIVE_CLASSES)
def test_minibatch_update_matches_full_batch_update(cls):
    options = {"optimizer_cls": th.optim.SGD, "optimizer_kwargs": {"lr": 0.1}, "precision": "fp32"}
    options |= {"objectives": [cls()], "n_batches": 1}
    full_batch = make_trained_trainer(IMAGE_SPACE, minibatch_size=16, **options)
    accumulated = make_trained_trainer(IMAGE_SPACE, minibatch_size=4, **options)
    assert_same_weights(full_batch, accumulated, atol=2e-5)
    th.testing.assert_close(
        accumulated.objectives.state_dict(), full_batch.objectives.state_dict(), rtol=0, atol=2e-5
    )


def test_resume_matches_uninterrupted_run(tmp_path):
    def train_first_batches():
        objectives = [
            SimCLR(0.5, momentum=0.9, queue_size=20),
            *(cls() for cls in OBJECTIVE_CLASSES[1:]),
        ]
        options = {
            "extra_rollouts": extra_rollouts,
            "augmentation": ["blur", "color"],
            "batch_size": 4,
        }
        return make_trained_trainer(IMAGE_SPACE, objectives=objectives, n_batches=2, **options)

    extra_rollouts = make_random_trajectories(IMAGE_SPACE, lengths=[9])
    uninterrupted = train_first_batches()
    train_first_batches().save(tmp_path / "run")
    with pytest.raises(ValueError, match="extra_rollouts"):
        SCILBC.load(tmp_path / "run")
    options = {
        "extra_rollouts": extra_rollouts,
        "custom_logger": uninterrupted.logger,
        "device": "cpu",
    }
    resumed = SCILBC.load(
        tmp_path / "run", demonstrations=make_random_trajectories(IMAGE_SPACE), **options
    )
    for trainer in (uninterrupted, resumed):
        trainer.train(n_batches=2, progress_bar=False)
    assert_same_weights(uninterrupted, resumed)
    assert th.equal(flatten_weights(uninterrupted.objectives), flatten_weights(resumed.objectives))


def test_load_requires_callable_arguments_again(tmp_path):
    options = {"augmentation": th.flipud, "objectives": [SimCLR(augmentation=th.flipud)]}
    trainer = make_trained_trainer(IMAGE_SPACE, n_batches=1, **options)
    trainer.save(tmp_path / "run")
    with pytest.raises(ValueError, match=r"\['augmentation', 'objectives'\]"):
        SCILBC.load(tmp_path / "run")
    loaded = SCILBC.load(tmp_path / "run", device="cpu", **options)
    assert th.equal(flatten_weights(loaded.objectives), flatten_weights(trainer.objectives))


def test_objective_learns_from_extra_rollouts():
    stationary = [
        make_trajectory(np.repeat(t.obs[:1], 17, axis=0), np.ones(16)) for t in make_random_walks()
    ]
    trainer, _ = train_and_get_metric(
        InverseDynamics(), demonstrations=stationary, extra_rollouts=make_random_walks()
    )
    assert compute_inverse_dynamics_accuracy(trainer) > 0.8


@pytest.mark.parametrize("make_policy", [None, make_sb3_policy])
def test_pretraining_updates_encoder_but_not_action_head(make_policy):
    policy = None if make_policy is None else make_policy()
    trainer = make_trainer(objectives=[VAE()], policy=policy, **OBJECTIVES_ONLY)
    encoder = Encoder(trainer.policy, "fp32")
    head = trainer.policy.action_net
    encoder_before = flatten_weights(encoder)
    head_before = flatten_weights(head)
    trainer.train(n_batches=3, progress_bar=False)
    assert not th.equal(flatten_weights(encoder), encoder_before)
    assert th.equal(flatten_weights(head), head_before)
    net = SCILRewardNet(VECTOR_SPACE, DISCRETE_SPACE, trainer.policy.features_extractor)
    assert net.features_extractor is encoder.extractor


def test_log_has_each_objective_and_weighted_total():
    objectives = [TemporalCPC(0.5, steps_ahead=1), TemporalCPC(2), VAE(0)]
    row = get_log_rows(
        make_trained_trainer(objectives=objectives, supcon_weight=0, ent_weight=0, n_batches=1)
    )[0]
    total = (
        row["bc/neglogp"] + 0.5 * row["bc/temporal_cpc1_loss"] + 2 * row["bc/temporal_cpc2_loss"]
    )
    assert row["bc/loss"] == pytest.approx(total)
    assert row["bc/vae_error"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objectives": [VAE]}, "pass objects"),
        ({"objectives": [SupCon(DISCRETE_SPACE)]}, "supcon_weight"),
        ({"objectives": [SimCLR()]}, "needs images"),
        (
            {"objectives": [Dynamics()], "demonstrations": make_random_batches()},
            "later observations",
        ),
        ({"extra_rollouts": make_random_trajectories()}, "No objective"),
        (
            {"objectives": [VAE()], "extra_rollouts": make_random_trajectories(IMAGE_SPACE)},
            "has shape",
        ),
        (OBJECTIVES_ONLY, "nothing would train"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**options)
