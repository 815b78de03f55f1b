"""Scripts written for imitation's BC, with the class name changed, on real CartPole."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.algorithms import dagger
from imitation.algorithms.bc import BC
from imitation.data import rollout
from imitation.data.wrappers import RolloutInfoWrapper
from imitation.policies.base import NonTrainablePolicy
from imitation.util.util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from scil_imitation import SCILBC
from tests.helpers import (
    VECTOR_SPACE,
    get_log_rows,
    make_random_trajectories,
    make_trainer,
    make_trajectory,
)


class CartPoleExpert(NonTrainablePolicy):
    def _choose_action(self, obs):
        return int(obs @ [0.1, 0.5, 10, 2] > 0)


@pytest.fixture
def venv():
    wrappers = [lambda env, _: RolloutInfoWrapper(env)]
    return make_vec_env("CartPole-v1", rng=np.random.default_rng(0), post_wrappers=wrappers)


def test_scilbc_return_is_at_least_bc_return(venv):
    space_pair = venv.observation_space, venv.action_space
    sample_until = rollout.make_min_episodes(1)
    trajectories = rollout.rollout(
        CartPoleExpert(*space_pair), venv, sample_until, rng=np.random.default_rng(0)
    )
    mean_returns = {}
    for cls in (BC, SCILBC):
        trainer = make_trainer(
            *space_pair, cls, demonstrations=rollout.flatten_trajectories(trajectories)
        )
        trainer.train(n_epochs=1, log_rollouts_venv=venv)
        assert get_log_rows(trainer)[0]["rollout/return_mean"] < 100
        mean_returns[cls] = evaluate_policy(trainer.policy, venv, 8, deterministic=False)[0]
    assert mean_returns[SCILBC] >= max(mean_returns[BC], 450)


@pytest.mark.parametrize("minibatch_size", [32, 8])
def test_dagger_learns_and_keeps_first_round_statistics(venv, tmp_path, minibatch_size):
    space_pair = venv.observation_space, venv.action_space
    bc_trainer = make_trainer(
        *space_pair, demonstrations=None, batch_size=32, minibatch_size=minibatch_size
    )
    trainer = dagger.SimpleDAggerTrainer(
        venv=venv,
        scratch_dir=tmp_path,
        expert_policy=CartPoleExpert(*space_pair),
        bc_trainer=bc_trainer,
        rng=np.random.default_rng(0),
        custom_logger=bc_trainer.logger,
    )
    means = []
    for _ in range(2):
        settings = {"n_epochs": 1, "log_rollouts_venv": None}
        trainer.train(1, rollout_round_min_episodes=1, bc_train_kwargs=settings)
        means.append(bc_trainer.policy.features_extractor.standardize.mean.clone())
    assert trainer.round_num == 2
    assert means[0].any()
    assert th.equal(*means)
    assert evaluate_policy(trainer.policy, venv, 8)[0] > 400

    checkpoint, _ = trainer.save_trainer()
    restored = th.load(checkpoint, weights_only=False).bc_trainer
    restored.train(n_batches=1)
    assert not th.equal(restored.policy.action_net.weight, bc_trainer.policy.action_net.weight)


def test_set_demonstrations_keeps_first_bins():
    actions = spaces.Box(-np.inf, np.inf, (1,))
    (episode,) = make_random_trajectories(lengths=[16])
    first = [make_trajectory(episode.obs, np.linspace(0, 4, 16))]
    trainer = make_trainer(VECTOR_SPACE, actions, demonstrations=first)
    trainer.set_demonstrations([make_trajectory(episode.obs, np.linspace(-90, 90, 16))])
    assert trainer.supcon.discretizer(np.arange(5.0)[:, None]).tolist() == [0, 1, 2, 3, 4]
