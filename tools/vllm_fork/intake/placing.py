"""Choose the tree to which incoming patches are applied, or explain why there is none."""

from collections.abc import Callable
from dataclasses import replace

from vllm_fork import console
from vllm_fork.build import official
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import is_inside_tree
from vllm_fork.git import Repository
from vllm_fork.intake import base_search, exclusions, foreign_paths
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.applying import Applier
from vllm_fork.intake.base_search import AUTO
from vllm_fork.intake.foreign_paths import NoSuchFile
from vllm_fork.intake.sources import MERGES_SUBJECT
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.series import stack
from vllm_fork.series.stack import DoesNotApply
from vllm_fork.sync import resolve_pin, store


def place(fork: Fork, pin: Pin, applier: Applier, base: str | Pin | None) -> AppliedPatches:
    """Apply patches to `base`, which is by default the pin with or without its series."""
    source = pin
    if isinstance(base, Pin):
        source = base
    elif base not in (None, AUTO):
        source = resolve_pin.resolve(fork.root, pin, base)
    with store.ensure(source).open_reader() as repository:
        starts = [source.commit]
        if source == pin and (current := fork.series(pin.name)).patches:
            tip = stack.apply(repository, pin, current).tip
            starts.insert(0 if _names_blobs_of(repository, tip, pin, applier) else 1, tip)
        applied: AppliedPatches | None
        try:
            applied = applier.apply(repository, source, starts)
        except DoesNotApply as failure:
            refusal = _explain(failure, repository, source, starts, applier, base == AUTO)
            if base != AUTO:
                raise refusal from None
            applied = None
    if base == AUTO:
        applied = base_search.for_patches(fork.root, pin, applier, applied)
        if applied is None:
            cause = f"None of the releases that were tried takes every patch. {refusal.cause}"
            raise ForkError(cause, refusal.remedy)
        how = "best, though not line for line" if applied.discrepancies else "exactly"
        console.say(f"The base is {applied.pin}, which fits {how}.")
    assert applied is not None
    if folded := applied.folded:
        console.warn(
            f'these commits fit only as part of "{MERGES_SUBJECT}":{itemize(folded, len(folded))}'
        )
    return applied


def _names_blobs_of(repository: Repository, tip: str, pin: Pin, applier: Applier) -> bool:
    """Whether the `index` lines show that the patches were made on our patched files."""
    patched = [change.new.id for change in repository.changes(pin.commit, tip) if change.new]
    named = {
        file.blobs[0]
        for incoming in applier.incoming
        for file in incoming.patch.files
        if file.blobs
    }
    return any(blob.startswith(prefix) for blob in patched for prefix in named)


def _explain(
    failure: ForkError,
    repository: Repository,
    pin: Pin,
    starts: list[str],
    applier: Applier,
    is_searching: bool,
) -> ForkError:
    """Return the refusal, with each option that has been found to get past it."""

    def fits(other: Applier) -> bool:
        try:
            return bool(other.apply(repository, pin, starts).patches)
        except ForkError:
            return False

    tree = Tree.of(repository, pin.commit, pin)
    missing = failure.candidates if isinstance(failure, NoSuchFile) else []
    is_foreign = bool(missing) and _is_of_another_package(tree, missing[0])
    if not is_foreign and (path := _only_in_the_wheel(pin, missing)):
        return ForkError(
            f"The patch changes {path}, which the wheel has but the source lacks: upstream's build "
            "generates it, or fetches it from another repository.",
            "A series can change only what is in the source. To take the rest, add "
            f"{exclusions.as_options([path])}.",
        )
    if failure.remedy:
        remedies = [failure.remedy]
    elif is_foreign:
        remedies = [
            f"{pin} has no folder {missing[0].partition('/')[0]}, so that seems to be a file of "
            "another package. Name it with --package if vLLM requires it, or with --series if it "
            "is vendored."
        ]
    elif is_searching:
        remedies = ["If it was written for a commit or a distant release, name that with --base."]
    elif pin.is_package:
        remedies = [f"If it is for another release, use --package {pin.name} --base VERSION."]
    else:
        remedies = ["If it was written for another release, use --base VERSION or --base auto."]
    paths = [
        p
        for incoming in applier.incoming
        for p in foreign_paths.likeliest_paths(incoming.patch, tree)
    ]
    unshipped = exclusions.unshipped_globs(pin, paths)
    foreign = _absent_folders(tree, paths)
    if globs := _enough_to_exclude(applier, unshipped, fits):
        options = exclusions.as_options(globs)
        remedies.insert(0, f"Only files that do not ship are at fault: it applies with {options}.")
    elif foreign and (globs := _enough_to_exclude(applier, sorted({*unshipped, *foreign}), fits)):
        options = exclusions.as_options(globs)
        remedies.append(f"If it also patches another package, the rest applies with {options}.")
    elif not (applier.fuzzy or failure.remedy) and fits(replace(applier, fuzzy=True)):
        remedies.append("`patch` would take it, and so does --fuzzy, which reports each guess.")
    return ForkError(failure.cause, "\n".join(remedies))


def _is_of_another_package(tree: Tree, path: str) -> bool:
    return bool(_absent_folders(tree, [path])) and f"/{tree.package}/" not in path


def _absent_folders(tree: Tree, paths: list[str]) -> list[str]:
    """Return a glob for each top folder that the project lacks, as in a diff of site-packages."""
    folders = {path.partition("/")[0] for path in paths if "/" in path and is_inside_tree(path)}
    return [f"{folder}/*" for folder in sorted(folders) if not tree.has_here_or_in_package(folder)]


def _enough_to_exclude(
    applier: Applier, globs: list[str], fits: Callable[[Applier], bool]
) -> list[str]:
    """Return the fewest of the globs with which the patches fit, or none if all are too few."""
    if not (globs and fits(replace(applier, exclude=[*applier.exclude, *globs]))):
        return []
    for glob in list(globs):
        fewer = [other for other in globs if other != glob]
        if fewer and fits(replace(applier, exclude=[*applier.exclude, *fewer])):
            globs = fewer
    return globs


def _only_in_the_wheel(pin: Pin, paths: list[str]) -> str | None:
    if pin.name != VLLM:
        return None
    if official.VERSION_MODULE in paths:
        return official.VERSION_MODULE
    if pin.version and pin.wheels and any(path.startswith(f"{VLLM}/") for path in paths):
        with official.open_wheel(official.resolve_artifact(pin, next(iter(pin.wheels)))) as wheel:
            return next((path for path in paths if path in wheel.members), None)
    return None
