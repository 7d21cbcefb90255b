"""Build our wheel: the official one, with the patchset's files spliced in."""

import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm_fork import console, git
from vllm_fork.build import (
    dist,
    dist_info,
    imports,
    manifest,
    official,
    provenance,
    splice,
    spliceability,
    strays,
    vendoring,
    version,
)
from vllm_fork.build.installer.metadata import stamp
from vllm_fork.build.official import VERSION_MODULE, OfficialWheel
from vllm_fork.build.splice import Splice
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import File
from vllm_fork.git import Change
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Patchset
from vllm_fork.series import compile_check, stack
from vllm_fork.series.stack import Stack
from vllm_fork.sync import store


def build(patchset: Patchset, folder: Path, architecture: str, keep_others: bool = False) -> Path:
    """Splice the wheel into `folder`, and return its path."""
    with prepare(patchset, architecture) as splices:
        return write(patchset, splices, folder, keep_others)


@contextmanager
def prepare(patchset: Patchset, architecture: str) -> Iterator[list[Splice]]:
    """Apply and check the patchset, and yield what each wheel would hold. vLLM's is the first."""
    pins = patchset.config.pins
    wanted = official.base_artifact(patchset.config, architecture)
    with ExitStack() as resources:
        stacks = {}
        for name, pin in pins.items():
            repository = resources.enter_context(store.ensure(pin).open_reader())
            stacks[name] = stack.squash(repository, pin, patchset.series[name])
        vllm, base = stacks[VLLM], resources.enter_context(official.open_wheel(wanted))
        provenance.verify(base, vllm.repository, vllm.pin)
        if refusals := spliceability.refusals(vllm, vllm.changes, base):
            raise spliceability.refusal(vllm, refusals)
        check_sources(patchset, stacks)
        others = resources.enter_context(_prepare_packages(patchset, stacks, architecture))
        yield [Assembly(patchset, stacks, base).assemble(version.SPLICE, others), *others]


def _prepare_packages(
    patchset: Patchset, stacks: dict[str, Stack], architecture: str
) -> AbstractContextManager[list[Splice]]:
    if not patchset.patched_packages:
        return nullcontext([])
    from vllm_fork.build import packages  # Slow to import.

    return packages.prepare(patchset, stacks, architecture)


def write(
    patchset: Patchset, splices: Sequence[Splice], folder: Path, keep_others: bool = False
) -> Path:
    """Write what `prepare` yielded into `folder`, and return the path of vLLM's wheel."""

    def write_draft(wheel: Splice, draft: Path) -> None:
        console.say(f"Splicing {console.count(len(wheel.new), 'file')} into {wheel.base.path.name}")
        splice.write(draft, wheel.base.archive, wheel.keep, wheel.new)

    writers = {folder / wheel.file_name: partial(write_draft, wheel) for wheel in splices}
    dist.publish(writers, patchset, keep_others)
    return folder / splices[0].file_name


def apply(patchset: Patchset) -> dict[str, Stack]:
    """Apply each series to its pin, and return the results by name."""
    pins = patchset.config.pins
    return {n: stack.apply(store.ensure(p), p, patchset.series[n]) for n, p in pins.items()}


def check_sources(patchset: Patchset, stacks: dict[str, Stack]) -> None:
    """Refuse Python that does not compile, and warn of new files that will not ship."""
    sources = compile_check.overlay_sources(patchset.overlay)
    for applied in stacks.values():
        strays.warn_of_unshipped(applied.repository, applied.pin, applied.changes)
        sources += compile_check.changed_sources(
            applied.repository, applied.pin.commit, applied.tip, applied.blame
        )
    compile_check.require_compiling(
        sources,
        patchset.config.pins[VLLM],
        "No wheel was built. Mend a patch in `vllm-fork edit`, and the overlay in place.",
    )


