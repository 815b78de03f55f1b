"""Copies of imitation's Sacred ingredients whose defaults are this package's classes.

imitation's own ingredients and experiments are not modified. A default is set by a config hook, as
Sacred gives named configs and the command line priority over hooks.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import sacred
from imitation.scripts.ingredients import policy as imitation_policy
from imitation.scripts.ingredients import reward as imitation_reward
from sacred.observers import FileStorageObserver

from scil_imitation.algorithms.adversarial.reward_nets import SCILRewardNet, SCILShapedRewardNet
from scil_imitation.policies.actor_critic import EnergyPolicy, SCILPolicy
from scil_imitation.policies.flow import FlowPolicy

Config: TypeAlias = Mapping[str, Any]
"""A Sacred config: nested settings, whose types only the functions that receive them check."""


def get_default_arguments(
    function: Callable[..., object], excluded_names: Collection[str] = ()
) -> dict[str, object]:
    """Return the default value of each parameter of `function` that has one and is not excluded."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty and name not in excluded_names
    }


def copy_config(config: Config) -> dict[str, Any]:
    """Return `config` with plain dicts and lists in place of Sacred's read-only ones."""
    return {name: _copy_containers(value) for name, value in config.items()}


def _copy_containers(value: object) -> object:
    if isinstance(value, dict):
        return copy_config(value)
    return [_copy_containers(item) for item in value] if isinstance(value, list) else value


def inherit_experiment(
    experiment: sacred.Experiment,
    original: sacred.Experiment,
    replacements: Collection[sacred.Ingredient],
) -> None:
    """Add the ingredients, configs and commands of `original` to `experiment`.

    Args:
        experiment: A new experiment. Commands that it defines later replace the inherited ones.
        original: One of imitation's experiments.
        replacements: Ingredients to use, at any depth, in place of those with the same paths.
    """
    ingredient_by_path = {ingredient.path: ingredient for ingredient in replacements}

    def substitute_ingredient(ingredient: sacred.Ingredient) -> sacred.Ingredient:
        if ingredient.path not in ingredient_by_path:
            substitute = copy.copy(ingredient)
            substitute.ingredients = list(map(substitute_ingredient, ingredient.ingredients))
            ingredient_by_path[ingredient.path] = substitute
        return ingredient_by_path[ingredient.path]

    for replacement in replacements:
        replacement.ingredients = list(map(substitute_ingredient, replacement.ingredients))
    experiment.ingredients += map(substitute_ingredient, original.ingredients)
    experiment.configurations += original.configurations
    experiment.config_hooks += original.config_hooks
    experiment.captured_functions += original.captured_functions
    experiment.named_configs.update(original.named_configs)
    for name, command in original.commands.items():
        experiment.commands.setdefault(name, command)


def run_command_line(experiment: sacred.Experiment) -> None:
    """Run `experiment` with `sys.argv`, and record it in the directory that imitation uses."""
    output_directory = Path.cwd() / "output" / "sacred" / str(experiment.path)
    experiment.observers.append(FileStorageObserver(output_directory))
    experiment.run_commandline()


def make_policy_ingredient() -> sacred.Ingredient:
    """Return imitation's `policy` with `SCILPolicy` as default, and configs for our others."""
    ingredient = copy.copy(imitation_policy.policy_ingredient)
    ingredient.config_hooks = [*ingredient.config_hooks, _select_default_policy]
    ingredient.named_configs = dict(ingredient.named_configs)
    ingredient.add_named_config("energy", policy_cls=EnergyPolicy)
    ingredient.add_named_config("flow", policy_cls=FlowPolicy)
    return ingredient


def _select_default_policy(config: Config, command_name: str, logger: logging.Logger) -> Config:
    # SQIL is off-policy, so it cannot train an actor-critic policy.
    return {} if command_name == "sqil" else {"policy_cls": SCILPolicy}


def make_reward_ingredient() -> sacred.Ingredient:
    """Return imitation's `reward`, with this package's reward networks as defaults."""
    ingredient = copy.copy(imitation_reward.reward_ingredient)
    ingredient.config_hooks = [
        _select_default_reward_net if hook is imitation_reward.config_hook else hook
        for hook in ingredient.config_hooks
    ]
    return ingredient


def _select_default_reward_net(config: Config, command_name: str, logger: logging.Logger) -> Config:
    """Select this package's network, unless the config has a class or an option of imitation's."""
    net_class = config["reward"]["net_cls"]
    if net_class is None and "normalize_input_layer" not in config["reward"]["net_kwargs"]:
        return {"net_cls": SCILShapedRewardNet if command_name == "airl" else SCILRewardNet}
    if isinstance(net_class, type) and issubclass(net_class, SCILRewardNet | SCILShapedRewardNet):
        return {}
    return imitation_reward.config_hook(config, command_name, logger)
