"""HalfCheetah's return when PPO fine-tunes a BC policy: `python -m benchmarks.handover`."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch as th
from imitation.util import logger
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from benchmarks import ingredients, tasks
from benchmarks.experiment import get_default_data_config
from scil_imitation import SCILBC, SCILPolicy, evaluate, to_ppo

TASK = tasks.TASKS["half_cheetah"]
# Their product is PPO's default rollout length of 2,048 steps.
N_ENVS = 8
N_STEPS = 256
EVALUATION_ITERATIONS = (1, 5, 20)


def make_env(seed: int) -> VecEnv:
    """Return `N_ENVS` HalfCheetah environments."""
    return TASK.make_env(seed=seed, levels=range(N_ENVS), max_steps=1000)


def copy_into_ppo(policy: ActorCriticPolicy, venv: VecEnv, *, n_steps: int, seed: int) -> PPO:
    """Return a PPO agent with default hyperparameters and the weights of `policy`."""
    agent = PPO(SCILPolicy, venv, n_steps=n_steps, seed=seed)
    agent.policy.load_state_dict(policy.state_dict())
    return agent


PPO_FACTORIES: dict[str, Callable[..., PPO]] = {
    "Weights copied into a default `PPO`": copy_into_ppo,
    "`to_ppo(warmup_steps=0)`": partial(to_ppo, warmup_steps=0),
    "`to_ppo`": to_ppo,
}


def score_policy(policy: ActorCriticPolicy, seed: int) -> float:
    """Return the mean return of `N_ENVS` deterministic episodes."""
    return evaluate(policy, make_env(1000 + seed), N_ENVS, deterministic=True).mean


def train_bc_policy(seed: int) -> ActorCriticPolicy:
    """Return a policy after 4,000 `SCILBC` updates on the task's demonstrations."""
    venv = make_env(seed)
    trainer = SCILBC(
        observation_space=venv.observation_space,
        action_space=venv.action_space,
        demonstrations=ingredients.get_demonstrations(TASK, False, **get_default_data_config()),
        rng=np.random.default_rng(seed),
        custom_logger=logger.configure(format_strs=[]),
    )
    trainer.train(n_batches=4000, progress_bar=False)
    return trainer.policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    seeds = parser.parse_args().seeds
    th.set_num_threads(1)
    policies = {seed: train_bc_policy(seed) for seed in seeds}
    initial_scores = [f"{score_policy(policy, seed):,.0f}" for seed, policy in policies.items()]
    print("BC policies:", ", ".join(initial_scores))
    step_counts = [f"{count * N_ENVS * N_STEPS:,}" for count in EVALUATION_ITERATIONS]
    print(f"| PPO steps | {' | '.join(step_counts)} |")
    for name, make_agent in PPO_FACTORIES.items():
        scores = np.zeros((len(EVALUATION_ITERATIONS), len(policies)))
        for column, (seed, policy) in enumerate(policies.items()):
            agent = make_agent(policy, make_env(seed), n_steps=N_STEPS, seed=seed)
            for row, n_iterations in enumerate(np.diff(EVALUATION_ITERATIONS, prepend=0)):
                agent.learn(int(n_iterations) * N_ENVS * N_STEPS, reset_num_timesteps=False)
                scores[row, column] = score_policy(agent.policy, seed)
        cells = (", ".join(f"{value:,.0f}" for value in row) for row in scores)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
