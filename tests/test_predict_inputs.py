"""`predict` accepts either image layout and any array-like, and rejects other scales."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers.frame_stack import LazyFrames

from scil_imitation import SCILPolicy, SCILRewardNet
from tests.helpers import DISCRETE_SPACE, VECTOR_SPACE, sample_space

UNBOUNDED_SPACE = spaces.Box(-np.inf, np.inf, (2,))


def make_pixel_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def make_policy(space):
    th.manual_seed(0)
    return SCILPolicy(space, UNBOUNDED_SPACE)


def assert_same_actions(policy, observation, reference):
    actual, _ = policy.predict(observation, deterministic=True)
    expected, _ = policy.predict(reference, deterministic=True)
    np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("is_dict", [False, True])
@pytest.mark.parametrize(
    ("space", "permutation"),
    [
        (make_pixel_space(36, 40, 3), (0, 3, 1, 2)),
        (make_pixel_space(36, 40, 1), (0, 3, 1, 2)),
        (make_pixel_space(7, 7, 3), (0, 3, 1, 2)),
        (make_pixel_space(4, 36, 40), (0, 2, 3, 1)),
        (spaces.Box(0, 1, (36, 40, 3)), (0, 3, 1, 2)),
        (spaces.Box(0, 1, (3, 36, 40)), (0, 2, 3, 1)),
    ],
)
def test_predict_accepts_other_channel_order(space, permutation, is_dict):
    policy = make_policy(spaces.Dict(screen=space, state=VECTOR_SPACE) if is_dict else space)
    frames = sample_space(space, 3)
    states = sample_space(VECTOR_SPACE, 3)
    for index in (0, slice(1), slice(3)):
        pair = [np.ascontiguousarray(frames.transpose(permutation))[index], frames[index]]
        if is_dict:
            pair = [{"screen": screen, "state": states[index]} for screen in pair]
        assert_same_actions(policy, *pair)


@pytest.mark.parametrize("shape", [(4, 36, 40), (4, 36, 40, 1), (2, 36, 40, 3)])
def test_predict_accepts_lazy_frames(shape):
    space = make_pixel_space(*shape)
    stacks = sample_space(space, 2)
    lazy_stacks = [LazyFrames(list(stack)) for stack in stacks]
    policy = make_policy(space)
    assert_same_actions(policy, lazy_stacks[0], stacks[0])
    assert_same_actions(policy, lazy_stacks, stacks)
    policy = make_policy(spaces.Dict(screen=space))
    assert_same_actions(policy, {"screen": lazy_stacks[0]}, {"screen": stacks[0]})


def test_predict_accepts_unscaled_pixels_of_any_type():
    space = make_pixel_space(36, 40, 3)
    policy = make_policy(space)
    frame = sample_space(space, 1)[0]
    negative_strides = frame[..., ::-1].copy()[..., ::-1]
    for observation in (frame.astype(float), frame.tolist(), th.tensor(frame), negative_strides):
        assert_same_actions(policy, observation, frame)
    assert_same_actions(policy, np.zeros(frame.shape), np.zeros_like(frame))


@pytest.mark.parametrize("shape", [(36, 40, 3), (36, 40), (7, 7, 3)])
@pytest.mark.parametrize(
    "scale", [lambda x: x / 255, lambda x: x / 127.5 - 1, lambda x: (x - 110.0) / 60]
)
def test_predict_rejects_scaled_pixels_for_uint8_space(shape, scale):
    space = make_pixel_space(*shape)
    frames = scale(sample_space(space, 2))
    with pytest.raises(ValueError, match="pass unscaled uint8 pixels"):
        make_policy(space).predict(frames[0])
    with pytest.raises(ValueError, match="observation 'screen' has float64 values"):
        make_policy(spaces.Dict(screen=space)).predict({"screen": frames})
    with pytest.raises(ValueError, match="pass unscaled uint8 pixels"):
        SCILRewardNet(space, DISCRETE_SPACE).predict(
            frames, np.zeros(2, int), frames, np.zeros(2, bool)
        )


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_predict_rejects_raw_pixels_for_unit_box(dtype):
    frame = sample_space(make_pixel_space(36, 40, 3), 1)[0].astype(dtype)
    with pytest.raises(ValueError, match="values from 0 to 255"):
        make_policy(spaces.Box(0, 1, frame.shape)).predict(frame)


def test_predict_rejects_batch_of_frames_as_stack():
    with pytest.raises(ValueError, match=r"shape \(4, 36, 40, 1\)"):
        make_policy(make_pixel_space(36, 40, 4)).predict(np.zeros((4, 36, 40, 1), np.uint8))


@pytest.mark.parametrize("observation", [{"state": np.zeros(4)}, np.zeros(4)])
def test_predict_names_missing_keys(observation):
    with pytest.raises(ValueError, match=r"pass the keys \['goal', 'state'\]"):
        make_policy(spaces.Dict(goal=VECTOR_SPACE, state=VECTOR_SPACE)).predict(observation)
