"""Reward networks on any SB3 features extractor, with an embedding of the observation alone."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from imitation.data.types import DictObs
from imitation.rewards.reward_nets import RewardNet, ShapedRewardNet
from imitation.util.networks import evaluating
from stable_baselines3.common import preprocessing
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from torch import nn

from scil_imitation.data.batches import BatchFormat
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.sampler import DemonstrationSampler
from scil_imitation.networks import extractors
from scil_imitation.networks.standardization import VectorStandardizer
from scil_imitation.policies.encoder import FeatureExtraction, has_trainable_parameters
from scil_imitation.space_utils import images, spaces
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.observations import ObservationConverter
from scil_imitation.space_utils.start_offset import StartOffset
from scil_imitation.type_aliases import ArrayObs, DemonstrationSource, TensorObs
from scil_imitation.utils.argument_checks import require_between, require_count
from scil_imitation.utils.precision import Precision, require_precision


@dataclasses.dataclass(frozen=True)
class RawObservations:
    """Observation tensors by key, before preprocessing.

    imitation's shape checks need `len` and `shape[:1]`.
    """

    parts: dict[str, th.Tensor]

    def __len__(self) -> int:
        return len(next(iter(self.parts.values())))

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)


State = TensorObs | RawObservations
"""A batch of observations, as `preprocess` or `make_raw_inputs` returns it."""

RewardInputs = tuple[State, th.Tensor, State, th.Tensor]
"""A reward network's arguments: state, action, next state and done."""

ObservationBatch = ArrayObs | TensorObs | DictObs
"""A batch of observations, as the environment or an augmentation returns it."""


class SCILRewardNet(RewardNet):
    """A reward network with one hidden layer over the observation's embedding and the action.

    Args:
        observation_space: Vectors, discrete values, images in any layout, or a Dict of them.
        action_space: Discrete, MultiDiscrete, MultiBinary or Box.
        features_extractor: An SB3 extractor, or its class, which receives channels-first images.
            The default is that of `SCILPolicy`.
        features_extractor_kwargs: The arguments of that class.
        use_action: Whether the reward depends on the action.
        hidden_size: The width of the hidden layer.
        normalize_images: Whether to divide uint8 images by 255, as in SB3.
        precision: The extractor's arithmetic: "auto", "fp32" or "bf16", as in `SCILBC`.

    Raises:
        ValueError: If an argument is invalid, or the extractor has another observation space.
    """

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        features_extractor: BaseFeaturesExtractor | type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: Mapping[str, Any] | None = None,
        *,
        use_action: bool = True,
        hidden_size: int = 64,
        normalize_images: bool = True,
        precision: Precision = "auto",
    ) -> None:
        spaces.require_observation_space(observation_space)
        require_count("hidden_size", hidden_size)
        require_precision(precision)
        super().__init__(observation_space, action_space, normalize_images)
        self.features_extractor = _make_extractor(
            observation_space, features_extractor, features_extractor_kwargs or {}
        )
        self._extract = FeatureExtraction(
            precision, normalize_images=normalize_images, subtracts_start=True
        )
        self._action_offset = StartOffset(action_space)
        width = self.features_extractor.features_dim
        # SupCon needs trainable layers, which an extractor that only flattens lacks.
        trunk_sizes = [] if has_trainable_parameters(self.features_extractor) else [hidden_size] * 2
        self.trunk = nn.Sequential(*create_mlp(width, -1, trunk_sizes))
        self.from_embedding = nn.Linear([width, *trunk_sizes][-1], hidden_size)
        # A separate layer gives the action the same initial scale as the much wider embedding.
        action_size = preprocessing.get_flattened_obs_dim(action_space)
        self.from_action = nn.Linear(action_size, hidden_size) if use_action else None
        self.standardize_action = VectorStandardizer(action_size)
        self.output = nn.Linear(hidden_size, 1)

    @cached_property
    def observation_converter(self) -> ObservationConverter:
        """The validator of the observations passed to `predict`."""
        return ObservationConverter(self.observation_space)

    def fit(self, demonstrations: DemonstrationSource) -> None:
        """Fit the input statistics, as `SCILGAIL` and `SCILAIRL` do. Later calls have no effect."""
        batch_format = BatchFormat(self.observation_space, ActionLayout(self.action_space))
        self.fit_batches(DemonstrationSampler(Demonstrations(demonstrations), batch_format))

    def fit_batches(self, batches: DemonstrationSampler) -> None:
        """Fit the input statistics to validated demonstrations. Later calls have no effect."""
        extractors.fit_input_statistics(
            [self.features_extractor], self, lambda: (batch.obs for batch in batches.sample())
        )
        if isinstance(self.action_space, gym.spaces.Box):
            self.standardize_action.fit(lambda: [th.tensor(batches.get_action_rows()).float()])

    def embed(self, state: State) -> th.Tensor:
        """Return the (N, D) embeddings of a state from `preprocess` or `make_raw_inputs`."""
        extractor = self.features_extractor
        space = get_input_space(extractor)
        is_raw = isinstance(state, RawObservations)
        parts = spaces.split_by_key(state.parts if isinstance(state, RawObservations) else state)
        for key, subspace in spaces.split_by_key(space).items():
            if spaces.has_channel_layout(subspace):
                parts[key] = images.from_planes(images.to_planes(parts[key]), subspace.shape or ())
        obs = spaces.merge_by_key(parts)
        return self.trunk(self._extract(extractor, obs, space) if is_raw else extractor(obs))

    def compute_reward(self, embedding: th.Tensor, action: th.Tensor) -> th.Tensor:
        """Return the (N,) rewards of (N, D) embeddings and their preprocessed actions."""
        hidden = self.from_embedding(embedding)
        if self.from_action is not None:
            hidden = hidden + self.from_action(self.standardize_action(action))
        return self.output(hidden.relu()).squeeze(1)

    def forward(
        self, state: State, action: th.Tensor, next_state: State, done: th.Tensor
    ) -> th.Tensor:
        """Return the (N,) rewards. `next_state` and `done` are unused."""
        return self.compute_reward(self.embed(state), action)

    def make_raw_inputs(
        self,
        state: ObservationBatch,
        action: np.ndarray,
        next_state: ObservationBatch,
        done: np.ndarray,
    ) -> RewardInputs:
        """Return the arguments of `forward`, like `preprocess`, but keep frames uint8 for speed."""
        to_tensor = partial(th.as_tensor, device=self.device)

        def wrap_observations(obs: ObservationBatch) -> RawObservations:
            parts = spaces.split_by_key(obs)
            return RawObservations({key: to_tensor(values) for key, values in parts.items()})

        zero_based = self._action_offset.subtract(to_tensor(action))
        encoded_action = preprocessing.preprocess_obs(zero_based, self.action_space)
        assert isinstance(encoded_action, th.Tensor)
        return (
            wrap_observations(state),
            encoded_action,
            wrap_observations(next_state),
            to_tensor(done).float(),
        )

    # imitation's annotations allow neither Dict nor raw observations.
    def preprocess(  # type: ignore[override]
        self,
        state: ObservationBatch,
        action: np.ndarray,
        next_state: ObservationBatch,
        done: np.ndarray,
    ) -> RewardInputs:
        """Return the arguments of `forward` for a batch of N transitions."""
        is_dict = isinstance(self.observation_space, gym.spaces.Dict)
        convert = self.make_raw_inputs if is_dict else super().preprocess
        return convert(state, action, next_state, done)  # type: ignore[arg-type]

    def predict_th(
        self,
        state: ObservationBatch,
        action: np.ndarray,
        next_state: ObservationBatch,
        done: np.ndarray,
    ) -> th.Tensor:
        """Return the (N,) rewards of N transitions, in evaluation mode and without gradients."""
        self.observation_converter.check(state)
        return _predict_rewards(self, self.make_raw_inputs(state, action, next_state, done))


