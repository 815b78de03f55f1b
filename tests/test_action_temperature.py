"""`action_temperature` against closed-form distributions, and its selection from rollouts."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation import EnergyPolicy, SCILPolicy, load_policy, to_ppo, tune_action_temperature
from scil_imitation.networks.sampling import get_noise_sizes, sample_with_noise

OBSERVATION_SPACE = spaces.Box(-1, 1, (2,))
MIXED_SPACE = spaces.Dict(
    a=spaces.Discrete(3, start=-1), b=spaces.Box(-50, 50, (2,)), c=spaces.MultiBinary(2)
)


def make_policy(action_space, policy_class=SCILPolicy, **kwargs):
    th.manual_seed(0)
    return policy_class(OBSERVATION_SPACE, action_space, ortho_init=False, **kwargs)


@th.no_grad()
def set_logits(layer, probabilities):
    layer.weight.zero_()
    layer.bias.copy_(th.tensor(probabilities).log())


def sample_actions(policy, count=4000, **kwargs):
    return policy.predict(np.zeros((count, 2), np.float32), **kwargs)[0]


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_categorical_probabilities_are_raised_to_the_inverse_temperature(temperature):
    policy = make_policy(spaces.Discrete(4, start=5), action_temperature=temperature)
    probabilities = [0.0, 0.1, 0.6, 0.3]
    set_logits(policy.action_net, probabilities)
    expected = np.power(probabilities, 1 / temperature)
    rates = np.bincount(sample_actions(policy) - 5, minlength=4) / 4000
    assert rates[0] == 0
    np.testing.assert_allclose(rates, expected / expected.sum(), atol=0.025)


def test_each_part_of_a_mixed_action_is_tempered():
    policy = make_policy(MIXED_SPACE, action_temperature=0.5)
    set_logits(policy.action_net.choices.logits, [0.25, 0.25, 0.5])
    set_logits(policy.action_net.buttons.logits, [1 / 3, 2])
    actions = sample_actions(policy)
    columns = {key: np.array([action[key] for action in actions]) for key in "abc"}
    rates = np.bincount(columns["a"] + 1) / len(actions)
    np.testing.assert_allclose(rates, [1 / 6, 1 / 6, 2 / 3], atol=0.025)
    np.testing.assert_allclose(columns["b"].var(axis=0), 0.5, atol=0.04)
    np.testing.assert_allclose(columns["c"].mean(axis=0), [0.1, 0.8], atol=0.025)
    correlations = np.corrcoef(np.column_stack(list(columns.values())), rowvar=False)
    np.testing.assert_allclose(correlations, np.eye(5), atol=0.06)


def test_energy_samples_follow_the_tempered_density():
    policy = make_policy(spaces.Box(-4, 4, (1,)), EnergyPolicy, action_temperature=0.25)
    # The correction is near 0 at initialisation, so the density is that of the proposal.
    grid = np.linspace(-4.4, 4.4, 1001)
    density = (0.75 * np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi) + 0.25 / 8.8) ** 4
    expected_variance = np.average(grid**2, weights=density)
    assert sample_actions(policy, 800).var() == pytest.approx(expected_variance, rel=0.15)


@pytest.mark.parametrize(
    ("action_space", "kwargs"),
    [
        (spaces.Discrete(3), {}),
        (spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]), {}),
        (spaces.MultiBinary((2, 2)), {}),
        (spaces.Box(-2, 2, (2, 2)), {}),
        (spaces.Box(0, 3, (2,), np.int64), {}),
        (spaces.Box(1, 2, (2,)), {"use_sde": True, "squash_output": True}),
        (MIXED_SPACE, {}),
        (MIXED_SPACE, {"policy_class": EnergyPolicy}),
    ],
)
def test_zero_is_the_mode_and_samples_are_in_the_space(action_space, kwargs):
    policy = make_policy(action_space, **kwargs)
    mode = sample_actions(policy, 3, deterministic=True)
    policy.action_temperature = 0
    np.testing.assert_equal(sample_actions(policy, 3).tolist(), mode.tolist())
    for temperature in (1e-300, 0.5):
        policy.action_temperature = temperature
        assert all(action in action_space for action in sample_actions(policy, 3))
        assert policy.predict(np.zeros(2, np.float32))[0] in action_space


def test_sampling_is_a_function_of_the_noise():
    distribution = make_policy(MIXED_SPACE, EnergyPolicy).get_distribution(th.zeros(5, 2))
    sizes = get_noise_sizes(distribution)
    noise = (th.rand(5, sizes.uniform), th.randn(5, sizes.normal))
    actions = sample_with_noise(distribution, 0.7, *noise)
    reversed_actions = sample_with_noise(distribution, 0.7, *(part.flip(0) for part in noise))
    th.testing.assert_close(reversed_actions, actions.flip(0))
    assert len(actions.unique(dim=0)) == 5


@pytest.mark.parametrize("value", [-0.1, float("nan"), float("inf"), "1", None])
def test_invalid_temperature_is_rejected(value):
    policy = make_policy(spaces.Discrete(2), action_temperature=np.float32(0.5))
    with pytest.raises(ValueError, match="action_temperature="):
        policy.action_temperature = value
    assert policy.action_temperature == 0.5


def test_temperature_is_saved(tmp_path):
    policy = make_policy(MIXED_SPACE, EnergyPolicy)
    policy.action_temperature = 0.3
    policy.save(tmp_path / "policy")
    assert load_policy(tmp_path / "policy").action_temperature == 0.3


class BanditEnv(gym.Env):
    """Rewards `reward_function(actions)` at the end of an episode of 10 steps."""

    observation_space = OBSERVATION_SPACE
    action_space = spaces.Discrete(2)

    def __init__(self, reward_function):
        self.reward_function = reward_function
        self.seeds = []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        self.actions = []
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.actions.append(int(action))
        is_done = len(self.actions) == 10
        reward = self.reward_function(self.actions) if is_done else 0
        return np.zeros(2, np.float32), reward, is_done, False, {}


def make_bandit_policy(**kwargs):
    policy = make_policy(spaces.Discrete(2), **kwargs)
    set_logits(policy.action_net, [0.3, 0.7])
    return policy


def test_ppo_collects_rollouts_from_the_learnt_distribution():
    policy = make_bandit_policy(action_temperature=0)
    agent = to_ppo(policy, BanditEnv(sum), warmup_steps=0, n_steps=64, n_epochs=1)
    agent.learn(64)
    actions = agent.rollout_buffer.actions.ravel()
    assert 0.5 < actions.mean() < 0.9
    expected = np.log(np.where(actions == 1, 0.7, 0.3))
    np.testing.assert_allclose(agent.rollout_buffer.log_probs.ravel(), expected, atol=1e-5)
    assert sample_actions(agent, 50).all()


@pytest.mark.parametrize(("reward_function", "expected"), [(sum, 0), (np.var, 1)])
def test_tuning_selects_the_highest_return(reward_function, expected):
    policy = make_bandit_policy(action_temperature=0.9)
    env = BanditEnv(reward_function)
    scores = tune_action_temperature(policy, env, 4, temperatures=[0.3, 0, 1], seed=7)
    assert policy.action_temperature == expected
    assert list(scores) == [0.3, 0, 1]
    assert scores[0].returns == [reward_function([1] * 10)] * 4
    assert env.seeds.count(7) == 3
    assert tune_action_temperature(policy, env, 4, temperatures=[1], seed=7)[1] == scores[1]


def test_failed_tuning_keeps_the_temperature():
    policy = make_bandit_policy(action_temperature=0.9)
    with pytest.raises(ZeroDivisionError):
        tune_action_temperature(policy, BanditEnv(lambda _: 1 / 0))
    env = BanditEnv(sum)
    for temperatures in ([], 0.5, [1, -1]):
        with pytest.raises(ValueError, match="temperatures"):
            tune_action_temperature(policy, env, temperatures=temperatures)
    assert policy.action_temperature == 0.9
    assert not env.seeds


def test_tuning_rejects_a_policy_without_a_temperature():
    policy = ActorCriticPolicy(OBSERVATION_SPACE, spaces.Discrete(2), lambda _: 1e-3)
    with pytest.raises(ValueError, match="ActorCriticPolicy, which has no action_temperature"):
        tune_action_temperature(policy, BanditEnv(sum))
