"""`Agent` and its ONNX model: raw frames in, named controls out."""

import json

import av
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces

from scil_imitation import (
    Agent,
    Demonstrations,
    FlowPolicy,
    SCILPolicy,
    export_onnx,
    load_agent,
    load_demonstrations,
    save_policy,
)
from scil_imitation.data.preprocessing import Preprocessing
from scil_imitation.inference.agent_graph import AgentGraph
from scil_imitation.inference.frame_graph import FrameGraph
from tests.helpers import VECTOR_SPACE, make_sb3_policy, make_trainer, sample_space
from tests.synthetic_captures import EPISODE_LENGTH, STEP_RATE, write_capture

READER_OPTIONS = {"size": (16, 20), "crop": (2, 5, 30, 51)}


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_capture(tmp_path_factory.mktemp("captures"))


@pytest.fixture(scope="module")
def frames(video_path):
    with av.open(str(video_path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode()]


def randomize_weights(policy, std=0.2):
    with th.no_grad():
        for parameter in policy.action_net.parameters():
            parameter.normal_(std=std)
    return policy


def save_checkpoint(demonstrations, path, **options):
    trainer = make_trainer(
        demonstrations.observation_space,
        demonstrations.action_space,
        demonstrations=demonstrations,
        **options,
    )
    randomize_weights(trainer.policy)
    trainer.save(path)
    return path


def convert_colors(frame, color_order):
    channels = dict(zip("rgb", np.moveaxis(frame, 2, 0), strict=True))
    channels["a"] = np.full_like(frame[..., 0], 77)
    return np.stack([channels[name] for name in color_order], axis=2)


def run_agent(agent, frames):
    agent.reset()
    return [list(agent.act(frame, deterministic=True).values()) for frame in frames]


def run_model(session, frames):
    state = np.zeros(session.get_inputs()[-1].shape, np.float32)
    rows = []
    for frame in frames:
        controls, state = session.run(["controls", "next_state"], {"frame": frame, "state": state})
        rows.append(controls)
    return np.array(rows)


def run_graph(agent, steps):
    """Run the module that is exported, as a conversion to ONNX takes seconds."""
    graph = AgentGraph(agent, agent.policy, None, deterministic=True).eval()
    state = graph.example_inputs["state"]
    rows = []
    for parts in steps:
        controls, state = graph(*map(th.tensor, parts), state)
        rows.append(controls.detach().numpy())
    return np.array(rows)


def export_session(agent, tmp_path, **options):
    export_onnx(agent, tmp_path / "agent.onnx", **options)
    return onnxruntime.InferenceSession(tmp_path / "agent.onnx")


@pytest.fixture(scope="module")
def checkpoint(video_path, tmp_path_factory):
    demonstrations = load_demonstrations(video_path, **READER_OPTIONS)
    path = tmp_path_factory.mktemp("checkpoints") / "agent.safetensors"
    return save_checkpoint(demonstrations.stack_frames(3, padding="repeat"), path)


@pytest.mark.parametrize(
    ("color_order", "grayscale", "padding"),
    [("rgb", False, "zeros"), ("bgr", True, "repeat"), ("bgra", False, "repeat")],
)
def test_network_receives_training_pixels(
    video_path, frames, tmp_path, color_order, grayscale, padding
):
    demonstrations = load_demonstrations(video_path, grayscale=grayscale, **READER_OPTIONS)
    demonstrations = demonstrations.stack_frames(3, padding=padding)
    agent = load_agent(save_checkpoint(demonstrations, tmp_path / "a"), color_order=color_order)
    inputs = []
    agent.policy.pi_features_extractor.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    steps = range(2 * EPISODE_LENGTH)
    for step in steps:
        if step == EPISODE_LENGTH:
            agent.reset()
        agent.act(convert_colors(frames[step], color_order))
    actual = th.cat(inputs)
    inputs.clear()
    agent.policy.predict(demonstrations.observations(steps))
    th.testing.assert_close(actual, inputs[0], rtol=0, atol=0)


def test_act_returns_named_controls_in_log_units(checkpoint, frames):
    agent = load_agent(checkpoint)
    actions = [agent.act(frame) for frame in frames]
    assert agent.step_rate == STEP_RATE
    assert list(actions[0]) == agent.control_names == ["stick", "fire", "weapon"]
    assert {type(value) for action in actions for value in action.values()} == {int}
    assert {action["fire"] for action in actions} <= {0, 1}
    assert max(abs(action["stick"]) for action in actions) > 1000


def test_invalid_frame_is_rejected_and_leaves_state_unchanged(checkpoint, frames):
    agent = load_agent(checkpoint)
    expected = run_agent(agent, frames[:2])
    run_agent(agent, frames[:1])
    for frame in [convert_colors(frames[0], "bgra"), frames[0] / 255, frames[0][..., 0]]:
        with pytest.raises(ValueError, match="color_order='rgb'"):
            agent.act(frame)
    with pytest.raises(ValueError, match="aspect ratio"):
        agent.act(frames[0][:, :40])
    assert list(agent.act(frames[1], deterministic=True).values()) == expected[1]


@pytest.mark.parametrize(("options", "expected"), [({}, 1), ({"n_threads": None}, 2)])
def test_act_limits_threads_and_restores_setting(checkpoint, frames, options, expected):
    agent = load_agent(checkpoint, **options)
    counts = []
    agent.policy.action_net.register_forward_hook(lambda *_: counts.append(th.get_num_threads()))
    th.set_num_threads(2)
    agent.act(frames[0])
    assert counts == [expected]
    assert th.get_num_threads() == 2


def test_policy_without_record_takes_observations(tmp_path):
    policy = make_sb3_policy(VECTOR_SPACE, spaces.Box(-1, 1, (2,)))
    save_policy(policy, tmp_path / "policy")
    agent = load_agent(tmp_path / "policy")
    observation = VECTOR_SPACE.sample()
    expected = policy.predict(observation, deterministic=True)[0]
    assert agent.act(observation, True) == {"action/0": expected[0], "action/1": expected[1]}
    assert agent.step_rate is None
    with pytest.raises(ValueError, match="no record"):
        agent.act(np.zeros((36, 64, 3), np.uint8))
    with pytest.raises(ValueError, match="no record"):
        load_agent(tmp_path / "policy", color_order="bgr")


@pytest.mark.parametrize("grayscale", [False, True])
@pytest.mark.parametrize("size", [(7, 9), (15, 17), (40, 60)])
def test_frame_graph_is_within_one_level_of_opencv(frames, size, grayscale):
    record = Preprocessing(size=size, crop=(2, 5, 30, 51), grayscale=grayscale)
    graph = FrameGraph(record, frames[0].shape[:2], "bgra")
    actual = graph(th.tensor(convert_colors(frames[0], "bgra"))).numpy()
    np.testing.assert_allclose(actual, record.process_frame(frames[0]), rtol=0, atol=1)


def test_onnx_model_matches_agent(checkpoint, frames, tmp_path):
    agent = load_agent(checkpoint, color_order="bgra")
    large_frames = [convert_colors(frame, "bgra").repeat(2, 0).repeat(2, 1) for frame in frames[:8]]
    session = export_session(agent, tmp_path, deterministic=True, frame_size=(72, 128))
    actual = run_model(session, large_frames)
    expected = np.array(run_agent(agent, large_frames))
    np.testing.assert_allclose(actual[:, 0], expected[:, 0], atol=0.02 * np.ptp(expected[:, 0]))
    np.testing.assert_array_equal(actual[:, 1:], expected[:, 1:])
    np.testing.assert_array_equal(actual, actual.round())
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["control_names"]) == agent.control_names
    assert float(metadata["step_rate"]) == STEP_RATE
    assert metadata["color_order"] == "bgra"


