"""`FlowPolicy`: its state in `predict`, and its use with rollouts, training and files."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.data import rollout
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from benchmarks.rollouts import run_episodes
from scil_imitation import (
    SCILBC,
    FlowPolicy,
    embedding_quality,
    evaluate,
    generate_trajectories,
    load_policy,
    to_ppo,
)
from scil_imitation.networks import chunk_heads
from tests.helpers import (
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    make_random_trajectories,
    make_trainer,
    sample_space,
)

BOX = spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict(
    a=spaces.Discrete(3, start=-1), b=BOX, c=spaces.MultiBinary(2), d=spaces.MultiDiscrete([2, 4])
)
SIZES = {"n_obs_steps": 3, "chunk_size": 4, "n_action_steps": 3}


@pytest.fixture(autouse=True)
def _use_small_heads(monkeypatch):
    monkeypatch.setattr(chunk_heads, "_FLOW_WIDTH", 16)
    monkeypatch.setattr(chunk_heads, "_AUTOREGRESSIVE_WIDTH", 16)


def make_policy(observations=VECTOR_SPACE, actions=BOX, **options):
    th.manual_seed(0)
    return FlowPolicy(observations, actions, ortho_init=False, **SIZES | options)


def compute_expected_actions(policy, observations):
    """Return the deterministic actions of one episode, from `generate_chunk` in a plain loop."""
    actions = []
    for step in range(0, len(observations), policy.n_action_steps):
        indices = np.arange(step + 1 - policy.n_obs_steps, step + 1).clip(0)
        history = th.tensor(observations[indices])[None]
        chunk = policy.generate_chunk(history, th.zeros(1, policy.chunk_size, 2))[0]
        actions += chunk[: policy.n_action_steps].clamp(-1, 1).tolist()
    return np.array(actions[: len(observations)])


class RecordingEnv(gym.Env):
    """Episodes of `length` random observations, recorded with their actions."""

    observation_space = VECTOR_SPACE
    action_space = BOX

    def __init__(self, length):
        self.length = length
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        self.observations = sample_space(VECTOR_SPACE, self.length + 1, len(self.episodes))
        self.actions = []
        return self.observations[0], {}

    def step(self, action):
        self.actions.append(action)
        is_done = len(self.actions) == self.length
        if is_done:
            self.episodes.append((self.observations[:-1], self.actions))
        return self.observations[len(self.actions)], 0.0, is_done, False, {}


ROLLOUT_ARGUMENTS = (rollout.make_min_episodes(6), np.random.default_rng(0))
RUNNERS = {
    "evaluate": lambda policy, venv: evaluate(policy, venv, 6),
    "sb3": lambda policy, venv: evaluate_policy(policy, venv, 6, deterministic=False),
    "imitation": lambda *args: rollout.generate_trajectories(*args, *ROLLOUT_ARGUMENTS),
    "generate_trajectories": lambda *args: generate_trajectories(*args, *ROLLOUT_ARGUMENTS),
    "benchmarks": lambda policy, venv: run_episodes(policy, venv, 6),
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_rollouts_keep_a_history_and_a_queue_for_each_environment(runner):
    policy = make_policy(action_temperature=0)
    envs = [RecordingEnv(length) for length in (5, 4, 7)]
    RUNNERS[runner](policy, VecMonitor(DummyVecEnv([lambda env=env: env for env in envs])))
    assert len(envs[1].episodes) >= 2
    for env in envs:
        for observations, actions in env.episodes[:2]:
            expected = compute_expected_actions(policy, observations)
            np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_predict_leaves_its_state_unchanged_and_accepts_single_observations():
    policy = make_policy()
    observations = sample_space(VECTOR_SPACE, 7)
    state = None
    for observation, expected in zip(
        observations, compute_expected_actions(policy, observations), strict=True
    ):
        original_state = copy.deepcopy(state)
        action, next_state = policy.predict(observation, state, deterministic=True)
        np.testing.assert_equal(state, original_state)
        np.testing.assert_allclose(action, expected, atol=1e-5)
        state = next_state
    action, _ = policy.predict(observations[0], state, episode_start=True, deterministic=True)
    np.testing.assert_array_equal(action, policy.predict(observations[0], deterministic=True)[0])


def test_predict_rejects_the_state_of_other_environments():
    policy = make_policy()
    observations = sample_space(VECTOR_SPACE, 3)
    _, state = policy.predict(observations)
    with pytest.raises(ValueError, match="state has arrays of shapes"):
        policy.predict(observations[:2], state)
    with pytest.raises(ValueError, match="episode_start has 2 values for 3"):
        policy.predict(observations, state, np.zeros(2, bool))


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (VECTOR_SPACE, spaces.Box(-1, 1, (2, 3))),
        (IMAGE_SPACE, spaces.Discrete(3, start=5)),
        (spaces.Discrete(4, start=2), spaces.MultiBinary(3)),
        (spaces.Dict(image=IMAGE_SPACE, vector=VECTOR_SPACE, mode=spaces.Discrete(2)), MIXED),
    ],
    ids=["vector", "image", "discrete", "dict"],
)
def test_trained_policy_returns_valid_actions_and_survives_saving(observations, actions, tmp_path):
    policy = make_policy(observations, actions, action_temperature=0.5)
    trainer = make_trainer(observations, actions, policy=policy, minibatch_size=8, validation=0.4)
    trainer.train(n_batches=2, progress_bar=False)
    assert np.isfinite(trainer.history[-1]["validation_loss"])
    policy.save(tmp_path / "policy")
    loaded = load_policy(tmp_path / "policy", "cpu")
    observations.seed(0)
    episode = [observations.sample() for _ in range(5)]
    results = []
    for candidate in (policy, loaded):
        th.manual_seed(1)
        state = None
        for observation in episode:
            action, state = candidate.predict(observation, state)
            assert action in actions
            results.append(action)
    np.testing.assert_equal(results[:5], results[5:])


def test_resume_matches_uninterrupted_run(tmp_path):
    demonstrations = make_random_trajectories(VECTOR_SPACE, MIXED)
    trainer = make_trainer(actions=MIXED, policy=make_policy(actions=MIXED))
    updates = iter(range(4))
    trainer.train(
        n_batches=4,
        progress_bar=False,
        on_batch_end=lambda: next(updates) == 1 and trainer.save(tmp_path / "trainer"),
    )
    resumed = SCILBC.load(tmp_path / "trainer", demonstrations=demonstrations, device="cpu")
    resumed.resume(on_batch_end=lambda: None)
    assert_same_weights(trainer, resumed)


def test_minibatches_and_supcon_train_the_extractor():
    policy = make_policy()
    initial = copy.deepcopy(policy.state_dict())
    trainer = make_trainer(actions=BOX, policy=policy, minibatch_size=4, prediction_weight=0)
    trainer.train(n_batches=1, progress_bar=False)
    name = "features_extractor.mlp.0.weight"
    assert (policy.state_dict()[name] - initial[name]).abs().max() > 1e-5
    quality = embedding_quality(policy, make_random_trajectories(VECTOR_SPACE, BOX))
    assert quality["effective_rank"] > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_obs_steps": 0}, "n_obs_steps=0"),
        ({"chunk_size": 2.5}, "chunk_size=2.5"),
        ({"n_action_steps": 5}, "n_action_steps=5 exceeds chunk_size=4"),
        ({"use_sde": True}, "use_sde=True"),
    ],
)
def test_init_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        make_policy(**options)


def test_uses_that_need_a_likelihood_are_refused():
    policy = make_policy()
    with pytest.raises(ValueError, match=r"exact likelihoods.*FlowPolicy"):
        to_ppo(policy, RecordingEnv(3))
    with pytest.raises(ValueError, match="FlowPolicy has no action distribution"):
        policy.evaluate_actions(th.zeros(1, 4), th.zeros(1, 2))
    with pytest.raises(ValueError, match=r"squared_error.*FlowPolicy"):
        make_trainer(actions=BOX, policy=policy, prediction_loss="squared_error")
