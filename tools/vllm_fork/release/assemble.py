"""`release`: a folder with all that users download, and the index that leads to it."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_fork import console, process, storage
from vllm_fork.build import delta, dist
from vllm_fork.errors import ForkError
from vllm_fork.gate import reports
from vllm_fork.patchset.fork import Fork
from vllm_fork.release import history, notes, preconditions, selection, simple_index
from vllm_fork.release.contents import RECORD, Contents
from vllm_fork.release.github import GitHub
from vllm_fork.text import encode


@dataclass(frozen=True)
class ReleaseOptions:
    out: Path
    base_url: str | None
    tag: str | None
    on_github: bool
    build: bool


def release(fork: Fork, paths: Sequence[Path], options: ReleaseOptions) -> Path:
    """Write the release's folder and the index, if the wheels are fit. Return the folder."""
    patchset = fork.load()
    _, commit = preconditions.require_committed(fork, patchset)
    github = GitHub.of(fork) if options.on_github else None
    members = selection.choose(fork, patchset, paths, options.build)
    number = patchset.config.number
    preconditions.require_matching_tag(fork, number, options.tag)
    contents = Contents(history.tag(fork, number), commit, patchset, members)

    earlier = history.from_tags(fork, but_at=commit)
    base_url, private_repository = options.base_url, None
    if github:
        if github.is_private:  # pip cannot download its files, so the index does not link there.
            private_repository = github.url
        elif not base_url:
            base_url = f"{github.url}/releases/download"
        earlier += history.from_github(fork, github, base_url)

    folder = options.out / contents.tag
    preconditions.require_unused_number(number, earlier)
    options.out.mkdir(parents=True, exist_ok=True)
    with storage.locked_folder(options.out), process.uninterrupted():
        here = history.from_folder(fork, options.out, base_url)
        preconditions.require_unused_number(number, here)
        with storage.staged(folder) as draft:
            _fill(draft, contents, private_repository)
            # The index comes first: if the folder never appears, the next run writes it anew.
            releases = [*here, *earlier, _for_the_index(contents, base_url)]
            simple_index.write(options.out / "simple", releases)
    return folder


def _for_the_index(contents: Contents, base_url: str | None) -> history.Release:
    wheels = []
    for member in contents.members:
        for path, sha256 in member.files.items():
            url = history.address(base_url, contents.tag, path.name)
            wheels.append(history.ReleasedWheel(path.name, url, sha256))
    return history.Release(contents.patchset.config.number, contents.tag, tuple(wheels))


def _fill(folder: Path, contents: Contents, private_repository: str | None) -> None:
    files = {"NOTES.md": notes.render(contents, private_repository), RECORD: contents.to_json()}
    for member in contents.members:
        files[contents.constraints_file(member)] = dist.constraint(member.wheel.version)
        for verdict in member.verdicts:
            stem = contents.verdict_stem(member, verdict)
            files[f"{stem}.md"] = reports.summary(verdict)
            files[f"{stem}.json"] = verdict.to_json() + "\n"
    for name, text in files.items():
        storage.write(folder / name, encode(text))
    for member in contents.members:
        for path, sha256 in member.files.items():
            if storage.sha256_of(shutil.copyfile(path, folder / path.name)) != sha256:
                raise ForkError(f"{path} changed while it was being copied.")
        copy = folder / member.wheel.path.name
        if member.base:
            delta.write_for(folder, replace(member.wheel, path=copy), member.base)
        else:
            console.say(f"{copy.name} goes alone. {delta.NONE_FROM_SOURCE}")
    sums = {file.name: storage.sha256_of(file) for file in sorted(folder.iterdir())}
    (folder / history.CHECKSUMS).write_text("".join(f"{s}  {n}\n" for n, s in sums.items()))
