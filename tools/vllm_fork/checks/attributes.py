"""Attributes of `self` that have left a file, where ty cannot tell.

ty accepts any assignment to one, and any use of one in a class with a base that it does not know.
"""

import re
from collections.abc import Iterator

from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding, Severity

RULE = "left-the-file"


def check(change: Change) -> Iterator[Finding]:
    """Yield a warning for each `self.` attribute of the patch that has left the file.

    It is no more than a warning, because the attribute may have gone to a base class.
    """
    for file in change.changed_python:
        added = b"\n".join(line for hunk in file.hunks for line in hunk.added)
        used = set(re.findall(rb"\bself\.(\w+)", added))
        earlier = b"\n".join(old.before for old in change.old_python if old.path == file.path)
        for name in sorted(used & _words(earlier) - _words(file.before)) if used else ():
            attribute = f"self.{name.decode()}"
            message = f"the patch uses `{attribute}`, which has left this file"
            yield Finding("attribute", file.path, message, (attribute,), Severity.WARNING, RULE)


def _words(text: bytes) -> set[bytes]:
    return set(re.findall(rb"\w+", text))
