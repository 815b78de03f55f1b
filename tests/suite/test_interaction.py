import pytest

from benchmarks import rollouts
from benchmarks.environments import toy
from benchmarks.experiment import experiment
from benchmarks.tasks import TASKS


@pytest.mark.parametrize(
    ("name", "min_score"), [("cartpole", 100), ("pendulum", -400), ("catch", 4)]
)
def test_scripted_expert_solves_task(name, min_score):
    venv = TASKS[name].make_env(seed=0, levels=range(10), max_steps=1000)
    expert = toy.ScriptedExpert(name, venv.observation_space, venv.action_space)
    assert min(episode.score for episode in rollouts.run_episodes(expert, venv, 10)) >= min_score


def run_smoke(task, method):
    updates = {"task": task, "arm": method, "seed": 0}
    return experiment.run(config_updates=updates, named_configs=["smoke"]).result


@pytest.mark.parametrize(
    ("task", "method", "steps"),
    [("pendulum", "airl", 500), ("catch", "scil_gail", 500), ("catch_dagger", "scil_dagger", 440)],
)
def test_curve_spans_zero_to_total_steps(task, method, steps, tmp_path, monkeypatch):
    monkeypatch.setenv("SCIL_CACHE", str(tmp_path))
    assert [point[0] for point in run_smoke(task, method)["curve"]] == [0, steps]


@pytest.mark.parametrize(
    ("task", "method"), [("catch", "bc"), ("pusht", "gail"), ("catch", "dagger")]
)
def test_incompatible_method_is_rejected(task, method):
    with pytest.raises(ValueError, match="cannot run in"):
        run_smoke(task, method)
