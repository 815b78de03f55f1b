"""Features extractors that standardise their input. Like SB3's, they take preprocessed tensors."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import preprocessing
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from torch import nn

from scil_imitation.networks.image_networks import (
    NATURE_MIN_SIDE,
    NETWORK_BUILDERS,
    compute_output_shape,
    get_default_network,
)
from scil_imitation.networks.pretrained import TimmExtractor, is_timm_network
from scil_imitation.networks.residual_mlp import GatedResidualBlock
from scil_imitation.networks.standardization import (
    ImageStandardizer,
    Standardizer,
    VectorStandardizer,
)
from scil_imitation.serialization.registry import register
from scil_imitation.space_utils import images
from scil_imitation.space_utils.spaces import (
    ROOT_KEY,
    get_image_subspaces,
    is_image_space,
    merge_by_key,
    split_by_key,
)
from scil_imitation.type_aliases import TensorObs
from scil_imitation.utils.argument_checks import require_choice, require_count

# The number of residual blocks in our policies' extractors of vectors.
_DEFAULT_BLOCK_COUNT = 3


def require_network(network: str) -> None:
    """Raise ValueError unless `network` is "auto", or names an image network or a timm model."""
    if not is_timm_network(network):
        require_choice("network", network, ["auto", *NETWORK_BUILDERS, "timm/<model>"])


def is_small_image(space: spaces.Box) -> bool:
    """Return whether the images of `space` are too small for any network but "impala"."""
    return min(images.get_plane_shape(space.shape)[1:]) < NATURE_MIN_SIDE


@register("vector_extractor")
class VectorExtractor(BaseFeaturesExtractor):
    """An MLP over the flattened observation, which is standardised if it is a Box.

    Args:
        observation_space: Any space but a Dict.
        features_dim: The size of each layer, and of the (N, features_dim) output.
        n_blocks: The number of gated residual blocks after a linear layer. No normalisation or
            activation follows them, so the output keeps a linear function of the input. None
            selects two layers with ReLUs instead.
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = 128, n_blocks: int | None = None
    ) -> None:
        super().__init__(observation_space, features_dim)
        input_dim = preprocessing.get_flattened_obs_dim(observation_space)
        # One-hot and binary inputs need no scaling.
        is_box = isinstance(observation_space, spaces.Box)
        self.standardize = VectorStandardizer(input_dim) if is_box else nn.Flatten()
        if n_blocks is None:
            layers = create_mlp(input_dim, -1, [features_dim, features_dim])
        else:
            require_count("n_blocks", n_blocks)
            layers = [nn.Linear(input_dim, features_dim)]
            layers += [GatedResidualBlock(features_dim) for _ in range(n_blocks)]
        self.mlp = nn.Sequential(*layers)

    @property
    def is_residual(self) -> bool:
        """Whether the extractor has residual blocks."""
        return isinstance(self.mlp[-1], GatedResidualBlock)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.mlp(self.standardize(observations))


@register("image_extractor")
class ImageExtractor(BaseFeaturesExtractor):
    """A convolutional network over standardised images in any layout.

    Args:
        observation_space: Images, or stacks of them.
        network: "deep", "pooled", "nature", "impala", or "auto", which is "impala" for images
            under 36 pixels a side and otherwise "deep".

    Raises:
        ValueError: If `network` is unknown, or needs larger images.
    """

    def __init__(self, observation_space: spaces.Box, network: str = "auto") -> None:
        require_choice("network", network, ["auto", *NETWORK_BUILDERS])
        shape = images.get_plane_shape(observation_space.shape)
        if network == "auto":
            network = "impala" if is_small_image(observation_space) else "deep"
        if is_small_image(observation_space) and network != "impala":
            raise ValueError(
                f"Images of shape {observation_space.shape} are too small for network={network!r}, "
                f"which needs {NATURE_MIN_SIDE} pixels a side: pass network='impala'."
            )
        convolutions, head = NETWORK_BUILDERS[network](shape)
        features_dim = compute_output_shape(convolutions + head, shape).numel()
        super().__init__(observation_space, features_dim)
        self.standardize = ImageStandardizer(
            observation_space.shape,
            # A per-pixel mean would superimpose the training levels on unseen ones.
            per_pixel=network in ("nature", "impala"),
            is_uint8=observation_space.dtype == np.uint8,
        )
        self.cnn = nn.Sequential(*convolutions)
        self.linear = nn.Sequential(*head)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(self.cnn(self.standardize(observations)))


