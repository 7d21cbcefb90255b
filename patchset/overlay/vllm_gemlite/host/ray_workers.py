"""Refuse Ray workers that would run another vLLM than their driver's.

A worker with stock vLLM cannot import this module, so Ray sends it the code itself.
That is why it imports nothing of the wheel's.
"""

from __future__ import annotations

import runpy
import sys
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup  # type: ignore[import-not-found]


def installed_version() -> str | None:
    """Return the version of the vLLM that this process would import, without importing it."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        return None
    version_file = Path(spec.origin).with_name("_version.py")
    if not version_file.is_file():
        return "dev"  # As vLLM calls a source tree that was never built.
    return str(runpy.run_path(str(version_file))["__version__"])


def require_version(driver_version: str | None, workers: Iterable[tuple[str, str | None]]) -> None:
    """Raise unless each worker, given as its address and version, has the driver's version."""
    problems = {
        f"The Ray worker on {address} has {_describe(version)}."
        for address, version in workers
        if version != driver_version
    }
    if problems:
        raise RuntimeError(
            f"{' '.join(sorted(problems))} The driver has {_describe(driver_version)}. "
            "Install the same wheel on every host, and start Ray there again."
        )


def check_bundles(
    bundles: Iterable[tuple[PlacementGroup, int]], runtime_env: Mapping[str, object] | None
) -> None:
    """Raise unless an actor in each bundle, with `runtime_env`, would run this process's vLLM."""
    import ray  # type: ignore[import-not-found]
    from ray.util import scheduling_strategies  # type: ignore[import-not-found]

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    task = ray.remote(address_and_version)
    replies = []
    for group, index in bundles:
        strategy = scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
        placed = task.options(num_cpus=0, scheduling_strategy=strategy, runtime_env=runtime_env)
        replies.append(placed.remote())
    require_version(installed_version(), ray.get(replies))


def address_and_version() -> tuple[str, str | None]:
    import ray

    return ray.util.get_node_ip_address(), installed_version()


def _describe(version: str | None) -> str:
    return f"vllm {version}" if version else "no vllm"
