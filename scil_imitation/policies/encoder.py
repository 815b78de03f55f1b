"""The fastest forward pass from raw observations that an SB3 features extractor supports."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common import preprocessing
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn

from scil_imitation.networks import folded_convolution
from scil_imitation.networks.extractors import DictExtractor
from scil_imitation.policies.actor_critic import SCILPolicy
from scil_imitation.space_utils import images
from scil_imitation.space_utils.spaces import is_image_space, merge_by_key, split_by_key
from scil_imitation.space_utils.start_offset import StartOffset
from scil_imitation.type_aliases import TensorObs
from scil_imitation.utils.precision import Precision, select_compute_dtype, set_autocast_dtype
from scil_imitation.utils.torch_state import preserve_module_state


def has_trainable_parameters(module: nn.Module) -> bool:
    """Return whether any parameter of `module` requires a gradient."""
    return any(parameter.requires_grad for parameter in module.parameters())


def make_contiguous(obs: TensorObs) -> TensorObs:
    """Return contiguous observations, as imitation's BC passes them, for code that calls `view`."""
    return merge_by_key({key: tensor.contiguous() for key, tensor in split_by_key(obs).items()})


class FeatureExtraction:
    """Computes SB3's `preprocess_obs` followed by a features extractor, with an fp32 result.

    Args:
        precision: The precision of the extractor.
        normalize_images: As in SB3.
        counts_from_start: Whether to subtract the `start` of discrete observation spaces.
    """

    def __init__(
        self, precision: Precision, *, normalize_images: bool, subtracts_start: bool
    ) -> None:
        self._precision = precision
        self._normalize_images = normalize_images
        self._subtracts_start = subtracts_start
        self._start_offsets: dict[nn.Module, StartOffset] = {}
        self._channels_last_support: dict[nn.Module, bool] = {}

    def __call__(self, extractor: nn.Module, obs: TensorObs, space: spaces.Space) -> th.Tensor:
        """Return the (N, features_dim) features of raw `obs` from the extractor's own `space`."""
        if self._subtracts_start:
            if extractor not in self._start_offsets:
                self._start_offsets[extractor] = StartOffset(space)
            obs = self._start_offsets[extractor].subtract(obs)
        return self._extract(extractor, obs, space)

    def _extract(self, extractor: nn.Module, obs: TensorObs, space: spaces.Space) -> th.Tensor:
        tensors = split_by_key(obs)
        if folded_convolution.is_unmodified(extractor, CombinedExtractor, DictExtractor):
            assert isinstance(extractor, CombinedExtractor | DictExtractor)
            subspaces = split_by_key(space)
            features = [
                self._extract(part, tensors[key], subspaces[key])
                for key, part in extractor.extractors.items()
            ]
            return th.cat(features, dim=1)
        device = next(iter(tensors.values())).device
        is_trainable_image_network = is_image_space(space) and has_trainable_parameters(extractor)
        dtype = select_compute_dtype(self._precision, device, on_images=is_trainable_image_network)
        with set_autocast_dtype(dtype, device):
            if is_trainable_image_network and isinstance(obs, th.Tensor):
                return self._extract_from_images(extractor, obs, space, dtype).float()
            return extractor(self._preprocess(make_contiguous(obs), space)).float()

    def _extract_from_images(
        self, extractor: nn.Module, obs: th.Tensor, space: spaces.Space, dtype: th.dtype
    ) -> th.Tensor:
        if obs.dtype == th.uint8 and folded_convolution.can_encode(extractor):
            is_normalized = self._normalize_images and preprocessing.is_image_space(space)
            return folded_convolution.encode(extractor, obs, 1 / 255 if is_normalized else 1, dtype)
        if obs.ndim == 4 and self._supports_channels_last(extractor, obs, space):
            obs = obs.contiguous(memory_format=th.channels_last)
        else:
            obs = obs.contiguous()
        return extractor(self._preprocess(obs, space))

    def _preprocess(self, obs: TensorObs, space: spaces.Space) -> TensorObs:
        return preprocessing.preprocess_obs(obs, space, self._normalize_images)

    def _supports_channels_last(
        self, extractor: nn.Module, obs: th.Tensor, space: spaces.Space
    ) -> bool:
        """Return whether `extractor` accepts the channels-last memory format, by one trial call.

        That format is much faster, but raises an error in extractors that call `view`.
        """
        if extractor not in self._channels_last_support:
            is_channels_first = images.find_height_axis(space.shape or ()) == 1
            inputs = self._preprocess(obs[:2].contiguous(memory_format=th.channels_last), space)
            try:
                with preserve_module_state(extractor, obs.device):
                    extractor(inputs)
                self._channels_last_support[extractor] = is_channels_first
            except RuntimeError:
                self._channels_last_support[extractor] = False
        return self._channels_last_support[extractor]


class Encoder(nn.Module):
    """The layers of a policy that map raw observations to (N, width) fp32 embeddings.

    The embedding is the output of the actor's features extractor or, if that has no trainable
    parameters, of the actor's last hidden layer.

    Args:
        policy: The policy, whose modules are shared and not copied.
        precision: The precision of the features extractor.

    Attributes:
        extractor: The actor's features extractor.
        hidden: The policy's `mlp_extractor` if it is part of the encoder, and otherwise None. Like
            `extractor`, the name is a `state_dict` key of saved objectives.
        width: The size of an embedding.
    """

    def __init__(self, policy: ActorCriticPolicy, precision: Precision) -> None:
        super().__init__()
        self._observation_space = policy.observation_space
        self.extractor = policy.pi_features_extractor
        self.hidden = None if has_trainable_parameters(self.extractor) else policy.mlp_extractor
        self.width = (
            self.extractor.features_dim if self.hidden is None else self.hidden.latent_dim_pi
        )
        self._feature_extraction = FeatureExtraction(
            precision,
            normalize_images=policy.normalize_images,
            subtracts_start=isinstance(policy, SCILPolicy),
        )

    def extract_features(self, obs: TensorObs) -> th.Tensor:
        """Return the (N, features_dim) output of the features extractor for raw observations."""
        return self._feature_extraction(self.extractor, obs, self._observation_space)

    def forward(self, obs: TensorObs) -> th.Tensor:
        features = self.extract_features(obs)
        return features if self.hidden is None else self.hidden.forward_actor(features)
