"""Initialisation of the generator and the discriminator's encoder from a BC policy."""

import copy
from typing import TypedDict

from imitation.rewards.reward_nets import RewardNet
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from scil_imitation.algorithms.adversarial.embedding import find_scil_reward_net
from scil_imitation.algorithms.adversarial.reward_nets import get_input_space
from scil_imitation.algorithms.ppo import check_environment, to_ppo
from scil_imitation.networks.distributions import apply_action_offset
from scil_imitation.policies.weight_transfer import (
    check_key_order,
    convert_extractor_layout,
    copy_policy_weights,
)
from scil_imitation.space_utils.spaces import split_by_key


class EncoderKwargs(TypedDict, total=False):
    """The arguments of `SCILRewardNet` that come from a BC policy."""

    features_extractor: BaseFeaturesExtractor
    normalize_images: bool


def make_generator(
    gen_algo: BaseAlgorithm | None, venv: VecEnv, bc_policy: object
) -> BaseAlgorithm:
    """Return the generator, with the weights of `bc_policy` if that is not None.

    Args:
        gen_algo: The generator, or None to create a PPO from `bc_policy`.
        venv: The training environment.
        bc_policy: The trainer's `warm_start`.

    Raises:
        ValueError: If both are None, or if the generator's policy cannot reproduce `bc_policy`.
    """
    if bc_policy is None:
        if gen_algo is None:
            raise ValueError("There is no generator: pass gen_algo, or a policy as warm_start.")
        return gen_algo
    if not isinstance(bc_policy, ActorCriticPolicy):
        raise ValueError(
            f"warm_start is a {type(bc_policy).__name__}: pass a policy, such as SCILBC's `policy`."
        )
    if gen_algo is None:
        # to_ppo's own warm-up would learn from the environment's true reward.
        return to_ppo(bc_policy, venv, warmup_steps=0)
    remedy = "gen_algo=to_ppo(policy, venv, warmup_steps=0)"
    if not isinstance(gen_algo.policy, ActorCriticPolicy):
        raise ValueError(f"gen_algo has a {type(gen_algo.policy).__name__}: pass {remedy}.")
    _require_same_layers(bc_policy, gen_algo.policy, remedy)
    check_environment(bc_policy, venv)
    _require_same_settings(bc_policy, gen_algo.policy, remedy)
    apply_action_offset(gen_algo.policy)
    copy_policy_weights(bc_policy, gen_algo.policy)
    return gen_algo


def get_encoder_kwargs(bc_policy: ActorCriticPolicy | None) -> EncoderKwargs:
    """Return the arguments that give a new reward network a copy of the policy's extractor."""
    if bc_policy is None:
        return {}
    extractor = copy.deepcopy(bc_policy.pi_features_extractor)
    return {"features_extractor": extractor, "normalize_images": bc_policy.normalize_images}


def init_encoder(net: RewardNet, bc_policy: ActorCriticPolicy | None) -> None:
    """Copy the policy's extractor weights into a SCIL reward network. Others are left unchanged."""
    scil_net = find_scil_reward_net(net)
    if bc_policy is not None and scil_net is not None:
        extractor = scil_net.features_extractor
        space = get_input_space(extractor)
        _require_same_layers(bc_policy.pi_features_extractor, extractor, "no reward_net")
        check_key_order(extractor, bc_policy.observation_space, space)
        extractor.load_state_dict(bc_policy.pi_features_extractor.state_dict())
        convert_extractor_layout(extractor, bc_policy.observation_space, space)


def _require_same_settings(
    source: ActorCriticPolicy, target: ActorCriticPolicy, remedy: str
) -> None:
    """Raise ValueError for a setting under which equal weights give different actions."""
    names = ["squash_output"]
    if any(map(is_image_space, split_by_key(source.observation_space).values())):
        names.append("normalize_images")
    if list(source.mlp_extractor.parameters()):
        names.append("activation_fn")
    for name in names:
        # A loaded policy has None for squash_output=False.
        expected = getattr(source, name) or False
        actual = getattr(target, name) or False
        if actual != expected:
            raise ValueError(
                f"warm_start has {name}={expected}, but gen_algo has {actual}: pass {remedy}."
            )


def _require_same_layers(source: nn.Module, target: nn.Module, remedy: str) -> None:
    source_shapes = {name: tensor.shape for name, tensor in source.state_dict().items()}
    target_shapes = {name: tensor.shape for name, tensor in target.state_dict().items()}
    if source_shapes != target_shapes:
        raise ValueError(
            f"The layers of warm_start's {type(source).__name__} differ from those of the "
            f"{type(target).__name__} to initialise from it: pass {remedy}."
        )
