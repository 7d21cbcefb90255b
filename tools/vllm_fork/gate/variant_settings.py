"""What `gate.toml`, which is written for the default wheel, means for a variant."""

from dataclasses import replace

from vllm_fork import console
from vllm_fork.errors import itemize
from vllm_fork.gate import selection
from vllm_fork.gate.settings import GateSettings, covers
from vllm_fork.patchset.features import FeatureChoice
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.variant import Variant
from vllm_fork.series.stack import Stack


def adapt(settings: GateSettings, fork: Fork, variant: Variant, applied: Stack) -> GateSettings:
    """Return the settings without the tests of absent features, and of other releases.

    What no longer runs is listed as excluded, so that the verdict names it.
    """
    upstream = selection.read_tests(applied, applied.pin.commit)
    own = [path for entry in settings.own for path in selection.own_tests(fork.root, entry)]
    excluded, differences = {}, dict(settings.differences)
    absent = FeatureChoice(fork.config().features, variant.features).absent_tests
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
    if variant.vllm:
        listed = (*settings.standing, *settings.gpu, *differences)
        missing = [e for e in listed if not selection.matching(e.partition("::")[0], upstream)]
        excluded |= dict.fromkeys(missing, f"{applied.pin} has no such test.")
        if missing:
            console.warn(f"{applied.pin} lacks these tests of gate.toml:{itemize(missing)}")

    def still_running(entries: tuple[str, ...]) -> tuple[str, ...]:
        files = {entry: selection.matching(entry, upstream) or [entry] for entry in entries}
        return tuple(entry for entry in entries if not excluded.keys() >= set(files[entry]))

    return replace(
        settings,
        standing=still_running(settings.standing),
        gpu=still_running(settings.gpu),
        excluded=settings.excluded | excluded,
        differences={entry: why for entry, why in differences.items() if entry not in excluded},
    )