class SCILShapedRewardNet(ShapedRewardNet):
    """A `SCILRewardNet` plus potential shaping, for AIRL. Both use the same embedding.

    Args:
        *args: The positional arguments of `SCILRewardNet`.
        discount_factor: The generator's discount factor, from 0 to 1.
        **kwargs: The keyword arguments of `SCILRewardNet`.
    """

    base: SCILRewardNet

    def __init__(self, *args: Any, discount_factor: float = 0.99, **kwargs: Any) -> None:
        require_between("discount_factor", discount_factor, 0, 1)
        base = SCILRewardNet(*args, **kwargs)
        width = base.from_embedding.in_features
        hidden_size = base.from_embedding.out_features
        potential = nn.Sequential(*create_mlp(width, 1, [hidden_size]), nn.Flatten(0))
        super().__init__(base, potential, discount_factor)

    def fit(self, demonstrations: DemonstrationSource) -> None:
        """Fit the input statistics, as `SCILRewardNet.fit` does."""
        self.base.fit(demonstrations)

    def forward(
        self, state: State, action: th.Tensor, next_state: State, done: th.Tensor
    ) -> th.Tensor:
        """Return the (N,) rewards plus the discounted change in potential."""
        embedding = self.base.embed(state)
        next_embedding = self.base.embed(next_state)
        next_potential = self.discount_factor * (1 - done.float()) * self.potential(next_embedding)
        reward = self.base.compute_reward(embedding, action)
        return reward + next_potential - self.potential(embedding)

    def predict_th(
        self,
        state: ObservationBatch,
        action: np.ndarray,
        next_state: ObservationBatch,
        done: np.ndarray,
    ) -> th.Tensor:
        """Return the (N,) shaped rewards, in evaluation mode and without gradients."""
        self.base.observation_converter.check(state)
        return _predict_rewards(self, self.base.make_raw_inputs(state, action, next_state, done))


def get_input_space(extractor: BaseFeaturesExtractor) -> gym.Space:
    """Return the observation space of `extractor`, for which SB3 has no public accessor."""
    return extractor._observation_space


@th.no_grad()
def _predict_rewards(net: RewardNet, inputs: RewardInputs) -> th.Tensor:
    with evaluating(net):
        return net(*inputs)


def _make_extractor(
    space: gym.Space, extractor: object, kwargs: Mapping[str, Any]
) -> BaseFeaturesExtractor:
    if extractor is None:
        return extractors.get_extractor_class(space)(space, **kwargs)
    if isinstance(extractor, type) and issubclass(extractor, BaseFeaturesExtractor):
        return extractor(_to_channels_first(space), **kwargs)
    if not isinstance(extractor, BaseFeaturesExtractor) or kwargs:
        raise ValueError(
            f"features_extractor is a {type(extractor).__name__} and features_extractor_kwargs="
            f"{kwargs}: pass an SB3 extractor alone, or its class with features_extractor_kwargs."
        )
    if not spaces.is_equal_up_to_layout(get_input_space(extractor), space):
        raise ValueError(
            f"features_extractor takes {get_input_space(extractor)}, but observation_space="
            f"{space}: pass an extractor for that space."
        )
    return extractor


def _to_channels_first(space: gym.Space) -> gym.Space:
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, _to_channels_first(item)) for key, item in space.items()])
    if isinstance(space, gym.spaces.Box) and spaces.is_image_space(space) and len(space.shape) == 3:
        low = images.to_planes(space.low[None])[0]
        high = images.to_planes(space.high[None])[0]
        return gym.spaces.Box(low, high, dtype=low.dtype.type)
    return space
