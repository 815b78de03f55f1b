"""Copying weights between networks whose image observations may differ in channel order."""

import math

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from scil_imitation.networks.extractors import DictExtractor, ImageExtractor, VectorExtractor
from scil_imitation.networks.pretrained import TimmExtractor
from scil_imitation.space_utils import images
from scil_imitation.space_utils.spaces import split_by_key


def copy_policy_weights(source: ActorCriticPolicy, target: ActorCriticPolicy) -> None:
    """Make `target` compute the same function as `source`, each in its own image layout.

    Raises:
        ValueError: If the layouts differ, or the Dict keys are in another order, and the
            features extractor depends on that.
    """
    source_space = source.observation_space
    target_space = target.observation_space
    check_key_order(target.pi_features_extractor, source_space, target_space)
    target.load_state_dict(source.state_dict())
    if _get_shapes(source_space) == _get_shapes(target_space):
        return
    if type(target.pi_features_extractor) is FlattenExtractor and source_space.shape is not None:
        networks = (target.mlp_extractor.policy_net, target.mlp_extractor.value_net)
        first_layers = [next(network.children(), None) for network in networks]
        weights = [layer.weight for layer in first_layers if isinstance(layer, nn.Linear)]
        if len(weights) == len(networks):
            _permute_inputs(weights, source_space, target_space)
            return
    for extractor in {target.pi_features_extractor, target.vf_features_extractor}:
        convert_extractor_layout(extractor, source_space, target_space)


def check_key_order(
    extractor: nn.Module, source_space: spaces.Space, target_space: spaces.Space
) -> None:
    """Raise ValueError if the extractor concatenates Dict parts that the spaces order differently.

    Such spaces compare equal, but copied weights would be applied to the wrong parts.
    """
    source_keys = list(split_by_key(source_space))
    target_keys = list(split_by_key(target_space))
    if isinstance(extractor, DictExtractor | CombinedExtractor) and source_keys != target_keys:
        raise ValueError(
            f"The policy's observation space has the keys {source_keys}, but the environment's "
            f"has {target_keys}: build both with the keys in the same order."
        )


def convert_extractor_layout(
    extractor: nn.Module, source_space: spaces.Space, target_space: spaces.Space
) -> None:
    """Convert weights that were trained on `source_space` to the layout of `target_space`.

    Raises:
        ValueError: If the layouts differ and the extractor is not one of this package's.
    """
    is_same_layout = _get_shapes(source_space) == _get_shapes(target_space)
    if is_same_layout or isinstance(extractor, ImageExtractor | TimmExtractor):
        return
    if isinstance(extractor, DictExtractor):
        for key, part in extractor.extractors.items():
            convert_extractor_layout(
                part, split_by_key(source_space)[key], split_by_key(target_space)[key]
            )
    elif type(extractor) is VectorExtractor:
        tensors: list[th.Tensor] = [extractor.get_parameter("mlp.0.weight")]
        tensors += [extractor.get_buffer(f"standardize.{name}") for name in ("mean", "gain")]
        _permute_inputs(tensors, source_space, target_space)
    else:
        raise ValueError(
            f"The policy's {type(extractor).__name__} was trained on {source_space}, but would "
            f"receive {target_space}, as SB3 makes images channels-first: train it in a "
            "VecTransposeImage, or use the default policy."
        )


def _get_shapes(space: spaces.Space) -> dict[str, images.Shape]:
    return {key: part.shape or () for key, part in split_by_key(space).items()}


@th.no_grad()
def _permute_inputs(
    tensors: list[th.Tensor], source_space: spaces.Space, target_space: spaces.Space
) -> None:
    """Reorder the last axis of each tensor, which indexes a flattened image, in place."""
    source_shape = source_space.shape or ()
    indices = th.arange(math.prod(source_shape)).reshape(1, *source_shape)
    permutation = images.from_planes(images.to_planes(indices), target_space.shape or ()).flatten()
    for tensor in tensors:
        tensor.copy_(tensor[..., permutation.to(tensor.device)])
