"""What a night found, as the job that runs upstream's code hands it to the one that writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Final, Literal

from msgspec import Meta

from vllm_fork import records, storage
from vllm_fork.errors import ForkError
from vllm_fork.text import encode

QUIET: Final = "quiet"
READY: Final = "ready"
CONFLICT: Final = "conflict"
FAILED: Final = "failed"
BUILT: Final = "built"

_FILE = "outcome.json"
_ATTEMPT = "attempt.json"
_REPORT = "rebase.md"


@dataclass(frozen=True)
class NightlyOutcome:
    format: Literal[1]
    state: Literal["quiet", "ready", "conflict", "failed"]
    release: Annotated[str, Meta(pattern=r"\A\w[\w./+-]{0,60}\Z")]
    """The newest release of upstream. It becomes an argument of git, so it cannot be an option."""
    report: str = ""
    digest: str = ""
    """Of the patchset that passed the gate."""
    warning: str | None = ""
    """The report on upstream's main if the series does not carry; None if it was not reached."""
    types_passed: bool | None = None
    """None if no type check ran."""


@dataclass(frozen=True)
class Attempt:
    """What `nightly rebase` hands to `nightly test`."""

    format: Literal[1]
    outcome: NightlyOutcome
    wheel: str | None
    """The file in `dist/` that is to be tested. Without one, the outcome is final."""

    @property
    def state(self) -> str:
        return BUILT if self.wheel else self.outcome.state


def save_attempt(folder: Path, attempt: Attempt) -> None:
    (folder / _FILE).unlink(missing_ok=True)  # An earlier night's must not pass for this one's.
    records.write(folder / _ATTEMPT, attempt, indent=2)
    storage.write(
        folder / _REPORT, encode(attempt.outcome.report + (attempt.outcome.warning or ""))
    )


def describe_attempt(folder: Path, attempt: Attempt) -> str:
    """Return what `nightly rebase` came to, what it has not tried, and the next command."""
    release, report = f"vLLM {attempt.outcome.release}", folder / _REPORT
    sentences = {
        QUIET: f"The fork is on the newest release, {release}, so nothing was built.",
        CONFLICT: f"The series does not carry to {release}, and nothing was built: see {report}.",
        FAILED: f"The series carries to {release}, but its wheel was not built and installed: "
        f"see {report}.",
        BUILT: f"The series is on {release}, and its wheel is built: see {report}. "
        "Not tried yet: `type_check` and the gate.",
    }
    warning = ""
    if attempt.outcome.warning:
        warning = f" The series does not carry to upstream's branch: see {report}."
    return f"{sentences[attempt.state]}{warning} Next: `vllm-fork nightly test`."


def load_attempt(folder: Path) -> Attempt:
    remedy = "Run `vllm-fork nightly rebase` first."
    if not (folder / _ATTEMPT).exists():
        raise ForkError(f"{folder} has no {_ATTEMPT}.", remedy)
    return records.read(folder / _ATTEMPT, Attempt, remedy)


def save(folder: Path, night: NightlyOutcome) -> None:
    records.write(folder / _FILE, night, indent=2)


def load(folder: Path) -> NightlyOutcome:
    remedy = "Run `vllm-fork nightly try` first."
    if not (folder / _FILE).exists():
        raise ForkError(f"{folder} has no {_FILE}.", remedy)
    return records.read(folder / _FILE, NightlyOutcome, remedy)
