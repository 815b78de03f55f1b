"""Connection to a local Ray instance or an existing cluster."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

import ray

import benchmarks
import scil_imitation
from benchmarks.ingredients import DEFAULT_DIRECTORIES, get_directory

# Only small results use Ray's object store, which by default reserves a third of the memory.
OBJECT_STORE_BYTES = 100 * 2**20


@contextlib.contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Bind Ray nodes started in this block to loopback, and disable their outbound requests."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # The API server queries cloud metadata endpoints even with usage statistics disabled.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextlib.contextmanager
def connect_ray(address: str | None, workers: int | None) -> Iterator[None]:
    """Connect to the cluster at `address`, or start a local one with `workers` CPUs.

    Workers receive this checkout's code and the same data and cache paths.
    """
    runtime_env = {
        "py_modules": [benchmarks, scil_imitation],
        "excludes": ["results"],
        "env_vars": {name: str(get_directory(name)) for name in DEFAULT_DIRECTORIES},
    }
    if address:
        ray.init(address, runtime_env=runtime_env)
    else:
        with restrict_to_loopback():
            ray.init(
                "local",
                num_cpus=workers,
                object_store_memory=OBJECT_STORE_BYTES,
                runtime_env=runtime_env,
            )
    try:
        yield
    finally:
        ray.shutdown()
