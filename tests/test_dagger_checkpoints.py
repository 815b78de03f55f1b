"""`SCILDAgger` with Dict observations, and its checkpoints without pickles."""

import functools
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.algorithms import dagger
from imitation.data import rollout
from imitation.policies.base import NonTrainablePolicy
from stable_baselines3.common.vec_env import DummyVecEnv

from scil_imitation import SCILBC, SCILDAgger, load_demonstrations, objectives
from tests.helpers import assert_same_weights, make_sb3_policy, make_trainer

EPISODE_LENGTH = 8
VECTOR_SPACE = spaces.Box(-1, 1, (3,))
DICT_SPACE = spaces.Dict(
    screen=spaces.Box(0, 255, (1, 8, 8), np.uint8), state=VECTOR_SPACE, weapon=spaces.Discrete(3)
)
ACTION_SPACE = spaces.Discrete(2)
BC_TRAIN_KWARGS = {"n_batches": 2, "log_rollouts_venv": None, "progress_bar": False}


class RandomObservationEnv(gym.Env):
    action_space = ACTION_SPACE

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def reset(self, *, seed=None, options=None):
        self._step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self._step_count += 1
        return self.observation_space.sample(), 0.0, self._step_count == EPISODE_LENGTH, False, {}


class SignExpert(NonTrainablePolicy):
    def _choose_action(self, obs):
        return int((obs["state"] if isinstance(obs, dict) else obs)[0] > 0)


def make_environment_arguments(space, env_count=1):
    venv = DummyVecEnv([lambda: RandomObservationEnv(space)] * env_count)
    return {"venv": venv, "expert_policy": SignExpert(space, ACTION_SPACE)}


def make_dagger(scratch_dir, space=VECTOR_SPACE, env_count=1, bc_arguments=None, **arguments):
    bc_trainer = make_trainer(
        space, ACTION_SPACE, demonstrations=None, batch_size=4, **bc_arguments or {}
    )
    return SCILDAgger(
        scratch_dir=scratch_dir,
        bc_trainer=bc_trainer,
        custom_logger=bc_trainer.logger,
        **{"rng": np.random.default_rng(0), "beta_schedule": dagger.LinearBetaSchedule(2)}
        | make_environment_arguments(space, env_count)
        | arguments,
    )


def load_dagger(path, space=VECTOR_SPACE, **arguments):
    return SCILDAgger.load(path, device="cpu", **make_environment_arguments(space), **arguments)


def train_round(trainer, **bc_train_kwargs):
    th.manual_seed(trainer.round_num)
    trainer.venv.observation_space.seed(trainer.round_num)
    trainer.train(
        1,
        rollout_round_min_episodes=1,
        rollout_round_min_timesteps=1,
        bc_train_kwargs=BC_TRAIN_KWARGS | bc_train_kwargs,
    )


def test_dict_observations_are_recorded_with_the_expert_actions(tmp_path):
    arguments = make_environment_arguments(DICT_SPACE)
    initial_episodes = rollout.generate_trajectories(
        arguments["expert_policy"],
        arguments["venv"],
        rollout.make_min_episodes(1),
        np.random.default_rng(0),
    )
    trainer = make_dagger(tmp_path, DICT_SPACE, env_count=2, expert_trajs=initial_episodes)
    for _ in range(3):
        train_round(trainer)
    demonstrations = load_demonstrations(tmp_path / "demos")
    assert len(demonstrations) == (1 + 3 * 2) * EPISODE_LENGTH
    states = demonstrations.observations(range(len(demonstrations)))["state"]
    np.testing.assert_array_equal(demonstrations.actions, states[:, 0] > 0)
    assert trainer.bc_trainer.history[-1]["updates"] == 5


@pytest.mark.parametrize("space", [VECTOR_SPACE, DICT_SPACE], ids=["vectors", "dicts"])
def test_load_matches_an_uninterrupted_run_without_the_scratch_dir(space, tmp_path):
    bc_arguments = {"objectives": [objectives.InverseDynamics()], "average_weights": True}
    trainer = make_dagger(tmp_path / "scratch", space, bc_arguments=bc_arguments)
    train_round(trainer)
    train_round(trainer)
    trainer.save(tmp_path / "checkpoint")
    train_round(trainer, n_batches=6)
    shutil.rmtree(tmp_path / "scratch")
    loaded = load_dagger(tmp_path / "checkpoint", space)
    assert (loaded.round_num, loaded.beta_schedule(1)) == (2, 0.5)
    train_round(loaded, n_batches=6)
    assert_same_weights(loaded, trainer)
    assert loaded.rng.random() == trainer.rng.random()


