"""One update as one function of tensors: augmentation, losses, backward pass and optimiser step."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from torch import nn

from scil_imitation.data.batches import Batch
from scil_imitation.networks.heads import ActionStatistics
from scil_imitation.networks.standardization import Standardizer
from scil_imitation.policies.actor import Actor
from scil_imitation.policies.actor_critic import SCILPolicy
from scil_imitation.training import distributed
from scil_imitation.training.batch_augmentation import BatchAugmentation
from scil_imitation.training.config import LossConfig
from scil_imitation.training.gradient_cache import GradientCache
from scil_imitation.training.objective_set import ObjectiveSet, WeightedLosses
from scil_imitation.training.prediction_loss import PredictionTerms, compute_prediction_terms
from scil_imitation.type_aliases import Metrics
from scil_imitation.utils import torch_state


class StepOutput(NamedTuple):
    """The result of one update.

    Attributes:
        loss: The scalar training loss. If it is not finite, the update changed nothing.
        embeddings: The batch's (N, D) embeddings.
        metrics: The values to log, if the update reports them: the objectives' for the whole
            batch and, as in imitation, the others for the last minibatch.
    """

    loss: th.Tensor
    embeddings: th.Tensor
    metrics: Metrics


class TrainingStep:
    """Updates the policy and the objectives' layers on one batch.

    On an accelerator, with our policies and a fused optimiser, an update that reports no metrics
    has static shapes and reads no tensor on the host.

    Args:
        actor: Runs the policy.
        objectives: The auxiliary losses.
        optimizer: Holds the parameters of both.
        loss_config: The prediction loss.
        augmentation: Applied to every minibatch.
        minibatches_per_batch: The number of minibatches in a full batch.

    Attributes:
        modules: The policy and the objectives.
    """

    def __init__(
        self,
        *,
        actor: Actor,
        objectives: ObjectiveSet,
        optimizer: th.optim.Optimizer,
        loss_config: LossConfig,
        augmentation: BatchAugmentation,
        minibatches_per_batch: int,
    ) -> None:
        self.actor = actor
        self.objectives = objectives
        self.optimizer = optimizer
        self.loss_config = loss_config
        self.minibatches_per_batch = minibatches_per_batch
        self.modules = nn.ModuleList([actor.policy, *objectives.objectives])
        self._augment = augmentation
        self._device = actor.policy.device
        self._stateful_modules = [
            module
            for module in self.modules.modules()
            if list(module.buffers(recurse=False))
            and not isinstance(module, Standardizer | ActionStatistics)
        ]
        # torch's fused optimisers skip a step by a flag on the device, as GradScaler needs.
        self._skips_on_device = torch_state.is_accelerator(self._device) and getattr(
            optimizer, "_step_supports_amp_scaling", False
        )

    def __call__(
        self, minibatches: Sequence[Batch], extra_batch: Batch | None, *, report: bool
    ) -> StepOutput:
        """Run one update on `minibatches`, and on `extra_batch` of the extra rollouts if given."""
        snapshot = torch_state.BufferSnapshot(self._stateful_modules)
        try:
            minibatches = [self._augment(minibatch) for minibatch in minibatches]
            if extra_batch is not None:
                extra_batch = self._augment(extra_batch)
            output = self._compute_gradients(minibatches, extra_batch, report)
        except BaseException:
            snapshot.restore()
            raise
        loss = distributed.average_gradients(self.modules.parameters(), output.loss)
        if self._skips_on_device:
            is_non_finite = ~loss.isfinite()
            vars(self.optimizer)["found_inf"] = is_non_finite.float()
            try:
                self.optimizer.step()
            finally:
                del vars(self.optimizer)["found_inf"]
            snapshot.restore_where(is_non_finite)
        elif math.isfinite(loss.item()):
            self.optimizer.step()
        else:
            snapshot.restore()
        self.optimizer.zero_grad()
        return output._replace(loss=loss)

    def _compute_gradients(
        self, minibatches: Sequence[Batch], extra_batch: Batch | None, report: bool
    ) -> StepOutput:
        minibatch_fraction = 1 / self.minibatches_per_batch
        # The last batch of a run may have fewer minibatches, and then counts for less.
        batch_fraction = minibatch_fraction * len(minibatches)
        prediction_weight = self.loss_config.prediction_weight
        trains_objectives = self.objectives.has_nonzero_weight
        totals = []
        auxiliary_losses: WeightedLosses = []
        auxiliary_metrics: Metrics = {}

        cache = None
        if len(minibatches) > 1 and (trains_objectives or report):
            cache = GradientCache(self.actor.policy, self._embed, minibatches, self._device)
            # The second pass must sample the random numbers of the first.
            with torch_state.fork_rng(self._device):
                auxiliary_losses, auxiliary_metrics = self.objectives.compute_losses(
                    minibatches, cache.embeddings, extra_batch, report=report
                )
            if trains_objectives:
                totals.append(_backward(_scale(auxiliary_losses, batch_fraction)))

        for index, minibatch in enumerate(minibatches):
            prediction = self._compute_prediction_terms(minibatch, report)
            embeddings = prediction.embeddings
            losses: WeightedLosses = []
            # In pretraining the action head gets no gradient, so weight decay leaves it unchanged.
            if prediction_weight or not trains_objectives:
                losses = _scale(prediction.losses, minibatch_fraction * prediction_weight)
            if trains_objectives and not embeddings.requires_grad:
                warnings.warn(
                    "The policy has no trainable hidden layer for SupCon to train, so this is "
                    "plain behavioural cloning. Add one, or pass supcon_weight=0.",
                    stacklevel=3,
                )
            if len(minibatches) == 1:
                auxiliary_losses, auxiliary_metrics = self.objectives.compute_losses(
                    minibatches, embeddings, extra_batch, report=report
                )
                losses += _scale(auxiliary_losses, batch_fraction)
            elif cache is not None:
                losses.append((1, cache.compute_surrogate_loss(index, embeddings)))
            totals.append(_backward(losses))

        metrics: Metrics = {}
        if report:
            loss = _sum_weighted(_scale(prediction.losses, prediction_weight) + auxiliary_losses)
            metrics = prediction.metrics | auxiliary_metrics | {"loss": loss}
            metrics = {k: v.detach() if isinstance(v, th.Tensor) else v for k, v in metrics.items()}
        embeddings = embeddings if cache is None else cache.embeddings
        return StepOutput(sum(totals[1:], totals[0]), embeddings.detach(), metrics)

    def _compute_prediction_terms(self, minibatch: Batch, report: bool) -> PredictionTerms:
        # imitation's L2 term gives unused parameters a zero gradient. That has no effect under
        # Adam, but an optimiser such as AdamW decays only parameters that have a gradient.
        is_adam = type(self.optimizer) is th.optim.Adam
        is_default_adamw = type(self.optimizer) is th.optim.AdamW and isinstance(
            self.actor.policy, SCILPolicy
        )
        always_add_l2 = not (is_adam or is_default_adamw)
        calculator = self.loss_config.calculator
        return compute_prediction_terms(
            self.actor, calculator, minibatch, always_add_l2=always_add_l2, report=report
        )

    def _embed(self, minibatch: Batch) -> th.Tensor:
        return self._compute_prediction_terms(minibatch, report=False).embeddings


def _scale(losses: WeightedLosses, factor: float) -> WeightedLosses:
    return [(factor * weight, loss) for weight, loss in losses]


def _sum_weighted(losses: WeightedLosses) -> th.Tensor:
    """Sum with one operation for each term, as the operation count bounds a small update's time."""
    first_weight, first_loss = losses[0]
    total = first_weight * first_loss
    for weight, loss in losses[1:]:
        total = total.add(loss, alpha=float(weight))
    return total


def _backward(losses: WeightedLosses) -> th.Tensor:
    total = _sum_weighted(losses)
    total.backward()
    return total.detach()
