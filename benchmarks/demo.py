"""Train BC and SCILBC on scripted Doom demonstrations: `python -m benchmarks.demo`.

Both use the same demonstrations and number of updates. BC uses SB3's CNN policy, because its
default policy flattens images.
"""

import argparse
import contextlib
import json
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch as th
from imitation.algorithms.bc import BC
from imitation.util import logger
from PIL import Image, ImageDraw
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy
from tqdm import trange

from benchmarks.embedding_plot import save_embedding_plot
from benchmarks.environments.doom import TICS_PER_SECOND, TICS_PER_STEP
from benchmarks.environments.doom_discrete import ACTIONS, DefendTheCenter, record_episodes
from benchmarks.type_aliases import Kwargs
from scil_imitation import SCILBC, Demonstrations
from scil_imitation.evaluation.embeddings import compute_tsne, embed

_TSNE_SAMPLE_COUNT = 1000


def run_episode(
    env: DefendTheCenter, policy: ActorCriticPolicy, seed: int
) -> tuple[float, list[np.ndarray]]:
    """Return the score and rendered frames of one episode with sampled actions."""
    observation, _ = env.reset(seed=seed)
    score = 0.0
    frames = []
    done = False
    while not done:
        frames.append(env.render())
        observation, reward, terminated, truncated, _ = env.step(policy.predict(observation)[0])
        score += reward
        done = terminated or truncated
    return score, frames


def save_animation(episodes: Mapping[str, list[np.ndarray]], path: Path) -> None:
    """Save labeled episodes side by side. Shorter episodes repeat their last frame."""
    images = []
    for step in range(max(map(len, episodes.values()))):
        panels = [frames[min(step, len(frames) - 1)] for frames in episodes.values()]
        images.append(Image.fromarray(np.hstack(panels)))
        for index, name in enumerate(episodes):
            ImageDraw.Draw(images[-1]).text((index * panels[0].shape[1] + 4, 2), name)
    milliseconds = 1000 * TICS_PER_STEP // TICS_PER_SECOND
    images[0].save(path, save_all=True, append_images=images[1:], duration=milliseconds, loop=0)


def format_row(name: str, scores: list[float], duration: str = "") -> str:
    """Return a table row with the mean score and its standard error."""
    error = np.std(scores, ddof=1) / np.sqrt(len(scores))
    return f"{name:16}{np.mean(scores):6.1f} ± {error:3.1f}{duration:>16}"


def compare_trainers(env: DefendTheCenter, args: argparse.Namespace) -> list[str]:
    """Train and evaluate both trainers, save the figures, and return the table rows."""
    rng = np.random.default_rng(args.seed)
    train_seed, test_seed, *episode_seeds = rng.integers(2**31, size=2 + args.games).tolist()
    train_episodes = record_episodes(env, args.recordings, train_seed)
    test_episodes = record_episodes(env, args.games, test_seed)
    test_set = Demonstrations(test_episodes)
    print(f"Recorded {sum(map(len, train_episodes))} steps of the scripted policy.")

    th.manual_seed(args.seed)
    cnn_policy = ActorCriticCnnPolicy(env.observation_space, env.action_space, lambda _: 0.0)
    shared_kwargs: Kwargs = {
        "observation_space": env.observation_space,
        "action_space": env.action_space,
        "demonstrations": train_episodes,
        "rng": rng,
        "custom_logger": logger.configure(args.output, format_strs=[]),
    }
    rows = [format_row("Scripted policy", [episode.rews.sum() for episode in test_episodes])]
    maps = {}
    first_episodes: dict[str, list[np.ndarray]] = {}
    methods: dict[Callable[..., BC], Kwargs] = {BC: {"policy": cnn_policy}, SCILBC: args.options}
    for trainer_class, kwargs in methods.items():
        name = trainer_class.__name__
        print(f"Training {name}")
        start = time.perf_counter()
        trainer = trainer_class(**shared_kwargs | kwargs)
        trainer.train(n_batches=args.batches)
        seconds = time.perf_counter() - start
        scores = []
        for index in trange(args.games, desc=f"Evaluating {name}", unit="episode"):
            score, frames = run_episode(env, trainer.policy, episode_seeds[index])
            scores.append(score)
            first_episodes.setdefault(name, frames)
        rows.append(format_row(name, scores, f"{seconds:.1f} s"))
        maps[name] = compute_tsne(embed(trainer.policy, test_set, _TSNE_SAMPLE_COUNT).vectors)
    actions = test_set.actions[test_set.sample_evenly(_TSNE_SAMPLE_COUNT)]
    save_embedding_plot(maps, actions, list(ACTIONS), args.output / "embeddings.png")
    save_animation(first_episodes, args.output / "play.gif")
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recordings", type=int, default=10, help="training episodes")
    parser.add_argument("--batches", type=int, default=1000, help="updates of 32 samples")
    parser.add_argument("--games", type=int, default=30, help="evaluation episodes")
    parser.add_argument("--options", type=json.loads, default={}, help="SCILBC arguments, as JSON")
    parser.add_argument("--output", type=Path, default=Path("output/demo"))
    args = parser.parse_args(arguments)
    if min(args.recordings, args.batches) < 1 or args.games < 2:
        parser.error("--recordings and --batches must be at least 1, and --games at least 2")
    # imitation's BC emits this warning whenever it logs.
    warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")
    args.output.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(DefendTheCenter()) as env:
        rows = compare_trainers(env, args)
    print(f"\n{'':16}{'Score':>12}{'Training time':>16}", *rows, sep="\n")
    print(f"\nScores are means of {args.games} episodes, with their standard errors.")
    print(f"Saved {args.output / 'embeddings.png'} and {args.output / 'play.gif'}")


if __name__ == "__main__":
    main()
