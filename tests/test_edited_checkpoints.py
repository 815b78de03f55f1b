"""The content of a checkpoint cannot control what is called, imported or allocated."""

import copy
import importlib.util
import json
import sys
import types
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import nn

from scil_imitation import SCILBC, load_policy, objectives, save_policy
from tests.helpers import make_sb3_policy, make_trainer

CALLS = []


class UnrelatedModule(nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()
        CALLS.append(args)


class CustomActivation(nn.Module):
    def forward(self, values):
        return values.sin()


class CustomExtractor(FlattenExtractor):
    def __init__(self, space, layer=nn.Identity, inner: type[BaseFeaturesExtractor] | None = None):
        super().__init__(space)
        self.layer = layer()
        self.inner = inner and inner(space)


UNRELATED_CLASS = {"class": [__name__, "UnrelatedModule"]}
VERSION_4_PATH = Path(__file__).parent / "stored" / "sb3-trainer-4.safetensors"
VERSION_4_FIELDS = {
    "trainer/optimizer_class": "trainer/optimizer",
    "trainer/objective_specs": "trainer/settings/objectives",
    "trainer/run": "trainer/progress/call",
    "trainer/discretizer": "trainer/bins",
    "trainer/state": "trainer/progress",
}


def save_current_checkpoint(path):
    """Save the trainer that release 0.1.0 saved as `VERSION_4_PATH`, during its first update."""
    objective = objectives.TemporalCPC(momentum=0.9, queue_size=4)
    trainer = make_trainer(policy=make_sb3_policy(net_arch=[4]), objectives=[objective])
    trainer.train(n_batches=1, on_batch_end=lambda: trainer.save(path), progress_bar=False)


@pytest.fixture(scope="module", params=[4, 5], ids=["version_4", "version_5"])
def checkpoint(request, tmp_path_factory):
    path = VERSION_4_PATH
    if request.param == 5:
        path = tmp_path_factory.mktemp("checkpoint") / "trainer"
        save_current_checkpoint(path)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["scil_imitation"])
    assert header["version"] == request.param
    extractor_class = {"class": [__name__, "CustomExtractor"]}
    set_field(header["description"], ["settings", "features_extractor_class"], extractor_class)
    return safetensors.torch.load_file(path), header


def set_field(node, keys, value):
    """Set a nested field of the JSON description, in which a dict is a list of pairs."""
    key, *inner_keys = keys
    if isinstance(node, dict) and "dict" in node:
        if key not in dict(node["dict"]):
            node["dict"].append([key, None])
        node = next(pair for pair in node["dict"] if pair[0] == key)
        key = 1
    elif isinstance(node, dict) and "tuple" in node:
        node = node["tuple"]
    if inner_keys:
        set_field(node[key], inner_keys, value)
    else:
        node[key] = value


@pytest.fixture
def load_edited(checkpoint, tmp_path):
    def load(field, value):
        tensors, header = checkpoint
        header = copy.deepcopy(header)
        if header["version"] == 4:
            for current_field, version_4_field in VERSION_4_FIELDS.items():
                field = field.replace(current_field, version_4_field)
        keys = [int(key) if key.isdigit() else key for key in field.split("/")]
        set_field(header["description"], keys, value)
        metadata = {"scil_imitation": json.dumps(header)}
        safetensors.torch.save_file(tensors, tmp_path / "edited", metadata)
        CALLS.clear()
        return SCILBC.load(tmp_path / "edited", device="cpu")

    return load


def test_load_accepts_a_valid_edit(load_edited):
    assert load_edited("trainer/settings/supcon_weight", 0.7).supcon_weight == 0.7


