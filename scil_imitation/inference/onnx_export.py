"""Export of a policy or an agent to a single ONNX file."""

import copy
import importlib.util
from collections.abc import Mapping, Sequence

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from scil_imitation.data.preprocessing import Size
from scil_imitation.inference.agent import Agent
from scil_imitation.inference.agent_graph import AgentGraph
from scil_imitation.policies.actor import require_feedforward_policy
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.serialization import container
from scil_imitation.space_utils.action_conversion import convert_actions
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.spaces import join_names, merge_by_key, split_by_key
from scil_imitation.type_aliases import ArraySpace, PathLike
from scil_imitation.utils.torch_state import disable_distribution_validation


class _DeterministicPolicy(nn.Module):
    """`predict(deterministic=True)` on tensors, with one input or output for each subspace."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        super().__init__()
        self.policy = policy
        self.layout = ActionLayout(policy.action_space)

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        keys = split_by_key(self.policy.observation_space)
        obs = merge_by_key(dict(zip(keys, inputs, strict=True)))
        rows = self.policy._predict(obs, deterministic=True).reshape(-1, self.layout.size)
        outputs = []
        for name, space in self.layout.parts.items():
            actions = rows[:, self.layout.columns[name]].reshape(-1, *(space.shape or ()))
            outputs.append(convert_actions(actions, space, is_squashed=self.policy.squash_output))
        return tuple(outputs)


def export_onnx(
    policy: ActorCriticPolicy | Agent,
    path: PathLike,
    *,
    deterministic: bool | None = None,
    frame_size: Size | None = None,
) -> None:
    """Write an ONNX model of a policy, or of an `Agent` with its preprocessing.

    A policy's model maps a batch of observations to deterministic actions. The input is named
    "observation" and the output "action". A Dict or Tuple space has one for each subspace, such as
    "observation/screen" and "action/stick". Each has the dtype of its space and a dynamic batch
    size.

    An agent's model computes one call of `Agent.act`. It maps one raw "frame" and a float32 "state"
    to a float32 vector "controls" and the "next_state". An episode starts from a state of zeros.
    The model's metadata holds `control_names`, `step_rate` and `color_order`.

    Args:
        policy: Any feedforward SB3 policy, on any device, or an `Agent`. It is not modified.
        path: The output file, which is written atomically.
        deterministic: Whether an agent's model takes the mode. By default it samples at the
            policy's `action_temperature`, with ONNX's random operators.
        frame_size: The (height, width) of an agent's frames; by default, the demonstrations'.

    Raises:
        ImportError: If the `onnx` extra is not installed.
        ValueError: If `policy` is recurrent or not an `ActorCriticPolicy`, if its code cannot be
            traced, as with a data-dependent branch, or if an option does not apply to it.
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise ImportError("export_onnx requires onnxscript: pip install 'scil_imitation[onnx]'.")
    if isinstance(policy, Agent):
        program = _convert_agent(policy, frame_size, deterministic=bool(deterministic))
    elif not isinstance(policy, ActorCriticPolicy):
        raise ValueError(
            f"policy={policy!r} is not an ActorCriticPolicy: pass one, such as trainer.policy."
        )
    elif deterministic not in (None, True) or frame_size is not None:
        raise ValueError(
            f"deterministic={deterministic!r} and frame_size={frame_size!r} apply to an agent: "
            "pass Agent(policy)."
        )
    else:
        program = _convert_policy(policy)
    # An optional dependency, which onnxscript installs.
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    # torch stores a stack trace with each node, which holds absolute paths and source lines.
    ClearMetadataAndDocStringPass()(program.model)
    with container.write_atomically(path) as temporary_path:
        program.save(temporary_path, external_data=False)


def _convert_policy(policy: ActorCriticPolicy) -> "th.onnx.ONNXProgram":
    if isinstance(policy, FlowPolicy):
        raise ValueError(
            "policy is a FlowPolicy, whose observation history and action queue need a model with "
            "a state: pass Agent(policy)."
        )
    require_feedforward_policy(policy)
    module = _DeterministicPolicy(_copy_to_cpu(policy))
    inputs = {
        join_names("observation", key): _make_example_input(space)
        for key, space in split_by_key(policy.observation_space).items()
    }
    output_names = [join_names("action", key) for key in module.layout.parts]
    return _trace_module(module, inputs, output_names, type(policy), has_batch_axis=True)


def _convert_agent(
    agent: Agent, frame_size: Size | None, *, deterministic: bool
) -> "th.onnx.ONNXProgram":
    require_feedforward_policy(agent.policy)
    graph = AgentGraph(agent, _copy_to_cpu(agent.policy), frame_size, deterministic=deterministic)
    program = _trace_module(
        graph, graph.example_inputs, graph.output_names, type(agent.policy), has_batch_axis=False
    )
    program.model.metadata_props.update(graph.metadata)
    return program


def _trace_module(
    module: nn.Module,
    inputs: Mapping[str, th.Tensor],
    output_names: Sequence[str],
    policy_class: type,
    *,
    has_batch_axis: bool,
) -> "th.onnx.ONNXProgram":
    """Convert `module`, given example `inputs` by name. A batch axis has a dynamic length."""
    batch = th.export.Dim("batch")
    dynamic_shapes = (tuple({0: batch} for _ in inputs),) if has_batch_axis else None
    try:
        with disable_distribution_validation():
            exported = th.export.export(
                module.eval(), tuple(inputs.values()), dynamic_shapes=dynamic_shapes, strict=False
            )
            program = th.onnx.export(
                exported,
                input_names=list(inputs),
                output_names=output_names,
                dynamo=True,
                verbose=False,
            )
    except RuntimeError as error:
        raise ValueError(
            f"This {policy_class.__name__} cannot be exported. Its code must support torch.export "
            "at any batch size, with no branch on a tensor's values: "
            f"{str(error).splitlines()[0]}"
        ) from error
    assert program is not None
    return program


def _make_example_input(space: ArraySpace) -> th.Tensor:
    return th.from_numpy(np.stack([np.asarray(space.sample(), space.dtype)] * 3))


def _copy_to_cpu(policy: ActorCriticPolicy) -> ActorCriticPolicy:
    """Return a deep copy on the CPU, without the optimiser and the last action distribution."""
    # SB3 keeps its last distribution, and `deepcopy` raises an error for non-leaf tensors.
    excluded = [value for value in vars(policy.action_dist).values() if _is_forward_result(value)]
    memo = {id(value): None for value in [*excluded, policy.optimizer]}
    return copy.deepcopy(policy, memo).cpu()


def _is_forward_result(value: object) -> bool:
    return (
        isinstance(value, th.distributions.Distribution)
        or (isinstance(value, th.Tensor) and not value.is_leaf)
        or (isinstance(value, list) and any(map(_is_forward_result, value)))
    )
