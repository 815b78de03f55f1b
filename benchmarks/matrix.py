"""Run tasks x methods x seeds in parallel on Ray: `python -m benchmarks.matrix --suite atari`.

Runs already in the results directory are skipped, so repeating a command resumes it.
"""

import argparse
import json
import sys
from pathlib import Path

import ray
from sacred.arg_parser import get_config_updates
from sacred.observers import FileStorageObserver
from sacred.utils import SacredError

from benchmarks import cluster
from benchmarks.experiment import experiment
from benchmarks.methods import METHODS, SUITE_METHODS, get_methods_by_task
from benchmarks.results import PUBLISHED_DIRECTORY, ResultStore, RunKey, Settings
from benchmarks.tasks import FIRST_TUNING_SEED, TASKS

_DEFAULT_SEED_COUNT = 5


def execute_run(key: RunKey, settings: Settings, results_directory: Path) -> dict[str, object]:
    """Run one experiment, and return its result with its embedding map."""
    # Imported in the worker, because Ray cannot serialize a Sacred experiment.
    from benchmarks.experiment import experiment

    experiment.observers[:] = [FileStorageObserver(results_directory / "sacred" / str(key))]
    options = {"--force": True, "--loglevel": "WARNING"}
    run = experiment.run(config_updates=settings | key._asdict(), options=options)
    return run.result | {"map": run.info["map"]}


def resolve_settings(sacred_arguments: list[str]) -> Settings:
    """Return Sacred's config for named configs and `key=value` updates, without the run key."""
    updates, named_configs = get_config_updates(sacred_arguments)
    reserved = updates.keys() & set(RunKey._fields)
    if reserved:
        raise ValueError(f"Set {sorted(reserved)} with --tasks, --arms and --seeds.")
    config = experiment._create_run(config_updates=updates, named_configs=named_configs).config
    shared = {key: value for key, value in config.items() if key not in RunKey._fields}
    return json.loads(json.dumps(shared))


def run_matrix(
    keys: list[RunKey], settings: Settings, store: ResultStore, gpus: float = 0
) -> list[RunKey]:
    """Store each result as it arrives, and return the keys of the runs that failed."""
    # One process per run releases its memory and isolates it from other runs.
    remote = ray.remote(num_cpus=settings["threads"], num_gpus=gpus, max_calls=1)(execute_run)
    pending = {remote.remote(key, settings, store.directory.resolve()): key for key in keys}
    failed = []
    while pending:
        (ready,), _ = ray.wait(list(pending))
        key = pending.pop(ready)
        try:
            result = ray.get(ready)
        except ray.exceptions.RayError as error:
            failed.append(key)
            print(f"{key} failed: {error}", file=sys.stderr, flush=True)
        else:
            store.add_result(result)
            print(f"{key} scored {result['score']}; {len(pending)} remaining", flush=True)
    return failed


def parse_arguments(arguments: list[str]) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    """Parse the command line. Everything after `with` goes to `sacred_arguments`."""
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="End with Sacred's `with`, as in: with paper threads=4"
    )
    parser.add_argument("--suite", choices=SUITE_METHODS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--arms", nargs="+", choices=METHODS, help="methods; default: the suite's")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: 0-4, or 100-104 `with tune`")
    parser.add_argument("--results", type=Path, help="required unless the settings equal `cpu`")
    parser.add_argument("--address", help="Ray cluster address; default: this machine")
    parser.add_argument("--workers", type=int, help="number of local cores to use")
    parser.add_argument("--gpus", type=float, default=0, help="GPUs per run, such as 1 or 0.5")
    split = arguments.index("with") if "with" in arguments else len(arguments)
    args = parser.parse_args(arguments[:split])
    args.sacred_arguments = arguments[split + 1 :]
    return parser, args


def select_runs(args: argparse.Namespace, tuning: bool) -> list[RunKey]:
    """Return the requested runs, ordered by seed.

    Raises:
        ValueError: A tuning seed is used without `tuning`, or a reported seed with it.
    """
    first_seed = FIRST_TUNING_SEED if tuning else 0
    seeds = args.seeds or range(first_seed, first_seed + _DEFAULT_SEED_COUNT)
    if any((seed >= FIRST_TUNING_SEED) != tuning for seed in seeds):
        raise ValueError(
            f"Got --seeds {list(seeds)} and tuning={tuning}. Use seeds of at least "
            f"{FIRST_TUNING_SEED} `with tune`, and lower seeds without it."
        )
    task_methods = {name: SUITE_METHODS[task.suite] for name, task in TASKS.items()}
    suite_methods = get_methods_by_task(args.suite) if args.suite else task_methods
    keys = [
        RunKey(task, method, seed)
        for seed in seeds
        for task in args.tasks or suite_methods
        for method in args.arms or suite_methods.get(task, task_methods[task])
    ]
    return list(dict.fromkeys(keys))


def main(arguments: list[str]) -> int:
    parser, args = parse_arguments(arguments)
    store = ResultStore(args.results or PUBLISHED_DIRECTORY)
    try:
        settings = resolve_settings(args.sacred_arguments)
        if not args.results and settings != resolve_settings(["cpu"]):
            raise ValueError("These are not the published settings: pass a --results directory.")
        requested = select_runs(args, settings["tuning"])
        store.update_settings(settings)
    except (ValueError, SacredError) as error:
        parser.error(str(error))
    completed = store.read_completed_runs()
    keys = [key for key in requested if key not in completed]
    skipped_count = len(requested) - len(keys)
    print(f"{skipped_count} of {len(requested)} runs are in {store.directory} already.")
    if not keys:
        return 0
    with cluster.connect_ray(args.address, args.workers):
        required = {"CPU": settings["threads"], "GPU": args.gpus}
        available = ray.cluster_resources()
        # A remote cluster can autoscale, but local Ray would wait indefinitely.
        if not args.address and any(available.get(name, 0) < required[name] for name in required):
            parser.error(f"A run requires {required}, which this machine does not have.")
        failed = run_matrix(keys, settings, store, args.gpus)
    if failed:
        print(f"Failed: {', '.join(map(str, failed))}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
