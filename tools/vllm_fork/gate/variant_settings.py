"""What `gate.toml`, which is written for the default wheel, means for a variant."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from vllm_fork import console
from vllm_fork.errors import itemize
from vllm_fork.gate import listed_tests, selection
from vllm_fork.gate.listed_tests import Key
from vllm_fork.gate.moved_tests import MovedTests
from vllm_fork.gate.settings import GateSettings, covers
from vllm_fork.patchset import toml_entries
from vllm_fork.patchset.config import VLLM, Feature
from vllm_fork.patchset.features import FeatureChoice
from vllm_fork.patchset.fork import CONFIG, GATE, Fork
from vllm_fork.patchset.variant import Variant
from vllm_fork.series.stack import Stack
from vllm_fork.sync import store


def adapt(settings: GateSettings, fork: Fork, variant: Variant, applied: Stack) -> GateSettings:
    """Return the settings as the variant's release spells them, without absent features' tests.

    What no longer runs is listed as excluded, so that the verdict names it.
    """
    features = fork.config().features
    if variant.vllm:
        settings, features = _on_release(settings, features, fork, applied)
    upstream = selection.read_tests(applied, applied.pin.commit)
    own = [path for entry in settings.own for path in selection.own_tests(fork.root, entry)]
    excluded, differences = {}, dict(settings.differences)
    absent = FeatureChoice(features, variant.features).absent_tests
    for entry, feature in absent.items():
        if entry in settings.differences:  # Without the feature, it has to pass.
            differences.pop(entry)
            continue
        for test in selection.matching(entry, [*upstream, *own]) or [entry]:
            excluded[test] = f"It needs the feature {feature}, which this wheel lacks."
    differences = {
        entry: reason
        for entry, reason in differences.items()
        if not any(covers(test, entry) for test in excluded)
    }

    def still_running(entries: tuple[str, ...]) -> tuple[str, ...]:
        files = {entry: selection.matching(entry, upstream) or [entry] for entry in entries}
        return tuple(entry for entry in entries if not excluded.keys() >= set(files[entry]))

    return replace(
        settings,
        standing=still_running(settings.standing),
        gpu=still_running(settings.gpu),
        excluded=settings.excluded | excluded,
        differences=differences,
    )


def _on_release(
    settings: GateSettings, features: dict[str, Feature], fork: Fork, applied: Stack
) -> tuple[GateSettings, dict[str, Feature]]:
    """Follow the listed tests from the fork's pin to the variant's, as a rebase would."""
    pin = fork.pin(VLLM)
    moves = MovedTests(store.ensure(pin), pin.commit, applied.pin.commit)
    ours = listed_tests.fork_tests(fork, settings, applied.series)
    changes = listed_tests.in_gate(moves, settings, ours)
    changes += listed_tests.in_features(moves, features, ours)
    missing = listed_tests.no_longer_run(changes)
    if missing:
        console.warn(f"{applied.pin} lacks these tests of gate.toml:{itemize(missing)}")

    def pairs(entries: Iterable[str], file: str, key: Key) -> list[tuple[str, Sequence[str]]]:
        return toml_entries.successors(list(entries), listed_tests.replacements(changes, file, key))

    def listed(entries: Iterable[str], file: str, *key: str) -> tuple[str, ...]:
        return tuple(new for _, now in pairs(entries, file, key) for new in now)

    def with_reasons(reasons: dict[str, str], key: str) -> dict[str, str]:
        return {new: reasons[old] for old, now in pairs(reasons, GATE, (key,)) for new in now}

    followed = replace(
        settings,
        standing=listed(settings.standing, GATE, "standing"),
        gpu=listed(settings.gpu, GATE, "gpu"),
        excluded=with_reasons(settings.excluded, "excluded")
        | dict.fromkeys(missing, f"{applied.pin} has no such test."),
        long=with_reasons(settings.long, "long"),
        differences=with_reasons(settings.differences, "differences"),
    )
    return followed, {
        name: replace(feature, tests=listed(feature.tests, CONFIG, "features", name, "tests"))
        for name, feature in features.items()
    }
