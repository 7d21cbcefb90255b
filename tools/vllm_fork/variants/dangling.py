"""Find what a variant still imports from the overlay files and packages that it leaves out."""

from collections.abc import Iterator

from vllm_fork.build import declarations, spliceability
from vllm_fork.errors import CheckFailed, itemize
from vllm_fork.patchset.config import OVERLAY
from vllm_fork.patchset.fork import CONFIG, Patchset
from vllm_fork.pysource import imports, modules
from vllm_fork.series import stack
from vllm_fork.series.stack import Stack
from vllm_fork.sync import store


def require_none(whole: Patchset, derived: Patchset) -> None:
    """Raise if the variant has an import or an entry point that only the whole patchset serves."""
    left_out = whole.overlay.keys() - derived.overlay.keys()
    absent = {modules.name_of_file(path) for path in left_out if path.endswith(".py")}
    for name, pin in whole.config.pins.items():
        if pin.vendor and name not in derived.config.pins:
            absent.add(pin.vendor.into.replace("/", "."))
    if not absent:
        return
    uses = [
        (f"patchset/{OVERLAY}/{path}", name)
        for path, file in derived.overlay.items()
        for name in imports.needed(path, file.content)
    ]
    for name, pin in derived.config.pins.items():
        with store.ensure(pin).open_reader() as repository:
            uses += _uses_in_series(stack.squash(repository, pin, derived.series[name]))
    problems = {
        f"{user} needs {module}"
        for user, name in uses
        for module in absent
        if f"{name}.".startswith(f"{module}.")
    }
    if problems:
        raise CheckFailed(
            f"The chosen features import what they leave out:{itemize(sorted(problems))}",
            f"Choose that feature too. Or, in patchset/{CONFIG}, put the importer in the same "
            "feature, or in one that `needs` it.",
        )


def _uses_in_series(applied: Stack) -> Iterator[tuple[str, str]]:
    """Yield each patched file with each name that it imports or declares as an entry point."""
    vendor = applied.pin.vendor
    for path in (change.path for change in applied.changes if change.new):
        user, text = f"{path} (in {applied.blame(path)})", applied.read(path)[1] or b""
        names: list[str] = []
        if vendor:
            if vendor.includes(path):
                names += imports.needed(vendor.into + path.removeprefix(vendor.package), text)
        elif applied.pin.is_package or spliceability.is_shipped(path):
            names += imports.needed(path, text)
        elif path == declarations.PYPROJECT:
            names += _entry_points(text)
        yield from ((user, name) for name in names)


def _entry_points(pyproject: bytes) -> list[str]:
    try:
        groups = declarations.entry_points(pyproject).values()
    except declarations.Unspliceable:
        return []  # The build says what is wrong with the file.
    return [target.partition(":")[0].strip() for group in groups for target in group.values()]
