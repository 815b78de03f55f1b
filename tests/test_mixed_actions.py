"""Training and prediction with Dict and Tuple actions, from each demonstration format."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.data import rollout, serialize
from scipy import stats
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.utils.data import DataLoader

from scil_imitation import (
    ActionDiscretizer,
    Demonstrations,
    EnergyPolicy,
    SCILPolicy,
    generate_trajectories,
    load_demonstrations,
    load_policy,
    save_policy,
)
from tests.helpers import (
    DISCRETE_SPACE,
    VECTOR_SPACE,
    assert_same_weights,
    get_log_rows,
    make_sb3_policy,
    make_trained_trainer,
    make_trainer,
    make_trajectory,
    sample_space,
)

STICK = spaces.Box(-9, 9, (2,))
BUTTONS = spaces.MultiBinary(3)
WEAPON = spaces.Discrete(4, start=1)
GAMEPAD_SPACE = spaces.Dict({"buttons": BUTTONS, "stick": STICK, "weapon": WEAPON})
COMPOSITE_SPACES = {
    "dict": GAMEPAD_SPACE,
    "tuple": spaces.Tuple([STICK, BUTTONS, WEAPON]),
    "two sticks": spaces.Tuple([STICK, STICK]),
    "discrete only": spaces.Tuple([DISCRETE_SPACE, WEAPON]),
    "single subspace": spaces.Dict({"stick": STICK}),
    "unsorted": spaces.Dict([("z", STICK), ("a", spaces.MultiDiscrete([[2, 3], [3, 2]]))]),
    "nested": spaces.Dict(
        {"hands": spaces.Tuple([GAMEPAD_SPACE, STICK]), "feet": spaces.Tuple([DISCRETE_SPACE] * 2)}
    ),
    "mouse": spaces.Dict({"pixels": spaces.Box(-9, 9, (2,), np.int32), "click": DISCRETE_SPACE}),
}


def sample_actions(space, count):
    space = copy.deepcopy(space)
    space.seed(0)
    return [space.sample() for _ in range(count)]


def flatten_action(action, space):
    """Flatten an action recursively, with Dict entries in the order of the space."""
    if isinstance(space, spaces.Dict):
        return np.hstack([flatten_action(action[key], part) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return np.hstack([flatten_action(*pair) for pair in zip(action, space, strict=True)])
    return np.ravel(action)


def make_object_array(actions):
    return np.fromiter(actions, object)


@pytest.mark.parametrize("cls", [SCILPolicy, EnergyPolicy])
@pytest.mark.parametrize("space", COMPOSITE_SPACES.values(), ids=COMPOSITE_SPACES)
def test_policy_fits_two_steps_and_reloads(space, cls, tmp_path):
    obs = sample_space(VECTOR_SPACE, 2)
    acts = sample_actions(space, 2)
    Demonstrations.from_arrays(np.tile(obs, (4, 1)), acts * 4).save(tmp_path / "demonstrations")
    demonstrations = load_demonstrations(tmp_path / "demonstrations")
    policy = cls(VECTOR_SPACE, space)
    make_trained_trainer(
        VECTOR_SPACE,
        space,
        policy=policy,
        demonstrations=demonstrations,
        batch_size=8,
        n_batches=80,
    )
    save_policy(policy, tmp_path / "policy")
    for tested_policy in (policy, load_policy(tmp_path / "policy", "cpu")):
        for actual, expected in zip(
            tested_policy.predict(obs, deterministic=True)[0], acts, strict=True
        ):
            assert actual in space
            np.testing.assert_allclose(
                flatten_action(actual, space), flatten_action(expected, space), atol=0.9
            )
        assert tested_policy.predict(obs[0])[0] in space


@pytest.mark.parametrize("space", COMPOSITE_SPACES.values(), ids=COMPOSITE_SPACES)
def test_demonstration_formats_give_equal_weights(space):
    obs = sample_space(VECTOR_SPACE, 17)
    acts = sample_actions(space, 16)
    steps = [
        {"obs": observation, "acts": action} for observation, action in zip(obs, acts, strict=False)
    ]
    collated = next(iter(DataLoader(steps, batch_size=16)))
    sources = [
        [make_trajectory(obs, np.stack([flatten_action(action, space) for action in acts]))],
        [make_trajectory(obs, make_object_array(acts))],
        Demonstrations.from_arrays(obs[:-1], acts),
        Demonstrations.from_arrays(obs[:-1], tuple(acts)),
        Demonstrations([collated]),
        list(Demonstrations([collated])),
    ]
    first, *others = (
        make_trained_trainer(VECTOR_SPACE, space, demonstrations=source) for source in sources
    )
    for other in others:
        assert_same_weights(first, other)
    loaders = [[collated], [{"obs": obs[:-1], "acts": sources[0][0].acts}]]
    assert_same_weights(
        *(make_trained_trainer(VECTOR_SPACE, space, demonstrations=source) for source in loaders)
    )


def test_log_prob_is_sum_over_subspaces():
    acts = sample_actions(GAMEPAD_SPACE, 16)
    demonstrations = Demonstrations.from_arrays(sample_space(VECTOR_SPACE, 16), acts)
    policy = make_trained_trainer(
        VECTOR_SPACE, GAMEPAD_SPACE, demonstrations=demonstrations, n_batches=20
    ).policy
    obs = th.zeros(16, 4)
    rows = th.tensor(np.stack([flatten_action(a, GAMEPAD_SPACE) for a in acts])).float()
    with th.no_grad():
        parts = policy.get_distribution(obs).parts
        normal = parts[0].distribution
        bernoulli = parts[1].distribution
        (categorical,) = parts[2].distribution
        actual = policy.evaluate_actions(obs, rows)[1]
    expected = [
        stats.norm(normal.loc[0], normal.scale[0]).logpdf(action["stick"]).sum()
        + stats.bernoulli(bernoulli.probs[0]).logpmf(action["buttons"]).sum()
        + np.log(categorical.probs[0, action["weapon"] - 1].item())
        for action in acts
    ]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert policy(obs)[0].shape == rows.shape


class GamepadEnv(gym.Env):
    """Five-step episodes, with reward 1 for the action that the observation encodes."""

    observation_space = VECTOR_SPACE

    def __init__(self, space):
        self.action_space = space
        self._remaining_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._remaining_steps = 5
        self._obs = np.float32(self.np_random.choice([-1, 1], 4))
        return self._obs, {}

    def get_expert_action(self):
        parts = {"stick": 5 * self._obs[:2], "buttons": np.int8([0, 1, 0])}
        parts["weapon"] = 2 + int(self._obs[2])
        return parts if self.action_space == GAMEPAD_SPACE else tuple(parts.values())

    def step(self, action):
        assert action in self.action_space
        errors = flatten_action(action, self.action_space) - flatten_action(
            self.get_expert_action(), self.action_space
        )
        self._remaining_steps -= 1
        return self._obs, float(np.abs(errors).max() < 0.9), not self._remaining_steps, False, {}


@pytest.mark.parametrize("name", ["dict", "tuple"])
def test_policy_trained_on_saved_rollouts_reaches_expert_return(name, tmp_path):
    space = COMPOSITE_SPACES[name]
    rng = np.random.default_rng(0)
    venv = DummyVecEnv([lambda: Monitor(GamepadEnv(space))] * 3)
    venv.seed(0)

    def predict_expert_actions(*_):
        return [env.unwrapped.get_expert_action() for env in venv.envs], None

    sample_until = rollout.make_min_episodes(100)
    serialize.save(
        tmp_path / "demonstrations",
        generate_trajectories(predict_expert_actions, venv, sample_until, rng),
    )
    trainer = make_trainer(
        VECTOR_SPACE, space, demonstrations=load_demonstrations(tmp_path / "demonstrations")
    )
    trainer.train(n_batches=300, log_rollouts_venv=venv, progress_bar=False)
    assert get_log_rows(trainer)[0]["rollout/return_mean"] < 1
    assert evaluate_policy(trainer.policy, venv)[0] == 5
    assert np.mean([t.rews.sum() for t in generate_trajectories(None, venv, sample_until, rng)]) < 1


@pytest.mark.parametrize(
    "n_bins",
    [[3, 7], [1, 1, 1, 3, 7, 1], {"stick": [3, 7]}],
    ids=["continuous", "columns", "names"],
)
def test_discretizer_accepts_bin_count_per_dimension(n_bins):
    action = {"weapon": 4, "stick": [0.5, 9], "buttons": [1, 0, 1]}
    assert ActionDiscretizer(GAMEPAD_SPACE, n_bins)([action]).tolist() == [
        5 + 8 * (1 + 3 * (6 + 7 * 3))
    ]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda acts: acts[5].update(weapon=0), "action 'weapon' at step 5"),
        (lambda acts: acts[6].update(stick=[0, np.nan]), "action 'stick' at step 6"),
        (lambda acts: acts[7].pop("stick"), "step 7"),
        (lambda acts: [a.pop("stick") for a in acts], r"the parts \['buttons', 'weapon'\]"),
        (lambda acts: [a.update(jump=1) for a in acts], "jump"),
        (lambda acts: [a.update(stick=[0, 0, 0]) for a in acts], r"'stick' has shape \(3,\)"),
    ],
)
def test_invalid_actions_are_rejected(corrupt, message):
    acts = sample_actions(GAMEPAD_SPACE, 16)
    corrupt(acts)
    with pytest.raises(ValueError, match=message):
        make_trainer(
            VECTOR_SPACE,
            GAMEPAD_SPACE,
            demonstrations=[
                make_trajectory(sample_space(VECTOR_SPACE, 17), make_object_array(acts))
            ],
        )


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="n_bins names 'sticks'"):
        ActionDiscretizer(GAMEPAD_SPACE, {"sticks": 3})
    with pytest.raises(ValueError, match=r"Text.* is not supported"):
        SCILPolicy(VECTOR_SPACE, spaces.Dict({"chat": spaces.Text(9)}))
    with pytest.raises(ValueError, match="same spaces"):
        make_trainer(VECTOR_SPACE, GAMEPAD_SPACE, policy=make_sb3_policy(), demonstrations=None)
