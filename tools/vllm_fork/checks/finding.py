"""What a check has found at one place in the source."""

import enum
from dataclasses import dataclass


class Severity(enum.StrEnum):
    PROBLEM = "problem"
    """It stops a transaction."""
    WARNING = "warning"
    PENDING = "pending"
    """It can be judged only once a conflict is resolved, and is not shown."""


@dataclass(frozen=True)
class Finding:
    """Programs go by `kind`, `rule`, `path` and `facts`. Only people read the texts."""

    kind: str
    path: str
    message: str
    facts: tuple[str, ...] = ()
    """The names and code that it is about. They are in the key of a resolution."""
    severity: Severity = Severity.PROBLEM
    rule: str = ""
    """Which of the rules for its kind, where there are several."""
    where: str = ""
    """The class, function, container or import within the file."""
    lines: tuple[int, ...] = ()
    hint: str = ""
    fix: str | None = None
    """An import statement that mends it."""

    @property
    def identity(self) -> tuple[str, str, tuple[str, ...]]:
        """What stays the same when lines move or the message is reworded."""
        return self.kind, self.path, self.facts

    @property
    def names(self) -> list[str]:
        """The last part of each fact, such as `b` of `a.b`."""
        return [fact.rpartition(".")[2] for fact in self.facts]

    @property
    def detail(self) -> str:
        """The whole text for a report."""
        text = self.message
        if self.lines:
            text += f" (line {', '.join(map(str, self.lines))})"
        return f"{text}; {self.hint}" if self.hint else text