def test_load_keeps_and_ignores_episodes_that_followed_the_checkpoint(tmp_path):
    trainer = make_dagger(tmp_path)
    train_round(trainer)
    checkpoint_path, policy_path = trainer.save_trainer()
    assert (checkpoint_path.name, policy_path.name) == ("checkpoint-001.pt", "policy-001.pt")
    train_round(trainer)
    loaded = load_dagger(tmp_path)
    train_round(loaded)
    assert_same_weights(loaded, trainer)
    assert len(list((tmp_path / "demos" / "round-001").iterdir())) == 2
    with pytest.raises(ValueError, match="pass the scratch_dir of save_trainer"):
        load_dagger(checkpoint_path)


def test_save_includes_episodes_that_are_not_yet_trained_on(tmp_path):
    trainer = make_dagger(tmp_path / "scratch")
    train_round(trainer)
    collector = trainer.create_trajectory_collector()
    collector.reset()
    for _ in range(EPISODE_LENGTH):
        collector.step(np.array([1]))
    trainer.save(tmp_path / "checkpoint")
    loaded = load_dagger(tmp_path / "checkpoint")
    assert loaded.extend_and_update(BC_TRAIN_KWARGS) == trainer.extend_and_update(BC_TRAIN_KWARGS)
    assert_same_weights(loaded, trainer)


def test_resume_finishes_a_round_and_leaves_the_checkpoint_unchanged(tmp_path):
    path = tmp_path / "checkpoint"
    trainer = make_dagger(tmp_path / "scratch")

    def save_once():
        if not path.exists():
            trainer.save(path)

    train_round(trainer, checkpoint_path=tmp_path / "bc", on_batch_end=save_once)
    content = path.read_bytes()
    loaded = load_dagger(path)
    loaded.bc_trainer.resume()
    assert_same_weights(loaded, trainer)
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_load_restores_the_rng_before_the_first_round(name, tmp_path):
    trainer = make_dagger(tmp_path, rng=np.random.Generator(getattr(np.random, name)(3)))
    trainer.bc_trainer.rng = trainer.rng
    trainer.save(tmp_path / "checkpoint")
    loaded = load_dagger(tmp_path / "checkpoint")
    assert loaded.bc_trainer.rng is loaded.rng
    assert loaded.rng.bytes(64) == trainer.rng.bytes(64)


def test_load_requires_what_the_file_cannot_hold(tmp_path):
    class CustomBC(SCILBC):
        pass

    path = tmp_path / "checkpoint"
    make_dagger(tmp_path, bc_arguments={"cls": CustomBC}, beta_schedule=lambda _: 0.3).save(path)
    with pytest.raises(ValueError, match="pass beta_schedule"):
        load_dagger(path)
    with pytest.raises(ValueError, match="bc_trainer_cls"):
        load_dagger(path, beta_schedule=lambda _: 0.3)
    loaded = load_dagger(path, beta_schedule=lambda _: 0.3, bc_trainer_cls=CustomBC)
    assert isinstance(loaded.bc_trainer, CustomBC)
    assert loaded.create_trajectory_collector().beta == 0.3


def test_save_trainer_pickles_a_policy_that_save_rejects(tmp_path):
    policy = make_sb3_policy(
        VECTOR_SPACE, ACTION_SPACE, activation_fn=functools.partial(th.nn.ELU, 0.5)
    )
    with pytest.warns(UserWarning, match="cannot open this checkpoint"):
        paths = make_dagger(tmp_path, bc_arguments={"policy": policy}).save_trainer()
    assert all(path.is_file() for path in paths)


def test_second_run_with_the_same_rng_does_not_overwrite_episodes(tmp_path):
    train_round(make_dagger(tmp_path))
    with pytest.raises(ValueError, match="pass an empty scratch_dir"):
        train_round(make_dagger(tmp_path))


def test_load_rejects_a_directory_without_a_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="is a directory without"):
        load_dagger(tmp_path)
