import itertools
import sys

import pytest

from benchmarks import speed
from benchmarks.timing import runner, training


def test_run_case_reports_time_per_operation_and_speedup(monkeypatch):
    clock = [0.0]
    durations = itertools.cycle([9, 1, 2, 4])
    monkeypatch.setattr(runner.time, "perf_counter", lambda: clock[0])

    def advance_clock(seconds):
        clock[0] += seconds

    workloads = (lambda: advance_clock(8), lambda: advance_clock(next(durations)))
    case = runner.TimingCase("Case", "Peer", lambda: workloads, operation_count=4)
    row = runner.run_case(case, thread_counts=[1], round_count=3)
    assert row == "| Case | Peer | 2.00 s | 500 ms | 4.00x (2.00 to 8.00) |"


def test_bc_case_uses_same_policy_and_batch_size():
    baseline_workload, scil_workload = training.make_bc_case("Nature", (4, 36, 36), 8, 3).prepare()
    baseline = baseline_workload.func.__self__
    scil = scil_workload.func.__self__
    assert [type(baseline).__name__, type(scil).__name__] == ["BC", "SCILBC"]
    assert str(baseline.policy) == str(scil.policy)
    assert baseline.batch_size == scil.batch_size
    assert baseline_workload.keywords == scil_workload.keywords
    assert scil.supcon_weight > 0


@pytest.mark.parametrize(
    ("group", "pattern"),
    [("readers", "npz.* 512 "), ("checkpoints", "SCILBC.load.*values"), ("loss", "Batch 32")],
)
def test_main_writes_selected_case(group, pattern, tmp_path, monkeypatch):
    options = ["--groups", group, "--match", pattern, "--threads", "1", "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", ["speed", *options, "--output", str(tmp_path / "page.md")])
    speed.main()
    header, _, row = [line for line in (tmp_path / "page.md").open() if line.startswith("|")]
    assert header.count("|") == row.count("|")
    assert "x (" in row
