"""Every supported space trains, predicts members of the space, and can be saved and loaded."""

import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.data import types
from stable_baselines3.common.policies import ActorCriticCnnPolicy

from scil_imitation import Demonstrations, SCILPolicy, load_policy, save_policy
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    make_random_trajectories,
    make_sb3_policy,
    make_trained_trainer,
    make_trajectory,
    sample_space,
)


def make_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


OBSERVATIONS = {
    "vector": VECTOR_SPACE,
    "float64": spaces.Box(-np.inf, np.inf, (3,), np.float64),
    "matrix": spaces.Box(0, 9, (3, 5), np.int64),
    "ram": make_image_space(128),
    "discrete": spaces.Discrete(5, start=-2),
    "multi-discrete": spaces.MultiDiscrete([3, 4], start=[1, -1]),
    "multi-binary": spaces.MultiBinary(6),
    "channels first": IMAGE_SPACE,
    "channels last": make_image_space(36, 44, 3),
    "no channels": make_image_space(40, 40),
    "stack": make_image_space(4, 36, 36),
    "colour stack": make_image_space(2, 36, 36, 3),
    "small image": make_image_space(16, 20, 3),
    "float image": spaces.Box(0, 1, (3, 36, 36)),
    "dict": spaces.Dict(
        {"image": make_image_space(36, 44, 3), "keys": VECTOR_SPACE, "level": DISCRETE_SPACE}
    ),
}
ACTIONS = {
    "discrete": DISCRETE_SPACE,
    "from -1": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "multi-discrete from 1": spaces.MultiDiscrete([[2, 3], [2, 2]], start=[[1, 1], [1, -1]]),
    "multi-binary": spaces.MultiBinary(3),
    "binary matrix": spaces.MultiBinary([2, 2]),
    "continuous": spaces.Box(-2, 2, (1,)),
    "matrix": spaces.Box(-1, 1, (2, 3)),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,), np.float64),
}


def sample_distinct_pair(space):
    pairs = (sample_space(space, 2, seed) for seed in itertools.count())
    return next(pair for pair in pairs if str(index_batch(pair, 0)) != str(index_batch(pair, 1)))


def index_batch(batch, index):
    return types.map_maybe_dict(lambda part: part[index], batch)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        pytest.param(space, DISCRETE_SPACE, id=f"observations: {name}")
        for name, space in OBSERVATIONS.items()
    ]
    + [pytest.param(VECTOR_SPACE, space, id=f"actions: {name}") for name, space in ACTIONS.items()],
)
def test_policy_fits_two_steps_before_and_after_saving(observations, actions, tmp_path):
    obs = sample_distinct_pair(observations)
    acts = sample_distinct_pair(actions)
    order = np.arange(9) % 2
    trajectories = [make_trajectory(index_batch(obs, order), acts[order[:-1]])]
    policy = make_trained_trainer(
        observations, actions, demonstrations=trajectories, batch_size=8, n_batches=120
    ).policy
    save_policy(policy, tmp_path / "policy")
    for tested_policy in (policy, load_policy(tmp_path / "policy", "cpu")):
        np.testing.assert_allclose(
            tested_policy.predict(obs, deterministic=True)[0], acts, atol=0.1
        )
        assert tested_policy.predict(index_batch(obs, 0))[0] in actions


@pytest.mark.parametrize("name", ["from -1", "matrix"])
def test_sb3_policy_predicts_members_of_offset_and_matrix_spaces(name):
    actions = ACTIONS[name]
    policy = make_trained_trainer(
        VECTOR_SPACE, actions, policy=make_sb3_policy(actions=actions)
    ).policy
    assert all(action in actions for action in policy.predict(sample_space(VECTOR_SPACE, 50))[0])


@pytest.mark.parametrize(
    ("actions", "convert_obs", "convert_acts"),
    [
        (DISCRETE_SPACE, np.copy, lambda acts: acts[:, None]),
        (DISCRETE_SPACE, np.copy, np.float32),
        (DISCRETE_SPACE, np.float64, np.uint8),
        (ACTIONS["multi-discrete"], np.copy, np.float64),
        (ACTIONS["multi-binary"], np.copy, np.bool_),
        (ACTIONS["multi-binary"], np.copy, np.float32),
        (ACTIONS["continuous"], np.copy, np.ravel),
    ],
)
def test_equivalent_dtypes_and_shapes_give_same_weights(actions, convert_obs, convert_acts):
    original = make_random_trajectories(VECTOR_SPACE, actions)
    converted = [
        make_trajectory(convert_obs(episode.obs), convert_acts(episode.acts))
        for episode in original
    ]
    expected = make_trained_trainer(VECTOR_SPACE, actions, demonstrations=original)
    actual = make_trained_trainer(VECTOR_SPACE, actions, demonstrations=converted)
    assert_same_weights(actual, expected)


