"""PPO fine-tuning of a policy that was trained by imitation."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from scil_imitation.algorithms.env_normalization import (
    check_normalization,
    freeze_observation_statistics,
)
from scil_imitation.networks.distributions import apply_action_offset
from scil_imitation.policies import checkpoints
from scil_imitation.policies.actor import require_feedforward_policy
from scil_imitation.policies.actor_critic import EnergyPolicy
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.policies.weight_transfer import copy_policy_weights
from scil_imitation.space_utils.action_layout import is_composite_space
from scil_imitation.space_utils.spaces import is_equal_up_to_layout
from scil_imitation.utils.argument_checks import require_count
from scil_imitation.utils.torch_state import BufferSnapshot

# PPO's defaults suit a random policy. Their updates would degrade a low-entropy BC policy.
_FINETUNING_DEFAULTS = {"learning_rate": 3e-5, "target_kl": 0.02}
_WARMUP_LEARNING_RATE = 1e-3


def to_ppo(
    policy: ActorCriticPolicy,
    env: gym.Env | VecEnv | str,
    *,
    warmup_steps: int = 20_000,
    **ppo_kwargs: Any,
) -> PPO:
    """Return a PPO agent with the policy's action distribution and a warmed-up value function.

    The policy is copied. The copy's critic has a separate features extractor, so that the value
    loss does not change the actor.

    Args:
        policy: Any feedforward SB3 policy but an `EnergyPolicy` or a `FlowPolicy`.
        env: The training environment. Its action space cannot be a Dict or Tuple.
        warmup_steps: The number of environment steps for which only the critic is trained.
        **ppo_kwargs: Arguments of `PPO`. The default `learning_rate` is 3e-5, and the default
            `target_kl` is 0.02.

    Raises:
        ValueError: If the spaces of `env` are not the policy's, or if `env` normalises
            observations unlike the demonstrations, as a new `VecNormalize` does.
    """
    require_count("warmup_steps", warmup_steps, minimum=0)
    require_feedforward_policy(policy)
    if isinstance(policy, EnergyPolicy | FlowPolicy) or is_composite_space(policy.action_space):
        raise ValueError(
            "PPO needs exact likelihoods and a Discrete, MultiDiscrete, MultiBinary or Box action "
            f"space, which this {type(policy).__name__} over {policy.action_space} does not have: "
            "train a SCILPolicy over one of those spaces."
        )
    reserved_keys = ppo_kwargs.keys() & {"policy_kwargs", "use_sde"}
    if reserved_keys:
        raise ValueError(
            f"{sorted(reserved_keys)} come from the policy: omit them from ppo_kwargs."
        )
    # `features_extractor_kwargs` may hold a pretrained module, which PPO must not modify.
    policy_kwargs = copy.deepcopy(checkpoints.get_constructor_kwargs(policy))
    policy_kwargs["share_features_extractor"] = False
    del policy_kwargs["observation_space"]
    del policy_kwargs["action_space"]
    ppo_kwargs = _FINETUNING_DEFAULTS | ppo_kwargs
    ppo_kwargs["use_sde"] = policy_kwargs.pop("use_sde")
    agent = PPO(type(policy), env, policy_kwargs=policy_kwargs, **ppo_kwargs)
    assert agent.env is not None
    check_environment(policy, agent.env)
    apply_action_offset(agent.policy)
    copy_policy_weights(policy, agent.policy)
    for name, parameter in policy.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            agent.policy.get_parameter(name).requires_grad_(False)
    if warmup_steps:
        _warm_up_critic(agent, warmup_steps)
    return agent


def check_environment(policy: ActorCriticPolicy, venv: VecEnv) -> None:
    """Raise ValueError unless `venv` has the spaces and normalisation of the policy's training."""
    check_normalization(policy, venv)
    has_same_observations = is_equal_up_to_layout(venv.observation_space, policy.observation_space)
    if not has_same_observations or venv.action_space != policy.action_space:
        raise ValueError(
            f"The policy maps {policy.observation_space} to {policy.action_space}, but the "
            f"environment has {venv.observation_space} and {venv.action_space}: use the same "
            "wrappers."
        )


def _warm_up_critic(agent: PPO, n_steps: int) -> None:
    """Train the critic with PPO's own loop, so that its targets are those of later updates."""
    silent_logger = Logger(None, [])
    with (
        freeze_actor(agent),
        _override_attributes(agent, _logger=silent_logger, _custom_logger=True),
    ):
        agent.learn(n_steps)
    agent.num_timesteps = 0
    agent._n_updates = 0


@contextlib.contextmanager
def freeze_actor(agent: BaseAlgorithm) -> Iterator[None]:
    """Train only the critic of an actor-critic `agent` inside the block.

    The learning rate is 1e-3, `target_kl` is disabled, and the observation statistics of
    `VecNormalize` are frozen. A features extractor that the critic shares with the actor is frozen.
    """
    policy = agent.policy
    assert isinstance(policy, ActorCriticPolicy)
    critic = [policy.vf_features_extractor, policy.mlp_extractor.value_net, policy.value_net]
    critic_parameters = {parameter for module in critic for parameter in module.parameters()}
    critic_parameters -= set(policy.pi_features_extractor.parameters())
    actor_parameters = [
        parameter
        for parameter in policy.parameters()
        if parameter.requires_grad and parameter not in critic_parameters
    ]
    # BatchNorm updates its running statistics even if its parameters are frozen.
    snapshot = BufferSnapshot(policy.pi_features_extractor.modules())
    for parameter in actor_parameters:
        parameter.requires_grad_(False)
    try:
        with (
            _override_attributes(
                agent, lr_schedule=lambda _: _WARMUP_LEARNING_RATE, target_kl=None
            ),
            freeze_observation_statistics(agent.env),
        ):
            yield
    finally:
        for parameter in actor_parameters:
            parameter.requires_grad_(True)
        snapshot.restore()


@contextlib.contextmanager
def _override_attributes(agent: BaseAlgorithm, **attributes: object) -> Iterator[None]:
    originals = {name: getattr(agent, name, None) for name in attributes}
    vars(agent).update(attributes)
    try:
        yield
    finally:
        vars(agent).update(originals)
