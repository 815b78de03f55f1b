"""Train, predict, save, load and resume, for every pair of spaces, policy and objective."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces
from imitation.policies.base import RandomPolicy

from scil_imitation import (
    SCILAIRL,
    SCILBC,
    SCILGAIL,
    EnergyPolicy,
    SCILDAgger,
    SCILPolicy,
    load_policy,
    objectives,
    to_ppo,
)
from scil_imitation.space_utils.spaces import get_image_subspaces
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    flatten_weights,
    make_random_trajectories,
    make_trained_trainer,
    make_trainer,
    sample_space,
)
from tests.test_adversarial import make_noise_env
from tests.test_mixed_actions import GAMEPAD_SPACE

OBSERVATION_SPACES = {
    "vector": VECTOR_SPACE,
    "discrete": spaces.Discrete(5, start=2),
    "binary": spaces.MultiBinary(4),
    "image": spaces.Box(0, 255, (36, 40, 3), np.uint8),
    "dict": spaces.Dict({"screen": IMAGE_SPACE, "room": spaces.MultiDiscrete([2, 3])}),
}
ACTION_SPACES = {
    "discrete": DISCRETE_SPACE,
    "categorical": spaces.MultiDiscrete([2, 3], start=[-1, 4]),
    "binary": spaces.MultiBinary(3),
    "continuous": spaces.Box(-1, 1, (2,)),
    "mixed": GAMEPAD_SPACE,
}
POLICIES = [SCILPolicy, EnergyPolicy]
OBJECTIVES = ["SimCLR", "TemporalCPC", "VAE", "Dynamics", "InverseDynamics"]


def generate_cases():
    """Yield a Latin square: 25 cases that cover every combination of any two factors."""
    for (i, observation_name), (j, action_name) in itertools.product(
        enumerate(OBSERVATION_SPACES), enumerate(ACTION_SPACES)
    ):
        yield observation_name, action_name, OBJECTIVES[(i + j) % 5], POLICIES[(i + 2 * j) % 5 % 2]


@pytest.mark.parametrize(
    ("observation_name", "action_name", "objective", "policy"), list(generate_cases())
)
def test_bc_trains_predicts_saves_and_resumes(
    observation_name, action_name, objective, policy, tmp_path
):
    observations = OBSERVATION_SPACES[observation_name]
    actions = ACTION_SPACES[action_name]
    space_pair = (observations, actions)
    is_supported = objective != "SimCLR" or get_image_subspaces(observations)
    objective_list = [getattr(objectives, objective)()] if is_supported else []
    trainer = make_trained_trainer(
        *space_pair,
        policy=policy(*space_pair),
        objectives=objective_list,
        batch_size=4,
        n_batches=2,
    )
    trainer.save(tmp_path / "run")

    obs = sample_space(observations, 3)
    expected_actions = trainer.policy.predict(obs, deterministic=True)[0]
    assert all(action in actions for action in expected_actions)
    loaded_actions = load_policy(tmp_path / "run", "cpu").predict(obs, deterministic=True)[0]
    np.testing.assert_equal(list(loaded_actions), list(expected_actions))

    options = {
        "demonstrations": make_random_trajectories(*space_pair),
        "custom_logger": trainer.logger,
    }
    resumed = SCILBC.load(tmp_path / "run", device="cpu", **options)
    for instance in (trainer, resumed):
        instance.train(n_batches=2, progress_bar=False)
    assert_same_weights(trainer, resumed)


def list_array_action_cases():
    """Return each observation space once, with action spaces other than Dict and Tuple."""
    return list(
        zip(
            OBSERVATION_SPACES,
            ["continuous", "categorical", "binary", "discrete", "continuous"],
            strict=True,
        )
    )


@pytest.mark.parametrize(("observation_name", "action_name"), list_array_action_cases())
@pytest.mark.parametrize("cls", [SCILGAIL, SCILAIRL])
def test_adversarial_trainer_continues_from_bc_policy(cls, observation_name, action_name):
    observations = OBSERVATION_SPACES[observation_name]
    actions = ACTION_SPACES[action_name]
    space_pair = (observations, actions)
    bc_trainer = make_trained_trainer(*space_pair, n_batches=1)
    venv = make_noise_env(*space_pair)
    trainer = cls(
        demonstrations=make_random_trajectories(*space_pair),
        demo_batch_size=8,
        venv=venv,
        gen_algo=to_ppo(
            bc_trainer.policy, venv, warmup_steps=0, n_steps=8, batch_size=16, device="cpu"
        ),
        custom_logger=bc_trainer.logger,
    )
    before = [flatten_weights(module) for module in (trainer.policy, trainer.reward_train)]
    trainer.train(16)
    after = [flatten_weights(module) for module in (trainer.policy, trainer.reward_train)]
    assert all(0 < (new - old).norm() < np.inf for old, new in zip(before, after, strict=True))
    assert all(
        action in actions for action in trainer.policy.predict(sample_space(observations, 3))[0]
    )


@pytest.mark.parametrize(("observation_name", "action_name"), list_array_action_cases())
def test_dagger_round_updates_policy(observation_name, action_name, tmp_path):
    space_pair = OBSERVATION_SPACES[observation_name], ACTION_SPACES[action_name]
    bc_trainer = make_trainer(*space_pair, demonstrations=None, batch_size=4)
    before = flatten_weights(bc_trainer.policy)
    SCILDAgger(
        venv=make_noise_env(*space_pair),
        scratch_dir=tmp_path,
        expert_policy=RandomPolicy(*space_pair),
        bc_trainer=bc_trainer,
        rng=np.random.default_rng(0),
        custom_logger=bc_trainer.logger,
    ).train(1, rollout_round_min_timesteps=1, bc_train_kwargs={"n_batches": 2})
    assert 0 < (flatten_weights(bc_trainer.policy) - before).norm() < np.inf
