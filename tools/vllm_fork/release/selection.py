"""Choose the wheels of a release, and check that each is fit for it."""

import platform
from collections.abc import Sequence
from pathlib import Path

from vllm_fork import console, storage
from vllm_fork.build import official, version, wheel, wheel_info
from vllm_fork.build.wheel_info import BuiltWheel
from vllm_fork.errors import CheckFailed, ForkError
from vllm_fork.patchset.fork import Fork, Patchset
from vllm_fork.release import preconditions, wheel_list
from vllm_fork.release.contents import Member
from vllm_fork.variants import derive


def choose(fork: Fork, patchset: Patchset, paths: Sequence[Path], build: bool) -> list[Member]:
    """Return the wheels at `paths`, or else the listed ones, or else the default wheel.

    At least one has passed the gate, and such a one comes first.
    """
    if paths:
        # A package's wheel comes with the vLLM that requires it, so `dist/*.whl` may name both.
        named = [p for p in paths if not version.is_of_package(p.name, patchset.config.label)]
        members = [_given(fork, path) for path in named or paths]
    elif listed := wheel_list.load(fork):
        members = [_listed(fork, name, entry, build) for name, entry in listed.items()]
    else:
        members = [_default(fork, patchset, build)]
    members = _without_repeats(members)
    members.sort(key=lambda member: (not member.verdicts, member.wheel.variant is not None))
    main, *others = members
    if not main.verdicts:
        raise preconditions.not_gated(main.wheel, main.sha256)
    for member in others:
        if not member.verdicts:
            console.warn(f"{member.wheel.path.name} has not passed the gate. The notes say so.")
    return members


def _member(fork: Fork, patchset: Patchset, built: BuiltWheel, needs_gate: bool) -> Member:
    sha256 = storage.sha256_of(built.path)
    verdicts = preconditions.passing_verdicts(fork, built, sha256)
    if needs_gate and not verdicts:
        raise preconditions.not_gated(built, sha256)
    base = None
    if built.mode == version.SPLICE:
        architecture = official.architecture_of(built.path.name) or platform.machine()
        base = official.base_artifact(patchset.config, architecture)
    packages = {path: storage.sha256_of(path) for path in built.checked_paths()[1:]}
    return Member(built, sha256, verdicts, base, packages)


def _given(fork: Fork, path: Path) -> Member:
    built = wheel_info.read(path)
    patchset = derive.load_for_wheel(fork, built)
    built.require_from(patchset)
    return _member(fork, patchset, built, needs_gate=False)


def _default(fork: Fork, patchset: Patchset, build: bool) -> Member:
    if built := _find_or_build(fork, patchset, platform.machine(), build):
        return _member(fork, patchset, built, needs_gate=True)
    raise CheckFailed(
        "dist/ has no wheel of this patchset, and so none with a verdict.", "Run `vllm-fork gate`."
    )


def _listed(fork: Fork, name: str, listed: wheel_list.ListedWheel, build: bool) -> Member:
    patchset = derive.load(fork, listed.request(fork))
    if built := _find_or_build(fork, patchset, listed.architecture, build):
        return _member(fork, patchset, built, needs_gate=listed.gate)
    remedy = "Pass --build."
    if listed.gate:
        command = f"vllm-fork gate {listed.options}".strip()
        remedy = f"Run `{command}` on {listed.architecture}. If you have its verdict, pass --build."
    raise CheckFailed(f"dist/ lacks `wheels.{name}` of patchset/{wheel_list.FILE}.", remedy)


def _find_or_build(
    fork: Fork, patchset: Patchset, architecture: str, build: bool
) -> BuiltWheel | None:
    built = wheel_info.current(patchset, fork.dist, architecture)
    if build and not built:
        return wheel_info.read(wheel.build(patchset, fork.dist, architecture))
    return built


def _without_repeats(members: list[Member]) -> list[Member]:
    """Return one of each wheel. Of two copies, the one with more verdicts beside it stays."""
    by_name: dict[str, Member] = {}
    for member in members:
        first = by_name.setdefault(member.wheel.path.name, member)
        if first.sha256 != member.sha256:
            raise ForkError(
                f"{first.wheel.path} and {member.wheel.path} have one name, but differ.",
                "Give only one of them.",
            )
        if len(member.verdicts) > len(first.verdicts):
            by_name[member.wheel.path.name] = member
    return list(by_name.values())
