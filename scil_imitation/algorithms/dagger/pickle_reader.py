"""Reading of the trainer that `save_trainer` pickled in release 0.1.0, without executing it.

The class and attribute names in the strings here are those of that release, and never change.
The BC trainer is converted to policy format 4, which `policies.migrations` takes further.
"""

from pathlib import Path

import numpy as np
from imitation.algorithms.dagger import BetaSchedule

from scil_imitation.algorithms.dagger import checkpoints
from scil_imitation.algorithms.dagger.episodes import (
    EpisodeStore,
    get_round_directory,
    list_episode_paths,
)
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.frame_store import FrameStore
from scil_imitation.policies import pickle_reader as policy_reader
from scil_imitation.serialization import codec, inert_pickle, module_records
from scil_imitation.serialization.container import FileContent
from scil_imitation.serialization.inert_pickle import Record
from scil_imitation.serialization.record_encoding import RecordEncoder, UnsupportedValueError

_PROGRESS_FIELDS = {
    "seed",
    "updates",
    "epoch",
    "position",
    "call",
    "history",
    "n_averaged",
    "average",
    "newest",
}
_TRAINER_SETTINGS = (
    "observation_space",
    "action_space",
    "batch_size",
    "minibatch_size",
    "precision",
    "prediction_loss",
    "prediction_weight",
)
_PRESET_SETTINGS = ("max_shift", "history_dropout", "average_weights")
_BETA_SCHEDULES = (
    "imitation.algorithms.dagger.LinearBetaSchedule",
    "imitation.algorithms.dagger.ExponentialBetaSchedule",
)


def read_checkpoint(path: Path) -> checkpoints.DAggerState:
    """Return the state in a `checkpoint-*.pt`, with the episodes in `demos` beside it.

    Raises:
        ValueError: If the file is not such a pickle, or a trained round has no episodes.
    """
    dagger, _ = inert_pickle.read_archive(path)
    if not (isinstance(dagger, Record) and _is_released_trainer(dagger)):
        raise ValueError(
            f"{path} is not the checkpoint of a DAgger trainer with a SCILBC from release 0.1.0: "
            "pass the scratch_dir of save_trainer, or a file from save."
        )
    bc_trainer = dagger.state["bc_trainer"]
    file_size = path.stat().st_size
    encoder = RecordEncoder(file_size)
    description = policy_reader.describe_policy(bc_trainer.state["_policy"], encoder)
    description["trainer"] = encoder.encode(_get_trainer_section(bc_trainer, file_size))

    round_num = dagger.state["round_num"]
    last_loaded_round = dagger.state["_last_loaded_round"]
    episodes = _read_trained_rounds(path.parent, last_loaded_round)
    # imitation's own DAgger trainers pass a DataLoader, which has no fingerprint.
    has_fingerprint = bc_trainer.state["_fingerprint"] is not None
    trained_episode_count = episodes.episode_count if has_fingerprint else 0
    if not 0 <= round_num - last_loaded_round <= 1:
        raise IndexError(f"round_num={round_num} does not follow round {last_loaded_round}")
    episodes.read_new_files(path.parent, round_num)

    rng = _build_rng(dagger.state["rng"])
    is_rng_shared = bc_trainer.state["rng"] is dagger.state["rng"]
    return checkpoints.DAggerState(
        round_num=round_num,
        last_round=episodes.last_round,
        demonstrations=episodes.demonstrations,
        trained_episode_count=trained_episode_count,
        beta_schedule=_build_beta_schedule(dagger.state["beta_schedule"], encoder),
        rng=rng,
        bc_rng=rng if is_rng_shared else _build_rng(bc_trainer.state["rng"]),
        bc_checkpoint=FileContent(description, encoder.tensors, policy_reader.FILE_VERSION),
        is_bc_subclass=bc_trainer.class_path != "scil_imitation.bc.SCILBC",
        bc_arguments=_build_bc_arguments(bc_trainer),
    )


def _is_released_trainer(dagger: Record) -> bool:
    try:
        return dagger.state["bc_trainer"].state["_progress"].state.keys() == _PROGRESS_FIELDS
    except (TypeError, KeyError, AttributeError):
        return False


def _read_trained_rounds(scratch_dir: Path, last_round: int) -> EpisodeStore:
    for round_num in range(last_round + 1):
        directory = get_round_directory(scratch_dir, round_num)
        if not list_episode_paths(directory):
            raise ValueError(
                f"{directory} holds no episodes, but the checkpoint was trained on round "
                f"{round_num}: keep the demos directory beside the checkpoint."
            )
    episodes = EpisodeStore()
    episodes.read_new_files(scratch_dir, last_round)
    return episodes


def _build_beta_schedule(schedule: object, encoder: RecordEncoder) -> BetaSchedule | None:
    if isinstance(schedule, Record) and schedule.class_path in _BETA_SCHEDULES:
        return checkpoints.build_beta_schedule(codec.decode(encoder.encode(schedule.state), {}))
    return None


def _build_rng(generator: Record) -> np.random.Generator:
    def convert_array(value: object) -> object:
        return inert_pickle.build_array(value).tolist() if isinstance(value, Record) else value

    # NumPy 1 pickles the state with the generator, and NumPy 2 with the bit generator.
    pickled_state = generator.state or generator.args[0].state[0]
    state = {key: convert_array(value) for key, value in pickled_state.items()}
    state["state"] = {key: convert_array(value) for key, value in pickled_state["state"].items()}
    return checkpoints.build_rng(state)


