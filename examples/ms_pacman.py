"""Train on Atari-HEAD's human demonstrations of Ms. Pac-Man, then evaluate in the emulator.

Download trials from doi:10.5281/zenodo.3451402, install the `atari` extra, and run
`python examples/ms_pacman.py TRIALS_DIRECTORY`.
"""

import argparse
import json

import numpy as np
import torch as th
from imitation.algorithms.bc import BC
from imitation.policies.base import RandomPolicy
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticCnnPolicy

from scil_imitation import SCILBC, atari, load_demonstrations

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("trials", help="a directory of Ms. Pac-Man trials, or one trial")
parser.add_argument("--bc", action="store_true", help="train imitation's BC instead")
parser.add_argument("--options", type=json.loads, default={}, help="trainer arguments, as JSON")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--games", type=int, default=48, help="number of evaluation episodes")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

th.manual_seed(args.seed)
env = atari.make_env("MsPacman", n_envs=8, seed=8 * args.seed)
trainer_class = BC if args.bc else SCILBC
trainer = trainer_class(
    observation_space=env.observation_space,
    action_space=env.action_space,
    demonstrations=load_demonstrations(args.trials),
    rng=np.random.default_rng(args.seed),
    # BC's default policy would flatten the images.
    policy=ActorCriticCnnPolicy(env.observation_space, env.action_space, lambda _: 0.0)
    if args.bc
    else None,
    **args.options,
)
trainer.train(n_epochs=args.epochs)

env.action_space.seed(args.seed)
random_policy = RandomPolicy(env.observation_space, env.action_space)
for name, policy in [(trainer_class.__name__, trainer.policy), ("Random", random_policy)]:
    mean, std = evaluate_policy(policy, env, args.games, deterministic=False)
    print(f"{name}: {mean:.0f} points, standard error {std / np.sqrt(args.games):.0f}")
