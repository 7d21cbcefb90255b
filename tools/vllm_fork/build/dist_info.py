"""The files of our wheel's `.dist-info` folder, RECORD aside."""

import re
from collections.abc import Iterable

from vllm_fork.build import declarations
from vllm_fork.build.official import OfficialWheel
from vllm_fork.series.stack import Stack
from vllm_fork.text import decode, encode

_SUPERSEDED = ("RECORD", "RECORD.jws", "RECORD.p7s")


def rewrite(
    wheel: OfficialWheel,
    stack: Stack,
    changed: list[str],
    version: str,
    licenses: dict[str, bytes],
    added_paths: Iterable[str],
) -> dict[str, bytes]:
    """Return the official files, updated for the paths in `changed`, by name within the folder."""
    prefix = f"{wheel.dist_info}/"
    names = [name.removeprefix(prefix) for name in wheel.members if name.startswith(prefix)]
    files = {name: wheel.read(prefix + name) for name in names if name not in _SUPERSEDED}
    files["METADATA"] = _metadata(wheel, stack, changed, version, licenses)
    files |= {f"licenses/{name}": content for name, content in licenses.items()}
    if declarations.LICENSE in changed:
        for name in files.keys() & {"LICENSE", "licenses/LICENSE"}:
            files[name] = _patched(stack, declarations.LICENSE)
    if declarations.PYPROJECT in changed:
        old, new = (declarations.entry_points(s or b"") for s in stack.read(declarations.PYPROJECT))
        if old != new:
            files["entry_points.txt"] = _entry_points(files.get("entry_points.txt", b""), old, new)
    if "top_level.txt" in files:
        added = {path.partition("/")[0].removesuffix(".py") for path in added_paths}
        packages = {*decode(files["top_level.txt"]).split(), *filter(str.isidentifier, added)}
        files["top_level.txt"] = encode("".join(f"{name}\n" for name in sorted(packages)))
    return files


def _metadata(
    wheel: OfficialWheel, stack: Stack, changed: list[str], version: str, licenses: Iterable[str]
) -> bytes:
    head, _, description = wheel.read(f"{wheel.dist_info}/METADATA").partition(b"\n\n")
    fields = re.findall(r"(?m)^([\w-]+): ?(.*(?:\n[ \t].*)*)", decode(head))
    headers = [(name, version if name == "Version" else value) for name, value in fields]
    headers += [("License-File", name) for name in licenses]

    touched = [path for path in changed if path.startswith("requirements/")]
    if touched or declarations.SETUP in changed:
        from vllm_fork.build import dependencies  # Slow to import, and rarely needed.

        if touched:
            headers = dependencies.carry_requirements(headers, stack, touched[0], wheel.device)
        if declarations.SETUP in changed:
            headers = dependencies.carry_extras(headers, stack)
    if declarations.README in changed:
        description = _patched(stack, declarations.README)
    return encode("".join(f"{n}: {v}\n" for n, v in headers)) + b"\n" + description


def _entry_points(
    official: bytes, old: dict[str, dict[str, str]], new: dict[str, dict[str, str]]
) -> bytes:
    """The official entry points, with those that `pyproject.toml` declared replaced."""
    groups: dict[str, dict[str, str]] = {}
    for group, body in re.findall(r"(?m)^\[(.+)\]\n((?:[^\[\n].*\n?)*)", decode(official)):
        entries = re.findall(r"(?m)^(.+?) *= *(.+)$", body)
        groups[group] = {name: value for name, value in entries if name not in old.get(group, {})}
    for group, declared in new.items():
        groups[group] = groups.get(group, {}) | declared
    sections = [
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in sorted(members.items()))
        for group, members in sorted(groups.items())
        if members
    ]
    return encode("\n".join(sections))


def _patched(stack: Stack, path: str) -> bytes:
    return stack.repository.read(stack.tip, path) or b""
