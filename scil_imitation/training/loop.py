"""One call of `train`: its updates, and the evaluations, checkpoints and callbacks between them."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import numpy as np
from imitation.algorithms.bc import BCLogger, BCTrainingMetrics
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from scil_imitation.data.batches import Batch
from scil_imitation.data.shuffled_loader import ShuffledLoader
from scil_imitation.objectives import SupCon
from scil_imitation.training import distributed, normalization
from scil_imitation.training.batch_iterator import BatchIterator
from scil_imitation.training.checkpoint_writer import CheckpointWriter
from scil_imitation.training.config import TrainConfig
from scil_imitation.training.data import TrainingData
from scil_imitation.training.evaluator import EvaluationResult, Evaluator
from scil_imitation.training.interrupts import DeferredInterrupt
from scil_imitation.training.optimizers import schedule_learning_rate
from scil_imitation.training.state import RunState, TrainerState
from scil_imitation.training.step import TrainingStep
from scil_imitation.training.weight_averaging import WeightAverage
from scil_imitation.type_aliases import Metrics
from scil_imitation.utils import torch_state


class TrainingLoop:
    """Repeats `step` on `data` as `config` says, and advances `state`.

    The constructor validates its arguments and changes nothing.

    Args:
        config: The arguments of `train`.
        state: The trainer's state.
        step: One update.
        data: The loaders.
        batch_size: The size of each batch of the extra rollouts.
        average_weights: Whether the run ends on the average of its weights.
        logger: Receives the metrics.
        rng: Seeds the evaluation rollouts.
        save: Writes a checkpoint to a path.
    """

    def __init__(
        self,
        *,
        config: TrainConfig,
        state: TrainerState,
        step: TrainingStep,
        data: TrainingData,
        batch_size: int,
        average_weights: bool,
        logger: BCLogger,
        rng: np.random.Generator,
        save: Callable[[Path], None],
    ) -> None:
        self._config = config
        self._state = state
        self._step = step
        self._data = data
        self._batch_size = batch_size
        self._average_weights = average_weights
        self._logger = logger
        self._policy = step.actor.policy
        self._device = self._policy.device
        self._total_updates = self._count_updates()
        self._evaluator = Evaluator(self._policy, config, data.validation, rng)
        self._checkpoints = CheckpointWriter(save, config.checkpoint_path)
        self._interrupt = DeferredInterrupt()

    def start_run(self) -> RunState:
        """Replace any unfinished run in the state with a new one, and return it."""
        state = self._state
        loader = self._data.train
        continues_epoch = (
            self._config.n_epochs is None
            and isinstance(loader, ShuffledLoader)
            and state.minibatch_index < len(loader)
        )
        if not continues_epoch:
            state.end_epoch()
        state.averaging.count = 0
        state.is_run_abandoned = False
        state.run = RunState(
            arguments=self._config.get_stored_arguments(),
            writes_checkpoints=self._config.checkpoint_path is not None,
            first_epoch=state.epoch,
            base_learning_rates=[float(group["lr"]) for group in self._step.optimizer.param_groups],
        )
        return state.run

    def finish_run(self, run: RunState) -> None:
        """Train until `run` is complete, and leave the policy with its final weights."""
        self._run = run
        with self._interrupt:
            distributed.broadcast_tensors(self._step.modules.state_dict().values())
            self._checkpoints.write_initial()
            self._training_mode = torch_state.TrainingMode(self._policy)
            self._average = None
            if self._average_weights:
                self._average = WeightAverage(self._policy, self._state.averaging)
            torch_state.keep_freed_memory()
            self._step.optimizer.zero_grad()
            with torch_state.fork_rng(self._device), self._make_scheduler() as scheduler:
                self._run_updates(scheduler)
            self._training_mode.restore()
            if self._average is not None:
                self._average.apply()
                self._recompute_normalization()
            if run.best_state_dict:
                self._policy.load_state_dict(run.best_state_dict)
            self._state.run = None
            self._state.is_run_abandoned = False
            self._checkpoints.write_final()

    def _make_scheduler(self) -> contextlib.AbstractContextManager[LRScheduler | None]:
        if self._config.lr_schedule == "constant":
            # Nothing sets the learning rate, so a callback may step a scheduler of the user's.
            return contextlib.nullcontext()
        return schedule_learning_rate(
            self._step.optimizer,
            self._config.compute_learning_rate_factor,
            self._run.base_learning_rates,
            start=self._run.update_count,
            length=self._total_updates or 0,
        )

    def _run_updates(self, scheduler: LRScheduler | None) -> None:
        config = self._config
        run = self._run
        self._logger.log_epoch(self._state.epoch - run.first_epoch)
        if run.is_evaluation_pending:
            self._evaluate_and_log({})
        iterator = BatchIterator(
            self._data.train,
            self._state,
            minibatches_per_batch=self._step.minibatches_per_batch,
            end_epoch=None if config.n_epochs is None else run.first_epoch + config.n_epochs,
            device=self._device,
            on_epoch_end=self._end_epoch,
        )
        batches: Iterable[list[Batch]] = () if self._should_stop_early() else iterator
        if config.n_batches is not None:
            batches = itertools.islice(batches, max(0, config.n_batches - run.update_count))
        if config.progress_bar and distributed.get_rank() == 0:
            batches = tqdm(
                batches, total=self._total_updates, initial=run.update_count, unit="batch"
            )
        for minibatches in batches:
            report = run.update_count % config.log_interval == 0
            metrics = self._update(minibatches, report=report)
            iterator.commit()
            if scheduler is not None:
                scheduler.step()
            if report:
                run.is_evaluation_pending = True
                self._evaluate_and_log(metrics)
            if run.update_count % config.checkpoint_interval == 0:
                self._checkpoints.write_periodic()
            if config.on_batch_end is not None:
                config.on_batch_end()
            self._interrupt.deliver()
            if self._should_stop_early():
                break
        is_evaluated = run.update_count == 0 or (run.update_count - 1) % config.log_interval == 0
        if not is_evaluated and self._evaluator.needs_final_evaluation:
            self._evaluate_and_log({})

    def _end_epoch(self, next_epoch: int) -> None:
        self._logger.log_epoch(next_epoch - self._run.first_epoch)
        if self._config.on_epoch_end is not None:
            self._config.on_epoch_end()
            self._interrupt.deliver()

    def _update(self, minibatches: list[Batch], *, report: bool) -> Metrics:
        state = self._state
        world_size = distributed.get_world_size()
        self._training_mode.restore()
        seed = state.seed + state.update_count * world_size + distributed.get_rank()
        torch_state.seed_generators(seed, self._device)
        extra_batch = None
        if self._data.extra_rollouts is not None:
            rng = np.random.default_rng(seed)
            extra_batch = self._data.extra_rollouts.sample_batch(rng, self._batch_size).to(
                self._device
            )

        loss, embeddings, metrics = self._step(minibatches, extra_batch, report=report)

        if not math.isfinite(loss.item()):
            raise ValueError(
                "The loss is NaN or infinite, so training stops before this update: lower the "
                "learning rate, or look for a layer or objective of your own that divides by 0."
            )
        for objective in self._step.objectives.objectives:
            objective.after_update()
            if isinstance(objective, SupCon) and objective.weight:
                objective.monitor_collapse(embeddings)
        if self._average is not None:
            self._average.update()
        if report:
            metrics["learning_rate"] = self._step.optimizer.param_groups[0]["lr"]
        state.update_count += 1
        self._run.update_count += 1
        self._run.sample_count += world_size * sum(len(batch.acts) for batch in minibatches)
        return metrics

    def _evaluate_and_log(self, metrics: Metrics) -> None:
        """Evaluate the weights that the run would end on now, and log the result with `metrics`."""
        run = self._run
        is_main_process = distributed.get_rank() == 0
        with self._use_averaged_weights():
            result = self._evaluator.evaluate() if is_main_process else EvaluationResult()
            if (score := distributed.broadcast_object(result.score)) is not None:
                run.evaluations_since_best += 1
                if score > (-math.inf if run.best_score is None else run.best_score):
                    run.best_score = score
                    run.best_state_dict = copy.deepcopy(dict(self._policy.state_dict()))
                    run.evaluations_since_best = 0
            run.is_evaluation_pending = False
        self._training_mode.restore()
        if is_main_process:
            metrics = {**metrics, **result.metrics}
            self._state.append_history({**metrics, **result.rollout_stats})
            self._logger.log_batch(
                run.update_count - 1,
                self._data.train.size,
                run.sample_count,
                cast(BCTrainingMetrics, SimpleNamespace(**metrics)),
                result.rollout_stats,
            )

    @contextlib.contextmanager
    def _use_averaged_weights(self) -> Iterator[None]:
        if self._average is None or not self._evaluator.is_enabled:
            yield
            return
        self._training_mode.restore()
        statistics = torch_state.BufferSnapshot(normalization.find_tracking_layers(self._policy))
        self._average.apply()
        try:
            self._recompute_normalization()
            yield
        finally:
            self._average.restore()
            statistics.restore()

    def _recompute_normalization(self) -> None:
        if self._state.averaging.count:
            rng = np.random.default_rng(self._state.seed)
            normalization.recompute_running_statistics(self._step.actor, self._data.train, rng)

    def _should_stop_early(self) -> bool:
        return self._run.evaluations_since_best >= (self._config.patience or math.inf)

    def _count_updates(self) -> int | None:
        """Return the number of updates in the run, or None if it is unknown."""
        n_epochs = self._config.n_epochs
        loader = self._data.train
        if n_epochs is None:
            return self._config.n_batches
        if n_epochs > 1 and not loader.is_repeatable:
            raise ValueError(
                f"n_epochs={n_epochs}, but the demonstrations are an iterator, which can be read "
                "only once: pass a list of batches, or Demonstrations(batches)."
            )
        if isinstance(loader, ShuffledLoader):
            return math.ceil(n_epochs * len(loader) / self._step.minibatches_per_batch)
        if self._config.lr_schedule != "constant":
            raise ValueError(
                "lr_schedule needs to know the length of training: with batches of your own, "
                "pass n_batches instead of n_epochs."
            )
        return None
