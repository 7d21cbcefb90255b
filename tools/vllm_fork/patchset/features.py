"""Choose among the features of `fork.toml`, and find what the choice leaves out.

What no feature names is in every wheel. What several name is in a wheel that has any of them.
"""

import difflib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vllm_fork import console
from vllm_fork.errors import ForkError, itemize
from vllm_fork.patchset.config import VLLM, Config, Feature
from vllm_fork.patchset.fork import CONFIG, Patchset
from vllm_fork.patchset.variant import NO_FEATURE


@dataclass(frozen=True)
class FeatureChoice:
    """The features of a fork, and those that a wheel has."""

    features: dict[str, Feature]
    chosen: Collection[str] | None
    """None stands for all."""

    def has_patch(self, series: str, name: str) -> bool:
        return self._has(lambda f: any(names_patch(entry, series, name) for entry in f.patches))

    def has_overlay_file(self, path: str) -> bool:
        return self._has(lambda f: any(_names_file(entry, path) for entry in f.overlay))

    def has_pin(self, name: str) -> bool:
        return self._has(lambda f: name in f.pins)

    @property
    def absent_tests(self) -> dict[str, str]:
        """Each test that needs a feature which is left out, with that feature."""
        return {
            entry: name
            for name, feature in self.features.items()
            if self.chosen is not None and name not in self.chosen
            for entry in feature.tests
        }

    def _has(self, is_named_by: Callable[[Feature], bool]) -> bool:
        if self.chosen is None:
            return True
        owners = [name for name, feature in self.features.items() if is_named_by(feature)]
        return not owners or any(name in self.chosen for name in owners)


def names_patch(entry: str, series: str, name: str) -> bool:
    """Return whether an entry of a feature's `patches` names this patch."""
    folder, _, pattern = entry.rpartition("/")
    return (folder or VLLM) == series and (name == pattern or fnmatchcase(name, pattern))


def of_patch(config: Config, series: str, name: str) -> list[str]:
    """Return the features that name a patch."""
    return [
        title
        for title, feature in config.features.items()
        if any(names_patch(entry, series, name) for entry in feature.patches)
    ]


def choose(patchset: Patchset, only: Sequence[str], without: Sequence[str]) -> list[str] | None:
    """Return the features that `--only` and `--without` leave in, or None if that is all."""
    if not (only or without):
        return None
    config = patchset.config
    wanted = [name for name in only if name != NO_FEATURE]
    for name in (*wanted, *without):
        _require_known(config, name)
    _check_entries(patchset)
    if both := [name for name in wanted if name in without]:
        raise ForkError(f"Both --only and --without name {', '.join(both)}.")
    chosen = wanted if only else [name for name in config.features if name not in without]
    for name in chosen:  # The list grows by what each needs.
        for needed in config.features[name].needs:
            if needed in without:
                raise ForkError(
                    f"The feature {name} needs {needed}.", f"Keep {needed}, or leave out both."
                )
            if needed not in chosen:
                chosen.append(needed)
    return None if set(chosen) == config.features.keys() else sorted(set(chosen))


def _require_known(config: Config, name: str) -> None:
    if name in config.features:
        return
    close = difflib.get_close_matches(name, config.features, n=1)
    cause = f"There is no feature {name!r}" + (f"; did you mean {close[0]}?" if close else ".")
    if config.features:
        raise ForkError(cause, f"This fork has: {', '.join(config.features)}.")
    raise ForkError(cause, f"This fork has none. Name its parts under [features] in {CONFIG}.")


def _check_entries(patchset: Patchset) -> None:
    """A misspelt entry would leave its patch or file in every wheel."""
    patches = [
        (series.name, patch.name)
        for series in patchset.series.values()
        for patch in (*series.patches, *(record.patch for record in series.parked))
    ]
    idle: list[str] = []
    for name, feature in patchset.config.features.items():
        for entry in feature.patches:
            if not any(names_patch(entry, *patch) for patch in patches):
                idle.append(f"{entry} in `features.{name}.patches`")
        for entry in feature.overlay:
            if not any(_names_file(entry, path) for path in patchset.overlay):
                idle.append(f"{entry} in `features.{name}.overlay`")
    if missing := [entry for entry in idle if "*" not in entry]:
        raise ForkError(
            f"patchset/{CONFIG} names what the patchset does not have:{itemize(missing)}",
            "Correct those entries, or remove them.",
        )
    if idle:
        console.warn(f"these patterns in patchset/{CONFIG} match nothing:{itemize(idle)}")


def _names_file(entry: str, path: str) -> bool:
    entry = entry.rstrip("/")
    return fnmatchcase(path, entry) or fnmatchcase(path, f"{entry}/*")
