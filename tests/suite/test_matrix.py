import json
import shutil

import pytest
from ray.cluster_utils import Cluster

from benchmarks import cluster, matrix
from benchmarks.results import PUBLISHED_DIRECTORY, ResultStore, RunKey


@pytest.fixture(autouse=True)
def _use_empty_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("SCIL_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("SCIL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def cluster_address():
    """The head node has no CPUs, so every run is scheduled on the worker node."""
    with cluster.restrict_to_loopback():
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
        nodes.add_node(num_cpus=2)
        yield nodes.address
        nodes.shutdown()


def test_cluster_continues_after_failed_run_and_resumes(cluster_address, tmp_path, capsys):
    store = ResultStore(tmp_path / "results")

    def run_matrix(*options):
        arguments = [
            "--address",
            cluster_address,
            "--results",
            str(store.directory),
            "--arms",
            "scil",
        ]
        return matrix.main([*arguments, *options, "with", "smoke", "no_download"])

    assert run_matrix("--tasks", "ms_pacman", "space_invaders", "--seeds", "0") == 1
    errors = capsys.readouterr().err
    assert "Failed: ms_pacman/scil/0" in errors
    assert "Set SCIL_DATA" in errors
    assert store.read_completed_runs() == {RunKey("space_invaders", "scil", 0)}

    first_row = store.read_rows()[0]
    assert run_matrix("--tasks", "space_invaders", "--seeds", "0", "1") == 0
    assert "1 of 2 runs are in" in capsys.readouterr().out
    assert store.read_rows()[0] == first_row
    assert store.read_rows()[1]["seed"] == "1"

    (run_directory,) = (store.directory / "sacred/space_invaders/scil/0").glob("[0-9]*")
    config = json.loads((run_directory / "config.json").read_text())
    record = json.loads((run_directory / "run.json").read_text())
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert (config["seed"], config["evaluation"]["episodes"]) == (0, 2)
    assert any(name.startswith("torch==") for name in record["experiment"]["dependencies"])
    assert metrics["score"]["steps"] == [128, 256]
    assert metrics["score"]["values"][-1] == float(first_row["score"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("with smoke", "pass a --results directory"),
        ("--results r --seeds 0 with tune", "100 `with tune`"),
        ("--results r --seeds 100", "100 `with tune`"),
        ("--results r with seed=3", "--seeds"),
        ("--results r with episodes=3", "episodes"),
        ("--results r with papre", "papre"),
    ],
)
def test_invalid_arguments_fail_before_any_run(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        matrix.main(arguments.split())
    assert message in capsys.readouterr().err
    assert not (tmp_path / "r").exists()


def test_published_results_are_resumable(tmp_path):
    for name in ("runs.csv", "settings.json"):
        shutil.copy(PUBLISHED_DIRECTORY / name, tmp_path)
    store = ResultStore(tmp_path)
    settings = matrix.resolve_settings(["cpu"])
    store.update_settings(settings)
    assert store.read_settings() == settings


def test_settings_are_fixed_only_for_suites_with_runs(tmp_path):
    store = ResultStore(tmp_path)
    store.update_settings({"samples": {"atari": 1, "pusht": 1}})
    store.add_result({"suite": "atari", "task": "ms_pacman", "arm": "bc", "seed": 0, "map": []})
    store.update_settings({"samples": {"atari": 1, "pusht": 2}})
    with pytest.raises(ValueError, match="other settings"):
        store.update_settings({"samples": {"atari": 2, "pusht": 2}})
