"""Derive a variant's patchset from the fork's. The build then takes it as it does any other."""

from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_fork import git
from vllm_fork.build import version
from vllm_fork.build.wheel_info import BuiltWheel
from vllm_fork.errors import ForkError
from vllm_fork.filetree import File
from vllm_fork.patchset import features, patch, series
from vllm_fork.patchset.config import OVERLAY, VLLM, Config, Pin
from vllm_fork.patchset.features import FeatureChoice
from vllm_fork.patchset.fork import CONFIG, Fork, Patchset
from vllm_fork.patchset.series import Series
from vllm_fork.patchset.variant import Request, Variant, WheelId
from vllm_fork.sync import resolve_pin, store
from vllm_fork.variants import base_wheel, carrying, dangling

if TYPE_CHECKING:
    from vllm_fork.rebase.report.records import Report


def load(fork: Fork, request: Request) -> Patchset:
    """Return the patchset of the wheel that a command line asks for."""
    if request.vllm or request.only or request.without:
        git.require_version(merges=True)
    with fork.locked():
        whole = fork.load()
        return _derive(fork, whole, configure(fork, whole, request))


def load_for_wheel(fork: Fork, wheel: BuiltWheel) -> Patchset:
    """Return the patchset, as the fork has it now, of the variant that a wheel is."""
    if wheel.variant and wheel.variant.carry_options:
        git.require_version(merges=True)
    with fork.locked():
        whole = fork.load()
        if wheel.variant is None:
            return whole
        wheel.require_from(whole)
        return _derive(fork, whole, configure_for_wheel(fork, whole, wheel))


def resolve(fork: Fork, series_name: str, request: Request, *, check: bool, keep: bool) -> "Report":
    """Start a rebase of one series for a variant, in which a person resolves its conflicts."""
    from vllm_fork.rebase import sequencer  # Slow to import.

    with fork.locked():
        name = fork.pin(series_name).name
        if not check:
            sequencer.require_ready(fork, name)
        config = configure(fork, fork.load(), request)
        if config.variant is None:
            raise ForkError("Those options give the default wheel, which has nothing to resolve.")
        if name not in config.pins:
            raise ForkError(f"The chosen features leave out {name}, with all of its series.")
        transaction = carrying.begin(fork, config.pins[name], config.variant)
        if check:
            command = carrying.command(transaction.target, config.variant)
            return sequencer.check(fork, transaction, command, keep=keep)
        return sequencer.run(fork, transaction, keep=keep)


def configure(fork: Fork, whole: Patchset, request: Request) -> Config:
    """Return a variant's pins and features, without carrying any patch."""
    chosen = features.choose(whole, request.only, request.without)
    base = None if request.base_wheel is None else base_wheel.fetch(request.base_wheel)
    target = _resolve(fork, whole, request.vllm)
    return _config(whole, target, chosen, base, request.verify)


def configure_for_wheel(fork: Fork, whole: Patchset, wheel: BuiltWheel) -> Config:
    """Return the pins and features of the variant that a wheel is."""
    if (variant := wheel.variant) is None:
        return whole.config
    if variant.base_wheel:
        base_wheel.require_cached(variant.base_wheel)
    target = _resolve(fork, whole, variant.vllm)
    return _config(whole, target, variant.features, variant.base_wheel, variant.verified)


def _resolve(fork: Fork, whole: Patchset, release: str | None) -> Pin:
    pin = whole.config.pins[VLLM]
    if release is None:
        return pin
    target = resolve_pin.resolve(fork.root, pin, release)
    return pin if target.commit == pin.commit else target


def _config(
    whole: Patchset, target: Pin, chosen: list[str] | None, base: WheelId | None, verify: bool
) -> Config:
    config = whole.config
    release = None if target == config.pins[VLLM] else target.rev or target.release
    is_carried = release is not None or chosen is not None
    if not (is_carried or base):
        return config
    choice = FeatureChoice(config.features, chosen)
    pins = {name: pin for name, pin in config.pins.items() if choice.has_pin(name)}
    return replace(
        config,
        pins=pins if release is None else _moved(pins, target),
        features={n: f for n, f in config.features.items() if chosen is None or n in chosen},
        variant=Variant(version.digest(whole), release, chosen, base, verify or not is_carried),
    )


def _moved(pins: dict[str, Pin], target: Pin) -> dict[str, Pin]:
    """Return the pins on another vLLM. A package moves if upstream's requirement on it differs."""
    packages = [pin for pin in pins.values() if pin.is_package]
    moved = {VLLM: target}
    if packages:
        from vllm_fork.build import required  # Slow to import.

        old, new = (
            required.in_source(store.ensure(pin), pin.commit) for pin in (pins[VLLM], target)
        )
        for pin in packages:
            if old.get(pin.name) != new.get(pin.name):
                moved[pin.name] = required.follow(pin, new.get(pin.name))
    return pins | moved


def _derive(fork: Fork, whole: Patchset, config: Config) -> Patchset:
    if (variant := config.variant) is None:
        return whole
    choice = FeatureChoice(whole.config.features, variant.features)
    files = {path: file for path, file in whole.files.items() if _is_kept(path, config, choice)}
    for name, target in config.pins.items():
        patches = whole.series[name].patches
        has_all = all(choice.has_patch(name, entry.name) for entry in patches)
        if has_all and target == whole.config.pins[name]:
            continue
        for path, content in carrying.carry(fork, target, variant).items():
            if content is None:
                del files[path]
            else:
                files[path] = File(content, path in files and files[path].executable)
    overlay = {p: files[f"{OVERLAY}/{p}"] for p in whole.overlay if choice.has_overlay_file(p)}
    every = {name: _series(whole.series[name], files) for name in config.pins}
    derived = Patchset(config, every, overlay, files)
    dangling.require_none(whole, derived)
    return derived


def _is_kept(path: str, config: Config, choice: FeatureChoice) -> bool:
    folder, _, rest = path.partition("/")
    if folder == OVERLAY:
        return choice.has_overlay_file(rest)
    return path == CONFIG or folder in config.pins


def _series(original: Series, files: dict[str, File]) -> Series:
    listing = files[f"{original.name}/{series.LISTING}"].content
    names = series.listed(listing)
    patches = [patch.parse(name, files[f"{original.name}/{name}"].content) for name in names]
    return replace(original, listing=listing, patches=patches)
