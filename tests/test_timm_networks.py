"""`network="timm/..."` against timm's own model and transform. `tox -e timm` runs these tests."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO

from scil_imitation import SCILBC, FlowPolicy, SCILPolicy, export_onnx, load_policy, to_ppo
from scil_imitation.policies import checkpoints
from scil_imitation.serialization import container
from tests.helpers import DISCRETE_SPACE, make_random_trajectories, make_trainer, sample_space

timm = pytest.importorskip("timm")

MODEL = "resnet18.a1_in1k"
NETWORK = f"timm/{MODEL}"
RGB_SPACE = spaces.Box(0, 255, (64, 72, 3), np.uint8)
DICT_SPACE = spaces.Dict(screen=RGB_SPACE, state=spaces.Box(-1, 1, (2,)))


class RandomEnv(gym.Env):
    action_space = DISCRETE_SPACE

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}


@pytest.fixture(scope="module")
def reference_model():
    return timm.create_model(MODEL, pretrained=True, num_classes=0).eval()


def forbid_download(monkeypatch):
    def fail(*args, **kwargs):
        pytest.fail("timm was asked to load pretrained weights or a remote config")

    monkeypatch.setattr("timm.models._builder.load_pretrained", fail)
    monkeypatch.setattr("timm.models._factory.load_model_config_from_hf", fail)


@th.no_grad()
def compute_logits(policy, obs):
    policy.set_training_mode(False)
    return policy.get_distribution(policy.obs_to_tensor(obs)[0]).distribution.logits


# Each function arranges (frames, height, width, 3) pixels as an observation.
@pytest.mark.parametrize(
    ("arrange", "frame_count", "is_grey", "bounds"),
    [
        (lambda x: x[0], 1, False, (0, 255)),
        (lambda x: x[0].transpose(2, 0, 1), 1, False, (0, 255)),
        (lambda x: x[0, ..., 0], 1, True, (0, 255)),
        (lambda x: x[..., 0], 4, True, (0, 255)),
        (lambda x: x[..., :1], 3, True, (0, 255)),
        (lambda x: x, 2, False, (0, 255)),
        (lambda x: np.concatenate(x, axis=2), 2, False, (0, 255)),
        (lambda x: (x[0] / 127.5 - 1).astype(np.float32), 1, False, (-1, 1)),
    ],
)
@th.no_grad()
def test_each_frame_gets_the_features_of_timm(
    reference_model, arrange, frame_count, is_grey, bounds
):
    from torchvision.transforms import functional

    frames = sample_space(RGB_SPACE, frame_count)
    if is_grey:
        frames = frames[..., :1].repeat(3, axis=3)
    obs = arrange(frames)
    space = spaces.Box(*bounds, obs.shape, obs.dtype)
    policy = SCILPolicy(space, DISCRETE_SPACE, network=NETWORK)
    recorded = []
    policy.features_extractor.projection.register_forward_pre_hook(
        lambda _, inputs: recorded.append(inputs[0])
    )
    policy.predict(obs)
    config = timm.data.resolve_model_data_config(reference_model)
    inputs = th.stack([functional.to_tensor(frame) for frame in frames])
    inputs = functional.normalize(inputs, config["mean"], config["std"])
    expected = reference_model.forward_features(inputs).flatten(2).mT
    th.testing.assert_close(recorded[0], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_training_changes_the_model_unless_it_is_frozen(reference_model, is_frozen, tmp_path):
    network = f"{NETWORK}:frozen" if is_frozen else NETWORK
    trajectories = make_random_trajectories(DICT_SPACE, lengths=[16])
    trainer = make_trainer(
        DICT_SPACE,
        policy=SCILPolicy(DICT_SPACE, DISCRETE_SPACE, network=network),
        demonstrations=trajectories,
        batch_size=8,
        prediction_weight=0,
    )
    trainer.policy.action_temperature = 0.5
    trainer.save(tmp_path / "trainer")
    trainer = SCILBC.load(tmp_path / "trainer", demonstrations=trajectories)
    extractor = trainer.policy.features_extractor.extractors["screen"]
    initial_weight = extractor.linear[0].weight.clone()
    trainer.train(n_batches=2, progress_bar=False)
    assert trainer.policy.action_temperature == 0.5
    assert not th.equal(extractor.linear[0].weight, initial_weight)
    expected = reference_model.state_dict()
    is_unchanged = {
        name: th.equal(tensor, expected[name])
        for name, tensor in extractor.backbone.state_dict().items()
    }
    assert is_unchanged["bn1.running_mean"]
    assert is_unchanged["conv1.weight"] == all(is_unchanged.values()) == is_frozen


@pytest.mark.parametrize("space", [RGB_SPACE, DICT_SPACE])
def test_saved_policy_needs_no_download(space, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy = SCILPolicy(space, DISCRETE_SPACE, network=NETWORK)
    th.nn.init.normal_(policy.action_net.weight)
    obs = sample_space(space, 5)
    expected = compute_logits(policy, obs)
    forbid_download(monkeypatch)
    policy.save(tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    th.testing.assert_close(compute_logits(policy, obs), expected)

    agent = to_ppo(policy, RandomEnv(space), warmup_steps=4, n_steps=4, batch_size=4, n_epochs=1)
    agent.save(tmp_path / "ppo")
    ppo_logits = compute_logits(PPO.load(tmp_path / "ppo").policy, obs)
    th.testing.assert_close(ppo_logits, expected, atol=1e-3, rtol=1e-3)

    export_onnx(policy, tmp_path / "policy.onnx")
    inputs = {"observation": obs}
    if space is DICT_SPACE:
        inputs = {f"observation/{key}": part for key, part in obs.items()}
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    assert actions.tolist() == expected.argmax(dim=1).tolist()


def test_flow_policy_keeps_the_pretrained_weights(reference_model, tmp_path, monkeypatch):
    action_space = spaces.Box(-1, 1, (2,))
    policy = FlowPolicy(RGB_SPACE, action_space, network=f"{NETWORK}:frozen")
    trainer = make_trainer(RGB_SPACE, action_space, policy=policy, batch_size=4)
    trainer.train(n_batches=1, progress_bar=False)
    forbid_download(monkeypatch)
    trainer.save(tmp_path / "trainer")
    policy = load_policy(tmp_path / "trainer")
    assert th.equal(policy.features_extractor.backbone.conv1.weight, reference_model.conv1.weight)
    assert policy.predict(RGB_SPACE.sample())[0] in action_space


def test_ppo_likelihood_ratios_start_at_one():
    policy = SCILPolicy(RGB_SPACE, DISCRETE_SPACE, network=NETWORK)
    th.nn.init.normal_(policy.action_net.weight)
    agent = to_ppo(
        policy, RandomEnv(RGB_SPACE), warmup_steps=0, n_steps=4, batch_size=4, n_epochs=1
    )
    agent.learn(4)
    assert agent.logger.name_to_value["train/approx_kl"] < 1e-6


@pytest.mark.parametrize("name", [MODEL, "hf-hub:timm/resnet18.a1_in1k", "local-dir:model"])
def test_edited_file_cannot_start_a_download(name, tmp_path, monkeypatch):
    forbid_download(monkeypatch)
    policy = SCILPolicy(RGB_SPACE, DISCRETE_SPACE, network=f"{NETWORK}:untrained")
    description, tensors, version = checkpoints.encode_checkpoint(policy, None)
    settings = dict(description["settings"]["dict"])
    settings["features_extractor_kwargs"]["dict"] = [["network", f"timm/{name}"]]
    container.write_file(tmp_path / "policy", "policy", version, description, tensors)
    if name == MODEL:
        weight = load_policy(tmp_path / "policy").features_extractor.backbone.conv1.weight
        assert th.equal(weight, policy.features_extractor.backbone.conv1.weight)
    else:
        with pytest.raises(ValueError, match=name):
            load_policy(tmp_path / "policy")


@pytest.mark.parametrize(
    "model", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "mobilenetv3_small_050"]
)
def test_other_architectures_take_small_stacks(model):
    space = spaces.Box(0, 255, (2, 20, 30), np.uint8)
    policy = SCILPolicy(space, DISCRETE_SPACE, network=f"timm/{model}:untrained")
    extractor = policy.features_extractor
    assert extractor.projection[1].in_features == extractor.backbone.num_features
    assert compute_logits(policy, sample_space(space, 2)).shape == (2, 3)


@pytest.mark.parametrize(
    ("space", "kwargs", "message"),
    [
        (RGB_SPACE, {"network": "timm/resnet19"}, "list_pretrained"),
        (RGB_SPACE, {"network": "timm/resnet18.no_such_tag"}, "list_pretrained"),
        (RGB_SPACE, {"network": f"{NETWORK}:freeze"}, ":frozen"),
        (RGB_SPACE, {"network": NETWORK, "normalize_images": False}, "normalize_images"),
        (spaces.Box(-np.inf, np.inf, (3, 64, 64)), {"network": NETWORK}, "finite bounds"),
        (spaces.Box(-1, 1, (4,)), {"network": NETWORK}, "needs image observations"),
    ],
)
def test_invalid_settings_are_rejected(space, kwargs, message):
    with pytest.raises(ValueError, match=message):
        SCILPolicy(space, DISCRETE_SPACE, **kwargs)
