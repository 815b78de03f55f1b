"""Subclasses of imitation's GAIL and AIRL that attach SupCon to the discriminator's logits.

The parents' training loops run unchanged.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from imitation.algorithms.adversarial import airl, common, gail
from imitation.data import types
from imitation.rewards.reward_nets import RewardNet
from imitation.util import util
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv
from torch import nn
from torch.nn import functional as F

from scil_imitation.algorithms import ppo
from scil_imitation.algorithms.adversarial import embedding, samples
from scil_imitation.algorithms.adversarial.reward_nets import (
    ObservationBatch,
    RewardInputs,
    SCILRewardNet,
    SCILShapedRewardNet,
)
from scil_imitation.algorithms.adversarial.samples import TransitionBatch
from scil_imitation.algorithms.adversarial.supcon import DiscriminatorSupCon, Labels, make_supcon
from scil_imitation.algorithms.adversarial.warm_start import (
    EncoderKwargs,
    get_encoder_kwargs,
    init_encoder,
    make_generator,
)
from scil_imitation.augmentation.mirroring import MirrorSpec, make_mirroring
from scil_imitation.augmentation.pipeline import AugmentationPipeline, AugmentationSpec
from scil_imitation.data import episodes
from scil_imitation.data.batches import Batch, BatchFormat
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.sampler import DemonstrationSampler
from scil_imitation.networks.distributions import scale_actions
from scil_imitation.networks.standardization import Standardizer
from scil_imitation.objectives.losses import attach_loss
from scil_imitation.objectives.positives import PositiveRule
from scil_imitation.space_utils import spaces
from scil_imitation.space_utils.action_arrays import as_array
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.discretizer import BinCounts
from scil_imitation.training.gradient_cache import GradientCache
from scil_imitation.training.optimizers import enable_fused_kernel
from scil_imitation.type_aliases import DemonstrationSource, TensorObs
from scil_imitation.utils import torch_state
from scil_imitation.utils.argument_checks import require_count, require_positive

_DEFAULT_WARMUP_ROUNDS = 3


class _SupConAdversarialTrainer(common.AdversarialTrainer):
    """The base of `SCILGAIL` and `SCILAIRL`: SupCon, augmentation and warm starts."""

    _batch_supcon: DiscriminatorSupCon | None = None
    _is_fitted = False
    _has_checked_demonstrations = False

    def __init__(
        self,
        *,
        demonstrations: DemonstrationSource,
        demo_batch_size: int,
        venv: VecEnv,
        gen_algo: BaseAlgorithm | None = None,
        reward_net: RewardNet | None = None,
        supcon_weight: float = 0.1,
        labels: Labels = "actions",
        temperature: float = 0.07,
        positives: PositiveRule = "auto",
        n_bins: BinCounts = 5,
        augmentation: AugmentationSpec = (),
        mirror_actions: MirrorSpec = None,
        warm_start: ActorCriticPolicy | None = None,
        warmup_rounds: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Create the trainer.

        Args:
            demonstrations: `Demonstrations`, or anything that imitation's trainer accepts.
            demo_batch_size: The number of expert samples, and of generator samples, per update.
            venv: The training environment.
            gen_algo: The generator. Optional if there is a `warm_start`.
            reward_net: By default a `SCILRewardNet`, or a `SCILShapedRewardNet` for AIRL.
            supcon_weight: The coefficient of the contrastive loss; 0 gives imitation's algorithm.
            labels: "actions" contrasts the expert's observations by their actions. "source"
                contrasts the expert's observations with the generator's.
            temperature: The temperature of SupCon, as in `SCILBC`.
            positives: The rule that selects positive pairs, as in `SCILBC`.
            n_bins: The number of bins of each continuous action dimension, as in `SCILBC`.
            augmentation: Random transforms of the images that the discriminator trains on.
            mirror_actions: As in `SCILBC`; mirrors half of the discriminator's samples.
            warm_start: A BC policy that initialises the generator and a SCIL reward network.
            warmup_rounds: The number of rounds in which the generator's actor is frozen, while its
                critic and the discriminator train. By default 3 with a `warm_start`, otherwise 0.
            **kwargs: The other arguments of imitation's trainer.

        Raises:
            ValueError: If an argument is invalid, or the demonstrations do not match the spaces.
        """
        require_count("demo_batch_size", demo_batch_size)
        require_positive("supcon_weight", supcon_weight, allow_zero=True)
        observation_space = venv.observation_space
        spaces.require_observation_space(observation_space)
        self.supcon = make_supcon(labels, venv.action_space, temperature, positives, n_bins)
        self.supcon_weight = supcon_weight
        self._labels = labels
        self._augmentation = AugmentationPipeline(augmentation, observation_space)
        self._batch_format = BatchFormat(observation_space, ActionLayout(venv.action_space))
        self._mirroring = make_mirroring(
            mirror_actions,
            self._augmentation.transforms,
            observation_space,
            self._batch_format.layout,
        )
        gen_algo = make_generator(gen_algo, venv, warm_start)
        if warmup_rounds is None:
            warmup_rounds = 0 if warm_start is None else _DEFAULT_WARMUP_ROUNDS
        require_count("warmup_rounds", warmup_rounds, minimum=0)
        self.warmup_rounds = warmup_rounds
        if warmup_rounds and not isinstance(gen_algo.policy, ActorCriticPolicy):
            raise ValueError(
                f"warmup_rounds={warmup_rounds} needs an actor-critic generator, but gen_algo has "
                f"a {type(gen_algo.policy).__name__}: pass a PPO, or warmup_rounds=0."
            )
        if reward_net is None:
            reward_net = self._make_default_reward_net(
                venv, gen_algo, get_encoder_kwargs(warm_start)
            )
        else:
            init_encoder(reward_net, warm_start)
        self._scil_reward_net = embedding.find_scil_reward_net(reward_net)
        is_dict = isinstance(observation_space, gym.spaces.Dict)
        if is_dict and self._scil_reward_net is None:
            raise ValueError(
                f"reward_net is a {type(reward_net).__name__}, which cannot take Dict "
                "observations: pass a SCILRewardNet, or no reward_net."
            )
        if self._scil_reward_net is not None:
            kwargs["disc_opt_kwargs"] = enable_fused_kernel(
                kwargs.get("disc_opt_cls", th.optim.Adam), kwargs.get("disc_opt_kwargs") or {}
            )
        torch_state.keep_freed_memory()
        super().__init__(
            demonstrations=demonstrations,  # type: ignore[arg-type]
            demo_batch_size=demo_batch_size,
            venv=samples.DictSpaceShapeWrapper(venv) if is_dict else venv,
            gen_algo=gen_algo,
            reward_net=reward_net,
            **kwargs,
        )
        if is_dict:
            self.venv = venv
            replay_buffer = samples.DictReplayBuffer(self._gen_replay_buffer.capacity)
            self._gen_replay_buffer = replay_buffer  # type: ignore[assignment]

    def _make_default_reward_net(
        self, venv: VecEnv, gen_algo: BaseAlgorithm, encoder_kwargs: EncoderKwargs
    ) -> RewardNet:
        return SCILRewardNet(venv.observation_space, venv.action_space, **encoder_kwargs)

    def set_demonstrations(self, demonstrations: DemonstrationSource) -> None:
        """Validate and set the demonstrations. The first call fits bins and input statistics."""
        source = samples.load_expert_source(demonstrations)
        if not isinstance(source, Demonstrations):
            if isinstance(source, Sequence):
                for index, batch in enumerate(source):
                    first_step = index * self.demo_batch_size
                    self._batch_format.validate(*episodes.read_batch(batch), first_step)
            super().set_demonstrations(source)  # type: ignore[arg-type]
            self._has_checked_demonstrations = isinstance(source, Sequence)
            return
        loader = samples.make_expert_loader(source, self.demo_batch_size)
        self._check_and_fit(source)
        self._has_checked_demonstrations = True
        self._demo_data_loader = loader
        self._endless_expert_iterator = util.endless_iter(loader)

    def _check_and_fit(self, demonstrations: Demonstrations) -> None:
        batches = DemonstrationSampler(demonstrations, self._batch_format)
        self.supcon.discretizer.fit(batches.get_action_rows())
        self._augmentation.fit_stack_depths(demonstrations)
        if self._scil_reward_net is not None:
            self._scil_reward_net.fit_batches(batches)
        self._is_fitted = True

    def train_gen(
        self, total_timesteps: int | None = None, learn_kwargs: Mapping | None = None
    ) -> None:
        """Train the generator, with its actor frozen during the first `warmup_rounds` rounds."""
        is_warming_up = self._global_step < self.warmup_rounds
        with ppo.freeze_actor(self.gen_algo) if is_warming_up else contextlib.nullcontext():
            super().train_gen(total_timesteps, learn_kwargs)

    def train_disc(
        self, *, expert_samples: Mapping | None = None, gen_samples: Mapping | None = None
    ) -> Mapping[str, float]:
        """Run one discriminator update, and return imitation's statistics and SupCon's metrics."""
        self._supcon_metrics: dict[str, float] = {}
        try:
            stats = super().train_disc(expert_samples=expert_samples, gen_samples=gen_samples)
        finally:
            self._batch_supcon = None
        return {**stats, **self._supcon_metrics}

    def logits_expert_is_high(
        self,
        state: th.Tensor,
        action: th.Tensor,
        next_state: th.Tensor,
        done: th.Tensor,
        log_policy_act_prob: th.Tensor | None = None,
    ) -> th.Tensor:
        """Return the discriminator's (N,) logits, with the SupCon loss attached in `train_disc`."""
        inputs = (state, action, next_state, done)
        compute_logits = super().logits_expert_is_high  # type: ignore[safe-super]
        forward = partial(compute_logits, *inputs, log_policy_act_prob)
        batch_supcon = self._batch_supcon
        if batch_supcon is None:
            return forward()
        logits, embeddings = embedding.run_and_embed(
            self._reward_net, forward, inputs, batch_supcon.row_count
        )
        return attach_loss(logits, self.supcon_weight * batch_supcon.compute_loss(embeddings))

    def _make_disc_train_batches(  # type: ignore[override]
        self, *, gen_samples: Mapping | None = None, expert_samples: Mapping | None = None
    ) -> Iterator[Mapping[str, object]]:
        originals = self._make_minibatches(expert_samples, gen_samples)
        augmented_minibatches = [self._augment_minibatch(minibatch) for minibatch in originals]
        if self.supcon_weight:
            self._batch_supcon = self._make_batch_supcon(augmented_minibatches)
        device = self._reward_net.device
        minibatch_size = self.demo_minibatch_size
        for original, augmented in zip(originals, augmented_minibatches, strict=True):
            names = ("state", "action", "next_state", "done")
            is_expert = th.arange(2 * minibatch_size, device=device) < minibatch_size
            yield dict(zip(names, self._make_reward_inputs(augmented), strict=True)) | {
                "labels_expert_is_one": is_expert.long(),
                "log_policy_act_prob": self._compute_log_probs(original),
            }
        if self._batch_supcon is not None:
            self._supcon_metrics = self._batch_supcon.compute_metrics()
            for name, value in self._supcon_metrics.items():
                self.logger.record(name, value)

    def _make_minibatches(
        self, expert: Mapping | None, generator: Mapping | None
    ) -> list[TransitionBatch]:
        """Return one update's minibatches. A batch that is None is sampled."""
        batch_size = self.demo_batch_size
        minibatch_size = self.demo_minibatch_size
        is_checked = expert is None and self._has_checked_demonstrations
        expert = self._next_expert_batch() if expert is None else expert
        if generator is None:
            if not self._gen_replay_buffer.size():
                raise RuntimeError("The generator's replay buffer is empty: call train_gen first.")
            generator = types.dataclass_quick_asdict(self._gen_replay_buffer.sample(batch_size))
        expert_count = len(expert["acts"])
        generator_count = len(generator["acts"])
        if expert_count != batch_size or generator_count != batch_size:
            raise ValueError(
                f"expert_samples has {expert_count} rows and gen_samples has {generator_count}: "
                f"pass demo_batch_size={batch_size} rows of each."
            )
        if not is_checked:
            self._batch_format.validate(*episodes.read_batch(expert), 0)
        if not self._is_fitted:
            self._check_and_fit(Demonstrations([expert]))
        return [
            samples.concatenate_samples(
                expert, generator, slice(start, start + minibatch_size), self._batch_format
            )
            for start in range(0, batch_size, minibatch_size)
        ]

    def _augment_minibatch(self, minibatch: TransitionBatch) -> TransitionBatch:
        if not self._augmentation.transforms and self._mirroring is None:
            return minibatch
        device = self._reward_net.device
        views: list[TensorObs] = [
            {key: th.as_tensor(part, device=device) for key, part in parts.items()}
            for parts in (minibatch.obs, minibatch.next_obs)
        ]
        actions = minibatch.acts
        if self._mirroring is not None:
            batch = Batch(views[0], th.as_tensor(actions, device=device), {1: views[1]})
            batch = self._mirroring(batch)
            views = [batch.obs, batch.later[1]]
            actions = as_array(batch.acts)
        obs, next_obs = torch_state.apply_with_shared_rng(self._augmentation, views, device)
        return minibatch._replace(
            obs=spaces.split_by_key(obs), acts=actions, next_obs=spaces.split_by_key(next_obs)
        )

    def _make_batch_supcon(self, minibatches: list[TransitionBatch]) -> DiscriminatorSupCon:
        net = self._reward_net
        batch_supcon = DiscriminatorSupCon(self.supcon, self._labels, minibatches, net.device)

        def embed(minibatch: TransitionBatch) -> th.Tensor:
            inputs = self._make_reward_inputs(minibatch)
            return embedding.run_and_embed(
                net, partial(net, *inputs), inputs, batch_supcon.row_count
            )[1]

        if len(minibatches) > 1:
            batch_supcon.fill_cache(GradientCache(net, embed, minibatches, net.device))
        return batch_supcon

    def _make_reward_inputs(self, minibatch: TransitionBatch) -> RewardInputs:
        obs = minibatch.obs.get(spaces.ROOT_KEY, minibatch.obs)
        next_obs = minibatch.next_obs.get(spaces.ROOT_KEY, minibatch.next_obs)
        if self._scil_reward_net is not None:
            return self._scil_reward_net.make_raw_inputs(
                obs, minibatch.acts, next_obs, minibatch.dones
            )
        arrays = map(as_array, (obs, minibatch.acts, next_obs, minibatch.dones))
        return self.reward_train.preprocess(*arrays)

    @th.no_grad()
    def _compute_log_probs(self, minibatch: TransitionBatch) -> th.Tensor | None:
        # SB3 may have transposed the generator's image space to channels-first.
        policy_format = BatchFormat(self.policy.observation_space, self._batch_format.layout)
        batch = policy_format.make_batch(episodes.to_arrays_by_key(minibatch.obs), minibatch.acts)
        obs, acts, *_ = batch.to(self.gen_algo.device)
        if isinstance(self.policy, ActorCriticPolicy):  # imitation scales SAC's actions itself.
            acts = scale_actions(self.policy, acts)
        log_probs = self._get_log_policy_act_prob(obs, acts)  # type: ignore[arg-type]
        return None if log_probs is None else log_probs.reshape(len(acts))


