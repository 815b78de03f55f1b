"""Self-supervised contrastive objectives on two views: SimCLR and temporal CPC."""

import copy
from typing import Literal, get_args

import torch as th
from torch import nn
from torch.nn import functional as F

from scil_imitation.augmentation.pipeline import AugmentationPipeline, AugmentationSpec
from scil_imitation.data.shuffled_loader import ShuffledLoader
from scil_imitation.data.sources import Loader
from scil_imitation.objectives.base import Objective, Sample, Setting
from scil_imitation.objectives.losses import SupConLoss
from scil_imitation.policies.encoder import Encoder
from scil_imitation.serialization.registry import register
from scil_imitation.space_utils import spaces
from scil_imitation.type_aliases import Metrics
from scil_imitation.utils.argument_checks import require_between, require_choice, require_count

Head = Literal["none", "symmetric", "asymmetric"]
Loss = Literal["infonce", "ceb"]

DEFAULT_AUGMENTATIONS = ("shift", "color", "rotate", "blur")
_PROJECTION_SIZE = 128
_DEFAULT_TEMPERATURE = 0.1
_DEFAULT_QUEUE_SIZE = 8192
_CEB_BETA = 0.1


class _TwoViewObjective(Objective):
    """A contrastive loss between a context view and a target view. `SimCLR` lists the arguments."""

    needs_expert = False
    _default_head: Head
    _targets_are_anchors = False
    queue: th.Tensor

    def __init__(
        self,
        weight: float = 1.0,
        *,
        head: Head | None = None,
        temperature: float = _DEFAULT_TEMPERATURE,
        loss: Loss = "infonce",
        momentum: float | None = None,
        queue_size: int = _DEFAULT_QUEUE_SIZE,
        augmentation: AugmentationSpec = DEFAULT_AUGMENTATIONS,
    ) -> None:
        super().__init__(weight)
        self._head_type = head or self._default_head
        require_choice("head", self._head_type, get_args(Head))
        require_choice("loss", loss, get_args(Loss))
        require_between("momentum", momentum or 0, 0, 1)
        require_count("queue_size", queue_size, minimum=0)
        self._loss_type = loss
        self._momentum = momentum
        self._queue_size = 0 if momentum is None else queue_size
        self._augmentation_spec = augmentation
        self._supcon_loss = SupConLoss(temperature, base_temperature=temperature)

    def build(self, setting: Setting) -> None:
        """Create the projection heads, the momentum encoder and the queue."""
        space = setting.observation_space
        width = setting.encoder.width
        augmentation = self._augmentation_spec
        if augmentation == DEFAULT_AUGMENTATIONS and not spaces.get_image_subspaces(space):
            augmentation = None
        self._augmentation = AugmentationPipeline(augmentation, space)
        has_head = self._head_type != "none"
        self.context_head = _make_projection_head(width) if has_head else nn.Identity()
        self.target_head = _make_projection_head(width) if self._head_type == "asymmetric" else None
        self.target_encoder: Encoder | None = None
        if self._momentum is not None:
            self.target_encoder = copy.deepcopy(setting.encoder).requires_grad_(False)
        key_size = _PROJECTION_SIZE if has_head else width
        self.register_buffer("queue", th.randn(self._queue_size, key_size))
        # The list keeps the policy's layers from being registered as submodules of the objective.
        self._online_encoder = [setting.encoder]

    def fit(self, batches: Loader) -> None:
        """Detect frame stacks, and copy the input statistics to the momentum encoder."""
        if isinstance(batches, ShuffledLoader):
            self._augmentation.fit_stack_depths(batches.demonstrations)
        self._copy_buffers()

    def terms(self, sample: Sample) -> Metrics:
        """Return the contrastive loss, and add the batch's targets to the queue."""
        contexts = self.context_head(sample.embed(self._augmentation(sample.obs)))
        target_obs = self._augmentation(sample.later.get(self.steps_ahead, sample.obs))
        if self.target_encoder is None:
            target_embeddings = sample.embed(target_obs)
        else:
            target_embeddings = sample.in_minibatches(self.target_encoder, target_obs)
        targets = (self.target_head or self.context_head)(target_embeddings)
        contexts = sample.gather(contexts)
        keys = th.cat([sample.gather(targets), self.queue])
        self.queue = keys[: len(self.queue)].detach().clone()
        if self._loss_type == "ceb":
            return {"loss": _compute_ceb_loss(contexts, keys)}
        return {"loss": self._compute_infonce_loss(contexts, keys)}

    def _compute_infonce_loss(self, contexts: th.Tensor, keys: th.Tensor) -> th.Tensor:
        """Return InfoNCE for (N, D) contexts, whose targets are the first N rows of `keys`."""
        batch_size = len(contexts)
        vectors = th.cat([contexts, keys])
        indices = th.arange(len(vectors), device=vectors.device)
        positive_indices = (indices + batch_size) % (2 * batch_size)
        n_anchors = 2 * batch_size if self._targets_are_anchors else batch_size
        return self._supcon_loss.compute_with_positives(
            vectors, lambda anchors: positive_indices[anchors, None] == indices, n_anchors
        )

    @th.no_grad()
    def after_update(self) -> None:
        """Update the momentum encoder, if there is one."""
        if self.target_encoder is not None and self._momentum is not None:
            online_parameters = self._online_encoder[0].parameters()
            for target, online in zip(
                self.target_encoder.parameters(), online_parameters, strict=True
            ):
                target.lerp_(online, 1 - self._momentum)
            self._copy_buffers()

    def _copy_buffers(self) -> None:
        if self.target_encoder is not None:
            online_buffers = self._online_encoder[0].buffers()
            for target, online in zip(self.target_encoder.buffers(), online_buffers, strict=True):
                target.copy_(online)


