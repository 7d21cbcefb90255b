"""Splice the wheel of each other package that has patches, and have vLLM's require it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from vllm_fork import console, git
from vllm_fork.build import flashinfer, manifest, official, required, splice, version
from vllm_fork.build.installer import metadata
from vllm_fork.build.official import OfficialWheel
from vllm_fork.build.splice import Splice
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import File
from vllm_fork.git import Change
from vllm_fork.patchset.fork import Patchset
from vllm_fork.series.stack import Stack
from vllm_fork.sync.archive import is_compiled
from vllm_fork.text import decode, encode

_NATIVE_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|h|hh|hpp|cu|cuh|inl|inc|pyx|pxd|rs)")


@contextmanager
def prepare(
    patchset: Patchset, stacks: Mapping[str, Stack], architecture: str
) -> Iterator[list[Splice]]:
    """Yield what the wheel of each patched package would hold."""
    with ExitStack() as resources:
        splices = []
        for pin in patchset.patched_packages:
            artifact = official.resolve_artifact(pin, architecture)
            base = resources.enter_context(official.open_wheel(artifact))
            splices.append(_assemble(patchset, stacks[pin.name], base))
        yield splices


def require_exactly(vllm_metadata: bytes, splices: Sequence[Splice]) -> bytes:
    """Return vLLM's `METADATA`, in which each of these wheels is the only one that will do."""
    requirements = required.by_name(metadata.requirements(vllm_metadata))
    for package in splices:
        name, release = package.name, package.base.version
        if name not in requirements:
            raise ForkError(
                f"patchset/{name} has patches, but this vLLM does not require {name}.",
                "Drop or park them, leave out their feature, or add the requirement in a patch to "
                "requirements/common.txt.",
            )
        if not required.allows(requirements[name], release):
            raise ForkError(
                f"patchset/{name} is on {release}, but vLLM requires "
                f"{name}{requirements[name].specifier}.",
                f"Move it with `vllm-fork rebase --series {name}`.",
            )
    versions = {package.name: package.version for package in splices}

    def narrow(line: re.Match[str]) -> str:
        requirement = Requirement(line[1])
        ours = versions.get(canonicalize_name(requirement.name))
        if ours is None or not required.applies(requirement):
            return line[0]
        requirement.specifier, requirement.url = SpecifierSet(f"=={ours}"), None
        return f"Requires-Dist: {requirement}"

    head, gap, description = decode(vllm_metadata).partition("\n\n")
    return encode(re.sub(r"(?m)^Requires-Dist: *(.*)", narrow, head) + gap + description)


def _assemble(patchset: Patchset, stack: Stack, base: OfficialWheel) -> Splice:
    pin = stack.pin
    tops = {path.partition("/")[0] for path in stack.repository.entries(pin.commit)}
    changes = [change for change in stack.changes if change.path.partition("/")[0] in tops]
    if problems := [
        f"{change.path} (in {stack.blame(change.path)}) {reason}"
        for change in changes
        if (reason := _obstacle(change, stack, base))
    ]:
        raise ForkError(
            f"{base.path.name} cannot be spliced to match this series:{itemize(problems)}",
            f"Drop or park those patches. Such a change needs a build of {pin.name} itself.",
        )
    wheel_version = version.of_package(patchset, pin.name)
    new = {
        change.path: File(stack.repository.content(change.new), change.new.mode == git.EXECUTABLE)
        for change in changes
        if change.new
    }
    if pin.name == flashinfer.NAME and flashinfer.changes_kernels(stack):
        console.say("FlashInfer's kernels are patched, so its wheel will ignore prebuilt ones.")
        new[flashinfer.SETTINGS] = File(flashinfer.compiling_afresh(stack, wheel_version))
    keep = base.members.keys() - new.keys() - {change.path for change in changes}
    old_stem = base.dist_info.removesuffix(".dist-info")
    stem = f"{pin.name.replace('-', '_')}-{wheel_version}"
    for path in sorted(keep):
        top, _, rest = path.partition("/")
        if top in (base.dist_info, f"{old_stem}.data"):  # Both are named after the version.
            keep.remove(path)
            if not (top == base.dist_info and rest.startswith("RECORD")):
                renamed = stem + path.removeprefix(old_stem)
                new[renamed] = File(base.read(path), base.is_executable(path))
    info = f"{stem}.dist-info"
    stock = new[f"{info}/METADATA"].content
    line = f"Version: {wheel_version}".encode()
    new[f"{info}/METADATA"] = File(re.sub(rb"(?m)^Version: [^\r\n]*", line, stock, count=1))
    new[f"{info}/{manifest.MANIFEST}"] = File(manifest.of_package(stack, wheel_version, base))
    files = splice.with_record(base, keep, dict(sorted(new.items())), info)
    return Splice(pin.name, wheel_version, base.tags, base, keep, files)


def _obstacle(change: Change, stack: Stack, base: OfficialWheel) -> str | None:
    path = change.path
    if change.new and change.new.mode not in (git.FILE, git.EXECUTABLE):
        return "is a link, which a wheel cannot hold"
    if is_compiled(path):
        return "is compiled"
    if _NATIVE_SOURCE.fullmatch(path) and any(map(is_compiled, base.members)):
        return "may be an input of the wheel's compiled files"
    stock = base.read(path) if path in base.members else None
    if stock != stack.repository.read(stack.pin.commit, path):
        return "is not the same in the wheels of all architectures"
    return None
