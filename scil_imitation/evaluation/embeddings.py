"""Embeddings of demonstrated observations, and metrics of their quality."""

from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.evaluation.offline import sample_batches
from scil_imitation.objectives.losses import normalize_rows, split_anchors
from scil_imitation.policies.actor import Actor
from scil_imitation.space_utils.discretizer import ActionDiscretizer, BinCounts
from scil_imitation.type_aliases import DemonstrationSource
from scil_imitation.utils.argument_checks import require_count

# Steps of one episode within this distance have similar observations, so they would be each
# other's nearest neighbors regardless of the action.
_TEMPORAL_EXCLUSION_RADIUS = 30


class EmbeddedSteps(NamedTuple):
    """The embeddings of N demonstration steps.

    Attributes:
        vectors: The L2-normalized embeddings, as in the SupCon loss, shape (N, D).
        actions: The demonstrated actions, with N rows.
        steps: The step indices in the demonstrations, shape (N,).
    """

    vectors: th.Tensor
    actions: th.Tensor
    steps: np.ndarray


@th.no_grad()
def embed(policy: ActorCriticPolicy, demonstrations: Demonstrations, n_steps: int) -> EmbeddedSteps:
    """Embed up to `n_steps` evenly spaced steps. The policy is left in evaluation mode."""
    require_count("n_steps", n_steps, minimum=2)
    policy.set_training_mode(False)
    actor = Actor(policy, "fp32")
    embeddings = []
    actions = []
    for batch in sample_batches(policy, demonstrations, n_steps):
        embeddings.append(actor(batch.to(policy.device)).embeddings.cpu())
        actions.append(batch.acts)
    vectors = normalize_rows(th.cat(embeddings))
    return EmbeddedSteps(vectors, th.cat(actions), demonstrations.sample_evenly(n_steps))


def embedding_quality(
    policy: ActorCriticPolicy,
    demonstrations: DemonstrationSource,
    *,
    n_steps: int = 4096,
    n_bins: BinCounts = 5,
) -> dict[str, float]:
    """Compute the nearest-neighbor accuracy and the effective rank of the policy's embeddings.

    Args:
        policy: Any SB3 actor-critic policy. It is left in evaluation mode.
        demonstrations: Any source that `Demonstrations` accepts, preferably held-out data.
        n_steps: The maximum number of evenly spaced steps to embed.
        n_bins: The number of quantile bins of the continuous action dimensions.

    Returns:
        neighbour_accuracy: The fraction of steps whose nearest embedding has the same binned
            action. Neighbors within 30 steps in the same episode are excluded.
        chance_accuracy: The expected accuracy of a uniformly sampled neighbor.
        effective_rank: The exponential of the entropy of the embeddings' normalized singular
            values (Roy and Vetterli, 2007). It is 1 if all embeddings are equal.

    Raises:
        ValueError: If the demonstrations are so short that a step has no eligible neighbor.
    """
    dataset = Demonstrations(demonstrations)
    vectors, actions, steps = embed(policy, dataset, n_steps)
    labels = ActionDiscretizer(policy.action_space, n_bins, quantiles=True)(actions)
    episode_indices = th.tensor(dataset.get_observation_rows(steps) - steps)
    step_indices = th.tensor(steps)
    neighbor_matches = []
    chance_accuracies = []
    for anchors in split_anchors(len(vectors)):
        is_close = (step_indices[anchors, None] - step_indices).abs() <= _TEMPORAL_EXCLUSION_RADIUS
        is_same_episode = episode_indices[anchors, None] == episode_indices
        is_eligible = ~(is_close & is_same_episode)
        if not is_eligible.any(dim=1).all():
            raise ValueError(
                f"demonstrations={dataset} is too short: pass more than "
                f"{2 * _TEMPORAL_EXCLUSION_RADIUS + 1} steps."
            )
        # The fill value is below every cosine similarity.
        similarities = (vectors[anchors] @ vectors.T).masked_fill(~is_eligible, -2)
        neighbor_matches.append(labels[similarities.argmax(dim=1)] == labels[anchors])
        is_positive = (labels[anchors, None] == labels) & is_eligible
        chance_accuracies.append(is_positive.sum(dim=1) / is_eligible.sum(dim=1))
    singular_values = th.linalg.svdvals(vectors.double())
    entropy = th.special.entr(singular_values / singular_values.sum().clamp(min=1e-12)).sum()
    return {
        "neighbour_accuracy": th.cat(neighbor_matches).float().mean().item(),
        "chance_accuracy": th.cat(chance_accuracies).mean().item(),
        "effective_rank": entropy.exp().item(),
    }


def compute_tsne(vectors: th.Tensor) -> np.ndarray:
    """Return the seeded t-SNE projection of (N, D) `vectors`, with shape (N, 2)."""
    from sklearn.manifold import TSNE  # Deferred, because the import is slow.

    tsne = TSNE(perplexity=min(30, len(vectors) - 1), init="random", random_state=0)
    return tsne.fit_transform(vectors.numpy())
