"""Names that no longer mean anything. Ruff knows Python's scopes, and takes milliseconds."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ruff.__main__ import find_ruff_bin

from vllm_fork import process
from vllm_fork.rebase.finding import Finding
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import decode

_RUFF = (
    "check", "--isolated", "--no-cache", "--ignore-noqa", "--exit-zero", "--quiet",
    "--output-format=json", "--target-version=py311", "--select=F821,F822,F823",
)  # fmt: skip


def newly_undefined(old: list[FileDelta], new: list[FileDelta]) -> list[Finding]:
    """Return a problem for each name that is undefined now and was not before."""
    found = _undefined([file.after for file in new])
    if not any(found):
        return []
    accepted = {name for names in _undefined([file.after for file in old]) for name, _ in names}
    findings = []
    for file, names, upstreams in zip(new, found, _undefined([f.before for f in new]), strict=True):
        extra = Counter(name for name, _ in names) - Counter(name for name, _ in upstreams)
        for name in sorted(extra.keys() - accepted):
            lines = ", ".join(str(line) for each, line in names if each == name)
            findings.append(
                Finding("undefined", file.path, "", f"`{name}` is undefined (line {lines})")
            )
    return findings


def vanished_attributes(old: list[FileDelta], new: list[FileDelta]) -> list[Finding]:
    """Return a warning for each `self.` attribute of the patch that has left the file.

    It is no more than a warning, because the attribute may have gone to a base class.
    """
    findings = []
    for file in new:
        added = b"\n".join(line for hunk in file.hunks for line in hunk.added)
        for name in sorted(set(re.findall(rb"\bself\.(\w+)", added))):
            word = re.compile(rb"\b%b\b" % name)
            if not word.search(file.before) and any(
                word.search(each.before) for each in old if each.path == file.path
            ):
                detail = f"the patch uses `self.{name.decode()}`, which has left this file"
                findings.append(Finding("attribute", file.path, "", detail))
    return findings


def _undefined(texts: Sequence[bytes]) -> list[list[tuple[str, int]]]:
    found: list[list[tuple[str, int]]] = [[] for _ in texts]
    if not texts:
        return found
    with tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder:
        for number, text in enumerate(texts):
            Path(folder, f"m{number}.py").write_bytes(text)
        files = [f"m{number}.py" for number in range(len(texts))]
        report = process.run([find_ruff_bin(), *_RUFF, *files], env={}, cwd=Path(folder))
    for item in json.loads(decode(report)):
        if (item["code"] or "").startswith("F") and (name := re.search("`(.+?)`", item["message"])):
            found[int(Path(item["filename"]).stem[1:])].append((name[1], item["location"]["row"]))
    return found
