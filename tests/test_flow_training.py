"""What `FlowPolicy` learns: multimodal chunks, the rates of discrete actions, and velocities."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.envs import IdentityEnvBox
from stable_baselines3.common.vec_env import DummyVecEnv

from scil_imitation import Demonstrations, FlowPolicy, SCILDAgger
from scil_imitation.networks import chunk_heads
from tests.helpers import make_trainer

SCALAR_SPACE = spaces.Box(-np.inf, np.inf, (1,))


@pytest.fixture(autouse=True)
def _use_small_heads(monkeypatch):
    monkeypatch.setattr(chunk_heads, "_FLOW_WIDTH", 32)
    monkeypatch.setattr(chunk_heads, "_FLOW_BLOCK_COUNT", 2)
    monkeypatch.setattr(chunk_heads, "_AUTOREGRESSIVE_WIDTH", 16)


def make_flow_trainer(observation_space, action_space, demonstrations, chunk_size=2, **options):
    th.manual_seed(0)
    policy = FlowPolicy(
        observation_space,
        action_space,
        chunk_size=chunk_size,
        n_action_steps=chunk_size,
        features_extractor_kwargs={"features_dim": 8},
        **options,
    )
    return make_trainer(
        observation_space,
        action_space,
        demonstrations=demonstrations,
        policy=policy,
        batch_size=128,
        supcon_weight=0,
        optimizer_kwargs={"lr": 1e-2},
    )


def test_samples_have_the_modes_and_rates_of_the_demonstrations():
    # Each episode keeps a direction, a button that matches it, and an independent rare category.
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-2, 2, (1,)), spaces.Discrete(3, start=4)])
    episodes = np.arange(100).repeat(2)
    is_right = episodes % 2
    rows = np.stack([is_right, 2.0 * is_right - 1, np.where(episodes < 20, 6, 4)], axis=1)
    demonstrations = Demonstrations.from_arrays(np.zeros((200, 1)), rows, np.arange(2, 201, 2))
    trainer = make_flow_trainer(SCALAR_SPACE, space, demonstrations)
    trainer.train(n_batches=200, lr_schedule="cosine", progress_bar=False)
    history = th.zeros(2000, 2, 1)
    noise = th.randn(2000, 2, 3)
    chunks = trainer.policy.generate_chunk(history, noise).detach().numpy()
    buttons, directions, categories = chunks.transpose(2, 0, 1)
    assert np.mean(np.abs(np.abs(directions) - 1) < 0.25) > 0.9
    assert np.mean(directions > 0) == pytest.approx(0.5, abs=0.15)
    assert np.mean(buttons == (directions[:, :1] > 0)) > 0.95
    assert np.mean(categories == 6) == pytest.approx(0.2, abs=0.04)
    assert np.mean(categories[:, 0] == categories[:, 1]) > 0.97
    trainer.policy.action_temperature = 0
    modes = trainer.policy.generate_chunk(history, noise)
    th.testing.assert_close(modes, modes[:1].expand_as(modes))
    assert (modes[..., 2] == 4).all()


def test_linear_baseline_extrapolates_the_velocity_in_the_history():
    # Each action is the position plus 10 times the last displacement.
    rng = np.random.default_rng(0)
    positions = 300 + rng.normal(size=(100, 10)).cumsum(axis=1) + rng.normal(0, 20, (100, 1))
    actions = positions + 10 * np.diff(positions, prepend=positions[:, :1])
    demonstrations = Demonstrations.from_arrays(
        positions.reshape(-1, 1), actions.reshape(-1, 1), np.arange(10, 1001, 10)
    )
    policy = make_flow_trainer(SCALAR_SPACE, SCALAR_SPACE, demonstrations, chunk_size=1).policy
    first, state = policy.predict([310.0], deterministic=True)
    second, _ = policy.predict([312.0], state, deterministic=True)
    np.testing.assert_allclose([first, second], [[310], [332]], atol=1)


def test_dagger_needs_single_steps(tmp_path):
    venv = DummyVecEnv([lambda: IdentityEnvBox(ep_length=70)])
    env_spaces = (venv.observation_space, venv.action_space)

    def make_dagger(**options):
        return SCILDAgger(
            venv=venv,
            scratch_dir=tmp_path,
            expert_policy=make_flow_trainer(*env_spaces, None).policy,
            rng=np.random.default_rng(0),
            bc_trainer=make_flow_trainer(*env_spaces, None, **options),
        )

    with pytest.raises(ValueError, match="FlowPolicy with n_obs_steps=2 and chunk_size=2"):
        make_dagger()
    dagger = make_dagger(n_obs_steps=1, chunk_size=1)
    arguments = {"n_batches": 1, "progress_bar": False, "log_rollouts_venv": None}
    dagger.train(
        200, rollout_round_min_episodes=2, rollout_round_min_timesteps=1, bc_train_kwargs=arguments
    )
    assert dagger.round_num == 2
