"""What a rebase has to say about one place in the source."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A resolution, a problem or a warning.

    A problem's `detail` is part of the key of a recorded resolution, so rewording it orphans them.
    """

    kind: str
    path: str
    where: str
    """The class, function, container or import within the file; may be empty."""
    detail: str
    fix: str | None = None