class _GAILRewardNet(gail.RewardNetFromDiscriminatorLogit):
    """GAIL's reward through `base.predict_th`, so that a SCIL network does the preprocessing."""

    def predict_th(
        self,
        state: ObservationBatch,
        action: np.ndarray,
        next_state: ObservationBatch,
        done: np.ndarray,
    ) -> th.Tensor:
        return F.softplus(self.base.predict_th(state, action, next_state, done))  # type: ignore[arg-type]


class SCILGAIL(_SupConAdversarialTrainer, gail.GAIL):
    """imitation's `GAIL`, whose discriminator minimises `its loss + supcon_weight * SupCon`."""

    @cached_property
    def reward_train(self) -> RewardNet:
        """The reward that trains the generator: `-log(1 - D)` for the discriminator D."""
        if self._scil_reward_net is None:
            return self._processed_reward
        return _GAILRewardNet(self._reward_net)

    @property
    def reward_test(self) -> RewardNet:
        """The reward for use after training, which in GAIL is `reward_train`."""
        return self.reward_train

    def _compute_log_probs(self, minibatch: TransitionBatch) -> th.Tensor | None:
        """Skip the policy's forward pass, which GAIL does not use, unless it has side effects."""
        has_side_effects = any(
            isinstance(module, nn.Dropout)
            or (list(module.buffers(recurse=False)) and not isinstance(module, Standardizer))
            for module in self.policy.modules()
        )
        return super()._compute_log_probs(minibatch) if has_side_effects else None


class SCILAIRL(_SupConAdversarialTrainer, airl.AIRL):
    """imitation's `AIRL`, whose discriminator minimises `its loss + supcon_weight * SupCon`."""

    def _make_default_reward_net(
        self, venv: VecEnv, gen_algo: BaseAlgorithm, encoder_kwargs: EncoderKwargs
    ) -> RewardNet:
        return SCILShapedRewardNet(
            venv.observation_space,
            venv.action_space,
            discount_factor=gen_algo.gamma,  # type: ignore[attr-defined]
            **encoder_kwargs,
        )
