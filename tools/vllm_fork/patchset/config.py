"""`fork.toml`: the pins, the features and the release label."""

import re
from dataclasses import dataclass, field
from typing import TypedDict

from packaging.version import Version

from vllm_fork.console import redact
from vllm_fork.patchset import toml_schema
from vllm_fork.patchset.variant import NO_FEATURE, Variant

FORMAT = 1
FORMAT_WITH_PACKAGES = 2
VLLM = "vllm"
OVERLAY = "overlay"
ARCHITECTURES = ("x86_64", "aarch64")
ANY = "any"
"""Stands for the architecture of a wheel that suits all."""

_SHA256 = ("[0-9a-fA-F]{64}", "64 hexadecimal digits")
_COMMIT = ("[0-9a-fA-F]{40}", "a full commit id of 40 hexadecimal digits")
_LABEL = ("(?!.*cpu)[a-z][a-z0-9]*", 'lower-case letters and digits, without "cpu"')
_RELATIVE = (r"\w[\w.-]*(/\w[\w.-]*)*", "a relative path such as a/b")
_ARGUMENT = (r"[^-\s].*", "text that does not start with a dash")
_FEATURE = ("[a-z][a-z0-9]*(-[a-z0-9]+)*", "a name of lower-case letters, digits and dashes")
_PATCH = (r"([\w-]+/)?[^/]+", "a patch's file name, in which * may stand for any text")
_OVERLAY_PATH = (r"[^/]+(/[^/]+)*/?", "a path in the overlay, in which * may stand for any text")
_TEST = (r"\w[^\n]*", "a test's id, or a path in which * may stand for any text")


@dataclass(frozen=True)
class Vendoring:
    """Where a package from another project's source goes in the wheel."""

    package: str
    into: str
    exclude: tuple[str, ...] = ()

    def includes(self, path: str) -> bool:
        """Return whether a file of that project's source goes into the wheel."""
        left_out = tuple(f"{self.package}/{folder}/" for folder in self.exclude)
        return path.startswith(f"{self.package}/") and not f"{path}/".startswith(left_out)


class PinSummary(TypedDict):
    """A pin as `status`, reports and the manifest show it, with no credentials."""

    version: str | None
    commit: str
    sha256: str | None
    git: str | None
    rev: str | None


@dataclass(frozen=True)
class Pin:
    """One upstream project at one commit, from a source archive, a git remote or a wheel."""

    name: str
    commit: str
    version: str | None = None
    sha256: str | None = None
    git: str | None = None
    rev: str | None = None
    wheels: dict[str, str] = field(default_factory=dict)
    vendor: Vendoring | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.release}"

    @property
    def release(self) -> str:
        """Its version, or the nearest thing to one that it has."""
        return self.version or self.rev or self.commit[:12]

    @property
    def is_package(self) -> bool:
        """Whether it is a package that vLLM requires, of which the fork ships a wheel too."""
        return self.name != VLLM and self.vendor is None

    @property
    def is_local(self) -> bool:
        """Whether its remote is a folder. As for git, a colon before any slash names a host."""
        return bool(self.git and (self.git.startswith("file:") or not re.match("[^/]+:", self.git)))

    def describe_publicly(self) -> PinSummary:
        """Return the summary for a wheel or a release, which has no path of this machine."""
        summary = self.describe()
        if self.is_local:
            summary["git"] = None
        return summary

    def describe(self) -> PinSummary:
        return {
            "version": self.version,
            "commit": self.commit,
            "sha256": self.sha256,
            "git": self.git and redact(self.git),
            "rev": self.rev,
        }


@dataclass(frozen=True)
class Feature:
    """A part of the patchset that a wheel can do without."""

    patches: tuple[str, ...]
    overlay: tuple[str, ...]
    pins: tuple[str, ...]
    needs: tuple[str, ...]
    tests: tuple[str, ...]


@dataclass(frozen=True)
class Config:
    label: str
    number: int
    pins: dict[str, Pin]
    features: dict[str, Feature] = field(default_factory=dict)
    variant: Variant | None = None
    """Never in the file: how the command line made this config from the fork's."""


def parse(raw: bytes, name: str) -> Config:
    """Read and check the bytes of a `fork.toml`. Errors call it `name`."""
    with toml_schema.read(raw, name, FORMAT_WITH_PACKAGES) as top:
        release, pins = top.table("release"), top.table("pins")
        features = top.table("features", required=False)
        return Config(
            label=release.text("label", _LABEL) or "",
            number=release.number("number"),
            pins={project: _pin(project, pins) for project in dict.fromkeys([VLLM, *pins.values])},
            features={feature: _feature(feature, features, pins) for feature in features.values},
        )


def _feature(name: str, features: toml_schema.Table, pins: toml_schema.Table) -> Feature:
    table = features.table(name)
    if not re.fullmatch(_FEATURE[0], name):
        table.problems.append(f"`features.{name}` must have {_FEATURE[1]}")
    if name == NO_FEATURE:
        table.problems.append(f"`features.{name}` is taken: `--only {name}` chooses no feature")
    others = [pin for pin in pins.values if pin != VLLM]
    return Feature(
        patches=table.texts("patches", _PATCH),
        overlay=table.texts("overlay", _OVERLAY_PATH),
        pins=table.texts("pins", _one_of("a pin other than vllm", others)),
        needs=table.texts("needs", _one_of("a feature", list(features.values))),
        tests=table.texts("tests", _TEST),
    )


def _one_of(kind: str, names: list[str]) -> tuple[str, str]:
    listing = ", ".join(names) or "there is none"
    return "|".join(map(re.escape, names)) or "(?!)", f"the name of {kind} ({listing})"


def _pin(name: str, pins: toml_schema.Table) -> Pin:
    table = pins.table(name)
    if name == OVERLAY or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name):
        table.problems.append(f"`pins.{name}` cannot be the name of a series")
    is_package = name != VLLM and "wheels" in table.values
    git = None if is_package else table.text("git", _ARGUMENT, required=False)
    from_archive = is_package or "git" not in table.values
    version = table.text("version", _ARGUMENT, required=from_archive)
    try:
        version = version and str(Version(version))
    except ValueError:
        table.problems.append(f"`pins.{name}.version` must be a version, not {version!r}")
    misplaced = "rev" if from_archive else "sha256"
    if misplaced in table.values:
        table.problems.append(f"`pins.{name}` takes `sha256` or `git`, and `rev` only with `git`")
        table.known.add(misplaced)

    wheels, vendor = {}, None
    if name == VLLM or is_package:
        listed = table.table("wheels", required=False)
        kinds = (ANY, *ARCHITECTURES) if is_package else ARCHITECTURES
        wheels = {a: sha for a in kinds if (sha := listed.id(a, _SHA256, required=False))}
        if is_package and not wheels:
            table.problems.append(f"`pins.{name}.wheels` needs one of {', '.join(kinds)}")
        if is_package and not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
            table.problems.append(f"`pins.{name}` must be in lower case, with - between words")
    else:
        placement = table.table("vendor")
        vendor = Vendoring(
            package=placement.text("package", _RELATIVE) or "",
            into=placement.text("into", _RELATIVE) or "",
            exclude=placement.texts("exclude", _RELATIVE),
        )
    return Pin(
        name=name,
        commit=table.id("commit", _COMMIT) or "",
        version=version,
        sha256=table.id("sha256", _SHA256) if from_archive and not is_package else None,
        git=git,
        rev=None if from_archive else table.text("rev", _ARGUMENT, required=False),
        wheels=wheels,
        vendor=vendor,
    )
