"""The trainer's section of a checkpoint: its settings, objectives, optimiser and state.

The keys here are the file format. They do not follow the names of attributes, and change only
with a migration.
"""

import dataclasses
from collections.abc import Mapping
from typing import TypedDict

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.optim.optimizer import StateDict

from scil_imitation.objectives import Objective, SimCLR, TemporalCPC
from scil_imitation.serialization import container
from scil_imitation.serialization.class_checks import (
    check_arguments,
    require_no_classes,
    require_subclass,
)
from scil_imitation.serialization.codec import decode, encode
from scil_imitation.space_utils.discretizer import ActionDiscretizer, DiscretizerState
from scil_imitation.training.state import AveragingState, RunState, TrainerState
from scil_imitation.utils.frozen_modules import get_frozen_module_names, set_frozen_module_names

ObjectiveSpec = tuple[type[Objective], tuple[object, ...], dict[str, object]]
"""An objective's class, and the arguments of its constructor."""


class TrainerSection(TypedDict):
    """What a checkpoint holds beside the policy."""

    settings: dict[str, object]
    """The arguments of `SCILBC` that are plain data."""
    objective_specs: list[ObjectiveSpec]
    required_arguments: list[str]
    """The arguments of `SCILBC` that the file could not hold."""
    objective_states: list[tuple[float, dict[str, th.Tensor]]]
    """Each objective's weight and `state_dict`."""
    optimizer_class: type[th.optim.Optimizer]
    optimizer_parameter_names: list[list[str]]
    optimizer_state: StateDict
    frozen_parameters: list[str]
    frozen_modules: list[str]
    discretizer: DiscretizerState
    state: dict[str, object]
    averaging: dict[str, object]
    run: dict[str, object] | None
    fingerprint: str | None
    log_step: int


# The arguments of `SCILBC` that a file may set.
_ALLOWED_SETTINGS = (
    "observation_space",
    "action_space",
    "batch_size",
    "minibatch_size",
    "ent_weight",
    "l2_weight",
    "validation",
    "supcon_weight",
    "temperature",
    "positives",
    "n_bins",
    "prediction_loss",
    "prediction_weight",
    "precision",
    "max_shift",
    "history_dropout",
    "change_weight",
    "average_weights",
    "weight_decay",
    "augmentation",
    "mirror_actions",
)
# For each state class, the attribute that each key of the file holds.
_STATE_KEYS = {
    "seed": "seed",
    "updates": "update_count",
    "epoch": "epoch",
    "minibatch": "minibatch_index",
    "run_abandoned": "is_run_abandoned",
    "history": "history",
    "validation_assignments": "validation_assignments",
}
_AVERAGING_KEYS = {"count": "count", "average": "average", "unaveraged": "unaveraged"}
_RUN_KEYS = {
    "arguments": "arguments",
    "writes_checkpoints": "writes_checkpoints",
    "first_epoch": "first_epoch",
    "learning_rates": "base_learning_rates",
    "updates": "update_count",
    "samples": "sample_count",
    "best_score": "best_score",
    "best_weights": "best_state_dict",
    "evaluations_since_best": "evaluations_since_best",
    "evaluation_pending": "is_evaluation_pending",
}


@dataclasses.dataclass(frozen=True)
class TrainedModules:
    """The parts of a trainer that training changes, apart from the optimiser and the state."""

    policy: ActorCriticPolicy
    objectives: nn.ModuleList
    discretizer: ActionDiscretizer

    def list_objectives(self) -> list[Objective]:
        return [module for module in self.objectives if isinstance(module, Objective)]

    def get_named_parameters(self) -> dict[str, nn.Parameter]:
        objective_parameters = self.objectives.named_parameters("objectives")
        return dict([*self.policy.named_parameters(), *objective_parameters])


