"""Behavioural cloning with a supervised contrastive loss."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch as th
from imitation.algorithms import bc
from imitation.util.logger import HierarchicalLogger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from scil_imitation.augmentation.mirroring import MirrorSpec, make_mirroring
from scil_imitation.augmentation.pipeline import AugmentationPipeline, AugmentationSpec
from scil_imitation.data.action_runs import select_future_action_offsets
from scil_imitation.data.batches import BatchFormat
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.sampler import DemonstrationSampler
from scil_imitation.data.sampling_weights import compute_step_weights
from scil_imitation.data.shuffled_loader import ShuffledLoader
from scil_imitation.data.sources import Loader, make_loader
from scil_imitation.data.stack_detection import detect_stack_depths
from scil_imitation.data.streaming_loader import StreamingLoader
from scil_imitation.networks.distributions import apply_action_offset
from scil_imitation.networks.extractors import fit_input_statistics
from scil_imitation.networks.heads import ActionStatistics
from scil_imitation.objectives import Objective, Setting, SupCon
from scil_imitation.objectives.positives import PositiveRule
from scil_imitation.policies import checkpoints
from scil_imitation.policies.actor import Actor, PredictionLoss, require_prediction_loss
from scil_imitation.policies.actor_critic import SCILPolicy
from scil_imitation.policies.encoder import Encoder
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.space_utils import spaces
from scil_imitation.space_utils.discretizer import BinCounts
from scil_imitation.training import checkpoint, distributed
from scil_imitation.training.batch_augmentation import BatchAugmentation
from scil_imitation.training.config import Criterion, LossConfig, Schedule, TrainConfig
from scil_imitation.training.data import TrainingData
from scil_imitation.training.loop import TrainingLoop
from scil_imitation.training.objective_set import ObjectiveSet, build_objectives
from scil_imitation.training.optimizers import has_scheduler, select_optimizer
from scil_imitation.training.presets import PresetOverrides, TrainingPreset, select_preset
from scil_imitation.training.state import TrainerState
from scil_imitation.training.step import TrainingStep
from scil_imitation.type_aliases import DemonstrationSource, PathLike
from scil_imitation.utils import torch_state
from scil_imitation.utils.argument_checks import require_count, require_positive
from scil_imitation.utils.frozen_modules import track_frozen_modules
from scil_imitation.utils.precision import Precision, require_precision

_CPU = th.device("cpu")


class SCILBC(bc.BC):
    """imitation's `BC`, minimising `prediction loss + supcon_weight * SupCon(embedding, action)`.

    Every argument of `BC` keeps its name, meaning and default value.

    Args:
        rng: Seeds the initial weights of a policy built here, the batches and any dropout.
        policy: Any SB3 `ActorCriticPolicy`; by default, a `SCILPolicy`.
        demonstrations: `Demonstrations`, or anything that `BC` accepts.
        validation: The fraction of the steps to hold out, in whole episodes or blocks of a long
            one; or other demonstrations.
        supcon_weight: The weight of the contrastive loss; 0 is plain behavioural cloning.
        temperature: SupCon's temperature.
        positives: Which pairs of actions are positives. "bins" is the paper's rule, and
            "sequence" gives soft positives from similar future actions.
        n_bins: The number of bins of every continuous action dimension; or one number for each;
            or a dict that gives either for subspaces of the action space.
        prediction_loss: "likelihood" is the policy's own: cross-entropy, Gaussian likelihood or
            InfoNCE. "squared_error" replaces the Gaussian likelihood.
        precision: The features extractor's floating-point type. "auto" is "bf16" for images on
            hardware with native support, and "fp32" otherwise. Weights and losses are fp32.
        weight_decay: Decoupled weight decay, with which Adam becomes AdamW.
        max_shift: Training images are translated at random by up to this many pixels.
        history_dropout: The probability that a training frame stack repeats its newest frame.
        change_weight: The maximum sampling weight of steps just after a change of action,
            relative to the other steps; 1 is uniform sampling.
        average_weights: Whether `train` ends on a running average of the weights.
        augmentation: Further augmentations of training images: names, or functions.
        mirror_actions: How actions change when an image is mirrored, which turns on mirroring.
            For Discrete actions, a sequence of each action's mirror image; see `MirrorTable`.
        objectives: Auxiliary losses on the embedding. The trainer's `objectives` are copies.
        extra_rollouts: Rollouts of any policy, for the objectives that need no expert.
        prediction_weight: The weight of BC's loss; 0 pretrains the encoder on the objectives alone.

    With our policies, `average_weights` defaults to True for images, and `history_dropout` and
    `change_weight` to 0.5 and 5 for frame stacks. Otherwise all three are off. With a
    `FlowPolicy`, or our policies on vectors, the default Adam becomes AdamW with a learning rate
    of 2e-3 and a `weight_decay` of 0.1.

    Raises:
        ValueError: If an argument is not valid, or the demonstrations do not fit the spaces.
    """

    def __init__(
        self,
        *,
        observation_space: gym.Space,
        action_space: gym.Space,
        rng: np.random.Generator,
        policy: ActorCriticPolicy | None = None,
        demonstrations: DemonstrationSource | None = None,
        batch_size: int = 32,
        minibatch_size: int | None = None,
        optimizer_cls: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: Mapping[str, object] | None = None,
        ent_weight: float = 1e-3,
        l2_weight: float = 0.0,
        device: str | th.device = "auto",
        custom_logger: HierarchicalLogger | None = None,
        validation: float | DemonstrationSource | None = None,
        supcon_weight: float = 0.1,
        temperature: float = 0.07,
        positives: PositiveRule = "auto",
        n_bins: BinCounts = 5,
        prediction_loss: PredictionLoss = "likelihood",
        precision: Precision = "auto",
        weight_decay: float | None = None,
        max_shift: int = 0,
        history_dropout: float | None = None,
        change_weight: float | None = None,
        average_weights: bool | None = None,
        augmentation: AugmentationSpec = None,
        mirror_actions: MirrorSpec = None,
        objectives: Sequence[Objective] = (),
        extra_rollouts: DemonstrationSource | None = None,
        prediction_weight: float = 1.0,
    ) -> None:
        _check_batch_sizes(batch_size, minibatch_size or batch_size)
        require_positive("supcon_weight", supcon_weight, allow_zero=True)
        require_positive("prediction_weight", prediction_weight, allow_zero=True)
        require_precision(precision)
        spaces.require_observation_space(observation_space)
        if not isinstance(rng, np.random.Generator):
            raise ValueError(f"rng={rng!r} is not valid: pass np.random.default_rng(seed).")
        self.supcon = SupCon(action_space, temperature, positives, n_bins)
        self.supcon_weight = supcon_weight
        self.precision = precision
        self.prediction_loss = prediction_loss
        self._positives = positives
        self._n_bins = n_bins
        calculator = bc.BehaviorCloningLossCalculator(ent_weight, l2_weight)
        self._loss_config = LossConfig(calculator, prediction_weight)

        if policy is None:
            with torch_state.use_seeded_rng(rng, _CPU):
                policy = SCILPolicy(observation_space, action_space)
        _check_policy_spaces(policy, observation_space, action_space)
        require_prediction_loss(prediction_loss, policy)
        apply_action_offset(policy)
        track_frozen_modules(policy)
        self._format = BatchFormat.from_policy(policy)
        self._augmentation = AugmentationPipeline(augmentation, policy.observation_space)
        self._mirroring = make_mirroring(
            mirror_actions,
            self._augmentation.transforms,
            policy.observation_space,
            self._format.layout,
        )
        overrides = {
            "max_shift": max_shift,
            "history_dropout": history_dropout,
            "change_weight": change_weight,
            "average_weights": average_weights,
            "weight_decay": weight_decay,
        }
        self._preset_overrides = cast(
            PresetOverrides, {name: value for name, value in overrides.items() if value is not None}
        )
        preset = select_preset(policy, self._preset_overrides, has_frame_stacks=False)
        preset.validate(policy.observation_space)
        optimizer_cls, optimizer_kwargs = select_optimizer(
            optimizer_cls, optimizer_kwargs or {}, preset
        )

        # The demonstrations are set last, as BC would set them before the policy and `rng` exist.
        super().__init__(
            observation_space=policy.observation_space,
            action_space=action_space,
            rng=rng,
            policy=policy,
            batch_size=batch_size,
            minibatch_size=minibatch_size,
            optimizer_cls=optimizer_cls,
            optimizer_kwargs=optimizer_kwargs,
            ent_weight=ent_weight,
            l2_weight=l2_weight,
            device=distributed.init_process_group(device),
            custom_logger=custom_logger,
        )
        if weight_decay is not None or (preset.weight_decay and optimizer_cls is th.optim.AdamW):
            # BC refuses this option in `optimizer_kwargs`.
            self.optimizer.defaults["weight_decay"] = preset.weight_decay
            self.optimizer.param_groups[0]["weight_decay"] = preset.weight_decay
        self.observation_space = observation_space
        self._state = TrainerState(distributed.broadcast_object(int(rng.integers(2**62))))
        self._data: TrainingData | None = None
        self._loaded_fingerprint: str | None = None
        self._checkpoint_path: PathLike | None = None
        self._validation_fraction: float | None = None
        self._validation_sampler: DemonstrationSampler | None = None
        if isinstance(validation, numbers.Real | float):
            self._validation_fraction = float(validation)
        elif validation is not None:
            self._validation_sampler = DemonstrationSampler(
                Demonstrations(validation), self._format
            )
        self._init_objectives(objectives, extra_rollouts)
        if demonstrations is not None:
            self.set_demonstrations(demonstrations)

    def _init_objectives(
        self, objectives: Sequence[Objective], extra_rollouts: DemonstrationSource | None
    ) -> None:
        encoder = Encoder(self.policy, self.precision)
        setting = Setting(self._format.observation_space, self._format.layout, encoder)
        with torch_state.use_seeded_rng(np.random.default_rng(self._state.seed), _CPU):
            built = build_objectives(objectives, setting)
        self.objectives = th.nn.ModuleList(built).to(self.policy.device)
        if parameters := [w for w in self.objectives.parameters() if w.requires_grad]:
            self.optimizer.add_param_group({"params": parameters})
        if not (self.prediction_weight or any(item.weight for item in [self.supcon, *built])):
            raise ValueError("Every weight is 0, so nothing would train: pass objectives.")
        self._steps_ahead = {objective.steps_ahead for objective in built} - {0}
        self._extra_sampler: DemonstrationSampler | None = None
        if extra_rollouts is not None:
            if all(objective.needs_expert for objective in built):
                raise ValueError("No objective can learn from extra_rollouts: pass one, as VAE().")
            self._extra_sampler = DemonstrationSampler(Demonstrations(extra_rollouts), self._format)
            self._extra_sampler.steps_ahead = self._steps_ahead

    @property
    def supcon_weight(self) -> float:
        return self.supcon.weight

    @supcon_weight.setter
    def supcon_weight(self, weight: float) -> None:
        self.supcon.weight = weight

    @property
    def prediction_weight(self) -> float:
        return self._loss_config.prediction_weight

    @prediction_weight.setter
    def prediction_weight(self, weight: float) -> None:
        self._loss_config.prediction_weight = weight

    @property
    def loss_calculator(self) -> bc.BehaviorCloningLossCalculator:
        return cast(bc.BehaviorCloningLossCalculator, self._loss_config.calculator)

    @loss_calculator.setter
    def loss_calculator(self, calculator: bc.BehaviorCloningLossCalculator) -> None:
        self._loss_config.calculator = calculator

    @property
    def history(self) -> list[dict[str, float | None]]:
        """The logged metrics, each row with its number of `updates`; thinned past 4,096 rows."""
        return self._state.history

    @property
    def _modules(self) -> checkpoint.TrainedModules:
        return checkpoint.TrainedModules(self.policy, self.objectives, self.supcon.discretizer)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        # imitation's DAgger pickles the trainer, and BC leaves this logger without an output.
        self._bc_logger._logger = self.logger

    def set_demonstrations(self, demonstrations: DemonstrationSource) -> None:
        """Validate and use `demonstrations`. The first fix the bins and the input statistics."""
        state = self._state
        rng = np.random.default_rng(state.seed)
        shard = distributed.get_rank(), distributed.get_world_size()
        validation_sampler = self._validation_sampler
        assignments = dict(state.validation_assignments)
        with torch_state.use_seeded_rng(rng, _CPU):
            loader = make_loader(
                demonstrations, self._format, self.minibatch_size, self.batch_size, shard
            )
            if isinstance(loader, StreamingLoader):
                self._check_accepts_batches()
            if (fraction := self._validation_fraction) is not None:
                loader, validation_sampler = loader.split(fraction, rng, assignments)
            self._fit_statistics(loader)

        depths = dict.fromkeys(spaces.get_image_subspaces(self._format.observation_space), 1)
        if isinstance(loader, ShuffledLoader):
            if self._select_preset(has_frame_stacks=True).needs_frame_stack_detection:
                depths |= detect_stack_depths(loader.demonstrations, list(depths))
            self._augmentation.fit_stack_depths(loader.demonstrations)
            loader.steps_ahead = self._steps_ahead
            if self.supcon.compares_sequences and not loader.action_offsets:
                loader.action_offsets = select_future_action_offsets(loader.demonstrations)
        data = TrainingData(loader, validation_sampler, self._extra_sampler, depths)
        change_weight = self._select_preset(data.has_frame_stacks).change_weight
        if isinstance(loader, ShuffledLoader) and change_weight > 1:
            loader.weights = compute_step_weights(loader.demonstrations, change_weight)

        if not self._can_continue_on(data):
            state.reset_for_new_demonstrations()
        state.validation_assignments = assignments
        self._data = data
        if isinstance(loader, ShuffledLoader) and loader.demonstrations.preprocessing is not None:
            vars(self.policy)["preprocessing"] = loader.demonstrations.preprocessing

    def _check_accepts_batches(self) -> None:
        """Raise ValueError if training needs consecutive steps, which a user's batches lack."""
        needs_episodes = {
            "An objective needs later observations": self._steps_ahead,
            "The policy needs consecutive steps": self._format.action_offsets,
            "positives='sequence' needs consecutive actions": self.supcon.compares_sequences,
        }
        for reason, applies in needs_episodes.items():
            if applies:
                raise ValueError(
                    f"{reason}, which batches of your own do not hold: pass trajectories, or "
                    "Demonstrations."
                )

    def _can_continue_on(self, data: TrainingData) -> bool:
        """Return whether `data` is that of the loaded checkpoint, or of the unfinished run."""
        is_interrupted = self._state.run is not None
        if self._data is None:
            is_loaded = is_interrupted or self._state.update_count > 0
            return is_loaded and data.matches_fingerprint(self._loaded_fingerprint)
        fingerprint = self._data.fingerprint if is_interrupted else None
        return fingerprint is not None and data.matches_fingerprint(fingerprint)

    def _select_preset(self, has_frame_stacks: bool) -> TrainingPreset:
        return select_preset(self.policy, self._preset_overrides, has_frame_stacks=has_frame_stacks)

    def _fit_statistics(self, loader: Loader) -> None:
        discretizer = self.supcon.discretizer
        modules = [*self.policy.modules(), *self.objectives.modules()]
        action_statistics = [module for module in modules if isinstance(module, ActionStatistics)]
        if action_statistics or not discretizer.is_fitted:
            rows = loader.get_action_rows()
            discretizer.fit(rows)
            for statistics in action_statistics:
                statistics.fit(rows[:, discretizer.layout.continuous_columns])
        discretizer.load_state_dict(distributed.broadcast_object(discretizer.state_dict()))
        extractors = self.policy.pi_features_extractor, self.policy.vf_features_extractor
        fit_input_statistics(extractors, self.policy, lambda: (b.obs for b in loader.sample()))
        if isinstance(self.policy, FlowPolicy):
            self.policy.fit_statistics(loader.sample)
        for objective in self._modules.list_objectives():
            objective.fit(loader)

    def train(
        self,
        *,
        n_epochs: int | None = None,
        n_batches: int | None = None,
        on_epoch_end: Callable[[], None] | None = None,
        on_batch_end: Callable[[], None] | None = None,
        log_interval: int = 500,
        log_rollouts_venv: VecEnv | None = None,
        log_rollouts_n_episodes: int = 5,
        progress_bar: bool = True,
        reset_tensorboard: bool = False,
        lr_schedule: Schedule = "auto",
        keep_best: Criterion = None,
        patience: int | None = None,
        checkpoint_path: PathLike | None = None,
        checkpoint_interval: int = 1000,
    ) -> None:
        """Train for `n_epochs` or for `n_batches`, with the arguments of `BC.train` and these:

        Args:
            lr_schedule: "constant", "linear", "cosine", "warmup_cosine" (3% linear warm-up), or a
                function from the remaining fraction of this call to a factor on the learning
                rate. "auto" is "warmup_cosine" with the default AdamW, and else "constant".
            keep_best: End on the weights that were best when logged: by "validation_loss",
                "validation_accuracy", "validation_error", the "return" in `log_rollouts_venv`, or
                a function from the policy to a score.
            patience: Stop after this many evaluations without a new best score; by default, of
                the validation loss.
            checkpoint_path: Where to `save` at each interval and at the end.
            checkpoint_interval: In updates.
        """
        config = TrainConfig(
            n_epochs=n_epochs,
            n_batches=n_batches,
            on_epoch_end=on_epoch_end,
            on_batch_end=on_batch_end,
            log_interval=log_interval,
            log_rollouts_venv=log_rollouts_venv,
            log_rollouts_n_episodes=log_rollouts_n_episodes,
            progress_bar=progress_bar,
            lr_schedule=self._select_schedule(n_batches) if lr_schedule == "auto" else lr_schedule,
            keep_best=keep_best,
            patience=patience,
            checkpoint_path=checkpoint_path,
            checkpoint_interval=checkpoint_interval,
        )
        loop = self._make_loop(config)
        if reset_tensorboard:
            self._bc_logger.reset_tensorboard_steps()
        self._checkpoint_path = config.checkpoint_path
        loop.finish_run(loop.start_run())

    def _select_schedule(self, n_batches: int | None) -> str:
        """Return the preset's schedule, if it suits the optimiser and the run's length is known."""
        has_stored_data = self._data is not None and isinstance(self._data.train, ShuffledLoader)
        is_length_known = n_batches is not None or has_stored_data
        is_adamw = type(self.optimizer) is th.optim.AdamW
        if is_length_known and is_adamw and not has_scheduler(self.optimizer):
            return self._select_preset(has_frame_stacks=False).lr_schedule
        return "constant"

    def resume(self, **arguments: object) -> None:
        """Finish the call of `train` that was interrupted, or saved in mid-run, if there is one.

        Args:
            **arguments: Those of that call which a file cannot hold: functions and environments.
                If the call wrote checkpoints, a loaded trainer writes them to the file that it
                was loaded from, unless `checkpoint_path` is given.
        """
        if self._state.is_run_abandoned:
            raise ValueError(
                "The interrupted call of train ran on other demonstrations than those that "
                "set_demonstrations was given since: call train to start a new one."
            )
        if (run := self._state.run) is None:
            return
        if run.writes_checkpoints:
            arguments.setdefault("checkpoint_path", self._checkpoint_path)
        config = TrainConfig.from_stored_arguments(run.arguments, arguments)
        loop = self._make_loop(config)
        self._checkpoint_path = config.checkpoint_path
        run.writes_checkpoints = config.checkpoint_path is not None
        loop.finish_run(run)

    def _make_loop(self, config: TrainConfig) -> TrainingLoop:
        if (data := self._data) is None:
            raise ValueError(
                "There are no demonstrations: pass demonstrations=, or call set_demonstrations."
            )
        preset = self._select_preset(data.has_frame_stacks)
        actor = Actor(self.policy, self.precision, self.prediction_loss)
        step = TrainingStep(
            actor=actor,
            objectives=ObjectiveSet([self.supcon, *self._modules.list_objectives()], actor.encoder),
            optimizer=self.optimizer,
            loss_config=self._loss_config,
            augmentation=BatchAugmentation(
                preset, data.stack_depths, self._augmentation, self._mirroring
            ),
            minibatches_per_batch=self.batch_size // self.minibatch_size,
        )
        return TrainingLoop(
            config=config,
            state=self._state,
            step=step,
            data=data,
            batch_size=self.batch_size,
            average_weights=preset.average_weights,
            logger=self._bc_logger,
            rng=self.rng,
            save=self.save,
        )

    def save(self, path: PathLike) -> None:
        """Write the policy and all that training needs to continue exactly, in one atomic file.

        In distributed training only rank 0 writes.
        """
        if distributed.get_rank() == 0:
            checkpoints.write_checkpoint(path, self.policy, self.make_checkpoint_section())

    def make_checkpoint_section(self) -> checkpoint.TrainerSection:
        """Return what `save` stores beside the policy."""
        settings: dict[str, object] = {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "batch_size": self.batch_size,
            "minibatch_size": self.minibatch_size,
            "validation": self._validation_fraction,
            "supcon_weight": self.supcon_weight,
            "temperature": self.supcon.loss.temperature,
            "positives": self._positives,
            "n_bins": self._n_bins,
            "prediction_loss": self.prediction_loss,
            "prediction_weight": self.prediction_weight,
            "precision": self.precision,
            "augmentation": self._augmentation.transforms,
            "mirror_actions": None if self._mirroring is None else self._mirroring.mirror_actions,
            **self._preset_overrides,
        }
        if type(self.loss_calculator) is bc.BehaviorCloningLossCalculator:
            settings["ent_weight"] = self.loss_calculator.ent_weight
            settings["l2_weight"] = self.loss_calculator.l2_weight
        return checkpoint.make_trainer_section(
            self._modules,
            self.optimizer,
            self._state,
            settings=settings,
            has_extra_rollouts=self._extra_sampler is not None,
            fingerprint=self._loaded_fingerprint if self._data is None else self._data.fingerprint,
            log_step=self._bc_logger._tensorboard_step,
        )

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        demonstrations: DemonstrationSource | None = None,
        device: str | th.device = "auto",
        **arguments: object,
    ) -> "SCILBC":
        """Return the trainer that `save` wrote. No pickle is executed, and nothing is imported.

        Args:
            path: The file.
            demonstrations: What it trained on. Others are refused while a call is unfinished.
            device: Where to train.
            **arguments: What a file cannot hold: `custom_logger`, `extra_rollouts`, demonstrations
                as `validation`, and an `augmentation` or `objectives` with functions in them.
        """
        policy, section = checkpoints.read_checkpoint(path, distributed.init_process_group(device))
        trainer = cls.from_checkpoint_section(policy, section, **arguments)
        trainer._checkpoint_path = Path(path).expanduser().absolute()
        if demonstrations is not None:
            was_interrupted = trainer._state.run is not None
            trainer.set_demonstrations(demonstrations)
            if was_interrupted and trainer._state.run is None:
                raise ValueError(
                    f"{path} was saved in mid-run on other demonstrations: pass those. To train "
                    "on new ones, load without any and call set_demonstrations."
                )
        return trainer

    @classmethod
    def from_checkpoint_section(
        cls, policy: ActorCriticPolicy, section: checkpoint.TrainerSection, **arguments: object
    ) -> "SCILBC":
        """Undo `make_checkpoint_section`, on the device of `policy`."""
        settings: dict[str, Any] = checkpoint.get_constructor_arguments(section, arguments)
        trainer = cls(policy=policy, rng=np.random.default_rng(0), device=policy.device, **settings)
        trainer.optimizer, trainer._state = checkpoint.restore_trainer(section, trainer._modules)
        trainer._loaded_fingerprint = section["fingerprint"]
        trainer._bc_logger._tensorboard_step = section["log_step"]
        return trainer


def _check_batch_sizes(batch_size: int, minibatch_size: int) -> None:
    require_count("batch_size", batch_size)
    require_count("minibatch_size", minibatch_size)
    if batch_size % minibatch_size:
        raise ValueError(
            f"batch_size={batch_size} is not a multiple of minibatch_size={minibatch_size}: "
            "pass a minibatch_size that divides it."
        )


def _check_policy_spaces(
    policy: object, observation_space: gym.Space, action_space: gym.Space
) -> None:
    if not isinstance(policy, ActorCriticPolicy):
        raise ValueError(
            f"policy={policy!r} is not an ActorCriticPolicy: pass one, such as PPO(...).policy, "
            "or None."
        )
    same_observations = spaces.is_equal_up_to_layout(policy.observation_space, observation_space)
    if not same_observations or policy.action_space != action_space:
        raise ValueError(
            f"The policy maps {policy.observation_space} to {policy.action_space}, but the trainer "
            f"was given {observation_space} and {action_space}: build both from the same spaces."
        )