@register("simclr")
class SimCLR(_TwoViewObjective):
    """InfoNCE loss between two augmented views of each observation (SimCLR).

    The observations must include an image.

    Args:
        weight: The coefficient of the loss.
        head: "symmetric" for one projection head on both views, "asymmetric" for one head per
            view, or "none". The default is "symmetric".
        temperature: The temperature of InfoNCE.
        loss: "infonce", or "ceb" for the conditional entropy bottleneck.
        momentum: If not None, targets come from an exponential moving average of the encoder with
            this decay, and earlier targets are kept in a queue as negatives.
        queue_size: The length of that queue.
        augmentation: The random transforms that produce each view. They apply only to images.
    """

    name = "simclr"
    _default_head = "symmetric"
    _targets_are_anchors = True

    def build(self, setting: Setting) -> None:
        """Create the layers. Raises ValueError if the two views would be identical."""
        super().build(setting)
        if not self._augmentation.transforms:
            raise ValueError(
                "SimCLR needs images and an augmentation, or its two views are identical. Got "
                f"augmentation={self._augmentation_spec!r} and observation_space="
                f"{setting.observation_space}: pass both, or use TemporalCPC, which needs neither."
            )


@register("temporal_cpc")
class TemporalCPC(_TwoViewObjective):
    """InfoNCE loss between each observation and a later one of its episode (temporal CPC).

    Args:
        weight: The coefficient of the loss.
        steps_ahead: The number of steps between the two observations.
        head: "symmetric" for one projection head on both views, "asymmetric" for one head per
            view, or "none". The default is "none".
        temperature: The temperature of InfoNCE.
        loss: "infonce", or "ceb" for the conditional entropy bottleneck.
        momentum: If not None, targets come from an exponential moving average of the encoder with
            this decay, and earlier targets are kept in a queue as negatives.
        queue_size: The length of that queue.
        augmentation: The random transforms that produce each view. They apply only to images.
    """

    _default_head = "none"

    def __init__(
        self,
        weight: float = 1.0,
        *,
        steps_ahead: int = 8,
        head: Head | None = None,
        temperature: float = _DEFAULT_TEMPERATURE,
        loss: Loss = "infonce",
        momentum: float | None = None,
        queue_size: int = _DEFAULT_QUEUE_SIZE,
        augmentation: AugmentationSpec = DEFAULT_AUGMENTATIONS,
    ) -> None:
        super().__init__(
            weight,
            head=head,
            temperature=temperature,
            loss=loss,
            momentum=momentum,
            queue_size=queue_size,
            augmentation=augmentation,
        )
        require_count("steps_ahead", steps_ahead)
        self.steps_ahead = steps_ahead


def _make_projection_head(input_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_size, _PROJECTION_SIZE),
        nn.ReLU(),
        nn.BatchNorm1d(_PROJECTION_SIZE),
        nn.Linear(_PROJECTION_SIZE, _PROJECTION_SIZE),
    )


def _compute_ceb_loss(contexts: th.Tensor, keys: th.Tensor) -> th.Tensor:
    """Return the conditional entropy bottleneck loss.

    Args:
        contexts: The (N, D) means of Gaussians of variance 1.
        keys: The (M, D) means of Gaussians of variance 1. The first N are the contexts' targets.
    """
    noise = th.randn_like(contexts)
    latents = contexts + noise
    target_indices = th.arange(len(contexts), device=contexts.device)
    # Up to a term that is constant across keys, these are the latents' log-densities.
    logits = latents @ keys.T - keys.square().sum(dim=1) / 2
    log_ratios = ((latents - keys[target_indices]).square() - noise.square()).sum(dim=1) / 2
    return _CEB_BETA * log_ratios.mean() + F.cross_entropy(logits, target_indices)
