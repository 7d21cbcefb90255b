"""What a merge by syntax has to say about one place."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    kind: str
    path: str
    where: str
    """The class, function or container within the file. It may be empty."""
    detail: str
