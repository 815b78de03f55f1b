"""Decoders from latent vectors to observations, which return the reconstruction error."""

import math
from collections.abc import Iterator
from functools import partial

import torch as th
from gymnasium.spaces import Box, Space
from stable_baselines3.common import preprocessing
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn
from torch.nn import functional as F

from scil_imitation.data.sources import Loader
from scil_imitation.networks.standardization import BatchSource, VectorStandardizer
from scil_imitation.space_utils import images, spaces
from scil_imitation.space_utils.start_offset import StartOffset
from scil_imitation.type_aliases import TensorObs

_HIDDEN_CHANNELS = 32
_PATCH_SIZE = 4


class _ImageDecoder(nn.Module):
    """Reconstructs an image as non-overlapping patches. Its layers' names are `state_dict` keys."""

    def __init__(self, latent_size: int, space: Box) -> None:
        super().__init__()
        channel_count, *sides = images.get_plane_shape(space.shape)
        grid_shape = (*(math.ceil(side / (2 * _PATCH_SIZE)) for side in sides), _HIDDEN_CHANNELS)
        self.spread = nn.Sequential(
            nn.Linear(latent_size, math.prod(grid_shape)), nn.Unflatten(1, grid_shape)
        )
        self.enlarge = nn.ConvTranspose2d(
            _HIDDEN_CHANNELS, _HIDDEN_CHANNELS, 4, stride=2, padding=1
        )
        # Patches do not overlap, so a linear layer replaces a slower transposed convolution.
        self.draw_patch = nn.Linear(_HIDDEN_CHANNELS, channel_count * _PATCH_SIZE**2)

    def forward(self, latents: th.Tensor, pixels: th.Tensor) -> th.Tensor:
        targets = _extract_patches(images.to_planes(pixels))
        row_count, column_count = targets.shape[1:3]
        hidden = self.enlarge(self.spread(latents).relu().permute(0, 3, 1, 2)).relu_()
        outputs = self.draw_patch(hidden.permute(0, 2, 3, 1)[:, :row_count, :column_count])
        if not targets.is_floating_point():
            outputs = outputs.sigmoid()
            targets = targets.float().div_(255)
        return F.mse_loss(outputs, targets.float(), reduction="none").mean(dim=(1, 2, 3))


def _extract_patches(planes: th.Tensor) -> th.Tensor:
    """Return (N, rows, columns, values) patches, with replicate padding at the right and bottom."""
    height, width = planes.shape[2:]
    padded = F.pad(planes, (0, -width % _PATCH_SIZE, 0, -height % _PATCH_SIZE), mode="replicate")
    patches = padded.unfold(2, _PATCH_SIZE, _PATCH_SIZE).unfold(3, _PATCH_SIZE, _PATCH_SIZE)
    return patches.movedim(1, 3).flatten(3)


class Flattener(nn.Module):
    """Maps members of an array space to vectors: one-hot if discrete, standardised for a Box.

    Attributes:
        size: The length of each vector.
    """

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._space = space
        self._start_offset = StartOffset(space)
        self.size = preprocessing.get_flattened_obs_dim(space)
        self.standardize = VectorStandardizer(self.size)

    def fit(self, sample_batches: BatchSource) -> None:
        """Fit the mean and standard deviation of a Box's values. Later calls have no effect."""
        if isinstance(self._space, Box):
            self.standardize.fit(sample_batches)

    def forward(self, values: th.Tensor) -> th.Tensor:
        """Return (N, size) vectors for N members of the space."""
        zero_based = self._start_offset.subtract(values)
        encoded = preprocessing.preprocess_obs(zero_based, self._space, normalize_images=False)
        assert isinstance(encoded, th.Tensor)
        return self.standardize(encoded.reshape(len(values), -1))


class _VectorDecoder(nn.Module):
    def __init__(self, latent_size: int, space: Space) -> None:
        super().__init__()
        self.flatten = Flattener(space)
        self.layers = nn.Sequential(*create_mlp(latent_size, self.flatten.size, [128]))

    def forward(self, latents: th.Tensor, values: th.Tensor) -> th.Tensor:
        return (self.layers(latents) - self.flatten(values)).square().mean(dim=1)


class Decoder(nn.Module):
    """Reconstructs observations from latent vectors, and returns the mean squared error.

    Integer pixels are scaled to [0, 1], and values other than pixels are standardised.

    Args:
        latent_size: The length of each latent vector.
        space: The observation space.
    """

    def __init__(self, latent_size: int, space: Space) -> None:
        super().__init__()
        subspaces = spaces.split_by_key(space)
        self._keys = list(subspaces)
        self.parts = nn.ModuleList()
        for subspace in subspaces.values():
            if isinstance(subspace, Box) and spaces.is_image_space(subspace):
                self.parts.append(_ImageDecoder(latent_size, subspace))
            else:
                self.parts.append(_VectorDecoder(latent_size, subspace))

    def fit(self, batches: Loader) -> None:
        """Fit the statistics of the observations other than images."""

        def sample_batches(key: str) -> Iterator[th.Tensor]:
            return (spaces.split_by_key(batch.obs)[key] for batch in batches.sample())

        for key, decoder in zip(self._keys, self.parts, strict=True):
            if isinstance(decoder, _VectorDecoder):
                decoder.flatten.fit(partial(sample_batches, key))

    def forward(self, latents: th.Tensor, obs: TensorObs) -> th.Tensor:
        """Return the (N,) errors of (N, latent_size) `latents`, averaged over the keys of `obs`."""
        targets = spaces.split_by_key(obs)
        pairs = zip(self._keys, self.parts, strict=True)
        return th.stack([decoder(latents, targets[key]) for key, decoder in pairs]).mean(dim=0)
