"""The training pass of `Actor` reuses its constants, as CUDA graph capture requires."""

import pytest
import torch as th
from gymnasium import spaces

from scil_imitation import EnergyPolicy, FlowPolicy, SCILPolicy
from scil_imitation.data.batches import Batch
from scil_imitation.policies.actor import Actor
from scil_imitation.utils.torch_state import disable_distribution_validation

OBSERVATION_SPACE = spaces.Dict(
    level=spaces.Discrete(3, start=5), items=spaces.MultiDiscrete([2, 2], start=[-1, 1])
)
BOX_SPACE = spaces.Box(2, 6, (2,))
MIXED_SPACE = spaces.Tuple([spaces.Box(2, 6, (1,)), spaces.Discrete(3, start=2)])
HOST_TRANSFER_FUNCTIONS = {"tensor", "as_tensor", "new_tensor", "item", "tolist", "__bool__"}


class FunctionRecorder(th.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("policy_class", "action_space", "options"),
    [
        (SCILPolicy, BOX_SPACE, {"use_sde": True, "squash_output": True}),
        (SCILPolicy, MIXED_SPACE, {}),
        (EnergyPolicy, MIXED_SPACE, {}),
        (FlowPolicy, MIXED_SPACE, {"chunk_size": 1, "n_action_steps": 1}),
    ],
)
def test_second_pass_makes_no_host_transfer(policy_class, action_space, options):
    actor = Actor(policy_class(OBSERVATION_SPACE, action_space, **options), "fp32")
    obs = {"level": th.tensor([5, 7]), "items": th.tensor([[-1, 2], [0, 1]])}
    actions = th.tensor([[3.0, 4.0], [5.0, 3.0]])
    batch = Batch(obs, actions, later={-1: obs}, act_sequence=actions[:, None])
    with disable_distribution_validation():
        with FunctionRecorder() as first_pass:
            actor(batch)
        with FunctionRecorder() as second_pass:
            actor(batch)
    assert "tensor" in first_pass.names
    assert not second_pass.names & HOST_TRANSFER_FUNCTIONS
