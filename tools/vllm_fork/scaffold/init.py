"""`init`: start a fork of one's own."""

import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from vllm_fork import bundled, console, process, storage
from vllm_fork.errors import ForkError
from vllm_fork.filetree import File
from vllm_fork.git import Repository
from vllm_fork.patchset import config, edit_config, series
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import CONFIG, GATE, Fork
from vllm_fork.rebase import move
from vllm_fork.rebase.report.records import Report
from vllm_fork.rebase.transaction import Options
from vllm_fork.scaffold import first_gate, workflows
from vllm_fork.sync import releases, remotes, store, submodule

_IGNORED = b"/.venv/\n/dist/\n/work/\n/patchset/.pending/\n__pycache__/\n"
_ATTRIBUTES = b"# The wheel's digest covers these bytes, so keep them.\n/patchset/** -text\n"
_EMPTY = f"""\
format = {config.FORMAT}

[release]
label = "fork"
number = 1

[pins.vllm]
""".encode()


def init(
    template: Fork,
    folder: Path,
    *,
    empty: bool,
    version: str | None,
    remote: str | None,
    rev: str | None,
    label: str | None,
) -> Report | None:
    """Start a fork in `folder`. If its patches had to be rebased, return that report."""
    if any(path.name != ".git" for path in folder.glob("*")):
        raise ForkError(f"{folder} is not empty.", "Name a new folder.")
    current = template.pin(VLLM)
    wanted = _wanted(template, current, version, remote, rev)
    if empty:
        files = {
            CONFIG: File(edit_config.with_pin(_EMPTY, wanted)),
            f"{VLLM}/{series.LISTING}": File(b""),
        }
    else:
        files = template.load().files
    files[CONFIG] = File(_without_credentials(files[CONFIG].content))
    if (template.patchset / GATE).is_file():
        files[GATE] = File(first_gate.for_new_fork((template.patchset / GATE).read_bytes(), empty))
    if label is not None:
        files[CONFIG] = File(edit_config.with_release(files[CONFIG].content, "label", label))
    store.ensure(wanted if empty else current)
    if empty and GATE in files and wanted != current:  # With patches, the rebase below does this.
        files[GATE] = File(first_gate.on_release(files[GATE].content, current, wanted))
    fork = Fork(folder, folder / "patchset")
    github = workflows.files_for(fork, template)
    workflows.require_no_others(github, "Remove them, or name another folder.")

    contents = {
        str(path.relative_to(folder)): file
        for path, file in github.items()
        if path.is_relative_to(folder)
    }
    contents |= {
        ".gitattributes": File(_ATTRIBUTES),
        ".gitignore": File(_IGNORED + b"/upstream/\n" if fork.subfolder else _IGNORED),
        "tools/rebase.py": File(bundled.REBASE_SCRIPT.read_bytes(), executable=True),
    }
    contents |= {f"patchset/{path}": file for path, file in reversed(files.items())}
    # A folder that exists may be someone's current one, so it is filled and not replaced.
    with (
        process.uninterrupted(),
        nullcontext(folder) if folder.exists() else storage.staged(folder) as root,
    ):
        root.mkdir(exist_ok=True)
        if fork.subfolder:  # A fork that was here before may have left a rebase under way.
            fork.rebase_record.unlink(missing_ok=True)
        else:
            Repository(root / ".git", root).run(
                "init", "--quiet", "--template=", "--initial-branch=main"
            )
        for path, file in contents.items():
            storage.write(root / path, file.content)
            if file.executable:
                mode = (root / path).stat().st_mode
                (root / path).chmod(mode | (mode & 0o444) >> 2)

    for written in workflows.write(github):
        console.say(f"Wrote {written}, where GitHub reads it.")

    fork = Fork(folder, folder / "patchset")  # It may have a repository of its own now.
    submodule.sync(fork)
    if empty or wanted in (current, fork.pin(VLLM)):
        return None
    return move.rebase(fork, wanted, Options(fix_imports=True))


def _without_credentials(settings: bytes) -> bytes:
    """Return fork.toml without any password that the template's holds."""
    for pin in config.parse(settings, f"patchset/{CONFIG}").pins.values():
        if pin.git and (public := remotes.withhold_credentials(pin.git)) != pin.git:
            settings = edit_config.with_pin(settings, replace(pin, git=public))
    return settings


def _wanted(
    template: Fork, current: Pin, version: str | None, remote: str | None, rev: str | None
) -> Pin:
    if remote or rev:
        address = remotes.address(remote) if remote else submodule.url(template.root, current)
        assert address is not None
        return remotes.fetch_pin(Pin(VLLM, ""), address, rev)
    if version is None:
        return current
    if (release := releases.as_version(version)) is None or re.search(r"\s", version):
        raise ForkError(f"{version!r} is not a version.", "For a git ref, use --git URL --rev REF.")
    return releases.fetch_pin(current, release)
