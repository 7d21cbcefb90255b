"""What a rebase has to say about one place in the source."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    kind: str
    path: str
    where: str
    """The class, function, container or import within the file; may be empty."""
    detail: str
    fix: str | None = None