@dataclass(frozen=True)
class Assembly:
    """The parts of a wheel that is ready to be written."""

    patchset: Patchset
    stacks: dict[str, Stack]
    base: OfficialWheel
    """Or one that upstream's build made here, which has no checksum, and has the series in it."""
    keep_others: bool = False
    """Whether older wheels stay in the folder."""

    def write(
        self,
        folder: Path,
        mode: str,
        compiled: Mapping[str, File | None] | None = None,
        tags: str = "",
    ) -> Path:
        """Write the wheel into `folder`, and return its path. A None in `compiled` is left out."""
        with _prepare_packages(self.patchset, self.stacks, platform.machine()) as others:
            vllm = self.assemble(mode, others, compiled, tags)
            return write(self.patchset, [vllm, *others], folder, self.keep_others)

    def assemble(
        self,
        mode: str,
        others: Sequence[Splice],
        compiled: Mapping[str, File | None] | None = None,
        tags: str = "",
    ) -> Splice:
        """Return vLLM's wheel, which requires the `others`."""
        base = self.base
        wheel_version = version.of(self.patchset, base.version, mode, base.sha256)
        keep, new = self._contents(wheel_version, mode, compiled or {}, others)
        return Splice(VLLM, wheel_version, tags or base.tags, base, keep, new)

    def _contents(
        self,
        wheel_version: str,
        mode: str,
        compiled: Mapping[str, File | None],
        others: Sequence[Splice],
    ) -> tuple[set[str], dict[str, File]]:
        """The base's members that stay, and the members that we write, in their order."""
        patchset, base, vllm = self.patchset, self.base, self.stacks[VLLM]
        changes = vllm.changes if base.sha256 else []
        changed = [change.path for change in changes]
        replaced = {*changed, *compiled, VERSION_MODULE}
        keep = {n for n in base.members.keys() - replaced if not n.startswith(f"{base.dist_info}/")}

        rebuilt = {path: file for path, file in compiled.items() if file is not None}
        sources = {
            "the vllm series": _patched_files(vllm, changes, base) | rebuilt,
            "the overlay": patchset.overlay,
            "the build": {VERSION_MODULE: File(_stamp(base.read(VERSION_MODULE), wheel_version))},
        }
        licenses = {manifest.NOTICE: manifest.notice(patchset, wheel_version)}
        for name, other in self.stacks.items():
            if other.pin.vendor:
                sources[f"the copy of {name}"] = vendoring.files(other)
                licenses |= vendoring.licenses(other)
        new = _merge(keep, sources)
        strays.warn_of_leftovers(new.keys() | (keep & {change.path for change in vllm.changes}))

        info = f"{VLLM}-{wheel_version}.dist-info"
        metadata = dist_info.rewrite(base, vllm, changed, wheel_version, licenses, new)
        if others:
            from vllm_fork.build import packages

            metadata["METADATA"] = packages.require_exactly(metadata["METADATA"], others)
        written = sources["the vllm series"] | patchset.overlay
        imports.warn_of_unrequired(written, {*keep, *new}, metadata["METADATA"], vllm)
        stamps = None
        if base.sha256:
            stamps = provenance.differing_stamps(base, vllm.repository, vllm.pin)
        metadata[manifest.MANIFEST] = manifest.manifest(
            patchset, wheel_version, mode, base, stamps, others
        )
        new |= {f"{info}/{name}": File(content) for name, content in sorted(metadata.items())}
        return keep, splice.with_record(base, keep, new, info)


def _patched_files(vllm: Stack, changes: list[Change], base: OfficialWheel) -> dict[str, File]:
    written = [(c, c.new) for c in changes if c.new and spliceability.is_shipped(c.path)]
    contents = vllm.repository.blobs(entry.id for _, entry in written)
    files = {}
    for (change, entry), content in zip(written, contents, strict=True):
        # A few files are executable in the source only, so the wheel's mode is the one to keep.
        same_mode = change.old is not None and change.old.mode == entry.mode
        executable = base.is_executable(change.path) if same_mode else entry.mode == git.EXECUTABLE
        files[change.path] = File(content, executable)
    return files


def _stamp(module: bytes, wheel_version: str) -> bytes:
    stamped = stamp(module, wheel_version)
    if stamped is None:
        raise ForkError(f"The official wheel's {VERSION_MODULE} does not set __version__.")
    return stamped


def _merge(keep: set[str], sources: dict[str, dict[str, File]]) -> dict[str, File]:
    owners = dict.fromkeys(keep, "the official wheel")
    merged, problems = {}, []
    for source, files in sources.items():
        for path, file in files.items():
            if path in owners:
                problems.append(f"{path} comes from both {owners[path]} and {source}")
            elif not path.isprintable() or "\\" in path or re.match(r"[^/]*\.dist-info/", path):
                problems.append(f"{path} in {source} is not a name that a wheel can hold")
            owners[path], merged[path] = source, file
    folders = {path[: at.start()] for path in owners for at in re.finditer("/", path)}
    problems += [f"{path} is both a file and a folder" for path in sorted(folders & owners.keys())]
    if problems:
        raise ForkError(
            f"The wheel cannot hold all of its files:{itemize(problems)}",
            "Rename the file. To change one of upstream's, write a patch with `vllm-fork edit`.",
        )
    return dict(sorted(merged.items()))