@register("dict_extractor")
class DictExtractor(BaseFeaturesExtractor):
    """Concatenates the features of the default extractor of each key.

    Args:
        observation_space: A flat Dict space.
        network: The `ImageExtractor` network of all images, or that of each key ("auto" if absent).
        n_blocks: As in `VectorExtractor`, for the other keys.
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        network: str | dict[str, str] = "auto",
        n_blocks: int | None = None,
    ) -> None:
        extractors: list[BaseFeaturesExtractor] = []
        for key, subspace in observation_space.items():
            if isinstance(subspace, spaces.Box) and is_image_space(subspace):
                name = network if isinstance(network, str) else network.get(key, "auto")
                extractor_class = TimmExtractor if is_timm_network(name) else ImageExtractor
                extractors.append(extractor_class(subspace, name))
            else:
                extractors.append(VectorExtractor(subspace, n_blocks=n_blocks))
        super().__init__(observation_space, sum(extractor.features_dim for extractor in extractors))
        # A ModuleDict would reject keys such as "keys" or "agent.position".
        self.keys = list(observation_space.spaces)
        self.parts = nn.ModuleList(extractors)

    @property
    def extractors(self) -> dict[str, nn.Module]:
        """The extractor of each key, as in SB3's `CombinedExtractor`."""
        return dict(zip(self.keys, self.parts, strict=True))

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        features = [extractor(observations[key]) for key, extractor in self.extractors.items()]
        return th.cat(features, dim=1)


def get_extractor_class(observation_space: spaces.Space) -> type[BaseFeaturesExtractor]:
    """Return the class of extractor that accepts the space."""
    if isinstance(observation_space, spaces.Dict):
        return DictExtractor
    return ImageExtractor if is_image_space(observation_space) else VectorExtractor


def select_extractor(
    observation_space: spaces.Space, network: str, *, has_continuous_actions: bool
) -> tuple[type[BaseFeaturesExtractor], dict[str, object]]:
    """Return the class and keyword arguments of our policies' extractor for the space.

    The arguments name each network, as saved policies rely on the constructors' own defaults.

    Args:
        observation_space: An array space, or a flat Dict of them.
        network: The network of all images, or "auto" for `get_default_network` of each.
        has_continuous_actions: Whether vectors get residual blocks. For discrete actions alone,
            two ReLU layers learn faster.
    """
    extractor_class = get_extractor_class(observation_space)
    if extractor_class is ImageExtractor and is_timm_network(network):
        return TimmExtractor, {"network": network}
    kwargs: dict[str, object] = {}
    if extractor_class is not ImageExtractor:
        kwargs["n_blocks"] = _DEFAULT_BLOCK_COUNT if has_continuous_actions else None
    if extractor_class is not VectorExtractor:
        image_spaces = get_image_subspaces(observation_space)
        defaults = {key: get_default_network(space) for key, space in image_spaces.items()}
        kwargs["network"] = merge_by_key(defaults) if network == "auto" else network
    return extractor_class, kwargs


def get_released_kwargs(observation_space: spaces.Space, network: str) -> dict[str, object]:
    """Return the keyword arguments that release 0.1.0 gave its policies' default extractor."""
    return {} if get_extractor_class(observation_space) is VectorExtractor else {"network": network}


def get_standardizers(extractor: nn.Module) -> dict[str, Standardizer]:
    """Return the extractor's input standardisers by observation key (`ROOT_KEY` if no Dict)."""
    parts = extractor.extractors if isinstance(extractor, DictExtractor) else {ROOT_KEY: extractor}
    modules = {key: getattr(part, "standardize", None) for key, part in parts.items()}
    return {key: module for key, module in modules.items() if isinstance(module, Standardizer)}


class PreprocessingModel(Protocol):
    """A policy or reward network that applies SB3's `preprocess_obs` before its extractors."""

    observation_space: spaces.Space
    normalize_images: bool


def fit_input_statistics(
    extractors: Iterable[nn.Module],
    model: PreprocessingModel,
    get_batches: Callable[[], Iterable[TensorObs]],
) -> None:
    """Fit those standardisers of `extractors` that are not yet fitted.

    Args:
        extractors: Features extractors of any class.
        model: The policy or reward network that they belong to.
        get_batches: Starts a pass over batches of raw observations.
    """

    def preprocess_batches(key: str) -> Iterator[th.Tensor]:
        space = split_by_key(model.observation_space)[key]
        for obs in get_batches():
            batch = preprocessing.preprocess_obs(
                split_by_key(obs)[key], space, model.normalize_images
            )
            assert isinstance(batch, th.Tensor)
            yield batch

    for extractor in extractors:
        for key, standardizer in get_standardizers(extractor).items():
            standardizer.fit(partial(preprocess_batches, key))
