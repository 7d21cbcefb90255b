"""A variant: a wheel of the patchset that is not its default one."""

from dataclasses import dataclass

NO_FEATURE = "none"
"""For `--only`, and in a version: only what belongs to no feature."""


@dataclass(frozen=True)
class Request:
    """The options that ask for a variant. With none, it is the default wheel."""

    vllm: str | None = None
    only: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    base_wheel: str | None = None
    """A path or a URL."""
    verify: bool = True

    @property
    def has_options(self) -> bool:
        return self != Request()


@dataclass(frozen=True)
class WheelId:
    name: str
    sha256: str


@dataclass(frozen=True)
class Variant:
    """How a wheel departs from the default one. A field is None where it does not."""

    patchset: str
    """The digest of the whole patchset, as the default wheel has it."""
    vllm: str | None
    """The release that `--for` carried the series to."""
    features: list[str] | None
    """What `--only` and `--without` left in."""
    base_wheel: WheelId | None
    verified: bool = True
    """False if `--no-verify` let the series through whatever the checks found."""

    def __str__(self) -> str:
        """The options that build it."""
        options = [self.carry_options]
        if self.base_wheel:
            options.append(f"--base-wheel {self.base_wheel.name}")
        if not self.verified:
            options.append("--no-verify")
        return " ".join(filter(None, options))

    @property
    def carry_options(self) -> str:
        """The options that decide its patches."""
        options = [f"--for {self.vllm}"] if self.vllm else []
        if self.features is not None:
            options.append(f"--only {','.join(self.features) or NO_FEATURE}")
        return " ".join(options)