def test_both_channel_orders_give_same_weights():
    trajectories = make_random_trajectories(IMAGE_SPACE)
    transposed = [
        make_trajectory(episode.obs.transpose(0, 2, 3, 1), episode.acts) for episode in trajectories
    ]
    options = {"precision": "fp32", "optimizer_cls": th.optim.SGD, "n_batches": 1}
    first = make_trained_trainer(IMAGE_SPACE, demonstrations=trajectories, **options)
    last = make_trained_trainer(OBSERVATIONS["channels last"], demonstrations=transposed, **options)
    assert_same_weights(first, last, atol=1e-5)


def test_channels_first_policy_trains_on_channels_last_demonstrations():
    trajectories = make_random_trajectories(IMAGE_SPACE)
    transposed = [
        make_trajectory(episode.obs.transpose(0, 2, 3, 1), episode.acts) for episode in trajectories
    ]
    trainers = []
    for space, demonstrations in [
        (IMAGE_SPACE, trajectories),
        (OBSERVATIONS["channels last"], transposed),
    ]:
        th.manual_seed(0)
        policy = make_sb3_policy(IMAGE_SPACE, cls=ActorCriticCnnPolicy)
        trainers.append(make_trained_trainer(space, demonstrations=demonstrations, policy=policy))
    assert_same_weights(*trainers)


@pytest.mark.parametrize(
    ("network", "layer_count"), [("deep", 7), ("pooled", 4), ("nature", 3), ("impala", 15)]
)
def test_extractor_input_is_centered_and_whitened(network, layer_count):
    (noise,) = make_random_trajectories(IMAGE_SPACE, lengths=[64])
    frames = noise.obs // 2 + noise.obs[:, :1] // 4 + np.uint8([0, 20, 40])[:, None, None]
    policy = SCILPolicy(IMAGE_SPACE, DISCRETE_SPACE, network=network)
    make_trained_trainer(
        IMAGE_SPACE, demonstrations=[make_trajectory(frames, noise.acts)], policy=policy
    )
    extractor = policy.features_extractor
    scores = extractor.standardize(th.tensor(frames[:-1]) / 255)
    assert scores.mean(dim=(0, 2, 3) if network in ("deep", "pooled") else 0).abs().max() < 0.02
    covariance = np.cov(scores.transpose(0, 1).flatten(1))
    np.testing.assert_allclose(covariance, np.eye(3) / 4, atol=0.002)
    assert sum(isinstance(layer, th.nn.Conv2d) for layer in extractor.modules()) == layer_count


def test_default_network_generalizes_to_unseen_sprite_positions():
    def render_sprites(columns):
        frames = np.zeros((len(columns), 1, 36, 120), np.uint8)
        labels = np.arange(len(columns)) % 2
        for frame, column, is_vertical in zip(frames, columns, labels, strict=True):
            height = 8 if is_vertical else 2
            width = 2 if is_vertical else 8
            frame[0, 14 : 14 + height, column : column + width] = 255
        return frames, labels

    frames, actions = render_sprites(np.repeat(np.arange(10, 42), 2))
    demonstrations = Demonstrations.from_arrays(frames, actions)
    policy = make_trained_trainer(
        make_image_space(1, 36, 120), demonstrations=demonstrations, n_batches=100
    ).policy
    frames, actions = render_sprites(np.repeat(np.arange(70, 90), 2))
    np.testing.assert_array_equal(policy.predict(frames, deterministic=True)[0], actions)


def test_policy_is_invariant_to_vector_scale_and_offset():
    trajectories = make_random_trajectories()
    rescaled = [
        make_trajectory(episode.obs * [1e4, 1e-3, 1, 1] + [0, 0, 50, 0], episode.acts)
        for episode in trajectories
    ]
    original_policy = make_trained_trainer(demonstrations=trajectories).policy
    rescaled_policy = make_trained_trainer(demonstrations=rescaled).policy
    th.testing.assert_close(
        original_policy.get_distribution(th.tensor(trajectories[0].obs)).distribution.probs,
        rescaled_policy.get_distribution(th.tensor(rescaled[0].obs)).distribution.probs,
        rtol=0,
        atol=1e-3,
    )
