"""imitation's behavioural-cloning loss, computed in the pass that also gives the embeddings."""

from typing import NamedTuple

import torch as th
from imitation.algorithms.bc import BehaviorCloningLossCalculator

from scil_imitation.data.batches import Batch
from scil_imitation.policies.actor import Actor
from scil_imitation.policies.encoder import make_contiguous
from scil_imitation.training.config import LossCalculator
from scil_imitation.training.objective_set import WeightedLosses
from scil_imitation.type_aliases import Metrics
from scil_imitation.utils.torch_state import disable_distribution_validation


class PredictionTerms(NamedTuple):
    """The terms of the loss, the metrics that `BC` logs, and the (N, D) embeddings."""

    losses: WeightedLosses
    metrics: Metrics
    embeddings: th.Tensor


def compute_prediction_terms(
    actor: Actor, calculator: LossCalculator, batch: Batch, *, always_add_l2: bool, report: bool
) -> PredictionTerms:
    """Return the prediction loss of one minibatch.

    Args:
        actor: Runs the policy.
        calculator: The trainer's `loss_calculator`. Of imitation's own class only the weights are
            read, so that unused terms can be skipped; any other calculator is called.
        batch: The minibatch.
        always_add_l2: Whether to add the L2 term even at weight 0.
        report: Whether to compute the metrics too.
    """
    if type(calculator) is not BehaviorCloningLossCalculator:
        with actor.record_embeddings() as recorded:
            result = calculator(actor.policy, make_contiguous(batch.obs), batch.acts)
        return PredictionTerms([(1, result.loss)], dict(vars(result)), recorded[0])

    with disable_distribution_validation():
        log_prob, entropy, embeddings, squared_error = actor(batch)
    losses: WeightedLosses = [(-1, log_prob.mean())]
    metrics: Metrics = {"neglogp": None, "entropy": None, "ent_loss": 0.0}
    if entropy is not None:
        mean_entropy = entropy.mean()
        losses.append((-calculator.ent_weight, mean_entropy))
        if report:
            metrics["entropy"] = mean_entropy
            metrics["ent_loss"] = -calculator.ent_weight * mean_entropy
    if squared_error is not None:
        metrics["squared_error"] = mean_squared_error = squared_error.mean()
        losses.append((1, mean_squared_error))
    l2_needs_gradient = bool(calculator.l2_weight) or always_add_l2
    if l2_needs_gradient or report:
        with th.set_grad_enabled(l2_needs_gradient and th.is_grad_enabled()):
            squares = [weight.square().sum() for weight in actor.policy.parameters()]
            l2_norm = sum(squares[1:], squares[0]) / 2
        losses.append((calculator.l2_weight, l2_norm))
    if report:
        metrics["neglogp"] = -log_prob.mean()
        metrics["l2_norm"] = l2_norm
        metrics["prob_true_act"] = log_prob.exp().mean()
        metrics["l2_loss"] = calculator.l2_weight * l2_norm
    return PredictionTerms(losses, metrics, embeddings)
