"""Selection of a policy's `action_temperature` by its episode returns."""

from collections.abc import Iterable

import gymnasium as gym
import numpy as np
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from scil_imitation.evaluation.returns import Evaluation, evaluate
from scil_imitation.utils.argument_checks import require_count, require_positive
from scil_imitation.utils.torch_state import use_seeded_rng


def tune_action_temperature(
    policy: BasePolicy,
    env: gym.Env | VecEnv,
    n_episodes: int = 20,
    *,
    temperatures: Iterable[float] = (1.0, 0.5, 0.25, 0.1, 0.0),
    seed: int = 0,
) -> dict[float, Evaluation]:
    """Set `policy.action_temperature` to the candidate with the highest mean return.

    The best score is biased upwards by the selection, so report `evaluate` with another seed.

    Args:
        policy: A policy with an `action_temperature`, such as `SCILPolicy`. If a rollout raises an
            exception, its temperature is unchanged.
        env: The environment, as in `evaluate`.
        n_episodes: The number of episodes for each candidate.
        temperatures: The candidates. Of several with equal mean returns, the first is selected.
        seed: Seeds the environment and the policy's sampling, identically for each candidate.

    Returns:
        The `Evaluation` of each candidate.

    Raises:
        ValueError: If `policy` has no temperature, or `temperatures` is empty or has a value that
            is not a finite, non-negative number.
    """
    if not hasattr(policy, "action_temperature"):
        raise ValueError(
            f"policy is a {type(policy).__name__}, which has no action_temperature: pass a "
            "SCILPolicy, EnergyPolicy or FlowPolicy, such as trainer.policy."
        )
    require_count("n_episodes", n_episodes)
    candidates = list(temperatures) if isinstance(temperatures, Iterable) else []
    if not candidates:
        raise ValueError(
            f"temperatures={temperatures!r} has no candidates: pass a list of numbers."
        )
    for index, candidate in enumerate(candidates):
        require_positive(f"temperatures[{index}]", candidate, allow_zero=True)
    evaluations = {}
    original_temperature = policy.action_temperature
    try:
        for candidate in dict.fromkeys(map(float, candidates)):
            policy.action_temperature = candidate  # type: ignore[assignment]
            with use_seeded_rng(np.random.default_rng(seed), policy.device):
                evaluations[candidate] = evaluate(policy, env, n_episodes, seed=seed)
    finally:
        policy.action_temperature = original_temperature
    policy.action_temperature = max(evaluations, key=lambda key: evaluations[key].mean)  # type: ignore[assignment]
    return evaluations