@pytest.mark.parametrize(
    "field",
    [
        "class",
        "settings/features_extractor_class",
        "settings/activation_fn",
        "settings/optimizer_class",
        "settings/optimizer_kwargs/eps",
        "settings/features_extractor_kwargs/inner",
        "trainer/optimizer_class",
        "trainer/objective_specs/0/0",
        "trainer/objective_specs/0/2/augmentation",
        "trainer/settings/augmentation",
        "trainer/settings/optimizer_cls",
        "trainer/settings/custom_logger",
        "trainer/run/arguments/on_batch_end",
        "trainer/run/arguments/keep_best",
    ],
)
def test_load_rejects_an_unrelated_class_without_calling_it(field, load_edited):
    with pytest.raises(ValueError, match="UnrelatedModule"):
        load_edited(field, UNRELATED_CLASS)
    assert not CALLS


@pytest.mark.parametrize(
    ("key", "message"), [("unknown", "upgrade scil_imitation"), ("vae", "ActorCriticPolicy")]
)
def test_load_rejects_a_registry_key_that_is_not_a_policy(key, message, load_edited):
    with pytest.raises(ValueError, match=message):
        load_edited("class", {"registered_class": key})


@pytest.mark.parametrize("name", ["custom_logger", "demonstrations", "device", "unknown"])
def test_load_rejects_a_setting_that_save_does_not_write(name, load_edited):
    with pytest.raises(ValueError, match=f"cannot set {name}"):
        load_edited(f"trainer/settings/{name}", "value")


@pytest.mark.parametrize("name", ["submodule.Class", "Class"])
def test_load_does_not_run_the_getattr_of_a_lazy_package(name, load_edited, monkeypatch):
    package = types.ModuleType("lazy_package")
    package.__getattr__ = CALLS.append
    monkeypatch.setitem(sys.modules, "lazy_package", package)
    with pytest.raises(ValueError, match="import that module first"):
        load_edited("class", {"class": ["lazy_package", name]})
    assert not CALLS


def test_load_does_not_execute_a_lazily_loaded_module(load_edited, monkeypatch, tmp_path):
    source = tmp_path / "lazy_module.py"
    source.write_text(f"from {__name__} import CALLS\nCALLS.append('executed')")
    spec = importlib.util.spec_from_file_location("lazy_module", source)
    module = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    monkeypatch.setitem(sys.modules, "lazy_module", module)
    with pytest.raises(ValueError, match="import that module first"):
        load_edited("class", {"class": ["lazy_module", "Class"]})
    assert not CALLS


def describe_box(shape, dtype="float32"):
    return {"space": {"type": "Box", "low": 0, "high": 1, "shape": shape, "dtype": dtype}}


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("settings/net_arch", [10**13], "holds only"),
        ("settings/action_space/space/n", 10**13, "holds only"),
        ("settings/observation_space", describe_box([10**7, 10**7]), "the limit"),
        ("settings/action_space", {"space": {"type": "MultiBinary", "n": 10**14}}, "the limit"),
        ("trainer/objective_specs/0/2/queue_size", 10**13, "queue_size"),
        ("trainer/discretizer/edges", [{"tensor": "action_net.bias"}] * 2, "invalid field"),
        ("settings/observation_space", describe_box([4], "U100"), "not numeric"),
        ("settings/action_space/space/n", -1, "invalid field"),
        ("settings/action_space/space/type", "Text", "invalid field"),
        ("stored_as", None, "invalid field"),
        ("trainer/state", 3, "invalid field"),
    ],
)
def test_load_rejects_excessive_sizes_and_invalid_fields(field, value, message, load_edited):
    with pytest.raises(ValueError, match=message):
        load_edited(field, value)


def test_classes_that_a_custom_constructor_expects_round_trip(tmp_path):
    policy = make_sb3_policy(
        activation_fn=CustomActivation,
        features_extractor_class=CustomExtractor,
        features_extractor_kwargs={"layer": nn.ELU, "inner": FlattenExtractor},
    )
    save_policy(policy, tmp_path / "policy")
    loaded = load_policy(tmp_path / "policy", "cpu")
    assert isinstance(loaded.features_extractor.layer, nn.ELU)
    th.testing.assert_close(loaded.predict_values(th.eye(4)), policy.predict_values(th.eye(4)))
