"""The losses for continuous actions: likelihood, squared error and InfoNCE."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO

from scil_imitation import Demonstrations, EnergyPolicy, SCILPolicy
from tests.helpers import (
    IMAGE_SPACE,
    VECTOR_SPACE,
    get_log_rows,
    make_random_batches,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
    sample_space,
)

BOX_SPACE = spaces.Box(-1, 1, (2,))


def train_on_arrays(obs, acts, space=BOX_SPACE, cls=SCILPolicy, **options):
    demonstrations = Demonstrations.from_arrays(obs, acts)
    policy = cls(VECTOR_SPACE, space)
    return make_trained_trainer(
        VECTOR_SPACE, space, policy=policy, demonstrations=demonstrations, batch_size=32, **options
    )


def test_energy_policy_fits_bimodal_actions_that_gaussian_averages():
    rng = np.random.default_rng(0)
    obs = sample_space(VECTOR_SPACE, 1000)
    modes = rng.choice([-0.7, 0.7], 1000, p=[0.3, 0.7])
    acts = np.column_stack([modes, obs[:, 0] / 2]) + rng.normal(0, 0.03, (1000, 2))
    gaussian_policy = train_on_arrays(obs, acts, cls=SCILPolicy, n_batches=500).policy
    energy_policy = train_on_arrays(obs, acts, cls=EnergyPolicy, n_batches=500).policy
    test_obs = sample_space(VECTOR_SPACE, 300, seed=1)
    assert np.median(abs(gaussian_policy.predict(test_obs, deterministic=True)[0][:, 0])) < 0.4
    best, _ = energy_policy.predict(test_obs, deterministic=True)
    sampled, _ = energy_policy.predict(test_obs, deterministic=False)
    assert np.quantile(abs(abs(best[:, 0]) - 0.7), 0.95) < 0.1
    assert np.median(abs(best[:, 1] - test_obs[:, 0] / 2)) < 0.05
    assert np.quantile(abs(abs(sampled[:, 0]) - 0.7), 0.9) < 0.3
    assert (sampled[:, 0] > 0).mean() == pytest.approx(0.7, abs=0.15)


def test_energy_policy_fits_high_dimensional_actions():
    obs = sample_space(VECTOR_SPACE, 1200)
    weights = np.random.default_rng(0).normal(0, 0.3, (4, 17))
    acts = np.tanh(obs @ weights)
    space = spaces.Box(-1, 1, (17,))
    policy = train_on_arrays(obs[:1000], acts[:1000], space, EnergyPolicy, n_batches=300).policy
    errors = policy.predict(obs[1000:], deterministic=True)[0] - acts[1000:]
    assert np.square(errors).mean() < 0.2 * acts.var(axis=0).mean()


def test_energy_mode_encodes_once_and_is_independent_of_batch():
    policy = make_trained_trainer(
        IMAGE_SPACE, BOX_SPACE, policy=EnergyPolicy(IMAGE_SPACE, BOX_SPACE)
    ).policy
    obs = sample_space(IMAGE_SPACE, 3)
    batch_sizes = []
    policy.features_extractor.register_forward_hook(lambda *args: batch_sizes.append(len(args[2])))
    state = th.get_rng_state()
    batch_actions = policy.predict(obs, deterministic=True)[0]
    assert batch_sizes == [3]
    assert th.equal(state, th.get_rng_state())
    np.testing.assert_allclose(
        policy.predict(obs[2], deterministic=True)[0], batch_actions[2], atol=0.02
    )


@pytest.mark.parametrize(
    "options", [{}, {"prediction_loss": "squared_error"}, {"cls": EnergyPolicy}], ids=str
)
def test_training_is_invariant_to_action_scale(options):
    obs = sample_space(VECTOR_SPACE, 64)
    acts = sample_space(BOX_SPACE, 64, seed=1)
    predictions = []
    for scale, shift in [(1, 0), (np.float32([256, 0.001]), np.float32([256, 0]))]:
        th.manual_seed(0)
        space = spaces.Box(BOX_SPACE.low * scale + shift, BOX_SPACE.high * scale + shift)
        policy = train_on_arrays(obs, acts * scale + shift, space, n_batches=10, **options).policy
        predictions.append((policy.predict(obs, deterministic=True)[0] - shift) / scale)
    assert predictions[0].std() > 0.01
    assert np.median(abs(predictions[0] - predictions[1])) < 1e-3


@pytest.mark.parametrize("cls", [SCILPolicy, EnergyPolicy])
def test_constant_dimension_is_sampled_near_its_value(cls):
    obs = sample_space(VECTOR_SPACE, 64)
    policy = train_on_arrays(obs, obs[:, :2] * [1, 0], cls=cls, n_batches=20).policy
    assert abs(policy.predict(obs)[0][:, 1]).max() < 0.05


def test_squared_error_update_matches_mse_regression():
    policy = make_sb3_policy(actions=BOX_SPACE, log_std_init=-1)
    batches = make_random_batches(actions=BOX_SPACE)
    reference = copy.deepcopy(policy)
    options = {"optimizer_cls": th.optim.SGD, "optimizer_kwargs": {"lr": 0.1}, "supcon_weight": 0}
    options |= {"prediction_loss": "squared_error", "demonstrations": batches, "n_batches": 1}
    trainer = make_trained_trainer(VECTOR_SPACE, BOX_SPACE, policy=policy, **options)
    obs = th.tensor(batches[0]["obs"])
    acts = th.tensor(batches[0]["acts"])
    loss = 2 * th.nn.functional.mse_loss(reference(obs, deterministic=True)[0], acts)
    loss.backward()
    th.optim.SGD(reference.parameters(), lr=0.1).step()
    for name in ("mlp_extractor", "action_net"):
        th.testing.assert_close(
            getattr(policy, name).state_dict(), getattr(reference, name).state_dict()
        )
    assert get_log_rows(trainer)[0]["bc/squared_error"] == pytest.approx(loss.item())


def test_squared_error_fits_standard_deviation_of_residuals():
    obs = sample_space(VECTOR_SPACE, 2000)
    acts = obs[:, :2] / 2 + np.random.default_rng(0).normal(0, 0.2, (2000, 2))
    policy = train_on_arrays(obs, acts, prediction_loss="squared_error", n_batches=900).policy
    assert (policy.predict(obs)[0] - obs[:, :2] / 2).std() == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize(
    ("policy", "name", "message"),
    [
        (SCILPolicy(VECTOR_SPACE, BOX_SPACE), "mse", "prediction_loss='mse'"),
        (EnergyPolicy(VECTOR_SPACE, BOX_SPACE), "squared_error", "EnergyPolicy"),
        (SCILPolicy(VECTOR_SPACE, spaces.Discrete(3)), "squared_error", "continuous dimensions"),
        (make_sb3_policy(actions=BOX_SPACE, use_sde=True), "squared_error", "diagonal Gaussian"),
    ],
)
def test_unsupported_prediction_loss_is_rejected(policy, name, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(VECTOR_SPACE, policy.action_space, policy=policy, prediction_loss=name)


@pytest.mark.parametrize("use_sde", [False, True])
def test_ppo_updates_every_parameter_of_gaussian_policy(use_sde):
    agent = PPO(SCILPolicy, "Pendulum-v1", n_steps=64, use_sde=use_sde, device="cpu")
    initial_parameters = copy.deepcopy(dict(agent.policy.named_parameters()))
    agent.learn(64)
    for name, parameter in agent.policy.named_parameters():
        assert not th.equal(parameter, initial_parameters[name]), name
