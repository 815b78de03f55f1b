import copy

import numpy as np
import torch as th
from gymnasium import spaces
from imitation.data import types
from imitation.util import logger
from stable_baselines3.common.logger import KVWriter
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation import SCILBC
from scil_imitation.space_utils.action_arrays import as_actions

VECTOR_SPACE = spaces.Box(-1, 1, (4,))
IMAGE_SPACE = spaces.Box(0, 255, (3, 36, 44), np.uint8)
DISCRETE_SPACE = spaces.Discrete(3)


def sample_space(space, count, seed=0):
    space = copy.deepcopy(space)
    space.seed(seed)
    members = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Dict):
        return {key: np.stack([item[key] for item in members]) for key in space.spaces}
    return np.stack(members)


def make_trajectory(obs, acts, terminal=True):
    return types.Trajectory(types.maybe_wrap_in_dictobs(obs), acts, None, terminal)


def make_random_trajectories(observations=VECTOR_SPACE, actions=DISCRETE_SPACE, lengths=(40, 24)):
    return [
        make_trajectory(
            sample_space(observations, n + 1, seed),
            as_actions(sample_space(actions, n, 100 + seed)),
        )
        for seed, n in enumerate(lengths)
    ]


def make_random_batches(observations=VECTOR_SPACE, actions=DISCRETE_SPACE, size=16, count=4):
    return [
        {
            "obs": sample_space(observations, size, seed),
            "acts": sample_space(actions, size, 100 + seed),
        }
        for seed in range(count)
    ]


def make_sb3_policy(
    observations=VECTOR_SPACE, actions=DISCRETE_SPACE, cls=ActorCriticPolicy, **options
):
    return cls(observations, actions, lambda _: 1e-3, **options)


class RecordingWriter(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))


def make_trainer(observations=VECTOR_SPACE, actions=DISCRETE_SPACE, cls=SCILBC, seed=0, **options):
    if "demonstrations" not in options:
        options["demonstrations"] = make_random_trajectories(observations, actions)
    log = logger.configure(format_strs=[])
    log.default_logger.output_formats.append(RecordingWriter())
    return cls(
        observation_space=observations,
        action_space=actions,
        rng=np.random.default_rng(seed),
        custom_logger=log,
        **{"batch_size": 16, "device": "cpu", **options},
    )


def make_trained_trainer(*args, n_batches=4, log_interval=500, lr_schedule=None, **options):
    trainer = make_trainer(*args, **options)
    schedule = {} if lr_schedule is None else {"lr_schedule": lr_schedule}
    trainer.train(n_batches=n_batches, log_interval=log_interval, progress_bar=False, **schedule)
    return trainer


def get_log_rows(trainer):
    return trainer.logger.default_logger.output_formats[-1].rows


def flatten_weights(module):
    return th.cat([parameter.detach().flatten() for parameter in module.parameters()])


def assert_same_weights(first, second, atol=0.0):
    th.testing.assert_close(
        first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=atol
    )


def compute_supcon_reference(embeddings, labels, temperature=0.07, base_temperature=0.07):
    """The paper's equation, one term at a time, in float64."""
    vectors = [row / row.norm() for row in embeddings.double()]
    total = th.zeros((), dtype=th.float64)
    for i, anchor in enumerate(vectors):
        others = [k for k in range(len(vectors)) if k != i]
        exponentials = (th.stack([vectors[k] for k in others]) @ anchor / temperature).exp()
        positives = [index for index, k in enumerate(others) if labels[k] == labels[i]]
        if positives:
            total = total - (exponentials[positives] / exponentials.sum()).log().mean()
    return total / len(vectors) * temperature / base_temperature


def assert_same_trajectories(actual, expected):
    for actual_episode, expected_episode in zip(actual, expected, strict=True):
        np.testing.assert_equal(
            *(types.maybe_unwrap_dictobs(t.obs) for t in (actual_episode, expected_episode))
        )
        np.testing.assert_array_equal(actual_episode.acts, expected_episode.acts)
        assert actual_episode.terminal == expected_episode.terminal


class FileCreatingPickle:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return self._path.touch, ()
