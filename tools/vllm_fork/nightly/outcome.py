"""What a night found, as the job that runs upstream's code hands it to the one that writes."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import storage
from vllm_fork.errors import ForkError

FORMAT = 1
QUIET, READY, CONFLICT, FAILED = "quiet", "ready", "conflict", "failed"

_FILE = "outcome.json"


@dataclass(frozen=True)
class Outcome:
    state: str
    release: str
    """The newest release of upstream."""
    report: str = ""
    digest: str = ""
    """Of the patchset that passed the gate."""
    warning: str | None = ""
    """The report on upstream's main if the series does not carry; None if it was not reached."""


def save(folder: Path, found: Outcome) -> None:
    storage.write(folder / _FILE, json.dumps({"format": FORMAT, **vars(found)}, indent=2).encode())


def load(folder: Path) -> Outcome:
    try:
        record = json.loads((folder / _FILE).read_bytes())
        if record.pop("format") == FORMAT:
            found = Outcome(**record)
            is_text = all(isinstance(text, str) for text in (found.report, found.warning or ""))
            is_known = found.state in (QUIET, READY, CONFLICT, FAILED)
            if is_text and is_known and re.fullmatch(r"\w[\w./+-]{0,60}", found.release):
                return found
    except FileNotFoundError:
        raise ForkError(f"{folder} has no {_FILE}.", "Run `vllm-fork nightly try` first.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise ForkError(f"{folder / _FILE} is damaged, or was written by a newer vllm-fork.")
