"""Saving and loading policies without executing pickles."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch as th
from imitation.policies.base import FeedForward32Policy
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.utils import get_device

from scil_imitation.data.preprocessing import Preprocessing
from scil_imitation.networks.distributions import apply_action_offset
from scil_imitation.policies import migrations, pickle_reader
from scil_imitation.serialization import codec, container
from scil_imitation.serialization.allocation_limit import AllocationLimit
from scil_imitation.serialization.class_checks import check_arguments, require_subclass
from scil_imitation.serialization.container import FileContent
from scil_imitation.type_aliases import PathLike
from scil_imitation.utils.frozen_modules import track_frozen_modules

_FILE_KIND = "policy"
FILE_VERSION = 5


def save_policy(policy: ActorCriticPolicy, path: PathLike) -> None:
    """Write the policy's settings, weights and preprocessing record to one file, atomically.

    Raises:
        ValueError: If `load_policy` could not rebuild the policy from its settings.
    """
    write_checkpoint(path, policy, trainer_section=None)


def load_policy(path: PathLike, device: th.device | str = "auto") -> ActorCriticPolicy:
    """Return a saved policy, in evaluation mode.

    No pickle is executed and nothing is imported, so import your own policy and extractor classes
    first.

    Args:
        path: A file from `save_policy` or `SCILBC.save`. From release 0.1.0, also a policy that
            holds this package's classes and was pickled by DAgger's `save_trainer` or by
            imitation's `util.save_policy`.
        device: The device of the policy.

    Raises:
        ValueError: If the file is damaged, is of another kind, or needs an unimported class.
    """
    with container.report_malformed_content(path):
        return _decode_policy(_read_content(path), device)


def write_checkpoint(
    path: PathLike, policy: ActorCriticPolicy, trainer_section: Mapping[str, object] | None
) -> None:
    """Write a policy file, with the section of the policy's trainer unless that is None."""
    content = encode_checkpoint(policy, trainer_section)
    container.write_file(path, _FILE_KIND, content.version, content.description, content.tensors)


def read_checkpoint(path: PathLike, device: th.device | str) -> tuple[ActorCriticPolicy, Any]:
    """Return the policy and the trainer's section that `write_checkpoint` stored."""
    with container.report_malformed_content(path):
        content = _read_content(path)
    return decode_checkpoint(content, device, path)


def encode_checkpoint(
    policy: ActorCriticPolicy, trainer_section: Mapping[str, object] | None
) -> FileContent:
    """Return the content of a policy file.

    Raises:
        ValueError: If the policy could not be rebuilt from that content.
    """
    # SB3 lists a shared extractor under three names. Each tensor is stored under one of them.
    state_dict = policy.state_dict(keep_vars=True)
    name_by_id = {id(tensor): name for name, tensor in state_dict.items()}
    tensors = {
        name: state_dict[name].detach().cpu().contiguous().clone() for name in name_by_id.values()
    }
    description = {
        "class": codec.encode(type(policy), tensors),
        "settings": codec.encode(get_constructor_kwargs(policy), tensors),
        "stored_as": {name: name_by_id[id(tensor)] for name, tensor in state_dict.items()},
        "trainer": codec.encode(trainer_section, tensors),
    }
    if (preprocessing := get_preprocessing(policy)) is not None:
        description["preprocessing"] = preprocessing.to_dict()
    content = FileContent(description, tensors, FILE_VERSION)
    _build_policy(content)
    return content


def decode_checkpoint(
    content: FileContent, device: th.device | str, path: PathLike
) -> tuple[ActorCriticPolicy, Any]:
    """Return the policy and the unvalidated trainer's section, migrated to the current format.

    Args:
        content: The content of a policy file, of any format version.
        device: The device of the policy.
        path: The file that holds `content`, for error messages.
    """
    with container.report_malformed_content(path):
        if content.description.get("trainer") is None:
            raise ValueError(
                f"{path} holds a policy but no trainer: pass policy=load_policy(path) to a new "
                "SCILBC."
            )
        data = migrations.migrate_class_paths(content.description["trainer"], content.version)
        section = codec.decode(data, content.tensors)
        section = migrations.migrate_trainer_section(section, content.version)
        return _decode_policy(content, device), section


def get_preprocessing(policy: ActorCriticPolicy) -> Preprocessing | None:
    """Return the record that a trainer copied from its demonstrations to `policy`, if any."""
    return getattr(policy, "preprocessing", None)


def get_constructor_kwargs(policy: ActorCriticPolicy) -> dict[str, Any]:
    """Return the arguments that rebuild the policy, except for `lr_schedule`."""
    kwargs = policy._get_constructor_parameters()
    del kwargs["lr_schedule"]
    if not policy.share_features_extractor:
        kwargs["share_features_extractor"] = False  # SB3 omits this argument.
    if isinstance(policy, FeedForward32Policy):
        del kwargs["net_arch"]  # Its constructor passes a fixed `net_arch`.
    return kwargs


def _read_content(path: PathLike) -> FileContent:
    content = pickle_reader.read_policy(Path(path).expanduser())
    if content is None:
        return container.read_file(path, _FILE_KIND, FILE_VERSION)
    return content


def _decode_policy(content: FileContent, device: th.device | str) -> ActorCriticPolicy:
    policy = _build_policy(content).to(get_device(device))
    policy.set_training_mode(False)
    return policy


def _build_policy(content: FileContent) -> ActorCriticPolicy:
    description, tensors, version = content
    data = migrations.migrate_class_paths([description["class"], description["settings"]], version)
    cls, settings = codec.decode(data, tensors)
    settings = migrations.migrate_settings(settings, version)
    require_subclass("policy", cls, ActorCriticPolicy)
    check_arguments(cls, (), settings)
    # Orthogonal initialisation takes ten times as long as the rest, and its result is overwritten.
    overrides = {"ortho_init": False} if "ortho_init" in settings else {}
    allocation_limit = AllocationLimit(sum(tensor.numel() for tensor in tensors.values()))
    try:
        with th.random.fork_rng(devices=[]), allocation_limit:
            policy = cls(lr_schedule=BasePolicy._dummy_schedule, **settings | overrides)
        policy.ortho_init = settings.get("ortho_init", policy.ortho_init)
        state_dict = {key: tensors[name] for key, name in description["stored_as"].items()}
        policy.load_state_dict(migrations.migrate_state_dict(state_dict, version, policy))
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"{cls.__name__} cannot be rebuilt from its settings: make its "
            f"_get_constructor_parameters return the arguments of its constructor. ({error})"
        ) from error
    if "preprocessing" in description:
        vars(policy)["preprocessing"] = Preprocessing.from_dict(description["preprocessing"])
    apply_action_offset(policy)
    track_frozen_modules(policy)
    return policy
