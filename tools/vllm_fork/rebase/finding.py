"""What a rebase has to say about one place in the source."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """A resolution, a problem or a warning.

    Rewording a problem's `detail` can orphan recorded resolutions: see stored_formats.py.
    """

    kind: str
    path: str
    where: str
    """The class, function, container or import within the file; may be empty."""
    detail: str
    fix: str | None = None


@dataclass
class Findings:
    """What checks have found. A problem stops a rebase, and a warning does not."""

    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
