"""Migrations from policy formats 1 to 4 to the current format.

Each public function takes one part of a file and the file's version, and returns that part in the
current format. Class paths and keys of earlier formats appear here as strings, and never change.
"""

from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation.networks import extractors
from scil_imitation.networks.heads import MixedHead
from scil_imitation.space_utils.spaces import ROOT_KEY, get_image_subspaces

_REGISTRY_KEY_BY_CLASS_PATH = {
    ("scil_imitation.policies", "SCILPolicy"): "scil_policy",
    ("scil_imitation.policies", "EnergyPolicy"): "energy_policy",
    ("scil_imitation.networks", "VectorExtractor"): "vector_extractor",
    ("scil_imitation.networks", "ImageExtractor"): "image_extractor",
    ("scil_imitation.networks", "DictExtractor"): "dict_extractor",
    ("scil_imitation.objectives.contrastive", "SimCLR"): "simclr",
    ("scil_imitation.objectives.contrastive", "TemporalCPC"): "temporal_cpc",
    ("scil_imitation.objectives.dynamics", "Dynamics"): "dynamics",
    ("scil_imitation.objectives.dynamics", "InverseDynamics"): "inverse_dynamics",
    ("scil_imitation.objectives.supcon", "SupCon"): "supcon",
    ("scil_imitation.objectives.vae", "VAE"): "vae",
}
_GAUSSIAN_HEAD_NAME_BY_SB3_NAME = {
    "action_net.weight": "mean.weight",
    "action_net.bias": "mean.bias",
    "log_std": "log_std",
}
_UNCHANGED_RUN_KEYS = ("first_epoch", "learning_rates", "updates", "samples", "best_score")


def migrate_class_paths(data: object, version: int) -> object:
    """Replace the paths of this package's classes (versions 1 to 4) with their registry keys.

    Args:
        data: JSON data in the encoding of `codec`.
        version: The format version of the file.
    """
    if version > 4:
        return data
    if isinstance(data, list):
        return [migrate_class_paths(item, version) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in ("tuple", "dict"):
        return {tag: migrate_class_paths(content, version)}
    if tag == "class" and tuple(content) in _REGISTRY_KEY_BY_CLASS_PATH:
        return {"registered_class": _REGISTRY_KEY_BY_CLASS_PATH[tuple(content)]}
    return data


def migrate_settings(settings: dict[str, Any], version: int) -> dict[str, object]:
    """Replace `network="auto"` (version 1) with the networks that it selected in that version."""
    if version > 1:
        return settings
    extractor_class = settings.get("features_extractor_class")
    extractor_kwargs = settings.get("features_extractor_kwargs") or {}
    has_network = extractor_class in (extractors.ImageExtractor, extractors.DictExtractor)
    if not has_network or extractor_kwargs.get("network", "auto") != "auto":
        return settings
    network_by_key = {
        key: "impala" if extractors.is_small_image(subspace) else "pooled"
        for key, subspace in get_image_subspaces(settings["observation_space"]).items()
    }
    network = network_by_key.get(ROOT_KEY, network_by_key)
    return settings | {"features_extractor_kwargs": extractor_kwargs | {"network": network}}


def migrate_state_dict(
    state_dict: dict[str, th.Tensor], version: int, policy: ActorCriticPolicy
) -> dict[str, th.Tensor]:
    """Move SB3's Gaussian head (versions 1 and 2) into the `MixedHead` of `policy`.

    The head's action statistics are marked as fitted, so that its scale stays 1.
    """
    if version > 2 or not isinstance(policy.action_net, MixedHead):
        return state_dict
    migrated = dict(state_dict)
    head_state = policy.action_net.get_submodule("axes").state_dict()
    head_state["statistics.fitted"] = th.tensor(True)
    for sb3_name, head_name in _GAUSSIAN_HEAD_NAME_BY_SB3_NAME.items():
        head_state[head_name] = migrated.pop(sb3_name)
    return migrated | {f"action_net.axes.{name}": tensor for name, tensor in head_state.items()}


def migrate_trainer_section(section: dict[str, Any], version: int) -> dict[str, object]:
    """Rename the keys of the trainer's section (versions 3 and 4). Version 3 has no objectives."""
    if version > 4:
        return section
    settings = dict(section["settings"])
    objective_specs = settings.pop("objectives", [])
    augmentation = settings.get("augmentation")
    if isinstance(augmentation, list) and "flip" in augmentation:
        # Format 4 mirrored images and left the actions unchanged.
        settings["mirror_actions"] = {}
    progress = section["progress"]
    call = progress["call"]
    run = None
    if call is not None:
        arguments = dict(call["arguments"])
        checkpoint_path = arguments.pop("checkpoint_path", None)
        run = {
            "writes_checkpoints": checkpoint_path is not None,
            "arguments": arguments,
            "best_weights": call["best_state"],
            "evaluations_since_best": call["checks_since_best"],
            "evaluation_pending": False,
        }
        run |= {key: call[key] for key in _UNCHANGED_RUN_KEYS}
    return {
        "objective_specs": objective_specs,
        "settings": settings,
        "required_arguments": section.get("missing", []),
        "objective_states": section.get("objectives", []),
        "optimizer_class": section["optimizer"],
        "optimizer_parameter_names": section["groups"],
        "optimizer_state": section["optimizer_state"],
        "frozen_parameters": section["frozen"],
        "frozen_modules": section["held"],
        "discretizer": section["bins"],
        "state": {
            "seed": progress["seed"],
            "updates": progress["updates"],
            "epoch": progress["epoch"],
            "minibatch": progress["position"],
            "run_abandoned": False,
            "history": progress.get("history", []),
            "validation_assignments": {},
        },
        "averaging": {
            "count": progress["n_averaged"],
            "average": progress["average"],
            "unaveraged": progress["newest"],
        },
        "run": run,
        "fingerprint": section["fingerprint"],
        "log_step": section["log_step"],
    }