def make_trainer_section(
    modules: TrainedModules,
    optimizer: th.optim.Optimizer,
    state: TrainerState,
    *,
    settings: dict[str, object],
    has_extra_rollouts: bool,
    fingerprint: str | None,
    log_step: int,
) -> TrainerSection:
    """Return everything of a trainer except its policy, logger and demonstrations."""
    names = {weight: name for name, weight in modules.get_named_parameters().items()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(weight not in names for group in groups for weight in group):
        raise ValueError("The optimiser trains weights outside the policy, which cannot be saved.")
    objectives = modules.list_objectives()
    specs: list[ObjectiveSpec] = [(type(item), *item.arguments) for item in objectives]
    required = [
        name for name in ("augmentation", "mirror_actions") if not _is_storable([], settings[name])
    ]
    if not _is_storable(specs, None):
        required.append("objectives")
    if has_extra_rollouts:
        required.append("extra_rollouts")
    return TrainerSection(
        settings={name: value for name, value in settings.items() if name not in required},
        objective_specs=[] if "objectives" in required else specs,
        required_arguments=required,
        objective_states=[(item.weight, item.state_dict()) for item in objectives],
        optimizer_class=type(optimizer),
        optimizer_parameter_names=[[names[weight] for weight in group] for group in groups],
        optimizer_state=optimizer.state_dict(),
        frozen_parameters=[name for weight, name in names.items() if not weight.requires_grad],
        frozen_modules=get_frozen_module_names(modules.policy),
        discretizer=modules.discretizer.state_dict(),
        state=_export_fields(state, _STATE_KEYS),
        averaging=_export_fields(state.averaging, _AVERAGING_KEYS),
        run=None if state.run is None else _export_fields(state.run, _RUN_KEYS),
        fingerprint=fingerprint,
        log_step=log_step,
    )


@container.report_malformed_content("The trainer in the file")
def get_constructor_arguments(
    section: TrainerSection, overrides: Mapping[str, object]
) -> dict[str, object]:
    """Validate `section`, and return the arguments of `SCILBC` with `overrides` applied."""
    for name, value in section["settings"].items():
        if name not in _ALLOWED_SETTINGS:
            raise ValueError(f"A file cannot set {name}={value!r}: it may set {_ALLOWED_SETTINGS}.")
    _check_objective_specs(section["objective_specs"])
    require_subclass("optimizer", section["optimizer_class"], th.optim.Optimizer)
    for key, content in section.items():
        if key not in ("objective_specs", "optimizer_class"):
            require_no_classes(key, content)
    if missing := [name for name in section["required_arguments"] if name not in overrides]:
        raise ValueError(f"A file cannot hold functions or rollouts: pass {missing} to load again.")
    return {**section["settings"], "objectives": _build_objectives(section), **overrides}


@container.report_malformed_content("The trainer in the file")
def restore_trainer(
    section: TrainerSection, modules: TrainedModules
) -> tuple[th.optim.Optimizer, TrainerState]:
    """Load `section` into `modules`, and return the optimiser and the state that it holds."""
    objectives = modules.list_objectives()
    objective_states = section["objective_states"]
    if len(objective_states) != len(objectives):
        raise ValueError(f"The file has {len(objective_states)} objectives: pass the same ones.")
    for objective, (weight, state_dict) in zip(objectives, objective_states, strict=True):
        objective.weight = weight
        objective.load_state_dict(state_dict)
    parameters = modules.get_named_parameters()
    for name in section["frozen_parameters"]:
        parameters[name].requires_grad_(False)
    set_frozen_module_names(modules.policy, section["frozen_modules"])
    modules.discretizer.load_state_dict(section["discretizer"])

    saved_groups = section["optimizer_state"]["param_groups"]
    groups = [
        options | {"params": [parameters[name] for name in names]}
        for options, names in zip(saved_groups, section["optimizer_parameter_names"], strict=True)
    ]
    optimizer = section["optimizer_class"](groups, lr=groups[0]["lr"])  # type: ignore[call-arg]
    optimizer.load_state_dict(section["optimizer_state"])

    state = TrainerState(**_import_fields(section["state"], _STATE_KEYS))  # type: ignore[arg-type]
    state.averaging = AveragingState(**_import_fields(section["averaging"], _AVERAGING_KEYS))  # type: ignore[arg-type]
    if section["run"] is not None:
        state.run = RunState(**_import_fields(section["run"], _RUN_KEYS))  # type: ignore[arg-type]
        if state.run.arguments.get("lr_schedule") != "constant":
            # The file holds the scheduled rates, which a new call of `train` must not start from.
            rates = state.run.base_learning_rates
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
                group.pop("initial_lr", None)
    return optimizer, state


def _export_fields(instance: object, keys: Mapping[str, str]) -> dict[str, object]:
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def _import_fields(stored: Mapping[str, object], keys: Mapping[str, str]) -> dict[str, object]:
    return {attribute: stored[key] for key, attribute in keys.items()}


def _is_storable(specs: list[ObjectiveSpec], plain_data: object) -> bool:
    """Return whether the values would be written, and accepted when they are loaded."""
    tensors: dict[str, th.Tensor] = {}
    try:
        decode(encode([specs, plain_data], tensors), tensors)
        _check_objective_specs(specs)
        require_no_classes("setting", plain_data)
    except ValueError:
        return False
    return True


def _check_objective_specs(specs: list[ObjectiveSpec]) -> None:
    for cls, args, kwargs in specs:
        require_subclass("objectives", cls, Objective)
        check_arguments(cls, args, kwargs)


def _build_objectives(section: TrainerSection) -> list[Objective]:
    objectives = []
    for index, (cls, args, kwargs) in enumerate(section["objective_specs"]):
        # The trainer allocates the queue of negatives before it compares it with the stored one.
        queue = section["objective_states"][index][1].get("queue", ())
        has_queue = issubclass(cls, SimCLR | TemporalCPC) and kwargs.get("momentum") is not None
        if has_queue and kwargs.get("queue_size", 0) > len(queue):  # type: ignore[operator]
            raise ValueError(
                f"The file sets queue_size={kwargs['queue_size']}, but holds a queue of "
                f"{len(queue)} rows. It is damaged: use another copy."
            )
        objectives.append(cls(*args, **kwargs))  # type: ignore[arg-type]
    return objectives
