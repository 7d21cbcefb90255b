"""What must hold before a wheel is released."""

from vllm_fork.build.wheel_info import BuiltWheel
from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.filetree import read_folder
from vllm_fork.gate import settings, verdict
from vllm_fork.gate.verdict import Verdict
from vllm_fork.git import Repository
from vllm_fork.patchset.fork import CONFIG, GATE, RESOLUTIONS, Fork, Patchset
from vllm_fork.release import history, wheel_list
from vllm_fork.release.history import Release
from vllm_fork.series.workspace import Workspace


def require_committed(fork: Fork, patchset: Patchset) -> tuple[Repository, str]:
    """Raise unless the patchset is committed. Return the repository and its commit.

    Bytes are compared, so that no ignored file hides.
    """
    fork.require_no_rebase()
    repository = fork.repository
    if not repository or not (head := repository.resolve("HEAD")):
        raise CheckFailed("The patchset is not committed.", "Commit the fork with git first.")
    entries = {
        path.removeprefix(fork.in_repository("")): entry
        for path, entry in repository.entries(head, fork.in_repository("patchset")).items()
    }
    if not entries:
        raise CheckFailed("The patchset is not committed.", "Commit the fork with git first.")
    stored = dict(zip(entries, repository.blobs(e.id for e in entries.values()), strict=True))
    resolutions = (f"{RESOLUTIONS}/{name}" for name in read_folder(fork.patchset / RESOLUTIONS))
    used = (*patchset.files, GATE, wheel_list.FILE, *resolutions)
    dirty = []
    for path in sorted({*stored, *(f"patchset/{name}" for name in used)}):
        file = fork.root / path
        content = file.read_bytes() if file.is_file() else None
        if content != stored.get(path):
            dirty.append(path)
    for name in patchset.series:
        if (opened := Workspace.find(fork, name)) and (work := opened.unexported()):
            dirty.append(f"{opened}, which has {work}")
    if dirty:
        raise CheckFailed(
            f"The patchset is dirty. These differ from its last commit:{itemize(dirty)}",
            "Export and commit them, or put them aside.",
        )
    return repository, head


def passing_verdicts(fork: Fork, wheel: BuiltWheel, sha256: str) -> list[Verdict]:
    """Return a wheel's verdicts from the whole gate. Raise if any has failed or is outdated."""
    verdicts = verdict.read_all(wheel.path.parent, sha256)
    for run in verdicts:
        where = "with a GPU" if run.hardware.gpus else "on the CPU testbed"
        if not run.passed:
            raise CheckFailed(f"{wheel.path.name} failed the gate {where}.", "Fix that first.")
        if not run.partial and run.settings != settings.load(fork.patchset).digest:
            raise CheckFailed(
                f"patchset/{GATE} has changed since the gate ran {where}.",
                f"Run `vllm-fork gate {wheel.path}`.",
            )
    return [run for run in verdicts if not run.partial]


def not_gated(wheel: BuiltWheel, sha256: str) -> CheckFailed:
    """Return the refusal of a wheel that needs a verdict from the whole gate, and has none."""
    cause = f"{wheel.path.name} has no verdict from the gate."
    if verdicts := verdict.read_all(wheel.path.parent, sha256):
        cause = (
            f"{wheel.path.name} has only a verdict from `gate {' '.join(verdicts[0].partial)}`, "
            "and a release needs the whole gate."
        )
    return CheckFailed(cause, f"Run `vllm-fork gate {wheel.path}`.")


def require_matching_tag(fork: Fork, number: int, tag: str | None) -> None:
    """Raise if `tag` is given, and is not that of this release number."""
    if tag not in (None, history.tag(fork, number)):
        raise ForkError(
            f"The tag is {tag}, but this fork's {CONFIG} has release number {number}.",
            f"Tag that commit {history.tag(fork, number)}, or change the number.",
        )


def require_unused_number(number: int, earlier: list[Release]) -> None:
    """Raise if this release number or a higher one is used."""
    if spent := [release for release in earlier if release.number >= number]:
        last = max(spent, key=lambda release: release.number)
        raise CheckFailed(
            f"Release number {number} is already used: there is {last.found_in}.",
            f"Set `number = {last.number + 1}` in patchset/{CONFIG}, commit, and gate that wheel.",
        )
