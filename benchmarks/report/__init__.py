"""A folder of results to one page: `python -m benchmarks.report`."""

import argparse
import json
from pathlib import Path

from benchmarks.report import figures, published, rivals, tables
from benchmarks.report.runs import Matrix
from benchmarks.results import PUBLISHED, Results
from benchmarks.tasks import DISCRETE_SUITES

_CHAPTERS = {
    DISCRETE_SUITES: "Atari and Procgen",
    ("vizdoom",): "ViZDoom",
    ("pusht",): "Push-T",
    ("mujoco",): "MuJoCo",
    ("dmc",): "DeepMind Control",
    ("magical",): "MAGICAL",
    ("rivals",): "Other objectives",
    ("gail",): "GAIL and AIRL",
    ("dagger",): "DAgger",
}
_ALGORITHMS = {"gail": "GAIL", "airl": "AIRL", "dagger": "DAgger"}


def _interactive(baseline: str, suite: Matrix, folder: Path) -> list[str]:
    """Return the chapter on one of imitation's algorithms, and the arms that vary it."""
    matrix = Matrix([row for row in suite.rows if baseline in row["arm"].split("_")])
    if not matrix.tasks:
        return []
    return [
        f"## {_ALGORITHMS[baseline]}",
        *tables.scores(matrix),
        *tables.steps_to_baseline(matrix, baseline),
        *figures.curves(matrix, folder / f"{baseline}-curves.png", "environment steps"),
    ]


def _chapter(suites: tuple[str, ...], matrix: Matrix, results: Results, folder: Path) -> list[str]:
    if suites == ("rivals",):
        return rivals.chapter(matrix)
    if suites == ("gail",):
        return [
            text for family in ("gail", "airl") for text in _interactive(family, matrix, folder)
        ]
    if suites == ("dagger",):
        return _interactive("dagger", matrix, folder)
    text = [f"## {_CHAPTERS[suites]}", *tables.scores(matrix)]
    if not matrix.tasks:
        return text
    if suites == DISCRETE_SUITES:
        text += [*tables.overall(matrix), *tables.gains(matrix), *tables.times(matrix)]
        text += figures.curves(matrix, folder / "curves.png")
        return text + figures.embeddings(matrix, results, folder)
    text += tables.gains(matrix) + figures.curves(matrix, folder / f"{suites[0]}-curves.png")
    if suites == ("vizdoom",):
        text += figures.validation(matrix, folder / "validation.png") + tables.convergence(matrix)
    return text


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=PUBLISHED)
    parser.add_argument("--output", type=Path, default=Path("docs/benchmarks.md"))
    args = parser.parse_args(arguments)
    results = Results(args.results)
    matrices = {
        suites: Matrix(rows)
        for suites in _CHAPTERS
        if (rows := [row for row in results.rows() if row["suite"] in suites])
    }
    if not any(matrix.tasks for matrix in matrices.values()):
        parser.error(f"{args.results} has no task on which every arm has run: run the matrix.")
    folder = args.output.parent / f"{args.output.stem}-figures"
    folder.mkdir(parents=True, exist_ok=True)
    sections = [
        "# Benchmarks",
        "Written by `tox -e bench-report`. [The suite](benchmark-suite.md) describes the method.",
        *(text for chapter in matrices.items() for text in _chapter(*chapter, results, folder)),
        *published.chapter(Matrix(results.rows())),
        "## Settings",
        f"```json\n{json.dumps(results.settings(), indent=2)}\n```",
    ]
    args.output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"Wrote {args.output}")
