"""Fetch the models first, and show the tests those and no others."""

import json
from collections.abc import Mapping
from pathlib import Path

from vllm_fork import console, process
from vllm_fork.errors import ForkError
from vllm_fork.gate import isolation
from vllm_fork.gate.settings import GateSettings
from vllm_fork.process import CommandFailed
from vllm_fork.run.environment import Environment


def fetch(environment: Environment, settings: GateSettings) -> dict[str, Path]:
    """Download the models, and return the snapshot for each name that tests may ask for."""
    wanted = {name: name for name in settings.models} | settings.stand_ins
    if not wanted:
        return {}
    names = sorted(set(wanted.values()))
    with console.progress(f"Fetching {', '.join(names)}"):
        try:
            command = [str(environment.python), str(isolation.INSIDE / "snapshots.py"), *names]
            env = environment.variables() | {"HF_HUB_DISABLE_TELEMETRY": "1"}
            paths = json.loads(process.run(command, env=env))
        except CommandFailed as failure:
            raise ForkError(
                f"Cannot fetch the gate's models:{failure.tail}",
                "Check the network, and `models` and [stand-ins] in patchset/gate.toml.",
            ) from None
    return {name: Path(paths[source]) for name, source in wanted.items()}


def link_into_cache(snapshots: Mapping[str, Path], hub: Path) -> None:
    """Lay out a cache in which each name leads to its snapshot."""
    hub.mkdir(parents=True)
    for name, snapshot in snapshots.items():
        folder = hub / "--".join(["models", *name.split("/")])
        for file in snapshot.rglob("*"):
            if file.is_file():
                link = folder / "snapshots" / snapshot.name / file.relative_to(snapshot)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.resolve())
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text(snapshot.name)
