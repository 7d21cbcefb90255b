"""Update the feature lists of `fork.toml` when patches are dropped, renamed or split."""

from collections.abc import Collection, Mapping

from vllm_fork.patchset import config, series
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.features import names_patch
from vllm_fork.patchset.fork import CONFIG, Fork
from vllm_fork.patchset.parked import SUFFIX
from vllm_fork.series.patch_files import FileUpdates


def with_features(
    fork: Fork, name: str, changes: FileUpdates, old_names: Mapping[str, str] | None = None
) -> FileUpdates:
    """Return the changes to a series, with those that `fork.toml` then needs.

    An entry goes when the last patch that it names does. A renamed patch keeps its features.
    """
    if name in fork.new_pins:
        return changes
    before, after = _patches(fork, name, {}), _patches(fork, name, changes)
    raw, edits = changes.get(CONFIG) or (fork.patchset / CONFIG).read_bytes(), {}
    for feature_name, feature in config.parse(raw, f"patchset/{CONFIG}").features.items():
        entries = [
            entry
            for entry in feature.patches
            if _names_any([entry], name, after) or not _names_any([entry], name, before)
        ]
        for new, old in (old_names or {}).items():
            if _names_any(feature.patches, name, [old]) and not _names_any(entries, name, [new]):
                entries.append(new if name == VLLM else f"{name}/{new}")
        if entries != list(feature.patches):
            edits[feature_name] = entries
    if not edits:
        return changes

    from vllm_fork.patchset import edit_config  # Slow to import.

    return changes | {CONFIG: edit_config.with_feature_patches(raw, edits)}


def features_of(fork: Fork, name: str, patch: str) -> list[str]:
    """Return the features that name a patch of a series."""
    features = fork.config().features.items()
    return [
        feature_name
        for feature_name, feature in features
        if _names_any(feature.patches, name, [patch])
    ]


def _patches(fork: Fork, name: str, changes: FileUpdates) -> set[str]:
    """The names of a series' patches after some changes, parked ones included."""
    folder = fork.patchset / name
    listing = changes.get(f"{name}/{series.LISTING}")
    if listing is None:
        listing = (folder / series.LISTING).read_bytes()
    records = {
        f"{name}/{patch_name}{SUFFIX}": b"" for patch_name in series.parked_in(folder)
    } | changes
    parked = (
        path.removeprefix(f"{name}/").removesuffix(SUFFIX)
        for path, content in records.items()
        if path.startswith(f"{name}/") and path.endswith(SUFFIX) and content is not None
    )
    return {*series.listed(listing), *parked}


def _names_any(entries: Collection[str], name: str, patches: Collection[str]) -> bool:
    return any(names_patch(entry, name, patch) for entry in entries for patch in patches)
