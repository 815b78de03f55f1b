"""Conversion of policies that release 0.1.0 pickled to policy format 4, without executing them.

The class and attribute names in the strings here are those of that release, and never change.
"""

from collections.abc import Collection
from pathlib import Path

from scil_imitation.serialization import codec, inert_pickle, module_records
from scil_imitation.serialization.class_checks import get_constructor_signature, is_library_module
from scil_imitation.serialization.container import FileContent
from scil_imitation.serialization.inert_pickle import Record
from scil_imitation.serialization.record_encoding import RecordEncoder

FILE_VERSION = 4
_POLICY_SETTINGS = (
    "observation_space",
    "action_space",
    "normalize_images",
    "net_arch",
    "activation_fn",
    "use_sde",
    "log_std_init",
    "ortho_init",
    "optimizer_class",
    "optimizer_kwargs",
    "features_extractor_class",
    "features_extractor_kwargs",
)
_SDE_SETTINGS = ("squash_output", "full_std", "use_expln")


def read_policy(path: Path) -> FileContent | None:
    """Return a policy that was pickled with classes of release 0.1.0, or None for another file."""
    if not inert_pickle.is_torch_archive(path):
        return None
    try:
        policy, module_names = inert_pickle.read_archive(path)
    except ValueError:
        return None
    # That release defined every class that a policy holds in a top-level module of the package.
    if not any(name.rpartition(".")[0] == "scil_imitation" for name in module_names):
        return None
    if not (isinstance(policy, Record) and policy.has_attributes(_POLICY_SETTINGS)):
        return None
    encoder = RecordEncoder(path.stat().st_size)
    return FileContent(describe_policy(policy, encoder), encoder.tensors, FILE_VERSION)


def describe_policy(policy: Record, encoder: RecordEncoder) -> dict[str, object]:
    """Return the description of a policy file, and add the policy's weights to `encoder`."""
    state_dict = module_records.get_state_dict(policy)
    name_by_tensor = {tensor: name for name, tensor in state_dict.items()}
    for tensor, name in name_by_tensor.items():
        encoder.add_tensor(name, inert_pickle.build_tensor(tensor))
    return {
        "class": encoder.encode(type(policy)),
        "settings": encoder.encode(_get_settings(policy)),
        "stored_as": {name: name_by_tensor[tensor] for name, tensor in state_dict.items()},
    }


def _get_settings(policy: Record) -> dict[str, object]:
    """Return what `_get_constructor_parameters` computed from the policy's attributes."""
    attributes = policy.state
    settings = {name: attributes[name] for name in _POLICY_SETTINGS}
    distribution_kwargs = attributes["dist_kwargs"] or {}
    settings |= {name: distribution_kwargs.get(name) for name in _SDE_SETTINGS}
    is_scil_policy = "_layout" in attributes
    if is_scil_policy or not attributes["share_features_extractor"]:
        settings["share_features_extractor"] = attributes["share_features_extractor"]
    if is_scil_policy:
        settings |= attributes.get("_counts", {})
    if policy.class_path == "imitation.policies.base.FeedForward32Policy":
        del settings["net_arch"]
    if not is_library_module(policy.module):
        settings |= _get_subclass_settings(policy, {*settings, "lr_schedule"})
    return settings


def _get_subclass_settings(policy: Record, known_names: Collection[str]) -> dict[str, object]:
    """Return the arguments that a user's policy class adds, from attributes of the same name."""
    settings = {}
    for owner in codec.find_imported_class(policy.module, policy.name).__mro__:
        if is_library_module(owner.__module__):
            break
        _, *parameters = get_constructor_signature(owner).parameters.values()
        for parameter in parameters:
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_variadic or parameter.name in known_names:
                continue
            for attribute in policy.state.keys() & {parameter.name, f"_{parameter.name}"}:
                settings[parameter.name] = policy.state[attribute]
    return settings
