"""Extraction of an embedding that depends only on the observation from any reward network.

Most networks take the action as an input, so their hidden layers would leak SupCon's label.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch as th
from imitation.rewards import reward_nets
from imitation.util.networks import evaluating
from torch import nn

from scil_imitation.algorithms.adversarial.reward_nets import (
    RewardInputs,
    SCILRewardNet,
    SCILShapedRewardNet,
)


def _unwrap_reward_net(net: reward_nets.RewardNet) -> reward_nets.RewardNet:
    """Remove the wrappers that do not change `forward`."""
    while isinstance(net, reward_nets.PredictProcessedWrapper):
        net = net.base
    return net


def find_scil_reward_net(net: reward_nets.RewardNet) -> SCILRewardNet | None:
    """Return the `SCILRewardNet` that receives all inputs of `net`, or None."""
    net = _unwrap_reward_net(net)
    net = net.base if isinstance(net, SCILShapedRewardNet) else net
    return net if isinstance(net, SCILRewardNet) else None


def run_and_embed(
    net: reward_nets.RewardNet,
    forward: Callable[[], th.Tensor],
    inputs: RewardInputs,
    row_count: int,
) -> tuple[th.Tensor, th.Tensor]:
    """Run a forward pass, and compute the embeddings of the first `row_count` observations.

    Args:
        net: The reward network.
        forward: Runs `net` on `inputs`.
        inputs: The arguments of `net`.
        row_count: The number of leading rows to embed.

    Returns:
        The output of `forward`, and the (row_count, D) embeddings.
    """
    net = _unwrap_reward_net(net)
    scil_net = find_scil_reward_net(net)
    hooked_module: nn.Module
    if scil_net is not None:
        hooked_module = scil_net.from_embedding
    elif type(net) is reward_nets.CnnRewardNet and not net.use_next_state:
        hooked_module = net.cnn
    else:
        state, action, _, _ = inputs
        assert isinstance(state, th.Tensor)
        return forward(), _embed_in_second_pass(net, state[:row_count], action)
    with _record_linear_inputs(hooked_module) as linear_inputs:
        output = forward()
    return output, linear_inputs[-1][:row_count]


def _embed_in_second_pass(
    net: reward_nets.RewardNet, state: th.Tensor, action: th.Tensor
) -> th.Tensor:
    """Return the last hidden layers of `net` and its potentials, concatenated.

    The pass uses a zero action, and `state` as the next state.
    """
    zero_action = th.zeros_like(action[: len(state)])
    calls: list[tuple[object, tuple[th.Tensor, ...]]] = []
    while isinstance(net, reward_nets.ShapedRewardNet):
        calls.append((net.potential, (state,)))
        net = net.base
    calls.append((net, (state, zero_action, state, state.new_zeros(len(state)))))
    activations = [state.new_zeros(len(state), 0)]
    for module, arguments in calls:
        if isinstance(module, nn.Module):
            # Evaluation mode keeps these rows out of the running statistics.
            with evaluating(module), _record_linear_inputs(module) as inputs, th.enable_grad():
                module(*arguments)
            activations += [hidden.flatten(1) for hidden in inputs[-1:] if hidden.requires_grad]
    return th.cat(activations, dim=1)


@contextlib.contextmanager
def _record_linear_inputs(module: nn.Module) -> Iterator[list[th.Tensor]]:
    """Yield a list that collects the input of each call of a `Linear` layer of `module`."""
    recorded: list[th.Tensor] = []
    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0]))
                )
        yield recorded
