"""The base class of auxiliary losses, and the inputs that a trainer passes to it."""

import dataclasses
import re
from collections.abc import Callable
from typing import TypeVar

import torch as th
from gymnasium.spaces import Space
from torch import nn

from scil_imitation.data.sources import Loader
from scil_imitation.policies.encoder import Encoder
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.type_aliases import Metrics, TensorObs
from scil_imitation.utils.argument_checks import require_positive

_ObjectiveT = TypeVar("_ObjectiveT", bound="Objective")


@dataclasses.dataclass(frozen=True)
class Setting:
    """The argument of `Objective.build`: what determines the shapes of an objective's layers.

    Attributes:
        observation_space: The policy's observation space.
        actions: The layout of the action space as flat columns.
        encoder: The policy's layers that compute the embedding, of size `encoder.width`.
    """

    observation_space: Space
    actions: ActionLayout
    encoder: Encoder


@dataclasses.dataclass(frozen=True)
class Sample:
    """The argument of `Objective.terms`: a full batch of N steps, across all minibatches.

    Attributes:
        obs: Observations before SB3's preprocessing: an (N, ...) tensor, or a dict of them.
        acts: Their actions, of shape (N,) or (N, columns).
        later: For each `steps_ahead`, the observations that many steps later, or the episode's
            last if it ends sooner. They have the same random augmentation as `obs`.
        embeddings: The (N, D) embeddings of `obs`, shared with the prediction loss, so that
            using them needs no further forward pass.
        embed: Maps other observations to their embeddings.
        in_minibatches: `in_minibatches(function, *inputs)` applies `function` to one minibatch of
            rows at a time and concatenates the outputs, with the memory use of one minibatch.
        gather: Concatenates the rows of all processes, for a loss that compares samples.
        report: Whether this update is logged.
        act_sequence: The (N, offsets, columns) actions from each step on, if the trainer has them.
    """

    obs: TensorObs
    acts: th.Tensor
    later: dict[int, TensorObs]
    embeddings: th.Tensor
    embed: Callable[[TensorObs], th.Tensor]
    in_minibatches: Callable[..., th.Tensor]
    gather: Callable[[th.Tensor], th.Tensor]
    report: bool
    act_sequence: th.Tensor | None = None


class Objective(nn.Module):
    """An auxiliary loss that trains the encoder. The trainer optimises and saves its layers.

    A subclass defines `terms`, and `build` if it has layers. A checkpoint stores the arguments of
    its constructor and its `state_dict`.

    Args:
        weight: The coefficient of the loss.

    Attributes:
        weight: The coefficient of the loss.
        steps_ahead: The offset of the observations needed in `Sample.later`, or 0 for none.
        needs_expert: If False, the objective also trains on a trainer's `extra_rollouts`.
        arguments: The positional and keyword arguments of the constructor.
    """

    steps_ahead = 0
    needs_expert = True
    arguments: tuple[tuple[object, ...], dict[str, object]]

    def __new__(cls: type[_ObjectiveT], *args: object, **kwargs: object) -> _ObjectiveT:
        self = super().__new__(cls)
        vars(self)["arguments"] = (args, kwargs)
        return self

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        require_positive("weight", weight, allow_zero=True)
        self.weight = weight

    @property
    def name(self) -> str:
        """The prefix of the objective's log keys; by default the class name in snake case."""
        return re.sub("(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def build(self, setting: Setting) -> None:
        """Create the layers. The trainer calls this once."""

    def fit(self, batches: Loader) -> None:
        """Compute statistics of the demonstrations. This runs whenever they are set."""

    def terms(self, sample: Sample) -> Metrics:
        """Return the unweighted scalar loss under the key "loss", and any other scalars to log."""
        raise NotImplementedError

    def after_update(self) -> None:
        """Update any state that depends on the weights. This runs after each optimiser step."""