def test_onnx_model_samples_at_action_temperature(tmp_path):
    policy = SCILPolicy(VECTOR_SPACE, spaces.MultiBinary(2), action_temperature=0.5)
    with th.no_grad():
        policy.action_net.weight.zero_()
        policy.action_net.bias.fill_(0.5 * np.log(0.3 / 0.7))
    onnxruntime.set_seed(0)
    rows = run_model(export_session(Agent(policy), tmp_path), [VECTOR_SPACE.sample()] * 2000)
    np.testing.assert_allclose(rows.mean(axis=0), 0.3, atol=0.04)
    assert rows.all(axis=1).mean() == pytest.approx(0.09, abs=0.03)


def test_agent_and_graph_stack_images_of_dict_observations(tmp_path):
    rng = np.random.default_rng(0)
    observations = {
        "screen": rng.integers(256, size=(6, 3, 16, 16), dtype=np.uint8),
        "speed": rng.normal(size=(6, 2)).astype(np.float32),
    }
    demonstrations = Demonstrations.from_arrays(observations, rng.normal(size=(6, 2)))
    demonstrations = demonstrations.stack_frames(2)
    agent = load_agent(save_checkpoint(demonstrations, tmp_path / "a"))
    expected, _ = agent.policy.predict(demonstrations.observations(range(6)), deterministic=True)
    steps = [{key: part[step] for key, part in observations.items()} for step in range(6)]
    np.testing.assert_allclose(run_agent(agent, steps), expected, atol=1e-4)
    actual = run_graph(agent, [step.values() for step in steps])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("n_obs_steps", [1, 3])
def test_agent_and_graph_hold_action_chunks(n_obs_steps):
    policy = FlowPolicy(
        VECTOR_SPACE,
        spaces.Box(-9, 9, (2,)),
        n_obs_steps=n_obs_steps,
        chunk_size=4,
        n_action_steps=3,
    )
    agent = Agent(randomize_weights(policy, std=0.05))
    observations = sample_space(VECTOR_SPACE, 8)
    expected = []
    state = None
    for observation in observations:
        action, state = policy.predict(observation, state, deterministic=True)
        expected.append(action)
    assert len(np.unique(expected)) == 16
    agent.act(observations[5])
    np.testing.assert_allclose(run_agent(agent, observations), expected, atol=1e-5)
    np.testing.assert_allclose(run_graph(agent, observations[:, None]), expected, atol=1e-5)
    graph = AgentGraph(agent, policy, None, deterministic=False)
    samples = [graph(*graph.example_inputs.values())[0] for _ in range(2)]
    assert not th.equal(*samples)
    with pytest.raises(ValueError, match=r"Agent\(policy\)"):
        export_onnx(policy, "unused.onnx")


def test_export_rejects_options_that_do_not_apply(checkpoint, tmp_path):
    agent = load_agent(checkpoint)
    with pytest.raises(ValueError, match=r"Agent\(policy\)"):
        export_onnx(agent.policy, tmp_path / "a.onnx", deterministic=False)
    with pytest.raises(ValueError, match="aspect ratio"):
        export_onnx(agent, tmp_path / "a.onnx", frame_size=(64, 64))
    with pytest.raises(ValueError, match="frame_size"):
        export_onnx(agent, tmp_path / "a.onnx", frame_size=(0, 0))
