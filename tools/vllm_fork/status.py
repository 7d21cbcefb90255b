"""The state of a fork, as a document and as text. It never uses the network."""

from typing import Any

from vllm_fork import console
from vllm_fork.build import manifest, version
from vllm_fork.patchset import features
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Fork, Patchset
from vllm_fork.series.workspace import Workspace
from vllm_fork.sync import submodule

FORMAT = 1


def collect(fork: Fork) -> dict[str, Any]:
    """Return the fork's state, in the form of its JSON."""
    with fork.locked():
        fork, rebase = _with_rebase(fork)
        patchset = fork.load()
        pins = patchset.config.pins
        upstream = submodule.inspect(fork, pins[VLLM])
        edits = {name: edit for name in pins if (edit := _edit(fork, patchset, name))}
    release = pins[VLLM].version
    return {
        "format": FORMAT,
        "version": version.of(patchset, release) if release else None,
        "pins": {name: pin.describe() for name, pin in pins.items()},
        "series": {
            name: [manifest.describe_patch(patch) for patch in series.patches]
            for name, series in patchset.series.items()
        },
        "features": {name: _features(patchset, name) for name in pins},
        "parked": {
            name: [{**parked.describe(), "needs": parked.needs} for parked in series.parked]
            for name, series in patchset.series.items()
        },
        "upstream": vars(upstream),
        "edits": edits,
        "rebase": rebase,
    }


def _features(patchset: Patchset, name: str) -> dict[str, list[str]]:
    series = patchset.series[name]
    patches = [patch.name for patch in series.patches] + [patch.name for patch in series.parked]
    return {patch: features.of_patch(patchset.config, name, patch) for patch in patches}


def _edit(fork: Fork, patchset: Patchset, name: str) -> dict[str, object] | None:
    if (workspace := Workspace.find(fork, name)) is None:
        return None
    return {
        "path": str(workspace),
        "unexported": workspace.unexported(),
        "operation": workspace.operation(),
        "outdated": not workspace.sync_point.covers(
            patchset.config.pins[name], patchset.series[name]
        ),
    }


def _with_rebase(fork: Fork) -> tuple[Fork, dict[str, object] | None]:
    """Return the fork with any series that a stopped command starts, and that command."""
    if not fork.rebase_record.exists():
        return fork, None
    from vllm_fork.rebase import state

    whole = state.load(fork)
    assert whole is not None
    transaction = whole.current
    return fork.including(part.target for part in whole.parts), {
        "command": transaction.command,
        "series": transaction.series,
        "from": transaction.source.describe(),
        "to": transaction.target.describe(),
        "patch": transaction.stop and transaction.stop.patch,
        "interrupted": transaction.stop is None,
        "variant": transaction.variant and transaction.variant.carry_options,
    }


def render(status: dict[str, Any]) -> str:
    """Return the state as text for a terminal."""
    lines = [f"Builds as vllm {status['version']}", ""] if status["version"] else []
    for name, pin in status["pins"].items():
        title = " ".join(filter(None, (name, pin["version"] or pin["rev"])))
        patches = status["series"][name]
        source = pin["git"] or ("its source archive" if pin["sha256"] else "its wheel")
        lines.append(
            f"{title}, commit {pin['commit'][:12]} from {source}: "
            + console.count(len(patches), "patch")
        )
        owners = status["features"][name]
        rows = _table([_patch_row(patch, owners[patch["name"]]) for patch in patches])
        for row, patch in zip(rows, patches, strict=True):
            lines += [row, f"      {patch['subject']}"]
        for parked in status["parked"][name]:
            row = f"  {parked['name']} is parked. {parked['reason']}".rstrip()
            lines += [row, "      " + parked["subject"]]
            if owners[parked["name"]]:
                lines[-1] += f" ({', '.join(owners[parked['name']])})"
        if (rebase := status["rebase"]) and rebase["series"] == name:
            to = rebase["to"]["version"] or rebase["to"]["rev"] or rebase["to"]["commit"][:12]
            at = f"stopped at {rebase['patch'] or 'the overlay'}"
            state = "cut short" if rebase["interrupted"] else at
            goal, others = f"onto {to}", ", `--skip`, `--park` or `--abort`"
            if rebase["variant"]:
                goal, others = f"with {rebase['variant']}", " or `--abort`"
            lines.append(
                f"  A rebase {goal} is under way, {state}."
                f" Run `vllm-fork rebase --continue`{others}."
            )
        elif edit := status["edits"].get(name):
            state = edit["unexported"] or "nothing to export"
            behind = "; the patchset has changed since" if edit["outdated"] else ""
            lines.append(f"  Open in {edit['path']}, with {state}{behind}.")
        lines.append("")
    upstream = status["upstream"]
    if upstream["problems"]:
        lines.append(f"Run `vllm-fork sync`: {'; '.join(upstream['problems'])}.")
    elif upstream["commit"]:
        lines.append("upstream/ is at the pin.")
    else:
        lines.append("upstream/ is empty; `vllm-fork sync` fills it.")
    return console.printable("\n".join(lines))


def _patch_row(patch: dict[str, Any], owners: list[str]) -> list[str]:
    return [
        patch["name"],
        f"+{patch['added']} -{patch['removed']}",
        console.count(len(patch["files"]), "file"),
        ", ".join(owners),
        patch["upstream_status"] or "(no Upstream-Status)",
    ]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (filter(None, map(str.ljust, row, widths)) for row in rows)
    return [f"  {'  '.join(row)}".rstrip() for row in cells]
