"""One forward pass through any SB3 policy, for both the prediction loss and SupCon."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from scil_imitation.data.batches import Batch
from scil_imitation.networks.distributions import (
    compute_log_prob_and_entropy,
    extract_squared_error,
    scale_actions,
)
from scil_imitation.networks.heads import GaussianHead, MixedHead
from scil_imitation.policies.actor_critic import SCILPolicy
from scil_imitation.policies.encoder import Encoder, make_contiguous
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.utils.argument_checks import require_choice
from scil_imitation.utils.precision import Precision

PredictionLoss = Literal["likelihood", "squared_error"]


class ActorOutput(NamedTuple):
    """The result of one forward pass over a batch of N steps.

    Attributes:
        log_prob: The (N,) log-probabilities of the demonstrated actions. For a `FlowPolicy`, which
            has no likelihood, the negated losses of the demonstrated chunks.
        entropy: The (N,) entropies, or None if the distribution has no closed form for them.
        embeddings: The (N, width) output of the policy's `Encoder`.
        squared_error: The (N,) squared errors, if that is the prediction loss.
    """

    log_prob: th.Tensor
    entropy: th.Tensor | None
    embeddings: th.Tensor
    squared_error: th.Tensor | None = None


def _has_inherited_method(policy: ActorCriticPolicy, name: str, *other_classes: type) -> bool:
    """Return whether method `name` is that of `ActorCriticPolicy` or of one of `other_classes`."""
    implementations = [getattr(cls, name) for cls in (ActorCriticPolicy, *other_classes)]
    return getattr(getattr(policy, name), "__func__", None) in implementations


def _has_default_forward_pass(policy: ActorCriticPolicy) -> bool:
    return (
        _has_inherited_method(policy, "evaluate_actions")
        and _has_inherited_method(policy, "extract_features")
        and hasattr(policy.mlp_extractor, "forward_actor")
    )


def require_feedforward_policy(policy: ActorCriticPolicy) -> None:
    """Raise ValueError for a policy whose methods need further inputs, such as LSTM states."""
    signature = inspect.signature(policy.evaluate_actions)
    try:
        signature.bind("obs", "actions")
    except TypeError:
        raise ValueError(
            f"policy is a {type(policy).__name__}, whose evaluate_actions takes "
            f"{list(signature.parameters)}. Recurrent policies are not supported: pass a "
            "feedforward policy, and stack frames to give it a history."
        ) from None


def require_prediction_loss(name: str, policy: ActorCriticPolicy) -> None:
    """Raise ValueError if the prediction loss `name` is unknown, or unsupported by `policy`."""
    require_choice("prediction_loss", name, get_args(PredictionLoss))
    require_feedforward_policy(policy)
    space = policy.action_space
    if policy.squash_output and isinstance(space, spaces.Box) and not space.is_bounded():
        raise ValueError(
            f"policy has squash_output=True, but its action space {space} is unbounded: pass "
            "finite bounds, or squash_output=False."
        )
    if isinstance(policy, FlowPolicy):
        is_gaussian = False
    elif isinstance(policy.action_net, MixedHead):
        is_gaussian = isinstance(policy.action_net.continuous_head, GaussianHead)
    else:
        is_gaussian = type(policy.action_dist) is DiagGaussianDistribution
    if name == "squared_error" and not (is_gaussian and _has_default_forward_pass(policy)):
        raise ValueError(
            "prediction_loss='squared_error' needs continuous dimensions with a diagonal Gaussian "
            f"head and SB3's forward pass, which this {type(policy).__name__} over "
            f"{policy.action_space} does not have: pass prediction_loss='likelihood'."
        )


class Actor:
    """Runs the actor of a policy without its critic, and without modifying the policy.

    Args:
        policy: Any feedforward SB3 policy.
        precision: The precision of the features extractor. The heads always compute in fp32.
        prediction_loss: With "squared_error", the output includes the squared errors, and its
            `log_prob` trains only the standard deviation.
    """

    def __init__(
        self,
        policy: ActorCriticPolicy,
        precision: Precision,
        prediction_loss: PredictionLoss = "likelihood",
    ) -> None:
        self.policy = policy
        self.encoder = Encoder(policy, precision)
        self._uses_squared_error = prediction_loss == "squared_error"
        self._uses_features_as_embeddings = self.encoder.hidden is None
        self._has_default_forward_pass = _has_default_forward_pass(policy)
        has_default_head = _has_inherited_method(policy, "_get_action_dist_from_latent", SCILPolicy)
        self._is_categorical = (
            has_default_head and type(policy.action_dist) is CategoricalDistribution
        )

    def __call__(self, batch: Batch) -> ActorOutput:
        """Evaluate `batch.acts` given `batch.obs`, both on the policy's device."""
        policy = self.policy
        if isinstance(policy, FlowPolicy):
            return self._evaluate_chunks(policy, batch)
        actions = scale_actions(policy, batch.acts)
        if not self._has_default_forward_pass:
            with self.record_embeddings() as recorded:
                _, log_prob, entropy = policy.evaluate_actions(make_contiguous(batch.obs), actions)
            return ActorOutput(log_prob, entropy, recorded[0])
        features = self.encoder.extract_features(batch.obs)
        latent = policy.mlp_extractor.forward_actor(features)
        embeddings = features if self._uses_features_as_embeddings else latent
        if self._is_categorical:
            log_prob, entropy = compute_log_prob_and_entropy(policy.action_net(latent), actions)
            return ActorOutput(log_prob, entropy, embeddings)
        distribution = policy._get_action_dist_from_latent(latent)
        error = extract_squared_error(distribution, actions) if self._uses_squared_error else None
        log_prob = distribution.log_prob(actions)
        return ActorOutput(log_prob, distribution.entropy(), embeddings, error)

    def _evaluate_chunks(self, policy: FlowPolicy, batch: Batch) -> ActorOutput:
        encoding = policy.encode_history(policy.get_history(batch), self.encoder.extract_features)
        chunks = policy.get_chunks(batch)
        losses = policy.action_net.compute_loss(encoding.features, encoding.states, chunks)
        if self._uses_features_as_embeddings:
            return ActorOutput(-losses, None, encoding.newest_features)
        return ActorOutput(-losses, None, encoding.newest_latent)

    @contextlib.contextmanager
    def record_embeddings(self) -> Iterator[list[th.Tensor]]:
        """Yield a list that receives the embeddings of each call of the policy in the block.

        Raises:
            ValueError: If the block never calls the module that the embeddings are read from.
        """
        recorded: list[th.Tensor] = []
        if self._uses_features_as_embeddings:
            module: nn.Module = self.policy.pi_features_extractor
            hook = module.register_forward_hook(lambda _, inputs, output: recorded.append(output))
        else:
            module = self.policy.action_net
            hook = module.register_forward_hook(
                lambda _, inputs, output: recorded.append(inputs[0])
            )
        with hook:
            yield recorded
        if not recorded:
            raise ValueError(
                f"The policy never called its {type(module).__name__}, so SupCon has no embedding: "
                "compute the actor's features with policy.pi_features_extractor."
            )
