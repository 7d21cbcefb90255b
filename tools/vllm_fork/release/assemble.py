"""`release`: a folder with all that users download, and the index that leads to it."""

import platform
import shutil
from pathlib import Path

from vllm_fork import process, storage
from vllm_fork.build import dist, wheel_info
from vllm_fork.errors import CheckFailed, ForkError
from vllm_fork.gate import reports
from vllm_fork.patchset.fork import Fork, Patchset
from vllm_fork.release import history, notes, preconditions, simple_index
from vllm_fork.release.github import GitHub
from vllm_fork.text import encode


def release(
    fork: Fork,
    patchset: Patchset,
    path: Path | None,
    *,
    out: Path,
    base_url: str | None,
    tag: str | None,
    on_github: bool,
) -> Path:
    """Write the release's folder and the index, if the wheel is fit. Return the folder."""
    _, commit = preconditions.require_committed(fork, patchset)
    wheel = (
        wheel_info.read(path)
        if path
        else wheel_info.current(patchset, fork.dist, platform.machine())
    )
    if wheel is None:
        raise CheckFailed(
            "dist/ has no wheel of this patchset, and so none with a verdict.",
            "Run `vllm-fork gate`.",
        )
    wheel.require_from(patchset)
    verdicts, number = preconditions.require_passing_verdicts(fork, wheel), patchset.config.number
    elsewhere = history.from_tags(fork, but_at=commit)
    if on_github:
        github = GitHub(fork.root)
        elsewhere += history.from_github(fork, github)
        base_url = base_url or f"{github.url()}/releases/download"

    files = {
        dist.CONSTRAINTS: dist.constraint(wheel.version),
        "NOTES.md": notes.render(patchset, wheel, commit, verdicts),
    }
    for verdict in verdicts:
        kind = "gpu" if verdict.hardware.gpus else "cpu"
        files[f"gate-{kind}.md"] = reports.summary(verdict)
        files[f"gate-{kind}.json"] = verdict.to_json() + "\n"
    folder = out / history.tag(fork, number)
    with storage.locked(out), process.uninterrupted():
        here = history.from_folder(fork, out, base_url)
        preconditions.require_unused_number(fork, number, elsewhere + here, tag)
        with storage.staged(folder) as draft:
            for name, text in files.items():
                storage.write(draft / name, encode(text))
            shutil.copyfile(wheel.path, draft / wheel.path.name)
            sums = {file.name: storage.sha256_of(file) for file in sorted(draft.iterdir())}
            if sums[wheel.path.name] != verdicts[0].wheel.sha256:
                raise ForkError(f"{wheel.path} changed while it was being copied.")
            (draft / history.CHECKSUMS).write_text("".join(f"{s}  {n}\n" for n, s in sums.items()))
            # The index comes first: if the folder never appears, the next run writes it anew.
            url = history.address(base_url, folder.name, wheel.path.name)
            ours = history.ReleasedWheel(wheel.path.name, url, sums[wheel.path.name])
            simple_index.write(
                out / "simple", [*here, *elsewhere, history.Release(number, "", (ours,))]
            )
    return folder
