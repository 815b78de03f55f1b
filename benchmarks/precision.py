"""Compare runs `with trainer.precision=bf16` against the published fp32 runs."""

import argparse
from pathlib import Path

from benchmarks.report import aggregates
from benchmarks.report.formatting import (
    format_estimate,
    format_mean,
    format_significance,
    format_table,
)
from benchmarks.report.runs import RunTable
from benchmarks.results import PUBLISHED_DIRECTORY, ResultStore


def compare_precisions(fp32_store: ResultStore, bf16_store: ResultStore) -> str:
    """Return a Markdown comparison of `scil` on the tasks that have bf16 runs."""
    fp32 = RunTable([row for row in fp32_store.read_rows() if "bf16" not in row["device"]])
    bf16 = RunTable(bf16_store.read_rows()).filter_by("arm", "scil")
    rows = []
    fp32_gains = []
    bf16_gains = []
    for task in bf16.tasks:
        fp32_scores = fp32.get_values(task, "scil")
        bf16_scores = bf16.get_values(task, "scil")
        seed_counts = f"{len(fp32_scores)}/{len(bf16_scores)}"
        bf16_cell = format_mean(bf16_scores) + format_significance(bf16_scores, fp32_scores)
        rows.append([task, seed_counts, format_mean(fp32_scores), bf16_cell])
        normalized = aggregates.normalize_gains(
            {"fp32": fp32.compute_gains(task, "scil"), "bf16": bf16.compute_gains(task, "scil")}
        )
        if normalized:
            fp32_gains.append(normalized["fp32"])
            bf16_gains.append(normalized["bf16"])
    ratio = aggregates.bootstrap_statistic(aggregates.compute_iqm_ratio, bf16_gains, fp32_gains)
    table = format_table(["Task", "Seeds", "fp32", "bf16"], rows)
    return f"{table}\n\nIQM ratio, bf16 over fp32: {format_estimate(ratio)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=PUBLISHED_DIRECTORY / "bf16")
    store = ResultStore(parser.parse_args().results)
    if not store.read_rows():
        parser.error(f"--results {store.directory} contains no runs.")
    print(compare_precisions(ResultStore(PUBLISHED_DIRECTORY), store))


if __name__ == "__main__":
    main()
