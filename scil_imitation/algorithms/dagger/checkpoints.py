"""The file of a DAgger trainer: its round, generators, BC trainer and demonstrations.

The string keys here are the file format. They do not follow the names of attributes, and change
only with a migration.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch as th
from imitation.algorithms import dagger

from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.frame_store import FrameStore
from scil_imitation.data.memory_map import make_writable_and_contiguous
from scil_imitation.policies import checkpoints as policy_checkpoints
from scil_imitation.serialization import container
from scil_imitation.serialization.container import FileContent
from scil_imitation.type_aliases import PathLike

_FILE_KIND = "dagger"
_FILE_VERSION = 1
_BC_PREFIX = "bc_trainer/"
_DEMONSTRATIONS_PREFIX = "demonstrations/"
_BIT_GENERATORS: dict[object, type[np.random.BitGenerator]] = {
    "PCG64": np.random.PCG64,
    "PCG64DXSM": np.random.PCG64DXSM,
    "MT19937": np.random.MT19937,
    "Philox": np.random.Philox,
    "SFC64": np.random.SFC64,
}

ImageShapes = dict[str, tuple[int, ...] | None]
"""For each observation key, the shape of its images, or None if it is stored as a plain array."""


@dataclasses.dataclass(frozen=True)
class DAggerState:
    """The content of a DAgger checkpoint.

    Attributes:
        round_num: The next round to collect and train.
        last_round: The last round that has an episode in `demonstrations`, or -1.
        demonstrations: The episodes of all rounds, or None if there are none.
        trained_episode_count: The number of leading episodes that the BC trainer has received.
        beta_schedule: The schedule. A file holds only imitation's, and gives None for others.
        rng: The DAgger trainer's generator.
        bc_rng: The BC trainer's generator, which may be the same object as `rng`.
        bc_checkpoint: The BC trainer, as the content of a policy file.
        is_bc_subclass: Whether the BC trainer's class is a subclass of `SCILBC`.
        bc_arguments: `validation` and `extra_rollouts`, which only a 0.1.0 pickle holds.
    """

    round_num: int
    last_round: int
    demonstrations: Demonstrations | None
    trained_episode_count: int
    beta_schedule: Callable[[int], float] | None
    rng: np.random.Generator
    bc_rng: np.random.Generator
    bc_checkpoint: FileContent
    is_bc_subclass: bool
    bc_arguments: Mapping[str, Demonstrations] = dataclasses.field(default_factory=dict)


def write_checkpoint(path: PathLike, state: DAggerState) -> None:
    """Write `state`, except for its `bc_arguments`, to one file, atomically."""
    tensors = {_BC_PREFIX + name: tensor for name, tensor in state.bc_checkpoint.tensors.items()}
    image_shapes = None
    if state.demonstrations is not None:
        image_shapes, arrays = _flatten_demonstrations(state.demonstrations)
        for name, array in arrays.items():
            tensor = th.from_numpy(make_writable_and_contiguous(array))
            tensors[_DEMONSTRATIONS_PREFIX + name] = tensor
    description = {
        "round_num": state.round_num,
        "last_round": state.last_round,
        "image_shapes": image_shapes,
        "trained_episode_count": state.trained_episode_count,
        "beta_schedule": _describe_beta_schedule(state.beta_schedule),
        "rng": _describe_rng(state.rng),
        "bc_rng": None if state.bc_rng is state.rng else _describe_rng(state.bc_rng),
        "bc_trainer": state.bc_checkpoint.description,
        "bc_version": state.bc_checkpoint.version,
        "is_bc_subclass": state.is_bc_subclass,
    }
    container.write_file(path, _FILE_KIND, _FILE_VERSION, description, tensors)


def read_checkpoint(path: Path) -> DAggerState:
    """Return the state that `write_checkpoint` stored, with memory-mapped demonstrations."""
    description, tensors, _ = container.read_file(path, _FILE_KIND, _FILE_VERSION)
    bc_version = description["bc_version"]
    container.check_version(path, bc_version, policy_checkpoints.FILE_VERSION)
    bc_tensors = _select_by_prefix(tensors, _BC_PREFIX)
    demonstrations = None
    if description["last_round"] >= 0:
        stored_tensors = _select_by_prefix(tensors, _DEMONSTRATIONS_PREFIX)
        arrays = {name: tensor.numpy() for name, tensor in stored_tensors.items()}
        demonstrations = _build_demonstrations(description["image_shapes"], arrays)
    rng = build_rng(description["rng"])
    return DAggerState(
        round_num=description["round_num"],
        last_round=description["last_round"],
        demonstrations=demonstrations,
        trained_episode_count=description["trained_episode_count"],
        beta_schedule=build_beta_schedule(description["beta_schedule"]),
        rng=rng,
        bc_rng=rng if description["bc_rng"] is None else build_rng(description["bc_rng"]),
        bc_checkpoint=FileContent(description["bc_trainer"], bc_tensors, bc_version),
        is_bc_subclass=description["is_bc_subclass"],
    )


def build_beta_schedule(arguments: Mapping[str, float] | None) -> dagger.BetaSchedule | None:
    """Return the schedule of imitation that takes `arguments`, or None if they are None."""
    if arguments is None:
        return None
    if "rampdown_rounds" in arguments:
        return dagger.LinearBetaSchedule(arguments["rampdown_rounds"])  # type: ignore[arg-type]
    return dagger.ExponentialBetaSchedule(arguments["decay_probability"])


def build_rng(bit_generator_state: Mapping[str, object]) -> np.random.Generator:
    """Return a generator with the given `BitGenerator.state`."""
    bit_generator = _BIT_GENERATORS[bit_generator_state["bit_generator"]]()
    bit_generator.state = bit_generator_state
    return np.random.Generator(bit_generator)


def _describe_beta_schedule(schedule: object) -> dict[str, float] | None:
    if type(schedule) is dagger.LinearBetaSchedule:
        return {"rampdown_rounds": float(schedule.rampdown_rounds)}
    if type(schedule) is dagger.ExponentialBetaSchedule:
        return {"decay_probability": float(schedule.decay_probability)}
    return None


def _describe_rng(rng: np.random.Generator) -> dict[str, object]:
    return json.loads(json.dumps(rng.bit_generator.state, default=np.ndarray.tolist))


def _select_by_prefix(tensors: Mapping[str, th.Tensor], prefix: str) -> dict[str, th.Tensor]:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors[name] for name in names}


def _flatten_demonstrations(
    demonstrations: Demonstrations,
) -> tuple[ImageShapes, dict[str, np.ndarray]]:
    """DAgger has no Dict or Tuple actions, so `actions` is a plain array."""
    arrays = {
        "actions": demonstrations.actions,
        "episode_ends": demonstrations.episode_ends,
        "terminals": demonstrations.terminals,
    }
    image_shapes: ImageShapes = dict.fromkeys(demonstrations.columns)
    for key, column in demonstrations.columns.items():
        if isinstance(column, FrameStore):
            arrays[f"pool/{key}"] = column.pool
            arrays[f"index/{key}"] = column.index
            image_shapes[key] = column.image_shape
        else:
            arrays[f"values/{key}"] = column
    return image_shapes, arrays


def _build_demonstrations(
    image_shapes: ImageShapes, arrays: Mapping[str, np.ndarray]
) -> Demonstrations:
    columns: dict[str, np.ndarray | FrameStore] = {}
    for key, shape in image_shapes.items():
        if shape is None:
            columns[key] = arrays[f"values/{key}"]
        else:
            columns[key] = FrameStore(arrays[f"pool/{key}"], arrays[f"index/{key}"], tuple(shape))
    return Demonstrations.from_columns(
        columns, arrays["actions"], arrays["episode_ends"], arrays["terminals"]
    )
