"""A trainer's objectives, evaluated together on a whole batch."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch as th
from torch import nn
from torch.utils.checkpoint import checkpoint

from scil_imitation.data.batches import Batch
from scil_imitation.objectives import Objective, Sample, Setting, SupCon
from scil_imitation.policies.encoder import Encoder
from scil_imitation.space_utils import spaces
from scil_imitation.training import distributed
from scil_imitation.type_aliases import Metrics, TensorObs

WeightedLosses = list[tuple[float, th.Tensor]]
"""Pairs of a weight and a scalar loss."""


def build_objectives(
    objectives: Objective | Sequence[Objective] | nn.ModuleList, setting: Setting
) -> list[Objective]:
    """Return built copies of `objectives`, so that one list can serve several trainers."""
    is_sequence = isinstance(objectives, list | tuple | nn.ModuleList)
    validated = []
    for objective in objectives if is_sequence else [objectives]:  # type: ignore[union-attr]
        if isinstance(objective, SupCon):
            raise ValueError("SupCon is always there: set it with supcon_weight and temperature.")
        if not isinstance(objective, Objective):
            raise ValueError(
                f"objectives holds {objective!r}: pass objects such as objectives.SimCLR()."
            )
        validated.append(objective)
    copies = copy.deepcopy(validated)
    for objective in copies:
        objective.build(setting)
    return copies


class ObjectiveSet:
    """Computes the auxiliary losses, SupCon included, on the embeddings of `encoder`."""

    def __init__(self, objectives: Sequence[Objective], encoder: Encoder) -> None:
        self.objectives = objectives
        self._encoder = encoder
        names = [objective.name for objective in objectives]
        self._log_names = [
            name if names.count(name) == 1 else f"{name}{names[: index + 1].count(name)}"
            for index, name in enumerate(names)
        ]

    @property
    def has_nonzero_weight(self) -> bool:
        return any(objective.weight for objective in self.objectives)

    def compute_losses(
        self,
        minibatches: Sequence[Batch],
        embeddings: th.Tensor,
        extra_batch: Batch | None,
        *,
        report: bool,
    ) -> tuple[WeightedLosses, Metrics]:
        """Return the weighted losses and, if `report`, the metrics to log.

        Args:
            minibatches: The parts of a batch of N demonstrated steps.
            embeddings: Their (N, D) embeddings.
            extra_batch: A batch of `extra_rollouts`, for the objectives that need no expert.
            report: Whether this update is logged.
        """
        in_minibatches = partial(_map_in_chunks, len(minibatches[0].acts))
        embed = partial(in_minibatches, self._encoder)

        def make_sample(batch: Batch, batch_embeddings: th.Tensor) -> Sample:
            return Sample(
                obs=batch.obs,
                acts=batch.acts,
                later=batch.later,
                act_sequence=batch.act_sequence,
                embeddings=batch_embeddings,
                embed=embed,
                in_minibatches=in_minibatches,
                gather=distributed.all_gather,
                report=report,
            )

        all_samples = [make_sample(Batch.concatenate(minibatches), embeddings)]
        if extra_batch is not None:
            all_samples.append(make_sample(extra_batch, embed(extra_batch.obs)))
        losses: WeightedLosses = []
        metrics: Metrics = {}
        for name, objective in zip(self._log_names, self.objectives, strict=True):
            if not (objective.weight or report):
                continue
            samples = all_samples[:1] if objective.needs_expert else all_samples
            with th.set_grad_enabled(bool(objective.weight)):
                terms = [objective.terms(sample) for sample in samples]
            sample_losses = [th.as_tensor(term["loss"]) for term in terms]
            losses += [(objective.weight / len(terms), loss) for loss in sample_losses]
            if report:
                metrics |= {f"{name}_{key}": value for key, value in terms[0].items()}
                metrics[f"{name}_loss"] = sum(sample_losses) / len(terms)
        return losses, metrics


def _map_in_chunks(
    chunk_size: int, function: Callable[..., th.Tensor], *inputs: TensorObs
) -> th.Tensor:
    """Apply `function` to `chunk_size` rows at a time, with activation checkpointing."""
    row_count = len(next(iter(spaces.split_by_key(inputs[0]).values())))
    if row_count <= chunk_size:
        return function(*inputs)

    def run_chunk(start: int) -> th.Tensor:
        chunks = [spaces.slice_rows(item, slice(start, start + chunk_size)) for item in inputs]
        return checkpoint(function, *chunks, use_reentrant=False)

    return th.cat([run_chunk(start) for start in range(0, row_count, chunk_size)])
