"""Attributes of `self` that have left a file, where ty cannot tell.

ty accepts any assignment to one, and any use of one in a class with a base that it does not know.
"""

import re

from vllm_fork.rebase.finding import Finding
from vllm_fork.series.delta import FileDelta


def vanished(old: list[FileDelta], new: list[FileDelta]) -> list[Finding]:
    """Return a warning for each `self.` attribute of the patch that has left the file.

    It is no more than a warning, because the attribute may have gone to a base class.
    """
    findings = []
    for file in new:
        added = b"\n".join(line for hunk in file.hunks for line in hunk.added)
        for name in sorted(set(re.findall(rb"\bself\.(\w+)", added))):
            word = re.compile(rb"\b%b\b" % name)
            if not word.search(file.before) and any(
                word.search(each.before) for each in old if each.path == file.path
            ):
                detail = f"the patch uses `self.{name.decode()}`, which has left this file"
                findings.append(Finding("attribute", file.path, "", detail))
    return findings
