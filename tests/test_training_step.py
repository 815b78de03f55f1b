"""On an accelerator, an update reads no tensor on the host and has static shapes."""

import math

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy
from torch.utils._python_dispatch import TorchDispatchMode

from scil_imitation import EnergyPolicy, FlowPolicy
from scil_imitation.augmentation.pipeline import AUGMENTATION_NAMES
from scil_imitation.networks import pooling
from scil_imitation.training.step import TrainingStep
from scil_imitation.utils import torch_state
from tests.helpers import (
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    make_sb3_policy,
    make_trained_trainer,
)
from tests.test_interrupted_training import make_normalized_policy
from tests.test_mixed_actions import GAMEPAD_SPACE

CASES = {
    "vectors": dict,
    "images": lambda: {"observations": IMAGE_SPACE, "max_shift": 2},
    "augmented": lambda: {
        "observations": IMAGE_SPACE,
        "augmentation": AUGMENTATION_NAMES,
        "mirror_actions": [2, 1, 0],
    },
    "nature": lambda: {
        "observations": IMAGE_SPACE,
        "policy": make_sb3_policy(IMAGE_SPACE, cls=ActorCriticCnnPolicy),
    },
    "continuous": lambda: {"actions": spaces.Box(-1, 1, (3,))},
    "high-dimensional": lambda: {"actions": spaces.Box(-1, 1, (40,))},
    "mixed": lambda: {"actions": GAMEPAD_SPACE, "prediction_loss": "squared_error"},
    "energy": lambda: {
        "actions": GAMEPAD_SPACE,
        "policy": EnergyPolicy(VECTOR_SPACE, GAMEPAD_SPACE),
    },
    "flow": lambda: {"actions": GAMEPAD_SPACE, "policy": FlowPolicy(VECTOR_SPACE, GAMEPAD_SPACE)},
    "sequence": lambda: {"actions": GAMEPAD_SPACE, "positives": "sequence"},
    "minibatches": lambda: {"minibatch_size": 8},
}
# Operators that read a value on the host, have a data-dependent shape, or copy host data.
HOST_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "lift_fresh")


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((str(function), getattr(result, "shape", None)))
        return result


@pytest.fixture
def simulated_accelerator(monkeypatch):
    for module in (torch_state, pooling):
        monkeypatch.setattr(module, "is_accelerator", lambda _: True)


@pytest.mark.usefixtures("simulated_accelerator")
@pytest.mark.parametrize("name", CASES)
def test_step_has_static_shapes_and_no_host_reads(name, monkeypatch):
    traces = []
    call_step = TrainingStep.__call__

    def trace_step(*args, **kwargs):
        with OperatorRecorder() as recorder, monkeypatch.context() as patch:
            patch.setattr(th.Tensor, "numpy", None)
            output = call_step(*args, **kwargs)
        traces.append(recorder.calls)
        return output

    options = CASES[name]()
    trainer = make_trained_trainer(n_batches=0, **options)
    monkeypatch.setattr(TrainingStep, "__call__", trace_step)
    trainer.train(n_batches=3, progress_bar=False)
    _, second, third = traces
    assert second == third
    assert any("fused_adam" in operator for operator, _ in second)
    assert not [operator for operator, _ in second if any(x in operator for x in HOST_OPERATORS)]


@pytest.mark.usefixtures("simulated_accelerator")
def test_non_finite_loss_skips_the_update_on_the_device():
    trainer = make_trained_trainer(policy=make_normalized_policy())
    hook = trainer.policy.action_net.register_forward_hook(lambda *args: args[2] * math.nan)
    with hook, pytest.raises(ValueError, match="loss is NaN"):
        trainer.train(n_batches=1, progress_bar=False)
    trainer.train(n_batches=2, progress_bar=False)
    assert_same_weights(trainer, make_trained_trainer(policy=make_normalized_policy(), n_batches=6))