def _get_trainer_section(bc_trainer: Record, file_size: int) -> dict[str, object]:
    """Return the section that `SCILBC.save` wrote for this trainer, with records as its leaves."""
    attributes = bc_trainer.state
    objectives = list(module_records.get_members(attributes["objectives"], "_modules").values())
    settings = _get_trainer_settings(bc_trainer)
    settings["objectives"] = [(type(item), *item.state["arguments"]) for item in objectives]
    required_arguments = []
    # A global among the arguments may be a function, which a file cannot hold.
    if not _is_storable(settings["augmentation"], file_size):
        required_arguments.append("augmentation")
    if not _is_storable([item.state["arguments"] for item in objectives], file_size):
        required_arguments.append("objectives")
    if attributes["_extra"] is not None:
        required_arguments.append("extra_rollouts")
    names = module_records.get_parameter_names(attributes["_policy"])
    names |= module_records.get_parameter_names(attributes["objectives"], "objectives.")
    optimizer = attributes["optimizer"]
    progress = attributes["_progress"].state
    call = None if progress["call"] is None else progress["call"].state
    discretizer = attributes["supcon"].state["discretizer"].state
    return {
        "settings": {
            name: value for name, value in settings.items() if name not in required_arguments
        },
        "missing": required_arguments,
        "objectives": [
            (item.state["weight"], module_records.get_state_dict(item)) for item in objectives
        ],
        "progress": progress | {"call": call},
        "optimizer": type(optimizer),
        "groups": [
            [names[parameter] for parameter in group["params"]]
            for group in optimizer.state["param_groups"]
        ],
        "optimizer_state": _get_optimizer_state(optimizer),
        # The second argument of `_rebuild_parameter` is `requires_grad`.
        "frozen": [name for parameter, name in names.items() if not parameter.args[1]],
        "held": _get_frozen_module_names(attributes["_policy"]),
        "bins": {"bounds": discretizer["_bounds"], "edges": discretizer["_edges"]},
        "fingerprint": attributes["_fingerprint"],
        "log_step": attributes["_bc_logger"].state["_tensorboard_step"],
    }


def _get_trainer_settings(bc_trainer: Record) -> dict[str, object]:
    attributes = bc_trainer.state
    preset = attributes["recipe"].state
    supcon = attributes["supcon"]
    supcon_loss = module_records.get_members(supcon, "_modules")["loss"]
    settings = {name: attributes[name] for name in _TRAINER_SETTINGS} | attributes["_settings"]
    settings |= {name: preset[name] for name in _PRESET_SETTINGS}
    settings["change_weight"] = preset["_given_change_weight"]
    settings["augmentation"] = preset["_augmentation"].state["changes"]
    settings["supcon_weight"] = supcon.state["weight"]
    settings["temperature"] = supcon_loss.state["temperature"]
    calculator = attributes["loss_calculator"]
    if calculator.class_path == "imitation.algorithms.bc.BehaviorCloningLossCalculator":
        settings |= calculator.state
    return settings


def _is_storable(value: object, file_size: int) -> bool:
    encoder = RecordEncoder(file_size)
    try:
        data = encoder.encode(value)
    except UnsupportedValueError:
        return False
    try:
        codec.decode(data, encoder.tensors)
    except ValueError:
        return False
    return True


def _get_optimizer_state(optimizer: Record) -> dict[str, object]:
    """Return what `Optimizer.state_dict` does, which replaces parameters with their indices."""
    groups = optimizer.state["param_groups"]
    parameters = [parameter for group in groups for parameter in group["params"]]
    indices = {parameter: index for index, parameter in enumerate(parameters)}
    return {
        "state": {indices[key]: value for key, value in optimizer.get_mapping("state").items()},
        "param_groups": [
            group | {"params": [indices[parameter] for parameter in group["params"]]}
            for group in groups
        ],
    }


def _get_frozen_module_names(policy: Record) -> list[str]:
    names: dict[Record, str] = {}
    for prefix, module in module_records.iterate_modules(policy):
        if policy.state["training"] and not module.state["training"]:
            names.setdefault(module, prefix.removesuffix("."))
    return list(names.values())


def _build_bc_arguments(bc_trainer: Record) -> dict[str, Demonstrations]:
    attributes = bc_trainer.state
    arguments = {}
    if attributes["_validation"] is not None and attributes["_settings"]["validation"] is None:
        arguments["validation"] = _build_demonstrations(attributes["_validation"])
    if attributes["_extra"] is not None:
        arguments["extra_rollouts"] = _build_demonstrations(attributes["_extra"])
    return arguments


def _build_demonstrations(loader: Record) -> Demonstrations:
    """Return the demonstrations of a data loader, whose actions have no Dict or Tuple."""

    def copy_array(record: Record) -> np.ndarray:
        return inert_pickle.build_array(record).copy()

    attributes = loader.state["demonstrations"].state
    columns: dict[str, np.ndarray | FrameStore] = {}
    for key, column in attributes["columns"].items():
        if inert_pickle.is_array(column):
            columns[key] = copy_array(column)
        else:
            pool = copy_array(column.state["pool"])
            index = copy_array(column.state["index"])
            columns[key] = FrameStore(pool, index, tuple(column.state["image_shape"]))
    return Demonstrations.from_columns(
        columns,
        copy_array(attributes["actions"]),
        copy_array(attributes["episode_ends"]),
        copy_array(attributes["terminals"]),
    )
