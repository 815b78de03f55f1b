"""Invalid arguments and demonstrations raise a ValueError that names the cause."""

import numpy as np
import pytest
from gymnasium import spaces

from scil_imitation import SCILBC, SCILPolicy
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    make_random_batches,
    make_random_trajectories,
    make_sb3_policy,
    make_trainer,
    make_trajectory,
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"supcon_weight": -1}, "supcon_weight=-1"),
        ({"supcon_weight": float("nan")}, "supcon_weight=nan"),
        ({"temperature": 0}, "temperature=0"),
        ({"n_bins": 0}, "n_bins=0"),
        ({"precision": "fp16"}, "precision='fp16'"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"minibatch_size": 5}, "not a multiple of minibatch_size=5"),
        ({"policy": "MlpPolicy"}, "not an ActorCriticPolicy"),
        ({"policy": make_sb3_policy(actions=spaces.Discrete(4))}, r"Discrete\(4\)"),
        ({"actions": spaces.Text(4), "demonstrations": None}, "action space Text"),
        ({"observations": spaces.Text(4), "demonstrations": None}, "observation space Text"),
        ({"demonstrations": []}, "no demonstrations"),
        ({"demonstrations": "rollouts.npz"}, "load_demonstrations"),
        ({"demonstrations": [(np.zeros(4), 0)]}, "item with tuple"),
        ({"demonstrations": make_random_batches(size=10)}, "has 10 steps"),
        ({"demonstrations": make_random_trajectories(spaces.Box(0, 1, (5,)))}, r"shape \(5,\)"),
        (
            {"demonstrations": make_random_trajectories(spaces.Dict({"x": VECTOR_SPACE}))},
            r"keys \['x'\]",
        ),
        (
            {
                "demonstrations": make_random_trajectories()
                + make_random_trajectories(DISCRETE_SPACE)
            },
            "Episode 2",
        ),
    ],
)
def test_init_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**options)


def test_init_rejects_integer_rng():
    with pytest.raises(ValueError, match="rng=0"):
        SCILBC(observation_space=VECTOR_SPACE, action_space=DISCRETE_SPACE, rng=0)


@pytest.mark.parametrize(
    ("observations", "actions", "field", "value"),
    [
        (VECTOR_SPACE, spaces.Box(-1, 1, (2,)), "acts", np.nan),
        (VECTOR_SPACE, DISCRETE_SPACE, "acts", 3),
        (VECTOR_SPACE, DISCRETE_SPACE, "acts", -1),
        (VECTOR_SPACE, DISCRETE_SPACE, "acts", 0.5),
        (VECTOR_SPACE, DISCRETE_SPACE, "acts", np.nan),
        (VECTOR_SPACE, spaces.MultiBinary(2), "acts", 2),
        (VECTOR_SPACE, DISCRETE_SPACE, "obs", np.inf),
        (DISCRETE_SPACE, DISCRETE_SPACE, "obs", 7),
        (IMAGE_SPACE, DISCRETE_SPACE, "obs", 0.5),
    ],
)
@pytest.mark.parametrize("source_type", ["trajectories", "batches"])
def test_invalid_value_error_names_step(observations, actions, field, value, source_type):
    batches = make_random_batches(observations, actions)
    batches[2][field] = batches[2][field].astype(float)
    batches[2][field][5] = value
    episodes = [
        make_trajectory(np.concatenate([batch["obs"], batch["obs"][:1]]), batch["acts"])
        for batch in batches
    ]
    with pytest.raises(ValueError, match=f"step 37 holds {float(value)}"):
        make_trainer(
            observations, actions, demonstrations=batches if source_type == "batches" else episodes
        )


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"demonstrations": None}, {"n_epochs": 1}, "no demonstrations"),
        ({}, {}, "exactly one"),
        ({}, {"n_epochs": 1, "n_batches": 1}, "exactly one"),
        ({}, {"n_epochs": 1.5}, "n_epochs=1.5"),
        ({}, {"n_batches": 1, "log_interval": 0}, "log_interval=0"),
        ({"demonstrations": iter(make_random_batches())}, {"n_epochs": 2}, "only once"),
    ],
)
def test_train_rejects_invalid_arguments(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**options).train(**arguments)


def test_policy_rejects_unknown_or_oversized_network():
    with pytest.raises(ValueError, match="network='resnet'"):
        SCILPolicy(IMAGE_SPACE, DISCRETE_SPACE, network="resnet")
    with pytest.raises(ValueError, match="too small"):
        SCILPolicy(spaces.Box(0, 255, (3, 20, 20), np.uint8), DISCRETE_SPACE, network="nature")
