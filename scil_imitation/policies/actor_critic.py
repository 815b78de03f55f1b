"""The default policy of `SCILBC`, and its energy-based variant."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import preprocessing
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from scil_imitation.networks import extractors, pretrained
from scil_imitation.networks.distributions import apply_action_offset
from scil_imitation.networks.energy import EnergyHead
from scil_imitation.networks.heads import GaussianHead, MixedHead
from scil_imitation.networks.sampling import sample_at_temperature
from scil_imitation.policies import checkpoints
from scil_imitation.serialization.registry import register
from scil_imitation.space_utils.action_conversion import cast_actions
from scil_imitation.space_utils.action_layout import ActionLayout, is_composite_space
from scil_imitation.space_utils.observations import Observation, ObservationConverter
from scil_imitation.space_utils.spaces import (
    get_image_subspaces,
    require_observation_space,
    split_by_key,
)
from scil_imitation.space_utils.start_offset import StartOffset
from scil_imitation.type_aliases import PathLike
from scil_imitation.utils.argument_checks import require_count, require_positive
from scil_imitation.utils.frozen_modules import track_frozen_modules

# These exact classes never hold pretrained weights, so `ortho_init` may overwrite theirs.
_UNTRAINED_EXTRACTOR_CLASSES = (
    extractors.VectorExtractor,
    extractors.ImageExtractor,
    extractors.DictExtractor,
    NatureCNN,
    CombinedExtractor,
)


class _ZeroBasedPolicy(BasePolicy):
    """Subtracts the `start` of discrete observations before SB3 one-hot encodes them.

    It follows `ActorCriticPolicy` in the MRO, as all methods of that class call
    `super().extract_features`.
    """

    @cached_property
    def _start_offset(self) -> StartOffset:
        return StartOffset(self.observation_space)

    def extract_features(
        self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor
    ) -> th.Tensor:
        return super().extract_features(self._start_offset.subtract(obs), features_extractor)


@register("scil_policy")
class SCILPolicy(ActorCriticPolicy, _ZeroBasedPolicy):  # type: ignore[misc]
    """An SB3 policy with linear heads on a trainable extractor chosen by the observation space.

    Tensors of Dict or Tuple actions have shape (N, columns), with the subspaces flattened in order.

    Args:
        observation_space: Vectors, discrete values, images in any layout, or a Dict of them.
        action_space: Discrete, MultiDiscrete, MultiBinary, Box, or a Dict or Tuple of them.
        lr_schedule: For the policy's own optimiser, which reinforcement learning uses and
            `SCILBC` does not.
        network: For images: "deep", "pooled", "nature", "impala" or "auto"; or a pretrained
            model, such as "timm/resnet18.a1_in1k", with the suffix ":frozen" to keep it fixed.
        action_temperature: The initial value of the attribute `action_temperature`.
        **kwargs: The other arguments of `ActorCriticPolicy`. A custom `features_extractor_class`
            keeps the weights that its constructor sets: `ortho_init` does not apply to it.

    Raises:
        ValueError: If a space or `network` is unsupported, or if `use_sde=True` with Dict or Tuple
            actions.
    """

    # The value for a policy that release 0.1.0 pickled, whose constructor is not called.
    _action_temperature = 1.0
    # The arguments that build the default layers of release 0.1.0, for `load_state_dict`.
    _released_kwargs: dict[str, Any] | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule | None = None,
        *,
        network: str = "auto",
        action_temperature: float = 1.0,
        **kwargs: Any,
    ) -> None:
        require_observation_space(observation_space)
        self._layout = ActionLayout(action_space)
        extractors.require_network(network)
        if kwargs.get("use_sde") and is_composite_space(action_space):
            raise ValueError(
                f"use_sde=True needs a Box action space, not {action_space}: pass use_sde=False."
            )
        if "features_extractor_class" not in kwargs:
            has_continuous_actions = len(self._layout.continuous_columns) > 0
            extractor_class, defaults = extractors.select_extractor(
                observation_space, network, has_continuous_actions=has_continuous_actions
            )
            overrides = kwargs.get("features_extractor_kwargs") or {}
            kwargs["features_extractor_class"] = extractor_class
            kwargs["features_extractor_kwargs"] = defaults | overrides
            kwargs.setdefault("net_arch", [])
            # An SB3 algorithm passes both of these arguments.
            if lr_schedule is not None and "use_sde" in kwargs:
                released = extractors.get_released_kwargs(observation_space, network) | overrides
                self._released_kwargs = kwargs | {"features_extractor_kwargs": released}
        schedule = lr_schedule or self._dummy_schedule
        super().__init__(observation_space, _make_flat_space(self._layout), schedule, **kwargs)
        self.action_space = action_space
        self.action_temperature = action_temperature
        self._check_pretrained_network(network)
        apply_action_offset(self)
        track_frozen_modules(self)

    def _check_pretrained_network(self, network: str) -> None:
        """Raise ValueError if a timm model is unused, or would receive unscaled pixels."""
        has_timm_model = any(
            isinstance(module, pretrained.TimmExtractor) for module in self.modules()
        )
        if pretrained.is_timm_network(network) and not has_timm_model:
            raise ValueError(
                f"network={network!r} needs image observations and no features_extractor_class, "
                f"but the policy has a {type(self.features_extractor).__name__} over "
                f"{self.observation_space}: omit network."
            )
        image_spaces = get_image_subspaces(self.observation_space).values()
        needs_scaling = has_timm_model and any(map(preprocessing.is_image_space, image_spaces))
        if needs_scaling and not self.normalize_images:
            raise ValueError(
                "A timm network expects uint8 images to be divided by 255, but "
                "normalize_images=False: omit normalize_images."
            )

    @property
    def action_temperature(self) -> float:
        """The temperature T at which `predict` samples: 1 is the learnt distribution, 0 its mode.

        Logits are divided by T, and a Gaussian's variance is multiplied by T. Losses, validation
        metrics and PPO's rollouts always use the learnt distribution. Assigning anything but a
        finite, non-negative number raises `ValueError`.
        """
        return self._action_temperature

    @action_temperature.setter
    def action_temperature(self, value: float) -> None:
        require_positive("action_temperature", value, allow_zero=True)
        self._action_temperature = float(value)

    def _build(self, lr_schedule: Schedule) -> None:
        custom_modules: set[nn.Module] = set()
        for extractor in (self.pi_features_extractor, self.vf_features_extractor):
            if type(extractor) not in _UNTRAINED_EXTRACTOR_CLASSES:
                custom_modules.update(extractor.modules())
            for part in extractor.modules():
                # Orthogonal weights would make residual branches larger than the linear path.
                is_residual = isinstance(part, extractors.VectorExtractor) and part.is_residual
                if is_residual or isinstance(part, pretrained.TimmExtractor):
                    custom_modules.update(part.modules())

        def init_weights(module: nn.Module, gain: float = 1) -> None:
            if module not in custom_modules:
                default_init_weights(module, gain)

        # SB3 applies `self.init_weights` to every module, including those of the extractor.
        default_init_weights = self.init_weights
        vars(self)["init_weights"] = init_weights
        super()._build(lr_schedule)
        del vars(self)["init_weights"]
        if isinstance(self.action_space, spaces.Box) and not self.use_sde:
            del self.log_std
            n_features = self.mlp_extractor.latent_dim_pi
            self.action_net = MixedHead(n_features, self._layout, self._make_continuous_head)
            optimizer_kwargs = {"lr": lr_schedule(1), **self.optimizer_kwargs}
            self.optimizer = self.optimizer_class(self.parameters(), **optimizer_kwargs)

    def _make_continuous_head(self, n_features: int, layout: ActionLayout) -> nn.Module:
        return GaussianHead(n_features, layout, self.log_std_init)

    # `MixedHead` returns an `ActionDistribution`, which need not subclass SB3's `Distribution`.
    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Any:
        if isinstance(self.action_net, MixedHead):
            return self.action_net(latent_pi)
        return super()._get_action_dist_from_latent(latent_pi)

    def forward(
        self, obs: th.Tensor, deterministic: bool = False
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Return the actions, their (N, 1) values and their (N,) log-probabilities."""
        if not is_composite_space(self.action_space):
            return super().forward(obs, deterministic)
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        if deterministic or self.action_temperature == 1:
            return super()._predict(observation, deterministic)
        tensor = next(iter(split_by_key(observation).values()))
        distribution = self.get_distribution(observation)
        return sample_at_temperature(
            distribution, self.action_temperature, len(tensor), tensor.device
        )

    @cached_property
    def _observation_converter(self) -> ObservationConverter:
        return ObservationConverter(self.observation_space)

    def obs_to_tensor(self, observation: Observation) -> tuple[PyTorchObs, bool]:
        """Return a batch of tensors in the space's layout, and whether `observation` was a batch.

        Raises:
            ValueError: If the keys, a shape or the scale of an image do not match the space.
        """
        return self._observation_converter.convert(observation, self.device)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return elements of the action space, and `state`, as SB3's `predict` does.

        For a Dict or Tuple action space, one action is a dict or tuple, and a batch is an array of
        such objects, which `VecEnv.step` accepts.

        Args:
            observation: One observation or a batch. Images may be channels-first or channels-last,
                and any array-like, such as `LazyFrames`.
            state: Returned unchanged, as the policy is not recurrent.
            episode_start: Ignored, for the same reason.
            deterministic: Whether to return the mode of the distribution instead of a sample at
                `action_temperature`.

        Raises:
            ValueError: If the keys, a shape or the scale of an image do not match the space.
        """
        if is_composite_space(self.action_space):
            self.set_training_mode(False)
            obs, is_batch = self.obs_to_tensor(observation)
            with th.no_grad():
                actions = self._layout.unflatten(self._predict(obs, deterministic).cpu().numpy())
            return actions if is_batch else actions[0], state
        actions, state = super().predict(observation, state, episode_start, deterministic)  # type: ignore[arg-type]
        # SB3 has clipped the actions.
        return cast_actions(actions, self.action_space), state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load weights as torch does, also from a `PPO(SCILPolicy, env)` archive of release 0.1.0.

        Such an archive names no extractor, so the policy first rebuilds itself with its layers.
        """
        prefix = "features_extractor."
        names = {name.removeprefix(prefix) for name in state_dict if name.startswith(prefix)}
        kwargs = self._released_kwargs
        if strict and kwargs and names != self.features_extractor.state_dict().keys():
            extractor_kwargs = kwargs["features_extractor_kwargs"]
            extractor = self.features_extractor_class(self.observation_space, **extractor_kwargs)
            if names == extractor.state_dict().keys():
                device = self.device
                SCILPolicy.__init__(self, self.observation_space, self.action_space, **kwargs)
                self.to(device)
        return super().load_state_dict(state_dict, strict, assign)

    def save(self, path: PathLike) -> None:
        """Write the policy to `path` with `save_policy`. Unlike SB3's format, it has no pickle."""
        checkpoints.save_policy(self, path)

    @classmethod
    def load(cls, path: PathLike, device: th.device | str = "auto") -> Any:
        """Return the policy in `path` by `load_policy`, with the class that it was saved with."""
        return checkpoints.load_policy(path, device)

    def _get_constructor_parameters(self) -> dict[str, object]:
        parameters = super()._get_constructor_parameters()
        if self.features_extractor_class in (pretrained.TimmExtractor, extractors.DictExtractor):
            # A rebuilt policy receives this one's weights, as in `to_ppo` and `PPO.load`.
            parameters["features_extractor_kwargs"] = {
                name: pretrained.disable_download(value)
                for name, value in self.features_extractor_kwargs.items()
            }
        if self.action_temperature != 1:
            parameters["action_temperature"] = self.action_temperature
        return parameters | {"share_features_extractor": self.share_features_extractor}


