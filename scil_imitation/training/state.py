"""What a trainer needs, beside its weights and optimiser, to continue exactly."""

import dataclasses
from collections.abc import Mapping

import torch as th

from scil_imitation.training.config import StoredArguments

# Every checkpoint holds the history, so its length is bounded.
_MAX_HISTORY_LENGTH = 4096


@dataclasses.dataclass
class RunState:
    """The state of a call of `train` that has not finished.

    Attributes:
        arguments: The call's arguments that are plain data.
        writes_checkpoints: Whether the call has a `checkpoint_path`.
        first_epoch: The trainer's epoch when the call began.
        base_learning_rates: Each parameter group's learning rate before the schedule.
        update_count: The updates of this call.
        sample_count: The samples of those updates, over all processes.
        best_score: The highest score by `keep_best` so far.
        best_state_dict: The policy's weights at that score.
        evaluations_since_best: The count that `patience` limits.
        is_evaluation_pending: Whether the evaluation after the last update has yet to finish.
    """

    arguments: StoredArguments
    writes_checkpoints: bool
    first_epoch: int
    base_learning_rates: list[float]
    update_count: int = 0
    sample_count: int = 0
    best_score: float | None = None
    best_state_dict: dict[str, th.Tensor] = dataclasses.field(default_factory=dict)
    evaluations_since_best: int = 0
    is_evaluation_pending: bool = False


@dataclasses.dataclass
class AveragingState:
    """The state of `WeightAverage`.

    Attributes:
        count: The number of updates in the average.
        average: The average of each trainable parameter.
        unaveraged: The optimiser's last weights while the average replaces them; otherwise empty.
    """

    count: int = 0
    average: list[th.Tensor] = dataclasses.field(default_factory=list)
    unaveraged: list[th.Tensor] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class TrainerState:
    """The state that lasts from one call of `train` to the next.

    Attributes:
        seed: With the index of an epoch or update, determines its order or random numbers.
        update_count: The updates of all calls.
        epoch: The index of the current epoch.
        minibatch_index: The number of this epoch's minibatches that have been trained on.
        run: The unfinished call of `train`, if there is one.
        is_run_abandoned: Whether other demonstrations replaced those of an unfinished call.
        history: The logged metrics.
        averaging: The weight average.
        validation_assignments: For the hash of each episode seen so far, whether it is held out.
    """

    seed: int
    update_count: int = 0
    epoch: int = 0
    minibatch_index: int = 0
    run: RunState | None = None
    is_run_abandoned: bool = False
    history: list[dict[str, float | None]] = dataclasses.field(default_factory=list)
    averaging: AveragingState = dataclasses.field(default_factory=AveragingState)
    validation_assignments: dict[int, bool] = dataclasses.field(default_factory=dict)

    def append_history(self, metrics: Mapping[str, th.Tensor | float | None]) -> None:
        """Add a row to the history, after dropping every second row if it is full."""
        if len(self.history) >= _MAX_HISTORY_LENGTH:
            del self.history[1::2]
        row = {name: None if value is None else float(value) for name, value in metrics.items()}
        self.history.append(row | {"updates": self.update_count})

    def end_epoch(self) -> None:
        """Skip the rest of the current epoch, if it has begun."""
        if self.minibatch_index > 0:
            self.epoch += 1
        self.minibatch_index = 0

    def reset_for_new_demonstrations(self) -> None:
        """Discard the position in the epoch, any unfinished run and the unaveraged weights."""
        self.end_epoch()
        self.is_run_abandoned |= self.run is not None
        self.run = None
        self.averaging.unaveraged = []
