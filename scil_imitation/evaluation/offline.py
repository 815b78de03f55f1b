"""Offline metrics of a policy's predictions on held-out demonstrations."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch as th
from gymnasium.spaces import Space
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation.data.batches import Batch, BatchFormat
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.sampler import DemonstrationSampler
from scil_imitation.networks.distributions import scale_actions
from scil_imitation.policies.encoder import make_contiguous
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.space_utils.action_conversion import clip_actions
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.type_aliases import DemonstrationSource
from scil_imitation.utils import torch_state


def sample_batches(
    policy: ActorCriticPolicy, demonstrations: DemonstrationSource, count: int
) -> Iterator[Batch]:
    """Yield validated batches of up to `count` evenly spaced steps in total."""
    batch_format = BatchFormat.from_policy(policy)
    return DemonstrationSampler(Demonstrations(demonstrations), batch_format).sample(count)


def get_metric_names(action_space: Space) -> list[str]:
    """Return the keys that `compute_validation_metrics` returns for `action_space`."""
    layout = ActionLayout(action_space)
    continuous_count = len(layout.continuous_columns)
    names = ["validation_loss"]
    if continuous_count < layout.size:
        names.append("validation_accuracy")
    if continuous_count:
        names.append("validation_error")
    return names


@th.no_grad()
def compute_validation_metrics(
    policy: ActorCriticPolicy, batches: Iterable[Batch]
) -> dict[str, float]:
    """Compare the policy's action distribution with the demonstrated actions.

    Args:
        policy: The policy to evaluate. It is left in evaluation mode.
        batches: Observations and their demonstrated actions.

    Returns:
        validation_loss: The mean negative log-likelihood of the actions; for a `FlowPolicy`, the
            training loss of the chunks. The mode of such a policy is a chunk's first action.
        validation_accuracy: The fraction of steps at which the mode matches every binary and
            categorical dimension. Present only if the action space has such dimensions.
        validation_error: The mode's mean squared error divided by the variance of the actions,
            averaged over the continuous dimensions. Present only if there are any.
    """
    layout = ActionLayout(policy.action_space)
    device = policy.device
    policy.set_training_mode(False)
    log_probs = []
    modes = []
    actions = []
    # The random numbers of an energy-based or flow loss must be equal in every evaluation.
    with torch_state.use_seeded_rng(np.random.default_rng(0), device):
        for batch in batches:
            log_prob, mode = _compute_log_prob_and_mode(policy, batch.to(device))
            log_probs.append(log_prob)
            modes.append(mode)
            actions.append(batch.acts)
    low = np.nan_to_num(layout.low, nan=-np.inf)
    high = np.nan_to_num(layout.high, nan=np.inf)
    predictions = clip_actions(
        _concatenate_rows(modes), low, high, is_squashed=policy.squash_output
    )
    targets = _concatenate_rows(actions)
    errors = predictions - targets
    is_correct = np.delete(errors == 0, layout.continuous_columns, axis=1).all(axis=1)
    variances = np.where(np.ptp(targets, axis=0) > 0, targets.var(axis=0), 1)
    relative_errors = (np.square(errors).mean(axis=0) / variances)[layout.continuous_columns]
    metrics = {
        "validation_loss": -_concatenate_rows(log_probs).mean(),
        "validation_accuracy": is_correct.mean(),
        "validation_error": relative_errors.sum() / max(1, len(relative_errors)),
    }
    return {name: float(metrics[name]) for name in get_metric_names(layout.space)}


def _compute_log_prob_and_mode(
    policy: ActorCriticPolicy, batch: Batch
) -> tuple[th.Tensor, th.Tensor]:
    """Return the (N,) log-probabilities of the batch's actions, and the N most probable actions."""
    if not isinstance(policy, FlowPolicy):
        distribution = policy.get_distribution(make_contiguous(batch.obs))
        return distribution.log_prob(scale_actions(policy, batch.acts)), distribution.mode()
    features, states, *_ = policy.encode_history(policy.get_history(batch))
    chunks = policy.get_chunks(batch)
    losses = policy.action_net.compute_loss(features, states, chunks)
    modes = policy.action_net.sample(features, states, th.zeros_like(chunks), temperature=0)
    return -losses, modes[:, 0]


def _concatenate_rows(batches: list[th.Tensor]) -> np.ndarray:
    """Concatenate batches of N rows in total into a float64 array of shape (N, -1)."""
    rows = th.cat(batches)
    return rows.reshape(len(rows), -1).double().cpu().numpy()