@register("energy_policy")
class EnergyPolicy(SCILPolicy):
    """An energy-based policy, which can represent multimodal continuous actions.

    Continuous dimensions are trained by InfoNCE, and binary and categorical ones by cross-entropy.

    Args:
        observation_space: As in `SCILPolicy`.
        action_space: As in `SCILPolicy`.
        lr_schedule: As in `SCILPolicy`.
        n_negatives: The number of InfoNCE negatives for each demonstrated action.
        n_candidates: The number of actions that each iteration of `predict`'s search scores.
        **kwargs: The other arguments of `SCILPolicy`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule | None = None,
        *,
        n_negatives: int = 64,
        n_candidates: int = 128,
        **kwargs: Any,
    ) -> None:
        require_count("n_negatives", n_negatives)
        require_count("n_candidates", n_candidates)
        if kwargs.get("use_sde"):
            raise ValueError(
                "use_sde=True needs a Gaussian policy: pass use_sde=False, or use SCILPolicy."
            )
        self._head_kwargs = {"n_negatives": n_negatives, "n_candidates": n_candidates}
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _make_continuous_head(self, n_features: int, layout: ActionLayout) -> nn.Module:
        return EnergyHead(n_features, layout, **self._head_kwargs)

    def _get_constructor_parameters(self) -> dict[str, object]:
        return super()._get_constructor_parameters() | self._head_kwargs


def _make_flat_space(layout: ActionLayout) -> spaces.Space:
    """Return a space that SB3 can build heads for: not composite, and 1-D if it is discrete."""
    space = layout.space
    if is_composite_space(space):
        return spaces.Box(-1, 1, (layout.size,))
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec.ravel())
    return spaces.MultiBinary(layout.size) if isinstance(space, spaces.MultiBinary) else space
